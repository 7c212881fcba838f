"""The three ways in which users call widebeam, behind one face, so that a feature can be timed through each."""

import asyncio
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import openai

from benchmarks.common import WORK, process
from benchmarks.serving import started
from engine import Line, Transcriber, Translator
from engine.io.outputs import write_lines

Keys = dict[str, Any]
Run = Callable[[Sequence[Any]], object]

_TEXTS_A_REQUEST, _CLIENTS = 250, 8


class Interface:
    name: str
    repeats = 5  # single inputs, of which the median time counts

    def __init__(self) -> None:
        self._loading: Keys | None = None
        self._held = ExitStack()

    def offers(self, options: Keys) -> bool:
        return True

    def prepare(self, loading: Keys, options: Keys, sample: Sequence[Any]) -> Run:
        """Load the model unless it is the last one, warm up on the sample, and return the function to time."""
        if loading != self._loading:
            self.close()
            self._loading, self._model = loading, self._load(loading, isinstance(sample[0], Path))
        if self.repeats > 1:
            self._run(sample, options)
        return lambda inputs: self._run(inputs, options)

    def close(self) -> None:
        self._held.close()

    def _load(self, loading: Keys, is_speech: bool) -> Any:
        raise NotImplementedError

    def _run(self, inputs: Sequence[Any], options: Keys) -> object:
        raise NotImplementedError


class InPython(Interface):
    name = "python"

    def _load(self, loading: Keys, is_speech: bool) -> Any:
        return Transcriber.load(**loading).transcribe if is_speech else Translator.load(**loading).translate

    def _run(self, inputs: Sequence[Any], options: Keys) -> object:
        return self._model(inputs, **options)


class Command(Interface):
    """A whole process each time. Python has gone first, so the kernels are compiled."""

    name, repeats = "command", 1

    def _load(self, loading: Keys, is_speech: bool) -> Any:
        return ["transcribe.py" if is_speech else "translate.py", *_typed(loading)]

    def _run(self, inputs: Sequence[Any], options: Keys) -> object:
        keys: Keys = {}
        for key, value in options.items():
            if key in ("glossary", "allowed", "hotwords"):
                write_lines(WORK / key, map("\t".join, value.items()) if key == "glossary" else value)
                keys[key] = WORK / key
            else:
                keys[f"beam.{key}"] = value
        if isinstance(inputs[0], Path):
            return process([*self._model, *_typed(keys | {"input": list(inputs)})])
        if isinstance(inputs[0], Line):
            keys["input_format"], inputs = "jsonl", [json.dumps(line._asdict()) for line in inputs]
        return process([*self._model, *_typed(keys)], "\n".join(inputs))


class OverHttp(Interface):
    """A running server. Eight clients send 250 texts to a request, or one recording."""

    name = "server"

    def offers(self, options: Keys) -> bool:
        return options.get("algorithm") not in ("best_first", "exact")

    def _load(self, loading: Keys, is_speech: bool) -> Any:
        server = self._held.enter_context(started("serve.py", *_typed(loading), "port=0"))
        self._client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused", max_retries=0)
        return server

    def _run(self, inputs: Sequence[Any], options: Keys) -> object:
        size = 1 if isinstance(inputs[0], Path) else _TEXTS_A_REQUEST
        with ThreadPoolExecutor(_CLIENTS) as clients:
            starts = range(0, len(inputs), size)
            return list(clients.map(lambda start: self._request(inputs[start : start + size], options), starts))

    def _request(self, inputs: Sequence[Any], options: Keys) -> object:
        if isinstance(inputs[0], Path):
            return self._client.audio.transcriptions.create(file=inputs[0], model="", extra_body=options)
        if isinstance(inputs[0], Line):
            options, inputs = options | {"target_prefix": [x.target_prefix for x in inputs]}, [x.text for x in inputs]
        if "max_len" in options:  # a language model
            return self._client.completions.create(model="", prompt=list(inputs), extra_body=options)
        status, answer = asyncio.run(self._model.post(json.dumps({"q": inputs} | options).encode()))
        assert status == 200, answer
        return answer


def _typed(keys: Keys) -> list[str]:
    """As they are typed after a command."""
    return [f"{key}=[{','.join(map(str, v))}]" if isinstance(v, list) else f"{key}={v}" for key, v in keys.items()]

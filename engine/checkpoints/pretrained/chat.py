"""A checkpoint's chat template. It comes with the model, so it is run only in Jinja's sandbox."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from engine.checkpoints.layout import CHAT_TEMPLATE
from engine.errors import WidebeamError
from engine.tokenization.causal_tokenizer import CausalTokenizer
from engine.tokenization.tokenizer import first_characters

_TRAINING_MARKS = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")  # tags that change no output


def read_template(folder: Path, options: dict[str, Any]) -> str:
    """The chat template, or "" if there is none. `options` is tokenizer_config.json, which may hold several by name."""
    if (folder / CHAT_TEMPLATE).is_file():
        return (folder / CHAT_TEMPLATE).read_text(encoding="utf-8")
    saved = options.get("chat_template") or ""
    return saved if isinstance(saved, str) else {each["name"]: each["template"] for each in saved}.get("default", "")


class Chat:
    """Turns each text into the tokens of a conversation in which it is the user's message, and the model is next."""

    def __init__(self, template: str, tokenizer: CausalTokenizer, options: dict[str, Any]) -> None:
        self._source, self._tokenizer, self._options = template, tokenizer, options

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self._source, self._tokenizer, self._options)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        # A word joiner inside it keeps the text of a control token from becoming one, and so from ending the turn.
        messages = [{"role": "user", "content": self._controls.sub("\\g<0>\u2060", text)} for text in texts]
        try:
            prompts = [self._template.render(messages=[each], add_generation_prompt=True) for each in messages]
        except Exception as error:  # a template can raise anything
            raise WidebeamError(f"the model's chat template failed: {error}") from None
        return self._tokenizer.encode(prompts)

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        return re.compile(first_characters(self._tokenizer.controls) or "(?!)")

    @cached_property
    def _template(self) -> Any:
        """The compiled template, with the variables and filters that transformers gives to every template."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        names = {key: value for key, value in self._options.items() if key.endswith("_token") and value}
        names = {key: value["content"] if isinstance(value, dict) else value for key, value in names.items()}
        names |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        source = _TRAINING_MARKS.sub(
            lambda mark: f"{mark[1]} {'endif' if mark[2] else 'if true'} {mark[3]}", self._source
        )
        return sandbox.from_string(source, names | {"tools": None, "documents": None})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)

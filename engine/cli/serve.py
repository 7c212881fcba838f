"""`widebeam-serve`."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from engine.cli import app, arguments, decoding, speech
from engine.cli.config_values import resolve_values, select_fields
from engine.datasets import hotwords
from engine.errors import WidebeamError
from engine.server.settings import ServerSettings, check_installed

app.register("serve_schema", decoding.schema(ServerSettings))


def job(config: DictConfig) -> None:
    values = resolve_values(config)
    values["api_key"] = os.environ.get("WIDEBEAM_API_KEY") if values["api_key"] is None else values["api_key"]
    settings = ServerSettings(**select_fields(values, ServerSettings))
    decoding.check(values)
    check_installed()
    with closing(settings.bound_socket()) as bound:
        first, *_ = values["checkpoint"] = decoding.checkpoints(values["checkpoint"])
        model, defaults = _speech_model(values) if speech.is_whisper(values) else _text_model(values)
        defaults |= values["beam"] | {"hotword_bonus": values["hotword_bonus"]}
        defaults = {key: value for key, value in defaults.items() if value is not None}
        defaults["hotwords"] = hotwords.read(values["hotwords"])

        from engine.server import app as server
        from engine.server import warm_up

        name = Path(first).resolve().name if Path(first).is_dir() else first  # a path is not for clients to see
        warm_up.run(model, defaults, settings)
        application = server.create(model, name, defaults, settings)
        bound.listen()
        host, port, *_ = bound.getsockname()
        app.log.info(f"Serving {name} on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run(application, bound, settings)


def _text_model(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    translator = decoding.load(values)
    files = {"glossary": decoding.glossary(values, translator), "allowed": decoding.catalogue(values)}
    return translator, files | {"truncate": values["truncate"]}


def _speech_model(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    speech.refuse_text_keys(values)
    if values["task"] is not None:
        raise WidebeamError("task= is for models of text: a client of Whisper chooses its task by the request's path")
    return speech.load(values), {}


def main() -> None:
    with app.command():
        if arguments.is_sweep(sys.argv[1:]):
            raise WidebeamError("a server has no sweeps: start one for each setting, with a port of its own")
        app.run_hydra("serve", job)

"""What the commands do differently for a Whisper model: its keys, its loading, and sources that are paths."""

import os
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.checkpoints.hub import base_of, locate
from engine.checkpoints.layout import CONFIG, read_json
from engine.checkpoints.settings import ModelSettings
from engine.cli.config_values import select_fields
from engine.cli.imports import without_collecting
from engine.datasets import hotwords
from engine.errors import WidebeamError
from engine.evaluation.testsets import Corpus
from engine.io.paths import expanded
from engine.runtime.settings import RuntimeSettings
from engine.search.settings import MAX_B
from engine.speech.settings import SpeechSettings, beam_settings

if TYPE_CHECKING:
    from engine.transcriber import Transcriber

KEYS: dict[str, Any] = {
    item.name: (item.type, item.default)
    for item in fields(SpeechSettings)
    if item.name not in ("task", "hotwords", "hotword_bonus")
}
"""Those that only speech has."""

_PLACE = ("revision", "subfolder")
_TEXT_KEYS = [item.name for item in fields(ModelSettings) if item.name not in ("task", *_PLACE)]
_TEXT_KEYS += ["truncate", "glossary", "allowed", "analysis", "analysis_line", "test_set"]


def is_whisper(values: dict[str, Any]) -> bool:
    folder = locate(values["checkpoint"][0], *map(values.get, _PLACE))
    return read_json(base_of(folder) / CONFIG).get("model_type") == "whisper"


def refuse_text_keys(values: dict[str, Any]) -> None:
    for key in filter(values.get, _TEXT_KEYS):
        raise WidebeamError(f"{key}= is for models of text, and {values['checkpoint'][0]} is Whisper")
    if len(values["checkpoint"]) > 1:
        raise WidebeamError("Whisper models can't be an ensemble: name one checkpoint, or compare them in a sweep")


def check(values: dict[str, Any]) -> None:
    """Refuse the keys of `evaluate` that don't suit the kind of model."""
    if not is_whisper(values):
        for key in (key for key, (_, default) in KEYS.items() if values[key] != default):
            raise WidebeamError(f"{key}= is for Whisper, and {values['checkpoint'][0]} is a model of text")
        return
    refuse_text_keys(values)
    if not (values["source"] or values["data"]["file"]):
        raise WidebeamError("name a table of audio paths and their transcripts, as in source=transcripts.tsv")
    SpeechSettings(**options(values))
    beam_settings(values["beam"], {"B": MAX_B})


def options(values: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `transcribe`, other than the search's."""
    given = {item.name: values[item.name] for item in fields(SpeechSettings)}
    return {
        key: value
        for key, value in (given | {"hotwords": hotwords.read(given["hotwords"])}).items()
        if value is not None
    }


def load(values: dict[str, Any], version: str = "") -> "Transcriber":
    """Load the Whisper model. The cells of a sweep that ask for the same `version` of it share one transcriber."""
    keys = {key: values[key] for key in _PLACE} | select_fields(values, RuntimeSettings)
    return _load(values["checkpoint"][0], tuple(keys.items()), version)


@lru_cache(maxsize=1)
@without_collecting()
def _load(name: str, keys: tuple[tuple[str, Any], ...], version: str) -> "Transcriber":
    locate(name, *map(dict(keys).get, _PLACE))  # a mistyped name fails before torch is imported
    from engine.transcriber import Transcriber

    return Transcriber.load(name, **dict(keys))


def with_paths(corpus: Corpus, table: Path) -> Corpus:
    """A relative path starts from the table's folder, or else from the current one."""
    paths = []
    for name in corpus.sources:
        found = [path for path in (table.parent / expanded(name), expanded(name)) if os.path.isfile(path)]  # noqa: PTH113
        if not found:
            raise WidebeamError(
                f"{table} names the recording {name[:200]!r}, and there is no such file in {table.parent.absolute()}. "
                "If that is the wrong column, name the right one with data.source="
            )
        paths.append(str(found[0]))
    return replace(corpus, sources=paths)

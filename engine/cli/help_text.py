"""The body of `--help`: a command's config groups, and each key with its meaning and its effective default."""

import shutil
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from engine.checkpoints.settings import helper_defaults
from engine.cli.config_values import flatten_values, get_job_values
from engine.cli.key_descriptions import Description, read_descriptions
from engine.errors import WidebeamError
from engine.search.settings import BeamSettings, resolve
from engine.speech.settings import BEAM_KEYS, beam_settings

_UNDESCRIBED = Description("Other", "", "none")
_KEY_COLUMN_WIDTH, _MIN_WIDTH, _MAX_WIDTH = 28, 70, 120

_BeamResolver = Callable[[Mapping[str, Any]], BeamSettings]
_TEXT_RESOLVERS: dict[str, _BeamResolver] = {
    "models of train.py": partial(resolve, model={}),
    "Hugging Face models": partial(resolve, model={"rule": "transformers"}),
}
_SPEECH_RESOLVERS: dict[str, _BeamResolver] = {"Whisper": partial(beam_settings, defaults={})}
_RESOLVERS = {"translate": _TEXT_RESOLVERS, "transcribe": _SPEECH_RESOLVERS}  # the other commands take both kinds
_SECTION_NOTES = {
    "Search": "a checkpoint's own generation settings replace these defaults, and each run prints its values"
}


def format_help(config: DictConfig, conf_directory: Path) -> str:
    """`config` is the composed config, with its `hydra` node and any overrides that were typed beside --help."""
    command = config.hydra.job.config_name
    choices = {group: name for group, name in config.hydra.runtime.choices.items() if not group.startswith("hydra")}
    job_values = get_job_values(config)
    values, descriptions = flatten_values(job_values), read_descriptions(conf_directory, command, choices)
    defaults = {key: _format_value(value) for key, value in values.items() if value is not None}
    if "beam" in job_values:
        defaults |= _resolve_beam_defaults(job_values["beam"], command)

    loader = GlobalHydra.instance().config_loader()
    sections = {
        "Config groups": [
            _format_entry(group, ", ".join(loader.get_group_options(group)), choices[group] or "none")
            for group in sorted(choices)
        ]
    }
    for key in dict.fromkeys([*descriptions, *values]):
        if key in values and _is_applicable(key, command):
            section, meaning, null_meaning = descriptions.get(key, _UNDESCRIBED)
            sections.setdefault(section, []).append(_format_entry(key, meaning, defaults.get(key, null_meaning)))
    return "\n\n".join(
        "\n".join([f"{title}: {_SECTION_NOTES.get(title, '')}".strip(), *entries])
        for title, entries in sections.items()
    )


def _is_applicable(key: str, command: str) -> bool:
    group, _, name = key.partition(".")
    return name != "_target_" and not (command == "transcribe" and group == "beam" and name not in BEAM_KEYS)


def _resolve_beam_defaults(given: dict[str, Any], command: str) -> dict[str, str]:
    """The values that the search would use, with the kind of model wherever that makes a difference."""
    settings = {}
    for model_kind, resolver in _RESOLVERS.get(command, _TEXT_RESOLVERS | _SPEECH_RESOLVERS).items():
        with suppress(WidebeamError):  # the typed keys do not suit this kind of model
            settings[model_kind] = resolver(given)
    defaults = {}
    for key in given:
        kinds_by_value: dict[str, list[str]] = {}
        for model_kind, resolved in settings.items():
            if (value := getattr(resolved, key)) is not None and (model_kind != "Whisper" or key in BEAM_KEYS):
                kinds_by_value.setdefault(_format_value(value), []).append(model_kind)
        if len(kinds_by_value) == 1:
            (defaults[f"beam.{key}"],) = kinds_by_value
        elif kinds_by_value:
            defaults[f"beam.{key}"] = ", ".join(f"{v} for {' and '.join(k)}" for v, k in kinds_by_value.items())
    weights = helper_defaults(has_anti_lm=True, has_reverse=True)  # a weight only matters once its model is given
    return defaults | {f"beam.{key}": str(weight) for key, weight in weights.items() if given[key] is None}


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]" if value else "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _format_entry(key: str, meaning: str, default: str) -> str:
    return textwrap.fill(
        f"{meaning} (default: {default})".strip(),
        min(max(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MIN_WIDTH), _MAX_WIDTH),
        initial_indent=f"  {key}  ".ljust(_KEY_COLUMN_WIDTH),
        subsequent_indent=" " * _KEY_COLUMN_WIDTH,
        break_on_hyphens=False,
    )

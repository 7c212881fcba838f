"""The families of checkpoints that widebeam reads. A file here adds some by naming them in its own `FAMILIES`."""

from pathlib import Path
from typing import Any

from engine.checkpoints.layout import CONFIG
from engine.checkpoints.pretrained.families.base import Family
from engine.discovery import collected
from engine.errors import WidebeamError
from engine.models.transformer import TransformerConfig

FAMILIES: dict[str, Family] = collected(__name__, "FAMILIES")
"""By the `model_type` in config.json."""


def of(config: dict[str, Any]) -> Family:
    """The family of a config that `read` has accepted."""
    return FAMILIES[config["model_type"]]


def read(
    config: dict[str, Any], origin: Path | str = "", is_speech: bool | None = False
) -> tuple[Family, TransformerConfig]:
    """`config` is config.json, and `origin` is its folder. `is_speech` says whether a model of speech is wanted."""
    name, classes = config.get("model_type"), config.get("architectures") or []
    family = FAMILIES.get(str(name))
    if family is None or not all(each.endswith(family.classes) for each in classes):
        raise WidebeamError(
            f"unsupported architecture {name} ({', '.join(classes) or 'no class named'}): "
            f"widebeam decodes {', '.join(each.title for each in FAMILIES.values())}"
        )
    if family.is_speech and is_speech is False:
        raise WidebeamError(f"{family.title} is a model of speech: use transcribe.py or engine.Transcriber")
    if is_speech and not family.is_speech:
        raise WidebeamError(f"{origin} is a {family.title} model, of text: transcribing needs Whisper")
    if config.get("quantization_config"):
        raise WidebeamError("unsupported setting in config.json: quantization_config")
    try:
        return family, family.shape(config)
    except KeyError as error:
        raise WidebeamError(f"{Path(origin, CONFIG)} lacks {error}") from None

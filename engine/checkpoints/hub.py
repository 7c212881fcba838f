"""Finding the model that a user named, in a folder or on the hub. A mistake is found without importing torch."""

import re
from pathlib import Path

from engine.checkpoints.layout import ADAPTER_CONFIG, is_adapter, is_model, is_ours, read_json, why_not_a_model
from engine.errors import WidebeamError
from engine.io.paths import expanded

_HUB_NAME = re.compile(r"\w([\w.-]*\w)?(/\w([\w.-]*\w)?)?", re.ASCII)


def locate(checkpoint: str, revision: str | None = None, subfolder: str | None = None) -> Path:
    path = expanded(checkpoint)
    if path.is_dir():
        if revision is not None:
            raise WidebeamError(f"revision={revision} is for a model on the hub, but {path} is a folder here")
        path /= subfolder or ""
        if not path.is_dir():
            raise WidebeamError(f"subfolder={subfolder} is not a folder inside {checkpoint}")
        if not (is_model(path) or is_adapter(path)):
            raise WidebeamError(why_not_a_model(path))
        return path
    if path.exists():
        raise WidebeamError(f"checkpoint {path} is a file: name the model's folder, {path.parent}")
    # A mistyped local path should not be sent to the hub.
    local = len(path.parts) > 1 and (path.parts[0] == "runs" or Path(path.parts[0]).is_dir())
    if local or not _HUB_NAME.fullmatch(checkpoint):
        raise WidebeamError(f"checkpoint {checkpoint} does not exist{'' if local else _hub_hint(checkpoint)}")
    from engine.checkpoints.repository import Repository

    return Repository(checkpoint, revision, subfolder).folder()


def base_of(folder: Path) -> Path:
    """The model that an adapter was trained on. Any other model is its own base."""
    if not is_adapter(folder):
        return folder
    config, key = read_json(folder / ADAPTER_CONFIG), "base_model_name_or_path"
    advice = f"Name the model that the adapter was trained on as {key} in {folder / ADAPTER_CONFIG}"
    name, revision = config.get(key), config.get("revision")
    if not name or not isinstance(name, str):
        raise WidebeamError(f"the adapter has no base model. {advice}")
    try:
        base = locate(name, None if expanded(name).is_dir() or not revision else str(revision))
    except WidebeamError as error:
        raise WidebeamError(f"cannot load the adapter's base model: {error}. {advice}") from None
    if is_adapter(base) or is_ours(base):
        raise WidebeamError(f"the adapter's base model, {name}, is not a whole Hugging Face model. {advice}")
    return base


def _hub_hint(checkpoint: str) -> str:
    """The keys for a hub model whose revision or subfolder was written into its name."""
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)([@/])(.+)", checkpoint, re.ASCII)
    if match is None:
        return ""
    key = "revision" if match[2] == "@" else "subfolder"
    return f": for a model on the hub, write checkpoint={match[1]} {key}={match[3]}"

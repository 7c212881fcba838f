"""What an output path really names, and whether it may be written. Nothing here changes the disk."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from engine.errors import WidebeamError

OURS = ".widebeam-"
"""How the name of every lock and scratch file starts, so that none can be taken for a user's file."""

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_READ_BY_LOADERS = (
    "*.json",
    "*.safetensors",
    "*.bin",
    "*.model",
    "*.spm",
    "*.ckpt",
    "*.jinja",
    "merges.txt",
    "vocab.txt",
)


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded as a shell does it: a name such as `~draft.txt`, which is no user's, stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises on such a name)


def real(path: Path | str) -> Path:
    """The absolute path, with `~` expanded and all links followed."""
    return Path(os.path.realpath(expanded(path)))


def _link_chain(path: Path) -> Iterator[Path]:
    """Yield the path, then each path that it leads to as a symbolic link. Their folders are real."""
    for _ in range(40):
        path = real(path.parent) / path.name
        yield path
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()
    raise WidebeamError(f"{path} is part of a loop of symbolic links")


def descriptor(path: Path) -> int | None:
    """The number of the open file that a path such as /dev/stdout or /dev/fd/3 stands for."""
    table = real("/dev/fd")
    return next((int(step.name) for step in _link_chain(path) if step.parent == table and step.name.isdecimal()), None)


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device or an open file, which can be added to but not replaced."""
    return descriptor(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


def is_empty(folder: Path) -> bool:
    """Whether the folder is missing, or holds nothing but our own lock and scratch files."""
    return not folder.exists() or (folder.is_dir() and all(path.name.startswith(OURS) for path in folder.iterdir()))


def _holds_model(folder: Path) -> bool:
    """Whether the folder holds a model or a training run, finished or not."""
    configured = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    has_weights = configured and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    return has_weights or ((folder / "training.json").is_file() and (folder / "tokenizer.json").is_file())


def _is_splits(folder: Path) -> bool:
    return folder.name == "splits" and _holds_model(folder.parent)


def check_file(output: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    """Refuse to write a file that is one of the inputs, is read-only, or would replace or shadow a model's file."""
    if output.is_dir():
        raise WidebeamError(f"output={output} is a {'model folder' if _holds_model(output) else 'folder'}: name a file")
    for name in filter(None, inputs):
        path = expanded(name)
        if output.is_file() and path.exists() and output.samefile(path):
            raise WidebeamError(f"writing {output} would overwrite the input {name}")
    if is_stream(output):
        return
    for step in _link_chain(output):
        is_needed = step.exists() or any(step.match(pattern) for pattern in _READ_BY_LOADERS)
        if (is_needed and _holds_model(step.parent)) or _is_splits(step.parent):
            raise WidebeamError(f"{output} would replace or shadow a file of a model, which is never overwritten")
    if output.exists() and not os.access(output, os.W_OK):
        raise WidebeamError(f"cannot write {output}: it is read-only")


def check_folder(output: Path) -> None:
    """Refuse to write into a path that is a file, a model's folder, or the held-out text inside one."""
    if output.exists() and not output.is_dir():
        raise WidebeamError(f"output={output} is a file: name a folder")
    if _holds_model(output) or _is_splits(real(output)):
        raise WidebeamError(f"output={output} belongs to a model, which is never overwritten: name another folder")

"""What users give as audio: files, folders, file objects and arrays. Nothing here decodes any."""

import io
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

from engine.errors import WidebeamError, missing_extra
from engine.io.paths import expanded
from engine.speech.results import Passage

log = logging.getLogger(__name__)

RATE = 16_000
"""Samples a second, in all that Whisper hears."""

Audio = Any
"""The path of a file or a directory; a binary file object or a file's bytes; an array or tensor of samples at 16 kHz;
or a pair of samples and their rate."""

# What counts as a recording inside a folder. A file that is named outright may have any name.
_ENDINGS = """
    3g2 3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dss dts eac3 flac flv gsm m2ts m4a m4b m4v mka mkv mov mp2
    mp3 mp4 mpeg mpg mpga mts mxf oga ogg ogv opus ra rf64 sph spx ts vob voc w64 wav wave weba webm wma wmv wv
"""
_SUFFIXES = {f".{ending}" for ending in _ENDINGS.split()}


@dataclass(frozen=True)
class Recording:
    name: str
    path: Path | None = None
    samples: Any = None  # if it has neither a path nor `data`
    rate: Any = RATE  # the rate of those samples
    folder: Path | None = None  # the one that the user named, if the file was found in it
    done: Passage | None = None  # the latest of an earlier run, which this one goes on from
    longest: float | None = None  # seconds, past which it is not read
    data: bytes | None = field(default=None, repr=False)  # the contents of a file that has no path

    @property
    def is_encoded(self) -> bool:
        return self.path is not None or self.data is not None

    def open_file(self) -> BinaryIO:
        """Open an encoded recording as a buffered file."""
        return io.BufferedReader(io.BytesIO(self.data or b"")) if self.path is None else self.path.open("rb")


def check_installed() -> None:
    if missing := [name for name in ("av", "silero_vad") if find_spec(name) is None]:
        raise missing_extra("transcribing", " and ".join(missing), "audio")


def recordings(audio: Audio) -> Iterator[Recording]:
    """The recordings in the user's input, which is one item or a list. A folder stands for all the recordings in it."""
    if isinstance(audio, dict) or not (hasattr(audio, "__iter__") or _is_one(audio)):
        raise WidebeamError(f"the audio must be a list of paths, file objects or arrays, not {type(audio).__name__}")
    for number, item in enumerate([audio] if _is_one(audio) else audio, 1):
        if isinstance(item, Recording):
            yield item
        elif isinstance(item, str | os.PathLike):
            if not os.fspath(item):
                raise WidebeamError(f"the path of recording {number} is empty")
            path = expanded(item)
            yield from _within(path) if os.path.isdir(path) else [Recording(os.fspath(item), path)]  # noqa: PTH112
        elif _is_file_object(item):
            yield _read_file_object(item, number)
        elif _is_pair(item):
            yield Recording(f"array {number}", None, *item)
        elif isinstance(item, Real):
            raise WidebeamError("the audio is a list of numbers: make them one array, as in [numpy.array(samples)]")
        else:
            yield Recording(f"array {number}", samples=item)


def _is_file_object(item: object) -> bool:
    return isinstance(item, bytes | bytearray | memoryview) or hasattr(item, "read")


def _read_file_object(file: Any, number: int) -> Recording:
    """Copy the contents, since `sequential` and `transcribe_ranked` decode a recording more than once."""
    name = file.name if isinstance(getattr(file, "name", None), str) else f"file {number}"
    if not hasattr(file, "read"):
        return Recording(name, data=bytes(file))
    if isinstance(file, io.TextIOBase):
        raise WidebeamError(f'{name} is open in text mode: open it with mode "rb"')
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        data = file.read()
    except (OSError, ValueError, TypeError) as error:
        raise WidebeamError(f"cannot read {name}: {type(error).__name__}: {error}") from None
    if not isinstance(data, bytes):
        raise WidebeamError(f"cannot read {name}: its read() returned {type(data).__name__}, not bytes")
    return Recording(name, data=data)


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Real)


def _is_one(audio: object) -> bool:
    has_samples = hasattr(audio, "ndim") and getattr(getattr(audio, "dtype", None), "kind", "f") not in "OUT"
    return isinstance(audio, str | os.PathLike | Recording) or has_samples or _is_pair(audio) or _is_file_object(audio)


def _within(folder: Path) -> list[Recording]:
    """The recordings in a folder and its subfolders, in order of their paths. Hidden files are left out."""
    found = (path for path in folder.rglob("*") if not path.is_dir())
    files = sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    if not any(path.suffix.lower() in _SUFFIXES for path in files):
        raise WidebeamError(f"the folder {folder} has no file that is named like audio or video, such as talk.mp3")
    if others := [path for path in files if path.suffix.lower() not in _SUFFIXES]:
        log.info(f"Leaving out {len(others)} file(s) not named like audio or video, such as {others[0]}")
    return [Recording(str(path), path, folder=folder) for path in files if path.suffix.lower() in _SUFFIXES]

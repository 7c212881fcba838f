"""Reading text files of one segment a line."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from engine.errors import WidebeamError
from engine.io.binary_formats import HEADER_SIZE, reject_binary_format
from engine.results import MAX_LINE_LENGTH

_BLANK = re.compile(r"[\s\u200b-\u200f\u2060\ufeff]*")
_CELL_PADDING = re.compile(r'(?<!\0)\0++(?=[\t,;|"])')
_MOST_KEPT = MAX_LINE_LENGTH + 3  # over the limit even without a byte-order mark and a CR


def is_blank(text: str) -> bool:
    """Whether there is nothing but white space and zero-width marks."""
    return _BLANK.fullmatch(text) is not None


def one_line(text: str) -> str:
    return " ".join(text.splitlines())


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def version_of(path: Path) -> tuple[int, ...]:
    """A value that differs after any change to the file."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def iter_lines(path: Path | None, encoding: str = "utf-8", key: str | None = "encoding") -> Iterator[str]:
    """Yield the lines of a file, which may be gzipped, or of standard input.

    Of a line that is over MAX_LINE_LENGTH, only a start that is itself over that limit is kept.
    """
    name = str(path or "standard input")
    remedy = f"name its encoding, such as {key}=utf-16 or {key}=latin-1" if key else "save it as UTF-8"
    advice = f"if it is a text file, {remedy}; if it has a binary format, export it as text"
    try:
        with _open_text(path, encoding) as file:
            reject_binary_format(cast(io.BufferedReader, file.buffer).peek(HEADER_SIZE), name)
            for number, line in enumerate(_split(file, name), 1):
                # Fixed-width exports pad a line or a cell with NULs. Anywhere else, they are a sign of UTF-16.
                text = line if len(line) == _MOST_KEPT else line.rstrip("\r\0").removeprefix("\ufeff")
                if "\0" in text and "\0" in (text := _without_padding(text)):
                    raise WidebeamError(f"{name}, line {number}, has NUL bytes, so is not {encoding} text: {advice}")
                yield text
    except UnicodeError as error:
        raise WidebeamError(f"{name} is not {encoding} text ({error}): {advice}") from None
    except (OSError, EOFError, LookupError, zlib.error) as error:
        raise WidebeamError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _without_padding(text: str) -> str:
    """A line that was cut short must stay over the limit."""
    return text if len(text) > MAX_LINE_LENGTH else _CELL_PADDING.sub("", text)


def _split(file: io.TextIOWrapper, name: str) -> Iterator[str]:
    """LF ends a line. CR does so only in a file without LF, since a stray one must not misalign parallel files."""
    piece, start = file.readline(_MOST_KEPT), ""
    end = "\r" if "\r" in piece.rstrip("\r") and "\n" not in piece else "\n"
    while piece:
        if end == "\r" and "\n" in piece:
            raise WidebeamError(f"{name} ends some lines with CR and others with LF: save it with one kind")
        *endings, rest = piece.split(end)
        for ending in endings:
            yield (start + ending)[:_MOST_KEPT]
            start = ""
        start = (start + rest)[:_MOST_KEPT]
        piece = file.readline(_MOST_KEPT)
    if start:
        yield start


def _open_text(path: Path | None, encoding: str) -> io.TextIOWrapper:
    if path is not None and is_gzip(path):
        return gzip.open(path, "rt", encoding=encoding, newline="\n")
    # Not sys.stdin: Python aborts at exit if a background thread is still waiting on that object.
    return open(path or 0, encoding=encoding, newline="\n", closefd=path is not None)


def read_lines(path: Path, encoding: str = "utf-8", key: str | None = "encoding") -> list[str]:
    """All the lines, each whole. `key` is the setting through which the user names the encoding, if any."""
    lines = []
    for number, line in enumerate(iter_lines(path, encoding, key), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise WidebeamError(f"{path}, line {number}, is over the limit of {MAX_LINE_LENGTH:,} characters")
        lines.append(line)
    return lines

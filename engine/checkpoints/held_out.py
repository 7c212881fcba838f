"""How a training run keeps track of its validation and test text.

Generated text is copied into the run's `splits/` folder. Any other text stays where it is, and training.json records
its paths and checksums, so that the folder can be shared.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from engine.checkpoints.runs import RECIPE
from engine.datasets import pairs_file
from engine.datasets.pairs import Pairs
from engine.errors import WidebeamError
from engine.io.files import read_lines, version_of
from engine.io.outputs import write_lines
from engine.io.tables import Row

KEY = "held_out"
"""In training.json: for each split, a reference to its source file and one to its target file, or one to rows of a
table."""

_INSTEAD = "give source= and reference=, or test_set="


def _copies(folder: Path, split: str) -> list[Path]:
    return [folder / "splits" / f"{split}.{side}" for side in ("source", "target")]


def _checksum(lines: Iterable[str]) -> str:
    """The SHA-256 of the lines in UTF-8, each ending in LF.

    For a plain file in that form, `sha256sum` gives the same.
    """
    return sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()


def reference(path: Path, encoding: str, lines: Sequence[str]) -> dict[str, str]:
    return {"path": str(path.absolute()), "encoding": encoding, "sha256": _checksum(lines)}


def rows_reference(file: pairs_file.PairsFile, columns: Sequence[int], pairs: Pairs) -> dict[str, Any]:
    """A record that finds these pairs in their table again, by line number.

    Rows may later be added at the table's end.
    """
    texts, lines = [*pairs.side(0), *pairs.side(1)], " ".join(str(file.lines[place]) for place in pairs.places)
    return reference(file.path, file.encoding, texts) | {"columns": [c + 1 for c in columns], "lines": lines}


def write_copy(folder: Path, split: str, pairs: Pairs) -> None:
    for path, lines in zip(_copies(folder, split), zip(*pairs, strict=True), strict=True):
        write_lines(path, lines)


def remove_copy(folder: Path, split: str) -> None:
    for path in _copies(folder, split):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / "splits").rmdir()


def read(folder: Path, split: str) -> list[list[str]]:
    """The sources and the targets of a run's "val" or "test" split."""
    copies = _copies(folder, split)
    if copies[0].is_file():
        return [read_lines(path) for path in copies]
    name = f"the {split} split of {folder}"
    try:
        record = json.loads((folder / RECIPE).read_bytes()) if (folder / RECIPE).is_file() else {}
        place = record.get(KEY, {}).get(split, ())
        if isinstance(place, dict):
            cells = partial(_cells, tuple(place["columns"]), frozenset(map(int, place["lines"].split())))
            texts = _read_unchanged(place, cells, name)
            return [texts[: len(texts) // 2], texts[len(texts) // 2 :]]
        if len(place) != 2:
            raise WidebeamError(f"this model has no {split} split of its own: {_INSTEAD}")
        return [_read_unchanged(side, read_lines, name) for side in place]
    except WidebeamError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise WidebeamError(f"{folder / RECIPE} is damaged ({error}): {_INSTEAD}") from None


def _cells(columns: tuple[int, ...], lines: frozenset[int], path: Path, encoding: str) -> list[str]:
    """The cells on these lines of a table: all of the first column's, and then all of the second's."""
    return [row.cell(column - 1) for column in columns for row in _rows(lines, path, encoding, version_of(path))]


@lru_cache(maxsize=2)  # every cell of a sweep asks, and the table may have millions of rows
def _rows(lines: frozenset[int], path: Path, encoding: str, version: object) -> list[Row]:
    return [row for row in pairs_file.rows(path, encoding, "encoding") if row.line in lines]


def _read_unchanged(place: dict[str, Any], read: Callable[[Path, str], list[str]], name: str) -> list[str]:
    path = Path(place["path"])
    if not path.is_file():
        raise WidebeamError(f"{name} was read from {path}, which has moved or is on another machine: {_INSTEAD}")
    try:
        lines = read(path, place["encoding"])
    except WidebeamError as error:
        raise WidebeamError(f"{name} has changed since training, or cannot be read ({error}): {_INSTEAD}") from None
    if _checksum(lines) != place["sha256"]:
        raise WidebeamError(f"{name} was read from {path}, which has changed since training: {_INSTEAD}")
    return lines

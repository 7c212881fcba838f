"""Which row of a corpus's table has the headings, and which columns hold the sources, the targets and the splits."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from engine.datasets.headers import SOURCE, TARGET, Heading, Pair, are_headings, choose, read_heading
from engine.errors import WidebeamError
from engine.io.tables import Column, Row, find_column, show_columns
from engine.languages.codes import heading_language

KEYS = ("data.source", "data.target")
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_TOP_ROWS = 10  # the headings are among so many
_SIDES = {
    **dict.fromkeys(["input", "question", "prompt", "article", "document", "dialogue"], SOURCE),
    **dict.fromkeys(["audio", "path", "file", "filename", "filepath", "wav", "recording"], SOURCE),
    **dict.fromkeys(["output", "answer", "reply", "response", "completion", "summary", "highlights"], TARGET),
    **dict.fromkeys(["reference", "transcript", "transcription"], TARGET),
}
_TEXTS = {"text", "sentence", "segment", "name"}  # alone, the source; but beside `audio`, the target


class PairColumns:
    """What the first rows of a table say. `names` are the user's choices, and `model` the languages that are wanted.

    A name is a heading, a number from 1, or a language.
    """

    def __init__(self, path: Path, rows: Sequence[Row], names: Sequence[Column | None], model: Pair) -> None:
        self._path, self._names = path, names
        first = next((place for place, row in enumerate(rows) if len(row.filled) > 1), None)
        if first is None:
            problem = "has only one column" if rows else "is empty"
            raise WidebeamError(f"{path} {problem}: it needs a source and its target in each row")
        self._top = rows[first:]
        named = [heading_language(name) if isinstance(name, str) else "" for name in names]
        self._wanted = named[SOURCE] or model[SOURCE], named[TARGET] or model[TARGET]
        place = self._find_headings()
        self.headings = None if place is None else self._top[place]
        self.start = first if place is None else first + place + 1  # the first row of pairs
        self.titles = rows[: first + (place or 0)]
        self._body = [row for row in rows[self.start :] if not self.headings or row.cells != self.headings.cells]
        widths = Counter(row.width for row in self._body if len(row.filled) > 1)
        self.width = self.headings.width if self.headings else widths.most_common(1)[0][0]
        self._said = self._read(self.headings)
        self.split = next(filter(self._holds_splits, self._said), None)
        self.columns = self._choose()
        source, target = (self._said.get(column, Heading()).language for column in self.columns)
        self.languages = source or named[SOURCE], target or named[TARGET]
        for key, name, found, fixed in zip(KEYS, names, self.languages, model, strict=True):
            if isinstance(name, str) and found and fixed and found != fixed:
                raise self._refusal(
                    f"{key}={name} is in another language than the model's ({fixed})",
                    "If you do mean that column, name it by its number",
                )

    def describe(self) -> str:
        source, target = (f"{c + 1} ({self.headings.cell(c)})" if self.headings else c + 1 for c in self.columns)
        titles = "".join(f"; line {row.line} ({row.cells[row.filled[0]][:40]!r}) is a title" for row in self.titles[:3])
        return f"sources in column {source} and targets in {target}{'' if self.headings else ', no headings'}{titles}"

    def _find_headings(self) -> int | None:
        top, names = self._top[:_TOP_ROWS], [name for name in self._names if isinstance(name, str)]
        if top[0].line == 0:  # the keys of JSON Lines
            return 0
        for place, row in enumerate(top):
            if names and all(_find(name, row.cells) is not None for name in names):
                return place
        # A language is no heading in a column that is mostly languages, as in `Hello,Hallo,en,de`.
        codes = Counter(c for row in top for c in row.filled if read_heading(row.cells[c], self._wanted).language)
        for place, row in enumerate(top):
            said = self._read(row) | {
                column: Heading() for column in row.filled if codes[column] > max(2, len(top) / 2)
            }
            if are_headings(said, self._wanted) in ((True, None) if place == 0 else (True,)):
                return place
        if any(_is_number(self._top[1:], c) and not _is_number(top, c) for c in top[0].filled) and len(top) > 2:
            return 0 if _looks_like_headings(top[0]) else None
        longest = [max(len(cell.split()) for cell in row.cells) for row in self._top[1:]]
        are_named = any(isinstance(name, int) or (name and not heading_language(name)) for name in self._names)
        if _looks_like_headings(top[0]) and median(longest or [0]) > 5 and not are_named:
            raise self._refusal(
                f"line {top[0].line} could be a pair, or headings",
                "If it has the headings, name the columns by them, as in "
                f"data.source={top[0].cells[top[0].filled[0]]!r}. If not, use data.source=1 data.target=2",
            )
        return None

    def _read(self, row: Row | None) -> dict[int, Heading]:
        if row is None:
            return {}
        cells = {
            column: row.cells[column].rpartition(".")[2] if row.line == 0 else row.cells[column]
            for column in row.filled
        }
        plain = [column for column, cell in cells.items() if cell.lower() in _TEXTS - {"name"}]
        said = {column: _heading(cell, self._wanted) for column, cell in cells.items() if column not in plain}
        side = TARGET if Heading(SOURCE) in said.values() else SOURCE
        return said | dict.fromkeys(plain, Heading() if Heading(side) in said.values() else Heading(side))

    def _holds_splits(self, column: int) -> bool:
        assert self.headings is not None
        is_named = self.headings.cell(column).lower() in ("split", "set", "subset", "partition")
        return is_named and any(row.cell(column).lower() in SPLITS for row in self._body)

    def _choose(self) -> tuple[int, int]:
        source, target = found = [self._named(key, name) for key, name in zip(KEYS, self._names, strict=True)]
        if source is not None and target is not None:
            if source == target:
                raise self._refusal(f"data.source and data.target are both column {source + 1}")
            return source, target
        columns = {c for row in self._body for c in row.filled if c < self.width} - {self.split}
        columns |= self._said.keys() - {self.split} if len(columns) < 2 else set()
        words = {column for column in columns if column in found or not _is_number(self._body, column)}
        said = {column: self._said.get(column, Heading()) for column in sorted(words if len(words) > 1 else columns)}
        wanted = list(self._wanted)
        for side, column in enumerate(found):
            if column is not None:
                said = {c: heading for c, heading in said.items() if heading.side != side} | {column: Heading(side)}
                wanted[side] = ""
        chosen = choose(said, (wanted[SOURCE], wanted[TARGET]))
        if chosen is None:
            direction = " for {} to {}".format(*self._wanted) if all(self._wanted) else ""
            raise self._refusal(f"it does not say which columns hold the sources and the targets{direction}")
        if not any(self._wanted) and found == [None, None]:
            self._check_direction(*(said[column] for column in chosen))
        return chosen

    def _check_direction(self, source: Heading, target: Heading) -> None:
        """Refuse to guess the direction from the columns' order, unless English comes first, as by default."""
        if self.headings is None or source.side is not None or target.side is not None or source.language == "en":
            return
        if source.language or target.language or self.headings.line == 0:  # the keys of JSON have no order
            raise self._refusal("its headings do not say which side is the source", "Name that with data.source=")

    def _named(self, key: str, name: Column | None) -> int | None:
        """The column that the user named.

        None if there is no name, or if it is a language that no heading spells that way.
        """
        if name is None:
            return None
        column = _find(name, [self.headings.cell(c) if self.headings else "" for c in range(self.width)])
        if column is None and not (isinstance(name, str) and heading_language(name)):
            raise self._refusal(f"{key}={name} does not name one of its columns")
        return column

    def _refusal(self, problem: str, advice: str = "") -> WidebeamError:
        advice = advice or "Name the two by heading or number, as in data.source=1 data.target=2"
        return WidebeamError(
            f"cannot read {self._path}: {problem}. Its columns are\n{show_columns(self._top)}\n{advice}"
        )


def _find(name: Column, headings: Sequence[str]) -> int | None:
    """`en` also finds `translation.en`."""
    column = find_column(name, headings)
    return find_column(name, [heading.rpartition(".")[2] for heading in headings]) if column is None else column


def _heading(cell: str, model: Pair) -> Heading:
    words = [word for word in re.split(r"[\s_-]+", cell.lower()) if word not in _TEXTS]
    sides = {_SIDES.get(word, _SIDES.get(word.removesuffix("s"))) for word in words}
    if len(sides) == 1 and None not in sides:
        return Heading(sides.pop())
    return read_heading(re.sub(r"(?i)sentence|segment", "text", cell), model)


def _is_number(rows: Sequence[Row], column: int) -> bool:
    """Whether the column has no letters, as with numbers and dates."""
    return not any(any(map(str.isalpha, row.cell(column))) for row in rows)


def _looks_like_headings(row: Row) -> bool:
    return all(re.fullmatch(r"[\w()#/ -]{0,30}", cell) and len(cell.split()) <= 3 for cell in row.cells)

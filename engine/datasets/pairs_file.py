"""A corpus in one file: TSV, CSV or JSON Lines, which may be gzipped."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from engine.datasets.pair_columns import SPLITS, PairColumns
from engine.datasets.pairs import Pairs
from engine.errors import WidebeamError
from engine.io import json_lines
from engine.io.files import is_blank
from engine.io.tables import Row, Table
from engine.languages.codes import language_code

MAX_PAIRS = 50_000_000
_BINARY_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow")  # reading one names its format
SUFFIXES = (".tsv", ".tab", ".csv", *json_lines.SUFFIXES, *_BINARY_TABLE_SUFFIXES)

_SAMPLE = 200  # rows that decide the columns
_MOST_RAGGED = 0.01  # a share of the rows. More is a sign that the file is being misread
_BLANK, _RAGGED = "with a blank side", "with more cells than the others"

log = logging.getLogger(__name__)


def has_table_suffix(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in SUFFIXES


def check_exists(path: Path) -> None:
    """Refuse anything but an existing file. A table is read more than once, so a pipe will not do."""
    if not path.is_file():
        raise WidebeamError(f"cannot read {path}: {'it is not a file' if path.exists() else 'there is no such file'}")


def rows(path: Path, encoding: str, key: str) -> Iterator[Row]:
    check_exists(path)
    if json_lines.is_json(path, encoding, key):
        return json_lines.rows(path, encoding, key)
    return iter(Table(path, encoding, key, bare_quotes=True))


class PairsFile:
    """Reads the file whole, and logs what it read and skipped.

    `names` are what the user typed for the source's column and the target's, and `languages` are the model's. `key` is
    the setting that names the encoding.
    """

    def __init__(
        self,
        path: Path,
        names: Sequence[str | None] = (None, None),
        languages: Sequence[str | None] = (None, None),
        encoding: str = "utf-8",
        key: str = "encoding",
    ) -> None:
        self.path, self.encoding = path, encoding
        remaining = rows(path, encoding, key)
        sample = list(islice(remaining, _SAMPLE))
        columns = [int(name) if name and name.isdecimal() else name for name in names]
        self.layout = PairColumns(path, sample, columns, (language_code(languages[0]), language_code(languages[1])))
        self.lines = array("q")  # where each pair starts
        self.splits: list[str] = []  # each pair's, if the file has a column of them
        self._undivided = 0  # rows with no separator
        self._skipped: dict[str, list[int]] = defaultdict(list)
        try:
            self.pairs = Pairs(self._pairs(chain(sample[self.layout.start :], remaining)))
        except UnicodeError as error:  # JSON can spell half of a surrogate pair
            raise WidebeamError(f"{path}, line {self.lines[-1]}, is not valid Unicode: {error}") from None
        self._report()

    def _pairs(self, body: Iterable[Row]) -> Iterator[tuple[str, str]]:
        layout, (first, second) = self.layout, self.layout.columns
        headings = layout.headings and layout.headings.line and layout.headings.cells  # joined files repeat them
        for row in body:
            source, target = row.cell(first), row.cell(second)
            if len(row.cells) > layout.width:
                self._skipped[_RAGGED].append(row.line)
            elif is_blank(source) or is_blank(target):
                self._skipped[_BLANK].append(row.line)
                self._undivided += row.width == 1
            elif json_lines.NotText in (type(source), type(target)):
                raise WidebeamError(f"{self.path}, line {row.line}, has a list where a source or a target should be")
            elif len(self.lines) == MAX_PAIRS:
                raise WidebeamError(f"{self.path} has over {MAX_PAIRS:,} pairs, which is the limit")
            elif row.cells != headings:
                self.lines.append(row.line)
                if layout.split is not None:
                    self.splits.append(self._split(row.cell(layout.split), row.line))
                yield source, target

    def _split(self, name: str, line: int) -> str:
        if name.lower() not in SPLITS:
            raise WidebeamError(f"{self.path}, line {line}: its split must be train, val or test, not {name!r}")
        return SPLITS[name.lower()]

    def _report(self) -> None:
        if self._undivided > len(self.pairs):  # a few sentences with commas are no table
            raise WidebeamError(
                f"{self.path} has only one column in most rows: it needs a source and its target in each"
            )
        ragged = self._skipped.get(_RAGGED, [])
        if len(ragged) > _MOST_RAGGED * len(self.pairs):
            raise WidebeamError(
                f"{self.path} has {self.layout.width} columns, but more cells than that in {len(ragged):,} row(s) "
                f"({_some(ragged)}): put quotes around any text that holds the separator, or give each column a heading"
            )
        skipped = "".join(f". Skipped {len(at):,} row(s) {why} ({_some(at)})" for why, at in self._skipped.items())
        if not len(self.pairs):
            raise WidebeamError(f"{self.path} has no pairs, with {self.layout.describe()}{skipped}")
        level = logging.WARNING if skipped else logging.INFO
        log.log(level, f"Read {len(self.pairs):,} pairs from {self.path}: {self.layout.describe()}{skipped}")


def _some(lines: Sequence[int]) -> str:
    return f"line {', '.join(map(str, lines[:5]))}{', ...' * (len(lines) > 5)}"

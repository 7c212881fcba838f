"""Tables as spreadsheets save them, read one row at a time. What the columns mean is for the caller to say."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import WidebeamError
from engine.io.files import is_blank, iter_lines

Column = str | int
"""A column's heading, or its number from 1."""

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
_MARKDOWN_RULE = re.compile(r"[-: ]+")  # the row under a Markdown table's headings
_SAMPLE_LINES = 200  # the separator is chosen from so many
_SAMPLE_QUOTES = 1000  # and what quotes mean, from at least so many
_QUOTED_CELL = re.compile(r'(?<![^\t\n]) *+"((?:[^"\t]|"")*+)" *(?![^\t\n])')  # between tabs
_HAS_QUOTE = re.compile(r'"[^\t\n]*')


class Row(NamedTuple):
    line: int  # where it starts in the file
    cells: list[str]  # stripped, and without the empty ones at the end
    width: int  # how many cells it had with those

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell]


class Table:
    """A file, which may be gzipped, to be iterated over once. Blank rows are left out.

    `key` is the setting through which the user names the encoding. With `bare_quotes`, a file with tabs may use quotes
    as plain text, as published corpora do; finding that out may take a pass over the file.
    """

    def __init__(self, path: Path, encoding: str = "utf-8", key: str = "encoding", bare_quotes: bool = False) -> None:
        lines = iter_lines(path, encoding, key)
        sample = list(islice(lines, _SAMPLE_LINES))
        # Excel's way to name the separator is a first line such as "sep=;".
        if named := re.fullmatch(r'"?sep=(.)"?\1*', "".join(sample[:1])):
            sample[0] = ""
        self.path, self.separator = path, named[1] if named else _separator(sample, path)
        self._lines = chain(sample, lines)
        self._is_bare = bare_quotes and self.separator == "\t" and _quotes_are_text(iter_lines(path, encoding, key))

    def __iter__(self) -> Iterator[Row]:
        lines = (f"{line}\n" for line in self._lines)
        quoting: Any = csv.QUOTE_NONE if self._is_bare else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True, quoting=quoting)
        start = 1
        try:
            for cells in reader:
                width = len(cells)
                while cells and is_blank(cells[-1]):
                    cells.pop()
                if cells and not (self.separator == "|" and _MARKDOWN_RULE.fullmatch("".join(cells))):
                    yield Row(start, [cell.strip() for cell in cells], width)
                start = reader.line_num + 1
        except csv.Error as error:
            if self._is_bare:
                raise WidebeamError(f"{self.path}, line {start}: {error}") from None
            raise WidebeamError(
                f"{self.path}, line {start}: {error}. A cell that starts with a quote must end with one, "
                'and have any other written twice, as in """smart"" phone"'
            ) from None


def find_column(column: Column, headings: Sequence[str]) -> int | None:
    """The index of a column, or None unless there is exactly one. Headings match in any case."""
    if isinstance(column, int):
        return column - 1 if 1 <= column <= len(headings) else None
    found = [index for index, heading in enumerate(headings) if heading.casefold() == column.strip().casefold()]
    return found[0] if len(found) == 1 else None


def show_columns(rows: Sequence[Row]) -> str:
    """For a message: each column's number and first few cells, on a line of its own."""
    rows = rows[:3]
    columns = range(min(max(len(row.cells) for row in rows), 40))
    return "\n".join(f"  {c + 1}: {', '.join(repr(row.cell(c)[:30]) for row in rows)}" for c in columns)


def _quotes_are_text(lines: Iterator[str]) -> bool:
    """Whether more cells have quotes that no spreadsheet would write, than quotes that only a spreadsheet would."""
    votes, seen, quotes_all = 0, 0, None
    while seen < _SAMPLE_QUOTES and (chunk := "\n".join(islice(lines, 10_000))):
        seen += chunk.count('"')
        if '"' not in chunk:
            quotes_all = bool(quotes_all)
            continue
        quoted = _QUOTED_CELL.findall(chunk)
        if quotes_all is None:
            quotes_all = 2 * len(quoted) > chunk.count("\t") and len(quoted) > 1
        needed = sum(quotes_all or '"' in cell or "\n" in cell for cell in quoted)
        needless = 0 if quotes_all else sum(not re.search('[",;\n]', cell) for cell in quoted)  # Excel quotes commas
        votes += len(_HAS_QUOTE.findall(_QUOTED_CELL.sub("", chunk))) + needless - needed
    return votes > 0


def _separator(sample: Sequence[str], path: Path) -> str:
    """The mark that gives the most lines one number of cells. Tabs win a tie, since text seldom has them."""
    scores, text = {}, "\n".join(sample)
    for mark in _SEPARATORS:
        rows = csv.reader((line.replace("\r", " ") for line in sample), delimiter=mark, skipinitialspace=True)
        widths, start = Counter[int](), 0
        with suppress(csv.Error):  # a cell over the size limit, as an unclosed quote can make
            for cells in rows:
                widths[len(cells)] += (rows.line_num - start) * (sum(bool(cell.strip()) for cell in cells) > 1)
                start = rows.line_num
        if mark == "\t":  # whose quotes may be plain text
            scores[mark] = max(widths.total(), sum(mark in line.strip() for line in sample)), True
        else:  # a mark that is always followed by a space is punctuation, if there is another as good
            scores[mark] = max(widths.values(), default=0), text.count(mark) > text.count(f"{mark} ")
    best = [mark for mark in scores if scores[mark] == max(scores.values())]
    if len(best) > 1 and best[0] != "\t":
        raise WidebeamError(
            f"{path} could be separated by {' or by '.join(_SEPARATORS[mark] for mark in best)}: "
            f"save it with tabs, or name the separator on a first line such as sep={best[0]}"
        )
    is_punctuation = best[0] != "\t" and not scores[best[0]][1]
    if is_punctuation and (
        {".tsv", ".tab"} & set(map(str.lower, path.suffixes)) or all("\t" in line for line in sample if line)
    ):
        return "\t"  # a file of tabs with a missing or empty column, whose sentences have commas
    return best[0]

"""Finding a glossary's entries in a table. Where the table leaves doubt, it is refused with its columns shown."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from engine.datasets.headers import Heading, Pair, are_headings, choose, read_heading
from engine.errors import WidebeamError
from engine.io.tables import Column, Row, Table, find_column, show_columns
from engine.languages.characters import visible
from engine.languages.codes import heading_language

MAX_ROWS = 1_000_000
_TOP_ROWS = 10  # the headings are among so many


class GlossaryFile:
    """`names` are the two columns that the user chose, if any, and `model` is the pair of languages that is wanted."""

    def __init__(self, table: Table, names: Sequence[Column] | None, model: Pair) -> None:
        self.path, self._separator, self._names, self._model = table.path, table.separator, names, model
        rows = list(islice((_cleaned(row) for row in table if not row.cells[0].startswith("# ")), MAX_ROWS + 1))
        if len(rows) > MAX_ROWS:
            raise WidebeamError(f"{self.path} has over {MAX_ROWS:,} rows, which is the limit for a glossary")
        first = next((place for place, row in enumerate(rows) if len(row.filled) > 1), None)
        if first is None:
            raise WidebeamError(f"{self.path} has no terms: it needs two columns, the source term and its translation")
        self._from_first = rows[first:]
        place = self._find_headings(self._from_first)
        self._above = rows[: first + (place or 0)]  # titles
        self._headings = None if place is None else self._from_first[place]
        self._rows = self._from_first
        if self._headings:  # files that were joined repeat them
            self._rows = [row for row in self._rows[place:] if row.cells != self._headings.cells]
        self._code_columns = _language_columns(self._rows)
        self.languages: Pair = ("", "")  # as far as the file says
        self.columns = self._named_columns(names) if names else self._evident_columns()
        self._keep_one_pair()

    def entries(self) -> Iterator[tuple[int, str, str]]:
        """Each entry's line number, source term and translation."""
        # In a table of several languages, it is usual for some terms to have no translation yet.
        may_have_gaps = sum(bool(heading.language) for heading in self._read(self._headings).values()) > 2
        width = (self._headings or self._rows[0]).width
        for row in self._rows:
            source, target = map(row.cell, self.columns)
            where = f"{self.path}, line {row.line}"
            if len(row.cells) > width and self._separator != "\t":
                raise WidebeamError(f"{where}, has more cells than the first row: quote any with {self._separator!r}")
            if source and target:
                yield row.line, source, target
            elif (source or target) and not may_have_gaps:
                raise WidebeamError(f"{where} ({source or target!r}) needs a source term and its translation")

    def describe(self) -> str:
        names = [f"{c + 1} ({self._headings.cell(c)})" if self._headings else str(c + 1) for c in self.columns]
        skipped = "".join(f"; line {row.line} ({row.cell(row.filled[0])!r}) is a title" for row in self._above[:3])
        return f"columns {' and '.join(names)}{skipped}"

    def _find_headings(self, rows: list[Row]) -> int | None:
        """The index of the row that has the headings, or None if no row has."""
        names = [name for name in self._names or () if isinstance(name, str)]
        top = rows[:_TOP_ROWS]
        # A language is no heading in a column that is mostly languages, as the last two of `lamp,Lampe,EN,DE` are.
        codes = Counter(column for row in top for column in row.filled if heading_language(row.cells[column]))
        for place, row in enumerate(top):
            if names:
                verdict: bool | None = all(find_column(name, row.cells) is not None for name in names)
            else:
                cells = self._read(row)
                if len(cells) > 2:
                    cells |= {column: Heading() for column in cells if codes[column] > len(top) / 2}
                verdict = are_headings(cells, self._model)
            if verdict:
                return place
            if verdict is None and place == 0 and not self._names:
                raise self._refusal(
                    f"line {row.line} could be an entry, or headings that name languages",
                    f"If it is an entry, set glossary_columns=[{','.join(str(c + 1) for c in row.filled)}]. "
                    f"If not, name the columns by their headings, as in [{','.join(filter(None, row.cells))}]",
                )
        # A word above a column of numbers or of language codes is a heading too.
        unlike_terms = (_numeric_columns(rows[1:]), _language_columns(rows[1:]))
        if len(rows[0].filled) > 2 and unlike_terms != (_numeric_columns(rows), _language_columns(rows)):
            return 0 if len(rows) > 1 else None
        return None

    def _read(self, row: Row | None) -> dict[int, Heading]:
        return {column: read_heading(row.cells[column], self._model) for column in row.filled} if row else {}

    def _named_columns(self, names: Sequence[Column]) -> tuple[int, int]:
        columns = range(max(len(row.cells) for row in self._from_first))
        headings = [self._headings.cell(column) if self._headings else "" for column in columns]
        source, target = (find_column(name, headings) for name in names)
        if source is None or target is None or source == target:
            raise self._refusal(f"{list(names)} does not name two of its columns")
        return source, target

    def _evident_columns(self) -> tuple[int, int]:
        headings = self._read(self._headings)
        columns = {column for row in self._rows for column in row.filled} | set(headings)
        for unlike_terms in (self._code_columns, _numeric_columns(self._rows)):
            if len(columns - set(unlike_terms)) >= 2:
                columns -= set(unlike_terms)
        # Past the first two, a column with no known heading and far fewer values than they have holds notes.
        # One that names languages might say that some rows are not the model's, so it leaves doubt.
        values = {column: len({row.cell(column) for row in self._rows} - {""}) for column in columns}
        fewest = min((values[column] for column in sorted(columns)[:2]), default=0)
        for column in sorted(columns)[2:]:
            is_sparse = 2 * values[column] <= fewest and not heading_language(self._rows[0].cell(column))
            if is_sparse and headings.get(column, Heading()) == Heading():
                columns.remove(column)
        chosen = choose({column: headings.get(column, Heading()) for column in sorted(columns)}, self._model)
        if chosen is None:
            direction = f" for {self._model[0]} to {self._model[1]}" if all(self._model) else ""
            raise self._refusal(f"it does not say which columns hold the terms and their translations{direction}")
        source, target = (headings.get(column, Heading()).language for column in chosen)
        self.languages = source, target
        return chosen

    def _keep_one_pair(self) -> None:
        """Where each row names its own languages, as in `lamp,Lampe,EN,DE`, keep the model's rows."""
        columns = [column for column in self._code_columns if column not in self.columns]
        if len(columns) != 2:
            return
        if self._headings and self._headings.cell(columns[0]).lower().startswith(("target", "tgt", "trg")):
            columns.reverse()
        pairs = [(heading_language(row.cell(columns[0])), heading_language(row.cell(columns[1]))) for row in self._rows]
        wanted = {pair for pair in pairs if all(ours in ("", its) for ours, its in zip(self._model, pair, strict=True))}
        if len(wanted) != 1:
            has = ", ".join(f"{source} to {target}" for source, target in sorted(set(pairs)))
            problem = "the model does not say which is wanted" if wanted else "none is the model's direction"
            raise WidebeamError(f"{self.path} has entries from {has}, and {problem}: give it the entries of one pair")
        (self.languages,) = wanted
        self._rows = [row for row, pair in zip(self._rows, pairs, strict=True) if pair == self.languages]

    def _refusal(self, problem: str, advice: str = "") -> WidebeamError:
        advice = advice or "Name the source and target columns by heading or number, as in glossary_columns=[1,2]"
        return WidebeamError(
            f"cannot read the glossary {self.path}: {problem}. Its columns are\n{show_columns(self._from_first)}\n"
            f"{advice}. In Python, that is Glossary.read(path, columns=[...])"
        )


def clean_cell(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(visible(cell).split()))


def _cleaned(row: Row) -> Row:
    return row._replace(cells=list(map(clean_cell, row.cells)))


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    """The columns with no letter in any row, such as those of numbers or dates."""
    columns = rows[0].filled if rows else []
    return [column for column in columns if not any(any(map(str.isalpha, row.cell(column))) for row in rows)]


def _language_columns(rows: Sequence[Row]) -> list[int]:
    """The two that name a language in every row, if there are two and room for terms beside them."""
    columns = rows[0].filled if rows else []
    found = [column for column in columns if all(heading_language(row.cell(column)) for row in rows)]
    return found if len(found) == 2 and len(columns) >= 4 else []

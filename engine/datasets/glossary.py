"""A glossary: source terms, and the translation that each must get."""

import logging
import os
from collections.abc import Mapping, Sequence

from engine.datasets.glossary_file import GlossaryFile
from engine.datasets.headers import Pair
from engine.errors import WidebeamError, check_text
from engine.io.paths import expanded
from engine.io.tables import Column, Table
from engine.languages.codes import is_one_language, language_code
from engine.languages.words import normalised, words

MAX_TERMS, MAX_TERM_LENGTH = 64, 200  # per sentence; characters

Languages = tuple[str | None, str | None]  # a model's source and target, by any of their names

log = logging.getLogger(__name__)


class Glossary:
    """A term in lower case matches in any case; one with capitals only as written. The longest match wins."""

    def __init__(self, terms: Mapping[str, str], languages: Pair = ("", "")) -> None:
        self.languages = languages
        self.terms: dict[tuple[str, ...], str] = {}
        for source, target in terms.items():
            if not all(isinstance(side, str) and normalised(side) for side in (source, target)):
                raise WidebeamError(f"a glossary entry needs text on both sides, not {source!r} and {target!r}")
            for side in (source, target):
                check_text(side, f"the glossary entry {source[:40]!r}")
            if max(len(source), len(target)) > MAX_TERM_LENGTH:
                raise WidebeamError(f"the glossary entry {source[:40]!r} is over {MAX_TERM_LENGTH} characters")
            self.terms[words(source)] = " ".join(target.split())
        self._longest = max(map(len, self.terms), default=1)

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        encoding: str = "utf-8",
        *,
        columns: Sequence[Column] | None = None,
        languages: Languages = (None, None),
    ) -> "Glossary":
        """Read a table. `columns` names the source's column and the target's, by heading or by number from 1.

        Without it, the headings choose the columns, with the help of the model's `languages`.
        """
        if not isinstance(path, str | os.PathLike):
            raise WidebeamError(f"a glossary must be a path, a dict or a Glossary, not {type(path).__name__}")
        if columns is not None and not _is_two_columns(columns):
            raise WidebeamError(f"glossary_columns must be two headings or numbers, such as [1,2], not {columns!r}")
        file = GlossaryFile(Table(expanded(path), encoding, "glossary_encoding"), columns, _codes(languages))
        terms: dict[str, str] = {}
        for number, source, target in file.entries():
            if (earlier := terms.setdefault(normalised(source), target)) != target:
                raise WidebeamError(f"{path}, line {number}: {source!r} is given as both {earlier!r} and {target!r}")
        if not terms:
            raise WidebeamError(f"{path} has no terms in {file.describe()}")
        glossary, first = cls(terms, file.languages), next(iter(terms.items()))
        log.info("Read %d term(s) from %s, %s. The first is %r to %r", len(terms), path, file.describe(), *first)
        return glossary

    def check_languages(self, languages: Languages) -> None:
        """Refuse a glossary whose file said that it is for other languages than the model's."""
        model = _codes(languages) if any(self.languages) else ("", "")
        if any(ours and theirs and ours != theirs for ours, theirs in zip(self.languages, model, strict=True)):
            ours, theirs = (" to ".join(code or "?" for code in pair) for pair in (self.languages, model))
            raise WidebeamError(
                f"the glossary goes from {ours}, but the model from {theirs}: "
                "pass its path instead, or choose its columns with Glossary.read(path, columns=[...])"
            )

    def has(self, word: str) -> bool:
        """Whether this one word is a term."""
        return (word,) in self.terms or (word.lower(),) in self.terms

    def find(self, text: str) -> list[str]:
        """The translations of the terms that occur in the text as whole words."""
        given, found, start = words(text), [], 0
        lower = tuple(word.lower() for word in given)
        while start < len(given):
            for end in range(min(start + self._longest, len(given)), start, -1):
                if target := self.terms.get(given[start:end]) or self.terms.get(lower[start:end]):
                    found.append(target)
                    break
            start = end
        return found


def _is_two_columns(columns: object) -> bool:
    return isinstance(columns, list | tuple) and len(columns) == 2 and all(isinstance(c, Column) for c in columns)


def _codes(languages: Languages) -> Pair:
    source, target = (language_code(name) if name and is_one_language(name) else "" for name in languages)
    return source, target

"""What it takes to resume an OUTPUT.partial of format 1. These rules describe stored files, so they never change."""

import re
import unicodedata
from itertools import permutations
from pathlib import Path
from typing import Any

from engine.checkpoints.digest import FORMAT_1_FILES, digest, model_digest
from engine.checkpoints.hub import locate
from engine.datasets.glossary_file import clean_cell
from engine.io.outputs import writing
from engine.io.paths import expanded
from engine.io.tables import Table
from engine.languages.words import words

_SETTINGS = ("task", "source_prefix", "source_lang", "target_lang", "max_source_len", "reverse_prefix")
_WORD = re.compile(r"(?:[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0900-\u0dff])+|\S")


def identities(values: dict[str, Any]) -> list[str]:
    """The digests that the first line of a run with these settings may end in."""
    if values["revision"] or values["subfolder"] or values["protect"]:  # format 1 had none of these
        return []
    names = (*values["checkpoint"], values["anti_lm"], values["reverse"])
    models = [name and model_digest(locate(name), FORMAT_1_FILES) for name in names]
    terms = values["glossary"] and _terms(values)
    settings = {key: values[key] for key in _SETTINGS}
    # Lines that carry their own prompt need source_prefix="", which format 1 could leave unset.
    spellings = [settings, settings | {"source_prefix": settings["source_prefix"] or None}]
    return [
        digest([values["format"], values["split_sentences"], digest(models, spelling, terms, values["truncate"])])
        for spelling in spellings
    ]


def _terms(values: dict[str, Any]) -> list[tuple[tuple[str, ...], str]]:
    """The glossary's entries as format 1 spelt them. It kept invisible characters, so they are taken from the file."""
    terms = {}
    for row in Table(expanded(values["glossary_file"]), values["glossary_encoding"]):
        for source, target in permutations(row.cells, 2):
            if values["glossary"].terms.get(words(source)) == clean_cell(target):
                plain = unicodedata.normalize("NFKC", source).replace("’", "'")
                terms[tuple(_WORD.findall(plain))] = " ".join(target.split())
    return sorted(terms.items())


def restore_previous(output: Path) -> None:
    """Format 1 kept an older output as OUTPUT.previous during the run. Give it its name back."""
    previous = output.with_name(f"{output.name}.previous")
    if previous.is_file() and not output.exists():
        with writing(output):
            previous.replace(output)

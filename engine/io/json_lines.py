"""JSON Lines as the rows of a table, under a row of headings made from the keys."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engine.errors import WidebeamError
from engine.io.files import is_blank, iter_lines
from engine.io.tables import Row
from engine.results import MAX_LINE_LENGTH

SUFFIXES = (".jsonl", ".ndjson", ".json")
_SAMPLE = 200  # the keys are taken from so many objects


class NotText(str):
    """The cell of a value that is a list."""


def is_json(path: Path, encoding: str, key: str) -> bool:
    first = next((line for line in iter_lines(path, encoding, key) if not is_blank(line)), "")
    return first.lstrip().startswith('{"') or any(suffix.lower() in SUFFIXES for suffix in path.suffixes[-2:])


def rows(path: Path, encoding: str, key: str) -> Iterator[Row]:
    """The headings are on line 0. A nested key, as in {"translation": {"en": ...}}, is `translation.en`."""
    objects = _objects(path, encoding, key)
    sample = list(islice(objects, _SAMPLE))
    fullest = sorted((cells for _, cells in sample), key=len, reverse=True)
    keys = list(dict.fromkeys(name for cells in fullest for name in cells))
    if keys:
        yield Row(0, keys, len(keys))
    for number, cells in chain(sample, objects):
        yield Row(number, [cells.get(name, "") for name in keys], len(keys))


def _objects(path: Path, encoding: str, key: str) -> Iterator[tuple[int, dict[str, str]]]:
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    for number, line in enumerate(iter_lines(path, encoding, key), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise WidebeamError(f"{path}, line {number}, is over the limit of {MAX_LINE_LENGTH:,} characters")
        if is_blank(line):
            continue
        try:
            value = decode(line)
            if not isinstance(value, dict):
                raise ValueError("it is no object")
            cells = dict(_cells(value))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise WidebeamError(
                f"{path}, line {number}: {cause}. JSON Lines has one whole object on each line, such as "
                '{"en": "Hello", "de": "Hallo"}'
            ) from None
        yield number, cells


def _cells(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, item in value.items():
        if isinstance(item, str):
            yield prefix + name, item.rstrip("\0").strip()
        elif isinstance(item, dict):
            yield from _cells(item, f"{prefix}{name}.")
        elif isinstance(item, list):
            yield prefix + name, NotText("[...]")
        else:
            yield prefix + name, "" if item is None else json.dumps(item)

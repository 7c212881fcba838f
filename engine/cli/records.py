"""What `translate` reads: one record for each line of plain text or of JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from engine.errors import WidebeamError
from engine.io.files import is_blank
from engine.results import MAX_LINE_LENGTH, Line, Translation

_INSTRUCTIONS = ("text", "target_prefix", "required")
_PATIENCE = 100  # an input that starts with this many lines that are not JSON objects is not JSON Lines
_SURROGATE = re.compile("[\ud800-\udfff]")
_PUNCTUATION = re.compile(r"\s*[{:,}]\s*")
# The values of numbers are never used, and Python refuses an integer of thousands of digits.
_DECODER = json.JSONDecoder(parse_int=float)


@dataclass(frozen=True)
class Record:
    line: Line = Line("")  # noqa: RUF009 (a tuple)
    fields: dict[str, str] = field(default_factory=dict)  # the user's own fields, each value as its JSON text
    failure: Translation | None = None  # the result of a line that cannot be given to the model


def _too_long() -> Record:
    return Record(failure=Translation(flags=("too_long",), error=f"it is over {MAX_LINE_LENGTH:,} characters long"))


def _invalid(cause: str, fields: dict[str, str]) -> Record:
    return Record(fields=fields, failure=Translation(flags=("invalid",), error=cause))


def from_text(lines: Iterable[str]) -> Iterator[Record]:
    return (_too_long() if len(line) > MAX_LINE_LENGTH else Record(Line(line)) for line in lines)


def from_jsonl(lines: Iterable[str], name: str) -> Iterator[Record]:
    """A bad line becomes a failed record, and an input that is not JSON Lines at all is refused.

    To tell them apart, bad lines at the very start are held back until a JSON object follows.
    """
    held: list[Record] = []
    refusal, has_objects = None, False
    for number, line in enumerate(lines, 1):
        try:
            record = Record() if is_blank(line) else _parse(line)
            has_objects = has_objects or not is_blank(line)
        except ValueError as error:
            record = _invalid(str(error), {})
            refusal = refusal or not_jsonl(name, number, str(error))
        held.append(record)
        if has_objects or refusal is None:
            yield from held
            held.clear()
        elif len(held) == _PATIENCE or line.strip() in ("[", "{"):  # the file is one JSON value on many lines
            break
    if refusal and not has_objects:
        raise refusal


def not_jsonl(name: str, number: int, cause: str | None) -> WidebeamError:
    return WidebeamError(
        f'{name}, line {number}, is not a JSON Lines record: {cause}. Each line must be an object such as {{"text": '
        '"Hello."}; for plain text, add input_format=text'
    )


def _parse(line: str) -> Record:
    """Raises ValueError if the line is not a JSON object."""
    if not line.lstrip().startswith("{"):
        raise ValueError(f"it is not a JSON object, but starts with {line.lstrip()[:20]!r}")
    if len(line) > MAX_LINE_LENGTH:
        return _too_long()
    try:
        values, members = _DECODER.decode(line), dict(_members(line))
        fields = {key: text for key, text in members.items() if key not in _INSTRUCTIONS}
        standard = {key: text for key, text in fields.items() if _is_standard(text)}
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is broken at column {error.colno} ({error.msg})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if others := [key for key in fields if key not in standard]:
        return _invalid(f"{others[0]!r} holds NaN or Infinity, which JSON does not have", standard)
    if cause := _fault(values):
        return _invalid(cause, fields)
    return Record(Line(**{key: values[key] for key in _INSTRUCTIONS if key in values}), fields)


def _members(line: str) -> Iterator[tuple[str, str]]:
    """The keys of a valid JSON object, with their values as written. Parsing would round `0.1234567890123456789`."""

    def after_punctuation(position: int) -> int:
        mark = _PUNCTUATION.match(line, position)
        assert mark
        return mark.end()

    position = after_punctuation(0)
    while line.startswith('"', position):
        key, position = _DECODER.raw_decode(line, position)
        start = after_punctuation(position)
        _, end = _DECODER.raw_decode(line, start)
        yield key, line[start:end]
        position = after_punctuation(end)


def _is_standard(text: str) -> bool:
    """Whether valid JSON, as Python reads it, is free of NaN and Infinity."""
    constants: list[str] = []
    json.loads(text, parse_int=float, parse_constant=constants.append)
    return not constants


def _fault(values: dict[str, Any]) -> str | None:
    text, prefix, required = (values.get(key) for key in _INSTRUCTIONS)
    if not isinstance(text, str):
        return '"text" must be a string' if "text" in values else 'it has no "text"'
    if not isinstance(prefix, str | None):
        return '"target_prefix" must be a string'
    if required is not None and not (isinstance(required, list) and all(isinstance(term, str) for term in required)):
        return '"required" must be a list of strings'
    if half := _SURROGATE.search("".join([text, prefix or "", *(required or ())])):
        return f"it holds {half[0]!a}, which is only half of a character"
    return None

"""The two line formats, and how `translate` writes a result in each."""

import json
import math
import re
from pathlib import Path
from typing import Any

from engine.io.files import one_line
from engine.results import Hypothesis, Translation

FORMATS = ("text", "jsonl")

_JSON_NAME = re.compile(r"\.(jsonl|ndjson|jsonlines)(\.|$)|\.json(\.gz)?$", re.IGNORECASE)
_OUR_FIELDS = ("text", "flags", "error", "hypotheses", "missing_terms", "proven", "segments")
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")  # some readers end a line there; UTF-8 lacks surrogates


def named_format(path: Path | None) -> str:
    """The format that a file's name announces."""
    return "jsonl" if path and _JSON_NAME.search(path.name) else "text"


def as_line(result: Translation, fields: dict[str, str], format: str) -> str:
    if format == "text":
        return one_line(result.text)
    return with_fields(json.dumps(_record(result), ensure_ascii=False), fields)


def with_fields(record: str, fields: dict[str, str]) -> str:
    """Put the user's fields at the start of a JSON object. One that is named like ours gets `input_` before it."""
    members = []
    for key, value in fields.items():
        name = key
        if key in _OUR_FIELDS:
            while name in fields:
                name = f"input_{name}"
        members.append(f"{json.dumps(name, ensure_ascii=False)}: {value}, ")
    text = f"{{{''.join(members)}{record[1:]}".replace("\r", " ")  # in JSON, a bare CR can only be white space
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _record(result: Translation) -> dict[str, Any]:
    record: dict[str, Any] = {"text": result.text, "flags": result.flags}
    if result.error:
        record["error"] = result.error
    record["hypotheses"] = list(map(hypothesis_record, result.hypotheses))
    if result.missing_terms:
        record["missing_terms"] = result.missing_terms
    if result.proven is not None:
        record["proven"] = result.proven
    if result.segments:
        record["segments"] = [_record(segment) for segment in result.segments]
    return record


def hypothesis_record(hypothesis: Hypothesis) -> dict[str, Any]:
    return {
        "text": hypothesis.text,
        "score": _number(hypothesis.score),
        "log_prob": _number(hypothesis.log_prob),
        "tokens": hypothesis.tokens,
        "token_log_probs": [_number(value) for value in hypothesis.token_log_probs],
        **({"attention": [list(map(_number, row)) for row in hypothesis.attention]} if hypothesis.attention else {}),
    }


def _number(value: float) -> float | None:
    return round(value, 6) if math.isfinite(value) else None  # JSON has no infinity

"""Reading and replacing one small section of a tokenizer.json. Parsing its whole vocabulary would slow loading."""

import json
import re
from typing import Any


def read(definition: str, key: str) -> Any:
    return _find(definition, key)[0]


def replace(definition: str, key: str, value: Any) -> str:
    _, start, end = _find(definition, key)
    return definition[:start] + json.dumps(value) + definition[end:]


def _find(definition: str, key: str) -> tuple[Any, int, int]:
    # A section is a list, an object or null. A word of the vocabulary that is spelt like the key has a number.
    match = re.search(rf'"{key}"\s*:\s*(?=[\[{{n])', definition)
    if match is None:
        raise ValueError(f"it has no {key}")
    value, end = json.JSONDecoder().raw_decode(definition, match.end())
    return value, match.end(), end

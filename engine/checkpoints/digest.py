"""Telling whether a stored result still belongs to the model and the code at hand."""

import hashlib
import json
from functools import cache
from pathlib import Path

from engine.checkpoints.hub import base_of
from engine.checkpoints.layout import ADDED_TOKENS, CHAT_TEMPLATE, SPECIAL_TOKENS_MAP

# A stored OUTPUT.partial of format 1 holds a digest of just these.
FORMAT_1_FILES = (
    "*config.json", "tokenizer.json", "vocab.json", "merges.txt", "*.safetensors", "*.bin", "*.model", "*.spm",
)  # fmt: skip
_MODEL_FILES = (*FORMAT_1_FILES, "vocab.txt", ADDED_TOKENS, SPECIAL_TOKENS_MAP, CHAT_TEMPLATE)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def model_digest(folder: Path, patterns: tuple[str, ...] = _MODEL_FILES) -> str:
    """A digest of the model's files, by their contents and not their paths. An adapter's includes its base model's."""
    folders = dict.fromkeys([folder, base_of(folder)])
    files = [file for each in folders for file in sorted({file for pattern in patterns for file in each.glob(pattern)})]
    return digest([(file.name, _file_digest(file, file.stat().st_ctime_ns, file.stat().st_size)) for file in files])


@cache
def code_digest() -> str:
    """A digest of the engine's own source. Users are meant to edit it, and that must invalidate stored results."""
    return digest([_file_digest(file, 0, 0) for file in sorted(Path(__file__).parent.parent.rglob("*.py"))])


@cache
def _file_digest(path: Path, changed: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

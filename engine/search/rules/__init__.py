"""The rules: which candidates finish, and when a sentence stops. docs/search.md states each in words.

A file here adds its rules by naming them in its own `RULES`. These files use only the methods of tensors and don't
import torch, so that a command can check its settings at once.
"""

from engine.discovery import collected
from engine.search.rules.base import Rule

RULES: dict[str, type[Rule]] = dict(sorted(collected(__name__, "RULES").items()))

__all__ = ["RULES", "Rule"]

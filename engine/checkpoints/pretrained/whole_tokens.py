"""The tokens that a checkpoint adds to its subwords, and which of them are control tokens.

transformers calls both EOS and `<extra_id_0>` special. Here only the tokens that steer the model keep that mark.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from engine.checkpoints.layout import ADDED_TOKENS, SPECIAL_TOKENS_MAP, read_optional_json
from engine.checkpoints.pretrained import sections
from engine.checkpoints.pretrained.chat import read_template
from engine.checkpoints.pretrained.families.base import Family
from engine.models.protocol import ModelInfo
from engine.tokenization.sentencepiece_tokenizer import WholeToken
from engine.tokenization.tokenizer import SPECIAL_TOKENS

_CHAT_TAG = re.compile(r"<\|(system|user|assistant|im_start|im_end)\|>|<(start|end)_of_turn>")

_CONTROL_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_OTHER_ROLES = ("cls_token", "sep_token", "mask_token", "additional_special_tokens", "extra_special_tokens")


class WholeTokens:
    """What the files beside the vocabulary say about its whole tokens. `options` is tokenizer_config.json."""

    def __init__(self, folder: Path, family: Family, options: dict[str, Any], info: ModelInfo) -> None:
        entries = options.get("added_tokens_decoder")
        if entries is None:  # an older checkpoint keeps the same facts in two other files
            entries = {index: text for text, index in read_optional_json(folder / ADDED_TOKENS).items()}
            options = options | read_optional_json(folder / SPECIAL_TOKENS_MAP)
        self._listed = [_token(int(index), entry) for index, entry in entries.items()]
        self._named = {_text(entry): entry for entry in _in_roles(options, _CONTROL_ROLES + _OTHER_ROLES)}
        self._control_texts = {*SPECIAL_TOKENS, *map(_text, _in_roles(options, _CONTROL_ROLES))}
        self._control_ids = {info.start, info.eos, info.pad, *info.defaults.get("end_tokens", ())}
        self._family, self._vocab_size = family, info.vocab_size
        self._chat = read_template(folder, options)

    def beside(self, id_of: Callable[[str], int | None], usual: Iterable[WholeToken] = ()) -> list[WholeToken]:
        """The whole tokens of a vocabulary that doesn't list its own. `usual` has those that its family implies."""
        named = {text: text for text in SPECIAL_TOKENS} | self._named
        known = [_token(index, entry) for text, entry in named.items() if (index := id_of(text)) is not None]
        flagged = [_token(token.id, self._named.get(token.content, token._asdict())) for token in usual]
        return self._marked([*known, *flagged, *self._listed])

    def mark(self, definition: str) -> str:
        """The text of a tokenizer.json, with just the control tokens marked special."""
        entries = sections.read(definition, "added_tokens")
        framing = json.dumps(sections.read(definition, "post_processor"))
        tokens = self._marked([*self._listed, *(_token(entry["id"], entry) for entry in entries)], framing)
        return sections.replace(definition, "added_tokens", [token._asdict() for token in tokens])

    def _marked(self, tokens: list[WholeToken], framing: str = "") -> list[WholeToken]:
        """The last entry for each text, in the order of their ids. A token that the model has no row for is text."""
        usable = {token.content: token for token in tokens if token.content and token.id < self._vocab_size}
        return sorted(token._replace(special=self._is_control(token, framing)) for token in usable.values())

    def _is_control(self, token: WholeToken, framing: str) -> bool:
        text = token.content
        return (
            text in self._control_texts
            or token.id in self._control_ids
            or bool(self._family.language_of(text) or _CHAT_TAG.fullmatch(text))
            or (token.special and (json.dumps(text) in framing or text in self._chat))
        )


def _token(index: int, entry: str | dict[str, Any]) -> WholeToken:
    if isinstance(entry, str):
        return WholeToken(index, entry)
    flags = {key: entry[key] for key in WholeToken._field_defaults if key in entry}
    return WholeToken(index, entry["content"], **flags)


def _text(entry: str | dict[str, Any]) -> str:
    return entry if isinstance(entry, str) else entry["content"]


def _in_roles(options: dict[str, Any], roles: Iterable[str]) -> list[Any]:
    """A role holds one token, or a list of them, or a table of them by name."""
    entries: list[Any] = []
    for value in filter(None, map(options.get, roles)):
        is_table = isinstance(value, dict) and "content" not in value
        entries += value.values() if is_table else value if isinstance(value, list) else [value]
    return entries

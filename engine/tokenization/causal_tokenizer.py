"""The tokeniser of a decoder-only model, whose source is a raw prompt and whose target continues that prompt."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from engine.tokenization.tokenizer import Subwords


class CausalTokenizer(Subwords):
    """Differs from `Subwords` in two ways.

    Control tokens in a source are read as tokens, as in transformers. And a target is not the start of a text, so
    encoding adds no prefix space to it, and decoding removes none.
    """

    def _configure_source_backend(self) -> None:
        """The library reads control tokens by default."""

    def _get_backend(self, target: bool) -> tokenizers.Tokenizer:
        return self._target_backend if target else self._backend

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode each sequence after a word, since decoders treat the first token of a text differently."""
        context_ids, context_text = self._decoding_context
        texts = super().decode([[*context_ids, *sequence] for sequence in sequences])
        return [text.removeprefix(context_text) for text in texts]

    @cached_property
    def _decoding_context(self) -> tuple[list[int], str]:
        """The id and the text of the first token that is only letters. A byte token could merge with the next."""
        for index in range(len(self)):
            token = self._backend.id_to_token(index)
            if token and token.isalpha() and self._backend.decode([index]) == token:
                return [index], token
        return [], ""

    @cached_property
    def _target_backend(self) -> tokenizers.Tokenizer:
        definition = json.loads(self.definition)
        for section in ("normalizer", "pre_tokenizer"):
            definition[section] = _remove_prefix_space(definition.get(section))
        backend = self._create_backend(json.dumps(definition))
        self._disable_control_tokens(backend)
        return backend


def _remove_prefix_space(component: Any) -> Any:
    """A normaliser or pre-tokeniser of tokenizer.json, without the steps that put a space in front of a text."""
    match component:
        case {"type": "Prepend"}:
            return None
        case {"type": "Metaspace"}:
            return component | {"prepend_scheme": "never", "add_prefix_space": False}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return component | {"add_prefix_space": False}
        case {"type": "Sequence"}:
            key = "normalizers" if "normalizers" in component else "pretokenizers"
            return component | {key: list(filter(None, map(_remove_prefix_space, component[key])))}
    return component

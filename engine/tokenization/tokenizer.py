"""Text to token ids and back.

A vocabulary has two kinds of tokens besides its subwords. Control tokens, such as EOS and language tags, steer the
model: outputs leave them out, and a user's text becomes one only in a language model's raw prompt. Added tokens, such
as T5's `<extra_id_0>`, carry meaning: they are read from text and written to it whole.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

# M2M100's order, so that what we train exports without renumbering.
SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(4)

# The library's batch calls use threads, which a forked process lacks and would wait for.
_PROCESS_WITH_THREADS = os.getpid()

_LOOSE = [(loose, loose.strip()) for loose in (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")]


class Tokenizer(Protocol):
    """What `Translator` needs of a vocabulary."""

    unk: int | None
    """The id that stands for text the vocabulary can't spell, if there is one."""

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        """The ids of each source (or target) text, with no control tokens around them."""

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The text of each target sequence, with control tokens left out."""


def added_tokens(tokenizer: Tokenizer) -> frozenset[str]:
    """The texts that the model reads and writes as tokens of their own. A user's own tokeniser need not list any."""
    return getattr(tokenizer, "added", frozenset())


class Subwords:
    """A vocabulary in the format of the `tokenizers` library. The tokens that it marks special are control tokens."""

    def __init__(self, definition: str, tidy: bool = False) -> None:
        self.definition = definition
        self._backend = backend = self._create_backend(definition)
        self._tidy = tidy and not isinstance(backend.model, tokenizers.models.BPE)
        self.unk: int | None = backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")
        whole = backend.get_added_tokens_decoder()
        self.controls = {token.content: index for index, token in whole.items() if token.special}
        self.added = frozenset(token.content for token in whole.values() if not token.special)
        self._configure_source_backend()

    @staticmethod
    def _create_backend(definition: str) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(definition)
        backend.no_padding()
        backend.no_truncation()
        return backend

    def _configure_source_backend(self) -> None:
        self._disable_control_tokens(self._backend)

    def _get_backend(self, target: bool) -> tokenizers.Tokenizer:
        return self._backend

    def _disable_control_tokens(self, backend: tokenizers.Tokenizer) -> None:
        """Make `backend` encode the text of a control token as ordinary subwords."""
        backend.encode_special_tokens = True
        # That flag is not enough where "</s>" is also an ordinary piece of the subword model, as in T5.
        # No piece can span a split, so split such text after its first character.
        if self.controls:
            guard = pre_tokenizers.Split(tokenizers.Regex(first_characters(self.controls)), "merged_with_previous")
            backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), guard])

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        """Pickle the definition, because the library's own pickle forgets `encode_special_tokens`."""
        return type(self), (self.definition, self._tidy)

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> "Subwords":
        """Learn at most `size` byte-pair pieces. The same texts give the same vocabulary."""
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=SPECIAL_TOKENS[UNK]))
        backend.normalizer = normalizers.Sequence(
            [normalizers.NFC(), normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip()]
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
        backend.decoder = decoders.Metaspace()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, special_tokens=list(SPECIAL_TOKENS), show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str())

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def pieces(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the definition's post-processor puts before and after a text."""
        framed = self._backend.encode("a")
        inside = [place for place, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        return (tuple(framed.ids[: inside[0]]), tuple(framed.ids[inside[-1] + 1 :])) if inside else ((), ())

    def encode(self, texts: Sequence[str], target: bool = False) -> list[list[int]]:
        backend = self._get_backend(target)
        if os.getpid() != _PROCESS_WITH_THREADS:
            return [backend.encode(text, add_special_tokens=False).ids for text in texts]
        return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        if os.getpid() != _PROCESS_WITH_THREADS:
            texts = [self._backend.decode(sequence, skip_special_tokens=True) for sequence in sequences]
        else:
            texts = self._backend.decode_batch(list(sequences), skip_special_tokens=True)
        return tidied(texts) if self._tidy else texts


def first_characters(texts: Iterable[str]) -> str:
    """A pattern for the first character of any of these texts, where the rest of it follows."""
    return "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in texts)


def tidied(texts: list[str]) -> list[str]:
    """Remove the spaces before punctuation and clitics, as a checkpoint's `clean_up_tokenization_spaces` asks."""
    for loose, tight in _LOOSE:
        if loose in "\n".join(texts):  # one search of all the texts is far quicker than one for each
            texts = [text.replace(loose, tight) for text in texts]
    return texts

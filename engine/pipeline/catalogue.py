"""A closed set of outputs: from texts or token ids to a trie for one model, and from hypotheses back to the entries."""

import itertools
import os
import reprlib
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import WidebeamError, check_not_string
from engine.io.files import is_blank, read_lines
from engine.io.paths import expanded
from engine.languages.characters import visible
from engine.pipeline import inputs, prompts
from engine.search.requests import LoadedModel, Outcome, Request
from engine.search.settings import BeamSettings
from engine.search.trie import InTrie, Trie
from engine.tokenization.token_bytes import Spellings

MAX_ENTRIES, MAX_TOKENS = 50_000_000, 1024  # entries in a catalogue, and tokens in an entry
_CHUNK = 20_000  # texts that are tokenised at once

Flat = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Token sequences end to end, and their lengths."""


class Catalogue:
    """Texts, or sequences of token ids, of which each output must be one. Pass it to `translate` as `allowed`.

    Texts are tokenised when a model first needs them, so one catalogue of texts serves any model.
    """

    def __init__(self, entries: Iterable[str] | Iterable[Sequence[int]] | Any) -> None:
        """`entries` may also be an array or a tensor, with a row of token ids for each entry."""
        check_not_string("a catalogue's entries", entries)
        is_matrix = getattr(entries, "ndim", 1) == 2
        items: Any = np.asarray(entries.cpu() if hasattr(entries, "cpu") else entries) if is_matrix else list(entries)
        if not 0 < len(items) <= MAX_ENTRIES:
            raise WidebeamError(f"a catalogue must have 1 to {MAX_ENTRIES:,} entries, not {len(items):,}")
        self.texts: list[str] | None = None
        self._size, self._trie = len(items), None
        if isinstance(items[0], str):
            self.texts = [
                str(inputs.check_text(text, f"entry {n} of the catalogue")) for n, text in enumerate(items, 1)
            ]
        else:
            self._trie = Trie.of(*_checked_ids(items))
        self._lock, self._fitted = threading.Lock(), weakref.WeakKeyDictionary[Spellings, Allowed]()

    @classmethod
    def read(cls, path: str | os.PathLike[str], encoding: str = "utf-8") -> "Catalogue":
        """From a file with one text on each line. Blank lines are skipped."""
        texts = [line.strip() for line in read_lines(expanded(os.fspath(path)), encoding) if not is_blank(line)]
        if not texts:
            raise WidebeamError(f"{path} has no entries: it needs one allowed output on each line")
        return cls(texts)

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Catalogue({self._size:,} entries)"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_lock", "_fitted")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _fitted=weakref.WeakKeyDictionary())

    def for_model(self, model: LoadedModel) -> "Allowed":
        with self._lock:
            if model.spellings not in self._fitted:
                trie = self._trie or Trie.of(*_spelt(self.texts or (), model))
                self._fitted[model.spellings] = Allowed(trie, self.texts, model)
            return self._fitted[model.spellings]


class Allowed:
    """A catalogue, as one model spells it."""

    def __init__(self, trie: Trie, texts: list[str] | None, model: LoadedModel) -> None:
        self.trie, self.texts, self.tokenizer, self.info = trie, texts, model.spellings.tokenizer, model.info
        self._twofold = texts is not None and model.info.decoder_only  # see `_spelt`
        self._longest = trie.depth - self._twofold
        self._tokens = np.unique(trie.tokens[2 * self._twofold :])
        if self._tokens[-1] >= model.info.vocab_size:
            raise WidebeamError(
                f"the catalogue has token id {self._tokens[-1]}, but the model has only {model.info.vocab_size} tokens"
            )
        self.term = InTrie(trie, self.root)

    def root(self, request: Request) -> int:
        return 1 + prompts.wants_space(request.source, self.tokenizer, self.info) if self._twofold else 0

    def settings(self, beam: BeamSettings) -> BeamSettings:
        """The beam settings, with the trie added to their terms, and a cap that is long enough for every entry."""
        if ends := [token for token in beam.end_tokens or [self.info.eos] if token in self._tokens]:
            raise WidebeamError(f"an entry of the catalogue holds the end token {ends[0]}: give entries without it")
        longest = self._longest + (beam.forced_first is not None)
        longest += beam.forced_last is not None and beam.traits.cap_finishes  # it takes the last place
        if (most := beam.max_len or self.info.max_steps - 1) < longest:
            limit = f"beam.max_len={most}" if beam.max_len else f"the model's limit of {most}"
            raise WidebeamError(f"the catalogue has an entry of {longest} tokens, which is past {limit}")
        # One step more than the longest needs, so that a token which is forced at the cap plays no part.
        return replace(beam, max_len=beam.max_len or max(longest + 2, beam.min_len), terms=[self.term, *beam.terms])

    def name(self, outcome: Outcome, request: Request) -> None:
        """Give each hypothesis its entry. One that bans left stranded inside an entry is no answer."""
        root = self.root(request)
        for hypothesis in outcome.hypotheses:
            entry = int(self.trie.entries[self.trie.walk(root, hypothesis.tokens)])
            hypothesis.entry = None if entry < 0 else entry % len(self.texts) if self.texts else entry
            if self.texts and hypothesis.entry is not None:
                hypothesis.text = self.texts[hypothesis.entry]
        outcome.hypotheses = [hypothesis for hypothesis in outcome.hypotheses if hypothesis.entry is not None]
        outcome.capped = request.steps < self._longest  # a long prompt has left no room for some


def _flat(sequences: Sequence[Sequence[int]]) -> Flat:
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    return np.array(list(itertools.chain.from_iterable(sequences))), lengths


def _checked_ids(items: Any) -> Flat:
    wrong = "a catalogue's entries must be all texts, or all lists of token ids"
    try:
        tokens, lengths = (
            (items.ravel(), np.full(len(items), items.shape[1])) if isinstance(items, np.ndarray) else _flat(items)
        )
    except (TypeError, ValueError):
        raise WidebeamError(wrong) from None
    _check_lengths(lengths)
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1 or not 0 <= tokens.min() <= tokens.max() < 1 << 31:
        raise WidebeamError(wrong)
    return tokens.astype(np.int64, copy=False), lengths


def _check_lengths(lengths: NDArray[np.int64], before: int = 0) -> None:
    for index in np.flatnonzero((lengths == 0) | (lengths > MAX_TOKENS))[:1]:
        raise WidebeamError(
            f"entry {before + index + 1} of the catalogue has {lengths[index]} tokens, not 1 to {MAX_TOKENS}"
        )


def _spelt(texts: Sequence[str], model: LoadedModel) -> Flat:
    """A language model needs each text twice, since a prompt may call for a space before it. A first token of 0 or 1,
    which is no part of the output, tells the two apart."""
    tokenizer, parts, unknown = model.spellings.tokenizer, [], []
    for spaces in range(1 + model.info.decoder_only):
        for start in range(0, len(texts), _CHUNK):
            some = [visible(text).strip() for text in texts[start : start + _CHUNK]]
            spelt = tokenizer.encode([text and " " * spaces + text for text in some], target=True)
            unknown += [start + at for at, ids in enumerate(spelt) if not ids or tokenizer.unk in ids]
            if not unknown:
                _check_lengths(np.fromiter(map(len, spelt), np.int64), start)
                parts.append(_flat([[spaces, *ids] for ids in spelt] if model.info.decoder_only else spelt))
        if unknown:
            named = ", ".join(f"{reprlib.repr(texts[index])} (entry {index + 1})" for index in unknown[:5])
            more = f" and {len(unknown) - 5:,} more" if len(unknown) > 5 else ""
            raise WidebeamError(f"the model's vocabulary can't spell the allowed output {named}{more}")
    tokens, lengths = map(np.concatenate, zip(*parts, strict=True))
    return tokens, lengths

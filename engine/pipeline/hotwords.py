"""From hotwords as text to the term that favours them."""

from dataclasses import replace
from functools import lru_cache

import torch

from engine.datasets.hotwords import Phrases, check_bonus, read
from engine.errors import WidebeamError
from engine.pipeline.inputs import check_text
from engine.search.hotwords import Hotwords
from engine.search.requests import LoadedModel
from engine.search.settings import BeamSettings
from engine.tokenization.token_bytes import Spellings

BONUS = 4.0


def with_hotwords(beam: BeamSettings, given: Phrases | None, bonus: float | None, model: LoadedModel) -> BeamSettings:
    """The settings, with a term for the hotwords.

    The same hotwords get the same term, so its slots and graphs are reused.
    """
    check_bonus(bonus)
    if not (phrases := read(given)) or bonus == 0:
        return beam
    if beam.algorithm in ("best_first", "exact"):
        raise WidebeamError(f"hotwords raise scores, so they can't be combined with beam.algorithm={beam.algorithm}")
    return replace(beam, terms=[*beam.terms, _term(phrases, float(bonus or BONUS), model.spellings, model.device)])


@lru_cache(maxsize=4)
def _term(phrases: tuple[str, ...], bonus: float, spellings: Spellings, device: torch.device) -> Hotwords:
    """Each phrase is spelt in up to four ways: as given or with a capital, and with or without a space in front."""
    for phrase in phrases:
        check_text(phrase, "a hotword")
    tokenizer, sequences = spellings.tokenizer, set[tuple[int, ...]]()
    forms = [(phrase, space + first + phrase[1:]) for phrase in phrases for space in ("", " ")
             for first in {phrase[0], phrase[0].upper()}]  # fmt: skip
    for (phrase, form), tokens in zip(forms, tokenizer.encode([form for _, form in forms], target=True), strict=True):
        if tokens and tokenizer.unk not in tokens:
            sequences.add(tuple(tokens))
        elif form == phrase:
            raise WidebeamError(f"the vocabulary can't spell the hotword {phrase!r}")
    first_tokens = list({tokens[0] for tokens in sequences})
    texts = tokenizer.decode([[token] for token in first_tokens])
    blank_tokens = [token for token, text in zip(first_tokens, texts, strict=True) if not text.strip()]
    return Hotwords(sorted(sequences), bonus, spellings.kinds, device, blank_tokens)

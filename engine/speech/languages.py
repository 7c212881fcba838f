"""Chooses each window's language from the model's probabilities and the languages of adjacent windows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

MIN_SPEECH_SECONDS = 1.5
"""With less speech than this, Whisper may give a wrong language a high probability."""

MIN_RELIABLE_PROBABILITY = 0.5

# A window keeps a neighbour's language if that has this fraction of the top probability.
_RELIABLE_KEEP_RATIO, _UNRELIABLE_KEEP_RATIO = 0.5, 0.1
_MAX_MIXED_PROBABILITY = 0.9  # speech in two languages divides the probability between them


@dataclass(frozen=True)
class LanguageEstimate:
    probabilities: Mapping[str, float]  # by language code
    speech_seconds: float  # 0 if the window has no text

    @property
    def language(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def probability(self) -> float:
        return self.probabilities[self.language]

    @property
    def is_reliable(self) -> bool:
        return self.speech_seconds >= MIN_SPEECH_SECONDS and self.probability >= MIN_RELIABLE_PROBABILITY

    @property
    def may_be_mixed(self) -> bool:
        return self.speech_seconds >= 2 * MIN_SPEECH_SECONDS and self.probability < _MAX_MIXED_PROBABILITY

    def select_language(self, neighbour_languages: Iterable[str | None]) -> str:
        """Return the most probable neighbour language, unless this window is clearly in another language."""
        candidates = {code: self.probabilities.get(code, 0.0) for code in neighbour_languages if code is not None}
        if not candidates:
            return self.language
        best = max(candidates, key=candidates.__getitem__)
        keep_ratio = _RELIABLE_KEEP_RATIO if self.is_reliable else _UNRELIABLE_KEEP_RATIO
        keeps_neighbour = self.speech_seconds < MIN_SPEECH_SECONDS or candidates[best] >= keep_ratio * self.probability
        return best if keeps_neighbour else self.language


def has_language_change(estimates: Sequence[LanguageEstimate]) -> bool:
    """Whether any two of these parts of a window are reliably in different languages."""
    reliable = [estimate for estimate in estimates if estimate.is_reliable]
    return any(first.select_language([second.language]) != second.language for first in reliable for second in reliable)


def pool_estimates(estimates: Iterable[LanguageEstimate]) -> str | None:
    """Return the language with the most probability, weighted by duration. Return None if there is no speech."""
    totals = defaultdict[str, float](float)
    for estimate in estimates:
        for code, probability in estimate.probabilities.items():
            totals[code] += probability * estimate.speech_seconds
    return max(totals, key=totals.__getitem__) if any(totals.values()) else None

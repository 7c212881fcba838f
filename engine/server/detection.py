"""Language detection for `source=auto`. The detector's model is loaded at its first use."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import langcodes

from engine.languages.codes import get_display_name, same_language
from engine.languages.selection import get_shortest_code
from engine.server.bodies import Refusal

_NOT_PROSE = re.compile(r"<(script|style)\b[^<]*|<[^<>]*>|&#?\w+;|https?://\S+", re.IGNORECASE)
_MAX_SAMPLE_LENGTH = 2000  # characters
_MIN_COMMON_POPULATION = 10_000_000  # writers
_MIN_RUNNER_UP_RATIO = 1.2
# The probability that is needed by the model's only source language, and by each other kind of language.
_MIN_EXPECTED_PROBABILITY = 0.04
_MIN_COMMON_PROBABILITY = 0.15
_MIN_RARE_PROBABILITY = 0.5
_MIN_DIALECT_PROBABILITY = 0.95


class Detection(NamedTuple):
    language: str
    probability: float


def detect_sources(texts: Sequence[str], source_languages: Sequence[str]) -> list[Detection] | None:
    """The language of each text, which must be among the model's `source_languages`.

    A model that states none takes any text. For it, the result is None unless every text's language is clear.
    """
    samples = [" ".join(_NOT_PROSE.sub(" ", text).split())[:_MAX_SAMPLE_LENGTH] for text in texts]
    expected_language = source_languages[0] if len(source_languages) == 1 else None
    detections: dict[int, Detection] = {}
    for index, sample in enumerate(samples):
        if not any(map(str.isalpha, sample)):
            continue
        if (detection := _detect_language(sample, expected_language)) is None:
            if not source_languages:
                return None
            raise Refusal(400, f"the language of text {index + 1} can't be detected reliably: give source")
        if source_languages and not any(same_language(detection.language, each) for each in source_languages):
            raise Refusal(
                400,
                f"text {index + 1} was detected as {get_display_name(detection.language)} ({detection.language}), "
                "which is not a source language of this model. If the detection is wrong, give source",
            )
        detections[index] = detection
    # A text without letters has no language, so it is translated along with the others.
    default_languages = [*(each.language for each in detections.values()), *source_languages]
    if not default_languages:
        return None
    default = Detection(get_shortest_code(default_languages[0], default_languages[:1]), 0.0)
    return [detections.get(index, default) for index in range(len(texts))]


def _detect_language(sample: str, expected_language: str | None) -> Detection | None:
    """Return None if `sample` is too short or too mixed to tell."""
    ranking = [Detection(*entry) for entry in _load_identifier().rank(sample)]
    top = ranking[0]
    if top.probability >= (_MIN_DIALECT_PROBABILITY if _is_dialect(top.language) else _MIN_RARE_PROBABILITY):
        return top
    # A few words resemble many rare languages, so only the common ones and the expected one compete.
    best, runner_up, *_ = (
        each for each in ranking if _is_common(each.language) or same_language(each.language, expected_language)
    )
    is_expected = same_language(best.language, expected_language)
    min_probability = _MIN_EXPECTED_PROBABILITY if is_expected else _MIN_COMMON_PROBABILITY
    return best if best.probability >= max(min_probability, _MIN_RUNNER_UP_RATIO * runner_up.probability) else None


@cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages([label for label in identifier.labels if label != "zxx"])  # its label for no language
    return identifier


def _is_dialect(label: str) -> bool:
    """Labels of three letters are mostly dialects and creoles, such as `wuu`, which resemble their base language."""
    return len(label) == 3


@cache
def _is_common(label: str) -> bool:
    return not _is_dialect(label) and langcodes.get(label).writing_population() >= _MIN_COMMON_POPULATION

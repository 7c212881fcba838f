"""The metrics that have names. Each is from 0 to 100, or beyond for an error rate, and equals its usual library's."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import regex
import sacrebleu
from numpy.typing import NDArray

from engine.errors import WidebeamError
from engine.metrics.bleu import BLEU
from engine.metrics.metric import Metric, MetricSettings, Texts, optional
from engine.metrics.pairwise import chrf

_AGREEMENT = 1e-9


class Bleu(Metric):
    """Our own BLEU. Whenever it is reported, it is checked against sacrebleu's."""

    key, label = "bleu", "BLEU"

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        super().__init__(settings, texts)
        self.beside = {"chrf": "chrF"}
        self._sets = list(zip_longest(*self.references))  # sacrebleu takes only None for an absent reference
        chosen = BLEU(settings.tokenize, target_lang=texts.language)
        chosen.statistics([""] * len(self.references), self._sets)  # refuses unusable references before any decoding
        # With the tokeniser named, a few lines are scored as the corpus is, whatever their script.
        self._bleu = BLEU(chosen.tokenize)

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        return self._bleu.statistics([hypothesis], [[text] for text in self.references[line]])[0].tolist()

    def from_statistics(self, sums: NDArray[Any]) -> NDArray[Any]:
        return self._bleu.from_statistics(sums)

    def of_sentences(self, statistics: NDArray[Any]) -> NDArray[Any]:
        return self._bleu.from_statistics(statistics, effective_order=True)

    def measure(self, hypotheses: Sequence[str]) -> tuple[NDArray[Any], dict[str, Any]]:
        hypotheses = list(map(self.prepared, hypotheses))
        ours, theirs = self._bleu.corpus(hypotheses, self._sets), self._theirs.corpus_score(hypotheses, None)
        if not abs(ours.score - theirs.score) <= _AGREEMENT:
            raise WidebeamError(
                f"BLEU MISMATCH: ours is {ours.score!r} and sacrebleu's {theirs.score!r}. Trust neither"
            )
        return ours.statistics, self.figures(ours.statistics) | {
            "sacrebleu": theirs.score,
            "precisions": ours.precisions,
            "brevity_penalty": ours.brevity_penalty,
            "length_ratio": ours.ratio,
            "chrf": self._chrf.corpus_score(hypotheses, None).score,
            "sacrebleu_signature": str(self._theirs.get_signature()),
        }

    def details(self) -> list[str]:
        return [str(self._theirs.get_signature())]

    @cached_property
    def _theirs(self) -> sacrebleu.BLEU:
        return sacrebleu.BLEU(self.settings.lowercase, force=True, tokenize=self._bleu.tokenize, references=self._sets)

    @cached_property
    def _chrf(self) -> sacrebleu.CHRF:
        return sacrebleu.CHRF(references=self._sets)


class ChrF(Metric):
    key, label = "chrf", "chrF"

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        super().__init__(settings, texts)
        self._chrf = sacrebleu.CHRF()

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        """For each order: the output's n-grams, the best reference's, and their matches."""
        return self._chrf._extract_corpus_statistics([hypothesis], [[text] for text in self.references[line]])[0]

    def from_statistics(self, sums: NDArray[Any]) -> NDArray[Any]:
        return chrf(*(sums[..., column::3] for column in range(3)))

    def details(self) -> list[str]:
        return [f"sacrebleu:{sacrebleu.__version__}"]


class _ErrorRate(Metric):
    """Edits per hundred words. A sentence's statistics are its number of edits and its reference's number of words."""

    lower_is_better = True

    def from_statistics(self, sums: NDArray[Any]) -> NDArray[Any]:
        return 100 * sums[..., 0] / np.maximum(sums[..., 1], 1)


class TER(_ErrorRate):
    key, label = "ter", "TER"

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        super().__init__(settings, texts)
        self._ter = sacrebleu.TER()

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        score: Any = self._ter.sentence_score(self.spaced(hypothesis), list(map(self.spaced, self.references[line])))
        return score.num_edits, score.ref_length

    def details(self) -> list[str]:
        return [f"tok:{self.tokenize}", f"sacrebleu:{sacrebleu.__version__}"]


class WER(_ErrorRate):
    key, label = "wer", "WER"

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        self._jiwer = optional("jiwer", "metric=wer")
        super().__init__(settings, texts)

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        """The edits and the words, for the reference that needs the fewest edits."""
        found = [
            self._jiwer.process_words(self.spaced(text), self.spaced(hypothesis)) for text in self.references[line]
        ]
        return min(
            (f.substitutions + f.deletions + f.insertions, f.substitutions + f.deletions + f.hits) for f in found
        )

    def tolerance(self, best: float) -> float:
        return 0.2

    def details(self) -> list[str]:
        return [f"tok:{self.tokenize}", f"jiwer:{version('jiwer')}"]


class Rouge(Metric):
    """The mean F1 of the sentences, without stemming. Each of the three kinds also reports the other two."""

    KINDS: ClassVar = {"rouge": "rougeL", "rouge1": "rouge1", "rouge2": "rouge2"}

    def __init__(self, settings: MetricSettings, texts: Texts) -> None:
        library = optional("rouge_score.rouge_scorer", f"metric={settings.metric}")
        super().__init__(settings, texts)
        labels = {key: f"ROUGE-{kind[-1]}" for key, kind in self.KINDS.items()}
        self.key, self.label = settings.metric, labels.pop(settings.metric)
        self.beside = labels
        # The library's tokeniser keeps only a to z and digits, which leaves nothing of Russian or Chinese.
        letters = "".join(regex.findall(r"\p{L}+", " ".join(row[0] for row in self.references)))
        self._is_latin = len(letters.encode("ascii", "ignore")) >= 0.9 * len(letters)
        own = library.tokenizers.DefaultTokenizer()
        words = own if self._is_latin else SimpleNamespace(tokenize=_any_words)
        self._rouge = library.RougeScorer(list(self.KINDS.values()), tokenizer=words)

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        scores = self._rouge.score_multi(list(map(self.spaced, self.references[line])), self.spaced(hypothesis))
        return [*(100 * scores[self.KINDS[key]].fmeasure for key in (self.key, *self.beside)), 1]

    def figures(self, statistics: NDArray[Any]) -> dict[str, Any]:
        return super().figures(statistics) | dict(zip(self.beside, statistics[:, 1:-1].mean(0).tolist(), strict=True))

    def details(self) -> list[str]:
        words = "a-z" if self._is_latin else "unicode"
        return [f"tok:{self.tokenize}", f"words:{words}", f"rouge-score:{version('rouge-score')}"]


class Exact(Metric):
    """The share of outputs that equal a reference, apart from white space and Unicode's ways to spell an accent."""

    key, label = "exact", "exact match"

    def count(self, hypothesis: str, line: int) -> Sequence[float]:
        output, *references = (unicodedata.normalize("NFC", t).split() for t in (hypothesis, *self.references[line]))
        return 100 * (output in references), 1


def _any_words(text: str) -> list[str]:
    return regex.findall(r"[\p{L}\p{M}\p{N}]+", text.lower())


NAMED: dict[str, type[Metric]] = {
    "bleu": Bleu,
    "chrf": ChrF,
    "ter": TER,
    **dict.fromkeys(Rouge.KINDS, Rouge),
    "wer": WER,
    "exact": Exact,
}

"""An evaluation whose sources are the paths of recordings, and whose model is a `Transcriber`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine.errors import WidebeamError
from engine.evaluation import searches
from engine.evaluation.cells import Evaluation
from engine.metrics import choice
from engine.metrics.metric import MetricSettings
from engine.search.settings import Ranking


class SpeechEvaluation(Evaluation):
    @staticmethod
    def scoring(settings: MetricSettings, model: Any, options: Mapping[str, Any]) -> tuple[MetricSettings, str | None]:
        """The word error rate unless another metric is named, and for that Whisper's normalisation."""
        metric = settings.metric or "wer"
        normalize = choice.name(metric) == "wer" if settings.normalize is None else settings.normalize
        task = model.controls.resolve_task(options.get("task"))
        language = "en" if task == "translate" else model.controls.resolve_language(options.get("language"))
        return replace(settings, metric=metric, normalize=normalize), language

    @property
    def task(self) -> dict[str, Any]:
        return {}

    def _check_lengths(self) -> None:
        """A recording may have any length."""

    def _ranked(self, sources: Sequence[str], rankings: Sequence[Ranking], **options: Any) -> searches.Outputs:
        # Under Whisper's rule, giving α changes the formula. A ranking always has one, so the formula is named too.
        options["length_penalty"] = self.settings.length_penalty
        outputs = self.model.transcribe_ranked(list(sources), rankings, **options)
        if len(outputs[0]) != len(sources):
            raise WidebeamError("each source must be one recording, and not a folder of them")
        return [
            [(result, [part.hypotheses[0] for part in result.segments]) for result in results] for results in outputs
        ]


def evaluation_for(model: Any) -> type[Evaluation]:
    return SpeechEvaluation if model.info.is_speech else Evaluation

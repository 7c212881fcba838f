"""From what a user typed as `metric` to a `Metric`."""

from dataclasses import replace

from engine.errors import WidebeamError, check_choice
from engine.metrics import tokenizers
from engine.metrics.function import Function
from engine.metrics.metric import Metric, MetricSettings, Texts
from engine.metrics.named import NAMED


def is_function(metric: object) -> bool:
    return callable(metric) or (isinstance(metric, str) and all(metric.rpartition(":")))


def check(settings: MetricSettings) -> None:
    """Refuse what is wrong in the settings themselves. No code of the user's is run."""
    check_choice("lower_is_better", settings.lower_is_better, [False, True])
    check_choice("normalize", settings.normalize, [None, False, True])
    if settings.tokenize is not None:
        tokenizers.load(settings.tokenize)
    if is_function(settings.metric):
        return
    if (known := name(settings.metric)) not in NAMED:
        raise WidebeamError(
            f"metric must be one of {', '.join(NAMED)}, or a function as FILE.py:NAME or MODULE:NAME, "
            f"not {settings.metric!r}"
        )
    if settings.lower_is_better and not NAMED[known].lower_is_better:
        raise WidebeamError(f"lower_is_better is for a function of your own: for {known}, higher is better")


def choose(settings: MetricSettings, texts: Texts) -> Metric:
    """BLEU, unless the settings name another."""
    check(settings)
    if is_function(settings.metric):
        return Function(settings, texts)
    return NAMED[name(settings.metric)](replace(settings, metric=name(settings.metric)), texts)


def name(metric: object) -> str:
    """The metric's key in `NAMED`, such as `rouge` for `ROUGE-L`."""
    spelt = "bleu" if metric is None else str(metric).lower().replace("-", "")
    return "rouge" if spelt == "rougel" else spelt

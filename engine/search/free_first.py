"""Search without the required terms first, and with them only where that search left some out.

Sharing the beam among banks narrows it. If every sentence were searched that way, a term that the model would have
written anyway would often change the words around it for the worse.
"""

from dataclasses import replace

from engine.results import Hypothesis
from engine.search.requests import LoadedModel, Outcome, Request
from engine.search.settings import BeamSettings


def without_terms(request: Request) -> Request:
    return replace(request, required=()) if request.required else request


def suffices(free: Outcome, request: Request, model: LoadedModel) -> bool:
    """Whether every hypothesis of the first search has the terms."""
    return bool(free.error) or 0 < len(_with_terms(free.hypotheses, request, model)) == len(free.hypotheses)


def _with_terms(hypotheses: list[Hypothesis], request: Request, model: LoadedModel) -> list[Hypothesis]:
    """The hypotheses that contain all of the request's phrases."""
    kinds = model.spellings.kinds
    return [h for h in hypotheses if all(phrase.occurs_in(h.tokens, kinds) for phrase in request.required)]


def merged(free: Outcome, steered: Outcome, request: Request, model: LoadedModel, settings: BeamSettings) -> Outcome:
    """The second search's outcome, joined by the hypotheses of the first that had the terms."""
    kept = _with_terms(free.hypotheses, request, model)
    if 0 < len(kept) == len(free.hypotheses):  # the second search was for another ranking's sake
        return free
    steered.evaluations += free.evaluations
    if kept:
        seen = {tuple(hypothesis.tokens) for hypothesis in kept}
        new = [h for h in _with_terms(steered.hypotheses, request, model) if tuple(h.tokens) not in seen]
        ranked = sorted(kept + new, key=lambda hypothesis: -hypothesis.score)
        if not any(ranked[0] is hypothesis for hypothesis in new):
            steered.capped = free.capped
        steered.hypotheses = ranked[: None if settings.n_best == "all" else int(settings.n_best)]
    return steered

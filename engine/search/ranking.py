"""The final score of a hypothesis, and the most that an unfinished one could still reach.

The arguments may be numbers, arrays or tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.search.settings import BeamSettings


def final_score(settings: BeamSettings, alpha: Any, running: Any, length: Any, coverage: Any = None) -> Any:
    """S / L^α, or GNMT's S / ((5 + L) / 6)^α; plus the length reward, and a coverage penalty already times β."""
    score = running / ((length + 5) / 6 if settings.length_penalty == "gnmt" else length) ** alpha
    if settings.length_reward:
        score = score + settings.length_reward * length
    return score if coverage is None else score + coverage


def bound(settings: BeamSettings, alpha: Any, running: Any, longest: Any) -> Any:
    """The highest final score that any continuation could reach, if α >= 0 and S never exceeds `running`.

    At best S stays as it is up to the greatest length, and the coverage penalty rises to 0.
    """
    score = final_score(settings, alpha, running, longest)
    if settings.length_reward < 0:
        score = score - settings.length_reward * longest
    return score + running.clip(min=0)  # a positive S does best at the least length, where nothing divides it

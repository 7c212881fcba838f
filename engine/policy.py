"""What the rules and the fused kernels agree on. It needs no torch, so a command can check its settings at once."""

from typing import NamedTuple

RUNNING = 1 << 30
"""The stop step of a search that has not stopped."""

NO_BOUND, AT_LENGTH, AT_CAP, AT_BETTER = range(4)
"""The length at which `advance` ranks the best live hypothesis, to see whether it could still win: none; its own; the
cap; or the cap if α is positive, and else its own."""


class Policy(NamedTuple):
    """A rule, in the terms that `advance` understands. `search.rules` defines each."""

    eos: int
    candidates: int  # C
    cap_finishes: bool  # at the cap, the best B are finished though they have no EOS
    guards_prefix: bool  # straight after a prefix, only the best candidate may end
    bound: int  # NO_BOUND, AT_LENGTH, AT_CAP or AT_BETTER
    enough: int  # stop when so many have finished
    enough_unranked: int  # if not 0, it replaces that at α = 0, where a step's best must also have been one of them

"""The groups of arguments that the kernels of every backend take."""

from typing import NamedTuple

from torch import Tensor


class Table(NamedTuple):
    """Where in a pool the keys and values of N sequences are. All are int32."""

    rows: Tensor  # [N, B or 1, T] the pool row of each position, for each beam or for all of them
    lengths: Tensor  # [N] how many positions count
    shared: Tensor  # [N] so many first positions are known to have one row for all beams

    def first(self, count: int) -> "Table":
        return Table(self.rows[:count], self.lengths[:count], self.shared[:count])


class Rotation(NamedTuple):
    """What `rotate` does to the queries and keys of R tokens."""

    table: Tensor  # [P, D] for each position, the cosines of its angles and then the sines
    positions: Tensor  # [R]
    query_norm: Tensor | None = None  # [D] the weights of an RMS norm over each head, which comes first
    key_norm: Tensor | None = None
    eps: float = 0.0


class Bans(NamedTuple):
    """The settings that `propose` applies to the logits. `search.scoring.Scorer` defines what they do."""

    tokens: Tensor  # [M] distinct tokens that are never allowed
    eos: int
    min_len: int  # EOS is banned below this length
    renormalises: bool  # the softmax is taken again after the bans
    forced_last: int  # the token forced at the cap, or -1
    forced_is_free: bool  # a forced token adds 0 to the score, and not its log-probability


# What the trellis holds of each candidate, as 32-bit words. The last three are floats.
TOKEN, PARENT, LENGTH, FINISHED, SCORE, LOG_PROB, COVERAGE = range(FIELDS := 7)

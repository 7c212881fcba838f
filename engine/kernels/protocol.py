"""What each backend module provides. `plain` defines and documents every kernel but the last two."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from engine.kernels.arguments import Bans, Rotation, Table
from engine.policy import Policy


class Backend(Protocol):
    HAS_FUSED_STEP: bool  # whether it has `propose` and `advance`, whose definition is the torch step in `search`

    def activate(self, hidden: Tensor, activation: str, gated: bool) -> Tensor: ...
    def add_norm(
        self, x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]: ...
    def attend(
        self,
        projected: Tensor,
        heads: int,
        pool: Tensor,
        table: Table,
        prompt: Table | None,
        bias: Tensor | None,
        scale: float,
    ) -> Tensor: ...
    def attend_within(
        self,
        projected: Tensor,
        heads: int,
        lengths: Sequence[int],
        ends: Tensor,
        causal: bool,
        bias: Tensor | None,
        scale: float,
    ) -> Tensor: ...
    def embed(
        self, tokens: Tensor, table: Tensor, scale: float, position_table: Tensor | None, positions: Tensor
    ) -> Tensor: ...
    def extend(
        self, past: Table, parents: Tensor, starts: Tensor, last: int, free: Tensor, cursor: Tensor
    ) -> Tensor: ...
    def mix(self, logits: Tensor, weight: float, others: Tensor) -> Tensor: ...
    def rotate(self, projected: Tensor, heads: int, rotation: Rotation) -> Tensor: ...
    def store_rows(self, pool: Tensor, rows: Tensor, values: Tensor) -> None: ...
    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]: ...

    def propose(self, logits: Tensor, beam: Any, bans: Bans, count: int) -> tuple[Tensor, Tensor, Tensor]: ...
    def advance(self, offered: tuple[Tensor, Tensor, Tensor], beam: Any, trellis: Tensor, policy: Policy) -> None: ...

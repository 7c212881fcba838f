"""transformers' logits processors as one scoring term.

A processor may keep state for each row, so it must be called as `generate` calls it: once a step, on the caller's
thread, with B rows for every input, finished or not. The search has only the inputs that are still running, and leaves
a beam's empty places empty. So this term keeps a history of its own, and fills the gaps with rows that are valid.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.errors import WidebeamError
from engine.integrations.transformers.arguments import Call
from engine.integrations.transformers.refusals import Unsupported
from engine.runtime.jobs import CallerThreadExecutor
from engine.search.requests import Request
from engine.search.state import Beam, Prefixes
from engine.search.terms import Term

Array = NDArray[np.int64]

_HUGE = 1e30
_thread = threading.local()


def check_not_in_processor() -> None:
    if getattr(_thread, "in_processor", False):  # the search that called it is holding a worker
        raise Unsupported("it comes from inside a logits processor")


@dataclass(slots=True)
class Row(Request):
    place: int = 0  # among the call's inputs


class Lockstep(Term):
    """Runs the logits processors of one call. It serves a single job, whose requests all step together."""

    reads_history, state_size = False, 1  # the state is the input's place in the batch

    def __init__(self, call: Call, ends: Sequence[int], keeps_scores: bool) -> None:
        self.caller = CallerThreadExecutor()
        self.scores: list[Tensor] | None = [] if keeps_scores else None  # [N × B, V] for each step
        self.moves: list[tuple[Array, Array]] = []  # [N, B] parents and tokens, for each step but the last
        self.steps = 0
        self._processors, self._ends, self._pad = call.processors, list(ends), call.pad
        self._inputs, self._beams = len(call.before), call.config.num_beams
        self._history = call.before.long().repeat_interleave(self._beams, 0)
        self._latest: Tensor | None = None  # [N, B, V] what the processors last returned
        self._ended = np.zeros(0, np.int64)  # the inputs whose EOS is in the history

    def start(self, request: Request) -> Sequence[int]:
        return [cast(Row, request).place]

    def apply(self, scores: Tensor, beam: Prefixes) -> None:
        slots = np.flatnonzero(beam.live.any(1).cpu().numpy())  # the copy also waits for the scores
        if not len(slots) or beam.lengths[slots[0], 0] < 0:  # decoder_input_ids are still being fed
            return
        inputs, live = beam.state[:, 0, 0].cpu().numpy()[slots], beam.live.cpu().numpy()[slots]
        # An empty place repeats the best beam, as it does in the first step of `generate`.
        shown = slots[:, None] * self._beams + np.where(live, np.arange(self._beams), live.argmax(1)[:, None])
        if self.steps:
            idle = np.setdiff1d(np.arange(self._inputs), inputs)
            parents, tokens = np.tile(np.arange(self._beams), (2, self._inputs, 1))
            tokens[idle] = self._idle_tokens(idle)
            parents[inputs] = cast(Beam, beam).parents.cpu().numpy().ravel()[shown]
            tokens[inputs] = beam.tokens.cpu().numpy().ravel()[shown]
            self.moves.append((parents, tokens))
        self.steps += 1
        if self._processors or self.scores is not None:
            self.caller.run_function(partial(self._process, scores, slots, inputs, shown))

    @torch.no_grad()
    def _process(self, scores: Tensor, slots: Array, inputs: Array, shown: Array) -> None:
        """`scores` has these `inputs` in these `slots`, and `shown` says which of its rows stands for each beam."""
        size = scores.shape[2]
        whole = _zeros((self._inputs, self._beams, size), scores.device)
        for place, rows in zip(inputs.tolist(), torch.as_tensor(shown, device=scores.device), strict=True):
            torch.index_select(scores.flatten(0, 1), 0, rows, out=whole[place])
        whole = whole.view(-1, size).to(self._history.device)
        if self._processors:
            whole = self._call_processors(whole)
            self._latest = whole.reshape(self._inputs, self._beams, size)
            # A processor may force a token with +inf. And greedy search takes a token even if all are banned.
            limits = _HUGE, _HUGE, -_HUGE if self._beams == 1 else -torch.inf
            with torch.inference_mode():
                for slot, place in zip(slots.tolist(), inputs.tolist(), strict=True):
                    torch.nan_to_num(self._latest[place].to(scores), *limits, out=scores[slot])
        if self.scores is not None:
            self.scores.append(whole)
        if scores.is_cuda:  # the worker goes on in a stream of its own
            torch.cuda.current_stream(scores.device).synchronize()

    def _call_processors(self, scores: Tensor) -> Tensor:
        if self.moves:
            parents, tokens = (torch.as_tensor(each, device=scores.device) for each in self.moves[-1])
            firsts = torch.arange(0, len(scores), self._beams, device=scores.device)[:, None]
            self._history = torch.cat([self._history[(firsts + parents).flatten()], tokens.view(-1, 1)], 1)
        _thread.in_processor = True
        try:
            processed = self._processors(self._history, scores)
        finally:
            _thread.in_processor = False
        if not isinstance(processed, Tensor) or processed.shape != scores.shape:
            raise WidebeamError(f"a logits processor must return a tensor of its scores' shape, {list(scores.shape)}")
        return processed

    def _idle_tokens(self, idle: Array) -> Array | int:
        """The last tokens of these inputs, which have finished.

        Greedy search gives them their EOS, and then padding. Beam search goes on extending them, so they get a token
        that the processors allowed.
        """
        if self._latest is None or not len(idle):
            return 0
        allowed = self._latest[idle]
        if self._beams > 1:
            allowed[:, :, self._ends] -= 1e9
            return allowed.argmax(2).cpu().numpy()
        ended, self._ended = np.isin(idle, self._ended), idle
        return np.where(ended[:, None], self._pad, allowed.argmax(2).cpu().numpy())


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """NumPy's cost neither time nor memory where they are never written, as the rows of a finished input are not."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, dtype=torch.float32, device=device)

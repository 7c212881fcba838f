"""From outcomes to what `generate` returns."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.integrations.transformers.plan import Plan
from engine.search.requests import Outcome

NO_SCORE = -1e9  # transformers' mark for a place in the beam that holds no real hypothesis


def assemble(plan: Plan, outcomes: list[Outcome]) -> Any:
    config, device = plan.config, plan.call.before.device
    wanted = int(plan.settings.n_best)
    outputs, scores = [], []
    for request, outcome in zip(plan.requests, outcomes, strict=True):
        # Where the constraints allow fewer outputs than are wanted, transformers repeats some.
        for rank in range(wanted):
            found = outcome.hypotheses[rank % len(outcome.hypotheses)]
            outputs.append(found.tokens[request.uncounted :] + ([] if found.end is None else [found.end]))
            scores.append(found.score if rank < len(outcome.hypotheses) else NO_SCORE)
    new = np.full((len(outputs), max(map(len, outputs))), -1, np.int64)
    for row, output in zip(new, outputs, strict=True):
        row[: len(output)] = output
    filled = torch.as_tensor(np.where(new < 0, _filler(plan), new), device=device)
    sequences = torch.cat([plan.call.before.long().repeat_interleave(wanted, 0), filled], 1)
    if not config.return_dict_in_generate:
        return sequences

    from transformers import generation

    fields: dict[str, Any] = {"sequences": sequences}
    if plan.lockstep and plan.lockstep.scores is not None:
        fields["scores"] = tuple(plan.lockstep.scores)
    if plan.lockstep and config.num_beams > 1:
        indices = _beam_indices(new, np.arange(len(new)) // wanted, plan.lockstep.moves, config.num_beams)
        fields["beam_indices"] = torch.as_tensor(indices, dtype=torch.int32, device=device)
        if config.output_scores:
            fields["sequences_scores"] = torch.tensor(scores, dtype=torch.float32, device=device)
    search, model = "Beam" * (config.num_beams > 1), "EncoderDecoder" if plan.shape.encoder_layers else "DecoderOnly"
    return getattr(generation, f"Generate{search}{model}Output")(**fields)


def _filler(plan: Plan) -> int:
    """The token that fills out a short output.

    Beam search in transformers treats a pad id of 0 as unset, and uses EOS.
    """
    return plan.ends[0] if plan.ends and not plan.call.pad and plan.config.num_beams > 1 else plan.call.pad


def _beam_indices(
    new: NDArray[np.int64], inputs: NDArray[np.int64], moves: list[tuple[Any, Any]], beams: int
) -> NDArray[np.int64]:
    """For each token of each output, the row of that step's scores which it came from; then -1."""
    places = np.zeros_like(new)
    for step, (parents, tokens) in enumerate(moves[: new.shape[1] - 1]):
        follows = (parents[inputs] == places[:, step, None]) & (tokens[inputs] == new[:, step, None])
        places[:, step + 1] = follows.argmax(1)
    return np.where(new < 0, -1, inputs[:, None] * beams + places)

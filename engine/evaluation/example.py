"""One sentence's search tree and attention, for the report."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.errors import WidebeamError, check_integer
from engine.evaluation.analysis import CONSTRAINTS
from engine.evaluation.cells import Evaluation
from engine.io.files import is_blank

if TYPE_CHECKING:
    from engine.pipeline.tracing import Node

_DRAWN_WIDTH = 16


@dataclass(frozen=True)
class Example:
    """One sentence in detail."""

    line: int
    source: str
    reference: str
    output: str
    width: int
    nodes: list["Node"]
    reference_pieces: list[str]
    reference_path: list[int]  # the nodes that spell the reference, for as long as the search had them
    source_pieces: list[str]
    output_pieces: list[str]
    attention: list[list[float]] | None


def example(evaluation: Evaluation, line: int | None) -> Example | None:
    """The search tree of a plain beam under these settings, and the output's attention if the model has any."""
    translator, corpus, settings = evaluation.model, evaluation.corpus, evaluation.settings
    line = line or next((number for number, text in enumerate(corpus.sources, 1) if not is_blank(text)), 1)
    check_integer("analysis_line", line, 1, len(corpus.sources))
    source, reference = corpus.sources[line - 1], evaluation.references(line - 1)[0]
    keys = {key: getattr(settings, key) for key in (*CONSTRAINTS, "rule", "beta", "repetition_penalty", "prune_margin")}
    keys |= {key: getattr(settings, key) for key in ("early_stopping", "patience", "anti_lm_weight", "anti_lm_steps")}
    keys |= {"B": min(settings.B, _DRAWN_WIDTH), "reverse_weight": 0, **evaluation.task}
    if is_blank(source):
        return None
    try:
        trace = translator.trace(source, attention=True, **keys)
    except WidebeamError:  # a model with no attention to show
        trace = translator.trace(source, **keys)
    wanted, path = [*translator.target_tokens(reference, **evaluation.task), translator.info.eos], list[int]()
    children = {(node.parent, node.token): index for index, node in enumerate(trace.nodes)}
    while len(path) < len(wanted) and (key := (path[-1] if path else -1, wanted[len(path)])) in children:
        path.append(children[key])
    return Example(
        line, source, reference, trace.best.text, keys["B"], trace.nodes, trace.pieces(wanted), path,
        trace.pieces(trace.source), trace.pieces([*trace.best.tokens, translator.info.eos]), trace.best.attention,
    )  # fmt: skip

"""widebeam: a batched beam-search engine for sequence-to-sequence models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.checkpoints.export import export_m2m100, export_model
    from engine.datasets.glossary import Glossary
    from engine.errors import WidebeamError
    from engine.evaluation.sweeps import Sweep, sweep
    from engine.integrations.transformers import accelerate, generate
    from engine.lattice.ctc import ctc_align, ctc_collapse, ctc_enumerate, ctc_greedy, ctc_log_prob
    from engine.lattice.ctc_beam import ctc_beam_search
    from engine.lattice.viterbi import viterbi
    from engine.metrics.bleu import BLEU, BLEUScore, corpus_bleu, sentence_bleu
    from engine.models.protocol import Model, ModelInfo, State
    from engine.pipeline.catalogue import Catalogue
    from engine.results import Hypothesis, Line, Translation
    from engine.search.settings import BeamSettings
    from engine.search.terms import Term
    from engine.speech.results import Segment, Transcript
    from engine.tokenization.tokenizer import Tokenizer
    from engine.transcriber import Transcriber
    from engine.translator import Translator

# Each name is imported when it is first used: scoring needs no torch, and decoding no sacrebleu.
_HOMES = {
    "integrations.transformers": ["accelerate", "generate"],
    "errors": ["WidebeamError"],
    "evaluation.sweeps": ["Sweep", "sweep"],
    "lattice.ctc": ["ctc_align", "ctc_collapse", "ctc_enumerate", "ctc_greedy", "ctc_log_prob"],
    "lattice.ctc_beam": ["ctc_beam_search"],
    "lattice.viterbi": ["viterbi"],
    "metrics.bleu": ["BLEU", "BLEUScore", "corpus_bleu", "sentence_bleu"],
    "checkpoints.export": ["export_m2m100", "export_model"],
    "models.protocol": ["Model", "ModelInfo", "State"],
    "pipeline.catalogue": ["Catalogue"],
    "results": ["Hypothesis", "Line", "Translation"],
    "search.settings": ["BeamSettings"],
    "search.terms": ["Term"],
    "speech.results": ["Segment", "Transcript"],
    "datasets.glossary": ["Glossary"],
    "tokenization.tokenizer": ["Tokenizer"],
    "transcriber": ["Transcriber"],
    "translator": ["Translator"],
}
__all__ = [
    "BLEU",
    "BLEUScore",
    "BeamSettings",
    "Catalogue",
    "Glossary",
    "Hypothesis",
    "Line",
    "Model",
    "ModelInfo",
    "Segment",
    "State",
    "Sweep",
    "Term",
    "Tokenizer",
    "Transcriber",
    "Transcript",
    "Translation",
    "Translator",
    "WidebeamError",
    "accelerate",
    "corpus_bleu",
    "ctc_align",
    "ctc_beam_search",
    "ctc_collapse",
    "ctc_enumerate",
    "ctc_greedy",
    "ctc_log_prob",
    "export_m2m100",
    "export_model",
    "generate",
    "sentence_bleu",
    "sweep",
    "viterbi",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""How good the model is on the validation pairs."""

import copy
import gc
import math
from dataclasses import fields, replace
from typing import Any

import torch

from engine.datasets.pairs import Pairs
from engine.metrics import choice
from engine.metrics.bleu import BLEU
from engine.metrics.metric import MetricSettings, Texts
from engine.runtime import devices
from engine.runtime.worker_pool import join_worker_threads
from engine.training.settings import Recipe
from engine.training.splits import MOST_HELD_OUT
from engine.training.start import Trainee
from engine.translator import Translator


class Validation:
    """The metric of greedy decoding. A language model has no source to translate, so it is judged by perplexity."""

    def __init__(self, pairs: Pairs, recipe: Recipe, language: str | None) -> None:
        self.sources, self.targets = (list(pairs[:MOST_HELD_OUT].side(side)) for side in (0, 1))
        self.metric = None
        if recipe.data.role != "lm":
            keys: dict[str, Any] = {f.name: getattr(recipe, f.name, None) for f in fields(MetricSettings)}
            if choice.name(recipe.metric) == "bleu":  # it only ranks weights, so any tokeniser that suits will do
                keys["tokenize"] = recipe.tokenize or BLEU.suited_to(self.targets, language).tokenize
            self.metric = choice.choose(MetricSettings(**keys), Texts(self.sources, [self.targets], language))
        self.key, self.label = (self.metric.key, self.metric.label) if self.metric else ("perplexity", "perplexity")

    def merit(self, score: float) -> float:
        """The score or its negative, so that more is better. It undoes itself."""
        return self.metric.merit(score) if self.metric else -score

    def shown(self, score: float) -> str:
        return self.metric.shown(score) if self.metric else f"{score:.2f}"

    def __call__(self, model: Trainee) -> float:
        """Score the model.

        It decodes with a copy that is prepared as `Translator.load` would, and then frees the copy.
        """
        network, device = copy.deepcopy(model.network), model.network.embedding.device
        # With room for nothing but its EOS, any source is cut to the empty one.
        info = model.info if self.metric else replace(model.info, max_source=1)
        precision = devices.choose_precision("auto", device, info)
        devices.prepare(network, device, precision)
        translator = Translator(network, model.tokenizer, info, device=str(device), precision=precision)
        try:
            return self._score(translator)
        finally:
            translator.engine.shutdown(cancel_jobs=True)
            del translator, network
            if device.type == "cuda":
                _free_the_gpu()

    def _score(self, translator: Translator) -> float:
        if self.metric is not None:
            results = translator.translate(self.sources, B=1, truncate=True, split_sentences=False)
            return self.metric.score([result.text for result in results])
        scores = translator.score(["-"] * len(self.targets), self.targets, truncate=True)
        return math.exp(-sum(scores) / sum(len(tokens) + 1 for tokens in translator.tokenizer.encode(self.targets)))


def _free_the_gpu() -> None:
    """The decoder's graphs must be gone before training captures one: torch's graphs share some state."""
    join_worker_threads()
    gc.collect()
    torch.cuda.empty_cache()

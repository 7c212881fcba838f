"""From lines that the model takes whole to search requests, and from their outcomes back to results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from engine.core import Engine
from engine.datasets.glossary import Glossary
from engine.errors import WidebeamError, check_choice
from engine.io.files import one_line
from engine.models.protocol import ModelInfo
from engine.pipeline import inputs, terms
from engine.pipeline.catalogue import Allowed
from engine.pipeline.job_group import JobGroup, OutcomeChunks
from engine.pipeline.reranking import Reranker
from engine.results import Line, Translation
from engine.search.requests import Outcome, Request
from engine.search.settings import BeamSettings, Ranking
from engine.tokenization.tokenizer import Tokenizer

Progress = Callable[[int], object]
"""Told how many more sentences are done."""


_FIRST_CHUNK = 512  # lines. Each later chunk is twice the size, and is tokenised while the earlier ones are decoded


@dataclass
class Started:
    """Lines that are being decoded."""

    lines: list[Line]  # each line's terms include those from the glossary
    numbers: Sequence[int]  # for messages: the number of the user's line that each comes from
    flagged: dict[int, inputs.Source] = field(default_factory=dict)  # by their places among the lines
    places: list[int] = field(default_factory=list)  # the line of each request
    requests: list[Request] = field(default_factory=list)  # kept only with a catalogue
    groups: OutcomeChunks = ()


@dataclass(frozen=True)
class Pipeline:
    """Turns lines into requests, and their outcomes into results, under the settings of one call."""

    tokenizer: Tokenizer
    info: ModelInfo
    engine: Engine
    beam: BeamSettings
    rankings: Sequence[Ranking]
    truncate: bool
    glossary: Glossary | None
    reranker: Reranker | None
    allowed: Allowed | None = None

    def __post_init__(self) -> None:
        check_choice("truncate", self.truncate, [None, False, True])

    def start(self, lines: Sequence[Line], numbers: Sequence[int], call: JobGroup) -> Started:
        started, beam = Started(list(lines), numbers), self.beam
        if self.reranker and beam.n_best != "all":  # the reranker chooses among all B
            beam = replace(beam, n_best=beam.B)
        if any(line.required for line in lines):
            beam.check_required()
        if self.allowed and (self.glossary or any(line.required or line.target_prefix for line in lines)):
            raise WidebeamError("allowed= fixes the whole output, so it can't have required terms or a target prefix")
        chunks = (self._requests(started, places) for places in _longest_first([len(line.text) for line in lines]))
        started.groups = call.search(chunks, beam, self.rankings)
        return started

    def _requests(self, started: Started, places: list[int]) -> list[Request]:
        lines, model, requests = started.lines, replace(self.engine.model, info=self.info), []
        sources = inputs.frame_sources([lines[p].text for p in places], self.tokenizer, self.info, self.truncate)
        for place, source in zip(places, sources, strict=True):
            if source.tokens is not None:
                line = lines[place]
                if self.glossary:
                    line = lines[place] = line._replace(required=[*line.required, *self.glossary.find(line.text)])
                try:
                    requests.append(terms.request(source.tokens, line, started.numbers[place], model, self.beam))
                    started.places.append(place)
                except WidebeamError as error:
                    source = inputs.Source(None, ("invalid",), str(error))
            if source.flags:
                started.flagged[place] = source
        started.requests += requests if self.allowed else ()
        return requests

    def finish(self, started: Started, progress: Progress | None = None) -> list[list[Translation]]:
        """Per ranking, the result of each line. Those that finish are turned into text while the others go on."""
        results = [[Translation() for _ in started.lines] for _ in self.rankings]
        for translations in results:
            for place, source in started.flagged.items():
                translations[place].flags, translations[place].error = source.flags, source.error
        for indices, by_ranking in started.groups:
            places = [started.places[index] for index in indices]
            for translations, outcomes in zip(results, by_ranking, strict=True):
                self._spell(outcomes)
                if self.allowed:
                    for index, outcome in zip(indices, outcomes, strict=True):
                        self.allowed.name(outcome, started.requests[index])
                if self.reranker:
                    self.reranker(outcomes, [started.lines[place].text for place in places])
                for place, outcome in zip(places, outcomes, strict=True):
                    self._fill(translations[place], outcome)
            if progress:
                progress(len(indices))
        for translations in results:
            for translation, line in zip(translations, started.lines, strict=True):
                if (line.required or line.target_prefix) and not translation.error:
                    terms.check(translation, line, self.tokenizer)
        return results

    def _spell(self, outcomes: Sequence[Outcome]) -> None:
        hypotheses = [hypothesis for outcome in outcomes for hypothesis in outcome.hypotheses]
        for hypothesis, text in zip(hypotheses, self.tokenizer.decode([h.tokens for h in hypotheses]), strict=True):
            hypothesis.text = text if self.info.decoder_only else one_line(text).strip()

    def _fill(self, translation: Translation, outcome: Outcome) -> None:
        if outcome.error:
            translation.flags, translation.error = ("failed", *translation.flags), outcome.error
            return
        translation.hypotheses, translation.evaluations = outcome.hypotheses, outcome.evaluations
        translation.proven = outcome.proven
        if outcome.hypotheses:
            translation.text = outcome.hypotheses[0].text
            if self.tokenizer.unk in outcome.hypotheses[0].tokens:
                translation.flags += ("unknown_output",)
        if outcome.capped or not translation.text or outcome.proven is False:
            translation.flags += ("max_len",) * outcome.capped + ("empty_output",) * (not translation.text)
            translation.flags += ("unproven",) * (outcome.proven is False)


def _longest_first(lengths: list[int]) -> Iterator[list[int]]:
    order, start, size = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0, _FIRST_CHUNK
    while start < len(order):
        yield order[start : start + size]
        start, size = start + size, 2 * size

"""Decoding one window: its prompt, its search, and Whisper's checks and retries."""

import math
import zlib
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from engine.checkpoints.speech import Controls
from engine.models.speech import Sound
from engine.results import Hypothesis
from engine.search.ranking import final_score
from engine.search.requests import Outcome, Request
from engine.search.settings import BeamSettings, Ranking
from engine.speech.segments import TICK, Span, spans_of
from engine.speech.settings import SpeechSettings
from engine.speech.tasks import Search
from engine.tokenization.tokenizer import Tokenizer

_TEMPERATURES, _SAMPLES = (0.2, 0.4, 0.6, 0.8, 1.0), 5
_MOST_COMPRESSION, _LEAST_MEAN_LOG_PROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6


class WindowInput(NamedTuple):
    """A window, as the model is to be asked about it."""

    first: int  # its place in the recording, which tells it from the others
    features: Callable[[], Tensor]
    language: str | None  # None: detect it
    context: Sequence[int]  # the tokens that it follows
    finishes_by: float = 0.0  # a segment that starts before this second is known to end within the window
    faint: bool = False  # see `cutting.is_faint`


@dataclass
class WindowOutput:
    hypotheses: list[Hypothesis]  # best first, with their timestamps; none if the search failed
    language: str
    language_probabilities: dict[str, float]  # only `language`, unless that was detected
    no_speech: float  # the model's probability of that
    temperature: float = 0.0
    mean_log_prob: float = -math.inf
    compression_ratio: float = 0.0  # of its text, under zlib
    error: str | None = None
    evaluations: int = 0  # decoder rows
    faint: bool = False

    @property
    def loops(self) -> bool:
        return self.compression_ratio > _MOST_COMPRESSION

    @property
    def uncertain(self) -> bool:
        return self.mean_log_prob < _LEAST_MEAN_LOG_PROB

    @property
    def doubts_speech(self) -> bool:
        return self.no_speech > _MOST_NO_SPEECH

    @property
    def silent(self) -> bool:
        return self.doubts_speech and (self.uncertain or self.faint)

    @property
    def flags(self) -> tuple[str, ...]:
        return ("failed",) if self.error else ("loops",) * self.loops + ("uncertain",) * self.uncertain


Searched = dict[Hashable, tuple[list[Outcome], Sound]]
"""The searches of one window so far. Its rankings share them."""


@dataclass(frozen=True)
class WindowDecoder:
    tokenizer: Tokenizer
    controls: Controls
    speech: SpeechSettings  # with `language` as one of the model's codes, and `timestamps` set
    beam: BeamSettings
    rankings: Sequence[Ranking]
    positions: int  # the most tokens that the decoder can read

    def decode(self, given: WindowInput, ranking: int, searched: Searched) -> Generator[Search, Any, WindowOutput]:
        """Beam search; then, for as long as the output loops or is unlikely, sampling at rising temperatures."""
        outputs = []
        for temperature in (0.0, *_TEMPERATURES * self.speech.retry):
            output = yield from self.attempt(given, temperature, ranking, searched)
            outputs.append(output)
            if output.error or output.silent or not output.flags:
                break
        else:
            output = max(outputs, key=lambda output: (not output.loops, output.mean_log_prob))
        return replace(output, evaluations=sum(each.evaluations for each in outputs))

    def attempt(
        self, given: WindowInput, temperature: float, ranking: int, searched: Searched
    ) -> Generator[Search, Any, WindowOutput]:
        if (key := (given.first, given.language, temperature)) not in searched:
            sound = self._sound(given)
            room = self.positions - len(sound.prompt) + 1
            steps = min(self.beam.max_len or (self.positions // 2 if self.speech.sequential else room), room)
            request = Request(sound, steps, context=sound.prompt[-1:])  # type: ignore[arg-type]
            search = Search(request, self.beam, self.rankings)
            searched[key] = (yield self._sampling(search, temperature) if temperature else search), sound
        outcomes, sound = searched[key]
        output = self._output(outcomes[0 if temperature else ranking], sound, given, temperature, ranking)
        searched.setdefault((given.first, output.language, temperature), searched[key])
        return output

    def spans(self, output: WindowOutput) -> list[Span]:
        tokens = output.hypotheses[0].tokens
        return spans_of(tokens, self.controls.first_time) if self.speech.timestamps else [Span(0.0, None, tokens)]

    def text_of(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([[token for token in tokens if token < self.controls.end]])[0].strip()

    def _sound(self, given: WindowInput) -> Sound:
        controls, codes = self.controls, self.controls.languages
        prompt = [controls.previous, *given.context[-(self.positions // 2 - 1) :]] if given.context else []
        start, unknown = len(prompt), range(0)
        prompt.append(controls.start)
        if codes:
            prompt += [codes[given.language or "en"], controls.tasks[controls.resolve_task(self.speech.task)]]
            unknown = unknown if given.language else range(min(codes.values()), max(codes.values()) + 1)
        prompt += [controls.no_timestamps] * (not self.speech.timestamps)
        return Sound(given.features(), prompt, start, unknown, controls.no_speech, int(given.finishes_by / TICK))

    def _sampling(self, search: Search, temperature: float) -> Search:
        settings = replace(
            self.beam, algorithm="sample", rule="classic", B=_SAMPLES, n_best=_SAMPLES, temperature=temperature,
            alpha=0.0, patience=1.0, prune_margin=None, renormalize=True, seed=round(10 * temperature),
        )  # fmt: skip
        return Search(search.request, settings, [settings.ranking])

    def _output(
        self, outcome: Outcome, sound: Sound, given: WindowInput, temperature: float, ranking: int
    ) -> WindowOutput:
        language = given.language or "en"
        probabilities = {language: 1.0}
        if not outcome.hypotheses:
            return WindowOutput(
                [], language, probabilities, 0.0, error=outcome.error or "the bans and terms leave nothing to write"
            )
        no_speech, *languages = sound.guesses()
        if languages:
            probabilities = dict(zip(self.controls.languages, languages, strict=True))
            language = max(probabilities, key=probabilities.__getitem__)

        def weight(hypothesis: Hypothesis) -> float:
            """The final score of S = 1."""
            return final_score(self.beam, self.rankings[ranking].alpha, 1.0, max(1, len(hypothesis.tokens)))

        found = outcome.hypotheses
        if temperature:  # a sample's score is its S
            found = sorted((replace(each, score=each.score * weight(each)) for each in found), key=lambda h: -h.score)
        best = found[0]
        text = self.text_of(best.tokens).encode()
        mean = best.score / weight(best) / (len(best.tokens) + 1)
        ratio = len(text) / len(zlib.compress(text))
        return WindowOutput(
            found, language, probabilities, no_speech, temperature, mean, ratio, None, outcome.evaluations, given.faint
        )

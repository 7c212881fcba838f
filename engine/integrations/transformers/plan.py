"""A call to `generate` as requests and beam settings."""

from contextlib import nullcontext
from typing import Any

from engine.checkpoints.in_memory import Reading
from engine.errors import WidebeamError
from engine.integrations.transformers import sources
from engine.integrations.transformers.arguments import Call
from engine.integrations.transformers.lockstep import Lockstep, Row
from engine.integrations.transformers.refusals import Unsupported, refusing
from engine.integrations.transformers.twin import Twin
from engine.models.protocol import ModelInfo
from engine.models.transformer import TransformerConfig
from engine.runtime.threads import use_one_torch_thread
from engine.search.requests import Outcome, Request
from engine.search.settings import BeamSettings

# The processors that the search has terms of its own for. With any other, all of them run as transformers made them.
_BUILT_IN = {
    "RepetitionPenaltyLogitsProcessor", "NoRepeatNGramLogitsProcessor", "NoBadWordsLogitsProcessor",
    "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor", "SuppressTokensLogitsProcessor", "LogitNormalization",
}  # fmt: skip


class Plan:
    def __init__(self, call: Call, shape: TransformerConfig, model_config: dict[str, Any]) -> None:
        self.call, self.config, self.shape = call, call.config, shape
        self.sources = sources.unpadded(call, shape, model_config)
        self.before: list[list[int]] = call.before.tolist()
        self.ends = _tokens(self.config.eos_token_id)
        self.new_tokens = self.config.max_length - call.before.shape[1]
        self._special_pad = model_config["pad_token_id"] if shape.positions == "m2m100" else None

        beams, details = self.config.num_beams, self.config.return_dict_in_generate
        keeps_scores = bool(details and self.config.output_scores)
        if keeps_scores and beams == 1 and len(self.before) > 1:  # transformers goes on scoring the rows that are done
            raise Unsupported("it uses output_scores in a greedy search of several inputs")
        self.lockstep = None
        if keeps_scores or (details and beams > 1) or not self._has_terms_for_all():
            self.lockstep = Lockstep(call, self.ends, keeps_scores)
        with refusing():
            self.settings = self._settings()
            self.settings.check_tokens(shape.vocab_size, 0)
        self.requests = [self._request(place) for place in range(len(self.sources))]

    def _has_terms_for_all(self) -> bool:
        config = self.config
        if self.call.has_own_processors or any(type(each).__name__ not in _BUILT_IN for each in self.call.processors):
            return False
        # The repetition penalty skips a prompt's leading padding, and the bans don't. Our terms all see one history.
        masked = not self.shape.encoder_layers and self.call.mask is not None
        bans = config.no_repeat_ngram_size or any(len(words) > 1 for words in config.bad_words_ids or ())
        return len(_tokens(config.forced_eos_token_id)) < 2 and not (masked and bans and self._penalises)

    @property
    def _penalises(self) -> bool:
        return self.config.repetition_penalty not in (None, 1)

    def _settings(self) -> BeamSettings:
        config = self.config
        keys: dict[str, Any] = {"rule": "transformers", "B": config.num_beams, "end_tokens": self.ends}
        if config.num_beams > 1:
            keys |= {"n_best": config.num_return_sequences, "alpha": config.length_penalty}
            keys["early_stopping"] = config.early_stopping or False
        if self.lockstep:
            return BeamSettings(**keys, terms=[self.lockstep])
        banned = [_tokens(words) for words in config.bad_words_ids or ()]
        alone = [words[0] for words in banned if len(words) == 1 and words[0] not in self.ends]
        suppressed = [token for token in _tokens(config.suppress_tokens) if 0 <= token < self.shape.vocab_size]
        least = min(max((config.min_length or 0) - len(self.before[0]), 0), self.new_tokens)
        return BeamSettings(
            **keys,
            min_len=least if self.ends else 0,
            no_repeat_ngram=max(config.no_repeat_ngram_size or 0, 0),
            repetition_penalty=config.repetition_penalty or 1.0,
            banned_tokens=alone + suppressed,
            banned_sequences=[words for words in banned if len(words) > 1],
            forced_first=next(iter(_tokens(config.forced_bos_token_id)), None) if self._forces_first else None,
            forced_last=next(iter(_tokens(config.forced_eos_token_id)), None),
            renormalize=config.renormalize_logits is True,
        )

    @property
    def _forces_first(self) -> bool:
        return len(self.before[0]) == 1 and self.config.forced_bos_token_id is not None

    def _request(self, place: int) -> Row:
        """An encoder-decoder is fed its decoder's first tokens one by one, as a forced prefix."""
        source, before, mask = self.sources[place], self.before[place], self.call.mask
        if self.shape.encoder_layers:
            context, prefix, used = before[:1], before[1:], len(before)
        else:
            skipped = int(mask[place].int().argmax()) if self._penalises and mask is not None else 0
            context, prefix, used = before[skipped:], [], len(source)
        if any(token in self.ends for token in prefix):
            raise Unsupported("decoder_input_ids has EOS after its first token")
        positions = ModelInfo.max_steps if self.shape.positions == "relative" else self.shape.max_positions
        steps = min(self.new_tokens, positions - used + 1)
        if steps < 1 or (steps < self.new_tokens and self.config.early_stopping == "never"):
            raise Unsupported(f"it could go past the model's {positions} positions")
        first = [] if self.settings.forced_first is None else [self.settings.forced_first]
        return Row(source, len(prefix) + steps, prefix or first, len(prefix), context=context, place=place)

    def run(self, twin: Twin, reading: Reading) -> list[Outcome]:
        caller = self.lockstep.caller if self.lockstep else None
        try:
            with refusing():
                job = twin.submit(reading, self.requests, self.settings, caller)
            with job, use_one_torch_thread() if caller else nullcontext():
                (outcomes,) = job.collect_outcomes()
            for request, outcome in zip(self.requests, outcomes, strict=True):
                self._check(request, outcome)
        except Unsupported as refusal:
            if self.call.has_own_processors and self.lockstep and self.lockstep.steps:
                raise WidebeamError(str(refusal)) from None  # processors may hold state, so can't restart
            raise
        return outcomes

    def _check(self, request: Request, outcome: Outcome) -> None:
        """The rare ways in which a search can turn out not to be the one that transformers would have run."""
        if outcome.error:
            raise Unsupported(outcome.error)
        cut_short = request.steps - request.uncounted < self.new_tokens
        if cut_short and outcome.evaluations >= request.steps * self.settings.B:
            raise Unsupported("an output reached the end of the model's positions")
        if not outcome.hypotheses or any(h.end is None and len(h.tokens) < request.steps for h in outcome.hypotheses):
            raise Unsupported("every token was banned at some step")
        if any(self._special_pad in hypothesis.tokens for hypothesis in outcome.hypotheses):
            raise Unsupported("the model generated its padding token, which it treats specially")


def _tokens(value: Any) -> list[int]:
    """transformers takes a token id, or several in a list, an array or a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [] if value is None else [value] if isinstance(value, int) else [int(token) for token in value]

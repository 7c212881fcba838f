"""The probability of given translations: a search in which every token is forced."""

import math
from collections.abc import Sequence

from engine.core import Engine
from engine.errors import WidebeamError, check_integer, check_not_string, check_parallel
from engine.io.files import is_blank
from engine.models.protocol import ModelInfo
from engine.pipeline import inputs
from engine.search.requests import Request
from engine.search.settings import BeamSettings
from engine.tokenization.tokenizer import Tokenizer

Target = str | Sequence[int]


def score(
    sources: Sequence[str],
    targets: Sequence[Target],
    tokenizer: Tokenizer,
    info: ModelInfo,
    engine: Engine,
    truncate: bool,
) -> list[float]:
    check_not_string("sources", sources)
    check_not_string("targets", targets)
    check_parallel("sources", len(sources), "targets", len(targets))
    texts = [inputs.check_text(text, f"source {number}") for number, text in enumerate(sources, 1)]
    scores, requests = [], {}
    for index, (source, target) in enumerate(
        zip(inputs.frame_sources(texts, tokenizer, info, truncate), targets, strict=True)
    ):
        tokens = target_tokens(target, index + 1, tokenizer, info)
        most = info.max_steps - (len(source.tokens or "_") if info.decoder_only else 1)
        if "too_long" in source.flags or (len(tokens) > most and not truncate):
            raise WidebeamError(
                f"pair {index + 1} is over the limit of {info.max_source} source or {most} target tokens"
            )
        # A blank line always translates to a blank line.
        certain = source.tokens is None and (is_blank(target) if isinstance(target, str) else not tokens)
        scores.append(0.0 if certain else -math.inf)
        if source.tokens is not None:
            forced = [*tokens[:most], info.eos]
            requests[index] = Request(source.tokens, len(forced), forced, context=inputs.context(source.tokens, info))
    places, greedy = list(requests), BeamSettings(B=1)
    with engine.submit(list(requests.values()), greedy, [greedy.ranking]) as job:
        for place, outcome in zip(places, job.collect_outcomes()[0], strict=True):
            if outcome.error:
                raise WidebeamError(f"pair {place + 1}: {outcome.error}")
            if not outcome.capped:  # else some token was impossible
                scores[place] = outcome.hypotheses[0].log_prob
    return scores


def target_tokens(target: Target, number: int, tokenizer: Tokenizer, info: ModelInfo) -> list[int]:
    """A target's tokens as a hypothesis would have them: with the model's forced first token, and without EOS."""
    if isinstance(target, str):
        first = info.defaults.get("forced_first")
        text = inputs.check_text(target, f"target {number}")
        text = text if info.decoder_only else text.strip()
        return [*([] if first is None else [first]), *tokenizer.encode([text], target=True)[0]]
    for token in target:
        check_integer(f"a token id in target {number}", token, 0, info.vocab_size - 1)
        if token == info.eos:
            raise WidebeamError(f"target {number} contains EOS ({token}): give its tokens without")
    return list(target)

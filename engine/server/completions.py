"""OpenAI's `/v1/completions`."""

import json
import secrets
import time
from typing import Any

from starlette.responses import JSONResponse, Response

from engine.errors import check_number, check_text
from engine.results import Hypothesis
from engine.server.bodies import Refusal
from engine.server.fields import Fields
from engine.server.gate import Endpoint
from engine.server.texts import TextModel

_MAX_TOKENS = 16  # the protocol's default
_MOST_STOPS = 16


def endpoint(model: TextModel, name: str) -> Endpoint:
    def complete(fields: Fields) -> Response:
        (prompts, is_list), stops = fields.texts("prompt"), _stops(fields.raw("stop"))
        count, logprobs = fields.count("n", 1, 1, model.limits.max_B), fields.count("logprobs", None, 0, 1)
        echo, stream = fields.read_boolean("echo"), fields.read_boolean("stream")
        if echo and logprobs is not None:
            raise Refusal(400, "echo=true is incompatible with logprobs: the prompt's probabilities are not computed")
        task = fields.options(["chat"]) | {key: text for key in ["task"] if (text := fields.text(key))}
        options = _search(fields, model, count, len(prompts), is_list) | task
        fields.finish()
        results, choices = model.translate(prompts, options, count), list[dict[str, Any]]()
        for prompt, result in zip(prompts, results, strict=True):
            for hypothesis in result.hypotheses or [Hypothesis([], 0.0, 0.0, [], end=0)]:
                choice = _choice(hypothesis, stops, model if logprobs is not None else None)
                choices.append(
                    choice | {"text": prompt * echo + choice["text"], "index": len(choices), "flags": result.flags}
                )
        read = sum(len(tokens or ()) for tokens in model.translator.source_tokens(prompts, truncate=True, **task))
        written = sum(len(each.token_log_probs) for result in results for each in result.hypotheses)
        answer = {
            "id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion", "created": int(time.time()),
            "model": name, "choices": choices,
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }  # fmt: skip
        if stream:  # a beam search has no answer until it ends, so the stream has one event
            return Response(f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
        return JSONResponse(answer)

    return Endpoint("/v1/completions", complete)


def _search(fields: Fields, model: TextModel, count: int, prompts: int, is_list: bool) -> dict[str, Any]:
    """A temperature above 0 samples, and 0 is greedy unless B says otherwise. With none, it is the model's search."""
    for name in ("model", "user", "stream_options"):
        fields.raw(name)
    for name, harmless in (("frequency_penalty", 0), ("presence_penalty", 0), ("logit_bias", {}), ("suffix", "")):
        fields.expect(name, harmless)
    default_max_len = model.defaults.get("max_len") or min(_MAX_TOKENS, model.limits.max_output)
    cap = fields.count("max_tokens", default_max_len, 1, model.limits.max_output)
    width = fields.count("best_of", None, 1, model.limits.max_B)
    if width is not None and width < count:
        raise Refusal(400, f"best_of={width} must not be less than n={count}")
    options = {"max_len": cap, "split_sentences": False} | model.options(fields, prompts, is_list)
    temperature = options.get("temperature")
    if temperature is not None:
        check_number("temperature", temperature, 0, 1000)
    if options.get("algorithm", "sample" if temperature else model.defaults.get("algorithm")) == "sample":
        if width not in (None, count):
            raise Refusal(400, "best_of is the width of a beam search, so it needs a temperature of 0 or none")
        return {"algorithm": "sample", "B": count, "seed": secrets.randbits(62)} | options
    for name in ("temperature", "top_p", "seed"):  # clients send these out of habit, and they can't change the best
        options.pop(name, None)
    return {"B": width or count} | options if width or temperature == 0 else options


def _stops(given: object) -> list[str]:
    stops: list[Any] = given if isinstance(given, list) else [] if given is None else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) and stop for stop in stops):
        raise Refusal(400, f"stop must be a text, or a list of up to {_MOST_STOPS}")
    return [check_text(stop, "stop") for stop in stops]


def _choice(hypothesis: Hypothesis, stops: list[str], with_tokens_of: TextModel | None) -> dict[str, Any]:
    cuts = [place for stop in stops if (place := hypothesis.text.find(stop)) >= 0]
    text = hypothesis.text[: min(cuts, default=None)]
    logprobs: dict[str, Any] | None = None
    if with_tokens_of is not None:
        logprobs = {"tokens": [], "token_logprobs": [], "text_offset": [], "top_logprobs": None}
        ids, done = hypothesis.tokens, 0
        for whole, value in zip(
            with_tokens_of.translator.tokenizer.decode([ids[: end + 1] for end in range(len(ids))]),
            hypothesis.token_log_probs,
            strict=False,  # EOS has a probability, but no text
        ):
            if not cuts or done < len(text):
                end = max(done, len(whole.rstrip("\ufffd")))  # a character that is split goes to its last token
                for key, item in (("tokens", whole[done:end]), ("token_logprobs", value), ("text_offset", done)):
                    logprobs[key].append(item)
                done = end
    return {
        "text": text,
        "logprobs": logprobs,
        "finish_reason": "length" if hypothesis.end is None and not cuts else "stop",
    }

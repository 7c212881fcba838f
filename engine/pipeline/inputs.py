"""From lines of text to search requests: tokens, special tokens, limits and caps."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from engine.errors import WidebeamError, check_text
from engine.languages.characters import has_no_content
from engine.models.protocol import ModelInfo
from engine.pipeline import prompts
from engine.results import Line
from engine.search.phrases import Phrase
from engine.search.requests import Request
from engine.search.settings import BeamSettings
from engine.tokenization.tokenizer import Tokenizer

# Text with more characters than this for each token allowed can't fit, and is not worth tokenising whole.
_CHARACTERS_PER_TOKEN = 200


@dataclass(slots=True)
class Source:
    tokens: Sequence[int] | None  # None: there is nothing to decode
    flags: tuple[str, ...] = ()
    error: str | None = None  # why it is `invalid`


def checked(lines: Iterable[str | Line]) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        if not isinstance(line, Line):
            yield Line(line if isinstance(line, str) and line.isascii() else check_text(line, f"line {number}"))
            continue
        text, prefix, required = line
        if not isinstance(required, list | tuple | None):
            raise WidebeamError(f"the required terms of line {number} must be a list, not {required!r}")
        terms = [check_text(term, f"a required term of line {number}").strip() for term in required or ()]
        prefix = None if prefix is None else check_text(prefix, f"the target prefix of line {number}").lstrip()
        yield Line(check_text(text, f"line {number}"), prefix, [term for term in terms if term])


def empty_source(tokenizer: Tokenizer, info: ModelInfo) -> list[int]:
    prompt = tokenizer.encode([info.source_prefix.strip()])[0]
    return [*info.source_head, *prompt, *info.source_tail] or [info.eos]


def room_for_text(tokenizer: Tokenizer, info: ModelInfo) -> int:
    """How many tokens of a source are left for the user's text."""
    return info.max_source - len(empty_source(tokenizer, info))


def frame_sources(texts: Sequence[str], tokenizer: Tokenizer, info: ModelInfo, truncate: bool) -> list[Source]:
    if info.decoder_only:
        return _frame_prompts(texts, tokenizer, info, truncate)
    room = info.max_source - len(info.source_head) - len(info.source_tail)
    most, head, tail, unk = (
        room * _CHARACTERS_PER_TOKEN,
        tuple(info.source_head),
        tuple(info.source_tail),
        tokenizer.unk,
    )
    unk = -1 if unk is None else unk  # comparing numbers with None is slow
    stripped = ["" if has_no_content(text) else text.strip() for text in texts]
    sources, prompt_alone = [], tokenizer.encode([info.source_prefix, info.source_prefix.rstrip()])
    for text, ids in zip(stripped, tokenizer.encode([info.source_prefix + t[:most] for t in stripped]), strict=True):
        too_long = len(ids) > room or len(text) > most
        if not text or ids in prompt_alone:  # given nothing, a model invents a sentence
            sources.append(Source(None))
        elif too_long and not truncate:
            sources.append(Source(None, ("too_long",)))
        else:
            ids, flags = (ids[:room], ("truncated",)) if too_long else (ids, ())
            sources.append(Source(head + tuple(ids) + tail, ("unknown", *flags) if unk in ids else flags))
    return sources


def _frame_prompts(texts: Sequence[str], tokenizer: Tokenizer, info: ModelInfo, truncate: bool) -> list[Source]:
    most, sources = info.max_source * _CHARACTERS_PER_TOKEN, []
    # A prompt shares its positions with the output, so one that is cut leaves room for the usual cap.
    cut_to = min(info.max_source, max(info.max_steps - info.cap_offset, info.max_steps // 2))
    for text, ids in zip(texts, prompts.encode([text[:most] for text in texts], tokenizer, info), strict=True):
        source = Source(ids)
        if has_no_content(text) or not ids:
            source = Source(None)
        elif len(ids) > info.max_source or len(text) > most:
            shorter = prompts.shortened(text, cut_to, tokenizer, info) if truncate else None
            source = Source(shorter, ("truncated" if shorter else "too_long",))
        sources.append(source)
        source.flags = ("unknown",) * (tokenizer.unk in (source.tokens or ())) + source.flags
    return sources


def check_model(beam: BeamSettings, info: ModelInfo) -> None:
    """Refuse the settings that this model can't follow."""
    if info.decoder_only and (beam.beta or beam.attention):
        raise WidebeamError("beam.beta and beam.attention need a model with an encoder")
    most = info.max_steps - (not beam.traits.cap_finishes)
    for name, length in (("max_len", beam.max_len or 0), ("min_len", beam.min_len)):
        if length > most:
            raise WidebeamError(f"beam.{name}={length} is past this model's limit of {most} tokens")


def context(source: Sequence[int], info: ModelInfo) -> Sequence[int]:
    """The tokens that the output follows: a language model's prompt, or else the start token."""
    return source if info.decoder_only else (info.start,)


def request(
    source: Sequence[int], prefix: Sequence[int], required: Sequence[Phrase], beam: BeamSettings, info: ModelInfo
) -> Request:
    forced = tuple(prefix) if beam.forced_first is None else (beam.forced_first, *prefix)
    # To `generate`, a prefix is a prompt: no part of the output's length.
    uncounted = len(forced) if prefix and beam.traits.prefix_is_prompt else 0
    eos_step = not beam.traits.cap_finishes
    if beam.max_len is not None:
        steps = beam.max_len + eos_step + uncounted
    else:
        steps = math.ceil(info.cap_slope * len(source)) + info.cap_offset + eos_step
        steps = max(steps, beam.min_len + info.cap_offset) + len(prefix) + sum(phrase.size for phrase in required)
        if info.published_steps:
            steps = info.published_steps if beam.traits.cap_finishes else min(steps, info.published_steps)
            steps = max(steps, beam.min_len + uncounted + 1)
    steps = min(steps, info.max_steps - (len(source) - 1) * info.decoder_only)
    if prefix and len(forced) >= steps:
        raise WidebeamError(f"a target prefix of {len(forced)} tokens leaves no room under the cap of {steps}")
    return Request(source, steps, forced, uncounted, required, context=context(source, info))

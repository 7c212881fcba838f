"""From what a user typed as `checkpoint` to a network, a tokeniser and the facts about them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from engine.checkpoints import folder, pretrained
from engine.checkpoints.hub import base_of, locate
from engine.checkpoints.layout import CONFIG, is_ours, read_json
from engine.checkpoints.pretrained.generation import prompts
from engine.checkpoints.settings import ModelSettings
from engine.checkpoints.tasks import Describe, OneTask, Tasks
from engine.errors import WidebeamError
from engine.models.ensemble import Ensemble
from engine.models.protocol import ModelInfo
from engine.tokenization.sentencepiece_tokenizer import SentencePieces
from engine.tokenization.tokenizer import Subwords


class Loaded(NamedTuple):
    network: folder.Network | Ensemble
    tokenizer: Subwords | SentencePieces
    info: ModelInfo
    tasks: Tasks


def load(checkpoints: Sequence[str | pretrained.Parts], settings: ModelSettings, told_later: bool = False) -> Loaded:
    """One model, or an ensemble that takes its generation settings from the first.

    A model that lacks its task or its languages is refused, unless it will be `told_later`, at each call.
    """
    if not checkpoints:
        raise WidebeamError("checkpoint is an empty list")
    found = [locate(c, settings.revision, settings.subfolder) if isinstance(c, str) else c for c in checkpoints]
    _check_reverse_prompt(settings)
    first = _load(found[0], settings)
    if first.tasks.lacking and not told_later:
        raise WidebeamError(first.tasks.lacking)
    if len(found) == 1:
        return first
    members = [first, *(_load(each, settings) for each in found[1:])]
    for name, other in zip(checkpoints[1:], members[1:], strict=True):
        check_same_vocabulary(first, other, str(checkpoints[0]), str(name))
    infos = [member.info for member in members]
    info = replace(
        first.info,
        max_source=min(info.max_source for info in infos),
        max_steps=min(info.max_steps for info in infos),
        source_cost=sum(info.source_cost for info in infos),
        step_cost=sum(info.step_cost for info in infos),
        overflows_float16=any(info.overflows_float16 for info in infos),
    )
    return first._replace(network=Ensemble([member.network for member in members]), info=info)


def load_anti_lm(name: str, settings: ModelSettings) -> Loaded:
    """Load the anti-language-model. It is given the main model's prompt, so it needs no task of its own."""
    return _load(locate(name), settings)


def _check_reverse_prompt(settings: ModelSettings) -> None:
    if settings.reverse is None or settings.reverse_prefix is not None:
        return
    if tasks := prompts(read_json(base_of(locate(settings.reverse)) / CONFIG)):
        raise WidebeamError(
            f"reverse={settings.reverse} needs to be told its task: give a prompt as reverse_prefix=, in the style of "
            f'{[*tasks.values()][-1]!r}. If it needs none, say so with reverse_prefix=""'
        )


def check_same_vocabulary(first: Loaded, second: Loaded, first_name: str, second_name: str) -> None:
    def vocabulary(model: Loaded) -> tuple[object, ...]:
        info = model.info
        return model.tokenizer.pieces(), info.vocab_size, info.start, info.eos, info.source_head, info.source_tail

    if vocabulary(first) != vocabulary(second):
        raise WidebeamError(
            f"{first_name} and {second_name} have different vocabularies or special tokens, so can't decode "
            f"together: train the second with data.vocabulary={first_name}"
        )


def _load(source: Path | pretrained.Parts, settings: ModelSettings) -> Loaded:
    network, tokenizer, describe = _read(source, settings)
    tasks = Tasks(describe, tokenizer, settings)
    info = tasks.info
    if settings.max_source_len is not None:
        if info.source_positions is not None and settings.max_source_len > info.source_positions:
            raise WidebeamError(
                f"max_source_len={settings.max_source_len} is past the model's {info.source_positions} positions"
            )
        info = replace(info, max_source=settings.max_source_len)
    return Loaded(network, tokenizer, info, tasks)


def _read(
    source: Path | pretrained.Parts, settings: ModelSettings
) -> tuple[folder.Network, Subwords | SentencePieces, Describe]:
    if not isinstance(source, Path):
        return pretrained.load(source, settings)
    if not is_ours(source):
        return pretrained.load(pretrained.parts(source, base_of(source)), settings)
    network, tokenizer, info = folder.load(source)
    return network, tokenizer, OneTask(info, source)

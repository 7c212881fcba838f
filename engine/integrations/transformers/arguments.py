"""From `generate`'s arguments to what its search is given. transformers does that work, so its rules are followed.

`generate` can be told to call a function in place of its search. By then it has merged the keywords, the generation
configs and the defaults, checked them, and made the logits processors. It would also have run the encoder, if it had
not been given a stand-in for the encoder's output.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.errors import WidebeamError
from engine.integrations.transformers.refusals import Unsupported

_POSITIONAL = (
    "inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus",
    "assistant_model", "streamer", "negative_prompt_ids", "negative_prompt_attention_mask", "custom_generate",
)  # fmt: skip
_REFUSED_ARGUMENTS = (
    "streamer", "assistant_model", "custom_generate", "inputs_embeds", "encoder_outputs", "cache", "past_key_values",
)  # fmt: skip
_REFUSED_SETTINGS = (
    "do_sample", "stop_strings", "token_healing", "low_memory", "is_assistant",
    "output_logits", "output_attentions", "output_hidden_states",
)  # fmt: skip
_MODEL_INPUTS = ("attention_mask", "decoder_attention_mask", "labels", "use_cache")  # generate ignores the labels
_PLAIN_CACHES = ("dynamic", "offloaded", "static", "offloaded_static", "hybrid")


class Call(NamedTuple):
    """N inputs. `generate` repeats each for its B beams, which is undone here."""

    inputs: Tensor  # [N, I]
    mask: Tensor | None  # [N, I]
    before: Tensor  # [N, T] what the outputs go on from: the decoder's first tokens, or the padded prompts
    config: Any  # a GenerationConfig in which everything is filled in
    processors: Any  # a LogitsProcessorList: those that the config stands for, and the user's
    has_own_processors: bool

    @property
    def pad(self) -> int:
        """The pad token, or else the first EOS. With neither, nothing ends early, so nothing is padded."""
        return 0 if self.config._pad_token_tensor is None else int(self.config._pad_token_tensor)


def screened(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, unless a glance shows that the call is not for us."""
    if len(args) > len(_POSITIONAL) or any(name in kwargs for name in _POSITIONAL[: len(args)]):
        raise Unsupported("it has too many positional arguments")
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    configs = given.get("generation_config"), getattr(model, "generation_config", None)

    def setting(name: str) -> Any:
        values = (getattr(config, name, None) for config in configs)
        return given[name] if name in given else next((value for value in values if value is not None), None)

    refused = [name for name in _REFUSED_ARGUMENTS if given.get(name) is not None]
    refused += [name for name in ("stopping_criteria", "synced_gpus") if given.get(name)]
    refused += [name for name in _REFUSED_SETTINGS if setting(name)]
    refused += ["max_time"] * (setting("max_time") is not None)
    refused += ["guidance_scale"] * (setting("guidance_scale") not in (None, 1))
    for name in refused:
        raise Unsupported(f"it uses {name}")
    if (cache := setting("cache_implementation")) is None:
        return given
    if cache not in _PLAIN_CACHES:
        raise Unsupported(f"it uses cache_implementation={cache}")
    return given | {"cache_implementation": None}  # so that transformers makes no cache


def prepared(model: Any, given: dict[str, Any]) -> Call:
    from transformers.modeling_outputs import BaseModelOutput

    extra: dict[str, Any] = {"custom_generate": _in_place_of_the_search}
    if model.config.is_encoder_decoder:
        extra["encoder_outputs"] = BaseModelOutput(last_hidden_state=torch.zeros(1, 1, 1))
        if given.get("inputs") is None and given.get("input_ids") is None:
            raise Unsupported("it has no input_ids")
    try:
        before, inputs, config, processors, rest = type(model).generate(model, **given | extra)
    except ValueError as error:  # transformers would have raised the same
        raise WidebeamError(str(error)) from None
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "beam_search"):
        raise Unsupported(f"it asks for {mode}")
    for name in (name for name in rest if given.get(name) is not None and name not in _MODEL_INPUTS):
        raise Unsupported(f"it uses {name}")
    if (mask := rest.get("decoder_attention_mask")) is not None and not mask.all():
        raise Unsupported("decoder_attention_mask hides some tokens")
    beams, mask = config.num_beams, rest.get("attention_mask")
    own = bool(given.get("logits_processor")) or given.get("prefix_allowed_tokens_fn") is not None
    return Call(inputs, None if mask is None else mask[::beams], before[::beams], config, processors, own)


def _in_place_of_the_search(
    model: Any, input_ids: Tensor, /, inputs_tensor: Tensor, generation_config: Any, logits_processor: Any, **rest: Any
) -> tuple[Any, ...]:
    del rest["stopping_criteria"]  # only the cap and EOS are left, and the search has both
    return input_ids, inputs_tensor, generation_config, logits_processor, rest

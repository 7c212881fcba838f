"""The key that was probably meant by a name that we do not have."""

import difflib
import re
import reprlib
from collections.abc import Collection, Mapping

from engine.errors import WidebeamError

# Our name for what transformers, CTranslate2, fairseq and common usage call something else.
_OTHER_NAMES = {
    "B": "num_beams beam_size beam_width beam beams width",
    "alpha": "lenpen α",
    "beta": "coverage_penalty β",
    "n_best": "num_return_sequences num_hypotheses",
    "max_len": "max_length max_new_tokens max_decoding_length max_target_length",
    "min_len": "min_length min_new_tokens min_decoding_length",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "banned_tokens": "suppress_tokens",
    "banned_sequences": "bad_words_ids suppress_sequences",
    "forced_first": "forced_bos_token_id",
    "forced_last": "forced_eos_token_id",
    "end_tokens": "eos_token_id end_token",
    "terms": "logits_processor",
    "allowed": "prefix_allowed_tokens_fn catalog catalogue",
    "renormalize": "renormalize_logits",
    "attention": "return_attention output_attentions",
    "groups": "num_beam_groups",
    "diversity": "diversity_penalty",
    "algorithm": "do_sample sampling",
    "temperature": "sampling_temperature",
    "top_k": "sampling_topk",
    "top_p": "sampling_topp",
    "epsilon": "epsilon_cutoff",
    "required": "force_words_ids constraints",
    "truncate": "truncation",
    "checkpoint": "model model_path model_name model_name_or_path checkpoint_path checkpoint_dir",
    "source_lang": "src_lang",
    "target_lang": "tgt_lang",
    "max_source_len": "max_input_length max_source_length",
    "device": "device_map device_index",
    "precision": "dtype torch_dtype compute_type",
    "workers": "inter_threads num_workers threads",
    "batch_size": "max_batch_size",
    "batch_tokens": "batch_size",
    "learning_rate": "lr",
    "epochs": "num_train_epochs max_epochs",
    "tokenize": "tokenizer",
    "prompt": "initial_prompt",
    "vad": "vad_filter",
    "audio_track": "audio_stream",
    "input": "source audio",
    "source": "input src",
    "reference": "target ref",
    "output": "output_dir out",
}


def probably_meant(name: str, value: object, known: Collection[str]) -> tuple[str, object] | None:
    """The `known` key that the user probably meant, and the value to give it.

    A key may have a section, as `beam.B` has.
    """
    ours = {key.rpartition(".")[2]: key for key in known}
    spellings = {other: ours[key] for key, others in _OTHER_NAMES.items() if key in ours for other in others.split()}
    spellings |= {leaf.lower(): key for leaf, key in ours.items()}
    leaf = name.lstrip("+-").rpartition(".")[2].lower().replace("-", "_")
    is_number = bool(re.match(r"-?\.?\d", str(value)))
    candidates = [spelling for spelling in spellings if _is_misspelling(leaf[:100], spelling)]
    matches = difflib.get_close_matches(leaf[:100], candidates, 1, cutoff=0.5)
    if not matches or (matches[0] == "beam" and not is_number):  # beam=NAME chooses a config
        return None
    if matches[0] == "length_penalty" and is_number and "alpha" in ours:  # elsewhere it is the exponent itself
        return ours["alpha"], value
    if matches[0] in ("do_sample", "sampling"):
        value = "beam" if str(value).lower() in ("false", "0") else "sample"
    return spellings[matches[0]], value


def _is_misspelling(name: str, key: str) -> bool:
    """Whether `name` has the same words as `key`, apart from typing errors, underscores and word order.

    A name with an added or replaced word, such as `word_timestamps` for `timestamps`, is a different option.
    """
    if sorted(name.replace("_", "")) == sorted(key.replace("_", "")):
        return True
    words, key_words = name.split("_"), key.split("_")
    if len(words) != len(key_words) or _compute_similarity(name, key) < 0.8:
        return False
    return all(_compute_similarity(*pair) >= 0.7 for pair in zip(words, key_words, strict=True))


def _compute_similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def refuse_unknown(options: Mapping[str, object], names: Collection[str], calls: Mapping[str, str]) -> None:
    """Refuse a keyword that is not among the `names`. `calls` says which call takes each keyword that exists."""
    for name in (name for name in options if name not in names):
        if meant := probably_meant(name, options[name], calls):
            key, value = meant
            call = f"{calls[key]}(..., {key}={reprlib.repr(value)})"
            raise WidebeamError(f"unknown option {name!r}: did you mean {call}?")
        raise WidebeamError(f"unknown option {name!r}: the options are {', '.join(names)}")

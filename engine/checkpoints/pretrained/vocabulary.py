"""The control tokens and language tags that a checkpoint puts around each source, and in front of each output."""

from dataclasses import replace
from typing import Any

from engine.checkpoints.pretrained import families
from engine.checkpoints.pretrained.families.base import Family
from engine.checkpoints.pretrained.language_tags import LanguageChoice
from engine.checkpoints.settings import ModelSettings
from engine.models.protocol import ModelInfo
from engine.tokenization.sentencepiece_tokenizer import SentencePieces
from engine.tokenization.tokenizer import Subwords

# These classes take tokenizer.json as it is. Every other one adds its family's frame if the file has none.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def with_control_tokens(
    info: ModelInfo, config: dict[str, Any], options: dict[str, Any], tokenizer: Subwords | SentencePieces
) -> ModelInfo:
    """Add the tokens that go around a source, and its greatest length. `options` is tokenizer_config.json."""
    head, tail = tokenizer.frame() if isinstance(tokenizer, Subwords) else ((), ())
    if info.decoder_only:  # of several end tokens, the tokeniser's is the one that the model usually writes
        usual = tokenizer.controls.get(str(options.get("eos_token")), info.eos)
        info = replace(info, eos=usual if usual in info.defaults.get("end_tokens", ()) else info.eos)
    elif not head and not tail and options.get("tokenizer_class") not in _GENERIC_CLASSES:
        start = tokenizer.controls.get(families.of(config).source_start or "")
        head, tail = () if start is None else (start,), (info.eos,)
    stated = options.get("model_max_length") or 0
    return replace(info, max_source=int(stated) if 0 < stated < 1_000_000 else 512, source_head=head, source_tail=tail)


def _tags(family: Family, controls: dict[str, int]) -> dict[str, int]:
    return {language: index for token, index in controls.items() if (language := family.language_of(token))}


def tagged_languages(family: Family, controls: dict[str, int]) -> dict[str, list[str]]:
    """What `source_lang` and `target_lang` can choose among."""
    languages = list(tags) if len(tags := _tags(family, controls)) > 1 else []
    return {key: languages if key in family.tagged_keys else [] for key in ("source_lang", "target_lang")}


def with_languages(
    info: ModelInfo, config: dict[str, Any], settings: ModelSettings, options: dict[str, Any], controls: dict[str, int]
) -> ModelInfo:
    family = families.of(config)
    # Set first, so that the info of a `MissingTask` for the target also has it.
    info = replace(info, source_lang=info.source_lang or options.get("source_lang"))
    info = family.with_languages(info, LanguageChoice(settings, _tags(family, controls), config, options))
    source_lang = settings.source_lang or info.source_lang
    target_lang = settings.target_lang or info.target_lang or options.get("target_lang")
    return replace(info, source_lang=source_lang, target_lang=target_lang)

"""mBART-25 and mBART-50."""

import re
from dataclasses import replace
from typing import Any

from engine.checkpoints.pretrained.families.bart import Bart
from engine.checkpoints.pretrained.language_tags import LanguageChoice
from engine.models.protocol import ModelInfo
from engine.models.transformer import Transformer, TransformerConfig


def is_mbart_50(config: dict[str, Any], options: dict[str, Any]) -> bool:
    """Only the tokeniser's class tells mBART-50 from mBART-25. `options` is tokenizer_config.json."""
    return str(options.get("tokenizer_class") or config.get("tokenizer_class")).startswith("MBart50")


class MBart(Bart):
    title = "mBART"
    classes = ("ForConditionalGeneration",)
    source_start = None
    language_tag = re.compile(r"([a-z]{2}_[A-Z]{2})")

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return replace(super().shape(config), pre_norm=True, embedding_norm=True)

    def outer_norms(self, side: str) -> list[str]:
        return [f"{side}.layer_norm"]

    def names(self, network: Transformer) -> dict[str, list[str]]:
        return super().names(network) | {
            f"{side}.embedding_norm.{kind}": [f"{side}.layernorm_embedding.{kind}"]
            for side in ("encoder", "decoder")
            for kind in ("weight", "bias")
        }

    def default_start(self, generation: dict[str, Any], eos: int, pad: int) -> int:
        """BOS. For mBART-25, `with_languages` then replaces it with the target language's tag."""
        return generation.get("bos_token_id", eos)

    def with_languages(self, info: ModelInfo, choice: LanguageChoice) -> ModelInfo:
        """mBART-50 has the tags where M2M100 does. mBART-25 ends a source with one, and starts the decoder from one."""
        if not choice.tags:
            return super().with_languages(info, choice)
        is_50 = is_mbart_50(choice.config, choice.options)
        first = info.defaults.get("forced_first") if is_50 else info.start
        published = next((language for language, tag in choice.tags.items() if tag == first), None)
        target_lang = choice.settings.target_lang or info.target_lang or published
        source, target = choice.tag("source_lang", info, info.source_lang), choice.tag("target_lang", info, target_lang)
        # Within one language it summarises or paraphrases, and so needs the whole text.
        info = replace(info, target_lang=target_lang, splits_sentences=source != target)
        if is_50:
            defaults = {**info.defaults, "forced_first": target}
            return replace(info, source_head=(source,), source_tail=(info.eos,), defaults=defaults)
        return replace(info, source_head=(), source_tail=(info.eos, source), start=target)


FAMILIES = {"mbart": MBart()}

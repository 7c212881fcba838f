"""M2M100, and NLLB, which differs from it only in its vocabulary."""

import re
from dataclasses import replace
from typing import Any

from engine.checkpoints.pretrained.families.bart import LikeBart
from engine.checkpoints.pretrained.language_tags import LanguageChoice
from engine.models.protocol import ModelInfo
from engine.models.transformer import TransformerConfig


class M2M100(LikeBart):
    title = "M2M100, NLLB"
    splits_sentences = True
    language_tag = re.compile(r"__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})")  # the second form is NLLB's

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return super().shape({"activation_function": "relu", "scale_embedding": True} | config)

    def with_languages(self, info: ModelInfo, choice: LanguageChoice) -> ModelInfo:
        """The source's tag goes in the source, and the target's is forced as the first token of the output."""
        if not choice.tags:
            return super().with_languages(info, choice)
        source, target = choice.tag("source_lang", info), choice.tag("target_lang", info)
        head, tail = ((), (info.eos, source)) if choice.options.get("legacy_behaviour") else ((source,), (info.eos,))
        return replace(info, source_head=head, source_tail=tail, defaults={**info.defaults, "forced_first": target})


FAMILIES = {"m2m_100": M2M100()}

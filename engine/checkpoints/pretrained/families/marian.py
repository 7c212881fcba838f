"""Marian, the family of the OPUS-MT models."""

import re
from dataclasses import replace
from typing import Any

from engine.checkpoints.pretrained.families.bart import LikeBart
from engine.checkpoints.pretrained.language_tags import LanguageChoice
from engine.models.protocol import ModelInfo
from engine.models.transformer import TransformerConfig


class Marian(LikeBart):
    title = "Marian"
    classes = ("MarianMTModel",)
    splits_sentences = True
    saves_untrained_output = True  # some OPUS-MT conversions do
    language_tag = re.compile(r">>(\w+)<<")
    tagged_keys = ("target_lang",)

    def shape(self, config: dict[str, Any]) -> TransformerConfig:
        return replace(super().shape(config), pre_norm=False, first_norm=False, positions="marian")

    def outer_norms(self, side: str) -> list[str]:
        return []

    def with_languages(self, info: ModelInfo, choice: LanguageChoice) -> ModelInfo:
        """A model with several targets reads a tag before each source. The user may give it as `source_prefix`."""
        if in_prefix := [language for language in choice.tags if f">>{language}<<" in info.source_prefix]:
            info = replace(info, target_lang=in_prefix[0])
        elif len(choice.tags) > 1:
            choice.check_fixed(info, ("source_lang",))
            return replace(info, source_head=(choice.tag("target_lang", info),))
        return super().with_languages(info, choice)


FAMILIES = {"marian": Marian()}

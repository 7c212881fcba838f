"""The languages that a model translates between, and the keywords that choose a pair."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from engine.checkpoints.pretrained.generation import TRANSLATION_TASK
from engine.errors import WidebeamError
from engine.languages.codes import get_display_name, is_one_language, matching, same_language
from engine.languages.selection import get_shortest_code, select_tag
from engine.server.bodies import Refusal
from engine.translator import Translator

_MAX_CODE_LENGTH = 40


class Directions:
    """A model has one pair, a table of tasks as T5 has, or tags as NLLB has. Some state no languages at all."""

    def __init__(self, translator: Translator) -> None:
        info, choices = translator.info, translator.choices()
        self._source, self._target = (
            name if name and is_one_language(name) else None for name in (info.source_lang, info.target_lang)
        )
        prompted = info.source_prefix and not self._target  # it was loaded with a prompt that says what it does
        pairs = [TRANSLATION_TASK.fullmatch(task) for task in choices["task"] if not prompted]
        self._tasks = {(pair[1], pair[2]): pair[0] for pair in pairs if pair and _accepts(translator, task=pair[0])}
        self._sources, self._targets = choices["source_lang"], choices["target_lang"]
        any_source, any_target = (next(iter(tags), None) for tags in (self._sources, self._targets))
        if not all(_accepts(translator, source_lang=any_source, target_lang=tag) for tag in self._targets):
            self._sources = self._targets = []  # anti_lm, or a tag in source_prefix, has fixed the pair
        self._has_default = {
            "source": _accepts(translator, target_lang=any_target),
            "target": _accepts(translator, source_lang=any_source),
        }
        stated_sources = [*filter(None, [self._source]), *(source for source, _ in self._tasks)]
        self.source_languages = self._sources or list(dict.fromkeys(stated_sources))  # empty if it states none
        self._select = lru_cache(maxsize=1024)(self._select_options)

    def listing(self) -> list[dict[str, Any]]:
        """The answer to LibreTranslate's `/languages`."""
        target_codes = _list_codes(self._targets or [*filter(None, [self._target])])
        targets: dict[str, list[str]] = {code: [] for code in target_codes}
        if target_codes:
            targets |= dict.fromkeys(_list_codes(self._sources or [self._source or "auto"]), target_codes)
        for pair in self._tasks:
            source, target = (get_shortest_code(name, [name]) for name in pair)
            targets[source] = list(dict.fromkeys([*targets.get(source, []), target]))
            targets.setdefault(target, [])
        return [{"code": code, "name": get_display_name(code), "targets": targets[code]} for code in sorted(targets)]

    def choose(self, source: str | None, target: str | None) -> dict[str, Any]:
        """The keywords for `translate`. A language that is None is left to the server's defaults."""
        if max(len(source or ""), len(target or "")) > _MAX_CODE_LENGTH:
            raise Refusal(400, "source and target must be language codes")
        return dict(self._select(None if source == "auto" else source, target))

    def _select_options(self, source: str | None, target: str | None) -> dict[str, str]:
        if self._targets:
            options = self._select_tag_option("target", target, self._targets)
            if self._sources:
                return options | self._select_tag_option("source", source, self._sources)
            if _matches_source(source, self._source):
                return options
        else:
            has_default_pair = self._target or not self._tasks
            if has_default_pair and _matches_source(source, self._source) and _matches_target(target, self._target):
                return {}
            for (task_source, task_target), task in self._tasks.items():
                if _matches_source(source, task_source) and same_language(target, task_target):
                    return {"task": task}
            if target is None and not has_default_pair:
                raise _create_language_error("target is missing")
        requested = " with ".join(f"{key}={value}" for key, value in (("source", source), ("target", target)) if value)
        raise _create_language_error(f"{requested} is not supported")

    def _select_tag_option(self, field: str, name: str | None, tags: Collection[str]) -> dict[str, str]:
        if name is None:
            if self._has_default[field]:
                return {}
            raise _create_language_error(f"{field} is missing")
        if (tag := select_tag(name, tags)) is None:
            raise _create_language_error(f"{field}={name} is not supported")
        return {f"{field}_lang": tag}


def _accepts(translator: Translator, **task: str | None) -> bool:
    try:
        translator.source_tokens([], truncate=False, **task)
    except WidebeamError:
        return False
    return True


def _matches_source(requested: str | None, stated: str | None) -> bool:
    """Scripts may differ, since a model from `zho` reads both."""
    return requested is None or stated is None or same_language(requested, stated)


def _matches_target(requested: str | None, stated: str | None) -> bool:
    return requested is None or stated is None or bool(matching(requested, [stated]))


def _create_language_error(cause: str) -> Refusal:
    return Refusal(400, f"{cause}: /languages lists this model's languages")


def _list_codes(tags: Collection[str]) -> list[str]:
    return [get_shortest_code(tag, tags) for tag in tags]

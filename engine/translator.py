"""Text in, text out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import repeat
from typing import Any

import torch

from engine.checkpoints import in_memory, loading
from engine.checkpoints.pretrained import Parts
from engine.checkpoints.settings import ModelSettings, check_helpers, helper_defaults
from engine.checkpoints.tasks import TASK_KEYS, OneTask, Tasks
from engine.core import Engine
from engine.datasets.glossary import Glossary
from engine.datasets.hotwords import Phrases
from engine.documents.alphabet import Alphabet
from engine.documents.segments import STAND_IN_NAMES
from engine.documents.splitter import Splitter
from engine.errors import WidebeamError, check_choice, check_not_string, check_parallel
from engine.languages.codes import is_unspaced, language_code
from engine.models.protocol import Model, ModelInfo
from engine.models.slots import SlotModel
from engine.pipeline import banned_words, inputs, running, target_scores, tracing
from engine.pipeline.catalogue import Catalogue
from engine.pipeline.documents import Documents
from engine.pipeline.hotwords import with_hotwords
from engine.pipeline.lines import Pipeline, Progress
from engine.pipeline.reranking import Reranker, Score
from engine.results import Line, Translation
from engine.runtime import devices
from engine.runtime.settings import RuntimeSettings
from engine.search.names import refuse_unknown
from engine.search.settings import BeamSettings, resolve
from engine.tokenization.tokenizer import Tokenizer

Checkpoint = str | os.PathLike[str]
_TEXT_OPTIONS = (
    "split_sentences",
    "protect",
    "truncate",
    "glossary",
    "required",
    "target_prefix",
    "allowed",
    "hotwords",
    "hotword_bonus",
)


class Translator:
    """A model with its tokeniser. One instance may be called from several threads.

    Besides the `beam.*` settings, the translating methods take `split_sentences`, `protect`, `truncate`, `glossary`,
    `allowed`, `hotwords` and `hotword_bonus`. Every method takes `task`, `source_prefix`, `source_lang`, `target_lang`
    and `chat`, in place of those given at loading.
    """

    _followed: in_memory.Followed | None = None

    def __init__(
        self,
        model: Model | SlotModel | Any,
        tokenizer: Tokenizer | Any,
        info: ModelInfo | None = None,
        *,
        anti_lm: Model | SlotModel | Checkpoint | None = None,
        reverse: "Translator | Checkpoint | None" = None,
        **runtime: Any,
    ) -> None:
        """Wrap a network that is ready to run. `device` and `precision` say where it is and what it holds.

        A transformers model and its tokeniser need no `info`, and take the options of `load`.
        """
        if info is None:
            self._follow(model, tokenizer, {"anti_lm": anti_lm, "reverse": reverse, **runtime})
            return
        if isinstance(anti_lm, str | os.PathLike) or isinstance(reverse, str | os.PathLike):
            raise WidebeamError("beside a network of your own, anti_lm must be a network and reverse a Translator")
        settings = RuntimeSettings(**_known({"device": "cpu", "precision": "float32", **runtime}, RuntimeSettings))
        self.model, self.tokenizer, self.info, self.reverse = model, tokenizer, info, reverse
        self._alphabet, self._tasks = Alphabet(tokenizer), Tasks(OneTask(info), tokenizer, ModelSettings())
        helper = None if anti_lm is None else (anti_lm, inputs.empty_source(tokenizer, info))
        self.engine = Engine(model, info, settings, tokenizer=tokenizer, anti_lm=helper)
        self.device = self.engine.model.device
        self.precision = self.engine.precision

    @classmethod
    def load(cls, checkpoint: Checkpoint | Sequence[Checkpoint] | Any, **options: Any) -> "Translator":
        """Load a folder from training, a Hugging Face folder, a LoRA folder or a hub name; or a list, as an ensemble.

        The options are the fields of `ModelSettings` and `RuntimeSettings`. A transformers model in memory also needs
        its `tokenizer`.
        """
        if isinstance(checkpoint, torch.nn.Module):
            return cls(checkpoint, options.pop("tokenizer", None), **options)
        if "tokenizer" in options and isinstance(checkpoint, str | os.PathLike):
            raise WidebeamError(f"tokenizer= is for a model in memory: {checkpoint} is read with its own")
        names = checkpoint if isinstance(checkpoint, Iterable) and not isinstance(checkpoint, str) else [checkpoint]
        return cls._assemble([_name(each) for each in names], options)

    @classmethod
    def _assemble(cls, sources: Sequence[str | Parts], options: dict[str, Any]) -> "Translator":
        options = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in options.items()}
        _known(options, ModelSettings, RuntimeSettings)
        settings = ModelSettings(**{f.name: options.pop(f.name) for f in fields(ModelSettings) if f.name in options})
        runtime = RuntimeSettings(**options)
        device = devices.choose_device(str(runtime.device))
        model = loading.load(sources, settings, told_later=settings.anti_lm is None)
        info, anti_lm, reverse = model.info, None, None
        if settings.anti_lm is not None:
            helper = loading.load_anti_lm(settings.anti_lm, settings)
            loading.check_same_vocabulary(model, helper, str(sources[0]), settings.anti_lm)
            anti_lm, info = helper.network, replace(info, step_cost=info.step_cost + helper.info.step_cost)
        precision = devices.choose_precision(runtime.precision, device, info)
        for network in filter(None, (model.network, anti_lm)):
            devices.prepare(network, device, precision)
        if settings.reverse is not None:
            languages = {"source_lang": settings.target_lang, "target_lang": settings.source_lang}
            reverse = cls.load(settings.reverse, source_prefix=settings.reverse_prefix, **languages, **options)
        options |= {"device": str(device), "precision": precision}
        translator = cls(model.network, model.tokenizer, info, anti_lm=anti_lm, reverse=reverse, **options)
        translator._tasks = model.tasks
        return translator

    def _follow(self, model: Any, tokenizer: Any, options: dict[str, Any]) -> None:
        if not in_memory.is_transformers_model(model):
            raise WidebeamError(
                f"{type(model).__name__} is not a transformers model, so it needs a ModelInfo: "
                "Translator(network, tokenizer, info)"
            )
        for key in ("revision", "subfolder"):
            if options.get(key) is not None:
                raise WidebeamError(f"{key}={options[key]} has no effect on a model in memory")
        self._followed, self._options = in_memory.Followed(model, tokenizer), options
        self._followed.catch_up(self._reload)

    def _reload(self, parts: Parts, device: torch.device) -> None:
        vars(self).update(vars(Translator._assemble([parts], {"device": str(device)} | self._options)))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the weights as they are now, and does not follow a transformers model."""
        if self._followed:
            self._followed.catch_up(self._reload)
        return vars(self) | {"_followed": None}

    def _begin(self, options: dict[str, Any]) -> tuple[ModelInfo, dict[str, Any]]:
        """Start a call. Take the task's keys out of `options`, and return the model's info for it, and the keys."""
        if self._followed:
            self._followed.catch_up(self._reload)
        task = {key: value for key in TASK_KEYS if (value := options.pop(key, None)) is not None}
        if task and self.engine.model.anti_lm is not None:
            raise WidebeamError(f"anti_lm is loaded with its prompt, so give {next(iter(task))}= to Translator.load")
        return self._tasks.for_call(self.info, task), task

    def _info(self, task: dict[str, Any]) -> ModelInfo:
        """As `_begin`, for a method whose only options are the task's keys."""
        info, _ = self._begin(task)
        for name in task:
            raise WidebeamError(f"unknown option {name!r}: the options are {', '.join(TASK_KEYS)}")
        return info

    def settings(self, **beam: Any) -> BeamSettings:
        """The settings that these keywords come to for this model."""
        info, _ = self._begin(beam)
        return self._settings(info, **beam)

    def _settings(self, info: ModelInfo, /, **beam: Any) -> BeamSettings:
        helpers = self.engine.model.anti_lm is not None, self.reverse is not None
        settings = resolve(_known(beam, BeamSettings), {**info.defaults, **helper_defaults(*helpers)})
        check_helpers(settings.anti_lm_weight, settings.reverse_weight, *helpers)
        settings.check_tokens(info.vocab_size, info.eos)
        inputs.check_model(settings, info)
        return settings

    def signature(self, **beam: Any) -> str:
        return f"{self.settings(**beam).signature()}|device:{self.device.type}|precision:{self.precision}"

    def translate(
        self,
        lines: Iterable[str | Line],
        *,
        target_prefix: Sequence[str | None] | None = None,
        required: Sequence[Sequence[str]] | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[Translation]:
        """One result per line, in order. `target_prefix` and `required` have one entry per line."""
        check_not_string("lines", lines)
        items: list[Any] = list(lines)
        for name, column in (("target_prefix", target_prefix), ("required", required)):
            if column is not None:
                check_not_string(name, column)
                check_parallel("lines", len(items), name, len(column))
        if target_prefix is not None or required is not None:
            columns = (repeat(None) if column is None else column for column in (target_prefix, required))
            items = list(map(Line, items, *columns))
        info, task = self._begin(options)
        return running.at_once(self._documents(info, task, **options), items, progress)[0]

    def translate_ranked(
        self,
        lines: Sequence[str | Line],
        rankings: Sequence[tuple[float, float]],
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[list[Translation]]:
        """For each (α, β), what `translate` would return, at the cost of one search."""
        check_not_string("lines", lines)
        if not rankings:
            raise WidebeamError("rankings must have at least one (alpha, beta)")
        info, task = self._begin(options)
        ranked: list[dict[str, Any]] = [options | {"alpha": alpha, "beta": beta} for alpha, beta in rankings]
        stages = [self._documents(info, task, **each) for each in ranked]
        pipeline = replace(stages[0].pipeline, rankings=[stage.pipeline.beam.ranking for stage in stages])
        return running.at_once(replace(stages[0], pipeline=pipeline), lines, progress)

    def translate_iter(self, lines: Iterable[str | Line], **options: Any) -> Iterator[Translation]:
        """The lazy form of `translate`, in flat memory. It reads `lines` on another thread."""
        check_not_string("lines", lines)
        info, task = self._begin(options)
        return running.streamed(self._documents(info, task, **options), lines)

    def score(
        self, sources: Sequence[str], targets: Sequence[target_scores.Target], truncate: bool = False, **task: Any
    ) -> list[float]:
        """log p(target | source), EOS included. A target is text, or the `.tokens` of a hypothesis."""
        info = self._info(task)
        return target_scores.score(sources, targets, self.tokenizer, info, self.engine, truncate)

    def target_tokens(self, text: str, **task: Any) -> list[int]:
        """The `.tokens` that a hypothesis would have if it spelt this text."""
        info = self._info(task)
        return target_scores.target_tokens(text, 1, self.tokenizer, info)

    def source_tokens(self, lines: Sequence[str], truncate: bool = False, **task: Any) -> list[Sequence[int] | None]:
        """What the model reads for each line, unsplit. None if the line is blank or over the limit."""
        return [source.tokens for source in self._sources(lines, truncate, task)]

    def over_limit(self, lines: Sequence[str], **task: Any) -> list[int]:
        """The numbers of the lines that, unsplit, are over the source limit."""
        return [n for n, source in enumerate(self._sources(lines, False, task), 1) if "too_long" in source.flags]

    def _sources(self, lines: Sequence[str], truncate: bool, task: dict[str, Any]) -> list[inputs.Source]:
        info = self._info(task)
        return inputs.frame_sources([line.text for line in inputs.checked(lines)], self.tokenizer, info, truncate)

    def choices(self) -> dict[str, list[str]]:
        """The values that `task`, `source_lang` and `target_lang` can choose among."""
        return self._tasks.choices

    def trace(self, line: str, **beam: Any) -> tracing.Trace:
        """Every candidate that beam search takes for one line."""
        info, _ = self._begin(beam)
        settings = banned_words.as_term(self._settings(info, **beam), self.engine.model)
        return tracing.trace(line, self.tokenizer, info, self.engine, settings)

    def _documents(
        self,
        info: ModelInfo,
        task: dict[str, Any],
        /,
        split_sentences: bool | None = None,
        protect: bool | None = None,
        **options: Any,
    ) -> Documents:
        for name, value in (("split_sentences", split_sentences), ("protect", protect)):
            check_choice(name, value, [None, False, True])
        if (closed := options.get("allowed") is not None) and (split_sentences or protect):
            raise WidebeamError("allowed= chooses one output for the whole line, so it can't be split or protected")
        # Invisible characters harm a translation, so they stay only if the caller asks for the text as it is.
        drop_invisible = split_sentences is not False and not info.decoder_only if protect is None else protect
        split = info.splits_sentences and not closed if split_sentences is None else split_sentences
        protect = split if protect is None else protect
        pipeline, splitter = self._pipeline(info, task, **options), None
        if split or protect:
            room, language = inputs.room_for_text(self.tokenizer, info), language_code(info.source_lang)
            unspaced = is_unspaced(info.target_lang)
            reserved = " ".join(filter(pipeline.glossary.has, STAND_IN_NAMES)) if pipeline.glossary else ""
            splitter = Splitter(self.tokenizer, self._alphabet, room, language, unspaced, split, protect, reserved)
        greedy = self._settings(info, B=1, forced_first=pipeline.beam.forced_first) if splitter else pipeline.beam
        return Documents(pipeline, greedy, splitter, drop_invisible)

    def _pipeline(
        self,
        info: ModelInfo,
        task: dict[str, Any],
        /,
        truncate: bool = False,
        glossary: Glossary | Mapping[str, str] | Checkpoint | None = None,
        allowed: Catalogue | Iterable[Any] | Checkpoint | None = None,
        hotwords: Phrases | None = None,
        hotword_bonus: float | None = None,
        **keys: Any,
    ) -> Pipeline:
        model, entries = self.engine.model, None
        if allowed is not None:
            if not isinstance(allowed, Catalogue):
                allowed = Catalogue.read(allowed) if isinstance(allowed, str | os.PathLike) else Catalogue(allowed)
            entries = allowed.for_model(model)
            info = replace(info, defaults={**info.defaults, "min_len": 0, "no_repeat_ngram": 0})  # both ban entries
        beam = banned_words.as_term(self._settings(info, **keys), model)
        beam = with_hotwords(beam, hotwords, hotword_bonus, model)
        beam = entries.settings(beam) if entries else beam
        if glossary is not None:
            beam.check_required()
            languages = info.source_lang, info.target_lang
            if isinstance(glossary, Mapping):
                glossary = Glossary(glossary)
            elif not isinstance(glossary, Glossary):
                glossary = Glossary.read(glossary, languages=languages)
            glossary.check_languages(languages)
        reranker = None
        if beam.mbr or beam.reverse_weight:
            back: dict[str, Any] = {"source_lang": task.get("target_lang"), "target_lang": task.get("source_lang")}
            reverse: Score | None = partial(self.reverse.score, truncate=True, **back) if self.reverse else None
            if reverse and beam.reverse_weight:
                reverse([], [])  # one that lacks its languages says so now, before anything is decoded
            reranker = Reranker(beam, info.target_lang, reverse)
        return Pipeline(self.tokenizer, info, self.engine, beam, [beam.ranking], truncate, glossary, reranker, entries)


def _name(checkpoint: object) -> str:
    if not isinstance(checkpoint, str | os.PathLike):
        raise WidebeamError(
            f"a checkpoint must be a path, a hub name or one transformers model, not a {type(checkpoint).__name__}"
        )
    return os.fspath(checkpoint)


def _known(options: dict[str, Any], *groups: Any) -> dict[str, Any]:
    """Refuse a keyword that is no field of these settings classes, and say what was probably meant."""
    calls = {field.name: "Translator.load" for group in (ModelSettings, RuntimeSettings) for field in fields(group)}
    calls |= dict.fromkeys([*(field.name for field in fields(BeamSettings)), *_TEXT_OPTIONS], "translate")
    refuse_unknown(options, [field.name for group in groups for field in fields(group)], calls)
    return options

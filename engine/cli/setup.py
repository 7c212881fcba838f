"""From the keys of `evaluate` to the corpus, the model and the metric that they name."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from engine.checkpoints import runs
from engine.checkpoints.digest import code_digest, digest
from engine.checkpoints.hub import locate
from engine.cli import decoding, loggers, speech
from engine.cli.config_values import select_fields
from engine.datasets import pairs_file
from engine.errors import WidebeamError, check_choice, check_integer
from engine.evaluation import testsets
from engine.evaluation.cells import Evaluation
from engine.evaluation.comparison import check_tolerance
from engine.evaluation.speech import evaluation_for
from engine.io.files import version_of
from engine.io.paths import expanded
from engine.metrics import choice
from engine.metrics.metric import MetricSettings, Texts
from engine.runtime.settings import RuntimeSettings


def check(values: dict[str, Any]) -> None:
    """Refuse what is wrong in the keys themselves."""
    decoding.check(values)
    loggers.validate_config(values["logger"])
    check_tolerance(values["tolerance"])
    choice.check(MetricSettings(**select_fields(values, MetricSettings)))
    if values["data"]["split"] is not None:
        check_choice("data.split", values["data"]["split"], ["val", "test"])
    _check_text_keys(values)
    if values["checkpoint"] is None:
        runs.newest(finished=True)


def _check_text_keys(values: dict[str, Any]) -> None:
    if sum(key is not None for key in (values["test_set"], values["data"]["file"])) + bool(_line_files(values)) > 1:
        raise WidebeamError("give one of test_set=, data.file=, and source= with reference=, but not both")
    if _table(values) is not None:
        return
    if (values["source"] is None) != (values["reference"] in (None, [])):
        raise WidebeamError("source= and reference= go together: give both, or one table of pairs as data.file=")
    if values["data"]["source"] or values["data"]["target"]:
        raise WidebeamError("data.source and data.target name the columns of a table, so they need data.file=")


def check_files(values: dict[str, Any]) -> None:
    """Refuse a missing model or unusable text, without loading the model."""
    names = decoding.checkpoints(values["checkpoint"] or runs.newest(finished=True))
    for name in names:
        locate(name, values["revision"], values["subfolder"])
    speech.check(values | {"checkpoint": names})
    if (table := _table(values)) is None:
        _corpus(values | {"checkpoint": names})
    else:
        pairs_file.check_exists(table)


def wants_report(values: dict[str, Any]) -> bool:
    """Whether a single evaluation ends in a report, as every sweep does."""
    return bool(values["analysis"] or values["analysis_line"] or values["beam"]["attention"])


def inputs(values: dict[str, Any]) -> list[Path]:
    others = values["data"]["file"], values["glossary"], values["allowed"], decoding.hotwords_file(values)
    return [*_line_files(values), *map(expanded, filter(None, others))]


def _table(values: dict[str, Any]) -> Path | None:
    """`data.file`; or `source`, if it has no `reference` and is named like a table."""
    if values["data"]["file"] is not None:
        return expanded(values["data"]["file"])
    files = _line_files(values)
    return files[0] if values["source"] and len(files) == 1 and pairs_file.has_table_suffix(files[0]) else None


def _line_files(values: dict[str, Any]) -> list[Path]:
    """The source, then each reference."""
    references = values["reference"] if isinstance(values["reference"], list) else [values["reference"]]
    return [expanded(str(name)) for name in (values["source"], *references) if name is not None]


def prepare(values: dict[str, Any], sweeping: bool) -> tuple[Evaluation, str]:
    """The evaluation, and in a sweep a digest of all that its search depends on besides the beam settings.

    `checkpoint` has been resolved. What is quick to check is checked before the model loads.
    """
    check_files(values)
    version = decoding.identity(values | dict.fromkeys(("glossary", "allowed", "hotwords"))) if sweeping else ""
    model: Any
    if speech.is_whisper(values):
        model, options = speech.load(values, version), speech.options(values)
        corpus = speech.with_paths(_corpus(values), _table(values) or expanded(values["source"]))
        given: object = version, options, [version_of(Path(path)) for path in corpus.sources]
    else:
        model = decoding.load(values, version)
        values = values | {"glossary": decoding.glossary(values, model), "allowed": decoding.catalogue(values)}
        options = {key: values[key] for key in ("truncate", "glossary", "allowed", "hotwords", "hotword_bonus")}
        corpus = _corpus(values, (model.info.source_lang, model.info.target_lang))
        given = decoding.identity(values) if sweeping else ""
    kind, asked = evaluation_for(model), MetricSettings(**select_fields(values, MetricSettings))
    scoring, language = kind.scoring(replace(asked, metric=_metric_name(values)), model, options)
    texts = Texts(tuple(corpus.sources), tuple(map(tuple, corpus.references)), corpus.target_lang or language)
    runtime = select_fields(values, RuntimeSettings), model.device.type, model.precision
    identity = digest(given, code_digest(), runtime, corpus.sources) if sweeping else ""
    return kind(corpus, model, _metric(scoring, texts), values["beam"] | options, shows_progress=True), identity


_metric = lru_cache(maxsize=1)(choice.choose)  # the cells of a sweep share it


def _metric_name(values: dict[str, Any]) -> str | None:
    """Unless one is typed, the metric that chose the model's weights. A function is run only if it is typed."""
    folder = locate(values["checkpoint"][0], values["revision"], values["subfolder"])
    if values["metric"] is None and (folder / runs.RECIPE).is_file():
        with suppress(WidebeamError):  # the model itself needs no training.json
            trained = runs.record(folder)["recipe"].get("metric")
            return None if choice.is_function(trained) else trained
    return values["metric"]


def _corpus(values: dict[str, Any], languages: tuple[str | None, ...] = (None, None)) -> testsets.Corpus:
    """The model's `languages` may choose the columns of a table."""
    data, files = values["data"], _line_files(values)
    if values["test_set"] is not None:
        task = (values["task"] or "").removeprefix("translation_").replace("_to_", "-")
        corpus = testsets.from_sacrebleu(values["test_set"], values["langpair"] or task or None)
    elif table := _table(values):
        names = data["source"], data["target"]
        corpus = _once(
            version_of(table), testsets.from_table, table, names, languages, values["encoding"], data["split"]
        )
    elif files:
        corpus = testsets.from_files(files[0], files[1:], values["encoding"], data["split"])
    else:
        folder = locate(values["checkpoint"][0], values["revision"], values["subfolder"])
        corpus = testsets.from_run(folder, data["split"] or "test")
    if values["analysis_line"] is not None:
        check_integer("analysis_line", values["analysis_line"], 1, len(corpus.sources))
    return corpus


@lru_cache(maxsize=2)
def _once(version: object, read: Callable[..., testsets.Corpus], *arguments: object) -> testsets.Corpus:
    """The cells of a sweep share a table, and it says once what it read."""
    return read(*arguments)

"""What `evaluate` and `translate` share: the keys that choose a model and a search, and the summary of flags."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from engine.checkpoints import runs
from engine.checkpoints.digest import digest, model_digest
from engine.checkpoints.hub import locate
from engine.checkpoints.settings import ModelSettings, check_helpers, helper_defaults
from engine.cli import app
from engine.cli.config_values import select_fields
from engine.cli.imports import without_collecting
from engine.datasets import hotwords
from engine.datasets.glossary import Glossary
from engine.errors import WidebeamError
from engine.io.paths import expanded
from engine.results import FLAGS
from engine.runtime import launch
from engine.runtime.settings import RuntimeSettings
from engine.search.settings import BeamSettings, check_unresolved

if TYPE_CHECKING:
    from engine.pipeline.catalogue import Catalogue
    from engine.translator import Translator


def beam_schema() -> type:
    return app.schema(**{item.name: (Any, None) for item in fields(BeamSettings) if item.name != "terms"})


def schema(*groups: type, **extra: Any) -> type:
    return app.schema(
        *groups,
        ModelSettings,
        RuntimeSettings,
        checkpoint=(Any, None),
        beam=beam_schema(),
        encoding="utf-8",
        truncate=False,
        glossary=(str | None, None),
        glossary_columns=(Any, None),
        glossary_encoding="utf-8",
        allowed=(str | None, None),
        hotwords=(Any, None),
        hotword_bonus=(float | None, None),
        **extra,
    )


def run(main: Callable[[], None]) -> None:
    """Run a command; or, on the other ranks under `torchrun`, decode for the rank that does."""
    with app.command():
        if not _sharded():
            main()
            return
        from engine import distributed

        if os.environ["RANK"] == "0":
            with distributed.run_as_coordinator():
                main()
        else:
            distributed.serve_coordinator(lambda model: _load(*model).engine)


def _sharded() -> bool:
    return launch.get_world_size() > 1


def check(values: dict[str, Any], required: bool = False) -> None:
    """Refuse what is wrong whatever the model, before anything slow."""
    ModelSettings(**select_fields(values, ModelSettings))
    RuntimeSettings(**select_fields(values, RuntimeSettings))
    beam, helpers = values["beam"], (values["anti_lm"] is not None, values["reverse"] is not None)
    check_helpers(beam["anti_lm_weight"], beam["reverse_weight"], *helpers)
    weights = {key: weight for key, weight in helper_defaults(*helpers).items() if beam[key] is None}
    check_unresolved(beam | weights, required or values["glossary"] is not None)
    if values["glossary"] is None and values["glossary_columns"] is not None:
        raise WidebeamError("glossary_columns has no effect without glossary=FILE")
    for name in filter(None, (values["glossary"], values["allowed"])):
        if not expanded(name).exists():
            raise WidebeamError(f"cannot read {name}: there is no such file")
    hotwords.check_bonus(values["hotword_bonus"])
    hotwords.read(values["hotwords"])


def hotwords_file(values: dict[str, Any]) -> str | None:
    return values["hotwords"] if isinstance(values["hotwords"], str) else None


def catalogue(values: dict[str, Any]) -> "Catalogue | None":
    from engine.pipeline.catalogue import Catalogue

    return None if values["allowed"] is None else Catalogue.read(values["allowed"], values["encoding"])


def glossary(values: dict[str, Any], translator: "Translator") -> Glossary | None:
    """Read the glossary. The model must be loaded first, because its languages may choose the glossary's columns."""
    if values["glossary"] is None:
        return None
    if isinstance(columns := values["glossary_columns"], list):
        columns = [int(column) if str(column).isdecimal() else column for column in columns]
    languages = translator.info.source_lang, translator.info.target_lang
    return Glossary.read(values["glossary"], values["glossary_encoding"], columns=columns, languages=languages)


def checkpoints(given: object) -> list[str]:
    """The `checkpoint` key as a list of names, which has several for an ensemble. Unset, it is the newest run."""
    if given is None:
        newest = runs.newest(finished=True)
        app.log.info(f"Using the newest finished run, {newest}")
        return [str(newest)]
    return [str(name) for name in (given if isinstance(given, list) else [given])]


def identity(values: dict[str, Any]) -> str:
    """A digest of the models and of all that shapes their input, once the keys that name files are resolved."""
    settings = select_fields(values, ModelSettings)
    helpers = [settings.pop(key) for key in ("anti_lm", "reverse")]
    place = settings.pop("revision"), settings.pop("subfolder")  # the files that they lead to are what counts
    models = [model_digest(locate(name, *place)) for name in values["checkpoint"]]
    models += [name and model_digest(locate(name)) for name in helpers]
    terms = values["glossary"] and sorted(values["glossary"].terms.items())
    given = {key: value for key, value in settings.items() if value is not None}
    lists: list[object] = [values["allowed"].texts] if values["allowed"] else []
    lists += [(hotwords.read(values["hotwords"]), values["hotword_bonus"])] if values["hotwords"] else []
    return digest(models, given, terms, values["truncate"], *lists)


def load(values: dict[str, Any], version: str = "") -> "Translator":
    """The cells of a sweep that ask for the same `version` of the same model get the same translator."""
    options = select_fields(values, ModelSettings) | select_fields(values, RuntimeSettings)
    return _load(tuple(values["checkpoint"]), tuple(options.items()), version)


@lru_cache(maxsize=1)
@without_collecting()
def _load(names: tuple[str, ...], options: tuple[tuple[str, Any], ...], version: str) -> "Translator":
    for name in names:  # a mistyped name fails before torch is imported
        locate(name, dict(options)["revision"], dict(options)["subfolder"])
    from engine.translator import Translator

    if not _sharded():
        return Translator.load(names, **dict(options))
    from engine import distributed

    translator = Translator.load(
        names, **dict(options) | {"device": distributed.get_local_device(dict(options)["device"])}
    )
    if os.environ["RANK"] == "0":
        distributed.register_remote_ranks(translator.engine, (names, options, version))
    return translator


class FlagSummary:
    """Counts each flag, and remembers the first lines that had it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._lines: dict[str, list[int]] = {}

    def add(self, number: int, flags: Iterable[str]) -> None:
        for flag in flags:
            self.counts[flag] += 1
            if self.counts[flag] <= 5:
                self._lines.setdefault(flag, []).append(number)

    def lines(self) -> list[str]:
        return [
            f"{flag}: {count} line(s) {FLAGS[flag]} (line {', '.join(map(str, self._lines[flag]))}"
            f"{', ...' if count > 5 else ''})"
            for flag, count in self.counts.items()
        ]

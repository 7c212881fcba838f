"""The start of an evaluation or a sweep: check it, and claim its folder, before Hydra writes anything."""

import itertools
import json
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from engine.checkpoints import runs
from engine.cli import app, arguments, setup
from engine.cli.config_values import get_job_values
from engine.errors import WidebeamError
from engine.evaluation import results
from engine.io import outputs
from engine.io.paths import expanded

FILE = "plan.json"
_MOST_CELLS = 10_000
_CELL_FILES = (results.HYPOTHESES, results.METRICS, *results.HYDRA_FILES)


@dataclass(frozen=True)
class Plan:
    """What the cells of a sweep must know of each other. It is kept in a file, since they may run anywhere."""

    axes: list[tuple[str, list[Any]]]  # each swept key and its values, in Hydra's order
    store: str  # the folder of finished searches
    newest: str | None  # the newest finished run as the sweep began

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / FILE).read_bytes()))

    def cells(self) -> list[dict[str, Any]]:
        """The swept settings of each cell, by its number."""
        return [dict(cell) for cell in itertools.product(*([(key, v) for v in values] for key, values in self.axes))]


@dataclass
class Run:
    """What the process that started Hydra holds until the end."""

    stack: ExitStack  # holds the lock on the results folder
    folder: results.ResultsFolder | None = None
    plan: Plan | None = None  # for a sweep


class Planner(Callback):
    """conf/evaluate.yaml has Hydra call this once the config is composed. It fills in the `run` that it was given."""

    run: Run

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with app.stopping_hydra():
            _start_single(self.run, config)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with app.stopping_hydra():
            _start_sweep(self.run, config)


def _start_single(run: Run, config: DictConfig) -> None:
    values = _values(config)
    setup.check(values)
    names = _CELL_FILES + results.REPORT_FILES if setup.wants_report(values) else _CELL_FILES
    _claim(run, config, "run").check(names, setup.inputs(values))


def _start_sweep(run: Run, config: DictConfig) -> None:
    parameters = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    loader = GlobalHydra.instance().config_loader()
    parsed = OverridesParser.create(loader).parse_overrides([*parameters, *config.hydra.overrides.task])
    overrides = list({override.get_key_element(): override for override in parsed}.values())  # the last of each key
    typed = list(itertools.islice(itertools.product(*map(_spellings, overrides)), _MOST_CELLS + 1))
    if len(typed) > _MOST_CELLS:
        raise WidebeamError(f"a sweep can have at most {_MOST_CELLS:,} cells: sweep fewer values")
    values_of = cache(lambda cell: _values(loader.load_sweep_config(config, list(cell))))  # slow, so only as needed
    if all(_problem(values_of(cell)) for cell in typed):
        raise WidebeamError(_problem(values_of(typed[0])))

    store = (_named_folder(config, "sweep") or Path("multirun")).absolute() / "searches"
    folder, inputs = _claim(run, config, "sweep"), set[Path]()
    if folder.earlier:
        _refuse_mistyped_values({cell: _problem(values_of(cell)) for cell in typed}, folder.path)
        inputs = {path for cell in typed for path in setup.inputs(values_of(cell))}
    names = [f"{number}/{name}" for number in range(len(typed)) for name in _CELL_FILES]
    folder.check(["multirun.yaml", *results.REPORT_FILES, *names], list(inputs))

    axes = [(o.key_or_group, list(map(_plain, o.sweep_iterator()))) for o in overrides if o.is_discrete_sweep()]
    newest = None
    with suppress(WidebeamError):
        newest = str(runs.newest(finished=True))
    run.plan = Plan(axes, str(store), newest)
    outputs.write_text(folder.scratch / FILE, json.dumps(asdict(run.plan)))


def _values(config: DictConfig) -> dict[str, Any]:
    """The keys as a job will get them."""
    HydraConfig.instance().set_config(deepcopy(config))  # for ${hydra:...}; this makes its argument read-only
    return get_job_values(config)


def _spellings(override: Override) -> list[str]:
    """The override as each cell is given it."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise WidebeamError(f"{override.input_line} is not a list of values: use commas, or range(start, stop, step)")
    texts = itertools.islice(override.sweep_string_iterator(), _MOST_CELLS + 1)
    return [f"{override.get_key_element()}={text}" for text in texts]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value


def _problem(values: dict[str, Any]) -> str | None:
    """Why a cell will fail, as far as that shows without its model. This machine may be unable to load that."""
    try:
        setup.check(values)
        setup.check_files(values)
    except WidebeamError as error:
        return str(error)
    return None


def _refuse_mistyped_values(problems: dict[tuple[str, ...], str | None], path: Path) -> None:
    """A value that works in no cell is a slip, and must not cost the user the folder's earlier results."""
    working = {override for cell, problem in problems.items() if not problem for override in cell}
    for cell, problem in problems.items():
        if mistyped := [override for override in cell if override not in working]:
            raise WidebeamError(f"{mistyped[0]} can't run, so the results in {path} are left as they were: {problem}")


def _named_folder(config: DictConfig, mode: str) -> Path | None:
    """The folder that the user chose, if any. `mode` is "run" or "sweep", as in Hydra's config."""
    if config.output is not None:
        return expanded(config.output)
    is_typed = any(override.lstrip("+").startswith(f"hydra.{mode}.dir=") for override in config.hydra.overrides.hydra)
    return expanded(config.hydra[mode].dir) if is_typed else None


def _claim(run: Run, config: DictConfig, mode: str) -> results.ResultsFolder:
    """Claim the folder that the user named, or a new one, and send all that Hydra writes to the scratch inside it."""
    path = _named_folder(config, mode)
    if path is None:
        try:
            path = outputs.new_folder(Path(config.hydra[mode].dir))
        except WidebeamError as error:
            raise WidebeamError(f"{error}. Name another folder with output=") from None
        run.stack.callback(_remove_if_empty, path)
    run.folder = run.stack.enter_context(results.claim(path))
    config.hydra[mode].dir = scratch = str(run.folder.scratch)
    config.hydra.overrides.hydra.append(f"hydra.{mode}.dir={arguments.quote(scratch)}")  # cells are composed afresh
    return run.folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

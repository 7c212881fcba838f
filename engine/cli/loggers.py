"""The `logger` config group. Lightning is imported only when a logger is created."""

import re
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.utils import instantiate

from engine.cli.config_values import flatten_values
from engine.errors import WidebeamError, missing_extra
from engine.io.paths import expanded

if TYPE_CHECKING:
    from engine.evaluation.cells import Cell
    from engine.training.loggers import LoggerFactory

LoggerConfig = Mapping[str, Any] | None

_DIRECTORY = "logs"
_PACKAGES = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb"}  # each is also the name of an extra


def _get_class_name(config: LoggerConfig) -> str:
    return str((config or {}).get("_target_", "")).rpartition(".")[2]


def validate_config(config: LoggerConfig) -> None:
    if config is not None and not (isinstance(config, Mapping) and _get_class_name(config)):
        raise WidebeamError("logger must name a file in conf/logger that has a _target_, as in logger=tensorboard")
    if (package := _PACKAGES.get(_get_class_name(config))) and find_spec(package) is None:
        raise missing_extra(f"logger={package}", f"the {package} package", package)


def create_factory(config: LoggerConfig, output_directory: Path, name_suffix: str = "") -> "LoggerFactory | None":
    """`save_dir` and `name` are filled in only if the config has them, since not every logger takes them."""
    if config is None:
        return None
    arguments: dict[str, str | None] = {}
    if "save_dir" in config:
        arguments["save_dir"] = str(expanded(str(config["save_dir"] or output_directory / _DIRECTORY)).absolute())
    if "name" in config:
        arguments["name"] = "_".join(str(part) for part in (config["name"], name_suffix) if part) or None
    return partial(instantiate(config, _partial_=True, _convert_="all"), **arguments)


def log_scores(cell: "Cell", values: dict[str, Any], output_directory: Path, cell_index: int | None = None) -> None:
    """Log an evaluation, or one cell of a sweep, as one run whose hyperparameters are the config's `values`."""
    config = values["logger"]
    if config is None or _get_class_name(config) == "CSVLogger":
        return  # sweep.csv and metrics.json have the scores, and importing Lightning takes seconds
    from engine.training.loggers import open_writer

    suffix = "" if cell_index is None else re.sub(r"[^\w.=-]+", "_", f"{cell_index} {cell.label}")[:100]
    create_logger = create_factory(config, output_directory, suffix)
    settings = flatten_values({key: value for key, value in values.items() if key != "logger"})
    settings |= {f"beam.{key}": cell.metrics[key] for key in ("B", "alpha")}  # the model may have chosen them
    with open_writer(create_logger, {key: value for key, value in settings.items() if value is not None}) as writer:
        writer.log_summary({key: float(value) for key, value in cell.metrics.items() if isinstance(value, Real)}, 0)

"""`widebeam-train`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf

from engine.checkpoints import runs
from engine.cli import app, loggers
from engine.cli.config_values import resolve_values
from engine.cli.imports import without_collecting
from engine.errors import WidebeamError
from engine.io.paths import OURS, expanded
from engine.metrics import choice, function
from engine.metrics.metric import MetricSettings
from engine.training.settings import SHAPES, DataSettings, Recipe, Schedule

_NOT_THE_RECIPE = ("output", "resume", "device", "precision", "logger")

app.register(
    "train_schema",
    app.schema(
        Recipe,
        data=app.schema(DataSettings),
        model=(Any, MISSING),
        train=app.schema(Schedule),
        output=(str | None, None),
        resume=False,
        device="auto",
        precision="auto",
        logger=(Any, None),
    ),
)
for name, shape in SHAPES.items():
    app.register(f"{name}_schema", app.schema(shape))


def _sweep_records(output: str | None) -> str:
    """Hydra needs a folder of its own under -m, and the current one may be read-only."""
    return str(Path("multirun") if output is None else expanded(output) / f"{OURS}hydra")


OmegaConf.register_new_resolver("sweep_records", _sweep_records, replace=True)


def recipe_for(*overrides: str) -> Recipe:
    """What `train.py` trains when these keys are typed."""
    return Recipe.from_dict(app.compose("train", *_with_implied_groups(overrides)))


def _with_implied_groups(arguments: Sequence[str]) -> list[str]:
    """`checkpoint=` calls for the recipe that fine-tunes, and `data.file=` for the corpus that reads files."""
    typed = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    implied = [
        f"{group}={option}"
        for key, group, option in (("checkpoint", "recipe", "finetune"), ("data.file", "data", "files"))
        if typed.get(key, "null") != "null" and group not in typed and not (group == "recipe" and "model" in typed)
    ]
    place = next(
        (place for place, argument in enumerate(arguments) if re.match(r"\+*(checkpoint|data\.file)=", argument)), 0
    )
    return [*arguments[:place], *implied, *arguments[place:]]


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Make the paths absolute, so that the run can be resumed from any folder."""
    for key in ("dir", "file", "val_file", "test_file"):
        values["data"][key] = values["data"][key] and str(expanded(values["data"][key]).absolute())
    if values["checkpoint"] and expanded(values["checkpoint"]).exists():
        values["checkpoint"] = str(expanded(values["checkpoint"]).absolute())
    return values | {"metric": values["metric"] and function.absolute(values["metric"])}


def job(config: DictConfig) -> None:
    values = _with_absolute_paths(resolve_values(config))
    recipe = Recipe.from_dict(values)
    loggers.validate_config(values["logger"])
    choice.check(MetricSettings(recipe.metric, recipe.lower_is_better, recipe.tokenize))

    with without_collecting():
        from engine.training import run, trainer

    hardware = trainer.Hardware(config.device, config.precision)
    resume = config.resume
    if config.output is not None:
        output = expanded(config.output)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            output /= str(HydraConfig.get().job.num)
            if any(output.parent.glob(f"*/{runs.RECIPE}")):  # the interrupted sweep may not have reached this job
                resume = resume and (output / runs.RECIPE).is_file()
    elif hardware.processes > 1:
        raise WidebeamError("several processes need output=FOLDER, so that they agree on it")
    else:
        output = runs.newest(finished=False) if resume else runs.new_folder()
    typed = {re.split("[.=]", override.lstrip("+~"))[0] for override in HydraConfig.get().overrides.task}
    if resume and typed <= {*_NOT_THE_RECIPE, "metric"} and (output / runs.RECIPE).is_file():
        stored = run.stored_recipe(output)
        if choice.is_function(stored.metric) and "metric" not in typed:  # a folder must never choose code to run
            raise WidebeamError(
                f"{output} is judged by a function, which runs only if you name it: metric={stored.metric}"
            )
        recipe = replace(stored, metric=recipe.metric) if "metric" in typed else stored

    try:
        result = run.train(recipe, output, resume, hardware, loggers.create_factory(values["logger"], output))
    except (KeyboardInterrupt, SystemExit):  # Lightning turns Ctrl-C and SIGTERM into an exit
        app.log.error(f"To go on, run again with: resume=true output={output}")
        raise KeyboardInterrupt from None
    finally:
        if config.output is None and not any(output.iterdir()):  # refused before it began
            output.rmdir()
    if hardware.leads:
        app.log.info(f"Kept the model with validation {result} in {output}")


def main() -> None:
    with app.command():
        sys.argv[1:] = _with_implied_groups(sys.argv[1:])
        app.run_hydra("train", job)

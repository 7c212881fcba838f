"""Converting a composed Hydra config to plain dictionaries."""

from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf


def resolve_values(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return values


def get_job_values(config: DictConfig) -> dict[str, Any]:
    """The values that a job gets from `config`, which still has its `hydra` node."""
    return resolve_values(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))


def select_fields(values: dict[str, Any], settings: type) -> dict[str, Any]:
    return {item.name: values[item.name] for item in fields(settings)}


def flatten_values(values: dict[str, Any]) -> dict[str, Any]:
    """The nested values as one dictionary, with keys as they are typed, such as `beam.B`."""
    nested = [
        {f"{k}.{i}": x for i, x in flatten_values(v).items()} if isinstance(v, dict) else {k: v}
        for k, v in values.items()
    ]
    return {key: value for part in nested for key, value in part.items()}

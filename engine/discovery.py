"""Finding the rules and the model families, so that adding one takes only its own file."""

import importlib
import pkgutil
import sys
from typing import Any


def collected(package: str, table: str) -> dict[str, Any]:
    """The entries of every dictionary of this name in the package's modules."""
    names = [module.name for module in pkgutil.iter_modules(sys.modules[package].__path__)]
    tables = [getattr(importlib.import_module(f"{package}.{name}"), table, {}) for name in names]
    return {key: value for each in tables for key, value in each.items()}

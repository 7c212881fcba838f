"""What the commands share: starting Hydra, logging to stderr, and ending with one message and an exit code."""

import argparse
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, field, fields, make_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import omegaconf
from hydra.core.config_store import ConfigStore
from hydra.errors import ConfigCompositionException, HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engine.cli import arguments
from engine.cli.config_values import flatten_values, resolve_values
from engine.errors import WidebeamError

_PACKAGE = Path(__file__).parent.parent
# An installed wheel has the configs inside the package. A checkout has them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf/train.yaml").is_file() else _PACKAGE.parent / "conf"


log = logging.getLogger("engine")

# In conf/, ${unless:A,B} is B if A is null.
OmegaConf.register_new_resolver("unless", lambda given, value: value if given is None else None, replace=True)


def _render_help(_root_: DictConfig) -> str:
    from engine.cli.help_text import format_help  # only --help needs its imports

    return format_help(_root_, CONF).replace("$", "$$")  # Hydra passes the text through string.Template


OmegaConf.register_new_resolver("key_help", _render_help, replace=True)


def schema(*groups: type, **extra: Any) -> type:
    """A dataclass for Hydra with the fields of these settings classes, and others given by their defaults.

    A field with no default gets its value from conf/.
    """
    entries: list[Any] = []
    for item in (item for group in groups for item in fields(group) if item.name not in extra):
        default = omegaconf.MISSING if item.default is MISSING else item.default
        entries.append((item.name, item.type, default))
    for name, value in extra.items():
        if isinstance(value, type):
            entries.append((name, value, field(default_factory=value)))
        else:
            entries.append((name, *value) if isinstance(value, tuple) else (name, type(value), value))
    return make_dataclass("Settings", entries)


def register(name: str, node: type) -> None:
    ConfigStore.instance().store(name, node)


def compose(name: str, *overrides: str) -> dict[str, Any]:
    """The values that a command gets when these keys are typed. Hydra must not be running."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return resolve_values(hydra.compose(name, list(overrides)))


def defaults(name: str) -> dict[str, Any]:
    """A command's keys as they are typed, with the values that they have when none is."""
    return flatten_values(compose(name))


def start_logging() -> None:
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        log.propagate = False


def run_hydra(name: str, job: Callable[[DictConfig], Any]) -> None:
    sweeping = arguments.is_sweep(sys.argv[1:])
    arguments.refuse_disguised_keys(sys.argv[1:], partial(defaults, name))
    sys.argv[1:] = arguments.for_hydra(sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra passes errors on instead of printing them
    failures: list[Exception] = []

    def single_job(config: DictConfig) -> None:
        try:
            job(config)
        except (WidebeamError, OSError) as error:  # kept from Hydra, which would add a message of its own
            failures.append(error)

    try:
        with _unchecked_help():
            hydra.main(str(CONF), name, version_base="1.3")(job if sweeping else single_job)()
    except _Stop as stop:
        failures.append(stop.args[0])
    except (ConfigCompositionException, ValueError) as error:
        failures.append(error)
    if failures:
        _refuse_unknown_key(name, failures[0])
        raise failures[0]


def _refuse_unknown_key(name: str, error: Exception) -> None:
    """If this is Hydra's error about a typed key that the command lacks, say which key was probably meant."""
    typed = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    if (match := re.match(r"Could not override '(?!hydra)([\w.-]+)'", str(error))) and match[1] in typed:
        raise arguments.unknown_key(match[1], typed[match[1]], defaults(name))
    if str(error).startswith("Config group override must be"):
        if typed.get("beam", "")[:1].isdigit():
            raise WidebeamError(f"beam= names a file in conf/beam: did you mean beam.B={typed['beam']}?")
        raise WidebeamError("a group such as beam= or data= takes the name of a file in conf/: --help lists them")


class _Stop(BaseException):
    pass


@contextmanager
def stopping_hydra() -> Iterator[None]:
    """In a callback, let an error end the command. Hydra would turn any `Exception` into a warning, and go on."""
    try:
        yield
    except Exception as error:
        raise _Stop(error) from None


@contextmanager
def _unchecked_help() -> Iterator[None]:
    """Turn off a check in Python 3.14's argparse. It wants help texts to be strings, and one of Hydra's is not."""
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda self, action: None  # hides the method that the class inherits
    try:
        yield
    finally:
        del parser._check_help


@contextmanager
def command() -> Iterator[None]:
    """Turn the errors that are not bugs into one message and an exit code."""
    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample sentence must not fail on a narrow locale
        sys.stdout.reconfigure(errors="backslashreplace")
    debugging = os.environ.get("HYDRA_FULL_ERROR") == "1"
    try:
        yield
    except KeyboardInterrupt:
        log.error("Interrupted.")
        sys.exit(130)
    except BrokenPipeError:  # the reader has all it wants; point stdout away so that the flush at exit is quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (WidebeamError, HydraException, OmegaConfBaseException, OSError) as error:
        if debugging:
            raise
        log.error("error: %s", _describe(error))
        sys.exit(1)


def _describe(error: BaseException) -> str:
    if not isinstance(error, HydraException | OmegaConfBaseException):
        return str(error)
    lines = [line for cause in (error, error.__cause__) if cause for line in str(cause).splitlines()]
    noise = ("To append", "See http", "full_key", "reference_type", "object_type", "Config search", "provider=")
    message = " ".join(line.strip() for line in lines if line.strip() and not line.strip().startswith(noise))
    return f"{message} (--help lists the keys)"

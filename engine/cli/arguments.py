"""The command line: what Hydra is given for what the user typed, and what is said of keys that do not exist."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.errors import WidebeamError
from engine.search.names import probably_meant

# Keys whose values are paths or free text.
_TEXT_KEY = re.compile(
    r"(checkpoint|revision|subfolder|input|output|source|reference|source_prefix|glossary|anti_lm|reverse"
    r"|allowed|host|api_key|glossary_columns|reverse_prefix|prompt|hotwords"
    r"|metric|logger\.(?:save_dir|name|project|group)|data\.(?:vocabulary|dir|file|val_file|test_file|source|target))=(.*)",
    re.DOTALL,
)
_LIST_KEYS = ("reference", "checkpoint", "glossary_columns", "input", "hotwords")
_SWEEPING = re.compile(r"-m|--multirun|hydra\.mode=MULTIRUN|sweep=(?!null$).+")
_HYDRA_FLAGS = ("help", "version", "cfg", "resolve", "package", "run", "multirun", "info")


def is_sweep(arguments: Sequence[str]) -> bool:
    return any(map(_SWEEPING.fullmatch, arguments))


def for_hydra(arguments: Sequence[str]) -> list[str]:
    sweeping = is_sweep(arguments)
    in_order = sorted(arguments, key=lambda argument: argument not in ("-m", "--multirun"))  # Hydra wants it first
    return [quoted(argument, sweeping) for argument in in_order]


def quoted(argument: str, sweeping: bool) -> str:
    """Quote a path or a prompt that Hydra's grammar would refuse or misread. Lists and sweeps stay what they are."""
    match = _TEXT_KEY.fullmatch(argument)
    if not match or match[2] == "null":
        return argument
    key, value = match.groups()
    if value.startswith(("'", '"')) and value.endswith(("'", '"')):
        return argument
    if sweeping and re.search(r"\],|,\[", value):  # a sweep over lists
        return argument
    is_path = os.path.exists(value)  # noqa: PTH110 (long text must not raise)
    if key in _LIST_KEYS and value.startswith("[") and value.endswith("]") and not is_path:
        if re.search("['\"]", value):
            return argument
        return f"{key}=[{','.join(quote(item.strip()) for item in value[1:-1].split(','))}]"
    is_sweep = sweeping and key != "output" and not is_path
    items = value.split(",") if is_sweep else [value]
    return f"{key}={','.join(item if item == 'null' else quote(item) for item in items)}"


def quote(text: str) -> str:
    if re.fullmatch(r"[A-Za-z/.][\w/.-]*[/.][\w/.-]*", text, re.ASCII):
        return text
    # In Hydra's quotes, backslashes are doubled only before a quote.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{escaped}'"


def command_line(values: Mapping[str, Any]) -> str:
    """The command that runs this program with these keys, quoted for a shell."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    arguments = []
    for key, value in values.items():
        as_typed = f"{key}={value}"
        is_plain = isinstance(value, str) and quoted(as_typed, False) == f"{key}={quote(value)}"
        arguments.append(as_typed if is_plain else f"{key}={_spelt(value)}")
    return shlex.join([*program, *arguments])


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, str):
        return value if re.fullmatch(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z]\w*", value, re.ASCII) else quote(value)
    return json.dumps(value)


def unknown_key(key: str, value: str, known: Collection[str]) -> WidebeamError:
    meant = probably_meant(key, value.strip("'"), known)
    if inside := [other for other in known if other.startswith(f"{key}.")]:
        meant = inside[0], value
    if meant is None:
        return WidebeamError(f"there is no key {key}: --help lists the keys")
    return WidebeamError(f"there is no key {key}: did you mean {meant[0]}={meant[1] or '...'}?")


def refuse_disguised_keys(arguments: Sequence[str], known: Callable[[], Collection[str]]) -> None:
    """Hydra would add `+num_beams=4` to the config, where nothing reads it, and take `--num_beams=4` for a flag."""
    for argument in arguments:
        if match := re.fullmatch(r"(\+\+?|--)([\w.-]+)(?:=(.*))?", argument, re.DOTALL):
            mark, key, value = match[1], match[2], match[3] or ""
            if key in _HYDRA_FLAGS or key.startswith(("hydra", "config-")):
                continue
            if mark != "--" and key.startswith("logger."):  # any argument of the logger's class may be added
                continue
            keys = known()
            is_wrong = key not in keys or mark == "--"
            if is_wrong and probably_meant(key, value, keys):
                raise unknown_key(mark + key, value, keys)

"""The error that users are meant to read, and the checks that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class WidebeamError(ValueError):
    """Bad input or settings. The message names the cause; the commands print it without a traceback."""


def missing_extra(purpose: str, packages: str, extra: str) -> WidebeamError:
    return WidebeamError(f"{purpose} needs {packages}: in widebeam's folder, run pip install '.[{extra}]'")


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise WidebeamError(f"{name} must be {_describe_range('a whole number', low, high)}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high or math.isinf(value):
        raise WidebeamError(f"{name} must be {_describe_range('a number', low, high)}, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise WidebeamError(f"{name} must be {_describe_choices(choices)}, not {value!r}")


def check_text(text: object, what: str) -> str:
    """Return `text` if it is a string without a lone surrogate, which no tokeniser accepts."""
    if not isinstance(text, str):
        raise WidebeamError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError as error:
        raise WidebeamError(f"{what} is not valid Unicode: {error}") from None
    return text


def check_not_string(name: str, value: object) -> None:
    if isinstance(value, str | bytes):
        raise WidebeamError(f"{name} must be a list of lines, not one string of {len(value)} characters: write [text]")


def check_parallel(first: str, first_count: int, second: str, second_count: int) -> None:
    if first_count != second_count:
        raise WidebeamError(f"line counts differ: {first_count} in {first}, but {second_count} in {second}")


def _describe_range(noun: str, low: float, high: float) -> str:
    if low == high:
        return str(low)
    return f"{noun} of at least {low}" if high == math.inf else f"{noun} from {low} to {high}"


def _describe_choices(choices: Collection[object]) -> str:
    """None is left out, since it stands for a value that was not given."""
    names = [str(each).lower() if isinstance(each, bool) else str(each) for each in choices if each is not None]
    if set(names) == {"false", "true"}:
        return "true or false"
    return names[0] if len(names) == 1 else f"one of {', '.join(names)}"

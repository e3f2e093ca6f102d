"""Errors for a caller's mistakes, and the argument checks that raise them."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import cast


class MistakeError(Exception):
    """An error whose message names the fix, so the command line shows it with no traceback."""


class UsageError(MistakeError, ValueError):
    """A `ValueError` for a value that can't be used. Its message names the fix."""


class UsageTypeError(MistakeError, TypeError):
    """A `TypeError` for an object of the wrong kind. Its message names the fix."""


class MissingExtraError(MistakeError, ImportError):
    """An optional dependency that is not installed."""


MISREADINGS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError
"""The errors that code raises when it reads stored data of an unexpected form."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Within the block, turn errors from malformed stored data into a `UsageError`."""
    try:
        yield
    except MistakeError:
        raise
    except MISREADINGS as error:
        raise UsageError(
            f"{what} can't be loaded ({type(error).__name__}: {error}). If it was changed after it "
            "was written, use another copy of it."
        ) from error


def count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int. Whole floats such as `1e5` pass."""
    wanted = f"{name} must be a whole number of at least {minimum}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageTypeError(wanted)
    if not math.isfinite(_as_float(value)) or value % 1 or value < minimum:
        raise UsageError(wanted)
    return int(cast(float, value))


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a float within `[low, high]`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageTypeError(f"{name} must be a number, got {value!r}.")
    if not low <= _as_float(value) <= high:
        raise UsageError(f"{name} must be between {low:g} and {high:g}, got {value!r}.")
    return float(value)


def _as_float(value: numbers.Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.nan


def positive(name: str, value: object) -> float:
    """Return `value` as a float above zero."""
    if (checked := number(name, value)) <= 0:
        raise UsageError(f"{name} must be above 0, got {value!r}.")
    return checked


def function(name: str, value: object, call: str) -> None:
    """Check that `value` is callable; `call` shows the caller how it will be called."""
    if not callable(value):
        raise UsageTypeError(f"{name} must be a function {call}, got {value!r}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" with the nearest known words, or nothing."""
    by_lower: dict[str, dict[str, None]] = {}
    for name in known:  # A class and its factory may differ only in case.
        by_lower.setdefault(name.lower(), {})[name] = None
    near = difflib.get_close_matches(word.lower(), by_lower, n=3, cutoff=0.6)
    names = [repr(name) for lower in near for name in by_lower[lower]]
    return f" Did you mean {' or '.join(names)}?" if near else ""


def name_of(thing: object) -> str:
    """The name that a message uses for a function, class or instance."""
    return str(getattr(thing, "__name__", None) or type(thing).__name__)


def extra_hint(extra: str) -> str:
    """How to install one of the package's extras."""
    return f'install the "{extra}" extra: pip install ".[{extra}]" in rlcore\'s checkout'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{module} is missing; {extra_hint(extra)}.") from error

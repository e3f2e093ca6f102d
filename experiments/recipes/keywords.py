"""An env's keyword values, whose types no dataclass declares, as text and as JSON."""

import ast
import contextlib
import json
import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence

from rlcore._base.checks import UsageError

PREFIX = "env_kwargs."
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
_WORDS: dict[str, object] = {"true": True, "false": False, "none": None, "null": None}
_WORDS |= {"inf": math.inf, "-inf": -math.inf}


def read(written: object) -> object:
    """Read text as a Python or JSON literal. Any other text stands for itself."""
    if not isinstance(written, str):
        return written
    word = written.strip()
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    for parse in (ast.literal_eval, json.loads):
        with contextlib.suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
            return parse(word)
    if word.startswith(("[", "(", "{")):
        raise UsageError(
            f"Can't read {word[:60]!r} as a value. Write it as in Python, and keep the shell from "
            "taking its quotes, as in \"names=['a','b']\"."
        )
    return written


def plain(value: object) -> object:
    """Return the JSON form, from which `read` gives the same value of the same type."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's too.
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    for written in (value, repr(value)):
        with contextlib.suppress(UsageError):
            if isinstance(written, str) and repr(read(written)) == repr(value):
                if isinstance(value, str) or not isinstance(read(written), str):
                    return written
    raise UsageError(
        f"An env's keyword must be a number, text, or a list, tuple or dict of them, not "
        f"{value!r:.60}. For other values, write a function that makes the env."
    )


def named(given: Mapping[str, object] | Sequence[object]) -> dict[str, object]:
    """Return a setting for each keyword in a dict, or in words such as `KEY=VALUE`."""
    if isinstance(given, Mapping):
        return {f"{PREFIX}{key}": plain(value) for key, value in given.items()}
    pairs = [str(word).partition("=") for word in given]
    for key, equals, _ in pairs:
        if not equals:
            raise UsageError(f"Write --env-kwargs as KEY=VALUE with no spaces, not {key!r}.")
    return {PREFIX + key.strip().replace("-", "_"): value for key, _, value in pairs}


def among(settings: Mapping[str, object]) -> dict[str, object]:
    """Turn such settings into the keywords that the env gets."""
    return {name.removeprefix(PREFIX): read(value) for name, value in settings.items()}

"""The dict that other libraries' envs take as `reset(options=)`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlcore._base.checks import UsageTypeError
from rlcore.envs.base import AbstractEnv, NoSuchAttributeError

Options = dict[str, Any] | None
NAME = "reset_options"


def checked(value: object) -> Options:
    """A copy of what the user gave."""
    if value is not None and not isinstance(value, Mapping):
        raise UsageTypeError(
            f'reset_options must be a dict such as {{"level": 2}}, or None, got {value!r}.'
        )
    return None if value is None else copied(dict(value))


def copied(value: Any) -> Any:
    """Containers and arrays are copied, since an env may change them. Other objects are shared."""
    if type(value) is dict:
        return {key: copied(part) for key, part in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value


def as_keyword(options: Options) -> dict[str, Any]:
    """The keywords for `reset`. Some envs have no such parameter, so it is left out if unused."""
    return {} if options is None else {"options": copied(options)}


def give(env: AbstractEnv, options: object) -> None:
    """Set the options of an env that has been adapted already."""
    try:
        env.set_attr(NAME, checked(options))
    except NoSuchAttributeError:
        raise UsageTypeError(
            f"reset_options go to a Gymnasium or PettingZoo env's reset(options=), and {env!r} is "
            "neither. Let its reset() read an attribute, and change that with set_attr."
        ) from None


@contextlib.contextmanager
def for_one_reset(env: AbstractEnv, options: object) -> Iterator[None]:
    """Pass on the options that an exported env's `reset` was given, or say that they are lost."""
    if not options:
        yield
    elif not hasattr(env, NAME):
        warnings.warn(
            f"The options {options!r} have no effect, since {env!r} takes none. Give it an "
            "attribute reset_options, and read that in its reset().",
            stacklevel=5,
        )
        yield
    else:
        usual = env.get_attr(NAME)
        env.set_attr(NAME, options)
        try:
            yield
        finally:
            env.set_attr(NAME, usual)

"""Observations given by column name."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError, suggestion

WORDS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
"""The words that may stand for a number in a log or a reading."""


def by_name(names: Sequence[str], observation: object) -> Any:
    """A mapping from `names` to numbers, or to columns of them, as an array; else unchanged.

    Letter case and spaces round a name don't matter, and other keys are ignored. A table with
    `columns`, such as a data frame, counts as a mapping.
    """
    if isinstance(observation, list | tuple) and any(isinstance(x, str) for x in observation):
        stems = list(dict.fromkeys(name.partition("=")[0] for name in names))
        if len(stems) == len(observation):  # The values are in order, and labels are text.
            observation = dict(zip(stems, observation, strict=True))
    keys = observation.keys() if hasattr(observation, "keys") else None
    keys = getattr(observation, "columns", keys)
    if not names or keys is None or not hasattr(observation, "__getitem__"):
        return observation
    columns = [_entry(name, observation, list(keys), names) for name in names]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim > 1:
        shapes = {name: column.shape for name, column in zip(names, columns, strict=True)}
        raise UsageError(f"Give one number for each name, or columns of one length; got {shapes}.")
    return np.stack(columns, axis=-1)


def _entry(name: str, observation: Any, keys: list[Any], names: Sequence[str]) -> np.ndarray:
    """One entry's values. Those such as "Mode=auto" are one-hot, and come from the text "Mode"."""
    folded = {_folded(key) for key in keys}
    cuts = (i for i, mark in enumerate(name) if mark == "=" and _folded(name[:i]) in folded)
    if _folded(name) in folded or (cut := next(cuts, None)) is None:
        return _column(name, observation[_key_for(name, keys, names)])
    stem = name[: cut + 1]
    labels = [other.removeprefix(stem) for other in names if other.startswith(stem)]
    given = np.asarray(observation[_key_for(name[:cut], keys, names)], object)
    texts = [_folded(text) for text in given.ravel()]
    if unknown := set(texts) - set(map(_folded, labels)):
        raise UsageError(f"{name[:cut]!r} is {min(unknown)!r}, but the log has only {labels}.")
    is_label = [text == _folded(name[cut + 1 :]) for text in texts]
    return np.array(is_label, float).reshape(given.shape)


def _folded(text: object) -> str:
    return unicodedata.normalize("NFKC", str(text)).strip().lower()


def _key_for(name: str, keys: list[Any], names: Sequence[str]) -> Any:
    if name in keys:
        return name
    others = [key for key in keys if key not in names]
    alike = [key for key in others if str(key).strip().casefold() == name.strip().casefold()]
    if len(alike) > 1:
        raise UsageError(f"Each of {alike} could be {name!r}. Keep one of them.")
    if not alike:
        hint = suggestion(name, map(str, others))
        if name.endswith("[t-1]"):
            hint = " Use agent.controller(), which keeps the earlier readings and actions."
        raise UsageError(f"The observation has no {name!r}; the agent needs {list(names)}.{hint}")
    return alike[0]


def _column(name: str, value: object) -> np.ndarray:
    try:
        if (cells := np.asarray(value)).dtype.kind in "OU":
            value = np.vectorize(lambda cell: WORDS.get(_folded(cell), cell), "O")(cells).tolist()
        column = np.asarray(value, float)
    except (TypeError, ValueError):
        raise UsageError(f"{name!r} must be a number, got {value!r}.") from None
    if not np.isfinite(column).all():
        raise UsageError(f"{name!r} is missing, NaN or infinite. Give it a finite value.")
    return column

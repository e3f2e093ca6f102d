"""Reading and setting the attributes of one object that simulates all `n` lanes.

An array, tensor or list whose length is `n` has an entry for each lane. All lanes share any other
value.
"""

from __future__ import annotations

import contextlib
import copy
import io
import numbers
import pickle
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import unsaved
from rlcore._persist.values import Kind, is_tensor, kind_of
from rlcore.envs.vector.devices import to_numpy

SavedRows = list[tuple[str, int, Any]]
"""An attribute's name, the index of one of its leaves, and some rows of that leaf."""


def has_rows(value: object, n: int) -> bool:
    """Whether `value` holds an entry for each of `n` lanes."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value.shape[:1] == (n,)
    return isinstance(value, list) and len(value) == n


def split(value: Any, n: int, lanes: list[int]) -> list[Any]:
    """Each lane's entry of `value`, or the whole of it if the lanes share it."""
    if isinstance(value, dict | tuple) and value:
        if all(has_rows(leaf, n) for leaf in trees.leaves(value)):
            return [trees.tree_map(_entry, trees.take(value, lane)) for lane in lanes]
    return [_entry(value[lane]) if has_rows(value, n) else value for lane in lanes]


def _entry(row: object) -> object:
    """A copy, since the simulator changes its arrays in place."""
    if isinstance(row := to_numpy(row), np.ndarray | np.generic):
        return row.copy() if row.ndim else row.item()
    return row


def assign(owner: object, name: str, value: object, n: int, lanes: list[int]) -> None:
    """Give the whole of `value` to each of `lanes`."""
    old = getattr(owner, name)
    # One list of numbers replaces another, even if its length happens to be the number of lanes.
    if has_rows(old, n) and not (_is_list_of_numbers(old) and _is_list_of_numbers(value)):
        try:
            value = _with_entries(old, value, lanes)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"{value!r} does not fit {name!r} of {owner!r}, which has shape "
                f"{tuple(old.shape[1:])} in each lane ({error}). Each chosen lane gets the whole "
                "value, so set them one by one with lanes=. Keep what all lanes share in a tuple."
            ) from None
    elif len(set(lanes)) < n:
        raise UsageError(
            f"All lanes of {owner!r} share {name!r}, so set it for all. To give each its own, "
            f"keep it in an array of {n} rows."
        )
    setattr(owner, name, value)


def own_copy(value: object) -> object:
    """A value for one lane. Its arrays and containers are copies, which the lane may change."""

    def is_other(held: object) -> bool:
        is_weight = is_tensor(held) and held.requires_grad
        return is_weight or kind_of(held) not in (Kind.ARRAY, Kind.CONTAINER)

    if is_other(value):
        return value
    with contextlib.suppress(pickle.PicklingError, RecursionError):  # It is ten times as quick.
        _BuiltinsOnly(file := io.BytesIO(), 5).dump(value)
        return pickle.loads(file.getbuffer())
    return twin_of(value, shares=is_other)


class _BuiltinsOnly(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        raise pickle.PicklingError("it is not a number, a string or a built-in container")


def _is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, numbers.Number) for item in value)


def _with_entries(rows: Any, entry: Any, lanes: list[int]) -> object:
    """`rows` with `entry` in `lanes`: changed in place, unless it needs a wider dtype."""
    if isinstance(rows, list):
        for lane in lanes:
            rows[lane] = own_copy(entry)
        return rows
    if not is_tensor(rows) and rows.dtype == object and rows.ndim == 1:
        rows[lanes] = np.fromiter((own_copy(entry) for _ in lanes), object)
        return rows
    # Broadcast to one row first, or NumPy would deal a value of n entries out among the lanes.
    entry = np.array(np.broadcast_to(to_numpy(entry), rows.shape[1:]))
    if is_tensor(rows):
        rows = rows.float() if entry.dtype.kind == "f" and not rows.is_floating_point() else rows
        rows[lanes] = rows.new_tensor(entry)
        return rows
    if entry.dtype.kind not in "biuf" and rows.dtype.kind in "biuf":
        raise TypeError("it is no number")
    if rows.dtype.kind != "f" and not np.array_equal(entry.astype(rows.dtype), entry):
        rows = rows.astype(np.result_type(rows, entry))
    rows[lanes] = entry
    return rows


def save_rows(owner: Any, n: int, places: np.ndarray) -> SavedRows:
    """Some lanes' entries in each part of the state of `owner` that has one for each lane."""
    left_out = unsaved(owner.__class__)
    return [
        (name, i, [copy.copy(leaf[p]) for p in places] if isinstance(leaf, list) else leaf[places])
        for name, value in vars(owner).items()
        if name not in left_out
        for i, leaf in enumerate(_leaves(value))
        if has_rows(leaf, n)
    ]


def restore_rows(owner: object, places: np.ndarray, saved: SavedRows) -> None:
    """Put back what `save_rows` returned."""
    for name, index, rows in saved:
        try:
            if isinstance(leaf := _leaves(vars(owner)[name])[index], list):
                for place, row in zip(places, rows, strict=True):
                    leaf[place] = row
            else:
                leaf[places] = rows
        except (LookupError, TypeError, ValueError, RuntimeError):
            continue  # The attribute is read-only, or has been given another form since.


def _leaves(value: object) -> list[Any]:
    return [value] if type(value) is np.ndarray else [*trees.leaves(value)]

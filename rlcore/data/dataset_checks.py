"""Turning what a `Dataset` is given into checked arrays. Rows in messages count from 0."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.data.signature import outside, stored_dtype, too_fine_for_float32
from rlcore.envs import masks as masking
from rlcore.envs.spaces import AnySpace, Choices, infer, unstack


class NoRowsError(UsageError):
    """No row of the source gave a transition."""


def describe_drops(dropped: Mapping[str, int]) -> str:
    """Counts by reason, on one line."""
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def numbers(name: str, value: object) -> np.ndarray:
    """`value` as an array of numbers with at least one axis."""
    if np.ma.is_masked(value):  # `asarray` would use whatever lies under the mask.
        raise UsageError(f"{name} has masked entries. Remove or fill in those rows.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} must be an array with rows of one shape: {error}") from None
    if array.dtype.kind not in "fiub" or not array.ndim:
        got = f"{array.dtype} values" if array.ndim else repr(value)
        raise UsageTypeError(f"{name} must be an array of numbers, a row a transition; got {got}.")
    return array


def _first_row(bad: np.ndarray) -> int | None:
    return int(np.unravel_index(bad.argmax(), bad.shape)[0]) if bad.any() else None


def _refuse_rows(name: str, array: np.ndarray, is_bad: np.ndarray, why: str) -> None:
    if (row := _first_row(is_bad)) is not None:
        raise UsageError(f"Row {row} of {name} is {array[row]}, {why}")


def shaped(name: str, array: np.ndarray, size: int, shape: tuple[int, ...]) -> np.ndarray:
    """`array` as `size` rows of `shape`. A lone number and a row of one are interchangeable."""
    if len(array) != size:
        raise UsageError(
            f"{name} has {len(array):,} rows, but rewards has {size:,}. Give every column one row "
            "for each transition."
        )
    if array.shape[1:] != shape and not math.prod(shape) == math.prod(array.shape[1:]) == 1:
        raise UsageError(f"A row of {name} has shape {array.shape[1:]}, but {shape} is needed.")
    return array.reshape(size, *shape)


def _finite(name: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = np.ascontiguousarray(array, np.float32)
    if (row := _first_row(~np.isfinite(floats))) is not None:
        raise UsageError(
            f"Row {row} of {name} holds NaN, infinity or a number too large for float32: "
            f"{array[row]}. Remove or fill in such rows; the loaders drop them for you."
        )
    if array.dtype.itemsize >= 4 and array.dtype != np.float32:
        if problem := too_fine_for_float32(name, array.min(axis=0), array.max(axis=0)):
            warnings.warn(problem, stacklevel=2)
    return floats


def rewards(value: object, dropped: Mapping[str, int]) -> np.ndarray:
    """The rewards, which also fix the number of rows."""
    array = numbers("rewards", value)
    if not len(array):
        why = f" Dropped: {describe_drops(dropped)}." if dropped else ""
        raise NoRowsError(f"A dataset needs at least one transition, and this has none.{why}")
    return _finite("rewards", shaped("rewards", array, len(array), ()))


def flags(name: str, value: object, size: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    """True or false, in `size` rows of `shape`."""
    array = shaped(name, numbers(name, value), size, shape)
    if array.dtype != bool:
        _refuse_rows(name, array, (array != 0) & (array != 1), "not true or false, or 1 or 0.")
    return np.ascontiguousarray(array, bool)


def randomized(value: object, space: AnySpace, size: int) -> np.ndarray:
    """The random part of each continuous action."""
    if not isinstance(space, Box):
        raise UsageError(f"randomized needs continuous actions, not {space}. Give propensity.")
    array = shaped("randomized", numbers("randomized", value), size, space.shape)
    array = _finite("randomized", array)
    if size > 1 and not np.ptp(array, axis=0).any():
        raise UsageError("randomized never varies, so nothing was drawn at random. Leave it out.")
    return array


def propensity(value: object, space: AnySpace, size: int) -> np.ndarray:
    """The chance that each discrete action had."""
    if not isinstance(space, Discrete | Choices):
        raise UsageError(
            f"propensity needs Discrete or listed actions, not {space}. Give such an action_space, "
            "or for continuous actions give randomized."
        )
    array = shaped("propensity", numbers("propensity", value), size, ())
    why = "not a chance. Give the chance that the logged action had, above 0 and at most 1."
    _refuse_rows("propensity", array, ~((array > 0) & (array <= 1)), why)
    if size > 1 and (array == 1).all():
        raise UsageError("propensity is always 1, so nothing was drawn at random. Leave it out.")
    return np.ascontiguousarray(array, np.float32)


def infer_state_space(value: object) -> AnySpace:
    """The widest space for rows like these."""
    if isinstance(value, Mapping):
        return Dict([(key, infer_state_space(part)) for key, part in value.items()])
    if isinstance(value, tuple):
        return Tuple(map(infer_state_space, value))
    array = numbers("observations", value)
    dtype = np.uint8 if array.dtype == np.uint8 else np.float32
    return infer(np.zeros(array.shape[1:] or 1, dtype))


def states(name: str, value: object, space: AnySpace, size: int) -> Any:
    """Rows of `space`. A Box's bounds are not enforced, since envs often overstep their own."""
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or not space.spaces.keys() <= value.keys():
            raise UsageError(f"{name} must be a dict of arrays with the keys {list(space.spaces)}.")
        return {k: states(f"{name}[{k!r}]", value[k], s, size) for k, s in space.spaces.items()}
    if isinstance(space, Tuple):
        if not isinstance(value, tuple) or len(value) != len(space.spaces):
            raise UsageError(f"{name} must be a tuple of {len(space.spaces)} arrays, for {space}.")
        return tuple(states(f"{name}[{i}]", value[i], s, size) for i, s in enumerate(space.spaces))
    dtype = stored_dtype(space)
    array = shaped(name, numbers(name, value), size, space.shape or ())
    if dtype == np.float32:
        return _finite(name, array)
    if not (isinstance(space, Box) and array.dtype == dtype):
        _require_members(name, array, space)
    return np.ascontiguousarray(array, dtype)


def _require_members(name: str, array: np.ndarray, space: AnySpace) -> None:
    fix = "Correct the data, or declare the space that it really comes from."
    _refuse_rows(name, array, outside(array, space), f"which is not in {space}. {fix}")


def actions(value: object, space: AnySpace | None, size: int) -> tuple[np.ndarray, AnySpace]:
    """The actions and their space, inferred if it is None."""
    if isinstance(space, Choices):
        return _listed(value, space, size), space
    array = numbers("actions", value)
    if space is None:
        space = _infer_action_space(shaped("actions", array, size, array.shape[1:]))
    elif not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise UsageTypeError(
            f"action_space must be a Box, Discrete, MultiDiscrete, MultiBinary or list, got "
            f"{space!r}."
        )
    array = shaped("actions", array, size, space.shape or ())
    if isinstance(space, Box) and stored_dtype(space) == np.float32:
        array = _finite("actions", array)
        if ((array < space.low) | (array > space.high)).any():
            _require_members("actions", array, space)
            array = np.clip(array, space.low, space.high).astype(np.float32)
        return array, space
    _require_members("actions", array, space)
    return np.ascontiguousarray(array, space.dtype), space


def _listed(value: object, space: Choices, size: int) -> np.ndarray:
    members = unstack(space, value)
    for row, member in enumerate(members):
        if member not in space:
            raise UsageError(
                f"Row {row} of actions is {member!r}, which is not one of {space}. Give the "
                "members themselves, not their places in the list."
            )
    return space.decode(shaped("actions", space.encode(members), size, ()))


def _infer_action_space(array: np.ndarray) -> AnySpace:
    if array.dtype.kind != "f" and array.size == len(array):
        start = min(int(array.min()), 0)
        return Discrete(int(array.max()) - start + 1, start=start)
    floats = _finite("actions", array if array.ndim > 1 else array[:, None])
    return Box(floats.min(axis=0), floats.max(axis=0), dtype=np.float32)


def masks(
    now: object, after: object, space: AnySpace, taken: np.ndarray, terminated: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Both masks, or None twice."""
    if now is None and after is None:
        return None, None
    if now is None or after is None:
        raise UsageError("Pass both masks and next_masks: targets need the next state's mask too.")
    if not (width := sum(masking.part_sizes(space))):
        raise UsageError(f"Masks need Discrete or MultiDiscrete actions, but these are {space}.")
    now = flags("masks", now, len(taken), (width,))
    after = flags("next_masks", after, len(taken), (width,))
    legal = np.take_along_axis(now, masking.positions(space, taken), axis=1)
    if (row := _first_row(~legal)) is not None:
        raise masking.IllegalActionError(
            f"Row {row} takes the action {taken[row]}, which its mask {now[row].astype(int)} "
            "forbids. A row's mask belongs to the state in which its action was taken."
        )
    if (row := _first_row(~(masking.has_choice(space, after) | terminated))) is not None:
        raise UsageError(
            f"Row {row} of next_masks allows no action, but the row is not terminated. Mark it "
            "terminated, or allow an action."
        )
    return now, after


def names(name: str, value: Sequence[str] | None, space: AnySpace) -> list[str] | None:
    """A distinct name for each column of a flat space."""
    if value is None:
        return None
    listed = [value] if isinstance(value, str) else list(map(str, value))
    if space.shape is None or len(space.shape) > 1:
        raise UsageError(f"{name} needs a flat space, not {space}.")
    if not len(listed) == len(set(listed)) == math.prod(space.shape):
        raise UsageError(f"{name} must be {math.prod(space.shape)} different names, got {listed}.")
    return listed

"""What an `ArrayEnv`'s queries return, as checked copies with a row for each lane.

A tensor stays on its device, unless its values have to be looked at. `env` is the env's backend,
which knows the number of lanes and stands for the env in messages.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.values import is_tensor
from rlcore.envs import masks, spaces
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.backend import Backend
from rlcore.envs.vector.devices import to_numpy
from rlcore.envs.vector.infos import Infos, is_split


def states(env: Backend, space: AnySpace, value: object) -> Any:
    """A batch of members of `space`."""
    if space.shape is not None:
        array = _cast(space, value)
        if array.shape != (env.n, *space.shape):
            raise _misshapen(env, "state", array.shape, space.shape)
        return array
    if isinstance(space, Dict | Tuple) and not isinstance(value, list):
        if not spaces.has_parts(space, value):
            raise UsageError(
                f"The state() of {env!r} does not have the parts of {space}. Return a dict or "
                "tuple like it, with an array of all lanes for each part."
            )
        return spaces.map_parts(functools.partial(states, env), space, value)
    return spaces.stack(space, _listed(env, "state", value))


def _cast(space: AnySpace, value: object) -> Any:
    if type(value) is not np.ndarray and is_tensor(value):
        dtype: Any = space.dtype
        torch = sys.modules["torch"]
        wanted = getattr(torch, dtype.name, None)
        is_widened = dtype == np.int64 and not value.is_floating_point()
        if value.dtype == wanted or ((dtype.kind == "f" or is_widened) and not value.is_complex()):
            return value.detach().to(wanted, copy=True, memory_format=torch.contiguous_format)
    return spaces.cast(space, to_numpy(value))


def numbers(env: Backend, method: str, value: object, dtype: type) -> Any:
    """A reward or a flag for each lane. One Python number stands for all."""
    if type(value) is np.ndarray and value.shape == (env.n,) and value.dtype.kind in "fb":
        return value.astype(dtype)
    if is_tensor(value) and value.shape in ((env.n,), (env.n, 1)):
        column = value.detach().reshape(-1)
        return column != 0 if dtype is bool else column.clone()
    if env.device is not None and type(value) in (bool, int, float):
        return sys.modules["torch"].full((env.n,), dtype(value), device=env.device)
    try:
        array: np.ndarray = np.array(to_numpy(value), dtype)
    except (TypeError, ValueError):
        value = None
    if value is None:
        raise UsageError(f"The {method}() of {env!r} must return an array of {env.n} numbers.")
    if not array.ndim and env.n > 1 and hasattr(value, "dtype"):
        raise UsageError(
            f"The {method}() of {env!r} gave one value, {array}, for {env.n} lanes. If that is a "
            f"sum or a test over all of them, add axis=1. If all share it, return {dtype.__name__}"
            "(value)."
        )
    if array.shape not in ((), (env.n,), (env.n, 1)):
        raise _misshapen(env, method, array.shape, ())
    return np.full(env.n, array.ravel())


def infos(env: Backend, value: object) -> Sequence[Any]:
    """A dict for each lane, from a list of them or from a dict of arrays."""
    if type(value) is dict or isinstance(value, Mapping):
        return Infos(trees.tree_map(copied, dict(value)) if value else {}, env.n)
    if isinstance(value, Infos):
        return list(value) if is_split(value) else value
    return [dict(info) for info in _listed(env, "info", value)]


def legal_masks(env: Backend, space: AnySpace, value: object, source: str = "") -> np.ndarray:
    """A mask for each lane. `value` may also have the parts of the space, each for all lanes."""
    array = trees.tree_map(to_numpy, value)
    if isinstance(array, dict | tuple) and type(space) is not Discrete:
        parts = trees.tree_map(lambda part: [None] * env.n if part is None else part, array)
        array = [trees.take(parts, lane) for lane in range(env.n)]
    if type(array) is np.ndarray and array.shape == (env.n, masks.mask_size(space)):
        if array.dtype == bool or ((array == 0) | (array == 1)).all():
            return array.astype(bool)
    method = "legal_action_space_mask"
    source = source or f"Each lane's row of the {method}() of {env!r}"
    return np.array([masks.as_mask(space, row, source) for row in _listed(env, method, array)])


def legal_by_masks(env: Backend, space: AnySpace, value: object, source: str = "") -> Any:
    """`legal_masks` as `Columns` holds them, which for mixed actions is a space for each lane."""
    if is_tensor(value) and str(value.dtype) == "torch.bool":
        if value.shape == (env.n, sum(masks.part_sizes(space))):
            return value.clone()
    rows = legal_masks(env, space, value, source)
    if not masks.is_mixed(space):
        return rows
    return np.fromiter((masks.Restricted(space, row) for row in rows), object, env.n)


def legal_sets(env: Backend, space: AnySpace, value: object) -> np.ndarray:
    """Each lane's legal actions: as masks where they cover `space`, else as they are."""
    sets = _listed(env, "legal_action_space", value)
    if masks.part_sizes(space):
        return np.array([masks.mask_from_legal(space, legal) for legal in sets])
    for legal in sets:
        masks.check_subset(space, legal)
    return np.fromiter(sets, object, env.n)


def copied(value: object) -> object:
    """A leaf that the simulator can't change afterwards."""
    if isinstance(value, np.ndarray | list):
        return value.copy()
    return value.detach().clone() if is_tensor(value) else value


def array_copy(value: object) -> Any:
    """A copy of a tensor, or else of anything as an array."""
    return copied(value) if is_tensor(value) else np.array(value)


def _listed(env: Backend, method: str, value: object) -> list[Any]:
    if not (isinstance(value, Sized) and isinstance(value, Iterable)) or len(value) != env.n:
        raise UsageError(
            f"The {method}() of {env!r} must give an entry for each of its {env.n} lanes, and "
            f"gave {value!r:.200}."
        )
    return list(value)


def _misshapen(env: Backend, method: str, shape: Sequence[int], row: Sequence[int]) -> UsageError:
    return UsageError(
        f"The {method}() of {env!r} has shape {tuple(shape)}, and {env.n} lanes need "
        f"{(env.n, *row)}. Values have a leading axis of lanes, and spaces describe one lane."
    )

"""What the library needs from Gymnasium's spaces beyond their own methods."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from rlcore._base.checks import UsageError, UsageTypeError

AnySpace = Space[Any]


def stack(space: AnySpace, values: Sequence[Any]) -> Any:
    """Copy members of `space` into arrays with a new first axis, nested as the space is."""
    if space.shape is not None:
        return np.array(values, dtype=space.dtype)
    if isinstance(space, Dict):
        return {key: stack(part, [v[key] for v in values]) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(stack(part, [v[i] for v in values]) for i, part in enumerate(space.spaces))
    return np.fromiter(values, dtype=object, count=len(values))


def unstack(space: AnySpace, batch: Any) -> list[Any]:
    """The members of `space` in a batch. A plain list of them passes through."""
    if isinstance(batch, list):
        return batch
    if isinstance(space, Dict):
        columns = [unstack(part, batch[key]) for key, part in space.spaces.items()]
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, Tuple):
        return list(zip(*map(unstack, space.spaces, batch), strict=True))
    return batch.tolist() if type(batch) is np.ndarray and batch.ndim == 1 else list(batch)


def conform(space: AnySpace, value: Any) -> Any:
    """A copy of a member of `space`, with the exact types that the space names."""
    if isinstance(space, Dict):
        return {key: conform(part, value[key]) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(map(conform, space.spaces, value))
    if space.shape is None:
        return copy.deepcopy(value)
    array = np.array(value, dtype=space.dtype)
    return array[()] if isinstance(space, Discrete) else array


def placeholder(space: AnySpace) -> Any:
    """A fixed member of `space`, for a slot that nobody will read."""
    if isinstance(space, Dict):
        return {key: placeholder(part) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(map(placeholder, space.spaces))
    if isinstance(space, Box):
        return np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    if isinstance(space, Discrete | MultiDiscrete):
        return space.start
    return sample(space, np.random.default_rng(0))


def sample(space: AnySpace, rng: np.random.Generator) -> Any:
    """Sample from `space` with `rng`, leaving the space's own generator alone."""
    if isinstance(space, Discrete):
        return int(space.start + rng.integers(space.n))
    if isinstance(space, Dict):
        return {key: sample(part, rng) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(sample(part, rng) for part in space.spaces)
    if space.shape is None:
        space = copy.deepcopy(space)
        space.seed(int(rng.integers(2**31)))
    else:
        space = copy.copy(space)
        space._np_random = rng
    return space.sample()


def contains(space: AnySpace, value: Any) -> bool:
    """`value in space`, except that a float Box accepts any float type and rounding error."""
    if isinstance(space, Dict):
        fits = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
        return fits and all(contains(part, value[key]) for key, part in space.spaces.items())
    if isinstance(space, Tuple):
        fits = isinstance(value, tuple | list | np.ndarray) and len(value) == len(space.spaces)
        return fits and all(map(contains, space.spaces, value))
    try:
        if not isinstance(space, Box):
            as_array = isinstance(value, tuple) and space.shape is not None
            return bool(space.contains(np.array(value) if as_array else value))
        array = np.asarray(value)
        kinds = "fiub" if space.low.dtype.kind == "f" else "iub"
        if array.shape != space.shape or array.dtype.kind not in kinds:
            return False
        if ((array >= space.low) & (array <= space.high)).all():
            return True
        return bool(np.allclose(array, np.clip(array, space.low, space.high), 1e-6, 1e-7))
    except (TypeError, ValueError, OverflowError):
        return False


def is_subset(inner: AnySpace, outer: AnySpace) -> bool:
    """Whether every member of `inner` is in `outer`."""
    if isinstance(inner, Box) and isinstance(outer, Box):
        return contains(outer, inner.low) and contains(outer, inner.high)
    if isinstance(inner, Discrete) and isinstance(outer, Discrete):
        return inner.start in outer and inner.start + inner.n - 1 in outer
    if isinstance(inner, MultiDiscrete) and isinstance(outer, MultiDiscrete):
        return inner.start in outer and inner.start + inner.nvec - 1 in outer
    if isinstance(inner, Tuple) and isinstance(outer, Tuple):
        return len(inner) == len(outer) and all(map(is_subset, inner.spaces, outer.spaces))
    if isinstance(inner, Dict) and isinstance(outer, Dict):
        same_keys = inner.spaces.keys() == outer.spaces.keys()
        return same_keys and all(is_subset(inner[key], outer[key]) for key in inner.spaces)
    return inner == outer


def infer(value: Any) -> AnySpace:
    """The widest space of values shaped like `value`."""
    if isinstance(value, Mapping):
        return Dict([(key, infer(part)) for key, part in value.items()])
    if isinstance(value, tuple):
        return Tuple(map(infer, value))
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list.
        return Tuple(map(infer, value))
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape, np.uint8)
    if array.dtype.kind not in "fiub":
        raise UsageTypeError(f"Can't infer a space for {value!r}; pass state_space=.")
    return Box(-np.inf, np.inf, array.shape, np.float64 if array.dtype == float else np.float32)


def layout(space: AnySpace) -> Any:
    """What a network depends on: a space's kinds and shapes, but not a Box's bounds."""
    if isinstance(space, Dict):
        return {key: layout(part) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(map(layout, space.spaces))
    return space.shape if isinstance(space, Box) else space


def to_json(space: AnySpace) -> dict[str, Any]:
    """A space as JSON."""
    if isinstance(space, Dict):
        return {"type": "Dict", "parts": [[k, to_json(part)] for k, part in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space.spaces]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    described = {"dtype": str(space.dtype)}
    if isinstance(space, MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **sizes, **described}
    if isinstance(space, Box):
        bounds = {"low": _compact(space.low), "high": _compact(space.high)}
        return {"type": "Box", "shape": space.shape, **bounds, **described}
    raise UsageError(f"Can't save the space {space}.")


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def from_json(data: Mapping[str, Any]) -> AnySpace:
    """The space that `to_json` described."""
    match data["type"]:
        case "Dict":
            return Dict([(key, from_json(part)) for key, part in data["parts"]])
        case "Tuple":
            return Tuple(map(from_json, data["parts"]))
        case "Discrete":
            return Discrete(data["n"], start=data["start"])
        case "MultiBinary":
            return MultiBinary(data["n"])
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
    low, high = (np.full(data["shape"], data[end], data["dtype"]) for end in ("low", "high"))
    return Box(low, high, tuple(data["shape"]), data["dtype"])

"""What the library needs from Gymnasium's spaces beyond their own methods."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces as gym
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import ArrayLike, DTypeLike

from rlcore._base import limits
from rlcore._base.checks import MISREADINGS, UsageError, UsageTypeError
from rlcore.envs import literals

AnySpace = Space[Any]
Composite: TypeAlias = "Dict | Tuple[Any]"  # Before Gymnasium 1.4, Tuple takes no type.
SpaceLike = AnySpace | list[Any] | tuple[Any, ...] | range
"""What `as_space` takes."""


class Choices(Space[Any]):
    """Actions or states that are listed: the space that a list, tuple or range stands for.

    It reads as that list does. A mask runs over the members in order, and a batch of them is a
    flat array of objects.
    """

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self.members = members if isinstance(members, range) else tuple(members)
        if not members:
            raise UsageError("The list of actions is empty. List at least one.")
        if isinstance(members, range) or len(self._places or ()) == self.n:
            return
        for place, member in enumerate(members):
            if self._place(member) != place:
                raise UsageError(f"The action {member!r} is listed twice in {self}. List it once.")

    @property
    def n(self) -> int:
        """The number of members."""
        return len(self.members)

    @functools.cached_property
    def _places(self) -> dict[Hashable, int] | None:
        with contextlib.suppress(TypeError):  # Most members can be looked up as they are.
            return dict(zip(self.members, itertools.count()))
        try:
            return {_hashable(member): place for place, member in enumerate(self.members)}
        except TypeError:
            return None

    def _place(self, value: object) -> int | None:
        if isinstance(self.members, range):
            number = _hashable(value)
            found = isinstance(number, int) and number in self.members
            return self.members.index(number) if found else None  # type: ignore[arg-type]
        try:
            if self._places is None:
                return self.members.index(value)
            return self._places.get(_hashable(value))
        except (TypeError, ValueError):
            return None

    def index(self, value: object) -> int:
        """Where a member stands."""
        if (place := self._place(value)) is None:
            raise UsageError(f"{value!r} is not one of the actions {self}.")
        return place

    def encode(self, batch: Iterable[object]) -> np.ndarray:
        """Where each of some members stands."""
        members = list(batch)
        if not isinstance(self.members, range) and self._places is not None:
            with contextlib.suppress(TypeError, KeyError):  # One may be an array, or no member.
                return np.fromiter(map(self._places.__getitem__, members), np.int64, len(members))
        return np.array([self.index(member) for member in members], np.int64)

    def decode(self, indices: ArrayLike) -> np.ndarray:
        """The members at some places, as a batch."""
        places = np.ravel(indices).tolist()
        return np.fromiter((self.members[place] for place in places), object, len(places))

    def contains(self, x: object) -> bool:
        return self._place(x) is not None

    def sample(self, mask: ArrayLike | None = None, probability: ArrayLike | None = None) -> Any:
        weights = mask if probability is None else probability
        chances = None if weights is None else np.asarray(weights) / np.sum(np.asarray(weights))
        return self.members[self.np_random.choice(self.n, p=chances)]

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.members)

    def __getitem__(self, index: int | slice) -> Any:
        return list(self.members[index]) if isinstance(index, slice) else self.members[index]

    def __add__(self, other: Iterable[object]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[object]) -> list[Any]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Choices):
            other = other.members
        if not isinstance(other, list | tuple | range) or len(other) != self.n:
            return False
        if other is self.members or (isinstance(other, range) and other == self.members):
            return True
        return all(self._place(member) == place for place, member in enumerate(other))

    def __repr__(self) -> str:
        if isinstance(self.members, range):
            return repr(self.members)
        shown = [*map(repr, self.members[:12]), *["..."] * (self.n > 12)]
        return f"[{', '.join(shown)}]"


def _hashable(value: object) -> Hashable:
    """The key by which `value` is looked up, so that an array finds the equal tuple."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return frozenset(value) if isinstance(value, set) else value


def as_space(actions: SpaceLike) -> AnySpace:
    """The space that a list, tuple or range stands for. A space is returned as it is."""
    return Choices(actions) if isinstance(actions, list | tuple | range) else actions


def numbered(space: AnySpace) -> AnySpace:
    """`space`, with listed actions replaced by their places."""
    return Discrete(space.n) if isinstance(space, Choices) else space


def from_numbered(space: AnySpace, action: object) -> Any:
    """The action of `space` that one of `numbered(space)` stands for."""
    if not isinstance(space, Choices):
        return action
    if not contains(numbered(space), action):
        raise UsageError(f"The actions {space} are numbered 0 to {space.n - 1}, got {action!r}.")
    return space[int(np.asarray(action))]


def cast(space: AnySpace, value: object, dtype: DTypeLike | None = None) -> np.ndarray:
    """A copy of `value` as an array of the space's dtype, or of `dtype`.

    A number that the dtype can't hold, such as a fraction among integers, is an error.
    """
    wanted, array = space.dtype if dtype is None else np.dtype(dtype), np.array(value)
    if wanted is None or array.dtype == wanted:
        return array
    if array.dtype.kind == "O":
        array = np.array(array.tolist())
    if array.dtype.kind == "c" and wanted.kind != "c":
        raise _does_not_fit(space, value, wanted)
    if wanted.kind not in "biuf" or array.dtype.kind not in "biuf":
        return np.array(value, wanted)
    with contextlib.suppress(FloatingPointError):
        with np.errstate(over="raise", invalid="raise", under="ignore"):
            result = array.astype(wanted)
        if wanted.kind == "f" or (result == array).all():
            return result
    raise _does_not_fit(space, value, wanted)


def _does_not_fit(space: AnySpace, value: object, dtype: np.dtype[Any]) -> UsageError:
    return UsageError(
        f"{reprlib.repr(value)} holds a number that does not fit {dtype}, in which values of "
        f"{space} are kept. Round, scale or clip it, or give the space a wider dtype."
    )


def parts(space: Composite, value: object) -> list[tuple[AnySpace, Any]]:
    """Each part of a composite space, with that part of a member or of a batch of them."""
    if isinstance(space, Dict) and isinstance(value, Mapping):
        return [(part, value[key]) for key, part in space.spaces.items()]
    if isinstance(space, Tuple) and isinstance(value, Iterable):
        return list(zip(space.spaces, value, strict=False))
    raise UsageTypeError(f"{value!r} does not have the parts of {space}.")


def joined(space: Composite, values: Iterable[object]) -> Any:
    """The reverse of `parts`: a dict or a tuple, as `space` has them."""
    if isinstance(space, Dict):
        return dict(zip(space.spaces, values, strict=True))
    return tuple(values)


def map_parts(f: Callable[[AnySpace, Any], object], space: Composite, value: object) -> Any:
    """`f` of each pair that `parts` gives, in a dict or a tuple."""
    return joined(space, itertools.starmap(f, parts(space, value)))


def each_part(space: Composite, f: Callable[[AnySpace], object]) -> Any:
    """`f` of each part of a composite space, in a dict or a tuple."""
    return map_parts(lambda part, _: f(part), space, space.spaces)


def stack(space: AnySpace, values: Sequence[Any]) -> Any:
    """Copy members of `space` into arrays with a new first axis, nested as the space is."""
    if space.shape is not None:
        return cast(space, values)
    if isinstance(space, Dict):
        return {key: stack(part, [v[key] for v in values]) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(stack(part, [v[i] for v in values]) for i, part in enumerate(space.spaces))
    if isinstance(space, gym.Sequence | gym.Graph):
        values = [copy.deepcopy(value) for value in values]
    return np.fromiter(values, dtype=object, count=len(values))


def unstack(space: AnySpace, batch: object) -> list[Any]:
    """The members of `space` in a batch. A plain list of them passes through."""
    if isinstance(batch, list):
        return batch
    if type(batch) is np.ndarray and batch.ndim == 1 and space.shape is not None:
        return list(batch.tolist())
    if isinstance(space, Dict | Tuple):
        columns = [unstack(*part) for part in parts(space, batch)]
        return [joined(space, row) for row in zip(*columns, strict=True)]
    if not isinstance(batch, Iterable) or isinstance(batch, str):
        raise UsageTypeError(f"{batch!r} is no batch of {space}.")
    if isinstance(space, Choices):  # An array's rows are NumPy's strings and arrays, not members.
        return [space[space.index(row)] if row in space else row for row in batch]
    return list(batch)


def conform(space: AnySpace, value: object) -> Any:
    """A copy of a member of `space`, with the exact types that the space names."""
    if isinstance(space, Dict | Tuple):
        return map_parts(conform, space, value)
    if isinstance(space, Choices):
        return space[space.index(value)]
    if space.shape is None:
        return copy.deepcopy(value)
    array = cast(space, value)
    return array[()] if isinstance(space, Discrete) else array


def has_parts(space: Composite, value: object) -> bool:
    """Whether `value` has just the keys, or the length, of a composite space."""
    if isinstance(space, Dict):
        return isinstance(value, Mapping) and value.keys() == space.spaces.keys()
    return isinstance(value, tuple | list | np.ndarray) and len(value) == len(space.spaces)


def has_shape(space: AnySpace, value: object, *leading: int) -> bool:
    """Whether `value` is nested and shaped as `space` is, after the axes `leading`."""
    if (shape := space.shape) is not None:
        try:
            return np.asarray(value).shape == (*leading, *shape) and not isinstance(value, Mapping)
        except ValueError:  # A ragged list.
            return False
    if not isinstance(space, Dict | Tuple):
        return True
    return has_parts(space, value) and all(has_shape(*p, *leading) for p in parts(space, value))


def placeholder(space: AnySpace) -> Any:
    """A fixed member of `space`, for a slot that nobody will read."""
    if isinstance(space, Dict | Tuple):
        return each_part(space, placeholder)
    if isinstance(space, Box):
        return np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    if isinstance(space, Discrete | MultiDiscrete):
        return space.start
    if isinstance(space, Choices):
        return space[0]
    if isinstance(space, gym.Sequence):  # One item, so that an agent has something to pick.
        items = [placeholder(space.feature_space)]
        return stack(space.feature_space, items) if space.stack else tuple(items)
    return sample(space, np.random.default_rng(0))


def sample(space: AnySpace, rng: np.random.Generator) -> Any:
    """Sample from `space` with `rng`, leaving the space's own generator alone."""
    if isinstance(space, Discrete):
        return int(space.start) + int(rng.integers(space.n))
    if isinstance(space, Choices):
        return space[int(rng.integers(space.n))]
    if isinstance(space, Dict | Tuple):
        return each_part(space, lambda part: sample(part, rng))
    if space.shape is None:
        space = copy.deepcopy(space)
        space.seed(int(rng.integers(2**31)))
    else:
        space = copy.copy(space)
        space._np_random = rng
    return space.sample()


def contains(space: AnySpace, value: object) -> bool:
    """`value in space`, but for any width of integer or float, and a float's rounding error."""
    if type(space) is Discrete and (type(value) is int or type(value) is np.int64):
        return 0 <= int(value) - int(space.start) < int(space.n)  # Gymnasium's takes 10x as long.
    if isinstance(space, Dict | Tuple):
        return has_parts(space, value) and all(contains(*part) for part in parts(space, value))
    try:
        if isinstance(space, gym.Sequence):
            items: Any = unstack(space.feature_space, value) if space.stack else value
            is_listed = isinstance(items, tuple | list)
            return is_listed and all(contains(space.feature_space, item) for item in items)
        if not isinstance(space, Box):
            as_array = isinstance(value, tuple) and space.shape is not None
            if space.contains(np.array(value) if as_array else value):
                return True
            if not isinstance(space, Discrete | MultiDiscrete):
                return False
            array = np.asarray(value)  # Gymnasium refuses an int64 where the space has int32.
            narrow = array.astype(space.dtype) if array.dtype.kind in "iu" else None
            return narrow is not None and bool((narrow == array).all() and narrow in space)
        array = np.asarray(value)
        kinds = "fiub" if space.low.dtype.kind == "f" else "iub"
        if array.shape != space.shape or array.dtype.kind not in kinds:
            return False
        if ((array >= space.low) & (array <= space.high)).all():
            return True
        return bool(np.allclose(array, np.clip(array, space.low, space.high), 1e-6, 1e-7))
    except (TypeError, ValueError, OverflowError, KeyError):
        return False


def bounds(space: AnySpace) -> list[Any]:
    """The lowest and the highest member of a space of numbers. For any other space, nothing."""
    if isinstance(space, Box):
        return [space.low, space.high]
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        return [space.start, space.start + (sizes - 1)]
    return [0, 1] if isinstance(space, MultiBinary) else []


def is_subset(inner: AnySpace, outer: AnySpace) -> bool:
    """Whether every member of `inner` is in `outer`."""
    for kind in (Box, Discrete, MultiDiscrete):
        if isinstance(inner, kind) and isinstance(outer, kind):
            return all(contains(outer, end) for end in bounds(inner))
    if isinstance(inner, Dict | Tuple) and isinstance(outer, Dict | Tuple):
        alike = has_parts(inner, outer.spaces)
        return alike and all(is_subset(*part) for part in parts(inner, outer.spaces))
    return inner == outer


def infer(value: object) -> AnySpace:
    """The widest space of values shaped like `value`."""
    if isinstance(value, Mapping):
        return Dict([(key, infer(part)) for key, part in value.items()])
    if isinstance(value, tuple):
        return Tuple(map(infer, value))
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list.
        assert isinstance(value, Iterable)
        return Tuple(map(infer, value))
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape, np.uint8)
    if array.dtype.kind not in "fiub":
        raise UsageTypeError(f"Can't infer a space for {value!r}; pass state_space=.")
    return Box(-np.inf, np.inf, array.shape, np.float64 if array.dtype == float else np.float32)


def layout(space: AnySpace) -> Any:
    """What a network depends on: a space's kinds and shapes, but not a Box's bounds."""
    if isinstance(space, Dict | Tuple):
        return each_part(space, layout)
    if isinstance(space, gym.Sequence):
        return [layout(space.feature_space), space.stack]
    if isinstance(space, gym.Graph):
        return [layout(space.node_space), space.edge_space and layout(space.edge_space)]
    return space.shape if isinstance(space, Box) else space


def to_json(space: AnySpace) -> dict[str, Any]:
    """A space as JSON."""
    described: dict[str, Any] = {"dtype": str(space.dtype)}
    match space:
        case Dict():
            keyed = [[literals.to_json(key), to_json(part)] for key, part in space.spaces.items()]
            return {"type": "Dict", "parts": keyed}
        case Tuple() | gym.OneOf():
            kind = "Tuple" if isinstance(space, Tuple) else "OneOf"
            return {"type": kind, "parts": [to_json(part) for part in space.spaces]}
        case Discrete():
            usual = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
            return usual if space.dtype == np.int64 else usual | described
        case MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case MultiDiscrete():
            sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **sizes, **described}
        case Box():
            bounds = {"low": _compact(space.low), "high": _compact(space.high)}
            if space.low.dtype.kind == "i" and not space.is_bounded():  # No integer is infinite.
                described["bounded"] = _compact(space.bounded_below), _compact(space.bounded_above)
            return {"type": "Box", "shape": space.shape, **bounds, **described}
        case Choices(members=range() as span):
            return {"type": "Choices", "range": [span.start, span.stop, span.step]}
        case Choices():
            return {"type": "Choices", "members": [*map(literals.to_json, space)]}
        case gym.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": "".join(space.character_list)}
        case gym.Sequence():
            return {"type": "Sequence", "of": to_json(space.feature_space), "stack": space.stack}
        case gym.Graph():
            edges = None if space.edge_space is None else to_json(space.edge_space)
            return {"type": "Graph", "nodes": to_json(space.node_space), "edges": edges}
    raise UsageError(
        f"Can't save the space {space}, as {type(space).__name__} is none of Gymnasium's own. "
        "Convert its values with StateTransformedEnv or ActionTransformedEnv."
    )


def _compact(bound: np.ndarray) -> Any:
    if not bound.size:
        return 0
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def from_json(data: Mapping[str, Any]) -> AnySpace:
    """The space that `to_json` described."""
    try:
        return _from_json(data)
    except UsageError:
        raise
    except (*MISREADINGS, AssertionError) as error:
        raise UsageError(
            f"The saved space {reprlib.repr(data)} can't be read ({error!r}). The file is damaged "
            "or from a later version: use another copy, or upgrade rlcore and gymnasium."
        ) from error


def _from_json(data: Mapping[str, Any]) -> AnySpace:
    match data["type"]:
        case "Dict":
            return Dict([(literals.from_json(key), from_json(part)) for key, part in data["parts"]])
        case "Tuple":
            return Tuple(map(from_json, data["parts"]))
        case "OneOf":
            return gym.OneOf(map(from_json, data["parts"]))
        case "Discrete":
            unusual = {"dtype": data["dtype"]} if "dtype" in data else {}
            return Discrete(data["n"], start=data["start"], **unusual)
        case "MultiBinary":
            return MultiBinary(data["n"])
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "Box":
            shape, dtype = tuple(data["shape"]), data["dtype"]
            limits.within("The size of a saved Box", math.prod(map(int, shape)), limits.SPACE_SIZE)
            low, high = (np.full(shape, data[end], dtype) for end in ("low", "high"))
            box = Box(low, high, shape, dtype)
            if "bounded" in data:
                box.bounded_below, box.bounded_above = (np.full(shape, b) for b in data["bounded"])
            return box
        case "Choices" if "range" in data:
            return Choices(range(*data["range"]))
        case "Choices":
            return Choices([*map(literals.from_json, data["members"])])
        case "Text":
            shortest, charset = data["min_length"], data["charset"]
            return gym.Text(data["max_length"], min_length=shortest, charset=charset)
        case "Sequence":
            return gym.Sequence(from_json(data["of"]), stack=data["stack"])
        case "Graph":
            edges = None if data["edges"] is None else from_json(data["edges"])
            return gym.Graph(from_json(data["nodes"]), edges)
    raise KeyError(data["type"])

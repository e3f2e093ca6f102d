"""`Spaces`, which an agent is built for, and how their members become batches of arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import masks, spaces
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.queries import agent_spaces
from rlcore.envs.spaces import AnySpace, Choices

_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)
_PLAIN = Box, Discrete, MultiDiscrete, MultiBinary
SETS = Sequence, Graph
"""The spaces whose members differ in size. See `entry_tree` for how a batch of them is held."""
_NO_FEATURES, _LINK = Box(0, 1, (0,)), Box(0, 2**62, (2,), np.int64)
Images = bool | Literal["large"] | None
"""The values of the setting `images`."""


@dataclasses.dataclass(frozen=True)
class Spaces:
    """The state and action space that an agent is built for.

    Attributes:
        action: A list, tuple or range stands for those actions.
        players: The game's players, for an agent that plays them as a team.
        select_from: The key of the `Sequence` whose item `i` action `i` picks, if there is one.
    """

    state: AnySpace
    action: AnySpace
    players: tuple[Any, ...] = ()
    select_from: str | None = dataclasses.field(default=None, repr=False, compare=False)
    _unsaved = ("select_from",)  # It is a setting of the agent.

    def __post_init__(self) -> None:
        object.__setattr__(self, "action", spaces.as_space(self.action))

    @staticmethod
    def of(source: SpacesLike) -> Spaces:
        """The spaces of an env, or of anything else with a `spaces` attribute of this type."""
        if isinstance(source, Spaces):
            return source
        if hasattr(type(source), "spaces") or "spaces" in getattr(source, "__dict__", ()):
            if isinstance(own := source.spaces, Spaces):  # type: ignore[union-attr]
                return own
        found = Spaces(*agent_spaces(as_env(source)))  # type: ignore[arg-type]
        for leaf in trees.leaves((space_tree(found.state), space_tree(found.action))):
            if isinstance(leaf, Box) and leaf.low.dtype.itemsize > 4 and leaf.low.dtype.kind == "f":
                if problem := too_fine_for_float32(f"the space {leaf}", leaf.low, leaf.high):
                    raise UsageError(problem)
        return found

    def require_fit(self, other: Spaces, whose: str) -> None:
        """Refuse spaces that an agent built for these can't work in."""
        states_fit = _untyped(spaces.layout(self.state)) == _untyped(spaces.layout(other.state))
        if not states_fit or _untyped(self.action) != _untyped(other.action):
            kind = "action" if states_fit else "state"
            mine, theirs = getattr(self, kind), getattr(other, kind)
            raise UsageError(
                f"The agent was built for the {kind} space {mine}, but {whose} has {theirs}. Build "
                "the agent from the env that it runs on, wrappers included."
            )

    def to_json(self) -> dict[str, Any]:
        """These spaces as JSON."""
        state, action = spaces.to_json(self.state), spaces.to_json(self.action)
        return {"state": state, "action": action, "players": list(self.players)}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Spaces:
        """The spaces that `to_json` described."""
        players = tuple(tuple(p) if isinstance(p, list) else p for p in data["players"])
        return Spaces(spaces.from_json(data["state"]), spaces.from_json(data["action"]), players)

    @functools.cached_property
    def has_sets(self) -> bool:
        """Whether a `Sequence` or a `Graph` is part of the state, so that its size changes."""
        return any(isinstance(leaf, SETS) for leaf in trees.leaves(space_tree(self.state)))

    def restrict(self, observations: Any, mask: np.ndarray | None) -> Any:
        """A batch's masks, without the actions that `select_from` has no item for."""
        if self.select_from is None:
            return mask
        counts = np.fromiter(map(count_of, observations[self.select_from]), int)
        if counts.max(initial=0) > self.n_actions:
            raise UsageError(
                f"{self.select_from!r} has {counts.max()} items, and the actions {self.action} can "
                f"pick only among {self.n_actions}. Give the env a larger action space."
            )
        has_item = np.arange(self.n_actions) < counts[:, None]
        return has_item if mask is None else has_item & mask

    @functools.cached_property
    def sizes(self) -> list[int]:
        """How many choices each part of a discrete action has; empty for continuous actions."""
        return masks.part_sizes(self.action)

    @functools.cached_property
    def parts(self) -> list[Spaces]:
        """The spaces of each part of a MultiBinary, Tuple or Dict action; empty for other actions.

        Such an action is encoded as its discrete choices, and then its continuous dimensions.
        """
        if not masks.is_mixed(self.action):
            return []
        return [Spaces(self.state, _bits_as_choices(x)) for x, _ in masks.leaves_of(self.action)]

    @property
    def n_actions(self) -> int:
        """The number of discrete choices over all parts, and of continuous dimensions."""
        if self.parts:
            return sum(part.n_actions for part in self.parts)
        return sum(self.sizes) or int(np.prod(self.action.shape or ()))

    @functools.cached_property
    def action_dtype(self) -> np.dtype[Any]:
        """The dtype in which actions are kept."""
        return np.dtype(object) if isinstance(self.action, Choices) else stored_dtype(self.action)

    @functools.cached_property
    def _start(self) -> int:
        return int(getattr(self.action, "start", 0))

    @functools.cached_property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """What maps [-1, 1] to a Box action's bounds. An unbounded dimension is left as it is."""
        assert isinstance(self.action, Box)
        low, high = self.action.low.ravel().astype(float), self.action.high.ravel().astype(float)
        bounded = (high < 1e30) & (low > -1e30)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        return (high + low) / 2, np.where(high > low, (high - low) / 2, 1.0)

    def encode(self, actions: Any) -> np.ndarray:
        """A batch of the env's actions as indices from 0, or as flat vectors scaled to [-1, 1]."""
        space = self.action
        if self.parts:
            pairs = zip(self.parts, masks.leaves_of(space, actions), strict=True)
            ordered = sorted(pairs, key=lambda pair: not pair[0].sizes)
            return np.column_stack([p.encode(own) for p, (_, own) in ordered]).astype(np.float32)
        if type(space) is Choices:
            return space.encode(actions)
        if isinstance(space, Discrete):
            return np.asarray(spaces.cast(space, actions, _INT64) - self._start)
        flat = actions.reshape(len(actions), -1)
        if isinstance(space, MultiDiscrete):
            return np.asarray(spaces.cast(space, flat, _INT64) - space.start.ravel().astype(_INT64))
        centre, radius = self.centre_and_radius
        return np.asarray((flat - centre) / radius, np.float32)

    @functools.cached_property
    def columns(self) -> list[slice]:
        """Where each of `parts` stands in an encoded action."""
        found, start = {}, 0
        for index, part in sorted(enumerate(self.parts), key=lambda pair: not pair[1].sizes):
            found[index] = slice(start, start := start + (len(part.sizes) or part.n_actions))
        return [found[index] for index in range(len(found))]

    def _decode_parts(self, encoded: np.ndarray, clip: bool) -> Any:
        def decoded(part: Spaces, columns: slice) -> Any:
            own = encoded[:, columns]
            own = own.astype(_INT64).reshape(-1, *part.action.shape or ()) if part.sizes else own
            return part.decode(own, clip)

        leaves = map(decoded, self.parts, self.columns)
        return trees.tree_map(lambda _: next(leaves), space_tree(self.action))

    def decode(self, encoded: np.ndarray, clip: bool = True) -> np.ndarray:
        """The reverse of `encode`. Tuple and Dict actions come as tuples and dicts of arrays."""
        space: Any = self.action
        if self.parts:
            return self._decode_parts(encoded, clip)  # type: ignore[no-any-return]
        if type(space) is Choices:
            return space.decode(encoded)
        if isinstance(space, Discrete):
            actions = encoded + self._start if self._start else encoded
            return actions if actions.dtype is space.dtype else spaces.cast(space, actions)
        if isinstance(space, MultiDiscrete):
            return spaces.cast(space, encoded.reshape(-1, *space.shape) + space.start)
        centre, radius = self.centre_and_radius
        actions = (encoded * radius + centre).reshape(-1, *space.shape)
        if space.dtype.kind != "f":  # A cast would round towards 0, and wrap round at the ends.
            actions, clip = np.rint(actions), True
        if clip:
            actions = np.minimum(np.maximum(actions, space.low), space.high)
        return np.asarray(actions, space.dtype)


def _bits_as_choices(space: AnySpace) -> AnySpace:
    is_bits = isinstance(space, MultiBinary)
    return MultiDiscrete(np.full(space.shape or (), 2), np.int8) if is_bits else space


def _untyped(tree: object) -> object:
    """The spaces without the dtypes of the Discrete ones, which no agent depends on."""
    return trees.tree_map(lambda s: (s.n, s.start, "") if type(s) is Discrete else s, tree)


def too_fine_for_float32(what: str, low: np.ndarray, high: np.ndarray) -> str | None:
    """Describe a range so narrow, for its size, that float32 has under 100 values in it."""
    with np.errstate(all="ignore"):
        low, high = np.ravel(low).astype(float), np.ravel(high).astype(float)
        size, width = np.maximum(abs(low), abs(high)), high - low
        is_coarse = (width > 1e-12 * size) & (width < 100 * np.spacing(size.astype(np.float32)))
    if not is_coarse.any():
        return None
    at = is_coarse.argmax()
    return (
        f"Entry {at} of {what} runs from {low[at]:.15g} to {high[at]:.15g}. Agents keep floats as "
        "float32, which can hardly tell such values apart. Subtract an offset first."
    )


class HasSpaces(Protocol):
    """A dataset, a learner or a policy."""

    @property
    def spaces(self) -> Spaces: ...


SpacesLike = EnvLike | Spaces | HasSpaces
"""What an agent or a store is built from."""


def stored_dtype(space: AnySpace) -> np.dtype[Any]:
    """The dtype in which members of a plain space are kept. Networks need no more than float32."""
    if not isinstance(space, _PLAIN):
        raise UsageTypeError(
            f"The space {space} is not supported here: use Box, Discrete, MultiDiscrete, "
            "MultiBinary, or a Tuple or Dict of them. StateTransformedEnv can convert observations."
        )
    assert space.dtype is not None
    return _FLOAT32 if space.dtype.kind == "f" else space.dtype


def space_tree(space: AnySpace) -> Any:
    """The plain spaces within `space`, nested in dicts and tuples as its members are.

    A list of members counts as the Discrete space of their positions. A set or a graph is a leaf.
    """
    if isinstance(space, Dict):
        return {key: space_tree(part) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(map(space_tree, space.spaces))
    return spaces.numbered(space)


def entry_tree(space: AnySpace) -> Any:
    """The plain spaces of one entry in a batch of sets or of graphs, which is an object array.

    A set's entry is a batch of its items. A graph's is a batch of its nodes, of its edges and of
    their links.
    """
    if isinstance(space, Graph):
        edges = _NO_FEATURES if space.edge_space is None else space.edge_space
        return space_tree(space.node_space), space_tree(edges), _LINK
    assert isinstance(space, Sequence)
    return space_tree(space.feature_space)


def count_of(batch: object) -> int:
    """The number of rows in a batch, such as the items in a set's entry."""
    return len(next(trees.leaves(batch)))


def _entry(space: AnySpace, value: Any) -> Any:
    """One set or graph as a batch holds it."""
    if isinstance(space, Sequence):
        return _items(space.feature_space, value, space.stack or isinstance(value, Mapping))
    assert isinstance(space, Graph)
    nodes, edges, links = value
    nodes = _items(space.node_space, nodes, True)
    links = _items(_LINK, () if links is None else links, True)
    if space.edge_space is None:
        edges = np.zeros((len(links), 0), np.float32)
    else:
        edges = _items(space.edge_space, () if edges is None else edges, edges is not None)
    if count_of(edges) != len(links) or ((links < 0) | (links >= count_of(nodes))).any():
        raise _misfit(space, value)
    return nodes, edges, links


def _items(space: AnySpace, items: Any, is_stacked: bool) -> Any:
    """Members of `space` as a batch, from a sequence of them or from their stacked parts."""
    if not isinstance(space, Dict | Tuple):
        if len(items):
            return as_rows(space, items, True)
        return np.zeros((0, *(space.shape or ())), stored_dtype(spaces.numbered(space)))
    keys: Any = space.spaces if isinstance(space, Dict) else range(len(space))
    columns = {key: items[key] if is_stacked else [item[key] for item in items] for key in keys}
    parts = [_items(space[key], column, is_stacked) for key, column in columns.items()]
    if len(set(map(count_of, parts))) > 1:
        raise _misfit(space, items)
    return spaces.joined(space, parts)


def as_rows(space: AnySpace, value: object, rows: bool) -> Any:
    """Copy an observation into arrays with a batch axis. With `rows`, it already has that axis."""
    if type(value) is np.ndarray and value.dtype is space.dtype is _FLOAT32:
        array = value.copy()  # The usual case, first: asking a space for its class is slow.
    elif isinstance(space, Dict):
        if not isinstance(value, Mapping) or not space.spaces.keys() <= value.keys():
            raise _misfit(space, value)
        return {key: as_rows(part, value[key], rows) for key, part in space.spaces.items()}
    elif isinstance(space, Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space.spaces):
            raise _misfit(space, value)
        return tuple(as_rows(s, item, rows) for s, item in zip(space.spaces, value, strict=True))
    elif type(space) is Choices:
        return space.encode(value if rows else [value])  # type: ignore[arg-type]
    elif isinstance(space, SETS):
        try:
            each: Any = value if rows else [value]
            return np.fromiter([_entry(space, one) for one in each], object, len(each))
        except (TypeError, ValueError, LookupError) as error:
            raise _misfit(space, value) from error
    else:
        try:
            array = spaces.cast(space, value, stored_dtype(space))
        except UsageError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise _misfit(space, value) from error
    if not rows:
        array = array[None]
    if array.shape[1:] != space.shape or not array.ndim:
        raise _misfit(space, value)
    if type(space) is Discrete:
        listed, start = array.tolist(), int(space.start)
        if listed and (min(listed) < start or max(listed) >= start + int(space.n)):
            raise _misfit(space, value)
    elif type(space) is MultiDiscrete and outside(array, space).any():
        raise _misfit(space, value)
    return array


def action_rows(space: AnySpace, actions: Any, rows: bool) -> np.ndarray:
    """Copy an action into an array with a batch axis. With `rows`, it already has that axis."""
    if type(actions) is int and type(space) is Discrete and space.dtype is _INT64:
        return np.array([actions])  # The usual case comes first, as this runs at every step.
    if space.shape is None and isinstance(space, Dict | Tuple):
        if rows and isinstance(actions, list):
            actions = spaces.stack(space, actions)
        pairs = spaces.parts(space, actions)
        return spaces.joined(space, [action_rows(part, own, rows) for part, own in pairs])  # type: ignore[no-any-return]
    if type(space) is Choices:
        return space.decode(space.encode(spaces.unstack(space, actions) if rows else [actions]))
    return spaces.cast(space, actions if rows else [actions], stored_dtype(space))


def outside(array: np.ndarray, space: AnySpace) -> np.ndarray:
    """Which values are not in a plain space, allowing for a float's rounding."""
    if isinstance(space, Discrete | MultiDiscrete):
        count = space.n if isinstance(space, Discrete) else space.nvec
        ends: tuple[Any, Any] = space.start, space.start + (count - 1)
    else:
        ends = (space.low, space.high) if isinstance(space, Box) else (0, 1)
    if stored_dtype(space).kind == "f":
        low, high = (np.asarray(end, float) for end in ends)
        ends = low - 1e-6 * (1 + abs(low)), high + 1e-6 * (1 + abs(high))
    elif array.dtype.kind == "f":
        array = np.where(array == np.round(array), array, np.nan)
    return np.asarray(~((array >= ends[0]) & (array <= ends[1])))


def has_rows(space: AnySpace, value: Any) -> bool:
    """Whether `value` is a batch of observations and not a single one."""
    if type(space) is Choices:
        return isinstance(value, list | np.ndarray) and value not in space
    if isinstance(space, SETS):
        with contextlib.suppress(UsageError):
            as_rows(space, value, False)
            return getattr(value, "dtype", None) == np.dtype(object)
        return True
    try:
        if isinstance(space, Dict | Tuple):
            first: Any = next(iter(space.spaces)) if isinstance(space, Dict) else 0
            return has_rows(space[first], value[first])
        return np.ndim(value) > len(space.shape or ())
    except (KeyError, IndexError, TypeError, ValueError):
        raise _misfit(space, value) from None


def _misfit(space: AnySpace, value: Any) -> UsageError:
    is_large = isinstance(value, np.ndarray) and value.size > 8
    shown = f"of shape {value.shape}" if is_large else repr(value)
    return UsageError(
        f"The observation {shown} does not fit the state space {space}. If it came from an env, "
        "check_env(env) shows the fault."
    )


def image_layout(space: AnySpace, images: Images = None) -> str | None:
    """The axes of an image space, such as "hwc", or "khwc" for a stack of frames; else None.

    Args:
        images: Whether a grid of any size is an image, or none is. Otherwise its size decides.
    """
    images = None if images == "large" else images
    if images is False or not isinstance(space, Box | MultiBinary if images else Box):
        return None
    shape = space.shape or ()
    if len(shape) == 2:
        return "hw" if images or (space.dtype == np.uint8 and min(shape) >= 16) else None
    if len(shape) not in (3, 4):
        return None
    is_deep_board = images and shape[-3] == shape[-2]
    layout = "k" * (len(shape) - 3) + ("hwc" if shape[-1] <= shape[-3] or is_deep_board else "chw")
    side = min(shape[layout.index("h")], shape[layout.index("w")])
    return layout if images or side >= 8 else None

"""`ReplayBuffer`: the one store of transitions. Samplers read it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from rlcore._base import checks, trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved, Stateful
from rlcore.data.batch import BLANKS, Batch
from rlcore.data.frame_store import FrameColumn, Frames, SetColumn
from rlcore.data.links import Links
from rlcore.data.memory import require_memory
from rlcore.data.signature import SETS, Spaces, SpacesLike, image_layout, space_tree, stored_dtype
from rlcore.envs.spaces import AnySpace, Choices, cast, numbered

_SPACES: dict[str, AnySpace] = {"rewards": Box(-np.inf, np.inf, ())}
_SPACES |= dict.fromkeys(("terminated", "truncated", "masks", "next_masks"), MultiBinary(1))
_OTHER_BYTES = 64
"""About what a row of a batch takes besides its observations."""


@stored(extra=["added", "rows", "latest", "frames"])
class ReplayBuffer(Stateful):
    """A ring of the latest `capacity` transitions, in the env's units.

    Each row links to the one that continues its episode, so lanes and players may interleave
    freely. Images keep their dtype, and each distinct frame is stored once. So is each set
    or graph, in the room that its own items need.

    Args:
        env: An env, or its `Spaces`.
        capacity: How many transitions to keep. One that would not fit in memory is refused.

    Attributes:
        added: How many transitions have ever been added.
        followers: For each row, the row that continues its episode, or -1.
    """

    def __init__(self, env: SpacesLike, capacity: int) -> None:
        self.spaces = Spaces.of(env)
        self.capacity = checks.count("The buffer's size", capacity)
        tree, action = space_tree(self.spaces.state), numbered(self.spaces.action)
        row = sum(map(_bytes_per_row, trees.leaves(tree))) + 8 * math.prod(action.shape or ()) + 14
        what = f"A replay buffer of {self.capacity:,} transitions"
        require_memory(row * self.capacity, what, "Lower buffer_size, or shrink the observations.")
        self.added = 0
        self.followers = np.zeros(self.capacity, np.int64)
        self._frames, self._origin = Frames(), object()
        self._open = Links()  # It numbers rows from the first ever added, not by their place.
        self._columns: dict[str, Any] = {
            "observations": trees.tree_map(self._column, tree),
            "actions": np.zeros((self.capacity, *(action.shape or ())), stored_dtype(action)),
            "rewards": np.zeros(self.capacity, np.float32),
            "next_observations": trees.tree_map(self._column, tree),
            "terminated": np.zeros(self.capacity, bool),
            "truncated": np.zeros(self.capacity, bool),
        }
        is_plain = type(self._columns["observations"]) is np.ndarray
        self._plain_form = is_plain and _form(Batch(**self._columns)[:1])

    def _column(self, space: AnySpace) -> np.ndarray | FrameColumn:
        if isinstance(space, SETS):
            return SetColumn(self._frames, self.capacity, space)
        shape, dtype = space.shape or (), stored_dtype(space)
        if (layout := image_layout(space)) is None:
            return np.zeros((self.capacity, *shape), dtype)
        depth = 1 if layout.startswith("h") else shape[0]
        return FrameColumn(self._frames, self.capacity, shape, dtype, depth)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def __getitem__(self, rows: slice | np.ndarray | Sequence[int]) -> Batch:
        """Some rows, by a slice or an array of indices. Row `i % capacity` holds the i-th added."""
        size = len(self)
        rows = np.arange(*rows.indices(size)) if isinstance(rows, slice) else np.asarray(rows)
        if rows.dtype == bool or np.count_nonzero((rows < 0) | (rows >= size)):
            rows = np.arange(size)[rows]  # This counts from the last filled row, or raises.
        return Batch(**{name: self.column(name, rows) for name in self._columns}, indices=rows)

    def column(self, name: str, rows: np.ndarray) -> Any:
        """One field of some rows; None for masks that the env does not have."""
        column = self._columns.get(name)
        if type(column) is not np.ndarray:
            return trees.take(column, rows)
        if name == "actions" and type(self.spaces.action) is Choices:
            return self.spaces.decode(column.take(rows))
        return column.take(rows, axis=0)

    def add(self, batch: Batch, streams: Sequence[Hashable] | None = None) -> None:
        """Add transitions. Rows with the same entry in `streams` follow each other in time.

        By default all rows are one stream. An episode's end breaks the link.
        """
        if type(self.spaces.action) is Choices:  # An index takes less room than a member.
            batch = dataclasses.replace(batch, actions=self.spaces.encode(batch.actions))
        size = len(batch.rewards)
        if len(streams := [None] * size if streams is None else streams) != size:
            raise UsageError(f"Got {len(streams)} streams for {size} transitions; give one each.")
        if _form(batch) == self._plain_form and abs(batch.rewards[0]) < 3e38:
            self._add_plain_row(batch, streams[0])
        else:
            self._add_rows(batch, streams)

    def _add_plain_row(self, batch: Batch, stream: Hashable) -> None:
        """Add one row that needs no cast and no check. It saves 4% of DQN on CartPole."""
        columns, row = self._columns, self.added % self.capacity
        columns["observations"][row] = batch.observations[0]
        columns["next_observations"][row] = batch.next_observations[0]
        columns["actions"][row], columns["rewards"][row] = batch.actions[0], batch.rewards[0]
        columns["terminated"][row] = terminated = batch.terminated[0]
        columns["truncated"][row] = truncated = batch.truncated[0]
        self.followers[row] = -1
        previous = self._open.link_one(stream, -1 if terminated or truncated else self.added)
        self.added += 1
        if previous >= 0 and previous >= self.added - self.capacity:
            self.followers[previous % self.capacity] = row

    def _add_rows(self, batch: Batch, streams: Sequence[Hashable]) -> None:
        size, first, columns = len(streams), self.added % self.capacity, self._columns
        if batch.notes is not None:
            self._fit_notes(batch.notes, size)
        if "masks" not in columns and (batch.masks is not None or batch.next_masks is not None):
            self._add_masks()
        # All is checked before any is written, so that a refusal leaves no row half changed.
        values = {n: self._fitted(n, part, getattr(batch, n), size) for n, part in columns.items()}
        if first + size > self.capacity:  # The rows go round the end of the ring.
            edges = [0, *range(self.capacity - first, size, self.capacity), size]
            for part in map(slice, edges, edges[1:]):
                self._add_rows(Batch(**values)[part], [*streams[part]])
            return
        rows = slice(first, first + size)
        for name, column in columns.items():
            if type(column) is np.ndarray:
                column[rows] = values[name]
            else:
                trees.tree_map(lambda part, new: part.__setitem__(rows, new), column, values[name])
        self.followers[rows] = -1
        ended = values["terminated"] | values["truncated"]
        previous = np.asarray(self._open.link(streams, self.added, ended), np.int64)
        self.added += size
        (linked,) = (previous >= max(self.added - self.capacity, 0)).nonzero()
        self.followers[previous[linked] % self.capacity] = first + linked

    def _fitted(self, name: str, column: object, value: object, size: int) -> Any:
        """Check `value` as `size` rows of `column`. An assignment would cast and broadcast it."""
        if not isinstance(column, np.ndarray | FrameColumn):
            parts = trees.tree_map(lambda _: None, column) if value is None else value
            return trees.tree_map(functools.partial(self._fitted, name, size=size), column, parts)
        shape = (size, *column.shape[1:])
        if value is None:
            if name not in BLANKS:
                raise UsageError(f"The batch has no {name}. Give it a row for each reward.")
            return np.full(shape, BLANKS[name], column.dtype)
        if name == "notes":
            value = np.asarray(value)
        elif isinstance(column, SetColumn):
            value = column.fitted(value)
        elif type(value) is not np.ndarray or value.dtype is not column.dtype:
            space = self.spaces.state if name.endswith("observations") else self.spaces.action
            value = cast(_SPACES.get(name, space), value, column.dtype)
        if value.shape == shape:
            return value
        if value.squeeze().shape != tuple(n for n in shape if n != 1):
            raise UsageError(f"The batch's {name} have the shape {value.shape}, but need {shape}.")
        return value.reshape(shape)

    def _fit_notes(self, notes: Any, size: int) -> None:
        """Make columns for a learner's notes, or widen them so that no value is cut."""
        if not isinstance(notes, dict) or not all(
            isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and x.shape[:1] == (size,)
            for x in trees.leaves(notes)
        ):
            raise UsageError(
                "For replay, note must return a dict of arrays of numbers, with a row for each "
                "lane. Keep anything else in an attribute of the learner."
            )
        if (old := self._columns.get("notes")) is None:
            old = self._new_columns("notes", notes)
        shapes = [trees.tree_map(lambda x: x.shape[1:], each) for each in (old, notes)]
        if shapes[0] != shapes[1]:
            raise UsageError("For replay, note must return the same keys and shapes at every step.")
        self._columns["notes"] = trees.tree_map(_widened, old, notes)

    def _add_masks(self) -> None:
        names, row = ("masks", "next_masks"), np.ones((1, self.spaces.n_actions), bool)
        self._columns |= self._new_columns("masks", dict.fromkeys(names, row))
        for name in names:
            self._columns[name][: len(self)] = True

    def _new_columns(self, name: str, like: Any) -> Any:
        """Make columns of zeros for rows like these, which are then no longer plain."""
        needed = self.capacity * sum(leaf[:1].nbytes for leaf in trees.leaves(like))
        require_memory(needed, f"The {name} of {self.capacity:,} transitions", "Lower buffer_size.")
        self._plain_form = False
        return trees.tree_map(lambda x: np.zeros((self.capacity, *x.shape[1:]), x.dtype), like)

    def cut(self, streams: Iterable[Hashable] | None = None) -> None:
        """Close the open episodes of some streams, or of all, as truncated."""
        for latest in self._open.close(streams):
            if latest >= max(self.added - self.capacity, 0):
                self._columns["truncated"][latest % self.capacity] = True

    def _arrays(self) -> Any:
        arrays = trees.tree_map(lambda column: getattr(column, "ids", column), self._columns)
        return arrays | {"followers": self.followers}

    def _state_to_save(self) -> dict[str, Any]:
        filled = trees.take(self._arrays(), slice(len(self)))
        latest, frames = list(self._open.latest().items()), self._frames
        return {"added": self.added, "rows": filled, "latest": latest, "frames": frames}

    def _load_state(self, saved: Saved) -> None:
        rows, added = saved.borrow("rows"), saved.take("added")
        size = len(rows["rewards"])
        if size != min(added, self.capacity):
            raise UsageError(
                f"The saved replay buffer holds {size:,} of {added:,} transitions, which "
                f"does not fit a buffer_size of {self.capacity:,}. Keep the size it had."
            )
        self._origin = object()
        for name in BLANKS:
            self._columns.pop(name, None)
        if "notes" in rows:
            self._fit_notes(rows["notes"], size)
        if "masks" in rows:
            self._add_masks()
        for column in trees.leaves(self._columns):
            if isinstance(column, FrameColumn):
                column.ids[size:] = -1
        trees.tree_map(lambda mine, saved: np.copyto(mine[:size], saved), self._arrays(), rows)
        self.added, self._open = added, Links(dict(saved.take("latest")))
        saved.take("frames", self._frames)

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,})"


def require_room_for_batch(space: AnySpace, rows: int, fix: str) -> None:
    """Refuse a batch whose observations, as a network's floats, would not fit in memory."""
    size = sum(math.prod(leaf.shape or ()) for leaf in trees.leaves(space_tree(space)))
    require_memory((8 * size + _OTHER_BYTES) * rows, f"A batch of {rows:,} transitions", fix)


def _widened(column: np.ndarray, new: np.ndarray) -> np.ndarray:
    return column.astype(np.promote_types(column.dtype, new.dtype), copy=False)


def _form(batch: Batch) -> tuple[object, ...] | None:
    """The dtypes and shapes of a batch of plain arrays with no masks or notes."""
    now, after, actions = batch.observations, batch.next_observations, batch.actions
    if batch.masks is not None or batch.next_masks is not None or batch.notes is not None:
        return None
    try:
        ends = batch.terminated.dtype, batch.truncated.dtype, batch.rewards.shape
        return now.dtype, now.shape, after.dtype, after.shape, actions.dtype, actions.shape, ends
    except AttributeError:
        return None


def origin_of(buffer: ReplayBuffer) -> object:
    """A token that stays the same for as long as the buffer's rows change by `add` alone."""
    return buffer._origin


def with_columns(buffer: ReplayBuffer, columns: Mapping[str, object]) -> ReplayBuffer:
    """The buffer as it is now, for reading, with some columns held elsewhere."""
    twin = object.__new__(ReplayBuffer)
    vars(twin).update(vars(buffer), _columns={**buffer._columns, **columns})
    return twin


def buffer_over(spaces: Spaces, columns: Mapping[str, Any]) -> ReplayBuffer:
    """A full, read-only buffer of `columns` themselves, which `add` would copy row by row."""
    buffer, ends = ReplayBuffer(spaces, 1), columns["terminated"] | columns["truncated"]
    buffer.capacity = buffer.added = len(ends)
    buffer.followers = np.where(ends, -1, np.arange(1, len(ends) + 1))
    given = {name: column for name, column in columns.items() if column is not None}
    if isinstance(spaces.action, Choices):
        given["actions"] = spaces.encode(given["actions"])
    buffer._columns = trees.tree_map(lambda array: np.broadcast_to(array, array.shape), given)
    return buffer


def _bytes_per_row(space: AnySpace) -> int:
    if isinstance(space, SETS):
        return 200  # Even an empty set takes this much.
    shape = space.shape or ()
    size: int = stored_dtype(space).itemsize * math.prod(shape)
    if (layout := image_layout(space)) is None:
        return 2 * size
    # Of a stack, each step brings one new frame. Three leading channels are taken to be colours.
    is_stack = layout[0] == "k" or (layout[0] == "c" and shape[0] != 3)
    return 200 + (size // shape[0] if is_stack else size)

"""`LaneBatch`: what all lanes show after a step, in NumPy arrays or torch tensors."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rlcore._base import trees
from rlcore._persist.values import is_tensor
from rlcore.envs import masks
from rlcore.envs.base import Player, Seat
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.devices import on_host, to_numpy, to_tensor
from rlcore.envs.vector.infos import mixed_infos

Outcome = tuple[Any, Any, Any]
"""The columns `reward`, `terminated` and `truncated`."""


@dataclasses.dataclass
class Columns:
    """What one player sees, with a row for each lane. The arrays are replaced, and never changed.

    Attributes:
        playing: Whether the player is in the game. For a single agent it is always true.
        legal: None if every action is legal, or else a mask for each lane. Where no mask covers
            the actions, it is an object array of legal sets, in which None stands for all actions.
    """

    state: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    playing: np.ndarray
    legal: Any
    info: Sequence[Any]

    def replace(self, **columns: object) -> Self:
        """These columns, with some of them replaced."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, **columns)
        return twin

    def has_tensors(self) -> bool:
        """Whether any column but the infos holds a torch tensor."""
        kinds = type(self.reward), type(self.terminated), type(self.truncated), type(self.playing)
        if kinds != (np.ndarray, np.ndarray, np.ndarray, np.ndarray):
            return True
        if type(self.state) is np.ndarray and self.legal is None:
            return False
        return any(map(is_tensor, (self.legal, *trees.leaves(self.state))))

    def rows(self, rows: slice | np.ndarray) -> Columns:
        """Only some of the rows."""
        info, legal = self.info, None if self.legal is None else self.legal[rows]
        info = info[rows] if isinstance(rows, slice) else [*map(info.__getitem__, rows.tolist())]
        outcome = self.reward[rows], self.terminated[rows], self.truncated[rows]
        return Columns(trees.take(self.state, rows), *outcome, self.playing[rows], legal, info)

    def with_rows(self, rows: list[int], new: Columns) -> Columns:
        """These columns, with `rows` replaced by all the rows of `new`."""
        places, info = np.array(rows), list(self.info)
        for row, own in zip(rows, new.info, strict=True):
            info[row] = own
        legal = self.legal if new.legal is None else _filled(self.legal, new.legal, len(info))
        if legal is not None:
            legal = with_rows(legal, places, _filled(new.legal, legal, len(rows)))
        return Columns(
            with_rows(self.state, places, new.state),
            with_rows(self.reward, places, new.reward),
            with_rows(self.terminated, places, new.terminated),
            with_rows(self.truncated, places, new.truncated),
            with_rows(self.playing, places, new.playing),
            legal,
            info,
        )

    def observe_only(self, lanes: np.ndarray, old: Columns, given: Columns | None = None) -> None:
        """Have the lanes that are not marked go on observing what they do in `old`.

        Any column that was taken from `given` does so already.
        """
        if given is None or self.state is not given.state:
            self.state = where(lanes, self.state, old.state)
        if self.legal is not old.legal and (given is None or self.legal is not given.legal):
            legal = _filled(self.legal, old.legal, len(lanes))
            self.legal = where(lanes, legal, _filled(old.legal, legal, len(lanes)))
        if given is None or self.info is not given.info:
            self.info = mixed_infos(lanes, self.info, old.info)

    def outcome_without(self, lanes: np.ndarray) -> Outcome:
        """The rewards and the flags, cleared in the marked lanes as a reset clears them."""
        columns = ~lanes, self.reward, self.terminated, self.truncated
        others, reward, terminated, truncated = aligned(*columns)
        return reward * others, terminated & others, truncated & others

    def truncating(self, lanes: np.ndarray) -> Self:
        """These columns with the episodes of the marked lanes cut off."""
        lanes, truncated, playing = aligned(lanes, self.truncated, self.playing)
        return self.replace(truncated=truncated | (lanes & playing), playing=playing & ~lanes)


class _HostColumns(Columns):
    """Columns of tensors as NumPy arrays. Each is copied from its device when it is first read."""

    def __init__(self, given: Columns) -> None:
        self._given, self.info = given, given.info

    def __getattr__(self, name: str) -> Any:
        if name not in Columns.__dataclass_fields__:
            raise AttributeError(name)
        if name in ("reward", "terminated", "truncated"):
            self.read_outcome([])
        else:
            self.__dict__[name] = on_host(getattr(self._given, name))
        return self.__dict__[name]

    def read_outcome(self, flags: Sequence[Any]) -> bool:
        """Fetch the rewards, the ends and some more flags in one copy. Say if any flag is set."""
        given, count = self._given, len(self._given.reward)
        parts = [given.reward, given.terminated, given.truncated, *flags]
        if tensors := [part for part in parts if is_tensor(part)]:
            whole = to_numpy(sys.modules["torch"].cat(aligned(*tensors)))
            rows = iter(whole[start:] for start in range(0, len(whole), count))
            parts = [next(rows) if is_tensor(part) else part for part in parts[: 3 + bool(flags)]]
        own = self.__dict__
        own.setdefault("reward", parts[0][:count].astype(float))
        own.setdefault("terminated", parts[1][:count].astype(bool))
        own.setdefault("truncated", parts[2][:count].astype(bool))
        return bool(flags) and bool(np.count_nonzero(parts[3]))


@dataclasses.dataclass(eq=False)
class LaneBatch:
    """What all lanes show at one moment. Each step and each reset makes a new one.

    Attributes:
        columns: Each player's columns, as the backend gave them. A single agent's key is None.
        global_states: The lanes' `global_state()`, if they have one.
        has_tensors: Whether `columns` holds tensors, so that NumPy must be read from `on_host`.
        turns: If players take turns, the index of each lane's player to move.
        since_move: If players take turns, what each was paid since its own move, by lane.
        is_whole: False while the states, masks and infos of waiting players are left blank.
    """

    columns: dict[Player, Columns]
    global_states: Any = None
    has_tensors: bool = False
    turns: Any = None
    since_move: Any = None
    is_whole: bool = True

    _unsaved = ("on_host", "is_over", "table", "of_movers", "moving_seats", "player_views")

    def replace(self, **fields: Any) -> LaneBatch:
        """This batch, with some of its fields replaced."""
        return LaneBatch(**(self.__getstate__() | fields))

    def truncating(self, lanes: np.ndarray) -> LaneBatch:
        """This batch with the episodes of the marked lanes cut off."""
        return self.replace(columns={p: own.truncating(lanes) for p, own in self.columns.items()})

    def unpaid(self, lanes: np.ndarray) -> LaneBatch:
        """This batch with no rewards in the marked lanes, which have sat a step out."""
        each = self.columns.items()
        columns = {p: own.replace(reward=np.where(lanes, 0.0, own.reward)) for p, own in each}
        batch = self.replace(columns=columns)
        if self.turns is not None:
            batch.since_move = self.since_move.copy()
            batch.since_move[lanes, self.turns[lanes]] = 0.0
        return batch

    def ending(self, lanes: np.ndarray, ends: dict[Player, Sequence[Any]]) -> LaneBatch:
        """This batch, with each player's new terminated and truncated flags in `lanes`.

        A truncation stays, since the run may have made it, and so does a player's leaving a game.
        """
        columns = {}
        for player, own in self.columns.items():
            old = own.terminated, own.truncated, own.playing
            marks, ended, cut, terminated, truncated, playing = aligned(lanes, *ends[player], *old)
            kept = terminated & ~marks if player is None else terminated
            ended, cut = kept | (marks & ended), truncated | (marks & cut)
            playing = playing if player is None else playing & ~(ended | cut)
            columns[player] = own.replace(terminated=ended, truncated=cut, playing=playing)
        return self.replace(columns=columns)

    def read_outcomes(self, flags: Sequence[Any]) -> bool:
        """Fetch the rewards and ends, together with some bool tensors. Say if any of those is set.

        Each read waits for the device, so the runner's checks share this one.
        """
        first = next(iter(self.on_host.values()))
        if isinstance(first, _HostColumns):
            return first.read_outcome(flags)
        return any(flag.any() for flag in flags)

    def has_read_states(self) -> bool:
        """Whether someone has asked for the states in NumPy."""
        return any("state" in vars(own) for own in self.on_host.values())

    def lacks_legal_sets(self) -> bool:
        """Whether a legal set may be missing. Some are spaces, which a saved state leaves out."""
        columns = (own.legal for own in self.columns.values())
        sets = (legal for legal in columns if type(legal) is np.ndarray and legal.dtype == object)
        return any(each is None for legal in sets for each in legal)

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @functools.cached_property
    def on_host(self) -> dict[Player, Columns]:
        """Each player's columns as NumPy arrays."""
        if not self.has_tensors:
            return self.columns
        return {player: _HostColumns(own) for player, own in self.columns.items()}

    @functools.cached_property
    def is_over(self) -> np.ndarray:
        """The lanes of a game in which nobody plays any more."""
        return ~functools.reduce(np.logical_or, [own.playing for own in self.on_host.values()])

    @functools.cached_property
    def table(self) -> Columns:
        """The columns of players with equal spaces as one, with a row for each seat, by lane."""
        first, *others = self.columns.values()
        places = np.arange(len(self.turns) * len(self.columns)).reshape(len(self.turns), -1)
        table = first.rows(places.ravel() // len(self.columns))
        for index, own in enumerate(others, 1):
            table = table.with_rows(places[:, index].tolist(), own)
        return table

    @functools.cached_property
    def of_movers(self) -> Columns:
        """Each lane as its player to move sees it."""
        count = len(self.columns)
        return self.table.rows(np.arange(0, len(self.turns) * count, count) + self.turns)

    @functools.cached_property
    def moving_seats(self) -> list[Seat]:
        """The seat that has the turn in each lane whose game goes on. The list is shared."""
        movers = enumerate(map(list(self.columns).__getitem__, self.turns.tolist()))
        return [*itertools.compress(movers, (~self.is_over).tolist())]

    @functools.cached_property
    def player_views(self) -> dict[Player, Columns]:
        """Where the players' views keep what they have worked out from this batch."""
        return {}


def aligned(*columns: Any) -> Sequence[Any]:
    """The columns as they are or, if one is a tensor, all as tensors on its device."""
    for column in columns:
        if type(column) is not np.ndarray and is_tensor(column):
            return [to_tensor(each, column.device) for each in columns]
    return columns


def where(lanes: np.ndarray, new: Any, old: Any) -> Any:
    """A batch with the rows of `new` in the marked lanes, and those of `old` in the others."""
    if isinstance(new, dict | tuple):
        return trees.tree_map(functools.partial(where, lanes), new, old)
    library = np
    if type(new) is not np.ndarray or type(old) is not np.ndarray:
        lanes, new, old = aligned(lanes, new, old)
        library = np if type(lanes) is np.ndarray else sys.modules["torch"]
    axes = max(getattr(new, "ndim", 1), getattr(old, "ndim", 1))
    return library.where(lanes if axes == 1 else lanes.reshape(-1, *[1] * (axes - 1)), new, old)


def with_rows(whole: Any, places: list[int] | np.ndarray, rows: Any) -> Any:
    """A copy of the batch `whole`, with `rows` at `places`."""
    if type(whole) is not np.ndarray:
        return trees.tree_map(lambda old, new: with_rows(old, places, new), whole, rows)
    whole = whole.copy() if whole.dtype == rows.dtype else whole.astype(np.result_type(whole, rows))
    whole[places] = rows
    return whole


def legal_column(space: AnySpace, rows: Sequence[Any]) -> np.ndarray | None:
    """Some lanes' masks or legal sets as `Columns` holds them. None stands for all of `space`."""
    if all(blanks := [row is None for row in rows]):
        return None
    if not (size := sum(masks.part_sizes(space))):
        return np.fromiter(rows, object, len(rows))
    if any(blanks):
        anything = np.ones(size, bool)
        rows = [anything if row is None else row for row in rows]
    return np.array(rows)


def all_legal(like: Any, n: int) -> np.ndarray:
    """A legal column of the same kind as `like`, for `n` lanes that allow every action."""
    return np.full(n, None) if like.ndim == 1 else np.ones((n, like.shape[1]), bool)


def _filled(legal: Any, like: Any, n: int) -> Any:
    return all_legal(like, n) if legal is None else legal

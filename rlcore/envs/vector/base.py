"""`VectorEnv`, which holds a batch and answers the queries from it, and a player's view of one."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeGuard

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore._persist.state import BorrowedGenerator, Saved
from rlcore.envs import base, masks
from rlcore.envs.base import AbstractEnv, ExperienceSource, Player, delegated, forwarding, query
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.backend import Backend, LaneSpaces
from rlcore.envs.vector.batch import Columns, LaneBatch
from rlcore.envs.vector.devices import on_host, to_numpy
from rlcore.envs.vector.lane_view import LaneView

Lanes = int | Sequence[int] | np.ndarray | None
"""Some lanes: an index, indices, a bool array, or None for all."""


class _ByLanes(abc.ABCMeta):
    """Makes `isinstance(env, VectorEnv)` true of whatever has lanes, as a wrapper may."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls is VectorEnv:
            return isinstance(instance, AbstractEnv) and instance._vector
        return super().__instancecheck__(instance)


def _each_player(method: Callable[[Any, Player], Any]) -> Callable[..., Any]:
    """Have a query that names no player answer with a dict, where players act at once."""

    @functools.wraps(method)
    def answer(self: VectorEnv, player: Player = None) -> Any:
        if player is None and self._multiplayer and not self._takes_turns:
            return {p: method(self, p) for p in self.active_players() or self.players()}
        return method(self, player)

    return answer


@stored(batch="_lane_batch", backend="_lane_backend", optional=["batch", "backend"])
class VectorEnv(AbstractEnv, metaclass=_ByLanes):
    """`n` envs behind the methods of one. Values have a leading axis of lanes; spaces don't.

    Build one with `make_vec`, with `as_env` from a Gymnasium vector env, or as an `ArrayEnv`.
    `info()`, `get_attr` and `call` give a list by lane. `env[i]` is lane `i` as a single env.
    It can't be stepped, but its `copy()` can. An error in a lane's env keeps its type, and its
    message or a note on it names the lane.

    If players take turns, `act` takes one action for each lane, and a query that names no player
    answers for each lane's player to move.

    Attributes:
        n: The number of lanes.
    """

    n: int
    _vector = True
    _takes_turns = False
    _lane_backend: Backend
    _lane_batch: LaneBatch | None = None
    _last_actions: Any = None
    _touched: np.ndarray | None = None
    """The lanes that `set_attr` or `call` has reached since the latest step."""
    _wrapper: Any = None
    """The wrapper whose batch this holds, if any. Views and messages then show that wrapper."""
    _CACHES = "_lane_views", "_seat_views"
    _SETTINGS = "n", "_multiplayer", "_takes_turns", "_wrapper"
    _unsaved: ClassVar[tuple[str, ...]] = (*_SETTINGS, *_CACHES, "_last_actions", "_touched")

    def __init__(self, backend: Backend, wrapper: AbstractEnv | None = None) -> None:
        is_game = wrapper._multiplayer if wrapper else None not in backend.spaces.actions
        vars(self).update(n=backend.n, _lane_backend=backend, _wrapper=wrapper)
        self._multiplayer, self._takes_turns = is_game, backend.takes_turns

    @property
    def active(self) -> np.ndarray:
        """False for a lane that skips the current step, which is then not counted for it."""
        return self._lane_backend.active

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._lane_backend.seed(seed)

    @forwarding
    def reset(self, lanes: Lanes = None) -> None:
        """Start a new episode in the given lanes, or in all."""
        batch = None if lanes is None else self._lane_batch
        chosen = marked(self, None if batch is None else lanes)
        self.__dict__["_lane_batch"] = self._lane_backend.reset(batch, chosen)

    def act(self, action: Any) -> None:
        if (batch := self._lane_batch) is None:
            raise UsageError(f"{self!r} can't act yet; call reset() first.")
        if self._action_checks and (check := self._action_checks.get(id(self._wrapper or self))):
            check(self._wrapper or self, action)
        backend, own = self._lane_backend, self.__dict__  # This spares a call of `__setattr__`.
        convert = backend.action_rows if backend.takes_rows else backend.action_arrays
        if self._touched is not None:
            own["_touched"] = None
        own["_lane_batch"] = backend.step(batch, convert(batch, action))
        if self._multiplayer:
            own["_last_actions"] = on_host(action)

    @_each_player
    def state(self, player: Player) -> Any:
        return self._whole_columns(player).state

    @_each_player
    def reward(self, player: Player) -> Any:
        return self._columns(player).reward

    @query
    def is_terminated(self, player: Player = None) -> Any:
        if player is None and self._multiplayer:
            return batch_of(self).is_over & ~self.is_truncated()
        return self._columns(player).terminated

    @query
    def is_truncated(self, player: Player = None) -> Any:
        if player is None and self._multiplayer:
            batch = batch_of(self)
            return batch.is_over & np.any([own.truncated for own in batch.on_host.values()], axis=0)
        return self._columns(player).truncated

    @query
    def is_done(self, player: Player = None) -> Any:
        if player is None and self._multiplayer:
            return batch_of(self).is_over.copy()
        columns = self._columns(player)
        return columns.terminated | columns.truncated

    @_each_player
    def info(self, player: Player) -> Any:
        return self._whole_columns(player).info

    @query
    def state_space(self, player: Player = None) -> AnySpace:
        each = self._lane_backend.spaces.states
        return each[player] if player in each else _players_space(self, each, player)

    @query
    def action_space(self, player: Player = None) -> AnySpace:
        each = self._lane_backend.spaces.actions
        return each[player] if player in each else _players_space(self, each, player)

    @_each_player
    def legal_action_space(self, player: Player) -> Any:
        return [lane.legal_action_space(player) for lane in self]

    @_each_player
    def legal_action_space_mask(self, player: Player) -> Any:
        legal = self._whole_columns(player).legal
        if legal is not None and legal.ndim == 2:
            return legal
        space = self.action_space(player)
        rows = np.ones((self.n, masks.mask_size(space)), bool)
        for lane, legal_set in enumerate(() if legal is None else legal):
            if legal_set is not None:
                rows[lane] = masks.mask_from_legal(space, legal_set)
        return rows

    @property
    def _masked(self) -> bool:  # type: ignore[override]
        if (batch := self._lane_batch) is None:
            return self._lane_backend.will_be_masked()
        for columns in batch.columns.values():  # noqa: SIM110 (It is asked often; this is quicker.)
            if columns.legal is not None:
                return True
        return False

    def players(self) -> Sequence[Player]:
        return (*self._lane_backend.spaces.actions,) if self._multiplayer else ()

    def active_players(self) -> Sequence[Player]:
        return [player for player in self.players() if self._columns(player).playing.any()]

    def view(self, player: Player) -> PlayerLanes:
        return PlayerLanes(self._wrapper or self, player)

    @forwarding
    def render(self, lane: int = 0) -> Any:
        """One lane's picture."""
        return self[lane].render()

    def get_attr(self, name: str, lanes: Lanes = None) -> list[Any]:
        """Each lane's value of an attribute."""
        return self._lane_backend.get_attr(indices_of(self, lanes), name)

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        """Give the whole of `value` to each of the given lanes, or to all."""
        backend = self._lane_backend
        self._lane_batch = backend.set_attr(self._lane_batch, self._touch(lanes), name, value)

    def call(self, name: str, *args: object, lanes: Lanes = None, **kwargs: object) -> list[Any]:
        """Each lane's result of a method."""
        return self._lane_backend.call(self._touch(lanes), name, *args, **kwargs)

    def copy(self) -> Self:
        """An independent copy of every lane, all in this process."""
        for name in self._CACHES:  # They are made again on demand, and may hold thousands of views.
            vars(self).pop(name, None)
        return twin_of(self, self._lane_backend.copy_memo())

    def close(self) -> None:
        self._lane_backend.close()

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[LaneView]:
        return iter(self._lane_views)

    def __getitem__(self, lane: int) -> LaneView:
        return self._lane_views[lane]

    def __repr__(self) -> str:
        return repr(self._lane_backend)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._CACHES}

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and name not in vars(self) and not hasattr(type(self), name):
            with suppress(base.NoSuchAttributeError):
                return self.set_attr(name, value)  # `env.gravity = 5` must reach the lanes.
        return object.__setattr__(self, name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name[0] == "_" or hasattr(type(self), name):
                return object.__getattribute__(self, name)  # Raises the usual error.
            if name == "current_player" and self._takes_turns:
                return lambda: [*map(self.players().__getitem__, batch_of(self).turns.tolist())]
            if name == "global_state" and self._lane_backend.spaces.has_global_state:
                return functools.partial(global_states, self)
            raise base.NoSuchAttributeError(
                f"{type(self).__name__} has no attribute {name!r}. To reach its lanes' envs, use "
                f"env.get_attr({name!r}) or env.call({name!r}, ...)."
            )

    def _touch(self, lanes: Lanes) -> list[int]:
        """Note on the innermost env that some lanes may change, and return their numbers."""
        core: Any = (self._wrapper or self).unwrapped
        marks = marked(self, lanes)
        core._touched = marks.copy() if core._touched is None else core._touched | marks
        return indices_of(self, lanes)

    def _columns(self, player: Player) -> Columns:
        """What `player` sees, in NumPy. With turns, None is each lane's player to move."""
        batch = self._lane_batch or batch_of(self)
        columns = (batch.on_host if batch.has_tensors else batch.columns).get(player)
        if columns is not None:
            return columns
        if player is not None:
            base.known_player(self, player)
        if not self._lane_backend.spaces.are_alike:
            raise UsageError(f"The players of {self!r} have different spaces, so name one.")
        return batch.of_movers

    def _whole_columns(self, player: Player) -> Columns:
        """`_columns` for a reader of states, masks or infos, also those of a player who waits."""
        if self._takes_turns and player is not None:
            self._fetch_waiting(player, self.active)
        return self._columns(player)

    def _fetch_waiting(self, player: Player, lanes: np.ndarray) -> None:
        """Make the batch whole, if `player` waits for its turn in any of the marked lanes."""
        playing, batch = self._columns(player).playing, batch_of(self)
        if not batch.is_whole:
            if np.count_nonzero(lanes & playing & (batch.turns != self.players().index(player))):
                self._lane_batch = backend_of(self).completed(batch)

    @property
    def _holder(self) -> VectorEnv:
        return self

    @functools.cached_property
    def _lane_views(self) -> list[LaneView]:
        return [LaneView(self._wrapper or self, lane) for lane in range(self.n)]

    @functools.cached_property
    def _seat_views(self) -> dict[Player, list[LaneView]]:
        """Each player's view of each lane. Short games start too often to make them anew."""
        views = {player: self.view(player) for player in self.players()}
        return {p: [LaneView(view, lane) for lane in range(self.n)] for p, view in views.items()}

    @property
    def _steps_taken(self) -> int:  # type: ignore[override]
        return int(np.count_nonzero(self.active))

    def _payouts(self) -> Iterable[tuple[base.Seat, float]]:
        lanes, paid = active_lanes(self), []
        for player in self.players() or (None,):
            seats = zip(lanes, itertools.repeat(self._seat[1] if player is None else player))
            paid.append(zip(seats, self.reward(player)[self.active].tolist(), strict=True))
        return itertools.chain(*paid)

    def _layers(self) -> list[Any]:
        return [self, *self._lane_backend.layers()]

    def _load_state(self, saved: Saved) -> None:
        self._lane_batch = None  # Wrappers may share its columns, so it is not restored in place.
        super()._load_state(saved)
        restore_batch(self, self._lane_batch)


@stored("game", "player", "active", cut="_cut", seat="_seat")
class PlayerLanes(VectorEnv):
    """One player's view of all lanes. Its reward is all that the player got since its last action.

    Attributes:
        game: The whole env.
        active: The lanes in which the policy or hook that is given this view holds the seat.
    """

    game: VectorEnv
    player: Player
    active: np.ndarray = np.empty(0, bool)
    rng = BorrowedGenerator("game")
    unwrapped, global_state = delegated("game.unwrapped"), delegated("game.global_state")
    _masked, _lane_backend = delegated("game._masked"), delegated("game._holder._lane_backend")
    _multiplayer = False
    _unsaved = ("_fetched",)
    _fetched: tuple[object, object] = None, None

    def __init__(self, game: VectorEnv, player: Player) -> None:
        n, seat = game._holder.n, (0, base.known_player(game, player))
        own = {"n": n, "active": np.ones(n, bool), "_seat": seat, "_multiplayer": False}
        vars(self).update(game=game, player=player, **own)

    def reset(self, lanes: Lanes = None) -> None:
        self.act(None)

    def act(self, action: object) -> None:
        raise UsageError(f"{self!r} is one player's view and takes no steps. Use the whole env.")

    def state_space(self, player: Player = None) -> AnySpace:
        return self.game.state_space(self.player)

    def action_space(self, player: Player = None) -> AnySpace:
        return self.game.action_space(self.player)

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        self.game.set_attr(name, value, lanes)

    def seed(self, seed: int) -> None:
        self.game.seed(seed)

    def copy(self) -> Self:
        return type(self)(self.game.copy(), self.player)

    def close(self) -> None:
        """A view holds nothing."""

    def __getitem__(self, lane: int) -> LaneView:
        if self._cut:
            return LaneView(self, range(self.n)[lane])
        return self.game._holder._seat_views[self.player][lane]

    def __iter__(self) -> Iterator[LaneView]:
        return map(self.__getitem__, range(self.n))

    def __repr__(self) -> str:
        return f"{self.game!r}.view({self.player!r})"

    def _columns(self, player: Player) -> Columns:
        batch = self.game._holder._lane_batch or batch_of(self.game)
        if self._cut:
            return self._adjusted(batch, batch.on_host[self.player].truncating(self.active))
        if (columns := batch.player_views.get(self.player)) is None:
            columns = self._adjusted(batch, batch.on_host[self.player])
            batch.player_views[self.player] = columns
        return columns

    def _adjusted(self, batch: LaneBatch, columns: Columns) -> Columns:
        """The player's columns of the game, as its own env shows them."""
        index = [*batch.columns].index(self.player)
        if batch.turns is not None:
            columns = columns.replace(reward=batch.since_move[:, index])
        legal = columns.legal
        if legal is not None and legal.ndim == 2 and np.count_nonzero(columns.truncated):
            # A player that is cut off with no mask of its own bootstraps from all actions.
            has_none = ~masks.has_choice(self.action_space(), legal)
            if batch.turns is not None:
                has_none |= batch.turns != index
            columns = columns.replace(legal=legal | (columns.truncated & has_none)[:, None])
        return columns

    def _whole_columns(self, player: Player) -> Columns:
        game = self.game._holder
        batch, lanes = self._fetched
        if game._takes_turns and (batch is not game._lane_batch or lanes is not self.active):
            game._fetch_waiting(self.player, self.active)
            self.__dict__["_fetched"] = game._lane_batch, self.active
        return self._columns(player)

    def _layers(self) -> list[Any]:
        return [self, *self.game._layers()]


backend_of: Callable[[AbstractEnv], Any] = attrgetter("_holder._lane_backend")
"""The `Backend` that steps the lanes of an env."""
latest_batch: Callable[[VectorEnv], LaneBatch | None] = attrgetter("_holder._lane_batch")
"""What the lanes show now, as their backend gave it, or None before the first reset."""
last_actions: Callable[[VectorEnv], Any] = attrgetter("_holder._last_actions")
"""The actions that the latest `act` of a game took, or None."""


def batch_of(env: VectorEnv) -> LaneBatch:
    """`latest_batch`, for lanes that must have been reset."""
    if (batch := env._holder._lane_batch) is None:
        raise UsageError(f"{env!r} has no state yet; call reset() first.")
    return batch


def columns_of(env: VectorEnv) -> Mapping[Player, Columns]:
    """What each player sees now, in NumPy."""
    batch = env._holder._lane_batch or batch_of(env)
    return batch.on_host if batch.has_tensors else batch.columns


def device_of(env: ExperienceSource) -> Any:
    """The torch device of lanes that take tensors, under any wrappers. Otherwise, None.

    A Gymnasium vector env shows its device only with its first reset.
    """
    return backend_of(env.unwrapped).device if isinstance(env, VectorEnv) else None


def restore_batch(env: VectorEnv, batch: LaneBatch | None) -> None:
    """Have lanes whose state has just been restored show the batch that was saved with it."""
    if batch is not None and batch.lacks_legal_sets():
        batch = backend_of(env).with_legal_sets(batch)
    env._holder._lane_batch = batch


def global_states(env: VectorEnv, player: Player = None) -> Any:
    """The lanes' `global_state()`."""
    return on_host(batch_of(env).global_states)


def has_turn_lanes(env: ExperienceSource) -> TypeGuard[VectorEnv]:
    """Whether `env` is lanes of a game whose players take turns."""
    return env._vector and env._holder._takes_turns  # type: ignore[attr-defined]


def is_turn_view(env: ExperienceSource) -> TypeGuard[PlayerLanes]:
    """Whether `env` is one player's view of such lanes."""
    return type(env) is PlayerLanes and has_turn_lanes(env.game)


def are_players_alike(env: VectorEnv) -> bool:
    """Whether all players have the same spaces."""
    return env._holder._lane_backend.spaces.are_alike


def _players_space(env: VectorEnv, each: dict[Player, AnySpace], player: Player) -> AnySpace:
    return next(iter(each.values())) if player is None else each[base.known_player(env, player)]


def active_lanes(env: VectorEnv) -> list[int]:
    """The lanes that take part in this step."""
    return env.active.nonzero()[0].tolist()


def indices_of(env: VectorEnv, lanes: Lanes) -> list[int]:
    """Some lanes, as a list of their numbers."""
    if type(lanes) is int and 0 <= lanes < env.n:
        return [lanes]
    try:
        picked = np.arange(env.n)[slice(None) if lanes is None else np.asarray(to_numpy(lanes))]
    except IndexError:
        if np.size(lanes) == 0:  # type: ignore[arg-type]
            return []
        raise UsageError(f"{env!r} has lanes 0 to {env.n - 1}, not {lanes}.") from None
    return picked.ravel().tolist()


def marked(env: VectorEnv, lanes: Lanes) -> np.ndarray:
    """Some lanes, as a bool array."""
    if type(lanes) is np.ndarray and lanes.dtype == bool and lanes.shape == (env.n,):
        return lanes
    marks = np.zeros(env.n, bool)
    marks[slice(None) if lanes is None else indices_of(env, lanes)] = True
    return marks


def lane_actions(env: VectorEnv, actions: object) -> list[Any]:
    """What each lane's `act` takes, from a batch of actions."""
    backend: Backend = backend_of(env)
    if env._multiplayer:
        return backend.action_rows(batch_of(env), actions)
    return backend.unstacked(env.action_space(), actions)


def truncate_lanes(env: VectorEnv, lanes: np.ndarray) -> None:
    """End the episodes in `lanes` (a bool array), as a time limit would."""
    lanes = np.asarray(lanes, bool) & env.active
    for player in env.players() if has_turn_lanes(env) else ():
        env._fetch_waiting(player, lanes)
    for holder in _holders(env):
        holder._lane_batch = batch_of(holder).truncating(lanes)


def _holders(env: VectorEnv) -> list[VectorEnv]:
    """What holds the batch of each layer of `env`, from the innermost out."""
    inner = backend_of(env).inner
    return [*(() if inner is None else _holders(inner)), env._holder]


def reread_ends(env: VectorEnv) -> None:
    """Show the ends that `set_attr` or `call` has made or undone since the latest step.

    Only a single agent's termination can be undone. Gymnasium's lanes report ends only in a step.
    """
    core: Any = env.unwrapped
    if core._touched is not None:
        lanes, core._touched = core._touched & core.active, None
        for holder in _holders(env) if lanes.any() else ():
            holder._lane_batch = backend_of(holder).with_ends(batch_of(holder), lanes)


def require_lane_resets(env: ExperienceSource) -> None:
    """Refuse an env in which `truncate_lanes` and then `reset(lanes)` would not be exact.

    It takes any env; a single one always passes.
    """
    if isinstance(env, VectorEnv):
        backend_of(env).require_lane_resets()


def copy_lane(env: VectorEnv, lane: int) -> AbstractEnv:
    """One lane as an independent single env."""
    return env[lane].copy()


def movers_view(game: VectorEnv, lanes: Sequence[int]) -> VectorEnv:
    """Some lanes of a turn-based game, each as its player to move sees it. It takes no steps."""
    columns = game._columns(None)
    columns = columns if len(lanes) == game.n else columns.rows(np.array(lanes))
    own = LaneSpaces({None: game.state_space()}, {None: game.action_space()})
    view = VectorEnv(Backend(len(lanes), own))
    view._lane_batch = LaneBatch({None: columns})
    return view

"""Many envs as one: the `VectorEnv` interface, with its views of one lane and of one player."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import BorrowedGenerator
from rlcore.envs import masks, spaces
from rlcore.envs.base import (
    AbstractEnv,
    ExperienceSource,
    NoSuchAttributeError,
    Player,
    Seat,
    forwarding,
    known_player,
    layers_of,
    query,
)
from rlcore.envs.queries import per_player
from rlcore.envs.spaces import AnySpace

Lanes = int | Sequence[int] | np.ndarray | None
"""Some lanes: an index, indices, a bool array, or None for all."""


class Outline(NamedTuple):
    """What all lanes share. Spaces are by player; a single-agent env's one player is None."""

    state_spaces: dict[Player, AnySpace]
    action_spaces: dict[Player, AnySpace]
    has_global_state: bool = False


@dataclasses.dataclass
class Columns:
    """What one player sees now, with a row for each lane. The arrays are replaced, not changed."""

    state: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    playing: np.ndarray
    legal: Any
    """None, a mask for each lane, or an object array of legal sets that no mask covers."""
    info: Sequence[Any]

    def truncating(self, lanes: np.ndarray) -> Columns:
        """These columns with `lanes` (a bool array) cut off."""
        truncated = self.truncated | (lanes & self.playing)
        return dataclasses.replace(self, truncated=truncated, playing=self.playing & ~lanes)


@stored("active", now="_now", global_states="_global_states", last_actions="_last_actions")
class VectorEnv(AbstractEnv):
    """`n` envs behind the methods of one. Values have a leading axis of lanes; spaces don't.

    Build one with `make_vec`, with `as_env` from a Gymnasium vector env, or as an `ArrayEnv`.
    `info()`, `get_attr` and `call` give a list by lane. `env[i]` is lane `i` as a single env.

    Attributes:
        n: The number of lanes.
        active: False for a lane that spends the current step on its reset. That step counts
            nowhere.
    """

    n: int
    _outline: Outline
    _now: dict[Player, Columns]
    _global_states: Any
    _last_actions: Any
    _vector = True
    _can_pause = False
    """Whether `act` leaves alone the lanes that its caller has made false in `active`."""
    _unsaved: ClassVar[tuple[str, ...]] = ("n", "_outline", "_views", "_multiplayer")

    def __init__(self, n: int, outline: Outline) -> None:
        self.active = np.ones(n, bool)
        vars(self).update(n=n, _outline=outline, _multiplayer=None not in outline.action_spaces)
        vars(self).update(_now={}, _global_states=None, _last_actions=None)

    @forwarding
    def reset(self, lanes: Lanes = None) -> None:
        """Start a new episode in the given lanes, or in all."""
        raise NotImplementedError

    def _copy_lane(self, lane: int) -> AbstractEnv:
        """One lane as an independent single env."""
        raise NotImplementedError

    def _will_be_masked(self) -> bool:
        """Whether the lanes restrict their actions, before a reset has shown it."""
        raise NotImplementedError

    def _require_lane_resets(self) -> None:
        """Refuse if a lane can't be reset in mid-episode while the others go on."""

    def _reach(self, method: str, args: tuple[Any, ...], lanes: Lanes) -> list[Any]:
        """Apply `get_attr`, `set_attr`, `call` or `peek` to some lanes."""
        raise NotImplementedError

    def get_attr(self, name: str, lanes: Lanes = None) -> list[Any]:
        """Each lane's value of an attribute."""
        return self._reach("get_attr", (name,), lanes)

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        """Set an attribute to the same value in the given lanes, or in all."""
        self._reach("set_attr", (name, value), lanes)

    def call(self, name: str, *args: object, lanes: Lanes = None, **kwargs: object) -> list[Any]:
        """Each lane's result of a method."""
        return self._reach("call", (name, args, kwargs), lanes)

    def __setattr__(self, name: str, value: object) -> None:
        own = name[0] == "_" or name in vars(self) or hasattr(type(self), name)
        if own or "_outline" not in vars(self):
            object.__setattr__(self, name, value)
            return
        try:
            self.set_attr(name, value)  # `env.gravity = 5` must not stop short of the lanes.
        except AttributeError:
            object.__setattr__(self, name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name[0] == "_" or hasattr(type(self), name):
                return object.__getattribute__(self, name)  # Raises the usual error.
            raise NoSuchAttributeError(
                f"{type(self).__name__} has no attribute {name!r}. To reach its lanes' envs, use "
                f"env.get_attr({name!r}) or env.call({name!r}, ...)."
            )

    def _columns(self, player: Player) -> Columns:
        try:
            return self._now[player]
        except KeyError:
            if player is not None:
                known_player(self, player)
            raise UsageError(f"{self!r} has no state yet; call reset() first.") from None

    def _seen(self, player: Player) -> Columns:
        """The columns, for a reader of their states, masks or infos, which may be fetched late."""
        return self._columns(player)

    @per_player
    def state(self, player: Player) -> Any:
        return self._seen(player).state

    @per_player
    def reward(self, player: Player) -> Any:
        return self._columns(player).reward

    @query
    def is_terminated(self, player: Player = None) -> Any:
        if player is None and self._multiplayer:
            return self.is_done() & ~self.is_truncated()
        return self._columns(player).terminated

    @query
    def is_truncated(self, player: Player = None) -> Any:
        if player is None and self._multiplayer:
            return self.is_done() & np.any([now.truncated for now in self._now.values()], axis=0)
        return self._columns(player).truncated

    @query
    def is_done(self, player: Player = None) -> Any:
        if player is None and self._multiplayer:
            return ~np.any([self._columns(p).playing for p in self.players()], axis=0)
        now = self._columns(player)
        return now.terminated | now.truncated

    @per_player
    def info(self, player: Player) -> Any:
        return self._seen(player).info

    @query
    def state_space(self, player: Player = None) -> AnySpace:
        by_player = self._outline.state_spaces
        return by_player[player if player in by_player else self._whose(player)]

    @query
    def action_space(self, player: Player = None) -> AnySpace:
        by_player = self._outline.action_spaces
        return by_player[player if player in by_player else self._whose(player)]

    def _whose(self, player: Player) -> Player:
        first = next(iter(self._outline.action_spaces))
        return first if player is None else known_player(self, player)

    @per_player
    def legal_action_space(self, player: Player) -> Any:
        return [lane.legal_action_space(player) for lane in self._views]

    @per_player
    def legal_action_space_mask(self, player: Player) -> Any:
        legal = self._seen(player).legal
        if legal is None:
            return np.ones((self.n, masks.mask_size(self.action_space(player))), bool)
        if legal.dtype == object:
            return np.array([masks.mask_from_legal(self.action_space(player), x) for x in legal])
        return legal

    @property
    def _masked(self) -> bool:  # type: ignore[override]
        if not self._now:
            return self._will_be_masked()
        for now in self._now.values():  # noqa: SIM110 (It is asked often, and this is quicker.)
            if now.legal is not None:
                return True
        return False

    def players(self) -> Sequence[Player]:
        return (*self._outline.action_spaces,) if self._multiplayer else ()

    def active_players(self) -> Sequence[Player]:
        return [player for player in self.players() if self._columns(player).playing.any()]

    @property
    def global_state(self) -> Any:
        """The lanes' `global_state()`. The attribute is absent if they have none."""
        if not self._outline.has_global_state:
            raise AttributeError(f"{self!r} has no global state.")
        return lambda: self._global_states

    def view(self, player: Player) -> PlayerLanes:
        return PlayerLanes(self, known_player(self, player))

    def render(self) -> Any:
        """The first lane's picture."""
        return self[0].render()

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[LaneView]:
        return iter(self._views)

    def __getitem__(self, lane: int) -> LaneView:
        return self._views[lane]

    @functools.cached_property
    def _views(self) -> list[LaneView]:
        return [LaneView(self, lane) for lane in range(self.n)]

    @property
    def _steps_taken(self) -> int:  # type: ignore[override]
        return int(np.count_nonzero(self.active))

    def _payouts(self) -> Iterable[tuple[Seat, float]]:
        lanes, active = active_lanes(self), self.active
        return itertools.chain.from_iterable(
            zip(
                zip(lanes, itertools.repeat(self._seat[1] if player is None else player)),
                self.reward(player)[active].tolist(),
                strict=True,
            )
            for player in self.players() or (None,)
        )

    def _by_lane(self, actions: Any) -> list[Any]:
        if not self._multiplayer:
            return unstacked(self, self.action_space(), actions)
        waiting = waiting_for(self, actions)
        rows = {p: unstacked(self, self.action_space(p), actions[p]) for p in waiting}
        return [
            {p: column[lane] for p, column in rows.items() if self._now[p].playing[lane]}
            for lane in range(self.n)
        ]

    def _truncate(self, lanes: np.ndarray) -> None:
        """End the episodes in `lanes` (a bool array), as a time limit would."""
        self._now = {player: now.truncating(lanes) for player, now in self._now.items()}


by_chance: ContextVar[tuple[object, object] | None] = ContextVar("by_chance", default=None)
"""A hook, and a lane that it has handed on only because that one completed its count."""


class LaneView(AbstractEnv):
    """One lane of a `VectorEnv` as a single env. It is read-only: the whole env takes the steps."""

    def __init__(self, lanes: VectorEnv, lane: int) -> None:
        own = {"_lanes": lanes, "_seat": (lane, lanes._seat[1]), "_multiplayer": lanes._multiplayer}
        vars(self).update(own, lane=lane)
        if isinstance(lanes, PlayerLanes):
            vars(self).update(player=lanes.player, game=lanes.game[lane])

    _lanes: VectorEnv
    rng = BorrowedGenerator("_lanes")

    def __getattr__(self, name: str) -> Any:
        if name == "global_state" and self._lanes._outline.has_global_state:
            return lambda: trees.take(self._lanes.global_state(), self.lane)
        if name.startswith("_") or name in ("current_player", "global_state"):
            raise AttributeError(name)
        is_method, value = self._lanes._reach("peek", (name,), self.lane)[0]
        return functools.partial(self.call, name) if is_method else value

    def get_attr(self, name: str) -> Any:
        return self._lanes.get_attr(name, self.lane)[0]

    def set_attr(self, name: str, value: object) -> None:
        if (given := by_chance.get()) is not None and given[1] is self and self._lanes.n > 1:
            warnings.warn(
                f"{given[0]} gives its function whichever lane came last, so {name} is set in "
                "that lane alone. To reach all, use current_run().env.set_attr(...).",
                stacklevel=2,
            )
        self._lanes.set_attr(name, value, self.lane)

    __setattr__ = set_attr

    def call(self, name: str, *args: object, **kwargs: object) -> Any:
        return self._lanes.call(name, *args, lanes=self.lane, **kwargs)[0]

    def reset(self) -> None:
        self.act(None)

    def act(self, action: object) -> None:
        raise UsageError(f"{self!r} is a view and takes no steps. Use the whole env, or copy().")

    @per_player
    def state(self, player: Player) -> Any:
        state = trees.take(self._lanes.state(player), self.lane)
        return int(state) if isinstance(state, np.integer) else state

    @per_player
    def reward(self, player: Player) -> float:
        return float(self._lanes.reward(player)[self.lane])

    def is_terminated(self, player: Player = None) -> bool:
        return bool(self._lanes.is_terminated(player)[self.lane])

    def is_truncated(self, player: Player = None) -> bool:
        return bool(self._lanes.is_truncated(player)[self.lane])

    @per_player
    def info(self, player: Player) -> Any:
        return self._lanes.info(player)[self.lane]

    def state_space(self, player: Player = None) -> AnySpace:
        return self._lanes.state_space(player)

    def action_space(self, player: Player = None) -> AnySpace:
        return self._lanes.action_space(player)

    @per_player
    def legal_action_space(self, player: Player) -> Any:
        legal = self._lanes._seen(player).legal
        if legal is None:
            return AbstractEnv.legal_action_space(self, player)
        if legal.dtype == object:
            return legal[self.lane]
        return masks.legal_from_mask(self.action_space(player), legal[self.lane])

    @per_player
    def legal_action_space_mask(self, player: Player) -> Any:
        return self._lanes.legal_action_space_mask(player)[self.lane]

    @property
    def _masked(self) -> bool:  # type: ignore[override]
        return self._lanes._masked

    def players(self) -> Sequence[Player]:
        return self._lanes.players()

    def active_players(self) -> Sequence[Player]:
        return [p for p in self.players() if self._lanes._columns(p).playing[self.lane]]

    def view(self, player: Player) -> Any:
        return self._lanes.view(player)[self.lane]

    def copy(self) -> Any:
        return self._lanes._copy_lane(self.lane)

    def render(self) -> Any:
        return self.call("render")

    def __repr__(self) -> str:
        return f"{self._lanes!r}[{self.lane}]"

    def _layers(self) -> list[Any]:
        return [self, *self._lanes._layers()]


@stored("game", "player", cut="_cut", seat="_seat")
class PlayerLanes(VectorEnv):
    """One player's view of all lanes. `active` marks the lanes in which it is seated."""

    rng = BorrowedGenerator("game")

    def __init__(self, game: VectorEnv, player: Player) -> None:
        self.game, self.player, self._seat = game, player, (0, player)
        self._cut = False
        outline = Outline({None: game.state_space(player)}, {None: game.action_space(player)})
        super().__init__(game.n, outline._replace(has_global_state=hasattr(game, "global_state")))

    def __getitem__(self, lane: int) -> LaneView:
        # This view lives for one stage, so making all its lanes to get one would be quadratic.
        return LaneView(self, range(self.n)[lane])

    def _columns(self, player: Player) -> Columns:
        now = self.game._columns(self.player)
        if self._cut:
            now = now.truncating(self.active)
        if now.legal is not None and now.legal.dtype == bool and np.count_nonzero(now.truncated):
            # Games often clear the masks when time is up; the player then bootstraps without.
            cleared = now.truncated & ~masks.has_choice(self.action_space(), now.legal)
            now = dataclasses.replace(now, legal=now.legal | cleared[:, None])
        return now

    def _will_be_masked(self) -> bool:  # Always asked, as a view has no columns of its own.
        return self.game._masked

    @property
    def global_state(self) -> Any:
        return self.game.global_state

    def reset(self, lanes: Lanes = None) -> None:
        self.act(None)

    def act(self, action: object) -> None:
        raise UsageError(f"{self!r} is one player's view and takes no steps. Use the whole env.")

    def copy(self) -> Self:
        return type(self)(self.game.copy(), self.player)

    def _copy_lane(self, lane: int) -> Any:
        return self.game._copy_lane(lane).view(self.player)

    def _reach(self, method: str, args: tuple[Any, ...], lanes: Lanes) -> list[Any]:
        return self.game._reach(method, args, lanes)

    def __repr__(self) -> str:
        return f"{self.game!r}.view({self.player!r})"

    def _layers(self) -> list[Any]:
        return [self, *self.game._layers()]


def active_lanes(env: VectorEnv) -> list[int]:
    """The lanes that take part in this step."""
    lanes: list[int] = env.active.nonzero()[0].tolist()
    return lanes


def indices_of(env: VectorEnv, lanes: Lanes) -> list[int]:
    """Some lanes, as a list of their numbers."""
    if type(lanes) is int and 0 <= lanes < env.n:
        return [lanes]
    try:
        picked = np.arange(env.n)[slice(None) if lanes is None else np.asarray(lanes)]
    except IndexError:
        if np.size(lanes) == 0:  # type: ignore[arg-type]
            return []
        raise UsageError(f"{env!r} has lanes 0 to {env.n - 1}, not {lanes}.") from None
    indices: list[int] = picked.ravel().tolist()
    return indices


def marked(env: VectorEnv, lanes: Lanes) -> np.ndarray:
    """Some lanes, as a bool array."""
    if type(lanes) is np.ndarray and lanes.dtype == bool and lanes.shape == (env.n,):
        return lanes
    marks = np.zeros(env.n, bool)
    marks[slice(None) if lanes is None else indices_of(env, lanes)] = True
    return marks


def waiting_for(env: VectorEnv, actions: object) -> Sequence[Player]:
    """The players that are to act in some lane, having checked that `actions` has theirs."""
    waiting = [p for p in env.players() if (env._columns(p).playing & env.active).any()]
    if not isinstance(actions, Mapping) or not all(player in actions for player in waiting):
        raise masks.IllegalActionError(
            f"{env!r} needs a dict with a batch of actions for each of the players "
            f"{waiting}, got {actions!r}."
        )
    return waiting


def playing_lanes(env: VectorEnv, player: Player) -> list[int]:
    """The lanes in which `player` is still in the game."""
    lanes: list[int] = env._columns(player).playing.nonzero()[0].tolist()
    return lanes


def absent_seats(env: VectorEnv) -> list[Seat]:
    """The seats whose players have left their games, or have yet to join."""
    lanes = ((p, (~now.playing).nonzero()[0].tolist()) for p, now in env._now.items())
    return [(lane, player) for player, absent in lanes for lane in absent]


def lane_actions(env: VectorEnv, actions: object) -> list[Any]:
    """What each lane's `act` takes, from a batch of actions."""
    return env._by_lane(actions)


def unstacked(env: VectorEnv, space: AnySpace, actions: object) -> list[Any]:
    """Each lane's member of `space`, from a batch."""
    rows = []
    with suppress(TypeError, KeyError, IndexError):
        rows = spaces.unstack(space, actions)
    if len(rows) != env.n:
        raise masks.IllegalActionError(
            f"{env!r} needs an action for each of its {env.n} lanes, got {actions!r}. A "
            "policy with batched = True returns them all at once."
        )
    return rows


def truncate_lanes(env: VectorEnv, lanes: np.ndarray) -> None:
    """End the episodes in `lanes` (a bool array), as a time limit would."""
    env._truncate(np.asarray(lanes, bool) & env.active)


def require_lane_resets(env: ExperienceSource) -> None:
    """Refuse an env in which `truncate_lanes` and then `reset(lanes)` would not be exact.

    It takes any env; a single one always passes.
    """
    for layer in layers_of(env):
        if isinstance(layer, VectorEnv):
            layer._require_lane_resets()


def pausable(env: VectorEnv) -> VectorEnv | None:
    """The lanes beneath any wrappers, if those that are made false in its `active` will wait."""
    core = env.unwrapped
    return core if isinstance(core, VectorEnv) and core._can_pause else None


def copy_lane(env: VectorEnv, lane: int) -> AbstractEnv:
    """One lane as an independent single env."""
    return env._copy_lane(lane)


def outline_of(env: VectorEnv) -> Outline:
    """What all lanes share."""
    return env._outline


def columns_of(env: VectorEnv) -> Mapping[Player, Columns]:
    """What each player sees now. It is empty until the first reset."""
    return env._now


def last_actions(env: VectorEnv) -> Any:
    """The batch of actions that the latest `act` took, or None."""
    return env._last_actions


def reach_lanes(env: VectorEnv, method: str, args: tuple[Any, ...], lanes: Lanes) -> list[Any]:
    """Apply `get_attr`, `set_attr`, `call` or `peek` to some lanes, as a wrapper forwards them."""
    return env._reach(method, args, lanes)


def reach(env: AbstractEnv, method: str, args: tuple[Any, ...]) -> Any:
    """Carry out one lane's part of `VectorEnv._reach`."""
    if method == "call":
        return env.call(args[0], *args[1], **args[2])
    if method == "peek":  # A bound method can't leave a worker, so only say that it is one.
        value = env.get_attr(args[0])
        return (True, None) if hasattr(value, "__self__") else (False, value)
    return getattr(env, method)(*args)

"""`LaneDriver`, which steps one of `make_vec`'s envs where it lives, and reports what it shows."""

from __future__ import annotations

import functools
import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import stored
from rlcore._persist.state import Keeper, Saved, Stateful
from rlcore.envs import base, masks
from rlcore.envs.base import AbstractEnv, Player, advance, ask, is_masked, ledger_of
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import legal_set, require_methods, seats
from rlcore.envs.vector.attributes import own_copy
from rlcore.envs.vector.backend import LaneSpaces, unless_method

Observed = tuple[Any, Any, Any]
"""What a player observes: its state, its legal actions and its info."""
Report = Sequence[Any]
"""What a lane reports, as a plain tuple because one is made for each lane at each step.

A single agent's is what Gymnasium's `step` gives, and then the legal actions if they are
restricted. A game's holds each player's `Observed` or None, their rewards, three bytes for each
(terminated, truncated and playing), and the global state. If players take turns, it goes on with
the index of the player to move, and what each player was paid since its own move.
"""
_PLAYING, _CUT_OFF = b"\0\0\1", b"\0\1\0"
_PROCESS = uuid.uuid4().hex  # Processes on two machines may have one id.
_BOOL = np.dtype(bool)
_NOTHING = itertools.repeat(0.0)


@stored("env", "is_lost", optional=["is_lost"])
class LaneDriver(Stateful):
    """The commands that one lane's env takes.

    Attributes:
        act: Steps the env and reads it. Where the env has a whole step, this is that very method.
        movers: With turns, the player to move as last read. Empty if that may have changed.
    """

    def __init__(self, env: AbstractEnv) -> None:
        if base.has_lanes(env):
            raise UsageTypeError(
                f"make_vec's function must make a single env, not {env!r}, which has lanes already."
            )
        require_methods(env)
        self.env: Any = env
        self.players = tuple(env.players()) if base.has_players(env) else ()
        self.spaces = LaneSpaces.of(env, bool(self.players) and hasattr(env, "global_state"))
        self.mask_sizes = {p: sum(masks.part_sizes(own)) for p, own in self.spaces.actions.items()}
        self.act: base.WholeStep = self._step
        self.movers: Sequence[Player] = ()
        self.is_lost = False

    def describe(self) -> tuple[LaneSpaces, str, tuple[str, int], bool]:
        """The env's spaces, its name, what tells it from any other env, and if it has turns."""
        identity = _PROCESS, id(base.layers_of(self.env)[-1])
        return self.spaces, repr(self.env), identity, isinstance(self, TurnDriver)

    def reset(self) -> Report:
        """Reset the env and read it."""
        base.begin(self.env)
        self.is_lost, self.act = False, self.env._whole_step() or self._step
        return self._report([0.0] * len(self.spaces.actions))

    def replace_lost(self, seed: int) -> None:
        """Take the place of a lane that was lost. Its episode ends at the next step, unread."""
        self.env.seed(seed)
        base.begin(self.env)
        self.is_lost, self.act = True, _no_step

    def _step(self, action: object) -> Report:
        env, players = self.env, self.players
        before = env.active_players() if players else ()
        advance(env, action)
        if not players:
            return self._report((as_reward(env.reward(), env),))
        return self._report([as_reward(env.reward(player), env) for player in players], before)

    def _report(self, rewards: Sequence[float], before: Sequence[Player] = ()) -> Report:
        env, players = self.env, self.players
        if not players:
            step = env.state(), rewards[0], env.is_terminated(), env.is_truncated(), env.info()
            return (*step, self._legal(None)) if is_masked(env) else step
        playing = env.active_players()
        seen = [self._observed(p) if p in playing or p in before else None for p in players]
        flags = b"".join([self._flags(p, p in playing) for p in players])
        return seen, rewards, flags, env.global_state() if self.spaces.has_global_state else None

    def _flags(self, player: Player, is_playing: bool) -> bytes:
        ends = self.env.is_terminated(player), self.env.is_truncated(player)
        return bytes((bool(ends[0]), bool(ends[1]), is_playing))

    def _observed(self, player: Player) -> Observed:
        return self.env.state(player), self._legal(player), self.env.info(player)

    def _legal(self, player: Player) -> Any:
        if not is_masked(env := self.env):
            return None
        if not (size := self.mask_sizes[player]):
            return legal_set(env, player)
        method = env.legal_action_space_mask
        mask = method() if player is None else method(player)
        if type(mask) is np.ndarray and mask.dtype is _BOOL and mask.shape == (size,):
            return mask
        return masks.as_mask(self.spaces.actions[player], mask)

    def ends(self) -> list[tuple[bool, bool]]:
        """Whether each player is terminated now, and whether it is truncated."""
        env = self.env
        return [(ask(env.is_terminated, p), ask(env.is_truncated, p)) for p in seats(env)]

    def legal_sets(self) -> list[Any]:
        """What is legal now for each player that is in the game."""
        playing = self.env.active_players() if self.players else (None,)
        return [self._legal(p) if p in playing else None for p in seats(self.env)]

    def peek(self, name: str) -> object:
        """Read an attribute that may be a method."""
        return unless_method(self.env.get_attr(name))

    def ask(self, name: str, *args: object) -> Any:
        """Call one of the methods that every env has, such as `seed` or `set_attr`."""
        self.movers = ()
        return getattr(self.env, name)(*map(own_copy, args))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method on the layer of the env that owns it."""
        self.movers = ()
        return self.env.call(name, *args, **kwargs)

    def save(self, request: object) -> Any:
        """In a worker, answer a request for this lane's state."""
        return self._keeper.answer(request)

    load = save  # It has a name of its own so that a pool can repeat it for a lost worker.

    @functools.cached_property
    def _keeper(self) -> Keeper:
        return Keeper({"part": self})

    def _state_to_save(self) -> dict[str, Any]:
        return {"env": self.env} | ({"is_lost": True} if self.is_lost else {})

    def _load_state(self, saved: Saved) -> None:
        self.is_lost, self.movers = saved.take("is_lost", False), ()
        self.act = _no_step if self.is_lost else self._step
        super()._load_state(saved)

    def close(self) -> None:
        """Close the env."""
        self.env.close()


def _no_step(action: object) -> Any:
    return None


class TurnDriver(LaneDriver):
    """Drives a game whose players take turns.

    What a waiting player sees is left out until `observe_all`, as hardly anyone asks for it.
    """

    def __init__(self, env: AbstractEnv) -> None:
        super().__init__(env)
        self.places = {player: place for place, player in enumerate(self.players)}
        self.keeps_ledger = base.written_act(env) is not None

    def _step(self, action: object) -> Report:
        env, players = self.env, self.players
        if not (self.keeps_ledger and self.movers):
            advance(env, action)
            return self._report([as_reward(env.reward(player), env) for player in players])
        # Keeping the ledger here spares asking again who moved, and for what.
        type(env).act.written(env, action)
        paid = {player: as_reward(env.reward(player), env) for player in players}
        ledger_of(env).record(self.movers, paid, action)
        return self._report([*paid.values()])

    def _report(self, rewards: Sequence[float], before: Sequence[Player] = ()) -> Report:
        env, players, playing = self.env, self.players, self.env.active_players()
        seen: list[Observed | None] = [None] * len(players)
        flags = [_PLAYING] * len(players)
        for place, player in enumerate(players) if len(playing) < len(players) else ():
            if player not in playing:
                flags[place] = own = self._flags(player, False)
                seen[place] = self._observed(player) if any(own) else None
        # A game that is over may have no player to name. One that was only cut off still has.
        has_mover = playing or _CUT_OFF in flags
        turn = self.places.get(mover := env.current_player()) if has_mover else None
        self.movers = ()
        if turn is not None and mover in playing:
            self.movers = (mover,)
            seen[turn] = env.state(mover), self._legal(mover), env.info(mover)
        since = [*map(ledger_of(env).since_move.get, players, _NOTHING)]
        whole = env.global_state() if self.spaces.has_global_state else None
        return seen, rewards, b"".join(flags), whole, turn or 0, since

    def observe_all(self) -> list[Observed | None]:
        """What each player that is in the game sees."""
        playing = () if self.is_lost else self.env.active_players()
        return [self._observed(player) if player in playing else None for player in self.players]

    def head_start(self, player: Player) -> float:
        """What `player` was paid before its first move."""
        return base.paid_before_moving(self.env, player)


def driver_of(env: AbstractEnv) -> LaneDriver:
    """The driver for this kind of env."""
    takes_turns = base.has_players(env) and env.players() and env.dynamic_style is base.SEQUENTIAL
    return TurnDriver(env) if takes_turns else LaneDriver(env)

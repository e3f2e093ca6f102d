"""`LaneDriver`: steps one of `make_vec`'s envs, wherever it lives, and reports what it shows."""

from __future__ import annotations

import functools
import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlcore._base import runtime
from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import stored
from rlcore._persist.state import Keeper, Saved, Stateful
from rlcore.envs import masks
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    WholeStep,
    advance,
    ask,
    begin,
    has_lanes,
    is_masked,
    layers_of,
    ledger_of,
    whole_step,
    written_act,
)
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import legal_set, mask_of, require_methods
from rlcore.envs.traits import EnvTraits
from rlcore.envs.vector.backend import Attribute, LaneSpaces

Observed = tuple[Any, Any, Any]
"""What a player observes: its state, its legal actions and its info."""
Report = Sequence[Any]
"""What a lane reports, as a plain tuple because one is made for each lane at each step.

A single agent's is what Gymnasium's `step` gives, and then the legal actions if they are
restricted. A game's holds each player's `Observed` or None, their rewards, three bytes for each
(terminated, truncated and playing), and the global state. If players take turns, it goes on with
the index of the player to move, and what each player was paid since its own move.
"""
_PROCESS = uuid.uuid4().hex  # Processes on two machines may have one id.


@stored("env", "is_lost", optional=["is_lost"])
class LaneDriver(Stateful):
    """The commands that one lane's env takes."""

    _has_own_act = is_lost = False

    def __init__(self, env: AbstractEnv) -> None:
        self.env = env
        if has_lanes(env):
            raise UsageTypeError(
                f"make_vec's function must make a single env, not {env!r}, which has lanes already."
            )
        require_methods(env)
        self.has_global_state = bool(self.players) and hasattr(env, "global_state")

    @functools.cached_property
    def players(self) -> Sequence[Player]:
        """The env's players; a single agent's has none."""
        return EnvTraits.of(self.env).players

    def describe(self) -> tuple[LaneSpaces, str, tuple[str, int]]:
        """The env's spaces, its name, and what tells it from any other env."""
        env, players = self.env, self.players or (None,)
        states = {player: ask(env.state_space, player) for player in players}
        actions = {player: ask(env.action_space, player) for player in players}
        identity = _PROCESS, id(layers_of(env)[-1])
        return LaneSpaces(states, actions, self.has_global_state), repr(env), identity

    def takes_turns(self) -> bool:
        """Whether the env is a game whose players take turns."""
        return False

    def seed(self, seed: int) -> None:
        """Seed the env."""
        self.env.seed(seed)

    def reset(self) -> Report:
        """Reset the env and read it."""
        begin(self.env)
        self.is_lost = False
        self._choose_step(whole_step(self.env))
        return self._read(paid=False)

    def replace_lost(self, seed: int) -> None:
        """Take the place of a lane that was lost. Its episode ends at the next step, unread."""
        self.seed(seed)
        begin(self.env)
        self.is_lost = True
        self._choose_step(None)

    def _choose_step(self, quick: WholeStep | None) -> None:
        """Have `act` be the env's whole step, if it has one. As an attribute it costs no call."""
        if (step := _no_step if self.is_lost else quick) is not None or self._has_own_act:
            vars(self).pop("act", None)
            vars(self).update({"act": step} if step else {}, _has_own_act=step is not None)

    def act(self, action: object) -> Report:
        """Step the env and read it."""
        before = self.env.active_players() if self.players else ()
        advance(self.env, action)
        return self._read(paid=True, before=before)

    def _read(self, paid: bool, before: Sequence[Player] = ()) -> Report:
        env: Any = self.env
        if not self.players:
            reward = as_reward(env.reward(), env) if paid else 0.0
            step = env.state(), reward, env.is_terminated(), env.is_truncated(), env.info()
            return (*step, self._legal(None)) if is_masked(env) else step
        playing, players = env.active_players(), self.players
        return (
            [self._observed(p) if p in playing or p in before else None for p in players],
            [as_reward(env.reward(p), env) if paid else 0.0 for p in players],
            b"".join([self._flags(p, p in playing) for p in players]),
            env.global_state() if self.has_global_state else None,
        )

    def _flags(self, player: Player, is_playing: bool) -> bytes:
        ends = self.env.is_terminated(player), self.env.is_truncated(player)
        return bytes((bool(ends[0]), bool(ends[1]), is_playing))

    def _observed(self, player: Player) -> Observed:
        return self.env.state(player), self._legal(player), self.env.info(player)

    def _legal(self, player: Player) -> Any:
        if not is_masked(self.env):
            return None
        mask = mask_of(self.env, player)
        return legal_set(self.env, player) if mask is None else mask

    def ends(self) -> list[tuple[bool, bool]]:
        """Whether each player is terminated now, and whether it is truncated."""
        flags = self.env.is_terminated, self.env.is_truncated
        return [(bool(ask(flags[0], p)), bool(ask(flags[1], p))) for p in self.players or (None,)]

    def legal_sets(self) -> list[Any]:
        """What is legal now for each player that is in the game."""
        playing = self.env.active_players() if self.players else (None,)
        return [self._legal(p) if p in playing else None for p in self.players or (None,)]

    def get_attr(self, name: str) -> Any:
        """Read one of the env's attributes."""
        return self.env.get_attr(name)

    def peek(self, name: str) -> Attribute:
        """Read an attribute that may be a method."""
        return Attribute.of(self.env.get_attr(name))

    def set_attr(self, name: str, value: object) -> None:
        """Set one of the env's attributes."""
        self._note_change()
        self.env.set_attr(name, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call one of the env's methods."""
        self._note_change()
        return self.env.call(name, *args, **kwargs)

    def _note_change(self) -> None:
        """The env may be about to change, though it takes no step."""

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
        self.is_lost = saved.take("is_lost", False)
        self._note_change()
        self._choose_step(None)
        super()._load_state(saved)

    def close(self) -> None:
        """Close the env."""
        self.env.close()


def _no_step(action: object) -> None:
    return None


class TurnDriver(LaneDriver):
    """Drives a game whose players take turns.

    What a waiting player sees is left out until `observe_all`, as hardly anyone asks for it.
    """

    def __init__(self, env: AbstractEnv) -> None:
        super().__init__(env)
        self.places = {player: place for place, player in enumerate(self.players)}
        self.all_playing = b"\0\0\1" * len(self.players)
        self.written_act = written_act(env)
        self.movers: Sequence[Player] = ()  # As last read, or none if that may have changed.
        self.mask_shapes = {
            player: (int(space.n),) if type(space := env.action_space(player)) is Discrete else None
            for player in self.players
        }
        runtime.restore_quick_attributes(self)

    def takes_turns(self) -> bool:
        return True

    def act(self, action: object) -> Report:
        env, players, movers, act = self.env, self.players, self.movers, self.written_act
        if act is None or not movers:
            advance(env, action)
            return self._report([as_reward(env.reward(player), env) for player in players])
        act(env, action)  # Keeping the ledger here spares asking again who moved, and for what.
        paid = {player: as_reward(env.reward(player), env) for player in players}
        ledger_of(env).record(movers, paid, action)
        return self._report([*paid.values()])

    def _note_change(self) -> None:
        self.movers = ()

    def _legal(self, player: Player) -> Any:
        if (shape := self.mask_shapes[player]) is None or not is_masked(self.env):
            return super()._legal(player)
        mask = self.env.legal_action_space_mask(player)
        if type(mask) is np.ndarray and mask.dtype == bool and mask.shape == shape:
            return mask
        return masks.as_mask(self.env.action_space(player), mask)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"written_act": None}  # Pickled by name, it would be the other `act`.

    def observe_all(self) -> list[Observed | None]:
        """What each player that is in the game sees."""
        playing = () if self.is_lost else self.env.active_players()
        return [self._observed(player) if player in playing else None for player in self.players]

    def head_start(self, player: Player) -> float:
        """What `player` was paid before its first move."""
        ledger = ledger_of(self.env)
        return ledger.before_first_move.get(player, ledger.since_move.get(player, 0.0))

    def _read(self, paid: bool, before: Sequence[Player] = ()) -> Report:
        return self._report([0.0] * len(self.players))

    def _report(self, rewards: list[float]) -> Report:
        env: Any = self.env
        players, playing = self.players, env.active_players()
        seen: list[Observed | None] = [None] * len(players)
        flags, has_mover = self.all_playing, True
        if len(playing) < len(players):
            each = [b"\0\0\1" if p in playing else self._flags(p, False) for p in players]
            seen = [
                self._observed(p) if any(f[:2]) else None
                for p, f in zip(players, each, strict=True)
            ]
            flags = b"".join(each)
            # A game that is over may have no player to name. One that was only cut off still has.
            has_mover = bool(playing) or b"\0\1\0" in each
        turn = self.places.get(mover := env.current_player()) if has_mover else None
        self.movers = ()
        if turn is not None and mover in playing:
            self.movers, seen[turn] = (
                (mover,),
                (env.state(mover), self._legal(mover), env.info(mover)),
            )
        since = [*map(ledger_of(env).since_move.get, players, _NOTHING)]
        whole = env.global_state() if self.has_global_state else None
        return seen, rewards, flags, whole, turn or 0, since


_NOTHING = itertools.repeat(0.0)


def driver_of(env: AbstractEnv) -> LaneDriver:
    """The driver for this kind of env."""
    traits = EnvTraits.of(env)
    return TurnDriver(env) if traits.players and traits.takes_turns else LaneDriver(env)

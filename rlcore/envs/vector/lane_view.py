"""One lane of a `VectorEnv` as a single env."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore._persist.state import BorrowedGenerator
from rlcore.envs import masks, spaces
from rlcore.envs.base import AbstractEnv, Player, delegated, known_player
from rlcore.envs.queries import by_player, is_legal, per_player, random_action
from rlcore.envs.vector.answers import copied
from rlcore.envs.vector.backend import BoundMethod


class LaneView(AbstractEnv):
    """One lane of a `VectorEnv`, or of a player's view of one, as a single env.

    It takes no steps, since the whole env takes them.
    """

    _lanes: Any
    _sets_all_lanes = False
    rng = BorrowedGenerator("_lanes")
    _masked, _backend = delegated("_lanes._masked"), delegated("_lanes._holder._lane_backend")

    def __init__(self, lanes: Any, lane: int) -> None:
        own = {"_lanes": lanes, "_seat": (lane, lanes._seat[1]), "_multiplayer": lanes._multiplayer}
        vars(self).update(own, lane=lane)
        if lanes._seat[1] is not None:
            vars(self).update(player=lanes.player, game=lanes.game[lane])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        lanes = self._lanes._holder
        if name == "current_player" and lanes._takes_turns:
            return lambda: lanes.players()[lanes._lane_batch.turns[self.lane]]
        if name == "global_state" and self._backend.spaces.has_global_state:
            return lambda: trees.take(self._lanes.global_state(), self.lane)
        if name in ("current_player", "global_state"):
            raise AttributeError(name)
        value = self._backend.peek(self.lane, name)
        return functools.partial(self.call, name) if value is BoundMethod else value

    def get_attr(self, name: str) -> Any:
        return self._lanes.get_attr(name, self.lane)[0]

    def set_attr(self, name: str, value: object) -> None:
        self._lanes.set_attr(name, value, None if self._sets_all_lanes else self.lane)

    __setattr__ = set_attr

    def call(self, name: str, *args: object, **kwargs: object) -> Any:
        return self._lanes.call(name, *args, lanes=self.lane, **kwargs)[0]

    def reset(self) -> None:
        self.act(None)

    def act(self, action: object) -> None:
        raise UsageError(f"{self!r} is a view and takes no steps. Use the whole env, or copy().")

    @per_player
    def state(self, player: Player) -> Any:
        # It is a copy, so that a hook that scales it in place changes nobody else's.
        if type(rows := self._lanes.state(player)) is np.ndarray and rows.ndim > 1:
            return rows[self.lane].copy()
        state = trees.tree_map(lambda part: copied(part[self.lane]), rows)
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

    def state_space(self, player: Player = None) -> Any:
        return self._lanes.state_space(player)

    def action_space(self, player: Player = None) -> Any:
        return self._lanes.action_space(player)

    @per_player
    def legal_action_space(self, player: Player) -> Any:
        legal = self._lanes._holder._whole_columns(player).legal
        if legal is None or (own := legal[self.lane]) is None:
            return AbstractEnv.legal_action_space(self, player)
        return own if legal.ndim == 1 else masks.legal_from_mask(self.action_space(player), own)

    @per_player
    def legal_action_space_mask(self, player: Player) -> Any:
        return self._lanes.legal_action_space_mask(player)[self.lane]

    def players(self) -> Any:
        return self._lanes.players()

    def active_players(self) -> Sequence[Player]:
        lanes = self._lanes._holder
        return [player for player in lanes.players() if lanes._columns(player).playing[self.lane]]

    def view(self, player: Player) -> Any:
        seats = self._lanes._holder._seat_views
        view = seats[player if player in seats else known_player(self, player)][self.lane]
        return setting_all_lanes(view) if self._sets_all_lanes else view

    def copy(self) -> AbstractEnv:  # type: ignore[override]
        if (player := self._seat[1]) is not None:
            return self.game.copy().view(player)  # type: ignore[no-any-return]
        single = self._backend.copy_lane(self.lane)
        return OneLane(self._lanes.copy(), self.lane) if single is None else single

    def render(self) -> Any:
        return self.call("render")

    def __repr__(self) -> str:
        return f"{self._lanes!r}[{self.lane}]"

    def _head_start(self) -> float:
        lane, player = self._seat
        if player is None or not self._backend.takes_turns:
            return 0.0
        return float(self._backend.send("head_start", player, lanes=[lane])[0])

    def _layers(self) -> list[Any]:
        return [self, *self._lanes._layers()]


@stored(tag="_OneLane")
class OneLane(LaneView):
    """A single env made of a private copy of all lanes, for lanes that can't be taken apart.

    The other lanes wait if they can, and otherwise play along unseen.
    """

    _sets_all_lanes = True  # All lanes may share an attribute, and only this one is seen.
    view = AbstractEnv.view

    def __init__(self, lanes: Any, lane: int) -> None:
        super().__init__(lanes, lane)
        vars(self)["_seat"] = (0, None)

    def seed(self, seed: int) -> None:
        self._lanes.seed(seed)
        if self._backend.can_pause:
            self._lanes.unwrapped._lane_backend.call([self.lane], "seed", seed)

    def reset(self) -> None:
        self._lanes.reset(self.lane if self._backend.can_pause else None)

    def act(self, action: object) -> None:
        lanes = self._lanes
        if (backend := self._backend).can_pause:
            backend.set_active(np.arange(lanes.n) == self.lane)
        elif (ended := lanes.is_done() | ~lanes.active).any():
            lanes.reset(ended)
        if not self._multiplayer:
            lanes.act(self._for_all(action, None))
            return
        own = by_player(self, action)
        blanks = {p: spaces.placeholder(lanes.action_space(p)) for p in lanes.active_players()}
        lanes.act({p: self._for_all(own.get(p, blank), p) for p, blank in blanks.items()})

    def _for_all(self, action: object, player: Player) -> Any:
        """A batch with `action` in this lane, and in each other lane where it is legal."""
        lanes = self._lanes
        space, columns = lanes.action_space(player), lanes._holder._columns(player)
        batch = trees.tree_map(lambda row: row.repeat(lanes.n, 0), spaces.stack(space, [action]))
        if columns.legal is None:
            return batch
        others = lanes.active & columns.playing & (np.arange(lanes.n) != self.lane)
        if type(space) is Discrete:
            return np.where(others, columns.legal.argmax(axis=1) + space.start, batch)
        rows, rng = spaces.unstack(space, batch), np.random.default_rng(0)
        for lane in others.nonzero()[0].tolist():
            if not is_legal(lanes[lane], action, player):
                rows[lane] = random_action(lanes[lane], rng, player)
        return spaces.stack(space, rows)

    def copy(self) -> Self:
        return twin_of(self, {id(self._lanes): self._lanes.copy()})

    def close(self) -> None:
        self._lanes.close()


def setting_all_lanes(env: AbstractEnv) -> AbstractEnv:
    """`env` or, if it is a lane's view, one like it whose `set_attr` reaches every lane."""
    if type(env) is not LaneView:
        return env
    view = LaneView(env._lanes, env.lane)
    vars(view)["_sets_all_lanes"] = True
    return view

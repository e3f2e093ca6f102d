"""Wrappers that change how time passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import SEQUENTIAL, Player, ask, forwarding, is_masked, query
from rlcore.envs.ledger import as_reward
from rlcore.envs.vector.arrays import ArrayEnv
from rlcore.envs.vector.base import backend_of, require_lane_resets
from rlcore.wrappers import lanewise
from rlcore.wrappers._common import EpisodicWrapper
from rlcore.wrappers.lanewise import Marks, where
from rlcore.wrappers.rewards import PayingWrapper


@stored(steps="_steps")
class MaxTimeoutEnv(EpisodicWrapper):
    """Truncates each episode after `max_steps` calls of `act`, whichever players make them."""

    _unsaved = ("max_steps",)
    _steps: Any = 0

    def __init__(self, env: EnvLike, max_steps: int | Sequence[int] | np.ndarray) -> None:
        super().__init__(env)
        limit: Any = max_steps
        if self._vector and np.shape(limit) == (self.n,):
            self.max_steps: Any = np.array([checks.count("max_steps", own) for own in limit])
        else:
            self.max_steps = checks.count("max_steps", limit)
        require_lane_resets(self.env)

    def _forget_episode(self, lanes: Marks) -> None:
        self._steps = where(lanes, 0, self._steps)

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        self.env.act(action, *args, **kwargs)
        self._steps = self._steps + lanewise.active(self.env)

    @query
    def is_truncated(self, player: Player = None) -> Any:
        truncated = ask(self.env.is_truncated, player)
        is_late = lanewise.without(self._steps >= self.max_steps, truncated)
        if not lanewise.any_of(is_late):
            return truncated
        return where(ask(self.env.is_done, player), truncated, is_late)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, {self.max_steps})"


class RepeatActionEnv(PayingWrapper):
    """Takes each action `n` times and pays the sum of the rewards.

    It stops early when the episode ends, the action turns illegal, or a player joins or leaves.
    """

    _unsaved = ("_n",)

    def __init__(self, env: EnvLike, n: int) -> None:
        super().__init__(env)
        self._n = checks.count("n, the number of repeats,", n)
        if self._multiplayer and self.dynamic_style is SEQUENTIAL:
            raise UsageError(
                f"The players of {self.env!r} take turns, so a repeated action would be played "
                "for the next player. Leave RepeatActionEnv out, or use the game's parallel form."
            )
        if self._vector and not self._can_pause_lanes():
            raise UsageError(
                f"RepeatActionEnv stops early in some lanes, and those of {self.env!r} can't wait "
                "for the others. Repeat the action in the env's own act, or wrap inside the "
                "factory: make_vec(lambda: RepeatActionEnv(make(...), ...), n)."
            )

    def _can_pause_lanes(self) -> bool:
        """An `ArrayEnv` can pause a lane only where its episode has ended."""
        stops_only_at_ends = not (self._multiplayer or is_masked(self.env))
        is_array_env = isinstance(self.unwrapped, ArrayEnv)
        return bool(backend_of(self.env).can_pause) or (is_array_env and stops_only_at_ends)

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        env = self.env
        players, before = lanewise.playing(env), lanewise.active(env)
        paid, going = dict.fromkeys(players, 0.0), before
        try:
            for repeat in range(self._n):
                if repeat:
                    if not lanewise.any_of(going := self._going_on(going, action, players)):
                        break
                    lanewise.leave_active(env, going)
                env.act(action, *args, **kwargs)
                for player in players:
                    reward = ask(env.reward, player)
                    paid[player] += reward if self._vector else as_reward(reward, env)
        finally:
            lanewise.leave_active(env, before)
        self._paid = paid

    def _going_on(self, going: Marks, action: object, players: dict[Player, Marks]) -> Marks:
        """The lanes among `going` in which the action may be taken once more."""
        env = self.env
        going = lanewise.without(going, env.is_done())
        for player, lanes in lanewise.playing(env).items() if self._multiplayer else ():
            going = going & (lanes == players[player])
        if not is_masked(env):
            return going
        lanewise.leave_active(env, going)  # A player who has just joined has no action here.
        return lanewise.allowing(env, action, going)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, {self._n})"

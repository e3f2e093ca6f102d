"""Wrappers that change what a step pays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlcore._base.checks import name_of
from rlcore._persist.names import stored
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import Player, ask, forwarding
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import per_player
from rlcore.envs.vector import answers
from rlcore.envs.vector.base import backend_of
from rlcore.wrappers import lanewise
from rlcore.wrappers._common import EpisodicWrapper, FunctionWrapper, detached, seat_env
from rlcore.wrappers.lanewise import Marks, where


@stored(paid="_paid")
class PayingWrapper(EpisodicWrapper):
    """Works out each step's rewards once, in `act`, so a function may be noisy or keep state."""

    def _forget_episode(self, lanes: Marks) -> None:
        self._paid: dict[Player, Any] = {}

    @per_player
    def reward(self, player: Player) -> Any:
        return self._paid.get(player, 0.0)


class _RewardWrapper(FunctionWrapper, PayingWrapper):
    def _argument(self, player: Player) -> Any:
        reward = ask(self.env.reward, player)
        return detached(reward) if self._vector else reward

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        before = lanewise.playing(self.env)
        self.env.act(action, *args, **kwargs)
        after = lanewise.playing(self.env) if self._multiplayer else before
        self._paid = {p: self._pay(p, lanes | after[p]) for p, lanes in before.items()}

    def _pay(self, player: Player, present: Marks) -> Any:
        """A step cost must not go on charging a player that has left, or has yet to join."""
        env = self.env
        if not lanewise.any_of(present):
            return ask(env.reward, player)
        paid = lanewise.apply(self._f, self._argument(player), present, blank=float)
        if not self._vector:
            return as_reward(paid, self)
        if isinstance(paid, list):
            paid = [as_reward(reward, self) for reward in paid]
        paid = answers.numbers(backend_of(self), name_of(self._f), paid, float)
        return paid if lanewise.all_of(present) else where(present, paid, ask(env.reward, player))


class RewardTransformedEnv(_RewardWrapper):
    """Pays `f(reward)` for each step, to each player in the game."""

    def __init__(self, env: EnvLike, f: Callable[[Any], Any]) -> None:
        super().__init__(env, f, "f(reward)")


class RewardOverriddenEnv(_RewardWrapper):
    """Pays `f(env)` for each step, where `env` is the wrapped env after the step.

    With several players, `f` is called with the view of each player in the game; the view's
    `reward()` is what that one step paid.
    """

    def __init__(self, env: EnvLike, f: Callable[[Any], Any]) -> None:
        super().__init__(env, f, "f(env)")

    def _argument(self, player: Player) -> Any:
        return seat_env(self.env, player)

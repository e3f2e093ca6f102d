"""`evaluate`: play some episodes without learning, and report their returns."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._runner.episodes import EVALUATION_LIMIT
from rlcore._runner.session import PlaySession
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook, HookLike
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.core.stop import AbstractStopCondition, Condition
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    has_players,
    known_player,
    seat_of,
)
from rlcore.envs.vector.base import (
    VectorEnv,
)
from rlcore.loop import play


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    With several players and no `player=`, `returns`, `mean` and `std` are dicts by player.

    Attributes:
        returns: Each episode's total reward.
        lengths: Each episode's number of steps.
        infos: Each episode's last `info()`.
    """

    returns: Any
    lengths: list[int]
    infos: list[Any] = dataclasses.field(repr=False)

    @property
    def mean(self) -> Any:
        """The mean return; NaN if an enclosing run's stop came before any episode ended."""
        return self._summary(np.mean)

    @property
    def std(self) -> Any:
        """The standard deviation of the returns."""
        return self._summary(np.std)

    def _summary(self, statistic: Callable[[Any], Any]) -> Any:
        def of(returns: list[float]) -> float:
            return float(statistic(returns)) if returns else math.nan

        if isinstance(self.returns, dict):
            return {player: of(returns) for player, returns in self.returns.items()}
        return of(self.returns)


def evaluate(
    agent: AgentLike,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int | None = None,
    greedy: bool = True,
    max_episode_steps: int = EVALUATION_LIMIT,
    player: Player = None,
    hook: HookLike = None,
) -> Evaluation:
    """Play `episodes` episodes without changing the agent. It is safe inside a run's hook.

    Args:
        agent: As for `run`.
        env: As for `run`. Each lane plays an equal share, so short episodes are not favoured.
        episodes: How many to play.
        seed: Fixes the episodes.
        greedy: False keeps the agent's exploration or sampling.
        max_episode_steps: Longer episodes are truncated.
        player: Whose returns to report, in an env with several players.
        hook: Watches the episodes, as `RecordVideo` does.
    """
    limit = checks.count("max_episode_steps", max_episode_steps)
    return play_episodes(agent, env, episodes, seed, greedy, limit, player, hook)


def play_episodes(
    agent: AgentLike,
    env: EnvLike,
    episodes: int,
    seed: int | None,
    greedy: bool,
    limit: int,
    player: Player,
    hook: HookLike,
    reset_condition: Condition | None = None,
) -> Evaluation:
    """`evaluate`, with episodes that a reset condition may end."""
    collector = _Collector(checks.count("episodes", episodes), player)
    parts = agent, env, _HasAll(collector), [collector, hook]
    play(PlaySession(*parts, seed, False, greedy, limit, reset_condition=reset_condition))
    return collector.result


class _Collector(AbstractHook):
    def __init__(self, episodes: int, player: Player) -> None:
        self.episodes, self.player = episodes, player

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        lanes = env.n if isinstance(env, VectorEnv) else 1
        self.owed = [(self.episodes + lanes - 1 - lane) // lanes for lane in range(lanes)]
        if self.player is not None:
            known_player(env, self.player)
        by_player = has_players(env) and self.player is None
        self.result = Evaluation({p: [] for p in env.players()} if by_player else [], [], [])

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        lane, result = seat_of(env)[0], self.result
        if not self.owed[lane]:
            return
        self.owed[lane] -= 1
        episode = current_run().episode_in(lane)
        if isinstance(result.returns, dict):
            for player, returns in result.returns.items():
                returns.append(episode.total_reward[player])
            info = {player: env.info(player) for player in result.returns}
        else:
            result.returns.append(episode.reward_of(self.player))
            info = env.info() if self.player is None else env.info(self.player)
        result.lengths.append(episode.length)
        result.infos.append(copy.copy(info))


class _HasAll(AbstractStopCondition):
    batched = True
    _unsaved = ("_collector",)

    def __init__(self, collector: _Collector) -> None:
        self._collector = collector

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return len(self._collector.result.lengths) >= self._collector.episodes

    def _share_done(self) -> float:
        return len(self._collector.result.lengths) / self._collector.episodes

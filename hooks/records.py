"""Hooks that keep a list of what happened."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    Seat,
    head_start,
    known_player,
    payouts_of,
    seat_of,
    steps_taken,
)
from rlcore.hooks.tally import Outcomes, Tally, seats_of


class _Overridable:
    """A read-only property, whose name a subclass may still use for an attribute of its own."""

    def __init__(self, read: Callable[[Any], object]) -> None:
        self.read = read

    def __get__(self, hook: object, cls: type | None = None) -> Any:
        return self if hook is None else self.read(hook)


@stored("rewards")
class _Rewards(AbstractHook):
    """Keeps `rewards` as one list, or for a whole game as a list for each player."""

    batched = True
    _waits_for_episodes = True
    _unsaved = ("player",)

    def __init__(self, player: Player = None) -> None:
        super().__init__()
        self.player = player
        self.rewards: Any = []

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self.player is not None and self.player != seat_of(env)[1]:
            known_player(env, self.player)
        players = list(env.players()) if self.player is None else []
        if players != (list(self.rewards) if isinstance(self.rewards, dict) else []):
            if self.rewards:
                raise UsageError(
                    f"{self!r} holds the rewards of other players than {env!r} has. Use a new one."
                )
            self.rewards = {player: [] for player in players}

    def _record(self, by_player: Mapping[Player, Sequence[Any]]) -> None:
        if isinstance(self.rewards, dict):
            for player, entries in by_player.items():
                self.rewards[player].extend(entries)
        else:
            self.rewards.extend(by_player[None if None in by_player else self.player])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.player is None else f'player={self.player!r}'})"


class TotalRewardPerEpisode(_Rewards, Tally):
    """Records each finished episode's return.

    Args:
        player: Whose return to record, in an env with several players.

    Attributes:
        rewards: The returns, in the order the episodes ended. For a game with no `player`,
            a dict of such lists by player.
        reward: The return so far of the episode under way. On lanes, an array.
    """

    @_Overridable
    def reward(self) -> Any:
        so_far = self._so_far(0)
        return (
            so_far[self.player] if isinstance(so_far, dict) and self.player is not None else so_far
        )

    def _add_episodes(self, env: AbstractEnv, ended: Outcomes) -> None:
        self._record(ended.returns)


@stored(open="_open")
class RewardsPerEpisode(_Rewards):
    """Records every reward of each finished episode.

    Args:
        player: Whose rewards to record, in an env with several players.

    Attributes:
        rewards: A list of rewards for each episode. For a game with no `player`, a dict of such
            lists by player.
    """

    def __init__(self, player: Player = None) -> None:
        super().__init__(player)
        self._open: dict[Seat, list[float]] = defaultdict(list)

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        for seat in seats_of(env).values():
            self._open.pop(seat, None)

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        opened = self._open
        for seat, reward in payouts_of(env):
            opened[seat].append(reward)

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        by_player = {player: self._open.pop(seat, []) for player, seat in seats_of(env).items()}
        if paid := head_start(env):
            by_player[None][:1] = [paid + sum(by_player[None][:1])]
        self._record({player: [rewards] for player, rewards in by_player.items()})


@stored("steps")
class StepsPerEpisode(Tally):
    """Records each finished episode's length. In a `MultiAgentHook`, that is the player's moves.

    Attributes:
        steps: The lengths, in the order the episodes ended.
        count: The steps so far of the episode under way. On lanes, an array.
    """

    _waits_for_episodes = True

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[int] = []

    @_Overridable
    def count(self) -> Any:
        return self._so_far(1)

    def _add_episodes(self, env: AbstractEnv, ended: Outcomes) -> None:
        self.steps.extend(ended.lengths)


@stored("times")
class TimePerStep(AbstractHook):
    """Records the seconds that each step took, learning and hooks included.

    Args:
        max_steps: Keep only the times of the latest so many steps.

    Attributes:
        times: One entry for each env step. Lanes that step together share the time equally.
    """

    batched = True
    _unsaved = ("_last", "max_steps")

    def __init__(self, max_steps: int | None = None) -> None:
        self.max_steps = max_steps if max_steps is None else checks.count("max_steps", max_steps)
        self.times: list[float] = []
        self._last = time.perf_counter()

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._last = time.perf_counter()

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if steps := steps_taken(env):
            now = time.perf_counter()
            self.times += [(now - self._last) / steps] * steps
            self._last = now
            if self.max_steps is not None:
                del self.times[: -self.max_steps]

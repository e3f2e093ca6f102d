"""The hooks that record rewards, lengths and times, and `Tally`, which adds up episodes."""

import copy
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.core.context import Episode, active, outwards
from rlcore.core.hook import AbstractHook, takes_all_lanes, when_nested
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    Seat,
    has_lanes,
    has_players,
    head_start,
    known_player,
    payouts_of,
    seat_of,
    steps_taken,
)


def _seats_of(env: AbstractEnv) -> dict[Player, Seat]:
    """The seats in one lane: by player for a whole game, else the one seat under None."""
    if has_players(env):
        return {player: (seat_of(env)[0], player) for player in env.players()}
    return {None: seat_of(env)}


def returns_of(episodes: Sequence[Episode]) -> dict[Player, list[float]]:
    """The episodes' returns by player, or under None."""
    totals = [episode.total_reward for episode in episodes]
    if not isinstance(totals[0], dict):
        return {None: totals}
    return {player: [total[player] for total in totals] for player in totals[0]}


@stored(open="_tallies")
class Tally(AbstractHook):
    """Adds up rewards and steps by seat, so it works on lanes, games and players' views alike."""

    batched = True

    @functools.cached_property
    def _tallies(self) -> dict[Seat, list[Any]]:
        """Each seat's return and length. It is made late, as a subclass may skip `__init__`."""
        return {}

    @when_nested
    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._tallies:
            for seat in _seats_of(env).values():
                self._tallies.pop(seat, None)

    @when_nested
    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not self._stands_in_run() and isinstance(env, AbstractEnv):  # A dataset pays nothing.
            for seat, reward in payouts_of(env):
                tally = self._tallies.setdefault(seat, [0.0, 0])
                tally[0] += reward
                tally[1] += 1

    @takes_all_lanes
    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if (run := active.run) is None or not self._stands_in_run():
            self._add_episodes(env, [self._close_tallies(env)])
        elif run.traits.lanes is None or has_lanes(env):
            self._add_episodes(env, run.finished)
        else:
            self._add_episodes(env, [run.episode_in(seat_of(env)[0])])

    def _add_episodes(self, env: AbstractEnv, ended: Sequence[Episode]) -> None:
        """Take the episodes that have just ended in `env`, which is one lane or all of them."""
        raise NotImplementedError

    def _stands_in_run(self) -> bool:
        # A hook of the run itself reads the run's count, which is complete even if a resumed script
        # has only just added the hook.
        for hook in () if (run := active.run) is None else run.hooks:  # noqa: SIM110 (Quicker.)
            if hook is self:
                return True
        return False

    def _so_far(self, column: int) -> Any:
        """The return (column 0) or the length (1) of the episode under way, or of each lane's."""
        for run in outwards(active.run):
            if run.open_episodes is not None and any(hook is self for hook in run.hooks):
                so_far = copy.deepcopy((run.open_episodes.total, run.open_episodes.length)[column])
                return so_far.get(None, so_far) if isinstance(so_far, dict) else so_far
        by_lane = {lane: tally[column] for (lane, _), tally in self._tallies.items()}
        if active.run is None or (lanes := active.run.traits.lanes) is None:
            return by_lane.get(0, (0.0, 0)[column])
        return np.array([by_lane.get(lane, 0) for lane in range(lanes)])

    def _close_tallies(self, env: AbstractEnv) -> Episode:
        tallies = {p: self._tallies.pop(seat, [0.0, 0]) for p, seat in _seats_of(env).items()}
        totals = {player: head_start(env) + total for player, (total, _) in tallies.items()}
        length = max(length for _, length in tallies.values())
        return Episode(seat_of(env)[0], length, totals.get(None, totals))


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
        is_by_player = isinstance(so_far, dict) and self.player is not None
        return so_far[self.player] if is_by_player else so_far

    def _add_episodes(self, env: AbstractEnv, ended: Sequence[Episode]) -> None:
        self._record(returns_of(ended))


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
        for seat in _seats_of(env).values():
            self._open.pop(seat, None)

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        opened = self._open
        for seat, reward in payouts_of(env):
            opened[seat].append(reward)

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        by_player = {player: self._open.pop(seat, []) for player, seat in _seats_of(env).items()}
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

    def _add_episodes(self, env: AbstractEnv, ended: Sequence[Episode]) -> None:
        self.steps.extend([episode.length for episode in ended])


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

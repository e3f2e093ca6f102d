"""The base of hooks that need each episode's return and length."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlcore._persist.names import stored
from rlcore.core.context import active, current_run, outwards
from rlcore.core.hook import AbstractHook, takes_all_lanes, when_nested
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import (
    AbstractEnv,
    Player,
    Seat,
    has_lanes,
    has_players,
    head_start,
    payouts_of,
    seat_of,
)


def seats_of(env: AbstractEnv) -> dict[Player, Seat]:
    """The seats in one lane: by player for a whole game, else the one seat under None."""
    if has_players(env):
        return {player: (seat_of(env)[0], player) for player in env.players()}
    return {None: seat_of(env)}


class Outcomes(NamedTuple):
    """Some episodes that ended on one step. The returns are by player, as in `seats_of`."""

    lanes: Sequence[int]
    lengths: Sequence[int]
    returns: Mapping[Player, Sequence[float]]


def _nothing_yet() -> list[Any]:
    return [0.0, 0]


@stored(open="_tallies")
class Tally(AbstractHook):
    """Adds up rewards and steps by seat, so it works on lanes, games and players' views alike."""

    batched = True

    @functools.cached_property
    def _tallies(self) -> dict[Seat, list[Any]]:
        """Made on first use, since a subclass need not call `__init__`."""
        return {}

    @when_nested
    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._tallies:
            for seat in seats_of(env).values():
                self._tallies.pop(seat, None)

    @when_nested
    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not self._stands_in_run() and isinstance(env, AbstractEnv):  # A dataset pays nothing.
            for seat, reward in payouts_of(env):
                tally = self._tallies.setdefault(seat, _nothing_yet())
                tally[0] += reward
                tally[1] += 1

    @takes_all_lanes
    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._add_episodes(env, self._outcomes(env))

    def _add_episodes(self, env: AbstractEnv, ended: Outcomes) -> None:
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
            return by_lane.get(0, _nothing_yet()[column])
        return np.array([by_lane.get(lane, 0) for lane in range(lanes)])

    def _outcomes(self, env: AbstractEnv) -> Outcomes:
        """The episodes that have just ended in `env`, which is one lane or all of them."""
        if self._stands_in_run():
            run = current_run()
            episodes = run.finished if has_lanes(env) else [run.episode_in(seat_of(env)[0])]
            lanes, lengths, totals = zip(*episodes, strict=True)
            by_player = {player: [total[player] for total in totals] for player in env.players()}
            return Outcomes(lanes, lengths, by_player or {None: totals})
        tallies = {p: self._tallies.pop(seat, _nothing_yet()) for p, seat in seats_of(env).items()}
        returns = {player: [head_start(env) + total] for player, (total, _) in tallies.items()}
        return Outcomes([seat_of(env)[0]], [max(length for _, length in tallies.values())], returns)

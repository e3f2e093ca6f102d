"""Fitted Q evaluation of policies, beside a clone of the logged behaviour."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore.core.hook import HookLike, flatten
from rlcore.core.stop import StopAfterNSteps
from rlcore.data.dataset import Dataset, framing_of
from rlcore.offline.evidence.clone import Clone, narrowing
from rlcore.offline.evidence.least_squares import LeastSquares, Solution
from rlcore.offline.evidence.players import Player
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.evidence.starts import Starts
from rlcore.offline.querying import Actor
from rlcore.offline.values import BehaviourQ
from rlcore.policies import Linear
from rlcore.policies.fitting import fit

_FEWEST_DRAWS = 256  # Of a random policy's first action.
_IMITATION_STEPS = 300


def repeated(rows: np.ndarray, fewest: int = _FEWEST_DRAWS) -> np.ndarray:
    """`rows`, each equally often, and at least `fewest` in all."""
    return np.tile(rows, -(-fewest // len(rows)))


def moments(states: object, masks: np.ndarray | None, rows: np.ndarray) -> tuple[Any, Any]:
    """The states and masks of some rows."""
    return trees.take(states, rows), trees.take(masks, rows)


class Markov:
    """A policy as a function of the states of `data` alone, which is what a Q function needs.

    One with a memory is imitated from its own rollouts, with a short history in place of the
    memory, which is exact for a PI controller. With no rollouts, it is shown the log in order.
    """

    def __init__(self, player: Player, data: Dataset, rollouts: Rollouts | None) -> None:
        self.player, self.data = player, data
        self._seen = narrowing(data.framing, framing_of(player.data))
        self._imitation: Clone | None = None
        if player.remembers and rollouts is not None and data.framing and data.framing.history:
            log = rollouts.as_log(data)
            self._imitation = Clone(log, player.seed, _IMITATION_STEPS, history=0)

    def first(self, states: Any, masks: np.ndarray | None) -> np.ndarray:
        """Its action where an episode begins."""
        if self.player.remembers and masks is None and isinstance(states, np.ndarray):
            actions = self.player.playing(np.arange(len(states)), None)(states[:, self._seen])
        else:
            seen = states if isinstance(self._seen, slice) else states[:, self._seen]
            actions = self.player.actor(seen, masks)
        return self._limited(states, actions)

    def __call__(self, states: Any, masks: np.ndarray | None) -> np.ndarray:
        """Its action amid an episode."""
        if self._imitation is None:
            return self.first(states, masks)
        return self._limited(states, self._imitation.usual(states, masks))

    def _limited(self, states: Any, actions: np.ndarray) -> np.ndarray:
        return actions if self.data.framing is None else self.data.framing.limited(states, actions)

    @functools.cached_property
    def next_actions(self) -> np.ndarray:
        """Its action after each row of the log."""
        if self.player.remembers and self._imitation is None:
            return self._limited(self.data.next_observations, self.player.shadowing())
        return _next_actions(self.data, self)


def _next_actions(data: Dataset, actor: Actor) -> np.ndarray:
    actions = data.actions.copy()
    if len(rows := np.flatnonzero(~data.terminated)):
        actions[rows] = actor(*moments(data.next_observations, data.next_masks, rows))
    return actions


def counted_value(solution: Solution, policy: Markov, rollouts: Rollouts) -> np.ndarray:
    """FQE's value with its jackknife, less the value of the states in which the rollouts stop.

    That leaves the steps that the log's returns count. Only those states come from the model.
    """
    steps, last = rollouts.alive[:, rollouts.kept].sum(0), rollouts.states[-1]
    tails = solution.values(last, policy(last, None)) * ~rollouts.ended
    values = solution.values(rollouts.states[0], rollouts.actions[0])
    return np.asarray((values - solution.learner.settings.gamma**steps * tails).mean(1))


class ByValues:
    """Q functions that are fitted to one policy, and can then be solved for any other.

    Args:
        weights: How much each row counts; None if all count alike.
        next_actions: Those of the policy to fit; None for the logged behaviour.
    """

    def __init__(
        self,
        data: Dataset,
        settings: dict[str, Any],
        steps: int,
        seed: int,
        weights: np.ndarray | None,
        next_actions: np.ndarray | None = None,
        hook: HookLike = None,
    ) -> None:
        settings = {"members": 4, "learning_rate": Linear(3e-3, 0.0, steps), **settings}
        self.data, self.seed, self.q = data, seed, BehaviourQ(data, **settings)
        self.learner = self.q.policy.learner
        self.learner.next_actions, self.learner.row_weights = next_actions, weights
        fit(self.q, data, StopAfterNSteps(steps), flatten(hook), seed=seed)
        self._least_squares = LeastSquares(self.learner, data)

    def solve(self, next_actions: np.ndarray) -> Solution:
        """The Q function of the policy that takes these actions after each row."""
        return self._least_squares.solve(next_actions[self._least_squares.rows])

    def of_clone(self, clone: Clone, starts: Starts) -> tuple[np.ndarray, float, float]:
        """The clone's value from each start, over the steps that the log's return counts.

        It also returns its mean value with no limit on steps, by the networks and by least squares.
        """
        data, rng = self.data, np.random.default_rng([self.seed, 2])
        following = _next_actions(clone.data, lambda s, m: clone.noisy(s, m, rng))
        joined = np.flatnonzero(~(data.terminated | data.truncated))
        following[joined] = data.actions[joined + 1]  # No clone is closer than the log itself.
        solution, ends = self.solve(following), starts.rows + starts.lengths - 1
        first = trees.take(data.observations, starts.rows), data.actions[starts.rows]
        values, tails = solution.values(*first)[0], np.zeros(len(ends))
        if len(going_on := ends[is_cut := ~data.terminated[ends]]):
            last = trees.take(data.next_observations, going_on), following[going_on]
            tails[is_cut] = solution.values(*last)[0]
        counted = values - self.learner.settings.gamma**starts.lengths * tails
        return counted, float(self.learner.values(*first)[:-1].mean()), float(values.mean())

"""Fitted Q evaluation, whose last step solves for the fixed point on the networks' features.

Gradient steps leave a small bias in each backup, which the horizon multiplies. Least-squares
temporal differences (Lagoudakis and Parr 2003) have none, and need no new fit for a new policy.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from rlcore._base import trees
from rlcore.core.hook import HookLike, flatten
from rlcore.core.stop import StopAfterNSteps
from rlcore.data.dataset import Dataset, framing_of
from rlcore.offline.evidence.clone import Clone, narrowing
from rlcore.offline.evidence.players import Actor, Player
from rlcore.offline.evidence.rollouts import Rollouts, Starts
from rlcore.offline.statistics import spread_evenly
from rlcore.offline.values import BehaviourQ, ValueLearner
from rlcore.policies import Linear
from rlcore.policies.fitting import fit, shaped

_PARTS = 10  # The stretches of the log that the jackknife leaves out in turn.
_MOST_ROWS, _CHUNK = 200_000, 4_096
_RIDGE, _DAMPING = 1e-3, 0.1
_FEWEST_DRAWS = 256  # How often a random policy's first action is drawn.
_IMITATION_STEPS = 300


class Solution(NamedTuple):
    """A policy's Q function. Each of `corrections` after the first leaves some evidence out."""

    learner: ValueLearner
    corrections: np.ndarray

    def values(self, states: object, actions: np.ndarray) -> np.ndarray:
        """In raw units, (corrections, rows)."""
        found = []
        for start in range(0, len(actions), _CHUNK):
            rows = slice(start, start + _CHUNK)
            base, features, _ = self.learner.features(trees.take(states, rows), actions[rows])
            found.append(base + self.corrections @ features.T)
        low, high = self.learner.bounds
        return np.asarray(np.hstack(found).clip(low, high) * self.learner.reward_scale)


def _correction(gamma: float, gram: np.ndarray, cross: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The change of weights that zeroes the projected TD error, damped where that is ill-posed."""
    gram = gram + (_RIDGE * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    projected = np.linalg.solve(gram, cross).T
    damping = (_DAMPING * max(1 - gamma, 1e-3)) ** 2 * gram
    return np.asarray(np.linalg.solve(projected @ cross + damping, projected @ error))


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
        seen = states if isinstance(self._seen, slice) else states[:, self._seen]
        if self.player.remembers and masks is None and isinstance(states, np.ndarray):
            return self._limited(states, self.player.playing(np.arange(len(states)), None)(seen))
        return self._limited(states, self.player.actor(seen, masks))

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


class FittedQ:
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
        self._weights = np.ones(len(data)) if weights is None else weights
        rows = spread_evenly(np.flatnonzero(self._weights), _MOST_ROWS)
        self._parts = np.array_split(rows, min(_PARTS, len(rows)))
        self._can_spare_a_part = len(rows) >= 10 * _PARTS
        self._grams: dict[int, np.ndarray] = {}  # By part. They are the same for every policy.

    def solve(self, next_actions: np.ndarray) -> Solution:
        """The Q function of the policy that takes these actions after each row."""
        learner, data, gamma = self.learner, self.data, self.learner.settings.gamma
        by_part = []
        for i, part in enumerate(self._parts):
            gram: Any = self._grams.get(i, 0.0)
            cross = error = np.zeros(())
            for rows in np.array_split(part, -(-len(part) // _CHUNK)):
                now = trees.take(data.observations, rows), data.actions[rows]
                after = trees.take(data.next_observations, rows), next_actions[rows]
                (q, x, owners), (ahead, y, _) = learner.features(*now), learner.features(*after)
                rewards = shaped(learner.settings.reward_transform, data.rewards[rows])
                discounts, weighted = gamma * ~data.terminated[rows], x.T * self._weights[rows]
                cross = cross + weighted @ (x - discounts[:, None] * y)
                error = error + weighted @ (rewards / learner.reward_scale + discounts * ahead - q)
                if i not in self._grams:
                    gram = gram + weighted @ x
            by_part.append((self._grams.setdefault(i, gram), cross, error))
        totals = [np.sum(sums, axis=0) for sums in zip(*by_part, strict=True)]
        corrections = np.zeros((len(by_part) + 1, len(owners)))
        corrections[0] = _correction(gamma, *totals)
        for i, sums in enumerate(by_part):
            # For the jackknife, leave out a stretch of the log and one network's features.
            used = np.flatnonzero(owners != i % learner.settings.members)
            rest = (t - s * self._can_spare_a_part for t, s in zip(totals, sums, strict=True))
            (gram, cross, error), pair = rest, np.ix_(used, used)
            corrections[i + 1, used] = _correction(gamma, gram[pair], cross[pair], error[used])
        return Solution(learner, corrections)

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

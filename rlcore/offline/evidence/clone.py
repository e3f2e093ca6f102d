"""A stand-in for the controller that made a log, or for one whose memory can't be read."""

import dataclasses

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import trees
from rlcore.core.stop import StopAfterNSteps
from rlcore.data.dataset import Dataset, framing_of, with_framing
from rlcore.data.framing import Framing, framed_input
from rlcore.data.guide import is_inside
from rlcore.offline.algorithms.bc import BC
from rlcore.offline.evidence.players import Actor, actor_of
from rlcore.offline.statistics import places, regression, spread_evenly
from rlcore.policies import Linear, fit

_MOST_ROWS, _WIDEST, _MOST_STEPS = 50_000, 400, 1_000
_LINEAR_ENOUGH = 0.5
_KNOWS_MORE = 0.05  # The log-likelihood for each row by which the propensities may beat the clone.


def can_deepen(data: Dataset, history: int) -> bool:
    """Whether its states are rows of numbers that stay of a workable size with such a history."""
    if (framing := framing_of(data)) is None or data.actions.dtype == object:
        return False
    if len(data) < 2 * data.n_episodes:  # The history of a first step gives its own action away.
        return False
    size = dataclasses.replace(framing, history=history).size
    return size <= _WIDEST and size * len(data) <= 200_000_000


def deepened(data: Dataset, history: int) -> Dataset:
    """`data` with a framing and at least this history, if it can have them, and with no guide."""
    if (framing := framing_of(data)) is None:
        return data
    if history > framing.history and can_deepen(data, history):
        return with_framing(data, dataclasses.replace(framing, history=history))
    return data if data.framing and not framing.guide else with_framing(data, framing)


def narrowing(deep: Framing | None, shallow: Framing | None) -> slice | np.ndarray:
    """The entries of a state with more history or more readings that make one with fewer."""
    if deep is None or shallow is None or deep.size == shallow.size:
        return slice(None)
    readings = np.arange(deep.readings_end).reshape(-1, deep.width)
    actions = deep.readings_end + np.arange(shallow.size - shallow.readings_end)
    return np.append(readings[: shallow.history + 1, : shallow.width], actions)


class Clone:
    """Imitates a log's actions from its states and a short history, with no limit on its moves.

    Most plant controllers are linear, so least squares is tried first, and a network if that leaves
    much unexplained.

    Attributes:
        data: The log, with the history that the clone reads.
        misses: For Box actions, the logged ones less the clone's, in some rows.
        is_faithful: False if the log's propensities predict its actions much better than the clone
            does, as they do when whoever chose the actions knew more than the state holds.
    """

    def __init__(
        self, data: Dataset, seed: int, steps: int = _MOST_STEPS, history: int = 2
    ) -> None:
        self.data, self.seed = deepened(data, history), seed
        if (framing := self.data.framing) is not None and framing.max_change:
            free = dataclasses.replace(framing, max_change=(1e30,) * framing.action_width)
            self.data = with_framing(self.data, free)
        self.misses: np.ndarray | None = None
        self._ratios = np.ones(len(data), np.float32)
        self._actor = self._fitted(min(max(len(data) // 5, 150), steps, _MOST_STEPS))
        self.is_faithful = bool(-np.log(self._ratios).mean() < _KNOWS_MORE)

    def _fitted(self, steps: int) -> Actor:
        data, space, framing = self.data, self.data.action_space(), self.data.framing
        rows = spread_evenly(np.arange(len(data)), _MOST_ROWS)
        states, actions = trees.take(data.observations, rows), data.actions[rows]
        actors: list[Actor] = []
        if isinstance(space, Box) and framing is not None:
            flat, free = actions.reshape(len(rows), -1), is_inside(space, actions)
            free = free if free.mean() > 0.3 else free | True
            line = regression(states[free], flat[free])

            def linear(states: object, masks: object) -> np.ndarray:
                found = line(np.asarray(states)).reshape(-1, *space.shape)
                return np.asarray(found.clip(space.low, space.high), actions.dtype)

            actors.append(linear)
            self.misses = actions - linear(states, None)
            moves = flat - (states[:, framing.last_action] if framing.action_lags else flat.mean(0))
            if abs(self.misses).mean() <= _LINEAR_ENOUGH * abs(moves).mean():
                return linear
        if not isinstance(space, Box) or space.is_bounded():
            network = BC(
                data, hidden=(64, 64), batch_size=128, learning_rate=Linear(4e-3, 0, steps)
            )
            fit(network, data, StopAfterNSteps(steps), seed=self.seed)
            actors.append(actor_of(network, data, self.seed, greedy=isinstance(space, Box)))
            if data.propensity is not None:
                self._ratios = (_chances(network, data) / data.propensity).clip(1e-6)
        if not isinstance(space, Box):
            return actors[0]
        actors = actors or [lambda s, _: actions[[0] * len(next(trees.leaves(s)))]]
        misses = [actions - actor(states, None) for actor in actors]
        # The network is judged on the rows that it learned from, so it must win clearly.
        best = int(len(actors) > 1 and misses[1].std() < 0.9 * misses[0].std())
        self.misses = misses[best]
        return actors[best]

    def weights(self, since: int = 0) -> np.ndarray | None:
        """For each row, its weight in a fit of what actions do; None if all count alike.

        If the plant changed until `since`, the rows before count for nothing, and the latest count
        most. If the log's maker knew more than the state, inverse propensities make the rows look
        as if the clone had chosen the actions.
        """
        if self.is_faithful and not since:
            return None
        weights = np.arange(1.0 - since, len(self.data) + 1 - since).clip(0) ** 2 if since else 1.0
        if not self.is_faithful:  # The state holds the last action, which must be reweighted too.
            earlier = np.where(places(self.data)[0] > 0, np.roll(self._ratios, 1), 1)
            weights = weights * self._ratios * earlier
        return np.asarray(weights / np.mean(weights), np.float32)

    def usual(self, states: object, masks: np.ndarray | None = None) -> np.ndarray:
        """Its action in states of `data`, without the log's noise."""
        return self._actor(states, masks)

    def retracing(self, states: object, rows: np.ndarray) -> np.ndarray:
        """Its actions, plus what it misses in these rows: in the logged states, the logged ones."""
        actions, data = self.usual(states), self.data
        if not isinstance(space := data.action_space(), Box):
            return actions
        retraced = actions + data.actions[rows] - self.usual(data.observations[rows])
        return np.asarray(retraced.clip(space.low, space.high), actions.dtype)

    def noisy(
        self, states: object, masks: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Its action, plus a miss that is drawn from the log's."""
        actions, space = self.usual(states, masks), self.data.action_space()
        if self.misses is None or not isinstance(space, Box):
            return actions
        drawn = actions + self.misses[rng.integers(len(self.misses), size=len(actions))]
        return np.asarray(drawn.clip(space.low, space.high), actions.dtype)


def _chances(network: BC, data: Dataset) -> np.ndarray:
    """The chance that the network gives to each logged action, which must be discrete."""
    policy, found = network.policy, []
    for rows in np.array_split(np.arange(len(data)), -(-len(data) // _MOST_ROWS)):
        logits = policy.learner.outputs(framed_input(policy, trees.take(data.observations, rows)))
        chances = policy.explorer.probabilities(logits, trees.take(data.masks, rows), 0)
        found.append(chances[np.arange(len(rows)), data.spaces.encode(data.actions[rows])])
    return np.concatenate(found)

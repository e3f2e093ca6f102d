"""Whether a log shows what its actions do, apart from what its states do.

Under feedback the action follows from the state, and no fit can tell their effects apart. Only the
part of the action that the past does not predict, the log's own noise, is an experiment.
"""

from __future__ import annotations

import numpy as np
from gymnasium.spaces import Box

from rlcore.data.framing import Framing
from rlcore.data.guide import is_inside
from rlcore.offline.evidence.checks import action_name, state_name
from rlcore.offline.evidence.clone import Clone, deepened
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.statistics import places, spread_evenly, unexplained, z_scores

_MOST_ROWS, _MORE_LAGS, _AHEAD = 50_000, 4, (0, 1, 2, 4, 7, 11, 19)
_CLEAR, _FEWEST_TRIALS, _REACH, _SMALL_DEPARTURE = 6.0, 30.0, 0.5, 0.3


class Excitation:
    """How well the log's own noise tests each column of a continuous action, in raw units.

    Attributes:
        noise: The deviation of what neither the clone nor a longer history predicts.
        move: The mean size of a logged move.
        is_rare: Whether that noise amounts to only a few trials, as a few large steps do.
        clarity: By how many standard errors its effect on later readings or rewards stands out.
        faults: The reason, if it moves a column that is replayed as exogenous.
    """

    def __init__(self, clone: Clone, framing: Framing, space: Box) -> None:
        self.clone, data, lags = clone, clone.data, framing.history + _MORE_LAGS
        deep = deepened(data, lags) if len(data) > 20 * lags * framing.size else data
        age, room = places(data)
        # A first row's history repeats its own action, and a saturated action is no choice.
        is_real = (age > 0) | (not framing.action_lags)
        usable = is_real & is_inside(space, data.actions)
        if usable.sum() < max(0.2 * len(data), 2 * deep.observations.shape[1]):
            usable = is_real if is_real.mean() > 0.2 else age >= 0
        rows = spread_evenly(np.flatnonzero(usable), _MOST_ROWS)
        states, flat = deep.observations[rows], data.actions.reshape(len(data), -1).astype(float)
        surprises = unexplained(states, flat[rows])
        readings = data.next_observations[:, : framing.width]
        effects = np.zeros((flat.shape[1], framing.width + 1))
        for ahead in _AHEAD:
            if (fits := room[rows] >= ahead).sum() > 2 * states.shape[1]:
                later = rows[fits] + ahead
                seen = np.column_stack([readings[later], data.rewards[later]])
                left = unexplained(states[fits], seen)
                # Of a set point that held still, only rounding errors are left.
                counts = left.std(0) > 1e-4 * seen.std(0) + 1e-6 * abs(seen).max(0)
                counts[np.delete(np.arange(framing.width + 1), framing.exogenous)] = True
                effects = np.maximum(effects, z_scores(surprises[fits], left) * counts)
        squares = np.square(surprises)
        self.clarity = np.delete(effects, framing.exogenous, axis=1).max(1)
        self.is_rare = squares.sum(0) ** 2 <= _FEWEST_TRIALS * np.square(squares).sum(0)
        misses = np.asarray(clone.misses).reshape(-1, flat.shape[1])
        self.noise = np.minimum(np.sqrt(squares.mean(0)), misses.std(0))
        before = np.where(age[rows, None] > 0, flat[rows - 1], flat.mean(0))
        self.move = abs(flat[rows] - before).mean(0)
        self.faults = [
            f"The actions do move {state_name(data, column)}, so the model, which replays it from "
            "the log, misses their effect. Take it out of exogenous."
            for column in framing.exogenous
            if effects[:, column].max() > _CLEAR
        ][:1]

    def faults_of(self, rollouts: Rollouts, gamma: float) -> list[str]:
        """The reason, if a policy departs from the clone by more than the noise has tested."""
        ages = places(log := rollouts.as_log(self.clone.data))[0]
        rows = spread_evenly(np.flatnonzero(ages >= min(ages.max(), 1)), 5_000)
        gaps = abs(log.actions[rows] - self.clone.usual(log.observations[rows]))
        departure = np.average(gaps.reshape(len(rows), -1), 0, gamma ** ages[rows] + 1e-12)
        # A few large steps among steady rows do not test small moves in the rest.
        noise = np.where(self.is_rare, np.minimum(self.noise, self.move), self.noise)
        departs = departure > np.maximum(noise, _SMALL_DEPARTURE * self.move)
        # The noise's effect is known to one part in `clarity`, and a departure scales that error.
        is_unclear = (self.clarity < _CLEAR) | self.is_rare
        is_unclear |= departure > _REACH * self.noise * self.clarity
        return [
            f"The policy departs from the logged {action_name(self.clone.data, i)} by "
            f"{departure[i]:.2g} a step, more than the log's own noise of {noise[i]:.2g}, and the "
            "log can't separate that action's effect from the state's. Log a test with more, and "
            "larger, deliberate moves."
            for i in np.flatnonzero(departs & is_unclear)[:1]
        ]

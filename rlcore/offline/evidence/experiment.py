"""What the random part of a log's actions shows about their effect.

Under feedback the action follows from the state, and no fit can tell their effects apart. An
operator may also act on a disturbance that was never logged. Only the log's own noise is an
experiment, whether it was recorded or is just the part that the past does not predict.
"""

import numpy as np
from gymnasium.spaces import Box

from rlcore.data.dataset import Dataset
from rlcore.data.framing import Framing
from rlcore.data.guide import is_inside
from rlcore.offline.evidence.checks import action_name, state_name, unless
from rlcore.offline.evidence.clone import Clone, deepened
from rlcore.offline.evidence.residuals import MOST_ROWS, residuals_of
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import places, spread_evenly, unexplained, z_scores

_MOST_NOISE_ROWS, _MORE_LAGS, _AHEAD = 50_000, 4, (0, 1, 2, 4, 7, 11, 19)
# An effect is clear at so many standard errors, from so many trials. The last two bound a policy's
# departure from the clone: as a share of what the noise has tested, and of a usual logged move.
_CLEAR, _FEWEST_TRIALS, _REACH, _SMALL_DEPARTURE = 6.0, 30.0, 0.5, 0.3
_MOST_LAGS, _SIGNIFICANT, _MOST_BIAS = 8, 4.5, 0.1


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
        rows = spread_evenly(np.flatnonzero(usable), _MOST_NOISE_ROWS)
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


def contradictions(env: LeaEnv, data: Dataset, since: int) -> list[str]:
    """The reason, if the model clearly gets a good share of the random actions' effect wrong.

    A true model's errors have nothing to do with what was drawn, at that step or at earlier ones.
    """
    lags = min(data.framing.history if data.framing else 0, _MOST_LAGS)
    before, after = places(data)
    rows = np.flatnonzero((before >= min(lags, 1)) & (after >= lags))
    rows = spread_evenly(rows[rows >= since], MOST_ROWS)
    if not len(rows) or (data.randomized is None and data.propensity is None):
        return []
    if data.propensity is not None:  # Whatever the operator knew, this has a mean of 0.
        taken = data.spaces.encode(data.actions[rows]).reshape(-1, 1)
        draws = (taken == np.unique(taken)) / data.propensity[rows, None] - 1
    else:
        draws = np.asarray(data.randomized)[rows].reshape(len(rows), -1).astype(float)
    draws, effects, biases = draws - draws.mean(0), [], []
    for found in (residuals_of(env, data, rows + lag) for lag in range(lags + 1)):
        changes, errors = (x - x.mean(0) for x in (found.changes, found.errors))
        is_clear = (z_scores(draws, errors) > _SIGNIFICANT) & (errors.std(0) > found.rounding)
        effects.append(abs(draws.T @ changes) / (changes.std(0) + 1e-30))
        biases.append(abs(draws.T @ errors) / (changes.std(0) + 1e-30) * is_clear)
    bias = (np.max(biases, axis=(0, 2)) / (np.max(effects, axis=(0, 2)) + 1e-30)).max()
    return unless(
        bias <= _MOST_BIAS,
        f"The log's random actions contradict the learned model, which gets {bias:.0%} of their "
        "effect wrong. Whoever chose the actions may have known something that the state lacks. "
        "Add that to the state, or raise history.",
    )

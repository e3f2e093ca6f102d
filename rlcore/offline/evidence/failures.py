"""Counting the episodes that fail, or that leave the log's range toward a failure.

A model knows nothing of an ignition that the log never shows, and a rare one hardly moves a mean
over steps. So what counts is how many episodes get further toward it than the log's did.
"""

from __future__ import annotations

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.evidence.checks import state_name
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.evidence.starts import Starts
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.models.cliffs import cliffs

# A limit is set where none of the safe logged episodes went, and then where this share of them did,
# since a single freak episode moves the first.
_FURTHEST = 0.0, 0.05


def risks_of(
    rollouts: Rollouts, env: LeaEnv, data: Dataset, starts: Starts, gamma: float
) -> list[str]:
    """The reason, if clearly more of the rollouts than of the log's episodes head for a failure."""
    is_bad = _ending_is_bad(data, gamma)
    is_safe, has_failed = ~(starts.ended & is_bad), rollouts.ended & is_bad
    hazards = np.argwhere(_hazards(env, data, is_bad) & is_safe.any())
    # Overlapping stretches of a log without episodes count as fewer.
    count = min(len(starts.rows), len(data) / starts.lengths.mean())
    ages = np.minimum(np.arange(starts.lengths.max()), starts.lengths[:, None] - 1)
    rows = (starts.rows[:, None] + ages)[is_safe]
    for share in _FURTHEST:
        passed = {}
        for side, column in hazards:
            sign, name = 2 * side - 1, state_name(data, column)
            peaks = (sign * data.next_observations[rows, column]).max(1)
            limit = np.quantile(peaks, 1 - share, method="higher")
            words = f", or take {name} {'above' if side else 'below'} {sign * limit:.4g}"
            passed[words] = (sign * rollouts.states[1:, :, column] > limit).any(0)
        at_risk = np.any([has_failed, *passed.values()], axis=0).mean()
        # Of n episodes, each is as likely as any other to go furthest, so 1 in n passes the rest.
        usual = min(1 - is_safe.mean() + len(passed) * share + max(len(passed), 1) / (count + 1), 1)
        if at_risk > usual + 2 * np.sqrt(usual * (1 - usual) * (1 / count + 1 / len(has_failed))):
            words = max(passed, key=lambda words: passed[words].sum(), default="")
            return [
                f"The policy risks a failure: {at_risk:.0%} of its episodes end by done{words}, "
                f"where {usual:.0%} of the log's would. Try a more cautious policy."
            ]
    return []


def _hazards(env: LeaEnv, data: Dataset, is_bad: bool) -> np.ndarray:
    """For each reading, whether a failure lies below it and whether one lies above it."""
    found = ~np.isnan(cliffs(data, env.reward_function, env.done_function if is_bad else None))
    if found.size and is_bad and data.terminated.any():
        readings = data.next_observations[:, : found.shape[1]]
        low, high = np.quantile(readings, [0.1, 0.9], axis=0)
        failed_at = np.median(readings[data.terminated], axis=0)
        found |= np.array([failed_at < low, failed_at > high])
    return np.asarray(found)


def _ending_is_bad(data: Dataset, gamma: float) -> bool:
    """Whether `done` is a failure, and not a goal: the log never ends so, or loses by it."""
    last, others = data.rewards[data.terminated], data.rewards[~data.terminated]
    if not len(last) or not len(others):
        return not len(last)
    going_on = others.mean() / max(1 - gamma, 1 / data.episode_lengths.max())
    return bool(last.mean() < max(going_on, others.mean() - 2 * others.std()))

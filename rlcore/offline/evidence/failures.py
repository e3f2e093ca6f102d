"""Counting the episodes that fail, or that leave the log's range toward a failure.

A model knows nothing of an ignition that the log never shows, and a rare one hardly moves a mean
over steps. So what counts is how many episodes get further toward it than the log's did.
"""

from __future__ import annotations

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.evidence.checks import state_name, unless
from rlcore.offline.evidence.rollouts import Rollouts
from rlcore.offline.evidence.starts import Starts
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.models.cliffs import cliffs


def risks_of(
    rollouts: Rollouts, env: LeaEnv, data: Dataset, starts: Starts, gamma: float
) -> list[str]:
    """The reason, if clearly more of the rollouts than of the log's episodes head for a failure."""
    is_bad = _ending_is_bad(data, gamma)
    last_rows = data.initial_rows + data.episode_lengths - 1
    is_safe = ~(data.terminated[last_rows] & is_bad).repeat(data.episode_lengths)
    beyond = cliffs(data, env.reward_function, env.done_function if is_bad else None)
    is_hazard, limits = ~np.isnan(beyond) & is_safe.any(), {}
    if is_hazard.size and is_safe.any() and not is_safe.all():  # The log shows where it fails.
        readings = data.next_observations[:, : beyond.shape[1]]
        low, high = np.quantile(readings[is_safe], [0.1, 0.9], axis=0)
        failed_at = np.median(readings[data.terminated], axis=0)
        is_hazard |= np.array([failed_at < low, failed_at > high])
    for side, column in np.argwhere(is_hazard):
        sign, name = 2 * side - 1, state_name(data, column)
        furthest = (sign * data.next_observations[is_safe, column]).max()
        reached = (sign * rollouts.states[1:, :, column] > furthest).any(0)
        limits[f"{name} {'above' if side else 'below'} {sign * furthest:.4g}"] = reached
    at_risk = np.any([rollouts.ended & is_bad, *limits.values()], axis=0)
    # Of n episodes, each is as likely as any other to go furthest, so 1 in n passes the others.
    count = len(data) / starts.lengths.mean()
    usual = min(starts.ended.mean() * is_bad + max(len(limits), 1) / (count + 1), 1)
    error = np.sqrt(usual * (1 - usual) * (1 / len(starts.rows) + 1 / len(at_risk)))
    limit = max(limits, key=lambda limit: limits[limit].sum(), default=None)
    passing = f", or take {limit}, further than the log has safely gone" if limit else ""
    return unless(
        at_risk.mean() <= usual + 2 * error,
        f"The policy risks a failure: {at_risk.mean():.0%} of its episodes end by done{passing}. "
        f"Of new logged episodes, {usual:.0%} would. Try a more cautious policy.",
    )


def _ending_is_bad(data: Dataset, gamma: float) -> bool:
    """Whether `done` is a failure, and not a goal: the log never ends so, or loses by it."""
    last, others = data.rewards[data.terminated], data.rewards[~data.terminated]
    if not len(last) or not len(others):
        return not len(last)
    going_on = others.mean() / max(1 - gamma, 1 / data.episode_lengths.max())
    return bool(last.mean() < max(going_on, others.mean() - 2 * others.std()))

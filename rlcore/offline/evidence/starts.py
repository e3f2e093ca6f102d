"""Where a policy is compared with the log, and what the log earned from there."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.offline.dynamics import LONGEST_HORIZON
from rlcore.offline.statistics import spread_evenly

_MOST_EPISODES, _MOST_WINDOWS = 500, 100
_NEGLIGIBLE = 0.005


class Starts(NamedTuple):
    """Logged stretches: whole episodes or, in a log without any, windows spread over it.

    Attributes:
        rows: Where each begins, and `lengths` how many of its steps count.
        limits: The steps that count for a policy: more, where the logged episode terminated.
        ended: Which of them terminated within those steps.
        returns: The discounted return of each.
        scale: The size of a difference in value that matters, whatever the rewards' offset.
    """

    rows: np.ndarray
    lengths: np.ndarray
    limits: np.ndarray
    ended: np.ndarray
    returns: np.ndarray
    scale: float


def horizon_of(gamma: float) -> int:
    """The steps after which rewards hardly count."""
    steps = math.log(_NEGLIGIBLE) / math.log(gamma) if 0 < gamma < 1 else gamma * 1e9
    return min(max(math.ceil(steps), 1), LONGEST_HORIZON)


def starts_of(data: Dataset, rewards: np.ndarray, gamma: float, most: int | None = None) -> Starts:
    """The starts of `data`, whose rows pay `rewards`, with at most `most` steps each."""
    ends = (data.initial_rows + data.episode_lengths).repeat(data.episode_lengths)
    horizon, room = min(horizon_of(gamma), most or LONGEST_HORIZON), ends - np.arange(len(data))
    if data.has_episodes:
        rows = spread_evenly(data.initial_rows, _MOST_EPISODES)
    else:
        horizon = min(horizon, max(int(room.max()) // 2, 1))
        rows = spread_evenly(np.flatnonzero(room >= horizon), _MOST_WINDOWS)
    lengths = np.minimum(room[rows], horizon)
    ended = data.terminated[rows + lengths - 1]
    limits = np.where(ended, lengths.max(), lengths)
    ages = np.arange(lengths.max())
    weights = float(gamma) ** ages * (ages < lengths[:, None])
    paid = rewards[np.minimum(rows[:, None] + ages, len(data) - 1)].astype(float)
    returns = (weights * paid).sum(1)
    spread = (weights * abs(paid - rewards.mean(dtype=float))).sum(1).mean()
    scale = max(float(spread), float(returns.std()), 0.25 * abs(float(returns.mean())), 1e-12)
    return Starts(rows, lengths, limits, ended, returns, scale)

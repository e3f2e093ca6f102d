"""Statistics over few seeds, after Agarwal et al. 2021.

Scores come as one array of runs for each task, and the bootstrap resamples within each task.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]
RESAMPLES = 10_000
_MOST_HELD = 5_000_000


class Statistic(NamedTuple):
    """A value and its 95% interval, which is None if a task has only one run."""

    value: float
    interval: tuple[float, float] | None


def mean(scores: Scores) -> Statistic:
    """The mean over tasks of each task's mean."""
    return _bootstrap(lambda tasks: np.mean([task.mean(-1) for task in tasks], axis=0), scores)


def interquartile_mean(scores: Scores) -> Statistic:
    """The mean of all runs, less the lowest and highest quarter, each rounded down."""

    def statistic(tasks: Scores) -> np.ndarray:
        ordered = np.sort(np.concatenate(tasks, axis=-1), axis=-1)
        n = ordered.shape[-1]
        return np.asarray(ordered[..., n // 4 : n - n // 4].mean(-1))

    return _bootstrap(statistic, scores)


def probability_of_improvement(ours: Scores, theirs: Scores) -> Statistic:
    """The chance that a run of ours beats one of theirs on a random task. A tie counts half."""

    def wins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        # Each resample's ranks get their own offset, so that one search serves all resamples.
        distinct, ranks = np.unique(np.concatenate([x, y], axis=-1), return_inverse=True)
        n, m = x.shape[-1], y.shape[-1]
        ranks = ranks.reshape(-1, n + m)
        row = np.arange(len(ranks))[:, None]
        ranks = ranks + row * len(distinct)
        sought, among = ranks[:, :n], np.sort(ranks[:, n:], axis=None)
        below = np.searchsorted(among, sought, "left") + np.searchsorted(among, sought, "right")
        return np.asarray((below / 2 - row * m).mean(-1).reshape(x.shape[:-1]) / m)

    def statistic(both: Scores) -> np.ndarray:
        pairs = zip(both[: len(ours)], both[len(ours) :], strict=True)
        return np.asarray(np.mean([wins(x, y) for x, y in pairs], axis=0))

    return _bootstrap(statistic, [*ours, *theirs])


def _bootstrap(statistic: Callable[[Scores], np.ndarray], strata: Scores) -> Statistic:
    value = float(statistic(strata))
    if min(map(len, strata)) < 2:
        return Statistic(value, None)
    rng = np.random.default_rng(0)  # The same runs give the same report.
    at_once = max(1, _MOST_HELD // sum(map(len, strata)))
    sizes = np.diff([*range(0, RESAMPLES, at_once), RESAMPLES])
    found = [statistic([rng.choice(np.sort(s), (size, len(s))) for s in strata]) for size in sizes]
    low, high = np.percentile(np.concatenate(found), [2.5, 97.5])
    return Statistic(value, (float(low), float(high)))

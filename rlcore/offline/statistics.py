"""Regressions and intervals, and the helpers that pick a log's rows for them."""

import math
from collections.abc import Callable

import numpy as np

from rlcore.data.dataset import Dataset
from rlcore.data.guide import least_squares

_T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def regression(x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The least-squares fit of `y` to `x`, as a function."""
    weights = least_squares(x, y)
    return lambda rows: np.asarray(rows @ weights[:-1] + weights[-1])


def unexplained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """What is left of `y` after its least-squares fit to `x`."""
    return np.asarray(y - regression(x, y)(x))


def z_scores(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """By how many standard errors each column of `x` goes with each of `y`. Both are centred.

    The errors allow for rows of unequal noise, such as the few in which a set point jumps.
    """
    return np.asarray(abs(x.T @ y) / (np.sqrt(np.square(x).T @ np.square(y)) + 1e-30))


def spread_evenly(rows: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of `rows`, from the first to the last."""
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)])


def places(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """For each row, how many rows of its unbroken stretch come before it, and how many after."""
    ends = np.flatnonzero(data.terminated | data.truncated)
    lengths = np.diff(ends, prepend=-1)
    after = ends.repeat(lengths) - np.arange(len(data))
    return lengths.repeat(lengths) - 1 - after, after


def t_radius(variance: float, n: int) -> float:
    """Half of the 95% Student's t interval for one more value, from `n` with this variance."""
    quantile = _T_975[n - 2] if n - 1 <= len(_T_975) else 1.96 + 2.7 / (n - 1)
    return quantile * math.sqrt(variance * (1 + 1 / n))


def interval(values: np.ndarray) -> tuple[float, float, float]:
    """The members' mean, and the 95% interval for one more member."""
    mean, radius = float(values.mean()), t_radius(values.var(ddof=1), len(values))
    return mean, mean - radius, mean + radius


def jackknife_radius(values: np.ndarray) -> float:
    """Half of the 95% jackknife interval around the first of `values`, from the others."""
    if len(values) < 3:
        return 0.0
    return float(_T_975[-1] * np.sqrt((len(values) - 2) * values[1:].var()))

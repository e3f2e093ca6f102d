"""Learning the model in which policies are played, from a log that may need some repairs first."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from rlcore.data.dataset import Dataset, with_framing
from rlcore.offline.evidence.clone import Clone, deepened
from rlcore.offline.evidence.experiment import with_unlogged_causes
from rlcore.offline.evidence.residuals import MOST_ROWS, history_needed, residuals_of, steady_since
from rlcore.offline.evidence.simulation import Simulation
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import spread_evenly, unexplained, z_scores
from rlcore.policies import Linear

_FEWEST_JUMPS, _RARE, _LARGE, _SIGNIFICANT = 30, 0.2, 0.25, 4.0


def model_steps(data: Dataset) -> int:
    """How many updates the model takes by default."""
    return min(max(len(data) // 10, 1_000), 5_000)


def trained(
    data: Dataset, weights: np.ndarray | None, steps: int, seed: int, **settings: Any
) -> LeaEnv:
    """A small learned env, which is fitted to all the rows, each with its weight."""
    settings |= {"hidden": (48, 48), "batch_size": 128, "learning_rate": Linear(5e-3, 1e-4, steps)}
    env = LeaEnv(data, seed=seed, held_out=0, **settings)
    env.dynamics.policy.learner.row_weights = weights
    return env.train(steps, seed=seed)


def best_simulation(given: Dataset, gamma: float, steps: int | None, seed: int) -> Simulation:
    """The simulation that `assess` uses, which makes up for what it can of the log's faults.

    It replays set points that were not declared, and what the operator knew. It takes as much
    history as the plant needs, and learns from the rows since the plant last changed.
    """
    steps = steps or model_steps(given)
    data = with_unlogged_causes(_with_set_points(deepened(given, 1)))
    clone = Clone(data, seed, steps)
    env = trained(data, clone.weights(), steps, seed)
    if history := history_needed(residuals_of(env, data), data):
        env = trained(data := deepened(data, history), clone.weights(), steps, seed)
    if since := steady_since(residuals_of(env, data)) or 0:
        env = trained(data, clone.weights(since), steps, seed)
    return Simulation(env, data, clone, gamma, seed, since=since)


def _with_set_points(data: Dataset) -> Dataset:
    """`data`, with the readings that behave as set points do declared exogenous.

    Such a reading holds still between large jumps, which neither the actions nor the other readings
    predict. A Gaussian model would make it wander at every step.
    """
    if (framing := data.framing) is None:
        return data
    rows, found = spread_evenly(np.arange(len(data)), MOST_ROWS), []
    states = data.observations[rows].astype(float)
    changes = (data.next_observations[rows] - states)[:, : framing.width]
    labels = [entry for start, size in framing.texts for entry in range(start, start + size)]
    for column in sorted(set(range(framing.width)) - {*framing.exogenous, *labels}):
        change = changes[:, column]
        jumps = abs(change[change != 0])
        if not _FEWEST_JUMPS <= len(jumps) <= _RARE * len(rows):
            continue
        own = np.arange(column, framing.readings_end, framing.width)
        actions = data.spaces.encode(data.actions[rows]).reshape(len(rows), -1)
        others = unexplained(states[:, own], np.hstack([np.delete(states, own, 1), actions]))
        outcomes = unexplained(states[:, own], np.column_stack([change, change != 0]))
        is_moved = z_scores(np.hstack([others, abs(others)]), outcomes).max() > _SIGNIFICANT
        if np.median(jumps) > _LARGE * states[:, column].std() and not is_moved:
            found.append(column)
    if not found:
        return data
    return with_framing(data, dataclasses.replace(framing, exogenous=(*framing.exogenous, *found)))

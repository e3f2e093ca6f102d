"""Learning from replay with a share of each batch drawn from a dataset."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError, name_of
from rlcore.data.samplers import n_step
from rlcore.envs.base import AbstractEnv, is_masked
from rlcore.policies import Batch, Dataset, Trajectory
from rlcore.policies.fitting import calibrate_inputs, require_dataset, require_suited, shaped


def take(agent: Any, dataset: object) -> None:
    """Check a new agent's demonstrations, and start its observations' statistics from them."""
    if isinstance(dataset, functools.partial):  # `load` was not given them again.
        return
    if agent.spaces.players or not isinstance(agent.trajectory, Trajectory):
        raise UsageError(f"{name_of(agent)} can't learn from a dataset. Leave out demonstrations.")
    require_suited(agent, dataset := require_dataset(dataset, "demonstrations"))
    calibrate_inputs(agent.policy.learner, dataset)


def require_usable(dataset: Any, env: AbstractEnv) -> None:
    """Refuse to start a run with demonstrations that are missing, or that lack its masks."""
    if callable(dataset):
        dataset()  # It raises, and says to pass them to `load`.
    if dataset is not None and dataset.masks is None and dataset.spaces.sizes and is_masked(env):
        raise UsageError(
            f"{env!r} has masks and the demonstrations have none, so their targets would count "
            "illegal actions. Give the Dataset its masks and next_masks."
        )


def learn_beside(agent: Any, batch: Batch, dataset: Dataset, share: float) -> None:
    """Make one update, with uniform draws from `dataset` in place of a share of `batch`."""
    learner, trajectory, s = agent.policy.learner, agent.trajectory, agent.settings
    own, transform = batch[round(share * len(batch)) :], agent.reward_transform
    rows = learner.rng.integers(len(dataset), size=len(batch) - len(own))
    # A transform applies to single rewards, and not to their sums.
    logged = n_step(dataset.buffer, rows, s.n_steps if transform is None else 1, s.gamma)
    logged.rewards = shaped(transform, logged.rewards)
    logged.weights = None if own.weights is None else np.ones(len(rows))
    if own.discounts is None:
        own.discounts = s.gamma * ~own.terminated
    logged.indices = None if own.indices is None else rows
    errors = learner.learn(Batch.join([own, logged] if len(own) else [logged]))
    if errors is not None and len(own):
        trajectory.reprioritize(own, errors[: len(own)])

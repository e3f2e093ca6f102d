"""How an `Agent` learns from a dataset: in `fit`, or as demonstrations beside its replay."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of, number
from rlcore.data.batch import Batch
from rlcore.data.dataset import Dataset, framing_of
from rlcore.data.framing import Framed, describe, drops_constants, give_framing
from rlcore.data.samplers import PrioritizedSampler, n_step
from rlcore.data.signature import Spaces
from rlcore.data.trajectories import Trajectory
from rlcore.envs.adapters.adapt import is_env
from rlcore.envs.base import AbstractEnv, is_masked
from rlcore.envs.spaces import AnySpace, is_subset
from rlcore.loop import fit
from rlcore.policies.learned import LearnedPolicy

__all__ = ["fit"]
_CHUNK = 8_192


class DatasetFitting:
    """An agent's updates on a dataset. Building it checks that the two fit."""

    def __init__(self, agent: Any, dataset: object) -> None:
        self.agent, self.dataset = agent, require_dataset(dataset, "fit")
        if agent.trajectory is None:
            raise UsageError("A snapshot never learns. Fit the agent that it was taken from.")
        self._set_up_replay()
        _require_suited(agent, self.dataset)

    def _set_up_replay(self) -> None:
        agent, trajectory = self.agent, self.agent.trajectory
        if not isinstance(trajectory, Trajectory):
            raise UsageError(
                f"{agent!r} learns only from its own latest steps, so it can't be fitted to a "
                "dataset. Use an algorithm of rlcore.offline, or DQN, SAC, TD3 or PPO."
            )
        if agent.reward_transform is not None and trajectory.sampler.n_steps > 1:
            raise UsageError(
                "fit can't apply reward_transform within n-step returns. Set n_steps=1, or "
                "transform the dataset's rewards."
            )
        # The priorities of the agent's own sampler belong to the rows of its own buffer.
        trajectory.dataset_sampler = None
        if isinstance(trajectory.sampler, PrioritizedSampler):
            trajectory.dataset_sampler = copy.copy(trajectory.sampler)
            trajectory.dataset_sampler._forget()

    def begin(self) -> None:
        """Let the agent see the whole dataset, and take its column names."""
        policy, dataset = self.agent.policy, self.dataset
        if pre_fit := getattr(self.agent, "pre_fit", None):
            pre_fit(dataset)
        elif not policy.learner.steps:
            calibrate_inputs(policy.learner, dataset)
        take_columns(policy, dataset)
        if dataset.masks is not None and isinstance(policy, LearnedPolicy):
            policy.note_masks(dataset.observations, dataset.masks)

    def update(self) -> None:
        """Learn from one batch."""
        learner, trajectory = self.agent.policy.learner, self.agent.trajectory
        if (prioritized := trajectory.dataset_sampler) is not None:
            prioritized.rng, prioritized._beta_step = trajectory.sampler.rng, learner.steps
        batch = (prioritized or trajectory.sampler).sample(self.dataset.buffer)
        batch.rewards = shaped(self.agent.reward_transform, batch.rewards)
        learner.observe(batch[:1])  # One step passes, for schedules and target copies.
        if (errors := learner.learn(batch)) is not None and prioritized is not None:
            prioritized.reprioritize(batch.indices, errors)


def _require_suited(agent: Any, dataset: Dataset) -> None:
    """Refuse a dataset whose states or actions are not those of the agent."""
    own, logged = agent.policy.learner.spaces, dataset.spaces
    # A dataset's action space is often just what was logged, so the agent's may be wider.
    fits = dataset.masks is None and lies_within(logged.action, own.action)
    require_same_limits(agent.policy, dataset)
    require_same_columns(agent.policy, dataset)
    own.require_fit(Spaces(logged.state, own.action) if fits else logged, "the dataset")
    framing = dataset.framing
    if framing and framing.max_change and not isinstance(agent.policy.learner, Framed):
        raise UsageError(
            f"{agent!r} can't keep to the dataset's max_change. Use an algorithm of "
            "rlcore.offline, such as TD3BC or CQL, or load the log without it."
        )


def take_columns(policy: Any, dataset: Dataset) -> None:
    """Give a policy the dataset's column names, how its states are made, and their range."""
    for kind in ("state_names", "action_names"):
        if names := getattr(dataset, kind):
            setattr(policy, kind, tuple(names))
    if isinstance(policy, Framed) and (framing := policy.framing or framing_of(dataset)):
        # An agent that has played has seen states outside the log's range.
        if policy.framing or dataset.framing or not policy.learner.steps:  # type: ignore[attr-defined]
            is_settled = bool(framing.low) and drops_constants(policy)
            for states in dataset.observations, dataset.next_observations:
                framing = framing.widened(states, is_settled)
            give_framing(policy, framing)


def shaped(transform: Callable[[float], float] | None, rewards: np.ndarray) -> np.ndarray:
    """`rewards` after an agent's `reward_transform`, if it has one."""
    if transform is None:
        return rewards
    results = (float(transform(reward)) for reward in rewards.tolist())
    return np.array([number("reward_transform's result", r, -1e38, 1e38) for r in results])


def calibrate_inputs(learner: Any, dataset: Dataset) -> None:
    """Give a normalising learner the statistics of the whole dataset."""
    inputs: Any = getattr(learner.model, "inputs", None)
    if getattr(inputs, "normalizes", False):
        for start in range(0, len(dataset), _CHUNK):
            inputs.observe(trees.take(dataset.observations, slice(start, start + _CHUNK)))


def require_dataset(dataset: object, who: str) -> Dataset:
    """Refuse what is not a `Dataset`, naming the likely mistake."""
    if not isinstance(dataset, Dataset):
        fix = "Load one with AppDataLoader, D4rlDataLoader or MinariDataLoader."
        if is_env(dataset):
            fix = "To learn in an env, use run; to log one, RecordDataset."
        elif callable(getattr(dataset, "load", None)):
            fix = "Call its load() first."
        raise UsageTypeError(f"{who} needs a Dataset, got {dataset!r}. {fix}")
    return dataset


def require_same_columns(policy: object, dataset: Dataset) -> None:
    """Refuse a dataset whose columns are not those that `policy` was trained on, in order."""
    for kind in ("state_names", "action_names"):
        known, given = getattr(policy, kind, None), getattr(dataset, kind)
        if known and given and [n.casefold() for n in known] != [n.casefold() for n in given]:
            known, given = ([n for n in names if "[t-" not in n] for names in (known, given))
            labels = " A text column needs the same labels." * any("=" in n for n in known)
            raise UsageError(
                f"It was trained on the columns {known}, but this dataset has {given}. Load the "
                f"same columns, in the same order.{labels}"
            )


def require_same_limits(model: object, dataset: Framed) -> None:
    """Refuse a dataset with another history or max_change than `model` was trained with."""
    if isinstance(model, Framed) and model.framing is not None:
        if (known := describe(model.framing)) != (given := describe(dataset.framing)):
            raise UsageError(
                f"It was trained with {known}, but this dataset has {given}. Load it the same way."
            )


def lies_within(inner: AnySpace, outer: AnySpace) -> bool:
    """Whether every action of `inner` is also one of `outer`, with no conversion."""
    return type(inner) is type(outer) and inner.shape == outer.shape and is_subset(inner, outer)


def take_demonstrations(agent: Any, dataset: object) -> None:
    """Check a new agent's demonstrations, and start its observations' statistics from them."""
    if isinstance(dataset, functools.partial):  # `load` was not given them again.
        return
    if agent.spaces.players or not isinstance(agent.trajectory, Trajectory):
        raise UsageError(f"{name_of(agent)} can't learn from a dataset. Leave out demonstrations.")
    _require_suited(agent, dataset := require_dataset(dataset, "demonstrations"))
    calibrate_inputs(agent.policy.learner, dataset)


def require_demonstrations(dataset: Any, env: AbstractEnv) -> None:
    """Refuse to start a run with demonstrations that are missing, or that lack its masks."""
    if callable(dataset):
        dataset()  # It raises, and says to pass them to `load`.
    if dataset is not None and dataset.masks is None and dataset.spaces.sizes and is_masked(env):
        raise UsageError(
            f"{env!r} has masks and the demonstrations have none, so their targets would count "
            "illegal actions. Give the Dataset its masks and next_masks."
        )


def learn_with_logged_rows(agent: Any, batch: Batch, dataset: Dataset, share: float) -> None:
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

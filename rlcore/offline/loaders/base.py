"""What every loader is."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.data import dataset_checks, signature
from rlcore.data.dataset import Dataset
from rlcore.envs import AbstractEnv, make
from rlcore.envs.base import MissingMethodError
from rlcore.envs.spaces import AnySpace
from rlcore.offline.loaders.steps import END, Steps


class UnknownEnvError(UsageError):
    """Nothing says which env the data came from."""


class BaseDataLoader:
    """Reads a source of logged experience. A subclass defines `load`."""

    def load(self) -> Dataset:
        """Read the source."""
        raise MissingMethodError(f"{type(self).__name__} must define `def load(self)`.")

    @staticmethod
    def from_steps(
        observations: object,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        next_observations: object = None,
        **options: Any,
    ) -> Dataset:
        """A dataset from rows in time order, in which a row's next state is the row below.

        Rows with NaN, and rows whose next state is unknown, are dropped and counted.

        Args:
            terminated: Marks the rows whose action ended the episode.
            truncated: Marks the last row of each episode that was cut short.
            next_observations: The next states, if they were logged.
            options: Passed on to `Dataset`, such as `action_space`.
        """
        rewards = dataset_checks.numbers("rewards", rewards)
        size = len(rewards)

        def rows(name: str, value: object) -> Any:
            def checked(leaf: object) -> np.ndarray:
                array = dataset_checks.numbers(name, leaf)
                return dataset_checks.shaped(name, array, size, array.shape[1:])

            return None if value is None else trees.tree_map(checked, value)

        ended, cut = (
            np.zeros(size, bool) if value is None else dataset_checks.flags(name, value, size)
            for name, value in (("terminated", terminated), ("truncated", truncated))
        )
        states, taken = rows("observations", observations), rows("actions", np.asarray(actions))
        following = rows("next_observations", next_observations)
        steps = Steps(states, taken, rewards, ended, cut * np.int8(END), following)
        options.setdefault("has_episodes", bool(steps.terminated.any() or steps.breaks.any()))
        return steps.dataset(**options)


class BaseBMLoader(BaseDataLoader):
    """A loader of benchmark data, which also knows the env and its reference scores.

    Attributes:
        env_name: A Gymnasium id. Override `make_env` for any other env.
        reference_scores: The returns of a random and of an expert policy, or None.
    """

    env_name: str | None = None
    reference_scores: tuple[float, float] | None = None

    def make_env(self) -> AbstractEnv:
        """A new env of the kind that the data came from."""
        if self.env_name is None:
            raise UnknownEnvError(
                "The data's env is not known. Give the loader an env_name, or in a config set "
                "env.external.env_name."
            )
        return make(self.env_name)

    def normalized_score(self, total_reward: float) -> float:
        """A return on D4RL's scale, on which a random policy has 0 and an expert 100."""
        if self.reference_scores is None:
            raise UsageError(
                "This dataset has no reference scores. Give the loader reference_scores=(random, "
                "expert), or in a config set env.external.reference_scores."
            )
        low, high = self.reference_scores
        if low == high:
            raise UsageError(f"reference_scores must be (random, expert), got {low} twice.")
        return 100 * (total_reward - low) / (high - low)


def clipped(actions: np.ndarray, space: AnySpace | None, source: object) -> np.ndarray:
    """Clip actions to their bounds, as the env or the actuator did, and say how many there were."""
    if not isinstance(space, Box) or np.shape(actions)[1:] != space.shape:
        return actions
    if not (strays := signature.outside(actions, space) & np.isfinite(actions)).any():
        return actions
    rows = np.count_nonzero(strays.reshape(len(strays), -1).any(axis=1))
    warnings.warn(f"{rows:,} actions in {source} were outside {space}: clipped.", stacklevel=3)
    return np.where(strays, np.clip(actions, space.low, space.high), actions)

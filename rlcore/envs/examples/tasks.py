"""Small single-agent envs with known answers, for tests and teaching."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from numpy.typing import ArrayLike

from rlcore._base import checks, limits, seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore.envs import spaces
from rlcore.envs.base import AbstractEnv
from rlcore.envs.masks import IllegalActionError

_LARGEST = 1e300


def _index(env: AbstractEnv, action: int) -> int:
    if not spaces.contains(space := env.action_space(), action):
        raise IllegalActionError(f"The action {action!r} is not in the action space {space}.")
    return int(action)


def _size(name: str, value: int, minimum: int = 1) -> int:
    return limits.within(name, checks.count(name, value, minimum), limits.SPACE_SIZE)


@stored("pos")
class RandomWalk1D(AbstractEnv):
    """A walk along squares 0 to `N - 1`, which ends at either end (Sutton and Barto, example 6.2).

    The state is the square. Action `i` moves by `actions[i]`, and stops at the ends. With the
    defaults, random play from square `s` has an undiscounted value of `s / 3 - 1`.

    Args:
        rewards: What reaching the left and the right end pays. Other steps pay nothing.
        N: The number of squares, ends included.
        actions: The moves.
        start_pos: The first square. By default the middle one, `(N - 1) // 2`.

    Attributes:
        pos: The current square.
    """

    _unsaved = ("rewards", "N", "actions", "start_pos")

    def __init__(
        self,
        rewards: Sequence[float] = (-1.0, 1.0),
        N: int = 7,
        actions: Sequence[int] = (-1, 1),
        start_pos: int | None = None,
    ) -> None:
        if np.shape(rewards) != (2,):
            raise UsageTypeError(f"rewards must be a pair, (left, right), got {rewards!r}.")
        if np.ndim(actions) != 1 or not len(actions):
            raise UsageTypeError(f"actions must be a list of moves, got {actions!r}.")
        self.rewards = tuple(checks.number("A reward", r, -_LARGEST, _LARGEST) for r in rewards)
        self.N = _size("N", N, 3)
        self.actions = tuple(checks.count("A move", a, -limits.SPACE_SIZE) for a in actions)
        self.start_pos = (self.N - 1) // 2 if start_pos is None else start_pos
        self.reset()

    def reset(self) -> None:
        if self.start_pos not in range(1, self.N - 1):
            raise UsageError(
                f"start_pos must be a square between the ends, 1 to {self.N - 2}, got "
                f"{self.start_pos!r}."
            )
        self.pos = int(self.start_pos)

    def act(self, action: int) -> None:
        self.pos = min(max(self.pos + self.actions[_index(self, action)], 0), self.N - 1)

    def state(self) -> int:
        return self.pos

    def reward(self) -> float:
        return float(self.rewards[self.pos > 0]) if self.is_terminated() else 0.0

    def is_terminated(self) -> bool:
        return self.pos in (0, self.N - 1)

    def state_space(self) -> Discrete[Any]:
        return _discrete(self.N)

    def action_space(self) -> Discrete[Any]:
        return _discrete(len(self.actions))


@stored("true_values", problem="_problem", paid="_paid", optional=["true_values"])
class MultiArmBanditsEnv(AbstractEnv):
    """The `k`-armed testbed (Sutton and Barto, section 2.3). An episode is one pull, in state 0.

    A pull pays the arm's true value plus standard normal noise. The true values are drawn once,
    from a normal distribution around `true_reward`, and last through resets, seeds and copies.

    Args:
        true_reward: The mean of the true values.
        k: The number of arms.
        rng: A seed or generator that fixes the true values. By default the env's first seed does,
            so each lane is a problem of its own.
    """

    _unsaved = ("true_reward", "k")

    def __init__(
        self, true_reward: float = 0.0, k: int = 10, rng: int | np.random.Generator | None = None
    ) -> None:
        self.true_reward = checks.number("true_reward", true_reward, -_LARGEST, _LARGEST)
        self.k = _size("k", k)
        self._problem: int | None = None
        if isinstance(rng, np.random.Generator):
            self.seed(int(rng.integers(2**63)))
        elif rng is not None:
            self.seed(checks.count("rng, if it is no generator,", rng, 0))
        self.reset()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        if self._problem is None:
            self._problem = seeds.derive(seed, seeds.Stream.SPACE)

    @functools.cached_property
    def true_values(self) -> np.ndarray:
        """Each arm's mean reward."""
        return np.random.default_rng(self._problem).normal(self.true_reward, 1.0, self.k)

    def reset(self) -> None:
        self._paid: float | None = None

    def act(self, action: int) -> None:
        self._paid = float(self.true_values[_index(self, action)] + self.rng.normal())

    def state(self) -> int:
        return 0

    def reward(self) -> float:
        return self._paid or 0.0

    def is_terminated(self) -> bool:
        return self._paid is not None

    def state_space(self) -> Discrete[Any]:
        return _discrete(1)

    def action_space(self) -> Discrete[Any]:
        return _discrete(self.k)


@stored("bits", "goal", steps="_steps")
class BitFlippingEnv(AbstractEnv):
    """Flip one bit a step until all match a random goal (Andrychowicz et al. 2017, section 3.1).

    A state has the bits as `observation` and as `achieved_goal`, and the goal as `desired_goal`.
    The step that reaches the goal pays 0 and terminates; every other pays -1. `info()` has
    `is_success`.

    Args:
        n_bits: The number of bits, and so of actions.
        max_steps: Where an episode is truncated. By default, `n_bits`.

    Attributes:
        bits: The current bits.
        goal: The bits to reach, which differ from the first ones.
    """

    _unsaved = ("n_bits", "max_steps", "_states")

    def __init__(self, n_bits: int = 8, max_steps: int | None = None) -> None:
        self.n_bits = _size("n_bits", n_bits)
        self.max_steps = self.n_bits if max_steps is None else checks.count("max_steps", max_steps)
        self.reset()

    def reset(self) -> None:
        self._steps = 0
        self.bits, self.goal = self._drawn(), self._drawn()
        while np.array_equal(self.bits, self.goal):
            self.goal = self._drawn()

    def _drawn(self) -> np.ndarray:
        return self.rng.integers(2, size=self.n_bits, dtype=np.int8)

    def act(self, action: int) -> None:
        self.bits[_index(self, action)] ^= 1
        self._steps += 1

    def compute_terminated(
        self, achieved_goal: ArrayLike, desired_goal: ArrayLike, info: object = None
    ) -> Any:
        """Whether each achieved goal is the desired one. Both may have leading axes."""
        return np.equal(achieved_goal, desired_goal).all(axis=-1)

    def compute_reward(
        self, achieved_goal: ArrayLike, desired_goal: ArrayLike, info: object = None
    ) -> Any:
        """What a step pays that ends in each achieved goal. Both may have leading axes."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def state(self) -> dict[str, np.ndarray]:
        shown = {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}
        return {key: bits.copy() for key, bits in shown.items()}

    def reward(self) -> float:
        return float(self.compute_reward(self.bits, self.goal, self.info())) if self._steps else 0.0

    def is_terminated(self) -> bool:
        return bool(self.compute_terminated(self.bits, self.goal, self.info()))

    def is_truncated(self) -> bool:
        return self._steps >= self.max_steps and not self.is_terminated()

    def info(self) -> dict[str, bool]:
        return {"is_success": np.array_equal(self.bits, self.goal)}

    def state_space(self) -> Dict:
        return self._states

    @functools.cached_property
    def _states(self) -> Dict:
        keys = ("observation", "achieved_goal", "desired_goal")
        return Dict([(key, MultiBinary(self.n_bits)) for key in keys])

    def action_space(self) -> Discrete[Any]:
        return _discrete(self.n_bits)


@stored("jobs", cost="_cost")
class SchedulingEnv(AbstractEnv):
    """Order some jobs on one machine, so that the weighted sum of their finishing times is least.

    The state's `jobs` is a set with the duration and the weight of each job that is left. Action
    `i` runs job `i`, and costs its duration times the weight of all the jobs that are left.

    Args:
        min_jobs: With `max_jobs`, the range of the number of jobs in an episode.
        capacity: The number of actions, and so the most jobs that an agent built for it can take.

    Attributes:
        jobs: The jobs that are left, one to a row.
    """

    _unsaved = ("min_jobs", "max_jobs", "capacity", "_states")

    def __init__(self, min_jobs: int = 5, max_jobs: int = 10, capacity: int = 40) -> None:
        self.min_jobs = _size("min_jobs", min_jobs)
        self.max_jobs = _size("max_jobs", max_jobs, self.min_jobs)
        self.capacity = _size("capacity", capacity, self.max_jobs)
        self._states = Dict(jobs=gymnasium.spaces.Sequence(Box(0, 1, (2,)), stack=True))
        self.reset()

    def reset(self) -> None:
        n = self.rng.integers(self.min_jobs, self.max_jobs + 1)
        self.jobs, self._cost = self.rng.uniform(0.1, 1, (n, 2)).astype(np.float32), 0.0

    def act(self, action: int) -> None:
        if (job := _index(self, action)) >= len(self.jobs):
            raise IllegalActionError(f"There is no job {job}, as only {len(self.jobs)} are left.")
        self._cost = float(self.jobs[job, 0] * self.jobs[:, 1].sum())
        self.jobs = np.delete(self.jobs, job, axis=0)

    def state(self) -> dict[str, np.ndarray]:
        return {"jobs": self.jobs.copy()}

    def reward(self) -> float:
        return -self._cost

    def is_terminated(self) -> bool:
        return not len(self.jobs)

    def legal_action_space_mask(self) -> np.ndarray:
        return np.arange(self.capacity) < len(self.jobs)

    def state_space(self) -> Dict:
        return self._states

    def action_space(self) -> Discrete[Any]:
        return _discrete(self.capacity)


@functools.lru_cache(64)
def _discrete(n: int) -> Discrete[Any]:
    return Discrete(n)  # Making one takes longer than a step.

"""Hindsight experience replay (Andrychowicz et al. 2017), as a sampler."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Dict

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved, Seeded
from rlcore.data.batch import Batch
from rlcore.data.following import Follower, SameAsSetting
from rlcore.data.protocols import Storage, require_members
from rlcore.data.samplers import OUTCOME, UniformSampler
from rlcore.envs.base import AbstractEnv, layers_of
from rlcore.envs.spaces import AnySpace, placeholder
from rlcore.envs.vector.base import VectorEnv

if TYPE_CHECKING:
    from torch import Tensor

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_LEAST_EVIDENCE = 4
"""This many rows must disagree with `compute_reward` before the run is refused."""


def require_goals(space: AnySpace) -> None:
    """Refuse observations in which one goal can't take the other's place."""
    if not isinstance(space, Dict) or not {ACHIEVED, DESIRED} <= space.spaces.keys():
        raise UsageError(
            f"hindsight needs Dict observations with {ACHIEVED} and {DESIRED}, not {space}. Add "
            "them, or leave hindsight out."
        )
    if space[ACHIEVED].shape is None or space[ACHIEVED].shape != space[DESIRED].shape:
        raise UsageError(
            f"hindsight puts an {ACHIEVED} in the place of the {DESIRED}, so they must be arrays "
            f"of one shape, and they are {space[ACHIEVED]} and {space[DESIRED]}."
        )


class _GoalFunction:
    """An env's `compute_reward` or `compute_terminated`, which may take rows or one goal."""

    def __init__(self, env: AbstractEnv, name: str) -> None:
        self.name = name
        self.takes_rows: bool | None = None
        self.function: Any = None
        for layer in layers_of(env):
            if isinstance(layer, VectorEnv) and callable(getattr(type(layer), name, None)):
                self.function = getattr(layer, name)
                return
        one = env[0] if isinstance(env, VectorEnv) else env
        with contextlib.suppress(AttributeError):
            if getattr(one, name, None) is not None or one.get_attr(name) is not None:
                self.function = functools.partial(one.call, name)

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self.takes_rows is None and len(achieved) > 1:
            self.takes_rows = self._takes_rows(achieved, desired)
        try:
            return (self._at_once if self.takes_rows else self._one_by_one)(achieved, desired)
        except KeyError as error:
            raise self._reads_info(error) from error

    def _takes_rows(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        results = []
        with contextlib.suppress(Exception):  # Code for the other form may fail in any way.
            for call in (self._at_once, self._one_by_one):
                results.append(call(achieved, desired))
        return len(results) == 1 or (len(results) == 2 and np.allclose(results[0], results[1]))

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        result = self.function(achieved, desired, np.array([{}] * len(achieved)))
        return np.asarray(result, float).reshape(len(achieved))

    def _one_by_one(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        each = [self.function(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        return np.asarray(each, float).reshape(len(achieved))

    def try_out(self, goal: object) -> Any:
        """Its result for a goal that is made up, or the error. One that reads `info` is refused."""
        result = self._attempt(goal, {})
        if isinstance(result, KeyError):  # It is `info` that lacks the key, if adding it helps.
            if repr(self._attempt(goal, dict.fromkeys(result.args, 0))) != repr(result):
                raise self._reads_info(result) from result
        return result

    def _attempt(self, goal: object, info: dict[object, int]) -> object:
        try:
            with np.errstate(all="ignore"):
                return self.function(goal, goal, info)
        except Exception as error:  # It may refuse such a goal, or need a reset first.
            return error

    def _reads_info(self, error: KeyError) -> UsageError:
        return UsageError(
            f"{self.name} reads info[{error}], and hindsight gives it an empty info, as replay "
            f"keeps none. Put that into the {ACHIEVED}, or read it with info.get."
        )


class _Episodes:
    """The rows of each episode in a storage, in order. It is rebuilt from the links."""

    def __init__(self, storage: Any) -> None:
        require_members(storage, ("followers", "capacity"), "hindsight")
        self.storage, self.seen = storage, 0
        self.of: list[list[int]] = [[]] * storage.capacity
        self.place = np.zeros(storage.capacity, np.int64)
        self.tails: list[int] = []  # The latest row of each open episode, numbered as by `added`.

    def catch_up(self) -> None:
        storage, size = self.storage, self.storage.capacity
        oldest = storage.added - size
        awaited: dict[int, list[int]] = {}
        tails = []
        for index in [*self.tails, *range(max(self.seen, oldest), storage.added)]:
            row = index % size
            if index >= self.seen:
                episode = self.of[row] = awaited.pop(row, [])
                self.place[row] = len(episode)
                episode.append(row)
            if index < oldest:
                continue
            if (follower := int(storage.followers[row])) >= 0:
                awaited[follower] = self.of[row]
            else:
                tails.append(index)
        if len(tails) > 2 * len(self.tails):  # Now and then, drop those that have ended.
            last = storage[np.array(tails) % size]
            tails = np.array(tails)[~(last.terminated | last.truncated)].tolist()
        self.tails, self.seen = tails[-2 * size :], storage.added

    def future(self, rows: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """For each row, itself or a later one of its episode, by a draw from [0, 1)."""
        if self.seen != self.storage.added:
            self.catch_up()
        episodes, places = [self.of[row] for row in rows.tolist()], self.place[rows]
        picks = places + (draws * (np.array(list(map(len, episodes))) - places)).astype(np.int64)
        return np.array([own[pick] for own, pick in zip(episodes, picks.tolist(), strict=True)])


def _of_base(name: str) -> Any:
    return property(
        lambda self: getattr(self.base, name), lambda self, value: setattr(self.base, name, value)
    )


@stored("base")
class HindsightSampler(Follower, Seeded):
    """Relabels what `base` draws, with goals that were reached later in the same episode.

    Args:
        goals: How many relabelled rows there are for each that keeps its goal, on average.
        reward_transform: The agent's. It is applied to the relabelled rewards too.
    """

    _unsaved = ("goals", "reward_transform", "_reward", "_ended", "_episodes", "_checked_at")
    batch_size, n_steps, gamma = map(_of_base, ("batch_size", "n_steps", "gamma"))
    alpha, beta = map(_of_base, ("alpha", "beta"))
    reward_transform = SameAsSetting()

    def __init__(
        self, base: UniformSampler, goals: int, reward_transform: Callable[[float], float] | None
    ) -> None:
        self.base, self.goals, self.reward_transform = base, goals, reward_transform
        self._reward: _GoalFunction | None = None
        self._ended: _GoalFunction | None = None
        self._episodes: _Episodes | None = None
        self._checked_at = 0

    def _inner_parts(self) -> list[object]:
        return [self.base]

    def seed(self, seed: int) -> None:
        self.base.seed(seed)
        super().seed(seeds.derive(seed, seeds.Stream.TRAJECTORY))

    def pre_experiment(self, env: AbstractEnv) -> None:
        """Find the env's `compute_reward` and `compute_terminated`."""
        reward, ended = (_GoalFunction(env, f"compute_{n}") for n in ("reward", "terminated"))
        if reward.function is None:
            raise UsageError(
                f"hindsight needs the env's compute_reward({ACHIEVED}, {DESIRED}, info), and "
                f"{env!r} has none. Define it, or leave hindsight out."
            )
        goal = placeholder(env.state_space()[ACHIEVED])  # type: ignore[index]
        if (size := np.size(reward.try_out(goal))) != 1:
            raise UsageError(
                f"compute_reward gave {size} numbers for one goal of shape {np.shape(goal)}. A "
                "wrapper that stacks or reshapes the goals needs a compute_reward of its own; or "
                "have it leave those two keys alone."
            )
        if ended.function is not None:
            ended.try_out(goal)
        self._reward, self._ended = reward, ended if ended.function else None

    def reprioritize(self, rows: np.ndarray, errors: np.ndarray | Tensor) -> None:
        """Pass the errors on."""
        self.base.reprioritize(rows, errors)

    def sample(self, storage: Storage) -> Batch:
        """A batch of `base`, most of whose rows have other goals, rewards and ends."""
        if self._reward is None:
            raise UsageError("hindsight needs an env's compute_reward, so it learns only in run.")
        if self._episodes is None or self._episodes.storage is not storage:
            self._episodes = _Episodes(storage)
        batch = self.base.sample(storage)
        if storage.added >= 2 * self._checked_at:
            self._check_rewards(storage[np.unique(batch.indices)])
            self._checked_at = storage.added
        draws = self.rng.random((2, len(batch)))
        if not len(chosen := np.flatnonzero(draws[0] * (self.goals + 1) >= 1)):
            return batch
        rows = batch.indices[chosen]
        future = storage[self._episodes.future(rows, draws[1, chosen])]
        goals = future.next_observations[ACHIEVED].astype(batch.observations[DESIRED].dtype)
        outcome = self._towards(goals, rows, storage)
        batch.observations[DESIRED][chosen] = outcome.next_observations[DESIRED] = goals
        _put(batch, chosen, outcome, (*OUTCOME, "rewards", "discounts"))
        return batch

    def _towards(self, goals: np.ndarray, rows: np.ndarray, storage: Any) -> Batch:
        """What would have followed these rows within `n_steps`, had they had these goals."""
        result = self._step(goals, storage[rows])
        result.discounts, last = np.full(len(rows), self.gamma), rows.copy()
        for _ in range(self.n_steps - 1):
            on = np.flatnonzero((storage.followers[last] >= 0) & ~result.terminated)
            if not len(on):
                break
            last[on] = storage.followers[last[on]]
            step = self._step(goals[on], storage[last[on]])
            result.rewards[on] += result.discounts[on] * step.rewards
            result.discounts[on] *= self.gamma
            _put(result, on, step, OUTCOME)
        result.discounts *= ~result.terminated
        return result

    def _step(self, goals: np.ndarray, rows: Batch) -> Batch:
        """These rows with other goals. A reward or an end that no goal caused stays."""
        achieved, own = rows.next_observations[ACHIEVED], rows.observations[DESIRED]
        step = dataclasses.replace(rows, rewards=self._rewards(achieved, goals))
        computed, differs = self._compared(rows)
        if differs.any():  # Keep a cost such as a collision's, but not a bonus for the old goal.
            differs &= computed != self._rewards(achieved, achieved)
            step.rewards = step.rewards + differs * (rows.rewards - computed)
        if self._ended is not None:
            step.terminated = self._ended(achieved, goals).astype(bool)
            if (ends := rows.terminated).any():
                step.terminated[ends] |= self._ended(achieved[ends], own[ends]) == 0
            step.truncated = (rows.truncated | rows.terminated) & ~step.terminated
        return step

    def _compared(self, rows: Batch) -> tuple[np.ndarray, np.ndarray]:
        """What `compute_reward` gives for the rows' own goals, and where the env paid otherwise."""
        computed = self._rewards(rows.next_observations[ACHIEVED], rows.observations[DESIRED])
        return computed, ~np.isclose(computed, rows.rewards, 1e-3, 1e-4)

    def _rewards(self, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
        assert self._reward is not None
        rewards = self._reward(achieved, goals)
        if self.reward_transform is not None:
            rewards = np.array([float(self.reward_transform(r)) for r in rewards.tolist()])
        return rewards

    def _check_rewards(self, rows: Batch) -> None:
        """Refuse rewards that mostly differ from `compute_reward`, as they do under a wrapper."""
        (computed, differs), achieved = self._compared(rows), rows.next_observations[ACHIEVED]
        reached = computed == self._rewards(achieved, achieved)
        for kind in (reached, ~reached):
            wrong = np.flatnonzero(differs & kind & (reached | ~rows.terminated))
            if len(wrong) >= _LEAST_EVIDENCE and len(wrong) > kind.sum() / 2:
                raise UsageError(
                    f"The env paid {rows.rewards[wrong[0]]:g} where its compute_reward gives "
                    f"{computed[wrong[0]]:g}, so hindsight would learn from other rewards than the "
                    "real ones. Make the two agree; to shape both, use reward_transform."
                )

    def _load_state(self, saved: Saved) -> None:
        super()._load_state(saved)
        self._episodes = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_reward", "_ended", "_episodes"))


def _put(batch: Batch, rows: np.ndarray, source: Batch, names: tuple[str, ...]) -> None:
    """Overwrite some fields of some rows, and the notes of their next states."""
    pairs = [(getattr(batch, name), getattr(source, name)) for name in names]
    pairs += [(batch.notes[k], source.notes[k]) for k in batch.notes or () if k.startswith("next_")]
    for column, values in pairs:
        if column is not None:
            trees.tree_map(lambda leaf, new: leaf.__setitem__(rows, new), column, values)

"""Tabular Q-learning and SARSA, which differ only in the next state's value."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._base.trees import Arrays
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.epsilon import EpsilonSettings
from rlcore.data.memory import require_memory
from rlcore.data.schedules import Rate
from rlcore.data.signature import space_tree
from rlcore.envs.spaces import AnySpace
from rlcore.learning import AbstractLearner, fixed
from rlcore.policies import Batch, LearnedPolicy, OneStep, Spaces

_INSTEAD = "Use DQN, or bin the states with StateTransformedEnv."


@dataclasses.dataclass(frozen=True, kw_only=True)
class TabularSettings(EpsilonSettings):
    """The settings of `QLearning` and `SARSA`."""

    learning_rate: Rate = 0.1
    initial_value: float = fixed(0.0)
    """The value that every Q value starts from. A high one makes the agent try everything."""

    limits = {"learning_rate": (0, 1), "initial_value": (-1e30, 1e30)}


class QTable(nn.Module):
    """A Q value for each state and action, in `values`."""

    values: Tensor
    takes_whole_numbers = True

    def __init__(self, spaces: Spaces, initial: float) -> None:
        super().__init__()
        ranges = [_range(leaf) for leaf in trees.leaves(space_tree(spaces.state))]
        self.lows, sizes = (np.concatenate(ends) for ends in zip(*ranges, strict=True))
        states = math.prod(sizes.tolist())
        what = f"A table for the state space {spaces.state}"
        require_memory(min(8 * states * spaces.n_actions, 10**30), what, "Use DQN.")
        self.sizes, self.strides = sizes, np.cumprod([1, *sizes[:0:-1]])[::-1].copy()
        self.offsets = torch.tensor(self.lows), torch.tensor(self.strides)
        values = torch.full((states, spaces.n_actions), initial, dtype=torch.float64)
        self.register_buffer("values", values)

    def rows(self, observations: Arrays) -> np.ndarray:
        """Each observation's row of the table."""
        flat = [leaf.reshape(len(leaf), -1) for leaf in trees.leaves(observations)]
        digits = (flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)) - self.lows
        if ((digits < 0) | (digits >= self.sizes)).any():
            raise UsageError(f"The observation {observations} is outside the state space's bounds.")
        if digits.dtype.kind == "f":
            if (digits % 1).any():
                raise UsageError(
                    f"A table needs countable states, so a Box must hold whole numbers, not "
                    f"{observations}. {_INSTEAD}"
                )
            digits = digits.astype(np.int64)
        return np.asarray(digits @ self.strides)

    def forward(self, x: object) -> Tensor:
        digits = torch.cat([leaf.long().reshape(leaf.shape[0], -1) for leaf in trees.leaves(x)], 1)
        return self.values.index_select(0, ((digits - self.offsets[0]) * self.offsets[1]).sum(1))


def _range(space: AnySpace) -> tuple[np.ndarray, np.ndarray]:
    """The lowest value and the number of values of each entry of a countable space."""
    if isinstance(space, Discrete | MultiDiscrete):
        low, size = space.start, space.n if isinstance(space, Discrete) else space.nvec
    elif isinstance(space, MultiBinary):
        low, size = np.zeros(space.shape), np.full(space.shape, 2)
    elif isinstance(space, Box) and _has_whole_bounds(space):
        low, size = space.low, space.high.astype(float) - space.low + 1
    else:
        raise UsageError(
            f"A table needs countable states, such as Discrete, but the state space has {space}. "
            + _INSTEAD
        )
    return np.ravel(low).astype(np.int64), np.ravel(size).astype(np.int64)


def _has_whole_bounds(space: Box) -> bool:
    if space.low.dtype.kind != "f" and space.is_bounded():
        return True
    bounds = np.array([space.low, space.high], float)  # Beyond 2**24, float32 skips whole numbers.
    return bool((abs(bounds) <= 2**24).all() and not (bounds % 1).any())


class QLearner(AbstractLearner):
    """Moves `model.table` towards the reward plus the best legal next value."""

    settings: TabularSettings

    def __init__(self, spaces: Spaces, settings: TabularSettings) -> None:
        super().__init__(spaces, settings)
        self.model.table = QTable(spaces, settings.initial_value)

    def outputs(self, observations: Arrays) -> np.ndarray:
        table = self.model.table
        return np.asarray(table.values.numpy()[table.rows(observations)])

    def estimate_action_values(self, observations: Arrays) -> np.ndarray:
        return self.outputs(observations)

    def outputs_module(self) -> QTable:
        """`outputs` in torch, for `export`."""
        return self.model.table  # type: ignore[no-any-return]

    def update(self, batch: Batch) -> dict[str, float]:
        q, rows = self.model.table.values.numpy(), self.model.table.rows(batch.observations)
        next_values = np.where(batch.terminated, 0.0, self.next_values(batch))
        targets = (batch.rewards + self.settings.gamma * next_values).tolist()
        cells = zip(rows.tolist(), self.spaces.encode(batch.actions).tolist(), strict=True)
        rate, loss, value = self.learning_rate, 0.0, 0.0
        for cell, target in zip(cells, targets, strict=True):  # In turn, as lanes may share a cell.
            error = target - q[cell]
            loss, value = loss + error * error, value + q[cell]
            q[cell] += rate * error
        return {"loss": loss / len(batch), "q": value / len(batch)}

    def next_values(self, batch: Batch) -> Any:
        """What each next state is worth."""
        legal = True if batch.next_masks is None else batch.next_masks
        return self.outputs(batch.next_observations).max(axis=1, where=legal, initial=-np.inf)


class SARSALearner(QLearner):
    """Moves the table towards the value of the action that really followed."""

    def next_values(self, batch: Batch) -> Any:
        values = self.outputs(batch.next_observations)
        if batch.next_actions is None:  # The episode was cut: draw what would have followed.
            explorer = self.settings.explorer(random_ties=True)
            actions = explorer.explore(values, batch.next_masks, self.rng, self.steps)
        else:
            actions = self.spaces.encode(batch.next_actions)
        return values[np.arange(len(values)), actions]


class QLearning(Algorithm[LearnedPolicy[QLearner]]):
    """Tabular Q-learning (Watkins 1989). Its keywords are those of `TabularSettings`."""

    @configured_by(TabularSettings)
    def __init__(self, spaces: Spaces, settings: TabularSettings) -> None:
        self.require_actions(Discrete)
        policy = LearnedPolicy(QLearner(spaces, settings), settings.explorer(random_ties=True))
        super().__init__(policy, OneStep())


class SARSA(Algorithm[LearnedPolicy[SARSALearner]]):
    """Tabular SARSA (Rummery and Niranjan 1994). Its keywords are those of `TabularSettings`.

    Where an episode is cut off, it draws the next action that it would have taken.
    """

    @configured_by(TabularSettings)
    def __init__(self, spaces: Spaces, settings: TabularSettings) -> None:
        self.require_actions(Discrete)
        policy = LearnedPolicy(SARSALearner(spaces, settings), settings.explorer(random_ties=True))
        super().__init__(policy, OneStep(with_next_action=True))

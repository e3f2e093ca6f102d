"""Choosing actions and making transitions on the learner's device."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._programs import Program
from rlcore.data.schedules import rate_at
from rlcore.data.signature import Spaces, space_tree
from rlcore.envs import masks
from rlcore.envs.base import is_masked
from rlcore.envs.spaces import bounds
from rlcore.envs.vector.base import VectorEnv, batch_of, device_of
from rlcore.envs.vector.devices import to_numpy, to_tensor
from rlcore.learning.distributions import masked
from rlcore.learning.layers import held_still
from rlcore.learning.step import reads_are_slow, scalar
from rlcore.policies.explorers import LOG_STD_RANGE, EpsilonGreedy, Gaussian, GaussianNoise, Softmax
from rlcore.policies.learned import LearnedPolicy
from rlcore.policies.picking import nan_outputs_error

_RATES = {Softmax: "temperature", EpsilonGreedy: "epsilon", GaussianNoise: "sigma", Gaussian: ""}
"""The explorers that can draw on a device, each with the attribute that may be scheduled."""
_CHECK_EVERY = 32
"""On a GPU, the steps between two looks for faults, since each look waits."""


class DeviceActor:
    """Does a `LearnedPolicy`'s planning in tensors, as one program.

    Its generator is seeded from the policy's at each step, so it has no state of its own.
    """

    _unwatched = ("_plans", "_latest")

    def __init__(self, learner: Any) -> None:
        self._latest: tuple[object, Any] = None, None  # The env's batch, and what was read of it.
        self._learner, self._device, self._plans = learner, learner.device, 0
        self._program, self._generator = Program(), torch.Generator(learner.device)
        self._faults = torch.zeros(4, dtype=torch.bool, device=learner.device)
        space, spaces = learner.spaces.action, learner.spaces
        self._sizes, self._shape, self._dtype = spaces.sizes, space.shape, space.dtype
        ends = (
            (space.start,) if spaces.sizes else (*spaces.centre_and_radius, space.low, space.high)
        )
        self._ends = [to_tensor(np.ravel(x), learner.device) for x in ends]
        parts = space_tree(spaces.state)
        self._ranges = [  # A number outside its range would be given another one's code.
            (path, *(to_tensor(np.asarray(end), learner.device) for end in bounds(part)))
            for path, part in zip(trees.paths(parts), trees.leaves(parts), strict=True)
            if isinstance(part, Discrete | MultiDiscrete)
        ]

    @staticmethod
    def suits(spaces: Spaces, env: VectorEnv) -> bool:
        """Whether observations and actions in these spaces are plain tensors."""
        if spaces.has_sets:
            return False
        space = spaces.action
        if isinstance(space, Box):
            return space.dtype == np.float32 and not is_masked(env)
        return isinstance(space, Discrete | MultiDiscrete)

    def read(self, env: VectorEnv) -> tuple[Any, Any]:
        """The observations and the masks."""
        if (batch := batch_of(env)) is not self._latest[0]:
            columns, move = batch.columns[None], functools.partial(to_tensor, device=self._device)
            legal = None if columns.legal is None else move(columns.legal)
            self._latest = batch, (trees.tree_map(move, columns.state), legal)
        return self._latest[1]  # type: ignore[no-any-return]

    def plan(self, policy: LearnedPolicy, env: VectorEnv) -> tuple[Any, tuple[Any, ...]] | None:
        """The actions, and the step to learn from. None if the host must plan this step."""
        explorer: Any = policy.explorer
        if type(explorer) not in _RATES or getattr(explorer, "random_ties", False):
            return None
        if bool(self._sizes) != isinstance(explorer, Softmax | EpsilonGreedy) or policy.greedy:
            return None
        if policy._is_warming_up() or not env.active.all():
            return None
        observations, mask = self.read(env)
        if not all(x is None or type(x) is Tensor for x in trees.leaves((observations, mask))):
            return None
        for path, low, high in self._ranges:
            part = functools.reduce(operator.getitem, path, observations)
            self._faults[3:] |= ((part < low) | (part > high)).any()
            if not reads_are_slow(self._device):
                self.require_no_faults()
        learner, kind = self._learner, type(explorer)
        rate = rate_at(getattr(explorer, _RATES[kind], 1.0), learner.steps)
        inputs = learner.model.inputs.forward(trees.tree_map(learner.tensor, observations))
        self._generator.manual_seed(int(policy.rng.random() * 2**53))
        how = kind.__name__, getattr(explorer, "squash", False), scalar(rate, self._device)
        actions, unclipped = self._program(self._choose, inputs, mask, *how)
        self._plans += 1
        if not (reads_are_slow(self._device) and self._plans % _CHECK_EVERY):
            self.require_no_faults()
        sent = to_numpy(actions) if device_of(env) is None else actions
        return sent, (observations, actions if unclipped is None else unclipped, mask, None)

    def _choose(
        self, inputs: Any, mask: Tensor | None, explorer: str, squash: bool, rate: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The actions to send; and for continuous ones, the same before they are clipped."""
        with held_still(actor := self._learner.model.actor):
            outputs = actor(inputs)
        is_nan = outputs.isnan() if mask is None else outputs.isnan() & mask
        is_finite = torch.stack([x.isfinite().all() for x in trees.leaves(inputs)]).all()
        parts = [] if mask is None else mask.split_with_sizes(self._sizes, 1)
        has_choice = torch.stack([is_finite, *(part.any(1).all() for part in parts)]).all()
        self._faults[:3] |= torch.stack([~is_finite, ~has_choice, is_nan.any()])
        if self._sizes:
            scores = masked(self._perturbed(outputs, explorer, rate), mask).split_with_sizes(
                self._sizes, 1
            )
            picks = torch.stack([part.argmax(1) for part in scores], 1) + self._ends[0]
            return to_tensor(picks.reshape(-1, *self._shape), self._device, self._dtype), None
        means, deviations = outputs, rate
        if explorer == "Gaussian":
            means, log_deviations = outputs.chunk(2, 1)
            deviations = log_deviations.clamp(*LOG_STD_RANGE).exp()
        drawn = means + deviations * self._noise(torch.randn, means.shape)
        drawn = drawn.clamp(-1, 1) if explorer == "GaussianNoise" else drawn
        centre, radius, low, high = self._ends
        actions = (drawn.tanh() if squash else drawn) * radius + centre
        return actions.clamp(low, high).view(-1, *self._shape), actions.view(-1, *self._shape)

    def _perturbed(self, scores: Tensor, explorer: str, rate: Tensor) -> Tensor:
        """Scores whose highest legal one is the explorer's draw."""
        uniform = self._noise(torch.rand, scores.shape)
        if explorer == "Softmax":
            return scores - rate * uniform.clamp(min=1e-20).log().neg().log()
        explores = self._noise(torch.rand, (len(scores), len(self._sizes))) < rate
        parts = zip(explores.T[:, :, None], self._sizes, strict=True)
        return uniform.where(torch.cat([x.expand(-1, size) for x, size in parts], 1), scores)

    def _noise(self, draw: Any, shape: tuple[int, ...]) -> Tensor:
        return draw(shape, generator=self._generator, device=self._device)  # type: ignore[no-any-return]

    def require_no_faults(self) -> None:
        """Raise if, since the last look, some step had no action that could be picked."""
        is_infinite, has_no_choice, is_nan, is_outside = self._faults.cpu().unbind()
        if is_outside:
            raise UsageError(
                f"An observation does not fit the state space {self._learner.spaces.state}. Widen "
                "the space, or clip the env's state."
            )
        if is_infinite:
            leaves = trees.leaves(self._latest[1][0])  # Only the latest observations are kept.
            lanes = [int(at[0]) for x in leaves for at in (~x.isfinite()).nonzero()[:1]]
            where = f" in lane {min(lanes)}" if lanes else ""
            raise UsageError(
                f"The env gave a NaN or infinite observation{where}. Replace or clip such values."
            )
        if has_no_choice:
            raise masks.empty_mask_error()
        if is_nan:
            raise nan_outputs_error()


def encoded(spaces: Spaces, actions: Tensor) -> Tensor:
    """`spaces.encode`, for the actions of a `DeviceActor`."""
    space: Any = spaces.action
    flat = actions.reshape(len(actions), -1)
    if spaces.sizes:
        indices: Tensor = flat.long() - to_tensor(np.ravel(space.start), actions.device)
        return indices[:, 0] if isinstance(space, Discrete) else indices
    centre, radius = (to_tensor(x, actions.device) for x in spaces.centre_and_radius)
    return (flat - centre) / radius  # type: ignore[no-any-return]

"""A policy's `predict` as one torch module."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError, name_of
from rlcore.data.signature import Spaces, space_tree
from rlcore.envs.spaces import numbered
from rlcore.learning.export.sets import from_inputs, input_tree, padding_of
from rlcore.learning.learner import AbstractLearner, Learner
from rlcore.learning.noisy import NoisyPolicy
from rlcore.learning.selecting import has_item
from rlcore.policies import AbstractExplorer, Gaussian, LearnedPolicy
from rlcore.policies.explorers import FromDistribution
from rlcore.policies.remembering import RememberingPolicy

_ONE_PASS = LearnedPolicy.choose, NoisyPolicy.choose, RememberingPolicy.choose


class ExportError(UsageError):
    """An agent whose action can't be written as one pass of a network."""


@functools.singledispatch
def network_of(policy: object) -> nn.Module:
    """Return the module that maps raw observations to the outputs that the explorer picks from.

    One that has a `memory_size` also takes a memory, (rows, memory_size), which an episode starts
    with as zeros. It then gives the outputs and the next memory.
    """
    if not isinstance(policy, LearnedPolicy) or type(policy).choose not in _ONE_PASS:
        raise ExportError(
            f"{name_of(policy)} picks its actions by code of its own, such as planning, and not "
            "by one pass of a network. Deploy it with rlcore.load and predict."
        )
    return learners_network(policy.learner)


def learners_network(learner: AbstractLearner) -> nn.Module:
    """`learner.outputs`, as a module."""
    if own := getattr(learner, "outputs_module", None):
        module: nn.Module = own()
        return module
    if type(learner).outputs is Learner.outputs:
        if not hasattr(learner.model, "actor"):
            raise ExportError(f"{name_of(learner)} has no model.actor, so it takes no actions.")
        if hasattr(learner.model.actor, "memory_size"):
            return _RecurrentActor(learner.model.inputs, learner.model.actor)
        return nn.Sequential(learner.model.inputs, learner.model.actor)
    raise ExportError(
        f"{name_of(learner)}.outputs is code of its own, such as planning, not one pass of "
        "model.actor. Deploy it with rlcore.load and predict. If it is one pass of a network, "
        "define outputs_module() to return that as an nn.Module."
    )


class _RecurrentActor(nn.Module):
    def __init__(self, inputs: nn.Module, actor: nn.Module) -> None:
        super().__init__()
        self.inputs, self.actor, self.memory_size = inputs, actor, actor.memory_size

    def forward(self, observations: object, memory: Tensor) -> Any:
        return self.actor(self.inputs(observations), memory)


def memory_size_of(network: nn.Module) -> int:
    """The length of the memory that a module from `network_of` takes, or 0 if it takes none."""
    return int(getattr(network, "memory_size", 0))


class _ActionDecoder:
    """`Spaces.decode` in torch, for a plain action space."""

    def __init__(self, spaces: Spaces) -> None:
        action: Any = numbered(spaces.action)
        self.shape, self.is_discrete = (-1, *action.shape), bool(spaces.sizes)
        self.dtype = torch.from_numpy(np.zeros(0, action.dtype)).dtype
        if self.is_discrete:
            self.start = torch.tensor(np.ravel(action.start).astype(np.int64))
        else:
            ends = *spaces.centre_and_radius, action.low, action.high
            precision = np.promote_types(action.dtype, np.float32)
            self.centre, self.radius, self.low, self.high = (
                torch.tensor(end.ravel().astype(precision)) for end in ends
            )

    def __call__(self, encoded: Tensor) -> Tensor:
        if self.is_discrete:
            actions = encoded.long().reshape(encoded.shape[0], -1) + self.start
        else:
            scaled = encoded.to(self.radius.dtype) * self.radius + self.centre
            scaled = scaled if self.dtype.is_floating_point else scaled.round()
            actions = torch.minimum(torch.maximum(scaled, self.low), self.high)
        return actions.reshape(self.shape).to(self.dtype)


class GreedyModule(nn.Module):
    """`predict` in torch: from the observation's leaves, then any memory, then the mask.

    It gives the leaves of the env's action, and then the next memory.
    """

    def __init__(self, policy: LearnedPolicy, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu()  # Tracing may set modes and fill caches.
        self.explorer: Any = copy.deepcopy(policy.explorer)
        spaces = policy.spaces
        self.tree, self.sizes = space_tree(spaces.state), spaces.sizes
        self.input_tree, self.select_from = input_tree(spaces.state), spaces.select_from
        self.padding = trees.tree_map(padding_of, self.tree)
        self.n_actions, self.columns = spaces.n_actions, spaces.columns
        self.decoders = list(map(_ActionDecoder, spaces.parts or [spaces]))
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rest = iter(inputs)
        given = trees.tree_map(lambda _: next(rest), self.input_tree)
        observations = trees.tree_map(from_inputs, self.tree, self.padding, given)
        if memory_size_of(self.network):
            outputs, *memory = self.network(observations, next(rest))
        else:
            outputs, memory = self.network(observations), []
        mask = next(rest, None)
        if self.select_from is not None:
            present = has_item(observations[self.select_from], self.n_actions)
            mask = present if mask is None else mask & present
        if self.sizes and not isinstance(self.explorer, FromDistribution):
            legal = [None] * len(self.sizes) if mask is None else torch.split(mask, self.sizes, 1)
            encoded = torch.stack(list(map(self.pick, outputs.split(self.sizes, 1), legal)), dim=1)
        else:
            encoded = self.pick(outputs, mask)
        parts = [encoded[:, columns] for columns in self.columns] or [encoded]
        return *(decode(part) for decode, part in zip(self.decoders, parts, strict=True)), *memory

    def pick(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        explorer = self.explorer
        if type(explorer).greedy is AbstractExplorer.greedy:
            if mask is not None:  # A legal action that scores -inf must still beat an illegal one.
                outputs = outputs.clamp(min=-3e38).masked_fill(~mask, -math.inf)
            return outputs.argmax(dim=1)
        if type(explorer).greedy is Gaussian.greedy:
            mean = outputs[:, : self.n_actions]
            return mean.tanh() if explorer.squash else mean
        picked: Tensor = explorer.greedy(outputs, mask)  # It works if it only uses operators.
        return picked

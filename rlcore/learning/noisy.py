"""Noisy layers (Fortunato et al. 2018), which explore by learned noise on their weights."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.trees import Arrays
from rlcore.envs.base import AbstractEnv
from rlcore.learning.layers import Dense
from rlcore.learning.learner import Learner, estimate
from rlcore.learning.networks import Network
from rlcore.policies.explorers import Mask
from rlcore.policies.learned import LearnedPolicy
from rlcore.policies.picking import Picker


class Noisy(nn.Module):
    """A fully connected layer with factorised noise. Given no noise, it has its mean weights."""

    def __init__(self, mean: Dense, deviation: float) -> None:
        super().__init__()
        self.mean, self.inputs = mean, mean.in_features
        self.noise_size = mean.in_features + mean.out_features
        first = deviation * mean.in_features**-0.5
        self.weight_deviation = nn.Parameter(torch.full_like(mean.weight, first))
        self.bias_deviation = nn.Parameter(torch.full_like(mean.bias, first))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` has one row for all, or one for each."""
        if noise is None:
            return self.mean.forward(x)
        scaled = torch.addmm(
            self.bias_deviation, x * noise[:, : self.inputs], self.weight_deviation.T
        )
        return self.mean.forward(x).addcmul(scaled, noise[:, self.inputs :])

    def infer(self, x: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """`forward`, in NumPy."""
        result = self.mean.infer(x)
        if noise is not None:
            scaled = (x * noise[:, : self.inputs]).dot(self.weight_deviation.detach().numpy().T)
            result += (scaled + self.bias_deviation.detach().numpy()) * noise[:, self.inputs :]
        return np.asarray(result)


def with_noise(network: Network, deviation: float) -> Network:
    """The network with its last two fully connected layers made noisy."""
    dense = [layer for layer in network if type(layer) is Dense][-2:]
    return Network(*(Noisy(x, deviation) if x in dense else x for x in network))


def draw_noise(layers: Iterable[nn.Module], rows: int, rng: np.random.Generator) -> np.ndarray:
    """Noise for all the noisy layers, side by side."""
    size = sum(layer.noise_size for layer in layers if isinstance(layer, Noisy))
    normal = rng.standard_normal((rows, size), np.float32)
    return np.asarray(np.copysign(np.sqrt(np.abs(normal)), normal))


def noisily(layers: Iterable[Any], x: Any, noise: Tensor | np.ndarray) -> Any:
    """Apply the layers in turn: in NumPy if the noise is an array."""
    start = 0
    for layer in layers:
        call = layer if isinstance(noise, Tensor) else layer.infer
        if isinstance(layer, Noisy):
            x = call(x, noise[:, start : (start := start + layer.noise_size)])
        else:
            x = call(x)
    return x


def noisy_outputs(learner: Learner, observations: Arrays, noise: np.ndarray) -> np.ndarray:
    """`learner.outputs`, with this noise."""
    inputs, actor = learner.model.inputs, learner.model.actor
    if learner.device.type == "cpu" and inputs.in_numpy and actor.can_infer():
        return np.asarray(noisily(actor, inputs.infer(observations), noise))
    return estimate(learner, observations, lambda x: noisily(actor, x, learner.tensor(noise)))


class NoisyPolicy(LearnedPolicy[Any]):
    """Explores with fresh noise for each step and lane, and is greedy with none."""

    def choose(self, observations: Any, mask: Mask, pick: Picker) -> Any:
        if pick.rng is None:
            return super().choose(observations, mask, pick)
        return pick(self._noisy(observations, pick.rng), mask)

    def _outputs_in(self, env: AbstractEnv) -> np.ndarray:
        if self.greedy:
            return super()._outputs_in(env)
        return self._noisy(self.observe(env), copy.deepcopy(self.rng))  # The noise that comes next.

    def _noisy(self, observations: Arrays, rng: np.random.Generator) -> np.ndarray:
        noise = draw_noise(self.learner.model.actor, len(next(trees.leaves(observations))), rng)
        return noisy_outputs(self.learner, observations, noise)

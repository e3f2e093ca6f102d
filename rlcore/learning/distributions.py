"""Distributions of actions, as functions of a network's outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlcore.policies.explorers import LOG_STD_RANGE, Gaussian, Mask, Softmax

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_SOFTMAX, _NORMAL = Softmax(), Gaussian()


@runtime_checkable
class Distribution(Protocol):
    """How an actor's outputs stand for random actions. Yours needs no base class.

    Actions are encoded: indices from 0, or vectors in which [-1, 1] spans the bounds. A mask is
    None if the env has none. For `prob`, also define `probabilities(outputs, mask)`, in NumPy.
    """

    @property
    def size(self) -> int:
        """How many outputs the actor's last layer has."""

    def sample(self, outputs: np.ndarray, mask: Mask, rng: np.random.Generator, /) -> np.ndarray:
        """An action for each row, drawn with `rng`."""

    def mode(self, outputs: Any, mask: Any, /) -> Any:
        """The greedy action for each row. It gets arrays when acting, and tensors in `export`."""

    def log_prob_and_entropy(
        self, outputs: Tensor, actions: Tensor, mask: Tensor | None, /
    ) -> tuple[Tensor, Tensor]:
        """Each row's log-probability of its action, and its entropy."""


class Independent:
    """Independent categorical distributions of these sizes, and a Gaussian of `n_continuous`.

    The actor gives the logits and the means, followed by learned log deviations.
    """

    def __init__(self, sizes: Sequence[int], n_continuous: int) -> None:
        self.sizes, self.n_continuous, self.n_logits = list(sizes), n_continuous, sum(sizes)
        self.size = self.n_logits + n_continuous
        ends = np.cumsum(self.sizes).tolist()
        self._parts = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]

    def _choices(self, outputs: Any, mask: Any) -> list[tuple[Any, Any]]:
        return [(outputs[:, p], None if mask is None else mask[:, p]) for p in self._parts]

    def sample(self, outputs: np.ndarray, mask: Mask, rng: np.random.Generator) -> np.ndarray:
        noisy = outputs[:, : self.n_logits] + rng.gumbel(size=(len(outputs), self.n_logits))
        picks = [_SOFTMAX.greedy(*choice) for choice in self._choices(noisy, mask)]
        return np.column_stack([*picks, _NORMAL.explore(outputs[:, self.n_logits :], None, rng, 0)])

    def mode(self, outputs: Any, mask: Any) -> Any:
        choices, means = self._choices(outputs, mask), outputs[:, self.n_logits : self.size]
        if not isinstance(outputs, Tensor):
            return np.column_stack([*(_SOFTMAX.greedy(*choice) for choice in choices), means])
        picks = [masked(*choice).argmax(1, keepdim=True).float() for choice in choices]
        return torch.cat([*picks, *[means] * bool(self.n_continuous)], dim=1)

    def probabilities(self, outputs: np.ndarray, mask: Mask) -> np.ndarray:
        return np.hstack([_SOFTMAX.probabilities(*c, 0) for c in self._choices(outputs, mask)])

    def log_prob_and_entropy(
        self, outputs: Tensor, actions: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not self.n_continuous:
            return categorical(outputs, actions.long(), mask, self.sizes)
        if not self.sizes:
            return gaussian(outputs, actions)
        n, logits = len(self.sizes), outputs[:, : self.n_logits]
        choices = categorical(logits, actions[:, :n].long(), mask, self.sizes)
        rest = gaussian(outputs[:, self.n_logits :], actions[:, n:])
        return choices[0] + rest[0], choices[1] + rest[1]


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores` with illegal actions far below all legal ones, yet finite, so no NaN arises."""
    return scores if mask is None else torch.where(mask, scores.clamp(min=-1e30), -1e35)


def categorical(
    logits: Tensor, actions: Tensor, mask: Tensor | None = None, sizes: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of `actions`, and its entropy, over the legal actions.

    For MultiDiscrete actions, `sizes` cuts the logits into independent parts.
    """
    logits, actions = masked(logits, mask), actions.reshape(len(logits), -1)
    if len(sizes) > 1:
        parts = zip(logits.split(list(sizes), dim=1), actions.unbind(1), strict=True)  # type: ignore[no-untyped-call]
        log_probs, entropies = zip(*(categorical(*part) for part in parts), strict=True)
        return torch.stack(log_probs).sum(0), torch.stack(entropies).sum(0)
    log_p = logits.log_softmax(dim=1)
    return log_p.gather(1, actions).squeeze(1), -(log_p.exp() * log_p).sum(1)


def gaussian(outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies of a Gaussian: `outputs` are means, then log deviations."""
    mean, log_std = _mean_and_log_std(outputs)
    z = (actions - mean) * (-log_std).exp()
    spread = (log_std + _HALF_LOG_2PI).sum(1)
    return -0.5 * z.square().sum(1) - spread, spread + 0.5 * mean.shape[1]


def squashed_gaussian(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A differentiable sample `tanh(mean + deviation * noise)`, and its log-probability."""
    mean, log_std = _mean_and_log_std(outputs)
    u = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))  # log(1 - tanh(u)^2), stably
    return u.tanh(), (-0.5 * noise.square() - _HALF_LOG_2PI - log_std - log_slope).sum(-1)


def _mean_and_log_std(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, dim=-1)
    return mean, log_std.clamp(*LOG_STD_RANGE)

"""Log-probabilities and entropies of action distributions, as functions of a network's outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.policies.explorers import LOG_STD_RANGE

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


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
    """The same for a Gaussian whose `outputs` are the means, then the log deviations."""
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

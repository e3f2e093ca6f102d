"""Targets and losses as pure functions of tensors."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from rlcore._base.checks import UsageError
from rlcore.learning.distributions import masked


def _same_shape(**tensors: Tensor) -> None:
    """Refuse different shapes: (n,) and (n, 1) would silently broadcast to (n, n)."""
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        raise UsageError(f"These must have one shape, but have {shapes}. Squeeze the extra axis.")


def td_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """`reward + discount * next value`, without gradient. A discount of 0 ignores the value."""
    _same_shape(rewards=rewards, discounts=discounts, next_values=next_values)
    return torch.where(discounts.bool(), rewards.addcmul(discounts, next_values.detach()), rewards)


def value_of(values: Tensor, actions: Tensor) -> Tensor:
    """Each row's entry for its action: (rows, n) and (rows,) to (rows,)."""
    return values.gather(1, actions.unsqueeze(1)).squeeze(1)


def atoms_of(returns: Tensor, actions: Tensor) -> Tensor:
    """Each row's entries for its action: (rows, n, atoms) and (rows,) to (rows, atoms)."""
    return returns.take_along_dim(actions[:, None, None], dim=1).squeeze(1)


def best_value(values: Tensor, mask: Tensor | None = None, chooser: Tensor | None = None) -> Tensor:
    """The value of each row's best legal action. With `chooser`, those values pick the action,
    as in double Q-learning."""
    if mask is None and chooser is None:
        return values.amax(1)
    return value_of(values, masked(values if chooser is None else chooser, mask).argmax(dim=1))


def huber_loss(values: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean Huber loss: squared up to an error of 1, linear beyond."""
    _same_shape(values=values, targets=targets)
    if weights is None:
        return functional.smooth_l1_loss(values, targets)
    return (weights * functional.smooth_l1_loss(values, targets, reduction="none")).mean()


def gae(errors: Tensor, decays: Tensor, followers: Tensor) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016).

    Args:
        errors: Each row's one-step TD error.
        decays: Each row's discount times lambda.
        followers: The later row that continues each row's episode, or -1.
    """
    _same_shape(errors=errors, decays=decays, followers=followers)
    advantages, decay, follower = errors.tolist(), decays.tolist(), followers.tolist()
    for row in reversed(range(len(advantages))):
        if follower[row] >= 0:
            advantages[row] += decay[row] * advantages[follower[row]]
    return errors.new_tensor(advantages)


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: float | Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017)."""
    _same_shape(ratios=ratios, advantages=advantages)
    clipped = ratios.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratios * advantages, clipped * advantages).mean()


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 if `values` predict `returns` exactly; 0 if no better than a constant."""
    total = float(returns.var(correction=0))
    return 1 - float((returns - values).var(correction=0)) / total if total > 0 else 0.0


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Each row's quantile regression loss (Dabney et al. 2018, equation 10).

    Args:
        quantiles: (rows, n), for the middles of n equal ranges of probability.
        targets: (rows, m) samples of the return.
    """
    n = quantiles.shape[1]
    levels = (torch.arange(n, device=quantiles.device)[:, None] + 0.5) / n
    errors = targets[:, None, :] - quantiles[:, :, None]
    weights = torch.where(errors.detach() < 0, 1 - levels, levels)
    huber = functional.huber_loss(errors, errors.new_zeros(()).expand_as(errors), reduction="none")
    return (weights * huber).mean(2).sum(1)


def project(probabilities: Tensor, points: Tensor, support: Tensor) -> Tensor:
    """Share out the probabilities of `points` between their neighbours in an even `support`.

    This is the projection of Bellemare et al. (2017), algorithm 1. Both are (rows, n).
    """
    _same_shape(probabilities=probabilities, points=points)
    last = len(support) - 1
    places = ((points - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    below = places.floor().clamp(max=last - 1)
    upper = probabilities * (places - below)
    result = probabilities.new_zeros(len(points), last + 1)
    result = result.scatter_add(1, below.long(), probabilities - upper)
    return result.scatter_add(1, below.long() + 1, upper)

"""Targets and losses as pure functions of tensors."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from rlcore._base.checks import UsageError
from rlcore.learning.distributions import masked
from rlcore.learning.step import reads_are_slow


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
    # Each round doubles how far the sums reach. An extra row of zeros stands at the index -1.
    sums, decays = (functional.pad(x.detach(), (0, 1)) for x in (errors, decays))
    ahead = functional.pad(followers, (0, 1), value=-1) % len(sums)
    for _ in range(len(errors).bit_length()):
        sums = sums.addcmul(decays, sums.index_select(0, ahead))
        decays, ahead = decays * decays.index_select(0, ahead), ahead.index_select(0, ahead)
        if not reads_are_slow(ahead.device) and ahead.min() == len(errors):
            break
    return sums[:-1]


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: float | Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017)."""
    _same_shape(ratios=ratios, advantages=advantages)
    clipped = ratios.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratios * advantages, clipped * advantages).mean()


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 if `values` predict `returns` exactly; 0 if no better than a constant."""
    total = returns.var(correction=0)
    return torch.where(total > 0, 1 - (returns - values).var(correction=0) / total, 0)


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
    # On a GPU, `scatter_add` would add in an order that changes from run to run.
    if not places.is_cpu:
        return _project_densely(probabilities, places, last + 1)
    below = places.floor().clamp(max=last - 1)
    upper = probabilities * (places - below)
    result = probabilities.new_zeros(len(points), last + 1)
    result = result.scatter_add(1, below.long(), probabilities - upper)
    return result.scatter_add(1, below.long() + 1, upper)


def _project_densely(probabilities: Tensor, places: Tensor, atoms: int) -> Tensor:
    """Give each atom a share of every probability, which is 0 from a distance of 1 on."""
    distances = (places[:, None, :] - torch.arange(atoms, device=places.device)[:, None]).abs()
    return ((1 - distances).clamp(min=0) * probabilities[:, None, :]).sum(2)

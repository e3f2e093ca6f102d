"""Whether a dataset holds actions like a policy's, without which no estimate can be trusted."""

from __future__ import annotations

import numpy as np
import torch

from rlcore._base import trees
from rlcore.data.dataset import Dataset
from rlcore.learning.inputs import Inputs
from rlcore.learning.networks import Join
from rlcore.offline.ensembles import action_vectors
from rlcore.offline.querying import Actor

_QUERIES, _NEIGHBOURS, _MOST_ROWS, _MOST_NUMBERS = 500, 20, 20_000, 20_000_000
_DISCRETE_NEIGHBOURS = 60  # Enough to hold an action that is tried one time in thirty.
_NEAR = 0.2  # Where the action bounds are -1 and 1, this close always counts as near.


class FarFromDataWarning(UserWarning):
    """A policy often takes actions that the dataset does not show in similar states."""


def far_share(actor: Actor, dataset: Dataset) -> float:
    """The share of logged states where the policy acts unlike their neighbours.

    An action is far if it is further from all the neighbours' than 95% of logged actions are.
    """
    width = sum(leaf[0].size for leaf in trees.leaves(dataset.observations))
    size = min(len(dataset), _MOST_ROWS, max(_MOST_NUMBERS // width, _QUERIES))
    rows = np.random.default_rng(0).choice(len(dataset), size, replace=False)
    asked, spaces = rows[:_QUERIES], dataset.spaces
    states = trees.tree_map(torch.from_numpy, trees.take(dataset.observations, rows))
    states = Join()(Inputs(spaces.state)(states)).double()
    states = (states - states.mean(0)) / states.std(0, correction=0).clamp(min=1e-30)
    k = min(_DISCRETE_NEIGHBOURS if spaces.sizes else _NEIGHBOURS, max(size // 4, 2), size)
    nearest = torch.cdist(states[:_QUERIES].float(), states.float()).topk(k, largest=False).indices

    def vectors(actions: np.ndarray) -> torch.Tensor:
        return action_vectors(spaces, torch.from_numpy(spaces.encode(actions)))

    def gaps(actions: torch.Tensor) -> torch.Tensor:
        return (logged[nearest] - actions[:, None]).square().mean(2).sqrt()

    logged = vectors(dataset.actions[rows])
    chosen = vectors(
        actor(trees.take(dataset.observations, asked), trees.take(dataset.masks, asked))
    )
    is_self = nearest == torch.arange(len(asked))[:, None]
    usual = gaps(logged[:_QUERIES]).masked_fill(is_self, 2.0).amin(1)
    if spaces.sizes:  # Among many actions, even a logged one may be missing from its neighbours.
        far = (gaps(chosen).amin(1) > 0) & (usual == 0)
    else:
        far = gaps(chosen).amin(1) > max(float(usual.quantile(0.95)), _NEAR)
    return float(far.float().mean())

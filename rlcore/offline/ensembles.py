"""What the ensembles of models and of value functions share."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base.checks import UsageError
from rlcore.data.schedules import Rate
from rlcore.learning import Network
from rlcore.learning.layers import EnsembleDense
from rlcore.offline.base import OfflineSettings
from rlcore.policies import Spaces

IDLE = (
    *("activation", "layer_norm", "images"),
    *("learning_starts", "train_freq", "gradient_steps", "dataset_share"),
)
"""The settings that no ensemble uses: it has its own activation, and never plays."""
_PERIOD = 65_521


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleSettings(OfflineSettings):
    """What the dynamics and the value functions both take."""

    hidden: tuple[int, ...] = (64, 64, 64)
    learning_rate: Rate = 2e-3
    buffer_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_steps != 1 or self.network is not None:
            raise UsageError("An ensemble of models takes neither n_steps nor network. Set hidden.")


def action_vectors(spaces: Spaces, encoded: Tensor) -> Tensor:
    """Encoded actions as (rows, `spaces.n_actions`) floats; discrete ones become one-hot."""
    if not spaces.sizes:
        return encoded
    # torch's `one_hot` reads the values to check them, so an update with it can't be replayed.
    return (encoded[..., None] == torch.arange(spaces.n_actions, device=encoded.device)).float()


def bootstrap_weights(rows: np.ndarray, members: int, given: np.ndarray | None) -> np.ndarray:
    """A fixed weight for each row and member, so that members differ where data is scarce.

    They are exponential, as in the Bayesian bootstrap, so no member loses a row altogether. They
    are multiplied by the `given` weights of the dataset's rows, if there are any.
    """
    weights = _weight_table(members)[rows % _PERIOD]
    return np.asarray(weights if given is None else weights * given[rows, None])


@functools.cache
def _weight_table(members: int) -> np.ndarray:
    # The floor keeps a tiny dataset's rows learnable by every member.
    return np.random.default_rng(0).exponential(size=(_PERIOD, members)).clip(0.1).astype("f4")


class SiLU(nn.SiLU):
    """A smooth activation, which fits smooth dynamics and values more closely than ReLU."""


def ensemble(inputs: int, hidden: Sequence[int], outputs: int, members: int) -> Network:
    """`members` networks in one, whose outputs are (members, rows, outputs)."""
    sizes = itertools.pairwise([inputs, *hidden, outputs])
    layers = [layer for pair in sizes for layer in (EnsembleDense(*pair, members), SiLU())]
    return Network(*layers[:-1])

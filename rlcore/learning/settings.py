"""`NeuralSettings`: the settings of every algorithm with networks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Literal

from torch import nn
from torch.optim import Optimizer

from rlcore._base import checks
from rlcore._base.checks import UsageTypeError
from rlcore._base.limits import LAYER_SIZE, LAYERS, WEIGHTS, within
from rlcore.policies.settings import Settings, code, fixed, values_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeuralSettings(Settings):
    """What every algorithm with networks takes."""

    hidden: tuple[int, ...] = fixed((256, 256))
    """The sizes of the hidden layers."""
    activation: Literal["relu", "tanh"] = fixed("relu")
    """The activation function of the hidden layers."""
    network: nn.Module | None = code(fixed=True)
    """Your own module, from observations to (rows, n). If n is what the actor needs, it is the
    actor; otherwise it gives features, and the actor and critics add their last layers."""
    learner: Callable[..., object] | None = code(fixed=True)
    """Your own subclass of the algorithm's learner, such as of `PPOLearner` for `PPO`."""
    normalize_observations: bool | tuple[str, ...] = fixed(False)
    """Scale Box observations by running statistics, which are saved with the agent. A list of keys
    scales only those parts of a Dict."""
    images: bool | Literal["large"] | None = fixed(None)
    """Which observations are images. True takes every grid of two to four axes, False none, and
    "large" those that are large enough for the CNN. None is like "large", except that your own
    network gets only grids of bytes as images."""
    layer_norm: bool = fixed(False)
    """Normalise each hidden layer before its activation."""
    optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] | Callable[..., Optimizer] = fixed("adam")
    """The name of an optimiser, or a function from the parameters to a `torch.optim.Optimizer`.
    A named one has torch's default options."""
    max_grad_norm: float | None = None
    """A gradient whose norm is larger than this is scaled down to it."""
    device: str = fixed("cpu")
    """The device that holds the networks, such as "cuda"."""
    compile: bool = fixed(False)
    """Compile the gradient step. It takes some seconds and a C++ compiler."""
    precision: Literal["float32", "bf16"] = fixed("float32")
    """With bf16, updates multiply large matrices in bfloat16, if the processor supports it."""

    def __post_init__(self) -> None:
        if self.network is not None and not isinstance(self.network, nn.Module):
            raise UsageTypeError(f"network must be an nn.Module instance, got {self.network!r}.")
        super().__post_init__()
        if self.max_grad_norm is not None:
            checks.positive("max_grad_norm (None turns clipping off)", self.max_grad_norm)
        for name, sizes in values_of(self).items():
            if name.endswith("hidden") and isinstance(sizes, tuple):
                within(f"The number of layers in {name}", len(sizes), LAYERS)
                within(f"A size in {name}", max(sizes, default=0), LAYER_SIZE)
                weights = sum(a * b for a, b in itertools.pairwise(sizes))
                within(f"The number of weights in {name}", weights, WEIGHTS)

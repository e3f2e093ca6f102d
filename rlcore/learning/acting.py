"""A network's forward pass in NumPy, for acting.

On one observation torch spends several times a step's cost on overhead. Each simple layer
therefore has `infer`, the same function in NumPy, and `Dense` layers are read through views.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from rlcore.learning.layers import Dense

hooks_of = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


class NumpyPass:
    """The NumPy form of a sequence of layers, for as long as they stay the ones it was made from.

    It shares their memory, so it follows every update.
    """

    def __init__(self, network: nn.Sequential) -> None:
        self._modules, self._layers = network._modules, list(network)
        self._hooks = [hooks for m in [network, *network] for hooks in hooks_of(m)[:2]]
        self._parameters: list[Any] = [m._parameters for m in network if type(m) is Dense]
        self._places = self._where()
        self._steps = [_step(layer) for layer in network]
        self._is_whole = None not in self._steps

    def _where(self) -> list[int]:
        weights = itertools.chain.from_iterable(map(dict.values, self._parameters))
        return list(map(Tensor.data_ptr, weights))

    def is_current(self) -> bool:
        """False once a layer or a parameter has been replaced, or moved."""
        return [*self._modules.values()] == self._layers and self._where() == self._places

    def is_usable(self) -> bool:
        """False if some layer or forward hook needs torch."""
        return self._is_whole and not any(self._hooks)

    def outputs(self, x: Any) -> Any:
        """The outputs, or None if it is not usable."""
        if not self._is_whole or any(self._hooks):
            return None
        for step in self._steps:
            if type(step) is tuple:
                x = x.dot(step[0])
                x += step[1]
            else:
                x = step(x)
        return x


def _step(layer: nn.Module) -> Any:
    if type(layer) is Dense and layer.weight.is_cpu:
        return layer.weight.detach().numpy().T, layer.bias.detach().numpy()[None]
    # An inherited `infer` would not know of a subclass's `forward`.
    return layer.infer if "infer" in vars(type(layer)) else None

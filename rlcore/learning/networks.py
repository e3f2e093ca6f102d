"""Networks built from spaces."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._base.trees import Arrays
from rlcore.data.signature import image_layout, space_tree
from rlcore.envs.spaces import AnySpace
from rlcore.learning.acting import NumpyPass, hooks_of
from rlcore.learning.inputs import Tensors, example_inputs
from rlcore.learning.layers import Conv, Dense, EnsembleDense, LayerNorm, ReLU, Tanh, held_still

_SIMPLE = frozenset({Dense, EnsembleDense, ReLU, Tanh})


class Network(nn.Sequential):
    """Layers in sequence. If each has a NumPy `infer`, acting skips torch altogether."""

    def __init__(self, *layers: nn.Module) -> None:
        parts = (layer if type(layer) is Network else [layer] for layer in layers)
        super().__init__(*itertools.chain.from_iterable(parts))

    def __getitem__(self, index: int | slice) -> Any:
        return Network(*list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def forward(self, input: Any) -> Any:
        """Each layer in turn."""
        return through(self._modules.values(), input)

    def infer(self, x: Arrays) -> np.ndarray | None:
        """The outputs for NumPy inputs, or None if some layer needs torch."""
        return self._numpy_pass().outputs(x)  # type: ignore[no-any-return]

    def can_infer(self) -> bool:
        """Whether every layer's `infer` stands for its `forward`."""
        return self._numpy_pass().is_usable()

    def _numpy_pass(self) -> NumpyPass:
        own = self.__dict__
        if (fast := own.get("_in_numpy")) is None or not fast.is_current():
            fast = own["_in_numpy"] = NumpyPass(self)
        return fast

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_numpy": None}


def through(layers: Iterable[Any], x: Any) -> Any:
    """Apply layers in turn. Ours skip `__call__`, 5% of a run, unless they have hooks."""
    is_unseen = False  # Nothing else holds a product's result, so it may be overwritten.
    for layer in layers:
        kind = type(layer)
        if kind not in _SIMPLE or any(hooks_of(layer)):
            x, is_unseen = layer(x), False
        else:
            x = x.relu_() if is_unseen and kind is ReLU else layer.forward(x)
            is_unseen = kind is Dense or kind is EnsembleDense
    return x


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: str = "relu",
    gain: float | None = None,
    members: int | None = None,
    layer_norm: bool = False,
) -> Network:
    """Fully connected layers.

    Args:
        activation: "relu" or "tanh".
        gain: Makes the weights orthogonal, with this gain in the last layer.
        members: Makes it that many networks in one, whose outputs are (members, rows, outputs).
        layer_norm: Normalise each hidden layer before its activation.
    """
    layers: list[nn.Module] = []
    for index, sizes in enumerate(itertools.pairwise([inputs, *hidden, outputs])):
        own_gain = gain if gain is None or index == len(hidden) else 2**0.5
        dense = Dense(*sizes, own_gain) if members is None else EnsembleDense(*sizes, members)
        layers.append(dense)
        if layer_norm and index < len(hidden):  # Members would share the learned gains.
            layers.append(LayerNorm(sizes[1], elementwise_affine=members is None))
        layers.append({"relu": ReLU, "tanh": Tanh}[activation]())
    return Network(*layers[:-1])


def cnn(shape: Sequence[int], gain: float | None = None, layer_norm: bool = False) -> Network:
    """The network of Mnih et al. (2015) for (channels, height, width); a smaller one below 36."""
    large = min(shape[1:]) >= 36
    plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]
    channels, *sides = shape
    layers: list[nn.Module] = []
    for outputs, size, stride in plan:
        size = min(size, *sides)
        layers += [Conv(channels, outputs, size, stride, gain), ReLU()]
        channels, sides = outputs, [(side - size) // stride + 1 for side in sides]
    dense = Dense(channels * math.prod(sides), 512 if large else 128, gain)
    norm = [LayerNorm(dense.out_features)] * layer_norm
    return Network(*layers, nn.Flatten(), dense, *norm, ReLU())


class Join(nn.Module):
    """Flattens every part of an observation, and puts them side by side."""

    def forward(self, x: Tensors) -> Tensor:
        """(rows, features)."""
        flat = [t if t.ndim == 2 else t.reshape(t.shape[0], -1) for t in trees.leaves(x)]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def infer(self, x: Arrays) -> Any:
        """`forward`, in NumPy."""
        if type(x) is np.ndarray:
            return x if x.ndim == 2 else x.reshape(len(x), -1)
        return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in trees.leaves(x)], axis=1)


class _EachPart(nn.ModuleList):
    def forward(self, x: Tensors) -> tuple[Tensor, ...]:
        return tuple(part(leaf) for part, leaf in zip(self, trees.leaves(x), strict=True))


def encoder(
    space: AnySpace, gain: float | None = None, images: bool | None = None, layer_norm: bool = False
) -> tuple[Network, int]:
    """Layers that make one vector of an observation, with a CNN for each image; and its width."""
    example = example_inputs(space, images=images)
    is_image = [image_layout(leaf, images) is not None for leaf in trees.leaves(space_tree(space))]
    layers = Network(Join())
    if any(is_image):
        leaves = zip(trees.leaves(example), is_image, strict=True)
        parts = [
            cnn(x.shape[1:], gain, layer_norm) if image else nn.Identity() for x, image in leaves
        ]
        layers = Network(_EachPart(parts), Join())
    return layers, output_width(layers, example)


def encoder_layers(network: Network) -> int:
    """How many of the first layers are those of an `encoder` with a CNN."""
    return 2 * isinstance(network[0], _EachPart)


def output_width(network: nn.Module, example: Tensors) -> int:
    """Try a network, which may be a user's, and say what it should take or give if that fails."""
    device = next((parameter.device for parameter in network.parameters()), None)
    try:
        with torch.no_grad():
            output = network.eval()(trees.tree_map(lambda x: x.to(device), example))
    except (RuntimeError, TypeError, KeyError, IndexError, AttributeError, ValueError) as error:
        shapes = trees.tree_map(lambda x: ["rows", *x.shape[1:]], example)
        raise UsageError(
            f"The network failed on observations ({error}). It must take float tensors shaped "
            f"{shapes}."
        ) from error
    if not isinstance(output, Tensor) or output.ndim != 2:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(f"The network must return one tensor of shape (rows, n), got {got}.")
    return output.shape[1]


class Critics(nn.Module):
    """Several Q functions of an observation and a continuous action, as one batched product."""

    def __init__(
        self,
        features: nn.Module,
        inputs: int,
        hidden: Sequence[int],
        members: int,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.features = features
        self.body = mlp(inputs, hidden, 1, members=members, layer_norm=layer_norm)

    def forward(self, observations: Tensors, actions: Tensor) -> Tensor:
        """(members, rows)."""
        values: Tensor = self.body(torch.cat([self.features(observations), actions], dim=1))
        return values.squeeze(-1)

    def first(self, observations: Tensors, actions: Tensor) -> Tensor:
        """The first member's values alone, (rows,), which saves a tenth of TD3's time."""
        x = torch.cat([self.features(observations), actions], dim=1)
        for layer in self.body:
            is_dense = isinstance(layer, EnsembleDense)
            x = torch.addmm(layer.bias[0], x, layer.weight[0]) if is_dense else layer(x)  # type: ignore[index]
        return x.squeeze(-1)


class Borrowed(nn.Module):
    """Another network's features, which that one alone trains."""

    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features

    def forward(self, x: Tensors) -> Tensor:
        with held_still(self.features):
            return self.features(x)  # type: ignore[no-any-return]


def own_parameters(modules: Sequence[nn.Module]) -> list[tuple[str, nn.Parameter]]:
    """The modules' parameters with their names, each once, but for those that are borrowed."""
    layers = (layer for module in modules for layer in module.modules())
    seen = {id(p) for layer in layers if type(layer) is Borrowed for p in layer.parameters()}
    found = {id(p): (name, p) for module in modules for name, p in module.named_parameters()}
    return [pair for key, pair in found.items() if key not in seen]


class Target(nn.Module):
    """A copy of `source` that gets no gradients, and follows it when told to."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._source = [source]  # In a list, so that it does not become a submodule.
        self._pairs = list(self.network.parameters()), list(source.parameters())
        self._has_buffers = any(True for _ in source.buffers())

    def forward(self, *inputs: object) -> Any:
        """The copy's outputs."""
        return self.network(*inputs)

    def follow(self, tau: float = 1.0) -> None:
        """Move the share `tau` of the way to the source. Buffers, as in batch norm, are copied."""
        copied: list[tuple[Tensor, Tensor]] = [*zip(*self._pairs, strict=True)] if tau == 1 else []
        if self._has_buffers:
            copied += zip(self.buffers(), self._source[0].buffers(), strict=True)
        with torch.no_grad():
            if tau != 1 and self._pairs[0]:
                torch._foreach_lerp_(*self._pairs, tau)  # type: ignore[arg-type]
            for own, other in copied:
                own.copy_(other)


def is_target_of(target: Target, network: object) -> bool:
    """Whether `target` follows `network`."""
    return target._source[0] is network

"""Networks built from spaces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._base.trees import Arrays
from rlcore._persist.copying import twin_of
from rlcore.data.signature import Images, image_layout, space_tree
from rlcore.envs.spaces import AnySpace
from rlcore.learning.acting import NumpyPass, hooks_of
from rlcore.learning.inputs import Normalizer, Tensors, channels_first, example_inputs
from rlcore.learning.layers import (
    Conv,
    Dense,
    EnsembleDense,
    LayerNorm,
    ReLU,
    Structure,
    Tanh,
    held_still,
)
from rlcore.learning.sets import ENCODERS, side_by_side

_SIMPLE = frozenset({Dense, EnsembleDense, ReLU, Tanh})


class Network(nn.Sequential):
    """Layers in sequence. If each has a NumPy `infer`, acting skips torch altogether."""

    _unwatched = ("_in_numpy",)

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
        return side_by_side(x)

    def infer(self, x: Arrays) -> Any:
        """`forward`, in NumPy."""
        if type(x) is np.ndarray:
            return x if x.ndim == 2 else x.reshape(len(x), -1)
        return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in trees.leaves(x)], axis=1)


class _EachPart(nn.ModuleList):
    """Encodes each image, set and graph in an observation, and leaves the rest as it is."""

    def __init__(self, layouts: list[str | None], example: Tensors, **options: Any) -> None:
        self.layouts, self.shapes = layouts, [x.shape[1:] for x in trees.leaves(example)]
        super().__init__()
        for x, layout in zip(trees.leaves(example), layouts, strict=True):
            if type(x) in ENCODERS:
                self.append(ENCODERS[type(x)](x, options["gain"]))
            else:
                self.append(cnn(x.shape[1:], **options) if layout else nn.Identity())

    def forward(self, x: Tensors) -> tuple[Tensor, ...]:
        each = zip(self, self.layouts, self.shapes, trees.leaves(x), strict=True)
        # Beside a user's network, an image of floats comes in the shape of its space.
        return tuple(
            part(channels_first(leaf, layout) if layout and leaf.shape[1:] != shape else leaf)
            for part, layout, shape, leaf in each
        )


def encoder(
    space: AnySpace, gain: float | None = None, images: Images = None, layer_norm: bool = False
) -> tuple[Network, int]:
    """Layers that make one vector of an observation, and its width.

    An image gets a CNN, and a set or a graph an encoder that ignores the order of its items.
    """
    example = example_inputs(space, images=images)
    layouts = [image_layout(leaf, images) for leaf in trees.leaves(space_tree(space))]
    layers = Network(Join())
    if any(layouts) or any(type(x) in ENCODERS for x in trees.leaves(example)):
        layers = Network(_EachPart(layouts, example, gain=gain, layer_norm=layer_norm), Join())
    return layers, output_width(layers, example)


def encoder_layers(network: Network) -> int:
    """How many of the first layers are those of an `encoder` that has weights."""
    return 2 * isinstance(network[0], _EachPart)


def output_width(
    network: nn.Module, example: Tensors, *actions: Tensor, name: str = "network"
) -> int:
    """Try a network, which may be a user's, and say what it should take or give if that fails."""
    device = next((parameter.device for parameter in network.parameters()), None)
    try:
        with torch.no_grad():
            output = network.eval()(*trees.tree_map(lambda x: x.to(device), (example, *actions)))
    except (RuntimeError, TypeError, KeyError, IndexError, AttributeError, ValueError) as error:
        shapes = trees.tree_map(
            lambda x: x if type(x) in ENCODERS else ["rows", *x.shape[1:]], example
        )
        has_grid = any(x.ndim > 3 for x in trees.leaves(example))
        hint = " To get a grid as an image, with its channels first, pass images=True."
        raise UsageError(
            f"The {name} failed on observations ({error}). It must take float tensors shaped "
            f"{shapes}{''.join(f', and actions shaped (rows, {x.shape[1]})' for x in actions)}."
            f"{hint if has_grid else ''}"
        ) from error
    if not isinstance(output, Tensor) or output.ndim != 2:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(f"The {name} must return one tensor of shape (rows, n), got {got}.")
    return output.shape[1]


class Ensemble(nn.ModuleList):
    """Separate networks that get the same inputs. Their outputs are stacked."""

    def forward(self, *inputs: object) -> Tensor:
        return torch.stack([member(*inputs) for member in self])


class UsersCritics(Ensemble):
    """The methods of `Critics`, for Q functions that each take an observation and an action."""

    def forward(self, *inputs: object) -> Tensor:
        return super().forward(*inputs).squeeze(-1)

    def first(self, observations: Tensors, actions: Tensor) -> Tensor:
        return self[0](observations, actions).squeeze(-1)  # type: ignore[no-any-return]

    def of_several(self, observations: Tensors, actions: Tensor) -> Tensor:
        return torch.stack([self(observations, each) for each in actions], dim=1)


class Critics(nn.Module):
    """Several Q functions of an observation and a continuous action, which share `features`."""

    def __init__(self, features: nn.Module, body: Network | Ensemble) -> None:
        super().__init__()
        self.features, self.body = features, body

    def forward(self, observations: Tensors, actions: Tensor) -> Tensor:
        """(members, rows)."""
        values: Tensor = self.body(torch.cat([self.features(observations), actions], dim=1))
        return values.squeeze(-1)

    def of_several(self, observations: Tensors, actions: Tensor) -> Tensor:
        """The values of n actions in each state: (n, rows, size) to (members, n, rows)."""
        features = self.features(observations).expand(len(actions), -1, -1)
        values: Tensor = self.body(torch.cat([features, actions], dim=2).flatten(0, 1))
        return values.view(-1, *actions.shape[:2])

    def first(self, observations: Tensors, actions: Tensor) -> Tensor:
        """The first member's values alone, (rows,), which saves a tenth of TD3's time."""
        x = torch.cat([self.features(observations), actions], dim=1)
        for layer in [self.body[0]] if isinstance(self.body, Ensemble) else self.body:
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


def own_parameters(modules: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    """The parameters of some named modules, each once, but for those that are borrowed."""
    layers = (layer for module in modules.values() for layer in module.modules())
    seen = {p for layer in layers if type(layer) is Borrowed for p in layer.parameters()}
    names: dict[nn.Parameter, str] = {}
    for place, module in modules.items():
        for name, parameter in module.named_parameters(place):
            names.setdefault(parameter, name)
    return {name: parameter for parameter, name in names.items() if parameter not in seen}


def copy_of(network: nn.Module) -> nn.Module:
    """A copy with weights of its own. It shares handles, such as locks and open files."""
    uncopyable: list[str] = []
    twin = twin_of(network, shared=uncopyable)
    if uncopyable:
        raise UsageError(
            f"A target or a critic needs a copy of the network, and {uncopyable[0]} can't be "
            "copied. Keep it outside the network."
        )
    return twin


class Target(nn.Module):
    """A copy of `source` that gets no gradients, and follows it when told to.

    In a learner's model, it is copied afresh when its source is replaced or gets other layers.
    """

    source: nn.Module

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.copy_from(source)

    def copy_from(self, source: nn.Module) -> None:
        """Become a copy of `source`, and follow that from now on."""
        vars(self)["source"] = source  # Assigning it would make it a submodule.
        self.network = copy_of(source).requires_grad_(False).eval()
        self._structure = Structure([source])
        self._pairs = list(self.network.parameters()), list(source.parameters())
        self._has_statistics = any(
            m._buffers or isinstance(m, Normalizer) for m in source.modules()
        )

    def match_layers(self) -> None:
        """Copy the source afresh if its layers have changed."""
        if not self._structure.is_current():
            self.copy_from(self.source)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.match_layers()  # Later, it would overwrite the weights that are now loaded.
        super()._load_from_state_dict(*args)

    def forward(self, *inputs: object) -> Any:
        """The copy's outputs."""
        return self.network(*inputs)

    def follow(self, tau: float = 1.0) -> None:
        """Move the share `tau` of the way to the source. Buffers, as in batch norm, are copied."""
        self.match_layers()
        with torch.no_grad():
            if tau == 1 and self._pairs[0]:
                torch._foreach_copy_(*self._pairs)  # type: ignore[arg-type]
            elif self._pairs[0]:
                torch._foreach_lerp_(*self._pairs, tau)  # type: ignore[arg-type]
            if self._has_statistics:
                for layers in zip(self.network.modules(), self.source.modules(), strict=True):
                    _copy_statistics(*layers)


def _copy_statistics(layer: nn.Module, source: nn.Module) -> None:
    if isinstance(source, Normalizer):
        layer.load_state_dict(source.state_dict())
    for name, buffer in source._buffers.items():
        if (own := layer._buffers.get(name)) is not None and own.shape == getattr(
            buffer, "shape", 0
        ):
            own.copy_(buffer)  # type: ignore[arg-type]
        else:  # It has been made, or has grown, since the last time.
            layer._buffers[name] = None if buffer is None else buffer.detach().clone()

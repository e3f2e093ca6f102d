"""From raw observations to what a network reads."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from rlcore._base import limits, trees
from rlcore._base.trees import Arrays
from rlcore.data.signature import image_layout, space_tree, stored_dtype
from rlcore.envs.masks import part_sizes
from rlcore.envs.spaces import AnySpace, placeholder, stack

Tensors: TypeAlias = "Tensor | dict[str, Tensors] | tuple[Tensors, ...]"
_IMAGES_AT_ONCE = 256


class Normalizer(nn.Module):
    """Scales values by their running mean and deviation. A constant one scales to 0."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self._views: tuple[list[int], list[Any]] = [], []
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def observe(self, rows: np.ndarray) -> None:
        """Update the statistics with a batch."""
        mean, variance, count = self._statistics()
        x: Any = rows.astype(np.float64)
        if not isinstance(mean, np.ndarray):
            x = torch.from_numpy(x).to(mean.device)
        before, n = float(count), len(x)
        centre = x[0] if n == 1 else x.sum(0) / n
        shift, total = centre - mean, before + n
        squares = variance * before if n == 1 else variance * before + ((x - centre) ** 2).sum(0)
        variance[...] = (squares + shift**2 * (before * n / total)) / total
        mean[...] = mean + shift * (n / total)
        count[...] = total

    def _statistics(self) -> list[Any]:
        """The mean, variance and count: on the CPU as NumPy views, which save 5% of a run."""
        buffers: list[Any] = list(self._buffers.values())
        if not buffers[0].is_cpu:
            return buffers
        if (where := [buffer.data_ptr() for buffer in buffers]) != self._views[0]:
            self._views = where, [buffer.numpy() for buffer in buffers]
        return self._views[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": ([], [])}

    def forward(self, x: Tensor) -> Tensor:
        """Scale and clip."""
        scaled = (x - self.mean) / (self.variance + 1e-8).sqrt()
        return scaled.clamp(-self.clip, self.clip).float()

    def infer(self, x: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        mean, variance, _ = self._statistics()
        scaled = (x - mean) / np.sqrt(variance + 1e-8)
        return np.asarray(np.minimum(np.maximum(scaled, -self.clip), self.clip), np.float32)

    def inverse(self, x: Tensor) -> Tensor:
        """Back to the original units."""
        return (x * (self.variance + 1e-8).sqrt() + self.mean).float()


class _Floats(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return x.float() if self.scale == 1 else x.float() * self.scale

    def infer(self, x: np.ndarray) -> np.ndarray:
        x = np.asarray(x, np.float32)
        return x if self.scale == 1 else x * np.float32(self.scale)


class _OneHot(nn.Module):
    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        sizes = part_sizes(space)
        self.width = sum(sizes)
        self.offsets = np.cumsum(sizes) - sizes - np.ravel(space.start)
        self.register_buffer("shift", torch.from_numpy(self.offsets.copy()), persistent=False)

    shift: Tensor

    def forward(self, x: Tensor) -> Tensor:
        places = x.reshape(x.shape[0], len(self.offsets)).long() + self.shift
        return torch.zeros(x.shape[0], self.width, device=x.device).scatter(1, places, 1.0)

    def infer(self, x: np.ndarray) -> np.ndarray:
        hot = np.zeros((len(x), self.width), np.float32)
        hot[np.arange(len(x))[:, None], x.reshape(len(x), -1) + self.offsets] = 1
        return hot


class _Image(nn.Module):
    is_for_our_cnn = False

    def __init__(self, space: AnySpace, layout: str, scale: float, normalize: bool) -> None:
        super().__init__()
        self.order = [0, *(1 + layout.index(axis) for axis in "kchw" if axis in layout)]
        self.scale, self.shape = scale, space.shape or ()
        self.is_asked = normalize and scale == 1  # Bytes are within [0, 1] already.
        self.normalizer = Normalizer(self.shape) if self.is_asked else None

    def observe(self, rows: np.ndarray) -> None:
        for start in range(0, len(rows), _IMAGES_AT_ONCE) if self.normalizer else ():
            self.normalizer.observe(rows[start : start + _IMAGES_AT_ONCE])  # type: ignore[union-attr]

    def forward(self, x: Tensor) -> Tensor:
        x = (x if self.normalizer is None else self.normalizer(x)).permute(self.order)
        x = x.reshape(x.shape[0], -1, *x.shape[-2:])
        if self.is_for_our_cnn and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            x = x.contiguous(memory_format=torch.channels_last)
        return x.float() * self.scale


def put_channels_last(inputs: Inputs) -> None:
    """Use the channels-last layout for large images. It is faster, but breaks a user's `view`."""
    for image in inputs.modules():
        if isinstance(image, _Image) and math.prod(image.shape) >= 64 * 64:
            image.is_for_our_cnn = True


def normalize_as_saved(model: nn.Module, saved: Collection[str]) -> None:
    """Normalise images only if the saved weights were trained on normalised ones."""
    for path, image in list(model.named_modules()):
        if isinstance(image, _Image) and image.is_asked:
            if not any(key.startswith(f"{path}.normalizer.") for key in saved):
                image.normalizer = None
            elif image.normalizer is None:
                image.normalizer = Normalizer(image.shape).to(next(model.parameters()).device)


class Inputs(nn.Module):
    """Turns a batch of raw observations into float tensors, nested as the space is.

    Discrete values become one-hot, and images (rows, channels, height, width), with bytes scaled
    to [0, 1]. Any other Box keeps its shape. All but those bytes and the fields in `raw` are
    normalised if asked. `images` is as the setting of that name.
    """

    def __init__(
        self,
        space: AnySpace,
        normalize: bool = False,
        raw: Collection[str] = (),
        images: bool | None = None,
    ) -> None:
        super().__init__()
        self.tree = space_tree(space)
        sizes = (sum(part_sizes(s)) or math.prod(s.shape or ()) for s in trees.leaves(self.tree))
        limits.within(
            "The size of an observation, one-hot where discrete,", sum(sizes), limits.SPACE_SIZE
        )
        fields = self.tree.items() if isinstance(self.tree, dict) else [("", self.tree)]
        self.parts = nn.ModuleList(
            _converter(leaf, normalize and name not in raw, images)
            for name, field in fields
            for leaf in trees.leaves(field)
        )
        self._each: list[Any] = list(self.parts)
        self.normalizes = any(isinstance(part, Normalizer) for part in self.modules())
        self.in_numpy = all(hasattr(part, "infer") for part in self._each)

    def observe(self, observations: Arrays) -> None:
        """Update the running statistics with a batch of NumPy observations."""
        for part, leaf in zip(self._each, trees.leaves(observations), strict=True):
            if isinstance(part, Normalizer | _Image):
                part.observe(leaf)

    def forward(self, observations: Tensors) -> Any:
        """Convert a batch."""
        parts = iter(self._each)
        return trees.tree_map(lambda _, leaf: next(parts).forward(leaf), self.tree, observations)

    def infer(self, observations: Arrays) -> Any:
        """`forward`, in NumPy."""
        if type(observations) is np.ndarray:
            return self._each[0].infer(observations)
        parts = iter(self._each)
        return trees.tree_map(lambda _, leaf: next(parts).infer(leaf), self.tree, observations)


def _converter(space: AnySpace, normalize: bool, images: bool | None) -> nn.Module:
    stored_dtype(space)
    if isinstance(space, Discrete | MultiDiscrete):
        return _OneHot(space)
    layout = image_layout(space, images)
    if not isinstance(space, Box):
        return _Image(space, layout, 1.0, False) if layout else _Floats(1.0)
    scale = 1 / 255 if space.dtype == np.uint8 and (space.high == 255).all() else 1.0
    if layout and scale != 1 and not image_layout(space):
        # A grid this small usually holds codes far below 255, as MiniGrid's does, and not pixels.
        return _Image(space, layout, 1.0, True)
    if layout:
        return _Image(space, layout, scale, normalize)
    return Normalizer(space.shape) if normalize else _Floats(scale)


def example_inputs(space: AnySpace, rows: int = 2, images: bool | None = None) -> Any:
    """A batch shaped like what `Inputs` makes of `space`."""
    return Inputs(space, images=images)(
        trees.tree_map(torch.from_numpy, stack(space, [placeholder(space)] * rows))
    )

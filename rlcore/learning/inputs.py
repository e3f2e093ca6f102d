"""From raw observations to what a network reads."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Graph, MultiDiscrete
from torch import Tensor, nn

from rlcore._base import limits, trees
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.trees import Arrays
from rlcore._programs import changing
from rlcore.data.signature import (
    SETS,
    Images,
    Spaces,
    count_of,
    entry_tree,
    image_layout,
    space_tree,
    stored_dtype,
)
from rlcore.envs.masks import part_sizes
from rlcore.envs.spaces import AnySpace, placeholder
from rlcore.learning.sets import Graphs, Sets

Tensors: TypeAlias = "Tensor | dict[str, Tensors] | tuple[Tensors, ...]"
_IMAGES_AT_ONCE = 256
_ROUNDING = 1e-7
"""A deviation up to this share of a value's size is no more than the rounding of float32."""


class Normalizer(nn.Module):
    """Scales values by their running mean and deviation.

    A value that has never varied has no deviation. It is scaled by its own size, or by 1 if that is
    less, so that a small change in it stays small.

    Attributes:
        mean: With `variance` and `count`, a float64 array in main memory, as some devices have no
            float64. All three are in the `state_dict`.
    """

    mean: np.ndarray = changing()
    variance: np.ndarray = changing()
    count: np.ndarray = changing()

    def __init__(self, shape: tuple[int, ...] = (), clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self.mean, self.variance, self.count = np.zeros(shape), np.ones(shape), np.zeros(())

    def observe(self, rows: np.ndarray) -> None:
        """Update the statistics with a batch."""
        x, before, n = rows.astype(np.float64), float(self.count), len(rows)
        centre = x[0] if n == 1 else x.sum(0) / n
        shift, total = centre - self.mean, before + n
        squares = self.variance * before + (0 if n == 1 else ((x - centre) ** 2).sum(0))
        self.variance[...] = (squares + shift**2 * (before * n / total)) / total
        self.mean += shift * (n / total)
        self.count[...] = total

    def _deviation(self) -> np.ndarray:
        size = np.maximum(abs(self.mean), 1)
        varies = self.variance > (_ROUNDING * size) ** 2
        return np.asarray(np.where(varies, np.sqrt(self.variance + 1e-8), size))

    def forward(self, x: Tensor) -> Tensor:
        """Scale and clip."""
        # Rounding a large mean to float32 could shift it by more than the deviation.
        x, rounded = x.float(), self.mean.astype(np.float32)
        scale = np.array([rounded, self.mean - rounded, self._deviation()], np.float32)
        mean, rest, deviation = torch.from_numpy(scale).to(x.device).unbind()
        return ((x - mean - rest) / deviation).clamp(-self.clip, self.clip)

    def infer(self, x: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        scaled = (x - self.mean) / self._deviation()
        return np.asarray(np.minimum(np.maximum(scaled, -self.clip), self.clip), np.float32)

    def inverse(self, x: Tensor) -> Tensor:
        """Back to the original units."""
        scale = np.array([self.mean, self._deviation()], np.float32)
        mean, deviation = torch.from_numpy(scale).to(x.device)
        return x * deviation + mean  # type: ignore[no-any-return]

    def _statistics(self, prefix: str) -> Iterator[tuple[str, Tensor]]:
        names = "mean", "variance", "count"
        return ((prefix + name, torch.from_numpy(getattr(self, name))) for name in names)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        state.update(self._statistics(prefix))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        for key, own in self._statistics(prefix):
            own.copy_(state.get(key, own))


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


def channels_first(x: Tensor, layout: str) -> Tensor:
    """A batch of images with these axes as (rows, channels, height, width)."""
    x = x.permute(0, *(1 + layout.index(axis) for axis in "kchw" if axis in layout))
    return x.reshape(x.shape[0], -1, *x.shape[-2:])


class _Image(nn.Module):
    def __init__(
        self, layout: str, scale: float, normalizer: Normalizer | None, is_packed: bool
    ) -> None:
        super().__init__()
        self.layout, self.scale, self.normalizer, self.is_packed = (
            layout,
            scale,
            normalizer,
            is_packed,
        )

    def forward(self, x: Tensor) -> Tensor:
        x = channels_first(x if self.normalizer is None else self.normalizer(x), self.layout)
        if self.is_packed and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            x = x.contiguous(memory_format=torch.channels_last)
        return x.float() * self.scale


class _SetInputs(nn.Module):
    """Converts each item of a batch of sets as an observation of the items' space."""

    place: Tensor

    def __init__(self, items: Any, normalize: bool) -> None:
        super().__init__()
        for part in trees.leaves(items):
            stored_dtype(part)  # It refuses a set of sets.
        self.items = Inputs(items, normalize, images=False)
        self.register_buffer("place", torch.zeros(0), persistent=False)  # It follows the device.

    def observe(self, rows: Any) -> None:
        if len(rows):
            self.items.observe(trees.concatenate(rows))

    def gathered(self, rows: Any) -> Sets:
        """A batch of entries on this module's device, not yet converted."""
        # An empty set at the end gives the dtypes and shapes to a batch that has no rows.
        sets = sets_of([*rows, _blank_rows(self.items.tree, 0)])
        return Sets(sets.values, sets.counts[:-1]).to(self.place.device)

    def forward(self, rows: np.ndarray | Sets) -> Sets:
        sets = rows if isinstance(rows, Sets) else self.gathered(rows)
        return sets.with_values(self.items(sets.values))


class _GraphInputs(nn.Module):
    """Converts the nodes and the edges of a batch of graphs as two batches of sets."""

    def __init__(self, space: AnySpace, normalize: bool) -> None:
        super().__init__()
        self.nodes, self.edges = (_SetInputs(part, normalize) for part in entry_tree(space)[:2])

    def observe(self, rows: np.ndarray) -> None:
        self.nodes.observe([row[0] for row in rows])
        self.edges.observe([row[1] for row in rows])

    def forward(self, rows: np.ndarray) -> Graphs:
        nodes, edges = self.nodes([row[0] for row in rows]), self.edges([row[1] for row in rows])
        links = np.concatenate([np.zeros((0, 2), np.int64), *(row[2] for row in rows)])
        links_there = torch.from_numpy(links).to(edges.counts.device)
        return Graphs(nodes, edges.with_values((edges.values, links_there)))


def sets_of(entries: Any) -> Sets:
    """The entries of a batch of sets as tensors, with their values as they are."""
    values = trees.tree_map(torch.from_numpy, trees.concatenate(entries))
    return Sets(values, torch.tensor(list(map(count_of, entries))))


class InputRules(NamedTuple):
    """How grids are converted. They are saved, since an agent's weights are trained to them.

    Attributes:
        keeps_shapes: Unless `images` is set, only a grid of bytes is an image.
        scales_codes: A grid of bytes that is too small for an image is divided by 255 as well.
        normalizes_images: Images of floats are normalised, if observations are.
    """

    keeps_shapes: bool = False
    scales_codes: bool = False
    normalizes_images: bool = True


class Inputs(nn.Module):
    """Turns a batch of raw observations into float tensors, nested as the space is.

    Discrete values become one-hot, and images (rows, channels, height, width). Any other Box keeps
    its shape. Bytes are scaled to [0, 1], unless they are a grid too small to be an image. A
    `Sequence` becomes `Sets` and a `Graph` becomes `Graphs`, whose items are converted likewise.

    Args:
        space: A space, or plain spaces nested in dicts and tuples.
        normalize: Use running statistics, for all but images of bytes. A list says so leaf by leaf.
        images: As the setting of that name.
        packs: Keep large images channels-last in memory. It is faster, but breaks a user's `view`.
    """

    def __init__(
        self,
        space: AnySpace,
        normalize: bool | Sequence[bool] = False,
        images: Images = None,
        rules: InputRules | None = None,
        packs: bool = False,
    ) -> None:
        super().__init__()
        self.space, self.tree = space, space_tree(space)
        self.normalize, self.images, self.packs = normalize, images, packs
        sizes = (sum(part_sizes(s)) or math.prod(s.shape or ()) for s in trees.leaves(self.tree))
        limits.within(
            "The size of an observation, one-hot where discrete,", sum(sizes), limits.SPACE_SIZE
        )
        self.use_rules(rules or InputRules())

    def use_rules(self, rules: InputRules) -> None:
        """Convert by these rules from now on. Any statistics start afresh."""
        self.rules = rules
        leaves = list(trees.leaves(self.tree))
        normalized = np.broadcast_to(self.normalize, len(leaves)).tolist()
        self.parts = nn.ModuleList(map(self._converter, leaves, normalized))
        self._each: list[Any] = list(self.parts)
        self.normalizes = any(isinstance(part, Normalizer) for part in self.modules())
        self.in_numpy = all(hasattr(part, "infer") for part in self._each)

    def _converter(self, space: AnySpace, normalize: bool) -> nn.Module:
        if isinstance(space, Graph):
            return _GraphInputs(space, normalize)
        if isinstance(space, SETS):
            return _SetInputs(entry_tree(space), normalize)
        dtype, shape, rules = stored_dtype(space), space.shape or (), self.rules
        if isinstance(space, Discrete | MultiDiscrete):
            return _OneHot(space)
        normalize = normalize and isinstance(space, Box)
        are_bytes = isinstance(space, Box) and dtype == np.uint8 and (space.high == 255).all()
        # A grid this small usually holds codes far below 255, as MiniGrid's does, and not pixels.
        are_codes = are_bytes and len(shape) > 1 and not image_layout(space)
        scale = 1 / 255 if are_bytes and (rules.scales_codes or not are_codes) else 1.0
        layout = image_layout(space, self.images)
        if not layout or (rules.keeps_shapes and self.images is None and dtype.itemsize > 1):
            return Normalizer(shape) if normalize else _Floats(scale)
        is_packed = self.packs and math.prod(shape) >= 64 * 64
        if are_codes or (normalize and not are_bytes and rules.normalizes_images):
            return _Image(layout, 1.0, Normalizer(shape), is_packed)
        return _Image(layout, scale, None, is_packed)

    def example(self, space: AnySpace | None = None, items: int = 2) -> Any:
        """A batch shaped like what this makes of its space, or of a part of that."""
        space = self.space if space is None else space
        return example_inputs(space, self.images, self.rules, items)

    def observe(self, observations: Arrays) -> None:
        """Update the running statistics with a batch of NumPy observations."""
        for part, leaf in zip(self._each, trees.leaves(observations), strict=True):
            normalizer = part.normalizer if type(part) is _Image else part
            if isinstance(normalizer, Normalizer | _SetInputs | _GraphInputs):
                rows = _IMAGES_AT_ONCE if leaf.ndim > 2 else len(leaf) or 1
                for start in range(0, len(leaf), rows):
                    normalizer.observe(leaf[start : start + rows])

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


def example_inputs(
    space: AnySpace, images: Images = None, rules: InputRules | None = None, items: int = 2
) -> Any:
    """A batch of two rows, shaped like what `Inputs` makes of `space`. Each set has `items`."""

    def two_rows(leaf: AnySpace) -> Any:
        if isinstance(leaf, SETS):
            return [_blank_rows(entry_tree(leaf), items)] * 2
        return torch.from_numpy(_blank_rows(leaf, 2))

    inputs = Inputs(space, images=images, rules=rules)
    return inputs(trees.tree_map(two_rows, inputs.tree))


def _blank_rows(tree: Any, n: int) -> Any:
    return trees.tree_map(lambda s: np.array([placeholder(s)], stored_dtype(s)).repeat(n, 0), tree)


def normalized_leaves(
    spaces: Spaces, setting: bool | Collection[str], raw: Collection[str]
) -> list[bool]:
    """Whether `normalize_observations` covers each leaf of the state. It never covers `raw`."""
    paths = list(trees.paths(space_tree(spaces.state)))
    if isinstance(setting, bool):
        return [setting and not (path and path[0] in raw) for path in paths]
    if spaces.players:  # The keys are those of a player's observation, which a team's holds.
        paths = [{"own": path[1:], "all": path[2:]}.get(path[0], []) for path in paths]
    keys = [path[0] if path and path[0] not in raw else None for path in paths]
    for key in setting:
        if key not in keys:
            known = [name for name in dict.fromkeys(keys) if isinstance(name, str)]
            fix = f"It has {known}.{suggestion(key, known)}" if known else "Pass True instead."
            raise UsageError(
                f"normalize_observations names {key!r}, which the observation lacks. {fix}"
            )
    return [key in setting for key in keys]

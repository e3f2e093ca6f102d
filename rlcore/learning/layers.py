"""The built-in layers, whose first weights follow from the run's seed and no global generator.

A layer's `infer` is its `forward` in NumPy, which acting uses.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import operator
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore.core.context import active
from rlcore.learning.products import WIDE, in_bf16

Values = TypeVar("Values", Tensor, np.ndarray)


def _require_within_limit(*shape: int) -> None:
    limits.within("The number of weights in a layer", math.prod(shape), limits.WEIGHTS)


class SelfSeeding(nn.Module):
    """A layer whose first weights are provisional, until `seed_weights` draws them from a seed.

    `gain` makes them orthogonal with that gain, and the bias `first_bias`. Without it both are
    uniform, as torch's are.
    """

    weight: Tensor
    bias: Any
    gain: float | None = None
    first_bias: float | np.ndarray = 0.0
    _provisional: tuple[str, int] | None = None
    """Until it is seeded: an id that its copies share, and the checksum of its first weights."""

    def reset_parameters(self) -> None:
        """Draw provisional weights. Within a run, its seed fixes them."""
        self.draw(np.random.default_rng(None if active.run is None else active.run.next_seed()))
        self._provisional = uuid.uuid4().hex, self.checksum()

    def fan_in(self) -> int:
        """How many inputs each output has."""
        return math.prod(self.weight.shape[1:])

    def draw(self, rng: np.random.Generator) -> None:
        """Draw the weights from `rng`."""
        shape, bound = self.weight.shape, self.fan_in() ** -0.5
        if self.gain is None:
            weight, bias = (rng.uniform(-bound, bound, s) for s in (shape, self.bias.shape))
        else:
            rows, columns = shape[0], math.prod(shape[1:])
            q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
            q = self.gain * q * np.sign(np.diag(r))
            weight, bias = (
                (q if rows >= columns else q.T).reshape(shape),
                np.full(self.bias.shape, self.first_bias),
            )
        self.weight.detach().copy_(torch.from_numpy(weight).float())
        self.bias.detach().copy_(torch.from_numpy(bias).float())

    def checksum(self) -> int:
        """A checksum of the weights, which shows whether they have been changed."""
        return zlib.crc32(b"".join(p.detach().cpu().numpy().tobytes() for p in self.parameters()))


def seed_weights(model: nn.Module, seed: int) -> None:
    """Draw the provisional weights from `seed`, unless any have been loaded, trained or set.

    Copies of a layer, as in a target network, get the same weights. Users' layers keep theirs.
    """
    untouched = awaits_seed(model)
    order: dict[str, int] = {}
    for layer, origin, _ in _provisional(model):
        if untouched:
            layer.draw(np.random.default_rng([seed, order.setdefault(origin, len(order))]))
        layer._provisional = None


def awaits_seed(model: nn.Module) -> bool:
    """Whether `seed_weights` would draw any weights."""
    layers = _provisional(model)
    return bool(layers) and all(layer.checksum() == checksum for layer, _, checksum in layers)


def keep_provisional(model: nn.Module) -> None:
    """Let weights that have just been loaded count as provisional."""
    for layer, origin, _ in _provisional(model):
        layer._provisional = origin, layer.checksum()


def _provisional(model: nn.Module) -> list[tuple[SelfSeeding, str, int]]:
    layers = (module for module in model.modules() if isinstance(module, SelfSeeding))
    return [(layer, *layer._provisional) for layer in layers if layer._provisional]


class Structure:
    """Notes which layers and parameters some modules have, to tell quickly when that changes."""

    _unwatched = ("_tables", "_members")  # A record's watch sees the modules themselves.

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        layers = [layer for module in modules for layer in module.modules()]
        self._tables: list[Any] = [t for m in layers for t in (m._modules, m._parameters)]
        self._members = self._members_now()

    def _members_now(self) -> list[object]:
        return gc.get_referents(*self._tables)  # It lists all their values in one call.

    def is_current(self) -> bool:
        """False once a layer or a parameter has been added, removed or replaced."""
        now = self._members_now()
        return len(now) == len(self._members) and all(map(operator.is_, now, self._members))


@contextlib.contextmanager
def held_still(model: object) -> Iterator[None]:
    """Switch off gradients, and a module's dropout and running statistics."""
    training = [m for m in model.modules() if m.training] if isinstance(model, nn.Module) else []
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def require_shapes(model: nn.Module, saved: Mapping[str, object], what: str, fix: str = "") -> None:
    """Refuse weights that don't all fit. Torch would too, but after loading those that do."""
    mine, theirs = (
        {name: tuple(getattr(value, "shape", ())) for name, value in state.items()}
        for state in (model.state_dict(), saved)
    )
    for name in mine | theirs:
        if mine.get(name) != theirs.get(name):
            raise UsageError(
                f"The saved {what} differs from this one: {name} is "
                f"{theirs.get(name, 'absent')} there and {mine.get(name, 'absent')} here.{fix}"
            )


class Dense(SelfSeeding, nn.Linear):
    """A fully connected layer."""

    def __init__(
        self, inputs: int, outputs: int, gain: float | None = None, first_bias: Any = 0.0
    ) -> None:
        _require_within_limit(int(inputs), int(outputs))
        self.gain, self.first_bias = gain, first_bias
        super().__init__(inputs, outputs)

    def forward(self, input: Tensor) -> Tensor:
        """Multiply by the weights, and add the bias."""
        weight, bias = self.weight, self.bias
        if in_bf16.get() and min(weight.shape) >= WIDE:
            return functional.linear(input.bfloat16(), weight.bfloat16()).float() + bias  # type: ignore[no-any-return]
        return functional.linear(input, weight, bias)

    def infer(self, x: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        return np.asarray(x.dot(self.weight.detach().numpy().T) + self.bias.detach().numpy())


class EnsembleDense(SelfSeeding):
    """`members` fully connected layers as one batched product. Outputs are (members, rows, n)."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        _require_within_limit(members, int(inputs), int(outputs))
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs))
        self.reset_parameters()

    def fan_in(self) -> int:
        return self.weight.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        """Apply every member to the same rows, or each to its own."""
        weight = self.weight
        if weight.shape[2] == 1:  # A batched product is ten times slower at this shape.
            return (x * weight.mT).sum(2, keepdim=True) + self.bias  # type: ignore[no-any-return]
        x = x.expand(len(weight), -1, -1) if x.ndim == 2 else x
        if in_bf16.get() and min(weight.shape[1:]) >= WIDE:
            return torch.bmm(x.bfloat16(), weight.bfloat16()).float() + self.bias  # type: ignore[no-any-return]
        return torch.baddbmm(self.bias, x, weight)


class Conv(SelfSeeding, nn.Conv2d):
    """A two-dimensional convolution."""

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int, gain: float | None
    ) -> None:
        _require_within_limit(inputs, outputs, size, size)
        self.gain = gain
        super().__init__(inputs, outputs, size, stride)

    def forward(self, input: Tensor) -> Tensor:
        """Convolve, and add the bias."""
        if in_bf16.get():
            low = input.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()
            return self._conv_forward(*low).float()  # type: ignore[no-any-return]
        return self._conv_forward(input, self.weight, self.bias)  # type: ignore[no-any-return]


class ReLU(nn.ReLU):
    """max(x, 0)."""

    # With a plain 0, NumPy would convert it at every call.
    infer = staticmethod(functools.partial(np.maximum, np.zeros((), np.float32)))


class Tanh(nn.Tanh):
    """The hyperbolic tangent."""

    infer = staticmethod(np.tanh)


class LayerNorm(nn.LayerNorm):
    """Scales each row to a mean of 0 and a deviation of 1, then by learned gains and shifts."""

    def infer(self, x: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        share = np.float32(1 / x.shape[1])
        x = x - x.sum(1, keepdims=True) * share
        x /= np.sqrt((x * x).sum(1, keepdims=True) * share + np.float32(self.eps))
        return np.asarray(x * self.weight.detach().numpy() + self.bias.detach().numpy())


class Atoms(nn.Module):
    """Gives each action its own `atoms` outputs: (rows, n * atoms) to (rows, n, atoms)."""

    def __init__(self, atoms: int) -> None:
        super().__init__()
        self.atoms = atoms

    def forward(self, x: Values) -> Values:
        return x.reshape(x.shape[0], -1, self.atoms)

    infer = forward


class Dueling(nn.Module):
    """Turns a state's value, followed by each action's advantage, into Q values."""

    def forward(self, x: Values) -> Values:
        """(rows, 1 + n) to (rows, n)."""
        advantages = x[:, 1:]
        values: Values = x[:, :1] + advantages - advantages.sum(1)[:, None] / (x.shape[1] - 1)
        return values

    infer = forward


class WithLogStd(nn.Module):
    """Follows a Gaussian's means with learned log deviations that don't depend on the state."""

    def __init__(self, size: int, initial: float = 0.0) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), initial))

    def forward(self, mean: Tensor) -> Tensor:
        """(rows, n) to (rows, 2n)."""
        return torch.cat([mean, self.log_std.expand(*mean.shape[:-1], -1)], dim=-1)

    def infer(self, mean: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        return np.concatenate([mean, self.log_std.detach().numpy()[None].repeat(len(mean), 0)], 1)


class Pick(nn.Module):
    """Keeps some fields of a Dict observation: one as it is, or several as a dict."""

    def __init__(self, *fields: str) -> None:
        super().__init__()
        self.fields = fields

    def forward(self, x: dict[str, Any]) -> Any:
        """The chosen fields."""
        return x[self.fields[0]] if len(self.fields) == 1 else {key: x[key] for key in self.fields}

    infer = forward

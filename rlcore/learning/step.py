"""The one gradient step: loss, gradient, clipping and the optimiser."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlcore._base import runtime, trees
from rlcore._base.checks import MistakeError, UsageError, name_of
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved, Stateful
from rlcore._programs import Program, changing
from rlcore._programs.watching import Changing
from rlcore.data.batch import Batch
from rlcore.data.following import Follower, FromSettings
from rlcore.learning.layers import Structure
from rlcore.learning.networks import own_parameters
from rlcore.learning.optimizers import ANOTHER_OPTIMIZER, OptimizerLike, TorchOptimizer

Loss = Callable[..., Tensor | tuple[Tensor, Mapping[str, Tensor]]]
"""Returns the loss, or the loss and a dict of other tensors or numbers to report."""

_FUSED_ADAM = functools.partial(
    torch._fused_adam_, beta2=0.999, weight_decay=0.0, amsgrad=False, maximize=False
)
_LARGE = 2**21
"""A step is large if its rows times its parameters are this many."""
_CHECK_EVERY = 64
"""On a GPU, the steps between two looks at whether one has diverged, since each look waits."""


class LazyNumber(Changing):
    """An attribute that may be given a tensor, and reads its value only when asked."""

    def __get__(self, part: object, owner: type | None = None) -> Any:
        if isinstance(value := super().__get__(part, owner), Tensor):
            value = vars(part)[self.name] = float(value)
        return value


class DivergedError(MistakeError, FloatingPointError, ValueError):
    """A loss or its gradient is NaN or infinite."""


@stored(
    *("momentum", "velocity", "counts", "count", "norm"),
    extra=["layout", "optimizer", "optimizer attributes"],
    optional=["norm", "optimizer", "optimizer attributes"],
)
class GradientStep(Follower, Stateful):
    """Takes steps of Adam, or of another optimiser, on the parameters of `modules`.

    It trains whichever of their parameters need gradients at the time, so a layer may be added,
    replaced, frozen or thawed between any two steps. Those parameters become views of one flat
    tensor, so that clipping and Adam are one operation each. Users' layers are in training mode
    during the step, and in evaluation mode otherwise. After it, each parameter's `grad` holds its
    clipped gradient.

    The loss and its gradient are recorded once and then replayed, for as long as no
    Python value changes that the loss can reach. So pass it what changes often as a tensor.

    Args:
        max_grad_norm: Longer gradients are scaled down to this.
        eps: The epsilon of Adam, AdamW or RMSprop.
        beta1: The decay of the first moments, in Adam or AdamW.
        optimizer: As the setting of that name.
        compile: Compile the record. A float argument then reaches the loss as a tensor.
        records: False always runs the loss plainly, as suits one whose shapes keep changing.

    Attributes:
        momentum: Adam's first moments, end to end: those of the parameters that learn now, and
            then those of the ones that have been frozen. `velocity` holds the second moments.
        counts: How many steps each of those parameters has taken.
        count: How many times it has been called.
        norm: The length of the latest gradient, before clipping.
    """

    _unsaved = (
        *("max_grad_norm", "eps", "_given", "_modules", "_structure", "_parameters"),
        *("_is_trainable", "_trainable", "_tracked", "_users_layers", "_adam_state", "_addresses"),
        *("_packed", "_program", "_other", "beta1", "_gradient", "_grads", "_skipped"),
    )

    max_grad_norm = FromSettings()
    count: int = changing()
    norm = LazyNumber()
    _unwatched = (
        *("_other", "_given", "_structure", "_parameters", "_tracked", "_users_layers"),
        *("_addresses", "_packed", "_grads"),
    )

    def __init__(
        self,
        *modules: nn.Module,
        max_grad_norm: float | None = None,
        eps: float = 1e-8,
        compile: bool = False,
        optimizer: OptimizerLike = "adam",
        beta1: float = 0.9,
        records: bool = True,
    ) -> None:
        runtime.keep_freed_memory()
        self.max_grad_norm, self.eps, self.beta1 = max_grad_norm, eps, beta1
        self._program = Program(compile) if records else None
        self._other = None if optimizer == "adam" else TorchOptimizer(optimizer, eps, beta1)
        self.momentum, self.velocity, self.counts = (torch.zeros(0) for _ in range(3))
        self._tracked: list[tuple[nn.Parameter | None, int]] = []  # Who has moments, and how many.
        self._packed: list[nn.Parameter] = []  # Those that are views of one flat tensor.
        self.count, self.norm = 0, None
        self._skipped: Tensor | None = None  # On a GPU, the steps since one diverged.
        given = {str(index): module for index, module in enumerate(modules)}
        self._given: dict[str, nn.Module | None] = dict(given)  # None for a place in the model.
        self.cover(given)
        if not self._trainable:
            raise UsageError("The network needs trainable parameters, and has none.")

    def anchor(self, model: nn.Module) -> None:
        """Know the modules that are in `model` by their places there, so they can be replaced."""
        places = {module: place for place, module in model.named_modules()}
        self._given = {
            places.get(module, name): None if module in places else module
            for name, module in self._modules.items()
        }

    def modules_in(self, model: nn.Module) -> dict[str, nn.Module]:
        """The modules that it was made with, or those that have taken their places in `model`."""
        places = dict(model.named_modules(remove_duplicate=False))
        found = {name: places.get(name) if m is None else m for name, m in self._given.items()}
        return {name: module for name, module in found.items() if module is not None}

    def cover(self, modules: dict[str, nn.Module]) -> None:
        """Train these modules from now on. A parameter that stays keeps its moments."""
        self._modules, self._structure = modules, Structure(modules.values())
        self._parameters = own_parameters(modules)
        # Rounding depends on where weights lie in memory, so freezing or thawing moves none.
        packed = set(self._packed)
        self._packed = [p for p in self._parameters.values() if p.requires_grad or p in packed]
        if self._other is not None:
            self._other.hold(self._parameters)
        self._arrange()

    def _catch_up(self) -> None:
        if not self._structure.is_current():
            self.cover(self._modules)
        elif [p.requires_grad for p in self._parameters.values()] != self._is_trainable:
            self._arrange()

    def _arrange(self) -> None:
        """Find what learns now, and put its moments first."""
        trainable = [p for p in self._parameters.values() if p.requires_grad]
        if any(p.dtype != torch.float32 for p in trainable):
            raise UsageError("The network's trainable parameters must all be float32.")
        self._trainable = trainable
        self._is_trainable = [p.requires_grad for p in self._parameters.values()]
        learning = (
            m for m in self._modules.values() if any(p.requires_grad for p in m.parameters())
        )
        self._users_layers = [
            x for module in learning for x in module.modules() if is_users_layer(x)
        ]
        self._addresses: list[int] = []
        self._grads: list[Tensor] = []
        for parameter in self._parameters.values():
            parameter.grad = parameter.grad if parameter.requires_grad else None
        if self._other is not None:
            return
        each = zip(self._tracked, *self._moments(self._tracked), strict=True)
        known = {
            p: state for (p, n), *state in each if p is not None and p.numel() == n and state[2]
        }
        frozen = [p for p in self._parameters.values() if p in known and not p.requires_grad]
        self._tracked = [(p, p.numel()) for p in trainable + frozen]
        zeros = self.momentum.new_zeros
        states = [known.get(p) or [*zeros(2, p.numel()), zeros(())] for p in trainable + frozen]
        self.momentum, self.velocity, self.counts = (
            _flat([state[kind] for state in states]) for kind in range(3)
        )
        self._pack()

    def _moments(self, tracked: Sequence[tuple[object, int]]) -> list[Sequence[Tensor]]:
        """Views of the momentum, velocity and count of each of the first tracked parameters."""
        sizes = [size for _, size in tracked]
        moments = (x[: sum(sizes)].split_with_sizes(sizes) for x in (self.momentum, self.velocity))
        return [*moments, self.counts[: len(sizes)].unbind()]

    def _pack(self) -> Tensor:
        """Move the parameters into one tensor, and return it."""
        flat = _flat([p.detach() for p in self._packed])
        pieces = flat.split_with_sizes([p.numel() for p in self._packed])
        for parameter, piece in zip(self._packed, pieces, strict=True):
            parameter.data = piece.view(parameter.shape)
        for parameter in self._trainable:
            parameter.data = parameter.data.contiguous()
        device = next(iter(self._trainable), flat).device
        for name in ("momentum", "velocity", "counts"):
            setattr(self, name, getattr(self, name).to(device))
        return flat

    def _allocate(self) -> None:
        """Make the tensor that holds the gradient, and the views that each step works on."""
        self._gradient = torch.zeros_like(_flat([p.detach() for p in self._trainable]))
        parts = self._gradient.split_with_sizes([p.numel() for p in self._trainable])
        self._grads = [part.view_as(p) for part, p in zip(parts, self._trainable, strict=True)]
        if self._other is None:
            self._adam_state = self._views_for_adam(self._pack(), parts)
        self._addresses = [p.data_ptr() for p in self._trainable]
        is_deferred = self._other is None and reads_are_slow(self._gradient.device)
        self._skipped = self._gradient.new_zeros(()) if is_deferred else None

    def _views_for_adam(self, flat: Tensor, gradients: Sequence[Tensor]) -> list[Any]:
        """The counts, then Adam's arguments. It steps `flat` whole if all of it learns in step."""
        taken = self.counts[: len(self._trainable)]
        if set(self._packed) != set(self._trainable) or len({*taken.tolist()}) != 1:
            weights = [p.detach().view(-1) for p in self._trainable]
            momentum, velocity, counts = self._moments(self._tracked[: len(taken)])
            return [taken, weights, gradients, momentum, velocity, [], counts]
        # A GPU gives one block of threads up to 65,536 weights, so it is quicker with more.
        whole = flat, self._gradient, self.momentum[: len(flat)], self.velocity[: len(flat)]
        chunks = [x.chunk(16 if flat.is_cuda else 1) for x in whole]
        return [taken, *chunks, [], [taken[0]] * len(chunks[0])]

    def __call__(self, loss: Loss, *args: object, learning_rate: float) -> dict[str, Tensor]:
        """Take one step down `loss(*args)`. Return "loss" and whatever else it reported."""
        self._catch_up()
        # Copying a module, or moving it to another device, gives its parameters new storage.
        if not self._addresses or [p.data_ptr() for p in self._trainable] != self._addresses:
            self._allocate()
        self._set_training(True)
        try:
            return self._step(loss, args, learning_rate)
        finally:
            self._set_training(False)

    def _step(
        self, loss: Loss, args: tuple[object, ...], learning_rate: float
    ) -> dict[str, Tensor]:
        program, device, rate = self._program, self._gradient.device, None
        if program is not None and program.compile:  # A scheduled number would be compiled in.
            args = tuple(scalar(x, device) if type(x) is float else x for x in args)
        elif self._skipped is not None:  # With no check to wait for, Adam is part of the record.
            rate = scalar(float(learning_rate), device)
        call = self._descend, loss, args, (longest := self.max_grad_norm), rate
        if program is None:
            report, norm, skips, unused = self._descend(*call[1:])
        else:
            is_large = device.type == "cpu" and _rows(args) * self._gradient.numel() >= _LARGE
            report, norm, skips, unused = program(*call, is_large=is_large)
        for parameter, grad in zip(self._trainable, self._grads, strict=True):
            if parameter.grad is not grad:
                parameter.grad = grad
        if norm is None:  # Reading it costs nothing here, and spares most steps the clipping.
            norm = math.sqrt(self._gradient.dot(self._gradient).item())
            if not math.isfinite(report["loss"].item() + norm):
                raise self._diverged(f"The loss {name_of(loss)}")
            if longest is not None and norm > longest:
                self._gradient.mul_(longest / norm)
        self.norm, self.count = norm, (count := self.count + 1)
        if self._other is not None:
            for index in unused:  # Torch's optimisers then leave it alone, and don't decay it.
                self._trainable[index].grad = None
            self._other.step(learning_rate)
        elif rate is None:
            self._adam(learning_rate, skips)
        # A dead unit's moments decay into denormal numbers, which are slow.
        if not count % 256:
            self.momentum.masked_fill_(self.momentum.abs() < 1e-24, 0)
            self.velocity.masked_fill_(self.velocity < 1e-36, 0)
        if not count % _CHECK_EVERY:
            self.require_finite()
        return report

    def _descend(
        self, loss: Loss, args: tuple[object, ...], longest: float | None, rate: Tensor | None
    ) -> tuple[dict[str, Tensor], Any, Tensor | None, list[int]]:
        """Fill `_gradient`. On a GPU clip it too, and with a `rate` take Adam's step.

        Return the report, on a GPU the norm and whether the step must be skipped, and the places of
        the parameters that the loss does not use.
        """
        with torch.enable_grad():
            result = loss(*args)
        value, extras = result if isinstance(result, tuple) else (result, {})
        wanted = self._trainable
        found: Sequence[Tensor | None] = [None] * len(wanted)
        # With nothing frozen, a loss that has no gradient is a mistake, which torch names.
        if wanted and (value.requires_grad or all(self._is_trainable)):
            found = torch.autograd.grad(value, wanted, allow_unused=True)
        gradient, unused = self._gradient, [i for i, part in enumerate(found) if part is None]
        if wanted:
            pairs = zip(wanted, found, strict=True)
            parts = (torch.zeros_like(p) if own is None else own.to_dense() for p, own in pairs)
            torch.cat([part.reshape(-1) for part in parts], out=gradient)
        items = {"loss": value, **extras}.items()
        report = {name: _as_reported(name, x, value.device) for name, x in items}
        if self._skipped is None:
            return report, None, None, unused
        norm = gradient.dot(gradient).sqrt()
        if longest is not None:
            gradient /= (norm / longest).clamp(min=1)
        self._skipped.add_(self._skipped.bool() | ~(report["loss"].sum() + norm).isfinite())
        skips = self._skipped.clamp(max=1)
        if rate is not None:
            self._adam(rate, skips)
        return report, norm, skips, unused

    def require_finite(self) -> None:
        """Raise if a step on a GPU has diverged. That step, and those since, moved no weight."""
        if self._skipped is not None and (skipped := int(self._skipped)):
            self._skipped.zero_()
            self.counts[: len(self._trainable)] -= skipped
            self.count -= skipped
            raise self._diverged("The loss")

    def _diverged(self, what: str) -> DivergedError:
        fix = "Lower learning_rate, or scale the rewards and observations."
        if not self.count:
            fix = (
                "Nothing has been learned yet, so look for a division by 0 or the like in the "
                "network or the loss, or scale the rewards and observations."
            )
        return DivergedError(
            f"{what} or its gradient is NaN or infinite at update {self.count + 1}; the weights "
            f"are as they were before it. {fix}"
        )

    def _adam(self, learning_rate: float | Tensor, skips: Tensor | None) -> None:
        if self._trainable:
            taken, *state = self._adam_state
            taken.add_(1)
            _FUSED_ADAM(*state, lr=learning_rate, beta1=self.beta1, eps=self.eps, found_inf=skips)

    def _set_training(self, training: bool) -> None:
        for layer in reversed(self._users_layers):  # A layer has the last word on those within it.
            if type(layer).train is nn.Module.train:
                vars(layer)["training"] = training
            else:
                layer.train(training)

    def _state_to_save(self) -> dict[str, Any]:
        self._catch_up()
        self.require_finite()
        names: dict[object, str] = {p: name for name, p in self._parameters.items()}
        state = super()._state_to_save() | {"layout": [[names[p], n] for p, n in self._tracked]}
        if (norm := self.norm) is None:
            del state["norm"]
        else:
            state["norm"] = norm
        if self._other is not None:
            state["optimizer"] = self._other.state()
            state["optimizer attributes"] = self._other.attributes()
        return state

    def _load_state(self, saved: Saved) -> None:
        if ("optimizer" in saved) != (self._other is not None):
            warnings.warn(ANOTHER_OPTIMIZER, stacklevel=2)
            return
        self._catch_up()
        self.norm = None
        state = saved.take("optimizer")
        if self._other is not None:
            self._other.load(state, functools.partial(saved.take, "optimizer attributes"))
        saved.nodes.pop("optimizer attributes", None)
        layout = saved.take("layout")
        super()._load_state(saved)
        self._tracked = [(self._parameters.get(name), size) for name, size in layout]
        self._arrange()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adam_state": [], "_addresses": []}


def _as_reported(name: str, value: object, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, numbers.Real):
        return torch.scalar_tensor(float(value), device=device)
    raise UsageError(f"A loss must report {name!r} as a tensor or a number, not {name_of(value)}.")


def required_entry(report: Mapping[str, Tensor], name: str, loss: Loss) -> Tensor:
    """An entry of a built-in loss's report that its learner can't do without."""
    if name not in report:
        raise UsageError(
            f"{name_of(loss)} must report {name!r}, as the method that it overrides does. Extend "
            'that method\'s dict: return loss, report | {"mine": value}.'
        )
    return report[name]


def reads_are_slow(device: torch.device) -> bool:
    """Whether reading a tensor's value would make Python wait for the device."""
    return device.type == "cuda"


@functools.lru_cache(maxsize=16)
def scalar(value: float, device: torch.device) -> Tensor:
    """A number as a tensor, which a record takes as an input and not as a constant."""
    return torch.scalar_tensor(value, device=device)


def _rows(args: tuple[object, ...]) -> int:
    """The length of the first batch or tensor among a loss's arguments."""
    first = next(trees.leaves(args), None)
    first = first.rewards if isinstance(first, Batch) else first
    return first.shape[0] if isinstance(first, Tensor) and first.ndim else 0


def own_rate(step: GradientStep) -> float | None:
    """The learning rate that the user's function gave its optimiser, if there is one."""
    return None if step._other is None else step._other.own_rate()


def scheduled_rate(steps: Sequence[GradientStep], rate: float) -> float:
    """`rate`, or what a torch scheduler has made of it in the first of a learner's optimisers."""
    if not steps or steps[0]._other is None:
        return rate
    if (scheduled := steps[0]._other.scheduled(rate)) != rate:
        for step in steps:  # Each keeps what its own scheduler gave it.
            if step._other is not None:
                step._other.keep_rates(rate, scheduled)
    return scheduled


def _flat(tensors: list[Tensor]) -> Tensor:
    """A copy of the tensors end to end, in one call."""
    if not tensors:
        return torch.zeros(0)
    joined: Tensor = torch.ops.aten.flatten_dense_tensors.default(tensors)
    return joined.clone() if len(tensors) == 1 else joined


def is_users_layer(module: nn.Module) -> bool:
    """Whether a layer may draw random numbers, or differ between training and evaluation."""
    plain = nn.ModuleList, nn.ParameterDict, nn.ParameterList, nn.Flatten, nn.Identity
    return type(module) not in plain and not is_ours(type(module))

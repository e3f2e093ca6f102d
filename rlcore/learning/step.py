"""The one gradient step: loss, gradient, clipping and the optimiser."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlcore._base import runtime
from rlcore._base.checks import MistakeError, UsageError, name_of
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved, Stateful
from rlcore.data.following import Follower, FromSettings
from rlcore.learning.compiled import Compiled
from rlcore.learning.layers import Structure
from rlcore.learning.networks import own_parameters
from rlcore.learning.optimizers import ANOTHER_OPTIMIZER, OptimizerLike, TorchOptimizer
from rlcore.policies.settings import version_of

Loss = Callable[..., Tensor | tuple[Tensor, Mapping[str, Tensor]]]
"""Returns the loss, or the loss and a dict of other tensors to report."""

_FUSED_ADAM = functools.partial(
    torch._fused_adam_, beta1=0.9, beta2=0.999, weight_decay=0.0, amsgrad=False, maximize=False
)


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
    during the step, and in evaluation mode otherwise.

    Args:
        max_grad_norm: Longer gradients are scaled down to this.
        eps: The epsilon of Adam, AdamW or RMSprop.
        optimizer: As the setting of that name.
        compile: Trace each loss with its gradient, and compile them. The loss must then depend
            only on tensors, its arguments and constants, and draw no random numbers itself.

    Attributes:
        momentum: Adam's first moments, end to end: those of the parameters that learn now, and
            then those of the ones that have been frozen. `velocity` holds the second moments.
        counts: How many steps each of those parameters has taken.
        count: How many times it has been called.
    """

    _unsaved = (
        *("max_grad_norm", "eps", "_given", "_modules", "_structure", "_changes", "_parameters"),
        *("_is_trainable", "_trainable", "_tracked", "_users_layers", "_pieces", "_addresses"),
        *("_packed", "_compiled", "_other"),
    )

    max_grad_norm = FromSettings()
    norm: float | None = None
    """The length of the latest gradient, before clipping."""

    def __init__(
        self,
        *modules: nn.Module,
        max_grad_norm: float | None = None,
        eps: float = 1e-8,
        compile: bool = False,
        optimizer: OptimizerLike = "adam",
    ) -> None:
        runtime.keep_freed_memory()
        self.max_grad_norm, self.eps = max_grad_norm, eps
        self._compiled = Compiled() if compile else None
        self._other = None if optimizer == "adam" else TorchOptimizer(optimizer, eps)
        self.momentum, self.velocity, self.counts = (torch.zeros(0) for _ in range(3))
        self._tracked: list[tuple[nn.Parameter | None, int]] = []  # Who has moments, and how many.
        self._packed: list[nn.Parameter] = []  # Those that are views of one flat tensor.
        self.count = self._changes = 0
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
        self._changes += 1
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
        if (
            self._compiled and self._users_layers
        ):  # They may draw random numbers or keep statistics.
            self._compiled = None
            warnings.warn(
                f"compile=True covers rlcore's own layers, and not "
                f"{name_of(self._users_layers[0])}, so going on without.",
                stacklevel=2,
            )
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

    def _pack(self) -> None:
        """Move the parameters into one tensor. Adam steps it whole if they all learn in step."""
        flat = _flat([p.detach() for p in self._packed])
        pieces = flat.split_with_sizes([p.numel() for p in self._packed])
        for parameter, piece in zip(self._packed, pieces, strict=True):
            parameter.data = piece.view(parameter.shape)
        for parameter in self._trainable:
            parameter.data = parameter.data.contiguous()
        device = next(iter(self._trainable), flat).device
        for name in ("momentum", "velocity", "counts"):
            setattr(self, name, getattr(self, name).to(device))
        self._addresses = [p.data_ptr() for p in self._trainable]
        n = len(self._trainable)
        if set(self._packed) == set(self._trainable) and len({*self.counts[:n].tolist()}) == 1:
            self._pieces = [[flat], *self._moments([(flat, len(flat))])]
        else:
            weights = [p.detach().view(-1) for p in self._trainable]
            self._pieces = [weights, *self._moments(self._tracked[:n])]

    def __call__(self, loss: Loss, *args: object, learning_rate: float) -> dict[str, Tensor]:
        """Take one step down `loss(*args)`. Return "loss" and whatever else it reported."""
        self._catch_up()
        # Copying a module, or moving it to another device, gives its parameters new storage.
        if not self._other and [p.data_ptr() for p in self._trainable] != self._addresses:
            self._pack()
        result = self._compiled and self._compiled(
            self._gradient,
            (loss, *args),
            list(self._parameters.values()),
            version_of(self._followed) + self._changes,
        )
        gradient, report = result or self._gradient(loss, *args)
        norm = math.sqrt(gradient.dot(gradient).item())
        if not math.isfinite(report["loss"].item() + norm):
            fix = "Lower learning_rate, or scale the rewards and observations."
            if not self.count:
                fix = (
                    "Nothing has been learned yet, so look for a division by 0 or the like in the "
                    "network or the loss, or scale the rewards and observations."
                )
            raise DivergedError(
                f"The loss {name_of(loss)} or its gradient is NaN or infinite at update "
                f"{self.count + 1}; the weights are as they were before it. {fix}"
            )
        self.norm, self.count = norm, self.count + 1
        if (longest := self.max_grad_norm) is not None and norm > longest:
            gradient.mul_(longest / (norm + 1e-6))
        if self._other is not None:
            self._other.step(self._trainable, gradient, learning_rate)
        elif self._trainable:
            self._adam(gradient, learning_rate)
        return report

    def _adam(self, gradient: Tensor, learning_rate: float) -> None:
        if (
            not self.count % 256
        ):  # A dead unit's moments decay into denormal numbers, which are slow.
            self.momentum.masked_fill_(self.momentum.abs() < 1e-24, 0)
            self.velocity.masked_fill_(self.velocity < 1e-36, 0)
        weights, momentum, velocity, counts = self._pieces
        self.counts[: len(self._trainable)].add_(1)
        parts = gradient.split_with_sizes([*map(len, weights)]) if len(weights) > 1 else [gradient]
        state: Any = weights, parts, momentum, velocity, [], counts
        _FUSED_ADAM(*state, lr=learning_rate, eps=self.eps)

    def _gradient(self, loss: Loss, *args: object) -> tuple[Tensor, dict[str, Tensor]]:
        """The flat gradient, and the loss's report."""
        self._set_training(True)
        try:
            with torch.enable_grad():
                result = loss(*args)
        finally:
            self._set_training(False)
        value, extras = result if isinstance(result, tuple) else (result, {})
        wanted = self._trainable
        # With nothing frozen, a loss that has no gradient is a mistake, which torch names.
        if wanted and (value.requires_grad or all(self._is_trainable)):
            parts = list(torch.autograd.grad(value, wanted, materialize_grads=True))
        else:
            parts = [torch.zeros_like(p) for p in wanted]
        report = {"loss": value, **extras}.items()
        return _flat(parts), {k: v.detach() if v.requires_grad else v for k, v in report}

    def _set_training(self, training: bool) -> None:
        for module in self._users_layers:
            module.training = training

    def _state_to_save(self) -> dict[str, Any]:
        self._catch_up()
        names: dict[object, str] = {p: name for name, p in self._parameters.items()}
        state = super()._state_to_save() | {"layout": [[names[p], n] for p, n in self._tracked]}
        if self._other is not None:
            state["optimizer"] = self._other.state()
            state["optimizer attributes"] = self._other.attributes()
        return state

    def _load_state(self, saved: Saved) -> None:
        if ("optimizer" in saved) != (self._other is not None):
            warnings.warn(ANOTHER_OPTIMIZER, stacklevel=2)
            return
        self._catch_up()
        state = saved.take("optimizer")
        if self._other is not None:
            self._other.load(state, functools.partial(saved.take, "optimizer attributes"))
        saved.nodes.pop("optimizer attributes", None)
        layout = saved.take("layout")
        super()._load_state(saved)
        self._tracked = [(self._parameters.get(name), size) for name, size in layout]
        self._arrange()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pieces": [], "_addresses": []}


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

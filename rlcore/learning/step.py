"""The one gradient step: loss, gradient, clipping and the optimiser."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlcore._base import runtime
from rlcore._base.checks import MistakeError, UsageError, name_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved, Stateful
from rlcore.data.following import Follower, FromSettings
from rlcore.learning.compiled import Compiled
from rlcore.learning.networks import own_parameters
from rlcore.learning.optimizers import ANOTHER_OPTIMIZER, OptimizerLike, TorchOptimizer
from rlcore.policies.settings import version_of

Loss = Callable[..., Tensor | tuple[Tensor, Mapping[str, Tensor]]]
"""Returns the loss, or the loss and a dict of other tensors to report."""

_needs_gradient = operator.attrgetter("requires_grad")
_FUSED_ADAM = functools.partial(
    torch._fused_adam_, beta1=0.9, beta2=0.999, weight_decay=0.0, amsgrad=False, maximize=False
)


class DivergedError(MistakeError, FloatingPointError, ValueError):
    """A loss or its gradient is NaN or infinite."""


@stored(
    *("momentum", "velocity", "count", "norm"),
    extra=["layout", "optimizer", "optimizer attributes"],
    optional=["norm", "layout", "optimizer", "optimizer attributes"],
)
class GradientStep(Follower, Stateful):
    """Takes steps of Adam, or of another optimiser, on the parameters of `modules`.

    The parameters become views of one flat tensor, so that clipping and Adam are one operation
    each. Users' layers are in training mode during the step, and in evaluation mode otherwise.
    A parameter moves only while it needs gradients.

    Args:
        max_grad_norm: Longer gradients are scaled down to this.
        eps: The epsilon of Adam, AdamW or RMSprop.
        optimizer: As the setting of that name.
        compile: Trace each loss with its gradient, and compile them. The loss must then depend
            only on tensors, its arguments and constants, and draw no random numbers itself.
    """

    _unsaved = (
        *("max_grad_norm", "eps", "_modules", "_all", "_members", "_parameters", "_skipped"),
        *("_users_layers", "_flat", "_places", "_compiled", "_other"),
    )

    max_grad_norm = FromSettings()
    _skipped: list[int]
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
        self._modules = modules
        self._all = [p for _, p in own_parameters(modules)]
        self._take([index for index, p in enumerate(self._all) if p.requires_grad])
        self._users_layers = [m for module in modules for m in module.modules() if not _is_ours(m)]
        self.max_grad_norm, self.eps = max_grad_norm, eps
        self._compiled = Compiled() if compile and not self._users_layers else None
        if compile and self._users_layers:  # They may draw random numbers or keep statistics.
            warnings.warn(
                f"compile=True covers rlcore's own layers, and not "
                f"{name_of(self._users_layers[0])}, so going on without.",
                stacklevel=2,
            )
        self._other = None if optimizer == "adam" else TorchOptimizer(optimizer, self._all, eps)
        size = 0 if self._other else sum(p.numel() for p in self._parameters)
        self.momentum, self.velocity, self.count = (torch.zeros(s) for s in ([size], [size], []))
        self._flatten()

    def __call__(self, loss: Loss, *args: object, learning_rate: float) -> dict[str, Tensor]:
        """Take one step down `loss(*args)`. Return "loss" and whatever else it reported."""
        if len(self._members) < len(self._all):
            self._take_unfrozen()
        # Copying a module, or moving it to another device, gives its parameters new storage.
        if [p.data_ptr() for p in self._parameters] != self._places:
            self._flatten()
        result = self._compiled and self._compiled(
            self._gradient, (loss, *args), self._parameters, version_of(self._followed)
        )
        gradient, report = result or self._gradient(loss, *args)
        norm, count = math.sqrt(gradient.dot(gradient).item()), int(self.count.item()) + 1
        if not math.isfinite(report["loss"].item() + norm):
            raise DivergedError(
                f"The loss {name_of(loss)} or its gradient is NaN or infinite at update "
                f"{count}; the weights are as they were before it. Lower "
                "learning_rate, or scale the rewards and observations."
            )
        self.norm = norm
        if (longest := self.max_grad_norm) is not None and norm > longest:
            gradient.mul_(longest / (norm + 1e-6))
        self.count.fill_(count)
        if count == 1 or not count % 256:
            self._warn_of_added_parameters()
        if self._other is None:
            self._adam(gradient, count, learning_rate)
        else:
            self._other.step(self._parameters, gradient, learning_rate)
        return report

    def _adam(self, gradient: Tensor, count: int, learning_rate: float) -> None:
        if not count % 256:  # A dead unit's moments decay into denormal numbers, which are slow.
            self.momentum.masked_fill_(self.momentum.abs() < 1e-24, 0)
            self.velocity.masked_fill_(self.velocity < 1e-36, 0)
        if all(map(_needs_gradient, self._parameters)) and not any(self._skipped):
            state: Any = [self._flat], [gradient], [self.momentum], [self.velocity]
            _FUSED_ADAM(*state, [], [self.count], lr=learning_rate, eps=self.eps)
            return
        # As in torch's Adam, a frozen parameter keeps its moments, and its own count.
        moving = [index for index, p in enumerate(self._parameters) if p.requires_grad]
        self._skipped = [n + (i not in moving) for i, n in enumerate(self._skipped)]
        sizes = [p.numel() for p in self._parameters]
        whole = self._flat, gradient, self.momentum, self.velocity
        state = [[parts[i] for i in moving] for parts in (t.split_with_sizes(sizes) for t in whole)]
        if counts := [self.count - self._skipped[i] for i in moving]:
            _FUSED_ADAM(*state, [], counts, lr=learning_rate, eps=self.eps)

    def _take(self, members: list[int], skipped: list[int] | None = None) -> None:
        """Set which parameters the flat tensors hold, and how many steps each has missed."""
        parameters = [self._all[index] for index in members]
        if not parameters or any(p.dtype != torch.float32 for p in parameters):
            raise UsageError("The network needs trainable parameters, all of them float32.")
        self._members, self._parameters = members, parameters
        self._skipped = skipped or [0] * len(members)

    def _take_unfrozen(self) -> None:
        """Add the parameters that were frozen at first, and no longer are."""
        members = set(self._members)
        if late := [i for i, p in enumerate(self._all) if p.requires_grad and i not in members]:
            self._take(self._members + late, self._skipped + [int(self.count)] * len(late))
            zeros = self.momentum.new_zeros(
                sum(self._all[i].numel() for i in late if not self._other)
            )
            self.momentum = torch.cat([self.momentum, zeros])
            self.velocity = torch.cat([self.velocity, zeros])

    def _warn_of_added_parameters(self) -> None:
        known = set(map(id, self._all))
        for name, p in own_parameters(self._modules):
            if p.requires_grad and id(p) not in known:
                warnings.warn(
                    f"The parameter {name} was added after the agent was built, so it does not "
                    "learn. Change weights in place, or build the agent with network=.",
                    stacklevel=2,
                )
                return

    def _gradient(self, loss: Loss, *args: object) -> tuple[Tensor, dict[str, Tensor]]:
        """The flat gradient, and the loss's report."""
        self._set_training(True)
        try:
            with torch.enable_grad():
                result = loss(*args)
        finally:
            self._set_training(False)
        value, extras = result if isinstance(result, tuple) else (result, {})
        wanted = [p for p in self._parameters if p.requires_grad]
        # With every parameter in use, a loss that has no gradient is a mistake, which torch names.
        is_idle = not wanted or (len(wanted) < len(self._parameters) and not value.requires_grad)
        found = iter(() if is_idle else torch.autograd.grad(value, wanted, allow_unused=True))
        parts = [
            part
            if p.requires_grad and (part := next(found, None)) is not None
            else torch.zeros_like(p)
            for p in self._parameters
        ]
        report = {"loss": value, **extras}.items()
        return _flat(parts), {k: v.detach() if v.requires_grad else v for k, v in report}

    def _set_training(self, training: bool) -> None:
        for module in self._users_layers:
            module.training = training

    def _flatten(self) -> None:
        runtime.keep_freed_memory()
        self._flat = _flat([p.detach() for p in self._parameters])
        pieces = self._flat.split([p.numel() for p in self._parameters])  # type: ignore[no-untyped-call]
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            parameter.data = piece.view(parameter.shape)
        self._places = [p.data_ptr() for p in self._parameters]
        for name in ("momentum", "velocity", "count"):
            setattr(self, name, getattr(self, name).to(self._flat.device))
        if self._other is None and len(self.momentum) != len(self._flat):
            warnings.warn(
                "The saved optimiser is of a network with other parameters frozen, so it starts "
                "afresh.",
                stacklevel=2,
            )
            self.momentum, self.velocity = (torch.zeros_like(self._flat) for _ in range(2))
            self.count.zero_()

    def _state_to_save(self) -> dict[str, Any]:
        state = super()._state_to_save()
        if self._members != list(range(len(self._all))) or any(self._skipped):
            state["layout"] = {"members": list(self._members), "skipped": list(self._skipped)}
        if self._other is not None:
            state["optimizer"] = self._other.state()
            state["optimizer attributes"] = self._other.attributes()
        return state

    def _load_state(self, saved: Saved) -> None:
        if ("optimizer" in saved) != (self._other is not None):
            warnings.warn(ANOTHER_OPTIMIZER, stacklevel=2)
            return
        before, layout = self._members, saved.take("layout")
        state = saved.take("optimizer")
        if self._other is not None:
            self._other.load(state, functools.partial(saved.take, "optimizer attributes"))
        saved.nodes.pop("optimizer attributes", None)
        super()._load_state(saved)
        if layout is not None:
            self._take(list(layout["members"]), list(layout["skipped"]))
        else:  # The moments are those of all the parameters, or of those that learn now.
            covers_all = self._other or len(self.momentum) == sum(map(torch.numel, self._all))
            self._take(list(range(len(self._all))) if covers_all else before)
        if self._members != before or len(self.momentum) != sum(map(torch.numel, self._parameters)):
            self._places = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_flat": None, "_places": None}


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
    joined: Tensor = torch.ops.aten.flatten_dense_tensors.default(tensors)
    return joined.clone() if len(tensors) == 1 else joined


def _is_ours(module: nn.Module) -> bool:
    plain = type(module) in (nn.ModuleList, nn.ParameterDict, nn.Flatten, nn.Identity)
    return plain or type(module).__module__.startswith("rlcore.")

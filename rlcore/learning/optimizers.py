"""The optimisers besides the built-in Adam: torch's by name, or the user's own."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rlcore._base.checks import UsageError, UsageTypeError, name_of

OptimizerLike = str | Callable[..., Optimizer]
ANOTHER_OPTIMIZER = "The saved optimiser is of another kind than this one, which starts afresh."
_NAMED = {"adamw": "AdamW", "rmsprop": "RMSprop", "sgd": "SGD"}


def _arguments(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What a user's optimiser holds besides torch's own attributes."""
    if type(optimizer).__module__.startswith("torch."):
        return {}
    torchs = "defaults", "state", "param_groups", "step", "_opt_called"
    own = vars(optimizer).items()
    return {k: v for k, v in own if k not in torchs and not k.startswith("_optimizer_")}


class MissingCodeError(UsageError):
    """A loaded agent needs a function that its file could only name."""


class TorchOptimizer:
    """Drives a `torch.optim.Optimizer` at the rate that it is given.

    It is made at its first use, so that an agent that is loaded only to act needs no code.
    """

    def __init__(self, kind: OptimizerLike, eps: float, beta1: float) -> None:
        if not callable(kind) and kind not in _NAMED:
            raise UsageError(f"optimizer must be one of {['adam', *_NAMED]}, got {kind!r}.")
        self._kind, self._eps, self._beta1 = kind, eps, beta1
        self._parameters: dict[str, nn.Parameter] = {}
        self._made: Optimizer | None = None
        self._shares: list[float] = []  # Each group's rate, over the first group's.
        self._first: list[dict[str, Any]] = []  # Each group's arguments, as it was made.
        self._first_attributes: dict[str, Any] = {}
        self._rate: float | None = None  # The one that was set last.
        self._saved: dict[str, Any] | None = None  # A state that waits for the optimiser.

    @property
    def _optimizer(self) -> Optimizer:
        if self._made is None:
            self._made = self._make()
            self._first, self._first_attributes = _arguments(self._made), _attributes(self._made)
            rates = [float(group["lr"]) for group in self._made.param_groups]
            self._shares = [rate / rates[0] if rates[0] else 1.0 for rate in rates]
        if (saved := self._saved) is not None:
            self._saved = None
            try:
                if saved["kind"] != type(self._made).__name__:
                    raise ValueError(saved["kind"])
                self._made.load_state_dict(saved["state"])
                self._rate = saved["rate"]
                groups = self._made.param_groups, self._first, saved["first"]
                for group, now, then in zip(*groups, strict=True):  # The script's new values win.
                    group.update({k: v for k, v in now.items() if repr(v) != then.get(k)})
                    self._rate = self._rate if repr(now["lr"]) == then["lr"] else None
            except ValueError:  # Torch raises it too, if the groups differ.
                warnings.warn(ANOTHER_OPTIMIZER, stacklevel=2)
        return self._made

    def hold(self, parameters: dict[str, nn.Parameter]) -> None:
        """Train these from now on. One that replaces another joins its group; others, the first.

        The optimiser is changed in place, because a user's scheduler may hold it.
        """
        before, self._parameters = self._parameters, parameters
        known, places = set(before.values()), {p: i for i, p in enumerate(parameters.values())}
        if self._made is None or known == places.keys():
            return
        added = {name: p for name, p in parameters.items() if p not in known}
        successors = {p: added.pop(name, None) for name, p in before.items() if p not in places}
        for gone in successors:
            self._made.state.pop(gone, None)
        self._made.param_groups[0]["params"] += added.values()
        for group in self._made.param_groups:
            kept = [p for old in group["params"] if (p := successors.get(old, old)) is not None]
            # Torch saves their state by position.
            group["params"] = sorted(kept, key=lambda p: places.get(p, math.inf))

    def _make(self) -> Optimizer:
        parameters = list(self._parameters.values())
        if isinstance(self._kind, str):
            options: dict[str, Any] = {} if self._kind == "sgd" else {"eps": self._eps}
            options |= {"betas": (self._beta1, 0.999)} if self._kind == "adamw" else {}
            return getattr(torch.optim, _NAMED[self._kind])(parameters, **options)  # type: ignore[no-any-return]
        made = self._kind(list(parameters))
        if not isinstance(made, Optimizer) or isinstance(made, torch.optim.LBFGS):
            raise UsageTypeError(
                f"optimizer must give a torch.optim.Optimizer that steps with no closure, and "
                f"{name_of(self._kind)} gave {type(made).__name__}."
            )
        if set(parameters).isdisjoint(p for group in made.param_groups for p in group["params"]):
            raise UsageError(
                f"The optimiser from {name_of(self._kind)} holds none of the parameters that it "
                "was given, so nothing would learn. Build it on its argument."
            )
        return made

    def own_rate(self) -> float:
        """The learning rate of its first group."""
        return float(self._optimizer.param_groups[0]["lr"])

    def scheduled(self, rate: float) -> float:
        """`rate`; or, if that was set last and a scheduler has changed it since, the new one."""
        is_current = self._made is not None and self._saved is None and rate == self._last_rate()
        return self.own_rate() if is_current else rate

    def keep_rates(self, old: float, new: float) -> None:
        """If `old` was set last, let `new` stand for the groups' rates as they are now."""
        self.own_rate()  # It makes the optimiser, and loads a state that waits.
        if self._last_rate() == old:
            self._rate = new

    def _last_rate(self) -> float:
        return float(self._first[0]["lr"]) if self._rate is None else self._rate

    def step(self, learning_rate: float) -> None:
        """Move the parameters that have a `grad`."""
        optimizer = self._optimizer
        if learning_rate != self._last_rate():  # Otherwise it would undo a scheduler's change.
            for group, share in zip(optimizer.param_groups, self._shares, strict=False):
                group["lr"] = learning_rate * share
        self._rate = learning_rate
        optimizer.step()

    def state(self) -> dict[str, Any] | None:
        """What `load` takes; None before the first step."""
        if self._saved is not None or self._made is None or self._rate is None:
            return self._saved
        first = [{key: repr(value) for key, value in group.items()} for group in self._first]
        kind = type(self._made).__name__
        return {"kind": kind, "rate": self._rate, "first": first, "state": self._made.state_dict()}

    def attributes(self) -> dict[str, Any]:
        """What a user's optimiser holds of its own, less the plain values that never changed."""
        own = {} if self._made is None else _attributes(self._made)
        return {
            name: value
            for name, value in own.items()
            if not (
                isinstance(value, int | float | str) and value == self._first_attributes.get(name)
            )
        }

    def load(self, state: dict[str, Any] | None, restore: Callable[[Any], dict[str, Any]]) -> None:
        """Go back to what `state` gave.

        Args:
            restore: Gives the saved `attributes`, restored into the present ones.
        """
        if state is None and self._rate is not None:
            self._made = self._rate = None
        self._saved = state
        if state is not None and callable(self._kind):
            with contextlib.suppress(MissingCodeError):  # The agent was loaded only to act.
                optimizer = self._optimizer
                if type(optimizer).__name__ == state["kind"]:
                    vars(optimizer).update(restore(_attributes(optimizer)))

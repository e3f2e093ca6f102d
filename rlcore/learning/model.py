"""`Model`, which holds a learner's networks, and the rule for which optimiser trains each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rlcore.learning.layers import require_shapes
from rlcore.learning.networks import Target
from rlcore.learning.step import GradientStep


class Model(nn.Module):
    """Holds a learner's networks. One that is assigned goes to the device, in evaluation mode."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.device = device
        self.eval()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            value.to(self.device).eval()
            for target in self.children():
                if isinstance(target, Target) and target.source is self._modules.get(name):
                    target.copy_from(value)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        modules = self.__dict__.get("_modules", ())  # Torch looks among them last.
        return modules[name] if name in modules else super().__getattr__(name)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: bool, **kwargs: bool) -> Any:
        """Load, having first checked that all of it fits, so that a refusal changes nothing."""
        if not args and kwargs.get("strict", True):
            fix = " Use the same hidden, network and other settings, and add the same layers."
            require_shapes(self, state_dict, "network", fix)
        return super().load_state_dict(state_dict, *args, **kwargs)


def assign_parameters(
    model: Model, steps: Sequence[GradientStep], optimizers: Sequence[Optimizer]
) -> dict[str, nn.Parameter]:
    """Give each step the modules that it trains now. Return the parameters that have no owner.

    A step trains whatever stands in the places of the modules that it was made with. If it is the
    learner's only optimiser, it also trains the rest of the model.

    Args:
        optimizers: Those that the learner made and steps itself.
    """
    owned = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    for module in list(model.modules()):
        if isinstance(module, Target):
            module.match_layers()
        # A model within this one belongs to another learner.
        if isinstance(module, Target | Model) and module is not model:
            owned.update(module.parameters())
    for step in steps:
        owned.update(p for module in step.modules_in(model).values() for p in module.parameters())
    unowned = {name: p for name, p in model.named_parameters() if p not in owned}
    rest: dict[str, nn.Module] = {}
    if len(steps) == 1 and not optimizers:
        places = dict.fromkeys(name.partition(".")[0] for name in unowned)
        rest = {place: nn.ParameterList([unowned[place]]) for place in places if place in unowned}
        rest |= {place: child for place, child in model.named_children() if place in places}
    for step in steps:
        step.cover(step.modules_in(model) | rest)
    return unowned if steps and not rest else {}

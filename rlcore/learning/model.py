"""`Model`, which holds a learner's networks, and the rule for which optimiser trains each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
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


def untrained_layers(holder: object, model: Model, learner: object) -> Iterator[str]:
    """The attributes of `holder` with a parameter that is in neither the model nor an optimiser."""
    trained, held = set(model.parameters()), list(_items(vars(learner)))
    # A module beside the model may bring its own optimiser.
    layers = [layer for x in held if isinstance(x, nn.Module) for layer in x.modules()]
    for x in held + [x for layer in layers for x in _items(vars(layer))]:
        if isinstance(x, GradientStep):
            trained.update(*(module.parameters() for module in x.modules_in(model).values()))
        elif isinstance(x, Optimizer):
            trained.update(*(group["params"] for group in x.param_groups))
    for name, value in vars(holder).items():
        found = (p for x in _items(value) for p in _parameters_of(x))
        if any(p.requires_grad and p not in trained for p in found):
            yield f"{type(holder).__name__}.{name}"


def _parameters_of(value: object) -> list[nn.Parameter]:
    if isinstance(value, nn.Module):
        return list(value.parameters())
    return [value] if isinstance(value, nn.Parameter) else []


def _items(value: object, depth: int = 4) -> Iterator[object]:
    """The value itself, or what is in its nested lists and dicts. `depth` ends any cycle."""
    if depth and isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item, depth - 1)
    else:
        yield value

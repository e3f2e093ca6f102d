"""What a run can change about a torch network that its `state_dict` does not show."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from rlcore._base.checks import UsageError
from rlcore._persist import values


def count_of_hooks(owner: Any) -> int:
    """How many torch hooks a layer or a weight has, less a lazy layer's own."""
    tables = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    hooks = (hook for name in tables for hook in (getattr(owner, name, None) or {}).values())
    return sum(getattr(hook, "__self__", None) is not owner for hook in hooks)


def layers_differ(old: Any, new: Any) -> bool:
    """Whether two layers differ in more than their weights."""
    return old is not new and (type(old) is not type(new) or old.extra_repr() != new.extra_repr())


def replace_layer(module: Any, path: str, layer: object) -> None:
    """Put a layer at that path of a torch module, or with None remove the one that is there."""
    parent, _, name = path.rpartition(".")
    if layer is None:
        module.get_submodule(parent)._modules.pop(name, None)
    else:
        module.get_submodule(parent).add_module(name, layer)


def start_empty_buffers(module: Any, state: Mapping[str, Any]) -> None:
    """Make room in the buffers that begin as None or empty, and that the run had filled."""
    for path, layer in module.named_modules():
        for name, buffer in layer._buffers.items():
            saved = state.get(f"{path}.{name}".lstrip("."))
            if saved is not None and (
                buffer is None or not (values.is_lazy(buffer) or buffer.numel())
            ):
                layer._buffers[name] = saved.to(next(module.parameters(), saved).device, copy=True)


def without_graph(tensor: Any, name: str, is_exact: bool) -> Any:
    """A tensor that was computed from weights. Its history matters only to a backward pass."""

    def complain(gradient: object) -> None:
        problem = (
            f"{name} was computed before the run was resumed, and no checkpoint can hold its "
            "history, so its gradient would not reach the weights."
        )
        if is_exact:
            raise UsageError(
                f"{problem} Keep the observations and actions instead, and compute it in the "
                "update. To go on without that gradient, pass Checkpoint(exact=False)."
            )
        warnings.warn(f"The resume is not exact. {problem}", stacklevel=2)

    (tensor := tensor.requires_grad_().clone()).register_hook(complain)
    return tensor

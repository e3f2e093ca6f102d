"""Compiling a loss together with its gradient."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlcore._base import trees
from rlcore.policies.batch import Batch

_MOST_SHAPES = 4


class Compiled:
    """Traces a function once for each loss and shape of arguments, and compiles it with Inductor.

    `torch.compile` would check guards and cross into autograd on every call, which costs about as
    much as a small network's whole update.
    """

    def __init__(self) -> None:
        self._cache: dict[Any, tuple[Any, list[Tensor], list[str]]] = {}
        self._failed = False

    def __reduce__(self) -> Any:
        return Compiled, ()

    def __call__(self, function: Callable[..., Any], loss: Any, args: tuple[Any, ...]) -> Any:
        """`function(loss, *args)`, or None if the caller should compute it plainly."""
        tree = tuple(vars(arg) if isinstance(arg, Batch) else arg for arg in args)
        leaves = list(trees.leaves(tree))
        # Floats go in as tensors, so that a schedule does not become a constant.
        tensors = [torch.scalar_tensor(x) if isinstance(x, float) else x for x in leaves]
        layout = tuple(
            (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in tensors
        )
        key = getattr(loss, "__func__", loss), layout
        inputs = [x for x in tensors if isinstance(x, Tensor)]
        if key not in self._cache:
            if self._failed or len(self._cache) >= _MOST_SHAPES:
                return None
            names: list[str] = []

            def flat(*given: Tensor) -> list[Tensor]:
                fresh, old = iter(given), iter(tensors)
                rebuilt = trees.tree_map(
                    lambda _: next(fresh) if isinstance(x := next(old), Tensor) else x, tree
                )
                pairs = zip(args, rebuilt, strict=True)
                result = function(
                    loss, *(Batch(**r) if isinstance(a, Batch) else r for a, r in pairs)
                )
                names[:] = result[2]
                return [result[0], result[1], *result[2].values()]

            try:
                self._cache[key] = *_compile(flat, inputs), names
            except Exception as error:  # Tracers and compilers raise all kinds.
                self._failed = True
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                warnings.warn(f"compile=True failed, so going on without ({reason}).", stacklevel=2)
                return None
        compiled, weights, names = self._cache[key]
        with torch.no_grad():
            gradient, norm, *report = compiled(*inputs, *weights)
        return gradient, norm, dict(zip(names, report, strict=True))


def _compile(function: Callable[..., Any], inputs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's own, from its imports
        from torch import _inductor
        from torch.fx.experimental.proxy_tensor import make_fx

        traced = make_fx(function)(*[x.clone() for x in inputs])
        weights = _lift_weights(traced)
        examples = [x.detach().clone() for x in (*inputs, *weights)]
        with torch.no_grad():
            compiled = _inductor.compile(traced, examples, {"cpp_wrapper": True})  # type: ignore[arg-type]
            compiled(*examples)
    return compiled, weights


def _lift_weights(traced: torch.fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that the trace met into inputs, or they would be frozen as constants."""
    graph = traced.graph
    lifted: dict[int, tuple[Tensor, torch.fx.Node]] = {}
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    reads = [node for node in graph.nodes if node.op == "get_attr"]
    for node in reads:
        tensor = getattr(traced, node.target)
        if id(tensor) not in lifted:
            with graph.inserting_before(first_operation):
                lifted[id(tensor)] = tensor, graph.placeholder(f"weight_{len(lifted)}")
        node.replace_all_uses_with(lifted[id(tensor)][1])
    for node in reads:
        graph.erase_node(node)
    for name in {node.target for node in reads}:
        delattr(traced, name)
    for node in graph.nodes:
        node.meta.clear()  # The tracer's stand-in tensors would clash with the compiler's.
    traced.recompile()
    return [tensor for tensor, _ in lifted.values()]

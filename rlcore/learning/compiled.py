"""Compiling a loss together with its gradient."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore.data.batch import Batch
from rlcore.learning.products import decompositions

_MOST_SHAPES = 4
_MOST_CHANGES = 3
_CALLS_PER_TRACE = 100
_OPTIONS = {
    "cpp_wrapper": True,
    "size_asserts": False,  # The cache's key has checked the shapes.
    "pattern_matcher": False,  # It would undo the `decompositions`.
    "cpp.use_decompose_tanh": True,
    "cpp.vec_isa_ok": True,  # Trial builds for each of the processor's instruction sets take 5 s.
    "cpp_cache_precompile_headers": False,  # It pays only from the fifth graph on.
    "cpp.enable_floating_point_contract_flag": "fast",  # Multiply and add in one instruction.
}

Gradient = tuple[Tensor, dict[str, Tensor]]


class Compiled:
    """Traces a function once for each loss and shape of arguments, and compiles it with Inductor.

    `torch.compile` would check guards and cross into autograd on every call, which costs about as
    much as a small network's whole update.

    A trace holds the settings that the loss read as constants. So when a setting changes, the loss
    is traced again, and compiled again only if the trace differs.
    """

    def __init__(self) -> None:
        self._cache: dict[Any, tuple[Any, list[Tensor], list[str]]] = {}
        self._compiled: dict[Any, dict[str, Any]] = {}  # By the cache's key, then the trace's code.
        self._failed = False
        self._version = 0
        self._allowance = 20 * _CALLS_PER_TRACE  # Calls add to it, and tracing again uses it up.

    def _give_up(self, why: str) -> None:
        self._failed = True
        warnings.warn(f"compile=True {why}", stacklevel=3)

    def __reduce__(self) -> Any:
        return Compiled, ()

    def __call__(
        self,
        function: Callable[..., Gradient],
        call: tuple[Any, ...],
        parameters: Sequence[Tensor],
        version: int,
    ) -> Gradient | None:
        """`function(*call)`, of a loss and its arguments; None if the caller should compute it.

        Args:
            version: A number that changes whenever the settings do.
        """
        self._allowance += 1
        if version != self._version:
            self._cache, self._version = {}, version
            self._allowance -= _CALLS_PER_TRACE
        (loss, *args), device = call, parameters[0].device
        inputs: list[Tensor] = []
        layout = [
            getattr(loss, "__func__", loss),
            device,
            tuple([p.requires_grad for p in parameters]),
        ]

        def take(x: Tensor | float) -> None:  # A float goes in as a tensor, as it may be scheduled.
            inputs.append(x := _scalar(x, device) if isinstance(x, float) else x)
            layout.append((x.shape, x.stride(), x.dtype))

        _walk(args, take, layout)
        if (entry := self._cache.get(key := tuple(layout))) is None:
            versions = self._compiled.get(key, {})
            if not self._failed and not versions and len(self._compiled) >= _MOST_SHAPES:
                self._give_up(
                    f"covers {_MOST_SHAPES} sizes of batch, and these have more, as a game's "
                    "rollouts do. The others run without it, so it gains little, and a resumed "
                    "run may round differently. Leave it out."
                )
            if not self._failed and (len(versions) > _MOST_CHANGES or self._allowance < 0):
                self._give_up("starts anew whenever a setting changes, so going on without.")
            if self._failed:
                return None
            names: list[str] = []

            def flat(*given: Tensor) -> list[Tensor]:
                rest = iter(given)
                gradient, report = function(loss, *_walk(args, lambda _: next(rest), []))
                names[:] = report
                return [gradient, *report.values()]

            try:
                entry = self._cache[key] = *_compile(flat, inputs, versions), names
                self._compiled[key] = versions
            except Exception as error:  # Tracers and compilers raise all kinds.
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                self._give_up(f"failed, so going on without ({reason}).")
                return None
        compiled, weights, names = entry
        gradient, *report = compiled(*inputs, *weights)
        return gradient, dict(zip(names, report, strict=True))


@functools.lru_cache(maxsize=8)
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.scalar_tensor(value, device=device)


def _walk(tree: object, visit: Callable[[Tensor | float], object], layout: list[object]) -> Any:
    """`tree` with `visit` applied to its tensors and floats. All else is added to `layout`."""
    if type(tree) is Tensor or (tree is not None and isinstance(tree, (float, Tensor))):
        return visit(tree)
    if isinstance(tree, Batch):
        return Batch(**_walk(vars(tree), visit, layout))
    if isinstance(tree, dict):
        layout.append(tuple(tree))
        return {key: _walk(part, visit, layout) for key, part in tree.items()}
    if type(tree) is tuple or type(tree) is list:
        layout.append(len(tree))
        return type(tree)([_walk(part, visit, layout) for part in tree])
    layout.append(tree)
    return tree


def _compile(
    function: Callable[..., Any], inputs: list[Tensor], known: dict[str, Any]
) -> tuple[Any, list[Tensor]]:
    """The compiled function and the weights that it takes. `known` has those of earlier traces."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's own, from its imports
        warnings.filterwarnings("ignore", "TensorFloat32")  # Precision is the user's to lower.
        from torch import _inductor
        from torch.fx.experimental.proxy_tensor import make_fx

        traced = make_fx(function)(*[x.clone() for x in inputs])
        weights = _lift_weights(traced)
        code = f"{traced.code}{[weight.shape for weight in weights]}"
        if code in known:
            return known[code], weights
        examples = [x.detach().clone() for x in (*inputs, *weights)]
        supported = _inductor.list_options()
        options = {name: value for name, value in _OPTIONS.items() if name in supported}
        with torch.no_grad():
            # With real numbers, the terms of these products' sums would fill memory.
            traced = make_fx(traced, decompositions(), tracing_mode="fake")(*examples)
            for node in traced.graph.nodes:
                node.meta.clear()  # The tracer's stand-in tensors would clash with the compiler's.
            compiled = _inductor.compile(traced, examples, options)  # type: ignore[arg-type]
            compiled(*examples)
    known[code] = compiled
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
    traced.recompile()
    return [tensor for tensor, _ in lifted.values()]

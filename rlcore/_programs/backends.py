"""The two ways to make a recording faster than its replay: compiling it, and capturing it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore._programs.kernels import decompositions
from rlcore._programs.recording import Recording

Replay = Callable[..., Sequence[Tensor]]
_ALIGNMENT = 256
"""Entries between the starts of outputs, since a kernel's rounding may depend on alignment."""
_OPTIONS = {
    "size_asserts": False,  # A program has checked the shapes.
    "fallback_random": True,  # Dropout then draws what it would draw plainly.
    "deterministic": True,  # On a GPU, no sum's order is then chosen by timing.
}
_CPU_OPTIONS = {
    "cpp_wrapper": True,
    "pattern_matcher": False,  # It would undo the `decompositions`.
    "cpp.use_decompose_tanh": True,
    "cpp.vec_isa_ok": True,  # Trial builds for each of the processor's instruction sets take 5 s.
    "cpp_cache_precompile_headers": False,  # It pays only from the fifth graph on.
    "cpp.enable_floating_point_contract_flag": "fast",  # Multiply and add in one instruction.
}


def compiled(function: Replay, examples: Sequence[Tensor]) -> Replay:
    """`function`, compiled by Inductor for tensors laid out as the examples are.

    `torch.compile` would check guards on every call, which costs about as much as a small
    network's whole update.
    """
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # The compiler warns only about its own internals.
        from torch import _inductor
        from torch._dispatch.python import enable_python_dispatcher
        from torch.fx.experimental.proxy_tensor import make_fx

        on_cpu, supported = all(x.is_cpu for x in examples), _inductor.list_options()
        wanted = _OPTIONS | (_CPU_OPTIONS if on_cpu else {})
        options = {name: value for name, value in wanted.items() if name in supported}
        table = decompositions() if on_cpu else {}
        with enable_python_dispatcher():  # It declares that batch norm writes its statistics.
            traced = make_fx(function, table, "fake", _allow_non_fake_inputs=True)(*examples)
        for node in traced.graph.nodes:
            node.meta.clear()  # The tracer's stand-in tensors would clash with the compiler's.
        return _inductor.compile(traced, list(examples), options)  # type: ignore[no-any-return]


def captured(replay: Replay, inputs: Sequence[Tensor], recording: Recording) -> Replay:
    """`replay` as a CUDA graph. It raises if an operation would wait for the GPU."""
    (device,) = recording.devices
    fixed = [x.clone() for x in inputs]
    graph: Any = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        # A real call on a side stream lets libraries allocate before the capture.
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())  # type: ignore[no-untyped-call]
        strictness = torch.cuda.get_sync_debug_mode()
        try:
            torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(side):
                replay(*fixed)
        finally:
            torch.cuda.set_sync_debug_mode(strictness)
            torch.cuda.current_stream().wait_stream(side)
            recording.undo()
        for generator, *_ in recording.generators.values():
            if generator.device.type == "cuda":
                graph.register_generator_state(generator)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = replay(*fixed)
            sizes = {x.dtype: 0 for x in outputs}
            places: list[Any] = []
            for x in outputs:
                places.append((x.dtype, x.shape, torch.empty_like(x).stride(), sizes[x.dtype]))
                sizes[x.dtype] += -(-x.numel() // _ALIGNMENT) * _ALIGNMENT
            # Launching costs more than copying, so the outputs share one tensor for each dtype.
            packed = {
                dtype: torch.empty(n, dtype=dtype, device=device) for dtype, n in sizes.items()
            }
            for x, (dtype, *place) in zip(outputs, places, strict=True):
                packed[dtype].as_strided(*place).copy_(x)
    groups: dict[torch.dtype, list[int]] = {}
    for index in filter(recording.reads_input, range(len(fixed))):
        groups.setdefault(fixed[index].dtype, []).append(index)

    def launch(*given: Tensor) -> list[Tensor]:
        for group in groups.values():
            torch._foreach_copy_([fixed[i] for i in group], [given[i] for i in group])
        graph.replay()
        copies = {dtype: x.clone() for dtype, x in packed.items()}  # The next launch overwrites it.
        return [copies[dtype].as_strided(*place) for dtype, *place in places]

    return launch

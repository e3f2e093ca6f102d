"""`Recording`, which writes down the operations that a function does, as Python source."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore._base.uses import Uses, uses
from rlcore._programs.kernels import QuickKernels, aten, quicker

_UNSEEN_METHODS = "numpy", "tolist", "backward"
"""What these do never reaches a dispatch mode."""
_patching = threading.RLock()
_LONGEST_LITERAL = 4096
_RESHAPES = {aten.t.default, aten.transpose.int, aten.view.default, aten.expand.default}
_RESHAPES |= {aten.squeeze.dim, aten.unsqueeze.default}
"""The common views that start where their argument does."""


class Recording(QuickKernels):
    """Notes each operation that is done within `noting()`, with the tensors that it was done on.

    Args:
        inputs: The tensors that stand for a call's arguments. Any others that it meets are held.
        is_quick: Whether operations are done by `quicker`.
        can_undo: Whether to keep what `undo` needs.
        for_compiler: Whether it will be compiled. Random tensors then count as further inputs,
            since a compiler takes no generator.

    Attributes:
        obstacle: Why a replay would not do what the function does, if it would not.
        held: The tensors from outside, such as weights.
        draws: What makes each of the further inputs.
        generators: For each that it drew from, the generator, its first state and its latest.
    """

    def __init__(
        self, inputs: Sequence[Tensor], is_quick: bool, can_undo: bool, for_compiler: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_quick, self._can_undo, self._for_compiler = is_quick, can_undo, for_compiler
        self.obstacle: str | None = None
        self.used: Uses = set()
        self.held: list[Tensor] = []
        self.draws: list[Callable[[], Tensor]] = []
        self.generators: dict[int, list[Any]] = {}
        self.devices = {x.device for x in inputs}
        self._names: dict[int, str] = {}
        self._alive: list[Tensor] = []  # So that no id is used twice.
        self._fixed: set[str] = set()  # The held tensors and their views.
        self._reshaped: dict[str, str] = {}  # For each reshaped tensor, the one that it views.
        self._before: list[tuple[Tensor, Tensor]] = []
        self._globals: dict[str, Any] = {}
        self._once: list[str] = []
        self._lines: list[str] = []
        self._parameters = [self._meet(x, f"v{index}") for index, x in enumerate(inputs)]

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Record the block."""

        def noticed(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if uses.get() is self.used:
                self.obstacle = f"it calls {name}()"
            return methods[name](tensor, *args, **kwargs)

        self._note_state(torch.default_generator)
        with _patching, contextlib.ExitStack() as stack:
            stack.callback(uses.reset, uses.set(self.used))
            methods = {name: getattr(Tensor, name) for name in _UNSEEN_METHODS}
            for name, method in methods.items():
                setattr(Tensor, name, lambda *a, _name=name, **k: noticed(_name, *a, **k))
                stack.callback(setattr, Tensor, name, method)
            with self:
                yield
        for generator, *_ in self.generators.values():
            self._note_state(generator)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kernel = quicker(op, args, kwargs) if self._is_quick else op
        self.obstacle = self.obstacle or _obstacle_in(op, types, args)
        if self.obstacle:
            return kernel(*args, **kwargs)
        if op is aten.lift_fresh.default:  # A tensor from Python's numbers or a NumPy array.
            literal = self._global(str(torch._C.TensorBase.tolist(args[0])), args[0].clone())
            self._lines.append(f"{self._name(args[0])} = {literal}.clone()")
            return args[0]
        texts = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
        generator = self._generator_of(op, args, kwargs)
        result = kernel(*args, **kwargs)
        if generator is not None:
            self.generators[generator._cdata][2] = generator.get_state()
        is_fixed = bool(texts) and texts[0] in self._fixed
        if torch.Tag.inplace_view in op.tags and (is_fixed or texts[0] in self._reshaped.values()):
            self.obstacle = f"it reshapes a tensor in place, by {op}"
        elif op is aten.detach.default:
            self._name(result, texts[0])
        elif self._for_compiler and kwargs.get("generator") and not _tensors_in(args):
            self.draws.append(functools.partial(op, *args, **kwargs))
            self._parameters.append(self._name(result))
            self._once.append(f"# {op}({', '.join(texts)})")
        elif op in _RESHAPES and not (is_fixed or self._for_compiler):
            # A chain of views, as in a gradient's, then costs one call.
            base = self._reshaped.get(texts[0], texts[0])
            call = f"{base}.as_strided({tuple(result.shape)}, {result.stride()})"
            self._write(result, call, is_fixed=False)
            self._reshaped[self._text(result)] = base
        else:
            call = self._global(str(op) if kernel is op else kernel.__name__, kernel)
            self._write(result, f"{call}({', '.join(texts)})", is_fixed and op.is_view)
        return result

    def _write(self, result: object, call: str, is_fixed: bool) -> None:
        """Add a line. A view of a held tensor is made only once."""
        targets = self._targets(result)
        (self._once if is_fixed else self._lines).append(f"{targets} = {call}")
        if is_fixed:
            self._fixed.update(re.findall(r"v\d+", targets))

    def _targets(self, result: object) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._targets, result))}]"
        return self._name(result) if isinstance(result, Tensor) else "_"

    def _name(self, tensor: Tensor, name: str | None = None) -> str:
        self._names[id(tensor)] = name = name or f"v{len(self._alive)}"
        self._alive.append(tensor)
        return name

    def _meet(self, tensor: Tensor, name: str) -> str:
        """Name a tensor that comes from outside."""
        if self._can_undo:
            self._before.append((tensor.detach(), tensor.detach().clone()))
        return self._name(tensor, name)

    def _text(self, value: Any) -> str:
        """An argument, as source."""
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                self._fixed.add(self._meet(value, f"held{len(self.held)}"))
                self.held.append(value)
                self.devices.add(value.device)
            return self._names[id(value)]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if value is None or type(value) in (bool, int) or _is_finite_float(value):
            return repr(value)
        return self._global(repr(getattr(value, "_cdata", value)), value)

    def _global(self, description: str, value: Any) -> str:
        """A name for a value that has no literal. Values that differ get names that differ."""
        name = "g_" + re.sub(r"[^a-zA-Z0-9]", lambda found: f"_{ord(found[0])}_", description)
        if isinstance(value, Tensor):
            name += f"_{len(self._globals)}"
        self._globals[name] = getattr(value, "_op", value)  # That skips a call in Python.
        return name

    def _generator_of(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The generator that this operation draws from, if any."""
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return None
        tensors = _tensors_in(args)
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        generator = kwargs.get("generator") or torch.default_generator
        if device.type == "cuda":
            device = torch.empty(0, device=device).device  # This has an index.
            generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
        self.devices.add(device)
        self._note_state(generator)
        return generator

    def _note_state(self, generator: Any) -> None:
        state = generator.get_state()
        _, _, latest = self.generators.setdefault(generator._cdata, [generator, state, state])
        if not torch.equal(state, latest):
            self.obstacle = "it sets a generator's state"

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Write `source`, which defines a function from the held tensors to the replay."""
        lines = [*self._lines, f"return {self._text(outputs)}"]
        mentions = collections.Counter(re.findall(r"\bv\d+\b", "\n".join(lines)))
        unused = tuple(f"{name} = " for name in self._reshaped if mentions[name] == 1)
        lines = [line for line in lines if not line.startswith(unused)]
        last_use = {n: i for i, line in enumerate(lines) for n in re.findall(r"\bv\d+\b", line)}
        for name, index in last_use.items():  # Memory that is freed early is reused while in cache.
            if name not in self._fixed and index < len(lines) - 1:
                lines[index] += f"; del {name}"
        self.source = "\n    ".join(
            [
                f"def bind({', '.join(f'held{i}' for i in range(len(self.held)))}):",
                *self._once,
                f"def replay({', '.join(self._parameters)}):",
                *(f"    {line}" for line in lines),
                "return replay",
            ]
        )
        self._alive, self._names = [], {}

    def reads_input(self, index: int) -> bool:
        """Whether the replay uses this input, besides naming it as a parameter."""
        return len(re.findall(rf"\bv{index}\b(?<!del v{index})", self.source)) > 1

    def binder(self) -> Callable[..., Callable[..., list[Tensor]]]:
        """The function that `source` defines. It holds only names and numbers from torch."""
        exec(compile(self.source, "<recorded program>", "exec"), self._globals)
        return self._globals["bind"]  # type: ignore[no-any-return]

    def undo(self) -> None:
        """Put the tensors from outside and the generators back as they were."""
        for tensor, before in reversed(self._before):
            if not torch.equal(tensor, before):
                tensor.copy_(before)
        for generator, first, _ in self.generators.values():
            generator.set_state(first)


def _is_finite_float(value: object) -> bool:
    return type(value) is float and math.isfinite(value)


def _tensors_in(args: Sequence[object]) -> list[Tensor]:
    return [x for x in args if isinstance(x, Tensor)]


def _obstacle_in(op: Any, types: Sequence[type], args: Sequence[Any]) -> str | None:
    """Why an operation can't be replayed, if it can't."""
    if op is aten.index.Tensor:
        reads = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    else:
        reads = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            op.tags
        )
    if reads or op is aten._linalg_check_errors.default:  # The function may catch that error.
        return f"it reads a tensor's values in Python, by {op}"
    if op is aten.lift_fresh.default and args[0].numel() > _LONGEST_LITERAL:
        return "it makes a large tensor from an array"
    # Others may run a user's Python, and the kernels of recurrent layers ask about gradients.
    is_plain = op.namespace == "aten" and "rnn" not in op.__name__ and set(types) <= {Tensor}
    if not is_plain or any(x.layout is not torch.strided for x in _tensors_in(args)):
        return f"it uses {op}"
    return None

"""`Program`, which decides when a function is run plainly, recorded or replayed."""

from __future__ import annotations

import copy
import dataclasses
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore._base.uses import THE_RUN, uses
from rlcore._persist.values import SCALARS
from rlcore._programs.backends import Replay, captured, compiled
from rlcore._programs.kernels import QuickKernels
from rlcore._programs.recording import Recording
from rlcore._programs.watching import Watch, addresses_of

PLAIN_CALLS = 64
"""A small function is recorded after this many calls, which is about when that starts to pay."""
_FEW_CALLS = 3
_MOST_SHAPES = 32
_MOST_COMPILED = 8
_MOST_SETBACKS = 12


@dataclasses.dataclass
class _Record:
    """What a program knows about calls with one layout of arguments.

    Attributes:
        wait: The plain calls that are left before it is recorded.
        setbacks: How many recordings in a row have failed, or have been dropped soon.
        draft: The first of two recordings. They must agree, or something unseen varies.
        others: The arguments besides tensors that it was recorded with.
    """

    wait: int
    setbacks: int = 0
    calls: int = 0
    draft: Recording | None = None
    watch: Watch | None = None
    others: Sequence[object] = ()
    replay: Replay | None = None
    result: object = None


class Program:
    """Calls a function of tensors, and gives its plain results more quickly.

    After some plain calls it records the function's operations, and from then on it replays them
    without the function's Python. On a GPU the replay is a CUDA graph. A record is dropped when any
    Python value changes that the function or its arguments can reach. A function stays plain if it
    reads a tensor's values in Python, changes a Python value, or draws from NumPy's generators.

    Arguments and results may be nested in tuples, lists, dicts and dataclasses. No gradient flows
    through a call. Records are caches, so a copy starts without them.

    Args:
        compile: Compile each record, from the first call on, so that a resumed run rounds alike.
    """

    _is_cache = True

    def __init__(self, compile: bool = False) -> None:
        self.compile = compile
        self._records: dict[Hashable, _Record] = {}
        self._compiled: dict[Hashable, Replay | None] = {}
        self._has_warned = False
        self._in_use = threading.Lock()  # A CUDA graph has one place for its inputs.

    def __reduce__(self) -> tuple[type[Program], tuple[bool]]:
        return Program, (self.compile,)

    def __call__(self, function: Callable[..., Any], *args: object, is_large: bool = False) -> Any:
        """`function(*args)`.

        Args:
            is_large: Use the quicker kernels for a CPU. They round differently, so this must not
                depend on how many calls there have been.
        """
        # Inference mode and autocast change what operations do, so a replay could differ.
        in_other_mode = torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()
        is_being_recorded = uses.get() is not None  # Another program has called this one.
        if in_other_mode or is_being_recorded or not self._in_use.acquire(blocking=False):
            return function(*args)
        try:
            return self._call(function, args, is_large)
        finally:
            self._in_use.release()

    def _call(self, function: Callable[..., Any], args: tuple[object, ...], is_large: bool) -> Any:
        inputs: list[Tensor] = []
        others: list[object] = [function]
        layout: list[Hashable] = [getattr(function, "__code__", None), is_large]
        _flatten(args, inputs, others, layout)
        if (record := self._records.get(key := tuple(layout))) is None:
            if len(self._records) >= _MOST_SHAPES:
                self._records.clear()
            record = self._records[key] = _Record(self._first_wait(inputs, is_large))
        if record.watch is not None and not (
            _are_same(others, record.others) and record.watch.is_current()
        ):
            why = "a Python value that it can reach keeps changing"
            self._drop(record, self._first_wait(inputs, is_large), why)
        record.calls += 1
        if self.compile:  # Only a dense tensor's layout survives the copy to a fixed address.
            inputs = [x if x.is_contiguous() else x.clone() for x in inputs]
        if record.replay is not None:
            return _replayed(record.replay, inputs, record.result)
        if not record.wait:
            return self._record(record, function, args, inputs, others, is_large)
        record.wait -= 1
        if is_large:
            with QuickKernels():  # type: ignore[no-untyped-call]
                return function(*args)
        return function(*args)

    def _first_wait(self, inputs: Sequence[Tensor], is_large: bool) -> int:
        if self.compile:
            return 0
        return _FEW_CALLS if is_large or any(x.is_cuda for x in inputs) else PLAIN_CALLS

    def _drop(self, record: _Record, wait: int, why: str) -> None:
        """Forget a recording. The more often that happens, the later the next one is made."""
        has_paid = record.replay is not None and record.calls > PLAIN_CALLS
        record.setbacks = 0 if has_paid else record.setbacks + 1
        if (excess := record.setbacks - _MOST_SETBACKS * self.compile) > 0:
            wait = (PLAIN_CALLS if self.compile else wait) * 4 ** (excess - 1)
            self._warn(f"can't cover this function, as {why}")
        record.wait, record.calls = wait, 0
        record.draft = record.watch = record.replay = None

    def _warn(self, problem: str) -> None:
        if self.compile and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"compile=True {problem}, so going on without.", stacklevel=2)

    def _record(
        self,
        record: _Record,
        function: Callable[..., Any],
        args: object,
        inputs: list[Tensor],
        others: list[object],
        is_large: bool,
    ) -> Any:
        """Make this call, and record it. The second recording in a row is kept for replay."""
        draft, inputs = record.draft, [x.detach() for x in inputs]  # Now no two are one object.
        watch = Watch(others, draft.used if draft else set())
        versions = _versions(inputs)
        can_undo = self.compile or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        recording = Recording(inputs, is_large and not self.compile, can_undo, self.compile)
        args = _rebuilt(args, iter(inputs))
        with recording.noting():
            result = function(*args)
        outputs: list[Tensor] = []
        constants: list[object] = []
        _flatten([result], outputs, constants, [])
        recording.finish(outputs)
        if versions != _versions(inputs):
            recording.obstacle = "it writes into an argument"
        if not SCALARS.issuperset(map(type, constants)):
            recording.obstacle = "its result holds more than numbers and tensors without gradients"
        if why := _obstacle(recording, draft, watch):
            self._drop(record, self._first_wait(inputs, is_large), why)
            return result
        record.draft, record.others = recording, others
        record.watch = watch if draft else Watch(others, recording.used)
        if draft is None and not self.compile:
            return result
        is_captured = draft is not None and [d.type for d in recording.devices] == ["cuda"]
        replay = self._built(recording, inputs, is_captured)
        if draft is not None:
            record.draft, record.replay = None, replay
            record.result = _rebuilt(result, iter(outputs))  # The caller may change its own.
        return _replayed(replay, inputs, result) if self.compile or is_captured else result

    def _built(self, recording: Recording, inputs: list[Tensor], is_captured: bool) -> Replay:
        """The replay. If it is compiled or captured, the call that was recorded is undone."""
        bind, draws = recording.binder(), recording.draws
        held = [x.detach() for x in recording.held]
        body: Replay = bind(*held)
        if self.compile and (quick := self._compile(recording, bind, held, inputs)):
            body = lambda *given: quick(*held, *given)  # noqa: E731
        replay = (lambda *given: body(*given, *[draw() for draw in draws])) if draws else body
        if self.compile or is_captured:
            recording.undo()
        if is_captured:
            try:
                with torch._C._AutoDispatchBelowADInplaceOrView():
                    return captured(replay, inputs, recording)
            except RuntimeError:  # Some operation waits for the GPU, which a replay allows.
                recording.undo()
        return replay

    def _compile(
        self, recording: Recording, bind: Any, held: list[Tensor], inputs: list[Tensor]
    ) -> Replay | None:
        examples = [*held, *inputs, *[draw() for draw in recording.draws]]
        key = recording.source, *((x.shape, x.stride(), x.dtype, x.device) for x in examples)
        if key not in self._compiled and len(self._compiled) >= _MOST_COMPILED:
            self._warn(f"covers {_MOST_COMPILED} sizes of batch or values of the settings")
        elif key not in self._compiled:
            self._compiled[key], n = None, len(held)
            try:
                quick = compiled(lambda *given: bind(*given[:n])(*given[n:]), examples)
                quick(*examples)  # Some failures show only in the first call.
                self._compiled[key] = quick
            except Exception as error:  # Tracers and compilers raise all kinds.
                reason = str(error).strip().partition("\n")[0]
                self._warn(f"failed ({type(error).__name__}: {reason})")
        return self._compiled.get(key)


def _obstacle(recording: Recording, draft: Recording | None, watch: Watch) -> str | None:
    """Why a replay might not do what the function would, if it might not."""
    if watch.obstacle:
        return f"it can reach {watch.obstacle}"
    if not watch.is_current():
        return "it changes a Python value"
    if THE_RUN in recording.used:
        return "it asks for the current run"
    if watch.has_drawn():
        return "it draws from a generator of Python's or NumPy's"
    if draft and not (
        (draft.source, draft.used) == (recording.source, recording.used)
        and addresses_of(draft.held) == addresses_of(recording.held)
    ):
        return recording.obstacle or "it does something else at each call"
    return recording.obstacle


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]


def _replayed(replay: Replay, inputs: Sequence[Tensor], result: object) -> Any:
    with torch._C._AutoDispatchBelowADInplaceOrView():  # It skips autograd's bookkeeping.
        outputs = replay(*inputs)
    return _rebuilt(result, iter(outputs))


def _are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(
        a is b or (type(a) is type(b) and type(a) in _BY_VALUE and a == b)
        for a, b in zip(these, those, strict=True)
    )


_BY_VALUE = SCALARS | {types.MethodType}


def _is_record(tree: object) -> bool:
    """Whether `tree` is a dataclass that is not frozen, as a batch is and settings are not."""
    params = getattr(type(tree), "__dataclass_params__", None)
    return params is not None and not params.frozen and hasattr(tree, "__dict__")


def _flatten(
    trees: Iterable[Any], tensors: list[Tensor], others: list[object], layout: list[Any]
) -> None:
    """Add the leaves of `trees` to the first two lists, and describe their nesting in the third."""
    for tree in trees:
        if tree is None:
            layout.append(None)
        elif (kind := type(tree)) is Tensor and not tree.requires_grad:
            tensors.append(tree)
            layout += tree.shape, tree.stride(), tree.dtype, tree.device
        elif kind is tuple or kind is list:
            layout.append(len(tree))
            _flatten(tree, tensors, others, layout)
        elif kind is dict or _is_record(tree):
            table = tree if kind is dict else vars(tree)
            layout.append(tuple(table))
            _flatten(table.values(), tensors, others, layout)
        else:
            others.append(tree)
            layout.append(getattr(tree, "__code__", kind) if kind in _FUNCTIONS else kind)


_FUNCTIONS = types.FunctionType, types.MethodType


def _rebuilt(tree: Any, tensors: Iterator[Tensor]) -> Any:
    """`tree`, with these in the places of the tensors that `_flatten` finds."""
    kind = type(tree)
    if kind is Tensor and not tree.requires_grad:
        return next(tensors)
    if kind is dict:
        return {key: _rebuilt(part, tensors) for key, part in tree.items()}
    if kind is tuple or kind is list:
        return kind([_rebuilt(part, tensors) for part in tree])
    if _is_record(tree):
        vars(tree := copy.copy(tree)).update(_rebuilt(vars(tree), tensors))
    return tree

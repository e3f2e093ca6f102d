"""Pickling a value that has no plain form, without pickling again what is stored elsewhere."""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import io
import operator
import pickle
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rlcore._base import seeds
from rlcore._persist import names, overlaps, values
from rlcore._persist.nodes import Pickled
from rlcore._persist.values import MISSING, Kind, Variable

_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_DICT_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_SAFE_HANDLES = "threading", "logging", "gymnasium"
_BUILTINS = vars(builtins)  # The globals of a script hold them, and they may hold anything.

Memo = dict[int, tuple[int, object]]
"""Each object in a pickle with its number there, by id."""


def dump(
    value: object, name: str, known: Sequence[Mapping[int, Any]], refer: Callable[[object], object]
) -> tuple[Pickled, Memo, list[object]]:
    """The pickle of `value`, the objects that it holds, and the nodes that it refers to.

    Args:
        known: The objects that may be stored elsewhere, by id.
        refer: Gives the node that stands for one of them, or None to have it pickled here.
    """
    referred: dict[int, object] = {}
    kind_of: Any = values.kind_of_class  # These three are read for each record of a long list.
    stored, plain = known[0], Kind.OBJECT

    def node_for(held: object) -> object:
        if held is not value and id(held) not in referred and (node := refer(held)):
            referred[id(held)] = node
        return referred.get(id(held))

    class Alone(pickle.Pickler):
        def reducer_override(self, held: Any) -> Any:
            if id(held) in stored and node_for(held):
                raise pickle.PicklingError("it refers to something that is stored elsewhere")
            return NotImplemented if kind_of(type(held)) is plain else _reduced(held)

    class Referring(pickle.Pickler):
        reducer_override = staticmethod(_reduced)

        def persistent_id(self, held: object) -> object:
            if held is _BUILTINS:
                return "builtins"
            return node_for(held) if any(id(held) in ids for ids in known) else None

    # Asking about every number in a long list triples the time, so first try without asking.
    with contextlib.suppress(Exception):
        pickled, memo = _dump(Alone, value, name)
        shared = (node_for(memo[i][1]) for ids in known for i in memo.keys() & ids.keys())
        if id(_BUILTINS) not in memo and not any(shared):
            return pickled, memo, []
    return *_dump(Referring, value, name), list(referred.values())


def _dump(cls: type[pickle.Pickler], value: object, name: str) -> tuple[Pickled, Memo]:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    cls.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # Imports add to it.
    pickler = cls(file, 5, buffer_callback=buffers.append)
    was_collecting = gc.isenabled()
    gc.disable()  # Listing a long pickle's objects would set off full collections.
    try:
        with warnings.catch_warnings(action="ignore"):
            pickler.dump(value)
        memo = pickler.memo.copy()
    finally:
        if was_collecting:
            gc.enable()
    raw = file.getbuffer(), *(buffer.raw() for buffer in buffers)
    return Pickled(name, [np.frombuffer(piece, np.uint8) for piece in raw]), memo


def for_another_process(value: object) -> bytes:
    """A pickle in which arrays stay views of each other, and weak references keep their targets."""
    arrays = (place.value for place in values.walk(value) if place.kind is Kind.ARRAY)
    pairs = overlaps.views_among([*filter(overlaps.may_overlap, arrays)])
    wholes = {id(view): whole for view, whole in pairs}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, held: Any) -> Any:
            if (whole := wholes.get(id(held))) is not None:
                return overlaps.view_of, (whole, *overlaps.layout_in(whole, held))
            if type(held) is weakref.ref and held() is not None:
                return weakref.ref, (held(),)
            return super().reducer_override(held)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def load(pickled: Pickled, resolve: Callable[[Any], object]) -> tuple[Any, Any]:
    """The value of a pickle, and the objects that it holds, by their numbers."""

    class Resolving(pickle.Unpickler):
        def persistent_load(self, node: object) -> object:
            return _BUILTINS if node == "builtins" else resolve(node)

    stream, *buffers = pickled.pieces
    unpickler = Resolving(io.BytesIO(stream.data), buffers=[buffer.copy() for buffer in buffers])
    with warnings.catch_warnings(action="ignore"):
        return unpickler.load(), unpickler.memo


def _reduced(value: Any) -> Any:
    """Has pickle take lambdas, local classes and locks too, and refuse what would lose state."""
    cls: type = type(value)
    if (kind := values.kind_of_class(cls)) is Kind.OBJECT:
        return NotImplemented
    if kind is Kind.GENERATOR:
        for name, generator in seeds.global_generators().items():
            if value is generator:
                return _global_generator, (name,)
    if values.is_tensor(value):
        return _reduced_tensor(value)
    if cls in _DICT_VIEWS:
        return operator.methodcaller(_DICT_VIEWS[cls]), tuple(gc.get_referents(value))
    if cls in _LOCKS:
        return _lock, (_LOCKS[cls],)
    is_handle = kind is Kind.HANDLE and not isinstance(value, types.ModuleType)
    if kind is Kind.SIMULATOR or (is_handle and names.package_of(cls) not in _SAFE_HANDLES):
        raise pickle.PicklingError(f"a {cls.__name__} can't be stored")
    if cls is types.CellType:
        held = Variable(value, "").get()
        return _cell, (), None if held is MISSING else [held], None, None, _fill_cell
    if isinstance(value, type | types.FunctionType) and not _is_importable(value):
        return _by_name(value) if isinstance(value, type) else _by_value(value)
    return NotImplemented


def _reduced_tensor(tensor: Any) -> Any:
    if not tensor.is_leaf:
        raise pickle.PicklingError("a tensor's history can't be stored")
    if not overlaps.may_overlap(tensor):
        return NotImplemented
    if (whole := tensor._base) is not None:
        # Torch would store the whole once for each of its views, and separate them.
        if overlaps.may_overlap(whole) and whole.is_contiguous():
            return overlaps.view_of, (whole, *overlaps.layout_in(whole, tensor))
    elif tensor.ndim == 0 and not vars(tensor):  # Torch's own way is slow for a list of losses.
        return _number, (tensor.item(), tensor.dtype)
    return NotImplemented


def _is_importable(code: Any) -> bool:
    found = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code or code in (type(None), type(...), type(NotImplemented))


def _by_name(cls: type) -> tuple[Any, ...]:
    """A class is never pickled by value: its objects must belong to the resumed script's own."""
    if cls.__module__ == "builtins":
        return getattr, (types, next(k for k, v in vars(types).items() if v is cls))
    return names.find_class, (names.class_name(cls), object)


def _by_value(function: types.FunctionType) -> tuple[Any, ...]:
    module = sys.modules.get(function.__module__)
    scope = (
        module.__name__ if module and vars(module) is function.__globals__ else function.__globals__
    )
    members = "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"
    state = {name: getattr(function, name) for name in members}
    return _function, (function.__code__, scope, function.__closure__), state, None, None, _set_all


# Stored pickles call the functions below, so they must keep their names and their module.


def _function(code: types.CodeType, scope: Any, closure: Any) -> types.FunctionType:
    namespace = vars(importlib.import_module(scope)) if isinstance(scope, str) else scope
    return types.FunctionType(code, namespace, closure=closure)


def _set_all(function: object, state: Mapping[str, object]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


def _number(value: complex, dtype: object) -> object:
    return sys.modules["torch"].tensor(value, dtype=dtype)


def _global_generator(name: str) -> object:
    return seeds.global_generators()[name]


def _lock(name: str) -> object:
    return getattr(threading, name)()


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, held: list[object]) -> None:
    cell.cell_contents = held[0]

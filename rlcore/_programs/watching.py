"""`Watch`, which tells quickly whether any Python value that a function can reach has changed."""

from __future__ import annotations

import ctypes
import gc
import operator
import pickle
import random
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.modules import module as torch_modules

from rlcore._base.uses import Uses, uses
from rlcore._persist import names, values
from rlcore._persist.standard import CHANGEABLE
from rlcore._persist.values import Kind, Place, Variable

_MOST_OBJECTS = 20_000
_GLOBAL_HOOKS = [hooks for name, hooks in vars(torch_modules).items() if name.endswith("_hooks")]
_CONTAINERS = *values.CONTAINERS, OrderedDict
_SHARED_VALUES = "threading", "multiprocessing", "_contextvars", "mmap"
_needs_gradient = operator.attrgetter("requires_grad")


class Changing:
    """An attribute that is watched only for a function that was seen to use it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, part: object, owner: type | None = None) -> Any:
        if part is None:
            return self
        if (used := uses.get()) is not None:
            used.add((id(part), self.name))
        try:
            return part.__dict__[self.name]
        except KeyError:
            raise AttributeError(f"{type(part).__name__} has no {self.name} yet.") from None

    def __set__(self, part: object, value: Any) -> None:
        if (used := uses.get()) is not None:
            used.add((id(part), self.name))
        part.__dict__[self.name] = value


def changing() -> Any:
    """Declares an attribute that changes between updates, such as a counter or a list of losses.

    A recorded loss is dropped whenever a Python value that it can reach changes. An attribute that
    its class declares as `calls = changing()` counts only if the loss uses it.
    """
    return Changing()


class Watch:
    """Notes all that `roots` hold, through attributes, containers, closures and users' globals.

    Tensors are noted by their addresses, since a record reads their values anew at each call.
    A class may list in `_unwatched` the attributes that no recorded function depends on.

    Attributes:
        obstacle: What can't be watched, if there is such a thing.
    """

    def __init__(self, roots: Iterable[object], used: Uses) -> None:
        self.obstacle: str | None = None
        self._holders: list[object] = []
        self._empty: list[object] = []  # Most containers are torch's tables of hooks.
        self._tables: list[dict[str, Any]] = []  # These are watched only at `_keys`.
        self._keys: list[str] = []
        self._sized: list[dict[str, Any]] = []
        self._variables: list[Variable] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        self._generators: list[object] = []
        seen: dict[int, object] = {}
        waiting = [*roots, *_GLOBAL_HOOKS]
        while waiting and self.obstacle is None:
            if type(value := waiting.pop()) not in values.SCALARS and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._note(value, used)
            if len(seen) > _MOST_OBJECTS:
                self.obstacle = f"more than {_MOST_OBJECTS:,} objects"
        self._objects = self._objects_now()  # While it holds them, no other has their addresses.
        self._addresses, self._numbers = addresses_of(self._objects), self._numbers_now()
        self._draws = self._draws_now()

    def _note(self, value: Any, used: Uses) -> Iterable[object]:
        """Watch one object, and return those that it holds."""
        place, cls = Place(value), type(value)
        if isinstance(value, types.FunctionType | types.ModuleType | type):
            variables = values.variables_of(value)
            self._variables += [v for v in variables if not v.name.startswith("__")]
            return [variable.get() for variable in variables]
        if place.kind is Kind.GENERATOR:
            self._generators.append(value)
        elif place.kind is Kind.ARRAY and isinstance(value, Tensor):
            self._tensors.append(value)
            self._holders.append(value)  # For its hooks.
            return [value._backward_hooks]
        elif place.kind is Kind.ARRAY:
            if value.nbytes < values.CONSTANT_BYTES:
                self._arrays.append(value)
            elif not values.is_constant(value):
                self.obstacle = "a large NumPy array that is not read-only"
        elif _hides_state(place):
            self.obstacle = f"a {cls.__name__}, whose state is hidden"
        elif place.kind is Kind.HANDLE:
            return [values.weak_target(value)]
        elif place.kind not in (Kind.VALUE, Kind.SPACE):
            return [cls, *self._note_contents(place, used)]
        return ()

    def _note_contents(self, place: Place, used: Uses) -> list[object]:
        value, cls = place.value, type(place.value)
        own = {} if cls in values.CONTAINERS else getattr(value, "__dict__", {})
        if getattr(cls, "_is_cache", False):
            return []
        if cls in _CONTAINERS and not value:
            self._empty.append(value)
        elif cls is not tuple:
            self._holders.append(value)
        changing = (name for name in own if isinstance(getattr(cls, name, None), Changing))
        left_out = {name for name in changing if (id(value), name) not in used}
        if left_out := left_out.union(getattr(cls, "_unwatched", ())):
            keys = own.keys() - left_out
            self._sized.append(own)
            self._tables += [own] * len(keys)
            self._keys += keys
            return [*map(own.get, keys)]
        if own:
            self._holders.append(own)
        return [held for _, held in values.contents(place)]

    def _objects_now(self) -> list[object]:
        found = gc.get_referents(*self._holders)  # It lists every holder's members in one call.
        found += map(dict.get, self._tables, self._keys)
        found += map(Variable.get, self._variables)
        return found

    def _numbers_now(self) -> list[object]:
        return [
            *map(len, self._sized),
            *map(Tensor.data_ptr, self._tensors),
            *map(_needs_gradient, self._tensors),
            *map(np.ndarray.tobytes, self._arrays),
        ]

    def _draws_now(self) -> bytes:
        on_host = [g for g in self._generators if not type(g).__module__.startswith("torch")]
        return pickle.dumps([on_host, random.getstate(), np.random.get_state()])  # noqa: NPY002

    def is_current(self) -> bool:
        """Whether all is as it was, apart from the values in tensors and generators."""
        return (
            not any(self._empty)
            and addresses_of(self._objects_now()) == self._addresses
            and self._numbers_now() == self._numbers
        )

    def has_drawn(self) -> bool:
        """Whether a generator of Python's or NumPy's has been drawn from."""
        return self._draws_now() != self._draws


def _hides_state(place: Place) -> bool:
    cls = type(place.value)
    if place.kind is Kind.HANDLE:  # Most, such as loggers and files, only take values in.
        return names.package_of(cls) in _SHARED_VALUES
    is_native = place.kind is Kind.OPAQUE and values.hides_state(cls)
    return is_native or place.kind is Kind.SIMULATOR or cls in CHANGEABLE


def addresses_of(objects: Iterable[object]) -> bytes:
    """The objects' ids, read from a tuple in one go, which is six times as quick as `is`."""
    held = tuple(objects)
    return ctypes.string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)

"""Copies that are independent in every part, and share only what can't change."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

from rlcore._persist import names, overlaps, values
from rlcore._persist.values import MISSING, Kind, Place, Variable, walk

T = TypeVar("T")


def twin_of(
    original: T,
    memo: dict[int, Any] | None = None,
    shared: list[str] | None = None,
    shares: Callable[[object], bool] | None = None,
) -> T:
    """`copy.deepcopy`, with three differences.

    Modules and large read-only arrays are shared. Arrays that are views of each other stay so. And
    a function that is tied to the original, as `lambda: self.count` and `self.seen.append` are, is
    tied to the twin instead.

    Args:
        memo: What stands for some objects in the twin, by their ids.
        shared: With a list, what can't be copied is shared and no error. Those of them that are
            not handles, such as generators, are added to it as `Class.attribute`.
        shares: Says which other objects the twin shares with the original.
    """
    return _Copier({} if memo is None else memo, shared, shares).twin(original)


def twins_with_variables(
    original: T,
    count: int,
    others: Iterable[object] = (),
    shares: Callable[[object], bool] | None = None,
) -> list[T]:
    """`count` twins whose functions also have their own closures, defaults and globals.

    Args:
        others: The twins share every object and variable that these hold, also through their code.
        shares: Says which other objects they share. What can't be copied is shared too.
    """
    held = [*walk(list(others), lambda place: place.value is not original)]
    held += [p for place in held for p in walk(type(place.value), _is_users_code)]
    code = (
        place.value for place in held if place.kind is Kind.CODE and place.value is not original
    )
    kept = {variable.key for function in code for variable in values.variables_of(function)}
    memo = {id(place.value): place.value for place in held if place.value is not original}
    twins: list[T] = []
    for _ in range(count):
        size = len(memo)
        twins.append(_Copier(memo, [], shares, kept).twin(original))
        while len(memo) > size:  # Cheaper than a new memo, since `others` may hold a great deal.
            memo.popitem()
    return twins


def _is_users_code(place: Place) -> bool:
    return place.parent is not None or not names.is_library(place.value)


class _Globals(dict[str, Any]):
    """The globals that a function's twin has to itself. It reads all others from the original's."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({k: v for k, v in original.items() if k.startswith("__")})
        self.original = original

    def __missing__(self, name: str) -> Any:
        return self.original[name]


class _Copier:
    """Prepares `deepcopy`'s memo, so that it makes a twin.

    Args:
        kept: If functions are copied with their variables, the keys of those that they share.
    """

    def __init__(
        self,
        memo: dict[int, Any],
        shared: list[str] | None,
        shares: Callable[[object], bool] | None,
        kept: Collection[Hashable] | None = None,
    ) -> None:
        self.memo, self.shared, self.shares, self.kept = memo, shared, shares, kept
        self.inside = set(memo) if kept is None else set()
        self.functions: list[Place] = []
        self.arrays: list[object] = []
        self.holders: dict[int, Any] = {}  # The twins' cells and globals, by the originals' ids.
        self.variables: dict[Hashable, Variable] = {}

    def twin(self, original: T) -> T:
        memo = self.memo
        for _ in walk(original, self._enters):
            pass
        overlaps.copy_overlapping(self.arrays, memo)
        functions = [place for place in self.functions if self._gets_a_twin(place)]
        for place in self.functions:
            method = place.value
            if isinstance(method, types.BuiltinMethodType) and id(method.__self__) in self.inside:
                memo[id(method)] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
        twin = copy.deepcopy(original, memo)
        for variable in self.variables.values():
            if (value := variable.get()) is not MISSING:
                value = value if isinstance(value, types.ModuleType) else copy.deepcopy(value, memo)
                Variable(self.holders[id(variable.holder)], variable.name).set(value)
        for function in (place.value for place in functions):
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                own = getattr(function, name)
                own = copy.copy(own) if self.kept is None else copy.deepcopy(own, memo)
                setattr(memo[id(function)], name, own)
        return twin

    def _enters(self, place: Place) -> bool:
        """Note what needs more than `deepcopy` does, and say whether to look inside."""
        value, kind, memo = place.value, place.kind, self.memo
        if id(value) in memo or kind is Kind.VALUE:
            return False
        if kind is Kind.CODE:
            return self._enters_code(place)
        self.inside.add(id(value))
        if (
            kind is Kind.OPAQUE
            and hasattr(type(value), "__deepcopy__")
            and not self._is_shared(place)
        ):
            return False  # It says itself what a copy gets.
        if self._is_shared(place):
            memo[id(value)] = value
        elif kind is Kind.ARRAY:
            if values.is_constant(value):
                memo[id(value)] = value
            elif values.is_tensor(value) and not value.is_leaf:  # Torch copies no such result.
                memo[id(value)] = value.detach().clone()
            elif overlaps.may_overlap(value) and not _is_held_by_ours(place):
                self.arrays.append(value)
        elif isinstance(value, types.ModuleType):
            memo[id(value)] = value
        elif self.shared is not None and _is_uncopyable(place):
            memo[id(value)] = value
            if kind is not Kind.HANDLE or values.is_being_read(value):
                self.shared.append(place.name)
        return id(value) not in memo

    def _is_shared(self, place: Place) -> bool:
        return self.shares is not None and place.parent is not None and self.shares(place.value)

    def _enters_code(self, place: Place) -> bool:
        code = place.value
        if isinstance(code, types.FunctionType | types.BuiltinMethodType):
            self.functions.append(place)
            is_users = not names.is_library(code) or not isinstance(code, types.FunctionType)
            return (
                self.kept is not None
                and is_users
                and not isinstance(getattr(code, "__self__", None), types.ModuleType)
            )
        return not isinstance(code, type)

    def _gets_a_twin(self, place: Place) -> bool:
        """Make a twin of a function if it needs one. Its variables are filled in later."""
        function = place.value
        if not isinstance(function, types.FunctionType):
            return False
        if self.kept is not None:
            if names.is_library(function):
                return False
            own = [v for v in values.variables_of(function) if v.holder is not function]
            own = [v for v in own if v.key not in self.kept]
        else:
            cells = [Variable(cell, "") for cell in function.__closure__ or ()]
            is_owners = bool(cells) and _is_made_by_its_owner(place)
            if not (own := [v for v in cells if is_owners or id(v.get()) in self.inside]):
                return False
        for variable in own:
            is_cell = isinstance(holder := variable.holder, types.CellType)
            if id(holder) not in self.holders:
                self.holders[id(holder)] = types.CellType() if is_cell else _Globals(holder)
            self.variables[variable.key] = variable
        namespace = self.holders.get(id(function.__globals__), function.__globals__)
        closure = tuple(self.holders.get(id(cell), cell) for cell in function.__closure__ or ())
        twin = types.FunctionType(function.__code__, namespace, function.__name__, None, closure)
        twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
        self.memo[id(function)] = twin
        return True


def _is_held_by_ours(place: Place) -> bool:
    """Our own arrays are never views that must stay so, and looking would cost time."""
    return names.is_ours(type(place.trail()[-1].holder))


def _is_made_by_its_owner(place: Place) -> bool:
    """Whether one of its holder's own methods made a closure, which is then that holder's state."""
    makers = tuple(f"{base.__qualname__}." for base in type(place.trail()[-1].holder).__mro__)
    return bool(place.value.__qualname__.startswith(makers))


def _is_uncopyable(place: Place) -> bool:
    if place.kind is Kind.HANDLE:
        return True
    is_native = place.kind in (Kind.OPAQUE, Kind.SIMULATOR) and values.hides_state(
        type(place.value)
    )
    return is_native and _fails_to_copy(place)


def _fails_to_copy(place: Place) -> bool:
    holders, at = {}, place.parent
    while at is not None:
        holders[id(at.value)], at = "", at.parent
    try:
        copy.deepcopy(place.value, holders)
    except Exception:  # Copying runs its own code, which may raise anything.
        return not isinstance(place.value, types.ModuleType)
    return False


def uncopyable_in(original: object) -> str:
    """Which attribute keeps `original` from being copied, as words for a message."""
    failing: list[list[Place]] = []

    def fails(place: Place) -> bool:
        if is_failing := place.parent is not None and _fails_to_copy(place):
            failing.append(place.trail())
        return is_failing or place.parent is None

    for _ in walk(original, fails):
        pass
    trail = " -> ".join(place.name for place in max(failing, key=len, default=()))
    return f", because of {trail}" if trail else ""

"""Copies that are independent in every part, and share only what can't change."""

from __future__ import annotations

import copy
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

from rlcore._base import seeds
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

    Modules, the global generators and large read-only arrays are shared. Arrays that are views of
    each other stay so. And whatever is tied to the original, as `lambda: self.count`,
    `self.seen.append` and `weakref.ref(self)` are, is tied to the twin instead.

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
    memo = {id(place.value): place.value for place in held if place.value is not original}
    code = (value for value in memo.values() if values.kind_of(value) is Kind.CODE)
    kept = {variable.key for function in code for variable in values.variables_of(function)}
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
    """The globals that a function's twin has copies of. It reads all others from the original's."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({k: v for k, v in original.items() if k.startswith("__")})
        self.original = original

    def __missing__(self, name: str) -> Any:
        return self.original[name]


class _TyingMemo(dict[int, Any]):
    """A memo for `deepcopy`, with which a weak reference's copy leads to its target's copy."""

    def __init__(self, memo: dict[int, Any], references: Iterable[object]) -> None:
        super().__init__(memo)
        self.waiting: dict[int, Any] = {id(reference): reference for reference in references}

    def get(self, key: int, default: Any = None) -> Any:
        if type(weak := self.waiting.pop(key, None)) in values.WEAK_TABLES:
            self[key] = type(weak)()
            self[key].update(copy.deepcopy(dict(weak), self))
        elif weak is not None:
            kind = weakref.ref if type(weak) is weakref.ref else weakref.proxy
            self[key] = kind(copy.deepcopy(values.weak_target(weak), self))
        return super().get(key, default)


class _Copier:
    """Prepares `deepcopy`'s memo, so that it makes a twin.

    Args:
        kept: The keys of the variables that stay shared, if functions get copies of the others.

    Attributes:
        inside: The ids of the objects that the twin has its own of.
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
        self.methods: list[types.BuiltinMethodType] = []
        self.arrays: list[object] = []
        self.references: list[object] = []
        self.holders: dict[int, Any] = {}  # The twins' cells and globals, by the originals' ids.
        self.variables: dict[Hashable, Variable] = {}

    def twin(self, original: T) -> T:
        memo = self.memo
        for _ in walk(original, self._enters):
            pass
        overlaps.copy_overlapping(self.arrays, memo)
        functions = [place.value for place in self.functions if self._gets_a_twin(place)]
        if tied := [weak for weak in self.references if self._leads_inside(weak)]:
            targets = (target for weak in tied for target in _targets_of(weak))
            outside = {id(target): target for target in targets if id(target) not in self.inside}
            memo = _TyingMemo(outside | memo, tied)
        for method in self.methods:
            if id(method.__self__) in self.inside:
                memo[id(method)] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
        twin = copy.deepcopy(original, memo)
        for variable in self.variables.values():
            if (value := variable.get()) is not MISSING:
                value = value if isinstance(value, types.ModuleType) else copy.deepcopy(value, memo)
                Variable(self.holders[id(variable.holder)], variable.name).set(value)
        for function in functions:
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                own = getattr(function, name)
                own = copy.copy(own) if self.kept is None else copy.deepcopy(own, memo)
                setattr(memo[id(function)], name, own)
        if tied:
            self.memo.update({key: made for key, made in memo.items() if key not in outside})
        return twin

    def _leads_inside(self, weak: object) -> bool:
        return not self.inside.isdisjoint(map(id, _targets_of(weak)))

    def _enters(self, place: Place) -> bool:
        """Note what needs more than `deepcopy` does, and say whether to look inside."""
        value, kind, memo = place.value, place.kind, self.memo
        if id(value) in memo or kind is Kind.VALUE:
            return False
        if kind is Kind.CODE:
            return self._enters_code(place)
        self.inside.add(id(value))
        if kind is Kind.HANDLE and _targets_of(value):
            self.references.append(value)
        if self._is_shared(place):
            memo[id(value)] = value
        elif kind is Kind.OPAQUE and hasattr(type(value), "__deepcopy__"):
            return False  # It says itself what a copy gets.
        elif kind is Kind.ARRAY:
            if values.is_tensor(value) and not value.is_leaf:  # Torch copies no such result.
                memo[id(value)] = value.detach().clone()
            elif overlaps.may_overlap(value) and not names.is_ours(_owners_class(place)):
                self.arrays.append(value)  # Our own arrays need not stay views of each other.
        elif self.shared is not None and _is_uncopyable(place):
            memo[id(value)] = value
            if kind is not Kind.HANDLE or values.is_being_read(value):
                self.shared.append(place.name)
        return id(value) not in memo

    def _is_shared(self, place: Place) -> bool:
        value = place.value
        if self.shares is not None and place.parent is not None and self.shares(value):
            return True
        if place.kind is Kind.HANDLE and values.weak_target(value) is not None:
            return True  # Unless it turns out to lead into the twin.
        if place.kind is Kind.GENERATOR:
            return any(value is each for each in seeds.global_generators().values())
        is_constant = place.kind is Kind.ARRAY and values.is_constant(value)
        return is_constant or isinstance(value, types.ModuleType)

    def _enters_code(self, place: Place) -> bool:
        code, copies_variables = place.value, self.kept is not None
        if isinstance(code, types.FunctionType):
            self.functions.append(place)
            return copies_variables and not names.is_library(code)
        if isinstance(code, types.BuiltinMethodType):
            self.methods.append(code)
            return copies_variables and not isinstance(code.__self__, types.ModuleType)
        return not isinstance(code, type)

    def _gets_a_twin(self, place: Place) -> bool:
        """Make a twin of a function if it needs one. Its variables are filled in later."""
        function = place.value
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


def _targets_of(value: Any) -> list[object]:
    """What a weak reference, a proxy or a weak dict refers to without holding it."""
    if type(value) in values.WEAK_TABLES:
        return list(value if type(value) is weakref.WeakKeyDictionary else value.values())
    return [] if (target := values.weak_target(value)) is None else [target]


def _owners_class(place: Place) -> type:
    """The class of the object that holds the value in an attribute, directly or in containers."""
    return type(place.trail()[-1].holder)


def _is_made_by_its_owner(place: Place) -> bool:
    """Whether one of its owner's methods made a closure, which is then that owner's state."""
    makers = tuple(f"{base.__qualname__}." for base in _owners_class(place).__mro__)
    return bool(place.value.__qualname__.startswith(makers))


def _is_uncopyable(place: Place) -> bool:
    if place.kind in (Kind.OPAQUE, Kind.SIMULATOR):
        return values.hides_state(type(place.value)) and _fails_to_copy(place)
    return place.kind is Kind.HANDLE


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

    def blame(place: Place) -> tuple[bool, int]:
        return place.kind in (Kind.HANDLE, Kind.OPAQUE, Kind.SIMULATOR), len(place.trail())

    # A method's object may lead to the same culprit by a way that the user would not know.
    failing = _failing_in(original, enters_code=False)
    if not any(blame(place)[0] for place in failing):
        failing = _failing_in(original, enters_code=True)
    trail = max(failing, key=blame).trail() if failing else []
    return f", because of {' -> '.join(place.name for place in trail)}" if trail else ""


def _failing_in(original: object, enters_code: bool) -> list[Place]:
    failing: list[Place] = []

    def enters(place: Place) -> bool:
        if place.parent is None or not _fails_to_copy(place):
            return place.parent is None
        failing.append(place)
        # One that refuses by itself may hold connections, which a trial copy would close.
        cls: Any = type(place.value)
        refuses = place.kind is Kind.OBJECT and cls.__reduce__ is not object.__reduce__
        return not refuses and (enters_code or place.kind is not Kind.CODE)

    for _ in walk(original, enters):
        pass
    return failing

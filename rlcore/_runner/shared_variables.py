"""Keeps a nested evaluation from changing the closures and globals that an enclosing run uses.

An evaluation plays on copies, but a copy calls the same functions as its original. So while it
lasts, the variables that both runs reach hold copies of their values.
"""

from __future__ import annotations

import inspect
import itertools
import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any

from numpy.random import SeedSequence

from rlcore._base.checks import UsageError
from rlcore._persist import names, standard, values
from rlcore._persist.copying import twin_of, uncopyable_in
from rlcore._persist.values import MISSING, Kind, Place, Variable, walk
from rlcore.core.context import Run, outwards
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy, FunctionPolicy
from rlcore.core.stop import AbstractStopCondition
from rlcore.envs.adapters.adapt import is_env
from rlcore.envs.base import ExperienceSource

_PARTS = AbstractPolicy, AbstractHook, AbstractStopCondition, ExperienceSource, Run
_COUNTING = Kind.VALUE, Kind.GENERATOR
_ADVANCING = itertools.count, itertools.cycle, SeedSequence
_FEW = 100
"""A larger container that a method reaches is taken to be data, and is not searched."""
_SCOPES = FunctionType, ModuleType
_TABLES = frozenset({dict, OrderedDict, set, list, tuple})


class _GeneratorState(Variable):
    """The state of a random generator, which is put back in place, wherever it is held."""

    def get(self) -> bytes:
        return pickle.dumps(standard.generator_state(self.holder))

    def set(self, value: Any) -> None:
        kind, state = pickle.loads(value)
        standard.generator_at(kind, state, self.holder)


class _Entries(Variable):
    """The entries that a dict or a set had when it was found, which are put back in place."""

    def __init__(self, table: Any) -> None:
        super().__init__(table, "@entries")
        self.before: Any = set(table) if isinstance(table, set) else dict(table)

    def get(self) -> Any:
        return self.holder

    def put_back(self) -> None:
        """Undo every change, except the addition of an entry that holds a log."""
        table = self.holder
        if isinstance(table, set):
            table &= self.before
            table |= self.before
            return
        for key in table.keys() - self.before.keys():
            if _is_no_log(table[key]):
                del table[key]
        for key, value in self.before.items():
            if table.get(key, MISSING) is not value:
                table[key] = value


def set_aside(players: list[object], watchers: list[object], parent: Run) -> Callable[[], None]:
    """Give the shared variables copies of their values, and return what puts the originals back.

    Args:
        players: The evaluation's env and policy.
        watchers: Its hooks and stop conditions. What they record in a variable is meant to last.
    """
    if shared := _variables_in(players):
        enclosing = _identities([[run.env, run.policy] for run in outwards(parent)])
        watched = _identities(watchers)
        shared = [one for one in shared if _is_in(one, enclosing) and not _is_in(one, watched)]
    return _swap_for_copies(shared)


def set_all_aside(players: list[object]) -> Callable[[], None]:
    """`set_aside` for a trial that must leave no trace, not even in a list that a method fills."""
    plain = Kind.VALUE, Kind.CONTAINER, Kind.ARRAY, Kind.GENERATOR
    return _swap_for_copies(_variables_in(players, lambda value: values.kind_of(value) in plain))


def _swap_for_copies(variables: list[Variable]) -> Callable[[], None]:
    def assign(new: list[object]) -> None:
        for variable, value in zip(variables, new, strict=True):
            if variable.get() is not value:
                variable.set(value)

    def put_back() -> None:
        for table in tables:
            table.put_back()
        assign(originals)

    tables = [one for one in variables if isinstance(one, _Entries)]
    variables = [one for one in variables if not isinstance(one, _Entries)]
    originals = [variable.get() for variable in variables]
    assign(_copies_of(variables))
    return put_back


def _is_no_log(value: Any) -> bool:
    """Whether it is a number, a generator or the like. An evaluation may add to a user's list."""
    if (kind := values.kind_of(value)) is Kind.ARRAY:
        return bool(value.nbytes < values.CONSTANT_BYTES and not getattr(value, "requires_grad", 0))
    return type(value) in _ADVANCING or (value is not None and kind in _COUNTING)


def _variables_in(
    roots: list[object], of_methods: Callable[[object], bool] = _is_no_log
) -> list[Variable]:
    """The variables of the functions that `roots` hold, and some of those of their classes.

    Args:
        of_methods: Picks, by their values, among the variables of classes and their methods.
    """
    found: list[Variable] = []
    classes = set()
    for place in walk(roots, _is_followed, _non_empty_contents):
        if place.kind in (Kind.OBJECT, Kind.PART):
            classes.add(cls := type(place.value))
            if FunctionPolicy in cls.__mro__:
                found += filter(_holds_data, [Variable(vars(place.value), "plan")])
        elif isinstance(place.value, _SCOPES) and not names.is_library(place.value):
            found += filter(_holds_data, values.variables_of(place.value))
    users = [cls for cls in classes if not names.is_library(cls)]
    for place in walk(users, _is_searched):
        if _is_own_code(place):
            found += (one for one in values.variables_of(place.value) if of_methods(one.get()))
        elif _is_record(place) or isinstance(place.value, dict | set):
            table = place.value if isinstance(place.value, dict | set) else vars(place.value)
            found += _Entries(table), *_changed_in_place(table, of_methods)
        elif place.kind is Kind.GENERATOR:
            found.append(_GeneratorState(place.value, "state"))
    return list({variable.key: variable for variable in found}.values())


def _changed_in_place(table: Any, picks: Callable[[object], bool]) -> list[Variable]:
    """A dict's entries that hold an array or the like. Many large ones are taken to be data."""
    if isinstance(table, set) or values.SCALARS.issuperset(map(type, table.values())):
        return []
    keys = [key for key, held in table.items() if picks(held) and not values.is_setting(held)]
    size = sum(getattr(table[key], "nbytes", 0) for key in keys)
    is_small = len(keys) <= _FEW or size < values.CONSTANT_BYTES
    return [Variable(table, key) for key in keys] if is_small else []


def _non_empty_contents(place: Place) -> list[tuple[object, object]]:
    """Each torch module has a dozen empty tables of hooks, which would take time to look into."""
    return [(key, v) for key, v in values.contents(place) if type(v) not in _TABLES or v]


def _is_followed(place: Place) -> bool:
    """The walk ends at an agent, env or hook that a function names, as that is never copied."""
    value = place.value
    if place.kind is Kind.CODE:
        place.scope = "inside code"
    if isinstance(value, _SCOPES):
        return not names.is_library(value)
    return not isinstance(value, type) and not (place.scope and _is_a_part(value))


def _is_own_code(place: Place) -> bool:
    return isinstance(place.value, type | FunctionType) and not names.is_library(place.value)


def _is_searched(place: Place) -> bool:
    """Whether to look within something that a user's class reaches."""
    if type(place.value) in _TABLES:
        return place.parent is None or len(place.value) <= _FEW
    if place.kind is Kind.CODE:  # It may be a generator's method, such as `rng.normal`.
        owner = getattr(place.value, "__self__", None)
        return _is_own_code(place) or values.kind_of(owner) is Kind.GENERATOR
    return place.kind is Kind.SPACE or _is_record(place)


def _is_record(place: Place) -> bool:
    """Whether it holds variables of its own, as a config does."""
    is_object = place.kind in (Kind.OBJECT, Kind.OPAQUE) and hasattr(place.value, "__dict__")
    return is_object and not _is_a_part(place.value)


def _is_a_part(value: object) -> bool:
    return isinstance(value, _PARTS) or is_env(value)


def _holds_data(variable: Variable) -> bool:
    value = variable.get()
    if inspect.isfunction(variable.holder):  # Its defaults, or its attributes.
        return bool(value)
    return value is not MISSING and _is_data(value)


def _is_data(value: object) -> bool:
    return not isinstance(value, FunctionType | type | ModuleType) and not _is_a_part(value)


def _identities(roots: list[object]) -> set[Hashable]:
    """The keys of the variables that `roots` reach, and the ids of the values that can change."""
    variables = _variables_in(roots)
    held = (one.get() for one in variables)
    return {one.key for one in variables} | {id(v) for v in held if not values.is_setting(v)}


def _is_in(variable: Variable, identities: set[Hashable]) -> bool:
    return variable.key in identities or id(variable.get()) in identities


def _copies_of(variables: list[Variable]) -> list[object]:
    for variable in variables:
        for place in walk(variable.get(), lambda place: _is_data(place.value)):
            if inspect.isgenerator(place.value) or values.is_being_read(place.value):
                is_attribute = "." in place.name
                what = place.name if is_attribute else f"a {type(place.value).__name__}"
                raise _cannot_copy(variable, f", because of {what}")
    originals = [variable.get() for variable in variables]
    try:
        return twin_of(originals, shared=[], shares=_is_a_part)
    except Exception as error:  # Copying runs users' code, which may raise anything.
        culprit = next((one for one in variables if uncopyable_in([one.get()])), variables[0])
        raise _cannot_copy(culprit, f"{uncopyable_in(culprit.get())} ({error})") from error


def _cannot_copy(variable: Variable, why: str) -> UsageError:
    return UsageError(
        f"An evaluation could change `{variable.name}`, which the enclosing run uses too, and it "
        f"can't be copied{why}. If they may share that value, hold it in an object whose "
        "__deepcopy__ returns self."
    )

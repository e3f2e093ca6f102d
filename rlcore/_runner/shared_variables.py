"""Keeps a nested evaluation from changing the closures and globals that an enclosing run uses.

An evaluation plays on copies, but a copy calls the same functions as its original. So while it
lasts, the variables that both runs reach hold copies of their values.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType, ModuleType

from rlcore._base.checks import UsageError
from rlcore._persist import names, values
from rlcore._persist.copying import twin_of, uncopyable_in
from rlcore._persist.values import MISSING, Kind, Place, Variable, walk
from rlcore.core.context import Run, outwards
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy, FunctionPolicy
from rlcore.core.stop import AbstractStopCondition
from rlcore.envs.adapters.adapt import is_env
from rlcore.envs.base import ExperienceSource

_PARTS = AbstractPolicy, AbstractHook, AbstractStopCondition, ExperienceSource, Run


def set_aside(players: list[object], watchers: list[object], parent: Run) -> Callable[[], None]:
    """Give the shared variables copies of their values, and return what puts the originals back.

    Args:
        players: The evaluation's env and policy.
        watchers: Its hooks and stop conditions. What they record in a variable is meant to last.
    """
    shared = {variable.key: variable for variable in _variables_in(players)}
    if shared:
        enclosing = _identities([[run.env, run.policy] for run in outwards(parent)])
        watched = _identities(watchers)
        shared = {
            key: variable
            for key, variable in shared.items()
            if _is_among(variable, enclosing) and not _is_among(variable, watched)
        }
    return _swap_for_copies(list(shared.values()))


def set_all_aside(players: list[object]) -> Callable[[], None]:
    """`set_aside` for a trial that must leave no trace, so also for what their methods use."""
    plain = Kind.VALUE, Kind.CONTAINER, Kind.ARRAY, Kind.GENERATOR
    found = _variables_in(players, lambda variable: values.kind_of(variable.get()) in plain)
    return _swap_for_copies(list({variable.key: variable for variable in found}.values()))


def _swap_for_copies(variables: list[Variable]) -> Callable[[], None]:
    originals = [variable.get() for variable in variables]
    _assign(variables, _copies_of(variables))
    return lambda: _assign(variables, originals)


def _holds_generator(variable: Variable) -> bool:
    return values.kind_of(variable.get()) is Kind.GENERATOR


def _variables_in(
    roots: list[object], of_methods: Callable[[Variable], bool] = _holds_generator
) -> Iterator[Variable]:
    """The variables of the functions that `roots` hold, and some of those of their methods."""
    classes = set()
    for place in walk(roots, _is_followed):
        if isinstance(value := place.value, FunctionPolicy):
            yield from filter(_holds_data, [Variable(value, "plan")])
        elif isinstance(value, FunctionType | ModuleType) and _is_followed(place):
            yield from filter(_holds_data, values.variables_of(value))
        elif place.kind in (Kind.OBJECT, Kind.PART):
            classes.add(type(value))

    # A method's other variables are often a log of the user's, which an evaluation may add to.
    for place in walk(list(classes), lambda place: place.parent is None or _is_own_code(place)):
        if _is_own_code(place):
            yield from filter(of_methods, values.variables_of(place.value))


def _is_followed(place: Place) -> bool:
    """The walk ends at an agent, an env or a hook that a function names: it means that one."""
    value = place.value
    if type(value) in values.CONTAINERS:  # Each torch module has a dozen empty ones.
        return bool(value)
    if place.kind is Kind.CODE:
        place.scope = "inside code"
    if inspect.isfunction(value) or inspect.ismodule(value):
        return not names.is_library(value)
    return not inspect.isclass(value) and not (place.scope and _is_a_part(value))


def _is_own_code(place: Place) -> bool:
    value = place.value
    return (inspect.isclass(value) or inspect.isfunction(value)) and not names.is_library(value)


def _is_a_part(value: object) -> bool:
    return isinstance(value, _PARTS) or is_env(value)


def _holds_data(variable: Variable) -> bool:
    value = variable.get()
    if inspect.isfunction(variable.holder):  # Its defaults, or its attributes.
        return bool(value)
    return value is not MISSING and _is_data(value)


def _is_data(value: object) -> bool:
    is_code = inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)
    return not is_code and not _is_a_part(value)


def _identities(roots: list[object]) -> set[Hashable]:
    """The keys of the variables that `roots` reach, and the ids of the values that can change."""
    variables = list(_variables_in(roots))
    held = (one.get() for one in variables)
    return {one.key for one in variables} | {id(v) for v in held if not values.is_setting(v)}


def _is_among(variable: Variable, identities: set[Hashable]) -> bool:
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


def _assign(variables: Iterable[Variable], new: Iterable[object]) -> None:
    for variable, value in zip(variables, new, strict=True):
        if inspect.isfunction(variable.holder) or isinstance(variable.holder, FunctionPolicy):
            setattr(variable.holder, variable.name, value)
        else:
            variable.set(value)

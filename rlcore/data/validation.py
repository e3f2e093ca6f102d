"""Checks a value against a dataclass field's type, for settings, flags and config files alike.

pydantic does the checking, and is imported on first use. Its errors are put into words here.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import numbers
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, cast

import numpy as np

from rlcore._base import limits
from rlcore._base.checks import MistakeError, UsageError
from rlcore.data.schedules import SCHEDULES

F = TypeVar("F", bound=Callable[..., Any])

SEQUENCES = tuple, list, Sequence
_WORDS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    str: "a string",
    bool: "true or false",
    dict: "a section of keys",
    Callable: "a function",
    types.NoneType: "none",
    **dict.fromkeys(SCHEDULES, "a schedule"),
}


class Between(NamedTuple):
    """The range of the numbers in a type, as in `Annotated[int, Between(1, 10)]`."""

    low: float
    high: float = math.inf


Count = Annotated[int, Between(1)]


class Option(NamedTuple):
    """One member of a union type. `tuple[int, ...]` has the origin `tuple`, and two parts."""

    origin: Any
    parts: tuple[Any, ...]
    between: Between | None

    @property
    def items(self) -> tuple[Any, ...]:
        """The types of a sequence's items. They end in `...` if its length is free."""
        if self.origin is tuple and self.parts:
            return self.parts
        return (self.parts[0] if self.parts else int | float | str), ...

    def is_a(self, cls: type) -> bool:
        """Whether the origin is a subclass of `cls`."""
        return isinstance(self.origin, type) and issubclass(self.origin, cls)


def options_of(kind: object, between: Between | None = None) -> list[Option]:
    """The members of a type in the order in which they are tried: None first, and text last."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Annotated:
        ranges = (part for part in parts if isinstance(part, Between))
        return options_of(parts[0], next(ranges, between))
    if origin in (Union, types.UnionType):
        options = dict.fromkeys(option for part in parts for option in options_of(part, between))
        ranks = {types.NoneType: -1, float: 1, str: 2}
        return sorted(options, key=lambda option: ranks.get(option.origin, 0))
    if origin in SCHEDULES:  # Wherever one schedule is allowed, all are.
        return [Option(schedule, (), between) for schedule in SCHEDULES]
    return [Option(origin, () if origin is Callable else parts, between)]


def per_class(function: F) -> F:
    """`functools.cache` for a function of a class, which mypy would not let be a cache's key."""
    return cast(F, functools.cache(function))


def declaring_class(cls: type, name: str) -> type:
    """The class that gives a dataclass's field its type and default."""
    return next(base for base in cls.__mro__ if name in inspect.get_annotations(base))


@per_class
def field_types(cls: type) -> dict[str, Any]:
    """The type of each field of a dataclass."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        # One at a time, since a type may name something that is imported only for type checkers.
        alone = types.SimpleNamespace(__annotations__={field.name: field.type})
        module = sys.modules.get(declaring_class(cls, field.name).__module__)
        try:
            found |= typing.get_type_hints(alone, getattr(module, "__dict__", {}), None, True)
        except NameError:
            found[field.name] = type(default_of(field))
    return found


def default_of(field: dataclasses.Field[Any]) -> Any:
    """A field's default, or `dataclasses.MISSING`."""
    return field.default_factory() if callable(field.default_factory) else field.default


def from_python(option: Option, value: Any) -> object:
    """Let a list stand for a tuple, and `1e5` or a NumPy number for a Python one."""
    if option.origin in SEQUENCES and isinstance(value, list | tuple):
        return list(value) if option.origin is list else tuple(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return bool(value) if isinstance(value, np.bool_) else value
    if option.origin is float:
        is_too_large = isinstance(value, int) and abs(value) > sys.float_info.max
        return math.nan if is_too_large else float(value)
    is_whole = isinstance(value, numbers.Integral) or float(value).is_integer()
    return int(cast(float, value)) if option.origin is int and is_whole else value


@dataclasses.dataclass(frozen=True, eq=False)
class Notation:
    """How values are written in one place, such as Python code or the command line.

    Attributes:
        read: Turns a written value into one of the option's type, if it stands for one.
        words: What messages call a type there, if not the usual.
        choices: How messages list the values of a `Literal` or an `Enum`.
        refusal: The message for a wrong value.
        wrong_type: The error for a value of another type.
    """

    read: Callable[[Option, Any], object] = from_python
    words: Mapping[object, str] = dataclasses.field(default_factory=dict)
    choices: Callable[[list[Any]], str] = lambda choices: ", ".join(map(repr, choices))
    refusal: str = "{name} must be {wanted}, got {value!r}."
    wrong_type: type[MistakeError] = UsageError


def checked(name: str, kind: object, value: object, notation: Notation) -> Any:
    """`value` as a value of type `kind`. A wrong one is an error that says what `name` takes."""
    from pydantic import ValidationError

    options = tuple(options_of(kind))
    try:
        return _validator(options, notation)(value)
    except ValidationError as error:
        problems = error.errors()
    for problem in problems:
        if problem["type"] in ("greater_than_equal", "less_than_equal"):
            _refuse_out_of_range(name, options, value, problem["input"])
    message = notation.refusal.format(name=name, wanted=describe(kind, notation), value=value)
    raise (UsageError if any(map(_has_right_type, problems)) else notation.wrong_type)(message)


def _has_right_type(problem: Mapping[str, Any]) -> bool:
    is_fraction = problem["type"] == "int_type" and isinstance(problem["input"], float)
    return is_fraction or problem["type"] in ("literal_error", "greater_than_equal")


def _refuse_out_of_range(name: str, options: Sequence[Option], value: object, number: Any) -> None:
    low, high = options[0].between or Between(-math.inf)
    if any(option.origin is float and option.between for option in options):
        raise UsageError(f"{name} must be between {low:g} and {high:g}, got {value!r}.")
    if isinstance(number, int) and number > high:
        limits.within(name, number, int(high))


def describe(kind: object, notation: Notation) -> str:
    """What a type takes, in words."""
    ranks = {float: -1, types.NoneType: 1}
    options = sorted(options_of(kind), key=lambda option: ranks.get(option.origin, 0))
    words = (_describe(option, notation) for option in options)
    return " or ".join(dict.fromkeys(filter(None, words)))


def _describe(option: Option, notation: Notation) -> str:
    words = {**_WORDS, **notation.words}
    if (option.origin, option.parts) in words:
        return words[option.origin, option.parts]
    if choices := choices_of(option):
        return f"one of {notation.choices(list(choices))}"
    if option.origin in SEQUENCES:
        if option.items[-1] is ...:
            return f"a list in which each is {describe(option.items[0], notation)}"
        return f"a list of {', then '.join(describe(item, notation) for item in option.items)}"
    if option.origin is int and option.between and option.between.low > -math.inf:
        return f"{words[int]} of at least {option.between.low:g}"
    return "a path" if option.is_a(PurePath) else words.get(option.origin, "")


def choices_of(option: Option) -> tuple[Any, ...]:
    """The values of a `Literal` or the members of an `Enum`; none for other types."""
    if option.origin is Literal:
        return option.parts
    return tuple(getattr(option.origin, "__members__", {}).values())


@functools.cache
def _validator(options: tuple[Option, ...], notation: Notation) -> Callable[[object], Any]:
    from pydantic import ConfigDict, TypeAdapter

    schema = _union_schema(options, notation)
    return TypeAdapter(schema, config=ConfigDict(strict=True)).validate_python


def _union_schema(options: Sequence[Option], notation: Notation) -> Any:
    from pydantic import BeforeValidator, Field

    members = tuple(
        Annotated[_schema(each, notation), BeforeValidator(functools.partial(notation.read, each))]
        for each in options
    )
    if len(members) == 1:
        return members[0]
    return Annotated[Union[members], Field(union_mode="left_to_right")]  # noqa: UP007


def _schema(option: Option, notation: Notation) -> Any:
    from pydantic import AfterValidator, Field

    origin, parts, between = option
    low, high = between or Between(-math.inf)
    if origin is float:  # NaN fails even an infinite range.
        return Annotated[float, Field(ge=low, le=high)]
    if origin is int:
        least, most = (int(end) if math.isfinite(end) else None for end in (low, high))
        return Annotated[int, Field(ge=least, le=most)]
    if origin in SEQUENCES:
        items = tuple(
            item if item is ... else _union_schema(options_of(item, between), notation)
            for item in option.items
        )
        kind, items = (list, items[:1]) if origin is list else (tuple, items)
        return types.GenericAlias(kind, items)
    if origin is Literal:
        return Literal[parts]

    def require_instance(value: object) -> object:
        if not isinstance(value, origin):
            raise ValueError(value)
        return value

    return Annotated[Any, AfterValidator(require_instance)]

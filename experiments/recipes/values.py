"""A setting's value in its three forms: typed text, JSON, and what the recipe gets."""

import dataclasses
import enum
import math
import numbers
import types
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from rlcore.data import validation
from rlcore.data.schedules import Exponential, Linear, Piecewise, Schedule
from rlcore.data.validation import SEQUENCES, Option, choices_of, options_of


class Form(NamedTuple):
    """How one member of a type is written: its placeholder in `--help`, and how text is read."""

    placeholder: str
    read: Callable[[str], object]


def form_of(option: Option) -> Form | None:
    """How a member of a type is written. Code can't be written, and has no form."""
    if option.origin in SEQUENCES:
        items = [item for item in option.items if item is not ...]
        shape = ",".join("..." if item is ... else placeholder(item) for item in option.items)
        return Form(shape, _items) if all(map(placeholder, items)) else None
    if choices := choices_of(option):
        return _choice({text(plain(choice)): choice for choice in choices})
    if option.is_a(PurePath):
        return Form("PATH", option.origin)
    return _SCALARS.get(option.origin)


def placeholder(kind: object) -> str:
    """What stands for the value in `--help`; empty if it can't be written."""
    forms = filter(None, map(form_of, reversed(options_of(kind))))
    return "|".join(dict.fromkeys(form.placeholder for form in forms))


def convert(kind: object, value: object, name: str = "It") -> Any:
    """Make a value of type `kind` from any of the three forms, or say what `name` takes."""
    return validation.checked(name, kind, plain(value), _COMMAND_LINE)


def _read(option: Option, value: object) -> object:
    """What text or JSON means as this member of a type. A `ValueError` rules the member out."""
    is_sequence = option.origin in SEQUENCES
    if (form := form_of(option)) is None or (isinstance(value, list) and not is_sequence):
        raise ValueError(value)
    if value is not None and not isinstance(value, list):
        try:
            value = form.read(text(value))
        except (KeyError, OverflowError):
            raise ValueError(value) from None
    return validation.from_python(option, value)


def whole(written: str) -> int:
    """Read a whole number, which may be written as `1e5` or `100_000`."""
    try:
        return int(written)
    except ValueError:
        if not (number := float(written)).is_integer():
            raise
        return int(number)


def plain(value: object) -> Any:
    """The JSON form."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Schedule):
        pairs = value.points if isinstance(value, Piecewise) else [dataclasses.astuple(value)]
        parts = (text(plain(part)) for pair in pairs for part in pair)
        return ":".join([type(value).__name__.lower(), *parts])
    return str(value)


def text(value: object) -> str:
    """How the JSON form is typed on the command line."""
    if isinstance(value, list):
        nested = (f"[{text(item)}]" if isinstance(item, list) else text(item) for item in value)
        return ",".join(nested) if value else "[]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def split(written: str) -> list[str]:
    """Split at the commas that stand outside brackets."""
    parts, depth = [""], 0
    for character in written:
        depth += (character in "[(") - (character in "])")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _items(written: str) -> list[str]:
    written = written.strip()
    if written[:1] + written[-1:] in ("[]", "()") and len(split(written)) == 1:
        written = written[1:-1]
    return [item for item in split(written) if item]


def _choice(choices: Mapping[str, object]) -> Form:
    known = {word.lower(): choice for word, choice in choices.items()} | dict(choices)

    def read(word: str) -> object:
        return known[word.strip() if word.strip() in choices else word.strip().lower()]

    return Form("|".join(choices), read)


def _schedule(written: str) -> Schedule:
    name, *parts = written.strip().lower().split(":")
    if name.strip() == "piecewise":
        return Piecewise(list(zip(map(whole, parts[::2]), map(float, parts[1::2]), strict=True)))
    start, end, steps = parts
    kinds: dict[str, type[Linear | Exponential]] = {"linear": Linear, "exponential": Exponential}
    return kinds[name.strip()](float(start), float(end), whole(steps))


SCHEDULES = "linear:1e-3:0:100000, exponential:1e-3:1e-5:100000 or piecewise:0:1e-3:50000:1e-4"
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_SCALARS: dict[object, Form] = {
    int: Form("INT", whole),
    float: Form("NUMBER", float),
    str: Form("TEXT", str),
    bool: Form("true|false", _choice(_TRUTH).read),
    types.NoneType: Form("none", _choice({"none": None, "null": None}).read),
    **dict.fromkeys((Linear, Exponential, Piecewise), Form("SCHEDULE", _schedule)),
}
_COMMAND_LINE = validation.Notation(
    read=_read,
    words={str: "text", Callable: ""}
    | dict.fromkeys((Linear, Exponential, Piecewise), f"a schedule: {SCHEDULES}"),
    choices=lambda choices: ", ".join(text(plain(choice)) for choice in choices),
    refusal="{name} takes {wanted}; got {value!r}.",
)

"""The standard library's values and the random generators as plain data, with no pickle."""

from __future__ import annotations

import array
import ast
import decimal
import fractions
import itertools
import pathlib
import random
import re
import sys
import uuid
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from numpy.random import SeedSequence

from rlcore._base.checks import UsageError
from rlcore._persist.names import find_class


class Codec(NamedTuple):
    """How one class is stored: as the `kind`, with the arguments that `build` it again."""

    kind: str
    arguments: Callable[[Any], tuple[object, ...]]
    build: Callable[..., object]


def _fields(names: str) -> Callable[[object], tuple[object, ...]]:
    return lambda value: tuple(getattr(value, name) for name in names.split())


def _text(value: object) -> tuple[str]:
    return (str(value),)


def _folded(cls: Callable[..., object]) -> Callable[..., object]:
    return lambda *parts: cls(*parts[:-1], fold=parts[-1])


def _counting(count: object) -> tuple[object, ...]:
    return tuple(ast.literal_eval(f"({repr(count)[6:-1]},)"))  # Only its repr says where it is.


def _seed_sequence(entropy: int, key: tuple[int, ...], size: int, spawned: int) -> object:
    return SeedSequence(entropy, spawn_key=key, pool_size=size, n_children_spawned=spawned)


_SPAWNS = "seed sequence"
"""The key, in a NumPy generator's state, of what its `spawn` draws from."""
_CLOCK = "hour minute second microsecond tzinfo fold"
_RANGE = _fields("start stop step")
CODECS: dict[type, Codec] = {
    complex: Codec("complex", _fields("real imag"), complex),
    bytearray: Codec("bytearray", lambda value: (bytes(value),), bytearray),
    range: Codec("range", _RANGE, range),
    slice: Codec("slice", _RANGE, slice),
    date: Codec("date", _fields("year month day"), date),
    time: Codec("time", _fields(_CLOCK), _folded(time)),
    datetime: Codec("datetime", _fields(f"year month day {_CLOCK}"), _folded(datetime)),
    timedelta: Codec("timedelta", _fields("days seconds microseconds"), timedelta),
    timezone: Codec("timezone", lambda zone: zone.__getinitargs__(), timezone),
    ZoneInfo: Codec("zone", _fields("key"), ZoneInfo),
    decimal.Decimal: Codec("decimal", _text, decimal.Decimal),
    fractions.Fraction: Codec("fraction", _fields("numerator denominator"), fractions.Fraction),
    uuid.UUID: Codec("uuid", _text, uuid.UUID),
    type(pathlib.Path()): Codec("path", _text, pathlib.Path),
    pathlib.PurePosixPath: Codec("posix path", _text, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Codec("windows path", _text, pathlib.PureWindowsPath),
    re.Pattern: Codec("pattern", _fields("pattern flags"), re.compile),
    array.array: Codec("typed array", lambda a: (a.typecode, a.tolist()), array.array),
    itertools.count: Codec("count", _counting, itertools.count),
    np.ma.MaskedArray: Codec(
        "masked array",
        lambda a: (np.asarray(a), np.ma.getmaskarray(a), a.fill_value),
        lambda data, mask, fill: np.ma.MaskedArray(data, mask, fill_value=fill),
    ),
    SeedSequence: Codec(
        "seed sequence", _fields("entropy spawn_key pool_size n_children_spawned"), _seed_sequence
    ),
}
BUILDERS = {codec.kind: codec.build for codec in CODECS.values()}
CHANGEABLE = bytearray, array.array, itertools.count, np.ma.MaskedArray, SeedSequence


def generator_state(generator: Any) -> tuple[str, object]:
    """The name of a random generator's kind, and its state."""
    if isinstance(generator, np.random.Generator):
        return "generator", generator_state(generator.bit_generator)[1]
    if isinstance(generator, np.random.BitGenerator):
        if not isinstance(source := generator.seed_seq, SeedSequence):
            return "bits", generator.state
        return "bits", {**generator.state, _SPAWNS: CODECS[SeedSequence].arguments(source)}
    if isinstance(generator, np.random.RandomState):
        return "random_state", generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return "random", generator.getstate()
    return "torch_generator", generator.get_state()


def generator_at(kind: str, state: Any, current: Any) -> Any:
    """A generator with that state, which is `current` if that is of the right kind."""
    if kind == "generator":
        bits = generator_at("bits", state, old := getattr(current, "bit_generator", None))
        current = current if bits is old else np.random.Generator(bits)
    elif kind == "bits":
        current = current if isinstance(current, _bits(state)) else _bits(state)(0)
        source = _seed_sequence(*state[_SPAWNS]) if _SPAWNS in state else current.seed_seq
        current.__setstate__((state, source))
    elif kind == "random":
        current = current if isinstance(current, random.Random) else random.Random(0)
        current.setstate(state)
    elif kind == "random_state":
        if not isinstance(current, np.random.RandomState):
            current = np.random.RandomState(_bits(state)(0) if isinstance(state, dict) else 0)
        current.set_state(state)
    elif kind == "torch_generator":
        cls = sys.modules["torch"].Generator
        current = current if isinstance(current, cls) else cls()
        current.set_state(state)
    else:
        raise UsageError(f"The saved state has a part of unknown kind {kind!r}; upgrade rlcore.")
    return current


def _bits(state: dict[str, Any]) -> Any:
    return find_class(f"numpy.random:{state['bit_generator']}", np.random.BitGenerator)

"""The values that the generated parts hold: of random kinds, nested at random, and ever changing.

A `Plan` describes a value. `make` builds the value, `change` changes it by a small number, and
`show` writes all of it out, types included, so that anything that a copy or a resume loses shows.
"""

import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import io
import itertools
import logging
import math
import operator
import os
import pathlib
import random
import threading
import types
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
from gymnasium.spaces import Discrete


class Mood(enum.Enum):
    CALM, EAGER, TIRED = "calm", "eager", "tired"


class Doors(enum.IntFlag):
    FRONT, BACK, SIDE = 1, 2, 4


class Label(str):
    __slots__ = ()


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Record:
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: Any
    second: Any


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first, second):
        self.first, self.second = first, second


class Helper:
    def __init__(self, first, second):
        self.first, self.second = first, second


class Ring(Helper):
    def __init__(self, first, second):
        super().__init__(first, second)
        self.around = [self]


class Shelf(list):
    """A list with an attribute."""

    def __init__(self, first, second):
        super().__init__([first])
        self.second = second


class Total:
    total = 0

    def add(self, n):
        self.total += n
        return self.total


def add_to(seen, n):
    if n:
        seen.append(n)
    return sum(seen)


def total_in_a_closure():
    seen = []
    return lambda n: add_to(seen, n)


def total_in_a_nonlocal():
    total = 0

    def add(n):
        nonlocal total
        total += n
        return total

    return add


def total_in_a_global():
    return from_a_script("total = 0\ndef f(n):\n global total\n total += n\n return total")


def from_a_script(source, **names):
    """The function `f` of a new script, whose globals start afresh as they do in a new process."""
    script = {"__name__": "__main__", **names}
    exec(source, script)
    return script["f"]


class Leaf(NamedTuple):
    """A kind of value that holds no other generated value."""

    make: Callable
    change: Callable  # Takes the value and a number, and returns it or what replaces it.
    show: Callable = repr


def in_place(change):
    """Turn a function that changes a value into one that also returns it."""

    def changed(value, n):
        change(value, n)
        return value

    return changed


def unchanged(value, n):
    return value


def running_total(make):
    """A function that adds its argument to a total of its own, and returns the total."""
    return Leaf(make, in_place(lambda add, n: add(n)), lambda add: repr(add(0)))


def iterator(make, read=next):
    """Looking at an iterator would move it, so it is kept in a list beside its latest item."""
    return Leaf(lambda: [make(), None], lambda v, n: [v[0], read(v[0])], lambda v: repr(v[1]))


def linear():
    layer = torch.nn.utils.skip_init(torch.nn.Linear, 1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer


def with_a_row(frame, n):
    return pandas.DataFrame({"a": [*frame["a"], n]})


def as_table(table):
    return f"{type(table).__name__} {list(table.index)} {with_type(table.to_numpy())}"


def in_order(items):
    return f"{type(items).__name__}{sorted(items)}"


def with_type(array):
    return f"{type(array).__name__} {array.dtype} {array.tolist()}"


DAY = dt.timedelta(days=1)
ZONE = dt.timezone(dt.timedelta(hours=2))
STORABLE = {
    "int": Leaf(int, operator.add),
    "huge int": Leaf(lambda: 2**70, operator.add),
    "float": Leaf(float, lambda v, n: v / 3 + n),
    "infinity": Leaf(float, lambda v, n: (math.inf, -0.0, math.nan)[(n + len(repr(v))) % 3]),
    "bool": Leaf(bool, lambda v, n: not v),
    "complex": Leaf(complex, lambda v, n: v + n * 1j),
    "str": Leaf(str, lambda v, n: v + "aé\0@\n"[n % 5]),
    "str subclass": Leaf(Label, lambda v, n: Label(v + str(n)), lambda v: f"{type(v)}{v}"),
    "bytes": Leaf(bytes, lambda v, n: v + bytes([n])),
    "bytearray": Leaf(bytearray, in_place(bytearray.append)),
    "array.array": Leaf(lambda: array.array("h"), in_place(array.array.append)),
    "NumPy scalar": Leaf(np.float32, lambda v, n: v / 3 + n),
    "array": Leaf(lambda: np.zeros((2, 2), np.int16), operator.iadd, with_type),
    "longer array": Leaf(lambda: np.zeros(0), np.append, with_type),
    "dates array": Leaf(lambda: np.array(["2020-01-01"], "M8[D]"), operator.iadd, with_type),
    "text array": Leaf(lambda: np.array(["a"]), lambda v, n: np.append(v, str(n)), with_type),
    "records array": Leaf(
        lambda: np.zeros(2, [("a", "i4"), ("b", "f4")]),
        in_place(lambda v, n: v["a"].__iadd__(n)),
        with_type,
    ),
    "objects array": Leaf(
        lambda: np.array([fractions.Fraction(1, 3), 1]), operator.iadd, with_type
    ),
    "masked array": Leaf(lambda: np.ma.array([0, 0], mask=[0, 1]), operator.add, with_type),
    "tensor": Leaf(lambda: torch.zeros(2, dtype=torch.float16), operator.iadd, with_type),
    "new tensor": Leaf(lambda: torch.zeros((), dtype=torch.bfloat16), operator.add, with_type),
    "module": Leaf(
        linear, in_place(lambda v, n: v.weight.data.add_(n)), lambda v: with_type(v.weight)
    ),
    "Generator": Leaf(
        lambda: np.random.default_rng(0),
        in_place(lambda v, n: v.random()),
        lambda v: repr(v.bit_generator.state),
    ),
    "RandomState": Leaf(
        lambda: np.random.RandomState(0),
        in_place(lambda v, n: v.normal()),
        lambda v: repr(v.get_state()[2:]),
    ),
    "Random": Leaf(
        lambda: random.Random(0),
        in_place(lambda v, n: v.random()),
        lambda v: repr(v.getstate()[1][-1]),
    ),
    "torch.Generator": Leaf(
        lambda: torch.Generator().manual_seed(0),
        in_place(lambda v, n: torch.rand(1, generator=v)),
        lambda v: repr(v.get_state()[:32].tolist()),
    ),
    "space": Leaf(
        lambda: Discrete(9, seed=0),
        in_place(lambda v, n: v.sample()),
        lambda v: repr(v.np_random.bit_generator.state),
    ),
    "date": Leaf(lambda: dt.date(2020, 1, 1), lambda v, n: v + n * DAY),
    "datetime": Leaf(lambda: dt.datetime(2020, 1, 1, tzinfo=ZONE), lambda v, n: v + n * DAY / 7),
    "time": Leaf(dt.time, lambda v, n: v.replace(minute=(v.minute + n) % 60)),
    "timedelta": Leaf(dt.timedelta, lambda v, n: v + n * DAY / 7),
    "Decimal": Leaf(lambda: decimal.Decimal("0.10"), operator.add),
    "Fraction": Leaf(fractions.Fraction, lambda v, n: v + fractions.Fraction(n, 7)),
    "Path": Leaf(lambda: pathlib.Path("a"), lambda v, n: v / str(n)),
    "UUID": Leaf(lambda: uuid.UUID(int=0), lambda v, n: uuid.UUID(int=v.int + n)),
    "range": Leaf(lambda: range(0), lambda v, n: range(v.stop + n)),
    "enum": Leaf(lambda: Mood.CALM, lambda v, n: list(Mood)[(list(Mood).index(v) + n) % 3]),
    "flags": Leaf(lambda: Doors(0), lambda v, n: v ^ Doors(n % 8)),
    "set": Leaf(set, lambda v, n: v.__ixor__({(n, "a")}), in_order),
    "frozenset": Leaf(frozenset, lambda v, n: v ^ {n}, in_order),
    "Counter": Leaf(collections.Counter, in_place(lambda v, n: v.update([n]))),
    "short deque": Leaf(lambda: collections.deque(maxlen=3), in_place(collections.deque.append)),
    "defaultdict": Leaf(
        lambda: collections.defaultdict(list),
        in_place(lambda v, n: v[n % 3].append(n)),
    ),
    "dict by tuple": Leaf(dict, in_place(lambda v, n: v.update({(n, Mood.CALM): len(v)}))),
    "reordered dict": Leaf(
        lambda: collections.OrderedDict.fromkeys(range(3)),
        in_place(lambda v, n: v.move_to_end(n % 3)),
    ),
    "shrinking list": Leaf(
        lambda: list(range(300)), in_place(lambda v, n: v and v.pop(n % len(v)))
    ),
    "data frame": Leaf(lambda: pandas.DataFrame({"a": [0.0, 1.0]}), operator.iadd, as_table),
    "longer data frame": Leaf(lambda: pandas.DataFrame({"a": [0]}), with_a_row, as_table),
    "series": Leaf(lambda: pandas.Series([0, 1], ["a", "b"]), operator.iadd, as_table),
    "sparse tensor": Leaf(
        lambda: torch.eye(2).to_sparse(),
        lambda v, n: v + n * torch.eye(2).to_sparse(),
        lambda v: f"{v.layout} {with_type(v.to_dense())}",
    ),
    "records": Leaf(list, in_place(lambda v, n: v.append(Record(n, len(v))))),
    "StringIO": Leaf(io.StringIO, in_place(lambda v, n: v.write(str(n))), io.StringIO.getvalue),
    "list iterator": iterator(lambda: iter(list(range(9_999)))),
    "closure": running_total(total_in_a_closure),
    "nonlocal": running_total(total_in_a_nonlocal),
    "global": running_total(total_in_a_global),
    "default argument": running_total(lambda: lambda n, seen=[]: add_to(seen, n)),
    "partial": running_total(lambda: functools.partial(add_to, [])),
    "bound method": running_total(lambda: Total().add),
    "lambda": Leaf(lambda: lambda x: x + 1, unchanged, lambda v: repr(v(1))),
}
# These are not state, so a resume leaves them as the script made them.
HANDLES = {
    "lock": threading.Lock,
    "event": threading.Event,
    "open file": lambda: open(os.devnull, "w"),  # noqa: SIM115
    "logger": lambda: logging.getLogger("laws"),
    "Python module": lambda: math,
}
# These change, and Python can neither copy nor store them.
UNSTORABLE = {
    "generator": iterator(lambda: (n for n in itertools.count())),
    "file being read": iterator(lambda: open(__file__, "rb"), lambda f: f.read(1)),  # noqa: SIM115
}
LEAVES = STORABLE | UNSTORABLE
LEAVES |= {name: Leaf(make, unchanged, lambda v: str(type(v))) for name, make in HANDLES.items()}


class Nest(NamedTuple):
    """A kind of value that holds two others."""

    make: Callable
    get: Callable
    put: Callable | None = None  # Replaces the two in place. Without it, a new nest is made.


def by_keys(make, first_key, second_key):
    def put(nest, first, second):
        nest[first_key], nest[second_key] = first, second

    return Nest(make, operator.itemgetter(first_key, second_key), put)


def fields(nest):
    return nest.first, nest.second


def put_fields(nest, first, second):
    nest.first, nest.second = first, second


def put_on_shelf(shelf, first, second):
    shelf[0], shelf.second = first, second


def list_in_itself(first, second):
    nest = [first, second]
    nest.append(nest)
    return nest


def in_a_closure(first, second):
    def swap(*new):
        nonlocal first, second
        first, second = new or (first, second)
        return first, second

    return swap


NESTS = {
    "list": by_keys(lambda *two: list(two), 0, 1),
    "deque": by_keys(lambda *two: collections.deque(two), 0, 1),
    "dict": by_keys(lambda a, b: {"a": a, "@": b}, "a", "@"),
    "dict by date": by_keys(lambda a, b: {DAY: a, None: b}, DAY, None),
    "defaultdict of": by_keys(lambda a, b: collections.defaultdict(int, a=a, b=b), "a", "b"),
    "list in itself": by_keys(list_in_itself, 0, 1)._replace(get=lambda v: v[2][:2]),
    "tuple": Nest(lambda *two: two, tuple),
    "named tuple": Nest(Pair, fields),
    "frozen dataclass": Nest(Frozen, fields),
    "new object": Nest(Helper, fields),
    "dataclass": Nest(Record, fields, put_fields),
    "slots": Nest(Slotted, fields, put_fields),
    "object": Nest(Helper, fields, put_fields),
    "object in itself": Nest(Ring, lambda v: fields(v.around[0]), put_fields),
    "namespace": Nest(lambda a, b: types.SimpleNamespace(first=a, second=b), fields, put_fields),
    "list subclass": Nest(Shelf, lambda v: (v[0], v.second), put_on_shelf),
    "closure of": Nest(in_a_closure, lambda swap: swap(), lambda swap, *two: swap(*two)),
}
MUTABLE_NESTS = [name for name, nest in NESTS.items() if nest.put]


class Plan(NamedTuple):
    """A leaf, a nest of two plans, or one of three kinds that hold a single plan.

    "shared" is one value under two keys, which is changed through one and read through the other.
    "growing" is a list to which each change adds a new value. "at times" is None between values.
    """

    kind: str
    parts: tuple = ()

    def kinds(self):
        return {self.kind}.union(*(part.kinds() for part in self.parts))

    def __repr__(self):
        return f"{self.kind}{list(self.parts) or ''}"


def draw(rng, depth, including=()):
    """A random plan. It holds one of the kinds in `including`, if any are given."""
    if depth == 0 or rng.random() < 0.25:
        return Plan(rng.choice(list(including or STORABLE)))
    made_by_the_run = [] if including else ["growing", "at times"]
    kind = rng.choice([*NESTS, "shared", "shared", *made_by_the_run])
    if kind in made_by_the_run:
        return Plan(kind, (draw(rng, depth - 1),))
    parts = [draw(rng, depth - 1, including), draw(rng, depth - 1)]
    rng.shuffle(parts)
    if kind == "shared":
        return Plan(kind, (Plan(rng.choice(MUTABLE_NESTS), tuple(parts)),))
    return Plan(kind, tuple(parts))


def make(plan):
    match plan.kind:
        case "shared":
            return dict.fromkeys(("written", "read"), make(plan.parts[0]))
        case "growing":
            return []
        case "at times":
            return None
        case kind if kind in NESTS:
            return NESTS[kind].make(*map(make, plan.parts))
    return LEAVES[plan.kind].make()


def change(plan, value, n):
    """Change `value`, and return it or what replaces it."""
    match plan.kind:
        case "shared":
            change(plan.parts[0], value["written"], n)
            return value
        case "growing":
            value[:] = [change(plan.parts[0], item, n) for item in value[-2:]]
            value.append(make(plan.parts[0]))
            return value
        case "at times":
            if value is None:
                return make(plan.parts[0])
            return None if n == 1 else change(plan.parts[0], value, n)
        case kind if kind in NESTS:
            nest = NESTS[kind]
            two = map(functools.partial(change, n=n), plan.parts, nest.get(value))
            if nest.put is None:
                return nest.make(*two)
            nest.put(value, *two)
            return value
    return LEAVES[plan.kind].change(value, n)


def show(plan, value):
    match plan.kind:
        case "shared":
            return show(plan.parts[0], value["read"])
        case "growing":
            return str([show(plan.parts[0], item) for item in value])
        case "at times":
            return "None" if value is None else show(plan.parts[0], value)
        case kind if kind in NESTS:
            return f"{type(value).__name__}{list(map(show, plan.parts, NESTS[kind].get(value)))}"
    return LEAVES[plan.kind].show(value)

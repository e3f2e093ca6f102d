import collections
import copy
import dataclasses
import enum
import io
import random
import sys
from types import SimpleNamespace

import Box2D
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from rlcore._base.checks import UsageError
from rlcore._persist import archive, names
from rlcore._persist.copying import uncopyable_in
from rlcore._persist.state import Stateful


class Box(Stateful):
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Colour(enum.Enum):
    RED = 1


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Plain:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@pytest.fixture
def carry(tmp_path):
    """Move an object's state into another, through a file."""

    def through_a_file(source, target=None):
        target = Box() if target is None else target
        archive.write(tmp_path / "file", "test", {}, source.state_dict())
        target.load_state_dict(archive.read(tmp_path / "file", "test")[1])
        return target

    return through_a_file


VALUES = [
    *[None, True, 2**80, -0.1, float("inf"), "é\0", b"\xff", 1 + 2j, bytearray(b"a")],
    *[np.float32(0.1), np.uint64(2**63), np.bool_(True), np.str_("a"), np.complex64(1j)],
    *[[], [1, [2, (3,)]], (), {}, {1: 2, "@": 3, (0, None): 4}, {"@": "skip"}, {1}, frozenset("a")],
    *[collections.deque([1], 3), Colour.RED, Point(1, [2]), Plain([1]), Frozen((1,))],
    *[np.arange(6).reshape(2, 3).T, np.array(1.5), np.zeros((0, 2)), np.array(["ab"])],
    *[np.array([1, "a"], object), np.ones(2, ">f4"), np.ones(2, [("a", "i2")])],
    *[torch.arange(3), torch.tensor(0.5).bfloat16(), torch.tensor([True])],
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_plain_data_comes_back_as_it_was(carry, value):
    restored = carry(Box(value=value)).value
    assert (type(restored), repr(restored)) == (type(value), repr(value))


def test_generators_go_on_where_they_were(carry):
    def build():
        generators = np.random.default_rng(), np.random.RandomState(), random.Random()
        return Box(generators=generators, torch=torch.Generator(), space=Discrete(10**9, seed=0))

    def draw(box):
        drawn = [generator.random() for generator in box.generators]
        return drawn, torch.rand(1, generator=box.torch).item(), box.space.sample()

    source = build()
    draw(source)
    assert draw(carry(source, build())) == draw(source)


def test_modules_and_optimisers_are_loaded_in_place(carry):
    def build():
        net = torch.nn.Linear(2, 1)
        return Box(net=net, optimiser=torch.optim.Adam(net.parameters()))

    def step(box):
        box.optimiser.zero_grad()
        box.net(torch.ones(2)).pow(2).sum().backward()
        box.optimiser.step()
        return box.net.weight.tolist()

    source = build()
    step(source)
    assert step(carry(source, build())) == step(source)


def test_a_state_is_a_copy():
    box = Box(array=np.zeros(2), items=[1])
    saved = box.state_dict()
    for _ in range(2):
        box.array += 1
        box.items.append(2)
        box.load_state_dict(saved)
        assert (box.array.tolist(), box.items) == ([0, 0], [1])


def test_functions_and_handles_are_left_alone(carry):
    source = Box(f=print, file=sys.stdout, mixed=[len, 1], world=Box2D.b2World())
    assert list(source.state_dict()) == ["mixed"]
    assert carry(source, Box(mixed=[max, 0])).mixed == [max, 1]


@pytest.mark.parametrize("kind", [Plain, Frozen, lambda value: Box(value=value)])
def test_a_shared_object_stays_shared(carry, kind):
    one = kind(1)
    restored = carry(Box(best=one, history=[[[kind(0)]], one, kind(2), one]))
    assert restored.best is restored.history[1] is restored.history[3]
    assert (restored.best.value, restored.history[2].value) == (1, 2)


def test_a_part_first_met_inside_a_handle_is_still_saved(carry):
    handle, part = Plain(io.StringIO()), Box(value=1)
    handle.part = part
    assert carry(Box(handle=handle, part=part)).part.value == 1


def test_a_helper_that_also_holds_a_space_is_data(carry):
    def build(value):
        helper = Plain(value)
        helper.space, helper.steps = Discrete(2), [abs]
        return Box(helper=helper)

    assert carry(build(5), build(0)).helper.value == 5


def test_cycles_end(carry):
    source = Box(count=1, items=[2])
    source.items.append(source.items)
    source.child = Box(parent=source)
    assert carry(source).count == 1


def test_a_list_that_the_script_passed_in_is_filled(carry):
    mine = [(1, 2)]
    carry(Box(log=[(1, 2), (3, 4)]), Box(log=mine))
    assert mine == [(1, 2), (3, 4)]


@pytest.mark.parametrize(("empty", "full"), [([], [1]), ({}, {1: 2})])
def test_two_names_for_one_container_may_part(carry, empty, full):
    shared = copy.copy(empty)
    restored = carry(Box(a=empty, b=full), Box(a=shared, b=shared))
    assert (restored.a, restored.b) == (empty, full)


def test_nested_default_dicts_keep_their_defaults(carry):
    def build():
        return Box(q=collections.defaultdict(lambda: collections.defaultdict(float)))

    source = build()
    source.q["s"]["a"] = 2.0
    assert [carry(source, build()).q["s"][action] for action in "ab"] == [2, 0]


def test_a_saved_class_name_never_causes_an_import():
    with pytest.raises(UsageError, match="import its module first"):
        names.find_class("this_module_is_not_imported:Thing", object)


def test_what_can_not_be_copied_is_named_also_behind_a_method():
    class Reader:
        def __init__(self):
            self.lines = (line for line in "ab")

        def read(self):
            return next(self.lines)

    holder = SimpleNamespace(read=(reader := Reader()).read)
    assert uncopyable_in(holder).endswith(" -> Reader.lines")
    holder.reader = reader
    assert uncopyable_in(holder) == ", because of SimpleNamespace.reader -> Reader.lines"

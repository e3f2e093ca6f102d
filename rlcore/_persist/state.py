"""The `state_dict` / `load_state_dict` protocol, and going back to a captured state."""

from __future__ import annotations

import copy
import enum
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist import baseline, migrations, names, values
from rlcore._persist.capturing import (
    DELETED,
    FACTORIES,
    ONLY,
    TAG,
    capture,
    capture_attributes,
    is_left_out,
)
from rlcore._persist.names import class_name, find_class, stored
from rlcore._persist.passes import Pass, borrowing, one_pass
from rlcore._persist.values import SCALARS, attributes, is_frozen, is_tensor

__all__ = [
    "TAG",
    "attributes",
    "borrowing",
    "capture",
    "capture_attributes",
    "is_left_out",
    "is_tensor",
    "one_pass",
]


class HasState(Protocol):
    """Anything with the two methods, such as a torch module."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


class ForResume(NamedTuple):
    """In `_state_to_save`, a value that only checkpoints hold. Declare its key as optional."""

    value: object


class Remote(NamedTuple):
    """Stands for a list of parts in other processes, each of which has a `Keeper` there.

    Attributes:
        ask: Gives each keeper's `answer` one of the requests, and returns the answers.
    """

    size: int
    ask: Callable[[list[Any]], list[Any]]


class Keeper:
    """Captures and restores one part in a worker process, on behalf of a `Remote`."""

    def __init__(self, part: object) -> None:
        self.part = part

    def answer(self, request: Any) -> Any:
        """Do what the `Remote` asks."""
        with one_pass(apart=True):
            if request is None:
                return capture(self.part)
            restore(self.part, request)
            return None


class Saved:
    """One object's saved state, which `_load_state` restores key by key."""

    def __init__(self, nodes: dict[str, Any]) -> None:
        self.nodes = nodes

    def __contains__(self, key: str) -> bool:
        return not is_skip(self.nodes.get(key, migrations.SKIP))

    def take(self, key: str, current: object = None) -> Any:
        """Remove a key, and return its value, restored into `current` where that is possible.

        If nothing was saved under the key, the result is `current`.
        """
        node = self.nodes.pop(key, migrations.SKIP)
        if isinstance(current, Remote):
            return current.ask(node)
        return restore(current, node)

    def borrow(self, key: str) -> Any:
        """`take`, for plain data with large arrays. They are not copied, so don't keep them."""
        return self.nodes.pop(key)

    def peek(self, key: str) -> Any:
        """The key's node as it is stored, or None. The key stays."""
        return self.nodes.get(key)


class Stateful:
    """Gives a class `state_dict` and `load_state_dict` over its attributes."""

    _unsaved: ClassVar[tuple[str, ...]] = ()
    """Attributes that are limits, caches or handles, not progress. Subclasses add to them."""

    _comes_back_as_copy: ClassVar[bool] = False
    """Whether it has a `_blank_copy`."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of this object's plain data.

        That is numbers, strings, dates, arrays, tensors, generators, modules, optimisers, and the
        objects and containers that hold them. Functions and open files are left out.
        """
        cls: type = type(self)
        live, own = self._state_to_save(), Stateful._state_to_save(self)
        same = {key for key in own if key in live and live[key] is own[key]}
        others = {names.attribute_for(cls, key) for key in own.keys() - same}
        with one_pass(self):
            state = capture_attributes(self, names.unsaved(cls) | others)
            for key in [key for key in live if key not in same]:
                if isinstance(value := live[key], ForResume):
                    if baseline.in_force.get() is not None:
                        state[key] = capture(value.value)
                elif isinstance(value, Remote):
                    state[key] = value.ask([None] * value.size)
                else:
                    state[key] = capture(value)
            return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        with one_pass():
            self._load_state(Saved(migrations.respelt(type(self), state)))

    def _state_to_save(self) -> dict[str, Any]:
        """The live values that are this object's state, by key. Nothing is copied here."""
        cls: type = type(self)
        own, left_out = attributes(self), names.unsaved(cls)
        return {names.key_for(cls, k): v for k, v in own.items() if k not in left_out}

    def _load_state(self, saved: Saved) -> None:
        """Restore the attributes. An override first takes the keys that are no attributes."""
        restore_attributes(self, saved.nodes)

    def _blank_copy(self) -> Stateful | None:
        """Something to load the saved state of one of this object's snapshots into."""
        return None


@stored("rng", optional=["rng"])
class Seeded(Stateful):
    """Gives a class a generator of its own."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator to draw all randomness from, so that one seed fixes a run."""
        return np.random.default_rng()

    def seed(self, seed: int) -> None:
        """Restart `self.rng` from `seed`."""
        self.rng = np.random.default_rng(seed)


class BorrowedGenerator:
    """The `rng` of a view: that of the env in this attribute, which is seeded and stored."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, view: object, cls: type | None = None) -> Any:
        return self if view is None else getattr(view, self.name).rng


def restore_attributes(owner: object, state: Mapping[str, Any]) -> None:
    """Set an object's attributes from `capture_attributes`."""
    cls, current, first = type(owner), attributes(owner), baseline.in_force.get()
    saved = migrations.respelt(cls, state)
    unchanged = {names.attribute_for(cls, k): v for k, v in saved.pop(baseline.KEY, {}).items()}
    deleted = current.keys() & saved.pop(DELETED, ())
    for name in deleted | (current.keys() - saved.pop(ONLY, current)):
        object.__delattr__(owner, name)
    kept = set() if first is None else first.kept(owner, unchanged)
    with one_pass():
        for key, node in saved.items():
            if (name := names.attribute_for(cls, key)) not in kept and not is_skip(node):
                new = restore(old := current.get(name), node)
                if isinstance(old, Stateful) and type(new) in (dict, list, str, int, bool, float):
                    if names.is_ours(cls) and names.is_ours(type(old)):
                        raise UsageError(f"The saved {cls.__name__}'s {key} is damaged.")
                object.__setattr__(owner, name, new)


def load(part: HasState, state: Mapping[str, Any], version: int) -> None:
    """`part.load_state_dict`, for a state that was stored in that version of the formats."""
    part.load_state_dict(_checked(part, state, version))


def _checked(part: object, state: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """`state` as this version has it, with just the keys that are declared."""
    cls = type(part)
    if not names.is_ours(getattr(cls, "state_dict", cls)):  # Its keys are the user's affair.
        return state
    state = migrations.upgraded(cls, state, version, attributes(part))
    names.require_keys(cls, state)
    return state


def is_skip(node: object) -> bool:
    """Whether `node` stands for something that was left out."""
    return isinstance(node, dict) and node.get(TAG) == "skip"


def equal(a: object, b: object) -> bool:
    """Whether two captured states hold the same values."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, str) or isinstance(b, str):  # NumPy 2.0 can't compare text with a number.
        return isinstance(a, str) and isinstance(b, str) and a == b
    pair: list[Any] = [x.cpu() if is_tensor(x) else x for x in (a, b)]
    return bool(np.array_equal(*pair))


def restore(current: object, node: object) -> Any:
    """The value that `node` was captured from, reusing `current` where identity matters."""
    if isinstance(node, np.ndarray):
        if not values.is_constant(node):
            return node.copy()
        if values.is_constant(current) and _same_bytes(np.asarray(current), node):
            return current
        (constant := node.copy()).flags.writeable = False
        return constant
    if is_tensor(node):
        if is_tensor(current) and current.requires_grad and current.shape == node.shape:
            current.detach().copy_(node)
            return current
        return node.clone().to(current.device) if is_tensor(current) else node.clone()
    if isinstance(node, dict):
        if TAG in node:
            return _restore_tagged(current, node)
        return _restore_dict(current, node.items())
    if isinstance(node, tuple):
        return tuple(_restore_items(current, node))
    if isinstance(node, list):
        items = _restore_items(current, node)
        # A list that has only grown is often one that the script passed in to have filled.
        if isinstance(current, list) and _begins_with(items, current) and _claim(current):
            current[:] = items  # All of them: 1 and 1.0 are equal, and so are 0.0 and -0.0.
            return current
        return items
    return node


def _claim(container: object) -> bool:
    with one_pass() as met:
        return met.claim(container)


def _same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    first, second = (x.reshape(-1).view(np.uint8) for x in (a, b))
    parts = (slice(start, start + (1 << 24)) for start in range(0, len(first), 1 << 24))
    return all(np.array_equal(first[part], second[part]) for part in parts)


def fill(target: Any, restored: Any) -> bool:
    """Give a container or array the contents of `restored`, if it can take them."""
    if isinstance(target, list | deque | bytearray) and isinstance(
        restored, list | deque | bytearray
    ):
        items = list(restored)
        target.clear()
        target.extend(items)
    elif isinstance(target, dict | set) and isinstance(restored, dict | set):
        contents = copy.copy(restored)
        target.clear()
        dict.update(target, contents) if type(target) is Counter else target.update(contents)
    elif isinstance(target, np.ndarray) or is_tensor(target):
        form = getattr(restored, "shape", None), getattr(restored, "dtype", None)
        is_fixed = isinstance(target, np.ndarray) and not target.flags.writeable
        if form != (target.shape, target.dtype) or is_fixed:
            return False
        (target.detach() if is_tensor(target) else target)[...] = restored
    else:
        return False
    return True


def _restore_held(current: object, node: dict[str, Any], met: Pass) -> object:
    """A container that the script made, or that is held twice, and must stay shared."""
    label, state = node["label"], node["state"]
    if (key := ("held", label)) in met.parts:
        return met.parts[key]
    if is_skip(state):
        return current
    target = current if node["in place"] and met.claim(current) else None
    if (
        target is None
        and type(state) in (list, dict)
        and TAG not in (state if isinstance(state, dict) else ())
    ):
        target = type(state)()  # What it holds may refer back to it.
    if label is not None and target is not None:
        met.parts[key] = target
    restored = restore(current, state)
    if restored is not target and not fill(target, restored):
        target = restored
    elif type(restored) is type(target) and not is_tensor(target):
        _take_attributes(target, restored)
    if label is not None:
        met.parts[key] = target
    return target


def _restore_subclass(current: Any, name: str, state: tuple[Any, dict[str, Any], str]) -> object:
    node, own, factory = state
    is_one = class_name(type(current)).partition(":")[2] == name.partition(":")[2]
    cls: Any = type(current) if is_one else find_class(name, object)
    if is_skip(node) and not is_one:
        return current
    plain = restore(current, node)
    if isinstance(plain, list | dict | set | deque) and type(plain) is not cls:
        base = next(base for base in cls.__mro__ if values.is_standard(base))
        restored = base.__new__(cls)
        if isinstance(restored, defaultdict):
            restored.default_factory = FACTORIES.get(factory)
        elif isinstance(restored, deque):
            deque.__init__(restored, (), getattr(plain, "maxlen", None))
        fill(restored, plain)
    else:
        restored = plain if type(plain) is cls else type(plain).__new__(cls, plain)
    _take_attributes(restored, current if is_one else None)
    restore_attributes(restored, own)
    return restored


def _take_attributes(target: object, source: object) -> None:
    """Give `target` what `source` holds, such as the handles that no state has."""
    for name, value in attributes(source).items():
        object.__setattr__(target, name, value)


def _restore_beside_weights(module: Any, node: dict[str, Any]) -> None:
    layers = dict(module.named_modules())
    for path, state in node["layers"].items():
        restore_attributes(layers[path], state)
    for name, buffer in module.named_buffers():
        if name in node["buffers"]:
            fill(buffer, restore(None, node["buffers"][name]))
    for name, weight in module.named_parameters():
        weight.requires_grad_(node["learns"].get(name, weight.requires_grad))


def _begins_with(items: list[Any], start: list[Any]) -> bool:
    try:
        return items[: len(start)] == start
    except (ValueError, RuntimeError):  # Arrays and tensors have no one truth value.
        return False


def _restore_items(current: object, nodes: Collection[object]) -> list[Any]:
    if SCALARS.issuperset(map(type, nodes)):
        return list(nodes)
    old = list(current) if isinstance(current, list | tuple | deque) else []
    return [restore(old[i] if i < len(old) else None, node) for i, node in enumerate(nodes)]


def _restore_dict(current: object, pairs: Iterable[tuple[object, object]]) -> dict[Any, Any]:
    old = current if isinstance(current, dict) else {}
    template = getattr(old, "default_factory", None) or (lambda: None)
    restored = {key: restore(old[key] if key in old else template(), node) for key, node in pairs}
    if old or not _claim(old):  # A copy keeps the type, such as a defaultdict's.
        old = copy.copy(old)
        old.clear()
    old.update(restored)
    return old


def _restore_tagged(current: Any, node: dict[str, Any]) -> Any:
    kind, state, version = node[TAG], node.get("state", ()), node.get("version", 1)
    if "class" in node:
        node = node | {"class": migrations.class_name(node["class"], version)}
    match kind:
        case "skip":
            return current
        case "method":
            if hasattr(current, "__self__"):
                restore(current.__self__, state)
            return current
        case "dict":
            return _restore_dict(current, zip(restore(None, state[0]), state[1], strict=True))
        case "deque":
            limit = current.maxlen if isinstance(current, deque) else state[1]
            return deque(_restore_items(current, state[0]), limit)
        case "set" | "frozenset":
            return (set if kind == "set" else frozenset)(_restore_items(None, state))
        case "held":
            with one_pass() as met:
                return _restore_held(current, node, met)
        case "subclass":
            return _restore_subclass(current, node["class"], state)
        case "objects":
            array = np.empty(int(np.prod(state[0])), dtype=object)
            for index, item in enumerate(restore(None, state[1]) or ()):
                array[index] = item
            return array.reshape(state[0])
        case "enum":
            members = find_class(node["class"], enum.Enum)
            return members[state] if isinstance(state, str) else members(state)
        case "record":
            return tuple.__new__(find_class(node["class"], tuple), _restore_items(current, state))
        case "space":
            if current is not None:
                parts = getattr(current, "spaces", None)
                own = vars(current)
                own["_np_random"] = restore([own.get("_np_random"), parts], state)[0]
            return current
        case "object":
            with one_pass() as met:
                if not (is_one := _can_load_into(current, node)) or is_frozen(current):
                    old, cls = current, find_class(node["class"], object)
                    is_native = values.hides_state(cls) or issubclass(cls, SimpleNamespace)
                    current = (cls if is_native else object).__new__(cls)
                    _take_attributes(current, old if is_one else None)
                met.parts[node["label"]] = current
                restore_attributes(current, _checked(current, state, version))
            return current
        case "same":
            with one_pass() as met:
                return met.parts.get(state, current)
        case "part" | "foreign":
            with one_pass() as met:
                if "class" in node and not _can_load_into(current, node):
                    current = _blank(node["class"], met)
                    met.blanks.add(id(current))
                met.parts[node.get("label")] = current
                load(current, state if kind == "part" else restore(None, state), version)
                if "layers" in node:
                    _restore_beside_weights(current, node)
            return current
    if kind in values.BUILDERS:
        return values.BUILDERS[kind](*restore(None, state))
    return _restore_generator(current, kind, state)


def _can_load_into(current: object, node: dict[str, Any]) -> bool:
    """Whether what stands in a saved object's place is that object, not one that it replaced."""
    # A script is `__main__` when run, and has another module name when imported.
    name = class_name(type(current)).partition(":")[2]
    return name == node["class"].partition(":")[2] and _claim(current)


def _blank(name: str, met: Pass) -> Any:
    """A new object to load a part into, for one that the run itself had created."""
    for other in (*met.parts.values(), *met.filled.values()):
        if class_name(type(other)) == name and isinstance(other, Stateful):
            if (blank := other._blank_copy()) is not None:
                return blank
    cls = find_class(name, object)
    if getattr(cls, "load_state_dict", None) is not Stateful.load_state_dict:
        raise UsageError(
            f"The saved state holds a {name} that does not exist yet. Create it in __init__ or "
            "pre_experiment, or pass the one that it copies to Checkpoint(also=...)."
        )
    return cls.__new__(cls)


def _restore_generator(current: Any, kind: str, state: Any) -> Any:
    if kind == "generator":
        bits = _restore_generator(old := getattr(current, "bit_generator", None), "bits", state)
        current = current if bits is old else np.random.Generator(bits)
    elif kind == "bits":
        cls = find_class(f"numpy.random:{state['bit_generator']}", np.random.BitGenerator)
        current = current if isinstance(current, cls) else cls(0)
        current.state = state
    elif kind == "random":
        current = current if isinstance(current, random.Random) else random.Random(0)
        current.setstate(state)
    elif kind == "random_state":
        is_one = isinstance(current, np.random.RandomState)
        current = current if is_one else np.random.RandomState(0)
        current.set_state(state)
    elif kind == "torch_generator":
        current = sys.modules["torch"].Generator() if current is None else current
        current.set_state(state)
    else:
        raise UsageError(f"The saved state has a part of unknown kind {kind!r}; upgrade rlcore.")
    return current

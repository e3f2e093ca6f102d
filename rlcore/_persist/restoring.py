"""Going back to a captured state, in place wherever the object that it was taken from exists.

Each method gets `current`, which is whatever stands in the node's place now. With `is_own`, that is
known to be the very object that the node was captured from.
"""

from __future__ import annotations

import copy
import enum
import functools
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist import migrations, names, nodes, standard, values
from rlcore._persist.capturing import FACTORIES, Remote, has_own_loading, has_own_state_dict
from rlcore._persist.filling import fill, take_attributes
from rlcore._persist.nodes import SKIP, TAG, State, is_skip, tag_of_node
from rlcore._persist.values import SCALARS, Kind

_MUTABLE: dict[object, type] = {"dict": dict, "deque": deque, "set": set}
_PLAIN = Kind.OBJECT, Kind.OPAQUE, Kind.PART
_NATIVE = Kind.SIMULATOR, Kind.HANDLE


class Saved:
    """One object's saved state, which its `_load_state` restores key by key."""

    def __init__(self, restorer: Restorer, state: Mapping[str, Any]) -> None:
        self.restorer, self.nodes = restorer, dict(state)

    def __contains__(self, key: str) -> bool:
        return not is_skip(self.nodes.get(key, SKIP))

    def take(self, key: str, current: object = None) -> Any:
        """Remove a key, and return its value, restored into `current` where that is possible.

        If nothing was saved under the key, the result is `current`.
        """
        node = self.nodes.pop(key, SKIP)
        if isinstance(current, Remote):
            return self.restorer.remote(current, nodes.bare(node))
        return self.restorer.value(current, node)

    def borrow(self, key: str) -> Any:
        """`take`, for plain data with large arrays. They are not copied, so don't keep them."""
        borrower = copy.copy(self.restorer)
        borrower.borrows = True
        return borrower.value(None, self.nodes.pop(key))

    def peek(self, key: str) -> Any:
        """The key's node as it is stored, or None. The key stays."""
        return nodes.bare(self.nodes.get(key))

    def split(self, *keys: str) -> Saved:
        """Remove these keys, to be taken from the result after the others."""
        return Saved(self.restorer, {key: self.nodes.pop(key, SKIP) for key in keys})

    def rehearse(self, key: str, current: object) -> None:
        """Restore a key, and the variables that it may read, so that both can be taken again."""
        rehearsal = copy.copy(self.restorer)
        vars(rehearsal).update(
            {name: copy.copy(getattr(rehearsal, name)) for name in rehearsal.NOTES}
        )
        rehearsal.value(current, self.nodes.get(key, SKIP))
        rehearsal.finish()


class Restorer:
    """One restore of a tree, such as a `state_dict()` or an agent file.

    Args:
        owner: The object whose state it is, if the tree holds only its keys.

    Attributes:
        restored: What each label stands for.
        replayed: The ids of the envs that have played their episodes again.
        overruled: The attributes of envs that the script built with other values than were saved.
    """

    NOTES: tuple[str, ...] = "restored", "overruled", "filled", "begun"
    """The attributes in which it notes how far it has come."""
    borrows = False
    has_paths = False
    """Whether the tree says which objects the script made, so that no other node changes those."""

    def __init__(self, tree: Any, owner: object = None) -> None:
        self.tree, self.owner = tree, owner
        self.restored: dict[Hashable, Any] = {} if owner is None else {"self": owner}
        self.overruled: list[str] = []
        self.replayed: set[int] = set()
        self.filled: dict[int, object] = {}
        self.begun: dict[int, object] = {}
        self.find_class = functools.cache(names.find_class)

    @functools.cached_property
    def labelled(self) -> dict[Hashable, State]:
        """The tree's nodes by label."""
        return nodes.labelled_nodes(self.tree)

    def finish(self) -> None:
        """Restore what the tree holds beside its objects."""

    def remote(self, parts: Remote, saved: list[Any]) -> Remote:
        """Have the keepers in other processes restore their parts."""
        for overruled in parts.ask([("load", self._with_references(node)) for node in saved]):
            self.overruled += overruled
        return parts

    def _with_references(self, node: Any) -> State:
        """`node` as a document of its own, with the nodes that it refers to."""
        if tag_of_node(node) == "apart":
            return dict(node)
        trees, defined = [node], nodes.labelled_nodes(node)
        for tree in trees:
            for label in [n["state"] for n in nodes.nodes_in(tree) if tag_of_node(n) == "same"]:
                is_root = type(label) is tuple and len(label) == 1
                if label not in defined and label in self.labelled and not is_root:
                    trees.append(self.labelled[label])
                    defined |= nodes.labelled_nodes(trees[-1])
        return nodes.document({"part": node}, spare=trees[1:], has_paths=self.has_paths)

    def value(self, current: Any, node: Any, is_own: bool = False) -> Any:
        """The value that `node` was captured from."""
        if type(node) in SCALARS:
            return node
        if (label := node.get("label") if tag_of_node(node) else None) is not None:
            if id(node) in self.begun and label in self.restored:  # A reference came to it first.
                return self.restored[label]
            self.begun[id(node)] = node
        if tag_of_node(node) == "held":
            node, is_own = node["state"], is_own or node.get("in place", False)
        return self.keep(label, self.build(current, node, label, is_own))

    def keep(self, label: Hashable, value: Any) -> Any:
        """Note what a label stands for. It comes before the contents, which may refer back."""
        if label is not None:
            self.restored[label] = value
        return value

    def may_fill(self, value: object, is_own: bool) -> bool:
        """Whether `value` may be changed in place. Two names for it may have parted since."""
        is_free = id(value) not in self.filled
        self.filled[id(value)] = value
        return is_free

    def build(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        """Restore one node, by its kind."""
        match tag_of_node(node):
            case "part" | "foreign":
                return self.part(current, node, label, is_own)
            case "object":
                return self._object(current, node, label, is_own)
            case "partial":
                return self._partial(current, node["state"], label)
            case "dict" | "deque" | "set" | "subclass":
                return self._container(current, node, label, is_own)
            case None if isinstance(node, list | dict):
                return self._container(current, node, label, is_own)
            case None if callable(node):  # A migration's own node, which no file can hold.
                return node(self, self.keep(label, current))
            case None:
                return self._untagged(current, node, is_own)
            case "apart":
                return self.apart(current, node)
        return self._tagged(current, node, is_own) if "state" in node else current

    def apart(self, part: object, document: State) -> object:
        """Restore a part from a document of its own."""
        return Restorer(document).value(part, document["roots"]["part"], is_own=True)

    def _untagged(self, current: Any, node: Any, is_own: bool) -> Any:
        if isinstance(node, tuple):
            return tuple(self._items(current, node))
        if values.is_constant(node):
            is_same = values.is_constant(current) and nodes.equal(current, node)
            return current if is_same else node
        is_weight = values.is_tensor(current) and current.requires_grad
        if (is_own or is_weight) and self.may_fill(current, is_own) and fill(current, node):
            return current
        if values.is_tensor(node):
            return node.clone().to(current.device) if values.is_tensor(current) else node.clone()
        return node.copy() if isinstance(node, np.ndarray) and not self.borrows else node

    def _tagged(self, current: Any, node: State, is_own: bool) -> Any:
        kind, state = node[TAG], node["state"]
        match kind:
            case "same":
                return self.referred(current, state)
            case "copy":
                return copy.deepcopy(state)
            case "view":
                return self._view(*state)
            case "enum":
                members = self._class_of(node, enum.Enum, current)
                return members[state] if isinstance(state, str) else members(state)
            case "record":
                cls = self._class_of(node, tuple, current)
                return tuple.__new__(cls, self._items(current, state))
            case "frozenset":
                return frozenset(self._items(None, state))
            case "space":
                if values.kind_of(current) is Kind.SPACE:
                    parts = [vars(current).get(name) for name in ("_np_random", "spaces")]
                    current._np_random = Restorer(state).value(parts, state)[0]
                return current
            case "objects":
                built: Any = np.fromiter(self._items(current, state[1]), object).reshape(state[0])
            case _ if kind in standard.BUILDERS:
                built = standard.BUILDERS[kind](*Restorer(state).value(None, state))
            case _:
                reused = current if self.may_fill(current, is_own) else None
                return standard.generator_at(kind, state, reused)
        return (
            current if is_own and self.may_fill(current, True) and fill(current, built) else built
        )

    def _view(self, base: State, shape: Any, dtype: str, offset: int, strides: Any) -> np.ndarray:
        whole = self.value(None, base)
        if np.dtype(dtype).hasobject or whole.dtype.hasobject:
            raise ValueError("an array of objects can't be a view")
        return np.ndarray(shape, dtype, whole, offset, strides)

    def referred(self, current: Any, label: Hashable) -> Any:
        """What a label stands for. It is restored now, if it has not been yet."""
        if label in self.restored:
            return self.restored[label]
        node = self.labelled.get(label, SKIP)
        return current if id(node) in self.begun else self.value(current, node)

    def _class_of(self, node: State, base: type, current: object) -> Any:
        name = migrations.class_name(node["class"], node.get("version", 1))
        if names.is_of_class(current, name) and isinstance(current, base):
            return type(current)
        return self.find_class(name, base)

    def _items(self, current: Any, items: Collection[object]) -> list[Any]:
        if SCALARS.issuperset(map(type, items)):
            return list(items)
        old = {} if isinstance(current, dict | set) else dict(values.items_of(current))
        return [self.value(old.get(index), node) for index, node in enumerate(items)]

    def _entries(self, current: Any, keys: Iterable[object], items: Iterable[Any]) -> State:
        old = current if isinstance(current, dict) else {}
        make = getattr(old, "default_factory", None) or (lambda: None)
        entries: dict[Any, Any] = {}
        for key, node in zip(keys, items, strict=True):
            if key in old:
                entries[key] = self.value(old[key], node)
            elif not is_skip(node):
                entries[key] = self.value(make() if isinstance(node, dict) else None, node)
        return entries

    def _container(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        cls, own, factory = None, {}, SKIP
        if tag_of_node(node) == "subclass":
            cls, (node, own, factory) = self._class_of(node, object, current), node["state"]
            if is_skip(node):
                return current
            if type(current) is not cls:
                _require_buildable(cls, Kind.CONTAINER)
            if not issubclass(cls, list | dict | set | deque):
                plain = self.value(current, node)
                self.attributes(built := type(plain).__new__(cls, plain), own)
                return built
        base = _MUTABLE.get(tag_of_node(node), type(node))
        body = node["state"] if tag_of_node(node) else node
        fits = isinstance(current, base) and cls in (None, type(current))
        if fits and (is_own or _has_only_grown(current, body)) and self.may_fill(current, is_own):
            target = current
        else:
            target = _empty(cls or (type(current) if fits and base is dict else base))
            take_attributes(target, current if type(current) is type(target) else None)
            if base is deque:  # The script says how long it is, unless the run made it.
                deque.__init__(
                    target, (), current.maxlen if fits and not self.has_paths else body[1]
                )
        self.keep(label, target)
        if isinstance(target, defaultdict):
            named = FACTORIES[factory] if isinstance(factory, str) else None
            target.default_factory = named or self.value(
                getattr(current, "default_factory", None), factory
            )
        if base is not dict:
            fill(target, self._items(current, body[0] if base is deque else body))
        elif tag_of_node(node):
            fill(target, self._entries(current, self._items(None, body[0]), body[1]))
        else:
            fill(target, self._entries(current, body, body.values()))
        self.attributes(target, own)
        return target

    def _partial(self, current: Any, node: Any, label: Hashable) -> Any:
        """Restore a value that lacks something, such as a simulator, into one that has it."""
        if tag_of_node(node) == "object":
            is_alike = "class" not in node or names.is_of_class(current, node["class"])
            if is_alike and values.kind_of(current) in _PLAIN:
                self.patch(self.keep(label, current), node["state"])
            return current
        items = node
        while tag_of_node(items) in ("subclass", "deque", "record"):
            items = items["state"] if items[TAG] == "record" else items["state"][0]
        gaps = [i for i, item in enumerate(items) if tag_of_node(item) in ("skip", "partial")]
        is_alike = isinstance(items, dict) == isinstance(current, dict)
        if (
            isinstance(current, values.CONTAINERS)
            and is_alike
            and max(gaps, default=-1) < len(current)
        ):
            return self.build(current, node, label, is_own=True)
        return current

    def patch(self, owner: object, state: State) -> None:
        """Set attributes, but never clear one whose simulator the env's `reset` must clean up."""
        held = values.attributes(owner)
        cleared = (key for key, node in state.items() if node is None or _is_empty_list(node))
        kept = [
            key for key in cleared if any(p.kind in _NATIVE for p in values.walk(held.get(key)))
        ]
        self.attributes(owner, state | dict.fromkeys(kept, SKIP))

    def _object(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        cls = self._class_of(node, object, current)
        is_alike = type(current) is cls and values.kind_of(current) in _PLAIN
        is_changeable = is_alike and (is_own or not values.is_frozen(current))
        target = current
        if not (is_changeable and self.may_fill(current, is_own)):
            if not is_alike:
                _require_buildable(cls, Kind.OBJECT)
            target = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
            take_attributes(target, current if is_alike else None)
        self.keep(label, target)
        self.attributes(target, _checked(target, node["state"], node.get("version", 1)))
        return target

    def part(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        """Restore an object that has a `state_dict`."""
        target, version = current, node.get("version", 1)
        if "class" in node:
            name = migrations.class_name(node["class"], version)
            if not (names.is_of_class(current, name) and self.may_fill(current, is_own)):
                target = self._blank(name, current, self.models_for(node, name))
        self.keep(label, target)
        if node[TAG] == "part":
            self.load(target, node["state"], version)
            return target
        state = self.value(None, node["state"])
        target.load_state_dict(migrations.dated(type(target), state, version))
        if "layers" in node:
            self._beside_weights(target, node)
        return target

    def models_for(self, node: State, name: str) -> list[object]:
        """The script's parts that the part of `node` may be a snapshot of, likeliest first."""
        return []

    def _blank(self, name: str, current: Any, models: list[object]) -> Any:
        """A new object to load a part into, for one that the run itself had made."""
        others: list[Any] = [*models, current, *self.restored.values(), *self.filled.values()]
        for other in others:
            if hasattr(type(other), "_blank_copy") and names.is_of_class(other, name):
                if (blank := other._blank_copy()) is not None:
                    return blank
        if names.is_of_class(current, name):
            if not hasattr(current, "_state_to_save"):
                return copy.deepcopy(current)
            take_attributes(blank := object.__new__(type(current)), current)
            return blank
        cls = self.find_class(name, object)
        if not (has_own_state_dict(cls) or has_own_loading(cls)):
            return object.__new__(cls)
        whole = "script" if self.owner is None else type(self.owner).__name__
        there = f"a {type(current).__name__}" if values.kind_of(current) is Kind.PART else "none"
        raise UsageError(
            f"The saved state has a {cls.__name__} where this {whole} has {there}. Build it as it "
            "was built then, and create its parts in __init__ or pre_experiment."
        )

    def load(self, part: Any, state: Mapping[str, Any], version: int) -> None:
        """Load a part's state, which was stored in that version of the formats."""
        if has_own_state_dict(type(part)):
            part.load_state_dict(migrations.dated(type(part), state, version))
        else:
            part._load_state(Saved(self, _checked(part, state, version)))

    def _beside_weights(self, module: Any, node: State) -> None:
        for path, layer in module.named_modules():
            self.attributes(layer, node["layers"].get(path, {}))
        for name, buffer in module.named_buffers():
            fill(buffer, node["buffers"].get(name))
        for name, weight in module.named_parameters():
            weight.requires_grad_(node["learns"].get(name, weight.requires_grad))

    def attributes(self, owner: object, state: Mapping[str, Any]) -> None:
        """Set an object's attributes."""
        cls: type = type(owner)
        current = values.attributes(owner)
        deleted = {names.attribute_for(cls, key) for key in state.get(nodes.DELETED, ())}
        for name in (current.keys() & deleted) | (current.keys() - state.get(nodes.ONLY, current)):
            object.__delattr__(owner, name)
        for key, node in state.items():
            name = names.attribute_for(cls, key)
            if name.startswith("__") or key.startswith(TAG) or is_skip(node):
                continue
            new = self.value(old := current.get(name), node)
            if hasattr(old, "_state_to_save") and type(new) in (dict, list, str, int, bool, float):
                if names.is_ours(cls) and names.is_ours(type(old)):
                    raise UsageError(f"The saved {cls.__name__}'s {key} is damaged.")
            if new is not old or (node is None and name not in current):
                object.__setattr__(owner, name, new)


def _require_buildable(cls: type, kind: Kind) -> None:
    is_users = kind is Kind.OBJECT and not names.is_library(cls)
    if not ((is_users or values.kind_of_class(cls) is kind) and values.can_be_built(cls)):
        raise UsageError(f"It would make a {cls.__name__}, which only a signed pickle may.")


def _empty(cls: type) -> Any:
    """An empty container of `cls`, made without running a user's code."""
    base: Any = next(b for b in cls.__mro__ if names.is_library(b) and not names.is_ours(b))
    return base.__new__(cls)


def _is_empty_list(node: object) -> bool:
    return type(node) is list and not node


def _checked(part: object, state: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """`state` as this version has it, with just the keys that are declared."""
    cls = type(part)
    state = migrations.upgraded(cls, state, version, values.attributes(part))
    names.require_keys(cls, state)
    return state


def _has_only_grown(current: Any, saved: Any) -> bool:
    """Such a list or dict is often one that the script passed in, to have it filled."""
    if not isinstance(current, list):
        return isinstance(current, dict) and not current
    objects = Kind.OBJECT, Kind.PART, Kind.CODE
    pairs = (
        pair for pair in zip(current, saved, strict=False) if values.kind_of(pair[0]) not in objects
    )
    return len(current) <= len(saved) and all(values.is_same_setting(*pair) for pair in pairs)

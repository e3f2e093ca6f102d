"""Going back to a captured state, in place wherever the object that it was taken from exists.

Each method gets `current`, which is whatever stands in the node's place now. With `is_own`, that is
known to be the very object that the node was captured from.
"""

from __future__ import annotations

import copy
import enum
import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist import migrations, names, networks, nodes, overlaps, pickling, standard, values
from rlcore._persist.baseline import Baseline
from rlcore._persist.capturing import FACTORIES, Remote, has_own_loading, has_own_state_dict
from rlcore._persist.filling import fill, take_attributes
from rlcore._persist.nodes import SKIP, TAG, State, is_skip, tag_of_node
from rlcore._persist.values import MISSING, SCALARS, Kind, Variable

_MUTABLE: dict[object, type] = {"dict": dict, "deque": deque, "set": set}
_HAS_ATTRIBUTES = Kind.OBJECT, Kind.OPAQUE, Kind.PART
_PLAIN = dict, list, str, int, bool, float
_NATIVE = Kind.SIMULATOR, Kind.HANDLE
_NO_SCRIPT, _NO_DOCUMENT = Baseline(), nodes.document({}, has_paths=False)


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
        """Restore a key and the script's variables for now. Both are restored again later."""
        rehearsal = copy.copy(self.restorer)
        for progress in ("restored", "overruled", "filled", "begun", "memos"):
            setattr(rehearsal, progress, copy.copy(getattr(rehearsal, progress)))
        rehearsal.value(current, self.nodes.get(key, SKIP))
        rehearsal.finish()


class Restorer:
    """One restore of a tree. For a checkpoint, call `root` for each root, and then `finish`.

    Args:
        roots: The objects that the tree refers to by name. A `state_dict()` calls its owner "self".
        baseline: What the script made, among which the paths in a checkpoint are looked up.

    Attributes:
        restored: What each label stands for.
        overruled: The attributes of envs that the script built with other values than were saved.
        replayed: The ids of the envs that have played their episodes again.
        filled: The objects that have been changed in place, by id.
        begun: The labelled nodes that have been reached, by id.
        is_exact: Whether what turns out later not to be exact is an error, and not a warning.
        memos: For each pickle's label, what lists the objects inside it.
    """

    borrows, is_exact = False, True

    def __init__(
        self, tree: Any, roots: Mapping[str, object] = {}, baseline: Baseline = _NO_SCRIPT
    ) -> None:
        self.tree, self.roots, self.baseline = tree, roots, baseline
        self.document = tree if tag_of_node(tree) == "apart" else _NO_DOCUMENT
        self.restored: dict[Hashable, Any] = {}
        for name, root in roots.items():
            self.restored[name] = self.restored[name,] = root
        self.overruled: list[str] = []
        self.replayed: set[int] = set()
        self.filled: dict[int, object] = {}
        self.begun: dict[int, object] = {}
        self.memos: dict[Hashable, Callable[[], dict[int, object]]] = {}
        self._find_class = functools.cache(names.find_class)

    @functools.cached_property
    def labelled(self) -> dict[Hashable, State]:
        """The tree's nodes by label."""
        return nodes.labelled_nodes(self.tree)

    def root(self, name: str) -> None:
        """Restore one of the roots in place, since the script holds on to it."""
        root, node = self.roots[name], self.document["roots"][name]
        if tag_of_node(node) == "same":
            node = self.labelled.get(node["state"], SKIP)
        self.filled.pop(id(root), None)
        restored = self._labelled_value(root, node, is_own=True)
        if restored is not root and hasattr(type(root), "shape"):
            raise ValueError(f"it can't take the saved array, of shape {np.shape(restored)}")

    def finish(self) -> None:
        """Restore the closures and globals that changed, and the pickles that no root led to."""
        for first, node, *others in self.document["variables"]:
            path = next((path for path in (first, *others) if path[0] in self.roots), first)
            owner = self.baseline.originals.get(id(self._find(path[:-1])))
            variable = owner and owner.variables.get(path[-1])
            if owner and variable is None and isinstance(owner.value, type):  # The run added it.
                variable = Variable(owner.value, path[-1])
            if variable and not is_skip(node):
                old = variable.get()
                self._assign(variable, self.value(None if old is MISSING else old, node))
        for node in self.document["spare"]:
            if tag_of_node(node) and self._find(node.get("label")) is not MISSING:
                self.value(None, node)
        self._replace_stale()

    def _find(self, label: Hashable) -> Any:
        """The script's object at a label that is a path, or else `MISSING`."""
        if type(label) is not tuple or not label:
            return MISSING
        return functools.reduce(self.baseline.first, label[1:], self.roots.get(label[0], MISSING))

    def _assign(self, variable: Variable, value: object) -> None:
        if variable.get() is value:
            return
        if variable.name == "__self__":  # A method can't be given another object, so make it anew.
            path = self.baseline.originals[id(variable.holder)].path
            self.restored[path] = getattr(value, variable.holder.__name__)
        else:
            variable.set(value)

    def _replace_stale(self) -> None:
        """Where an object could not be changed in place, give those that hold it the new one."""
        for _ in range(2):  # The second round is for the methods that the first has made.
            pairs = ((self._find(label), value) for label, value in self.restored.items())
            new = {id(old): now for old, now in pairs if old is not now and old is not MISSING}
            if not new:
                return
            for followed in self.baseline.variables:
                if id(old := followed.variable.get()) in new:
                    self._assign(followed.variable, new[id(old)])
        for holder in (original.value for original in self.baseline.originals.values()):
            if isinstance(holder, defaultdict):
                holder.default_factory = new.get(id(old := holder.default_factory), old)
            if type(holder) in (list, dict):
                for key, old in [*values.items_of(holder)]:
                    if id(old) in new and values.kind_of(old) is Kind.CODE:
                        holder[key] = new[id(old)]  # type: ignore[index]
            elif values.kind_of(holder) in (Kind.OBJECT, Kind.PART):
                for name, old in values.attributes(holder).items():
                    if id(old) in new and values.kind_of(old) is Kind.CODE:
                        object.__setattr__(holder, name, new[id(old)])

    def remote(self, parts: Remote, saved: list[Any]) -> Remote:
        """Have the keepers in other processes restore their parts."""
        for overruled in parts.ask([("load", self._as_document(node)) for node in saved]):
            self.overruled += overruled
        return parts

    def _as_document(self, node: Any) -> State:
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
        return nodes.document({"part": node}, spare=trees[1:], has_paths=self.document["has paths"])

    def value(self, current: Any, node: Any) -> Any:
        """The value that `node` was captured from."""
        if type(node) in SCALARS:
            return node
        is_own = bool(tag_of_node(node)) and type(node.get("label")) is tuple
        # A path leads nowhere if the script has changed, or its lanes have moved to workers.
        if is_own and (found := self._find(node["label"])) is not MISSING:
            current = current if id(found) in self.filled else found
        return self._labelled_value(current, node, is_own)

    def _labelled_value(self, current: Any, node: Any, is_own: bool) -> Any:
        """Restore a node, unless a reference has led to it already."""
        if (label := node.get("label") if tag_of_node(node) else None) is not None:
            if id(node) in self.begun and label in self.restored:
                return self.restored[label]
            self.begun[id(node)] = node
        marks = node if label is not None else {}
        if tag_of_node(node) == "held":
            node, is_own = node["state"], is_own or node.get("in place", False)
        value = self._keep(label, self._build(current, node, label, is_own))
        if isinstance(value, dict) and marks:
            self.overruled += self.baseline.overruled(value, marks)
            dict.update(value, self.baseline.scripts_settings(value, marks))
        return value

    def _keep(self, label: Hashable, value: Any) -> Any:
        """Note what a label stands for, before its contents are restored: they may refer back."""
        if label is not None:
            self.restored[label] = value
        return value

    def _may_fill(self, value: object, is_own: bool) -> bool:
        """Whether `value` may be changed in place. Each object is changed only once.

        An object that the script made is changed only by the node that was captured from it.
        """
        is_scripts = self.document["has paths"] and value in self.baseline
        if not is_own and (is_scripts or id(value) in map(id, self.roots.values())):
            return False
        is_free = id(value) not in self.filled
        self.filled[id(value)] = value
        return is_free

    def _filled(self, current: Any, built: Any, is_own: bool) -> Any:
        """`current` with the contents of `built` if it can take them, or else `built`."""
        is_filled = is_own and self._may_fill(current, is_own) and fill(current, built)
        return current if is_filled else built

    def _build(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        """Restore one node, by its kind."""
        if (kind := tag_of_node(node)) is None:
            return self._untagged(current, node, label, is_own)
        if kind == "apart":
            inner = Restorer(node, {"part": current}, self.baseline)
            inner.overruled, inner.replayed = self.overruled, self.replayed
            inner.root("part")
            inner.finish()
            return current
        if "state" not in node:
            return current
        state = node["state"]
        match kind:
            case "part" | "foreign":
                return self._part(None if "like" in node else current, node, label, is_own)
            case "object":
                return self._object(current, node, label, is_own)
            case "dict" | "deque" | "set" | "subclass":
                return self._container(current, node, label, is_own)
            case "partial":
                return self._partial(current, state, label)
            case "same":
                return self._referred(current, state)
            case "pickle":
                return self._unpickled(current, state, label, is_own)
            case "inside":
                pickle, number = state
                self.value(None, pickle)
                return self.memos[pickle["state"]]()[number]
            case "copy":
                return copy.deepcopy(state)
            case "view":
                return overlaps.view_of(self.value(None, state[0]), *state[1:])
            case "computed":
                return networks.without_graph(self.value(None, state[0]), state[1], self.is_exact)
            case "weak":
                return (weakref.proxy if state[1] else weakref.ref)(self.value(None, state[0]))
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
                    current._np_random = restore(parts, state)[0]
                return current
            case "objects":
                array = np.fromiter(self._items(current, state[1]), object)
                return self._filled(current, array.reshape(state[0]), is_own)
            case _ if kind in standard.BUILDERS:
                return self._filled(current, standard.BUILDERS[kind](*restore(None, state)), is_own)
        reused = current if self._may_fill(current, is_own) else None
        return standard.generator_at(kind, state, reused)

    def _untagged(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        if isinstance(node, list | dict):
            return self._container(current, node, label, is_own)
        if isinstance(node, tuple):
            return tuple(self._items(current, node))
        if callable(node):  # A migration's own node, which no file can hold.
            return node(self, self._keep(label, current))
        if values.is_constant(node):
            is_same = values.is_constant(current) and nodes.equal(current, node)
            return current if is_same else node
        is_weight = values.is_tensor(current) and current.requires_grad
        if (is_own or is_weight) and self._may_fill(current, is_own) and fill(current, node):
            return current
        if values.is_tensor(node):
            return node.clone().to(current.device) if values.is_tensor(current) else node.clone()
        return node.copy() if isinstance(node, np.ndarray) and not self.borrows else node

    def _referred(self, current: Any, label: Hashable) -> Any:
        """What a label stands for. It is restored now, if it has not been yet."""
        if label in self.restored:
            return self.restored[label]
        if label in self.labelled or type(label) is not tuple:
            node = self.labelled.get(label, SKIP)
            return current if id(node) in self.begun else self.value(current, node)
        found = self._find(label)  # It is not stored, so it is the script's.
        if found is MISSING and current is None:
            raise UsageError(f"It refers to {'.'.join(map(str, label))}, which the script lacks.")
        if found is not current and values.kind_of(found) is Kind.CODE and values.is_command(found):
            raise UsageError(f"It would put {found!r} where the script did not, and is not signed.")
        return current if found is MISSING else found

    def _unpickled(self, current: Any, pickled: object, label: Hashable, is_own: bool) -> Any:
        if not isinstance(pickled, nodes.Pickled):
            raise TypeError("a pickle is expected")

        def resolve(node: State) -> Any:
            is_stored = tag_of_node(node) != "same" or node["state"] in self.labelled
            found = MISSING if is_stored else self._find(node["state"])
            return self.value(None, node) if found is MISSING else found

        self._keep(label if is_own else None, current)
        try:
            value, memo = pickling.load(pickled, resolve)
        except Exception as error:  # Unpickling runs the value's own code.
            raise UsageError(f"Its {pickled.name} can't be unpickled: {error}") from error
        self.memos[label] = functools.cache(memo.copy)
        return self._filled(current, value, is_own and type(current) is type(value))

    def _class_of(self, node: State, base: type, current: object) -> Any:
        name = migrations.class_name(node["class"], node.get("version", 1))
        if names.is_of_class(current, name) and isinstance(current, base):
            return type(current)
        return self._find_class(name, base)

    def _items(self, current: Any, items: Collection[object]) -> list[Any]:
        if SCALARS.issuperset(map(type, items)):
            return list(items)
        old = {} if isinstance(current, dict | set) else dict(values.items_of(current))
        return [self.value(old.get(index), node) for index, node in enumerate(items)]

    def _entries(self, current: Any, keys: Iterable[object], items: Iterable[Any]) -> State:
        old = current if isinstance(current, dict) else {}
        make = values.factory_of(old) or (lambda: None)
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
                self.attributes(built := _made_plainly(cls, self.value(current, node)), own)
                return built
        base = _MUTABLE.get(tag_of_node(node), type(node))
        body = node["state"] if tag_of_node(node) else node
        fits = isinstance(current, base) and cls in (None, type(current))
        if fits and (is_own or _has_only_grown(current, body)) and self._may_fill(current, is_own):
            target = current
        else:
            target = _made_plainly(cls or (type(current) if fits and base is dict else base))
            take_attributes(target, current if type(current) is type(target) else None)
            if base is deque:  # The script says how long it is, unless the run made it.
                is_scripts = fits and not self.document["has paths"]
                deque.__init__(target, (), current.maxlen if is_scripts else body[1])
        self._keep(label, target)
        if isinstance(target, defaultdict) and isinstance(factory, str):
            target.default_factory = FACTORIES[factory]
        elif isinstance(target, defaultdict):
            target.default_factory = self.value(values.factory_of(current), factory)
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
            if is_alike and values.kind_of(current) in _HAS_ATTRIBUTES:
                self.patch(self._keep(label, current), node["state"])
            return current
        items = node
        while tag_of_node(items) in ("subclass", "deque", "record"):
            items = items["state"] if items[TAG] == "record" else items["state"][0]
        gaps = [i for i, item in enumerate(items) if tag_of_node(item) in ("skip", "partial")]
        fills_gaps = isinstance(current, values.CONTAINERS) and max(gaps, default=-1) < len(current)
        if fills_gaps and isinstance(items, dict) == isinstance(current, dict):
            return self._build(current, node, label, is_own=True)
        return current

    def patch(self, owner: object, state: State) -> None:
        """Set attributes, but never clear one whose simulator the env's `reset` must clean up."""
        held, state = values.attributes(owner), dict(state)
        for key, node in state.items():
            if node is None or (type(node) is list and not node):
                if any(place.kind in _NATIVE for place in values.walk(held.get(key))):
                    state[key] = SKIP
        self.attributes(owner, state)

    def _object(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        cls = self._class_of(node, object, current)
        is_alike = type(current) is cls and values.kind_of(current) in _HAS_ATTRIBUTES
        is_changeable = is_alike and (is_own or not values.is_frozen(current))
        target = current
        if not (is_changeable and self._may_fill(current, is_own)):
            if not is_alike:
                _require_buildable(cls, Kind.OBJECT)
            target = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
            take_attributes(target, current if is_alike else None)
        self._keep(label, target)
        self.attributes(target, _checked(target, node["state"], node.get("version", 1)))
        return target

    def _part(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        """Restore an object that has a `state_dict`."""
        part, version = current, node.get("version", 1)
        if "class" in node:
            name = migrations.class_name(node["class"], version)
            is_alike = names.is_of_class(current, name) or (is_own and values.is_lazy(current))
            if not (is_alike and self._may_fill(current, is_own)):
                part = self._blank(name, current, self._find(node.get("like")))
        self._keep(label, part)
        if node[TAG] == "part":
            self.load(part, node["state"], version)
            return part
        for path, layer in node.get("other layers", {}).items():
            networks.replace_layer(part, path, self.value(None, layer))
        state = self.value(None, node["state"])
        if "layers" in node:
            networks.start_empty_buffers(part, state)
        part.load_state_dict(migrations.dated(type(part), state, version))
        if "layers" in node:
            self._beside_weights(part, node)
        # Its own `load_state_dict` has overwritten the script's settings too.
        _put_back(part, self.baseline.scripts_settings(part, node))
        return part

    def _blank(self, name: str, current: Any, model: object) -> Any:
        """A new object to load a part into, for one that the run itself had made.

        Args:
            model: The script's part that it was a snapshot of, if that is known.
        """
        others: list[Any] = [model, *self.baseline.parts_of_class(name), current]
        others += [*self.restored.values(), *self.filled.values()]
        for other in others:
            if hasattr(type(other), "_blank_copy") and names.is_of_class(other, name):
                if (blank := other._blank_copy()) is not None:
                    return blank
        if names.is_of_class(current, name):
            if not hasattr(type(current), "_state_to_save"):
                return copy.deepcopy(current)
            take_attributes(blank := object.__new__(type(current)), current)
            return blank
        cls = self._find_class(name, object)
        if not (has_own_state_dict(cls) or has_own_loading(cls)):
            return object.__new__(cls)
        whole = type(self.roots["self"]).__name__ if "self" in self.roots else "script"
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
        """Set an object's attributes. The settings that the run left alone are the script's."""
        cls: type = type(owner)
        settings = self.baseline.scripts_settings(owner, state)
        self.overruled += self.baseline.overruled(owner, state)
        current = values.attributes(owner)
        deleted = {names.attribute_for(cls, key) for key in state.get(nodes.DELETED, ())}
        for name in (current.keys() & deleted) | (current.keys() - state.get(nodes.ONLY, current)):
            object.__delattr__(owner, name)
        for key, node in state.items():
            name = names.attribute_for(cls, key)
            if name.startswith("__") or key.startswith(TAG) or is_skip(node) or key in settings:
                continue
            new = self.value(old := current.get(name), node)
            if hasattr(type(old), "_state_to_save") and type(new) in _PLAIN:
                if names.is_ours(cls) and names.is_ours(type(old)):
                    raise UsageError(f"The saved {cls.__name__}'s {key} is damaged.")
            if new is not old or (node is None and name not in current):
                object.__setattr__(owner, name, new)
        _put_back(owner, settings)
        if cls.__name__ == "PassiveEnvChecker":  # It fails on a step whose reset it has not seen.
            vars(owner).update(checked_reset=True, checked_step=True, checked_data_reuse=True)


def restore(current: object, tree: object) -> Any:
    """The value that `tree` was captured from, reusing `current` where identity matters."""
    return Restorer(tree).value(current, tree)


def _put_back(owner: Any, settings: State) -> None:
    cls: type = type(owner)
    for key, value in settings.items():
        if values.is_optimizer(owner):
            group, name = key.split(" ", 1)
            owner.param_groups[int(group)][name] = value
        else:
            object.__setattr__(owner, names.attribute_for(cls, key), value)


def _require_buildable(cls: type, kind: Kind) -> None:
    is_users = kind is Kind.OBJECT and not names.is_library(cls)
    if not ((is_users or values.kind_of_class(cls) is kind) and values.can_be_built(cls)):
        raise UsageError(f"It would make a {cls.__name__}, which only a signed pickle may.")


def _made_plainly(cls: Any, *contents: object) -> Any:
    """A container, number or string of `cls`, made without running any Python."""
    base = next(b for b in cls.__mro__ if isinstance(vars(b).get("__new__"), BuiltinFunctionType))
    return base.__new__(cls, *contents)


def _checked(part: object, state: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """`state`, migrated to this version. It raises unless the keys are the declared ones."""
    state = migrations.upgraded(type(part), state, version, values.attributes(part))
    names.require_keys(type(part), state)
    return state


def _has_only_grown(current: Any, saved: Any) -> bool:
    """Whether `saved` continues a list or dict, which the script may have passed in to fill."""
    if not isinstance(current, list):
        return isinstance(current, dict) and not current
    objects = Kind.OBJECT, Kind.PART, Kind.CODE
    return len(current) <= len(saved) and all(
        values.kind_of(old) in objects or values.is_same_setting(old, node)
        for old, node in zip(current, saved, strict=False)
    )

"""Going back to a captured state, in place wherever the object that it was taken from exists."""

from __future__ import annotations

import copy
import enum
import functools
import io
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist import migrations, names, nodes, pickling, standard, values
from rlcore._persist.baseline import Baseline, form_of, is_of_class
from rlcore._persist.capturing import FACTORIES, Capture, Remote, has_own_state_dict
from rlcore._persist.nodes import SKIP, TAG, State, is_skip, tag_of_node
from rlcore._persist.tracking import has_own_loading, is_command
from rlcore._persist.values import MISSING, SCALARS, Kind

_MUTABLE: dict[object, type] = {"dict": dict, "deque": deque, "set": set}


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
        self.restorer.borrows = True
        try:
            return self.take(key)
        finally:
            self.restorer.borrows = False

    def peek(self, key: str) -> Any:
        """The key's node as it is stored, or None. The key stays."""
        return nodes.bare(self.nodes.get(key))

    def split(self, *keys: str) -> Saved:
        """Remove these keys, to be taken from the result after the others."""
        return Saved(self.restorer, {key: self.nodes.pop(key, SKIP) for key in keys})

    def rehearse(self, key: str, current: object) -> None:
        """Restore a key, and the variables that it may read, so that both can be taken again."""
        rehearsal = self.restorer.fork()
        rehearsal.value(current, self.nodes.get(key, SKIP))
        rehearsal.variables()


class Restorer:
    """One restore of a tree.

    Args:
        baseline: What the script made. With one, only their own nodes change those objects.
        roots: The objects that the paths in the tree start from.

    Attributes:
        overruled: The attributes of envs that the script built with other values than were saved.
    """

    def __init__(
        self,
        tree: Any,
        baseline: Baseline | None = None,
        roots: Mapping[str, object] | None = None,
    ) -> None:
        self.tree, self.baseline, self.roots = tree, baseline or Baseline(), roots or {}
        self.knows_paths = baseline is not None and tree.get("has paths", True)
        self.borrows = self.is_whole = False
        self.overruled: list[str] = []
        self.restored: dict[Hashable, Any] = {}
        for name, root in self.roots.items():
            self.restored[name] = self.restored[name,] = root
        self._filled: dict[int, object] = {}
        self._begun: dict[int, object] = {}
        self._memos: dict[Hashable, Any] = {}
        self._class = functools.cache(names.find_class)

    def fork(self) -> Restorer:
        """A restorer that goes on from here, and of whose work this one knows nothing."""
        fork = copy.copy(self)
        fork.restored, fork._filled = dict(self.restored), dict(self._filled)
        fork._begun, fork._memos, fork.overruled = dict(self._begun), dict(self._memos), []
        return fork

    @functools.cached_property
    def _labelled(self) -> dict[Hashable, State]:
        return nodes.labelled_nodes(self.tree)

    def root(self, name: str) -> None:
        """Restore one of the roots itself, since the script holds on to it."""
        root, node = self.roots[name], self.tree["roots"][name]
        if tag_of_node(node) == "same":
            node = self._labelled.get(node["state"], SKIP)
        self._filled.pop(id(root), None)
        label = node.get("label") if tag_of_node(node) else None
        restored = self._labelled_value(root, node, label, is_own=True)
        if restored is not root and hasattr(root, "shape"):
            raise ValueError(f"it can't take the saved array, of shape {np.shape(restored)}")

    def variables(self) -> None:
        """Restore the closures and globals that changed, and what no root has led to."""
        if tag_of_node(self.tree) != "apart":
            return
        followed = {(id(f.place.holder), f.place.key): f.variable for f in self.baseline.variables}
        for path, node in self.tree.get("variables", ()):
            owner = self.baseline.find(path[:-1], self.roots)
            own = (
                v
                for v in values.variables_of(owner)
                if v.name == path[-1] and (v.key in self._variable_keys)
            )
            if (variable := followed.get((id(owner), path[-1])) or next(own, None)) is not None:
                old = variable.get()
                new = self.value(None if old is MISSING else old, node)
                if new is not old and not is_skip(node):
                    variable.set(new)
        for node in self.tree.get("spare", ()):
            if tag_of_node(node) and type(label := node.get("label")) is tuple:
                if (
                    id(node) not in self._begun
                    and self.baseline.find(label, self.roots) is not MISSING
                ):
                    self.value(None, node)
        self._rebind()

    @functools.cached_property
    def _variable_keys(self) -> set[Hashable]:
        return {followed.variable.key for followed in self.baseline.variables}

    def _rebind(self) -> None:
        """Where an object could not be changed in place, give its variables the new one."""
        paths = (label for label in self.restored if type(label) is tuple)
        new = {id(self.baseline.find(path, self.roots)): self.restored[path] for path in paths}
        for followed in self.baseline.variables:
            first = followed.place.value
            if first is not MISSING and followed.variable.get() is first:
                if new.get(id(first), first) is not first:
                    followed.variable.set(new[id(first)])

    def remote(self, parts: Remote, saved: list[Any]) -> Remote:
        """Have the keepers in other processes restore their parts."""
        for overruled in parts.ask([("load", self._sendable(node)) for node in saved]):
            self.overruled += overruled
        return parts

    def _sendable(self, node: Any) -> State:
        """`node`, with all that it refers to."""
        has_paths = {"has paths": self.knows_paths}
        if tag_of_node(node) == "apart":
            return has_paths | node  # type: ignore[no-any-return]
        needed: dict[Hashable, Any] = dict(nodes.labelled_nodes(node))
        spare = [node]
        for tree in spare:
            for label in [n["state"] for n in nodes.nodes_in(tree) if tag_of_node(n) == "same"]:
                is_root = type(label) is tuple and len(label) == 1
                if label not in needed and label in self._labelled and not is_root:
                    spare.append(self._labelled[label])
                    needed |= nodes.labelled_nodes(spare[-1])
        return {TAG: "apart", "roots": {"part": node}, "spare": spare[1:]} | has_paths

    def value(self, current: Any, node: Any) -> Any:
        """The value that `node` was captured from, reusing `current` where identity matters."""
        if type(node) in SCALARS:
            return node
        if (label := node.get("label") if tag_of_node(node) else None) is None:
            return self._labelled_value(current, node, None, is_own=False)
        if id(node) in self._begun and label in self.restored:  # A reference came to it first.
            return self.restored[label]
        if is_own := type(label) is tuple:
            found = self.baseline.find(label, self.roots)
            current = current if found is MISSING or id(found) in self._filled else found
        return self._labelled_value(current, node, label, is_own)

    def _labelled_value(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        """Restore a node. With `is_own`, `current` is the object that it was captured from."""
        if label is not None:
            self._begun[id(node)] = node
        if tag_of_node(node) == "held":
            node, is_own = node["state"], is_own or node.get("in place", False)
        kind = tag_of_node(node)
        if kind in ("part", "foreign"):
            value = self._part(current, node, label, is_own)
        elif kind == "object":
            value = self._object(current, node, label, is_own)
        elif kind == "partial":
            value = self._partial(current, node["state"], label)
        elif kind == "patch":
            value = self._patch(self._keep(label, current), node["state"])
        elif kind in _MUTABLE or kind == "subclass" or (not kind and isinstance(node, list | dict)):
            value = self._container(current, node, label, is_own)
        elif kind == "apart":
            value = self._apart(current, node)
        elif kind == "pickle":
            value = self._unpickled(current, node["state"], label, is_own)
        elif kind is None and is_own and self._claim(current) and fill(current, node):
            value = current
        elif kind is None:
            value = self._plain(current, node)
        else:
            value = self._tagged(current, node, is_own)
        return self._keep(label, value)

    def _apart(self, part: object, document: State) -> object:
        """Restore a part that was captured by itself, as one in a worker process is."""
        inner = Restorer(document, self.baseline, {"part": part})
        inner.knows_paths &= self.knows_paths
        inner.overruled = self.overruled
        inner.root("part")
        inner.variables()
        return part

    def _keep(self, label: Hashable, value: Any) -> Any:
        """Note what a label stands for. It comes before the contents, which may refer back."""
        if label is not None:
            self.restored[label] = value
        return value

    def _claim(self, value: object) -> bool:
        """Whether `value` is still free to be filled. Two names for it may have parted since."""
        is_free = id(value) not in self._filled
        self._filled[id(value)] = value
        return is_free

    def _may_fill(self, value: object, is_own: bool) -> bool:
        is_scripts = self.knows_paths and value in self.baseline
        is_root = any(value is root for root in self.roots.values())
        return (is_own or not (is_scripts or is_root)) and self._claim(value)

    def _plain(self, current: Any, node: Any) -> Any:
        if isinstance(node, tuple):
            return tuple(self._items(current, node))
        if isinstance(node, np.ndarray):
            if values.is_constant(node):
                is_same = values.is_constant(current) and nodes.fingerprint(
                    current
                ) == nodes.fingerprint(node)
                return current if is_same else node
            return node if self.borrows else node.copy()
        if not values.is_tensor(node):
            return node
        if not values.is_tensor(current):
            return node.clone()
        if current.requires_grad and self._may_fill(current, False) and fill(current, node):
            return current
        return node.clone().to(current.device)

    def _tagged(self, current: Any, node: State, is_own: bool) -> Any:
        kind, state = node[TAG], node.get("state", MISSING)
        if kind == "skip" or state is MISSING:
            return current
        match kind:
            case "same":
                return self._referred(current, state)
            case "inside":
                self.value(None, state[0])
                return self._memos[state[0]["state"]][state[1]]
            case "copy":
                return copy.deepcopy(state)
            case "view":
                shape, dtype, offset, strides = state[1:]
                if np.dtype(dtype).hasobject:
                    raise ValueError("an array of objects can't be a view")
                view = np.ndarray(shape, dtype, self.value(None, state[0]), offset, strides)
                is_same = is_own and isinstance(current, np.ndarray)
                return (
                    current
                    if is_same and current.__array_interface__ == view.__array_interface__
                    else view
                )
            case "enum":
                members = self._class_of(node, enum.Enum, current)
                return members[state] if isinstance(state, str) else members(state)
            case "record":
                return tuple.__new__(
                    self._class_of(node, tuple, current), self._items(current, state)
                )
            case "frozenset":
                return frozenset(self._items(None, state))
            case "space":
                if values.kind_of(current) is Kind.SPACE:
                    own = vars(current)
                    parts = [own.get("_np_random"), own.get("spaces")]
                    own["_np_random"] = Restorer(state).value(parts, state)[0]
                return current
            case "objects":
                built: Any = np.empty(len(items := self._items(current, state[1])), object)
                for index, item in enumerate(items):
                    built[index] = item
                built = built.reshape(state[0])
            case _ if kind in standard.BUILDERS:
                built = standard.BUILDERS[kind](*Restorer(state).value(None, state))
            case _:
                return standard.generator_at(
                    kind, state, current if self._may_fill(current, is_own) else None
                )
        return current if is_own and self._claim(current) and fill(current, built) else built

    def _referred(self, current: Any, label: Hashable) -> Any:
        """What a label stands for. It is restored now, if it has not been yet."""
        if label in self.restored:
            return self.restored[label]
        if (node := self._labelled.get(label)) is not None and id(node) not in self._begun:
            return self.value(current, node)
        if type(label) is not tuple:
            return current
        if (found := self.baseline.find(label, self.roots)) is MISSING:
            if current is None:
                raise UsageError(
                    f"It refers to {'.'.join(map(str, label))}, which the script lacks."
                )
            return current
        if is_command(found) and found is not current and values.kind_of(found) is Kind.CODE:
            raise UsageError(f"It would put {found!r} where the script did not, and is not signed.")
        return found

    def _unpickled(self, current: Any, pickled: object, label: Hashable, is_own: bool) -> Any:
        if not isinstance(pickled, nodes.Pickled):
            raise TypeError("a pickle is expected")

        def resolve(node: State) -> Any:
            path = node.get("state")
            if node[TAG] == "same" and type(path) is tuple and path not in self._labelled:
                if (found := self.baseline.find(path, self.roots)) is not MISSING:
                    return found
            return self.value(None, node)

        if is_own:
            self._keep(label, current)
        try:
            value, memo = pickling.load(pickled, resolve)
        except Exception as error:  # Unpickling runs the value's own code.
            raise UsageError(f"Its {pickled.name} can't be unpickled: {error}") from error
        self._memos[label] = _Memo(memo)
        if not is_own or type(current) is not type(value) or not self._claim(current):
            return value
        if values.kind_of(current) in (Kind.OBJECT, Kind.OPAQUE) and not values.hides_state(
            type(value)
        ):
            if not _refers_to_itself(value):
                for name in values.attributes(current):
                    object.__delattr__(current, name)
                _take_attributes(current, value)
                return current
        return current if fill(current, value) else value

    def _class_of(self, node: State, base: type, current: object = None) -> Any:
        name = migrations.class_name(node["class"], node.get("version", 1))
        if is_of_class(current, name) and isinstance(current, base):
            return type(current)
        return self._class(name, base)

    def _items(self, current: Any, items: Collection[object]) -> list[Any]:
        if SCALARS.issuperset(map(type, items)):
            return list(items)
        old = {} if isinstance(current, dict | set) else dict(values.items_of(current))
        return [self.value(old.get(index), node) for index, node in enumerate(items)]

    def _container(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        cls, own, factory = None, {}, SKIP
        if tag_of_node(node) == "subclass":
            cls, (node, own, factory) = self._class_of(node, object, current), node["state"]
            if type(current) is not cls and (
                hasattr(cls, "__del__") or values.kind_of_class(cls) is not Kind.CONTAINER
            ):
                raise UsageError(f"It would make a {cls.__name__}, which only a pickle may.")
            if is_skip(node):
                return current
            if not issubclass(cls, list | dict | set | deque):
                plain = self.value(current, node)
                self.attributes(built := type(plain).__new__(cls, plain), own)
                return built
        base = _MUTABLE.get(tag_of_node(node), type(node))
        body = node["state"] if tag_of_node(node) else node
        fits = isinstance(current, base) and cls in (None, type(current))
        if fits and (is_own or _may_have_grown(current, body)) and self._may_fill(current, is_own):
            target = current
        elif base is deque:
            # The script says how long it is, unless the run made it.
            limit = current.maxlen if fits and not self.knows_paths else body[1]
            deque.__init__(target := deque.__new__(cls or deque), (), limit)
        else:
            cls = cls or (type(current) if fits and base is dict else base)
            maker: Any = next(
                b for b in cls.__mro__ if names.is_library(b) and not names.is_ours(b)
            )
            target = maker.__new__(cls)
        self._keep(label, target)
        if target is not current and fits and type(target) is type(current):
            _take_attributes(target, current)
        if isinstance(target, defaultdict):
            old = getattr(current, "default_factory", None)
            target.default_factory = (
                FACTORIES[factory] if isinstance(factory, str) else self.value(old, factory)
            )
        if base is dict:
            pairs = (
                zip(self._items(None, body[0]), body[1], strict=True)
                if tag_of_node(node)
                else body.items()
            )
            fill(target, self._entries(current, pairs))
        else:
            items = self._items(current, body[0] if base is deque else body)
            fill(target, set(items) if base is set else items)
        if own:
            self.attributes(target, own)
        return target

    def _entries(self, current: Any, pairs: Iterable[tuple[object, object]]) -> dict[Any, Any]:
        old = current if isinstance(current, dict) else {}
        make = getattr(old, "default_factory", None)
        entries = {}
        for key, node in pairs:
            if type(node) in SCALARS:
                entries[key] = node
            elif key in old:
                entries[key] = self.value(old[key], node)
            elif not is_skip(node):
                is_shell = make is not None and isinstance(node, dict)
                entries[key] = self.value(make() if is_shell else None, node)  # type: ignore[misc]
        return entries

    def _partial(self, current: Any, node: Any, label: Hashable) -> Any:
        """Restore a value that lacks something, such as a simulator, into one that has it."""
        if tag_of_node(node) == "object":
            is_alike = is_of_class(current, node["class"])
            return self._patch(self._keep(label, current), node["state"]) if is_alike else current
        items = node
        while tag_of_node(items) in ("subclass", "deque", "record"):
            items = items["state"] if items[TAG] == "record" else items["state"][0]
        is_sequence = isinstance(items, list | tuple)
        gaps = [i for i, item in enumerate(items) if tag_of_node(item) in ("skip", "partial")]
        if not isinstance(current, values.CONTAINERS) or is_sequence == isinstance(current, dict):
            return current
        return (
            current
            if gaps and gaps[-1] >= len(current)
            else self._labelled_value(current, node, label, True)
        )

    def _patch(self, current: Any, state: dict[Any, Any]) -> Any:
        """Change only the listed parts of `current`, which holds more than was stored."""
        kind = values.kind_of(current)
        if kind is Kind.OBJECT:
            held = values.attributes(current)
            kept = (k for k, node in state.items() if _would_drop_a_simulator(held.get(k), node))
            self.attributes(current, state | dict.fromkeys(kept, SKIP))
        elif kind in (Kind.CONTAINER, Kind.CODE):
            held = dict(values.contents(values.Place(current)))
            for key, node in state.items():
                if key in held or isinstance(current, dict):
                    if not _would_drop_a_simulator(held.get(key), node):
                        new = self.value(held.get(key), node)
                        if new is held.get(key) and tag_of_node(node):
                            continue
                        if isinstance(current, dict) or (
                            isinstance(current, list | deque) and type(key) is int
                        ):
                            current[key] = new
        return current

    def _object(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        cls = self._class_of(node, object, current)
        is_alike = type(current) is cls and values.kind_of(current) in (
            Kind.OBJECT,
            Kind.OPAQUE,
            Kind.PART,
        )
        target = current
        if not (
            is_alike
            and (is_own or not values.is_frozen(current))
            and self._may_fill(current, is_own)
        ):
            is_plain = values.kind_of_class(cls) is Kind.OBJECT or not names.is_library(cls)
            if not (is_alike or (is_plain and values.can_be_built(cls))):
                raise UsageError(f"It would make a {cls.__name__}, which only a pickle may.")
            target = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
            _take_attributes(target, current if is_alike else None)
        self._keep(label, target)
        self.attributes(target, _checked(target, node["state"], node.get("version", 1)))
        return target

    def _part(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        target, was_whole = current, self.is_whole
        if "class" in node:
            name = migrations.class_name(node["class"], node.get("version", 1))
            is_alike = is_of_class(current, name)
            is_copied = self.knows_paths and not is_own and "like" in node
            if not (is_alike and not is_copied and self._may_fill(current, is_own)):
                target = self._blank(name, current, node.get("like", ()))
        self._keep(label, target)
        self.is_whole = getattr(target, "_restored_whole", was_whole)
        try:
            if node[TAG] == "part":
                self.load(target, node["state"], node.get("version", 1))
            else:
                self._load_own(target, node)
        finally:
            self.is_whole = was_whole
        return target

    def _blank(self, name: str, current: Any, like: tuple[Any, ...]) -> Any:
        """A new object to load a part into, for one that the run itself had made."""
        others: tuple[Any, ...] = (
            self.baseline.find(like, self.roots),
            current,
            *self.restored.values(),
            *self._filled.values(),
        )
        for other in (*others, *self.baseline.of_class(name)):
            if hasattr(type(other), "_blank_copy") and is_of_class(other, name):
                if (blank := other._blank_copy()) is not None:
                    return blank
        is_alike = is_of_class(current, name)
        if is_alike and not hasattr(current, "_state_to_save"):
            return copy.deepcopy(current)
        cls: Any = type(current) if is_alike else self._class(name, object)
        if not is_alike and (has_own_state_dict(cls) or has_own_loading(cls)):
            if values.kind_of(current) is Kind.PART:
                whole = (
                    type(self.restored["self"]).__name__ if "self" in self.restored else "script"
                )
                raise UsageError(
                    f"The saved state has a {cls.__name__} where this {whole} has a "
                    f"{type(current).__name__}. Load it into an object that is built the same way."
                )
            raise UsageError(
                f"The saved state holds a {cls.__name__} that does not exist yet. Create it in "
                "__init__ or pre_experiment."
            )
        _take_attributes(blank := object.__new__(cls), current if is_alike else None)
        return blank

    def load(self, part: Any, state: Mapping[str, Any], version: int) -> None:
        """Load a part's state, which was stored in that version of the formats."""
        if not has_own_state_dict(type(part)):
            part._load_state(Saved(self, _checked(part, state, version)))
        elif names.is_ours(type(part).state_dict):
            part.load_state_dict(_checked(part, state, version))
        else:  # Its keys are the user's affair.
            part.load_state_dict(state)

    def _load_own(self, part: Any, node: State) -> None:
        """Give a part what its own `state_dict` had returned."""
        state = self.value(None, node["state"])
        part.load_state_dict(migrations.dated(type(part), state, node.get("version", 1)))
        if values.is_optimizer(part) and not self.is_whole:
            for key, value in self._scripts_settings(part, node).items():
                index, name = key.split(" ", 1)
                part.param_groups[int(index)][name] = value
        elif not self.is_whole:
            self.attributes(part, {nodes.UNCHANGED: node.get(nodes.UNCHANGED, {})})
        if "layers" in node:
            layers = dict(part.named_modules())
            for path, state in node["layers"].items():
                if path in layers:
                    self.attributes(layers[path], state)
            for name, buffer in part.named_buffers():
                fill(buffer, nodes.bare(node["buffers"].get(name)))
            for name, weight in part.named_parameters():
                weight.requires_grad_(node["learns"].get(name, weight.requires_grad))

    def attributes(self, owner: object, state: Mapping[str, Any]) -> None:
        """Set an object's attributes, except the settings that come from the script."""
        cls: type = type(owner)
        current, saved = values.attributes(owner), dict(state)
        gone = {names.attribute_for(cls, key) for key in saved.pop(nodes.DELETED, ())}
        for name in (current.keys() & gone) | (current.keys() - saved.pop(nodes.ONLY, current)):
            object.__delattr__(owner, name)
        scripts = self._scripts_settings(owner, saved)
        for key, node in (saved | scripts).items():
            name = names.attribute_for(cls, key)
            if name.startswith("__") or key.startswith(TAG) or is_skip(node):
                continue
            old = current.get(name)
            new = node if key in scripts else self.value(old, node)
            if hasattr(old, "_state_to_save") and type(new) in (dict, list, str, int, bool, float):
                if names.is_ours(cls) and names.is_ours(type(old)):
                    raise UsageError(f"The saved {cls.__name__}'s {key} is damaged.")
            is_absent = name not in current and not (new is None and tag_of_node(node))
            if new is not old or is_absent:
                object.__setattr__(owner, name, new)

    def _scripts_settings(self, owner: object, saved: Mapping[str, Any]) -> State:
        """The script's values for the settings that the run left alone. An env keeps none."""
        if (original := self.baseline.originals.get(id(owner))) is None:
            return {}
        kept, built = {}, original.fingerprints or {}
        differing = [
            k for k, mark in saved.get(nodes.BUILT, {}).items() if built.get(k, mark) != mark
        ]
        for key, form in saved.get(nodes.UNCHANGED, {}).items():
            if (first := original.holds.get(key, MISSING)) is MISSING:
                continue
            if form is None and not self.is_whole:
                kept[key] = first
            elif (
                form is None
                and values.is_setting(first)
                and not nodes.equal(Capture().tree_of(first), saved.get(key))
            ):
                differing.append(key)
            elif form is not None and form != (
                now := (original.forms or {}).get(key) or form_of(first)
            ):
                raise UsageError(f"{_attribute(owner, key)} was {form}, and is now {now}.")
        is_library = names.is_library(type(owner))  # Its private attributes are not the script's.
        self.overruled += [
            _attribute(owner, k) for k in differing if not (is_library and k[0] == "_")
        ]
        return kept


class _Memo:
    """The objects in a pickle, by number. They are listed only if one is asked for."""

    def __init__(self, proxy: Any) -> None:
        self._list = functools.cache(proxy.copy)

    def __getitem__(self, number: int) -> object:
        return self._list()[number]


def _attribute(owner: object, key: str) -> str:
    return f"{type(owner).__name__}.{names.attribute_for(type(owner), key)}"


def _checked(part: object, state: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """`state` as this version has it, with just the keys that are declared."""
    cls = type(part)
    state = migrations.upgraded(cls, state, version, values.attributes(part))
    names.require_keys(cls, state)
    return state


def _may_have_grown(current: Any, saved: Any) -> bool:
    """A list or dict that has only grown is often one that the script passed in to have filled."""
    if not isinstance(current, list):
        return isinstance(current, dict) and not current

    def matches(item: object, node: object) -> bool:
        is_object = values.kind_of(item) in (Kind.OBJECT, Kind.PART, Kind.CODE)
        return is_object or (
            values.is_setting(item) and type(item) is type(node) and nodes.equal(item, node)
        )

    return len(current) <= len(saved) and all(map(matches, current, saved))


def _would_drop_a_simulator(current: object, node: object) -> bool:
    """An env may have held None or an empty list where it now holds what `reset` must clean up."""
    if node is not None and not (type(node) is list and not node):
        return False
    return any(place.kind in (Kind.SIMULATOR, Kind.HANDLE) for place in values.walk(current))


def _refers_to_itself(value: object) -> bool:
    """Whether its attributes lead back to it, so that another object can't take them over."""
    held = values.attributes(value)
    return any(
        place.value is value for place in values.walk(held, lambda at: at.value is not value)
    )


def _take_attributes(target: object, source: object) -> None:
    """Give `target` what `source` holds, such as the handles that no state has."""
    for name, value in values.attributes(source).items():
        object.__setattr__(target, name, value)


def fill(target: Any, restored: Any) -> bool:
    """Give a container or array the contents of `restored`, if it can take them."""
    sequences = list, deque, bytearray
    if isinstance(target, sequences) and isinstance(restored, sequences):
        base: Any = next(b for b in (list, deque, bytearray) if isinstance(target, b))
        base.clear(target)
        base.extend(target, restored)
    elif isinstance(target, dict | set) and isinstance(restored, dict | set):
        # A subclass's own methods may count, or need attributes that are not restored yet.
        base = next(b for b in type(target).__mro__ if b in (OrderedDict, dict, set))
        base.clear(target)
        if base is OrderedDict:
            for key, item in restored.items():  # type: ignore[union-attr]
                OrderedDict.__setitem__(target, key, item)  # type: ignore[index]
        else:
            base.update(target, restored)
    elif isinstance(target, io.StringIO | io.BytesIO) and type(restored) is type(target):
        target.__setstate__(restored.__getstate__())  # type: ignore[union-attr]
    elif isinstance(target, np.ndarray) or values.is_tensor(target):
        form = getattr(restored, "shape", None), getattr(restored, "dtype", None)
        if form != (target.shape, target.dtype):
            return False
        if values.is_tensor(target):
            target.detach().copy_(restored)
        elif isinstance(target, np.ndarray) and target.flags.writeable:
            target[...] = restored
        else:
            return False
    else:
        return False
    return True

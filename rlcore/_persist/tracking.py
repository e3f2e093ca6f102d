"""The capture for a checkpoint, which knows what the script made and what the run changed.

It differs from a plain capture in four ways. An object that the script made is labelled with its
path. Settings that the run left alone are marked. The variables of the script's code are stored
if they changed. And a value with no plain form is pickled, or else named as lost.
"""

from __future__ import annotations

import contextlib
import inspect
import pathlib
import types
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from rlcore._persist import capturing, names, networks, nodes, pickling, values
from rlcore._persist.baseline import Baseline, Path
from rlcore._persist.capturing import Capture, Scope, Visit, has_own_state_dict, visit_key
from rlcore._persist.nodes import SKIP, State, tagged
from rlcore._persist.values import MISSING, NEVER_STORED, Kind, Place, Variable, is_same_setting

_LONG = 1_000
"""A user's container with more records than this is pickled, which is many times quicker."""
_DEEP = 40
"""What is nested more deeply than this is pickled, so that a reader never runs out of stack."""
_LOST = SKIP | {"lost": True}
_USERS, _VARIABLE = Scope(is_users=True), Scope(is_users=True, is_variable=True)


class TrackedCapture(Capture):
    """One capture of a run's parts. The first one with a baseline fills that baseline.

    Args:
        keeps_all: Whether to copy arrays and to store what is unchanged too, so as to undo changes.
    """

    def __init__(self, baseline: Baseline, keeps_all: bool = False) -> None:
        super().__init__(borrows=not keeps_all)
        self.baseline, self.keeps_all = baseline, keeps_all
        self.is_first = not baseline.is_taken
        self._lost: list[str] = []
        self._moves = 0  # How many of the script's objects were found in another place.
        self._packages: set[str] = set()  # Those that the parts come from.
        self._known: dict[int, object] = dict(baseline.originals)
        self._pickles: dict[Hashable, State] = {}
        self._needed_pickles: dict[Hashable, State] = {}
        self._memos: dict[Hashable, pickling.Memo] = {}
        self._pickle_of: dict[int, Hashable] = {}  # The label of the pickle that holds an object.
        self._referred: list[object] = []  # The script's objects that only a pickle has led to.

    def document(self, roots: Mapping[str, object], wanted: Collection[str]) -> State:
        """The `wanted` roots, the variables that changed, and the pickles that these refer to."""
        places = []
        for name, root in roots.items():  # Each is stored by itself, even if another holds it.
            if (id(root), 0) not in self.visits:
                places.append(Place(root, name, scope=_USERS))
                self.visits[id(root), 0], self._known[id(root)] = Visit(root, (name,)), root
                if self.is_first:
                    self.baseline.record(places[-1])
        saved = {}
        for place in places:
            if place.key in wanted:
                del self.visits[id(place.value), 0]
                if self.is_first:
                    self._follow(place)
                saved[place.key] = self.of(place)
        self.baseline.follow_new_class_attributes()
        variables = [*self._variables(wanted)]
        # What the run moved into a pickled value is stored by itself, so that it stays one object.
        spare = [self.of(Place(v, type(v).__name__, scope=_USERS)) for v in self._referred]
        spare += self._needed_pickles.values()
        return nodes.document(saved, variables, spare, list(dict.fromkeys(self._lost)))

    def _variables(self, wanted: Collection[str]) -> Iterator[tuple[Any, ...]]:
        for followed in self.baseline.variables:  # The first capture adds to it on the way.
            if followed.path[0] not in wanted or (value := followed.variable.get()) is MISSING:
                continue
            place = Place(value, followed.variable.name, followed.owner, _VARIABLE)
            moves, lost = self._moves, len(self._lost)
            try:
                node = self.of(place)
            except Exception:  # A global may be anything, such as a proxy that raises when read.
                self._lost.append(place.full_name)
                node = _LOST
            if self.is_first:
                followed.fingerprint = nodes.fingerprint(node)
            is_same = moves == self._moves and nodes.fingerprint(node) == followed.fingerprint
            if self.keeps_all or not (self.is_first or is_same):
                yield followed.path, node, *self.baseline.other_paths(followed.path)
            else:
                del self._lost[lost:]

    def _note(self, place: Place) -> None:
        """Remember a value, and in the first capture also where the script put it."""
        self._known[id(place.value)] = place.value
        if self.is_first and self.baseline.record(place):
            self._follow(place)

    def _follow(self, place: Place) -> None:
        """Have the variables of a function, or of an object's class, captured after the roots."""
        value, cls = place.value, type(place.value)
        if place.kind is Kind.CODE or issubclass(cls, types.ModuleType):
            for variable in values.variables_of(value):
                self.baseline.follow(place, variable)
            if isinstance(value, type):
                self.baseline.classes.append(place)
            if cls is types.FunctionType:  # A pickled lambda may share these.
                self.baseline.record(Place(value.__globals__, "@globals", place))
                for index, cell in enumerate(value.__closure__ or ()):
                    self.baseline.record(Place(cell, f"@cell {index}", place))
        elif values.is_tensor(value):
            if values.is_lazy(value) or (place.scope.is_users and value.is_leaf):
                self.baseline.follow(place, Variable(value, "grad"))
        elif place.kind is not Kind.HANDLE:
            if place.kind is Kind.PART or values.is_foreign_env(cls):
                self._packages.add(names.package_of(cls))
            is_own = not names.is_released(cls) or names.package_of(cls) in self._packages
            if is_own and not names.is_library(cls):
                self._note(Place(cls, "@class", place))

    def entry(self, place: Place, key: str, value: object, **scope: Any) -> Any:
        if type(value) in values.SCALARS:
            return value
        match value:
            case capturing.ForResume(held):
                return self.child(place, key, held, **scope)
            case pathlib.PurePath():
                is_unchanged = is_same_setting(self.baseline.first(place.value, key), value)
                return SKIP if self.is_first or is_unchanged else self.child(place, key, value)
            case capturing.Remote(size, ask):
                documents = ask([("first" if self.is_first else "checkpoint",)] * size)
                self._lost += [name for document in documents for name in document["lost"]]
                return documents
            case capturing.Replayed(layers):
                self._note(Place(layers, key, place))
        return super().entry(place, key, value, **scope)

    def of(self, place: Place) -> Any:
        value = place.value
        if place.kind is Kind.VALUE:
            return super().of(place)
        if place.kind not in NEVER_STORED and not isinstance(value, tuple | frozenset):
            if value not in self.baseline and (inside := self._inside_a_pickle(value)):
                return inside
            self._moves += self._has_moved(place) and place.holder in self.baseline
        self._note(place)
        if self._is_better_pickled(place) and visit_key(place) not in self.visits:
            if (node := self._pickled(place)) is not None:
                return node
            if not self._can_be_stored_in_pieces(place):
                return self._unstorable(place)
        return super().of(place)

    def _data(self, place: Place) -> Any:
        node, value = super()._data(place), place.value
        if values.is_tensor(value) and not value.is_leaf:
            return tagged("computed", (node, place.name))
        if isinstance(value, dict) and place.scope.is_users and not place.scope.is_env:
            if len(value) <= _LONG and self.label_of(place) is not None:  # It may be a config.
                self._marks[id(node)] = self._marks_of_dict(place)
        return node

    def _marks_of_dict(self, place: Place) -> State:
        named = {key: held for key, held in place.value.items() if type(key) is str}
        visits = ((key, self.visits.get((id(held), 0))) for key, held in named.items())
        state = named | {k: v.node for k, v in visits if v} if place.scope.is_variable else {}
        marks = self.baseline.marks(place, named, state)
        if named and self.baseline.originals[id(place.value)].forms.keys() == place.value.keys():
            marks[nodes.SAME_KEYS] = True
        return marks

    def label_of(self, place: Place) -> Hashable:
        original = self.baseline.originals.get(id(place.value))
        return original.path if original is not None and not visit_key(place)[1] else None

    def _has_moved(self, place: Place) -> bool:
        """Whether the value is the script's, and stands where the script had not put it."""
        first = self.baseline.first(place.holder, place.key)
        return first is not place.value and not self.is_first and place.value in self.baseline

    def reads_as_dict(self, place: Place) -> bool:
        return not place.scope.is_users and super().reads_as_dict(place)

    def is_opaque(self, place: Place) -> bool:
        return place.kind is Kind.OPAQUE or super().is_opaque(place)

    def _is_better_pickled(self, place: Place) -> bool:
        """Whether a value with a plain form would be too slow that way, or could not be rebuilt."""
        value, kind, scope = place.value, place.kind, place.scope
        if kind is Kind.PART:
            return value not in self.baseline and self._needs_its_constructor(place)
        if not scope.is_users or kind in (*NEVER_STORED, Kind.OPAQUE, Kind.SIMULATOR):
            return False
        if (kind is Kind.CONTAINER and _is_long(value)) or place.depth > _DEEP:
            return True
        if self.label_of(place) is not None or scope.replay or scope.is_in_snapshot:
            return False
        if kind is Kind.OBJECT:
            held = values.attributes(value).values()
            has_handle = any(values.kind_of(v) is Kind.HANDLE and not _is_weak(v) for v in held)
            return has_handle or not values.can_be_built(type(value))
        if values.is_tensor(value):
            return value.requires_grad and value.is_leaf
        return kind is Kind.SPACE

    def _needs_its_constructor(self, place: Place) -> bool:
        """Whether a part that the run made can be neither built from its keys nor copied."""
        cls: Any = type(place.value)
        if place.scope.is_in_snapshot or self._model_for(place.value):
            return False
        if has_own_state_dict(cls):
            return place.scope.is_users or not names.is_ours(cls)
        has_more = not names.unsaved(cls).isdisjoint(values.attributes(place.value))
        is_users_env = cls._restored_whole and not names.is_library(type(place.holder))
        is_users = place.scope.is_users or is_users_env
        return is_users and (has_more or capturing.has_own_loading(cls))

    def _model_for(self, part: object) -> Path | None:
        """For a snapshot, the path of the script's policy that it will come back as a copy of."""
        if part in self.baseline or not getattr(type(part), "_comes_back_as_copy", False):
            return None
        alike = self.baseline.parts_of_class(names.class_name(type(part)))
        best = [other for other in alike if len(alike) > 1 and repr(other) == repr(part)] or alike
        return self.baseline.originals[id(best[0])].path if best else None

    def _can_be_stored_in_pieces(self, place: Place) -> bool:
        """Whether a value that pickle refused has a plain form that a resume could rebuild."""
        if place.depth > _DEEP or place.kind is Kind.SPACE:
            return False
        first = self.baseline.first(place.holder, place.key)
        return place.kind is Kind.CONTAINER or type(first) is type(place.value)

    def other(self, place: Place) -> Any:
        value, kind = place.value, place.kind
        if kind is Kind.OPAQUE:
            return self._pickled(place) or self._unstorable(place)
        is_weak_table = isinstance(value, values.WEAK_TABLES) and place.scope.is_env and bool(value)
        if kind not in NEVER_STORED or values.is_being_read(value) or is_weak_table:
            return self._unstorable(place)
        first = self.baseline.first(place.holder, place.key)
        # Methods and constants such as devices are made anew, and still are what they were.
        is_equal_code = kind is Kind.CODE and type(first) is type(value) and first == value
        if place.parent is None or first is value or is_equal_code:
            return self.gap()
        if place.scope.is_users and _is_weak(value):
            target, is_proxy = values.weak_target(value), type(value) is not weakref.ref
            return tagged("weak", (self.child(place, "@target", target), is_proxy))
        if value in self.baseline and not values.is_command(value):
            return tagged("same", self.baseline.originals[id(value)].path)
        is_held_by_ours = not place.scope.is_users or names.is_ours(type(place.holder))
        is_remade = is_held_by_ours and names.is_ours(getattr(value, "func", value))
        if kind is Kind.HANDLE or is_remade:
            return self.gap()
        return self._pickled(place) or self._unstorable(place)

    def _pickled(self, place: Place) -> State | None:
        """The node of a pickled value, or None if pickle refuses it."""
        value, known = place.value, [self._known, self._pickle_of]
        try:
            pickled, memo, refers = pickling.dump(value, place.name, known, self._stand_in)
        except Exception:  # Pickling runs the value's own code, which may raise anything.
            return None
        path = None if place.kind is Kind.CODE else self.label_of(place)
        visit = self.visits[visit_key(place)] = Visit(value, path)
        node, label = self.reference(visit), visit.label
        # A worker needs "refers" to be sent the nodes that the pickle refers to.
        self._pickles[label] = tagged("pickle", pickled) | {"label": label, "refers": refers}
        if not place.scope.author:
            self._memos[label] = memo
            self._pickle_of |= dict.fromkeys(memo, label)
        mark = nodes.fingerprint(pickled)
        is_scripts = path is not None and self._is_unchanged(value, mark)
        if not is_scripts or place.scope.is_env or self.keeps_all:
            self._needed_pickles[label] = self._pickles[label]
        elif place.parent is not None and not self._has_moved(place):
            return SKIP
        return node | {"mark": mark}

    def _is_unchanged(self, value: object, mark: Hashable) -> bool:
        if (original := self.baseline.originals.get(id(value))) is None:
            return False
        if self.is_first:
            original.mark = mark
        return original.mark == mark

    def _stand_in(self, value: object) -> State | None:
        """For a pickle, the node of an object that is stored elsewhere."""
        visit = self.visits.get((id(value), 0))
        is_hashed_by_content = type(value).__hash__ not in (None, object.__hash__)
        if isinstance(value, type) or (is_hashed_by_content and not values.is_tensor(value)):
            return None  # A pickle may need its hash before it has been restored.
        if (original := self.baseline.originals.get(id(value))) is None:
            return self._inside_a_pickle(value) if visit is None else self.reference(visit)
        is_scope = str(original.path[-1]).startswith(("@globals", "@cell"))
        if visit is None and not is_scope and values.kind_of(value) not in NEVER_STORED:
            self._referred.append(value)
        return tagged("same", original.path)

    def _inside_a_pickle(self, value: object) -> State | None:
        """The node of an object that an earlier pickle holds."""
        label = self._pickle_of.get(id(value))
        if label is None or (id(value), 0) in self.visits or isinstance(value, tuple | frozenset):
            return None
        if values.kind_of(value) in (Kind.VALUE, *NEVER_STORED):
            return None
        self._needed_pickles[label] = self._pickles[label]
        return tagged("inside", (tagged("same", label), self._memos[label][id(value)][0]))

    def _unstorable(self, place: Place) -> State:
        """Name a value as lost, unless it is as the script made it or a replay remakes it."""
        value, replay = place.value, place.scope.replay
        self.gap()
        if replay is not None and place.kind is not Kind.CODE:
            is_older = value in self.baseline or id(value) in replay.older
            if not (is_older and issubclass(type(value), Iterator)):
                return SKIP
        if not self._is_unchanged(value, position := _position(value, self.is_first)):
            self._lost.append(place.full_name)
            return _LOST
        if place.kind is Kind.SIMULATOR or (place.scope.is_env and position is None):
            self._lost.append(place.full_name)  # Nothing shows whether the run has changed it.
        return tagged("same", self.label_of(place)) if self._has_moved(place) else SKIP

    def part(self, place: Place) -> State:
        part = place.value
        cls: type = type(part)
        if model := self._model_for(part):
            place.scope = place.scope._replace(is_in_snapshot=True)
        node = super().part(place)
        if model:
            node["like"] = model
        if values.is_module(part):
            for name, tensor in (*part.named_parameters(), *part.named_buffers()):
                self._note_stored(Place(tensor, f"weight {name}", place))
            if part in self.baseline and (others := self._other_layers(place)):
                node["other layers"] = others
        elif values.is_optimizer(part):  # A group's arguments, such as "0 lr", are settings.
            groups = enumerate(part.param_groups)
            settings = {f"{i} {name}": v for i, group in groups for name, v in group.items()}
            node |= self.baseline.marks(place, settings, {})
            if part in self.baseline and not self._is_unchanged(part, len(part.param_groups)):
                self._lost.append(f"The parameter groups that the run added to {place.name}")
        elif not has_own_state_dict(cls):
            unsaved = {k: v for k, v in values.attributes(part).items() if k in names.unsaved(cls)}
            node["state"] |= self._assigned(place, unsaved)
        elif hasattr(cls, "_state_to_save"):
            if self.is_first:
                self._follow_callables(place)
            if _extends_our_state(node["state"]):
                live = {names.key_for(cls, k): v for k, v in values.attributes(part).items()}
                node |= self.baseline.marks(place, live, {})
        return node

    def _other_layers(self, place: Place) -> State:
        """By path, the layers that differ from the script's in more than their weights.

        None stands for one that has been removed.
        """
        now = dict(place.value.named_modules(remove_duplicate=False))
        first: Any = self.baseline.originals[id(place.value)].holds.setdefault("@layers", now)
        changed = [
            path for path in first | now if networks.layers_differ(first.get(path), now.get(path))
        ]
        outermost = (path for path in changed if path.rpartition(".")[0] not in changed)
        return {
            path: self.child(place, f"new layer {path}", now.get(path), is_users=True)
            for path in outermost
        }

    def _note_stored(self, place: Place) -> None:
        """Count a layer or weight as captured, since its module's `state_dict` holds it."""
        self._note(place)
        if (label := self.label_of(place)) is not None:
            self.visits.setdefault((id(place.value), 0), Visit(place.value, label))
            if not self._is_unchanged(place.value, networks.count_of_hooks(place.value)):
                self._lost.append(
                    f"The torch hooks that the run added to or took from {place.name}"
                )

    def layer(self, place: Place) -> State:
        self._note_stored(place)
        own, mode = values.layers_attributes(place.value), {"training": place.value.training}
        if names.is_library(type(place.value)):
            return self._assigned(place, own | mode)
        return self.keys(place, own) | self._assigned(place, mode)

    def _assigned(self, place: Place, unsaved: Mapping[str, object]) -> State:
        """Of attributes that are not usually stored, the public ones that the run has assigned."""
        owner, state = place.value, {}
        cls: type = type(owner)
        for name, value in unsaved.items():
            key = names.key_for(cls, name)
            if self.is_first:
                self.baseline.originals[id(owner)].holds[key] = value
                if callable(value) and not names.is_ours(type(value)):
                    self.baseline.follow(place, Variable(owner, name))
            elif name[0] != "_" and not is_same_setting(self.baseline.first(owner, key), value):
                is_function = callable(value) and owner in self.baseline
                if values.is_fixed(value) or (is_function and not names.is_ours(value)):
                    state[key] = self.child(place, key, value, is_users=True)
        return state

    def _follow_callables(self, place: Place) -> None:
        """A user's `state_dict` leaves out the functions that our parts beneath it were given."""

        def enters(at: Place) -> bool:
            is_ours = names.is_ours(type(at.value)) and not values.is_module(at.value)
            is_uncaptured = is_ours and at.value not in self.baseline
            return at.parent is None or is_uncaptured or type(at.value) is dict

        for found in values.walk(place.value, enters):
            is_users = callable(found.value) and not names.is_ours(type(found.value))
            if is_users and found.value not in self.baseline:
                name = "@" + ".".join(str(step.key) for step in [*found.trail()[:-1], found])
                self.baseline.follow(place, Variable({name: found.value}, name))

    def keys(self, place: Place, live: Mapping[str, object]) -> State:
        owner, state = place.value, super().keys(place, live)
        if self.label_of(place) is not None:
            return state | self.baseline.marks(place, live, state)
        is_ours = names.is_ours(type(owner)) or values.is_module(owner)
        return state if is_ours else state | {nodes.ONLY: list(values.attributes(owner))}


def _extends_our_state(node: Any) -> bool:
    """Whether this node, of what a user's `state_dict` returned, includes `super()`'s."""
    keys = node["state"][0] if nodes.tag_of_node(node) == "dict" else node
    return isinstance(keys, dict | list) and nodes.EXTENDED in keys


def _is_weak(value: object) -> bool:
    return values.weak_target(value) is not None


def _is_long(container: Any) -> bool:
    if not isinstance(container, values.CONTAINERS) or len(container) <= _LONG:
        return False
    classes = set(map(type, container.values() if isinstance(container, dict) else container))
    has_parts = any(values.kind_of_class(cls) in (Kind.PART, *NEVER_STORED) for cls in classes)
    return not has_parts and not classes <= values.SCALARS


def _position(value: object, is_first: bool) -> Hashable:
    """What shows how far a file or an iterator has been read. None for anything else."""
    if values.is_being_read(value):
        with contextlib.suppress(OSError):  # A pipe does not say, nor does a file in a for loop.
            return value.tell()
        return "unknown"
    if inspect.isgenerator(value) and not value.gi_suspended:
        return inspect.getgeneratorstate(value)
    # Nothing shows where another iterator stands, so it counts as having moved.
    return ("first" if is_first else "later") if issubclass(type(value), Iterator) else None

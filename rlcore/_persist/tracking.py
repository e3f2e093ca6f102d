"""The capture for a checkpoint, which knows what the script made and what the run changed.

It differs from a plain capture in four ways. An object that the script made is labelled with its
path. Settings that the run left alone are marked. The variables of the script's code are stored
if they changed. And a value with no plain form is pickled, or else named as lost.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from rlcore._persist import names, nodes, pickling, values
from rlcore._persist.baseline import (
    Baseline,
    FollowedVariable,
    Original,
)
from rlcore._persist.capturing import (
    Capture,
    ForResume,
    Remote,
    Scope,
    Visit,
    has_own_loading,
    has_own_state_dict,
    torchs_attributes,
    visit_key,
)
from rlcore._persist.nodes import SKIP, State, tagged
from rlcore._persist.values import MISSING, SCALARS, Kind, Place, Variable, is_same_setting

_LONG = 1_000
"""A user's container with more records than this is pickled, which is many times quicker."""
_DEEP = 40
"""What is nested more deeply than this is pickled, so that a reader never runs out of stack."""
_LOST = SKIP | {"lost": True}
_NOT_STORED = Kind.CODE, Kind.HANDLE


class TrackedCapture(Capture):
    """One capture of a run's parts. The first one with a baseline fills that baseline.

    Args:
        keeps_all: Whether to copy arrays and to store what is unchanged too, so as to undo changes.
    """

    def __init__(self, baseline: Baseline, keeps_all: bool = False) -> None:
        super().__init__(borrows=not keeps_all)
        self.baseline, self.keeps_all = baseline, keeps_all
        self.is_first = not baseline.is_taken
        self.lost: list[str] = []
        self._moves = 0
        self._packages: set[str] = set()  # Those that the parts come from.
        self._followed: dict[Hashable, tuple[Any, ...]] = {}
        self._known: dict[int, object] = dict(baseline.originals)
        self._pickles: dict[Hashable, State] = {}
        self._needed: dict[Hashable, None] = {}
        self._memos: dict[Hashable, pickling.Memo] = {}
        self._in_small_pickles: dict[int, Hashable] = {}
        self._large_pickles: list[Hashable] = []
        self._referred: list[object] = []

    def document(self, roots: Mapping[str, object], wanted: Collection[str]) -> State:
        """The `wanted` roots, the variables that changed, and the pickles that these refer to."""
        places: dict[str, Place] = {}
        for name, root in roots.items():
            if (id(root), 0) not in self.visits:
                place = places[name] = self.start(root, name)
                place.scope = Scope(is_users=True)
                self.visits[id(root), 0], self._known[id(root)] = Visit(root, (name,)), root
                if self.is_first:
                    self.baseline.record(place)
        saved = {}
        for name, place in places.items():
            if name in wanted:
                del self.visits[id(place.value), 0]
                if self.is_first:
                    self._follow(place)
                saved[name] = self.of(place)
        variables = [*self._variables(wanted)]
        # What the run moved into a pickled value is stored by itself, so that it stays one object.
        spare = [self.of(self._alone(value)) for value in self._referred]
        spare += [self._pickles[label] for label in self._needed]
        return nodes.document(saved, variables, spare, list(dict.fromkeys(self.lost)))

    def _alone(self, value: object) -> Place:
        place = self.start(value, type(value).__name__)
        place.scope = Scope(is_users=True)
        return place

    def _variables(self, wanted: Collection[str]) -> Iterator[tuple[Any, ...]]:
        for followed in self.baseline.variables:  # The first capture adds to it on the way.
            value, first = followed.variable.get(), followed.place
            if followed.path[0] not in wanted or value is MISSING:
                continue
            place = Place(value, first.key, first.parent)
            place.scope = Scope(is_users=True)
            moves, lost = self._moves, len(self.lost)
            try:
                node = self.of(place)
            except Exception:  # A global may be anything, such as a proxy that raises when read.
                self.lost.append(place.full_name)
                node = _LOST
            if self.is_first:
                followed.fingerprint = nodes.fingerprint(node)
            is_same = moves == self._moves and nodes.fingerprint(node) == followed.fingerprint
            if self.keeps_all or not (self.is_first or is_same):
                yield followed.path, node, *self.baseline.other_paths(followed.path)
            else:
                del self.lost[lost:]

    def note(self, place: Place) -> None:
        self._known[id(place.value)] = place.value
        if self.is_first and self.baseline.record(place):
            self._follow(place)

    def _follow(self, place: Place) -> None:
        """Have the variables of a function, or of an object's class, captured after the roots."""
        value = place.value
        if place.kind not in _NOT_STORED:
            cls = type(value)
            if place.kind is Kind.PART or values.is_foreign_env(cls):
                self._packages.add(names.package_of(cls))
            is_own = not names.is_released(cls) or names.package_of(cls) in self._packages
            if is_own and not names.is_library(cls):
                self.note(Place(cls, "@class", place))
        elif place.kind is Kind.CODE or isinstance(value, types.ModuleType):
            for variable in values.variables_of(value):
                self._follow_variable(place, variable)
            if isinstance(value, types.FunctionType):  # A pickled lambda may share these.
                self.baseline.record(Place(value.__globals__, "@globals", place))
                for index, cell in enumerate(value.__closure__ or ()):
                    self.baseline.record(Place(cell, f"@cell {index}", place))

    def _follow_variable(self, owner: Place, variable: Variable) -> None:
        original = self.baseline.originals[id(owner.value)]
        first = original.holds[variable.name] = variable.get()
        self.baseline.variable_of[id(owner.value), variable.name] = variable
        path = *original.path, variable.name
        if variable.key in self._followed:
            self.baseline.note_alias(self._followed[variable.key], path)
        else:
            self._followed[variable.key], place = path, Place(first, variable.name, owner)
            self.baseline.variables.append(FollowedVariable(variable, place, path))

    def of(self, place: Place) -> Any:
        if place.kind is Kind.VALUE:
            return super().of(place)
        value = place.value
        if place.kind not in _NOT_STORED and not isinstance(value, tuple | frozenset):
            if value not in self.baseline and (inside := self._inside_a_pickle(value)):
                return inside
            self._moves += self._has_moved(place) and place.holder in self.baseline
        self.note(place)
        if self._is_better_pickled(place) and visit_key(place) not in self.visits:
            if (node := self._pickled(place)) is not None:
                return node
            if place.kind is Kind.SPACE or not self._has_plain_form(place):
                return self._unstorable(place)
        return super().of(place)

    def label_of(self, place: Place) -> Hashable:
        original = self.baseline.originals.get(id(place.value))
        return original.path if original is not None and not visit_key(place)[1] else None

    def _has_moved(self, place: Place) -> bool:
        """Whether the value is the script's, and stands where the script had not put it."""
        first = self.baseline.first(place.holder, place.key)
        return not self.is_first and place.value in self.baseline and first is not place.value

    def reads_as_dict(self, place: Place) -> bool:
        return not place.scope.is_users and super().reads_as_dict(place)

    def is_opaque(self, place: Place) -> bool:
        return place.kind is Kind.OPAQUE or super().is_opaque(place)

    def _is_better_pickled(self, place: Place) -> bool:
        """Whether a value with a plain form would be too slow that way, or could not be rebuilt."""
        value, kind, scope = place.value, place.kind, place.scope
        is_new = self.label_of(place) is None
        if kind is Kind.PART:
            return is_new and self._needs_its_constructor(place)
        if not scope.is_users or kind in (*_NOT_STORED, Kind.OPAQUE, Kind.SIMULATOR):
            return False
        if (kind is Kind.CONTAINER and _is_long(value)) or place.depth > _DEEP:
            return True
        if not is_new or scope.replay or scope.is_in_snapshot:
            return False
        if kind is Kind.OBJECT:
            held = values.attributes(value).values()
            has_handle = any(values.kind_of(v) is Kind.HANDLE for v in held)
            return has_handle or not values.can_be_built(type(value))
        if values.is_tensor(value):
            return value.requires_grad and value.is_leaf
        return kind is Kind.SPACE

    def _needs_its_constructor(self, place: Place) -> bool:
        """Whether a part that the run made can be neither built from its keys nor copied."""
        cls: type = type(place.value)
        if place.scope.is_in_snapshot or self._model_for(place.value) is not None:
            return False
        if has_own_state_dict(cls):
            return place.scope.is_users or not names.is_ours(cls)
        has_more = any(name in names.unsaved(cls) for name in values.attributes(place.value))
        return place.scope.is_users and (has_more or has_own_loading(cls))

    def _model_for(self, part: object) -> Original | None:
        """The script's policy that a snapshot will come back as a copy of."""
        if not getattr(part, "_comes_back_as_copy", False):
            return None
        alike = list(self.baseline.of_class(names.class_name(type(part))))
        best = [other for other in alike if len(alike) > 1 and repr(other) == repr(part)] or alike
        return self.baseline.originals[id(best[0])] if best else None

    def _has_plain_form(self, place: Place) -> bool:
        """Whether what pickle refused can be stored piece by piece."""
        if place.depth > _DEEP:
            return False
        first = self.baseline.first(place.holder, place.key)
        return place.kind is Kind.CONTAINER or type(first) is type(place.value)

    def other(self, place: Place) -> Any:
        value, kind = place.value, place.kind
        if kind is Kind.OPAQUE:
            return self._pickled(place) or self._unstorable(place)
        if kind not in _NOT_STORED or values.is_being_read(value):
            return self._unstorable(place)
        first = self.baseline.first(place.holder, place.key)
        if (
            place.parent is None
            or first is value
            or (type(first) is type(value) and _is_equal_code(first, value))
        ):
            return self.gap()
        if value in self.baseline and not values.is_command(value):
            return tagged("same", self.baseline.originals[id(value)].path)
        is_held_by_ours = not place.scope.is_users or names.is_ours(type(place.holder))
        is_remade = is_held_by_ours and names.is_ours(getattr(value, "func", value))
        if kind is Kind.HANDLE or is_remade:
            return self.gap()
        return self._pickled(place) or self._unstorable(place)

    def _pickled(self, place: Place) -> State | None:
        """The node of a pickled value, or None if pickle refuses it."""
        value, large = place.value, map(self._memos.__getitem__, self._large_pickles)
        known: list[Mapping[int, Any]] = [self._known, self._in_small_pickles, *large]
        refers: dict[int, State | None] = {}

        def refer(held: object) -> State | None:
            return refers.get(id(held)) or refers.setdefault(id(held), self._stand_in(held))

        try:
            pickled, memo = pickling.dump(value, place.name, known, refer)
        except Exception:  # Pickling runs the value's own code, which may raise anything.
            return None
        label = None if place.kind is Kind.CODE else self.label_of(place)
        visit = self.visits[visit_key(place)] = Visit(value, label)
        node = self.reference(visit)
        self._pickles[visit.label] = tagged("pickle", pickled) | {"label": visit.label}
        self._pickles[visit.label]["refers"] = [*filter(None, refers.values())]  # For workers.
        if not place.scope.author:
            self._memos[visit.label] = memo
            if len(memo) > _LONG:
                self._large_pickles.append(visit.label)
            else:
                self._in_small_pickles |= dict.fromkeys(memo, visit.label)
        mark = nodes.fingerprint(pickled)
        if (
            label is None
            or not self._is_unchanged(value, mark)
            or place.scope.is_whole
            or self.keeps_all
        ):
            self._needed[visit.label] = None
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
        original = self.baseline.originals.get(id(value))
        is_fixed_by_content = type(value).__hash__ not in (None, object.__hash__)
        if isinstance(value, type) or (is_fixed_by_content and not values.is_tensor(value)):
            return None  # A pickle may need its hash before it has been restored.
        if original is None:
            return self._inside_a_pickle(value) if visit is None else self.reference(visit)
        is_scope = str(original.path[-1]).startswith(("@globals", "@cell"))
        if visit is None and not is_scope and values.kind_of(value) not in _NOT_STORED:
            self._referred.append(value)
        return tagged("same", original.path)

    def _inside_a_pickle(self, value: object) -> State | None:
        """The node of an object that an earlier pickle holds."""
        large = (label for label in self._large_pickles if id(value) in self._memos[label])
        label = self._in_small_pickles.get(id(value)) or next(large, None)
        if label is None or (id(value), 0) in self.visits or isinstance(value, tuple | frozenset):
            return None
        if values.kind_of(value) in (Kind.VALUE, *_NOT_STORED):
            return None
        self._needed[label] = None
        return tagged("inside", (tagged("same", label), self._memos[label][id(value)][0]))

    def _unstorable(self, place: Place) -> State:
        """Name a value as lost, unless it is as the script made it or a replay remakes it."""
        value, replay = place.value, place.scope.replay
        self.gap()
        if replay is not None and place.kind is not Kind.CODE:
            is_older = value in self.baseline or id(value) in replay.older
            if not (is_older and issubclass(type(value), Iterator)):
                return SKIP
        if not self._is_unchanged(value, _position(value, self.is_first)):
            self.lost.append(place.full_name)
            return _LOST
        if place.kind is Kind.SIMULATOR or (place.scope.is_whole and _position(value) is None):
            self.lost.append(place.full_name)  # Nothing shows whether the run has changed it.
        return tagged("same", self.label_of(place)) if self._has_moved(place) else SKIP

    def for_resume(self, place: Place, key: str, value: object, **scope: Any) -> Any:
        if isinstance(value, ForResume):
            return self.child(place, key, value.value, **scope)
        is_unchanged = is_same_setting(self.baseline.first(place.value, key), value)
        return SKIP if self.is_first or is_unchanged else self.child(place, key, value)

    def remote(self, parts: Remote) -> list[Any]:
        documents = parts.ask([("first" if self.is_first else "checkpoint",)] * parts.size)
        self.lost += [name for document in documents for name in document["lost"]]
        return documents

    def part(self, place: Place) -> State:
        part = place.value
        cls: type = type(part)
        model = None if part in self.baseline else self._model_for(part)
        if model is not None:
            place.scope = place.scope._replace(is_in_snapshot=True)
        node = super().part(place)
        if model is not None:
            node["like"] = model.path
        if values.is_module(part):
            for name, tensor in (*part.named_parameters(), *part.named_buffers()):
                self._note_stored(Place(tensor, f"weight {name}", place))
        elif values.is_optimizer(part):
            node |= self.baseline.marks(part, _group_settings(part), {}, is_whole=False)
        elif not has_own_state_dict(cls):
            unsaved = {k: v for k, v in values.attributes(part).items() if k in names.unsaved(cls)}
            node["state"] |= self._assigned(place, unsaved)
        elif hasattr(cls, "_state_to_save"):
            self._follow_callables(place, part)
            if nodes.EXTENDED in _keys_in(node["state"]):
                node |= self.baseline.marks(part, _by_key(part), {}, is_whole=False)
        return node

    def _note_stored(self, place: Place) -> None:
        """Count a layer or weight as captured, since its module's `state_dict` holds it."""
        self.note(place)
        if (label := self.label_of(place)) is not None:
            self.visits.setdefault((id(place.value), 0), Visit(place.value, label))

    def layer(self, place: Place) -> State:
        self._note_stored(place)
        own = {k: v for k, v in vars(place.value).items() if k not in torchs_attributes()}
        mode = {"training": place.value.training}
        if names.is_library(type(place.value)):
            return self._assigned(place, own | mode)
        return self.keys(place, own) | self._assigned(place, mode)

    def _assigned(self, place: Place, usually_scripts: Mapping[str, object]) -> State:
        """Of the attributes that the script sets, those public ones that the run has assigned."""
        owner, state = place.value, {}
        cls: type = type(owner)
        for name, value in usually_scripts.items():
            key = names.key_for(cls, name)
            if self.is_first:
                self.baseline.originals[id(owner)].holds[key] = value
                if callable(value) and not names.is_ours(type(value)):
                    self._follow_variable(place, Variable(owner, name))
            elif name[0] != "_" and not is_same_setting(self.baseline.first(owner, key), value):
                is_function = callable(value) and owner in self.baseline
                if values.is_fixed(value) or (is_function and not names.is_ours(value)):
                    state[key] = self.child(place, key, value, is_users=True)
        return state

    def _follow_callables(self, place: Place, part: object) -> None:
        """A user's `state_dict` leaves out the functions that our parts beneath it were given."""
        if not self.is_first:
            return

        def enters(at: Place) -> bool:
            is_ours = names.is_ours(type(at.value)) and not values.is_module(at.value)
            return (
                at.value is part
                or (at.value not in self.baseline and is_ours)
                or type(at.value) is dict
            )

        for found in values.walk(part, enters):
            if found.value is not part and callable(found.value) and not enters(found):
                if not names.is_ours(type(found.value)) and found.value not in self.baseline:
                    name = "@" + ".".join(str(step.key) for step in [*found.trail()[:-1], found])
                    self._follow_variable(place, Variable({name: found.value}, name))

    def keys(self, place: Place, live: Mapping[str, object]) -> State:
        owner, state = place.value, super().keys(place, live)
        if self.label_of(place) is not None:
            return state | self.baseline.marks(owner, live, state, place.scope.is_whole)
        is_ours = names.is_ours(type(owner)) or values.is_module(owner)
        return state if is_ours else state | {nodes.ONLY: list(values.attributes(owner))}


def _group_settings(optimizer: Any) -> State:
    """The arguments of an optimiser's groups, such as "0 lr", which are settings like any other."""
    groups = enumerate(optimizer.param_groups)
    return {f"{index} {name}": value for index, group in groups for name, value in group.items()}


def _is_equal_code(a: Any, b: Any) -> bool:
    """Methods and constants such as devices are made anew, and still are what they were."""
    return values.kind_of(a) is Kind.CODE and bool(a == b)


def _by_key(part: object) -> State:
    cls: type = type(part)
    return {names.key_for(cls, name): value for name, value in values.attributes(part).items()}


def _keys_in(node: Any) -> Collection[object]:
    keys = node["state"][0] if nodes.tag_of_node(node) == "dict" else node
    return keys if isinstance(keys, dict | list) else ()


def _is_long(container: Any) -> bool:
    if not isinstance(container, values.CONTAINERS) or len(container) <= _LONG:
        return False
    classes = set(map(type, container.values() if isinstance(container, dict) else container))
    has_parts = any(values.kind_of_class(cls) in (Kind.PART, *_NOT_STORED) for cls in classes)
    return not has_parts and not classes <= SCALARS


def _position(value: object, is_first: bool = False) -> Hashable:
    """What shows how far a file or an iterator has been read. None for anything else."""
    if values.is_being_read(value):
        with contextlib.suppress(OSError):  # A pipe does not say, nor does a file in a for loop.
            return value.tell()
        return "unknown"
    if inspect.isgenerator(value) and not value.gi_suspended:
        return inspect.getgeneratorstate(value)
    # Nothing shows where another iterator stands, so it counts as having moved.
    return ("first" if is_first else "later") if issubclass(type(value), Iterator) else None

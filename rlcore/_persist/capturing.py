"""Taking an object's state as a tree of plain data, as `state_dict()` and agent files hold it."""

from __future__ import annotations

import copy
import dataclasses
import enum
import itertools
import pathlib
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlcore._persist import names, nodes, overlaps, standard, values
from rlcore._persist.migrations import VERSION
from rlcore._persist.nodes import SKIP, TAG, State, is_skip, tagged
from rlcore._persist.values import SCALARS, Kind, Place

FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, deque)}
"""The defaults that a defaultdict is stored with by name."""
NOT_AN_ENVS_STATE = {"render_mode", "metadata", "mujoco_renderer"}
"""How another library's env is shown or was built, which is for the script to say."""
NOT_AN_ENVS_STATE |= {"_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
_MANY_ROWS = 256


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


class Replayed(NamedTuple):
    """The layers of an env whose episode is played again, which remakes what can't be stored.

    Attributes:
        older: The ids of the iterators from before this episode, which no replay remakes.
    """

    layers: list[Any]
    older: Collection[int] = ()


class Scope(NamedTuple):
    """What is true of a place and of everything beneath it.

    Attributes:
        is_users: It lies under an attribute that no class of ours declares.
        is_env: It belongs to an env, so that even its unchanged values are restored.
        is_variable: It lies in a closure or a global, and in no part that these hold.
        is_in_snapshot: It belongs to a part that will come back as a copy of another.
        replay: The replay that will remake what can't be stored of it.
        author: The id of the object whose own `state_dict` returned it, or 0.
    """

    is_users: bool = False
    is_env: bool = False
    is_variable: bool = False
    is_in_snapshot: bool = False
    replay: Replayed | None = None
    author: int = 0


@dataclasses.dataclass(slots=True)
class Visit:
    """An object that has been captured, or is being captured."""

    value: object
    label: Hashable = None
    node: object = None
    has_gaps: bool = False


def has_own_state_dict(cls: type) -> bool:
    """Whether `cls` is not a `Stateful`, or overrides one of its two public methods."""
    owners = [b for b in cls.__mro__ if "state_dict" in vars(b) or "load_state_dict" in vars(b)]
    return len(owners) > 1 or not hasattr(cls, "_state_to_save")


def has_own_loading(cls: type) -> bool:
    """Whether a `Stateful` does more to load its state than to set its attributes."""
    return sum("_load_state" in vars(base) for base in cls.__mro__) > 1


class Capture:
    """One capture. What has no plain form is deep-copied, and functions are left out.

    Args:
        borrows: Whether arrays go into the tree without being copied.
        carries: Says which functions, spaces and paths go into the tree as they are.
        leave_out: The attributes to skip, by the id of their owner.
    """

    def __init__(
        self,
        borrows: bool = False,
        carries: Callable[[Place], bool] = lambda _: False,
        leave_out: Mapping[int, Collection[str]] = {},
    ) -> None:
        self.borrows, self.carries, self.leave_out = borrows, carries, leave_out
        self.visits: dict[tuple[int, int], Visit] = {}
        self._labels = itertools.count(1)
        self._arrays: list[object] = []  # Those that may be views of each other.
        self._marks: dict[int, State] = {}  # What to add to some labelled nodes, by their ids.
        self._gaps = 0

    def tree_of(self, value: object) -> Any:
        """The state tree of `value`."""
        return self.finish(self.entry(Place(None, scope=Scope()), "", value))

    def state_of(self, part: Any) -> State:
        """The state of a `Stateful`, by key."""
        self.visits[id(part), 0] = Visit(part, "self")
        state: State = self.finish(self.keys(Place(part, scope=Scope()), part._state_to_save()))
        return state

    def finish(self, tree: Any) -> Any:
        """`tree` with its labels. Only now is it known which values are held twice."""
        views = {}
        for view, whole in overlaps.views_among(self._arrays):
            base = self.reference(self.visits[id(whole), 0])
            node = tagged("view", (base, *overlaps.layout_in(whole, view)))
            views[id(self.visits[id(view), 0].node)] = node
        visits = (v for v in self.visits.values() if v.label is not None and v.node is not None)
        labels = {id(visit.node): visit.label for visit in visits if not is_skip(visit.node)}

        def labelled(old: object, new: Any) -> Any:
            new = views.get(id(old), new)
            if (label := labels.get(id(old))) is None:
                return new
            new = new if nodes.tag_of_node(new) else tagged("held", new)
            return new | {"label": label} | self._marks.get(id(old), {})

        return nodes.rewritten(tree, labelled) if labels else tree

    def reference(self, visit: Visit) -> State:
        """The node that stands for an object that is stored elsewhere."""
        self._gaps += visit.has_gaps
        if is_skip(visit.node):
            return SKIP
        if visit.label is None:
            visit.label = next(self._labels)
        return tagged("same", visit.label)

    def keys(self, place: Place, live: Mapping[str, object]) -> State:
        """The state of the object at `place`, given its live values by key."""
        declared, state = names.keys_of(type(place.value)), {}  # type: ignore[arg-type]
        for key, value in live.items():
            if not key.startswith("__"):
                node = self.entry(place, key, value, is_users=key not in declared.all)
                if node is not SKIP:
                    state[key] = node
        absent = declared.all - declared.optional - state.keys()
        return state | dict.fromkeys(sorted(absent), SKIP)

    def entry(self, place: Place, key: str, value: object, **scope: Any) -> Any:
        """The node of one value of `_state_to_save`, or of one attribute."""
        if isinstance(value, Replayed):
            listed = Place(value.layers, key, place)
            return [self.child(listed, i, o, replay=value) for i, o in enumerate(value.layers)]
        if isinstance(value, Remote):
            return value.ask([("state",)] * value.size)
        if isinstance(value, ForResume | pathlib.PurePath) and not self.carries(Place(value)):
            return SKIP  # Where files lie is for the script to say.
        return self.child(place, key, value, **scope)

    def child(self, parent: Place, key: object, value: Any, **scope: Any) -> Any:
        """The node of something that the value at `parent` holds."""
        cls = type(value)
        if cls in SCALARS or (cls is tuple and SCALARS.issuperset(map(type, value))):
            return value
        return self.of(Place(value, key, parent, parent.scope._replace(**scope) if scope else None))

    def of(self, place: Place) -> Any:
        """The node of the value at `place`."""
        value, kind = place.value, place.kind
        if kind is Kind.VALUE or isinstance(value, tuple | frozenset):
            return self._data(place)
        if (visit := self.visits.get(key := visit_key(place))) is not None:
            return self.reference(visit)
        if kind in (Kind.CODE, Kind.HANDLE, Kind.SIMULATOR) or self.is_opaque(place):
            return self.other(place)
        visit, gaps = Visit(value, self.label_of(place)), self._gaps
        self.visits[key] = visit
        visit.node = self._data(place)
        visit.has_gaps = self._gaps > gaps
        if kind is Kind.ARRAY and place.scope.is_users and not place.scope.author:
            if overlaps.may_overlap(value) and not values.is_constant(value):
                self._arrays.append(value)
        return visit.node

    def label_of(self, place: Place) -> Hashable:
        """The label that an object has even if it is held only once."""
        return None

    def is_opaque(self, place: Place) -> bool:
        """Whether the value has no plain form."""
        if place.kind is Kind.OPAQUE:
            return not values.is_only_attributes(type(place.value))
        is_simulators = place.scope.replay is not None and values.shows_foreign_memory(place.value)
        return is_simulators or self.carries(place)

    def other(self, place: Place) -> Any:
        """The node of a value that has no plain form."""
        if self.carries(place):
            return tagged("copy", place.value)
        if place.kind is Kind.OPAQUE:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return tagged("copy", copy.deepcopy(place.value))
            except Exception:  # Copying runs its own code, which may raise anything.
                pass
        return self.gap()

    def gap(self) -> State:
        """The node of something that is left out."""
        self._gaps += 1
        return SKIP

    def _data(self, place: Place) -> Any:
        """The node of a value that has a plain form, the first time that it is met."""
        value, kind = place.value, place.kind
        if (codec := standard.CODECS.get(type(value))) is not None:
            return self._encoded(place, codec)
        if isinstance(value, enum.Enum):
            is_named = value.name in type(value).__members__
            return _typed("enum", value.name if is_named else value.value, value)
        if kind is Kind.VALUE or values.is_constant(value):
            return value
        if kind is Kind.ARRAY and values.is_tensor(value):
            return value.detach() if self.borrows else value.detach().clone()
        if kind is Kind.ARRAY:
            return value.view() if self.borrows else np.array(value)
        if kind is Kind.GENERATOR:
            return tagged(*standard.generator_state(value))
        if kind is Kind.SPACE:
            parts = [vars(value).get(name) for name in ("_np_random", "spaces")]
            return self.gap() if parts[0] is None else tagged("space", capture(parts))
        if kind is Kind.PART:
            return self.part(place)
        gaps = self._gaps
        node = self._container(place) if kind is Kind.CONTAINER else self._object(place)
        if place.scope.replay and (self._gaps > gaps or values.is_foreign_env(type(value))):
            is_empty = isinstance(node, list | tuple) and all(map(is_skip, node))
            return SKIP if is_empty or is_skip(node) else tagged("partial", node)
        return node

    def _encoded(self, place: Place, codec: standard.Codec) -> Any:
        try:
            parts = tuple(map(capture, codec.arguments(place.value)))
        except ValueError:  # It is an `itertools.count` of other things than numbers.
            return self.other(place)
        if any(nodes.tag_of_node(part) in ("skip", "copy") for part in parts):
            place.kind = Kind.OPAQUE  # Such as a time in another library's zone.
            return self.other(place)
        return tagged(codec.kind, parts)

    def _container(self, place: Place) -> Any:
        value = place.value
        if type(value) is np.ndarray:
            return tagged("objects", (value.shape, self._items(place)))
        if isinstance(value, values.CONTAINERS):
            node = self._plain_container(place)
        else:
            base = next(base for base in (int, float, str, bytes) if isinstance(value, base))
            node = base.__getnewargs__(value)[0]
        if type(value) in values.CONTAINERS or self.reads_as_dict(place):
            return node
        if hasattr(type(value), "_fields"):
            return _typed("record", list(node), value)
        own = self.keys(place, values.attributes(value)) if values.attributes(value) else {}
        return _typed("subclass", (node, own, self._factory(place)), value)

    def reads_as_dict(self, place: Place) -> bool:
        """In `state_dict()`, an attribute that is a Counter or the like is a plain dict."""
        is_attribute = place.parent is None or place.parent.kind is not Kind.CONTAINER
        return is_attribute and type(place.value).__module__ == "collections"

    def _factory(self, place: Place) -> Any:
        if (factory := values.factory_of(place.value)) in FACTORIES.values():
            return factory.__name__
        if factory is not None and isinstance(place.holder, defaultdict):
            return SKIP  # Its holder's own factory makes one like it.
        return self.child(place, "default_factory", factory)

    def _plain_container(self, place: Place) -> Any:
        value, items = place.value, self._items(place)
        if isinstance(value, dict):
            if TAG not in value and SCALARS.issuperset(map(type, value)):
                return dict(zip(value, items, strict=True))
            keys = [self.child(place, f"#key {i}", key) for i, key in enumerate(value)]
            return self.gap() if any(map(is_skip, keys)) else tagged("dict", (keys, items))
        if isinstance(value, deque):
            return tagged("deque", (items, value.maxlen))
        if isinstance(value, set | frozenset):
            if any(map(is_skip, items)):  # A set has no positions at which to leave gaps.
                return self.gap()
            return tagged("set" if isinstance(value, set) else "frozenset", items)
        return items if isinstance(value, list) else tuple(items)

    def _items(self, place: Place) -> list[Any]:
        value = place.value
        held = value.flat if isinstance(value, np.ndarray) else value
        items = list(value.values() if isinstance(value, dict) else held)
        kinds = set(map(type, items))
        if kinds <= SCALARS:
            return items
        # A record of each step's reward by episode grows with the run, so it must be quick.
        if len(items) > _MANY_ROWS and kinds == {list} and not place.scope.is_users:
            if SCALARS.issuperset(map(type, itertools.chain.from_iterable(items))):
                return list(map(list, items))
        return [  # A path holds only strings and integers.
            self.child(place, key if type(key) in (str, int) else f"#{index}", item)
            for index, (key, item) in enumerate(values.items_of(value))
        ]

    def _object(self, place: Place) -> State:
        cls: type = type(place.value)
        own = values.attributes(place.value)
        left_out = {*names.unsaved(cls), *self.leave_out.get(id(place.value), ())}
        if values.is_foreign_env(cls):
            place.depth = 0  # A tall stack of wrappers is not deep data.
            # Gymnasium's checker tracks what that one object has checked, which is not state.
            is_checker = cls.__name__ == "PassiveEnvChecker"
            left_out |= own.keys() - {"env"} if is_checker else NOT_AN_ENVS_STATE
        live = {names.key_for(cls, k): v for k, v in own.items() if k not in left_out}
        return _typed("object", self.keys(place, live), place.value)

    def part(self, place: Place) -> State:
        """The node of an object with a `state_dict`."""
        part = place.value
        is_env = getattr(type(part), "_restored_whole", place.scope.is_env)
        place.scope = place.scope._replace(is_env=is_env, is_variable=False, replay=None, author=0)
        if not has_own_state_dict(type(part)):
            return _typed("part", self.keys(place, part._state_to_save()), part)
        returned = part.state_dict()
        plain = dict(returned) if type(returned).__module__ == "collections" else returned
        is_users = not values.is_module(part)
        state = self.child(place, "state_dict()", plain, author=id(part), is_users=is_users)
        node = _typed("foreign", state, part)
        return node if is_users else node | self._beside_weights(place, returned)

    def _beside_weights(self, place: Place, weights: Collection[str]) -> State:
        """What torch's `state_dict` leaves out: plain attributes, and which weights are frozen."""
        module, layers = place.value, {}
        for path, layer in module.named_modules():
            if state := self.layer(Place(layer, f"layer {path}", place) if path else place):
                layers[path] = state
        unlisted = ((name, b) for name, b in module.named_buffers() if name not in weights)
        buffers = {name: Capture(self.borrows).tree_of(buffer) for name, buffer in unlisted}
        learns = {name: weight.requires_grad for name, weight in module.named_parameters()}
        return {"layers": layers, "buffers": buffers, "learns": learns}

    def layer(self, place: Place) -> State:
        """One layer's plain attributes, less any env or agent. Ours follow from the settings."""
        cls: type = type(place.value)
        if names.is_ours(cls):
            return {}
        own = values.layers_attributes(place.value).items()
        if names.is_library(cls):
            return self.keys(place, {k: v for k, v in own if k[0] != "_" and values.is_setting(v)})
        return self.keys(place, {k: v for k, v in own if not hasattr(type(v), "_state_to_save")})


def capture(value: object) -> Any:
    """A copy of `value` as a state tree."""
    return Capture().tree_of(value)


def visit_key(place: Place) -> tuple[int, int]:
    """What identifies a visit. A `state_dict`'s result is restored as a copy, so it has its own."""
    return id(place.value), 0 if place.kind is Kind.PART else place.scope.author


def _typed(kind: str, state: object, instance: object) -> State:
    """A node that names the class of `instance`."""
    return tagged(kind, state) | {"class": names.class_name(type(instance)), "version": VERSION}

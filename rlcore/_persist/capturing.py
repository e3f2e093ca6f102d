"""Taking an object's state as a tree of plain data, as `state_dict()` and agent files hold it."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import itertools
import pathlib
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlcore._persist import names, nodes, standard, values
from rlcore._persist.migrations import VERSION
from rlcore._persist.nodes import SKIP, TAG, State, is_skip, tagged
from rlcore._persist.values import SCALARS, Kind, Place

FACTORIES = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, deque)}
"""The defaults that a defaultdict is stored with by name."""
_MANY_ROWS = 256
# How another library's env is shown or was built, which is for the script to say.
NOT_AN_ENVS_STATE = frozenset(
    [
        "render_mode",
        "metadata",
        "mujoco_renderer",
        "_saved_kwargs",
        "_ezpickle_args",
        "_ezpickle_kwargs",
    ]
)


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
    """What holds for everything beneath a place.

    Attributes:
        is_users: It lies under an attribute that no class of ours declares.
        is_whole: It is an env's, so that even its unchanged values are restored.
        is_in_snapshot: It belongs to a part that will come back as a copy of another.
        replay: The replay that will remake what can't be stored of it.
        author: The id of the object whose own `state_dict` returned it, or 0.
    """

    is_users: bool = False
    is_whole: bool = False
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
    methods = ("state_dict", "load_state_dict")
    defined = sum(name in vars(base) for base in cls.__mro__ for name in methods)
    return defined > len(methods) or not hasattr(cls, "_state_to_save")


def has_own_loading(cls: type) -> bool:
    """Whether a `Stateful` does more to load its state than to set its attributes."""
    return sum("_load_state" in vars(base) for base in cls.__mro__) > 1


@functools.cache
def torchs_attributes() -> frozenset[str]:
    """The attributes that every torch module has."""
    return frozenset(vars(sys.modules["torch"].nn.Module())) | {"_compiled_call_impl"}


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
        leave_out: Mapping[int, Collection[str]] | None = None,
    ) -> None:
        self.borrows, self.carries, self.leave_out = borrows, carries, leave_out or {}
        self.visits: dict[tuple[int, int], Visit] = {}
        self._labels = itertools.count(1)
        self._views: list[Visit] = []
        self._gaps = 0

    def tree_of(self, value: object) -> Any:
        """The state tree of `value`."""
        return self.finish(self.entry(self.start(None), "", value))

    def state_of(self, part: Any) -> State:
        """The state of a `Stateful`, by key."""
        self.visits[id(part), 0] = Visit(part, "self")
        state: State = self.finish(self.keys(self.start(part), part._state_to_save()))
        return state

    def start(self, value: object, name: str = "") -> Place:
        """The place of a root."""
        place = Place(value, name)
        place.scope = Scope()
        return place

    def finish(self, tree: Any) -> Any:
        """`tree` with its labels. Only now is it known which values are held twice."""
        views = {id(visit.node): node for visit in self._views if (node := self._view(visit))}
        visits = (v for v in self.visits.values() if v.label is not None and v.node is not None)
        labels = {id(visit.node): visit.label for visit in visits if not is_skip(visit.node)}

        def labelled(old: object, new: Any) -> Any:
            new = views.get(id(old), new)
            if (label := labels.get(id(old))) is None:
                return new
            return (new if nodes.tag_of_node(new) else tagged("held", new)) | {"label": label}

        return nodes.rewritten(tree, labelled) if labels else tree

    def _view(self, visit: Visit) -> State | None:
        """The node of an array that is a view of another in the tree, which it must stay."""
        view: Any = visit.value
        base = self.visits.get((id(view.base), 0))
        if base is None or not isinstance(base.node, np.ndarray):
            return None
        if not view.base.flags.c_contiguous or view.dtype.names or values.is_constant(view.base):
            return None
        layout = view.shape, view.dtype.str, view.ctypes.data - view.base.ctypes.data, view.strides
        return tagged("view", (self.reference(base), *layout))

    def reference(self, visit: Visit) -> State:
        """The node that stands for an object that is stored elsewhere."""
        self._gaps += visit.has_gaps
        if is_skip(visit.node):
            return SKIP
        if visit.label is None:
            visit.label = next(self._labels)
        return tagged("same", visit.label)

    def child(self, parent: Place, key: object, value: object, **scope: Any) -> Any:
        """The node of something that the value at `parent` holds."""
        if type(value) in SCALARS or (
            type(value) is tuple and SCALARS.issuperset(map(type, value))
        ):
            return value
        place = Place(value, key, parent)
        if scope:
            place.scope = place.scope._replace(**scope)
        return self.of(place)

    def of(self, place: Place) -> Any:
        """The node of the value at `place`."""
        value, kind = place.value, place.kind
        if kind is Kind.VALUE or isinstance(value, tuple | frozenset):
            return self.data(place)
        if (visit := self.visits.get(key := visit_key(place))) is not None:
            return self.reference(visit)
        if kind in (Kind.CODE, Kind.HANDLE, Kind.SIMULATOR) or self.is_opaque(place):
            return self.other(place)
        visit, gaps = Visit(value, self.label_of(place)), self._gaps
        self.visits[key] = visit
        visit.node = self.data(place)
        visit.has_gaps = self._gaps > gaps
        if place.scope.is_users and type(value) is np.ndarray and value.base is not None:
            self._views += [visit] * (not place.scope.author)
        return visit.node

    def label_of(self, place: Place) -> Hashable:
        """The label that an object has even if it is held only once."""
        return None

    def is_opaque(self, place: Place) -> bool:
        """Whether the value has no plain form. A user's class has one, however it pickles."""
        cls: type = type(place.value)
        if place.kind is Kind.OPAQUE:
            return names.is_library(cls) or values.hides_state(cls)
        if place.scope.replay is not None and values.shows_foreign_memory(place.value):
            return True
        return self.carries(place)

    def other(self, place: Place) -> Any:
        """The node of a value that has no plain form."""
        if self.carries(place):
            return tagged("copy", place.value)
        if place.kind is Kind.OPAQUE:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return tagged("copy", copy.deepcopy(place.value))
            except Exception:  # Copying runs its own code, which may raise anything.
                return self.gap()
        return self.gap()

    def gap(self) -> State:
        """The node of something that is left out."""
        self._gaps += 1
        return SKIP

    def data(self, place: Place) -> Any:
        """The node of a value that has a plain form, the first time that it is met."""
        value, kind = place.value, place.kind
        if (codec := standard.CODECS.get(type(value))) is not None:
            return self._encoded(place, codec)
        if isinstance(value, enum.Enum):
            is_named = value.name in type(value).__members__
            return typed("enum", value.name if is_named else value.value, value)
        if kind is Kind.VALUE:
            return value
        if kind is Kind.ARRAY:
            if values.is_tensor(value):
                return value.detach() if self.borrows else value.detach().clone()
            if values.is_constant(value):
                return value
            return value.view() if self.borrows else np.array(value)
        if kind is Kind.GENERATOR:
            return tagged(*standard.generator_state(value))
        if kind is Kind.SPACE:
            return self._space(place)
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
            arguments = codec.arguments(place.value)
        except ValueError:  # A count of other things than numbers.
            return self.other(place)
        parts = tuple(Capture().tree_of(argument) for argument in arguments)
        if any(nodes.tag_of_node(part) in ("skip", "copy") for part in parts):
            place.kind = Kind.OPAQUE  # Such as a time in another library's zone.
            return self.other(place)
        return tagged(codec.kind, parts)

    def _space(self, place: Place) -> Any:
        if (rng := vars(place.value).get("_np_random")) is None:
            return self.gap()
        parts = [rng, vars(place.value).get("spaces")]
        return tagged("space", Capture().tree_of(parts))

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
        if hasattr(value, "_fields"):
            return typed("record", list(node), value)
        own = self.keys(place, values.attributes(value)) if values.attributes(value) else {}
        return typed("subclass", (node, own, self._factory(place)), value)

    def reads_as_dict(self, place: Place) -> bool:
        """In `state_dict()`, an attribute that is a Counter or the like is a plain dict."""
        is_attribute = place.parent is None or place.parent.kind is not Kind.CONTAINER
        return is_attribute and type(place.value).__module__ == "collections"

    def _factory(self, place: Place) -> Any:
        if (factory := getattr(place.value, "default_factory", None)) in FACTORIES.values():
            return factory.__name__  # type: ignore[union-attr]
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
            if any(map(is_skip, items)):  # A set has no places to leave them in.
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
        return [self.child(place, key, item) for key, item in _by_simple_key(value)]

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
        return typed("object", self.keys(place, live), place.value)

    def keys(self, place: Place, live: Mapping[str, object]) -> State:
        """The state of the object at `place`, given its live values by key."""
        declared = names.keys_of(type(place.value))  # type: ignore[arg-type]
        ours, state = declared.all, {}
        for key, value in live.items():
            if not key.startswith("__"):
                node = self.entry(place, key, value, is_users=key not in ours)
                if node is not SKIP:
                    state[key] = node
        absent = ours - declared.optional - state.keys()
        return state | dict.fromkeys(sorted(absent), SKIP)

    def entry(self, place: Place, key: str, value: object, **scope: Any) -> Any:
        """The node of one value of `_state_to_save`, or of one attribute."""
        if isinstance(value, Replayed):
            listed = Place(value.layers, key, place)
            self.note(listed)
            return [self.child(listed, i, o, replay=value) for i, o in enumerate(value.layers)]
        if isinstance(value, Remote):
            return self.remote(value)
        if isinstance(value, ForResume | pathlib.PurePath):
            return self.for_resume(place, key, value, **scope)
        return self.child(place, key, value, **scope)

    def note(self, place: Place) -> None:
        """Hear of a place before what it holds is captured."""

    def remote(self, parts: Remote) -> list[Any]:
        """The nodes of parts in other processes."""
        return parts.ask([("state",)] * parts.size)

    def for_resume(self, place: Place, key: str, value: object, **scope: Any) -> Any:
        """The node of what only a checkpoint holds. Where files lie is for the script to say."""
        return self.child(place, key, value) if self.carries(Place(value)) else SKIP

    def part(self, place: Place) -> State:
        """The node of an object with a `state_dict`."""
        part = place.value
        is_whole = getattr(part, "_restored_whole", place.scope.is_whole)
        place.scope = place.scope._replace(is_whole=is_whole, replay=None, author=0)
        if not has_own_state_dict(type(part)):
            return typed("part", self.keys(place, part._state_to_save()), part)
        returned = part.state_dict()
        plain = dict(returned) if type(returned).__module__ == "collections" else returned
        is_users = not values.is_module(part)
        state = self.child(place, "state_dict()", plain, author=id(part), is_users=is_users)
        node = typed("foreign", state, part)
        return node | self._beside_weights(place) if values.is_module(part) else node

    def _beside_weights(self, place: Place) -> State:
        """What torch's `state_dict` leaves out: plain attributes, and which weights are frozen."""
        module, layers = place.value, {}
        for path, layer in module.named_modules():
            at = Place(layer, f"layer {path}", place) if path else place
            if state := self.layer(at):
                layers[path] = state
        weights = module.state_dict()
        unlisted = ((name, b) for name, b in module.named_buffers() if name not in weights)
        buffers = {name: Capture(self.borrows).tree_of(buffer) for name, buffer in unlisted}
        learns = {name: weight.requires_grad for name, weight in module.named_parameters()}
        return {"layers": layers, "buffers": buffers, "learns": learns}

    def layer(self, place: Place) -> State:
        """One layer's plain attributes. Ours follow from the agent's settings."""
        cls: type = type(place.value)
        if names.is_ours(cls):
            return {}
        own = self.layers_attributes(place.value)
        if names.is_library(cls):
            own = {k: v for k, v in own.items() if k[0] != "_" and values.is_setting(v)}
        return self.keys(place, own)

    def layers_attributes(self, layer: object) -> dict[str, Any]:
        """A layer's attributes, less torch's own and any env or agent that it refers to."""
        own = ((k, v) for k, v in vars(layer).items() if k not in torchs_attributes())
        return {k: v for k, v in own if not hasattr(type(v), "_state_to_save")}


def visit_key(place: Place) -> tuple[int, int]:
    """What a `state_dict` returns is restored as a copy, so it shares only parts with the rest."""
    return id(place.value), 0 if place.kind is Kind.PART else place.scope.author


def typed(kind: str, state: object, instance: object) -> State:
    """A node that names the class of `instance`."""
    return tagged(kind, state) | {"class": names.class_name(type(instance)), "version": VERSION}


def _by_simple_key(container: object) -> Iterable[tuple[object, object]]:
    """Its items under keys that a path can hold."""
    for index, (key, item) in enumerate(values.items_of(container)):
        yield key if type(key) in (str, int) else f"#{index}", item

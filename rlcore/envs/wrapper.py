"""`AbstractEnvWrapper`, the base of env wrappers."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved
from rlcore.envs import base, chance, guard
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.base import QUERIES, AbstractEnv, Layer, Player, Seat, ask, forwarding, query
from rlcore.envs.spelling import check_spellings
from rlcore.envs.styles import LEGAL_SET, MASK, DynamicStyle
from rlcore.envs.vector import querying
from rlcore.envs.vector.base import Lanes, VectorEnv, has_turn_lanes, latest_batch, restore_batch
from rlcore.envs.vector.querying import WrapperBackend, name_is_taken, routed

_LEGAL = (LEGAL_SET, MASK, "action_space")
_DECIDED_BY = {
    **{name: (name,) for name in (*QUERIES, "current_player", "global_state", "copy")},
    **{name: (name,) for name in ("players", "dynamic_style", "unwrapped", "_masked")},
    **dict.fromkeys((LEGAL_SET, MASK), _LEGAL),
    "active_players": ("active_players", "is_done"),
}
"""For each member, those that a wrapper must leave alone for it to be only forwarded."""
_SPECIAL_METHODS = ("__init__", "__post_init__", "__setstate__", "__call__")
"""The special methods that count among a wrapper's own, in which assignments stay with it."""
_STRIDE = 32
"""How many layers are copied in one go, to stay within Python's limit on recursion."""


def _forwarded(method: Callable[..., object]) -> Callable[..., Any]:
    """A query that asks the inner env, or around lanes the batch."""
    name = method.__name__

    @functools.wraps(method)
    def forward(self: AbstractEnvWrapper, player: Player = None, **kwargs: object) -> Any:
        # This is `routed` and `_answering` written out, as a step asks several such queries.
        env: Any = self.env
        if self._vector and not self._is_simulating and self._holder._lane_batch is not None:
            env = self._holder
        while name in env._passes_on:
            env = env.env
        inner = getattr(env, name)
        return inner(**kwargs) if player is None else inner(player, **kwargs)

    return forward


class _NoLanesError(UsageTypeError, AttributeError):
    """It is both, so that `len(env)` and `hasattr(env, "__len__")` fail as for any single env."""


def _only_with_lanes(name: str) -> Any:
    """A special method that a wrapper has only around lanes."""

    def method_of(self: AbstractEnvWrapper) -> object:
        if not self._vector:
            raise _NoLanesError(f"{self!r} is a single env, so it has no lanes to count or pick.")
        return getattr(self._holder, name)

    return property(method_of)


def _owning(method: Any) -> Any:
    """A method that notes that it is running, so that assignments stay with its wrapper."""
    if not inspect.isfunction(method) or hasattr(method, "is_owning"):
        return method

    @functools.wraps(method)
    def owning(self: AbstractEnvWrapper, /, *args: object, **kwargs: object) -> object:
        if id(self) in self._running:
            return method(self, *args, **kwargs)
        self._running.add(id(self))
        try:
            return method(self, *args, **kwargs)
        finally:
            self._running.remove(id(self))

    vars(owning)["is_owning"] = True
    return owning


def _after_wrapping(post_init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(post_init)
    def method(self: AbstractEnvWrapper, /, *args: object) -> None:
        AbstractEnvWrapper.__post_init__(self)
        post_init(self, *args)

    return method


@stored("env", multiplayer="_multiplayer", extra=["batch"], optional=["batch"])
class AbstractEnvWrapper(Layer):
    """Forwards everything to `self.env`; override what should differ.

    What is derived follows your overrides: the mask from `legal_action_space` and the reverse,
    `action_style`, `is_done`, `child` and `view`. Any further arguments of `act` and `reset` are
    passed on to the inner env.

    ```python
    class ClipRewardWrapper(AbstractEnvWrapper):
        def reward(self):
            return min(max(self.env.reward(), -0.1), 0.1)
    ```

    A wrapper owns the names that its class defines, and those that are assigned to it while one of
    its methods is running, by that method or by a function that it calls. Any other assignment
    goes to the layer beneath that has the name, if there is one.

    Attributes:
        batched: If the class sets it, it may wrap a `VectorEnv`, and then follows the rules of an
            `ArrayEnv`: its methods take and give whole arrays, and its `reset` takes `lanes`.
    """

    env: AbstractEnv
    batched = False
    _holder: VectorEnv
    """Around lanes, what holds this wrapper's batch and answers for it."""
    _is_simulating = False
    _running: ClassVar[set[int]] = set()
    """The ids of the wrappers that have a method running. A copy made meanwhile has none."""
    _DERIVED = "_has_chance", "_vector", "_passes_on"
    _unsaved: ClassVar[tuple[str, ...]] = (*_DERIVED, "_holder", "_is_simulating", "_offers")

    def __init_subclass__(cls, **kwargs: object) -> None:
        if isinstance(vars(cls).get("env"), types.MemberDescriptorType):
            raise UsageTypeError(
                f"{cls.__name__} keeps its env in a slot, which a wrapper can't. Leave out "
                "slots=True, or take env out of __slots__."
            )
        users = {name for name in ("act", "reset", *_LEGAL) if not is_ours(getattr(cls, name))}
        for name, member in _own_members(cls).items():
            if isinstance(member, property):
                getter, setter = _owning(member.fget), _owning(member.fset)
                setattr(cls, name, member.getter(getter).setter(setter))
            else:
                setattr(cls, name, _owning(member))
        if "__post_init__" in vars(cls):
            cls.__post_init__ = _after_wrapping(cls.__post_init__)  # type: ignore[method-assign]
        for name in (MASK, LEGAL_SET):
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, guard.noting(method, is_mask=name == MASK))
        for name in ("act", "reset"):
            method = inspect.getattr_static(cls, name)
            is_due = name in users or (name == "act" and not users.isdisjoint(_LEGAL))
            if is_due and inspect.isfunction(method) and not hasattr(method, "is_guarded"):
                setattr(cls, name, guard.guarded(method))
        if _takes_lanes(cls):
            querying.route_through_batch(cls, AbstractEnvWrapper)
        super().__init_subclass__(**kwargs)

    def __init__(self, env: EnvLike) -> None:
        self.env = as_env(env)

    def __post_init__(self, *init_only: object) -> None:
        """A frozen dataclass sets `env` without `__setattr__`."""
        if "_passes_on" not in vars(self) and "env" in vars(self):
            self._wrap(as_env(self.env))

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_":
            object.__setattr__(self, name, value)
        elif name == "env" and not hasattr(type(self), name):
            self._wrap(as_env(value))
        elif self._vector and name in ("n", "active"):
            if name != "n" or value != self.n:
                raise name_is_taken(self, name)
        else:
            super().__setattr__(name, value)
            if name in _DECIDED_BY or name == "is_done":
                self._passes_on = self._forwarded_members()

    def _keeps(self, name: str) -> bool:
        is_field = name in getattr(type(self), "__dataclass_fields__", ())
        is_building = "env" not in vars(self)
        return id(self) in self._running or is_building or is_field or super()._keeps(name)

    def _wrap(self, inner: Any) -> None:
        if inner._vector:
            self._require_fit_for_lanes(inner)
        cls, own = type(self), vars(self)  # A frozen dataclass refuses assignments.
        own.update(env=inner, _multiplayer=inner._multiplayer, _vector=inner._vector)
        own["_has_chance"] = cls._has_chance or inner._has_chance
        own["_passes_on"] = self._forwarded_members()
        if inner._vector:
            written = querying.written_queries(cls, AbstractEnvWrapper)
            own["_holder"] = VectorEnv(WrapperBackend(self, inner, written), self)
        check_spellings(self)

    def _require_fit_for_lanes(self, inner: VectorEnv) -> None:
        cls = type(self)
        inside = f"inside the factory: make_vec(lambda: {cls.__name__}(make(...), ...), n)"
        if has_turn_lanes(inner):
            raise UsageError(f"The players of {inner!r} take turns. Wrap each game {inside}.")
        if not _takes_lanes(cls):
            raise UsageTypeError(
                f"{cls.__name__} wraps a single env, but {inner!r} has lanes. Wrap {inside}. Or "
                "let it work on whole arrays, and set batched = True in its class."
            )
        for name in {"n", "active"} & {*vars(self), *dir(cls)}:
            if name != "n" or self.n != inner.n:
                raise name_is_taken(self, name)

    def _forwarded_members(self) -> frozenset[str]:
        """Those to which this layer adds nothing. Around lanes, its batch answers the queries."""
        cls, root, changed = type(self), AbstractEnvWrapper, set(vars(self))
        for name in (*_DECIDED_BY, "is_done"):
            if getattr(cls, name, None) is not getattr(root, name, None):
                changed.add(name)
        names = {name for name, members in _DECIDED_BY.items() if changed.isdisjoint(members)}
        return frozenset(names - {*QUERIES, "active_players", "copy"} if self._vector else names)

    def _answering(self, name: str) -> AbstractEnv:
        """The nearest layer beneath that does more than forward `name`.

        Each layer may ask at each step, so a call through all the others would add up.
        """
        env: Any = self.env
        while name in env._passes_on:
            env = env.env
        return env  # type: ignore[no-any-return]

    def _with_chance(self, call: Callable[[], object], is_reset: bool) -> object:
        """The game beneath takes its own chance turns, so that no wrapper sees one."""
        if type(self)._has_chance:
            return super()._with_chance(call, is_reset)
        return chance.choosing(chance.chooser.get() or chance.Own.GENERATOR, call)

    @routed
    def reset(self, *args: object, **kwargs: object) -> None:
        self.env.reset(*args, **kwargs)

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        # `routed` would do the same, with one more frame for each layer of a tall stack.
        env: Any = self._holder if self._vector and not self._is_simulating else self.env
        env.act(action, *args, **kwargs)

    state = _forwarded(AbstractEnv.state)
    reward = _forwarded(AbstractEnv.reward)
    is_terminated = _forwarded(AbstractEnv.is_terminated)
    is_truncated = _forwarded(AbstractEnv.is_truncated)
    info = _forwarded(AbstractEnv.info)
    state_space = _forwarded(AbstractEnv.state_space)
    action_space = _forwarded(AbstractEnv.action_space)

    @query
    def is_done(self, player: Player = None) -> Any:
        return (querying.done_lanes if self._vector else AbstractEnv.is_done)(self, player)

    @routed
    def legal_action_space(self, player: Player = None) -> Any:
        return ask(self._legal_source(player).legal_action_space, player)

    @routed
    def legal_action_space_mask(self, player: Player = None) -> Any:
        return ask(self._legal_source(player).legal_action_space_mask, player)

    def _legal_source(self, player: Player) -> Any:
        if type(self).action_space is AbstractEnvWrapper.action_space:
            return self._answering("legal_action_space")
        inner, outer = ask(self.env.action_space, player), ask(self.action_space, player)
        if base.is_masked(self.env):
            querying.require_same_actions(self, inner, outer)
        return self.env if inner == outer else super()

    @property
    def _masked(self) -> bool:  # type: ignore[override]
        return base.is_masked(self._answering("_masked"))

    def players(self) -> Sequence[Player]:
        return self._answering("players").players() if self._multiplayer else ()

    def active_players(self) -> Sequence[Player]:
        if self._vector:
            return (self.env if self._is_simulating else self._holder).active_players()
        active = self._answering("active_players").active_players()
        return [player for player in active if not self.is_done(player)]

    def _movers_for(self, action: object) -> Sequence[Player]:
        # Every layer keeps a ledger, so none asks the whole stack beneath it who is done.
        if self.dynamic_style is DynamicStyle.SEQUENTIAL:
            return [self.current_player()]
        if "active_players" not in self._passes_on or not isinstance(action, Mapping):
            return self.active_players()
        return [p for p in self._answering("active_players").active_players() if p in action]

    @property
    def dynamic_style(self) -> DynamicStyle:
        return self._answering("dynamic_style").dynamic_style

    def view(self, player: Player) -> Any:
        return self._holder.view(player) if self._vector else super().view(player)

    def seed(self, seed: int) -> None:
        self.env.seed(seed)
        own = seeds.derive(seed, seeds.Stream.WRAPPER, len(self._wrappers()))
        vars(self)["rng"] = np.random.default_rng(own)

    def copy(self) -> Self:
        stack: list[AbstractEnvWrapper] = [self]
        while "copy" in (inner := stack[-1].env)._passes_on:
            stack.append(cast(AbstractEnvWrapper, inner))
        # With one memo, a wrapper's references to deeper layers lead to their copies.
        memo: dict[int, Any] = {}
        if getattr(inner.copy, "__func__", None) is not AbstractEnv.copy:
            twin = memo[id(inner)] = inner.copy()
            theirs = base.layers_of(twin) if isinstance(twin, AbstractEnv) else []
            pairs = zip(base.layers_of(inner), theirs, strict=False)
            memo.update((id(old), new) for old, new in pairs if type(old) is type(new))
        for layer in reversed(stack[_STRIDE::_STRIDE]):
            twin_of(layer, memo)
        return twin_of(self, memo)

    def _copy_lane(self, lane: int) -> AbstractEnv | None:
        """One lane as a single env, where this wrapper's state can be taken apart by lane."""
        return None

    @forwarding
    def render(self, *args: Any, **kwargs: Any) -> Any:
        if self._vector:
            return VectorEnv.render(self.env, *args, **kwargs)
        return cast(Any, self.env).render(*args, **kwargs)

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> AbstractEnv:
        return self._answering("unwrapped").unwrapped

    def get_attr(self, name: str, lanes: Lanes = None) -> Any:
        if self._has_lanes_for(lanes):
            return self._holder.get_attr(name, lanes)
        return super().get_attr(name)

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        if self._has_lanes_for(lanes):
            return self._holder.set_attr(name, value, lanes)
        is_own = name in vars(self) or hasattr(type(self), name)
        if self._owner(name) is self if hasattr(AbstractEnv, name) else is_own:
            return setattr(self, name, value)
        try:
            return self.env.set_attr(name, value)
        except base.NoSuchAttributeError:
            base.require_owner(self, name)  # Its error offers this layer's names too.
            raise

    def _has_lanes_for(self, lanes: Lanes) -> bool:
        if lanes is not None and not self._vector:
            raise UsageTypeError(f"{self!r} is a single env, so leave out lanes=.")
        return self._vector

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return (self._holder.call if self._vector else super().call)(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._vector and name in ("n", "active"):
            return getattr(self._holder, name)
        if name == "env" and not hasattr(type(self), name):
            raise base.NoSuchAttributeError(
                f"{type(self).__name__} has no env to wrap. Call super().__init__(env) at the "
                "start of its __init__."
            )
        if name[0] == "_" or "env" not in self.__dict__ or hasattr(type(self), name):
            return object.__getattribute__(self, name)  # Raises the usual error.
        if self._vector:
            return getattr(self.env, name)
        if name in ("current_player", "global_state"):
            return getattr(self._answering(name), name)
        if name in ("n", "active") and self.batched and not hasattr(self.env, name):
            raise AttributeError(
                f"{type(self).__name__} reads {name}, which only lanes have, but it wraps the "
                f"single env {self.env!r}. Wrap make_vec(...); on the command line, add --arrays."
            )
        return super().__getattr__(name)

    def __bool__(self) -> bool:
        return True

    __len__ = _only_with_lanes("__len__")
    __iter__ = _only_with_lanes("__iter__")
    __getitem__ = _only_with_lanes("__getitem__")

    @property
    def _steps_taken(self) -> int:  # type: ignore[override]
        return base.steps_taken(self._holder) if self._vector else 1

    def _payouts(self) -> Iterable[tuple[Seat, float]]:
        return base.payouts_of(self._holder) if self._vector else super()._payouts()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self).get('env')!r})"

    def _wrappers(self) -> list[AbstractEnvWrapper]:
        """This wrapper and those beneath it."""
        wrappers = [self]
        while isinstance(inner := wrappers[-1].__dict__.get("env"), AbstractEnvWrapper):
            wrappers.append(inner)
        return wrappers

    def _layers(self) -> list[Any]:
        wrappers = self._wrappers()
        core = vars(wrappers[-1]).get("env")
        return wrappers if core is None else [*wrappers, *base.layers_of(core)]

    def _state_to_save(self) -> dict[str, Any]:
        batch = {"batch": latest_batch(self._holder)} if self._vector else {}
        return super()._state_to_save() | batch

    def _load_state(self, saved: Saved) -> None:
        if self._vector:
            saved.take("env", self.env)  # First, as this batch shares columns with the inner one.
        batch = saved.take("batch")
        super()._load_state(saved)
        if self._vector:
            restore_batch(self._holder, batch)


def _own_members(cls: type) -> dict[str, Any]:
    """The methods and properties that a class adds, or takes from a mixin."""
    if is_ours(cls):  # Outside `__init__`, the built-in wrappers assign only to private names.
        return {name: vars(cls)[name] for name in vars(cls).keys() & {"__init__"}}
    mixins = [base for base in cls.__mro__ if not issubclass(base, AbstractEnvWrapper)]
    names = {name for base in (cls, *mixins) if not is_ours(base) for name in vars(base)}
    plain = (name for name in names if not name.startswith("__") or name in _SPECIAL_METHODS)
    members = {name: inspect.getattr_static(cls, name) for name in plain}
    kinds = types.FunctionType, property
    return {k: v for k, v in members.items() if type(v) in kinds and not is_ours(v)}


def _takes_lanes(cls: type[AbstractEnvWrapper]) -> bool:
    """A user's subclass of a built-in wrapper must say itself that its methods take arrays."""
    return cls.batched or is_ours(cls)

"""Sending the calls of an `ArrayEnv`, or of a wrapper round lanes, through its batch.

Users write `reset`, `act` and the queries of such a class for whole arrays. Its callers need more:
checked copies, the same answer until the next step, and a `reset` that takes any form of lanes. So
those methods are wrapped when the class is made. They do just what was written while the env's
backend runs them, and round a single env.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from rlcore._base.checks import UsageTypeError
from rlcore._persist.values import is_tensor
from rlcore.envs.base import QUERIES, Player, ask
from rlcore.envs.vector import answers
from rlcore.envs.vector.base import VectorEnv, global_states, latest_batch, marked, restore_batch
from rlcore.envs.vector.batch import LaneBatch

Method = Callable[..., Any]
MASK, LEGAL_SET = "legal_action_space_mask", "legal_action_space"
_BATCH = "what the lanes show"
"""The key under which the batch joins a state of the user's own making."""


def refuse_name(env: object, name: str) -> NoReturn:
    """Refuse a user's attribute that would hide one of the lanes'."""
    raise UsageTypeError(
        f"{type(env).__name__} has its own {name}, and rlcore uses that name for its lanes. "
        "Call yours something else."
    )


def done_lanes(env: Any, player: Player) -> Any:
    """`is_done` on lanes. The env's own code gets what follows from the flags as they are now."""
    if not env._is_simulating:
        return VectorEnv.is_done(env._holder, player)
    if player is None and env._multiplayer:
        return functools.reduce(operator.and_, map(env.is_done, env.players()))
    backend = env._holder._lane_backend
    terminated, truncated = (
        backend.native(answers.numbers(backend, name, ask(getattr(env, name), player), bool))
        for name in ("is_terminated", "is_truncated")
    )
    return terminated | truncated


def written_queries(cls: type, base: type) -> frozenset[str]:
    """The queries that `cls` has in place of those of `base`, with one legal method at most."""
    names = (*QUERIES, "is_done", "global_state", "render")
    written = {name for name in names if _is_written(cls, name, base)}
    if {MASK, LEGAL_SET} <= written:  # The other one is derived from the nearest, or is older.
        nearest = next(c for c in cls.__mro__ if _has_own(c, MASK) or _has_own(c, LEGAL_SET))
        written.remove(LEGAL_SET if _has_own(nearest, MASK) else MASK)
    return frozenset(written)


def _has_own(cls: type, name: str) -> bool:
    return name in vars(cls) and not hasattr(vars(cls)[name], "derived")


def _is_written(cls: type, name: str, base: type) -> bool:
    member = inspect.getattr_static(cls, name, None)
    is_method = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
    return is_method and member is not inspect.getattr_static(base, name, None)


def route_through_batch(cls: type, base: type) -> None:
    """Have the methods that `cls` adds to `base` go through the batch whenever it has lanes."""
    for name in _ROUTES:
        member = inspect.getattr_static(cls, name, None)
        is_routed = hasattr(member, "is_routed") or hasattr(member, "derived")
        if _is_written(cls, name, base) and not is_routed:
            setattr(
                cls,
                name,
                routed(member if inspect.isfunction(member) else _as_method(member), name),
            )


def routed(written: Method, name: str | None = None) -> Method:
    """One such method."""
    name = name or written.__name__
    method = functools.wraps(written)(_ROUTES[name](name, written))
    vars(method)["is_routed"] = True
    return method


def _as_method(member: Any) -> Method:
    return lambda self, *args: member.__get__(self, type(self))(*args)


def _route_query(name: str, written: Method) -> Method:
    from_batch = global_states if name == "global_state" else getattr(VectorEnv, name)

    def answer(self: Any, player: Player = None, *args: object, **kwargs: object) -> Any:
        if self._vector and not (self._is_simulating or args or kwargs):
            if (holder := self._holder)._lane_batch is not None:
                return from_batch(holder, player)
        if player is None and not args:
            return written(self, **kwargs)
        return written(self, player, *args, **kwargs)

    return answer


def _route_reset(name: str, written: Method) -> Method:
    def reset(self: Any, /, *args: Any, **kwargs: Any) -> object:
        if not self._vector:
            return written(self, *args, **kwargs)
        lanes = args[0] if args else kwargs.pop("lanes", None)
        if self._is_simulating:
            is_marks = is_tensor(lanes) and str(lanes.dtype) == "torch.bool"
            marks = self._holder._lane_backend.native(lanes if is_marks else marked(self, lanes))
            return written(self, marks, *args[1:], **kwargs)
        return VectorEnv.reset(self._holder, lanes, *args[1:], **kwargs)

    return reset


def _route_act(name: str, written: Method) -> Method:
    def act(self: Any, /, *args: Any, **kwargs: Any) -> object:
        if self._vector and not self._is_simulating:
            VectorEnv.act(self._holder, *args, **kwargs)
            return None
        return written(self, *args, **kwargs)

    return act


def _route_state_dict(name: str, written: Method) -> Method:
    def state_dict(self: Any) -> Any:
        if not self._vector or self._is_simulating:
            return written(self)
        batch, backend = latest_batch(self), self._holder._lane_backend
        shown = ({}, None) if batch is None else (batch.columns, batch.global_states)
        return {**backend.run(lambda: written(self)), _BATCH: shown}

    return state_dict


def _route_load_state_dict(name: str, written: Method) -> Method:
    def load_state_dict(self: Any, state: Mapping[str, Any]) -> object:
        if not self._vector or _BATCH not in state:
            return written(self, state)
        own = dict(state)
        columns, whole = own.pop(_BATCH)
        result = self._holder._lane_backend.run(lambda: written(self, own))
        has_tensors = any(each.has_tensors() for each in columns.values())
        restore_batch(self, LaneBatch(columns, whole, has_tensors) if columns else None)
        return result

    return load_state_dict


_ROUTES: dict[str, Callable[[str, Method], Method]] = {
    **dict.fromkeys((*QUERIES, "is_done", "global_state"), _route_query),
    "reset": _route_reset,
    "act": _route_act,
    "state_dict": _route_state_dict,
    "load_state_dict": _route_load_state_dict,
}

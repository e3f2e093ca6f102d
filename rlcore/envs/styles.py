"""The styles in which an env is played, and what follows from how its class gives its actions."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from rlcore._persist.names import is_ours
from rlcore.envs import masks
from rlcore.envs.spaces import AnySpace, Choices

Query = Callable[..., object]


class ActionStyle(enum.Enum):
    """Whether every action is always legal (minimal) or the env restricts them (full)."""

    MINIMAL_ACTION_SET = enum.auto()
    FULL_ACTION_SET = enum.auto()


class DynamicStyle(enum.Enum):
    """Whether players take turns or all act at once."""

    SEQUENTIAL = enum.auto()
    SIMULTANEOUS = enum.auto()


class _Env(Protocol):
    _vector: bool
    action_style: ActionStyle
    dynamic_style: DynamicStyle
    action_space: Callable[..., AnySpace]

    def players(self) -> Sequence[Hashable]: ...
    def active_players(self) -> Sequence[Hashable]: ...


_LEGAL_METHODS: dict[str, tuple[str, Query]] = {
    "legal_action_space": ("legal_action_space_mask", masks.mask_from_legal),
    "legal_action_space_mask": ("legal_action_space", masks.legal_from_mask),
}


def pair_legal_methods(cls: type, root: type) -> type:
    """Return the nearest class that defines a legal method, and make the other method follow it."""
    for author in cls.__mro__:
        own = vars(author)
        if written := [n for n in _LEGAL_METHODS if n in own and not hasattr(own[n], "derived")]:
            break
    if len(written) == 1 and (author is cls or not issubclass(author, root)):
        missing, convert = _LEGAL_METHODS[written[0]]
        setattr(cls, missing, _derived(own[written[0]], convert, getattr(cls, missing)))
    return author


def _derived(source: Query, convert: Query, inherited: Query) -> Query:
    busy: set[int] = set()

    def method(self: _Env, player: Hashable = None) -> object:
        args = () if player is None else (player,)
        # If busy, `source` is built on this very method, so it means the parent's. Lanes derive
        # both answers from their batch.
        if id(self) in busy or self._vector:
            return inherited(self, *args)
        if player is None and self.dynamic_style is DynamicStyle.SIMULTANEOUS:
            return {p: method(self, p) for p in self.active_players() or self.players()}
        if self.action_style is ActionStyle.MINIMAL_ACTION_SET:
            return inherited(self, *args)
        busy.add(id(self))
        try:
            legal = source(self, *args)
            return convert(self.action_space(*args), legal)
        finally:
            busy.discard(id(self))

    vars(method)["derived"] = True
    return method


def convert_listed_actions(cls: type) -> None:
    """Make a class's `action_space` give a space where it was written to give a list."""
    written = inspect.getattr_static(cls, "action_space")
    is_bound_otherwise = isinstance(written, staticmethod | classmethod)
    function = written.__func__ if is_bound_otherwise else written
    if inspect.isfunction(function) and not is_ours(function) and not hasattr(function, "converts"):
        method = _converting(function)
        setattr(cls, "action_space", type(written)(method) if is_bound_otherwise else method)  # noqa: B010


def _converting(action_space: Query) -> Query:
    latest = Choices([None])

    @functools.wraps(action_space)
    def method(*args: object, **kwargs: object) -> object:
        nonlocal latest
        actions = action_space(*args, **kwargs)
        if not isinstance(actions, (list, tuple, range)):
            return actions
        if isinstance(actions, range):
            return Choices(actions)
        # By identity, since equal members may differ in type, as 1 and True do.
        space = latest
        if len(actions) != space.n or not all(map(operator.is_, actions, space)):
            space = latest = Choices(actions)
        return space

    vars(method)["converts"] = True
    return method

"""The styles in which an env is played, and deriving its spaces and masks from its methods."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from gymnasium.spaces import Discrete

from rlcore._persist.names import is_ours
from rlcore.envs import masks
from rlcore.envs.spaces import Choices

Query = Callable[..., object]
MASK, LEGAL_SET = "legal_action_space_mask", "legal_action_space"


class ActionStyle(enum.Enum):
    """Whether every action is always legal (minimal) or the env restricts them (full)."""

    MINIMAL_ACTION_SET = enum.auto()
    FULL_ACTION_SET = enum.auto()


class DynamicStyle(enum.Enum):
    """Whether players take turns or all act at once."""

    SEQUENTIAL = enum.auto()
    SIMULTANEOUS = enum.auto()


def legal_methods_of(cls: type) -> tuple[type, list[str]]:
    """The nearest class that was written with a legal method, and which of the two it has."""
    for author in cls.__mro__:
        own = vars(author)
        if written := [n for n in (MASK, LEGAL_SET) if n in own and not hasattr(own[n], "derived")]:
            break
    return author, written


def pair_legal_methods(cls: type, root: type) -> type:
    """Return that class. If it has only one of the methods, derive the other."""
    author, written = legal_methods_of(cls)
    if len(written) == 1 and (author is cls or not issubclass(author, root)):
        missing = LEGAL_SET if written == [MASK] else MASK
        convert = masks.mask_from_legal if missing == MASK else masks.legal_from_mask
        setattr(cls, missing, _derived(vars(author)[written[0]], convert, getattr(cls, missing)))
    return author


def _derived(source: Query, convert: Query, inherited: Query) -> Query:
    busy: set[int] = set()

    def method(self: Any, player: Hashable = None) -> object:
        args = () if player is None else (player,)
        # If `source` calls this method, it means the parent's. Lanes answer both from their batch.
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


def convert_listed_spaces(cls: type) -> None:
    """Make a class's two space methods give a space where they were written to give a list."""
    for name in ("state_space", "action_space"):
        written = inspect.getattr_static(cls, name)
        is_bound_otherwise = isinstance(written, staticmethod | classmethod)
        function = written.__func__ if is_bound_otherwise else written
        is_converted = is_ours(function) or hasattr(function, "converts")
        if inspect.isfunction(function) and not is_converted:
            method = _converting(function, name)
            setattr(cls, name, type(written)(method) if is_bound_otherwise else method)


def _converting(written: Query, name: str) -> Query:
    latest = Choices([None])

    def space_of(listed: object) -> object:
        nonlocal latest
        if not isinstance(listed, (list, tuple, range)):
            return listed
        if isinstance(listed, range):
            is_count = name == "state_space" and listed.step == 1 and len(listed) > 0
            return Discrete(len(listed), start=listed.start) if is_count else Choices(listed)
        # By identity, since equal members may differ in type, as 1 and True do.
        space = latest
        if len(listed) != space.n or not all(map(operator.is_, listed, space)):
            space = latest = Choices(listed)
        return space

    @functools.wraps(written)
    def method(*args: Any, **kwargs: object) -> object:
        if not args or kwargs or (known := _known_spaces(*args)) is None:
            return space_of(written(*args, **kwargs))
        if (key := (written, *args[1:])) not in known:
            known[key] = space_of(written(*args))
        return known[key]

    vars(method)["converts"] = True
    return method


_fixed: dict[int, dict[Hashable, object]] = {}
"""By the id of each env that is in a run, the spaces that it has given."""


def _known_spaces(env: Any, player: Hashable = None, *more: object) -> dict[Hashable, Any] | None:
    """It is a function, since a checkpoint stores the globals that a user's method reads itself."""
    if more or (known := _fixed.get(id(env))) is None:
        return None
    return None if player is None and env._multiplayer else known  # It may mean the next to move.


def fix_spaces(layers: Iterable[object]) -> Callable[[], None]:
    """Have these envs' own methods asked only once for each space, until the result is called."""
    keys = [id(layer) for layer in layers if id(layer) not in _fixed]
    _fixed.update((key, {}) for key in keys)

    def release() -> None:
        for key in keys:
            _fixed.pop(key, None)

    return release

"""Refusing an illegal action that a wrapper sends inward, before the env beneath it takes it.

Asking a wrapper what is legal asks every layer beneath it too. So each wrapper notes its latest
answer, and a check that finds the action in there asks nothing. That keeps a stack's cost in
proportion to its height, and a mask that is drawn at random is judged as it was shown.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from gymnasium.spaces import Space

from rlcore._base.checks import UsageError
from rlcore.envs import base, masks, spaces
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.queries import by_player, require_legal
from rlcore.envs.vector.base import backend_of
from rlcore.envs.vector.legality import require_legal_batch

T = TypeVar("T")


def noting(method: Callable[..., T], is_mask: bool) -> Callable[..., T]:
    """A wrapper's method that says what is legal, made to note its answer for the next check."""

    @functools.wraps(method)
    def noted(self: Any, /, *args: object, **kwargs: object) -> T:
        legal = method(self, *args, **kwargs)
        if not (self._vector or kwargs) and isinstance(legal, (np.ndarray, Space, Sequence)):
            offers = self.__dict__.setdefault("_offers", {})
            offers[args[0] if args else None] = is_mask, copy.copy(legal)
        return legal

    return noted


def _was_offered(env: Any, action: object) -> bool:
    """Whether a wrapper's latest answers allow the action. If in doubt, they do not."""
    try:
        for player, own in by_player(env, action).items():
            is_mask, legal = env._offers[player]
            if is_mask:
                space = base.ask(env.action_space, player)
                if not masks.allows(space, masks.as_mask(space, legal), own):
                    return False
            elif not (spaces.contains(legal, own) if isinstance(legal, Space) else own in legal):
                return False
    except (KeyError, ValueError, base.MissingMethodError):
        return False
    return True


def _require_legal(env: Any, action: object) -> None:
    is_chance_outcome = env._has_chance and base.awaits_chance(env)
    if not (is_chance_outcome or ("_offers" in env.__dict__ and _was_offered(env, action))):
        with suppress(base.MissingMethodError):
            (require_legal_batch if env._vector else require_legal)(env, action)
    env.__dict__.pop("_offers", None)  # They are out of date once the action has been taken.


class _ActionCheck(list[object]):
    """The wrappers that are acting above one env. Calling it checks an action that they send."""

    def __call__(self, env: Any, action: object) -> None:
        if env._vector and backend_of(env).resets_itself and (env.is_done() & env.active).any():
            raise UsageError(
                f"{type(self[-1]).__name__} stepped a lane of {env!r} whose episode had ended, so "
                "that end would be lost. Put the wrapper inside the function of rlcore's make_vec."
            )
        try:
            _require_legal(env, action)
        except IllegalActionError as error:
            names = " or ".join(dict.fromkeys(type(sender).__name__ for sender in self))
            raise IllegalActionError(
                f"{names} sent {env!r} an illegal action. {error} Make the wrapper's "
                "action_space() and legal_action_space_mask() describe the actions that it can "
                "pass on, or use ActionTransformedEnv, which works out the mask."
            ) from None


def _breaks_own_mask(wrapper: Any, action: object) -> bool:
    try:
        if wrapper._masked:
            _require_legal(wrapper, action)
    except IllegalActionError:
        return True
    return False


def guarded(method: Callable[..., T]) -> Callable[..., T]:
    """A wrapper's `act` or `reset`, during which the actions that it sends inward are checked.

    The innermost env checks them, and so does the nearest layer that says what is legal. Nothing
    is checked if the wrapper was itself given an illegal action, since a bare env would take it.
    """
    takes_action = method.__name__ != "reset"

    @functools.wraps(method)
    def guarded_method(self: Any, /, *args: object, **kwargs: object) -> T:
        if "env" not in self.__dict__:
            return method(self, *args, **kwargs)
        rules, checks = self._answering("legal_action_space"), self._action_checks
        is_outermost = (core := id(rules.unwrapped)) not in checks
        if is_outermost and takes_action and args and _breaks_own_mask(self, args[0]):
            return method(self, *args, **kwargs)
        for key in (keys := {core, id(rules)}):
            checks.setdefault(key, _ActionCheck()).append(self)
        try:
            return method(self, *args, **kwargs)
        finally:
            for key in keys:
                checks[key].pop()
                if not checks[key]:
                    del checks[key]

    vars(guarded_method)["is_guarded"] = True
    return guarded_method

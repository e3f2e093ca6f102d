"""Refusing an illegal action that a wrapper sends inward, before the env beneath it takes it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from rlcore.envs.base import (
    AbstractEnv,
    MissingMethodError,
    action_checks,
    has_chance,
    has_lanes,
    has_players,
    is_masked,
    movers_of,
)
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.queries import require_legal
from rlcore.envs.vector.legality import require_legal_batch

T = TypeVar("T")


class _ActionCheck:
    """Checks the actions that one env is given while the wrappers in `senders` act."""

    def __init__(self) -> None:
        self.senders: list[AbstractEnv] = []

    def __call__(self, env: Any, action: object) -> None:
        try:
            _require_legal(env, action)
        except IllegalActionError as error:
            names = " or ".join(dict.fromkeys(type(sender).__name__ for sender in self.senders))
            raise IllegalActionError(
                f"{names} sent {env!r} an illegal action. {error} Make the wrapper's "
                "action_space() and legal_action_space_mask() describe the actions that it can "
                "pass on, or use ActionTransformedEnv, which works out the mask."
            ) from None


def _require_legal(env: Any, action: object) -> None:
    if has_chance(env) and has_players(env) and not (env.is_done() or movers_of(env)):
        return  # The action is a chance outcome.
    with suppress(MissingMethodError):
        (require_legal_batch if has_lanes(env) else require_legal)(env, action)


def breaks_mask(wrapper: AbstractEnv, action: object) -> bool:
    """Whether a wrapper has been given an action that its own mask forbids."""
    try:
        if is_masked(wrapper):
            _require_legal(wrapper, action)
    except IllegalActionError:
        return True
    return False


def guarded(
    method: Callable[..., T],
    rules_beneath: Callable[[Any], AbstractEnv | None],
    rewrites: bool,
    is_callers_fault: Callable[[Any, Any], bool] = breaks_mask,
) -> Callable[..., T]:
    """A wrapper's `act` or `reset`, during which the actions that it sends inward are checked.

    The innermost env checks them, and so does the nearest layer that says what is legal.

    Args:
        rules_beneath: Gives that layer for the wrapper, or None for no check.
        rewrites: Whether a user's code picks the actions that are sent. If not, and a wrapper
            above is guarded already, the nearest layer is spared a check of its own, since each
            check asks every layer beneath it for its mask.
        is_callers_fault: Whether the wrapper was itself given an illegal action, which no run does.
            Nothing is checked then, since a bare env would take that action too.
    """
    takes_action = method.__name__ != "reset"

    @functools.wraps(method)
    def guarded_method(self: AbstractEnv, /, *args: object, **kwargs: object) -> T:
        if (rules := rules_beneath(self)) is None:
            return method(self, *args, **kwargs)
        core = rules.unwrapped
        is_outermost = id(core) not in self._action_checks
        if is_outermost and takes_action and args and is_callers_fault(self, args[0]):
            return method(self, *args, **kwargs)
        keys = {id(core), id(rules)} if rewrites or is_outermost else {id(core)}
        _start_checks(self, keys)
        try:
            return method(self, *args, **kwargs)
        finally:
            _end_checks(keys)

    vars(guarded_method)["is_guarded"] = rewrites
    return guarded_method


def _start_checks(sender: AbstractEnv, keys: set[int]) -> None:
    for key in keys:
        action_checks.setdefault(key, _ActionCheck()).senders.append(sender)


def _end_checks(keys: set[int]) -> None:
    for key in keys:
        (senders := action_checks[key].senders).pop()
        if not senders:
            del action_checks[key]

"""Finding the members of a user's env or wrapper that misspell or rename one of ours."""

from __future__ import annotations

import functools
import inspect
import warnings
from types import FunctionType, MethodType

from gymnasium.spaces import Space

from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import is_ours

_LEGAL = ("legal_action_space_mask", "legal_action_space")
_ACT = ("step", "action", "step_async", "apply_action")
_OTHER_NAMES = {
    ("act",): _ACT,
    ("state",): ("observation", "observe", "observation_tensor"),
    ("state_space",): ("observation_space", "observation_spaces", "observation_spec"),
    ("action_space",): ("action_spaces", "action_spec"),
    _LEGAL: (
        *("action_masks", "action_mask", "get_action_mask", "valid_action_mask"),
        *("legal_action_mask", "legal_actions_mask", "legal_action_space_masks"),
    ),
    _LEGAL[::-1]: ("legal_actions", "get_avail_actions"),
    ("is_terminated",): ("is_terminal", "is_terminate", "terminated"),
    ("is_truncated",): ("is_truncate", "truncated"),
}
"""What other libraries call our methods. Where two of ours would do, the nearer one is first."""
_OURS = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names}
_SHORT = ("reset", "state", "reward", "is_done", "players", "render", "close")
"""Many other words are one letter away from these, such as `rest`, `stage` and `clone`."""
_LONG = (
    *(*_LEGAL, "is_terminated", "is_truncated", "state_space", "action_space", "global_state"),
    *("current_player", "active_players", "chance_outcomes", "information_state"),
)
_ALSO_DATA = frozenset({"step", "action", "observation", "terminated", "truncated"})
"""As properties, these are more often a record of the latest step."""
_PARAMETERS = {"observation": {"observation", "obs"}}
_PARAMETERS |= {name: {"action", "actions", "a"} for name in _ACT}
"""What those methods call their parameter in the other libraries."""


def unused_spellings(layer: object) -> dict[str, str]:
    """Our name for each member of `layer` that has another library's, or a typo, instead."""
    cls: type = type(layer)
    if not (classes := _users_classes(cls)):
        return {}
    own = vars(layer)
    held = (name for name in own if name in _OURS and _is_meant_as_ours(name, own[name]))
    return {name: _OURS[name][0] for name in held if not _defines(classes, name)} | _of_class(cls)


def check_spellings(layer: object) -> None:
    """Refuse each of `unused_spellings`, since the env would not do what it was written to do."""
    cls: type = type(layer)
    for theirs, ours in unused_spellings(layer).items():
        how = f"Our name for it is {ours}()"
        if ours in ("act", "state"):
            form = "act(self, action)" if ours == "act" else "state(self)"
            how = f"Define `{form}`; a wrapper calls self.env.{ours}() in it"
        message = (
            f"{type(layer).__name__}.{theirs} has no effect: rlcore never uses that name. {how}. "
            f"If it is a helper of yours, call it _{theirs}."
        )
        if theirs not in _OURS or not _defines(_users_classes(cls), theirs):
            raise UsageTypeError(message)
        warnings.warn(message, stacklevel=1)  # The user's base class may well call it.


@functools.lru_cache(256)
def _users_classes(cls: type) -> tuple[type, ...]:
    return tuple(base for base in cls.__mro__[:-1] if not is_ours(base))


@functools.lru_cache(256)
def _of_class(cls: type) -> dict[str, str]:
    classes, found = _users_classes(cls), {}
    for depth, owner in enumerate(classes):
        for name, member in vars(owner).items():
            if not _our_names(name) or _defines(classes[: depth + 1], name):
                continue
            if _is_meant_as_ours(name, member) and not _is_helper(name, member, classes):
                found[name] = _our_names(name)[0]
    return found


def _our_names(name: str) -> tuple[str, ...]:
    return _OURS.get(name) or tuple(ours for ours in (*_SHORT, *_LONG) if _is_typo(name, ours))


def _is_typo(name: str, ours: str) -> bool:
    """Whether `name` is `ours` with two letters swapped or, if long, with one wrong inside it.

    A change at either end makes a plural or another word, as in `global_stats`.
    """
    if name == ours or abs(len(name) - len(ours)) > 1:
        return False
    swapped = (ours[:i] + ours[i + 1] + ours[i] + ours[i + 2 :] for i in range(len(ours) - 1))
    return name in swapped or (ours in _LONG and bool(_shortened(name) & _shortened(ours)))


def _shortened(word: str) -> set[str]:
    """The word itself, and the word less any one of its inner letters."""
    return {word, *(word[:i] + word[i + 1 :] for i in range(1, len(word) - 1))}


def _is_meant_as_ours(name: str, member: object) -> bool:
    """Whether `member` is what that name stands for elsewhere, and not plain data."""
    if isinstance(member, property | functools.cached_property):
        return name in _OURS and name not in _ALSO_DATA
    return isinstance(member, Space | FunctionType | MethodType | staticmethod | classmethod)


def _is_helper(name: str, member: object, classes: tuple[type, ...]) -> bool:
    """Whether a method's parameters show that it is not the other library's.

    A user's base class that has our method may well call one that its subclasses supply.
    """
    if name not in _PARAMETERS or not inspect.isfunction(member):
        return False
    parameters = list(inspect.signature(member).parameters)[1:]
    is_theirs = not {*_PARAMETERS[name], "args"}.isdisjoint(parameters)
    return not parameters or (_defines(classes, name) and not is_theirs)


def _defines(classes: tuple[type, ...], theirs: str) -> bool:
    """Whether one of `classes` was written with our name for `theirs`."""
    members = (vars(owner).get(ours) for owner in classes for ours in _our_names(theirs))
    return any(callable(member) and not is_ours(member) for member in members)

"""Lets a part's attribute be either a value of its own or one of its agent's settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from rlcore.data.validation import per_class

_ABSENT = object()


class FromSettings:
    """An attribute of a `Follower` that reads a setting, until the part is given its own value.

    Args:
        setting: The setting's name, if it is not the attribute's.
    """

    def __init__(self, setting: str | None = None) -> None:
        self.setting = setting or ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.setting = name, self.setting or name

    def __get__(self, part: Follower | None, owner: type | None = None) -> Any:
        if part is None:
            return self
        if self.name in vars(part):
            return vars(part)[self.name]
        if part._followed is None:
            raise AttributeError(f"{type(part).__name__} has no {self.name} yet.")
        return getattr(part._followed, self.setting)


class SameAsSetting(FromSettings):
    """A `FromSettings` that, while it follows the setting, assigns the setting too."""

    def __set__(self, part: Follower, value: object) -> None:
        if part._followed is None or self.name in vars(part):
            vars(part)[self.name] = value
        else:
            part._followed._assign_settings({self.setting: value})


class Follower:
    """A part that is built with plain values, and whose `FromSettings` attributes follow settings.

    Attributes:
        _followed: The settings that it follows.
        _sole_source: The same, if it has no value of its own. Code that runs at every step reads
            `(self._sole_source or self).name`, which costs no call.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_followed", "_sole_source")
    _followed: Any = None
    _sole_source: Any = None

    def _inner_parts(self) -> Iterable[object]:
        """The parts within this one that may follow settings too."""
        return ()


def follow(whole: object, settings: Any, first: object = None) -> None:
    """Have a part, and those within it, follow the settings that they were built from.

    An attribute follows a setting if it has that setting's value, or is None.

    Args:
        first: `settings` as they began. A part that follows a copy of those moves over too.
    """
    for part in parts_of(whole):
        if isinstance(part, Follower):
            _follow(part, settings, first)


def _follow(part: Follower, settings: Any, first: object) -> None:
    own, attributes = vars(part), _attributes_of(type(part))
    is_settled = part._followed is None or part._followed is settings
    for attribute in attributes:
        if attribute.name not in own and is_settled:
            continue
        value = getattr(part, attribute.name)
        sources = [settings] if attribute.name in own else [settings, first]
        matches = value is None or value in [
            getattr(s, attribute.setting, _ABSENT) for s in sources
        ]
        if matches and hasattr(settings, attribute.setting):
            own.pop(attribute.name, None)
        else:
            own[attribute.name] = value
    part._followed = settings
    part._sole_source = None if any(each.name in own for each in attributes) else settings


def parts_of(part: object) -> Iterator[object]:
    """A part and all the parts within it."""
    yield part
    for inner in part._inner_parts() if isinstance(part, Follower) else ():
        yield from parts_of(inner)


def followed_by(whole: object) -> set[str]:
    """The names of the settings that a part, and those within it, read now."""
    return {
        attribute.setting
        for part in parts_of(whole)
        for attribute in _attributes_of(type(part))
        if attribute.name not in vars(part)
    }


@per_class
def _attributes_of(cls: type) -> list[FromSettings]:
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    return [member for member in members.values() if isinstance(member, FromSettings)]

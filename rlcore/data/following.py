"""Lets a part's attribute be either a value of its own or one of its agent's settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from rlcore.data.validation import per_class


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
    """Like `FromSettings`, except that assigning the attribute assigns the setting it follows."""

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


def follow(whole: object, settings: Any, first: object = None) -> set[str]:
    """Have a part, and those within it, follow the settings. Return the names that they follow.

    An attribute starts to follow a setting if it has that setting's value, or is None.

    Args:
        first: `settings` before anything was assigned. A part that follows another object with
            those values switches to `settings` too.
    """
    parts = (part for part in parts_of(whole) if isinstance(part, Follower))
    return {name for part in parts for name in _follow(part, settings, first)}


def _follow(part: Follower, settings: Any, first: object) -> list[str]:
    own, attributes = vars(part), _attributes_of(type(part))
    has_other_settings = part._followed is not None and part._followed is not settings
    for attribute in attributes:
        if attribute.name in own or has_other_settings:
            sources = [settings] if attribute.name in own else [settings, first]
            accepted = [None, *(getattr(source, attribute.setting, None) for source in sources)]
            value = own[attribute.name] = getattr(part, attribute.name)
            if hasattr(settings, attribute.setting) and value in accepted:
                del own[attribute.name]
    followed = [attribute.setting for attribute in attributes if attribute.name not in own]
    part._followed = settings
    part._sole_source = settings if len(followed) == len(attributes) else None
    return followed


def parts_of(part: object) -> Iterator[object]:
    """A part and all the parts within it."""
    yield part
    for inner in part._inner_parts() if isinstance(part, Follower) else ():
        yield from parts_of(inner)


@per_class
def _attributes_of(cls: type) -> list[FromSettings]:
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    return [member for member in members.values() if isinstance(member, FromSettings)]

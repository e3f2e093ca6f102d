"""`Stateful`, which gives a class `state_dict` and `load_state_dict`, and what overrides need."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from rlcore._persist import migrations, names, nodes, values
from rlcore._persist.capturing import Capture, ForResume, Remote, capture, has_own_state_dict
from rlcore._persist.keeper import Keeper
from rlcore._persist.names import stored
from rlcore._persist.nodes import TAG, equal
from rlcore._persist.restoring import Restorer, Saved, restore

__all__ = ["TAG", "ForResume", "Keeper", "Remote", "Saved", "capture", "equal", "restore"]


class HasState(Protocol):
    """Anything with the two methods, such as a torch module."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> object: ...


class Stateful:
    """Gives a class `state_dict` and `load_state_dict` over its attributes.

    A class of the library whose state is more than its attributes overrides `_state_to_save` and
    `_load_state`. Only users override the two public methods.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ()
    """Attributes that are limits, caches or handles, not progress. Subclasses add to them."""

    _restored_whole: ClassVar[bool] = False
    """Whether a resume also restores the values that the run never changed, as for an env."""

    _comes_back_as_copy: ClassVar[bool] = False
    """Whether it has a `_blank_copy`."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of this object's data.

        That is numbers, strings, arrays, tensors, generators, modules, optimisers, data frames, and
        the objects and containers that hold them. Functions and open files are left out.
        """
        state = Capture().state_of(self)
        if has_own_state_dict(type(self)):
            state[nodes.EXTENDED] = migrations.VERSION
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        state = migrations.upgraded_state_dict(type(self), state)
        self._load_state(Saved(Restorer(state, {"self": self}), state))

    def _state_to_save(self) -> dict[str, Any]:
        """The live values that are this object's state, by key. Nothing is copied here."""
        cls: type = type(self)
        own, left_out = values.attributes(self), names.unsaved(cls)
        return {names.key_for(cls, k): v for k, v in own.items() if k not in left_out}

    def _load_state(self, saved: Saved) -> None:
        """Restore the attributes. An override first takes the keys that are not attributes."""
        saved.restorer.attributes(self, saved.nodes)

    def _blank_copy(self) -> Stateful | None:
        """Something to load the saved state of one of this object's snapshots into."""
        return None


@stored("rng", optional=["rng"])
class Seeded(Stateful):
    """Gives a class a generator of its own."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator to draw all randomness from, so that one seed fixes a run."""
        return np.random.default_rng()

    def seed(self, seed: int) -> None:
        """Restart `self.rng` from `seed`."""
        self.rng = np.random.default_rng(seed)


class BorrowedGenerator:
    """The `rng` of a view, which is that of the env in the named attribute."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, view: object, cls: type | None = None) -> Any:
        return self if view is None else getattr(view, self.name).rng


def load(part: HasState, state: Mapping[str, Any], version: int) -> None:
    """`part.load_state_dict`, for a state that was stored in that version of the formats."""
    Restorer(state, {"self": part}).load(part, state, version)

"""`Backend`: what steps the lanes of a `VectorEnv`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from rlcore._persist.names import stored
from rlcore._persist.state import Stateful
from rlcore.envs.base import AbstractEnv, Player
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.batch import LaneBatch
from rlcore.envs.vector.devices import to_numpy, to_tensor

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass
class LaneSpaces:
    """What all lanes share. The spaces are by player, and a single agent's key is None."""

    states: dict[Player, AnySpace]
    actions: dict[Player, AnySpace]
    has_global_state: bool = False

    @functools.cached_property
    def are_alike(self) -> bool:
        """Whether all players have the same spaces, so that their rows can share an array."""
        states, actions = list(self.states.values()), list(self.actions.values())
        return all(s == states[0] for s in states) and all(a == actions[0] for a in actions)


class Attribute(NamedTuple):
    """One lane's attribute. A bound method can't leave a worker, so it comes without its value."""

    is_method: bool
    value: Any

    @staticmethod
    def of(value: object) -> Attribute:
        """The attribute that has this value."""
        is_method = inspect.isroutine(value) and hasattr(value, "__self__")
        return Attribute(is_method, None if is_method else value)


@stored("active")
class Backend(Stateful):
    """Steps `n` lanes, and returns what they then show as a new `LaneBatch`.

    It keeps no batch and answers no queries. A method that changes the lanes is given the batch
    that they showed before, and `lanes` is then a bool array. Attributes take a list of indices.

    Attributes:
        active: The lanes that take part in the next step. The others show what they did before.
    """

    takes_rows = False
    """Whether `step` gets a list with each lane's action, in place of a batch of arrays."""
    takes_turns = False
    """Whether each lane has a player to move, so that the batch has `turns`."""
    can_pause = False
    """Whether a lane in mid-episode waits unchanged while it is not `active`."""
    device: torch.device | None = None
    """Where the simulator wants its actions, if it takes tensors."""
    passes_tensors = False
    """Whether `step` only hands its actions on, so that they may be arrays or tensors."""
    _unsaved: ClassVar[tuple[str, ...]] = ("n", "spaces", "device")

    def __init__(self, n: int, spaces: LaneSpaces) -> None:
        self.n, self.spaces, self.active = n, spaces, np.ones(n, bool)

    def native(self, flags: object) -> Any:
        """A flag for each lane, as the simulator's own code takes it."""
        return to_numpy(flags) if self.device is None else to_tensor(flags, self.device)

    def seed(self, seed: int) -> None:
        """Give each lane a seed of its own, derived from `seed`."""

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        """Start new episodes in `lanes`. Without a batch, all lanes start afresh."""
        raise NotImplementedError

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        """Take a step in each active lane."""
        raise NotImplementedError

    def truncate(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        """End the episodes in `lanes`, as a time limit would."""
        return batch.truncating(lanes)

    def set_active(self, lanes: np.ndarray) -> None:
        """Have only these lanes take the steps that follow."""
        self.active = lanes

    def require_lane_resets(self) -> None:
        """Refuse if a lane can't be reset in mid-episode while the others go on."""

    def will_be_masked(self) -> bool:
        """Whether the lanes restrict their actions, before a reset has shown it."""
        return False

    def completed(self, batch: LaneBatch) -> LaneBatch:
        """A batch that is not whole, with what the waiting players see filled in."""
        raise NotImplementedError

    def head_start(self, lane: int, player: Player) -> float:
        """What a player that takes turns was paid before its first move."""
        return 0.0

    def refreshed(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        """The batch after an attribute has been set in `lanes`."""
        return batch

    def with_ends(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        """The batch, with the ends that `lanes` have come to since their step."""
        return batch

    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        """A restored batch, with the legal sets that were not stored."""
        return batch

    def get_attr(self, name: str, lanes: list[int]) -> list[Any]:
        """Each lane's value of an attribute."""
        raise NotImplementedError

    def set_attr(self, name: str, value: object, lanes: list[int]) -> None:
        """Give each lane the whole of `value`."""
        raise NotImplementedError

    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: list[int]
    ) -> list[Any]:
        """Each lane's result of a method."""
        raise NotImplementedError

    def peek(self, name: str, lane: int) -> Attribute:
        """`get_attr` for one lane, where the attribute may be a method."""
        return Attribute.of(self.get_attr(name, [lane])[0])

    def copy_lane(self, lane: int) -> AbstractEnv | None:
        """One lane as an independent single env, or None if the lanes can't be taken apart."""
        return None

    def copy_memo(self) -> dict[int, Any]:
        """The copies of those parts that a deep copy can't make, by the id of the original."""
        return {}

    def unstorable(self) -> str | None:
        """What keeps these lanes from being restored in mid-episode, if anything does."""
        return None

    def fresh_states(self) -> list[Any] | None:
        """Each lane's state, asked anew, by which a resume is checked. None if it can't ask."""
        return self.call("state", (), {}, list(range(self.n)))

    def layers(self) -> list[Any]:
        """The envs in this process that the lanes are made of."""
        return []

    def close(self) -> None:
        """Release whatever the lanes hold."""

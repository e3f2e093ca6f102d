"""`Backend`, which steps the lanes of a `VectorEnv`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Dict, Tuple

from rlcore._persist.names import stored
from rlcore._persist.state import Stateful
from rlcore._persist.values import is_tensor
from rlcore.envs import spaces
from rlcore.envs.base import AbstractEnv, Player, ask
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.queries import require_space, seats
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.batch import LaneBatch
from rlcore.envs.vector.devices import on_host, to_numpy, to_tensor


@dataclasses.dataclass
class LaneSpaces:
    """What all lanes share. The spaces are by player, and a single agent's key is None."""

    states: dict[Player, AnySpace]
    actions: dict[Player, AnySpace]
    has_global_state: bool = False

    @staticmethod
    def of(env: AbstractEnv, has_global_state: bool) -> LaneSpaces:
        """The spaces that `env` gives."""

        def by_player(name: str) -> dict[Player, AnySpace]:
            return {p: require_space(env, name, ask(getattr(env, name), p)) for p in seats(env)}

        return LaneSpaces(by_player("state_space"), by_player("action_space"), has_global_state)

    @functools.cached_property
    def are_alike(self) -> bool:
        """Whether all players have the same spaces, so that their rows can share an array."""
        states, actions = list(self.states.values()), list(self.actions.values())
        return all(s == states[0] for s in states) and all(a == actions[0] for a in actions)


class BoundMethod:
    """Stands for a lane's method, which could leave a worker only with a copy of its env."""


def unless_method(value: object) -> object:
    """`value`, or the class `BoundMethod` if it is one."""
    return BoundMethod if inspect.isroutine(value) and hasattr(value, "__self__") else value


@stored("active")
class Backend(Stateful):
    """Steps `n` lanes, and returns what they then show as a new `LaneBatch`.

    It keeps no batch and answers no queries. A method that changes the lanes is given the batch
    that they showed before, and `lanes` is then a bool array. Attributes take a list of indices.

    Attributes:
        active: The lanes that take part in the next step. The others show what they did before.
    """

    takes_rows = False
    """Whether `step` gets `action_rows`, in place of `action_arrays`."""
    takes_turns = False
    """Whether each lane has a player to move, so that the batch has `turns`."""
    can_pause = False
    """Whether a lane in mid-episode waits unchanged while it is not `active`."""
    resets_itself = False
    """Whether a lane whose episode has ended starts another if it is stepped."""
    device: Any = None
    """The torch device on which the simulator wants its actions, if it takes tensors."""
    passes_tensors = False
    """Whether `step` only hands its actions on, so that they may be arrays or tensors."""
    inner: Any = None
    """For a wrapper's backend, the lanes that it wraps."""
    _unsaved: ClassVar[tuple[str, ...]] = ("n", "spaces", "device")

    def __init__(self, n: int, spaces: LaneSpaces) -> None:
        self.n, self.spaces, self.active = n, spaces, np.ones(n, bool)

    def seed(self, seed: int) -> None:
        """Give each lane a seed of its own, derived from `seed`."""

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        """Start new episodes in `lanes`. Without a batch, all lanes start afresh."""
        raise NotImplementedError

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        """Take a step in each active lane."""
        raise NotImplementedError

    def set_active(self, lanes: np.ndarray) -> None:
        """Have only these lanes take the steps that follow."""
        self.active = lanes

    def require_lane_resets(self) -> None:
        """Refuse if a lane can't be reset in mid-episode while the others go on."""

    def will_be_masked(self) -> bool:
        """Whether the lanes restrict their actions, before a reset has shown it."""
        return False

    def with_ends(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        """The batch, with the ends that `lanes` have come to since their step."""
        return batch

    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        """A restored batch, with the legal sets that were not stored."""
        return batch

    def get_attr(self, lanes: list[int], name: str) -> list[Any]:
        """Each lane's value of an attribute."""
        raise NotImplementedError

    def set_attr(self, batch: LaneBatch | None, lanes: list[int], name: str, value: object) -> Any:
        """Give each lane the whole of `value`, and return the batch that they then show."""
        raise NotImplementedError

    def call(self, lanes: list[int], name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Each lane's result of a method."""
        raise NotImplementedError

    def peek(self, lane: int, name: str) -> object:
        """One lane's value of an attribute, or `BoundMethod`."""
        return unless_method(self.get_attr([lane], name)[0])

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
        return self.call(list(range(self.n)), "state")

    def layers(self) -> list[Any]:
        """The envs in this process that the lanes are made of."""
        return []

    def close(self) -> None:
        """Release whatever the lanes hold."""

    def native(self, flags: object) -> Any:
        """A flag for each lane, as the simulator's own code takes it."""
        return to_numpy(flags) if self.device is None else to_tensor(flags, self.device)

    def action_rows(self, batch: LaneBatch, actions: Any) -> list[Any]:
        """A list with what each lane's `act` takes, however the actions were given."""
        each = self.spaces.actions
        if self.takes_turns and not (isinstance(actions, list) or self.spaces.are_alike):
            raise IllegalActionError(
                f"The players of {self!r} have different spaces, so it needs a list with the "
                f"action of each lane's player to move, got {actions!r}."
            )
        if None in each or self.takes_turns:
            return self.unstacked(next(iter(each.values())), actions)
        rows: list[Any] = [{} for _ in range(self.n)]
        for player in self._movers(batch, actions):
            own = self.unstacked(each[player], actions[player])
            for lane in batch.on_host[player].playing.nonzero()[0].tolist():
                rows[lane][player] = own[lane]
        return rows

    def action_arrays(self, batch: LaneBatch, actions: Any) -> Any:
        """Arrays or tensors with a row for each lane. With several players, a dict of them."""
        if None in (each := self.spaces.actions):
            return self._stacked(each[None], actions)
        self._movers(batch, actions)
        return {p: self._stacked(space, actions[p]) for p, space in each.items() if p in actions}

    def unstacked(self, space: AnySpace, actions: object) -> list[Any]:
        """Each lane's member of `space`, from a batch."""
        with suppress(TypeError, KeyError, IndexError):
            if len(rows := spaces.unstack(space, on_host(actions))) == self.n:
                return rows
        raise IllegalActionError(
            f"{self!r} needs an action for each of its {self.n} lanes, got {actions!r}. A "
            "policy with batched = True returns them all at once."
        )

    def _stacked(self, space: AnySpace, actions: Any) -> Any:
        """A batch of members of `space`, on this backend's device if it has one."""
        if space.shape is None and isinstance(space, Dict | Tuple):
            if not (isinstance(actions, dict | tuple) and spaces.has_parts(space, actions)):
                actions = spaces.stack(space, self.unstacked(space, actions))
            return spaces.map_parts(self._stacked, space, actions)
        if not is_batch_of(space, actions, self.n):
            actions = spaces.stack(space, self.unstacked(space, actions))
        elif type(actions) is not np.ndarray and not self.passes_tensors:
            actions = actions.detach() if self.device else self._stacked(space, to_numpy(actions))
        return actions if self.device is None else to_tensor(actions, self.device, space.dtype)

    def _movers(self, batch: LaneBatch, actions: object) -> list[Player]:
        """The players that are to act in some lane, having checked that `actions` has theirs."""
        movers = [p for p, own in batch.on_host.items() if (own.playing & self.active).any()]
        if not isinstance(actions, Mapping) or not all(player in actions for player in movers):
            raise IllegalActionError(
                f"{self!r} needs a dict with a batch of actions for each of the players "
                f"{movers}, got {actions!r}."
            )
        return movers


def is_batch_of(space: AnySpace, actions: Any, n: int) -> Any:
    """Whether `actions` is an array or tensor of the shape and kind of number that lanes take."""
    if (dtype := space.dtype) is None or (shape := space.shape) is None:
        return False
    if type(actions) is np.ndarray:
        return actions.shape == (n, *shape) and actions.dtype.kind == dtype.kind
    is_shaped = is_tensor(actions) and actions.shape == (n, *shape)
    return is_shaped and actions.is_floating_point() == (dtype.kind == "f")

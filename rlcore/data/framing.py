"""`Framing`: how a plant's readings become a state, and how far an action may move.

A state is the current reading, then the earlier readings, then the earlier actions, each latest
first. In a reading, a text column takes one entry for each of its labels.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import checks, limits
from rlcore._base.checks import UsageError
from rlcore.data.memory import require_memory
from rlcore.envs.spaces import AnySpace


@dataclasses.dataclass(frozen=True)
class Framing:
    """What a dataset's states hold and, once an agent is fitted, the range that it has seen.

    Attributes:
        width: How many entries a reading has; `action_width` is the same for an action.
        texts: For each text column, its first entry and how many it has.
        exogenous: The entries that actions don't move.
        usual_action: The action that is assumed before the first, where that is unknown.
        guide: With `max_change`, the weights of a linear controller that the log keeps close to.
        leeway: How far from the guide's action a policy may act.
        low: With `high`, the range of each entry of a reading.
    """

    width: int
    action_width: int = 0
    history: int = 0
    max_change: tuple[float, ...] = ()
    exogenous: tuple[int, ...] = ()
    texts: tuple[tuple[int, int], ...] = ()
    usual_action: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    guide: tuple[tuple[float, ...], ...] = dataclasses.field(default=(), compare=False)
    leeway: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    low: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    high: tuple[float, ...] = dataclasses.field(default=(), compare=False)

    def to_json(self) -> str:
        """The form in which agents and datasets store it."""
        return json.dumps(dataclasses.asdict(self))

    @property
    def action_lags(self) -> int:
        """How many earlier actions a state holds. A limit on moves needs the last."""
        return max(self.history, int(bool(self.max_change)))

    @property
    def readings_end(self) -> int:
        """Where in a state the actions begin."""
        return self.width * (self.history + 1)

    @property
    def size(self) -> int:
        """How many entries a state has."""
        return self.readings_end + self.action_lags * self.action_width

    @property
    def last_action(self) -> slice:
        """Where a state holds the action before it."""
        return slice(self.readings_end, self.readings_end + self.action_width)

    def first(self, readings: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        """The first states, whose history repeats the reading and the action."""
        before = np.array(self.usual_action if actions is None else actions, np.float32, ndmin=2)
        before = np.broadcast_to(before, (len(readings), before.shape[1]))
        parts = [readings] * (self.history + 1) + [before] * self.action_lags
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def pieces(self, states: Any, actions: Any, readings: Any) -> list[Any]:
        """The next states in parts, to be joined on the last axis: arrays, or tensors."""
        parts = [readings, states[..., : self.readings_end - self.width]]
        if self.action_lags:
            parts += [actions, states[..., self.readings_end : self.size - self.action_width]]
        return parts

    def following(
        self, states: np.ndarray, actions: np.ndarray, readings: np.ndarray
    ) -> np.ndarray:
        """The states after `actions` have led to `readings`."""
        flat = np.asarray(actions, np.float32).reshape(len(actions), -1)  # They may be listed.
        return np.concatenate(self.pieces(states, flat, readings), axis=1, dtype=np.float32)

    def named(self, states: np.ndarray) -> np.ndarray:
        """The columns that the user named. A text column is the index of its label, once sorted."""
        readings = states[:, : self.width]
        for start, size in reversed(self.texts):
            place = readings[:, start : start + size].argmax(1)[:, None].astype(readings.dtype)
            readings = np.hstack([readings[:, :start], place, readings[:, start + size :]])
        return readings

    def limited(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The nearest actions that move no further than `max_change`, after rounding too."""
        if not self.max_change:
            return actions
        last = states[:, self.last_action].astype(float)
        ends = []
        for sign in (-1, 1):
            end = (last + sign * np.array(self.max_change)).astype(np.float32)
            is_past = abs(end - last) > self.max_change
            ends.append(np.where(is_past, np.nextafter(end, last.astype(np.float32)), end))
        flat = np.clip(actions.reshape(len(actions), -1), *ends)
        return np.asarray(flat.reshape(actions.shape), actions.dtype)

    def reach(self, space: AnySpace) -> np.ndarray:
        """`max_change`, or the width of the action space where that is less."""
        assert isinstance(space, Box)
        span = (space.high - space.low).ravel().astype(float)
        return np.asarray(np.minimum(self.max_change, np.where(span > 0, span, 1)))

    def _choice(self, space: AnySpace, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The middle and half the width of the actions that a policy picks from in each state."""
        assert isinstance(space, Box)
        last, reach = states[:, self.last_action], self.reach(space)
        if not self.guide:
            return last, reach
        weights, leeway = np.array(self.guide), np.array(self.leeway)
        aim = (states @ weights[:-1] + weights[-1]).clip(space.low.ravel(), space.high.ravel())
        return aim.clip(last - reach + leeway, last + reach - leeway), leeway

    def moves(self, space: AnySpace, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Actions on the scale on which a policy picks from -1 to 1. Logged ones may lie beyond."""
        middle, radius = self._choice(space, states)
        moves = (actions.reshape(len(actions), -1) - middle) / radius
        if self.guide:  # With a narrow leeway a few moves would be huge, so compress them.
            moves = moves.clip(-1, 1) * (1 + np.log(abs(moves).clip(1)))
        return np.asarray(moves, np.float32)

    def moved(self, space: AnySpace, states: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """The flat actions that such moves stand for, within the limit and the bounds."""
        assert isinstance(space, Box)
        middle, radius = self._choice(space, states)
        actions = self.limited(states, (middle + moves.clip(-1, 1) * radius).astype(np.float32))
        return np.asarray(actions.clip(space.low.ravel(), space.high.ravel()))

    @functools.cached_property
    def constants(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries of a state whose column never changed, and their values."""
        low, high = (np.tile(end, self.history + 1) for end in (self.low, self.high))
        return np.flatnonzero(low == high), low[low == high]

    def pinned(self, states: np.ndarray) -> np.ndarray:
        """`states`, changed in place to hold the logged value of each constant column."""
        places, values = self.constants
        if len(places):
            states[:, places] = values
        return states

    def widened(self, states: np.ndarray, keeps_constants: bool = False) -> Framing:
        """A framing whose range also holds these states; this one if it does already.

        Args:
            keeps_constants: A column that never changed goes on counting as constant.
        """
        low, high = states[:, : self.width].min(0), states[:, : self.width].max(0)
        if self.low:
            if keeps_constants:
                low, high = np.where(np.equal(self.low, self.high), self.low, [low, high])
            if (low >= self.low).all() and (high <= self.high).all():
                return self
            low, high = np.minimum(low, self.low), np.maximum(high, self.high)
        return dataclasses.replace(self, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def state_names(self, readings: Sequence[str], actions: Sequence[str]) -> list[str]:
        """A name for each entry of a state."""
        lags = [(readings, self.history), (actions, self.action_lags)]
        past = (f"{n}[t-{lag + 1}]" for names, k in lags for lag in range(k) for n in names)
        return [*readings, *past]

    def stacked(
        self, readings: np.ndarray, actions: np.ndarray, following: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The states and next states of logged rows. `ends` marks the rows before a break."""
        if self.size == self.width:
            return readings, following
        what = f"history={self.history:,} for {len(readings):,} rows"
        require_memory(8 * len(readings) * self.size, what, "Lower history.")
        rows, flat = np.arange(len(readings)), actions.reshape(len(actions), -1)
        first = np.maximum.accumulate(np.where(np.append(True, ends[:-1]), rows, 0))
        states, at = np.empty((len(rows), self.size), np.float32), 0
        lags = [(readings, range(self.history + 1)), (flat, range(1, self.action_lags + 1))]
        for values, each in lags:
            for lag in each:
                states[:, at : (at := at + values.shape[1])] = values[np.maximum(rows - lag, first)]
        return states, self.following(states, flat, following)


@functools.lru_cache(64)
def parsed(text: str) -> Framing:
    """The reverse of `to_json`."""

    def frozen(value: object) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return Framing(**{key: frozen(value) for key, value in json.loads(text).items()})


class Framed:
    """Gives a stored class a `framing`, which it keeps as text under `_framing`."""

    _framing = ""

    @property
    def framing(self) -> Framing | None:
        """How its states are made from a log's readings, or None if that is unknown."""
        return parsed(self._framing) if self._framing else None


def give_framing(owner: Framed, framing: Framing | None) -> None:
    """Set `owner.framing`."""
    if framing is not None:
        vars(owner)["_framing"] = framing.to_json()


def framed_input(policy: Framed, states: Any, learns: bool = False) -> Any:
    """Give each column that was constant in the log its logged value, in place.

    With `learns`, the states widen the policy's range, so a column that varies stops being fixed.
    """
    if (framing := policy.framing) is None:
        return states
    if learns and np.isfinite(states).all():
        if (wider := framing.widened(states, drops_constants(policy))) is not framing:
            give_framing(policy, framing := wider)
    return framing.pinned(states)


def drops_constants(policy: Framed) -> bool:
    """Whether its learner has scaled the constant columns to 0 for good."""
    return isinstance(learner := getattr(policy, "learner", None), Framed) and bool(learner.framing)


def checked_history(history: object) -> int:
    """The `history` argument, as a number."""
    return limits.within("history", checks.count("history", history, 0), limits.HISTORY)


def checked_max_change(given: object, names: Sequence[object]) -> tuple[float, ...]:
    """The `max_change` argument, as a number for each action column."""
    if given is None:
        return ()
    each = list(given) if isinstance(given, list | tuple | np.ndarray) else [given] * len(names)
    if len(each) != len(names):
        raise UsageError(
            f"max_change takes one number, or a list with one for each of {list(names)}; got "
            f"{given!r}."
        )
    if any(limit is None for limit in each):
        raise UsageError(f'max_change has None in {given!r}. For no limit, write float("inf").')
    return tuple(min(checks.positive("max_change", limit), 1e30) for limit in each)


def describe(framing: Framing | None) -> str:
    """The settings that shape a state, for a message."""
    limit = list(framing.max_change) if framing and framing.max_change else None
    return f"history={framing.history if framing else 0} and max_change={limit}"

"""What `agent.controller()` returns: an agent for a loop of the user's own."""

from __future__ import annotations

import copy
import warnings
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from rlcore._base.checks import UsageError
from rlcore.data.columns import by_name
from rlcore.data.framing import Framing
from rlcore.data.signature import as_rows, has_rows, outside
from rlcore.policies.learned import LearnedPolicy, require_finite

_SLACK = 0.01  # A value may lie this share of its column's range outside it with no warning.


class Controller:
    """Gives the greedy action for each observation in turn, and keeps what the agent remembers.

    It acts with the agent's current weights, and changes nothing of the agent.
    """

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    def __call__(self, observation: object, mask: object = None) -> Any:
        """The action for the next observation of the episode, or for each of a batch of streams."""
        return self._agent.predict(observation, mask)

    def reset(self) -> None:
        """Forget the episode so far. Call it when a new one starts."""

    def __repr__(self) -> str:
        return f"{self._agent!r}.controller()"


class GuardedController(Controller):
    """The controller of an agent that was fitted to a log.

    It takes the log's columns, keeps their history, and warns of values outside the logged range.
    """

    def __init__(self, agent: Any, policy: LearnedPolicy) -> None:
        super().__init__(agent)
        self._policy = policy
        self.reset()

    @property
    def _framing(self) -> Framing:
        assert self._policy.framing is not None
        return self._policy.framing

    def reset(self, previous_action: ArrayLike | dict[str, float] | None = None) -> None:
        """Forget the history. Call it at a start, and after any gap in the readings.

        Args:
            previous_action: Where the actuators stand now, in order or by name. The first action
                stays within `max_change` of it. By default, the log's median action.
        """
        self._before = None if previous_action is None else self._checked(previous_action)
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        self._warned = np.zeros(self._framing.width, bool)

    def __call__(self, observation: object, mask: object = None) -> Any:
        """The action for the current reading: the state's columns, in order or by name."""
        framing = self._framing
        space = Box(-np.inf, np.inf, (framing.width,))
        given = by_name(self._policy.state_names[: framing.width], observation)
        is_batch = has_rows(space, given)
        if framing.size > framing.width and np.shape(given)[-1:] == (framing.size,):
            # A learned env's state already includes the history.
            given = np.asarray(given)[..., : framing.width]
        readings = as_rows(space, given, is_batch)
        require_finite(readings)
        self._guard(readings)
        states = self._states(readings) if framing.action_lags else readings
        action = self._agent.predict(states if is_batch else states[0], mask)
        if framing.action_lags:
            self._last = states, np.array(action, np.float32).reshape(len(states), -1)
        return action

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # The history is never changed in place, so it can be shared.

    def _states(self, readings: np.ndarray) -> np.ndarray:
        framing = self._framing
        earlier = self._before if self._last is None else self._last[0]
        is_for_all = self._last is None and earlier is not None and len(earlier) == 1
        if earlier is not None and not is_for_all and len(earlier) != len(readings):
            raise UsageError(
                f"The controller follows {len(earlier)} streams, but got {len(readings)} "
                "observations. Call reset() first."
            )
        if self._last is None:
            return framing.first(readings, self._before)
        return framing.following(*self._last, readings)

    def _checked(self, action: object) -> np.ndarray | None:
        space, width = self._policy.spaces.action, self._framing.action_width
        if not self._framing.action_lags:
            return None
        given = by_name(self._policy.action_names, action)
        try:
            rows = np.array(given, np.float32)
            rows = rows.reshape(-1 if rows.ndim > 1 else 1, width)
        except (TypeError, ValueError):
            rows = np.full((1, width), np.nan, np.float32)
        if outside(rows.reshape(-1, *space.shape or ()), space).any():
            raise UsageError(f"previous_action must be an action of {space}, got {action!r}.")
        return rows

    def _guard(self, readings: np.ndarray) -> None:
        """Warn once each time that a column leaves its range."""
        low, high = np.array(self._framing.low), np.array(self._framing.high)
        slack = _SLACK * (high - low)
        strays = (readings < low - slack) | (readings > high + slack)
        names = self._policy.state_names
        for i in np.flatnonzero(strays.any(0) & ~self._warned):
            name, value = repr(names[i]) if names else f"Column {i}", readings[strays[:, i], i][0]
            known = f"the logged range, {low[i]:g} to {high[i]:g}, so the action is a guess"
            if low[i] == high[i]:
                known = f"the logged range: it was always {low[i]:g}, so the action ignores it"
            warnings.warn(f"{name} is {value:g}, outside {known}.", stacklevel=3)
        self._warned = strays.any(0)

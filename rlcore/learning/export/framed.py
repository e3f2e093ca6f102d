"""The controller of an agent that was fitted to a log, as one torch module."""

from __future__ import annotations

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlcore.data.framing import Framing
from rlcore.policies import LearnedPolicy, Spaces

_GIVEN, _RUNNING = 1.0, 2.0


def framing_in(policy: LearnedPolicy) -> Framing | None:
    """Return the policy's framing if the exported file must apply it, and otherwise None."""
    framing = policy.framing
    return framing if framing and (framing.action_lags or len(framing.constants[0])) else None


def shown_spaces(policy: LearnedPolicy) -> Spaces:
    """Return the spaces as the file's caller sees them, with no history in the observations."""
    if (framing := policy.framing) is None or not framing.action_lags:
        return policy.spaces
    return Spaces(Box(-np.inf, np.inf, (framing.width,)), policy.spaces.action)


def history_size(framing: Framing | None) -> int:
    """The length of the file's memory input, which holds a mark, the last action and state."""
    return 1 + framing.action_width + framing.size if framing and framing.action_lags else 0


class FramedModule(nn.Module):
    """Wraps `greedy` to keep the history, fix the constant columns and limit each change.

    The memory's mark is 0 at a start, 1 at a start whose previous action is given, and then 2.
    """

    def __init__(self, greedy: nn.Module, policy: LearnedPolicy, framing: Framing) -> None:
        super().__init__()
        self.greedy, self.framing = greedy, framing
        places, values = framing.constants
        pins = np.full(framing.size, np.nan)
        pins[places] = values
        self.is_pinned, self.pins = torch.tensor(~np.isnan(pins)), _tensor(np.nan_to_num(pins))
        self.usual = _tensor(framing.usual_action)
        if framing.max_change and isinstance(space := policy.spaces.action, Box):
            learned = getattr(policy.learner, "framing", None) or framing
            self.low, self.high = _tensor(space.low.ravel()), _tensor(space.high.ravel())
            self.centre, self.radius = map(_tensor, policy.spaces.centre_and_radius)
            self.reach = _tensor(framing.reach(space))
            self.leeway = _tensor(learned.leeway) if learned.guide else self.reach
            self.guide = torch.tensor(learned.guide, dtype=torch.float64) if learned.guide else None

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        readings, *rest = inputs
        framing, m = self.framing, self.framing.action_width
        if not framing.action_lags:
            return tuple(self.greedy(torch.where(self.is_pinned, self.pins, readings), *rest))
        memory, *mask = rest
        mark, last, earlier = memory[:, :1], memory[:, 1 : 1 + m], memory[:, 1 + m :]
        last = torch.where(mark >= _GIVEN, last, self.usual)
        first = torch.cat([readings] * (framing.history + 1) + [last] * framing.action_lags, dim=1)
        later = torch.cat(framing.pieces(earlier, last, readings), dim=1)
        states = torch.where(self.is_pinned, self.pins, torch.where(mark >= _RUNNING, later, first))
        (action,) = self.greedy(states, *mask)
        flat = action.reshape(-1, m).float()
        if framing.max_change:
            flat = self._moved(states, last, (flat - self.centre) / self.radius)
            action = flat.reshape(-1, *action.shape[1:]).to(action.dtype)
        return action, torch.cat([mark * 0 + _RUNNING, flat, states], dim=1)

    def _moved(self, states: Tensor, last: Tensor, moves: Tensor) -> Tensor:
        """`Framing.moved`, in torch."""
        middle, spare = last, self.reach - self.leeway
        if self.guide is not None:
            aim = (states.double() @ self.guide[:-1] + self.guide[-1]).float()
            middle = _within(_within(aim, self.low, self.high), last - spare, last + spare)
        limit = self.reach - 2e-7 * (last.abs() + self.reach)  # So that rounding can't pass it.
        actions = _within(middle + moves * self.leeway, last - limit, last + limit)
        return _within(actions, self.low, self.high)


def _within(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(x, low), high)


def _tensor(values: object) -> Tensor:
    return torch.tensor(np.array(values, np.float32))

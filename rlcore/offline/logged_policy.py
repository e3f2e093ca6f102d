"""The policy of an offline agent: it keeps to the log's `max_change`, and keeps its `history`."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box
from torch import nn
from typing_extensions import TypeVar

from rlcore._persist.names import stored
from rlcore.data.framing import framed_input
from rlcore.data.signature import as_rows
from rlcore.envs.base import AbstractEnv, Seat, has_lanes, seat_of
from rlcore.learning import Learner
from rlcore.learning.export.greedy import learners_network, network_of
from rlcore.policies import LearnedPolicy, Spaces
from rlcore.policies.explorers import Mask
from rlcore.policies.fitting import lies_within
from rlcore.policies.picking import Picker

L = TypeVar("L", bound=Learner, default=Any, covariant=True)
_Step = tuple[np.ndarray, np.ndarray]


@stored(tag="_LoggedPolicy", past="_past", optional=["past"])
class LoggedPolicy(LearnedPolicy[L]):
    """Also plays in an env that shows no history, or whose action bounds are wider than the log's.

    With `max_change`, its network puts out a move from the last action.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_pending",)
    _past: Mapping[Seat, _Step] = {}  # Each seat's last state and action. It is never changed.
    _pending: Mapping[Seat, _Step] = {}

    def spaces_of(self, env: AbstractEnv) -> Spaces:
        seen, own = super().spaces_of(env), self.spaces.action
        fits = not self.spaces.sizes and lies_within(own, seen.action)
        state = self.spaces.state if self._keeps_history(env) else seen.state
        return Spaces(state, own if fits else seen.action)

    def _keeps_history(self, env: AbstractEnv) -> bool:
        if (framing := self.framing) is None or not framing.action_lags:
            return False
        return isinstance(space := env.state_space(), Box) and space.shape == (framing.width,)

    def observe(self, env: AbstractEnv) -> Any:
        if (framing := self.framing) is None or not self._keeps_history(env):
            return super().observe(env)
        readings = as_rows(env.state_space(), env.state(), has_lanes(env))[:, None]
        states = [
            framing.following(*self._past[seat], row) if seat in self._past else framing.first(row)
            for seat, row in zip(_seats(env, len(readings)), readings, strict=True)
        ]
        return framed_input(self, np.concatenate(states), learns=not self._is_fixed)

    def pre_episode(self, env: AbstractEnv) -> None:
        super().pre_episode(env)
        if self._past:
            self._past = {seat: step for seat, step in self._past.items() if seat != seat_of(env)}

    def plan(self, env: AbstractEnv) -> Any:
        action = super().plan(env)
        if self._is_fixed and self._keeps_history(env):  # An evaluation has no other stages.
            self._past = {**self._past, **self._steps(env, action)}
        return action

    def prob(self, env: AbstractEnv) -> Any:
        return super().prob(env)  # Its `plan` and `choose` change no discrete action.

    def pre_act(self, env: AbstractEnv, action: Any) -> None:
        if not self._is_fixed and self._keeps_history(env):
            self._pending = {**self._pending, **self._steps(env, action)}

    def post_act(self, env: AbstractEnv) -> None:
        if self._pending:
            self._past, self._pending = {**self._past, **self._pending}, {}

    def _steps(self, env: AbstractEnv, action: object) -> dict[Seat, _Step]:
        states = self.observe(env)[:, None]
        actions = np.array(action, np.float32).reshape(len(states), 1, -1)
        return dict(zip(_seats(env, len(states)), zip(states, actions, strict=True), strict=True))

    def choose(self, observations: Any, mask: Mask, pick: Picker) -> Any:
        picked = super().choose(observations, mask, pick)
        if (framing := self.framing) is None or not framing.max_change:
            return picked
        framing = getattr(self.learner, "framing", None) or framing  # The guide that it learned by.
        centre, radius = self.spaces.centre_and_radius
        return (framing.moved(self.spaces.action, observations, picked) - centre) / radius

    def _estimator(self, name: str) -> Callable[..., np.ndarray]:
        estimate, scale = super()._estimator(name), getattr(self.learner, "reward_scale", 1.0)
        return lambda observations, **options: estimate(observations, **options) * scale


@network_of.register(LoggedPolicy)
def _network(policy: LoggedPolicy) -> nn.Module:
    """The export applies `max_change` itself, which is all that `choose` adds."""
    return learners_network(policy.learner)


def _seats(env: AbstractEnv, rows: int) -> list[Seat]:
    lane, player = seat_of(env)
    return [(lane + row, player) for row in range(rows)]

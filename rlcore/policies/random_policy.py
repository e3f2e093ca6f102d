"""A policy that picks uniformly among the legal actions."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._runner.dispatch import plan_each_lane, prob_each_lane
from rlcore.core.policy import AbstractPolicy
from rlcore.envs import masks, spaces
from rlcore.envs.base import AbstractEnv, has_lanes, is_masked
from rlcore.envs.queries import choices_of, is_legal, legal_set, random_action
from rlcore.policies.legality import allowed_in, evenly
from rlcore.policies.picking import for_each_mover

_TRIES = 1_000


class RandomPolicy(AbstractPolicy):
    """Picks uniformly among the legal actions.

    Args:
        action_space: A list or a space. It then picks only among the legal ones of these.
    """

    batched = True
    _unsaved = ("_actions",)
    _actions: Any = None

    def __init__(self, action_space: spaces.SpaceLike | None = None) -> None:
        actions = None if action_space is None else spaces.as_space(action_space)
        if not isinstance(actions, Space | None):
            raise UsageTypeError(f"action_space must be a list or a space, got {action_space!r}.")
        if isinstance(actions, Discrete):
            actions = spaces.Choices(range(actions.start, actions.start + actions.n))
        self._actions = actions

    def plan(self, env: Any) -> Any:
        if not has_lanes(env):
            return random_action(env, self.rng) if self._actions is None else self._draw(env)
        space = env.action_space()
        is_free = self._actions is None and type(space) is Box and not is_masked(env)
        if is_free and space.dtype.kind == "f" and np.isfinite([space.low, space.high]).all():
            share = self.rng.random((env.n, *space.shape))
            drawn = (1 - share) * space.low + share * space.high
            return drawn.astype(space.dtype).clip(space.low, space.high)
        if not isinstance(space, Discrete) or self._actions is not None:
            return plan_each_lane(self.plan, env)
        draws, mask = self.rng.random((env.n, space.n)), choices_of(env)
        return (draws if mask is None else np.where(mask, draws, -1.0)).argmax(axis=1) + space.start

    def _draw(self, env: AbstractEnv) -> Any:
        own = self._actions
        if isinstance(own, spaces.Choices):
            return (legal := self._legal_members(env))[self.rng.integers(len(legal))]
        if isinstance(own, Box) and isinstance(box := legal_set(env), Box):
            low, high = np.maximum(own.low, box.low), np.minimum(own.high, box.high)
            own = Box(low, high, dtype=low.dtype.type) if (low <= high).all() else own
        for _ in range(_TRIES):
            if is_legal(env, action := spaces.sample(own, self.rng)):
                return action
        raise self._none_is_legal(env)

    def _legal_members(self, env: AbstractEnv) -> list[Any]:
        if not (legal := [action for action in self._actions if is_legal(env, action)]):
            raise self._none_is_legal(env)
        return legal

    def _none_is_legal(self, env: AbstractEnv) -> UsageError:
        return UsageError(
            f"RandomPolicy found no legal action in {self._actions}; the legal ones are "
            f"{env.legal_action_space()}. Give it more actions, or none."
        )

    @for_each_mover
    def prob(self, env: Any) -> Any:
        space, allowed = env.action_space(), allowed_in(env)
        if isinstance(self._actions, spaces.Choices):
            if has_lanes(env):
                return prob_each_lane(self.prob, env)
            return np.mean([masks.mask_from_legal(space, [a]) for a in self._legal_members(env)], 0)
        if self._actions is not None:
            allowed &= masks.mask_from_legal(space, self._actions)
            if not np.all(masks.has_choice(space, allowed)):
                raise self._none_is_legal(env)
        chances = evenly(space, allowed)
        return chances if has_lanes(env) else chances[0]

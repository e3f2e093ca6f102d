"""A policy that picks uniformly among the legal actions."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlcore._runner.dispatch import plan_each_lane
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv, has_lanes, has_players
from rlcore.envs.queries import choices_of, random_action
from rlcore.policies.chances import allowed_in, evenly, for_movers, warn_of_own_plan


class RandomPolicy(AbstractPolicy):
    """Picks uniformly among the legal actions."""

    batched = True

    def plan(self, env: Any) -> Any:
        if not has_lanes(env):
            return random_action(env, self.rng)
        space = env.action_space()
        if not isinstance(space, Discrete):
            return plan_each_lane(self.plan, env)
        draws, mask = self.rng.random((env.n, space.n)), choices_of(env)
        return (draws if mask is None else np.where(mask, draws, -1.0)).argmax(axis=1) + space.start

    def prob(self, env: AbstractEnv) -> Any:
        if has_players(env):
            return for_movers(self.prob, env)
        warn_of_own_plan(self)
        chances = evenly(env.action_space(), allowed_in(env))
        return chances if has_lanes(env) else chances[0]

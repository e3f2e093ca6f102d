"""Giving every agent the same episodes to play."""

from __future__ import annotations

import random

import numpy as np

from rlcore._base import seeds
from rlcore._persist.state import capture, equal
from rlcore._persist.values import Kind, kind_of
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv, layers_of


class SameEpisodes(AbstractHook):
    """Keeps how an episode starts from depending on how the earlier ones were played.

    An env that draws only when it resets is left alone, so it plays as `evaluate` would have it.
    """

    lane_aware = True

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._at_start: object = None

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        _seed_globals(self._seed_after(0))

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._at_start = self._generators()

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        run = current_run()
        if run.traits.lanes is None:  # One lane can't be seeded while the others play.
            _seed_globals(seed := self._seed_after(run.episodes))
            if not equal(self._at_start, self._generators()):
                run.env.seed(seed)

    def _seed_after(self, episodes: int) -> int:
        return seeds.derive(self._seed, seeds.Stream.NESTED, episodes)

    def _generators(self) -> object:
        run = current_run()
        layers = layers_of(run.env) if run.traits.lanes is None else []
        held = (value for layer in layers for value in getattr(layer, "__dict__", {}).values())
        return [capture(value) for value in held if kind_of(value) is Kind.GENERATOR]


def _seed_globals(seed: int) -> None:
    """Seed the global generators, which an env may use. The nested run restores them."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002

"""`EnvTraits`: how an env is played."""

from __future__ import annotations

import dataclasses
from collections.abc import Sized
from typing import cast

from rlcore.envs import base
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, ExperienceSource, Player, Seat


@dataclasses.dataclass(frozen=True)
class EnvTraits:
    """How an env is played. A run works it out once, as `current_run().traits`.

    Attributes:
        lanes: The number of lanes of a `VectorEnv`; None for a single env.
        players: A game's players; none for a single agent, or for one player's view.
        takes_turns: Whether one player moves at a time.
        seat: The lane and the player that the env shows.
    """

    lanes: int | None
    players: tuple[Player, ...]
    takes_turns: bool
    seat: Seat
    _env: ExperienceSource = dataclasses.field(repr=False, compare=False)

    @staticmethod
    def of(env: ExperienceSource) -> EnvTraits:
        """The traits of an env. A dataset has those of a single agent's env."""
        lanes = len(cast(Sized, env)) if base.has_lanes(env) else None
        if isinstance(env, AbstractEnv) and base.has_players(env):
            takes_turns = env.dynamic_style is SEQUENTIAL
            return EnvTraits(lanes, tuple(env.players()), takes_turns, base.seat_of(env), env)
        return EnvTraits(lanes, (), True, base.seat_of(env), env)

    @property
    def masked(self) -> bool:
        """Whether the env restricts its actions. Another library's may show that only late."""
        return base.is_masked(self._env)

"""Joining the steps that a team's players take at once into one transition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, MultiDiscrete

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.algorithms.base import Algorithm
from rlcore.algorithms.team import team_spaces
from rlcore.data.signature import SpacesLike
from rlcore.envs import EnvTraits, as_env
from rlcore.envs.base import AbstractEnv, Seat, seat_of
from rlcore.policies import Batch, Spaces
from rlcore.policies.agent import P


class JointAgent(Algorithm[P]):
    """Its trajectory gets a row for each step of the team, in the spaces of `joint_spaces`.

    The team is the seats that it holds. Their mean reward is its reward.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_closed",)
    _closed: tuple[tuple[Batch, Sequence[Seat]], ...] = ()  # Empty between two steps.

    @classmethod
    def spaces_for(cls, env: SpacesLike) -> Spaces:
        spaces = team_spaces(env, cls.__name__, "DQN")
        if not isinstance(env, Spaces):
            _require_acting_at_once(as_env(env), cls.__name__)  # type: ignore[arg-type]
        return spaces

    def pre_experiment(self, env: AbstractEnv) -> None:
        _require_acting_at_once(getattr(env, "game", env), type(self).__name__)
        self._closed = ()
        super().pre_experiment(env)

    def pre_episode(self, env: AbstractEnv) -> None:
        if not self._is_fixed:
            self.trajectory.cut([(seat_of(env)[0], None)])
        super().pre_episode(env)

    def _close(self, env: AbstractEnv) -> tuple[Batch, Sequence[Seat]]:
        batch, seats = super()._close(env)
        self._closed += ((batch, seats),)
        if self._open:  # Other players of the team have not had their `post_act` yet.
            return batch, []
        closed, self._closed = self._closed, ()
        return _joined(self.spaces, closed)


def _require_acting_at_once(game: AbstractEnv, name: str) -> None:
    if (traits := EnvTraits.of(game)).players and traits.takes_turns:
        raise UsageError(
            f"{name} needs players that act at once, and those of {game!r} take turns. Use DQN, or "
            "the game's parallel form."
        )


def joint_spaces(spaces: Spaces) -> Spaces:
    """The spaces of a team's row: what all see, who is in the game, and each player's action."""
    fields: Any = spaces.state
    shared = [(key, part) for key, part in fields.spaces.items() if key not in ("own", "seat")]
    state = Dict([*shared, ("present", MultiBinary(len(spaces.players)))])
    return Spaces(state, MultiDiscrete([spaces.n_actions] * len(spaces.players)))


def as_players(joint: Any) -> Any:
    """A team's rows as each player sees them: all of the first player's, then the second's."""
    players, steps = len(joint["all"]), len(next(trees.leaves(joint["all"])))
    shared = {key: part for key, part in joint.items() if key != "present"}
    seats = np.arange(players).repeat(steps)
    everyone = trees.concatenate([shared] * players)
    ordered = {"own": trees.concatenate(joint["all"]), "all": everyone.pop("all"), "seat": seats}
    return ordered | everyone


def _joined(
    spaces: Spaces, closed: tuple[tuple[Batch, Sequence[Seat]], ...]
) -> tuple[Batch, Sequence[Seat]]:
    rows, seats = Batch.join([batch for batch, _ in closed]), [s for _, own in closed for s in own]
    lanes, first, step = np.unique([s[0] for s in seats], return_index=True, return_inverse=True)
    place = step, np.array([spaces.players.index(player) for _, player in seats])

    def by_player(column: np.ndarray, absent: object) -> np.ndarray:
        table = np.full((len(lanes), len(spaces.players), *column.shape[1:]), absent, column.dtype)
        table[place] = column
        return table

    def seen(observations: Any, is_present: np.ndarray) -> object:
        shared = {key: part for key, part in observations.items() if key not in ("own", "seat")}
        return trees.take(shared, first) | {"present": is_present.astype(np.int8)}

    present, goes_on = (
        by_player(np.ones(len(rows), bool), False),
        by_player(~rows.terminated, False),
    )
    terminated = ~goes_on.any(axis=1)
    joint = Batch(
        observations=seen(rows.observations, present),
        actions=by_player(spaces.encode(rows.actions), 0),
        rewards=by_player(rows.rewards, 0).sum(axis=1) / present.sum(axis=1),
        next_observations=seen(rows.next_observations, goes_on),
        terminated=terminated,
        truncated=by_player(rows.terminated | rows.truncated, True).all(axis=1) & ~terminated,
    )
    for name in ("masks", "next_masks"):
        if (legal := getattr(rows, name)) is not None:
            legal = legal | ~legal.any(axis=1, keepdims=True)  # A player that is out has none.
            setattr(joint, name, by_player(legal, True).reshape(len(lanes), -1))
    return joint, [(lane, None) for lane in lanes.tolist()]

"""Joining the steps that a team's players take at once into one batch, or one transition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Dict, MultiBinary, MultiDiscrete

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.algorithms.base import Algorithm
from rlcore.algorithms.team import own_part, shared_part, team_spaces
from rlcore.data.signature import SpacesLike
from rlcore.envs import EnvTraits, as_env
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Seat, has_lanes, seat_of
from rlcore.policies import Batch, Spaces
from rlcore.policies.agent import P
from rlcore.policies.learned import require_finite


class TeamAgent(Algorithm[P]):
    """Records the steps that its seats take at once as one batch.

    The observations that all seats share are added once, at the end, so that the cost of a seat
    does not grow with the team.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_closed",)
    _closed: tuple[tuple[Batch, Sequence[Seat]], ...] = ()  # Empty between two steps.

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._closed = ()
        super().pre_experiment(env)

    def _close(self, env: Any, following: Any = None) -> tuple[Batch, Sequence[Seat]]:
        if env.game.dynamic_style is SEQUENTIAL:
            return super()._close(env)
        (before, *rest), after = self._open[env.player], self.policy.observe(env)  # type: ignore[attr-defined]
        self._open[env.player] = own_part(before), *rest
        self._closed += (super()._close(env, own_part(after)),)
        if self._open:  # Other players of the team have not had their `post_act` yet.
            return self._closed[-1][0], []
        closed, self._closed = self._closed, ()
        batches, streams = zip(*closed, strict=True)
        batch, seats = self._joined(Batch.join(batches), [s for own in streams for s in own])
        rows = [lane * has_lanes(env) for lane, _ in seats]
        batch.observations = _with_shared(batch.observations, before, rows)
        batch.next_observations = _with_shared(batch.next_observations, after, rows)
        require_finite(batch.next_observations)
        return batch, seats

    def _joined(self, rows: Batch, seats: list[Seat]) -> tuple[Batch, Sequence[Seat]]:
        """What is recorded of the seats' rows."""
        return rows, seats


class JointAgent(TeamAgent[P]):
    """Its trajectory gets a row for each step of the team, in the spaces of `joint_spaces`.

    The team is the seats that it holds. Their mean reward is its reward.
    """

    @classmethod
    def spaces_for(cls, env: SpacesLike) -> Spaces:
        spaces = team_spaces(env, cls.__name__, "DQN")
        if not isinstance(env, Spaces):
            _require_acting_at_once(as_env(env), cls.__name__)  # type: ignore[arg-type]
        return spaces

    def pre_experiment(self, env: AbstractEnv) -> None:
        _require_acting_at_once(getattr(env, "game", env), type(self).__name__)
        super().pre_experiment(env)

    def pre_episode(self, env: AbstractEnv) -> None:
        if not self._is_fixed:
            self.trajectory.cut([(seat_of(env)[0], None)])
        super().pre_episode(env)

    def _joined(self, rows: Batch, seats: list[Seat]) -> tuple[Batch, Sequence[Seat]]:
        spaces = self.spaces
        lanes, step = np.unique([lane for lane, _ in seats], return_inverse=True)
        place = step, np.array([spaces.players.index(player) for _, player in seats])

        def by_player(column: np.ndarray, absent: object) -> np.ndarray:
            shape = len(lanes), len(spaces.players), *column.shape[1:]
            (table := np.full(shape, absent, column.dtype))[place] = column
            return table

        present, goes_on = by_player(np.ones(len(rows), np.int8), 0), by_player(~rows.terminated, 0)
        terminated = ~goes_on.any(axis=1)
        joint = Batch(
            observations={"present": present},
            actions=by_player(spaces.encode(rows.actions), 0),
            rewards=by_player(rows.rewards, 0).sum(axis=1) / present.sum(axis=1),
            next_observations={"present": goes_on.astype(np.int8)},
            terminated=terminated,
            truncated=by_player(rows.terminated | rows.truncated, True).all(axis=1) & ~terminated,
        )
        for name in ("masks", "next_masks"):
            if (legal := getattr(rows, name)) is not None:
                legal = legal | ~legal.any(axis=1, keepdims=True)  # A player that is out has none.
                setattr(joint, name, by_player(legal, True).reshape(len(lanes), -1))
        return joint, [(lane, None) for lane in lanes.tolist()]


def _with_shared(own: Any, seen: Any, rows: list[int]) -> Any:
    """`own`, with these rows of what all seats see, in the order of the spaces' fields."""
    fields = own | trees.take(shared_part(seen), np.array(rows))
    return {key: fields[key] for key in (*seen, "present") if key in fields}


def _require_acting_at_once(game: AbstractEnv, name: str) -> None:
    if (traits := EnvTraits.of(game)).players and traits.takes_turns:
        raise UsageError(
            f"{name} needs players that act at once, and those of {game!r} take turns. Use DQN, or "
            "the game's parallel form."
        )


def joint_spaces(spaces: Spaces) -> Spaces:
    """The spaces of a team's row: what all see, who is in the game, and each player's action."""
    shared = shared_part(spaces.state.spaces).items()  # type: ignore[attr-defined]
    state = Dict([*shared, ("present", MultiBinary(len(spaces.players)))])
    return Spaces(state, MultiDiscrete([spaces.n_actions] * len(spaces.players)))

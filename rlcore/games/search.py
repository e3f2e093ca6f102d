"""The base of `Minimax` and `MCTS`, which refuses games with hidden information."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._runner import dispatch
from rlcore.core.context import active
from rlcore.core.policy import AbstractPolicy
from rlcore.core.reset import ResetAfterNSteps
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Player, has_lanes, seat_of
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.vector.lane_view import LaneView
from rlcore.games.positions import as_prob, game_of, mover_in, moves_of, reseed
from rlcore.games.probing import GameKind, kind_of

_ALTERNATIVES = "Use CFR on a small game, or train an agent by self-play."


class Question(NamedTuple):
    """What one search is asked.

    Attributes:
        root: A copy of the game, in which `player` is to move.
        horizon: How many steps are left before the run cuts the episode off.
        every_best: Whether all equally good moves are wanted, or only the one to play.
    """

    root: AbstractEnv
    player: Player
    kind: GameKind
    horizon: float
    rng: np.random.Generator
    every_best: bool


class Search(AbstractPolicy):
    """A policy that looks ahead in copies of the game."""

    lane_aware = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_kinds",)
    _kinds: dict[str, GameKind] = {}

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._kinds = {}

    def pre_episode(self, env: AbstractEnv) -> None:
        self._kind_of(game_of(env))
        self._horizon_in(game_of(env))

    def plan(self, env: AbstractEnv) -> Any:
        if isinstance(env, VectorEnv):
            return dispatch.plan_each_lane(self.plan, env)
        return self._search(env, self.rng, every_best=False)[1][0]

    def prob(self, env: AbstractEnv) -> Any:
        if isinstance(env, VectorEnv):
            return dispatch.prob_each_lane(self.prob, env)
        player, moves = self._search(env, copy.deepcopy(self.rng), every_best=True)
        return as_prob(game_of(env), player, moves, 1 / len(moves))

    def for_evaluation(self, greedy: bool = True) -> AbstractPolicy:
        return twin_of(self, {id(self._kinds): {}} | self._stand_ins())

    def _search(
        self, env: AbstractEnv, rng: np.random.Generator, every_best: bool
    ) -> tuple[Player, Sequence[Any]]:
        game = game_of(env)
        kind, player = self._kind_of(game), mover_in(env)
        if len(moves := moves_of(game, player)) == 1:
            return player, moves
        reseed(root := game.copy(), int(rng.integers(1 << 32)))
        question = Question(root, player, kind, self._horizon_in(game), rng, every_best)
        with seeds.globals_kept():
            return player, self._best(question)

    def _kind_of(self, game: AbstractEnv) -> GameKind:
        name = f"{game!r} {game.players()}"
        if name not in self._kinds:
            if game.dynamic_style is not SEQUENTIAL:
                raise UsageError(
                    f"{self!r} can't play {game!r}: the players act at once, so each one's move is "
                    f"hidden information. {_ALTERNATIVES}"
                )
            if (kind := kind_of(game.copy())).secret:
                raise UsageError(
                    f"{self!r} would see hidden information in its copies of {game!r}: "
                    f"{kind.secret}. {_ALTERNATIVES} If a game of yours hides nothing, give it "
                    "`perfect_information = True`."
                )
            self._require_suited(game, kind)
            self._kinds = self._kinds | {name: kind}
        return self._kinds[name]

    def _horizon_in(self, game: AbstractEnv) -> float:
        """How many more steps the run under way allows the episode in `game`."""
        run, lane = active.run, seat_of(game)[0]
        if run is None or run.open_episodes is None:
            return math.inf
        if game is not run.env and not (isinstance(game, LaneView) and has_lanes(run.env)):
            return math.inf
        limit, condition = run.open_episodes.limit, run.reset_condition
        if type(condition) is ResetAfterNSteps:
            limit = min(limit, condition.n)
        elif condition is not None:
            raise UsageError(
                f"{self!r} can't foresee when the reset condition {condition!r} will end an "
                "episode. Use ResetAfterNSteps(n) alone, or put the rule in the env's is_truncated."
            )
        return limit - int(np.ravel(run.open_episodes.length)[lane])

    def _stand_ins(self) -> dict[int, object]:
        """The parts that an evaluation does not copy, by their ids, each with its replacement."""
        raise NotImplementedError

    def _require_suited(self, game: AbstractEnv, kind: GameKind) -> None:
        """Refuse a game that this kind of search can't play."""

    def _best(self, question: Question) -> Sequence[Any]:
        """Return a list of the move to play, or of all equally good moves."""
        raise NotImplementedError

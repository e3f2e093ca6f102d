"""The base of `Minimax` and `MCTS`, which refuses games with hidden information."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Player
from rlcore.games.positions import game_of, mover_in, moves_of, reseed, spread
from rlcore.games.probing import GameKind, kind_of, warn_of_hiding_wrappers

_ALTERNATIVES = "Use CFR on a small game, or train an agent by self-play."


class Search(AbstractPolicy):
    """A policy that looks ahead in copies of the game."""

    lane_aware = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_kinds",)
    _kinds: dict[str, GameKind] = {}

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._kinds = {}

    def pre_episode(self, env: AbstractEnv) -> None:
        self._kind_of(game_of(env))

    def plan(self, env: AbstractEnv) -> Any:
        return self._search(env, self.rng, every_best=False)[1][0]

    def prob(self, env: AbstractEnv) -> Any:
        player, moves = self._search(env, copy.deepcopy(self.rng), every_best=True)
        return spread(game_of(env), player, moves)

    def for_evaluation(self, greedy: bool = True) -> AbstractPolicy:
        return twin_of(self, {id(self._kinds): {}} | {id(part): part for part in self._shared()})

    def _search(
        self, env: AbstractEnv, rng: np.random.Generator, every_best: bool
    ) -> tuple[Player, Sequence[Any]]:
        game = game_of(env)
        kind, player = self._kind_of(game), mover_in(env)
        if len(moves := moves_of(game, player)) == 1:
            return player, moves
        reseed(root := game.copy(), int(rng.integers(1 << 32)))
        with seeds.globals_kept():
            return player, self._best(root, player, kind, rng, every_best)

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
            if getattr(game, "perfect_information", None) is None:
                warn_of_hiding_wrappers(game, repr(self), _ALTERNATIVES)
            self._require_suited(game, kind)
            self._kinds = self._kinds | {name: kind}
        return self._kinds[name]

    def _shared(self) -> Sequence[object]:
        """The parts that an evaluation shares with this policy, since no search changes them."""
        return ()

    def _require_suited(self, game: AbstractEnv, kind: GameKind) -> None:
        """Refuse a game that this kind of search can't play."""

    def _best(
        self,
        root: AbstractEnv,
        player: Player,
        kind: GameKind,
        rng: np.random.Generator,
        every_best: bool,
    ) -> Sequence[Any]:
        """Return a list of the move to play, or with `every_best` of all equally good moves."""
        raise NotImplementedError

"""`CFR`: counterfactual regret minimisation, on the arrays of a game's tree."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner import dispatch
from rlcore.core.policy import AbstractPolicy, Fitting
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.base import SIMULTANEOUS, AbstractEnv, ExperienceSource, Player
from rlcore.envs.queries import for_player
from rlcore.envs.vector.base import VectorEnv
from rlcore.games.positions import as_prob, game_of, mover_in, moves_of
from rlcore.games.tree import PlayerSequences, Tree, key_of


@stored("iterations", regrets="_regrets", totals="_totals", extra=["game"], optional=["game"])
class CFR(AbstractPolicy):
    """Finds an equilibrium of a small game. Train it by `fit(solver, env, stop_condition)`.

    A step is one iteration, in which the players update in turn. It plays its average policy,
    which in a zero-sum game of two tends to an equilibrium. That is a mixed strategy, so it samples
    in evaluations too. The size of the tree is first estimated from a sample, so a game far beyond
    the limit is refused at once.

    Args:
        env: The game. All its randomness must be chance turns.
        plus: Whether to run CFR+, which drops negative regrets and weighs later iterations more.

    Attributes:
        iterations: How many it has made.
    """

    _unsaved = ("plus", "_tree")

    def __init__(self, env: EnvLike, plus: bool = False) -> None:
        self.plus, self.iterations = bool(plus), 0
        self._tree = Tree(as_env(env), type(self).__name__)
        self._regrets = [np.zeros(part.n_slots) for part in self._tree.parts]
        self._totals = [np.zeros(part.n_slots) for part in self._tree.parts]

    def pre_experiment(self, env: AbstractEnv) -> None:
        if not self.iterations:
            raise UsageError(
                f"{self!r} learns nothing in run(), and has not been trained. Train it by "
                "fit(solver, env, stop_condition)."
            )

    def plan(self, env: AbstractEnv) -> Any:
        _, moves, chances = self._mix(env)
        return moves[self.rng.choice(len(moves), p=chances)]

    def prob(self, env: AbstractEnv) -> Any:
        if env.dynamic_style is SIMULTANEOUS:
            return {player: self.prob(env.view(player)) for player in env.active_players()}
        if isinstance(env, VectorEnv):
            return dispatch.prob_each_lane(self.prob, env)
        return as_prob(game_of(env), *self._mix(env))

    def for_evaluation(self, greedy: bool = True) -> AbstractPolicy:
        return twin_of(self, {id(self._tree): self._tree})

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"game": self._tree.checksum}

    def _load_state(self, saved: Saved) -> None:
        if saved.take("game") not in (None, self._tree.checksum):
            raise UsageError(
                f"The saved {self!r} was built for another game. Build it on the same one, or "
                "checkpoint to another folder."
            )
        super()._load_state(saved)

    def _mix(self, env: AbstractEnv) -> tuple[Player, list[Any], np.ndarray]:
        player, game, tree = mover_in(env), game_of(env), self._tree
        key = key_of(game, player, moves_of(game, player))
        seat = tree.players.index(player) if player in tree.players else None
        if seat is None or (choice := tree.parts[seat].choices.get(key)) is None:
            raise UsageError(
                f"{self!r} was built for another game: it does not know the information state "
                f"{key!r:.200}{for_player(player)} of {game!r}. Build a CFR for that game."
            )
        totals = self._totals[seat][choice.slot : choice.slot + len(choice.moves)]
        weights = totals if totals.any() else np.ones(len(totals))
        return player, list(choice.moves), weights / weights.sum()

    def _fitting(self, source: ExperienceSource) -> Fitting:
        if not isinstance(source, AbstractEnv):
            raise UsageTypeError(f"{self!r} learns from its game, not {source!r}. Pass that env.")
        if not self._tree.was_made_from(source):
            if (tree := Tree(source, type(self).__name__)).checksum != self._tree.checksum:
                raise UsageError(f"{self!r} was built for another game. Use CFR({source!r}).")
            self._tree = tree  # It may have other names for the same states and moves.
        return SimpleNamespace(begin=lambda: None, update=self._iterate)

    def _iterate(self) -> None:
        tree = self._tree
        mixes = list(map(PlayerSequences.mix, tree.parts, self._regrets))
        reaches = [part.reach(mix) for part, mix in zip(tree.parts, mixes, strict=True)]
        self.iterations += 1
        weight = self.iterations if self.plus else 1
        for seat, (part, moves) in enumerate(zip(tree.parts, tree.moves, strict=True)):
            regrets, parents, sequences = self._regrets[seat], tree.parents[moves], part.at[moves]
            values, slots = tree.values(seat, mixes), part.slots[sequences]
            gains = tree.reach_of_others(seat, reaches, parents) * (values[moves] - values[parents])
            # One by one, as a recursive walk adds them: CFR+ magnifies a difference in rounding
            # until it shows in the third digit.
            np.add.at(regrets, slots, gains)
            played = np.bincount(slots, reaches[seat][sequences], part.n_slots)
            self._totals[seat] += weight * played
            if self.plus:
                np.maximum(regrets, 0, out=regrets)
            mixes[seat] = part.mix(regrets)
            reaches[seat] = part.reach(mixes[seat])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'plus=True' * self.plus})"


def solved(policy: object, env: AbstractEnv) -> tuple[Tree, list[np.ndarray]] | None:
    """If `policy` is a `CFR` of `env`, its tree and its chances by sequence, to save a walk."""
    if type(policy) is not CFR or not policy._tree.was_made_from(env):
        return None
    return policy._tree, list(map(PlayerSequences.mix, policy._tree.parts, policy._totals))

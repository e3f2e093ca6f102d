"""`Minimax`: exact search with alpha-beta pruning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rlcore._base import checks, limits
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.core.context import as_number
from rlcore.core.stages import check_parameters
from rlcore.envs.base import AbstractEnv, Player
from rlcore.games.positions import branches, knowledge, movers, moves_of, rewards_of
from rlcore.games.probing import GameKind, is_larger, unequal_pay
from rlcore.games.search import Question, Search

_DISCOUNT = 1 - 2**-30  # Later rewards count slightly less, so that the quickest win is best.
_TIE = 2**-40
_SIZE_CHECK_AT = 3_000  # After this many positions, the size of the tree is estimated.


@stored("value")
class Minimax(Search):
    """Plays a best move in a zero-sum game of two players who take turns and see everything.

    It prunes by alpha-beta, takes the mean over chance turns, and picks at random among equals.

    It looks for hidden information in some random games. Two positions must not look the same to
    the player to move while they differ for another player, or share an `information_state` and
    then play on differently.

    Args:
        depth: How many moves it looks ahead. By default, to the end.
        value: Gets the view of the player to move where the search stops short of the end, and
            gives what the rest of the game is worth to that player. By default, 0.
    """

    _unsaved = ("depth",)

    def __init__(
        self, depth: int | None = None, value: Callable[[Any], float] | None = None
    ) -> None:
        if depth is not None:
            depth = limits.within("depth", checks.count("depth", depth), limits.SEARCH_DEPTH)
        if value is not None:
            checks.function("value", value, "from the mover's view to a number")
            check_parameters(value, "Minimax's value", ["view"])
            if depth is None:
                raise UsageError("value is used where the search stops, so give a depth too.")
        self.depth, self.value = depth, value

    def _stand_ins(self) -> dict[int, object]:
        return {id(self.value): self.value}

    def _require_suited(self, game: AbstractEnv, kind: GameKind) -> None:
        if len(game.players()) != 2:
            raise UsageError(
                f"{self!r} needs a zero-sum game of two players, and {game!r} has "
                f"{len(game.players()) or 1}. Use MCTS."
            )
        _require_zero_sum(game, kind.unequal_pay)

    def _best(self, question: Question) -> Sequence[Any]:
        root, player, _, horizon, rng, every_best = question
        search, moves = _AlphaBeta(root, self, horizon), moves_of(root, player)
        best: list[object] = []
        floor = -math.inf
        for place in rng.permutation(len(moves)).tolist():
            margin = _TIE * abs(floor) + 1e-300 if best else 0.0
            alpha = floor - 2 * margin if every_best else floor + margin
            value = search.of_move(root, player, moves[place], 0, alpha, math.inf)
            if not best or value > floor + margin:
                best, floor = [moves[place]], value
            elif every_best and value >= floor - margin:
                best.append(moves[place])
        return best

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.depth is None else f'depth={self.depth}'})"


def _require_zero_sum(game: AbstractEnv, unequal: list[float] | None) -> None:
    if unequal is not None:
        raise UsageError(
            f"Minimax needs a zero-sum game, and a step of {game!r} paid {unequal}. Use MCTS, in "
            "which each player seeks its own return."
        )


class _AlphaBeta:
    """The search for one move. A result outside `alpha` and `beta` is only a bound."""

    def __init__(self, root: AbstractEnv, policy: Minimax, horizon: float) -> None:
        self.root, self.policy, self.seats = root, policy, list(root.players())
        # With no end in reach, a position has one entry in `bounds`, however deep it is met.
        self.horizon = horizon if horizon <= limits.SEARCH_DEPTH else math.inf
        self.depth = min(policy.depth or math.inf, self.horizon)
        self.visited = 0
        # A wrapper may have state that the key leaves out, such as the steps that are left.
        self.has_keys = root.unwrapped is root and hasattr(root, "information_state")
        self.bounds: dict[Hashable, tuple[float, float]] = {}

    def of_move(
        self, game: AbstractEnv, player: Player, move: object, ply: int, alpha: float, beta: float
    ) -> float:
        """What a move is worth to the player who makes it."""
        total = 0.0
        for child, turns in branches(game, functools.partial(game.child, move)):
            self._count(ply)
            if (weight := math.prod(share for _, share in turns)) < 1:  # A mean needs exact values.
                alpha, beta = -math.inf, math.inf
            rewards = rewards_of(child)
            _require_zero_sum(child, unequal_pay(rewards))
            value = rewards[self.seats.index(player)]
            if due := movers(child):
                low, high = (alpha - value) / _DISCOUNT, (beta - value) / _DISCOUNT
                if due[0] == player:
                    value += _DISCOUNT * self.of_position(child, player, ply + 1, low, high)
                else:
                    value -= _DISCOUNT * self.of_position(child, due[0], ply + 1, -high, -low)
            total += weight * value
        return total

    def of_position(
        self, game: AbstractEnv, player: Player, ply: int, alpha: float, beta: float
    ) -> float:
        """What the rest of the game is worth to the player to move."""
        if ply >= self.depth:
            return self._leaf_value(game, player) if ply < self.horizon else 0.0
        key = (player, knowledge(game, player), self.depth - ply) if self.has_keys else None
        low, high = self.bounds.get(key, (-math.inf, math.inf))
        if low >= beta or low == high:
            return low
        if high <= alpha:
            return high
        best = -math.inf
        for move in moves_of(game, player):
            best = max(best, self.of_move(game, player, move, ply, max(alpha, best), beta))
            if best >= beta:
                break
        if key is not None:
            self.bounds[key] = best if best > alpha else low, best if best < beta else high
        return best

    def _leaf_value(self, game: AbstractEnv, player: Player) -> float:
        if self.policy.value is None:
            return 0.0
        value = as_number("Minimax's value", self.policy.value(game.view(player)))
        return checks.number("Minimax's value", value, -1e300, 1e300)

    def _count(self, ply: int) -> None:
        self.visited += 1
        if ply >= limits.SEARCH_DEPTH:
            why = f"a line of play is longer than {limits.SEARCH_DEPTH} moves"
        elif self.visited > limits.TREE_POSITIONS:
            why = f"one move took more than {limits.TREE_POSITIONS:,} positions"
        elif self.visited == _SIZE_CHECK_AT and is_larger(
            lambda dice: self.root.copy(), limits.SEARCH_TREE, self.depth
        ):
            why = f"its tree has more than {limits.SEARCH_TREE:,} positions"
        else:
            return
        raise UsageError(
            f"{self.root!r} is too large for {self.policy!r}: {why}, which is the limit. Give a "
            "small depth=, with a value= function, or use MCTS."
        )

"""`MCTS`: Monte Carlo tree search."""

from __future__ import annotations

import contextlib
import inspect
import math
import random
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlcore._base import checks, limits, seeds
from rlcore._base.checks import MistakeError, UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore._runner import dispatch
from rlcore._runner.holding import HoldsAgents
from rlcore.core.policy import AbstractPolicy, is_fixed
from rlcore.data.trajectories import Rollout
from rlcore.envs import chance
from rlcore.envs.base import AbstractEnv, Player, ask
from rlcore.envs.queries import seats
from rlcore.games import positions
from rlcore.games.league import League
from rlcore.games.positions import movers, moves_of, rewards_of, shown
from rlcore.games.search import Question, Search

_EXPLORATION, _GUIDED_EXPLORATION = 0.7, 1.25  # For returns that are scaled to lie from 0 to 1.
_UNIFORM_SHARE = 0.25  # Mixed into the priors, so that a move the agent rules out is still tried.
_ROLLOUT_STEPS = 1_000


@stored("agent")
class MCTS(HoldsAgents, Search):
    """Plays the move that Monte Carlo tree search visited most.

    It takes turn-based games with any number of players, each of whom seeks its own return, and
    single-agent envs. Chance is sampled, and lines without it are solved where they are short.
    Games with hidden information are refused, as for `Minimax`.

    Args:
        simulations: How many lines it tries for each move.
        agent: Guides the search. Its `prob` gives the priors. In a single-agent env or a zero-sum
            game of two, its `action_values` or `value` stand in for playing on at random. In a
            run that learns, it learns from the moves that the search plays; pass a snapshot to
            keep it fixed.
    """

    _unsaved = ("simulations",)

    def __init__(self, simulations: int, agent: AbstractPolicy | None = None) -> None:
        simulations = checks.count("simulations", simulations)
        self.simulations = limits.within("simulations", simulations, limits.TREE_POSITIONS)
        if agent is not None and not callable(getattr(agent, "prob", None)):
            raise UsageTypeError(f"MCTS's agent must be a policy with prob(env), got {agent!r}.")
        self.agent = agent

    def seed(self, seed: int) -> None:
        super().seed(seed)
        if isinstance(self.agent, AbstractPolicy):
            self.agent.seed(seeds.derive(seed, seeds.Stream.POLICY))

    def pre_experiment(self, env: AbstractEnv) -> None:
        super().pre_experiment(env)
        if isinstance(getattr(self._guide, "trajectory", None), Rollout):
            raise UsageError(
                f"{self.agent!r} learns only from its own moves, so a search can't train it. Guide "
                "the search with agent.snapshot(greedy=False), or pass run learn=False."
            )
        if isinstance(guide := self._guide, AbstractPolicy):
            dispatch.require_lane_safety(guide, env)
        self._tell_guide("pre_experiment", env)

    def pre_episode(self, env: AbstractEnv) -> None:
        super().pre_episode(env)
        self._tell_guide("pre_episode", env)

    def pre_act(self, env: AbstractEnv, action: object) -> None:
        self._tell_guide("pre_act", env, action)

    def post_act(self, env: AbstractEnv) -> None:
        self._tell_guide("post_act", env)

    def post_episode(self, env: AbstractEnv) -> None:
        self._tell_guide("post_episode", env)

    def post_experiment(self, env: AbstractEnv) -> None:
        self._tell_guide("post_experiment", env)

    @property
    def batched(self) -> bool:  # type: ignore[override]
        """Whether the guide takes the stages of all lanes at once."""
        return getattr(self._guide, "batched", False)

    @property
    def _guide(self) -> object:
        return self.agent.agent if isinstance(self.agent, League) else self.agent

    def _learning_agents(self) -> list[Any]:
        learns = "agent" in vars(self) and getattr(self._guide, "trajectory", None) is not None
        return [self._guide] if learns else []

    def _tell_guide(self, stage: str, env: AbstractEnv, *action: object) -> None:
        if isinstance(guide := self._guide, AbstractPolicy) and not is_fixed(guide):
            dispatch.tell(guide, stage, None, env, *action)

    def snapshot(self, greedy: bool = True) -> AbstractPolicy:
        fixed = self.for_evaluation()
        if isinstance(fixed, MCTS) and isinstance(self.agent, AbstractPolicy):
            fixed.agent = self.agent.snapshot(greedy=False)
        return AbstractPolicy.snapshot(fixed, greedy)

    def _stand_ins(self) -> dict[int, object]:
        if isinstance(self.agent, AbstractPolicy):
            return {id(self.agent): self.agent.for_evaluation(greedy=False)}
        return {id(self.agent): self.agent}

    def _best(self, question: Question) -> Sequence[Any]:
        root, player, kind = question[:3]
        tree = _SearchTree(question, self.agent)
        top = tree.node(root, player, moves_of(root, player))
        for _ in range(self.simulations):
            positions.with_chooser(root, tree.draw, tree.simulate, top)
            if kind.stake is not None and tree.stake is None:  # Not all wins pay the same.
                return self._best(question._replace(kind=kind._replace(stake=None)))
        return [top.moves[tree.best_move(top)]]

    def __repr__(self) -> str:
        guide = "" if self.agent is None else f", {self.agent!r}"
        return f"{type(self).__name__}({self.simulations}{guide})"


class _Node:
    """A position. The lists have an entry for each move, and the totals are the mover's."""

    __slots__ = ("children", "moves", "priors", "seat", "solved", "totals", "untried", "visits")

    def __init__(self, seat: int, moves: Sequence[Any], priors: list[float] | None) -> None:
        self.seat, self.moves, self.priors = seat, moves, priors
        self.visits, self.totals = [0] * len(moves), [0.0] * len(moves)
        self.untried = list(range(len(moves)))
        self.solved: dict[int, list[float]] = {}  # Each seat's return, where that is proven.
        # Keyed by the move and its outcome, since chance may lead one move to several positions.
        self.children: dict[Hashable, _Node] = {}


class _Edge(NamedTuple):
    node: _Node
    place: int
    rewards: list[float]
    is_deterministic: bool
    """Whether the move always leads to the same position."""


class _SearchTree:
    """The search for one move."""

    def __init__(self, question: Question, agent: AbstractPolicy | None) -> None:
        self.root, self.horizon, kind = question.root, question.horizon, question.kind
        self.agent, self.rng = agent, random.Random(int(question.rng.integers(1 << 62)))
        self.seats = list(seats(self.root))
        is_zero_sum_pair = len(self.seats) == 2 and kind.unequal_pay is None
        can_estimate = agent is not None and (is_zero_sum_pair or len(self.seats) == 1)
        self.estimators = ["action_values", "value"] if can_estimate else []
        self.low, self.high = math.inf, -math.inf
        self.is_certain, self.stake = kind.is_certain, kind.stake
        self.drawn: list[int] = []

    def draw(self, outcomes: chance.Outcomes) -> int:
        self.drawn.append(place := chance.pick(outcomes, self.rng.random()))
        return place

    def node(self, game: AbstractEnv, player: Player, moves: Sequence[Any]) -> _Node:
        priors = None
        if self.agent is not None:
            chances = np.array(self.agent.prob(positions.view_for(game, player)), np.float64)
            own = chances[positions.places_of(game, player, moves)].prod(axis=1)
            if not np.isfinite(own).all():
                raise UsageError(f"The prob of {self.agent!r} gave {chances}, which is not finite.")
            priors = ((1 - _UNIFORM_SHARE) * own + _UNIFORM_SHARE / len(moves)).tolist()
        return _Node(self.seats.index(player), moves, priors)

    def simulate(self, top: _Node) -> None:
        """Go down the tree, add a position, value it, and carry the returns back up."""
        path, ahead, is_exact = self._descend(top)
        for node, place, rewards, is_deterministic in reversed(path):
            ahead = [now + later for now, later in zip(rewards, ahead, strict=True)]
            node.visits[place] += 1
            node.totals[place] += ahead[node.seat]
            self.low, self.high = min(self.low, *ahead), max(self.high, *ahead)
            if is_exact := is_exact and is_deterministic:
                node.solved[place] = ahead
                best = self._proven_best(node)
                ahead, is_exact = (ahead, False) if best is None else (node.solved[best], True)

    def _descend(self, top: _Node) -> tuple[list[_Edge], list[float], bool]:
        """Return the path taken, each seat's return from its end, and whether that is exact."""
        positions.reseed(self.root, self.rng.getrandbits(32))
        path: list[_Edge] = []
        game, node, nothing = self.root, top, [0.0] * len(self.seats)
        while True:
            if (place := self._select(node)) in node.solved:
                return [*path, _Edge(node, place, node.solved[place], True)], nothing, True
            self.drawn.clear()
            if path:
                game.act(node.moves[place])
            else:
                game = game.child(node.moves[place])
            due, rewards = movers(game), self._rewards(game)
            path.append(_Edge(node, place, rewards, self.is_certain and not self.drawn))
            if not due or len(path) >= self.horizon:
                return path, nothing, True
            moves = moves_of(game, due[0])
            key = place, due[0], tuple(self.drawn), shown(game, due[0]), _key_of(moves)
            if key not in node.children:
                node.children[key] = self.node(game, due[0], moves)
                ahead = self._estimate(game, due[0]) or self._play_out(game, len(path))
                return path, ahead, False
            node = node.children[key]

    def _rewards(self, game: AbstractEnv) -> list[float]:
        rewards = rewards_of(game)
        if self.stake and rewards[0] and (abs(rewards[0]) != self.stake or movers(game)):
            self.stake = None
        return rewards

    def _proven_best(self, node: _Node) -> int | None:
        """The index of a move that is proven to win, or of the best move once all are solved."""
        best = max(node.solved, key=lambda place: node.solved[place][node.seat])
        is_whole = len(node.solved) == len(node.moves)
        return best if is_whole or node.solved[best][node.seat] == self.stake else None

    def _select(self, node: _Node) -> int:
        if node.priors is None and node.untried:
            return node.untried.pop(int(self.rng.random() * len(node.untried)))
        tries = sum(node.visits)
        span = self.high - self.low if self.high > self.low else 1.0
        if node.priors is None:
            reach = _EXPLORATION * span * math.sqrt(math.log(tries))
            pairs = zip(node.totals, node.visits, strict=True)
            scores = [total / n + reach / math.sqrt(n) for total, n in pairs]
        else:
            reach = _GUIDED_EXPLORATION * span * math.sqrt(tries + 1)
            usual = sum(node.totals) / max(tries, 1)
            rows = zip(node.totals, node.visits, node.priors, strict=True)
            scores = [(total / n if n else usual) + reach * p / (n + 1) for total, n, p in rows]
        for place, returns in node.solved.items():
            scores[place] = returns[node.seat]
        best = max(scores)
        return self.rng.choice([place for place, score in enumerate(scores) if score == best])

    def best_move(self, top: _Node) -> int:
        """The index of the most visited move, unless another is proven to be worth more."""
        if top.solved and (best := self._proven_best(top)) is not None:
            return best
        unsolved = (place for place in range(len(top.moves)) if place not in top.solved)
        usual = max(unsolved, key=lambda place: (top.visits[place], top.totals[place]))
        worth = {usual: top.totals[usual] / max(top.visits[usual], 1)}
        worth |= {place: returns[top.seat] for place, returns in top.solved.items()}
        return max(worth, key=worth.__getitem__)

    def _play_out(self, game: AbstractEnv, depth: int) -> list[float]:
        totals, draw = [0.0] * len(self.seats), self.rng.random
        for _ in range(int(min(_ROLLOUT_STEPS, self.horizon - depth))):
            if not (due := movers(game)):
                break
            moves = moves_of(game, due[0])
            game.act(moves[int(draw() * len(moves))])
            totals = [a + b for a, b in zip(totals, self._rewards(game), strict=True)]
        return totals

    def _estimate(self, game: AbstractEnv, player: Player) -> list[float] | None:
        """The agent's estimate of each seat's remaining return, or None if it has no values."""
        while self.estimators:
            with contextlib.suppress(MistakeError):  # Raised by an agent with no such values.
                if not math.isnan(value := self._value(self.estimators[0], game, player)):
                    return [value if seat == player else -value for seat in self.seats]
            del self.estimators[0]
        return None

    def _value(self, method: str, game: AbstractEnv, player: Player) -> float:
        if (estimate := getattr(self.agent, method, None)) is None:
            return math.nan
        state, mask = ask(game.state, player), ask(game.legal_action_space_mask, player)
        if method == "action_values":
            return float(np.max(estimate(state, mask)))
        takes_mask = "mask" in inspect.signature(estimate).parameters
        return float(estimate(state, mask=mask) if takes_mask else estimate(state))


def _key_of(moves: Sequence[object]) -> Hashable:
    return tuple(moves) if type(moves[0]) is int else repr(moves)

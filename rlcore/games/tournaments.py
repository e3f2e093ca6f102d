"""`tournament`: every policy against every other, with Elo ratings."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._runner.players import MultiAgentPolicy
from rlcore.core.policy import AgentLike
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.evaluation import evaluate


@dataclasses.dataclass(frozen=True)
class Standings:
    """What `tournament` returns. Printing it shows the table, the strongest first.

    Attributes:
        wins: `wins[a][b]` is the share of their games that `a` won.
        draws: The same for those that were drawn.
        ratings: The Elo ratings that fit all results best, with a mean of 0.
    """

    wins: dict[str, dict[str, float]]
    draws: dict[str, dict[str, float]]
    ratings: dict[str, float]

    def __str__(self) -> str:
        names = sorted(self.ratings, key=lambda name: -self.ratings[name])
        rows = [["won (drawn) against", *map(str, names), "Elo"]]
        for a in names:
            cells = {b: f"{won:.0%} ({self.draws[a][b]:.0%})" for b, won in self.wins[a].items()}
            rows.append([str(a), *(cells.get(b, "-") for b in names), f"{self.ratings[a]:+.0f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligned = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
        return "\n".join("  ".join(row) for row in aligned)


def tournament(
    policies: Mapping[str, AgentLike] | Sequence[AgentLike],
    env: EnvLike,
    games: int = 100,
    *,
    seed: int | None = None,
    greedy: bool = True,
) -> Standings:
    """Let each pair of policies play a two-player game. Nobody learns. The higher return wins.

    Args:
        policies: By name, or a list, which is named by class.
        env: The game, which may have lanes.
        games: How many each pair plays, rounded up so that each has the first seat in half.
        seed: Fixes the games. Every pair then meets the same deals, in both orders of seats.
        greedy: False keeps the agents' sampling. Two greedy agents may repeat one game.
    """
    named, game, games = _named(policies), as_env(env), checks.count("games", games)
    games += games % 2
    if len(players := game.players()) != 2:
        raise UsageError(
            f"A tournament needs a game for two, and {game!r} has {len(players) or 1}. Use "
            "evaluate with a MultiAgentPolicy."
        )
    outcomes: Counter[tuple[str, str, float]] = Counter()
    for first, second in itertools.permutations(named, 2):
        team = MultiAgentPolicy(dict(zip(players, (named[first], named[second]), strict=True)))
        returns = evaluate(team, game, games // 2, seed=seed, greedy=greedy).returns
        for score in map(score_of, *(returns[player] for player in players)):
            outcomes.update([(first, second, score), (second, first, 1 - score)])

    def table(score: float) -> dict[str, dict[str, float]]:
        return {a: {b: outcomes[a, b, score] / games for b in named if b != a} for a in named}

    points = [[outcomes[a, b, 1] + outcomes[a, b, 0.5] / 2 for b in named] for a in named]
    ratings = dict(zip(named, _ratings(np.array(points)), strict=True))
    return Standings(table(1), table(0.5), ratings)


def score_of(own: float, other: float) -> float:
    """1 for a win, a half for a draw and 0 for a loss."""
    return 0.5 if own == other else float(own > other)


def expected_score(elo: float, other: float) -> float:
    """The share of the points that Elo's model gives the first of two ratings."""
    return float(1 / (1 + 10 ** ((other - elo) / 400)))


def _ratings(points: np.ndarray) -> list[float]:
    """Fit Bradley-Terry ratings by Zermelo's iteration. An added draw keeps each finite."""
    points = points + 0.5 * (1 - np.eye(len(points)))
    played, strengths = points + points.T, np.ones(len(points))
    for _ in range(100_000):
        old = strengths
        strengths = points.sum(1) / (played / (old[:, None] + old)).sum(1)
        strengths /= np.exp(np.log(strengths).mean())
        if np.allclose(strengths, old, rtol=1e-9, atol=0):
            break
    return [float(rating) for rating in 400 * np.log10(strengths)]


def _named(policies: Mapping[str, AgentLike] | Sequence[AgentLike]) -> dict[str, AgentLike]:
    if not isinstance(policies, Mapping | list | tuple):
        raise UsageTypeError(
            f"tournament takes a dict of policies by name first, not {policies!r}."
        )
    if len(policies) < 2:
        raise UsageError(f"A tournament needs at least two policies, got {len(policies)}.")
    if isinstance(policies, Mapping):
        return dict(policies)
    names = [name_of(policy) for policy in policies]
    return {
        name if names.count(name) == 1 else f"{name} {names[: place + 1].count(name)}": policy
        for place, (name, policy) in enumerate(zip(names, policies, strict=True))
    }

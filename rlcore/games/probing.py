"""Plays a few random games to find out what kind of game an env is, and how large."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from rlcore._base import limits, seeds
from rlcore.envs.base import AbstractEnv, ask
from rlcore.envs.chance import Outcomes
from rlcore.envs.queries import seats
from rlcore.games import positions
from rlcore.games.positions import knowledge, movers, moves_of, reseed, rewards_of, shown

_STEPS, _OPENING = 1_000, 4
"""Whole games are played for `_STEPS` steps in all, and then only their first `_OPENING` moves."""
_SAMPLE_SIZE = 100
_Sample = list[tuple[AbstractEnv, float]]
"""Some positions, each with the number of positions that it stands for."""


class Dice:
    """Picks moves and chance outcomes uniformly, and multiplies up the number of alternatives."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.ways = 1.0
        self._picks: list[int] = []

    def __call__(self, alternatives: Outcomes) -> int:
        self.ways = min(self.ways * len(alternatives), 1e100)
        self._picks.append(place := self.random.randrange(len(alternatives)))
        return place

    def reset(self, game: AbstractEnv) -> AbstractEnv:
        """Reset `game`, deciding its chance turns, and return it."""
        positions.with_chooser(game, self, game.reset)
        return game

    def steps(self, game: AbstractEnv, most: int) -> Iterator[tuple[int, ...]]:
        """Play on in `game`. After each step, yield the indices of its moves and outcomes."""
        for _ in range(most):
            if not (players := movers(game)):
                return
            self._picks = []
            choices = [moves_of(game, player) for player in players]
            action = positions.action_of(game, players, [moves[self(moves)] for moves in choices])
            positions.with_chooser(game, self, game.act, action)
            yield tuple(self._picks)


def _random_games(game: AbstractEnv, seed: int, games: int = 30) -> Iterator[tuple[int, ...]]:
    """Pause at each position of some games, whose moves and chance turns don't depend on `seed`.

    It yields what the dice picked in the latest step, which is nothing at the start of a game.
    """
    reseed(game, seed)
    steps = 0
    for index in range(games):
        (dice := Dice(index)).reset(game)
        yield ()
        for picks in dice.steps(game, max(_STEPS - steps, _OPENING)):
            steps += 1
            yield picks


def is_larger(start: Callable[[Dice], AbstractEnv], limit: float, depth: float = math.inf) -> bool:
    """Whether a tree seems to have well over `limit` positions, down to `depth` moves.

    It keeps a weighted sample of each level, where a position stands for all of its siblings.
    Single random games would seldom reach the long lines of play, which hold most positions.

    Args:
        start: Gives a new copy of the game at the root, with the dice for any chance turns.
    """
    dice, level, size = Dice(0), [], 0.0
    for _ in range(_SAMPLE_SIZE):
        dice.ways = 1 / _SAMPLE_SIZE
        level.append((start(dice), dice.ways))
        if dice.ways > 1e3 * limit:  # Dealing may be slow, and one sample settles it.
            return True
    for taken in range(limits.TREE_DEPTH):
        size += sum(weight for _, weight in level)
        level = [(game, weight) for game, weight in level if movers(game)]
        if size > 1.5 * limit or not level or taken >= depth:
            return size > 1.5 * limit
        games, share = _resampled(level, dice.random.random())
        level = []
        for game in games:
            dice.ways = share
            next(dice.steps(game, 1))
            level.append((game, dice.ways))
    return True


def _resampled(level: _Sample, offset: float) -> tuple[list[AbstractEnv], float]:
    """Positions drawn by their weights, and the weight of each."""
    total = sum(weight for _, weight in level)
    share, games = total / min(_SAMPLE_SIZE, math.ceil(4 * total)), []
    for game, weight in level:
        times, offset = divmod(offset + weight / share, 1)
        games += [game.copy() if index else game for index in range(int(times))]
    return games, share


class GameKind(NamedTuple):
    """What random games showed.

    Attributes:
        secret: The evidence that the game has hidden information, or None.
        unequal_pay: In a game of two, a step's rewards that don't add up to zero, or None.
        is_certain: Whether chance turns are its only randomness.
        stake: The reward for a win, in a zero-sum game of two that has no other rewards.
    """

    secret: str | None
    unequal_pay: list[float] | None = None
    is_certain: bool = False
    stake: float | None = None


def kind_of(twin: AbstractEnv) -> GameKind:
    """Play random games in a copy of a turn-based game or a single agent's env."""
    declared = getattr(twin, "perfect_information", None)
    if declared is not None and not declared:
        return GameKind("its perfect_information is false")
    with seeds.globals_kept():
        steps = sample_of(twin, 0)
        is_certain = steps == sample_of(twin, 1)
        secret = None if declared else _secret_of(twin)
    if len(seats(twin)) != 2:
        return GameKind(secret, None, is_certain)
    paying = [(rewards, goes_on) for rewards, goes_on in steps if any(rewards)]
    unequal = next(filter(None, (unequal_pay(rewards) for rewards, _ in paying)), None)
    stakes = {abs(rewards[0]) for rewards, _ in paying}
    is_win_or_lose = len(stakes) == 1 and not unequal and not any(goes_on for _, goes_on in paying)
    return GameKind(secret, unequal, is_certain, stakes.pop() if is_win_or_lose else None)


def sample_of(game: AbstractEnv, seed: int) -> list[tuple[list[float], list[Hashable]]]:
    """For each position of some games, the latest rewards and what the movers see and know.

    If two seeds give the same sample, chance turns seem to be the game's only randomness.
    """
    return [
        (rewards_of(game) if picks else [], [_seen_by(game, player) for player in movers(game)])
        for picks in _random_games(game, seed)
    ]


def _seen_by(game: AbstractEnv, player: Hashable) -> Hashable:
    return shown(game, player), hasattr(game, "information_state") and knowledge(game, player)


def unequal_pay(rewards: list[float]) -> list[float] | None:
    """Return `rewards` if they don't add up to zero, and otherwise None."""
    return None if abs(sum(rewards)) <= 1e-6 * max(map(abs, rewards)) else rewards


def _secret_of(twin: AbstractEnv) -> str | None:
    """Return the evidence that a game has hidden information, or None."""
    core = twin.unwrapped
    # A single agent's state may be partial on purpose, so it can't reveal hidden information.
    can_tell = hasattr(core, "information_state") or len(seats(core)) > 1
    if can_tell and (secret := _secret_in_positions(core)):
        return secret
    if _reset_hides(twin):
        return "two episodes begin alike, but play on differently after what reset() drew"
    return "a wrapper hides part of the game's state" if wrapper_hides(twin) else None


def wrapper_hides(twin: AbstractEnv) -> bool:
    """Whether the wrappers of a game for several players show two of its states as one."""
    core = twin.unwrapped
    if core is twin or len(seats(core)) < 2:
        return False
    pairs = {
        ((player, shown(twin, player)), shown(core, player))
        for _ in _random_games(twin, 0)
        for player in movers(twin)
    }
    return len(dict(pairs)) < len(pairs)


def _reset_hides(twin: AbstractEnv) -> bool:
    """Whether reset() draws something hidden, so that starts which look alike play on apart."""
    core = twin.unwrapped

    def known() -> Hashable:
        return tuple(knowledge(core, player) for player in seats(core))

    def playthrough(deal: int, moves: int) -> list[Hashable]:
        reseed(twin, deal)
        (dice := Dice(moves)).reset(twin)
        history = [known()]
        reseed(twin, 0)
        return history + [(known(), *rewards_of(twin)) for _ in dice.steps(twin, 20)]

    for moves in range(3):
        first: dict[Hashable, tuple[int, list[Hashable]]] = {}
        for deal in range(10 * moves, 10 * moves + 10):
            now = playthrough(deal, moves)
            earlier, then = first.setdefault(now[0], (deal, now))
            # If a replay differs from itself, the env has a generator that we can't seed.
            again = ((playthrough(earlier, moves), playthrough(deal, moves)) for _ in range(10))
            if then != now and all(pair == (then, now) for pair in again):
                return True
    return False


def _secret_in_positions(game: AbstractEnv) -> str | None:
    """Look for hidden information by comparing positions that look alike to the mover."""
    known_by_all: dict[Hashable, Hashable] = {}
    results: dict[Hashable, Hashable] = {}
    last_own = last_rng = None
    for picks in _random_games(game, 0, 150):
        own = tuple((player, knowledge(game, player)) for player in movers(game))
        everyones = tuple((player, knowledge(game, player)) for player in game.active_players())
        if known_by_all.setdefault(own, everyones) != everyones:
            return "two positions look the same to the player to move, but not to another"
        rng = repr(game.rng.bit_generator.state)
        is_cut = any(ask(game.is_truncated, player) for player in seats(game))
        if picks and hasattr(game, "information_state") and rng == last_rng and not is_cut:
            result = own, tuple(rewards_of(game))
            if results.setdefault((last_own, picks), result) != result:
                return "two positions have one information_state(), but play on differently"
        last_own, last_rng = own, rng
    return None

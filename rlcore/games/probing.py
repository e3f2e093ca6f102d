"""Finding out from a few random games what kind of game it is, and how large."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from rlcore._base import limits, seeds
from rlcore.envs.base import AbstractEnv, ask
from rlcore.envs.chance import Outcomes
from rlcore.envs.queries import seats
from rlcore.games.positions import (
    action_of,
    frozen,
    knowledge,
    movers,
    moves_of,
    reseed,
    rewards_of,
    with_chooser,
)

_GAMES, _STEPS, _OPENING = 150, 1_000, 4
"""Whole games are played for `_STEPS` steps in all, and then only their first `_OPENING` moves."""
_SAMPLE = 100


class Dice:
    """Picks moves and chance outcomes uniformly, and multiplies up the number of alternatives."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.ways = 1.0
        self.picked: list[int] = []

    def pick(self, n: int) -> int:
        """Draw an index below `n`."""
        self.ways = min(self.ways * n, 1e100)
        self.picked.append(place := self.random.randrange(n))
        return place

    def __call__(self, outcomes: Outcomes) -> int:
        return self.pick(len(outcomes))

    def steps(self, game: AbstractEnv, most: float = math.inf) -> Iterator[None]:
        """Play on in `game`, pausing after each step."""
        taken = 0
        while taken < most and (players := movers(game)):
            choices = [moves_of(game, player) for player in players]
            action = action_of(game, players, [moves[self.pick(len(moves))] for moves in choices])
            with_chooser(game, self, game.act, action)
            taken += 1
            yield


def is_larger(start: Callable[[Dice], AbstractEnv], limit: float, depth: float = math.inf) -> bool:
    """Whether a tree seems to have well over `limit` positions, down to `depth` moves.

    It keeps a weighted sample of each level, where a position stands for all of its siblings.
    Single random games would seldom reach the long lines of play, which hold most positions.

    Args:
        start: Gives a new copy of the game at the root, with the dice for any chance turns.
    """
    dice, level, size = Dice(0), [], 0.0
    for _ in range(_SAMPLE):
        dice.ways = 1 / _SAMPLE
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
            next(dice.steps(game))
            level.append((game, dice.ways))
        dice.picked.clear()
    return True


def _resampled(
    level: list[tuple[AbstractEnv, float]], offset: float
) -> tuple[list[AbstractEnv], float]:
    """Positions drawn by their weights, and the weight of each."""
    total = sum(weight for _, weight in level)
    share, games = total / min(_SAMPLE, math.ceil(4 * total)), []
    for game, weight in level:
        times, offset = divmod(offset + weight / share, 1)
        games += [game.copy() if index else game for index in range(int(times))]
    return games, share


def restarted(game: AbstractEnv, dice: Dice) -> AbstractEnv:
    """Reset `game` with `dice` deciding its chance turns, and return it."""
    with_chooser(game, dice, game.reset)
    return game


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
    declared, core = getattr(twin, "perfect_information", None), twin.unwrapped
    if declared is not None and not declared:
        return GameKind("its perfect_information is false")
    # A single agent's state may be partial on purpose, so it can't reveal hidden information.
    can_tell = hasattr(core, "information_state") or len(seats(core)) > 1
    with seeds.globals_kept():
        steps, again = _steps_with_seed(twin, 0), _steps_with_seed(twin, 1)
        secret = _hidden_information_in(core) if declared is None and can_tell else None
    if declared is None and not secret and _reset_hides(twin):
        secret = "two episodes begin alike, but play on differently after what reset() drew"
    if len(seats(twin)) != 2:
        return GameKind(secret, None, steps == again)
    unequal = next(filter(None, (unequal_pay(rewards) for rewards, _ in steps)), None)
    stakes = {abs(rewards[0]) for rewards, _ in steps} - {0.0}
    is_win_or_lose = len(stakes) == 1 and not any(any(paid) and shown for paid, shown in steps)
    stake = stakes.pop() if is_win_or_lose and unequal is None else None
    return GameKind(secret, unequal, steps == again, stake)


def warn_of_hiding_wrappers(env: AbstractEnv, who: str, fix: str) -> None:
    """Warn if a wrapper hides part of the state, since a solver reads the unwrapped game."""
    if env.unwrapped is env or len(seats(env.unwrapped)) < 2:
        return
    twin = env.copy()
    core = twin.unwrapped
    beneath: dict[Hashable, Hashable] = {}
    with seeds.globals_kept():
        for _ in _random_steps(twin, 20):
            for player in movers(twin):
                shown, whole = (frozen(ask(game.state, player)) for game in (twin, core))
                if beneath.setdefault((player, shown), whole) != whole:
                    warnings.warn(
                        f"A wrapper in {twin!r} hides part of the game's state, and {who} sees it "
                        f"all the same. {fix}",
                        stacklevel=2,
                    )
                    return


def _steps_with_seed(game: AbstractEnv, seed: int) -> list[tuple[list[float], list[Hashable]]]:
    """List each step's rewards and next state, in games whose moves don't depend on `seed`."""
    reseed(game, seed)
    return [
        (rewards_of(game), [frozen(ask(game.state, player)) for player in movers(game)])
        for _ in _random_steps(game, 20)
    ]


def _reset_hides(twin: AbstractEnv) -> bool:
    """Whether reset() draws something hidden, so that starts which look alike play on apart."""
    core = twin.unwrapped

    def known() -> Hashable:
        return tuple(knowledge(core, player) for player in seats(core))

    def playthrough(deal: int, moves: int) -> list[Hashable]:
        reseed(twin, deal)
        restarted(twin, dice := Dice(moves))
        history = [known()]
        reseed(twin, 0)
        return history + [(known(), *rewards_of(twin)) for _ in dice.steps(twin, 20)]

    with seeds.globals_kept():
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


def unequal_pay(rewards: list[float]) -> list[float] | None:
    """Return `rewards` if they don't add up to zero, and otherwise None."""
    return None if abs(sum(rewards)) <= 1e-6 * max(map(abs, rewards)) else rewards


def _random_steps(
    game: AbstractEnv, games: int, at_start: Callable[[], object] = lambda: None
) -> Iterator[tuple[int, ...]]:
    """Play at random. After each step, yield the places of its move and its chance outcomes."""
    steps = 0
    for index in range(games):
        restarted(game, dice := Dice(index))
        at_start()
        dice.picked.clear()
        for _ in dice.steps(game, max(_STEPS - steps, _OPENING)):
            steps += 1
            yield tuple(dice.picked)
            dice.picked.clear()


class _Knowledge(NamedTuple):
    """What the mover knows in one position, what the others know, and the generator's state."""

    own: Hashable
    others: Hashable
    rng: str

    @staticmethod
    def of(game: AbstractEnv) -> _Knowledge:
        rng = repr(game.rng.bit_generator.state)
        if not (due := movers(game)):
            return _Knowledge(None, None, rng)
        others = [player for player in game.active_players() if player != due[0]]
        keys = tuple((player, knowledge(game, player)) for player in others)
        return _Knowledge((due[0], knowledge(game, due[0])), keys, rng)


def _hidden_information_in(game: AbstractEnv) -> str | None:
    """Return how the game shows hidden information, by comparing positions that look alike."""
    others: dict[Hashable, Hashable] = {}
    results: dict[Hashable, Hashable] = {}
    history: list[_Knowledge] = []
    for picks in _random_steps(game, _GAMES, lambda: history.append(_Knowledge.of(game))):
        before, now = history.pop(), _Knowledge.of(game)
        history.append(now)
        if others.setdefault(before.own, before.others) != before.others:
            return "two positions look the same to the player to move, but not to another"
        if hasattr(game, "information_state") and before.rng == now.rng and not _is_truncated(game):
            result = now.own, tuple(rewards_of(game))
            if results.setdefault((before.own, picks), result) != result:
                return "two positions have one information_state(), but play on differently"
    return None


def _is_truncated(game: AbstractEnv) -> bool:
    return any(ask(game.is_truncated, player) for player in seats(game))

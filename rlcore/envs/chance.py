"""Chance turns: drawing them, and paying their rewards with the move that they follow.

Played by hand, a game shows its chance turns. Whatever drives it for others (a run, a lane, a
wrapper) sets a chooser, and `act` and `reset` then go on until a player is to move.

An episode needs a step. So a game that chance ends before anyone has moved seems to go on until the
first player has passed: any action will do, and it is paid what the opening paid.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore.envs.ledger import Ledger, as_reward


class Turn(enum.Enum):
    """What `current_player()` may give in place of a player."""

    CHANCE = enum.auto()

    def __repr__(self) -> str:
        return self.name


CHANCE = Turn.CHANCE
"""`current_player()` gives this when the next `act` takes one of `chance_outcomes()`."""

Outcomes = Sequence[tuple[Any, float]]
Chooser = Callable[[Outcomes], int]
"""Gives the place of the outcome that happens."""


class Own(enum.Enum):
    """In place of a chooser, the game's own generator."""

    GENERATOR = enum.auto()


chooser: ContextVar[Chooser | Own | None] = ContextVar("chooser", default=None)


class Game(Protocol):
    """What drawing needs of an env."""

    @property
    def rng(self) -> np.random.Generator: ...

    def reward(self, player: Hashable = None) -> object: ...
    def is_done(self) -> bool: ...
    def players(self) -> Sequence[Hashable]: ...


def outcomes_of(game: object) -> Outcomes:
    """The outcomes that can happen at a chance turn, checked."""
    given = game.chance_outcomes()  # type: ignore[attr-defined]
    pairs: Iterable[tuple[object, float]] = given.items() if isinstance(given, Mapping) else given
    try:
        outcomes = [(action, float(chance)) for action, chance in pairs]
    except (TypeError, ValueError):
        outcomes = []
    chances = [chance for _, chance in outcomes]
    if not abs(sum(chances) - 1) < 1e-6 or min(chances) < 0:
        raise UsageError(
            f"The chance_outcomes() of {game!r} gave {given!r:.300}. Return pairs of action and "
            "probability, with probabilities that add up to 1."
        )
    return outcomes if min(chances) else [pair for pair in outcomes if pair[1]]


def pick(outcomes: Outcomes, draw: float) -> int:
    """The place of the outcome that a uniform draw from [0, 1) stands for."""
    for place, (_, chance) in enumerate(outcomes):
        if (draw := draw - chance) < 0:
            return place
    return len(outcomes) - 1


class Draws:
    """Takes the chance turns that follow one `act` or `reset` of a game.

    Args:
        is_due: Whether it is chance's turn.
        act: The game's `act` as it was written, which keeps no ledger.
    """

    def __init__(
        self,
        game: Game,
        is_due: Callable[[], bool],
        act: Callable[[object], object],
        choose: Chooser | Own,
    ) -> None:
        self.game, self.is_due, self.act, self.choose = game, is_due, act, choose

    def after_move(self, ledger: Ledger) -> None:
        """Have `reward` give all that the move, its chance turns and those of the opening paid."""
        owed, ledger.opening = ledger.opening, None
        if owed or self.is_due():
            ledger.step = self._paid_on_top(self._with_latest(owed or {}))

    def after_reset(self, ledger: Ledger) -> None:
        """Take the opening's turns. No step holds them, so the first move is paid for them."""
        if self.is_due():
            ledger.opening = self._paid_on_top({})
            ledger.step = dict.fromkeys(ledger.opening, 0.0)
            if self.game.is_done():
                ledger.awaits_pass = True

    def _paid_on_top(self, paid: dict[Hashable, float]) -> dict[Hashable, float]:
        for _ in range(limits.CHANCE_TURNS):
            if not self.is_due():
                return paid
            outcomes, choose = outcomes_of(self.game), self.choose
            place = choose(outcomes) if callable(choose) else pick(outcomes, self.game.rng.random())
            self.act(outcomes[place][0])
            paid = self._with_latest(paid)
        raise UsageError(
            f"{self.game!r} took {limits.CHANCE_TURNS:,} chance turns in a row, which is the "
            "limit. Have act() pass the turn on, so that current_player() gives a player."
        )

    def _with_latest(self, paid: dict[Hashable, float]) -> dict[Hashable, float]:
        game, reward = self.game, self.game.reward
        if players := game.players():
            return {
                player: paid.get(player, 0.0) + as_reward(reward(player), game)
                for player in players
            }
        return {None: paid.get(None, 0.0) + as_reward(reward(), game)}


def choosing(choose: Chooser | Own | None, call: Callable[..., object], *args: object) -> Any:
    """`call(*args)`, during which `choose` decides the chance turns; with None, they are shown."""
    token = chooser.set(choose)
    try:
        return call(*args)
    finally:
        chooser.reset(token)


def whole_steps(
    reward: Callable[..., object], paid: Callable[[Any], dict[Hashable, float] | None]
) -> Callable[..., object]:
    """A game's `reward`, made to answer from `paid(game)` after a step that held chance turns."""

    @functools.wraps(reward)
    def method(self: Any, /, *args: Hashable, **kwargs: Hashable) -> object:
        if (step := paid(self)) is None:
            return reward(self, *args, **kwargs)
        player = args[0] if args else next(iter(kwargs.values()), None)
        if player is None and None not in step:
            if not hasattr(self, "current_player"):
                return {p: step[p] for p in self.active_players() or step}
            player = self.current_player()
            player = next(iter(step)) if player is CHANCE else player
        return step[player] if player in step else reward(self, *args, **kwargs)

    return method


Query = Callable[..., Any]


def until_pass(query: Query, answer: Query, ledger_of: Callable[[Any], Ledger]) -> Query:
    """A game's `query`, made to give `answer(game, ended, *args)` while it awaits a pass.

    `ended()` gives the query's own answer, for which the game knows that it is over.
    """

    @functools.wraps(query)
    def method(self: Any, /, *args: Hashable, **kwargs: Hashable) -> object:
        if not (ledger := ledger_of(self)).awaits_pass:
            return query(self, *args, **kwargs)
        ledger.awaits_pass = False
        try:
            return answer(self, lambda: query(self, *args, **kwargs), *args, *kwargs.values())
        finally:
            ledger.awaits_pass = True

    return method

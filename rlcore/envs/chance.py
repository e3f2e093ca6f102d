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
from typing import Any

from rlcore._base import limits
from rlcore._base.checks import UsageError
from rlcore.envs.ledger import as_reward


class Turn(enum.Enum):
    """What `current_player()` may give in place of a player."""

    CHANCE = enum.auto()

    def __repr__(self) -> str:
        return self.name


CHANCE = Turn.CHANCE
"""`current_player()` gives this when the next `act` takes one of `chance_outcomes()`."""

Outcomes = Sequence[tuple[Any, float]]
Paid = dict[Hashable, float]
Query = Callable[..., Any]
Chooser = Callable[[Outcomes], int]
"""Gives the place of the outcome that happens."""


class Own(enum.Enum):
    """In place of a chooser, the game's own generator."""

    GENERATOR = enum.auto()


chooser: ContextVar[Chooser | Own | None] = ContextVar("chooser", default=None)


def outcomes_of(game: Any) -> Outcomes:
    """The outcomes that can happen at a chance turn, checked."""
    given = game.chance_outcomes()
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


def with_chance_turns(game: Any, call: Callable[[], object], is_reset: bool) -> object:
    """Make a call of a game's `act` or `reset`, and take the chance turns after it if wanted.

    No step holds the turns of the opening, so the first move is paid for them.
    """
    if (ledger := game._ledger).awaits_pass:
        ledger.step, ledger.opening, ledger.awaits_pass = ledger.opening, None, False
        return None
    ledger.step = None
    # A game with no `current_player` has no way to show such a turn.
    if (choose := chooser.get()) is None and hasattr(game, "current_player"):
        return call()
    token = chooser.set(None)  # If it is built on another game, it sees that one's turns.
    try:
        result, ledger = call(), game._ledger
        if not is_reset:
            owed, ledger.opening = ledger.opening, None
            if owed or game._is_chances_turn():
                ledger.step = _take_turns(game, choose, _plus_latest(game, owed or {}))
        elif game._is_chances_turn():
            ledger.opening = _take_turns(game, choose, {})
            ledger.step = dict.fromkeys(ledger.opening, 0.0)
            ledger.awaits_pass = bool(game.is_done())
        return result
    finally:
        chooser.reset(token)


def _take_turns(game: Any, choose: Chooser | Own | None, paid: Paid) -> Paid:
    """Draw until a player is to move, and return `paid` plus what those turns paid."""
    for _ in range(limits.CHANCE_TURNS):
        if not game._is_chances_turn():
            return paid
        outcomes = outcomes_of(game)
        place = choose(outcomes) if callable(choose) else pick(outcomes, game.rng.random())
        type(game).act.written(game, outcomes[place][0])
        paid = _plus_latest(game, paid)
    raise UsageError(
        f"{game!r} took {limits.CHANCE_TURNS:,} chance turns in a row, which is the limit. Have "
        "act() pass the turn on, so that current_player() gives a player."
    )


def _plus_latest(game: Any, paid: Paid) -> Paid:
    if players := game.players():
        return {p: paid.get(p, 0.0) + as_reward(game.reward(p), game) for p in players}
    return {None: paid.get(None, 0.0) + as_reward(game.reward(), game)}


def choosing(choose: Chooser | Own | None, call: Callable[..., object], *args: object) -> Any:
    """`call(*args)`, during which `choose` decides the chance turns; with None, they are shown."""
    token = chooser.set(choose)
    try:
        return call(*args)
    finally:
        chooser.reset(token)


def whole_steps(reward: Query) -> Query:
    """A game's `reward`, made to give all that a step paid if it held chance turns."""

    @functools.wraps(reward)
    def method(self: Any, /, *args: Hashable, **kwargs: Hashable) -> object:
        if (step := self._ledger.step) is None:
            return reward(self, *args, **kwargs)
        player = args[0] if args else next(iter(kwargs.values()), None)
        if player is None and None not in step:
            if not hasattr(self, "current_player"):
                return {p: step[p] for p in self.active_players() or step}
            player = self.current_player()
            player = next(iter(step)) if player is CHANCE else player
        return step[player] if player in step else reward(self, *args, **kwargs)

    return method


def until_pass(query: Query, answer: Query) -> Query:
    """A game's `query`, made to give `answer(game, ended, *args)` while it awaits a pass.

    `ended()` gives the query's own answer, for which the game knows that it is over.
    """

    @functools.wraps(query)
    def method(self: Any, /, *args: Hashable, **kwargs: Hashable) -> object:
        if not (ledger := self._ledger).awaits_pass:
            return query(self, *args, **kwargs)
        ledger.awaits_pass = False
        try:
            return answer(self, lambda: query(self, *args, **kwargs), *args, *kwargs.values())
        finally:
            ledger.awaits_pass = True

    return method

"""What each player has been paid between its moves, which a player's view reports."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import stored
from rlcore._persist.state import Stateful


@stored("since_move", "before_first_move", "last_action", "step", "opening", "awaits_pass")
class Ledger(Stateful):
    """One episode's rewards by player."""

    step: dict[Hashable, float] | None = None
    """What the latest step paid in all, if it held chance turns."""
    opening: dict[Hashable, float] | None = None
    """What the chance turns before the first move paid, until that move."""
    awaits_pass = False
    """Whether those turns ended the game, so that the first move is only a pass."""

    def __init__(self) -> None:
        self.since_move: dict[Hashable, float] = {}
        self.before_first_move: dict[Hashable, float] = {}
        self.last_action: Any = None
        self.step = self.opening = None
        self.awaits_pass = False

    def record(
        self, movers: Sequence[Hashable], paid: dict[Hashable, float], action: object
    ) -> None:
        """Book the step that `movers` have just taken."""
        for player in movers:
            self.before_first_move.setdefault(player, self.since_move.get(player, 0.0))
            self.since_move[player] = 0.0
        for player, reward in paid.items():
            self.since_move[player] = self.since_move.get(player, 0.0) + reward
        self.last_action = action

    def copy(self) -> Ledger:
        """A twin. It shares what is only ever replaced."""
        twin = Ledger.__new__(Ledger)
        vars(twin).update(vars(self))
        twin.since_move, twin.before_first_move = {**self.since_move}, {**self.before_first_move}
        return twin


@functools.cache
def require_player_parameters(cls: type, names: Sequence[str]) -> None:
    """Check that a game's queries can be asked about one player."""
    for name in names:
        if len(inspect.signature(getattr(cls, name)).parameters) < 2:
            raise UsageTypeError(
                f"{cls.__name__}.{name}() takes no player, but the env has several. "
                f"Write `def {name}(self, player=None)`."
            )


def as_reward(value: object, env: object, where: str = "") -> float:
    """What `env` paid, as a float. An array or a list of one number counts as that number."""
    number: Any = value
    if type(number) is float:
        return number
    try:
        if isinstance(number, list | tuple) or getattr(number, "ndim", None):
            number = np.asarray(number).item()
        return float(number)
    except (TypeError, ValueError):
        raise UsageTypeError(
            f"{env!r} gave the reward {value!r}{where}. reward() must return one number."
        ) from None

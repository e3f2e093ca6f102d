"""A person at the terminal as one player of a game."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlcore._base.checks import UsageError
from rlcore._base.escaping import printable, printable_lines
from rlcore._runner.players import MultiAgentPolicy
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs import SEQUENTIAL, AbstractEnv
from rlcore.envs.base import Player, PlayerView
from rlcore.envs.spaces import Choices
from rlcore.evaluation import evaluate
from rlcore.games.probing import kind_of
from rlcore.hooks.progress import short

_MOST_LISTED = 60


class _PersonQuit(Exception):
    """The person has stopped playing."""


def chosen_player(game: AbstractEnv, name: str | None) -> Player:
    """Find the player called `name`, and check that a person can play it."""
    if not (players := {str(player): player for player in game.players()}):
        raise UsageError(f"{game!r} has no players. To watch its agent, use rlcore eval --video.")
    if name is not None and name not in players:
        raise UsageError(f"{game!r} has no player {name!r}; it has {', '.join(players)}.")
    player = game.players()[0] if name is None else players[name]
    if not isinstance(space := game.view(player).action_space(), Discrete | Choices):
        raise UsageError(f"A person picks from a list of moves, and {game!r} has {space}.")
    return player


def play(
    agent: AbstractPolicy,
    game: AbstractEnv,
    player: Player,
    games: int,
    seed: int | None,
    greedy: bool,
) -> None:
    """Play `player`, with `agent` in every other seat."""
    terminal = _Terminal(player, _hides_nothing(game))
    team = MultiAgentPolicy({p: terminal.ask if p == player else agent for p in game.players()})
    _say(f"You are player {player}. Type a move, or q to stop.")
    try:
        evaluate(team, game, games, seed=seed, greedy=greedy, hook=terminal)
    except _PersonQuit:
        _say("\nStopped.")


def _hides_nothing(game: AbstractEnv) -> bool:
    if game.dynamic_style is SEQUENTIAL:
        return kind_of(game.copy()).secret is None
    return bool(getattr(game, "perfect_information", True))


class _Terminal(AbstractHook):
    """Asks for the person's moves, and shows the others' moves if the game hides nothing."""

    def __init__(self, player: Player, is_open: bool) -> None:
        self.player, self.is_open = player, is_open

    def ask(self, view: PlayerView) -> object:
        moves = {_as_text(move): move for move in view.legal_action_space()}
        listed = ", ".join(list(moves)[:_MOST_LISTED]) + ", ..." * (len(moves) > _MOST_LISTED)
        _say(f"\n{self._picture(view.game)}\n")
        while True:
            try:
                typed = input(printable(f"Your move ({listed}): ")).strip()
            except EOFError:
                raise _PersonQuit from None
            alike = [move for name, move in moves.items() if _loosely(name) == _loosely(typed)]
            if typed in moves or len(alike) == 1:
                return moves.get(typed, alike[0])
            if typed.lower() in ("q", "quit"):
                raise _PersonQuit
            _say(f"{typed!r} is not a legal move.")

    def pre_act(self, agent: AbstractPolicy, env: Any, action: Any) -> None:
        moves = {env.current_player(): action} if env.dynamic_style is SEQUENTIAL else action
        for player, move in moves.items():
            if self.is_open and player != self.player:
                _say(f"Player {player} plays {_as_text(move)}.")

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        returns = current_run().finished[0].total_reward
        own = returns[self.player]
        best = max((total for p, total in returns.items() if p != self.player), default=own)
        level = "The game is over" if own else "A draw"  # Teammates all get the same return.
        verdict = "You win" if own > best else "You lose" if own < best else level
        scores = ", ".join(f"{p}: {short(total)}" for p, total in returns.items())
        _say(f"\n{self._picture(env)}\n\n{verdict} ({scores}).")

    def _picture(self, game: AbstractEnv) -> str:
        """Describe the position, as far as the person's player may know it."""
        if callable(as_text := getattr(game, "as_text", None)):
            return str(as_text(self.player))
        if self.is_open and isinstance(text := game.render(), str):
            return text
        with np.printoptions(precision=3, suppress=True, threshold=400):
            return str(game.view(self.player).state())


def _as_text(move: object) -> str:
    return " ".join(map(str, move)) if isinstance(move, tuple) else str(move)


def _loosely(text: str) -> list[str]:
    return text.casefold().translate(str.maketrans("(),", "   ")).split()


def _say(text: str) -> None:
    print(printable_lines(text))

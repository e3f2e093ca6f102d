"""The queries that solvers make of a position, and how they branch at chance turns."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space

from rlcore._base import seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import chance, masks
from rlcore.envs.base import (
    SEQUENTIAL,
    AbstractEnv,
    Player,
    ask,
    has_chance,
    has_lanes,
    has_players,
    layers_of,
    movers_of,
    seat_of,
)
from rlcore.envs.chance import Chooser, Outcomes
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import for_player, seats
from rlcore.envs.spaces import Choices

T = TypeVar("T")
ChanceTurns = list[tuple[int, float]]
"""The index and the probability of the outcome of each chance turn on the way to a position."""
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def game_of(env: AbstractEnv) -> AbstractEnv:
    """Return the whole game if `env` is a player's view, and otherwise `env`."""
    return env if seat_of(env)[1] is None else env.game  # type: ignore[attr-defined]


def movers(game: AbstractEnv) -> Sequence[Player]:
    """List the players to move: none once the game is over, and `None` in a single-agent env."""
    if has_players(game):
        return movers_of(game)
    return () if game.is_done() else (None,)


def mover_in(env: AbstractEnv) -> Player:
    """The player for whom a policy is asked to act."""
    if has_lanes(env):
        raise UsageTypeError(f"This policy takes one lane at a time: pass env[i], not {env!r}.")
    game, seated = game_of(env), seat_of(env)[1]
    due = () if is_chances_turn(game) else movers(game)
    if seated in due:
        return seated
    if seated is None and len(due) == 1:
        return due[0]
    fix = "Pass a mover's view" if due else "Call reset(), and act() at any chance turn"
    raise UsageError(f"No one player is to move in {env!r}. {fix}.")


def is_chances_turn(game: AbstractEnv) -> bool:
    """Whether a game that is played by hand waits for one of its `chance_outcomes()`."""
    if not has_chance(game) or not hasattr(game, "current_player") or game.is_done():
        return False
    return game.current_player() is chance.CHANCE


def moves_of(game: AbstractEnv, player: Player) -> Sequence[Any]:
    """The legal actions of a player that is to move."""
    legal = ask(game.legal_action_space, player)
    if type(legal) is not list:
        if isinstance(legal, Discrete):
            legal = range(int(legal.start), int(legal.start + legal.n))
        elif isinstance(legal, Space) and not isinstance(legal, Choices):
            raise UsageError(
                f"The actions of {game!r} are {legal}, and a solver tries them one by one. Give it "
                "Discrete actions, as with ActionTransformedEnv, or train PPO or SAC on it."
            )
        elif not isinstance(legal, Sequence):
            mask = ask(game.legal_action_space_mask, player)
            legal = masks.legal_from_mask(ask(game.action_space, player), mask)
    if not len(legal):
        raise masks.empty_mask_error(for_player(player))
    return legal  # type: ignore[no-any-return]


def places_of(game: AbstractEnv, player: Player, moves: Sequence[object]) -> np.ndarray:
    """Return each move's indices in a mask: a row for each move, and a column for each part."""
    return masks.positions(ask(game.action_space, player), list(moves))


def as_prob(game: AbstractEnv, player: Player, moves: Sequence[object], chances: Any) -> np.ndarray:
    """Lay out the chances of `moves` as `prob` gives them."""
    row = np.zeros(masks.mask_size(ask(game.action_space, player)))
    np.add.at(row, places_of(game, player, moves), np.reshape(chances, (-1, 1)))
    return row


def action_of(game: AbstractEnv, players: Sequence[Player], moves: Sequence[object]) -> object:
    """Combine one move of each player into the action that `act` takes."""
    return moves[0] if game.dynamic_style is SEQUENTIAL else dict(zip(players, moves, strict=True))


def view_for(game: AbstractEnv, player: Player) -> AbstractEnv:
    """The game as a single-agent env."""
    return game if player is None else game.view(player)


def rewards_of(game: AbstractEnv) -> list[float]:
    """List each seat's reward for the latest step."""
    return [as_reward(ask(game.reward, player), game) for player in seats(game)]


def frozen(state: object) -> Hashable:
    """Convert a state to a hashable key."""
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict):
        return tuple((key, frozen(part)) for key, part in state.items())
    return tuple(map(frozen, state)) if isinstance(state, tuple | list) else state


def shown(game: AbstractEnv, player: Player) -> Hashable:
    """Return a player's state as a hashable key."""
    return frozen(ask(game.state, player))


def knowledge(game: AbstractEnv, player: Player) -> Hashable:
    """Return a key for what a player knows: its `information_state`, or else its `state`."""
    if (method := getattr(game, "information_state", None)) is None:
        return shown(game, player)
    key: Hashable = ask(method, player)
    try:
        hash(key)
    except TypeError:
        raise UsageTypeError(
            f"The information_state() of {game!r} gave {key!r}. Return something hashable, such "
            "as a string or a tuple."
        ) from None
    return key


def with_chooser(game: AbstractEnv, choose: Chooser, call: Callable[..., T], *args: object) -> T:
    """Return `call(*args)`, with `choose` deciding the chance turns of `game` and its copies."""
    result: T = chance.choosing(choose if has_chance(game) else None, call, *args)
    return result


def branches(game: AbstractEnv, make: Callable[[], T]) -> Iterator[tuple[T, ChanceTurns]]:
    """Yield the result of `make()` for each way in which its chance turns can go.

    Wrappers hide chance turns, so `make()` is called again for each way, with a list of outcomes.
    """
    if not has_chance(game):
        yield make(), []
        return
    script: list[int] = []
    met: list[Outcomes] = []

    def follow(outcomes: Outcomes) -> int:
        if len(met) == len(script):
            script.append(0)
        turn = len(met)
        met.append(outcomes)
        script[turn] = min(script[turn], len(outcomes) - 1)
        return script[turn]

    while True:
        met.clear()
        result = chance.choosing(follow, make)
        del script[len(met) :]
        yield result, [(i, outcomes[i][1]) for i, outcomes in zip(script, met, strict=True)]
        while script and script[-1] + 1 >= len(met[len(script) - 1]):
            script.pop()
        if not script:
            return
        script[-1] += 1


def reseed(twin: AbstractEnv, seed: int) -> None:
    """Seed every generator in a copy of a game, even in the middle of an episode."""
    twin.seed(seed)
    others = []
    for layer in layers_of(twin):
        if isinstance(layer, gymnasium.Env) and layer.unwrapped is layer:
            layer.np_random  # noqa: B018 (It is made on first use.)
        seeded = "rng" if isinstance(layer, AbstractEnv) else None
        others += [v for k, v in vars(layer).items() if k != seeded and isinstance(v, _GENERATORS)]
    seeds.restart(others, seed)

"""OpenSpiel's games as `AbstractEnv`s."""

from __future__ import annotations

import importlib
import string
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, Text

from rlcore._base.checks import UsageError, UsageTypeError, import_extra, suggestion
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.envs.base import SEQUENTIAL, SIMULTANEOUS, AbstractEnv, Player, ledger_of
from rlcore.envs.chance import CHANCE, Turn
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.queries import by_player, per_player
from rlcore.envs.spaces import AnySpace
from rlcore.envs.styles import DynamicStyle

_CHANCE, _AT_ONCE, _OVER = -1, -2, -4  # What OpenSpiel gives in place of a player to move.
_SEED = "rng_seed"
_PASS = 0


class SpielGame(Protocol):
    """A `pyspiel.Game`. OpenSpiel is an optional library."""

    def new_initial_state(self) -> object: ...

    def num_distinct_actions(self) -> int: ...


class _Rules:
    """What never changes in a game, and so is shared by its copies."""

    def __init__(self, game: Any) -> None:
        kind = game.get_type()
        self.game, self.name = game, kind.short_name
        self.draws_inside = kind.chance_mode.name == "SAMPLED_STOCHASTIC"
        self._require_playable(kind.dynamics.name, kind.parameter_specification)
        self.players = tuple(range(game.num_players()))
        self.nothing = (0.0,) * len(self.players)
        self.n = game.num_distinct_actions()
        self.actions: Discrete[Any] = Discrete(self.n)
        self.at_once = kind.dynamics.name == "SIMULTANEOUS"
        self.has_chance = kind.chance_mode.name != "DETERMINISTIC"
        self.pays_early = kind.reward_model.name == "REWARDS"
        self.is_open = kind.information.name == "PERFECT_INFORMATION"
        self.has_information_string = kind.provides_information_state_string
        shows_all = self.is_open and kind.provides_observation_tensor
        self.recalls = kind.provides_information_state_tensor and not shows_all
        self.observer: Any = None
        self.states: AnySpace = Text(1 << 16, min_length=0, charset=string.printable)
        if self.recalls:
            self.states = Box(-np.inf, np.inf, (game.information_state_tensor_size(),), np.float32)
        elif kind.provides_observation_tensor:
            self.states = Box(-np.inf, np.inf, (game.observation_tensor_size(),), np.float32)
            observing = importlib.import_module("open_spiel.python.observation")
            self.observer = observing.make_observation(game)  # It is six times as quick as a list.

    def _require_playable(self, dynamics: str, parameters: Mapping[str, object]) -> None:
        if dynamics == "MEAN_FIELD":
            why = "it is a mean-field game, whose moves need the distribution of a population"
        elif self.game.num_distinct_actions() < 1:
            why = "it does not number its actions"
        elif self.draws_inside and _SEED not in parameters:
            why = "it draws from a generator that can't be seeded"
        else:
            return
        raise UsageError(f"OpenSpiel's {self.name} can't be played: {why}. Pick another game.")

    def start(self, seed: int | None) -> Any:
        """A first state. A game that draws inside keeps its generator, so it is loaded anew."""
        if seed is None:
            return self.game.new_initial_state()
        parameters = self.game.get_parameters()
        parameters[_SEED] = (seed + parameters.get(_SEED, 0)) % (1 << 31)
        return _load(self.name, parameters).new_initial_state()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return _Rules, (self.game,)


def _load(name: str, parameters: Mapping[str, object]) -> Any:
    pyspiel = import_extra("pyspiel", "games")
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if (short := name.partition("(")[0]) not in kinds:
        raise UsageError(f"OpenSpiel has no game {short!r}.{suggestion(short, kinds)}")
    known = kinds[short].parameter_specification
    for key in parameters.keys() - known.keys():
        hint = suggestion(key, known) or f" It has {sorted(known) or 'none'}."
        raise UsageError(f"OpenSpiel's {short} has no parameter {key!r}.{hint}")
    if name == short and not parameters and not kinds[short].default_loadable:
        raise UsageError(f"OpenSpiel's {name} needs parameters. Pass some of {sorted(known)}.")
    given = {key: _like(known[key], value) for key, value in parameters.items()}
    try:
        written = pyspiel.game_parameters_from_string(name)
        return pyspiel.load_game(written.pop("name"), written | given)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        reason = str(error).strip().partition("\n\n")[0]
        raise UsageError(f"OpenSpiel can't load {name} with {given}: {reason}") from None


def _like(default: object, value: object) -> object:
    """OpenSpiel takes no int for a float, and none of NumPy's numbers."""
    value = value.item() if isinstance(value, np.generic) else value
    return float(value) if type(default) is float and type(value) is int else value


@stored(
    seed="_seed", moves="_moves", mover="_mover", paid="_paid", returns="_returns", extra=["game"]
)
class OpenSpielEnv(AbstractEnv):
    """One of OpenSpiel's games, for players 0, 1, … It needs the "games" extra.

    A state is a flat vector: the information-state tensor where the game hides something and has
    one, or else the observation tensor. A game with neither shows text. Where players act at once,
    one that has no move has the single legal action 0.

    Args:
        name: Such as `"connect_four"` or `"kuhn_poker(players=3)"`; or a `pyspiel.Game`.
        **parameters: The game's own, as in `OpenSpielEnv("kuhn_poker", players=3)`.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_rules", "_state", "_turn", "_has_chance", "_rng_from")

    def __init__(self, name: str | SpielGame, /, **parameters: object) -> None:
        if not isinstance(name, str) and (parameters or not hasattr(name, "new_initial_state")):
            raise UsageTypeError(
                f"OpenSpielEnv takes a game's name and parameters, or a pyspiel.Game, got {name!r}."
            )
        self._rules = _Rules(_load(name, parameters) if isinstance(name, str) else name)
        self._has_chance = self._rules.has_chance
        self._rng_from: Mapping[str, Any] | None = None
        self._restart(0 if self._rules.draws_inside else None)

    @property
    def spiel_state(self) -> Any:
        """A clone of the `pyspiel.State`, for OpenSpiel's bots and its `action_to_string`."""
        is_shared = self._seed is not None and self._turn != _OVER  # Clones share the generator.
        return self._replayed() if is_shared else self._state.clone()

    @property
    def perfect_information(self) -> bool:
        """Whether a copy shows no more than the players know."""
        return self._rules.is_open and not self._rules.draws_inside

    def players(self) -> Sequence[int]:
        return self._rules.players

    def active_players(self) -> Sequence[Player]:
        if type(self) is not OpenSpielEnv:  # A subclass may end the game in its own way.
            return super().active_players()
        return () if self._turn == _OVER else self._rules.players

    @property
    def dynamic_style(self) -> DynamicStyle:
        return SIMULTANEOUS if self._rules.at_once else SEQUENTIAL

    @property
    def current_player(self) -> Callable[[], int | Turn]:
        """Gives the player to move, or `CHANCE`. It is absent if the players act at once."""
        if self._rules.at_once:
            raise AttributeError(f"The players of {self!r} act at once.")
        return self._current_player

    def _current_player(self) -> int | Turn:
        return CHANCE if self._turn == _CHANCE else self._mover

    def _is_chances_turn(self) -> bool:
        return self._turn == _CHANCE and (type(self) is OpenSpielEnv or not self.is_done())

    def chance_outcomes(self) -> list[tuple[int, float]]:
        """Pairs of action and probability; none unless it is chance's turn."""
        return self._state.chance_outcomes() if self._turn == _CHANCE else []

    def reset(self) -> None:
        self._restart(int(self.rng.integers(1 << 31)) if self._rules.draws_inside else None)

    def _restart(self, seed: int | None) -> None:
        self._seed, self._state, self._mover = seed, self._rules.start(seed), 0
        self._moves: tuple[int | tuple[int, ...], ...] = ()
        self._paid = self._returns = self._rules.nothing
        self._read_turn()

    def _read_turn(self) -> None:
        self._turn: int = _OVER if self._state.is_terminal() else self._state.current_player()
        if self._turn >= 0:
            self._mover = self._turn

    def act(self, action: Any) -> None:
        rules, state = self._rules, self._state
        if self._turn == _OVER:
            raise IllegalActionError(f"{self!r} is over; call reset() before {action!r}.")
        move: int | tuple[int, ...]
        if self._turn == _CHANCE:
            move = self._checked(action, [outcome for outcome, _ in state.chance_outcomes()])
        elif rules.at_once:
            each = by_player(self, action)
            move = tuple(self._checked(each[p], self._legal(p)) for p in rules.players)
            move = move if self._turn == _AT_ONCE else move[self._turn]
        else:
            move = self._checked(action, state.legal_actions())
        _apply(state, move)
        self._moves += (move,)
        self._read_turn()
        # Games differ in what rewards() gives around a chance turn, but agree on returns().
        if self._turn == _OVER or (rules.pays_early and self._turn != _CHANCE):
            before, self._returns = self._returns, tuple(state.returns())
            self._paid = tuple(now - old for now, old in zip(self._returns, before, strict=True))
        else:
            self._paid = rules.nothing

    def _checked(self, action: Any, legal: Sequence[int]) -> int:
        """OpenSpiel itself may crash on an illegal action."""
        if (type(action) is int or not np.ndim(action)) and action in legal:
            return int(action)
        raise IllegalActionError(
            f"The action {action!r} is not legal in {self!r} now; the legal ones are {legal}."
        )

    def _legal(self, player: int) -> list[int]:
        if self._turn == player:
            return self._state.legal_actions()  # type: ignore[no-any-return]
        if self._turn == _AT_ONCE:
            return self._state.legal_actions(player) or [_PASS]
        return [_PASS] if self._rules.at_once and self._turn >= 0 else []

    def legal_action_space(self, player: Player = None) -> Any:
        if player is None and self._turn == _CHANCE:
            return [outcome for outcome, _ in self.chance_outcomes()]
        return self._legal_of(player)

    _legal_of = per_player(_legal)

    @per_player
    def legal_action_space_mask(self, player: int) -> np.ndarray:
        mask = np.zeros(self._rules.n, bool)
        mask[self._legal(player)] = True
        return mask

    @per_player
    def state(self, player: int) -> Any:
        rules, state = self._rules, self._state
        if rules.observer is not None:
            rules.observer.set_from(state, player)
            return rules.observer.tensor.copy()
        if rules.recalls:
            return np.array(state.information_state_tensor(player), np.float32)
        if rules.has_information_string:
            return state.information_state_string(player)
        return state.observation_string(player)

    @per_player
    def information_state(self, player: int) -> str:
        """OpenSpiel's own string; failing that, the moves so far or the player's observation."""
        rules, state = self._rules, self._state
        if rules.has_information_string:
            return str(state.information_state_string(player))
        return str(state.history_str() if rules.is_open else state.observation_string(player))

    def as_text(self, player: int) -> str:
        """What the player sees, and OpenSpiel's names for its legal moves."""
        state, legal = self._state, self._legal(player)
        observes = self._rules.game.get_type().provides_observation_string
        seen = state.observation_string(player) if observes else self.information_state(player)
        names = (f"{move}: {state.action_to_string(player, move)}" for move in legal)
        return f"{seen.rstrip()}\n{'  '.join(names)}".rstrip()

    @per_player
    def reward(self, player: int) -> float:
        return self._paid[player]

    def is_terminated(self, player: Player = None) -> bool:
        return self._turn == _OVER

    def state_space(self, player: Player = None) -> AnySpace:
        return self._rules.states

    def action_space(self, player: Player = None) -> Discrete[Any]:
        return self._rules.actions

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator. A copy builds its own on first use, as that takes longer than the rest."""
        rng, start, self._rng_from = np.random.default_rng(), self._rng_from, None
        if start is not None:
            rng.bit_generator.state = start
        return rng

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._rng_from = None

    def copy(self) -> Self:
        own = vars(self)
        quick = "rng" not in own or type(self.rng.bit_generator) is np.random.PCG64
        if not quick or not own.keys() <= _OWN:
            return twin_of(self)
        twin = object.__new__(type(self))
        vars(twin).update(own, _state=self.spiel_state, _ledger=ledger_of(self).copy())
        if "rng" in own:
            twin._rng_from = vars(twin).pop("rng").bit_generator.state
        return twin

    def _replayed(self) -> Any:
        state = self._rules.start(self._seed)
        for move in self._moves:
            _apply(state, move)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._state = self._replayed()

    def _state_to_save(self) -> dict[str, Any]:
        if self._rng_from is not None:
            self.rng = self.rng
        return super()._state_to_save() | {"game": str(self._rules.game)}

    def _load_state(self, saved: Saved) -> None:
        if (game := saved.take("game")) != str(self._rules.game):
            raise UsageError(f"The saved game was {game}, not {self!r}. Build it as it was.")
        super()._load_state(saved)
        self._state = self._replayed()
        self._read_turn()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._rules.game).removesuffix('()')!r})"


_OWN = {*OpenSpielEnv._unsaved, "_seed", "_moves", "_mover", "_paid", "_returns", "_ledger", "rng"}
"""The attributes that a quick copy knows of."""


def _apply(state: Any, move: int | tuple[int, ...]) -> None:
    state.apply_actions(list(move)) if isinstance(move, tuple) else state.apply_action(move)

"""`AbstractEnv`, the interface of every env, and one player's view of a game."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from rlcore._base.checks import MistakeError, UsageError, suggestion
from rlcore._persist.copying import twin_of
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import BorrowedGenerator, Seeded
from rlcore.envs import chance, masks, styles
from rlcore.envs.chance import CHANCE
from rlcore.envs.ledger import Ledger, as_reward, require_player_parameters
from rlcore.envs.spaces import AnySpace
from rlcore.envs.styles import ActionStyle, DynamicStyle

T = TypeVar("T")
Player = Hashable
Seat = tuple[int, Player]
"""A lane and a player (None in a single-agent env): one stream of experience."""
WholeStep = Callable[[Any], Sequence[Any]]
"""Acts, and gives what Gymnasium's `step` gives."""


MINIMAL_ACTION_SET, FULL_ACTION_SET = ActionStyle
SEQUENTIAL, SIMULTANEOUS = DynamicStyle


class MissingMethodError(MistakeError, NotImplementedError):
    """A subclass lacks a method that it must define."""


class NoSuchAttributeError(MistakeError, AttributeError):
    """No layer of an env has the attribute."""


def missing_method(owner: object, signature: str) -> MissingMethodError:
    """The error for a method that a subclass must define."""
    return MissingMethodError(f"{type(owner).__name__} must define `def {signature}`.")


def query(method: Callable[..., T]) -> Callable[..., T]:
    """Loosen a method's type, so that an override may take `player` or leave it out."""
    vars(method)["is_query"] = True
    return method


def forwarding(method: Callable[..., T]) -> Callable[..., T]:
    """Loosen the type of a method that passes on any arguments, so that an override need not."""
    return method


def delegated(path: str) -> Any:
    """A property that reads a dotted path of attributes, at the cost of no Python call."""
    return property(attrgetter(path))


def ask(method: Callable[..., T], player: Player) -> T:
    """Call a query method, without ever passing `player` to a single-agent env."""
    return method() if player is None else method(player)


class ExperienceSource:
    """Where a run's experience comes from: an env or, in `fit`, a dataset.

    Ask it through the functions at the end of this file. They are not public members, since a
    user's env may well have a `lane` or a `seat` of its own.
    """

    _seat: Seat = (0, None)
    _vector = False
    _multiplayer = False
    _masked = False
    _has_chance = False
    _steps_taken = 1
    _cut = False

    def _layers(self) -> list[Any]:
        return [self]


@stored(ledger="_ledger", optional=["ledger"])
class AbstractEnv(ExperienceSource, Seeded):
    """An environment. Define the seven methods from `reset` to `action_space`; inherit the rest.

    To restrict the actions, define `legal_action_space`, `legal_action_space_mask` or both.
    For several players, define `players`, and `current_player` if they take turns; every query
    method then takes `player=None`, meaning the current one. A game may return `CHANCE` from
    `current_player` and define `chance_outcomes`, and say in `information_state` what is known.
    Draw randomness from `self.rng`. There is no need to call `super().__init__()`.
    """

    lane = 0
    """Which lane of a `VectorEnv` this is a view of."""
    _restored_whole = True
    _action_checks: ClassVar[dict[int, Any]] = {}
    """By the id of an env, what checks its actions while a wrapper above it acts. See `guard`."""
    _passes_on: frozenset[str] = frozenset()
    """The members that a wrapper only forwards to the env beneath it."""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        styles.convert_listed_spaces(cls)
        author = styles.pair_legal_methods(cls, AbstractEnv)
        if author is not AbstractEnv and "_masked" not in vars(author):
            cls._masked = True
        has_players = cls.players is not AbstractEnv.players and callable(cls.players)
        if has_players and not cls._multiplayer:
            cls._multiplayer = True
        if hasattr(cls, "current_player") and callable(getattr(cls, "chance_outcomes", None)):
            cls._has_chance = True
        if not cls._vector:
            _join_ends(cls)
            _track(cls)

    @forwarding
    def reset(self) -> None:
        """Start a new episode."""
        raise missing_method(self, "reset(self)")

    def act(self, action: Any) -> None:
        """Take one step. With simultaneous players, `action` is a dict by player."""
        raise missing_method(self, "act(self, action)")

    @query
    def state(self, player: Player = None) -> Any:
        """The current observation, a member of `state_space()`. Reading it changes nothing."""
        raise missing_method(self, "state(self)")

    @query
    def reward(self, player: Player = None) -> Any:
        """What the latest `act` paid."""
        raise missing_method(self, "reward(self)")

    @query
    def is_terminated(self, player: Player = None) -> Any:
        """Whether the task itself has ended, so that no value lies beyond this state."""
        raise missing_method(self, "is_terminated(self)")

    @query
    def state_space(self, player: Player = None) -> AnySpace | Any:
        """All observations: a Gymnasium space, or a list, tuple or range of them."""
        raise missing_method(self, "state_space(self)")

    @query
    def action_space(self, player: Player = None) -> AnySpace | Any:
        """All actions, legal now or not: a Gymnasium space, or a list, tuple or range of them."""
        raise missing_method(self, "action_space(self)")

    @query
    def is_truncated(self, player: Player = None) -> Any:
        """Whether the episode was cut off, as by a time limit. Learners bootstrap through it."""
        return False

    @query
    def is_done(self, player: Player = None) -> Any:
        """Whether the episode is over: for `player`, or with none given, for everyone."""
        if player is not None:
            return self.is_terminated(player) or self.is_truncated(player)
        if self._multiplayer:
            return not self.active_players()
        return self.is_terminated() or self.is_truncated()

    @query
    def info(self, player: Player = None) -> Any:
        """A dict of extra facts about the latest step."""
        return {}

    @query
    def legal_action_space(self, player: Player = None) -> Any:
        """The legal actions in order; for a space that no mask covers, a smaller space."""
        space = ask(self.action_space, player)
        size = sum(masks.part_sizes(space))
        return masks.legal_from_mask(space, np.ones(size, bool)) if size else space

    @query
    def legal_action_space_mask(self, player: Player = None) -> Any:
        """A bool array over `action_space()`; for MultiDiscrete, the parts' masks end to end.

        Entry 0 stands for the first action, also in `Discrete(n, start=s)`. For MultiDiscrete, an
        override may also return a row for each part.
        """
        return np.ones(masks.mask_size(ask(self.action_space, player)), bool)

    @property
    def action_style(self) -> ActionStyle:
        """`FULL_ACTION_SET` if the env restricts its actions, else `MINIMAL_ACTION_SET`."""
        return FULL_ACTION_SET if self._masked else MINIMAL_ACTION_SET

    def players(self) -> Sequence[Player]:
        """Every possible player, in a fixed order. A single-agent env has none."""
        return ()

    def active_players(self) -> Sequence[Player]:
        """The players in the game now. By default, those that are not done."""
        players = self.players() if self._multiplayer else ()
        return [player for player in players if not self.is_done(player)]

    @property
    def dynamic_style(self) -> DynamicStyle:
        """`SIMULTANEOUS` if there are players and no `current_player()`, else `SEQUENTIAL`."""
        takes_turns = not self._multiplayer or hasattr(self, "current_player")
        return SEQUENTIAL if takes_turns else SIMULTANEOUS

    def view(self, player: Player) -> PlayerView | Any:
        """The game as a single-agent env for `player`."""
        return PlayerView(self, known_player(self, player))

    def copy(self) -> Self:
        """An independent copy, which goes on exactly as this env would."""
        return twin_of(self)

    def child(self, action: object) -> Self:
        """A copy in which `action` has been taken."""
        twin = self.copy()
        twin.act(action)
        return twin

    def render(self) -> Any:
        """A picture of the current state as an RGB array, or None."""
        return None

    def close(self) -> None:
        """Release whatever the env holds."""

    @property
    def unwrapped(self) -> AbstractEnv:
        """The env under all rlcore wrappers."""
        return self

    def get_attr(self, name: str) -> Any:
        """Read an attribute from the layer that owns it."""
        return getattr(require_owner(self, name), name)

    def set_attr(self, name: str, value: object) -> None:
        """Set an existing attribute on the layer that owns it."""
        setattr(require_owner(self, name), name, value)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method on the layer that owns it."""
        owner = self if hasattr(AbstractEnv, name) else require_owner(self, name)
        return getattr(owner, name)(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _owner(self, name: str) -> Any:
        """The outermost layer with its own `name`, or None."""
        layers = self._layers()
        if hasattr(AbstractEnv, name):  # Gymnasium's envs often keep data in `state`.
            layers.sort(key=lambda layer: name not in vars(layer))
        owners = (layer for layer in layers if name in vars(layer) or hasattr(type(layer), name))
        return next(owners, None)

    def _movers_for(self, action: object) -> Sequence[Player]:
        """The players that make the move `action`, for the ledger."""
        return movers_of(self)

    def _is_chances_turn(self) -> bool:
        return not self.is_done() and self.current_player() is CHANCE  # type: ignore[attr-defined]

    _with_chance = chance.with_chance_turns

    def _head_start(self) -> float:
        return 0.0

    def _whole_step(self) -> WholeStep | None:
        """One call for `act` and five queries in this episode, if the env has one and no mask."""
        return None

    def _payouts(self) -> Iterable[tuple[Seat, float]]:
        """What the latest step paid to each seat."""
        if self._multiplayer:
            return [((self._seat[0], p), as_reward(self.reward(p), self)) for p in self.players()]
        return ((self._seat, as_reward(self.reward(), self)),)

    @functools.cached_property
    def _ledger(self) -> Ledger:
        return Ledger()


QUERIES = tuple(
    n for n, m in vars(AbstractEnv).items() if hasattr(m, "is_query") and n != "is_done"
)
"""The methods that a game answers for each player."""
_NOT_METHODS = staticmethod, classmethod, property
_BEFORE_PASS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("is_terminated", "is_truncated", "is_done"), lambda *_: False),
    **dict.fromkeys(("state", "global_state", "info", "as_text"), lambda _, ended, *__: ended()),
    "information_state": lambda game, ended, *_: ("over", ended()),
    "current_player": lambda game, _: next(iter(game.players()), None),
    "active_players": lambda game, _: game.players(),
    "legal_action_space": lambda game, _, *p: AbstractEnv.legal_action_space(game, *p),
    "legal_action_space_mask": lambda game, _, *p: AbstractEnv.legal_action_space_mask(game, *p),
}
"""What a game that chance ended in its opening answers until the pass. See `chance.until_pass`."""


_ending: set[int] = set()
"""The ids of the envs that are being asked about their end. Their methods answer as written."""


def _join_ends(cls: type[AbstractEnv]) -> None:
    """Make an end that only a user's `is_done` reports a truncation.

    Wrappers, lanes and learners read only the two flags, so they would miss it.
    """
    if not inspect.isfunction(cls.is_done) or is_ours(cls.is_done):
        return
    answers = {"is_done": _is_over, "is_truncated": _is_cut_off, "active_players": _still_playing}
    for name, answer in answers.items():
        written = inspect.getattr_static(cls, name)
        if inspect.isfunction(written) and not hasattr(written, "is_joined"):
            setattr(cls, name, _joined(name, written, answer))


def _joined(name: str, written: Callable[..., object], answer: Callable[..., object]) -> object:
    is_for_whole_game = name == "is_done" and len(inspect.signature(written).parameters) == 1

    @functools.wraps(written)
    def method(self: AbstractEnv, player: Player = None) -> object:
        if self._vector or id(self) in _ending:
            if player is None:
                return written(self)
            return (AbstractEnv.is_done if is_for_whole_game else written)(self, player)
        _ending.add(id(self))
        try:
            return answer(self, player)
        finally:
            _ending.remove(id(self))

    vars(method)["is_joined"] = True
    return method


def _is_over(env: AbstractEnv, player: Player) -> bool:
    if player is None and env._multiplayer:
        return bool(env.is_done()) or not _still_playing(env)
    is_done = env.is_done() or (player is not None and env.is_done(player))
    return bool(is_done or AbstractEnv.is_done(env, player))


def _is_cut_off(env: AbstractEnv, player: Player) -> bool:
    is_cut = ask(env.is_truncated, player)
    return bool(is_cut or (_is_over(env, player) and not ask(env.is_terminated, player)))


def _still_playing(env: AbstractEnv, _: Player = None) -> list[Player]:
    return [player for player in env.active_players() if not _is_over(env, player)]


def _track(cls: Any) -> None:
    """Make a class's `act` check what a wrapper sends it, take chance turns and keep the ledger.

    So wrappers are checked, and players' views are right, outside a run too.
    """
    act, reset = cls.act, cls.reset

    @functools.wraps(act)
    def tracked_act(self: Any, /, *args: object, **kwargs: object) -> object:
        is_plain = not (self._multiplayer or self._has_chance or self._action_checks)
        # Reached through super(), it leaves the work to the subclass's own `act`.
        if is_plain or self._vector or type(self).act is not tracked_act:
            return act(self, *args, **kwargs)
        action = args[0] if args else kwargs.get("action", next(iter(kwargs.values()), None))
        if (check := self._action_checks.get(id(self))) is not None:
            check(self, action)
        movers = self._movers_for(action) if self._multiplayer else None
        if self._has_chance:
            result = self._with_chance(lambda: act(self, *args, **kwargs), is_reset=False)
        else:
            result = act(self, *args, **kwargs)
        if movers is not None:
            paid = {p: as_reward(self.reward(p), self) for p in self.players()}
            self._ledger.record(movers, paid, action)
        return result

    @functools.wraps(reset)
    def tracked_reset(self: Any, /, *args: object, **kwargs: object) -> object:
        if self._vector:
            return reset(self, *args, **kwargs)
        if self._multiplayer:
            require_player_parameters(self.__class__, QUERIES)
        if self._multiplayer or self._has_chance:
            vars(self)["_ledger"] = Ledger()
        if self._has_chance and type(self).reset is tracked_reset:
            return self._with_chance(lambda: reset(self, *args, **kwargs), is_reset=True)
        return reset(self, *args, **kwargs)

    methods: dict[str, Callable[..., object]] = {"act": tracked_act}
    if cls._multiplayer or cls._has_chance:
        methods["reset"] = tracked_reset
    if cls._has_chance:
        methods["reward"] = chance.whole_steps(cls.reward)
        for name, answer in _BEFORE_PASS.items():
            if hasattr(cls, name):
                methods[name] = chance.until_pass(getattr(cls, name), answer)
    for name, method in methods.items():
        written = inspect.getattr_static(cls, name)
        is_tracked = getattr(written, "tracked", None) is written
        is_method = hasattr(written, "__get__") and not isinstance(written, _NOT_METHODS)
        if is_method and not is_tracked and written is not vars(AbstractEnv).get(name):
            vars(method).update(tracked=method, written=getattr(cls, name))
            setattr(cls, name, method)


class Layer(AbstractEnv):
    """An env on top of another object, whose public attributes show through it."""

    def __getattr__(self, name: str) -> Any:
        owner = None if name.startswith("_") else self._owner(name)
        if owner is None or owner is self:
            # Raises the usual error, or the one that a failing property raised.
            return object.__getattribute__(self, name)
        return getattr(owner, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and not self._keeps(name):
            with suppress(NoSuchAttributeError):
                return self.set_attr(name, value)
        return object.__setattr__(self, name, value)

    def _keeps(self, name: str) -> bool:
        """Whether assigning `name` sets this layer's attribute, even if a layer beneath has one."""
        return name == "env" or name in vars(self) or hasattr(type(self), name)


class PlayerView(Layer):
    """What `env.view(player)` returns. Its reward is all the player got since its last action.

    Attributes:
        player: Whose view this is.
        game: The whole env.
    """

    player: Player
    game: AbstractEnv
    rng = BorrowedGenerator("game")
    unwrapped, _masked = delegated("game.unwrapped"), delegated("game._masked")

    def __init__(self, game: AbstractEnv, player: Player) -> None:
        lane = game._seat[0]
        vars(self).update(game=game, player=player, lane=lane, _seat=(lane, player))

    def reset(self) -> None:
        raise self._read_only()

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        if self.game.dynamic_style is not SEQUENTIAL or self.player not in movers_of(self.game):
            raise self._read_only()
        self.game.act(action, *args, **kwargs)

    def state(self) -> Any:
        return self.game.state(self.player)

    def reward(self) -> float:
        return self.game._ledger.since_move.get(self.player, 0.0)

    def is_terminated(self) -> bool:
        return bool(self.game.is_terminated(self.player))

    def is_truncated(self) -> bool:
        return self._cut or bool(self.game.is_truncated(self.player))

    def info(self) -> Any:
        return self.game.info(self.player)

    def state_space(self) -> AnySpace:
        return self.game.state_space(self.player)

    def action_space(self) -> AnySpace:
        return self.game.action_space(self.player)

    def legal_action_space(self) -> Any:
        if self.is_truncated() and masks.part_sizes(self.action_space()):
            return masks.legal_from_mask(self.action_space(), self.legal_action_space_mask())
        return self.game.legal_action_space(self.player)

    def legal_action_space_mask(self) -> Any:
        mask = self.game.legal_action_space_mask(self.player)
        if self.is_truncated() and not self.is_terminated():
            # A player that is cut off while it waits has no mask yet, so all actions count.
            game: Any = self.game
            mask = masks.as_mask(self.action_space(), mask)
            waiting = game.dynamic_style is SEQUENTIAL and game.current_player() != self.player
            if waiting or not masks.has_choice(self.action_space(), mask):
                return np.ones_like(mask)
        return mask

    def copy(self) -> Self:
        return type(self)(self.game.copy(), self.player)

    def render(self) -> Any:
        return self.game.render()

    def set_attr(self, name: str, value: object) -> None:
        self.game.set_attr(name, value)

    def __repr__(self) -> str:
        return f"{self.game!r}.view({self.player!r})"

    def _layers(self) -> list[Any]:
        return [self, *self.game._layers()] if "game" in vars(self) else [self]

    def _head_start(self) -> float:
        return paid_before_moving(self.game, self.player)

    def _read_only(self) -> UsageError:
        return UsageError(
            f"{self!r} is one player's view and can't drive the game. Run the whole env, with "
            "MultiAgentPolicy({player: policy, ...}) as the agent."
        )


# These are asked several times at each step, and an attrgetter makes no Python call.
seat_of: Callable[[ExperienceSource], Seat] = attrgetter("_seat")
"""The lane and the player that an env shows."""
has_lanes: Callable[[ExperienceSource], bool] = attrgetter("_vector")
"""Whether an env has lanes."""
has_players: Callable[[ExperienceSource], bool] = attrgetter("_multiplayer")
"""Whether an env is a whole game, and not one player's view of it."""
is_masked: Callable[[ExperienceSource], bool] = attrgetter("_masked")
"""Whether an env restricts its actions. Another library's env may show that only late."""
has_chance: Callable[[ExperienceSource], bool] = attrgetter("_has_chance")
"""Whether an env may have chance turns. Lanes take their own."""
ledger_of: Callable[[AbstractEnv], Ledger] = attrgetter("_ledger")
"""A game's rewards by player, for the episode under way."""
steps_taken: Callable[[ExperienceSource], int] = attrgetter("_steps_taken")
"""How many steps the latest `act` counts for: one for each active lane."""
layers_of: Callable[[ExperienceSource], list[Any]] = methodcaller("_layers")
"""An env and all that it wraps, other libraries' objects included, outermost first."""
payouts_of: Callable[[AbstractEnv], Iterable[tuple[Seat, float]]] = methodcaller("_payouts")
"""What the latest step paid to each seat."""
head_start: Callable[[AbstractEnv], float] = methodcaller("_head_start")
"""What a view's player was paid before its first action, which no step of its own holds."""


def require_owner(env: AbstractEnv, name: str) -> Any:
    """The outermost layer of `env` that has its own attribute `name`."""
    if (owner := env._owner(name)) is None:
        known = {n for layer in env._layers() for n in dir(layer) if not n.startswith("_")}
        message = f"No layer of {env!r} has an attribute {name!r}.{suggestion(name, known)}"
        raise NoSuchAttributeError(message) from None
    return owner


def known_player(env: AbstractEnv, player: Player) -> Player:
    """`player`, having checked that `env` has it."""
    if not env._multiplayer:
        raise UsageError(f"{env!r} has no players, so leave out the player {player!r}.")
    if player not in env.players():
        raise UsageError(f"{env!r} has no player {player!r}; it has {list(env.players())}.")
    return player


def movers_of(env: AbstractEnv) -> Sequence[Player]:
    """The players whose actions the next `act` takes."""
    active = env.active_players()
    if env.dynamic_style is SIMULTANEOUS or not active:
        return active
    if (player := env.current_player()) is not CHANCE:  # type: ignore[attr-defined]
        return [player]
    if not env._has_chance:
        raise missing_method(env.unwrapped, "chance_outcomes(self)")
    return []


def awaits_chance(env: AbstractEnv) -> bool:
    """Whether a game's next `act` takes a chance outcome."""
    return env._has_chance and env._multiplayer and not (env.is_done() or movers_of(env))


def begin(env: AbstractEnv) -> None:
    """Reset `env`, and draw any chance turns before the first move."""
    chance.choosing(chance.Own.GENERATOR, env.reset) if env._has_chance else env.reset()


def advance(env: AbstractEnv, action: object) -> None:
    """Take `action`, and draw any chance turns after it."""
    chance.choosing(chance.Own.GENERATOR, env.act, action) if env._has_chance else env.act(action)


def written_act(env: AbstractEnv) -> Callable[[AbstractEnv, object], object] | None:
    """An env's `act` as it was written, for a caller that keeps a game's ledger itself.

    It is None where `act` has more to do, such as taking chance turns.
    """
    act: Any = type(env).act
    is_plain = not env._has_chance and getattr(act, "tracked", None) is act
    return act.written if is_plain and "act" not in vars(env) else None


def paid_before_moving(game: AbstractEnv, player: Player) -> float:
    """What a player was paid before its first move."""
    ledger = game._ledger
    return ledger.before_first_move.get(player, ledger.since_move.get(player, 0.0))


def cut_off(view: ExperienceSource) -> None:
    """Have a player's view show its episode as truncated."""
    view._cut = True

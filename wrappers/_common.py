"""The bases of the built-in wrappers, and how they find each player's space."""

from __future__ import annotations

import contextlib
import copy
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import cloudpickle
import numpy as np
from gymnasium.spaces import Space

from rlcore._base import checks, seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore.envs import base, spaces
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Player, PlayerView, ask, forwarding
from rlcore.envs.chance import CHANCE
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import seats
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.base import VectorEnv, backend_of
from rlcore.envs.wrapper import AbstractEnvWrapper
from rlcore.wrappers import lanewise
from rlcore.wrappers.lanewise import Marks

T = TypeVar("T")
F = TypeVar("F")
Spaces = spaces.SpaceLike | Mapping[Any, spaces.SpaceLike] | None
"""One space for all players, or a dict of them by player."""


class EpisodicWrapper(AbstractEnvWrapper):
    """A wrapper whose own state lasts for one episode."""

    def __init__(self, env: EnvLike) -> None:
        super().__init__(env)
        self._forget_episode(lanewise.everywhere(self.env))

    @forwarding
    def reset(self, *args: object, **kwargs: object) -> None:
        self.env.reset(*args, **kwargs)
        self._forget_episode(args[0] if self._vector else True)

    def _forget_episode(self, lanes: Marks) -> None:
        """Give that state its first values in the marked lanes."""


@stored(shown="_shown")
class RememberingWrapper(EpisodicWrapper):
    """Keeps what it has shown each player until the next step."""

    def _forget_episode(self, lanes: Marks) -> None:
        self._shown: dict[Player, Any] = {}

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        self.env.act(action, *args, **kwargs)
        self._shown = {}

    def _remembered(self) -> dict[Player, Any]:
        """Around lanes the batch keeps the answers, so these last only while it is being read."""
        answers = backend_of(self).answers if self._vector else self._shown
        return {} if answers is None else answers


class SharingWrapper(EpisodicWrapper):
    """A wrapper that shares its answer with the wrappers of its class above it, which each ask.

    A single env may be changed at any time, so its answers can't be kept for a whole step. They are
    kept for as long as one call to the outermost of these wrappers lasts.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_shared",)
    _shared: dict[Player, Any] | None = None

    def _sharing(self, kind: type[SharingWrapper], call: Callable[[], T]) -> T:
        """`call()`, during which each wrapper of `kind` beneath this has a dict in `_shared`."""
        if self._shared is not None or self._vector or not isinstance(self.env, AbstractEnvWrapper):
            return call()
        layers = [layer for layer in self.env._wrappers() if isinstance(layer, kind)]
        for layer in layers:
            layer._shared = {}
        try:
            return call()
        finally:
            for layer in layers:
                layer._shared = None

    def __getstate__(self) -> dict[str, Any]:
        return cast(dict[str, Any], super().__getstate__()) | {"_shared": None}


@stored(f="_f")
class FunctionWrapper(EpisodicWrapper):
    """A wrapper that holds a user's function. It is private, so that it hides no `f` of the env."""

    def __init__(self, env: EnvLike, f: Callable[..., Any], call: str) -> None:
        super().__init__(env)
        checks.function(f"{type(self).__name__}'s second argument", f, call)
        self._f = f

    def __getstate__(self) -> dict[str, Any]:
        return cast(dict[str, Any], super().__getstate__()) | {"_f": picklable(self._f)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, {checks.name_of(self._f)})"


def picklable(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, or a stand-in that pickles it by value if it is a lambda or a local function."""
    return _ByValue(f) if isinstance(f, types.FunctionType) and "<" in f.__qualname__ else f


class _ByValue:
    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.f(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.get(id(self.f), self.f)  # A closure over the env is copied with it.

    def __reduce__(self) -> Any:
        return pickle.loads, (cloudpickle.dumps(self.f),)


def whose(env: AbstractEnv, player: Player) -> Player:
    """The player whose space is meant: by default the current one, or else the first."""
    if player is not None:
        return base.known_player(env, player)
    if base.has_players(env) and env.dynamic_style is SEQUENTIAL:
        with contextlib.suppress(AttributeError):  # Before a reset, nobody is to move.
            current: Player = env.current_player()  # type: ignore[attr-defined]
            if current is not CHANCE:
                return current
    return seats(env)[0]


def given_spaces(name: str, given: Spaces, env: AbstractEnv) -> dict[Player, AnySpace]:
    """Each player's space from an argument: None, one space for all, or a dict by player."""
    if given is None:
        return {}
    found: dict[Player, Any] = dict.fromkeys(seats(env), given)
    if isinstance(given, Mapping) and not isinstance(given, Space) and base.has_players(env):
        if lacking := [player for player in found if player not in given]:
            raise UsageError(f"{name} has no entry for player {lacking[0]!r}. Give each one.")
        found = {player: given[player] for player in found}
    kinds = (Space, list, tuple, range) if name == "action_space" else (Space,)
    if all(isinstance(space, kinds) for space in found.values()):
        return {player: spaces.as_space(space) for player, space in found.items()}
    raise UsageTypeError(
        f"{name} must be a Gymnasium space, or a dict of them by player, got {given!r}."
    )


def seat_env(env: AbstractEnv, player: Player) -> AbstractEnv:
    """What a user's `f(env)` is given: the env, or with several players, one player's view."""
    if player is None:
        return env
    return env.view(player) if base.has_lanes(env) else _StepView(env, player)


class _StepView(PlayerView):
    """Its reward is the latest step's alone, so that `f` can build on it without counting twice."""

    def reward(self) -> float:
        return as_reward(self.game.reward(self.player), self.game)


def try_out(env: AbstractEnv, f: F, use: Callable[[F, AbstractEnv, dict[Player, Any]], T]) -> T:
    """Return `use(f, env, first states by player)`, on copies so that nothing is disturbed."""
    with seeds.globals_kept():
        with contextlib.suppress(TypeError):
            f = twin_of(f)
        present: Sequence[Player] = ()
        try:
            with copies_will_be_reset(env):
                env = env.copy()
        except Exception:  # Copying runs the env's own code, which may raise anything.
            pass
        else:
            env.seed(0)
            base.begin(env)
            present = env.active_players() if base.has_players(env) else [None]
        rng = np.random.default_rng(0)
        states = {p: ask(env.state, p) if p in present else _drawn(env, p, rng) for p in seats(env)}
        return use(f, env, states)


def _drawn(env: AbstractEnv, player: Player, rng: np.random.Generator) -> Any:
    state = spaces.sample(space := ask(env.state_space, player), rng)
    return spaces.stack(space, [state] * env.n) if isinstance(env, VectorEnv) else state


def detached(state: object) -> Any:
    """A copy of a state, since envs reuse their arrays and functions change their arguments."""
    return state.copy() if type(state) is np.ndarray else copy.deepcopy(state)

"""Observation functions, which show each player something made of all players' observations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore.envs import spaces
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import AbstractEnv, Player, ask, forwarding, missing_method, query
from rlcore.envs.queries import for_player, per_player, seats
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.base import Lanes, VectorEnv, copy_lane, latest_batch
from rlcore.wrappers import _common, lanewise
from rlcore.wrappers._common import FunctionWrapper, RememberingWrapper, Spaces, detached

GLOBAL = "global_state"
ByPlayer = dict[Player, Any]
Function = Callable[..., object]


class ObservationFunction:
    """Turns all players' observations into what each of them should see.

    ```python
    class WithGlobalState(ObservationFunction):
        def __call__(self, agent_obs, **kw):
            shared = agent_obs.pop("global_state")
            return {player: [obs, shared] for player, obs in agent_obs.items()}
    ```
    """

    batched = False
    """If true, all values in and out have a leading axis of lanes; a single env is one lane."""

    def __call__(self, agent_obs: dict[Any, Any], **kw: Any) -> Mapping[Any, Any]:
        """Return an observation for each player.

        Args:
            agent_obs: Every player's observation, and `"global_state"` if the env has one.
            **kw: Holds `env`, the wrapped env.
        """
        raise missing_method(self, "__call__(self, agent_obs, **kw)")

    def state_space(self, env: AbstractEnv, player: Player) -> AnySpace | None:
        """The space of `player`'s results on `env`, or None to have it inferred."""
        return None


@stored(before="_before")
class ObservationFunctionEnv(FunctionWrapper, RememberingWrapper):
    """Shows each player its entry of `fn(agent_obs, **kw)`, worked out once for each step.

    `agent_obs` holds every player's observation (a placeholder for one that is not in the game),
    and `"global_state"` if the env has one. A single agent's key is None. `kw` holds `env`; `fn`
    need not take it. When it wraps a `VectorEnv`, the result is itself a `VectorEnv`.

    Args:
        env: The env to wrap, which may have lanes.
        fn: A function or an `ObservationFunction`. If its `batched` is true, it gets all lanes
            in one call.
        state_space: The space of the results, or a dict of them by player. By default, what `fn`
            supplies, or else the widest space of their shape.
    """

    _unsaved = ("_spaces", "_pass_env")

    def __init__(self, env: EnvLike, fn: Function, state_space: Spaces = None) -> None:
        fn = fn() if isinstance(fn, type) and issubclass(fn, ObservationFunction) else fn
        super().__init__(env, fn, "fn(agent_obs, **kw)")
        if GLOBAL in (players := seats(self.env)):
            raise UsageError(f"The key {GLOBAL!r} holds the global state, so rename that player.")
        self._pass_env = _takes_env(fn)
        self._spaces = _common.given_spaces("state_space", state_space, self.env)
        if state_space is None and callable(supply := getattr(fn, "state_space", None)):
            supplied = {player: supply(self.env, player) for player in players}
            self._spaces = {} if None in supplied.values() else supplied
        if self._vector:  # Stacking the lanes' first results already needs the spaces.
            self._own_spaces()

    def _forget_episode(self, lanes: lanewise.Marks) -> None:
        super()._forget_episode(lanes)
        self._before: list[Player] = []

    @forwarding
    def reset(self, *args: object, **kwargs: object) -> None:
        super().reset(*args, **kwargs)
        self._observe_now()

    @forwarding
    def act(self, action: object, *args: object, **kwargs: object) -> None:
        self._before = [] if self._vector else list(self.env.active_players())
        super().act(action, *args, **kwargs)
        self._observe_now()

    def _observe_now(self) -> None:
        """`fn` may keep state, so it runs at each step, read or not. Lanes are always read."""
        if not self._vector:
            self._shown = self._observe()

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        super().set_attr(name, value, lanes)
        self._shown = {}

    @per_player
    def state(self, player: Player) -> Any:
        if not (shown := self._remembered()):
            shown.update(self._observe())
        return shown[player]

    def _observe(self) -> ByPlayer:
        env, own = self.env, self._spaces
        if not isinstance(env, VectorEnv):
            present = {*self._before, *env.active_players()} or set(seats(env))
            states = {
                p: ask(env.state, p) if p in present else spaces.placeholder(env.state_space(p))
                for p in seats(env)
            }
            return self._checked(self._call(self._f, env, states))
        if getattr(self._f, "batched", False):
            return self._checked(self._call(self._f, env, {p: env.state(p) for p in own}), env.n)

        def observe(lane: AbstractEnv) -> ByPlayer:
            shown = self._checked(self._call(self._f, lane, {p: ask(lane.state, p) for p in own}))
            return {player: spaces.conform(own[player], shown[player]) for player in own}

        def blank() -> ByPlayer:
            return {player: spaces.placeholder(space) for player, space in own.items()}

        rows = lanewise.each_lane(observe, env, lanewise.being_read(self), blank)
        return {p: spaces.stack(space, [row[p] for row in rows]) for p, space in own.items()}

    def _call(self, fn: Function, env: Any, states: ByPlayer) -> ByPlayer:
        """What `fn` makes of the states of `env`. It gets copies, which it is free to change."""
        inputs = {player: detached(state) for player, state in states.items()}
        if is_one_lane := getattr(fn, "batched", False) and not env._vector:
            inputs = {p: spaces.stack(ask(env.state_space, p), [own]) for p, own in inputs.items()}
        if hasattr(env, "global_state"):
            whole = detached(env.global_state())
            inputs[GLOBAL] = trees.stack([whole]) if is_one_lane else whole
        results = fn(inputs, env=env) if self._pass_env else fn(inputs)
        if not isinstance(results, Mapping):
            raise UsageTypeError(
                f"{name_of(fn)} must return a dict with an observation for each of the players "
                f"{list(states)}, got {results!r}."
            )
        if missing := [player for player in states if player not in results]:
            raise UsageError(
                f"{name_of(fn)} returned no observation for player {missing[0]!r}, only for "
                f"{list(results)}. Return one for every player."
            )
        shown = {player: results[player] for player in states}
        return _first_lane(fn, shown, 1) if is_one_lane else shown

    def _checked(self, shown: ByPlayer, *lanes: int) -> ByPlayer:
        """The results, having checked that they have their spaces' shapes after an axis `lanes`."""
        self._spaces = self._spaces or {p: spaces.infer(state) for p, state in shown.items()}
        for player, state in shown.items():
            if not spaces.has_shape(space := self._spaces[player], state, *lanes):
                each = f" in each of {lanes[0]} lanes" if lanes else ""
                raise UsageError(
                    f"{name_of(self._f)} returned {state!r}{for_player(player)}, which does not "
                    f"have the shape of its space, {space}{each}. Return the same shape each time."
                )
        return shown

    @query
    def state_space(self, player: Player = None) -> AnySpace:
        return self._own_spaces()[_common.whose(self.env, player)]

    def _own_spaces(self) -> dict[Player, AnySpace]:
        self._spaces = self._spaces or _common.try_out(self.env, self._f, self._inferred_spaces)
        return self._spaces

    def _inferred_spaces(self, fn: Function, env: Any, states: ByPlayer) -> dict[Player, AnySpace]:
        if env._vector and not getattr(fn, "batched", False):
            env, states = env[0], _first_lane(fn, states, env.n)
        shown = self._call(fn, env, states)
        shown = _first_lane(fn, shown, env.n) if env._vector else shown
        return {player: spaces.infer(state) for player, state in shown.items()}

    def _copy_lane(self, lane: int) -> AbstractEnv | None:
        if type(self) is not ObservationFunctionEnv or not isinstance(self.env, VectorEnv):
            return None
        own = self._spaces
        twin = type(self)(copy_lane(self.env, lane), twin_of(self._f), own.get(None, own))
        if latest_batch(self._holder) is not None:
            twin._shown = {player: detached(ask(self[lane].state, player)) for player in own}
        return twin


def _takes_env(fn: Function) -> bool:
    try:
        inspect.signature(fn).bind({}, env=None)
    except (TypeError, ValueError):
        return False
    return True


def _first_lane(fn: Function, batches: ByPlayer, n: int) -> ByPlayer:
    """Lane 0 of each player's batch, having checked that it has `n` lanes."""

    def first(player: Player, leaf: Any) -> Any:
        if np.shape(leaf)[:1] != (n,):
            raise UsageError(
                f"{name_of(fn)} is batched, but its result{for_player(player)} has no leading "
                "axis of lanes. Keep that axis, or leave `batched` out."
            )
        return int(leaf[0]) if isinstance(leaf[0], np.integer) else leaf[0]

    return {p: trees.tree_map(functools.partial(first, p), own) for p, own in batches.items()}

"""`ObservationFunctionEnv`: shows each player what a function makes of all observations."""

from __future__ import annotations

from typing import Any

from rlcore._persist.copying import twin_of
from rlcore._persist.names import stored
from rlcore.envs import spaces
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import AbstractEnv, Player, ask, forwarding, query
from rlcore.envs.queries import per_player, seats
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.base import Lanes, VectorEnv, copy_lane, latest_batch
from rlcore.wrappers import lanewise
from rlcore.wrappers import observation_function as functions
from rlcore.wrappers._common import FunctionWrapper, RememberingWrapper, Spaces, detached, whose
from rlcore.wrappers.lanewise import Marks
from rlcore.wrappers.observation_function import ByPlayer


@stored(before="_before")
class ObservationFunctionEnv(FunctionWrapper, RememberingWrapper):
    """Shows each player its entry of `fn(agent_obs, **kw)`, worked out once for each step.

    `agent_obs` holds every player's observation (a placeholder for one that is not in the game),
    and `"global_state"` if the env has one. A single agent's key is None. `kw` holds `env`; `fn`
    need not take it. Round a `VectorEnv`, the result is itself a `VectorEnv`.

    Args:
        env: The env to wrap, which may have lanes.
        fn: A function or an `ObservationFunction`. If its `batched` is true, it gets all lanes
            in one call.
        state_space: The space of the results, or a dict of them by player. By default, what `fn`
            supplies, or else the widest space of their shape.
    """

    _unsaved = ("_spaces", "_pass_env")

    def __init__(self, env: EnvLike, fn: functions.Function, state_space: Spaces = None) -> None:
        super().__init__(env, functions.as_function(fn), "fn(agent_obs, **kw)")
        self._pass_env = functions.takes_env(self._f)
        self._spaces = functions.known_spaces(self._f, self.env, state_space)
        if self._vector:  # Lanes are read in the space, so it can't wait for the first results.
            self._own_spaces()

    def _forget_episode(self, lanes: Marks) -> None:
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
        env = self.env
        if not isinstance(env, VectorEnv):
            present = {*self._before, *env.active_players()} or set(seats(env))
            states = {
                p: ask(env.state, p) if p in present else spaces.placeholder(env.state_space(p))
                for p in seats(env)
            }
            return self._checked(functions.observe(self._f, self._pass_env, env, states))
        if getattr(self._f, "batched", False):
            inputs = functions.with_global(env, {p: env.state(p) for p in seats(env)})
            return self._checked(functions.call(self._f, self._pass_env, env, inputs), (env.n,))
        own = self._own_spaces()

        def observe(lane: AbstractEnv) -> ByPlayer:
            states = {player: ask(lane.state, player) for player in own}
            shown = self._checked(functions.observe(self._f, self._pass_env, lane, states))
            return {player: spaces.conform(own[player], shown[player]) for player in own}

        def blank() -> ByPlayer:
            return {player: spaces.placeholder(space) for player, space in own.items()}

        rows = lanewise.each_lane(observe, env, env, lanewise.being_read(self), blank)
        return {p: spaces.stack(space, [row[p] for row in rows]) for p, space in own.items()}

    def _checked(self, shown: ByPlayer, lanes: tuple[int, ...] = ()) -> ByPlayer:
        self._spaces = self._spaces or {p: spaces.infer(state) for p, state in shown.items()}
        for player, state in shown.items():
            functions.require_shape(self._f, player, self._spaces[player], state, lanes)
        return shown

    @query
    def state_space(self, player: Player = None) -> AnySpace:
        return self._own_spaces()[whose(self.env, player)]

    def _own_spaces(self) -> dict[Player, AnySpace]:
        self._spaces = self._spaces or functions.inferred_spaces(self._f, self.env)
        return self._spaces

    def _copy_lane(self, lane: int) -> AbstractEnv | None:
        if type(self) is not ObservationFunctionEnv or not isinstance(self.env, VectorEnv):
            return None
        own = self._own_spaces()
        twin = type(self)(copy_lane(self.env, lane), twin_of(self._f), own.get(None, own))
        if latest_batch(self._holder) is not None:
            twin._shown = {player: detached(ask(self[lane].state, player)) for player in own}
        return twin

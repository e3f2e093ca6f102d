"""An `AbstractEnv` with several players as a PettingZoo env. Importing this needs PettingZoo."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from rlcore.envs import spaces
from rlcore.envs.adapters.foreign import exported_info
from rlcore.envs.adapters.reset_options import for_one_reset
from rlcore.envs.base import AbstractEnv, Player, advance, begin, movers_of
from rlcore.envs.ledger import as_reward


class _Exported:
    def __init__(self, env: AbstractEnv) -> None:
        self.env: Any = env
        self.render_mode = "rgb_array"
        self.metadata = {"name": type(env.unwrapped).__name__, "render_modes": ["rgb_array"]}
        self.possible_agents = list(env.players())
        self.agents: list[Player] = []
        # PettingZoo wants the very same space object each time.
        self.observation_spaces = {p: env.state_space(p) for p in self.possible_agents}
        self._actions = {p: env.action_space(p) for p in self.possible_agents}
        self.action_spaces = {p: spaces.numbered(space) for p, space in self._actions.items()}
        if hasattr(env, "global_state"):  # Otherwise PettingZoo's own says that there is none.
            self.state = self._global_state

    @functools.cached_property
    def state_space(self) -> spaces.AnySpace:
        """The widest space of the global state's shape, found on a copy of the game."""
        if not hasattr(self.env, "global_state"):
            raise AttributeError(f"{self.env!r} has no global_state().")
        twin = self.env.copy()
        begin(twin)
        return spaces.infer(twin.global_state())

    def _global_state(self) -> Any:
        state = self.env.global_state()
        return spaces.conform(spaces.infer(state), state)

    def observation_space(self, agent: Player) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Player) -> Any:
        return self.action_spaces[agent]

    def observe(self, agent: Player) -> Any:
        return spaces.conform(self.observation_spaces[agent], self.env.state(agent))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _restart(self, seed: int | None, options: object) -> None:
        if seed is not None:
            self.env.seed(seed)
        with for_one_reset(self.env, options):
            begin(self.env)
        self.agents = list(self.env.active_players())

    def _admit(self) -> None:
        self.agents += [p for p in self.env.active_players() if p not in self.agents]

    def _by_agent(self, ask: Callable[[Player], object], kind: type) -> dict[Player, Any]:
        return {player: kind(ask(player)) for player in self.agents}

    def _rewards(self) -> dict[Player, float]:
        return {player: as_reward(self.env.reward(player), self.env) for player in self.agents}

    def _infos(self) -> dict[Player, Any]:
        return {player: exported_info(self.env, player) for player in self.agents}


class AsParallel(_Exported, ParallelEnv):  # type: ignore[misc]
    """For players that act at once."""

    def reset(self, seed: int | None = None, options: object = None) -> Any:
        self._restart(seed, options)
        return {player: self.observe(player) for player in self.agents}, self._infos()

    def step(self, actions: dict[Player, Any]) -> Any:
        env = self.env
        advance(env, {p: spaces.from_numbered(self._actions[p], a) for p, a in actions.items()})
        self._admit()
        result = (
            {player: self.observe(player) for player in self.agents},
            self._rewards(),
            self._by_agent(env.is_terminated, bool),
            self._by_agent(env.is_truncated, bool),
            self._infos(),
        )
        self.agents = list(env.active_players())
        return result


class AsTurnBased(_Exported, AECEnv):  # type: ignore[misc]
    """For players that take turns."""

    def reset(self, seed: int | None = None, options: object = None) -> None:
        self._restart(seed, options)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._skip_agent_selection = None
        self._read()

    def step(self, action: object) -> None:
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        advance(self.env, spaces.from_numbered(self._actions[mover], action))
        self._admit()
        self.rewards = self._rewards()
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0) | self._cumulative_rewards
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()
        self._read()
        self._deads_step_first()

    def _read(self) -> None:
        self.terminations = self._by_agent(self.env.is_terminated, bool)
        self.truncations = self._by_agent(self.env.is_truncated, bool)
        self.infos = self._infos()
        self.agent_selection: Player = (movers_of(self.env) or self.agents)[0]

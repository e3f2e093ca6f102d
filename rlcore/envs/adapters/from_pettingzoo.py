"""PettingZoo's two kinds of env as `AbstractEnv`s."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Dict

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.envs import masks, spaces
from rlcore.envs.adapters.foreign import ForeignEnv, find_mask
from rlcore.envs.adapters.reset_options import Options, as_keyword
from rlcore.envs.base import SEQUENTIAL, Player
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import per_player

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv


@stored(
    shows_mask="_shows_mask",
    probed="_probed",
    observations="_observations",
    rewards="_rewards",
    terminated="_terminated",
    truncated="_truncated",
    infos="_infos",
)
class _PettingZooEnv(ForeignEnv):
    """Remembers each player's last step, since PettingZoo forgets a player that is done."""

    def __init__(self, env: AECEnv | ParallelEnv) -> None:
        if not getattr(env, "possible_agents", None):
            raise UsageError(f"{env} must list all its players in `possible_agents`.")
        super().__init__(env)
        self._forget()
        observed = (env.observation_space(player) for player in env.possible_agents)
        self._shows_mask = any(isinstance(s, Dict) and "action_mask" in s.spaces for s in observed)
        self._probed = False

    def _forget(self) -> None:
        self._observations: dict[Player, Any] = {}
        self._rewards: dict[Player, float] = {}
        self._terminated: dict[Player, bool] = {}
        self._truncated: dict[Player, bool] = {}
        self._infos: dict[Player, Any] = {}

    def _take_infos(self, infos: dict[Player, Any]) -> None:
        self._infos.update(infos)
        if not self._shows_mask:
            self._shows_mask = any(find_mask(None, info) is not None for info in infos.values())

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for index, player in enumerate(self.players()):
            self.env.action_space(player).seed(seeds.derive(seed, seeds.Stream.SPACE, index))

    def players(self) -> Sequence[Player]:
        return tuple(self.env.possible_agents)

    def active_players(self) -> Sequence[Player]:
        return [player for player in self.players() if self._is_playing(player)]

    def _is_playing(self, player: Player) -> bool:
        return not (self._terminated.get(player, True) or self._truncated[player])

    def _observe(self, player: Player) -> Any:
        return self._observations.get(player)

    def _observation(self) -> Any:
        return {player: self._observe(player) for player in self._terminated}

    @per_player
    def state(self, player: Player) -> Any:
        if not self._started:
            raise UsageError(f"{self!r} has no state yet; call reset() first.")
        observation = self._observe(player)
        return spaces.placeholder(self.state_space(player)) if observation is None else observation

    @per_player
    def reward(self, player: Player) -> float:
        return as_reward(self._rewards.get(player, 0.0), self)

    def is_terminated(self, player: Player = None) -> bool:
        return self._has_ended(self._terminated, player)

    def is_truncated(self, player: Player = None) -> bool:
        return self._has_ended(self._truncated, player)

    def _has_ended(self, flags: dict[Player, bool], player: Player) -> bool:
        if player is None:
            return not self.active_players() and any(flags.values())
        return bool(flags.get(player))

    @per_player
    def info(self, player: Player) -> Any:
        return self._infos.get(player, {})

    def state_space(self, player: Player = None) -> Any:
        return self.env.observation_space(self._default() if player is None else player)

    def action_space(self, player: Player = None) -> Any:
        return self.env.action_space(self._default() if player is None else player)

    def _default(self) -> Player:
        return self.current_player() if self.dynamic_style is SEQUENTIAL else self.players()[0]

    @per_player
    def legal_action_space_mask(self, player: Player) -> np.ndarray:
        space = self.action_space(player)
        if (mask := find_mask(self._observe(player), self._infos.get(player))) is None:
            return np.ones(masks.mask_size(space), bool)
        return masks.as_mask(space, mask, f"The action_mask of player {player!r}")

    @property
    def _masked(self) -> bool:  # type: ignore[override]
        if not (self._shows_mask or self._started or self._probed):
            self._probed = True  # Only a reset shows a mask in the infos, so a copy takes one.
            with suppress(TypeError, ValueError):
                twin = self.copy()
                twin.reset()
                self._shows_mask = twin._shows_mask
        return self._shows_mask

    @property
    def global_state(self) -> Any:
        """PettingZoo's `state()`. The attribute is absent if the env does not define that."""
        state = self._stack[-1].state
        if not callable(state) or getattr(state, "__module__", "") == "pettingzoo.utils.env":
            raise AttributeError(f"{self!r} has no global state.")
        return self.env.state

    def __repr__(self) -> str:
        core = self._stack[-1]
        return f"PettingZooEnv({getattr(core, 'metadata', {}).get('name', type(core).__name__)})"


class ParallelPettingZooEnv(_PettingZooEnv):
    """A `ParallelEnv`: all players act at once."""

    def _reset(self, seed: int | None, options: Options) -> None:
        self._forget()
        observations, infos = self.env.reset(seed=seed, **as_keyword(options))
        self._observations.update(observations)
        self._take_infos(infos)
        self._admit()

    def _step(self, action: Any) -> None:
        live = {player: action[player] for player in self.active_players()}
        observations, rewards, terminated, truncated, infos = self.env.step(live)
        self._observations.update(observations)
        self._rewards = dict(rewards)
        self._terminated.update(terminated)
        self._truncated.update(truncated)
        self._take_infos(infos)
        self._admit()

    def _admit(self) -> None:
        for player in self.env.agents:
            self._terminated.setdefault(player, False)
            self._truncated.setdefault(player, False)


@stored(current="_current")
class TurnBasedPettingZooEnv(_PettingZooEnv):
    """An `AECEnv`. The empty steps that it wants from finished players are taken for them."""

    def current_player(self) -> Player:
        """The player to move; once the game is over, the one that would have been."""
        return self._current

    def _forget(self) -> None:
        super()._forget()
        self._current: Player = self.env.possible_agents[0]

    def _reset(self, seed: int | None, options: Options) -> None:
        self._forget()
        self.env.reset(seed=seed, **as_keyword(options))
        self._settle()

    def _step(self, action: object) -> None:
        self.env.step(action)
        self._rewards = dict(self.env.rewards)
        self._settle()

    def _settle(self) -> None:
        """Take the finished players' empty steps, until a live player is to move."""
        env = self.env
        self._current = env.agent_selection
        while env.agents:
            # A finished player's last observation is kept; all others' are out of date.
            for player in self.active_players():
                self._observations.pop(player, None)
            self._terminated.update(env.terminations)
            self._truncated.update(env.truncations)
            self._take_infos(env.infos)
            for player in env.agents:
                if not self._is_playing(player) and player not in self._observations:
                    self._observations[player] = copy.deepcopy(env.observe(player))
            if self._is_playing(env.agent_selection):
                self._current = env.agent_selection
                return
            paid = dict(env.rewards)
            env.step(None)
            # Some envs, Shimmy's among them, leave the last move's rewards standing.
            if not all(np.array_equal(paid.get(p, 0), reward) for p, reward in env.rewards.items()):
                for player, reward in env.rewards.items():
                    self._rewards[player] = self._rewards.get(player, 0.0) + reward

    def _observe(self, player: Player) -> Any:
        if player not in self._observations and self._is_playing(player):
            self._observations[player] = self.env.observe(player)
        return self._observations.get(player)

"""The observation function for a critic that sees all players."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import DTypeLike

from rlcore._base.checks import UsageError
from rlcore.envs.base import AbstractEnv, Player
from rlcore.envs.spaces import AnySpace, Choices, infer, numbered, parts
from rlcore.wrappers.observation_function import GLOBAL, ObservationFunction


class _CentralCriticObserver(ObservationFunction):
    batched = True

    def __init__(self) -> None:
        self.__name__ = "central_critic_observer"

    def __call__(self, agent_obs: dict[Any, Any], **kw: AbstractEnv) -> dict[Any, Any]:
        if (env := kw.get("env")) is not None:
            flat = {p: flatten(env.state_space(p), agent_obs[p]) for p in env.players()}
            sizes = {p: gym.flatdim(numbered(env.action_space(p))) for p in flat}
        else:
            flat = {p: flatten(infer(own), own) for p, own in agent_obs.items() if p != GLOBAL}
            if len(sizes := dict.fromkeys(flat, 1)) < 2:
                raise UsageError(f"central_critic_observer needs several players, got {[*flat]}.")
        shown, total = {}, sum(sizes.values())
        for p, size in sizes.items():
            others = np.concatenate([flat[other] for other in flat if other != p], -1)
            room = np.zeros((*others.shape[:-1], total - size), np.float32)
            shown[p] = {"own_obs": agent_obs[p], "opponent_obs": others, "opponent_action": room}
        return shown

    def state_space(self, env: AbstractEnv, player: Player) -> AnySpace:
        if len(env.players()) < 2:
            raise UsageError(
                f"central_critic_observer needs an env with several players, not {env!r}. "
                "A single agent's critic already sees everything, so leave it out."
            )
        others = [other for other in env.players() if other != player]
        seen: Any = gym.flatten_space(gym.Tuple([env.state_space(other) for other in others]))
        with np.errstate(over="ignore"):  # A float64 bound may be beyond float32.
            low, high = seen.low.astype(np.float32), seen.high.astype(np.float32)
        size = sum(gym.flatdim(numbered(env.action_space(other))) for other in others)
        parts: list[tuple[str, AnySpace]] = [
            ("own_obs", env.state_space(player)),
            ("opponent_obs", gym.Box(low, high)),
            ("opponent_action", gym.Box(-np.inf, np.inf, (size,))),
        ]
        return gym.Dict(parts)


central_critic_observer: ObservationFunction = _CentralCriticObserver()
"""An observation function that gives each player a dict for a centralised critic.

`own_obs` is the player's own observation. `opponent_obs` is the others' observations, flattened
and joined in the order of `players()`. `opponent_action` is zeros, with room for the others'
flattened actions, which `FillInActions` writes in. Called directly with no `env=`, it knows no
spaces: it takes the numbers as they are, and leaves room for one number of each other's action.
"""


def flatten(space: AnySpace, value: object, dtype: DTypeLike | None = np.float32) -> np.ndarray:
    """`gymnasium.spaces.flatten` as `dtype`, keeping any leading axes."""
    if isinstance(space, gym.Dict | gym.Tuple):
        return np.concatenate([flatten(*part, dtype) for part in parts(space, value)], -1)
    if isinstance(space, Choices):
        is_batch = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
        places = space.encode(value) if is_batch else space.index(value)  # type: ignore[arg-type]
        return flatten(numbered(space), places, dtype)
    if space.shape is None:
        raise UsageError(f"Can't flatten states of {space}; wrap the env in StateTransformedEnv.")
    array = np.asarray(value)
    array = array.reshape(*array.shape[: array.ndim - len(space.shape)], -1)
    if isinstance(space, gym.Discrete | gym.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, gym.Discrete) else space.nvec)
        indices = array - np.ravel(space.start)
        hot = [indices[..., i, None] == np.arange(size) for i, size in enumerate(sizes)]
        array = np.concatenate(hot, -1)
    return array.astype(dtype)

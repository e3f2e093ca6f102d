"""The Atari games with the preprocessing of Mnih et al. (2015)."""

from __future__ import annotations

import functools
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs

from rlcore._base.checks import UsageError, import_extra
from rlcore.envs.adapters.adapt import make
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.base import AbstractEnv

__all__ = ["AtariFrames", "TimeLimit", "atari_game"]  # A dataset's spec may name these wrappers.

_SIDE, _SKIP, _STACK, _MOST_NOOPS = 84, 4, 4, 30


@functools.cache
def _overlaps(size: int) -> np.ndarray:
    """How much each of 84 pixels covers of each of `size`, up to where the pattern repeats.

    They are whole numbers, so that sums of them are exact, and the same on every machine.
    """
    repeats = math.gcd(size, _SIDE)
    old, new = size // repeats, _SIDE // repeats
    overlaps = np.eye(old).repeat(new, axis=0).reshape(new, old, old).sum(axis=1)
    return np.asarray(overlaps, np.float32, order="F")


class AtariFrames(gymnasium.Wrapper[np.ndarray, int, np.ndarray, int], RecordConstructorArgs):
    """Repeats each action for four frames, and shows the last four steps, grey and 84×84.

    Gymnasium's own wrappers would need OpenCV, and ale-py's vector env can't be copied or resumed.
    """

    def __init__(self, env: gymnasium.Env[np.ndarray, int]) -> None:
        RecordConstructorArgs.__init__(self)  # So that the env's spec can make it again.
        super().__init__(env)
        self.observation_space = Box(0, 255, (_STACK, _SIDE, _SIDE), np.uint8)
        self.frames = np.zeros((_STACK, _SIDE, _SIDE), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start a game, and wait for up to 30 frames if it has an action that presses nothing."""
        screen, info = self.env.reset(seed=seed, options=options)
        can_wait = self.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
        for _ in range(self.np_random.integers(1, _MOST_NOOPS + 1) if can_wait else 0):
            screen, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                screen, info = self.env.reset()
        self.frames = _shrunk(screen)[None].repeat(_STACK, axis=0)
        return self.frames, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Sprites flicker, so a frame is the brighter of the last two screens."""
        total, screens = 0.0, []
        for _ in range(_SKIP):
            screen, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            screens.append(screen)
            if terminated or truncated:
                break
        frame = _shrunk(np.maximum(screens[-2:][0], screen))
        self.frames = np.concatenate([self.frames[1:], frame[None]])
        return self.frames, total, terminated, truncated, info


class TimeLimit(gymnasium.wrappers.TimeLimit[np.ndarray, int]):
    """Gymnasium's, but one that a spec makes again above `AtariFrames`, where it counts steps."""

    spec = gymnasium.Wrapper.spec


def _shrunk(screen: np.ndarray) -> np.ndarray:
    """The screen at 84×84, by area. The products are kept too small for BLAS to start threads."""
    rows, columns = map(_overlaps, screen.shape)
    short = rows @ screen.reshape(-1, rows.shape[1], screen.shape[1]).astype(np.float32)
    small = short.reshape(2, -1, columns.shape[1]) @ columns.T
    small /= rows.shape[1] * columns.shape[1]
    return np.asarray(np.rint(small, out=small), np.uint8).reshape(_SIDE, _SIDE)


def atari_game(id: str, **kwargs: Any) -> AbstractEnv:
    """One game, by any of ale-py's ids or by its name alone, such as "Pong"."""
    import_extra("ale_py", "atari")
    if isinstance(id, str) and id.isalnum():
        id = f"ALE/{id}-v5"
    spec = gymnasium.registry.get(id)
    if spec is not None and "ale_py" not in str(spec.entry_point):
        raise UsageError(f'{id} is no Atari game. Use make, or an id such as "ALE/Pong-v5".')
    if fixed := sorted(kwargs.keys() & {"frameskip", "obs_type", "continuous"}):
        raise UsageError(f"make_atari sets {fixed[0]} itself. To choose it, use make({id!r}, ...).")
    limit = kwargs.pop("max_episode_steps", None)  # Beneath the wrapper it would count frames.
    game: Any = make(id, frameskip=1, obs_type="grayscale", **kwargs)
    frames = AtariFrames(game.env)
    return GymnasiumEnv(frames if limit is None else TimeLimit(frames, limit))

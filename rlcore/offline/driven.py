"""Driving an env as Gymnasium's are, as scripts written for D2C do."""

from collections.abc import Callable
from typing import Any

from rlcore._persist.names import stored
from rlcore.envs import AbstractEnv, spaces, to_gymnasium
from rlcore.envs.adapters.foreign import exported_info
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.adapters.reset_options import for_one_reset
from rlcore.envs.base import advance
from rlcore.envs.ledger import as_reward

Options = dict[str, Any] | None


class CalledSpace:
    """Call it for the action space, or use it as that space, as in `env.action_space.sample()`."""

    def __init__(self, method: Callable[..., spaces.AnySpace]) -> None:
        self.__wrapped__ = method

    def __call__(self, *player: object) -> spaces.AnySpace:
        return self.__wrapped__(*player)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self(), name)

    def __contains__(self, action: object) -> bool:
        return action in self()

    def __repr__(self) -> str:
        return repr(self())


class Stepping(AbstractEnv):
    """Gives an `AbstractEnv` Gymnasium's `step` and `observation_space`."""

    def step(self, action: object) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """`act`, and then the state, the reward, terminated, truncated and the info."""
        advance(self, action)
        state, info = shown(self)
        ends = bool(self.is_terminated()), bool(self.is_truncated())
        return state, as_reward(self.reward(), self), *ends, info

    @property
    def observation_space(self) -> spaces.AnySpace:
        """`state_space()`."""
        return self.state_space()


def shown(env: AbstractEnv) -> tuple[Any, dict[str, Any]]:
    """What Gymnasium's `reset` returns."""
    return spaces.conform(env.state_space(), env.state()), exported_info(env)


@stored(tag="GymnasiumEnv")  # It adds no state, so either class resumes the other's checkpoints.
class BenchmarkEnv(Stepping, GymnasiumEnv):
    """A simulator that is one of our envs, and also has Gymnasium's `reset` and `step`."""

    _unsaved = ("action_space",)  # type: ignore[assignment]

    def __init__(self, env: AbstractEnv) -> None:
        super().__init__(env.env if type(env) is GymnasiumEnv else to_gymnasium(env))
        vars(self)["action_space"] = CalledSpace(self.action_space)

    def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        """Start an episode, and return its first state and info."""
        if seed is not None:
            self.seed(seed)
        with for_one_reset(self, options):
            super().reset()
        return shown(self)

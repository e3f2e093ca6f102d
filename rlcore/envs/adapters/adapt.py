"""Making envs by name, and adapting other libraries' envs."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Never, Protocol

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rlcore._base.checks import UsageError, UsageTypeError, import_extra, name_of, suggestion
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.adapters.from_gymnasium_vector import GymnasiumBackend
from rlcore.envs.adapters.from_open_spiel import OpenSpielEnv, SpielGame
from rlcore.envs.adapters.from_pettingzoo import ParallelPettingZooEnv, TurnBasedPettingZooEnv
from rlcore.envs.adapters.reset_options import NAME, give
from rlcore.envs.adapters.suites import missing_package, register_suite_of
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, has_lanes, has_players
from rlcore.envs.vector.base import VectorEnv


class PettingZooEnv(Protocol):
    """Either kind of PettingZoo env, which is an optional library."""

    def observation_space(self, agent: Never, /) -> object: ...

    def action_space(self, agent: Never, /) -> object: ...


EnvLike = (
    AbstractEnv
    | gymnasium.Env[Any, Any]
    | gymnasium.vector.VectorEnv[Any, Any, Any]
    | PettingZooEnv
    | SpielGame
)
"""What `as_env` takes."""


def make(id: str, *, reset_options: Mapping[str, Any] | None = None, **kwargs: Any) -> AbstractEnv:
    """Make a registered Gymnasium env. Other keywords go to `gymnasium.make`.

    The ids of installed suites, such as `ALE/Pong-v5` and `MiniGrid-Empty-5x5-v0`, need no import.
    `reset_options` is as for `as_env`.
    """
    if not isinstance(id, str):
        raise UsageTypeError(f'make takes an id such as "CartPole-v1"; for {id!r}, use as_env.')
    register_suite_of(id)
    try:
        if reset_options is not None and _constructor_takes_options(id):
            return GymnasiumEnv(gymnasium.make(id, reset_options=reset_options, **kwargs))
        return as_env(gymnasium.make(id, **kwargs), reset_options=reset_options)
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_package(id, error) from None
    except ModuleNotFoundError as error:
        if ":" not in id:
            raise missing_package(id, error) from error
        raise UsageError(f"Can't make {id!r}: {error}") from None
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise UsageTypeError(f"Can't make {id!r} with these keywords: {error}") from None
    except gymnasium.error.Error as error:
        if id in gymnasium.registry:
            raise
        hint = suggestion(id, gymnasium.registry) or f" {error}"
        raise UsageError(f"There is no Gymnasium env {id!r}.{hint}") from None


def _constructor_takes_options(id: str) -> bool:
    """Whether the env has a parameter of that name itself, which then gets them."""
    module, _, name = id.rpartition(":")
    if module:
        importlib.import_module(module)
    if (spec := gymnasium.registry.get(name)) is None or spec.entry_point is None:
        return False
    creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(spec.entry_point)
    return NAME in spec.kwargs or NAME in inspect.signature(creator).parameters


def is_env(thing: object) -> bool:
    """Whether `as_env` takes `thing`."""
    return isinstance(thing, AbstractEnv) or _adapter(thing) is not None


def as_env(env: EnvLike, *, reset_options: Mapping[str, Any] | None = None) -> AbstractEnv:
    """Adapt a Gymnasium env (single or vector), a PettingZoo env or an OpenSpiel game; keep ours.

    Masks are found in `info["action_mask"]`, `observation["action_mask"]` or `action_masks()`.
    A reward that is an array of one number counts as that number. If an env takes a new seed from
    the system on `reset(seed=None)`, as Shimmy's games do, each of its resets gets a seed that is
    derived from the run's.

    Args:
        env: The env.
        reset_options: What each reset passes as `options=`. A hook changes it for the episodes to
            come with `env.set_attr("reset_options", ...)`. The dict is copied, so changing your
            own has no effect. Under Gymnasium's same-step autoreset, a lane that has options is
            reset a second time, and its first reset is never played. Gymnasium's native vector
            CartPole takes only options that all lanes share.
    """
    if reset_options is not None:
        give(adapted := as_env(env), reset_options)
        return adapted
    if isinstance(env, AbstractEnv):
        return env
    if (adapter := _adapter(env)) is not None:
        return adapter(env)
    fix = "Pass an AbstractEnv, or a Gymnasium or PettingZoo env."
    if isinstance(env, str):
        fix = f"Make it first: make({env!r})."
    elif isinstance(env, type):
        fix = f"Pass an instance: {name_of(env)}()."
    raise UsageTypeError(f"Expected an env, got {env!r}. {fix}")


def _adapter(env: object) -> Callable[[Any], AbstractEnv] | None:
    if isinstance(env, gymnasium.Env):
        return GymnasiumEnv
    if isinstance(env, gymnasium.vector.VectorEnv):
        return lambda lanes: VectorEnv(GymnasiumBackend(lanes))
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.AECEnv):
            return TurnBasedPettingZooEnv
        if isinstance(env, pettingzoo.ParallelEnv):
            return ParallelPettingZooEnv
    if (pyspiel := sys.modules.get("pyspiel")) and isinstance(env, pyspiel.Game):
        return OpenSpielEnv
    return None


def to_pettingzoo(env: EnvLike) -> Any:
    """Present an env with several players as a PettingZoo `AECEnv` or `ParallelEnv`.

    Masks are offered as `info["action_mask"]`, and `global_state()` as `state()`.
    """
    import_extra("pettingzoo", "multiagent")
    from rlcore.envs.adapters.pettingzoo_export import AsParallel, AsTurnBased

    game = as_env(env)
    if has_lanes(game) or not has_players(game):
        raise UsageTypeError(
            f"to_pettingzoo takes one env with several players, not {game!r}. "
            "For a single agent, use to_gymnasium."
        )
    return AsTurnBased(game) if game.dynamic_style is SEQUENTIAL else AsParallel(game)

"""Trying an evaluation out before the first step, so that it can't fail an hour in."""

from __future__ import annotations

import contextlib
import inspect
import os
import types
import warnings
from collections.abc import Callable, Iterator

from rlcore._base.checks import MistakeError, UsageError
from rlcore._persist.names import is_ours
from rlcore._persist.values import Kind, Place, contents, walk
from rlcore.core.context import Run, current_run, outwards
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import AbstractEnv, ask
from rlcore.envs.vector.base import VectorEnv, copy_lane
from rlcore.evaluation import evaluate

_STEADY = (AbstractPolicy, AbstractEnv, type, types.ModuleType, os.PathLike, str, float, type(None))


def try_out(
    build: Callable[[], AgentLike], builder: object, test_env: AbstractEnv, greedy: bool, who: str
) -> None:
    """Play a move for each player, unless the run's own steps will show that all fits.

    Args:
        build: Gives what is evaluated.
        builder: What the user gave as `agent=`.
    """
    run = current_run()
    in_fit = not isinstance(run.env, AbstractEnv)
    differs = not in_fit and _spaces_by_player(test_env) != _spaces_by_player(run.env)
    if not (in_fit or differs or builder is not None) or not _is_steady(builder):
        return
    try:
        with _leaving_no_trace(run):
            moves = len(test_env.players()) or 1
            evaluate(
                build(),
                _copy_if_possible(test_env),
                1,
                seed=0,
                greedy=greedy,
                max_episode_steps=moves,
            )
    except MistakeError as error:
        raise UsageError(f"{who} can't play {test_env!r}. {error}") from error
    except Exception as error:  # The user's code, which may raise anything.
        if differs:
            raise UsageError(
                f"{who} can't play {test_env!r} ({error!r}). Its players, observations and actions "
                f"are {_spaces_by_player(test_env)}, and the run's are "
                f"{_spaces_by_player(run.env)}. Pass an env that fits the agent."
            ) from error
        warnings.warn(
            f"{who} failed in a trial before the first step ({error!r}). Unless that mends itself "
            "by the first evaluation, correct its agent= or its env.",
            stacklevel=2,
        )


def _spaces_by_player(env: AbstractEnv) -> list[tuple[object, ...]]:
    players = env.players() or [None]
    return [(p, ask(env.state_space, p), ask(env.action_space, p)) for p in players]


def _is_steady(builder: object) -> bool:
    """Whether an extra call changes nothing. One that draws from a pool would change it."""

    def is_followed(place: Place) -> bool:
        value = place.value
        is_users_function = inspect.isfunction(value) and not is_ours(value)
        is_its_own = str(place.key).startswith("__") and place.kind is Kind.CONTAINER
        return is_users_function or inspect.isbuiltin(value) or is_its_own

    for place in walk(builder, is_followed):
        value = place.value
        if not (is_followed(place) or inspect.isfunction(value) or isinstance(value, _STEADY)):
            return False
        # A count is an int that the walk passes over, and a call may well change it.
        if is_followed(place) and any(isinstance(held, int) for _, held in contents(place)):
            return False
    return True


def _copy_if_possible(env: AbstractEnv) -> AbstractEnv:
    """Copy the env if that is possible, since it may count its resets."""
    with contextlib.suppress(Exception), copies_will_be_reset(env):
        return copy_lane(env, 0) if isinstance(env, VectorEnv) else env.copy()
    return env


@contextlib.contextmanager
def _leaving_no_trace(run: Run) -> Iterator[None]:
    """Let the block log nothing, and use up none of the run's seeds."""
    position, hooks = run.position, [(each, each.hooks) for each in outwards(run)]
    try:
        for each, _ in hooks:
            each.hooks = ()
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        run.position = position
        for each, own in hooks:
            each.hooks = own

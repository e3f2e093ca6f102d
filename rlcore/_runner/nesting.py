"""What keeps a nested run from disturbing the runs around it."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._persist.copying import uncopyable_in
from rlcore._runner.episodes import EVALUATION_LIMIT
from rlcore.core.context import Run, StopCheck, interrupters, outwards
from rlcore.core.hook import AbstractHook, walk
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import StopSignal, interrupts, leaves_of
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import AbstractEnv, layers_of
from rlcore.envs.vector.base import VectorEnv, copy_lane

_STEPS_BETWEEN_LOOKS = 1_000


def parts_of(hooks: Sequence[AbstractHook], condition: object) -> list[object]:
    """Every hook and stop condition of a run."""
    return [*walk(hooks), *leaves_of(condition)]


def env_to_play(env: AbstractEnv, parent: Run) -> AbstractEnv:
    """`env`, or a copy of it if an enclosing run is using it under any wrappers."""
    in_use = {id(layer) for run in outwards(parent) for layer in layers_of(run.env)}
    if not any(id(layer) in in_use for layer in layers_of(env)):
        return env
    try:
        with copies_will_be_reset(env):
            return copy_lane(env, 0) if isinstance(env, VectorEnv) else env.copy()
    except Exception as error:  # Copying runs the env's own code, which may raise anything.
        raise UsageError(
            f"{env!r} is in use by an enclosing run and can't be copied{uncopyable_in(env)} "
            f"({error}). Pass a second env to the inner run."
        ) from error


def spare_env(env: AbstractEnv, make_copy: Callable[[], AbstractEnv] | None = None) -> AbstractEnv:
    """A copy of an env that will be reset, or `env` itself if it can't be copied."""
    with contextlib.suppress(Exception), seeds.globals_kept(), copies_will_be_reset(env):
        return (make_copy or env.copy)()
    return env


def require_idle(parts: Iterable[object], parent: Run) -> None:
    """Refuse hooks and stop conditions that an enclosing run is in the middle of using."""
    running = {id(p) for run in outwards(parent) for p in parts_of(run.hooks, run.stop_condition)}
    for part in parts:
        if id(part) in running and not isinstance(part, StopSignal):
            raise UsageError(
                f"{part!r} is in use by an enclosing run. Pass a second one to the inner run."
            )


def nested_check(stop: Callable[..., Any], run: Run) -> StopCheck:
    """The stop check of a nested run, which can't hang the runs around it.

    It also fires on their signal or deadline, and in an evaluation that has gone on for
    `EVALUATION_LIMIT` steps with no budget of steps, episodes or seconds left to use up.
    """
    assert run.parent is not None
    enclosing, last_step = interrupters(run.parent), EVALUATION_LIMIT
    next_look = math.inf if run.learning else _STEPS_BETWEEN_LOOKS

    def check(agent: AbstractPolicy, env: AbstractEnv) -> bool:
        nonlocal next_look, last_step
        if (fired := stop(agent, env)) is not False and np.any(fired):
            return True
        if run.step >= next_look:
            next_look = run.step + _STEPS_BETWEEN_LOOKS
            if (progress := run.progress) is not None and progress < 1:
                last_step = run.step + EVALUATION_LIMIT
            elif run.step >= last_step:
                warnings.warn(
                    f"A nested evaluation was ended after {run.step:,} steps, since "
                    f"{run.stop_condition!r} had not stopped it. To say how long it may go on, add "
                    "`| StopAfterNSteps(n)` to its stop condition.",
                    stacklevel=2,
                )
                return True
        return any(map(interrupts, enclosing))

    return check

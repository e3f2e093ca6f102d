"""Calling a policy or hook on an env that may have lanes."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist.names import is_ours
from rlcore.core.hook import AbstractHook, handler
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import EPISODE_STAGES, STAGES, STEP_STAGES, overrides
from rlcore.envs import masks, spaces
from rlcore.envs.base import AbstractEnv, has_lanes
from rlcore.envs.queries import require_legal
from rlcore.envs.vector.base import VectorEnv, active_lanes, lane_actions
from rlcore.envs.vector.devices import on_host

Call = Callable[..., None]
Part = AbstractPolicy | AbstractHook
_told: weakref.WeakValueDictionary[int, AbstractHook] = weakref.WeakValueDictionary()


def stage_call(part: Part, name: str, lanes: bool) -> Call | None:
    """A function `(agent, env[, action])` for one stage of `part`, or None if it ignores it."""
    if isinstance(part, AbstractHook):
        call = handler(part, name)
        if call is not None and _is_users(call):
            call = _noticing_false(part, call, name)
    elif overrides(part, AbstractPolicy, name):
        call = _without_agent(getattr(part, name), name)
    else:
        call = None
    if call is not None and lanes and name in STEP_STAGES and not part.batched:
        return for_each_lane(call)
    if call is not None and lanes and name == "pre_act" and isinstance(part, AbstractHook):
        return lambda agent, env, action: call(agent, env, on_host(action))
    return call


def _is_users(call: Call) -> bool:
    """Whether it is a user's code that could mean its result. A lambda returns whatever it does."""
    function = type(call.func) if isinstance(call, functools.partial) else call
    return not is_ours(function) and getattr(function, "__name__", "") != "<lambda>"


def _noticing_false(hook: AbstractHook, call: Callable[..., object], name: str) -> Call:
    def noticing(*args: object) -> None:
        result = call(*args)
        if (result is False or result is np.False_) and id(hook) not in _told:
            _told[id(hook)] = hook
            warnings.warn(
                f"{name} of {hook!r} returned False, which does not stop a run. Give run a stop "
                "condition, such as a StopSignal that the hook sets.",
                stacklevel=2,
            )

    return noticing


def _without_agent(method: Call, name: str) -> Call:
    # Here and in `fuse`, *args would make each call take twice as long.
    if name == "pre_act":
        return lambda agent, env, action: method(env, action)
    return lambda agent, env: method(env)


def tell(
    part: Part, name: str, agent: AbstractPolicy | None, env: AbstractEnv, *action: object
) -> None:
    """Pass one stage on to `part`."""
    if isinstance(part, AbstractPolicy) and part.batched:  # It needs no adapting.
        getattr(part, name)(env, *action)
    elif (call := stage_call(part, name, has_lanes(env))) is not None:
        call(agent, env, *action)


def for_each_lane(call: Call) -> Call:
    """`call`, made once for each active lane."""

    def each(agent: AbstractPolicy | None, env: VectorEnv, *action: object) -> None:
        rows = lane_actions(env, action[0]) if action else None
        for lane in active_lanes(env):
            call(agent, env[lane]) if rows is None else call(agent, env[lane], rows[lane])

    return each


def fuse(calls: Sequence[Call], name: str) -> Call:
    """One function that makes each call of the stage `name` in turn."""
    if len(calls) == 1:
        return calls[0]
    if not calls:
        return lambda agent, env, action=None: None

    def with_action(agent: AbstractPolicy, env: AbstractEnv, action: object) -> None:
        for call in calls:
            call(agent, env, action)

    def without_action(agent: AbstractPolicy, env: AbstractEnv) -> None:
        for call in calls:
            call(agent, env)

    return with_action if name == "pre_act" else without_action


def plan(policy: AbstractPolicy, env: AbstractEnv) -> Any:
    """The policy's action, or one for each lane."""
    if policy.batched or not isinstance(env, VectorEnv):
        return policy.plan(env)
    return plan_each_lane(policy.plan, env)


def prob(policy: AbstractPolicy, env: AbstractEnv) -> Any:
    """The policy's chance of each action, with a row for each lane."""
    if policy.batched or not isinstance(env, VectorEnv):
        return policy.prob(env)
    return prob_each_lane(policy.prob, env)


def prob_each_lane(prob_one: Callable[[AbstractEnv], object], env: VectorEnv) -> np.ndarray:
    """Rows of chances from a function of one lane. An idle lane's row is even."""
    sizes = masks.part_sizes(env.action_space())
    rows = np.tile(np.repeat(1 / np.array(sizes), sizes), (env.n, 1))
    for lane in active_lanes(env):
        rows[lane] = prob_one(env[lane])
    return rows


def plan_each_lane(plan_one: Callable[[AbstractEnv], object], env: VectorEnv) -> Any:
    """A batch of actions from a function of one lane."""
    space = env.action_space()
    actions = [spaces.placeholder(space)] * env.n
    for lane in active_lanes(env):
        actions[lane] = plan_one(env[lane])
        require_legal(env[lane], actions[lane])  # Stacking would cast 1.5 to a legal 1.
    return spaces.stack(space, actions)


def has_experiment_stages(part: Part) -> bool:
    """Whether `part` does anything when a run starts or ends."""
    return any(stage_call(part, name, False) for name in ("pre_experiment", "post_experiment"))


def require_lane_safety(part: Part, env: AbstractEnv, stages: Iterable[str] | None = None) -> None:
    """Refuse a class whose per-episode state would mix the lanes."""
    if not isinstance(env, VectorEnv) or env.n == 1 or part.batched or part.lane_aware:
        return
    used = {name for name in stages or STAGES if stage_call(part, name, False) is not None}
    if used & EPISODE_STAGES and (used & STEP_STAGES or isinstance(part, AbstractPolicy)):
        name = type(part).__name__
        raise UsageError(
            f"{part!r} has both episode and step stages, so on {env.n} lanes it would mix their "
            f"episodes. Give each lane its own with rlcore.PerLane({name}), or keep its state by "
            "env.lane and set lane_aware = True."
        )


def finish_all(calls: Iterable[Callable[[], None]], failed: bool = False) -> None:
    """Make every call, even if some raise. Then raise the first error, unless already `failed`.

    A request to exit is raised in any case, so that a script can't go on after a signal.
    """
    errors: list[BaseException] = []
    for call in calls:
        try:
            call()
        except BaseException as error:
            errors.append(error)
    exits = [error for error in errors if isinstance(error, SystemExit | KeyboardInterrupt)]
    first = next(iter(exits if exits or failed else errors), None)
    for other in (error for error in errors if error is not first):
        with contextlib.suppress(RuntimeWarning):  # Made an error, it would hide the real one.
            warnings.warn(f"While closing a failed run: {other!r}", RuntimeWarning, stacklevel=2)
    if first is not None:
        raise first

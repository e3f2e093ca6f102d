"""`run` and `fit`: the order of events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar, overload

from rlcore._runner.session import FitSession, PlaySession
from rlcore.core.hook import AbstractHook, ComposedHook, HookLike
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.core.stop import Condition
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.base import ExperienceSource

H = TypeVar("H", bound=AbstractHook | None)


def play(session: PlaySession) -> None:
    """The order of events. At each stage the agent goes first, then the hooks."""
    with session as s:  # pre_experiment; and post_experiment, whatever happens
        agent, episodes, run = s.agent, s.episodes, s.run
        plan, pre_act, act, post_act, stop = s.plan, s.pre_act, s.act, s.post_act, s.stop
        while not run.stopping:
            if episodes.idle:
                for lane in s.reset():
                    s.pre_episode(agent, lane)
            action = plan(s.env)
            pre_act(agent, s.env, action)
            env = act(action)
            post_act(agent, env)
            if s.may_change_end:
                env = episodes.decide(env)
            if s.should_reset is not None:
                env = episodes.cut(env, s.should_reset(agent, env))
            for lane in episodes.ended:
                s.post_episode(agent, lane)
                env = episodes.shown()
            if run.finished and s.post_episodes is not None:  # For hooks that take lanes together.
                s.post_episodes(agent, env)
            if stop(agent, env):
                s.stop_here(env)
            for callback in s.between_steps:
                callback()


@overload
def run(
    agent: AgentLike,
    env: EnvLike,
    stop_condition: Condition | None = None,
    hook: H = ...,
    reset_condition: Condition | None = None,
    *,
    seed: int | None = None,
    learn: bool | None = None,
) -> H: ...
@overload
def run(
    agent: AgentLike,
    env: EnvLike,
    stop_condition: Condition | None = None,
    hook: Sequence[HookLike] = ...,
    reset_condition: Condition | None = None,
    *,
    seed: int | None = None,
    learn: bool | None = None,
) -> ComposedHook: ...
def run(
    agent: AgentLike,
    env: EnvLike | None = None,
    stop_condition: Condition | None = None,
    hook: HookLike = None,
    reset_condition: Condition | None = None,
    *,
    seed: int | None = None,
    learn: bool | None = None,
) -> HookLike:
    """Let `agent` act in `env` until `stop_condition` holds, and return the hook.

    Args:
        agent: An `AbstractPolicy`, or a function `env -> action`.
        env: An `AbstractEnv`, or a Gymnasium (single or vector) or PettingZoo env.
        stop_condition: Any callable `(agent, env) -> bool`. By default, one episode is played.
        hook: A hook, or a list of them, which is returned as a `ComposedHook`.
        reset_condition: Any callable `(agent, env) -> bool`, such as `ResetAfterNSteps(200)`. When
            it holds after a step, the episode ends as truncated.
        seed: Fixes the run. It goes to the env as it is and, derived, to the agent.
        learn: False makes the run an evaluation, which acts greedily and leaves the agent as it
            is. By default a run learns, unless it was started inside another.
    """
    play(
        PlaySession(agent, env, stop_condition, hook, seed, learn, reset_condition=reset_condition)
    )
    return ComposedHook(hook) if isinstance(hook, list | tuple) else hook


@overload
def fit(
    agent: AbstractPolicy,
    dataset: ExperienceSource | EnvLike,
    stop_condition: Condition,
    hook: H = ...,
    *,
    seed: int | None = ...,
) -> H: ...
@overload
def fit(
    agent: AbstractPolicy,
    dataset: ExperienceSource | EnvLike,
    stop_condition: Condition,
    hook: Sequence[HookLike],
    *,
    seed: int | None = ...,
) -> ComposedHook: ...
def fit(
    agent: AbstractPolicy,
    dataset: ExperienceSource | EnvLike,
    stop_condition: Condition,
    hook: HookLike = None,
    *,
    seed: int | None = None,
) -> HookLike:
    """Train `agent` on `dataset` until `stop_condition` holds, and return the hook.

    A step is one update, and `post_act` follows it. Hooks and the stop condition get the dataset
    where `run` gives them the env. There are no episodes, so whatever waits for one is refused.

    Args:
        agent: An offline agent, any `Agent` that learns from replay, such as DQN, or `CFR`.
        dataset: What to learn from; for `CFR`, the game.
        stop_condition: Such as `StopAfterNSteps(10_000)`.
        hook: A hook, or a list of them, which is returned as a `ComposedHook`.
        seed: Fixes the first weights, if the agent has no seed of its own, and the batches.
    """
    with FitSession(agent, dataset, stop_condition, hook, seed) as s:
        while not s.run.stopping:
            s.update()
            s.run.step += 1
            s.post_act(agent, s.env)
            if s.stop(agent, s.env):
                s.stop_here(s.env)
            for callback in s.between_steps:
                callback()
    return ComposedHook(hook) if isinstance(hook, list | tuple) else hook

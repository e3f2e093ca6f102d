"""Setting a run up and taking it down, so that the loop holds only the order of events."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np

from rlcore._base import checks, runtime, seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import is_ours
from rlcore._runner import dispatch, nesting, shared_variables
from rlcore._runner.episodes import EVALUATION_LIMIT, Ended, episodes_of
from rlcore._runner.players import MultiAgentPolicy
from rlcore.core import stop as stops
from rlcore.core.context import (
    Run,
    StopCheck,
    active,
    calls_between_steps,
    exit_calls,
    start,
    wrapped_call,
    wrapped_stop,
)
from rlcore.core.hook import (
    AbstractHook,
    HookLike,
    check_hook,
    flatten,
    handler,
    is_for_all_lanes,
    is_for_nested,
    needs_episodes,
    walk,
)
from rlcore.core.policy import AbstractPolicy, AgentLike, as_policy, fitting_of
from rlcore.core.reset import ResetAfterNSteps, as_reset_condition, for_run
from rlcore.core.stages import EPISODE_STAGES, STAGES, overrides
from rlcore.core.stop import AbstractStopCondition, Condition, StopAfterNEpisodes, StopSignal
from rlcore.envs.adapters.adapt import EnvLike, as_env, is_env
from rlcore.envs.base import AbstractEnv, ExperienceSource, layers_of, seat_of
from rlcore.envs.queries import require_methods
from rlcore.envs.styles import fix_spaces
from rlcore.envs.traits import EnvTraits
from rlcore.envs.vector import patience
from rlcore.envs.vector.base import VectorEnv, require_lane_resets


class _GaveUp(BaseException):
    """Ends the session that it holds, whose time is up while a worker hangs."""


class Session:
    """One run's checked parts. Entering it is `pre_experiment`; leaving, `post_experiment`.

    Attributes:
        agent: As the user gave it, which is how hooks get it.
        between_steps: What the hooks have asked to be called after each step's stop check.
    """

    policy: AbstractPolicy
    _policy_stages: Sequence[str] = ()

    def __init__(
        self,
        agent: AgentLike,
        env: AbstractEnv,
        stop_condition: Condition,
        hook: HookLike,
        seed: int | None,
        learn: bool | None,
    ) -> None:
        self.agent, self.env = cast(AbstractPolicy, agent), env
        self.hooks, self.condition = flatten(hook), stops.as_condition(stop_condition)
        self.hooks += stops.watchers_of(self.condition)
        self.parts = nesting.parts_of(self.hooks, self.condition)
        seed = None if seed is None else checks.count("seed", seed, minimum=0)
        if (parent := active.run) is not None:
            nesting.require_idle(self.parts, parent)
            derived = parent.next_seed()
            seed = derived if seed is None else seed
        self.run = Run(parent, parent is None if learn is None else bool(learn), seed)

    def _prepare(self) -> None:
        """Settle the env and the policy, check them with `_check`, and seed them."""
        raise NotImplementedError

    def _bind(self) -> None:
        """Make the functions that the loop calls, once the hooks have had `pre_experiment`."""
        self.pre_episode, self.pre_act, self.post_act = (
            dispatch.fuse(self._calls(name), name)
            for name in ("pre_episode", "pre_act", "post_act")
        )

    def _check(self) -> None:
        for hook in walk(self.hooks):
            check_hook(hook)
        for hook in self.hooks:
            dispatch.require_lane_safety(hook, self.env)
        if len(set(map(id, self.hooks))) < len(self.hooks):
            raise UsageError(f"One hook stands twice in {self.hooks}, so it would count double.")
        stops.require_suited(self.condition, self.env)
        run = self.run
        run.env, run.traits, run.policy = self.env, EnvTraits.of(self.env), self.policy
        run.hooks, run.stop_condition = self.hooks, self.condition

    def __enter__(self) -> Self:
        self._release_spaces = fix_spaces(())
        self._put_variables_back: Callable[[], None] = lambda: None
        self._globals = None if self.run.parent is None else seeds.global_state()
        try:
            self._prepare()
            self.condition.reset()
        except BaseException:
            self._leave()
            raise
        try:
            active.run = self.run
            self._release_spaces = fix_spaces(layers_of(self.env))
            for call in self._calls("pre_experiment"):
                call(self.agent, self.env)
            self.stop = wrapped_stop(self.run, self._stop_check())
            self._bind()
            start(self.run, self._check_where_resumed)
            self.between_steps = calls_between_steps(self.run)
            # Another thread may be setting a signal at this very moment.
            parts = (part for part in (*self.parts, self.condition) if type(part) is not StopSignal)
            runtime.restore_quick_attributes(*parts, self.policy, self.env)
            patience.watch(self._ending)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def stop_here(self, env: AbstractEnv) -> None:
        """Make this step the last, and note which conditions held."""
        self.run.stopping = True
        self.run.stopped_by = stops.leaves_that_hold(self.condition, self.agent, env)

    def _check_where_resumed(self, is_checked: bool) -> None:
        """Stop a resumed run before its first step, if it is already past its stop condition."""
        episodes = self.run.open_episodes
        env = self.env if episodes is None else episodes.shown()
        ask = functools.partial(stops.holds, self.condition) if is_checked else self.stop
        if ask(self.agent, env):
            self.stop_here(env)

    def _ending(self) -> BaseException | None:
        return _GaveUp(self) if stops.interrupts(self.condition) else None

    def _stop_check(self) -> StopCheck:
        ask = self.condition.__call__
        if self.run.parent is not None:
            return nesting.nested_check(ask, self.run)
        if self.run.traits.lanes is None:
            return ask
        return lambda agent, env: (fired := ask(agent, env)) is not False and bool(np.any(fired))

    def _calls(
        self, name: str, parts: Sequence[dispatch.Part] | None = None
    ) -> list[dispatch.Call]:
        """The agent's handler of a stage, then the hooks'; or those of some `parts`."""
        if parts is None:
            parts = [self.policy, *self.hooks] if name in self._policy_stages else self.hooks
        calls = [
            (p, dispatch.stage_call(p, name, self.run.traits.lanes is not None)) for p in parts
        ]
        return [
            wrapped_call(self.run, "learning" if part is self.policy else part, call)
            for part, call in calls
            if call is not None and not is_for_nested(call)
        ]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.run.error = error
        calls = (functools.partial(self._close, call) for call in self._closing_calls())
        try:
            dispatch.finish_all(calls, failed=error is not None)
        except _GaveUp as late:
            if late.args[0] is not self:
                raise
        finally:
            self._leave()
        return isinstance(error, _GaveUp) and error.args[0] is self

    def _closing_calls(self) -> Iterator[Callable[[], object]]:
        calls = [functools.partial(c, self.agent, self.env) for c in self._calls("post_experiment")]
        has_stage = overrides(self.policy, AbstractPolicy, "post_experiment")
        if has_stage and "post_experiment" in self._policy_stages:
            yield calls.pop(0)
        yield from exit_calls(self.run, early=True)
        yield from calls
        yield from exit_calls(self.run, early=False)

    def _close(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BaseException as error:
            self.run.error = self.run.error or error
            raise

    def _leave(self) -> None:
        self._release_spaces()
        self._put_variables_back()
        active.run = self.run.parent
        patience.unwatch(self._ending)
        for name in ("env", "traits", "policy", "hooks", "stop_condition", "open_episodes"):
            vars(self.run).pop(name, None)  # So a nested run's copies are freed at once.
        if self._globals is not None:
            seeds.set_global_state(self._globals)


class PlaySession(Session):
    """A run in which an agent acts in an env."""

    act: Callable[..., AbstractEnv]

    def __init__(
        self,
        agent: AgentLike,
        env: EnvLike | None,
        stop_condition: Condition | None,
        hook: HookLike,
        seed: int | None,
        learn: bool | None,
        greedy: bool = True,
        max_episode_steps: int = EVALUATION_LIMIT,
        reset_condition: Condition | None = None,
    ) -> None:
        require_order(agent, env, stop_condition, hook)
        adapted = as_env(env.env if isinstance(env, Ended) else cast(EnvLike, env))
        if seat_of(adapted)[1] is not None:
            adapted.reset()  # A player's view refuses this, and says what to run instead.
        require_methods(adapted)
        stop = StopAfterNEpisodes(1) if stop_condition is None else stop_condition
        super().__init__(agent, adapted, stop, hook, seed, learn)
        self.run.reset_condition = as_reset_condition(reset_condition, stop)
        self._greedy, self._limit = greedy, max_episode_steps

    def _prepare(self) -> None:
        run = self.run
        if run.parent is not None:
            self.env = nesting.env_to_play(self.env, run.parent)
        traits, policy = EnvTraits.of(self.env), as_policy(self.agent)
        if not run.learning:
            policy = as_policy(policy.for_evaluation(greedy=self._greedy))
            if run.parent is not None:
                self._put_variables_back = shared_variables.set_aside(
                    [self.env, policy], self.parts, run.parent
                )
        if traits.players and not isinstance(policy, MultiAgentPolicy):
            policy = MultiAgentPolicy(dict.fromkeys(traits.players, policy))
        self.policy, self._policy_stages = policy, list(STAGES) if run.learning else ["pre_episode"]
        dispatch.require_lane_safety(policy, self.env, self._policy_stages)
        self._check()
        if run.seed is not None:
            self.env.seed(run.seed)
            policy.seed(seeds.derive(run.seed, seeds.Stream.AGENT))
        limit = math.inf if run.learning and run.parent is None else self._limit
        self.episodes = run.open_episodes = episodes_of(run, limit)
        self._bind_resets()

    def _bind(self) -> None:
        run, policy, has_lanes = self.run, self.policy, self.run.traits.lanes is not None
        reset = self.episodes.reset
        if has_lanes and (start := policy._starts_lanes_together()) is not None:
            self._policy_stages = [x for x in self._policy_stages if x not in EPISODE_STAGES]
            reset = functools.partial(self._reset_lanes, start)
        super()._bind()
        plan: Callable[[AbstractEnv], object] = policy.plan
        if has_lanes and not policy.batched:
            plan = functools.partial(dispatch.plan, policy)
        self.plan = wrapped_call(run, "acting", plan)
        self.reset = wrapped_call(run, "env", reset)
        self.act = wrapped_call(run, "env", self.act)
        # Of the built-in policies, none changes the env.
        users: list[dispatch.Part] = [] if is_ours(type(policy)) else [policy]
        self.may_change_end = bool(self._calls("post_act", [*users, *self.hooks]))
        self._bind_episode_ends(has_lanes)

    def _reset_lanes(self, start: Callable[[Any, Any], None]) -> Sequence[AbstractEnv]:
        """Reset the lanes that wait, and tell the policy of them all in one call."""
        episodes: Any = self.episodes
        (lanes,) = episodes.waiting.nonzero()
        started: Sequence[AbstractEnv] = episodes.reset()
        if len(lanes):
            start(self.env, lanes)
        return started

    def _bind_episode_ends(self, has_lanes: bool) -> None:
        """Split `post_episode` into the calls for each lane and those for all lanes together.

        A hook that is called for each lane may read what the hooks before it have just recorded,
        so only those after the last such hook get the lanes together.
        """
        name = "post_episode"
        hooks = [hook for hook in self.hooks if handler(hook, name) is not None]
        together: list[AbstractHook] = []
        while hooks and is_for_all_lanes(handler(hooks[-1], name)):
            together.insert(0, hooks.pop())
        calls = self._calls(name, [self.policy, *hooks] if name in self._policy_stages else hooks)
        if not has_lanes:  # One hook may change the env, and the next must still see the end.
            calls = list(map(self._shown_the_end, calls))
        self.post_episode = dispatch.fuse(calls, name)
        self.post_episodes = dispatch.fuse(self._calls(name, together), name) if together else None
        heard = {"pre_episode": self._calls("pre_episode"), name: calls}
        self.episodes.unheard = {stage for stage, its_calls in heard.items() if not its_calls}

    def _shown_the_end(self, call: dispatch.Call) -> dispatch.Call:
        return lambda agent, env: call(agent, self.episodes.shown())

    def _bind_resets(self) -> None:
        episodes, condition = self.episodes, self.run.reset_condition
        self.act = episodes.act
        self.should_reset = condition
        if condition is None:
            return
        if isinstance(self.env, VectorEnv):
            require_lane_resets(self.env)
        stops.require_suited(condition, self.env)
        condition = self.should_reset = self.run.reset_condition = for_run(condition, self.run)
        if type(condition) is ResetAfterNSteps:
            # No stage can change its answer, so `post_act` too may see the end, as at a time limit.
            self.should_reset = None
            self.act = lambda action: episodes.cut(
                env := episodes.act(action), condition(self.agent, env)
            )


class FitSession(Session):
    """A run in which a dataset stands for the env, and the agent gets no stages."""

    def __init__(
        self,
        agent: AbstractPolicy,
        dataset: ExperienceSource | EnvLike,
        stop_condition: Condition,
        hook: HookLike,
        seed: int | None,
    ) -> None:
        usage = "The order is fit(agent, dataset, stop_condition, hook)."
        if isinstance(agent, ExperienceSource) and not isinstance(agent, AbstractEnv):
            raise UsageTypeError(f"The agent and the dataset are swapped. {usage}")
        if not isinstance(dataset, ExperienceSource) and is_env(dataset):
            dataset = as_env(dataset)  # A solver learns from a game.
        self.policy, self.fitting = agent, fitting_of(agent, cast(ExperienceSource, dataset))
        if stop_condition is None or isinstance(stop_condition, AbstractHook | int):
            raise UsageTypeError(
                f"fit needs a stop condition such as StopAfterNSteps(10_000), got "
                f"{stop_condition!r}. {usage}"
            )
        super().__init__(agent, cast(AbstractEnv, dataset), stop_condition, hook, seed, learn=True)
        for part in self.parts:
            if needs_episodes(part) or stops.needs_episodes(part):
                raise UsageError(
                    f"{part!r} waits for episodes, and fit plays none. Count updates with "
                    "StopAfterNSteps or DoEveryNSteps, and get returns with Evaluate(env)."
                )

    def _bind(self) -> None:
        super()._bind()
        self.update = wrapped_call(self.run, "learning", self.fitting.update)

    def _prepare(self) -> None:
        self._check()
        self.fitting.begin()
        if self.run.seed is not None:
            self.policy.seed(seeds.derive(self.run.seed, seeds.Stream.AGENT))


def require_order(agent: object, env: object, stop_condition: object, hook: object) -> None:
    """Recognise swapped arguments."""
    usage = "The order is run(agent, env, stop_condition, hook)."
    if env is None and hasattr(agent, "stop_condition"):
        raise UsageTypeError("An Experiment holds its own env. Start it with experiment.run().")
    if is_env(agent) or isinstance(env, AbstractPolicy):
        raise UsageTypeError(f"The agent and the env are swapped. {usage}")
    first = stop_condition[0] if isinstance(stop_condition, list) and stop_condition else None
    if isinstance(stop_condition, AbstractHook) or isinstance(first, AbstractHook):
        raise UsageTypeError(
            f"{stop_condition!r} is a hook, but stands where the stop condition goes. {usage} "
            "With no stop condition, write hook=..."
        )
    if isinstance(hook, AbstractStopCondition) or isinstance(env, AbstractStopCondition):
        raise UsageTypeError(f"A stop condition stands in the place of the env or hook. {usage}")

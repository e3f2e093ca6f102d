"""`PerLane`: a hook, policy or stop condition of its own for each lane."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlcore._base import seeds
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore._runner import dispatch
from rlcore.core.hook import AbstractHook, ComposedHook, check_hook, flatten, walk
from rlcore.core.policy import AbstractPolicy, as_policy
from rlcore.core.stages import AbstractStage, check_parameters
from rlcore.core.stop import AbstractStopCondition, as_condition, require_suited
from rlcore.envs.base import AbstractEnv, seat_of
from rlcore.envs.vector.base import VectorEnv


@stored("instances", "factory")
class PerLane:
    """Gives each lane its own hook, policy or stop condition, which `factory()` makes.

    So one that was written for a single env works on lanes. Index it by lane to get them.

    ```python
    hook = run(agent, make_vec("CartPole-v1", 4), stop, PerLane(MyHook))
    hook[0].results
    ```
    """

    batched = True
    instances: list[Any]

    def __new__(cls, factory: Callable[[], Any] | None = None) -> Any:
        if cls is not PerLane:
            return super().__new__(cls)
        if not callable(factory) or isinstance(factory, AbstractHook | AbstractStopCondition):
            raise UsageTypeError(
                "PerLane takes a class or function that makes a hook, a policy or a stop "
                f"condition, not {factory!r}."
            )
        first = _made_by(factory)
        self = super().__new__(_class_for(first))
        self.instances = [self._checked(first)]
        return self

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.factory = factory

    def __getitem__(self, lane: int) -> Any:
        return self.instances[lane]

    def __len__(self) -> int:
        return len(self.instances)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.instances)

    def __repr__(self) -> str:
        return f"PerLane({name_of(self.factory)})"

    def _checked(self, instance: object) -> Any:
        raise NotImplementedError

    def _of(self, env: AbstractEnv) -> Any:
        while len(self.instances) <= seat_of(env)[0]:
            made = _made_by(self.factory)
            if any(made is other for other in self.instances):
                raise UsageError(
                    f"{self!r} made the same {made!r} twice. Build a new one each call."
                )
            self.instances.append(self._checked(made))
        return self.instances[seat_of(env)[0]]

    def _relay(
        self, name: str, agent: AbstractPolicy | None, env: AbstractEnv, *action: object
    ) -> None:
        if not isinstance(env, VectorEnv):
            dispatch.tell(self._of(env), name, agent, env, *action)
        elif name.endswith("experiment"):
            calls = [functools.partial(self._relay, name, agent, lane) for lane in env]
            dispatch.finish_all(calls)
        else:
            dispatch.for_each_lane(functools.partial(self._relay, name))(agent, env, *action)


def _made_by(factory: Callable[[], Any]) -> Any:
    check_parameters(factory, f"PerLane's {name_of(factory)}", [])
    made = factory()
    return ComposedHook(made) if isinstance(made, list | tuple) else made


def _class_for(made: object) -> type[PerLane]:
    if isinstance(made, AbstractHook):
        return _PerLaneHook
    if callable(made) and not isinstance(made, AbstractPolicy):
        # A function is a policy if it takes the env, and a condition if it takes the agent too.
        parameters = inspect.signature(made).parameters.values()
        if sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 2:
            return _PerLaneCondition
    return _PerLanePolicy


class _PerLaneCondition(PerLane, AbstractStopCondition):
    batched = False
    lane_aware = True

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        return self._of(env)(agent, env)

    def reset(self) -> None:
        for index, condition in enumerate(self.instances):
            if hasattr(condition, "reset"):
                condition.reset()
            else:  # A closure starts afresh only when it is made again.
                self.instances[index] = self.factory()

    def _checked(self, instance: object) -> Any:
        as_condition(instance)
        return instance

    def _check_env(self, env: AbstractEnv) -> None:
        for lane in env if isinstance(env, VectorEnv) else [env]:
            require_suited(self._of(lane), lane)


class _PerLaneHook(PerLane, AbstractHook):
    def __call__(
        self, stage: AbstractStage, agent: AbstractPolicy, env: AbstractEnv, *args: object
    ) -> None:
        self._relay(stage.method, agent, env, *args)

    def _checked(self, instance: object) -> Any:
        for hook in walk(flatten(instance)):
            check_hook(hook)
        return instance

    def _members(self) -> Sequence[AbstractHook]:
        return self.instances


@stored(seed="_seed", optional=["seed"])
class _PerLanePolicy(PerLane, AbstractPolicy):
    _seed: int | None = None

    def _checked(self, instance: object) -> Any:
        policy = as_policy(instance)
        self._seed_one(policy, len(vars(self).get("instances", ())))
        return policy

    def _seed_one(self, policy: AbstractPolicy, lane: int) -> None:
        if self._seed is not None:
            policy.seed(seeds.derive(self._seed, seeds.Stream.LANE, lane))

    def seed(self, seed: int) -> None:
        self._seed = seed
        for lane, policy in enumerate(self.instances):
            self._seed_one(policy, lane)

    def plan(self, env: AbstractEnv) -> Any:
        return (
            dispatch.plan_each_lane(self.plan, env)
            if isinstance(env, VectorEnv)
            else self._of(env).plan(env)
        )

    def prob(self, env: AbstractEnv) -> Any:
        if isinstance(env, VectorEnv):
            return dispatch.prob_each_lane(self.prob, env)
        return self._of(env).prob(env)

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._relay("pre_experiment", None, env)

    def pre_episode(self, env: AbstractEnv) -> None:
        self._relay("pre_episode", None, env)

    def pre_act(self, env: AbstractEnv, action: object) -> None:
        self._relay("pre_act", None, env, action)

    def post_act(self, env: AbstractEnv) -> None:
        self._relay("post_act", None, env)

    def post_episode(self, env: AbstractEnv) -> None:
        self._relay("post_episode", None, env)

    def post_experiment(self, env: AbstractEnv) -> None:
        self._relay("post_experiment", None, env)

    def for_evaluation(self, greedy: bool = True) -> AbstractPolicy:
        view = _PerLanePolicy(lambda: as_policy(self.factory()).for_evaluation(greedy=greedy))
        view.instances = [policy.for_evaluation(greedy=greedy) for policy in self.instances]
        return view

"""Hooks that call a function of yours now and then."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.names import is_ours, stored
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import (
    STAGES,
    STEP_STAGES,
    AbstractStage,
    PostEpisodeStage,
    call_with_optional,
    check_optional,
    check_parameters,
)
from rlcore.envs.base import AbstractEnv, has_lanes, steps_taken
from rlcore.envs.vector.lane_view import setting_all_lanes

Action = Callable[[int, Any, Any], Any]


@stored("t", "f")
class _DoEvery(AbstractHook):
    batched = True
    _unsaved: ClassVar[tuple[str, ...]] = ("n",)

    def __new__(cls, *args: Any, **named: Any) -> Self:
        # Here, since `DoEveryNSteps(f, n=2)` would fail before `__init__` could say why.
        if args and callable(args[0]) and is_ours(cls.__init__):
            name = cls.__name__
            raise UsageTypeError(f"{name} takes the count first: {name}(n, f), or @{name}(n).do.")
        return super().__new__(cls)

    def __init__(self, n: int = 1, f: Action | None = None) -> None:
        self.n = checks.count(f"{type(self).__name__}'s n", n)
        self.t = 0
        self.f: Any = None
        if f is not None:
            self.do(f)

    def do(self, f: Action | None = None) -> Self:
        """The decorator form: the decorated name becomes the hook."""
        if not isinstance(self, _DoEvery):
            raise UsageTypeError("Give the count before .do, as in @DoEveryNSteps(10).do.")
        if f is None:
            raise UsageTypeError(f"Write @{self!r}.do with no brackets after it.")
        if self.f is not None:
            return self._another(f)
        checks.function("f", f, "(t, agent, env)")
        check_parameters(f, name_of(f), ["t", "agent", "env"])
        self.f = f
        return self

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self.f is None:
            raise UsageError(f"{self!r} has no function. Pass one, or decorate with @{self!r}.do.")

    def _catch_up(self, steps: int, episodes: int) -> None:
        """Count what a resumed run had done before this hook was added to the script."""
        counts_steps = getattr(self, "_counted", "post_act") in STEP_STAGES
        self.t += steps if counts_steps else episodes * self._waits_for_episodes

    def _another(self, f: Action) -> Self:
        return type(self)(self.n, f)

    def _as_decorator(self) -> str:
        return f"Write @{self!r}.do."

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n}{'' if self.f is None else f', {name_of(self.f)}'})"


class DoEveryNSteps(_DoEvery):
    """Calls `f(t, agent, env)` each time the count of env steps, `t`, passes a multiple of `n`.

    ```python
    @DoEveryNSteps(1_000).do
    def report(t, agent, env):
        print(t, agent.policy.learner.loss)
    ```
    """

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        steps = steps_taken(env)
        self.t = t = self.t + steps
        if t % self.n < steps:
            self.f(t, agent, env)


class DoEveryNEpisodes(_DoEvery):
    """Calls `f(t, agent, env)` at the end of every `n`th episode; `t` counts the episodes.

    On lanes it counts the episodes of all. The queries of `env` answer for the lane that ended, and
    its `set_attr` reaches every lane.

    Args:
        stage: What to count instead. `PreEpisodeStage` counts starts, and calls `f` after a reset.
    """

    _waits_for_episodes = True
    _counted = "post_episode"
    _counts_all_lanes = True
    _unsaved = (
        "_counted",
        "_counts_all_lanes",
        "batched",
        "lane_aware",
        "_waits_for_episodes",
        *STAGES,
    )

    def __init__(
        self,
        n: int = 1,
        f: Action | None = None,
        stage: type[AbstractStage] | AbstractStage = PostEpisodeStage,
    ) -> None:
        super().__init__(n, f)
        if (name := getattr(stage, "method", "")) not in STAGES:
            raise UsageTypeError(f"stage must be one such as PreEpisodeStage, got {stage!r}.")
        if name != "post_episode":  # Set on the instance, so that other stages cost nothing.
            self._counted, self.lane_aware, self.batched = name, True, name not in STEP_STAGES
            self._waits_for_episodes = name in ("pre_episode", "pre_act")
            if name != "pre_experiment":
                setattr(self, name, self._count)

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        super().pre_experiment(agent, env)
        self._counts_all_lanes = has_lanes(env)  # Under `PerLane` it is set up on one lane.
        if self._counted == "pre_experiment":
            self._count(agent, env)

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._counted == "post_episode":
            self._count(agent, env)

    def _count(self, agent: AbstractPolicy, env: AbstractEnv, action: object = None) -> None:
        self.t += 1
        if not self.t % self.n:
            self.f(self.t, agent, setting_all_lanes(env) if self._counts_all_lanes else env)

    def _another(self, f: Action) -> Self:
        is_usual = self._counted == "post_episode"  # A subclass may take no stage.
        return super()._another(f) if is_usual else type(self)(self.n, f, STAGES[self._counted])


@stored("f")
class DoOnExit(AbstractHook):
    """Calls `f()` or `f(agent, env)` when the run ends, even by an exception."""

    def __init__(self, f: Callable[..., Any] | None = None) -> None:
        if f is None:
            raise UsageTypeError("DoOnExit's f must be a function: DoOnExit(f), or @DoOnExit.")
        check_optional(f, "DoOnExit's f", ["agent", "env"])
        self.f = f

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        call_with_optional(self.f, agent, env)

    def __repr__(self) -> str:
        return f"DoOnExit({name_of(self.f)})"

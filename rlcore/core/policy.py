"""The base of policies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.copying import twin_of, uncopyable_in
from rlcore._persist.names import stored
from rlcore._persist.state import Seeded
from rlcore.core.stages import check_methods, check_parameters
from rlcore.envs.base import AbstractEnv, ExperienceSource, MissingMethodError


class Fitting(Protocol):
    """How an agent learns in `fit`."""

    def begin(self) -> None:
        """Get ready, once all the run's parts have been checked."""

    def update(self) -> None:
        """Take one step."""


class AbstractPolicy(Seeded):
    """Chooses actions. Define `plan`, and the stage methods if it learns.

    Draw randomness from `self.rng`. There is no need to call `super().__init__()`.

    Attributes:
        batched: If true, `plan`, `pre_act` and `post_act` get the whole env, not each lane in turn.
        lane_aware: Set it if the policy keeps its per-episode state apart by `env.lane`.
    """

    batched = False
    lane_aware = False
    _is_fixed = False
    _comes_back_as_copy = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_is_fixed",)

    def plan(self, env: AbstractEnv) -> Any:
        """Return the action to take now."""
        raise _no_plan(self)

    def prob(self, env: AbstractEnv) -> Any:
        """The chance of each discrete action if it were to act now, laid out as a mask is.

        On lanes there is a row for each. It changes nothing.
        """
        raise MissingMethodError(
            f"{self!r} does not know its actions' chances. Subclass AbstractPolicy, and define "
            "`def prob(self, env)` beside plan."
        )

    def pre_experiment(self, env: AbstractEnv) -> None:
        """Called once, before the first reset."""

    def pre_episode(self, env: AbstractEnv) -> None:
        """Called after each reset."""

    def pre_act(self, env: AbstractEnv, action: Any) -> None:
        """Called before the env takes `action`."""

    def post_act(self, env: AbstractEnv) -> None:
        """Called after each step."""

    def post_episode(self, env: AbstractEnv) -> None:
        """Called when an episode has ended."""

    def post_experiment(self, env: AbstractEnv) -> None:
        """Called once at the end, even after an exception."""

    def for_evaluation(self, greedy: bool = True) -> AbstractPolicy:
        """What an evaluation acts through. It gets only `seed`, `pre_episode` and `plan`.

        The default is a deep copy. Override it to drop exploration or to avoid the copy.
        """
        try:
            return twin_of(self)
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"{type(self).__name__} can't be copied for evaluation"
                f"{uncopyable_in(self)} ({error}). Define "
                "`def for_evaluation(self, greedy=True)` to return a policy that changes nothing."
            ) from error

    def snapshot(self, greedy: bool = True) -> AbstractPolicy:
        """An independent copy that never learns, such as an old self to play against.

        With `greedy=False`, it explores wherever it plays, even in `evaluate`.
        """
        return _Fixed(twin_of(self.for_evaluation(greedy=greedy)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _blank_copy(self) -> AbstractPolicy:
        return twin_of(self)

    def _starts_lanes_together(self) -> Callable[[Any, Any], None] | None:
        """A function of an env and its starting lanes, if one can stand for both episode stages."""
        return None

    def _ignores_seats(self) -> bool:
        return False

    def _fitting(self, source: ExperienceSource) -> Fitting | None:
        return None

    def _training_numbers(self) -> dict[str, float]:
        return {}


@stored("batched", "lane_aware", policy="_policy")
class _Fixed(AbstractPolicy):
    """Passes on only what an evaluation would."""

    def __init__(self, policy: AbstractPolicy) -> None:
        self._policy = policy
        self.batched = policy.batched
        self.lane_aware = (
            policy.lane_aware or type(policy).pre_episode is AbstractPolicy.pre_episode
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._policy, name)

    def seed(self, seed: int) -> None:
        self._policy.seed(seed)

    def pre_episode(self, env: AbstractEnv) -> None:
        self._policy.pre_episode(env)

    def plan(self, env: AbstractEnv) -> Any:
        return self._policy.plan(env)

    def prob(self, env: AbstractEnv) -> Any:
        return self._policy.prob(env)

    def __repr__(self) -> str:
        return f"{self._policy!r}.snapshot()"


@stored("plan", "batched")
class FunctionPolicy(AbstractPolicy):
    """A function `env -> action`, which evaluations call as it is."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.plan = function  # type: ignore[method-assign, assignment]
        self.batched = getattr(function, "batched", False)

    def for_evaluation(self, greedy: bool = True) -> AbstractPolicy:
        return self

    def _blank_copy(self) -> AbstractPolicy:
        return FunctionPolicy.__new__(FunctionPolicy)  # Never with another policy's function.

    def __repr__(self) -> str:
        return name_of(self.plan)


AgentLike = AbstractPolicy | Callable[[Any], object]
"""A policy, or a function from the env, of whichever class, to an action."""


def is_fixed(policy: AbstractPolicy) -> bool:
    """Whether `policy` is a snapshot or a view for evaluation, which never learns."""
    return policy._is_fixed


def training_numbers(agent: object) -> dict[str, float]:
    """What is logged beside a learner's loss and metrics: its rates, and its gradient's norm."""
    return agent._training_numbers() if isinstance(agent, AbstractPolicy) else {}


def ignores_seats(policy: AbstractPolicy) -> bool:
    """Whether its `plan` takes many states at once, and reads nothing of their lanes or players."""
    return policy._ignores_seats()


def fitting_of(agent: object, source: ExperienceSource) -> Fitting:
    """How `agent` learns from `source`, having checked that it can."""
    if not isinstance(agent, AbstractPolicy) or (fitting := agent._fitting(source)) is None:
        fix = "Call its train()." if hasattr(agent, "train") else "Pass one such as TD3BC(dataset)."
        raise UsageTypeError(f"fit needs an Agent with a learner, got {agent!r}. {fix}")
    return fitting


def _no_plan(policy: AbstractPolicy) -> MissingMethodError:
    return MissingMethodError(f"{type(policy).__name__} must define `def plan(self, env)`.")


def as_policy(agent: object) -> AbstractPolicy:
    """Return a policy or function as a policy, having checked its methods."""
    if isinstance(agent, AbstractPolicy):
        if "plan" not in vars(agent) and type(agent).plan is AbstractPolicy.plan:
            raise _no_plan(agent)
        check_methods(agent, AbstractPolicy, [])
        check_parameters(agent.plan, f"{type(agent).__name__}.plan", ["env"])
        check_parameters(agent.seed, f"{type(agent).__name__}.seed", ["seed"])
        return agent
    if callable(agent) and not isinstance(agent, type):
        check_parameters(agent, f"The policy {name_of(agent)}", ["env"])
        return FunctionPolicy(agent)
    if isinstance(agent, type):
        fix = f"Pass an instance: {agent.__name__}(...)."
    elif isinstance(agent, dict):
        fix = "For a policy by player, pass MultiAgentPolicy({...})."
    else:
        fix = "Pass an AbstractPolicy, or a function env -> action."
    raise UsageTypeError(f"Expected an agent, got {agent!r}. {fix}")

"""The base of hooks, and their composition."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Protocol, TypeVar, cast

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore._persist.state import Stateful
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import (
    STAGES,
    AbstractStage,
    check_methods,
    check_parameters,
    overrides,
    stage_parameters,
    stages_taken_by,
)
from rlcore.envs.base import AbstractEnv


class Drawing(Protocol):
    """A matplotlib figure."""

    def savefig(self, file: BinaryIO, /, *, format: str) -> None: ...


Media = str | np.ndarray | Drawing
C = TypeVar("C", bound=Callable[..., None])


def _refusing_to_decorate(call: C) -> C:
    @functools.wraps(call)
    def checked(self: AbstractHook, *args: object, **named: object) -> None:
        if len(args) == 1 and not named and not isinstance(args[0], AbstractStage):
            raise UsageTypeError(f"{self!r} is a hook, not a decorator. {self._as_decorator()}")
        call(self, *args, **named)

    return cast(C, checked)


class AbstractHook(Stateful):
    """Watches a run. Override the stages that you need, or `__call__` to get them all.

    Attributes:
        batched: If true, `pre_act` and `post_act` get the whole env, not each lane in turn.
        lane_aware: Set it if the hook keeps what it tracks apart by `env.lane`.
    """

    batched = False
    lane_aware = False
    _waits_for_episodes = False

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        """Called once, before the first reset."""

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        """Called after each reset."""

    def pre_act(self, agent: AbstractPolicy, env: AbstractEnv, action: Any) -> None:
        """Called before the env takes `action`."""

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        """Called after each step."""

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        """Called when an episode has ended, and not for one that the stop cuts short."""

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        """Called once at the end, even after an exception: see `current_run().error`."""

    def on_log(self, name: str, value: float, step: int) -> None:
        """Called for each `current_run().log(name, value)`. Overriding it makes a logging hook."""

    @_refusing_to_decorate
    def __call__(
        self, stage: AbstractStage, agent: AbstractPolicy, env: AbstractEnv, *args: Any
    ) -> None:
        """Call the method for `stage`."""
        getattr(self, stage.method)(agent, env, *args)

    def __add__(self, other: HookLike) -> ComposedHook:
        return ComposedHook(self, other)

    def __radd__(self, other: HookLike) -> ComposedHook:
        return ComposedHook(other, self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _on_media(self, name: str, value: Media, step: int) -> None:
        """Called for whatever is logged that is not a number."""

    def _as_decorator(self) -> str:
        """What to tell someone who has decorated a function with this hook."""
        return "To make a hook of a function, write @on(PostActStage) or another stage."

    def _members(self) -> Sequence[AbstractHook]:
        """The hooks that this one passes stages on to."""
        return ()


HookLike = AbstractHook | Sequence["HookLike"] | None
"""A hook, a list of them, or none."""


@stored("hooks")
class ComposedHook(AbstractHook):
    """Several hooks, called in order; `a + b` makes one. Index it to get them back."""

    lane_aware = True

    def __init__(self, *hooks: HookLike) -> None:
        self.hooks = [leaf for hook in hooks for leaf in flatten(hook)]

    def __getitem__(self, index: int) -> Any:
        return self.hooks[index]

    def __len__(self) -> int:
        return len(self.hooks)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.hooks)

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._tell("pre_experiment", agent, env)

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._tell("pre_episode", agent, env)

    def pre_act(self, agent: AbstractPolicy, env: AbstractEnv, action: object) -> None:
        self._tell("pre_act", agent, env, action)

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._tell("post_act", agent, env)

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._tell("post_episode", agent, env)

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._tell("post_experiment", agent, env)

    def _tell(self, name: str, agent: AbstractPolicy, env: AbstractEnv, *args: object) -> None:
        for hook in self.hooks:
            if (call := handler(hook, name)) is not None:
                call(agent, env, *args)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.hooks)) or "ComposedHook()"

    def _members(self) -> Sequence[AbstractHook]:
        return self.hooks


@stored("batched")
class _FunctionHook(AbstractHook):
    lane_aware = True
    _unsaved = ("_label",)

    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self._label = (
            f"on({', '.join(type(STAGES[n]).__name__ for n in names)})({name_of(function)})"
        )
        self.batched = getattr(function, "batched", False)
        checks.function("What on() decorates", function, "(agent, env)")
        for name in names:
            check_parameters(function, name_of(function), stage_parameters(name, ["agent"]))
            setattr(self, name, function)

    def __repr__(self) -> str:
        return self._label


def on(
    *stages: type[AbstractStage] | AbstractStage,
) -> Callable[[Callable[..., Any]], AbstractHook]:
    """Make a hook of a function.

    ```python
    @on(PostEpisodeStage)
    def show(agent, env):
        print(env.state())
    ```
    """
    names = [getattr(stage, "method", None) for stage in stages]
    if not names or not all(name in STAGES for name in names):
        raise UsageTypeError(f"on() takes stages, as in @on(PostEpisodeStage), got {stages!r}.")
    return lambda function: _FunctionHook(function, [stage.method for stage in stages])


def flatten(hook: object) -> list[AbstractHook]:
    """The hooks in a hook, a composition or a list."""
    if hook is None:
        return []
    if type(hook) is ComposedHook or isinstance(hook, list | tuple):
        return [leaf for part in hook for leaf in flatten(part)]
    if isinstance(hook, AbstractHook):
        return [hook]
    if isinstance(hook, type):
        fix = f"Pass an instance: {hook.__name__}()."
    elif inspect.isroutine(hook) or isinstance(hook, functools.partial):
        fix = "To make a hook of a function, decorate it with @on(PostActStage) or another stage."
    else:
        fix = "Subclass AbstractHook."
    raise UsageTypeError(f"Expected a hook, got {hook!r}. {fix}")


def walk(hooks: Sequence[AbstractHook]) -> list[AbstractHook]:
    """These hooks and all that they pass stages on to, each once."""
    found = (member for hook in hooks for member in (hook, *walk(hook._members())))
    return list({id(hook): hook for hook in found}.values())


def check_hook(hook: AbstractHook) -> None:
    """Refuse a hook whose methods would be missed or called wrongly."""
    if overrides(hook, AbstractHook, "on_log"):
        check_parameters(hook.on_log, f"{type(hook).__name__}.on_log", ["name", "value", "step"])
    cls = type(hook)
    if cls.__call__ is AbstractHook.__call__:
        check_methods(hook, AbstractHook, ["agent"])
        # ReinforcementLearning.jl hands every stage to `push!`.
        if (
            inspect.isfunction(push := getattr(cls, "push", None))
            and len(inspect.signature(push).parameters) > 3
        ):
            raise UsageTypeError(
                f"{cls.__name__}.push would never be called. Rename it: "
                "`def __call__(self, stage, agent, env, *args)`."
            )
        return
    for name in sorted(stages_taken_by(cls.__call__)):
        wanted = stage_parameters(name, ["stage", "agent"])
        check_parameters(
            hook, f"{cls.__name__}.__call__", [w.replace("action", "*args") for w in wanted]
        )


def show_media(hook: AbstractHook, name: str, value: Media, step: int) -> None:
    """Hand a hook text, an array or a figure. Most ignore it."""
    hook._on_media(name, value, step)


def when_nested(method: C) -> C:
    """Mark a stage method that has nothing to do in a hook that is one of the run's own."""
    vars(method)["when_nested"] = True
    return method


def is_for_nested(call: object) -> bool:
    """Whether a handler is a method that `when_nested` has marked, and no wrapper round one."""
    return hasattr(call, "when_nested") and not hasattr(call, "__wrapped__")


def takes_all_lanes(method: C) -> C:
    """Mark a `post_episode` that may get the whole env once, for all the lanes that have ended."""
    vars(method)["takes_all_lanes"] = True
    return method


def is_for_all_lanes(call: object) -> bool:
    """Whether a handler is a method that `takes_all_lanes` has marked, and no wrapper round one."""
    return hasattr(call, "takes_all_lanes") and not hasattr(call, "__wrapped__")


def needs_episodes(hook: object) -> bool:
    """Whether this is a hook that would do nothing in a run without episodes."""
    if not isinstance(hook, AbstractHook):
        return False
    watches = any(handler(hook, name) for name in ("pre_episode", "pre_act", "post_episode"))
    return hook._waits_for_episodes or (watches and handler(hook, "post_act") is None)


def handler(hook: AbstractHook, name: str) -> Callable[..., None] | None:
    """What to call for one stage, or None if the hook ignores it."""
    if type(hook).__call__ is not AbstractHook.__call__:
        is_taken = name in stages_taken_by(type(hook).__call__)
        return functools.partial(hook, STAGES[name]) if is_taken else None
    return getattr(hook, name) if overrides(hook, AbstractHook, name) else None

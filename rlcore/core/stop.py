"""Stop conditions and their composition."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved, Stateful
from rlcore.core.context import as_number, current_run
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import check_parameters
from rlcore.envs.base import (
    AbstractEnv,
    MissingMethodError,
    Player,
    has_players,
    known_player,
    steps_taken,
)
from rlcore.envs.vector.base import VectorEnv, active_lanes

Condition = Callable[[Any, Any], object]
"""A function of the agent and the env, of whichever classes, that is true to stop."""


class AbstractStopCondition(Stateful):
    """Asked after every step whether to stop. Define `__call__`, and `reset` if it has state.

    Combine with `a | b` and `a & b`; either side may be a plain function.

    Attributes:
        batched: If true, it is asked once with the whole env, not once for each lane.
    """

    batched = False
    _waits_for_episodes = False

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        """Return true to stop."""
        raise _no_call(self)

    def reset(self) -> None:
        """Start afresh. Every run calls this first."""

    def __or__(self, other: Condition) -> StopIfAny:
        return StopIfAny(self, other)

    def __ror__(self, other: Condition) -> StopIfAny:
        return StopIfAny(other, self)

    def __and__(self, other: Condition) -> StopIfAll:
        return StopIfAll(self, other)

    def __rand__(self, other: Condition) -> StopIfAll:
        return StopIfAll(other, self)

    def __add__(self, other: object) -> NoReturn:
        raise UsageTypeError(
            "Stop conditions can't be added. Write a | b to stop when either holds, or a & b to "
            "stop when both do."
        )

    __radd__ = __add__

    def __bool__(self) -> NoReturn:
        raise UsageTypeError(
            "`or` and `and` would drop one of the stop conditions. Combine them with | and &."
        )

    def __repr__(self) -> str:
        values = (getattr(self, name) for name in self._unsaved)
        limits = ", ".join(name_or_value(value) for value in values if value is not None)
        return f"{type(self).__name__}({limits})"

    def _singles(self) -> list[AbstractStopCondition]:
        """The single conditions that it is made of. A user's own stands in a `UsersCondition`."""
        return [self]

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        """The answer for the latest step once more, without counting that step again."""
        return self(agent, env)

    def _check_env(self, env: AbstractEnv) -> None:
        pass

    def _watchers(self) -> Sequence[AbstractHook]:
        """The hooks that it judges by, which the run calls after its own."""
        return ()

    def _interrupts(self) -> bool:
        return False

    def _share_done(self) -> float | None:
        return None


def _no_call(condition: AbstractStopCondition) -> MissingMethodError:
    name = type(condition).__name__
    return MissingMethodError(f"{name} must define `def __call__(self, agent, env)`.")


def leaves_of(condition: object) -> list[Any]:
    """The conditions, as the user gave them, that `condition` is made of."""
    return [_as_given(single) for single in singles_of(condition)]


def singles_of(condition: object) -> list[Any]:
    """The same, with each condition of a user's in the `UsersCondition` that asks it."""
    return condition._singles() if isinstance(condition, AbstractStopCondition) else [condition]


def with_singles(
    condition: AbstractStopCondition,
    replace: Callable[[AbstractStopCondition], AbstractStopCondition],
) -> AbstractStopCondition:
    """The same combination, with `replace` applied to each of `singles_of(condition)`."""
    if not isinstance(condition, _Combined):
        return replace(condition)
    return type(condition)(*(with_singles(part, replace) for part in condition._parts))


def _as_given(single: object) -> Any:
    return single.condition if isinstance(single, UsersCondition) else single


def holds(condition: AbstractStopCondition, agent: AbstractPolicy, env: AbstractEnv) -> bool:
    """Whether `condition` holds for the latest step, which it has counted already."""
    return bool(np.any(condition._holds(agent, env)))


def leaves_that_hold(
    condition: AbstractStopCondition, agent: AbstractPolicy, env: AbstractEnv
) -> list[Any]:
    """Those of `leaves_of(condition)` that hold for the latest step."""
    return [_as_given(single) for single in condition._singles() if holds(single, agent, env)]


def watchers_of(condition: object) -> list[AbstractHook]:
    """The hooks that the parts of `condition` judge by."""
    leaves = (leaf for leaf in leaves_of(condition) if isinstance(leaf, AbstractStopCondition))
    return [hook for leaf in leaves for hook in leaf._watchers()]


def require_suited(condition: object, env: AbstractEnv) -> None:
    """Refuse, before the first step, an env that `condition` can't judge."""
    if isinstance(condition, AbstractStopCondition):
        condition._check_env(env)


def interrupts(condition: object) -> bool:
    """Whether a signal or deadline has come, which ends nested runs too."""
    return isinstance(condition, AbstractStopCondition) and condition._interrupts()


def share_done(condition: object) -> float | None:
    """How far the run is towards `condition`, from 0 to 1, if that can be known."""
    return condition._share_done() if isinstance(condition, AbstractStopCondition) else None


def needs_episodes(condition: object) -> bool:
    """Whether this is a condition that would never fire in a run without episodes."""
    return isinstance(condition, AbstractStopCondition) and condition._waits_for_episodes


def catch_up(condition: object, steps: int, episodes: int) -> None:
    """Tell a counter how far a resumed run had come before it was added to the script."""
    if isinstance(condition, _Counter):
        condition.count = episodes if condition._waits_for_episodes else steps


def name_or_value(value: object) -> str:
    """How a printed tree shows a setting."""
    return name_of(value) if callable(value) else repr(value)


@stored("condition", tag="_UsersCondition")
class UsersCondition(AbstractStopCondition):
    """Asks a user's condition for each lane, and notices one that could not be reset.

    Attributes:
        answer: What it said last: one answer, or one for each lane.
    """

    batched = True
    _used: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    _unsaved = ("_maybe_spent", "answer")

    def __init__(self, condition: Condition) -> None:
        self.condition = condition
        self.answer: Any = False
        self._maybe_spent = False

    def reset(self) -> None:
        self.answer = False
        reset = getattr(self.condition, "reset", None)
        if reset is None or getattr(reset, "__func__", None) is AbstractStopCondition.reset:
            self._maybe_spent = self._used.get(id(self.condition)) is self.condition
            with contextlib.suppress(TypeError):  # Not everything has weak references.
                self._used[id(self.condition)] = self.condition
        else:
            reset()

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        if isinstance(env, VectorEnv) and not getattr(self.condition, "batched", False):
            fired: Any = np.zeros(env.n, bool)
            for lane in active_lanes(env):
                fired[lane] = bool(self.condition(agent, env[lane]))
        else:
            fired = self.condition(agent, env)
        if self._maybe_spent:
            self._maybe_spent = False
            if np.any(fired) and current_run().step <= steps_taken(env):
                warnings.warn(
                    f"The stop condition {self!r} was used before and fired on this run's first "
                    "step. If it counts, build a new one for each run, or give it a reset().",
                    stacklevel=2,
                )
        self.answer = fired
        return fired

    def __repr__(self) -> str:
        is_function = hasattr(self.condition, "__name__")
        return name_of(self.condition) if is_function else repr(self.condition)

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        return self.answer

    def _check_env(self, env: AbstractEnv) -> None:
        require_suited(self.condition, env)

    def _interrupts(self) -> bool:
        return interrupts(self.condition)

    def _share_done(self) -> float | None:
        return share_done(self.condition)


def as_condition(
    condition: object, kind: str = "stop", example: str = "StopAfterNSteps(1000)"
) -> AbstractStopCondition:
    """Return any stop condition as a batched one, which gives one answer or one for each lane."""
    if isinstance(condition, AbstractStopCondition):
        if is_ours(type(condition)) and condition.batched:
            return condition
        if type(condition).__call__ is AbstractStopCondition.__call__:
            raise _no_call(condition)
    if isinstance(condition, type):
        fix = f"Pass an instance: {condition.__name__}(...)."
    elif isinstance(condition, AbstractHook):
        fix = "It is a hook. To stop on an Evaluate's scores, use its .reaches() or .plateau()."
    elif isinstance(condition, list | tuple):
        fix = "Combine several with | or &."
    elif not callable(condition):
        fix = f"Pass one such as {example}, or a function (agent, env) -> bool."
    else:
        check_parameters(condition, f"The {kind} condition {name_of(condition)}", ["agent", "env"])
        return UsersCondition(condition)
    raise UsageTypeError(f"Expected a {kind} condition, got {condition!r}. {fix}")


@stored(parts="_parts")
class _Combined(AbstractStopCondition):
    batched = True
    _symbol: str
    _unsaved = ("_calls",)

    def __init__(self, *conditions: Condition) -> None:
        if not conditions:
            raise UsageError(f"{type(self).__name__} needs at least one stop condition.")
        self._parts: list[AbstractStopCondition] = []
        for part in map(as_condition, conditions):
            same_kind = isinstance(part, _Combined) and type(part) is type(self)
            self._parts += part._parts if same_kind else [part]  # type: ignore[attr-defined]

    @functools.cached_property
    def _calls(self) -> list[Condition]:
        return self._calls_after({})

    def _calls_after(self, asked: dict[int, AbstractStopCondition]) -> list[Condition]:
        """What asks each part. One that stands twice repeats its answer, and counts once."""
        calls: list[Condition] = []
        for index, part in enumerate(self._parts):
            if (key := id(_as_given(part))) in asked:
                self._parts[index] = asked[key]
                calls.append(asked[key]._holds)
                continue
            asked[key] = part
            if isinstance(part, _Combined):
                part._calls = part._calls_after(asked)
            calls.append(part.__call__)  # It is quicker to call than the object.
        return calls

    def reset(self) -> None:
        for part in self._parts:
            part.reset()
        self._calls = self._calls_after({})

    def __repr__(self) -> str:
        shown = (f"({p!r})" if isinstance(p, _Combined) else repr(p) for p in self._parts)
        return f" {self._symbol} ".join(shown)

    def _singles(self) -> list[AbstractStopCondition]:
        firsts: dict[int, AbstractStopCondition] = {}
        for single in (single for part in self._parts for single in part._singles()):
            firsts.setdefault(id(_as_given(single)), single)
        return list(firsts.values())

    def _answers(self, agent: AbstractPolicy, env: AbstractEnv) -> list[Any]:
        return [_truth(part._holds(agent, env)) for part in self._parts]

    def _check_env(self, env: AbstractEnv) -> None:
        for part in self._parts:
            part._check_env(env)

    def _shares(self) -> list[float]:
        return [share for part in self._parts if (share := part._share_done()) is not None]


class StopIfAny(_Combined):
    """Stops when any part does; `a | b` makes one. Every part is asked once a step."""

    _symbol = "|"

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        fired: Any = False
        for call in self._calls:
            if (answer := call(agent, env)) is not False:
                fired = fired | _truth(answer)
        return fired

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        return functools.reduce(operator.or_, self._answers(agent, env))

    def _interrupts(self) -> bool:
        return any(part._interrupts() for part in self._parts)

    def _share_done(self) -> float | None:
        return max(self._shares(), default=None)


class StopIfAll(_Combined):
    """Stops when all parts do on one step; `a & b` makes one. Every part is asked once a step."""

    _symbol = "&"

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        fired: Any = True
        for call in self._calls:
            fired = fired & _truth(call(agent, env))
        return fired

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        return functools.reduce(operator.and_, self._answers(agent, env))

    def _interrupts(self) -> bool:
        return all(part._interrupts() for part in self._parts)

    def _share_done(self) -> float | None:
        return min(self._shares(), default=None)


def _truth(answer: object) -> Any:
    return answer.astype(bool) if isinstance(answer, np.ndarray) else bool(answer)


@stored("count")
class _Counter(AbstractStopCondition):
    batched = True
    _unsaved = ("n",)

    def __init__(self, n: int) -> None:
        self.n = checks.count(f"{type(self).__name__}'s n", n)
        self.count = 0

    def reset(self) -> None:
        self.count = 0

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return self.count >= self.n

    def _share_done(self) -> float:
        return self.count / self.n


class StopAfterNSteps(_Counter):
    """Stops after `n` env steps, counted over all lanes."""

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        self.count += steps_taken(env)
        return self.count >= self.n


class StopAfterNEpisodes(_Counter):
    """Stops once `n` episodes have finished, counted over all lanes."""

    _waits_for_episodes = True

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        if (done := env.is_done()) is not False:
            self.count += int(np.count_nonzero(done))
        return self.count >= self.n


@stored(extra=["elapsed"])
class StopAfterNSeconds(AbstractStopCondition):
    """Stops once the run has lasted `s` seconds, and ends any run nested in it."""

    batched = True
    _unsaved = ("s",)

    def __init__(self, s: float) -> None:
        self.s = checks.positive("StopAfterNSeconds's s", s)
        self.reset()

    def reset(self) -> None:
        self._start = time.monotonic()

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return time.monotonic() - self._start >= self.s

    def _interrupts(self) -> bool:
        return time.monotonic() - self._start >= self.s

    def _share_done(self) -> float:
        return (time.monotonic() - self._start) / self.s

    def _state_to_save(self) -> dict[str, Any]:
        return {"elapsed": time.monotonic() - self._start}

    def _load_state(self, saved: Saved) -> None:
        self._start = time.monotonic() - saved.take("elapsed")


@stored("best", "misses")
class StopAfterNoImprovement(AbstractStopCondition):
    """Looks at `fn()` when an episode ends.

    It stops after `patience` looks in a row that don't beat the best by more than `delta`. A result
    of None is skipped.
    """

    batched = True
    _waits_for_episodes = True
    _unsaved = ("fn", "patience", "delta")

    def __init__(self, fn: Callable[[], float], patience: int, delta: float = 0) -> None:
        checks.function("fn", fn, "that takes nothing and returns a score")
        check_parameters(fn, "StopAfterNoImprovement's fn", [])
        self.fn = fn
        self.patience = checks.count("patience", patience)
        self.delta = checks.number("delta", delta, low=0)
        self.reset()

    def reset(self) -> None:
        self.best, self.misses = -math.inf, 0

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        if (done := env.is_done()) is not False and np.any(done):
            if (value := self.fn()) is None:  # As a learner's loss is before its first update.
                return False
            score = as_number("What StopAfterNoImprovement's fn returns", value)
            improved = score > self.best + self.delta
            self.best, self.misses = (score, 0) if improved else (self.best, self.misses + 1)
        return self._holds(agent, env)

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return self.misses >= self.patience


@stored("returns", mean="_mean")
class StopOnReturn(AbstractStopCondition):
    """Stops when the mean return of the last `window` episodes reaches `threshold`."""

    batched = True
    _waits_for_episodes = True
    _unsaved = ("threshold", "window", "player")

    def __init__(self, threshold: float, window: int = 100, *, player: Player = None) -> None:
        self.threshold = checks.number("threshold", threshold)
        self.window = checks.count("window", window)
        self.player = player
        self.reset()

    def reset(self) -> None:
        self.returns: tuple[float, ...] = ()
        self._mean = -math.inf

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        if finished := current_run().finished:
            player = self.player
            latest = [total if player is None else total[player] for *_, total in finished]
            # The episodes of one step count alike, so that the order of the lanes can't matter.
            self.returns = (*self.returns, *[mean_of(latest)] * len(latest))[-self.window :]
            self._mean = math.fsum(self.returns) / len(self.returns)
        return self._holds(agent, env)

    def _holds(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return len(self.returns) >= self.window and self._mean >= self.threshold

    def _check_env(self, env: AbstractEnv) -> None:
        require_player(env, self.player, "StopOnReturn")


def mean_of(values: Sequence[float]) -> float:
    """The mean, which does not depend on the order of the values."""
    return (math.fsum(values) if all(map(math.isfinite, values)) else sum(values)) / len(values)


def require_player(env: AbstractEnv, player: Player, who: str) -> None:
    """Check that `player` picks out one return of `env`."""
    if player is not None:
        known_player(env, player)
    elif has_players(env):
        raise UsageError(
            f"{who} needs one number, but {env!r} has a return for each of "
            f"{list(env.players())}. Pass player=."
        )


class StopIfEnvTerminated(AbstractStopCondition):
    """Stops when an episode terminates. One that is truncated does not count."""

    batched = True
    _waits_for_episodes = True

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        if has_players(env) and not isinstance(env, VectorEnv):
            return env.is_done() and not any(map(env.is_truncated, env.players()))
        return env.is_terminated()


class StopSignal(AbstractStopCondition):
    """Stops once `set()` has been called, from any thread. It stays set for later runs."""

    batched = True
    _unsaved = ("_is_set",)

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        """Stop the run after its current step, and any run nested in it."""
        self._is_set = True

    def clear(self) -> None:
        """Take the signal back, to use it again."""
        self._is_set = False

    def __repr__(self) -> str:
        return "StopSignal()"

    def is_set(self) -> bool:
        """Whether the signal is set."""
        return self._is_set

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        return self._is_set

    def _interrupts(self) -> bool:
        return self._is_set

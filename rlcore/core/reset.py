"""Reset conditions, which end an episode before the env does."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.copying import twins_with_variables
from rlcore._persist.names import stored
from rlcore._persist.values import Kind, attributes, kind_of
from rlcore.core.context import Run, current_run, outwards
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import (
    AbstractStopCondition,
    Condition,
    StopAfterNEpisodes,
    StopAfterNSeconds,
    StopAfterNSteps,
    StopSignal,
    UsersCondition,
    as_condition,
    leaves_of,
    watchers_of,
    with_singles,
)
from rlcore.envs.base import AbstractEnv, has_lanes, seat_of
from rlcore.envs.vector.base import active_lanes


class ResetAfterNSteps(AbstractStopCondition):
    """As `run`'s `reset_condition`, ends each episode after `n` of its own steps, as truncated.

    Combine it with other reset conditions by `|` and `&`.
    """

    batched = True
    _unsaved = ("n",)

    def __init__(self, n: int) -> None:
        self.n = checks.count("ResetAfterNSteps's n", n)

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> Any:
        run = current_run()
        if run.open_episodes is None:
            raise UsageError(f"{self!r} counts an episode's steps, and fit plays no episodes.")
        is_due = run.open_episodes.length >= self.n
        is_one_lane = run.traits.lanes is not None and not has_lanes(env)
        return is_due[seat_of(env)[0]] if is_one_lane else is_due


@stored("conditions")
class _CopyForEachLane(AbstractStopCondition):
    """Asks each lane's own copy of a user's condition. The first lane has the original."""

    batched = True
    _unsaved = ("_last_seen",)

    def __init__(self, original: Condition, run: Run, others: Sequence[object]) -> None:
        def is_generator(value: object) -> bool:  # Its copies would all draw the same numbers.
            return kind_of(value) is Kind.GENERATOR

        copies = twins_with_variables(original, (run.traits.lanes or 1) - 1, others, is_generator)
        self.conditions = [original, *copies]
        self._note_attributes()
        # A checkpoint must hold what was assigned, and what a resume restores is no assignment.
        run.between_steps(self._pass_on_assignments, hook="env")
        run.on_start(lambda: self._note_attributes() if run.step else None, early=True)

    def __call__(self, agent: AbstractPolicy, env: Any) -> np.ndarray:
        self._pass_on_assignments()
        is_due = np.zeros(env.n, bool)
        for lane in active_lanes(env):
            is_due[lane] = bool(self.conditions[lane](agent, env[lane]))
        self._note_attributes()
        return is_due

    def _note_attributes(self) -> None:
        self._last_seen = attributes(self.conditions[0])

    def _pass_on_assignments(self) -> None:
        """Give the copies what a hook has assigned to the original, which is for all lanes."""
        original, *copies = self.conditions
        for name, value in attributes(original).items():
            if value is not self._last_seen.get(name):
                for other in copies:
                    setattr(other, name, copy.copy(value))
        self._note_attributes()

    def __repr__(self) -> str:
        return repr(as_condition(self.conditions[0]))

    def _singles(self) -> list[AbstractStopCondition]:
        return [UsersCondition(condition) for condition in self.conditions]


def for_run(condition: AbstractStopCondition, run: Run) -> AbstractStopCondition:
    """`condition`, reset, with copies wherever two lanes or two runs would share what it counts.

    A copy shares with its original whatever the runs' other parts hold.
    """
    runs = list(outwards(run))
    others = [(each.policy, each.env, each.hooks, each.stop_condition) for each in runs]
    in_use = {id(leaf) for each in runs[1:] for leaf in leaves_of(each.reset_condition)}

    def copied(single: AbstractStopCondition) -> AbstractStopCondition:
        (given,) = leaves_of(single)
        if id(given) in in_use and not isinstance(given, StopSignal):
            single = as_condition(given := twins_with_variables(given, 1, others)[0])
        getattr(given, "reset", lambda: None)()
        knows_lanes = getattr(given, "batched", False) or getattr(given, "lane_aware", False)
        if (run.traits.lanes or 1) == 1 or knows_lanes:
            return single
        return _CopyForEachLane(given, run, others)

    return with_singles(condition, copied)


def as_reset_condition(condition: object, stop_condition: object) -> AbstractStopCondition | None:
    """Return any reset condition as a batched one, having checked that the two are not swapped."""
    order = "The order is run(agent, env, stop_condition, hook, reset_condition)."
    if any(isinstance(leaf, ResetAfterNSteps) for leaf in leaves_of(stop_condition)):
        raise UsageTypeError(f"ResetAfterNSteps stands in the stop condition. {order}")
    if condition is None:
        return None
    for leaf in leaves_of(condition):
        is_budget = isinstance(leaf, StopAfterNSteps | StopAfterNEpisodes | StopAfterNSeconds)
        if is_budget or watchers_of(leaf):
            raise UsageTypeError(
                f"{name_of(leaf)} counts over the whole run, so it would end every later episode "
                f"at once. Use ResetAfterNSteps(n), or a function (agent, env) -> bool. {order}"
            )
    return as_condition(condition, "reset", "ResetAfterNSteps(200)")

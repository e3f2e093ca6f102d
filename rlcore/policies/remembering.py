"""A policy whose network remembers the episode so far."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np

from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.core.context import active
from rlcore.envs.base import AbstractEnv, Player, Seat, has_lanes, layers_of, seat_of
from rlcore.policies.controller import Controller
from rlcore.policies.explorers import AbstractExplorer, Mask
from rlcore.policies.learned import L, LearnedPolicy
from rlcore.policies.picking import Picker

MEMORY = "memory"
"""The key in a batch's notes for the memory from before each row's step."""
Memories = dict[Player, np.ndarray]


@stored(memories="_memories")
class RememberingPolicy(LearnedPolicy[L]):
    """Keeps a memory for each lane and player, and clears it when an episode starts.

    Its learner has `remembering(observations, memory)`, which gives the outputs and the next
    memory, and `blank_memory(rows, acting_only)`.
    """

    learner: Any
    _unsaved = ("_planned", "_outer", "_env_id", "_carried", "_before_step")

    def __init__(self, learner: L, explorer: AbstractExplorer) -> None:
        super().__init__(learner, explorer)
        self._memories: Memories = {}  # By player, with a row for each lane.
        self._planned: dict[Seat, np.ndarray] = {}  # The memory after the planned step.
        self._outer: list[tuple[Memories, int | None]] = []
        self._env_id: int | None = None  # The id of the env that the memories belong to.
        self._carried: Memories | None = None  # A controller's own memories.
        self._before_step: tuple[int, Memories] = -1, {}  # A step, and the memories before it.

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._outer.append((self._memories, self._env_id))
        self._memories, self._env_id = {}, _identity(env)

    def post_experiment(self, env: AbstractEnv) -> None:
        self._memories, self._env_id = self._outer.pop() if self._outer else ({}, None)

    def pre_episode(self, env: AbstractEnv) -> None:
        super().pre_episode(env)
        self._keep(env, 0.0)
        self._planned.clear()
        self._before_step = -1, {}
        if not self._outer:
            self._env_id = None

    def _rows(self, env: Any) -> np.ndarray:
        """The part of the memories that belongs to `env`, which may be one lane or all."""
        lane, player = seat_of(env)
        end = env.n if has_lanes(env) else lane + 1
        if (known := self._memories.get(player)) is None or len(known) < end:
            grown = self._memories[player] = self.learner.blank_memory(end, self._is_fixed)
            if known is not None:
                grown[: len(known)] = known
        return self._memories[player][lane:end]

    def _keep(self, env: Any, memory: np.ndarray | float) -> None:
        moved = env.active[:, None] if has_lanes(env) else True
        np.copyto(self._rows(env), memory, where=moved)

    def _advance(self, env: AbstractEnv, memory: np.ndarray) -> None:
        """Store `memory`. Until the env has taken this step, `prob` uses the previous one."""
        if (run := active.run) is not None:
            if self._before_step[0] != run.step:
                self._before_step = run.step, {}
            if (player := seat_of(env)[1]) not in self._before_step[1]:
                self._before_step[1][player] = self._memories[player].copy()
        self._keep(env, memory)

    def _remembering_in(self, env: AbstractEnv, observations: Any) -> Any:
        """The outputs for the env's next step. It keeps the memory that follows that step."""
        if seat_of(env)[1] not in self._memories and active.run is not None:
            raise UsageError(
                "This agent has a memory, and hears of no episode's start, so it would remember "
                "from one into the next. Give run the agent itself, or pass pre_episode on to it."
            )
        outputs, after = self.learner.remembering(observations, self._rows(env))
        if self._outer:  # In a run, store it at `pre_act`, so that a hook may call `plan` too.
            self._planned[seat_of(env)] = after
        else:
            self._advance(env, after)
            self._env_id = self._env_id or _identity(env)
        return outputs

    def _outputs_in(self, env: Any) -> np.ndarray:
        lane, player = seat_of(env)
        end = env.n if has_lanes(env) else lane + 1
        is_acting = active.run is not None and active.run.step == self._before_step[0]
        memories = self._memories | (self._before_step[1] if is_acting else {})
        memory = memories.get(player, np.zeros(0))[lane:end]
        if len(memory) < end - lane or self._env_id not in (None, _identity(env)):
            raise _no_memory_of("prob", "Ask in the env that it is playing.")
        return np.asarray(self.learner.remembering(self.observe(env), memory)[0])

    def noted(self, env: AbstractEnv, earlier: Any) -> Any:
        if earlier is not None:
            own = {key: value for key, value in earlier.items() if key != MEMORY}
            return (self.learner.note(env, own) if own else {}) | {MEMORY: earlier[MEMORY]}
        before = self._rows(env).copy()
        if (after := self._planned.pop(seat_of(env), None)) is None:  # Other code chose the action.
            after = self.learner.remembering(self.observe(env), before)[1]
        self._advance(env, after)
        return (self.learner.note(env, None) or {}) | {MEMORY: before}

    def choose(self, observations: Any, mask: Mask, pick: Picker) -> Any:
        if pick.env is not None:
            return pick(self._remembering_in(pick.env, observations), mask)
        rows = len(next(trees.leaves(observations)))
        if (carried := self._carried) is None:
            raise _no_memory_of("predict", "In a loop of your own, use agent.controller().")
        player = int(observations["seat"][0]) if self.spaces.players else None
        if (memory := carried.get(player)) is None:
            memory = self.learner.blank_memory(rows, True)
        if len(memory) != rows:
            raise UsageError(
                f"The controller remembers {len(memory)} streams, and got {rows} observations. "
                "Give it as many at each step, or call reset() first."
            )
        outputs, carried[player] = self.learner.remembering(observations, memory)
        return pick(outputs, mask)

    def _value(self, observation: Any, find_legal: Any) -> Any:
        raise _no_memory_of("value", "For an episode's first state, ask learner.estimate_values.")

    def controller(self) -> Controller:
        """See `Agent.controller`."""
        return _RememberingController(self)

    def for_evaluation(self, greedy: bool = True) -> Self:
        view = super().for_evaluation(greedy)
        view._memories, view._planned, view._outer, view._before_step = {}, {}, [], (-1, {})
        return view


class _RememberingController(Controller):
    def __init__(self, policy: RememberingPolicy) -> None:
        self._policy = policy
        self.reset()

    def reset(self) -> None:
        self._agent = carrying(self._policy)


def carrying(policy: RememberingPolicy) -> RememberingPolicy:
    """A copy of `policy` whose `predict` remembers."""
    twin = copy.copy(policy)
    twin._carried = {}
    return twin


def _identity(env: AbstractEnv) -> int:
    return id(layers_of(env)[-1])


def _no_memory_of(method: str, fix: str) -> UsageError:
    return UsageError(f"This agent has a memory, and {method} can't know the episode so far. {fix}")

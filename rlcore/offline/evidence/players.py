"""Playing a policy that may remember, such as a PI controller, in many episodes at once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageTypeError
from rlcore._persist.copying import twin_of, twins_with_variables
from rlcore.core.policy import AbstractPolicy, AgentLike, FunctionPolicy, as_policy
from rlcore.data.dataset import Dataset
from rlcore.data.signature import action_rows
from rlcore.envs.base import ExperienceSource
from rlcore.offline.evidence.rollouts import Playing
from rlcore.offline.querying import Asker, actor_of, takes_batches
from rlcore.policies import Agent
from rlcore.policies.controller import Controller

_PROBED_ROWS, _PROBES = 240, 24
_SHARED = Agent, ExperienceSource, np.random.Generator, np.random.RandomState


class Player:
    """A policy, asked about the states of `data`. Each episode gets a copy of one that remembers.

    Attributes:
        actor: Its action in each state, as if an episode began there.
    """

    def __init__(self, policy: AgentLike, data: Dataset, seed: int) -> None:
        if isinstance(policy, Controller):
            raise UsageTypeError("Pass the agent itself, and not its controller().")
        self.policy, self.data, self.seed = as_policy(policy), data, seed
        self.actor = actor_of(self.policy, data, seed)
        self._is_plain = takes_batches(self.policy)

    def try_out(self) -> None:
        """Ask for one action, so that a policy that can't act on this log fails at once."""
        data, first = self.data, slice(1)
        if self._needs_copies:
            self._fresh(0)(trees.take(data.observations, 0), trees.take(data.masks, 0))
        else:
            self.actor(trees.take(data.observations, first), trees.take(data.masks, first))

    @functools.cached_property
    def remembers(self) -> bool:
        """Whether what it has seen changes its action, along the first rows of the log."""
        if self._is_plain:
            return False
        data, running, differs = self.data, self._fresh(0), False
        size = min(len(data), _PROBED_ROWS)
        for row in range(size):
            moment = trees.take(data.observations, row), trees.take(data.masks, row)
            if row % max(size // _PROBES, 1) == size // _PROBES // 2:
                copies = Asker(_twin(running.policy), data.spaces), self._fresh(0), self._fresh(0)
                copies[0].has_begun = running.has_begun
                answers = []
                for asker in copies:
                    asker.policy.seed(row)
                    answers.append(asker(*moment))
                if not _same(*answers[1:]):  # It draws from a generator that can't be seeded.
                    return False
                differs |= not _same(*answers[:2])
            running(*moment)
        return differs

    def _fresh(self, index: int) -> Asker:
        policy = self.policy
        if isinstance(policy, FunctionPolicy):
            acting = _twin(policy)
            if callable(reset := getattr(acting.plan, "reset", None)):
                reset()
        elif (acting := as_policy(policy.for_evaluation(greedy=True))) is policy:
            acting = twin_of(policy) if policy.__dict__.keys() - {"rng"} else policy
        acting.seed(seeds.derive(self.seed + index, seeds.Stream.POLICY))
        return Asker(acting, self.data.spaces)

    @property
    def _needs_copies(self) -> bool:
        # A memory that seldom shows, as in a latch, may pass the probe. Functions seldom have one.
        return not self._is_plain and (type(self.policy) is not FunctionPolicy or self.remembers)

    def playing(self, origins: np.ndarray, rows: np.ndarray | None) -> Playing:
        """Episodes side by side. One that begins amid a logged stretch has watched it so far.

        Args:
            origins: Each episode's start, and `rows` each start's row in the log, if it has one.
        """
        if not self._needs_copies:
            return lambda states: self.actor(states, None)
        is_amid = rows is not None and not np.isin(rows, self.data.initial_rows).all()
        watched = self._watched(rows) if rows is not None and is_amid and self.remembers else {}
        askers = []
        for index, origin in enumerate(origins):
            if (earlier := watched.get(origin)) is None:
                askers.append(self._fresh(index))
            else:
                askers.append(asker := Asker(_twin(earlier), self.data.spaces))
                asker.has_begun = True
                asker.policy.seed(seeds.derive(self.seed + index, seeds.Stream.POLICY))

        def play(states: np.ndarray) -> np.ndarray:
            actions = [ask(state, None) for ask, state in zip(askers, states, strict=True)]
            return action_rows(self.data.action_space(), actions, True)

        return play

    def _watched(self, rows: np.ndarray) -> dict[int, AbstractPolicy]:
        """For each start amid a stretch, a copy that has been shown the rows before it."""
        places, found = {int(row): place for place, row in enumerate(rows)}, {}
        for row, asker in self._along_the_log():
            if row in places and asker.has_begun:
                found[places[row]] = _twin(asker.policy)
            asker(self.data.observations[row], None)
        return found

    def _along_the_log(self) -> Iterator[tuple[int, Asker]]:
        begins = np.append(True, (self.data.terminated | self.data.truncated)[:-1])
        for row in range(len(self.data)):
            if begins[row]:
                asker = self._fresh(row)
            yield row, asker

    def shadowing(self) -> np.ndarray:
        """Its action after each row, having watched the log up to there."""
        data, actions = self.data, self.data.actions.copy()
        for row, asker in self._along_the_log():
            if not asker.has_begun:
                asker(trees.take(data.observations, row), trees.take(data.masks, row))
            if not data.terminated[row]:
                moment = trees.take(data.next_observations, row), trees.take(data.next_masks, row)
                actions[row] = action_rows(data.action_space(), asker(*moment), False)[0]
        return actions


def _same(a: Any, b: Any) -> bool:
    return bool(np.array_equal(a, b))


def _twin(policy: AbstractPolicy) -> AbstractPolicy:
    """A copy with a memory of its own, also where that lies in a function's closure or globals."""
    if not isinstance(policy, FunctionPolicy):
        return policy.for_evaluation(greedy=True)
    (function,) = twins_with_variables(policy.plan, 1, shares=lambda v: isinstance(v, _SHARED))
    return FunctionPolicy(function)

"""Asking any policy for its actions in logged states, or in many episodes side by side."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.copying import twin_of, twins_with_variables
from rlcore.core.policy import AbstractPolicy, AgentLike, FunctionPolicy, as_policy
from rlcore.data.framing import framed_input
from rlcore.data.signature import action_rows
from rlcore.envs import AbstractEnv, spaces
from rlcore.envs.base import ExperienceSource, NoSuchAttributeError
from rlcore.envs.queries import require_legal
from rlcore.offline.base import Part
from rlcore.offline.logged_policy import LoggedPolicy
from rlcore.policies import Agent, Dataset, LearnedPolicy, Spaces
from rlcore.policies.controller import Controller
from rlcore.policies.fitting import require_same_columns, require_same_limits
from rlcore.policies.picking import Picker

Actor = Callable[[object, np.ndarray | None], np.ndarray]
"""From a batch of raw states and their masks to raw actions."""

_ROWS_AT_ONCE = 4_096
_PROBED_ROWS, _PROBES = 240, 24
_SHARED = Agent, ExperienceSource, np.random.Generator, np.random.RandomState
Playing = Callable[[np.ndarray], np.ndarray]
"""A policy for episodes that are played side by side, from their states to their actions."""


class _LoggedState(AbstractEnv):
    """One state, shown to a policy as if it were an env."""

    def __init__(self, signature: Spaces) -> None:
        self._spaces = signature
        self._observation: Any = None
        self._mask: Any = None

    def state(self) -> Any:
        return self._observation

    def state_space(self) -> spaces.AnySpace:
        return self._spaces.state

    def action_space(self) -> spaces.AnySpace:
        return self._spaces.action

    def is_terminated(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        raise NoSuchAttributeError(
            f"The policy read env.{name}, but offline it sees only state(), the spaces and the "
            "legal actions."
        )

    def __getitem__(self, index: object) -> NoReturn:
        raise UsageTypeError("A policy is given an env, and not its state. Read env.state().")

    def __repr__(self) -> str:
        return "the dataset"


class _MaskedState(_LoggedState):
    def legal_action_space_mask(self) -> Any:
        return self._mask


class Asker:
    """Asks a policy about one state after another, as in one episode."""

    def __init__(self, policy: AbstractPolicy, signature: Spaces, has_begun: bool = False) -> None:
        self.policy, self.has_begun = policy, has_begun
        self._plain, self._masked = _LoggedState(signature), _MaskedState(signature)
        self._states, self._actions = signature.state, signature.action

    def __call__(self, state: object, mask: np.ndarray | None) -> object:
        env = self._plain if mask is None else self._masked
        is_ready = type(state) is np.ndarray and state.dtype == self._states.dtype and state.ndim
        env._observation = state.copy() if is_ready else spaces.conform(self._states, state)  # type: ignore[attr-defined]
        env._mask = mask
        if not self.has_begun:
            self.policy.pre_episode(env)
            self.has_begun = True
        action = self.policy.plan(env)
        if type(self._actions) is Box:
            return _as_box_action(self._actions, action)
        require_legal(env, action)
        return action


def _takes_batches(policy: AbstractPolicy) -> bool:
    """Whether its actions come from `choose`. One that overrides more is asked through that."""
    core = policy.policy if isinstance(policy, Agent) else policy
    if not isinstance(core, LearnedPolicy):
        return False
    used = {type(core).plan, type(policy).plan, type(core).observe}
    stock = (LearnedPolicy, LoggedPolicy)
    return used <= {Agent.plan, *(cls.plan for cls in stock), *(cls.observe for cls in stock)}


def actor_of(policy: AgentLike, dataset: Dataset, seed: int, greedy: bool = True) -> Actor:
    """A function through which `policy` acts as in an evaluation, which leaves it unchanged."""
    acting: Any = as_policy(as_policy(policy).for_evaluation(greedy=greedy))
    acting.seed(seed)
    core = acting.policy if isinstance(acting, Agent) else acting
    signature, dtype = dataset.spaces, dataset.spaces.action_dtype
    if isinstance(core, LearnedPolicy):
        require_same_limits(core, dataset)
        require_same_shapes(core.spaces, signature)
        require_same_columns(core, dataset)
        if isinstance(acting, Part):
            acting.plan(None)
    if _takes_batches(acting):
        steps = getattr(core.learner, "steps", 0)
        pick = Picker(core.explorer, core.spaces, None if greedy else core.rng, steps)

        def in_batches(states: object, masks: np.ndarray | None) -> np.ndarray:
            encoded = []
            for start in range(0, len(next(trees.leaves(states))), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                rows = framed_input(core, trees.tree_map(np.array, trees.take(states, part)))
                encoded.append(core.choose(rows, trees.take(masks, part), pick))
            return np.asarray(core.spaces.decode(np.concatenate(encoded)), dtype)

        return in_batches

    def row_by_row(states: object, masks: np.ndarray | None) -> np.ndarray:
        asker, actions = Asker(acting, signature), []
        for row in range(len(next(trees.leaves(states)))):
            asker.has_begun = False
            actions.append(asker(trees.take(states, row), trees.take(masks, row)))
        return action_rows(signature.action, actions, True)

    return row_by_row


def require_same_shapes(own: Spaces, logged: Spaces) -> None:
    """Refuse other spaces. Bounds may differ, since a dataset's are often just its range."""
    boxes = isinstance(own.action, Box) and isinstance(logged.action, Box)
    same_shape = boxes and own.action.shape == logged.action.shape
    own.require_fit(Spaces(logged.state, own.action) if same_shape else logged, "the dataset")


def _as_box_action(space: Box, action: object) -> np.ndarray:
    try:
        array = np.array(action, float).reshape(space.shape)
    except (TypeError, ValueError):
        raise UsageTypeError(
            f"The policy returned {action!r}; an action has the shape {space.shape}."
        ) from None
    if not math.isfinite(array.sum()):
        raise UsageError(f"The policy returned {action!r}; an action must be finite.")
    return array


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
        self._is_plain = _takes_batches(self.policy)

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
                twin = Asker(_twin(running.policy), data.spaces, running.has_begun)
                answers: list[Any] = []
                for asker in (twin, self._fresh(0), self._fresh(0)):
                    asker.policy.seed(row)
                    answers.append(asker(*moment))
                if not np.array_equal(answers[1], answers[2]):
                    return False  # It draws from a generator that can't be seeded.
                differs |= not np.array_equal(answers[0], answers[1])
            running(*moment)
        return differs

    def _fresh(self, index: int, earlier: AbstractPolicy | None = None) -> Asker:
        """A seeded copy for one episode. It goes on from the memory of `earlier`, if any."""
        policy = self.policy
        if earlier is not None:
            acting = _twin(earlier)
        elif isinstance(policy, FunctionPolicy):
            acting = _twin(policy)
            if callable(reset := getattr(acting.plan, "reset", None)):
                reset()
        elif (acting := as_policy(policy.for_evaluation(greedy=True))) is policy:
            acting = twin_of(policy) if policy.__dict__.keys() - {"rng"} else policy
        acting.seed(seeds.derive(self.seed + index, seeds.Stream.POLICY))
        return Asker(acting, self.data.spaces, has_begun=earlier is not None)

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
        askers = [self._fresh(index, watched.get(origin)) for index, origin in enumerate(origins)]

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


def _twin(policy: AbstractPolicy) -> AbstractPolicy:
    """A copy with a memory of its own, also where that lies in a function's closure or globals."""
    if not isinstance(policy, FunctionPolicy):
        return policy.for_evaluation(greedy=True)
    (function,) = twins_with_variables(policy.plan, 1, shares=lambda v: isinstance(v, _SHARED))
    return FunctionPolicy(function)

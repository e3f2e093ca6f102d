"""Asking any policy what it would do in a batch of logged states."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.core.policy import AbstractPolicy, AgentLike, as_policy
from rlcore.data.dataset import Dataset
from rlcore.data.framing import framed_input
from rlcore.data.signature import action_rows
from rlcore.envs import AbstractEnv, spaces
from rlcore.envs.base import NoSuchAttributeError
from rlcore.envs.queries import require_legal
from rlcore.offline.base import Part
from rlcore.offline.logged_policy import LoggedPolicy
from rlcore.policies import Agent, LearnedPolicy, Spaces
from rlcore.policies.fitting import require_same_columns, require_same_limits
from rlcore.policies.picking import Picker

Actor = Callable[[object, np.ndarray | None], np.ndarray]
"""From a batch of raw states and their masks to raw actions."""

_ROWS_AT_ONCE = 4_096


class _LoggedState(AbstractEnv):
    """One state, posing as an env."""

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

    def __init__(self, policy: AbstractPolicy, signature: Spaces) -> None:
        self.policy, self.has_begun = policy, False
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


def takes_batches(policy: AbstractPolicy) -> bool:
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
    if takes_batches(acting):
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

"""`Picker`, which applies an explorer to a network's outputs, and the chances of its picks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from gymnasium.spaces import MultiDiscrete

from rlcore._base.checks import UsageError, name_of
from rlcore.core.policy import AbstractPolicy
from rlcore.data.signature import Spaces
from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, has_lanes, has_players, movers_of
from rlcore.policies.explorers import UCB, AbstractExplorer, FromDistribution, Mask, one_hot

P = TypeVar("P", bound=AbstractPolicy)


@dataclasses.dataclass(slots=True)
class Picker:
    """How the actions of one decision are picked. Call it with the outputs and the mask.

    Attributes:
        rng: The generator to explore with, or None to take the best actions.
        step: How many steps the agent has taken, which is what schedules go by.
        env: The env that the actions are for. It is None in `predict`.
    """

    explorer: AbstractExplorer
    spaces: Spaces
    rng: np.random.Generator | None = None
    step: int = 0
    env: Any = None

    def __call__(self, outputs: np.ndarray, mask: Mask) -> Any:
        """The encoded action for each row."""
        explorer, spaces = self.explorer, self.spaces
        # `argmax` stops at the first NaN, and is several times quicker than `isnan(...).any()`.
        if outputs.size and math.isnan(outputs.item(outputs.argmax())):
            self._refuse_nan(outputs, mask)
        if type(explorer) is UCB or spaces.parts:
            require_explorer_for(spaces, explorer)
        exploring = () if self.rng is None else (self.rng, self.step)
        pick: Any = explorer.explore if exploring else explorer.greedy
        if isinstance(spaces.action, MultiDiscrete) and not isinstance(explorer, FromDistribution):
            return np.stack([pick(*part, *exploring) for part in self._parts(outputs, mask)], 1)
        return pick(outputs, mask, *exploring)

    def chances(self, outputs: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The chance that a call has of picking each discrete action, laid out as the mask is."""
        if self.rng is None:
            sizes = masks.choice_sizes(self.spaces.action)  # Any continuous parts come last.
            return one_hot(self(outputs, mask).reshape(len(outputs), -1)[:, : len(sizes)], sizes)
        if is_left_behind(self.explorer, "probabilities", "explore"):
            raise UsageError(
                f"prob needs the chances of {name_of(self.explorer)}.explore. Define `def "
                "probabilities(self, outputs, mask, step)` beside it."
            )
        self._refuse_nan(outputs, mask)
        is_whole = isinstance(self.explorer, FromDistribution)
        parts = [(outputs, mask)] if is_whole else self._parts(outputs, mask)
        return np.hstack([self.explorer.probabilities(*part, self.step) for part in parts])

    def _parts(self, outputs: np.ndarray, mask: Mask) -> list[tuple[np.ndarray, Mask]]:
        scores = masks.split(self.spaces.action, outputs)
        legal = [None] * len(scores) if mask is None else masks.split(self.spaces.action, mask)
        return list(zip(scores, legal, strict=True))

    def _refuse_nan(self, outputs: np.ndarray, mask: Mask) -> None:
        """NaN does no harm in an illegal action's output, or in a lane that is not to act."""
        is_nan = np.isnan(outputs)
        if mask is not None and mask.shape == outputs.shape:
            is_nan &= mask
        if self.env is not None and has_lanes(self.env):
            is_nan = is_nan[self.env.active]
        if is_nan.any():
            raise nan_outputs_error()


def require_explorer_for(spaces: Spaces, explorer: AbstractExplorer) -> None:
    """Refuse an explorer that can't pick these actions."""
    if type(explorer) is UCB and len(spaces.sizes) != 1:
        raise UsageError(f"UCB needs Discrete or listed actions, not {spaces.action}.")
    if spaces.parts and not isinstance(explorer, FromDistribution):
        raise UsageError(
            f"{name_of(explorer)} can't pick the actions {spaces.action}. Keep the explorer "
            "that PPO built, or pass PPO a distribution=."
        )


def nan_outputs_error() -> UsageError:
    """The error for a network that gives NaN."""
    return UsageError(
        "The network gave NaN for a finite observation, so no action can be picked. Look in its "
        "forward pass for a division by zero, such as the mean of an empty set, or for the "
        "logarithm or root of a negative number."
    )


def for_each_mover(prob: Callable[[P, Any], Any]) -> Callable[[P, AbstractEnv], Any]:
    """Let a policy's `prob` take a whole game: it is asked for the view of the player to move.

    If all players move at once, the result is a dict by player. A subclass that overrides `plan`
    but not `prob` is refused, as it may choose other actions.
    """

    @functools.wraps(prob)
    def in_any_env(self: P, env: AbstractEnv) -> Any:
        if has_players(env) and hasattr(env, "current_player"):
            return self.prob(env.view(env.current_player()))
        if has_players(env):
            return {player: self.prob(env.view(player)) for player in movers_of(env)}
        if is_left_behind(self, "prob", "plan"):
            raise UsageError(
                f"{type(self).__name__} has a plan of its own, and prob would give the chances of "
                "the one that it inherits. Define prob too, if only to return super().prob(env)."
            )
        return prob(self, env)

    return in_any_env


def is_left_behind(part: object, method: str, by: str) -> bool:
    """Whether a subclass overrides `by` but not `method`, so that `method` may be out of date."""
    if by in vars(part):
        return method not in vars(part)
    nearest = next(cls for cls in type(part).__mro__ if {method, by} & vars(cls).keys())
    return method not in vars(nearest)

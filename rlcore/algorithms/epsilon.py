"""The settings of epsilon-greedy exploration."""

from __future__ import annotations

import dataclasses

from rlcore.data.following import follow
from rlcore.learning import Settings
from rlcore.policies import EpsilonGreedy, Linear
from rlcore.policies.settings import own_settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonSettings(Settings):
    """Settings for a probability of random actions that falls linearly over training."""

    exploration_initial_eps: float = 1.0
    """The probability of a random action at the start of training."""
    exploration_final_eps: float = 0.05
    """The probability of a random action once `exploration_steps` have passed."""
    exploration_steps: int = 10_000
    """How many steps the probability of a random action takes to fall to its final value."""

    limits = {"exploration_initial_eps": (0, 1), "exploration_final_eps": (0, 1)}
    _for_parts = {"exploration_initial_eps", "exploration_final_eps", "exploration_steps"}

    def explorer(self, random_ties: bool = False) -> EpsilonGreedy:
        """The explorer that these settings describe."""
        explorer = EpsilonGreedy(self.exploration_schedule, random_ties)
        follow(explorer, own_settings(self))
        return explorer

    @property
    def exploration_schedule(self) -> Linear:
        """The share of random actions, as a schedule."""
        ends = self.exploration_initial_eps, self.exploration_final_eps
        return Linear(*ends, self.exploration_steps)

    def _epsilon_at(self, step: int) -> float:
        """`exploration_schedule(step)`, without the cost of building the schedule."""
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        if step >= self.exploration_steps:
            return end
        return start + (end - start) * step / self.exploration_steps

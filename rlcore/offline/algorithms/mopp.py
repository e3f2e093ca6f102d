"""MOPP (Zhan et al. 2022): planning in a learned model, near the logged behaviour."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlcore._base.checks import UsageError
from rlcore._base.limits import LOOK_AHEAD
from rlcore._base.trees import Arrays
from rlcore.algorithms import configured_by
from rlcore.data.memory import require_memory
from rlcore.data.schedules import Rate
from rlcore.offline.algorithms.model_based import (
    ModelBasedAgent,
    ModelBasedLearner,
    ModelBasedSettings,
    shape_of,
)
from rlcore.offline.base import register_agent
from rlcore.policies import Batch, Dataset, GaussianNoise, Spaces
from rlcore.policies.settings import fixed

_ROWS_AT_ONCE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class MOPPSettings(ModelBasedSettings):
    """The settings of `MOPP`. `hidden` and `learning_rate` are the behaviour model's.

    The other parts' rates move in proportion to `learning_rate`. `tau` is not used: for another
    than the values' own, hand over a `BehaviourQ` that has it.
    """

    gamma: float = fixed(0.99)
    learning_rate: Rate = 1e-3
    hidden: tuple[int, ...] = (128, 128)
    horizon: int = fixed(4)
    """How many steps a plan looks ahead, before the behaviour's value takes over."""
    candidates: int = fixed(16)
    """How many plans are tried for each action."""
    action_samples: int = fixed(2)
    """At each step of a plan, the Q function picks the best of this many sampled actions."""
    plan_noise: float = fixed(0.3)
    """The standard deviation of sampled actions around the cloned one, with bounds of -1 and 1."""
    max_disagreement: float = 0.3
    """Plans are pruned where the models differ by more than this share of the data's spread."""
    kappa: float = 2.0
    """How strongly better plans are preferred, for each deviation of the plans' returns."""
    action_noise: Rate = 0.1
    """The standard deviation of the exploration noise online, with action bounds of -1 and 1."""

    limits = dict.fromkeys(["horizon", "candidates", "action_samples"], (1, LOOK_AHEAD))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network is not None:
            raise UsageError("MOPP plans with models of its own. Set hidden, not network.")


def plan_weights(returns: Tensor, doubts: Tensor, limit: float, kappa: float) -> Tensor:
    """Each plan's weight, (rows, plans). Doubtful plans get none, but the surest fifth is kept."""
    kept = doubts <= doubts.quantile(0.2, dim=1, keepdim=True).clamp(min=limit)
    count = kept.sum(1, keepdim=True)
    gains = returns - (returns * kept).sum(1, keepdim=True) / count
    spread = ((gains * kept).square().sum(1, keepdim=True) / count).sqrt()
    return torch.where(kept, kappa * gains / (spread + 1e-12), -torch.inf).softmax(1)


class MOPPLearner(ModelBasedLearner):
    """Trains the dynamics, the behaviour and its values; `outputs` plans with them."""

    settings: MOPPSettings
    _unsaved = ("_offsets",)

    def __init__(self, spaces: Spaces, settings: MOPPSettings) -> None:
        super().__init__(spaces, settings)
        s = settings
        self.add_parts(
            dynamics={"hidden": s.dynamics_hidden, "members": s.dynamics_members},
            behaviour=shape_of("behaviour", s),
            q={"normalize_observations": s.normalize_observations},
        )
        # Drawn once, so that a state always gets the same action; mirrored, so they have no bias.
        shape = s.horizon, s.action_samples, (s.candidates + 1) // 2, spaces.n_actions
        require_memory(32 * math.prod(shape) * _ROWS_AT_ONCE, "Planning", "Lower candidates.")
        half = np.random.default_rng(0).normal(0, s.plan_noise, shape)
        self._offsets = self.tensor(np.concatenate([half, -half], axis=2)[:, :, : s.candidates])

    def prepare(self, batch: Batch) -> Batch:
        return batch  # Each part prepares it in its own way.

    def update(self, batch: Batch) -> dict[str, Any]:
        losses = {}
        for name, part in self.parts.items():
            if name not in self.handed:
                # The parts' own rates keep their proportions to the agent's.
                ratio = part.settings.learning_rate / MOPPSettings.learning_rate
                part.learning_rate = ratio * self.learning_rate
                part.learn(batch)
                losses[f"{name}_loss"] = part.loss
        return losses | {"loss": sum(losses.values())}

    def _idle(self) -> tuple[str, ...]:
        return ("tau",)

    def outputs(self, observations: np.ndarray) -> np.ndarray:
        states = self.parts["dynamics"].states(observations)
        with torch.no_grad():
            actions = torch.cat([self.plan(rows) for rows in states.split(_ROWS_AT_ONCE)])
        return np.asarray(actions.cpu().numpy())

    def estimate_values(self, observations: Arrays) -> np.ndarray:  # type: ignore[override]
        states = self.parts["dynamics"].states(observations)
        with torch.no_grad():
            values = torch.cat([self._planned(rows)[1] for rows in states.split(_ROWS_AT_ONCE)])
        return np.asarray(values.cpu().numpy() / self.reward_scale)

    def plan(self, starts: Tensor) -> Tensor:
        """For each flat state, the weighted mean of the first actions of its candidate plans."""
        return self._planned(starts)[0]

    def _planned(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Those actions, and the same mean of the plans' raw returns."""
        s, rows = self.settings, len(starts)
        dynamics, behaviour = self.model.dynamics.dynamics, self.model.behaviour
        states = starts.repeat_interleave(s.candidates, dim=0)
        returns, doubts, alive = torch.zeros_like(states[:, 0]), [], torch.ones_like(states[:, 0])
        taken = []
        for offsets in self._offsets.repeat(1, 1, rows, 1):
            cloned = behaviour.actor(behaviour.inputs(self._shaped(states)))
            options = (cloned + offsets).clamp(-1, 1)
            values = self._values(states.repeat(len(options), 1), options.flatten(0, 1))[:-1]
            best = values.mean(0).view(len(options), -1).argmax(0)
            taken.append(options[best, torch.arange(len(states), device=self.device)])
            step = dynamics(states, self._actions(states, taken[-1]))
            returns += alive * step.rewards.mean(0)
            doubts.append(alive * step.centre.std(0).amax(1))
            alive = alive * s.gamma * (1 - step.endings.mean(0))
            states = step.states.mean(0)
        returns += alive * self._values(states, taken[-1])[-1]
        doubt = torch.stack(doubts).amax(0).view(rows, -1)
        weights = plan_weights(returns.view(rows, -1), doubt, s.max_disagreement, s.kappa)
        first: Tensor = taken[0].view(rows, s.candidates, -1)
        return (weights[:, :, None] * first).sum(1), (weights * returns.view(rows, -1)).sum(1)

    def _actions(self, states: Tensor, picked: Tensor) -> Tensor:
        """Encoded actions for what the clone and the values take, which may be moves."""
        if (framing := self.framing) is None or not framing.max_change:
            return picked
        actions = framing.moved(self.spaces.action, states.cpu().numpy(), picked.cpu().numpy())
        return self.tensor(self.spaces.encode(actions))

    def _values(self, states: Tensor, actions: Tensor) -> Tensor:
        q = self.parts["q"]
        values: Tensor = q.model.target(q.model.inputs(self._shaped(states)), actions)
        return values * float(q.reward_scale)

    def _shaped(self, states: Tensor) -> Tensor:
        return states.view(-1, *(self.spaces.state.shape or ()))


@register_agent("mopp")
class MOPP(ModelBasedAgent[MOPPLearner]):
    """Plans every action in a learned model, for Box states and bounded Box actions.

    It needs dynamics, a cloned behaviour and that behaviour's values. `fit` trains, side by side,
    those that `use` did not hand over. Its keywords are those of `MOPPSettings`.
    """

    needs = ("d", "b", "q")

    @configured_by(MOPPSettings)
    def __init__(self, spaces: Spaces, settings: MOPPSettings) -> None:
        self.require_spaces(spaces)
        super().__init__(self.build_learner(MOPPLearner), GaussianNoise(settings.action_noise))

    @property
    def learns(self) -> bool:
        return len(self.policy.learner.handed) < len(self.needs)

    def pre_fit(self, dataset: Dataset) -> None:
        if not self.learns:
            raise UsageError("This MOPP was handed all its parts, so it is ready. Skip the fit.")
        super().pre_fit(dataset)

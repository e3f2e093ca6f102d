"""Rainbow (Hessel et al. 2018): DQN with all its options, C51's returns and noisy layers."""

from __future__ import annotations

import dataclasses
import warnings

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from rlcore._base.checks import UsageError
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.dqn import DQNLearner, QSettings
from rlcore.learning import Dueling, Network, fixed, masked
from rlcore.learning.layers import Atoms, Dense
from rlcore.learning.losses import atoms_of, project
from rlcore.learning.noisy import NoisyPolicy, draw_noise, noisily, with_noise
from rlcore.learning.step import required_entry
from rlcore.policies import Batch, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class RainbowSettings(QSettings):
    """The settings of `Rainbow`."""

    n_steps: int = 3
    dueling: bool = True
    prioritized: bool = True
    priority_alpha: float = 0.5
    exploration_initial_eps: float = 0.0
    exploration_final_eps: float = 0.0
    n_atoms: int = fixed(51)
    """How many evenly spaced values make up the distribution of each action's return."""
    v_min: float = fixed(-100.0)
    """The lowest discounted return that the distribution can represent."""
    v_max: float = fixed(100.0)
    """The highest discounted return that the distribution can represent."""
    noisy_std: float = fixed(0.5)
    """The initial size of the noise in the last two layers. With 0, explore by epsilon instead."""

    limits = {"n_atoms": (2, 4_096), "v_min": (-1e30, 1e30), "v_max": (-1e30, 1e30)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.v_min < self.v_max:
            raise UsageError(f"v_min must be below v_max, got {self.v_min} and {self.v_max}.")


class Expectation(nn.Module):
    """An action's Q value, from the logits of the returns in `support`."""

    support: Tensor

    def __init__(self, settings: RainbowSettings) -> None:
        super().__init__()
        support = torch.linspace(settings.v_min, settings.v_max, settings.n_atoms)
        self.register_buffer("support", support)

    def forward(self, logits: Tensor) -> Tensor:
        return (logits.softmax(2) * self.support).sum(2)

    def infer(self, logits: np.ndarray) -> np.ndarray:
        """`forward`, in NumPy."""
        weights = np.exp(logits - logits.max(2, keepdims=True))
        return np.asarray(weights.dot(self.support.numpy()) / weights.sum(2))


class RainbowLearner(DQNLearner):
    """All but the last layer of `model.actor` give logits, (rows, actions, atoms)."""

    settings: RainbowSettings
    _unsaved = ("_has_warned",)
    _has_warned = False

    def build_actor(self) -> Network:
        s = self.settings
        body = self.network((self.spaces.n_actions + s.dueling) * s.n_atoms)
        if s.noisy_std and type(body[-1]) is not Dense:
            raise UsageError(
                "Rainbow adds a noisy last layer, and this network gives the outputs itself. Leave "
                "out its last layer, or pass noisy_std=0."
            )
        body = with_noise(body, s.noisy_std) if s.noisy_std else body
        return Network(body, Atoms(s.n_atoms), *[Dueling()] * s.dueling, Expectation(s))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        noise = self.tensor(draw_noise(self.model.actor, 3, self.rng))
        report = self.step(self.c51_loss, batch, noise, learning_rate=self.learning_rate)
        clipped = required_entry(report, "clipped", self.c51_loss)
        if not (self._has_warned or self.updates % 64) and clipped > 0.3:
            s = self.settings
            message = (
                f"{clipped:.0%} of the returns lie beyond v_min={s.v_min:g} or "
                f"v_max={s.v_max:g}, where Rainbow can't tell them apart. Widen those, or scale "
                "the rewards with reward_transform."
            )
            if (s.v_min, s.v_max) == (RainbowSettings.v_min, RainbowSettings.v_max):
                raise UsageError(message)
            self._has_warned = True  # C51 clips to the range that it is given, which may be meant.
            warnings.warn(message, stacklevel=2)
        return report

    def c51_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The cross-entropy with the best next action's returns, shifted and projected."""
        *online, value = self.model.actor
        target, support = list(self.model.target.network)[:-1], value.support
        with torch.no_grad():
            after = batch.next_observations
            following = noisily(target, after, noise[:1])
            chooser = noisily(online, after, noise[1:2]) if self.settings.double else following
            best = masked(value(chooser), batch.next_masks).argmax(1)
            chances = atoms_of(following, best).softmax(1)
            returns = batch.rewards[:, None] + batch.discounts[:, None] * support
            targets = project(chances, returns, support)
            slack = 0.05 * (support[1] - support[0])
            beyond = (returns < support[0] - slack) | (returns > support[-1] + slack)
        logits = atoms_of(noisily(online, batch.observations, noise[2:]), batch.actions)
        log_chances = logits.log_softmax(1)
        losses = -(targets * log_chances).sum(1)
        loss = (losses if batch.weights is None else batch.weights * losses).mean()
        divergences = losses.detach() + torch.xlogy(targets, targets).sum(1)
        values = (log_chances.detach().exp() * support).sum(1)
        clipped = (chances * beyond).sum(1).mean()
        return loss, {"q": values, "clipped": clipped, "errors": divergences}


class Rainbow(Algorithm[LearnedPolicy[RainbowLearner]]):
    """Rainbow, for Discrete actions. Its keywords are those of `RainbowSettings`.

    It takes DQN's options, and explores through its noisy layers. `prob` gives the action that its
    next draw of noise would choose.
    """

    @configured_by(RainbowSettings)
    def __init__(self, spaces: Spaces, settings: RainbowSettings) -> None:
        self.require_actions(Discrete)
        trajectory = settings.trajectory(spaces)
        kind = NoisyPolicy if settings.noisy_std else LearnedPolicy
        super().__init__(kind(self.build_learner(RainbowLearner), settings.explorer()), trajectory)

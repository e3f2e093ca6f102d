"""VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018): a team's value, from its players'."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional

from rlcore._base import trees
from rlcore._persist.names import stored
from rlcore.algorithms.base import configured_by
from rlcore.algorithms.dqn import QSettings
from rlcore.algorithms.joint import JointAgent, joint_spaces
from rlcore.algorithms.team import TeamPolicy, as_players, own_part, team_actor
from rlcore.learning import Dueling, Learner, Network, Target, encoder, fixed, mlp
from rlcore.learning.learner import estimate
from rlcore.learning.losses import best_value, td_target, value_of
from rlcore.policies import Batch, LearnedPolicy, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class VDNSettings(QSettings):
    """The settings of `VDN`. A step is one of the whole team."""

    hidden: tuple[int, ...] = (64, 64)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QMIXSettings(VDNSettings):
    """The settings of `QMIX`."""

    mixing_width: int = fixed(32)
    """How many units the mixing network's hidden layer has."""

    limits = {"mixing_width": (1, 4_096)}


class Sum(nn.Module):
    """VDN's team value."""

    def forward(self, values: Tensor, state: object) -> Tensor:
        return values.sum(dim=1)


class Mixer(nn.Module):
    """QMIX's team value, which rises with each player's: the state gives weights of at least 0."""

    def __init__(self, spaces: Spaces, settings: QMIXSettings) -> None:
        super().__init__()
        fields: Any = spaces.state
        self.key = "global" if "global" in fields.spaces else "all"
        self.features, size = encoder(fields[self.key], images=settings.images)
        width, players = settings.mixing_width, len(spaces.players)
        self.sizes = [players * width, width, width]
        self.weights = mlp(size, (2 * width,), sum(self.sizes))
        self.offset = mlp(size, (width,), 1)

    def forward(self, values: Tensor, state: dict[str, Any]) -> Tensor:
        features = self.features(state[self.key])
        first, bias, second = self.weights(features).split(self.sizes, dim=1)
        first = first.abs().reshape(len(values), values.shape[1], -1)
        hidden = functional.elu((values.unsqueeze(2) * first).sum(dim=1) + bias)
        total: Tensor = (hidden * second.abs()).sum(dim=1) + self.offset(features).squeeze(1)
        return total


@stored("step")
class TeamQLearner(Learner):
    """`model.actor` gives a player's values, and `model.mixer` the team's from those."""

    settings: VDNSettings

    def __init__(self, spaces: Spaces, settings: VDNSettings, mixer: nn.Module) -> None:
        super().__init__(spaces, settings)
        q = team_actor(self, spaces.n_actions + settings.dueling, None, None)
        self.model.actor, self.model.mixer = Network(q, Dueling()) if settings.dueling else q, mixer
        self.model.target, self.model.target_mixer = Target(self.model.actor), Target(mixer)
        self.step = self.gradient_step(self.model.actor, mixer)

    def observe(self, batch: Batch) -> None:
        self.steps += len(batch)
        if self.model.inputs.normalizes:
            present = batch.observations["present"].T.ravel().astype(bool)
            seen = as_players(batch.observations)
            self.model.inputs.observe(seen | trees.take(own_part(seen), present))
        if self.steps % self.settings.target_update_interval < len(batch):
            for target in (self.model.target, self.model.target_mixer):
                target.follow(self.settings.tau)

    def prepare(self, batch: Batch) -> Batch:
        """What all players share has a row for each step; the rest, for each player and step."""
        players, ready = len(self.spaces.players), Batch(**vars(batch))
        if batch.discounts is None:
            ready.discounts = np.where(batch.terminated, 0.0, self.settings.gamma)
        ready.actions = batch.actions.T.ravel()
        ready.notes = {"present": batch.observations["present"]}
        ready.notes["next present"] = batch.next_observations["present"]
        ready.observations = as_players(batch.observations)
        ready.next_observations = as_players(batch.next_observations)
        if batch.next_masks is not None:
            ready.next_masks = np.concatenate(np.split(batch.next_masks, players, axis=1))
        ready = ready.map(self.tensor)
        ready.observations = self.model.inputs(ready.observations)
        ready.next_observations = self.model.inputs(ready.next_observations)
        return ready

    def update(self, batch: Batch) -> dict[str, Tensor]:
        return self.step(self.td_loss, batch, learning_rate=self.learning_rate)

    def td_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The squared TD error of the team's value. Its best action is each player's own best."""
        model, now, after = self.model, batch.observations, batch.next_observations
        with torch.no_grad():
            chooser = model.actor(after) if self.settings.double else None
            best = best_value(model.target(after), batch.next_masks, chooser)
            next_values = _mixed(model.target_mixer, best, after, batch.notes["next present"])
            targets = td_target(batch.rewards, batch.discounts, next_values)
        own = value_of(model.actor(now), batch.actions)
        values = _mixed(model.mixer, own, now, batch.notes["present"])
        # DQN's Huber loss has no single minimum where the mixer can't fit the values exactly.
        squares = (values - targets).square()
        loss = (squares if batch.weights is None else batch.weights * squares).mean()
        return loss, {"q": values, "errors": targets - values.detach()}

    def estimate_values(self, observations: Any, legal: Any = None) -> np.ndarray:
        """The team's value, if every player takes its best action. `legal` has each one's mask."""
        rows, players = len(observations["seat"]), len(self.spaces.players)
        present = torch.ones(rows, players, device=self.device)
        everything = np.ones((rows, self.spaces.n_actions), bool)
        each = [everything if mask is None else mask for mask in legal or [None] * players]

        def team_value(seen: Any) -> Tensor:
            best = best_value(self.model.actor(seen), self.tensor(np.concatenate(each)))
            return _mixed(self.model.mixer, best, seen, present)

        return estimate(self, as_players(observations), team_value)


def _mixed(mixer: nn.Module, own: Tensor, seen: Any, present: Tensor) -> Tensor:
    """The team's value from a row for each player and step. One that is absent adds nothing."""
    steps, players = present.shape
    total: Tensor = mixer(own.reshape(players, steps).T * present, seen)
    return total


class _TeamQ(JointAgent[LearnedPolicy[TeamQLearner]]):
    def _assemble(self, spaces: Spaces, settings: VDNSettings, mixer: nn.Module) -> None:
        self.require_actions(Discrete)
        policy = TeamPolicy(self.build_learner(TeamQLearner, mixer), settings.explorer())
        super().__init__(policy, settings.trajectory(joint_spaces(spaces)))


class VDN(_TeamQ):
    """Q-learning for a team that acts at once, whose value is the sum of its players'.

    The players share one network and have the same spaces, with Discrete actions. The team's reward
    is the mean of theirs. Its keywords are those of `VDNSettings`.
    """

    @configured_by(VDNSettings)
    def __init__(self, spaces: Spaces, settings: VDNSettings) -> None:
        self._assemble(spaces, settings, Sum())


class QMIX(_TeamQ):
    """As `VDN`, with a team value that may be any rising function of the players', by the state.

    That state is the game's `global_state()`, or else all players' observations. Its keywords are
    those of `QMIXSettings`.
    """

    @configured_by(QMIXSettings)
    def __init__(self, spaces: Spaces, settings: QMIXSettings) -> None:
        self._assemble(spaces, settings, Mixer(spaces, settings))

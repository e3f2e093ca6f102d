"""MAPPO (Yu et al. 2022): PPO with one actor for all players, and a critic that sees them all."""

from __future__ import annotations

import dataclasses

from torch import nn

from rlcore._base.checks import UsageTypeError
from rlcore.algorithms.base import configured_by
from rlcore.algorithms.joint import TeamAgent
from rlcore.algorithms.ppo import ACTIONS, PPOLearner, PPOSettings
from rlcore.algorithms.team import RememberingTeamPolicy, TeamPolicy, team_actor, team_spaces
from rlcore.data.schedules import Rate
from rlcore.data.signature import SpacesLike
from rlcore.learning import Network, code
from rlcore.policies import LearnedPolicy, Rollout, Spaces


@dataclasses.dataclass(frozen=True, kw_only=True)
class MAPPOSettings(PPOSettings):
    """The settings of `MAPPO`."""

    n_steps: int = 128
    batch_size: int = 512
    learning_rate: Rate = 7e-4
    ent_coef: Rate = 0.01
    normalize_returns: bool = True
    observer: nn.Module | None = code(fixed=True)
    """A differentiable observation function, trained by the players' losses and saved with the
    agent. It maps a dict by player of (rows, n) tensors to another, or a (rows, players, n)
    tensor to another; each player's actor then reads its own entry."""


class MAPPOLearner(PPOLearner):
    """The actor reads a player's own observation and seat; the critic reads everything."""

    settings: MAPPOSettings

    def build_actor(self) -> Network:
        return team_actor(self, self.action_distribution.size, 0.01, self.settings.observer)


class MAPPO(TeamAgent[LearnedPolicy[MAPPOLearner]]):
    """Multi-agent PPO, for players with the same spaces. It takes every seat it is given.

    `predict` and `value` go by dicts of players. Its keywords are those of `MAPPOSettings`.
    """

    @configured_by(MAPPOSettings)
    def __init__(self, spaces: Spaces, settings: MAPPOSettings) -> None:
        self.require_actions(*ACTIONS)
        if settings.observer is not None and not isinstance(settings.observer, nn.Module):
            raise UsageTypeError(
                "observer must be an nn.Module. For a plain function, use ObservationFunctionEnv."
            )
        learner = self.build_learner(MAPPOLearner)
        kind = RememberingTeamPolicy if settings.memory else TeamPolicy
        super().__init__(kind(learner, learner.explorer()), Rollout(settings.n_steps))

    @classmethod
    def spaces_for(cls, env: SpacesLike) -> Spaces:
        return team_spaces(env, "MAPPO", "PPO")

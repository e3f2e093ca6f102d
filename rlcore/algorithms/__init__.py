"""Assembled agents, each built as `Name(env, seed=None, **settings)`."""

from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.central_critic import FillInActions
from rlcore.algorithms.crossq import CrossQ, CrossQLearner, CrossQSettings
from rlcore.algorithms.dqn import DQN, DQNLearner, DQNSettings
from rlcore.algorithms.epsilon import EpsilonSettings
from rlcore.algorithms.mappo import MAPPO, MAPPOLearner, MAPPOSettings
from rlcore.algorithms.ppo import PPO, PPOLearner, PPOSettings
from rlcore.algorithms.pqn import PQN, PQNLearner, PQNSettings
from rlcore.algorithms.qmix import QMIX, VDN, QMIXSettings, TeamQLearner, VDNSettings
from rlcore.algorithms.qrdqn import QRDQN, QRDQNLearner, QRDQNSettings
from rlcore.algorithms.rainbow import Rainbow, RainbowLearner, RainbowSettings
from rlcore.algorithms.replay import ReplaySettings
from rlcore.algorithms.sac import SAC, SACLearner, SACSettings
from rlcore.algorithms.tabular import SARSA, QLearning, TabularSettings
from rlcore.algorithms.td3 import TD3, TD3Learner, TD3Settings
from rlcore.algorithms.tqc import TQC, TQCLearner, TQCSettings
from rlcore.policies import Exponential, Linear, Piecewise

__all__ = [
    "DQN",
    "MAPPO",
    "PPO",
    "PQN",
    "QMIX",
    "QRDQN",
    "SAC",
    "SARSA",
    "TD3",
    "TQC",
    "VDN",
    "Algorithm",
    "CrossQ",
    "CrossQLearner",
    "CrossQSettings",
    "DQNLearner",
    "DQNSettings",
    "EpsilonSettings",
    "Exponential",
    "FillInActions",
    "Linear",
    "MAPPOLearner",
    "MAPPOSettings",
    "PPOLearner",
    "PPOSettings",
    "PQNLearner",
    "PQNSettings",
    "Piecewise",
    "QLearning",
    "QMIXSettings",
    "QRDQNLearner",
    "QRDQNSettings",
    "Rainbow",
    "RainbowLearner",
    "RainbowSettings",
    "ReplaySettings",
    "SACLearner",
    "SACSettings",
    "TD3Learner",
    "TD3Settings",
    "TQCLearner",
    "TQCSettings",
    "TabularSettings",
    "TeamQLearner",
    "VDNSettings",
    "configured_by",
]

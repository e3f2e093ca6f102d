"""Offline algorithms, each built as `Name(dataset, seed=None, **settings)`."""

from rlcore.offline.algorithms.bc import BC, BCLearner, BCSettings
from rlcore.offline.algorithms.cql import CQL, CQLLearner, CQLSettings, DiscreteCQLLearner
from rlcore.offline.algorithms.iql import IQL, IQLLearner, IQLSettings
from rlcore.offline.algorithms.mopo import MOPO, MOPOLearner, MOPOSettings
from rlcore.offline.algorithms.mopp import MOPP, MOPPLearner, MOPPSettings
from rlcore.offline.algorithms.registry import agent_class, agent_names, register_agent
from rlcore.offline.algorithms.td3_bc import TD3BC, TD3BCLearner, TD3BCSettings
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings
from rlcore.offline.values import BehaviourQ

__all__ = [
    "BC",
    "CQL",
    "IQL",
    "MOPO",
    "MOPP",
    "TD3BC",
    "BCLearner",
    "BCSettings",
    "BaseAgent",
    "BehaviourQ",
    "CQLLearner",
    "CQLSettings",
    "DiscreteCQLLearner",
    "IQLLearner",
    "IQLSettings",
    "MOPOLearner",
    "MOPOSettings",
    "MOPPLearner",
    "MOPPSettings",
    "OfflineLearner",
    "OfflineSettings",
    "TD3BCLearner",
    "TD3BCSettings",
    "agent_class",
    "agent_names",
    "register_agent",
]

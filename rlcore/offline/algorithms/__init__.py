"""Offline algorithms, each built as `Name(dataset, seed=None, **settings)`."""

from rlcore.offline.algorithms.bc import BC, BCSettings
from rlcore.offline.algorithms.cql import CQL, CQLSettings
from rlcore.offline.algorithms.iql import IQL, IQLSettings
from rlcore.offline.algorithms.mopo import MOPO, MOPOSettings
from rlcore.offline.algorithms.mopp import MOPP, MOPPSettings
from rlcore.offline.algorithms.registry import agent_class, agent_names, register_agent
from rlcore.offline.algorithms.td3_bc import TD3BC, TD3BCSettings
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings
from rlcore.offline.values import BehaviourQ

__all__ = [
    "BC",
    "CQL",
    "IQL",
    "MOPO",
    "MOPP",
    "TD3BC",
    "BCSettings",
    "BaseAgent",
    "BehaviourQ",
    "CQLSettings",
    "IQLSettings",
    "MOPOSettings",
    "MOPPSettings",
    "OfflineLearner",
    "OfflineSettings",
    "TD3BCSettings",
    "agent_class",
    "agent_names",
    "register_agent",
]

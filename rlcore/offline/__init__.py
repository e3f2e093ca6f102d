"""Offline RL: from logged data to a policy, and to an estimate of its value."""

from rlcore.offline.algorithms.bc import BC, BCLearner, BCSettings
from rlcore.offline.algorithms.cql import CQL, CQLLearner, CQLSettings, DiscreteCQLLearner
from rlcore.offline.algorithms.iql import IQL, IQLLearner, IQLSettings
from rlcore.offline.algorithms.mopo import MOPO, MOPOLearner, MOPOSettings
from rlcore.offline.algorithms.mopp import MOPP, MOPPLearner, MOPPSettings
from rlcore.offline.algorithms.td3_bc import TD3BC, TD3BCLearner, TD3BCSettings
from rlcore.offline.assembly import (
    BenchmarkEvaluator,
    BenchmarkScore,
    Data,
    benchmark_env,
    bm_eval,
    make_agent,
    make_ope,
)
from rlcore.offline.base import (
    BaseAgent,
    OfflineLearner,
    OfflineSettings,
    agent_class,
    agent_names,
    register_agent,
)
from rlcore.offline.config import make_config
from rlcore.offline.config_schema import Config
from rlcore.offline.dynamics import DynamicsSettings
from rlcore.offline.evaluators import FQE, Estimate, ModelBasedOPE
from rlcore.offline.evidence.coverage import FarFromDataWarning
from rlcore.offline.learned_env import LeaEnv, ModelErrors
from rlcore.offline.loaders.app import AppDataLoader
from rlcore.offline.loaders.base import BaseBMLoader, BaseDataLoader
from rlcore.offline.loaders.d4rl import D4rlDataLoader
from rlcore.offline.loaders.minari import MinariDataLoader
from rlcore.offline.loaders.sample import write_sample_log
from rlcore.offline.trainer import Trainer
from rlcore.offline.values import BehaviourQ
from rlcore.offline.verdicts.assessing import Verdict, assess
from rlcore.policies import Dataset, fit

__all__ = [
    "BC",
    "CQL",
    "FQE",
    "IQL",
    "MOPO",
    "MOPP",
    "TD3BC",
    "AppDataLoader",
    "BCLearner",
    "BCSettings",
    "BaseAgent",
    "BaseBMLoader",
    "BaseDataLoader",
    "BehaviourQ",
    "BenchmarkEvaluator",
    "BenchmarkScore",
    "CQLLearner",
    "CQLSettings",
    "Config",
    "D4rlDataLoader",
    "Data",
    "Dataset",
    "DiscreteCQLLearner",
    "DynamicsSettings",
    "Estimate",
    "FarFromDataWarning",
    "IQLLearner",
    "IQLSettings",
    "LeaEnv",
    "MOPOLearner",
    "MOPOSettings",
    "MOPPLearner",
    "MOPPSettings",
    "MinariDataLoader",
    "ModelBasedOPE",
    "ModelErrors",
    "OfflineLearner",
    "OfflineSettings",
    "TD3BCLearner",
    "TD3BCSettings",
    "Trainer",
    "Verdict",
    "agent_class",
    "agent_names",
    "assess",
    "benchmark_env",
    "bm_eval",
    "fit",
    "make_agent",
    "make_config",
    "make_ope",
    "register_agent",
    "write_sample_log",
]

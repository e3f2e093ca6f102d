"""Offline RL: from logged data to a policy, and to an estimate of its value."""

from rlcore.offline.algorithms import (
    BC,
    CQL,
    IQL,
    MOPO,
    MOPP,
    TD3BC,
    BaseAgent,
    BCSettings,
    BehaviourQ,
    CQLSettings,
    IQLSettings,
    MOPOSettings,
    MOPPSettings,
    OfflineLearner,
    OfflineSettings,
    TD3BCSettings,
    agent_class,
    agent_names,
    register_agent,
)
from rlcore.offline.assembly import (
    BenchmarkEvaluator,
    BenchmarkScore,
    Data,
    benchmark_env,
    bm_eval,
    make_agent,
    make_ope,
)
from rlcore.offline.config import make_config
from rlcore.offline.config_schema import Config
from rlcore.offline.dynamics import DynamicsSettings
from rlcore.offline.evaluators import FQE, Estimate, FarFromDataWarning, ModelBasedOPE
from rlcore.offline.learned_env import LeaEnv, ModelErrors
from rlcore.offline.loaders import (
    AppDataLoader,
    BaseBMLoader,
    BaseDataLoader,
    D4rlDataLoader,
    MinariDataLoader,
    write_sample_log,
)
from rlcore.offline.trainer import Trainer
from rlcore.offline.verdicts.assessing import assess
from rlcore.offline.verdicts.verdict import Verdict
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
    "BCSettings",
    "BaseAgent",
    "BaseBMLoader",
    "BaseDataLoader",
    "BehaviourQ",
    "BenchmarkEvaluator",
    "BenchmarkScore",
    "CQLSettings",
    "Config",
    "D4rlDataLoader",
    "Data",
    "Dataset",
    "DynamicsSettings",
    "Estimate",
    "FarFromDataWarning",
    "IQLSettings",
    "LeaEnv",
    "MOPOSettings",
    "MOPPSettings",
    "MinariDataLoader",
    "ModelBasedOPE",
    "ModelErrors",
    "OfflineLearner",
    "OfflineSettings",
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

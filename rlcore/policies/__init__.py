"""Policies, explorers, `Agent`, and the stores of experience that it learns from."""

from rlcore.policies.agent import Agent
from rlcore.policies.batch import Batch
from rlcore.policies.buffer import ReplayBuffer
from rlcore.policies.dataset import Dataset
from rlcore.policies.explorers import (
    AbstractExplorer,
    EpsilonGreedy,
    Gaussian,
    GaussianNoise,
    Greedy,
    Softmax,
)
from rlcore.policies.fitting import fit
from rlcore.policies.learned import LearnedPolicy
from rlcore.policies.random_policy import RandomPolicy
from rlcore.policies.samplers import PrioritizedSampler, UniformSampler
from rlcore.policies.schedules import Linear
from rlcore.policies.signature import Spaces
from rlcore.policies.trajectories import AbstractTrajectory, OneStep, Rollout, Trajectory

__all__ = [
    "AbstractExplorer",
    "AbstractTrajectory",
    "Agent",
    "Batch",
    "Dataset",
    "EpsilonGreedy",
    "Gaussian",
    "GaussianNoise",
    "Greedy",
    "LearnedPolicy",
    "Linear",
    "OneStep",
    "PrioritizedSampler",
    "RandomPolicy",
    "ReplayBuffer",
    "Rollout",
    "Softmax",
    "Spaces",
    "Trajectory",
    "UniformSampler",
    "fit",
]

"""Learners and their parts: networks, distributions, losses and the one gradient step."""

from rlcore._programs import changing
from rlcore.learning.distributions import (
    Distribution,
    categorical,
    gaussian,
    masked,
    squashed_gaussian,
)
from rlcore.learning.inputs import Normalizer
from rlcore.learning.layers import Dense, Dueling, Pick, Tanh, WithLogStd
from rlcore.learning.learner import AbstractLearner, Learner
from rlcore.learning.losses import (
    best_value,
    clipped_surrogate,
    explained_variance,
    gae,
    huber_loss,
    quantile_huber_loss,
    td_target,
    value_of,
)
from rlcore.learning.networks import Network, Target, cnn, encoder, mlp
from rlcore.learning.settings import NeuralSettings
from rlcore.learning.step import DivergedError, GradientStep
from rlcore.policies.settings import Settings, code, fixed

__all__ = [
    "AbstractLearner",
    "Dense",
    "Distribution",
    "DivergedError",
    "Dueling",
    "GradientStep",
    "Learner",
    "Network",
    "NeuralSettings",
    "Normalizer",
    "Pick",
    "Settings",
    "Tanh",
    "Target",
    "WithLogStd",
    "best_value",
    "categorical",
    "changing",
    "clipped_surrogate",
    "cnn",
    "code",
    "encoder",
    "explained_variance",
    "fixed",
    "gae",
    "gaussian",
    "huber_loss",
    "masked",
    "mlp",
    "quantile_huber_loss",
    "squashed_gaussian",
    "td_target",
    "value_of",
]

"""The env interface, lanes, adapters to other libraries, the checker, and small envs and games."""

from rlcore.envs.adapters.adapt import as_env, make, to_pettingzoo
from rlcore.envs.adapters.from_open_spiel import OpenSpielEnv
from rlcore.envs.adapters.gymnasium_export import to_gymnasium
from rlcore.envs.base import (
    FULL_ACTION_SET,
    MINIMAL_ACTION_SET,
    SEQUENTIAL,
    SIMULTANEOUS,
    AbstractEnv,
)
from rlcore.envs.chance import CHANCE
from rlcore.envs.checker import EnvCheckError, check_env
from rlcore.envs.examples.games import (
    KuhnPokerEnv,
    RockPaperScissorsEnv,
    TicTacToeEnv,
    TwoStepGameEnv,
)
from rlcore.envs.examples.tasks import (
    BitFlippingEnv,
    MultiArmBanditsEnv,
    RandomWalk1D,
    SchedulingEnv,
)
from rlcore.envs.factories import make_atari, make_vec
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.traits import EnvTraits
from rlcore.envs.vector.arrays import ArrayEnv
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.vector.tensors import TensorEnv

__all__ = [
    "CHANCE",
    "FULL_ACTION_SET",
    "MINIMAL_ACTION_SET",
    "SEQUENTIAL",
    "SIMULTANEOUS",
    "AbstractEnv",
    "ArrayEnv",
    "BitFlippingEnv",
    "EnvCheckError",
    "EnvTraits",
    "IllegalActionError",
    "KuhnPokerEnv",
    "MultiArmBanditsEnv",
    "OpenSpielEnv",
    "RandomWalk1D",
    "RockPaperScissorsEnv",
    "SchedulingEnv",
    "TensorEnv",
    "TicTacToeEnv",
    "TwoStepGameEnv",
    "VectorEnv",
    "as_env",
    "check_env",
    "make",
    "make_atari",
    "make_vec",
    "to_gymnasium",
    "to_pettingzoo",
]

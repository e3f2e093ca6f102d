"""The algorithms that the conformance suite runs over. A new one joins by adding a line."""

import re
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rlcore import AbstractEnv
from rlcore.algorithms import (
    DQN,
    MAPPO,
    PPO,
    PQN,
    QMIX,
    QRDQN,
    SAC,
    SARSA,
    TD3,
    TQC,
    VDN,
    CrossQ,
    QLearning,
    Rainbow,
)
from rlcore.envs import make_vec
from rlcore.wrappers import AbstractEnvWrapper
from tests.probes import CONTINUOUS


def from_the_docs(name):
    """A class from the first example of "Write your own algorithm", exactly as it stands there."""
    page = Path(__file__).parents[2] / "docs" / "own-algorithm.md"
    module = sys.modules["own_algorithm"] = types.ModuleType("own_algorithm")
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], vars(module))
    return getattr(module, name)


class Solo(AbstractEnvWrapper):
    """A probe as a game of one player, for an algorithm that needs players."""

    def __init__(self, env):
        super().__init__(env)
        self._multiplayer = True

    dynamic_style = AbstractEnv.dynamic_style
    active_players = AbstractEnv.active_players

    def players(self):
        return ["solo"]

    def act(self, action):
        self.env.act(action["solo"])


for _name in ("state", "reward", "is_terminated", "is_truncated", "info", "state_space",
              "action_space", "legal_action_space", "legal_action_space_mask"):  # fmt: skip
    setattr(Solo, _name, lambda self, player=None, name=_name: getattr(self.env, name)())


@dataclass
class Entry:
    algorithm: type
    actions: object
    settings: dict = field(default_factory=dict)
    states: str = "box"
    steps: int = 600
    name: str = ""

    @property
    def is_game(self):
        return self.algorithm in (MAPPO, QMIX, VDN)

    def wrap(self, env):
        return Solo(env) if self.is_game else env

    def env(self, probe, lanes=None, **kwargs):
        def one():
            return self.wrap(probe(actions=self.actions, states=self.states, **kwargs))

        return one() if lanes is None else make_vec(one, lanes)

    def agent(self, env, **settings):
        return self.algorithm(env, **self.settings | settings)

    def predict(self, agent, observation, mask=None):
        act = agent.controller() if "memory" in self.settings else agent.predict
        if self.is_game:
            return act({"solo": observation}, {"solo": mask})["solo"]
        return act(observation, mask)

    def value(self, agent, env):
        """The agent's estimate of the env's current state."""
        learner = agent.policy.learner
        observation = agent.policy.observe(env.view("solo") if self.is_game else env)
        if hasattr(learner.model, "mixer") or "memory" in self.settings or self.states == "sets":
            return float(learner.estimate_values(observation)[0])
        if not hasattr(learner.model, "critic") and not hasattr(learner.model, "critics"):
            return float(learner.outputs(observation).max())
        model, as_tensors = (
            learner.model,
            torch.utils._pytree.tree_map(torch.from_numpy, observation),
        )
        with torch.no_grad():
            if hasattr(model, "critic"):
                return float(model.returns.inverse(model.critic(model.inputs(as_tensors))))
            action = learner.tensor(learner.spaces.encode(agent.predict(observation)))
            return float(model.critics(model.inputs(as_tensors), action).mean())


SMALL = {"hidden": (32,), "learning_rate": 1e-2}
REPLAY = SMALL | {"batch_size": 32, "learning_starts": 32, "buffer_size": 500}
EPSILON = {"exploration_steps": 200, "exploration_final_eps": 0.2}
Q = REPLAY | EPSILON | {"train_freq": 2, "target_update_interval": 20}
RAINBOW = Q | {"dueling": True, "prioritized": True, "n_steps": 3, "normalize_observations": True}
ON_POLICY = SMALL | {"n_steps": 32, "batch_size": 32, "n_epochs": 4}
NORMALIZED = ON_POLICY | {"normalize_observations": True, "normalize_returns": True}
TWIN = REPLAY | {"tau": 0.1, "train_freq": 2}
TABLE = EPSILON | {"learning_rate": 0.2}
SHIFTED = Discrete(2, start=-1)
MIXED = Dict(amount=CONTINUOUS, pick=Discrete(2))
RESHAPED = {"share_features": True, "layer_norm": True, "optimizer": "adamw"}
SELECTING = {"select_from": "options", "normalize_observations": ["clues"]}

ENTRIES = [
    Entry(DQN, SHIFTED, Q),
    Entry(DQN, SHIFTED, RAINBOW, name="all-options"),
    Entry(PPO, SHIFTED, ON_POLICY, steps=1000),
    Entry(PPO, MultiDiscrete([2, 2], start=[3, -1]), ON_POLICY, steps=1500, name="multidiscrete"),
    Entry(PPO, CONTINUOUS, NORMALIZED | {"learning_rate": 4e-3}, steps=3000, name="box"),
    Entry(PPO, MultiBinary(2), ON_POLICY | RESHAPED, steps=1500, name="bits-shared"),
    Entry(PPO, MIXED, ON_POLICY | {"learning_rate": 4e-3}, steps=2000, name="mixed"),
    Entry(PPO, SHIFTED, ON_POLICY | {"memory": "lstm"}, steps=1000, name="lstm"),
    Entry(PPO, SHIFTED, ON_POLICY | SELECTING, states="sets", steps=1000, name="select-from"),
    Entry(DQN, SHIFTED, Q | SELECTING, states="sets", name="select-from"),
    Entry(QRDQN, SHIFTED, Q | {"n_quantiles": 5}),
    Entry(Rainbow, SHIFTED, Q | {"n_atoms": 21, "v_min": -10, "v_max": 10}),
    Entry(PQN, SHIFTED, ON_POLICY | EPSILON, steps=1000),
    Entry(SAC, CONTINUOUS, TWIN | {"ent_coef": 0.01}),
    Entry(
        TQC,
        CONTINUOUS,
        TWIN | {"ent_coef": 0.01, "n_quantiles": 8, "top_quantiles_to_drop_per_net": 1},
    ),
    Entry(
        CrossQ,
        CONTINUOUS,
        REPLAY | {"ent_coef": 0.01, "learning_rate": 4e-3, "renorm_warmup_steps": 200},
    ),
    Entry(
        TD3,
        CONTINUOUS,
        TWIN | {"action_noise": 0.4, "learning_starts": 200, "learning_rate": 4e-3},
        steps=1200,
    ),
    Entry(QLearning, SHIFTED, TABLE, states="discrete"),
    Entry(SARSA, SHIFTED, TABLE, states="discrete"),
    Entry(MAPPO, SHIFTED, ON_POLICY, steps=1000),
    Entry(MAPPO, SHIFTED, ON_POLICY | {"memory": "gru"}, steps=1000, name="gru"),
    Entry(VDN, SHIFTED, Q),
    Entry(QMIX, SHIFTED, RAINBOW | {"mixing_width": 8}),
    Entry(from_the_docs("Munchausen"), SHIFTED, REPLAY | EPSILON | {"train_freq": 2, "tau": 0.2}),
]


def label(entry):
    return "-".join(filter(None, [entry.algorithm.__name__, entry.name]))


def is_continuous(entry):
    return isinstance(entry.actions, Box)


def same_state(a, b):
    """Whether two state trees are equal to the last bit."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_state(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_state, a, b))
    return np.array_equal(a, b)


def weights(agent):
    return {name: value.clone() for name, value in agent.policy.learner.model.state_dict().items()}

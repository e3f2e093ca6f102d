"""Tiny agents with every setting given, so that a retuned default changes none of them."""

from unittest import mock

import numpy as np
from gymnasium.spaces import Box

from rlcore import Dataset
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
    VDN,
    Linear,
    QLearning,
    Rainbow,
)
from rlcore.offline import BC, CQL, IQL, MOPO, MOPP, TD3BC, BehaviourQ, LeaEnv

EPSILON = {"exploration_initial_eps": 0.9, "exploration_final_eps": 0.2, "exploration_steps": 50}
TABULAR = {"gamma": 0.9, "learning_rate": 0.3, "initial_value": 0.5, **EPSILON}
NEURAL = {
    **{"gamma": 0.9, "learning_rate": Linear(1e-2, 2e-3, 80), "hidden": (4,), "activation": "tanh"},
    **{"normalize_observations": True, "max_grad_norm": 2.0, "batch_size": 6},
}
REPLAY = {
    **NEURAL,
    **{"buffer_size": 24, "learning_starts": 8, "train_freq": 2, "gradient_steps": 1},
    **{"n_steps": 1, "tau": 0.2},
}
DEEP_Q = {
    **REPLAY,
    **EPSILON,
    **{"target_update_interval": 7, "double": True, "dueling": False, "prioritized": False},
    **{"priority_alpha": 0.6, "priority_beta": Linear(0.4, 1.0, 80)},
}
RAINBOW = {"dueling": True, "prioritized": True, "n_steps": 2, "noisy_std": 0.4}
RAINBOW |= {"n_atoms": 5, "v_min": -12.0, "v_max": 12.0}
ON_POLICY = {
    **NEURAL,
    **{"n_steps": 7, "n_epochs": 2, "gae_lambda": 0.9, "clip_range": 0.1, "ent_coef": 0.01},
    **{"vf_coef": 0.5, "target_kl": None, "normalize_advantage": True, "normalize_returns": True},
    "log_std_init": -0.5,
}
SOFT = {"ent_coef": "auto", "target_entropy": "auto"}
TWIN = {"action_noise": 0.2, "policy_delay": 2, "target_policy_noise": 0.2}
TWIN |= {"target_noise_clip": 0.3}
OFFLINE = {**REPLAY, "normalize_rewards": True, "dataset_share": 0.5}
MODEL_BASED = {**OFFLINE, "dynamics_hidden": (4,), "dynamics_members": 2}
SETTINGS = {
    QLearning: TABULAR,
    SARSA: TABULAR,
    DQN: DEEP_Q,
    QRDQN: DEEP_Q | {"n_quantiles": 3},
    Rainbow: DEEP_Q | RAINBOW,
    VDN: DEEP_Q | {"tau": 1.0},
    QMIX: DEEP_Q | {"mixing_width": 2},
    PQN: NEURAL | EPSILON | {"n_steps": 7, "n_epochs": 2, "q_lambda": 0.6, "layer_norm": True},
    PPO: ON_POLICY,
    MAPPO: ON_POLICY,
    SAC: REPLAY | SOFT,
    TD3: REPLAY | TWIN,
    BC: OFFLINE | {"action_noise": 0.2},
    TD3BC: OFFLINE | TWIN | {"alpha": 2.5},
    IQL: OFFLINE | {"expectile": 0.7, "beta": 3.0, "max_weight": 20.0, "action_noise": 0.2},
    CQL: OFFLINE | SOFT | {"conservative_weight": 1.0, "action_samples": 2, "epsilon": 0.1},
    MOPO: {
        **MODEL_BASED,
        **SOFT,
        **{"penalty": 1.0, "rollout_length": 3, "real_share": 0.3, "dynamics_steps": 12},
    },
    MOPP: {
        **MODEL_BASED,
        **{"horizon": 2, "candidates": 4, "action_samples": 2, "plan_noise": 0.3},
        **{"max_disagreement": 0.3, "kappa": 2.0, "action_noise": 0.2},
    },
    BehaviourQ: OFFLINE | {"members": 2},
    LeaEnv: OFFLINE | {"members": 2, "held_out": 0.1, "max_steps": 9},
}


def tiny(cls, env, **changes):
    # The samples were made with every setting, even those that an offline agent has no use for.
    with mock.patch("rlcore.offline.base._SHARED_BY_ALL", set(SETTINGS[cls])):
        return cls(env, **SETTINGS[cls] | changes)


def tank_log():
    """Six episodes of a noisy operator, who holds a level and a temperature with one valve."""
    rng = np.random.default_rng(0)
    state, rows = rng.uniform([40, 10], [60, 30], (6, 2)), []
    for _ in range(8):
        valve = (50 - state[:, :1] + rng.normal(5, 2, (6, 1))).clip(0, 10)
        after = state + (valve - 5) * [1, -0.5] + rng.normal(0, 0.1, (6, 2))
        rows.append((state, valve, -np.abs(after[:, 0] - 50), after))
        state = after
    columns = (np.stack(column, axis=1) for column in zip(*rows, strict=True))
    return Dataset(
        *(column.reshape(48, *column.shape[2:]) for column in columns),
        terminated=np.arange(48) == 15,
        truncated=(np.arange(48) % 8 == 7) & (np.arange(48) != 15),
        action_space=Box(0, 10, (1,)),
        state_names=["level", "heat"],
        action_names=["valve"],
    )


def lever_log():
    """Discrete actions, of which one is illegal at each step."""
    rng = np.random.default_rng(1)
    states, barred = rng.normal(size=(49, 2)), rng.integers(3, size=49)
    actions, masks = (barred[:-1] + rng.integers(1, 3, 48)) % 3, barred[:, None] != np.arange(3)
    ends = np.arange(48) % 8 == 7
    rewards, never = states[:-1, 0] * actions, np.zeros(48, bool)
    return Dataset(states[:-1], actions, rewards, states[1:], ends, never, masks[:-1], masks[1:])

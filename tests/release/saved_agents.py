"""Agents as the releases saved them, and as a script opens them."""

import numpy as np
import torch

from rlcore import Dataset, StopAfterNSteps, fit, load, run
from rlcore.pipes import PipelinePolicy
from rlcore.policies import Softmax
from rlcore.wrappers import FlattenStateEnv
from tests.release import users_parts as users
from tests.release.facts import learned, plain, settings_of
from tests.release.scenarios import AGENTS, FITS, SCENARIOS, by_hand, fixed_pipeline, short

# By the scenario that builds the agent: what `load` must be given, from a new agent of the script.
LOADED_WITH = {
    "a_learning_pipeline": lambda new: {"into": new},
    "by_hand": lambda new: {"into": new},
    "a_subclass_of_dqn_on_images": lambda new: {"network": users.convolution()},
    "dqn_prioritised_with_every_wrapper": lambda new: {"reward_transform": np.tanh},
    "mappo_with_an_observer": lambda new: {"observer": users.Messages()},
}
NAMES = (
    *LOADED_WITH,
    *AGENTS,
    *(f"fit_{name}" for name in FITS),
    *("a_fixed_pipeline", "a_users_algorithm", "ppo_with_a_central_critic", "ppo_on_lanes"),
    *("q_learning_with_every_hook", "sarsa_with_every_stop", "td3_after_an_earlier_run"),
    *("dqn_with_assigned_settings", "ppo_with_assigned_settings"),
    "q_learning_with_an_assigned_explorer",
)


def build(name, folder):
    if name == "by_hand":
        env = FlattenStateEnv(users.Ring())
        return by_hand(env, Softmax(0.5)), env
    if name == "a_fixed_pipeline":
        env = short("CartPole-v1")
        return fixed_pipeline(env), env
    script = SCENARIOS[name](folder)
    return script.agent, script.env


def train(agent, env, seed, hooks=()):
    (fit if isinstance(env, Dataset) else run)(agent, env, StopAfterNSteps(30), hooks, seed=seed)


def describe(agent):
    if isinstance(agent, PipelinePolicy):
        return plain([agent.steps, agent.pipeline.base.model.weight])
    names = {"class": type(agent).__name__, "explorer": type(agent.policy.explorer).__name__}
    return plain(learned(agent) | names | {"settings": settings_of(agent)})


def write(name, folder):
    """Train an agent and save it. It returns what the agent held."""
    torch.manual_seed(0)
    agent, env = build(name, folder)
    if "assigned" in name:
        script = SCENARIOS[name](folder)
        train(agent := script.agent, env, 0, script.hooks)
    else:
        train(agent, env, seed=0)
    agent.save(folder / "agent.safetensors")
    return {"opened": describe(agent)}


def reopen(name, folder):
    """The saved agent, and the env or dataset that it learned from."""
    torch.manual_seed(1)
    new, env = build(name, folder)
    if isinstance(new, PipelinePolicy):
        new.load(folder / "agent.safetensors")
        return new, env
    options = LOADED_WITH[name](new) if name in LOADED_WITH else {}
    return load(folder / "agent.safetensors", **options), env

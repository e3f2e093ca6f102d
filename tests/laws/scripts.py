"""Builds the agent, env, hooks and conditions that a `Program` names, as its script would."""

import functools

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlcore import (
    Agent,
    MultiAgentPolicy,
    ResetAfterNSteps,
    StopAfterNSteps,
    StopOnMetric,
    pipes,
    wrappers,
)
from rlcore.algorithms import DQN, PPO, TD3, TQC, CrossQ, QLearning
from rlcore.envs import as_env, make_vec
from rlcore.games import League
from rlcore.hooks import DoEveryNSteps, History, MultiAgentHook, RewardsPerEpisode
from rlcore.policies import UCB, Spaces
from tests.laws import parts, values

REPLAY = {"hidden": (4,), "learning_starts": 8, "batch_size": 4, "buffer_size": 20, "train_freq": 4}
ROLLOUT = {"hidden": (4,), "n_steps": 8, "batch_size": 8, "n_epochs": 1}


class Script:
    """One start of a program's script, with every part new."""

    def __init__(self, program, steps):
        self.program, self.holders = program, []
        parts.PLANS.clear()
        for plans in program.plans.values():
            parts.PLANS.update(plans)
        self.common = values.make(parts.PLANS["common"]) if "common" in parts.PLANS else None

        self.env = self.make_env()
        self.policies = [self.make_policy(name) for name in program.policies]
        if len(self.policies) == 2:
            self.agent = MultiAgentPolicy(dict(zip("XO", self.policies, strict=True)))
        elif program.in_league:
            self.agent = League(self.policies[0], every=8, size=2)
        else:
            self.agent = self.policies[0]
        self.rewards, self.history = RewardsPerEpisode(), History(every=6)
        self.hooks = [*map(self.make_hook, program.hooks), self.rewards, self.history]
        self.stop, self.reset = self.make_stop(steps), self.make_reset()

    def outcome(self):
        """All that the run has changed, by name."""
        learners = [one.policy.learner for one in self.policies if isinstance(one, Agent)]
        weights = [w.tolist() for one in learners for w in one.model.state_dict().values()]
        found, log = {"rewards": self.rewards.rewards, "weights": weights}, self.history.columns()
        for step, name, value in zip(log["step"], log["name"], log["value"], strict=True):
            found.setdefault(f"logged {name}", []).append((step, repr(value)))
        for index, (name, part) in enumerate(self.holders):
            held = parts.contents(part) | {"checksum": part.checksum}
            found |= {f"{index} {name}.{attribute}": value for attribute, value in held.items()}
        return found

    def fill(self, name, part):
        """Give a part the values that the program plans for it."""
        parts.give_values(part, self.program.plans[name])
        if "common" in self.program.plans[name]:
            vars(part)["common"] = self.common
        self.holders.append((name, part))
        return part

    def part(self, name, *arguments, **keywords):
        return self.fill(name, getattr(parts, name)(*arguments, **keywords))

    def function(self, name, function):
        """`function`, holding its memory in the way that the program has chosen."""
        return parts.FORMS[self.program.form](function, self.fill(name, parts.Memory()))

    def make_env(self):
        program = self.program
        if program.env == "ArrayMaze":
            env = self.part("ArrayMaze", program.lanes)
        elif program.gymnasium_lanes:
            env = as_env(gymnasium.vector.SyncVectorEnv([self.make_bare_env] * program.lanes))
        elif program.lanes:
            env = make_vec(self.make_lane, program.lanes)
        else:
            env = self.make_lane()
        return functools.reduce(self.wrap, program.round_lanes, env)

    def make_bare_env(self):
        env = self.part(self.program.env)
        return self.part("GymBonus", env) if "GymBonus" in self.program.plans else env

    def make_lane(self):
        options = {"reset_options": {"level": 9}} if self.program.env == "GymMaze" else {}
        env = as_env(self.make_bare_env(), **options)
        if self.program.shows_sets:
            env = wrappers.StateTransformedEnv(env, parts.as_sets, parts.SETS)
        return functools.reduce(self.wrap, self.program.wrappers, env)

    def wrap(self, env, name):
        match name:
            case "MaxTimeoutEnv":
                return wrappers.MaxTimeoutEnv(env, 4)
            case "RepeatActionEnv" | "StackFramesEnv":
                return getattr(wrappers, name)(env, 2)
            case "StateCachedEnv" | "FlattenStateEnv":
                return getattr(wrappers, name)(env)
            case "RewardTransformedEnv":
                return wrappers.RewardTransformedEnv(env, self.function(name, parts.shape_reward))
            case "StateTransformedEnv":
                function = self.function(name, parts.touch_state)
                return wrappers.StateTransformedEnv(env, function, states_of(env))
            case "ActionTransformedEnv":
                order = parts.actions_of(env)
                space = Discrete(len(order))
                return wrappers.ActionTransformedEnv(env, lambda index: order[index - 1], space)
            case "LegalActionsEnv":
                return wrappers.LegalActionsEnv(env, all_but_the_first_legal_action)
        return self.part(name, env)

    def make_policy(self, name):
        env = self.env
        match name:
            case "OwnPolicy" | "OwnRandomPolicy":
                return self.part(name)
            case "policy_function":
                return self.function(name, parts.choose_action)
            case "OwnDQN":
                return self.part(name, env, **REPLAY, **for_sets(env))
            case "PPO":
                return PPO(env, **ROLLOUT, **for_sets(env))
            case "postprocess":
                return PPO(env, postprocess=self.function(name, parts.shape_batch), **ROLLOUT)
            case "reward_transform":
                return quick_agent(
                    env, self.program.seed, reward_transform=self.function(name, parts.shape_reward)
                )
            case "OwnNetwork":
                inputs = gymnasium.spaces.flatdim(states_of(env))
                return DQN(env, network=self.part(name, inputs), **REPLAY)
        agent = quick_agent(env, self.program.seed)
        learner, explorer = agent.policy.learner, agent.policy.explorer
        match name:
            case "UCB":
                agent.policy.explorer = UCB(0.5)
            case "OwnExplorer":
                agent.policy.explorer = self.part(name, 0.3)
            case "OwnLearnedPolicy":
                agent = Agent(self.part(name, learner, explorer), agent.trajectory)
            case "OwnPipe" | "PlainPipelineStep":
                outputs = pipes.SimpleModelRunner(pipes.StepFieldSelector(pipes.AgentBase(learner)))
                head = pipes.AgentHead(pipes.ExplorerSelector(self.part(name, outputs), explorer))
                agent = Agent(pipes.PipelinePolicy(head), agent.trajectory)
        return agent

    def make_hook(self, name):
        if name == "hook_function":
            return DoEveryNSteps(3, self.function(name, parts.note_step))
        hook = self.part(name, self.policies) if name == "Tuner" else self.part(name)
        return MultiAgentHook({"X": hook}) if self.program.by_seat and not hook.batched else hook

    def make_stop(self, steps):
        stop = self.part("OwnStop", steps) if self.program.own_stop else StopAfterNSteps(steps)
        if "LuckLogger" in self.program.hooks:
            return stop | StopOnMetric("luck", above=5.5, window=12)
        return stop

    def make_reset(self):
        match name := self.program.reset:
            case "ResetAfterNSteps":
                return ResetAfterNSteps(3)
            case "OwnReset":
                return self.part(name)
            case "reset_function":
                return self.function(name, parts.ends_episode)
        return None


def states_of(env):
    return parts.for_player(env.state_space, parts.first_player(env))


def quick_agent(env, seed, **settings):
    """A quick one of our agents that takes the env's spaces. The seed picks among several."""
    if isinstance(Spaces.of(env).action, Box):
        return (TD3, TQC, CrossQ)[seed % 3](env, **REPLAY, **settings)
    if isinstance(states_of(env), Discrete | MultiDiscrete):
        return QLearning(env, **settings)
    return DQN(env, **REPLAY, **for_sets(env), **settings)


def for_sets(env):
    """The settings that pick a door, if the env shows sets."""
    if states_of(env) != parts.SETS:
        return {}
    return {"select_from": "doors", "normalize_observations": ["doors"]}


def all_but_the_first_legal_action(env):
    mask = np.array(env.legal_action_space_mask())
    if mask.sum() > 1:
        mask[mask.argmax()] = False
    return mask

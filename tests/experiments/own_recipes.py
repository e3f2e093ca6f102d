"""A user's recipes and envs."""

from __future__ import annotations

import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Discrete

from rlcore import (
    AbstractEnv,
    AbstractHook,
    AbstractPolicy,
    Experiment,
    MultiAgentPolicy,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNSteps,
    current_run,
)
from rlcore.algorithms import Linear, QLearning
from rlcore.envs import RockPaperScissorsEnv
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate


class Guess(AbstractEnv):
    """Pays the action, plus noise, three times."""

    def __init__(self, noise=0.0):
        self.noise = noise

    def reset(self):
        self.time, self.paid = 0, 0.0

    def act(self, action):
        self.time, self.paid = self.time + 1, action + self.noise * self.rng.normal()

    def state(self):
        return self.time

    def reward(self):
        return self.paid

    def is_terminated(self):
        return self.time == 3

    def state_space(self):
        return Discrete(4)

    def action_space(self):
        return Discrete(3)

    def render(self):
        return np.full((8, 8, 3), 60 * self.time, np.uint8)


class Escapes(Guess):
    def state(self):
        return 9


@dataclass
class Config:
    steps: int = 90
    """How long to train: 100% of it."""
    rate: float = 0.5
    noise: float = 1.0
    fail_at: int | None = None
    kill: Literal["nobody", "itself", "its worker"] = "nobody"
    """Whom to kill at step 70, unless the file `killed` says that it has been done."""
    note: str = ""


def learn(config: Config) -> Experiment:
    """Learns to guess."""
    env = Guess(config.noise)

    @DoEveryNSteps().do
    def trouble(t, agent, env):
        if t == config.fail_at:
            raise KeyError("lost")
        if t == 70 and config.kill != "nobody" and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid() if config.kill == "itself" else os.getppid(), signal.SIGKILL)
        # A test holds the run here by making a file, and learns from another that it has come.
        hold = Path(os.environ.get("HOLD", "no-such-file"))
        if t == 50 and hold.exists():
            hold.with_name(f"held-{os.getpid()}").touch()
            while hold.exists():
                time.sleep(0.01)

    hook = trouble + Evaluate(every=30, episodes=2)
    agent = QLearning(env, learning_rate=config.rate)
    return Experiment(agent, env, StopAfterNSteps(config.steps), hook)


class Forgets(AbstractPolicy):
    """Plays 2 for its first 15 steps and 0 afterwards."""

    def __init__(self):
        self.steps = 0

    def plan(self, env):
        return 2 if self.steps < 15 else 0

    def post_act(self, env):
        self.steps += 1

    def save(self, path):
        Path(path).write_text(str(self.steps))

    def load(self, path):
        self.steps = int(Path(path).read_text())


def forgets():
    return Experiment(Forgets(), Guess(), StopAfterNSteps(30), Evaluate(every=10, episodes=1))


def unjudged():
    return Experiment(Forgets(), Guess(), StopAfterNSteps(30))


def scheduled(config: Config):
    agent = QLearning(Guess(), learning_rate=Linear(1, 0.1, config.steps))
    return Experiment(agent, Guess(1.0), StopAfterNSteps(config.steps))


def with_own_checkpoint(config: Config):
    seen = []

    @DoEveryNSteps(10).do
    def note(t, agent, env):
        seen.append(t)
        current_run().log("seen", len(seen))

    hook = note + Checkpoint("elsewhere", also={"seen": seen})
    return Experiment(RandomPolicy(), Guess(), StopAfterNSteps(config.steps), hook)


def draws():
    numbers = [random.random(), np.random.rand(), torch.rand(1).item(), torch.get_num_threads()]  # noqa: NPY002

    @DoEveryNSteps().do
    def log(t, agent, env):
        current_run().log("drawn", numbers[t - 1])

    return Experiment(lambda env: 1, Guess(), StopAfterNSteps(4), log)


def game():
    agent = MultiAgentPolicy(dict.fromkeys(RockPaperScissorsEnv().players(), RandomPolicy()))
    return Experiment(agent, RockPaperScissorsEnv(), StopAfterNSteps(20), Evaluate(every=10))


class Generous(Guess):
    def reward(self):
        return self.paid + 10


def two_judges():
    usual = Evaluate(every=10, episodes=1)
    rich = Evaluate(Generous(), every=10, episodes=1, name="rich", keep_best="unused")
    return Experiment(Forgets(), Guess(), StopAfterNSteps(30), [usual, rich, Evaluate(every=15)])


NAMES = ["=1+1", "'=1", "@a", "a\rb", 'a,"b"\nc', "\tx", "温度"]


def odd_names():
    log = DoEveryNSteps(2, lambda t, *_: [current_run().log(name, t) for name in NAMES])
    return Experiment(RandomPolicy(), Guess(), StopAfterNSteps(4), log)


class Endless(Guess):
    def state(self):
        return self.time % 4

    def is_terminated(self):
        return False


def cut_short(config: Config):
    agent = QLearning(Endless(), learning_rate=config.rate)
    return Experiment(agent, Endless(1.0), StopAfterNSteps(config.steps), None, ResetAfterNSteps(7))


class CountsSparsely(AbstractHook):
    """Holds a value that only pickle can store."""

    def __init__(self):
        self.counts = torch.eye(2).to_sparse()

    def post_act(self, agent, env):
        self.counts = self.counts + torch.eye(2).to_sparse()


def with_a_pickle(config: Config):
    env = Guess(config.noise)
    return Experiment(QLearning(env), env, StopAfterNSteps(config.steps), CountsSparsely())


class Draws(AbstractHook):
    """Holds a generator, which nothing can store."""

    def __init__(self):
        self.draws = (n for n in range(10**6))

    def post_act(self, agent, env):
        next(self.draws)


def with_a_generator(config: Config):
    env = Guess(config.noise)
    return Experiment(QLearning(env), env, StopAfterNSteps(config.steps), Draws())

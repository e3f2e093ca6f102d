"""Experiments for the tests of `Checkpoint`. Run as a script, it is the process that they kill."""

import csv
import hashlib
import os
import random
import signal
import sys
import types
from pathlib import Path

import numpy as np

from rlcore import (
    AbstractHook,
    AbstractStopCondition,
    MultiAgentPolicy,
    PerLane,
    RandomPolicy,
    StopAfterNSteps,
    current_run,
    run,
)
from rlcore.envs import TicTacToeEnv, make
from rlcore.hooks import (
    Checkpoint,
    CSVLog,
    DoEveryNEpisodes,
    Evaluate,
    MultiAgentHook,
    RewardsPerEpisode,
    TotalRewardPerEpisode,
)
from tests.loop_parts import Bandit, Noisy, first_legal


class Crash(Exception):
    pass


class Diary(AbstractHook):
    """A user's hook with state within an episode, which also draws on the global generators."""

    def pre_experiment(self, agent, env):
        self.agent, self.entries = agent, getattr(self, "entries", [])

    def pre_episode(self, agent, env):
        self.digest = b""

    def post_act(self, agent, env):
        assert self.agent is agent
        seen = env.state(), random.random(), np.random.random()  # noqa: NPY002
        self.digest = hashlib.md5(self.digest + repr(seen).encode()).digest()
        self.entries.append(self.digest.hex()[:8])


class Budget(AbstractStopCondition):
    """A user's stop condition, which keeps its limit under a name of its own."""

    def __init__(self, n):
        self.limit = n

    def reset(self):
        self.calls = []

    def __call__(self, agent, env):
        self.calls.append(1)
        return len(self.calls) >= self.limit


class Trap(AbstractHook):
    """Calls `spring()` in the middle of the step that reaches `step`."""

    batched = True

    def __init__(self, step=None, spring=None):
        self.due = lambda: step is not None and current_run().step >= step
        self.spring = spring

    def post_act(self, agent, env):
        if self.due():
            if self.spring is None:
                raise Crash
            self.spring()


def single(env, agent=Bandit):
    def build():
        made = env()
        return types.SimpleNamespace(
            env=made, agent=agent() if isinstance(agent, type) else agent(made), hooks=[], also={}
        )

    return build


def self_play(agent=lambda env: Bandit()):
    def build():
        env, rng, random_player = TicTacToeEnv(), np.random.default_rng(0), RandomPolicy()
        learner, pool = agent(env), []
        fixed = [random_player, first_legal]

        def line_up():
            opponents = [learner, *fixed, *pool]
            other = opponents[rng.integers(len(opponents))]
            return dict(zip(rng.permutation(["X", "O"]).tolist(), (learner, other), strict=True))

        @DoEveryNEpisodes(2).do
        def grow(t, agent, env):
            pool[:] = [*pool[-2:], learner.snapshot()]

        total = TotalRewardPerEpisode()
        by_seat = MultiAgentHook(lambda: {"XO"[rng.integers(2)]: total})
        return types.SimpleNamespace(
            env=env,
            agent=MultiAgentPolicy(line_up),
            learner=learner,
            hooks=[grow, by_seat],
            also={"pool": pool, "rng": rng},
            records=total,
        )

    return build


def weights(agent):
    if hasattr(agent, "weights"):
        return agent.weights.tolist()
    if hasattr(agent, "trajectory"):
        return [value.tolist() for value in agent.policy.learner.model.state_dict().values()]
    return [weights(one) for one in agent] if isinstance(agent, PerLane) else None


def read_log(path):
    with open(path, newline="") as file:
        return [(row["step"], row["name"], row["value"]) for row in csv.DictReader(file)]


def script(build, folder, steps=90, trap=None, every=13, stop=StopAfterNSteps, first=None):
    """One start of a user's script. It returns all that must not depend on being resumed."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    parts, folder = build(), Path(folder)
    learner = getattr(parts, "learner", parts.agent)
    evaluation = Evaluate(
        every=29,
        episodes=1,
        max_episode_steps=12,
        agent=lambda: learner,
        player=next(iter(parts.env.players()), None),
        keep_best=folder / "best" if isinstance(learner, Bandit) else None,
    )
    if isinstance(parts.agent, MultiAgentPolicy):
        evaluation.keep_best = None
    diary, rewards = PerLane(Diary), RewardsPerEpisode()
    log = CSVLog(folder / "metrics.csv", every=7)
    checkpoint = every and Checkpoint(folder / "checkpoints", every, also=parts.also)
    hooks = [checkpoint or None, diary, rewards, log, evaluation, *parts.hooks]
    between = None
    with parts.env as env:
        if first is not None:
            run(parts.agent, env, stop(first), [*hooks, Trap()], seed=1)
            between = weights(learner), repr(rewards.rewards)
        run(parts.agent, env, stop(steps), [*hooks, trap or Trap()], seed=0)
    return {
        "between": between,
        "weights": weights(learner),
        "diary": [lane.entries for lane in diary],
        "rewards": rewards.rewards,
        "records": getattr(parts, "records", rewards).rewards,
        "history": evaluation.history,
        "log": read_log(log.path),
        "kept": evaluation.keep_best and evaluation.best and evaluation.keep_best.read_text(),
    }


def cart_pole():
    return make("CartPole-v1")


def main(folder, how, step):
    """Die in the given way at the given step, or with `how` "none", run to the end."""

    def kill(*args):
        os.kill(os.getpid(), getattr(signal, how if how.startswith("SIG") else "SIGKILL"))

    def kill_in_the_next_save():
        os.fsync = kill  # The new file is written, and has not yet taken its name.

    sys.modules["rlcore.hooks.loggers.buffered"]._FLUSH_SECONDS = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    trap = Trap(int(step), kill_in_the_next_save if how == "saving" else kill)
    print(script(single(Noisy), folder, trap=None if how == "none" else trap))


if __name__ == "__main__":
    main(*sys.argv[1:])

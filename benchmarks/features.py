"""The cost of each feature, beside what its job needs: python -m benchmarks.features [WORD ...].

Each feature is timed on a small input and on one ten times larger, in CPU time, which includes that
of child processes. What the job needs is the same work without the feature, or in plain Python,
NumPy or the library beneath. With words, only the features whose names hold one are timed.
`eval` and `export` read the folder that `rlcore run` writes, and `report` that of `sweep`.
"""

import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import gymnasium
import numpy as np
import polars
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlcore
from rlcore import (
    AbstractEnv,
    AbstractHook,
    Agent,
    RandomPolicy,
    StopAfterNSteps,
    games,
    hooks,
    offline,
    pipes,
    run,
    wrappers,
)
from rlcore.algorithms import DQN, MAPPO, PPO, QMIX
from rlcore.envs import KuhnPokerEnv, TicTacToeEnv, make, make_vec

SECONDS = 0.25
"""A job is repeated, five times at most, until it has taken this long. The quickest turn counts."""
Job = Callable[[int], Callable[[], object]]
"""Prepares the work for an input of some size, and returns what is to be timed."""
_names = (f"file-{number}" for number in itertools.count())


@dataclasses.dataclass
class Feature:
    name: str
    size: int
    unit: str
    job: Job
    need: str
    needed: Job
    needed_times: int = 1


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@functools.cache
def seconds(job, size):
    turns = []
    while len(turns) < 5 and sum(turns) < SECONDS:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            work, start = job(size), cpu_seconds()
            work()
        turns.append(cpu_seconds() - start)
    return min(turns)


def playing(env, hook=lambda: None, agent=lambda env: RandomPolicy(), steps=None):
    """A run whose size is its steps or, if those are given, what the env's function takes."""

    def job(size):
        built = env() if steps is None else env(size)
        return functools.partial(
            run, agent(built), built, StopAfterNSteps(steps or size), hook(), seed=0
        )

    return job


def cartpole():
    return make("CartPole-v1")


def arrays():
    return make_vec("CartPole-v1", 64, arrays=True)


def bare_loop(id):
    def job(steps):
        env, rng = gymnasium.make(id), np.random.default_rng(0)

        def loop():
            _, info = env.reset(seed=0)
            for _ in range(steps):
                legal = info["action_mask"].nonzero()[0] if info else (0, 1)
                *_, ended, cut, info = env.step(legal[rng.integers(len(legal))])
                if ended or cut:
                    _, info = env.reset()

        return loop

    return job


class Counting(AbstractHook):
    total = 0.0

    def post_act(self, agent, env):
        self.total += env.reward()


class Keeping(AbstractHook):
    def __init__(self, records):
        self.records = records


@dataclasses.dataclass
class Record:
    step: int
    value: float


class Mirrored(wrappers.AbstractEnvWrapper):
    """A user's wrapper with its own `act` and its own mask."""

    def act(self, action):
        self.env.act(1 - action)

    def legal_action_space_mask(self):
        return self.env.legal_action_space_mask()[::-1]


class Listed(AbstractEnv):
    """Every other one of its actions is legal."""

    def __init__(self, actions):
        self.actions, self.legal, self.time = actions, actions[::2], 0

    def reset(self):
        self.time = 0

    def act(self, action):
        self.time += 1

    def state(self):
        return 0

    def reward(self):
        return 0.0

    def is_terminated(self):
        return self.time == 10

    def legal_action_space(self):
        return self.legal

    def state_space(self):
        return Discrete(1)

    def action_space(self):
        return self.actions


class Team(AbstractEnv):
    """Players that act at once, and share a reward."""

    def __init__(self, count):
        self.names, self.spaces = list(range(count)), (Box(0, 1, (4,)), Discrete(3))

    def players(self):
        return self.names

    def reset(self):
        self.time, self.seen = 0, self.rng.random((len(self.names), 4), np.float32)

    def act(self, action):
        self.time += 1

    def state(self, player=None):
        return self.seen[player]

    def global_state(self):
        return self.seen[0]

    def reward(self, player=None):
        return 1.0

    def is_terminated(self, player=None):
        return self.time == 20

    def state_space(self, player=None):
        return self.spaces[0]

    def action_space(self, player=None):
        return self.spaces[1]


def stack(wrap):
    return lambda height: functools.reduce(lambda env, _: wrap(env), range(height), cartpole())


def dqn(env):
    return DQN(env, 0, hidden=(64, 64), learning_starts=50)


def pipeline(env):
    agent = dqn(env)
    states = pipes.StepFieldSelector(pipes.AgentBase(agent.policy.learner), "state")
    actions = pipes.EpsilonSelector(pipes.SimpleModelRunner(states), 0.5)
    return Agent(pipes.PipelinePolicy(pipes.AgentHead(actions)), agent.trajectory)


def evaluating(is_nested):
    def job(count):
        env = make("Pendulum-v1", max_episode_steps=10)
        agent = PPO(env, 0)
        if is_nested:
            hook = hooks.Evaluate(every=1, episodes=1)
            return lambda: run(agent, env, StopAfterNSteps(count), hook, seed=0)
        return lambda: rlcore.evaluate(agent, env, count, seed=0)

    return job


def filled(rows):
    agent = DQN(env := arrays(), 0, buffer_size=rows, learning_starts=rows)
    run(agent, env, StopAfterNSteps(rows - 200), seed=0)
    return agent, env


def saving(rows):
    agent, env = filled(rows)
    return lambda: run(agent, env, StopAfterNSteps(1), hooks.Checkpoint(next(_names)), seed=0)


def resuming(rows):
    (agent, env), folder = filled(rows), next(_names)
    run(agent, env, StopAfterNSteps(1), hooks.Checkpoint(folder), seed=0)
    agent = DQN(env := arrays(), 0, buffer_size=rows, learning_starts=rows)
    return lambda: run(agent, env, StopAfterNSteps(1), hooks.Checkpoint(folder), seed=0)


def pickling(value):
    """Twice, since a run saves at its start and at its end."""

    def write():
        for _ in range(2):
            with open(next(_names), "wb") as file:
                pickle.dump(value, file)

    return write


def replay_pickled(rows):
    return pickling(filled(rows)[0].state_dict())


def records(count):
    return [Record(step, step / 2) for step in range(count)]


def saving_records(count):
    both = [Keeping(records(count)), hooks.Checkpoint(next(_names))]
    return functools.partial(run, RandomPolicy(), cartpole(), StopAfterNSteps(1), both, seed=0)


def saving_often(env):
    def job(count):
        built, checkpoint = env(), hooks.Checkpoint(next(_names), every=10)
        return functools.partial(run, PPO(built, 0), built, StopAfterNSteps(10 * count), checkpoint)

    return job


def torch_saves(count):
    state = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))).state_dict()
    return lambda: [torch.save(state, next(_names)) for _ in range(count)]


def repeating(work, *prepare):
    """`work`, as often as the size says, on what the functions in `prepare` have made."""

    def job(count):
        made = [function() for function in prepare]
        return lambda: [work(*made) for _ in range(count)]

    return job


def started(env):
    env.reset()
    return env


def play_out(game):
    game = game.copy()
    while not game.is_done():
        game.act(game.legal_action_space()[0])


def tournament(count):
    players = {"a": RandomPolicy(), "b": RandomPolicy()}
    return lambda: games.tournament(players, TicTacToeEnv(), games=count, seed=0)


def solving(rounds):
    game = KuhnPokerEnv(chance=True)
    return lambda: rlcore.fit(games.CFR(game), game, StopAfterNSteps(rounds))


def ppo(env):
    return PPO(env, 0, n_steps=32, n_epochs=2)


@functools.cache
def log(batches):
    return str(offline.write_sample_log(f"tank-{batches}.csv", batches=batches))


def loaded(batches):
    columns = {"state": ["Temperature", "Ambient", "Set point"], "action": ["Heater"]}
    names = {"reward": "Reward", "episode": "Batch", "time": "Time"}
    return offline.AppDataLoader(log(batches), **columns, **names).load()


def on_log(work):
    return lambda batches: log(batches) and functools.partial(work, batches)


@functools.cache
def recording(steps):
    folder = f"random-{steps}-v0"
    run(RandomPolicy(), arrays(), StopAfterNSteps(steps), hooks.RecordDataset(folder), seed=0)
    return offline.MinariDataLoader(folder)


def fitting(batches):
    agent = offline.BC(data := loaded(batches), hidden=(64, 64))
    return lambda: rlcore.fit(agent, data, StopAfterNSteps(100), seed=0)


def assessing(batches):
    data = loaded(batches)
    return lambda: offline.assess({"steady": lambda env: [50.0]}, data, 0.9, steps=100)


def wide(width):
    return DQN(cartpole(), 0, hidden=(width, 256))


def saving_agent(width):
    agent, path = wide(width), f"{next(_names)}.safetensors"
    return lambda: (agent.save(path), rlcore.load(path))


def saving_weights(width):
    model, path = wide(width).policy.learner.model, next(_names)
    return lambda: (torch.save(model.state_dict(), path), torch.load(path))


def python(code):
    return functools.partial(
        subprocess.run, [sys.executable, "-c", code], check=True, capture_output=True
    )


def command(line):
    """`rlcore LINE`, where {size} is the input's size and {out} a new name."""

    def job(size):
        words = line.format(size=size, out=next(_names)).split()
        return python(f"from rlcore.experiments.cli import main; raise SystemExit(main({words}))")

    return job


@functools.cache
def importing(modules):
    """What a command can't do without. It is the same at any size."""
    job = lambda size: python(f"import {modules}")  # noqa: E731
    return f"`import {modules}`", job


def features():
    """The table's rows. The commands come in an order in which each finds the files it reads."""
    plain, lanes = playing(cartpole), playing(arrays)
    bare = bare_loop("CartPole-v1")
    wrapped = {
        "MaxTimeoutEnv": lambda env: wrappers.MaxTimeoutEnv(env, 100),
        "RewardTransformedEnv": lambda env: wrappers.RewardTransformedEnv(env, np.sign),
        "StateTransformedEnv": lambda env: wrappers.StateTransformedEnv(env, np.tanh),
        "StackFramesEnv": lambda env: wrappers.StackFramesEnv(env, 4),
        "RepeatActionEnv, twice": lambda env: wrappers.RepeatActionEnv(env, 2),
    }
    kinds = {
        "a user's hook": Counting,
        "TotalRewardPerEpisode": hooks.TotalRewardPerEpisode,
        "History": hooks.History,
        "CSVLog": lambda: hooks.CSVLog(f"{next(_names)}.csv"),
        "RecordDataset": lambda: hooks.RecordDataset(f"{next(_names)}-v0"),
    }
    yield Feature("loop", 500, "steps", plain, "Gymnasium's loop", bare)
    separate = playing(lambda: make_vec("CartPole-v1", 8))
    yield Feature("lanes, 8", 500, "steps", separate, "Gymnasium's loop", bare)
    for name, hook in kinds.items():
        yield Feature(f"hook: {name}", 500, "steps", playing(cartpole, hook), "no hook", plain)
    for name in ("TotalRewardPerEpisode", "History"):
        job = playing(arrays, kinds[name])
        yield Feature(f"hook on 64 arrays: {name}", 10_000, "steps", job, "no hook", lanes)
    for name, wrap in wrapped.items():
        job = playing(lambda wrap=wrap: wrap(cartpole()))
        yield Feature(f"wrapper: {name}", 500, "steps", job, "no wrapper", plain)
        job = playing(lambda wrap=wrap: wrap(arrays()))
        yield Feature(f"wrapper on 64 arrays: {name}", 10_000, "steps", job, "no wrapper", lanes)
    flat = playing(lambda height: cartpole(), steps=200)
    for name, wrap in {
        "users' wrappers with act and a mask": Mirrored,
        "LegalActionsEnv": lambda env: wrappers.LegalActionsEnv(env, lambda _: [True, True]),
    }.items():
        job = playing(stack(wrap), steps=200)
        yield Feature(f"wrapper stack: {name}", 2, "layers", job, "no wrapper", flat)

    taxi = next(id for id in gymnasium.registry if id.startswith("Taxi"))
    job = playing(lambda: make(taxi))
    yield Feature("masks: Taxi", 500, "steps", job, "Gymnasium's loop", bare_loop(taxi))
    tuples = playing(lambda n: Listed([(i, i) for i in range(n)]), steps=30)
    integers = playing(lambda n: Listed(list(range(n))), steps=30)
    yield Feature("masks: listed tuples", 1_000, "actions", tuples, "listed integers", integers)

    nested, alone = evaluating(True), evaluating(False)
    yield Feature("nested evaluation", 10, "evaluations", nested, "their episodes", alone)
    job = repeating(lambda env: env.copy(), lambda: started(cartpole()))
    need = repeating(copy.deepcopy, lambda: started(gymnasium.make("CartPole-v1")))
    yield Feature("copying an env", 10, "copies", job, "`deepcopy`", need)
    yield Feature("checkpoint: replay", 20_000, "rows", saving, "pickle", replay_pickled)
    yield Feature("checkpoint: resuming", 20_000, "rows", resuming, "pickle", replay_pickled)
    need = lambda count: pickling(records(count))  # noqa: E731
    yield Feature("checkpoint: a hook's records", 3_000, "records", saving_records, "pickle", need)
    for name, env in {"one env": cartpole, "8 lanes": lambda: make_vec("CartPole-v1", 8)}.items():
        job = saving_often(env)
        yield Feature(f"checkpoint: PPO on {name}", 2, "saves", job, "`torch.save`", torch_saves)
    yield Feature("agent file", 400, "units", saving_agent, "`torch.save` and load", saving_weights)
    job = lambda width: functools.partial(wide(width).export, f"{next(_names)}.onnx")  # noqa: E731
    yield Feature("export", 400, "units", job, "saving the agent", saving_agent)

    play_outs = repeating(play_out, lambda: started(TicTacToeEnv()))
    job = lambda count: functools.partial(games.MCTS(count).plan, started(TicTacToeEnv()))  # noqa: E731
    yield Feature("game: MCTS", 50, "simulations", job, "games played out", play_outs)
    yield Feature("game: tournament", 20, "games", tournament, "games played out", play_outs)
    need = repeating(play_out, lambda: started(KuhnPokerEnv()))
    yield Feature("game: CFR", 50, "rounds", solving, "games played out", need)
    boards = functools.partial(make_vec, TicTacToeEnv, 8)
    job = playing(boards, agent=lambda env: games.League(ppo(env), every=200))
    yield Feature("game: league", 300, "steps", job, "PPO in self-play", playing(boards, agent=ppo))
    idle = playing(Team, steps=60)
    for name, agent in {
        "QMIX": lambda env: QMIX(env, 0, learning_starts=32),
        "MAPPO": lambda env: MAPPO(env, 0, n_steps=32, n_epochs=2),
    }.items():
        job = playing(Team, agent=agent, steps=60)
        yield Feature(f"team: {name}", 3, "players", job, "random actions", idle)
    job, need = playing(cartpole, agent=pipeline), playing(cartpole, agent=dqn)
    yield Feature("pipeline DQN", 150, "steps", job, "`DQN`", need)

    reading = on_log(lambda batches: polars.read_csv(log(batches), try_parse_dates=True))
    yield Feature("loader: CSV", 100, "batches", on_log(loaded), "`polars.read_csv`", reading)
    job = lambda steps: recording(steps).load  # noqa: E731
    yield Feature("loader: Minari", 1_000, "steps", job, "playing them", plain)
    yield Feature("assess, 100 updates", 10, "batches", assessing, "100 updates of BC", fitting)

    light, heavy = importing("gymnasium"), importing("gymnasium, torch")
    script = python("from rlcore import run, envs, hooks")
    yield Feature("start-up: run, envs and hooks", 0, "", lambda _: script, *light)
    learning = python("from rlcore import run, algorithms")
    yield Feature("start-up: algorithms", 0, "", lambda _: learning, *heavy)
    yield Feature("start-up: rlcore --help", 0, "", command("--help"), *light)
    job = command("check CartPole-v1 --steps {size}")
    yield Feature("rlcore check", 300, "steps", job, *light)
    job = command("run ppo-cartpole --steps {size} --test-episodes 1 --out ppo-{size}")
    yield Feature("rlcore run", 500, "steps", job, *heavy)
    yield Feature("rlcore eval", 3, "episodes", command("eval ppo-500 --episodes {size}"), *heavy)
    yield Feature("rlcore export", 0, "", command("export ppo-500 --out {out}.onnx"), *heavy)
    job = command("sweep qlearning-cliffwalking --seeds 1-{size} --steps 200 --out sweep-{size}")
    yield Feature("rlcore sweep", 1, "trials", job, f"{heavy[0]} for each", heavy[1], 10)
    job = command("report sweep-{size} --out {out}.html")
    yield Feature("rlcore report", 1, "runs", job, *importing("matplotlib.pyplot"))
    data = command("data tank-{size}.csv --action Heater --out {out}.png")
    job = lambda batches: log(batches) and data(batches)  # noqa: E731
    yield Feature("rlcore data", 100, "batches", job, *importing("polars, matplotlib.pyplot"))


def row(feature):
    small, large = feature.size, 10 * feature.size
    is_command = feature.need.startswith("`import")
    if not is_command:
        warm_up(feature)
    times = [seconds(feature.job, size) for size in (small, large)]
    needed = feature.needed_times * seconds(feature.needed, 0 if is_command else large)
    size = f"{small:,} {feature.unit}" if small else ""
    figures = *(f"{1e3 * each:,.1f}" for each in times), f"{times[1] / times[0]:.1f}×"
    return size, *figures, feature.need, f"{1e3 * needed:,.1f}", f"{times[1] / needed:.1f}×"


def warm_up(feature):
    """The first use of a feature imports what it needs, which the commands' rows count."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        feature.job(feature.size)()


def main(words):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    print("| Feature | Small input | Small, ms | Large, ms | Growth | The job needs | ms | Ratio |")
    print("|---|---|--:|--:|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for feature in features():
            if any(word in feature.name for word in words or [""]):
                print(f"| {feature.name} | {' | '.join(row(feature))} |", flush=True)
    print(f"\nThe whole pass took {cpu_seconds():.0f} CPU seconds.")


if __name__ == "__main__":
    main(sys.argv[1:])

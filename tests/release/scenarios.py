"""The scripts whose checkpoints the releases wrote. A sample fits only its script as it is."""

import copy
import csv
import dataclasses
import functools
import io
import os
import random
from collections.abc import Callable

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode

from rlcore import (
    Agent,
    Dataset,
    MultiAgentPolicy,
    PerLane,
    PostEpisodeStage,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNEpisodes,
    StopAfterNoImprovement,
    StopAfterNSeconds,
    StopAfterNSteps,
    StopIfAll,
    StopIfAny,
    StopIfEnvTerminated,
    StopOnMetric,
    StopOnReturn,
    StopSignal,
    current_run,
    fit,
    hooks,
    load,
    on,
    pipes,
    policies,
    run,
    wrappers,
)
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
    Exponential,
    FillInActions,
    Linear,
    Piecewise,
    QLearning,
    Rainbow,
)
from rlcore.envs import (
    BitFlippingEnv,
    KuhnPokerEnv,
    RockPaperScissorsEnv,
    TicTacToeEnv,
    TwoStepGameEnv,
    as_env,
    make,
    make_vec,
)
from rlcore.games import CFR, MCTS, League
from rlcore.learning import NeuralSettings
from rlcore.offline import (
    BC,
    CQL,
    IQL,
    MOPO,
    MOPP,
    TD3BC,
    BehaviourQ,
    LeaEnv,
    MinariDataLoader,
    benchmark_env,
    make_config,
)
from tests.release import users_parts as users
from tests.release.agents import EPSILON, OFFLINE, REPLAY, SETTINGS, lever_log, tank_log, tiny
from tests.release.facts import digest, learned, plain, settings_of, weights

SCENARIOS = {}


@dataclasses.dataclass
class Script:
    """A run that is saved at step `cut`, killed just after it, and ends by `stop`."""

    agent: object
    env: object
    hooks: list = dataclasses.field(default_factory=list)
    facts: Callable = dict
    files: Callable = dict  # What can be read only once the run has ended.
    also: dict | None = None
    cut: int = 31
    stop: object = None
    before: Callable | None = None  # An earlier run of the script, given the checkpoint.
    reset: object = None
    learns: bool = True  # If nothing learns, the rest of the run must be the release's too.


class KilledError(Exception):
    pass


def scenario(build):
    SCENARIOS[build.__name__] = build
    return build


def play(name, folder, killed=False):
    """Start a script. It returns its facts at the cut and the end, itself, and where it resumed."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    script, seen = SCENARIOS[name](folder), {}
    agent, env, is_fit = script.agent, script.env, isinstance(script.env, Dataset)
    returns = None if is_fit else hooks.TotalRewardPerEpisode()

    def facts():
        found = {"step": run_of[0].step, "episodes": run_of[0].episodes}
        if isinstance(agent, Agent):
            found |= learned(agent) | {"stored": stored(agent), "settings": settings_of(agent)}
        return plain(found | ({} if is_fit else {"returns": returns.rewards}) | script.facts())

    def watch(*_):
        """A stop condition, because the stop check is the first thing to follow a restore."""
        run_of[:] = [current_run()]
        if run_of[0].step >= script.cut and not seen:
            seen["cut"] = facts() | ({} if is_fit else {"shown": plain(shown(env))})
            seen["cut"]["just ended"] = len(run_of[0].finished)
            seen["state"] = copy.deepcopy(agent.state_dict()) if isinstance(agent, Agent) else None
        if killed and run_of[0].step >= script.cut + 3:
            raise KilledError
        return False

    run_of = []
    checkpoint = hooks.Checkpoint(folder / "checkpoints", script.cut, keep=1, also=script.also)
    if script.before:
        script.before(checkpoint)
    limit = StopAfterNSteps(2 * script.cut - 2) if script.stop is None else script.stop
    stop = StopIfAny(watch, limit)
    every_hook = [checkpoint, *[returns] * (not is_fit), *script.hooks]
    if is_fit:
        fit(agent, env, stop, every_hook, seed=3)
    else:
        with env:
            run(agent, env, stop, every_hook, script.reset, seed=3)
            seen["end"] = {"shown": plain(shown(env))}
    seen["end"] = seen.get("end", {}) | facts() | plain(script.files())
    return seen, script, checkpoint.resumed_from


def shown(env):
    states = [env.state(player) for player in env.players()] or [env.state()]
    return [digest(part) for state in states for part in leaves(state)]


def leaves(state):
    if isinstance(state, dict | tuple):
        parts = [state[key] for key in sorted(state)] if isinstance(state, dict) else state
        return [leaf for part in parts for leaf in leaves(part)]
    return [state]


def stored(agent):
    if not isinstance(agent.trajectory, policies.Trajectory):
        return len(agent.trajectory) if isinstance(agent.trajectory, policies.Rollout) else None
    buffer = agent.trajectory.buffer
    if not len(buffer):
        return None
    rows = buffer[np.arange(len(buffer))]
    columns = rows.observations, rows.actions, rows.rewards, rows.next_observations, rows.terminated
    return [buffer.added, *map(digest, leaves(columns))]


def by_name(rows):
    found = {}
    for name, step, value in rows:
        found.setdefault(name, []).append([int(step), float(value)])
    return {name: sorted(points) for name, points in found.items()}


def logged(path):
    with path.open(newline="") as file:
        return by_name((row["name"], row["step"], row["value"]) for row in csv.DictReader(file))


def short(name, steps=9):
    return make(name, max_episode_steps=steps)


@scenario
def q_learning_with_every_hook(folder):
    return with_every_hook(tiny(QLearning, users.Ring()), folder)


@scenario
def a_fixed_table_with_every_hook(folder):
    """With a learning rate of 0 and a user's explorer, every file can be compared to its end."""
    agent = tiny(QLearning, users.Ring(), learning_rate=0.0, initial_value=0.0)
    agent.policy.explorer = users.InTurn()
    return dataclasses.replace(with_every_hook(agent, folder), learns=False)


def with_every_hook(agent, folder):
    env, calls = users.Ring(), []
    each, lengths, times = hooks.RewardsPerEpisode(), hooks.StepsPerEpisode(), hooks.TimePerStep()
    evaluation = hooks.Evaluate(every=13, episodes=2, keep_best=folder / "best.safetensors")
    every_hook = [
        *(each + lengths, times, evaluation, hooks.Progress(file=io.StringIO())),
        hooks.DoEveryNSteps(7, lambda t, agent, env: calls.append(["steps", t])),
        hooks.DoEveryNEpisodes(3, lambda t, agent, env: calls.append(["episodes", t])),
        hooks.DoOnExit(lambda: calls.append("exit")),
        on(PostEpisodeStage)(lambda agent, env: calls.append(random.randrange(100))),
        hooks.DoEveryNSteps(9, lambda *_: calls.append([np.random.rand(), torch.rand(1)])),  # noqa: NPY002
        hooks.CSVLog(folder / "metrics.csv", every=8),
        hooks.TensorBoard(folder / "board", every=8),
        hooks.RecordVideo(folder / "film.gif", every=2, fps=5),
        hooks.RecordDataset(folder / "ring-v0"),
    ]

    def facts():
        records = each.rewards, lengths.steps, len(times.times), evaluation.history, evaluation.best
        return {"records": records, "calls": calls}

    def files():
        from PIL import Image, ImageSequence
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        board = EventAccumulator(str(folder / "board")).Reload()
        events = ((n, e.step, e.value) for n in board.Tags()["scalars"] for e in board.Scalars(n))
        data = MinariDataLoader(folder / "ring-v0").load()
        with Image.open(folder / "film.gif") as film:
            greys = [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(film)]
        return {
            "log": logged(folder / "metrics.csv"),
            "board": by_name(events),
            "best": learned(load(folder / "best.safetensors")),
            "dataset": [data.observations, data.actions],
            "film": greys,
        }

    return Script(agent, env, every_hook, facts, files, also={"calls": calls})


@scenario
def sarsa_with_every_stop(folder):
    env, evaluation = short("Taxi-v4"), hooks.Evaluate(every=10, episodes=1)
    steps, episodes, on_return = StopAfterNSteps(40), StopAfterNEpisodes(6), StopOnReturn(0, 3)
    flat = StopAfterNoImprovement(lambda: -abs(current_run().step - 20), patience=50)
    never = StopAfterNSeconds(1e6) | StopSignal() | StopIfEnvTerminated() | evaluation.reaches(99)
    stop = StopIfAll(steps, episodes, evaluation.plateau(4)) | flat | on_return | never

    def facts():
        counts = steps.count, episodes.count, on_return.returns, flat.best, flat.misses
        return {"stops": counts, "history": evaluation.history}

    return Script(tiny(SARSA, env), env, [evaluation], facts, stop=stop)


@scenario
def dqn_prioritised_with_every_wrapper(folder):
    env = in_every_wrapper(make("Pendulum-v1"))
    options = {"prioritized": True, "n_steps": 3, "dueling": True, "reward_transform": np.tanh}
    return Script(tiny(DQN, env, **options), env)


def in_every_wrapper(pendulum, repeat=True):
    torques = np.float32([[-2], [-1], [1], [2]])
    env = wrappers.RepeatActionEnv(pendulum, 2) if repeat else pendulum
    env = wrappers.ActionTransformedEnv(env, lambda action: torques[action], Discrete(4))
    env = wrappers.LegalActionsEnv(env, lambda env: np.arange(4) != (env.state()[2] > 0))
    env = wrappers.RewardOverriddenEnv(env, lambda env: env.reward() + float(env.state()[0]))
    env = wrappers.RewardTransformedEnv(env, lambda reward: reward / 10)
    env = wrappers.StateTransformedEnv(env, lambda state: state[1:])
    env = wrappers.FlattenStateEnv(wrappers.StackFramesEnv(wrappers.StateCachedEnv(env), 2))
    return wrappers.MaxTimeoutEnv(env, 9)


@scenario
def a_subclass_of_dqn_on_images(folder):
    env = wrappers.StackFramesEnv(users.Screen(), 2)
    agent = users.CountingDQN(env, **SETTINGS[DQN], network=users.convolution())
    return Script(agent, env, facts=lambda: {"counted": agent.episodes})


@scenario
def ppo_on_lanes(folder):
    env, diaries = make_vec(lambda: short("CartPole-v1"), 2), PerLane(users.Diary)
    evaluation = hooks.Evaluate(short("CartPole-v1", 20), every=24, episodes=1)

    def facts():
        return {"diaries": [diary.facts() for diary in diaries], "history": evaluation.history}

    return Script(tiny(PPO, env), env, [diaries, evaluation], facts, cut=32)


@scenario
def ppo_on_a_gymnasium_vector(folder):
    env = as_env(gymnasium.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=9))
    return Script(tiny(PPO, env), env, cut=32)


@scenario
def dqn_on_a_native_gymnasium_vector(folder):
    env = as_env(gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point", max_episode_steps=50))
    return Script(tiny(DQN, env, n_steps=2), env, cut=32)


@scenario
def sac_in_workers(folder):
    env = make_vec(functools.partial(make, "Pendulum-v1", max_episode_steps=9), 2, processes=True)
    return Script(tiny(SAC, env, n_steps=2), env, cut=32)


@scenario
def td3_after_an_earlier_run(folder):
    env, between = short("Pendulum-v1"), {}
    agent = tiny(TD3, env)

    def before(checkpoint):
        run(agent, env, StopAfterNSteps(12), checkpoint, seed=1)
        between.update(plain(learned(agent)))

    return Script(agent, env, facts=lambda: {"between": between}, before=before)


@scenario
def box2d(folder):
    env = wrappers.MaxTimeoutEnv(make("LunarLander-v3"), 20)
    return Script(RandomPolicy(), env, learns=False)


@scenario
def pettingzoo_in_turns(folder):
    from pettingzoo.classic.tictactoe import tictactoe

    team = MultiAgentPolicy({"player_1": RandomPolicy(), "player_2": RandomPolicy()})
    return Script(team, as_env(tictactoe.env()), learns=False)


@scenario
def mappo_on_pettingzoo(folder):
    from mpe2.simple_spread import simple_spread

    env = as_env(simple_spread.parallel_env(N=2, max_cycles=9))
    return Script(tiny(MAPPO, env), env)


@scenario
def mappo_with_an_observer(folder):
    env = make_vec(TwoStepGameEnv, 2)
    return Script(tiny(MAPPO, env, observer=users.Messages()), env, cut=30)


@scenario
def ppo_with_a_central_critic(folder):
    env = make_vec(TwoStepGameEnv, 2)
    env = wrappers.ObservationFunctionEnv(env, wrappers.central_critic_observer)
    return Script(tiny(PPO, env, postprocess=FillInActions()), env, cut=30)


@scenario
def a_users_observation_function(folder):
    env = wrappers.ObservationFunctionEnv(RockPaperScissorsEnv(), counter := users.Counted())
    return Script(
        RandomPolicy(), env, facts=lambda: {"met": sorted(counter.players)}, cut=7, learns=False
    )


@scenario
def a_fixed_line_up(folder):
    env = KuhnPokerEnv()
    first, second = env.players()
    team = MultiAgentPolicy({first: tiny(SARSA, env), second: tiny(DQN, env)})
    total, lengths = hooks.TotalRewardPerEpisode(), hooks.StepsPerEpisode()
    by_seat = hooks.MultiAgentHook({first: total, second: lengths})

    def facts():
        players = [learned(team[player]) for player in (first, second)]
        return {"players": players, "by seat": [total.rewards, lengths.steps]}

    return Script(team, env, [by_seat], facts, cut=33)


@scenario
def self_play_with_a_pool(folder):
    env, rng, pool, chance = TicTacToeEnv(), np.random.default_rng(0), [], RandomPolicy()
    agent, total = tiny(DQN, env), hooks.TotalRewardPerEpisode()

    def line_up():
        opponents = pool or [chance, users.first_legal]
        pair = agent, opponents[rng.integers(len(opponents))]
        return dict(zip(rng.permutation(["X", "O"]).tolist(), pair, strict=True))

    @hooks.DoEveryNEpisodes(2).do
    def grow(t, *_):
        pool[:] = [*pool[-1:], agent.snapshot()]

    def facts():
        return learned(agent) | {"pool": list(map(learned, pool)), "by seat": total.rewards}

    by_seat = hooks.MultiAgentHook(lambda: {"XO"[rng.integers(2)]: total})
    also = {"pool": pool, "rng": rng}
    return Script(MultiAgentPolicy(line_up), env, [grow, by_seat], facts, also=also, cut=41)


@scenario
def a_line_up_on_lanes(folder):
    env = make_vec(TwoStepGameEnv, 2)
    agent, total = tiny(QLearning, env), hooks.RewardsPerEpisode()
    team = MultiAgentPolicy({0: agent, 1: RandomPolicy()})

    def facts():
        return learned(agent) | {"by seat": total.rewards}

    return Script(team, env, [hooks.MultiAgentHook({1: total})], facts, cut=30)


@scenario
def a_users_parts(folder):
    env, policy = users.CountedTimeout(users.Toll(users.Ring()), 7), users.Bandit()
    diary, own, best, purse = users.Diary(), users.OwnState(), users.BestReturn(), users.Purse(22)
    evaluation = users.CountedEvaluate(every=20, episodes=1, agent=lambda: users.first_legal)

    def facts():
        return {
            "hooks": [diary.facts(), own.text, best.best, evaluation.calls, evaluation.history],
            "others": [policy.values, env.resets, env.env.toll, purse.earned],
        }

    return Script(policy, env, [diary, own, best, evaluation], facts, stop=purse, learns=False)


@scenario
def a_users_algorithm(folder):
    env = users.Ring()
    agent = users.PlainQ(env, **REPLAY, **EPSILON)
    return Script(agent, env, facts=lambda: {"rows": agent.policy.learner.rows_seen})


def by_hand(env, explorer):
    policy = policies.LearnedPolicy(
        users.TorchLearner(env, NeuralSettings(gamma=0.9)), explorer, random_steps=4
    )
    sampler = policies.PrioritizedSampler(4, 2, 0.9, alpha=0.6, beta=0.4)
    return users.CountingAgent(
        policy, policies.Trajectory(policies.ReplayBuffer(env, 16), sampler, 6)
    )


@scenario
def agents_by_hand_with_an_explorer_each(folder):
    def lane():
        return wrappers.FlattenStateEnv(users.Ring())

    explorers = policies.Softmax(Linear(2.0, 0.5, 30)), policies.Greedy(), users.InTurn()
    made = [by_hand(lane(), explorer) for explorer in explorers]

    def facts():
        return {"agents": [[learned(agent), stored(agent), agent.episodes] for agent in made]}

    agents = PerLane(functools.partial(next, iter(made)))
    return Script(agents, make_vec(lane, 3), facts=facts, cut=51)


def pipeline_agent(env):
    dqn = tiny(DQN, env)
    states = pipes.StepFieldSelector(pipes.AgentBase(dqn.policy.learner), "state")
    values = pipes.LegalActionMasker(users.Jitter(pipes.SimpleModelRunner(states)))
    actions = pipes.NumpyConverter(pipes.EpsilonSelector(values, Linear(0.9, 0.1, 50)))
    return Agent(pipes.PipelinePolicy(pipes.AgentHead(actions)), dqn.trajectory)


@scenario
def a_learning_pipeline(folder):
    env = users.Ring()
    agent = pipeline_agent(env)
    return Script(agent, env, facts=lambda: {"steps taken": agent.policy.steps})


def fixed_pipeline(env, select=pipes.ArgMaxer):
    model = torch.nn.Linear(4, 2)
    values = pipes.StepModelFeeder(pipes.AgentBase(model), ["state"])
    return pipes.PipelinePolicy(pipes.AgentHead(select(values)), env=env)


@scenario
def fixed_pipelines(folder):
    env = make_vec(lambda: short("CartPole-v1", 12), 2)
    softly = functools.partial(pipes.ExplorerSelector, explorer=policies.Softmax(1.0))
    made = [fixed_pipeline(env), fixed_pipeline(env, softly)]

    def facts():
        return {"models": [weights(policy.pipeline.base.model) for policy in made]}

    return Script(
        PerLane(functools.partial(next, iter(made))), env, facts=facts, cut=32, learns=False
    )


def trained_dynamics(data):
    env = tiny(LeaEnv, data)
    env.train(5, seed=0)
    return env


def trained_q(data):
    fit(q := tiny(BehaviourQ, data), data, StopAfterNSteps(5), seed=0)
    return q


def fitting(build, log, folder):
    data = log()
    csv_log = hooks.CSVLog(folder / "metrics.csv", every=4)

    def files():
        return {"log": logged(csv_log.path)}

    return Script(build(data), data, [csv_log], files=files, cut=9)


FITS = {
    **{cls.__name__.lower(): (functools.partial(tiny, cls), tank_log) for cls in (BC, TD3BC, IQL)},
    "cql": (functools.partial(tiny, CQL), tank_log),
    "mopo": (functools.partial(tiny, MOPO), tank_log),
    "mopp": (lambda data: tiny(MOPP, data).use(q=trained_q(data)), tank_log),
    "behaviour_q": (functools.partial(tiny, BehaviourQ), tank_log),
    "discrete_cql": (functools.partial(tiny, CQL), lever_log),
    "a_users_agent": (lambda data: users.Cloning(data, **OFFLINE), tank_log),
}
for name, (build, log) in FITS.items():
    SCENARIOS[f"fit_{name}"] = functools.partial(fitting, build, log)


@scenario
def fine_tuning_in_a_learned_env(folder):
    data = tank_log()
    agent = tiny(IQL, data)

    def before(checkpoint):
        fit(agent, data, StopAfterNSteps(5), checkpoint, seed=1)

    return Script(agent, trained_dynamics(data), before=before, cut=20)


def pole():
    return short("CartPole-v1")


def pendulum():
    return short("Pendulum-v1")


def gymnasium_lanes(mode, kind="sync"):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 9}
    return gymnasium.make_vec("Pendulum-v1", 2, kind, **options)


def normalised_by_gymnasium():
    lanes = gymnasium.wrappers.vector.NormalizeObservation(gymnasium_lanes(AutoresetMode.NEXT_STEP))
    return as_env(gymnasium.wrappers.vector.RecordEpisodeStatistics(lanes))


def with_attributes_set(env):
    env.set_attr("gravity", 5.0, lanes=[1])
    return env


def spread():
    from mpe2.simple_spread import simple_spread

    return as_env(simple_spread.parallel_env(N=2, max_cycles=9))


def wrapped_game(env):
    env = wrappers.RewardTransformedEnv(wrappers.FlattenStateEnv(env), lambda reward: reward / 2)
    return wrappers.MaxTimeoutEnv(wrappers.StackFramesEnv(wrappers.StateCachedEnv(env), 2), 7)


def mixed_actions():
    actions = Dict(push=Box(0, 2, (1,)), side=Discrete(2))
    return wrappers.ActionTransformedEnv(
        pendulum(), lambda action: np.float32(action["push"] * (2 * action["side"] - 1)), actions
    )


# Each is played by a random policy, so the episodes after the cut show what the env held unseen.
ENVS = {
    "every_wrapper": lambda: in_every_wrapper(make("Pendulum-v1")),
    "every_wrapper_in_lanes": lambda: make_vec(lambda: in_every_wrapper(make("Pendulum-v1")), 2),
    "every_wrapper_round_lanes": lambda: in_every_wrapper(make_vec("Pendulum-v1", 2)),
    "every_wrapper_round_workers": lambda: in_every_wrapper(
        make_vec("Pendulum-v1", 2, processes=1)
    ),
    "every_wrapper_round_arrays": lambda: in_every_wrapper(make_vec("Pendulum-v1", 2, arrays=True)),
    "every_wrapper_round_gymnasium": lambda: in_every_wrapper(
        as_env(gymnasium_lanes(AutoresetMode.DISABLED)), repeat=False
    ),
    **{
        f"gymnasium_{mode.name.lower()}": lambda mode=mode: as_env(gymnasium_lanes(mode))
        for mode in AutoresetMode
    },
    "gymnasium_native": lambda: as_env(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=9)),
    "gymnasium_vector_wrappers": normalised_by_gymnasium,
    "gymnasium_wrappers": lambda: as_env(
        gymnasium.wrappers.NormalizeReward(gymnasium.make("Pendulum-v1", max_episode_steps=9))
    ),
    "lanes_with_attributes_set": lambda: with_attributes_set(make_vec(pole, 2)),
    "cartpole_arrays": lambda: with_attributes_set(make_vec("CartPole-v1", 2, arrays=True)),
    "acrobot_arrays": lambda: wrappers.MaxTimeoutEnv(make_vec("Acrobot-v1", 2, arrays=True), 9),
    "mountain_car_arrays": lambda: wrappers.MaxTimeoutEnv(
        make_vec("MountainCar-v0", 2, arrays=True), 9
    ),
    "a_users_arrays": lambda: users.StepCost(users.Walks(2)),
    "a_users_wrapper_in_lanes": lambda: make_vec(lambda: users.Toll(users.Ring()), 2),
    "a_simultaneous_game": lambda: wrapped_game(wrappers.RepeatActionEnv(spread(), 2)),
    "simultaneous_lanes": lambda: wrapped_game(make_vec(spread, 2)),
    "an_observation_function_round_lanes": lambda: wrappers.ObservationFunctionEnv(
        make_vec(spread, 2), wrappers.central_critic_observer
    ),
    "a_turn_based_game": lambda: wrapped_game(TicTacToeEnv()),
    "turn_based_lanes": lambda: make_vec(lambda: wrapped_game(TicTacToeEnv()), 2),
    "a_game_of_chance": lambda: make_vec(KuhnPokerEnv, 2),
    "box2d_lanes": lambda: make_vec(lambda: short("LunarLander-v3"), 2),
    "mujoco": lambda: short("Hopper-v5"),
    "mujoco_lanes": lambda: wrappers.StackFramesEnv(make_vec(lambda: short("Hopper-v5"), 2), 2),
}


def played_at_random(make_env, folder):
    each = hooks.RewardsPerEpisode()
    return Script(
        RandomPolicy(), make_env(), [each], lambda: {"rewards": each.rewards}, cut=32, learns=False
    )


for name, make_env in ENVS.items():
    SCENARIOS[f"random_on_{name}"] = functools.partial(played_at_random, make_env)

AGENTS = {
    "qrdqn": (QRDQN, pole, {}),
    "rainbow": (Rainbow, users.Ring, {}),
    "pqn": (PQN, lambda: make_vec(users.Ring, 2), {}),
    "vdn": (VDN, TwoStepGameEnv, {}),
    "qmix": (QMIX, lambda: make_vec(spread, 2), {}),
    "dqn_on_arrays": (DQN, lambda: make_vec("CartPole-v1", 2, arrays=True), {"n_steps": 3}),
    "dqn_on_turn_based_lanes": (DQN, lambda: make_vec(TicTacToeEnv, 2), {}),
    "dqn_with_hindsight": (DQN, lambda: BitFlippingEnv(5), {"hindsight": 4}),
    "dqn_with_rmsprop": (DQN, pole, {"optimizer": "rmsprop", "layer_norm": True}),
    "ppo_with_an_lstm": (PPO, lambda: make_vec(pole, 2), {"memory": "lstm"}),
    "mappo_with_a_gru": (MAPPO, spread, {"memory": "gru"}),
    "ppo_with_mixed_actions": (PPO, mixed_actions, {"share_features": True, "optimizer": "adamw"}),
    "sac": (SAC, pendulum, {"learning_rate": Piecewise([(0, 1e-2), (50, 1e-3)])}),
}


def trained(cls, make_env, changes, folder):
    env = make_env()
    return Script(tiny(cls, env, **changes), env, cut=32)


for name, arguments in AGENTS.items():
    SCENARIOS[name] = functools.partial(trained, *arguments)


def assigning(agent, env, explorer=None, **values):
    """A hook assigns settings early in the run, so a resumed run has them only from its file."""

    def assign(t, *_):
        if t == 12:
            for name, value in values.items():
                setattr(agent, name, value)
            if explorer is not None:
                agent.policy.explorer = explorer

    def facts():
        assigned = {name: getattr(agent, name) for name in values}
        return {"assigned": assigned, "explorer": type(agent.policy.explorer).__name__}

    return Script(agent, env, [hooks.DoEveryNSteps(6, assign)], facts)


@scenario
def dqn_with_assigned_settings(folder):
    agent = tiny(DQN, env := pole(), prioritized=True)
    values = {"gamma": 0.5, "batch_size": 3, "train_freq": 3, "priority_alpha": 0.3, "tau": 0.7}
    return assigning(agent, env, learning_rate=0.004, exploration_final_eps=0.4, **values)


@scenario
def ppo_with_assigned_settings(folder):
    values = {"gamma": 0.5, "clip_range": 0.3, "n_epochs": 1, "ent_coef": Linear(0.1, 0.0, 90)}
    return assigning(
        tiny(PPO, env := pole()), env, learning_rate=Exponential(1e-2, 1e-3, 90), **values
    )


@scenario
def q_learning_with_an_assigned_explorer(folder):
    return assigning(tiny(QLearning, env := users.Ring()), env, policies.UCB(1.5), gamma=0.5)


@scenario
def a_league(folder):
    env = make_vec(TicTacToeEnv, 2)
    league = League(tiny(PPO, env), every=10, size=2)

    def facts():
        pool = [[r.step, r.elo, r.record, learned(r.policy)["weights"]] for r in league.pool]
        return learned(league.agent) | {"elo": league.elo, "pool": pool}

    return Script(league, env, facts=facts, cut=40)


@scenario
def a_search_against_chance(folder):
    team = MultiAgentPolicy({"X": MCTS(4), "O": RandomPolicy()})
    return Script(team, TicTacToeEnv(), learns=False)


@scenario
def a_solved_game(folder):
    fit(cfr := CFR(env := KuhnPokerEnv(chance=True)), env, StopAfterNSteps(3), seed=0)
    return Script(cfr, env, learns=False)


@scenario
def a_history_with_a_reset_condition_on_lanes(folder):
    history, evaluation = hooks.History(every=6), hooks.Evaluate(every=10, episodes=2)
    stop = StopOnMetric("episode/return", above=99, window=3) | StopAfterNEpisodes(12)

    def facts():
        columns = history.columns()
        rows = zip(columns["name"], columns["step"], columns["value"], strict=True)
        return {"history": by_name(rows), "evaluations": evaluation.history}

    script = Script(RandomPolicy(), make_vec(users.Ring, 2), [history, evaluation], facts, cut=32)
    return dataclasses.replace(script, stop=stop, reset=ResetAfterNSteps(6), learns=False)


@scenario
def experiment_trackers(folder):
    """A hook replaces the trackers' random ids early on, so only the file can bring them back."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    store = (folder / "mlruns").as_uri()
    trackers = [hooks.WandB(mode="disabled", every=8), hooks.MLflow(tracking_uri=store, every=8)]

    def rename(t, *_):
        for tracker in trackers if t == 6 else ():
            tracker.load_state_dict(tracker.state_dict() | {"id": "kept"})

    def facts():
        return {"ids": [tracker.state_dict()["id"] for tracker in trackers]}

    every_hook = [*trackers, hooks.DoEveryNSteps(6, rename)]
    return Script(RandomPolicy(), users.Ring(), every_hook, facts, learns=False)


@scenario
def a_benchmark_env(folder):
    env = benchmark_env(make_config({"env.external.env_name": "CartPole-v1"}))
    return Script(RandomPolicy(), env, learns=False)

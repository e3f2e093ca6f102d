"""The jobs, done with rlcore."""

import functools
import math

import numpy as np
from gymnasium.spaces import Box

import rlcore
from benchmarks.speed import work
from benchmarks.speed.work import TURNS, mean_return
from rlcore import StopAfterNSeconds, StopAfterNSteps, run
from rlcore.envs import make, make_atari, make_vec
from rlcore.hooks import DoEveryNSteps, TotalRewardPerEpisode


def in_turns(steps, turn):
    return DoEveryNSteps(steps // TURNS, lambda t, agent, env: turn())


def loop(steps, seed, turn):
    returns, stop = TotalRewardPerEpisode(), StopAfterNSteps(steps) | StopAfterNSeconds(1e6)
    run(lambda env: 0, make("CartPole-v1"), stop, [returns, in_turns(steps, turn)], seed=seed)
    return lambda: np.mean(returns.rewards)


def balancing(env, seed):
    from rlcore.algorithms import DQN

    epsilon = dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), work.EPSILON)
    agent = DQN(env, seed, hidden=(64, 64), learning_starts=10**9, **epsilon)
    work.make_balance(agent.policy.learner.model.actor.parameters())
    return agent


def act(steps, seed, turn):
    env = make("CartPole-v1")
    agent = balancing(env, seed)
    run(agent, env, StopAfterNSteps(steps), in_turns(steps, turn), seed=seed)
    return lambda: mean_return("CartPole-v1", agent.predict, 2)


def evaluate(steps, seed, turn):
    env = make("CartPole-v1")
    agent, returns = balancing(env, seed), []
    for _ in range(TURNS):
        returns += list(rlcore.evaluate(agent, env, steps // TURNS // 500).returns)
        turn()
    return lambda: np.mean(returns)


def ppo(steps, seed, turn, lanes, arrays=False, users_actor=False, **options):
    from torch import manual_seed, nn

    from rlcore.algorithms import PPO, Linear

    if users_actor:
        manual_seed(seed)
        layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
        options["network"] = nn.Sequential(*layers)
    env = make_vec("CartPole-v1", lanes, arrays=arrays)
    agent = PPO(
        env,
        n_steps=32,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=Linear(1e-3, 0, steps),
        clip_range=Linear(0.2, 0, steps),
        **options,
    )
    run(agent, env, StopAfterNSteps(steps), in_turns(steps, turn), seed=seed)
    return lambda: mean_return("CartPole-v1", agent.predict)


def atari(steps, seed, turn):
    from rlcore.algorithms import PPO

    env = make_atari("ALE/Pong-v5", 8, processes=False)
    shape = {"share_features": True, "hidden": (), "reward_transform": np.sign}
    agent = PPO(env, n_steps=16, batch_size=128, n_epochs=4, **shape)
    run(agent, env, StopAfterNSteps(steps), in_turns(steps, turn), seed=seed)
    return lambda: math.nan


def dqn(steps, seed, turn, **options):
    from rlcore.algorithms import DQN

    env = make("CartPole-v1")
    agent = DQN(
        env,
        hidden=(256, 256),
        learning_rate=2.3e-3,
        batch_size=64,
        train_freq=256,
        gradient_steps=128,
        target_update_interval=10,
        exploration_final_eps=0.04,
        exploration_steps=8_000,
        n_steps=1,
        double=False,
        **options,
    )
    run(agent, env, StopAfterNSteps(steps), in_turns(steps, turn), seed=seed)
    return lambda: mean_return("CartPole-v1", agent.predict)


def sac(steps, seed, turn, **options):
    from rlcore.algorithms import SAC

    env = make("Pendulum-v1")
    agent = SAC(env, learning_rate=1e-3, **options)
    run(agent, env, StopAfterNSteps(steps), in_turns(steps, turn), seed=seed)
    return lambda: mean_return("Pendulum-v1", agent.predict)


def offline(name):
    def job(steps, seed, turn, **options):
        import rlcore.offline

        log = work.pendulum_log()
        ends = np.arange(len(log[0])) % 200 == 199
        data = rlcore.Dataset(*log, np.zeros_like(ends), ends, action_space=Box(-2, 2, (1,)))
        settings = {"hidden": (256, 256), "learning_rate": 3e-4, "normalize_rewards": False}
        agent = getattr(rlcore.offline, name)(data, **settings, **options)
        rlcore.fit(agent, data, StopAfterNSteps(steps), in_turns(steps, turn), seed=seed)
        return lambda: mean_return("Pendulum-v1", agent.predict)

    return job


JOBS = {job.__name__: job for job in (loop, act, evaluate, atari, dqn, sac)}
for name, shape in {"ppo": work.PPO, "wide": work.WIDE}.items():
    JOBS[name] = functools.partial(ppo, **shape)
    JOBS[f"{name}_arrays"] = functools.partial(ppo, **shape, arrays=True)
JOBS |= {"td3bc": offline("TD3BC"), "iql": offline("IQL")}

if __name__ == "__main__":
    work.serve(JOBS)

"""The jobs, done with Stable-Baselines3."""

import numpy as np
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.speed import work
from benchmarks.speed.work import TURNS, mean_return


def learn(model, env_id, steps, turn):
    # A callback comes before its step's updates, so a turn ends one step into the next.
    def callback(*_):
        if model.num_timesteps > model.n_envs == model.num_timesteps % (steps // TURNS):
            turn()
        return True

    model.learn(steps, callback)
    turn()
    return lambda: mean_return(env_id, lambda x: model.predict(x, deterministic=True)[0])


def balancing(seed):
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100_000,
        learning_starts=0,  # Before it starts to learn, it would not ask the network.
        gradient_steps=0,
        exploration_initial_eps=work.EPSILON,
        exploration_final_eps=work.EPSILON,
        seed=seed,
    )
    work.make_balance(model.q_net.parameters())
    return model


def act(steps, seed, turn):
    return learn(balancing(seed), "CartPole-v1", steps, turn)


def evaluate(steps, seed, turn):
    model, returns = balancing(seed), []
    for _ in range(TURNS):
        returns.append(evaluate_policy(model, model.env, steps // TURNS // 500)[0])
        turn()
    return lambda: np.mean(returns)


def ppo(steps, seed, turn):
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
    )
    return learn(model, "CartPole-v1", steps, turn)


def dqn(steps, seed, turn):
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        policy_kwargs={"net_arch": [256, 256]},
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        train_freq=256,
        gradient_steps=128,
        target_update_interval=10,
        exploration_final_eps=0.04,
        exploration_fraction=8_000 / steps,
        seed=seed,
    )
    return learn(model, "CartPole-v1", steps, turn)


def sac(steps, seed, turn):
    model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed)
    return learn(model, "Pendulum-v1", steps, turn)


if __name__ == "__main__":
    work.serve({job.__name__: job for job in (act, evaluate, ppo, dqn, sac)})

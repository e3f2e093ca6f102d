"""The jobs, done with Tianshou."""

import gymnasium
import numpy as np
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step

from benchmarks.speed import work
from benchmarks.speed.work import TURNS


def balancing(seed, buffer):
    env = DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")])
    env.seed(seed)
    model = Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64])
    work.make_balance(model.parameters())
    space = env.action_space[0]
    policy = DiscreteQLearningPolicy(model=model, action_space=space, eps_training=work.EPSILON)
    collector = Collector(policy, env, buffer, exploration_noise=buffer is not None)
    collector.reset()
    return policy, collector


def act(steps, seed, turn):
    policy, collector = balancing(seed, VectorReplayBuffer(100_000, 1))
    with policy_within_training_step(policy):
        for _ in range(TURNS):
            collector.collect(n_step=steps // TURNS)
            turn()
    return lambda: work.mean_return("CartPole-v1", policy.compute_action, 2)


def evaluate(steps, seed, turn):
    collector, returns = balancing(seed, None)[1], []
    for _ in range(TURNS):
        result = collector.collect(n_episode=steps // TURNS // 500, reset_before_collect=True)
        returns += list(result.returns)
        turn()
    return lambda: np.mean(returns)


if __name__ == "__main__":
    work.serve({"act": act, "evaluate": evaluate})

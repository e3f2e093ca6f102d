"""Small logs whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlcore.envs import AbstractEnv
from rlcore.policies import Dataset

STATES = Box(-10, 10, (1,))


def log(rows, action_space, copies=1, state_space=STATES, **keywords):
    """Rows are `(state, action, reward, next state, ending)`; an ending is "end", "cut" or ""."""
    states, actions, rewards, following, endings = zip(*rows * copies, strict=True)
    shape = -1, *state_space.shape
    return Dataset(
        np.array(states, state_space.dtype).reshape(shape),
        np.array(actions, action_space.dtype).reshape(-1, *action_space.shape),
        np.array(rewards, float),
        np.array(following, state_space.dtype).reshape(shape),
        np.array(endings) == "end",
        np.array(endings) == "cut",
        state_space=state_space,
        action_space=action_space,
        **keywords,
    )


def two_steps(**keywords):
    """s0 pays 1; s1 pays 2 for action 1 only, and then ends. All four ways are logged."""
    ways = [[(0, a, 1, 1, ""), (1, b, 2 * b, 2, "end")] for a in (0, 1) for b in (0, 1)]
    return log([row for way in ways for row in way], Discrete(2), 8, **keywords)


def three_steps(**keywords):
    """Every step pays 1, and the third ends the episode."""
    rows = [(t, a, 1, t + 1, "end" * (t == 2)) for a in (-1, -0.5, 0, 0.5, 1) for t in range(3)]
    return log(rows, Box(-1, 1, (1,)), 4, **keywords)


class Tank(AbstractEnv):
    """A level in its hundreds, which a valve in [0, 100] should hold at 500."""

    def reset(self):
        self.level, self.t, self.paid = self.rng.uniform(400, 600), 0, 0.0

    def act(self, action):
        self.level += float(action[0]) - 50
        self.t, self.paid = self.t + 1, -(((self.level - 500) / 50) ** 2)

    def state(self):
        return np.array([self.level, 7.0], np.float32)  # The second column never changes.

    def reward(self):
        return self.paid

    def is_terminated(self):
        return False

    def is_truncated(self):
        return self.t >= 10

    def state_space(self):
        return Box(-np.inf, np.inf, (2,))

    def action_space(self):
        return Box(0, 100, (1,))


def controller(gain):
    return lambda env: np.clip(50 - gain * (env.state()[:1] - 500), 0, 100)


def tank_log(episodes=60, gain=0.2, noise=20, **keywords):
    """A sluggish, noisy operator at the `Tank`."""
    env, rows = Tank(), []
    env.seed(0)
    for _ in range(episodes):
        env.reset()
        while not env.is_done():
            state = env.state()
            action = np.clip(controller(gain)(env) + env.rng.normal(0, noise), 0, 100)
            env.act(action)
            rows.append((state, action, env.reward(), env.state(), "cut" * env.is_done()))
    names = {"state_names": ["Level", "Pressure"], "action_names": ["Valve"]}
    return log(rows, env.action_space(), 1, env.state_space(), **names | keywords)


def same_weights(a, b):
    first, second = (agent.policy.learner.model.state_dict() for agent in (a, b))
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)

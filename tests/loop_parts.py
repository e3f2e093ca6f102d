"""Small envs, policies and hooks with known behaviour, for the tests of the loop and hooks."""

import types

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlcore import AbstractEnv, AbstractHook, AbstractPolicy
from rlcore.envs import make_vec


class Count(AbstractEnv):
    """Counts to `length` and ends, paying `pay` a step."""

    def __init__(self, length=3, pay=1.0):
        self.length, self.pay = length, pay
        self.t = self.acts = self.resets = 0

    def reset(self):
        self.t = 0
        self.resets += 1

    def act(self, action):
        self.t += 1
        self.acts += 1

    def state(self):
        return self.t

    def reward(self):
        return self.pay

    def is_terminated(self):
        return self.t >= self.length

    def info(self):
        return {"t": self.t}

    def state_space(self):
        return Discrete(1_000_000)

    def action_space(self):
        return Discrete(2)


class Noisy(Count):
    """Pays the action plus noise, and ends at random."""

    def reset(self):
        super().reset()
        self.length = int(self.rng.integers(2, 9))

    def act(self, action):
        super().act(action)
        self.pay = action + float(self.rng.random())

    def state(self):
        return np.array([self.t, self.length], np.float32)

    def state_space(self):
        return Box(0, 10, (2,), np.float32)


def lanes_of(*envs):
    return make_vec(iter(envs).__next__, len(envs))


def zero(env):
    return 0


def first_legal(env):
    return env.legal_action_space()[0]


class Script(AbstractEnv):
    """A turn-based game. Each entry of `turns` is who moves, and what that move pays."""

    def __init__(self, *turns):
        self.turns, self.t = turns, 0

    def players(self):
        return ("A", "B")

    def current_player(self):
        return self.turns[min(self.t, len(self.turns) - 1)][0]

    def reset(self):
        self.t = 0

    def act(self, action):
        self.t += 1

    def state(self, player=None):
        return self.t

    def reward(self, player=None):
        return self.turns[self.t - 1][1].get(player, 0) if self.t else 0

    def is_terminated(self, player=None):
        return self.t >= len(self.turns)

    def state_space(self, player=None):
        return Discrete(1_000_000)

    def action_space(self, player=None):
        return Discrete(2)


class Spans(Script):
    """A simultaneous game. Each player plays from the first step of its span to the last."""

    def __init__(self, **spans):
        self.spans, self.t = spans, 0

    @property
    def current_player(self):
        raise AttributeError

    def active_players(self):
        return [p for p, (first, last) in self.spans.items() if first <= self.t < last]

    def reward(self, player=None):
        return float(self.spans[player][0] < self.t <= self.spans[player][1])

    def is_terminated(self, player=None):
        return self.t >= self.spans[player][1]


class Events(AbstractHook):
    """Notes each stage with the state that it saw."""

    lane_aware = True

    def __init__(self, log=None, name="hook"):
        self.log, self.name = [] if log is None else log, name

    def __call__(self, stage, agent, env, *args):
        inside = not stage.method.endswith("experiment")
        self.log.append((self.name, stage.method, env.state() if inside else None))

    @property
    def stages(self):
        return [stage for _, stage, _ in self.log]


class Logged(AbstractHook):
    def __init__(self):
        self.rows = []

    def on_log(self, name, value, step):
        self.rows.append((step, name, value))


class Recorder(AbstractPolicy):
    """Keeps transitions by seat, as a learner would."""

    lane_aware = True

    def __init__(self, choose=zero):
        self.choose = choose
        self.open, self.transitions, self.stages, self.seeds = {}, [], [], []

    def seed(self, seed):
        super().seed(seed)
        self.seeds.append(seed)

    def plan(self, env):
        return self.choose(env)

    def pre_experiment(self, env):
        self.stages.append("pre_experiment")

    def pre_episode(self, env):
        self.stages.append("pre_episode")

    def pre_act(self, env, action):
        seat = env.lane, getattr(env, "player", None)
        assert seat not in self.open
        self.open[seat] = env.state(), action

    def post_act(self, env):
        seat = env.lane, getattr(env, "player", None)
        state, action = self.open.pop(seat)
        self.transitions.append(
            types.SimpleNamespace(
                seat=seat,
                state=state,
                action=action,
                reward=env.reward(),
                next_state=env.state(),
                terminated=env.is_terminated(),
                truncated=env.is_truncated(),
                mask=env.legal_action_space_mask(),
            )
        )

    def post_episode(self, env):
        self.stages.append("post_episode")

    def post_experiment(self, env):
        self.stages.append("post_experiment")


class Bandit(AbstractPolicy):
    """A tiny learner whose `weights` depend on every step and draw that it has seen."""

    lane_aware = True

    def __init__(self, rate=0.1):
        self.rate = rate
        self.weights = np.zeros(16)
        self.chosen = {}
        self.updates = 0

    def plan(self, env):
        legal = list(env.legal_action_space())
        return legal[int(np.argmax(self.weights[legal] + self.rng.gumbel(size=len(legal))))]

    def pre_experiment(self, env):
        self.chosen = {}

    def pre_act(self, env, action):
        self.chosen[env.lane, getattr(env, "player", None)] = action

    def post_act(self, env):
        action = self.chosen.pop((env.lane, getattr(env, "player", None)))
        signal = env.reward() + np.sum(env.state()) * 0.01 + env.is_truncated()
        self.weights[action] += self.rate * (signal - self.weights[action])
        self.updates += 1

    def save(self, path):
        with open(path, "w") as file:
            file.write(f"{self.updates} {self.weights.tolist()}")

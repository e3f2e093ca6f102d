"""Tiny envs whose values and best actions are known exactly."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

from rlcore import AbstractEnv

CONTINUOUS = Box(np.float32([2.0]), np.float32([6.0]))
"""Lopsided bounds, so that an agent that forgets the env's units fails."""


class Probe(AbstractEnv):
    """States 0 to 2: Discrete, one-hot or in sets. A `choice` is 0 or 1, whatever the actions."""

    def __init__(self, actions=None, states="box"):
        self.actions = Discrete(2) if actions is None else actions
        self.states = Discrete(3) if states == "discrete" else Box(0, 1, (3,), np.float32)
        if states == "sets":
            options = Sequence(Discrete(self.actions.n), stack=True)
            self.states = Dict(options=options, clues=Sequence(self.states))
        self.seed(0)  # Or a resumed script would build it with other values.
        self.reset()

    def reset(self):
        self.s, self.paid, self.terminated, self.truncated = 0, 0.0, False, False

    def act(self, action):
        self.step(self.choice(action))

    def choice(self, action):
        """For a Box it is graded: 0 at 3, and 1 at 5."""
        if isinstance(self.actions, Dict):
            return (action["pick"] + (float(action["amount"][0]) - 3) / 2) / 2
        if isinstance(self.actions, MultiBinary):
            return float(np.mean(action))
        if isinstance(self.actions, Box):
            return (float(action[0]) - 3) / 2
        if isinstance(self.actions, MultiDiscrete):
            return float(np.mean(action - self.actions.start))
        return int(action - self.actions.start)

    def show(self, s):
        if isinstance(self.states, Dict):  # An item for each action, and `s` clues.
            clue = np.eye(3, dtype=np.float32)[s]
            return {"options": np.arange(self.actions.n), "clues": (clue,) * s}
        return s if isinstance(self.states, Discrete) else np.eye(3, dtype=np.float32)[s]

    def state(self):
        return self.show(self.s)

    def reward(self):
        return self.paid

    def is_terminated(self):
        return self.terminated

    def is_truncated(self):
        return self.truncated

    def state_space(self):
        return self.states

    def action_space(self):
        return self.actions


class Matching(Probe):
    """One step. In state s (0 or 1) the best choice is s, and pays 1."""

    def reset(self):
        super().reset()
        self.s = int(self.rng.integers(2))

    def step(self, choice):
        self.paid, self.terminated = 1 - (choice - self.s) ** 2, True


class Delayed(Probe):
    """Two steps. Choice 1 costs 0.2 at once, and leads to a state that pays 1."""

    def step(self, choice):
        if self.s == 0:
            self.s = 1 + (choice > 0.5)
            self.paid = -0.2 * (self.s == 2)
        else:
            self.paid, self.terminated = float(self.s == 2), True


class Endless(Probe):
    """One state that pays 1 a step; each step ends the episode, one way or the other."""

    def __init__(self, truncates, **spaces):
        self.truncates = truncates
        super().__init__(**spaces)

    def step(self, choice):
        self.paid, self.truncated, self.terminated = 1.0, self.truncates, not self.truncates


class Wander(Probe):
    """Episodes of random length and states, to compare runs on."""

    def reset(self):
        super().reset()
        self.s, self.t = int(self.rng.integers(3)), 0

    def step(self, choice):
        self.t += 1
        self.paid = float(self.rng.normal(choice * (self.s - 1)))
        self.s = int(self.rng.integers(3))
        self.terminated, self.truncated = bool(self.rng.random() < 0.1), self.t == 7


class Reusing(Wander):
    """Hands out the same array at every step, overwritten."""

    def state(self):
        if isinstance(self.states, Discrete):
            return self.s
        shared = vars(self).setdefault("shared", np.zeros(3, np.float32))
        if isinstance(self.states, Dict):
            shared[:] = np.arange(3) == self.s
            return self.show(self.s) | {"clues": (shared,) * self.s}
        shared[:] = self.show(self.s)
        return shared


class Tempting(Wander):
    """Four actions, of which state s forbids action s. Action 0 pays most."""

    def __init__(self, states="box"):
        super().__init__(Discrete(4), states)
        self.taken = []

    def act(self, action):
        self.taken.append((self.s, action))
        self.step(0)
        self.paid = 3.0 - action

    def legal_action_space_mask(self):
        return np.arange(4) != self.s


class Anything(AbstractEnv):
    """Random observations from any space; episodes last five steps."""

    def __init__(self, states, actions):
        self.states, self.actions = states, actions

    def reset(self):
        self.t = -1
        self.act(None)

    def act(self, action):
        self.t += 1
        self.states.seed(int(self.rng.integers(2**31)))
        self.now = self.states.sample()

    def state(self):
        return self.now

    def reward(self):
        return 1.0

    def is_terminated(self):
        return self.t == 5

    def state_space(self):
        return self.states

    def action_space(self):
        return self.actions

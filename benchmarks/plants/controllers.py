"""The policies that are judged. Each has a `control`, which acts in many episodes at once."""

import numpy as np

from rlcore import AbstractPolicy


def within(x, low, high):
    return np.minimum(np.maximum(x, low), high)  # On one row, this is much faster than `clip`.


class PI(AbstractPolicy):
    """A PI controller that keeps its integral, starts without a bump, and does not wind up."""

    def __init__(self, plant, p=1.0, i=1.0, offset=0.0):
        self.kp, self.ki, self.offset = p * plant.kp, i * plant.ki, offset
        self.loops, self.history, self.integral = plant.loops, plant.history, None

    def pre_episode(self, env):
        self.integral = None

    def control(self, readings, last):
        errors = readings[..., self.loops :] + self.offset - readings[..., : self.loops]
        proportional = self.kp * errors
        if self.integral is None:
            self.integral = last - proportional
        valves = within(proportional + self.integral + self.ki * errors, 0, 100)
        self.integral = valves - proportional
        return valves

    def plan(self, env):
        state, n = env.state(), self.loops
        last = 2 * n * (self.history + 1)
        return self.control(state[: 2 * n], state[last : last + n])


class Hold(AbstractPolicy):
    """Keeps every action at one value."""

    def __init__(self, plant, value):
        self.value, self.action = value, np.full(plant.action_space().shape, value).tolist()

    def control(self, readings, last):
        return np.full_like(last, self.value)

    def plan(self, env):
        return self.action


class Staged(AbstractPolicy):
    """Picks a level in proportion to the error."""

    def __init__(self, plant, p=1.0, offset=0.0):
        self.kp, self.offset, self.top = p * plant.kp, offset, plant.levels - 1

    def control(self, readings, last):
        errors = readings[..., 1:2] + self.offset - readings[..., :1]
        return within(np.rint(self.top / 2 + self.kp * errors), 0, self.top)

    def plan(self, env):
        return int(self.control(env.state(), None)[0])


class Learned:
    """Plays a fitted agent, and keeps the history that its states hold."""

    def __init__(self, agent, framing):
        self.agent, self.framing, self.states = agent, framing, None

    def pre_episode(self, env):
        self.states = None

    def control(self, readings, last):
        if self.states is None:
            self.states = self.framing.first(readings, last)
        else:
            self.states = self.framing.following(self.states, last, readings)
        return self.agent.predict(self.states).reshape(last.shape).astype(float)

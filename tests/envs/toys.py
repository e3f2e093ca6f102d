"""Tiny envs with known behaviour, and helpers to play them."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore._base import trees
from rlcore._persist import archive
from rlcore.envs import SEQUENTIAL, AbstractEnv, spaces
from rlcore.envs.base import ask, movers_of
from rlcore.envs.queries import mask_of, random_action

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))
SPACES = {
    "box": Box(-1, 1, (2, 3)),
    "image": Box(0, 255, (4, 4, 3), np.uint8),
    "discrete": Discrete(4, start=-1),
    "multi_discrete": MultiDiscrete([2, 3], start=[1, -1]),
    "multi_binary": MultiBinary(3),
    "tuple": Tuple([Discrete(3), Box(0, 1, (2,))]),
    "dict": Dict(b=Discrete(2), a=Dict(x=Box(0, 1, (1,)), y=Tuple([MultiBinary(2)]))),
}


class Counter(AbstractEnv):
    """Counts from `first`, pays 1 a step and terminates after `length` steps."""

    def __init__(self, length=3, first=0, actions=None):
        self.length, self.first, self.actions = (
            length,
            first,
            Discrete(3) if actions is None else actions,
        )
        self.gravity = 1
        self.reset()

    def reset(self):
        self.t, self.received = 0, []

    def act(self, action):
        self.t += 1
        self.received.append(action)

    def state(self):
        return self.first + self.t

    def reward(self):
        return 1.0 if self.t else 0.0

    def is_terminated(self):
        return self.t >= self.length

    def state_space(self):
        return Discrete(100)

    def action_space(self):
        return self.actions

    def scaled(self, by, plus=0):
        return self.gravity * by + plus


class Masked(Counter):
    """A counter whose mask at step t is `masks[t]`, going round."""

    def __init__(self, *masks, actions=None, length=3):
        super().__init__(length, actions=actions or Discrete(len(masks[0])))
        self.masks = masks

    def legal_action_space_mask(self):
        return np.array(self.masks[self.t % len(self.masks)], bool)


class Noise(Counter):
    """Shows random members of a space."""

    def __init__(self, space, actions=None):
        self.space = space
        super().__init__(4, actions=actions)

    def reset(self):
        super().reset()
        self.shown = spaces.sample(self.space, self.rng)

    def act(self, action):
        super().act(action)
        self.shown = spaces.sample(self.space, self.rng)

    def state(self):
        return self.shown

    def state_space(self):
        return self.space


class Shifts(AbstractEnv):
    """Players act at once. Each is in the game from its `(first, last)` step, paid 1 a step."""

    def __init__(self, **shifts):
        self.shifts = shifts or {"a": (0, 2), "b": (0, 5), "c": (3, 4)}
        self.reset()

    def players(self):
        return list(self.shifts)

    def active_players(self):
        return [p for p, (first, last) in self.shifts.items() if first <= self.t < last]

    def reset(self):
        self.t = 0

    def act(self, action):
        assert list(action) == self.active_players()
        self.t += 1

    def state(self, player=None):
        return self.t + 1

    def reward(self, player=None):
        first, last = self.shifts[player]
        return float(first < self.t <= last)

    def is_terminated(self, player=None):
        return not self.active_players() if player is None else self.t >= self.shifts[player][1]

    def state_space(self, player=None):
        return Discrete(20)

    def action_space(self, player=None):
        return Discrete(2)


class GymCounter(gymnasium.Env):
    """A Gymnasium counter. With `mask_in`, only the action t % 3 is legal."""

    def __init__(self, length=3, mask_in=None):
        self.length, self.mask_in, self.gravity, self.t = length, mask_in, 1, 0
        self.action_space, self.observation_space = Discrete(3), Box(0, 100, (1,))
        if mask_in == "observation":
            self.observation_space = Dict(t=self.observation_space, action_mask=MultiBinary(3))
        if mask_in == "method":
            self.action_masks = self._mask

    def _mask(self):
        return (np.arange(3) == self.t % 3).astype(np.int8)

    def _show(self):
        state, info = np.array([self.t], np.float32), {"t": self.t}
        if self.mask_in == "observation":
            state = {"t": state, "action_mask": self._mask()}
        return state, info | ({"action_mask": self._mask()} if self.mask_in == "info" else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show()

    def step(self, action):
        self.t += 1
        state, info = self._show()
        return state, 1.0, self.t >= self.length, False, info

    def scaled(self, by):
        return self.gravity * by


def pick(env, rng):
    """A random legal action for a single env's `act`."""
    if env.dynamic_style is SEQUENTIAL:
        return random_action(env, rng, movers_of(env)[0] if env.players() else None)
    return {player: random_action(env, rng, player) for player in env.active_players()}


def look(env):
    """All that a single env shows now."""
    return {
        p: (copy.deepcopy(ask(env.state, p)), ask(env.reward, p), ask(env.is_done, p))
        + ((env.view(p).reward(),) if env.players() else ())
        + (() if (mask := mask_of(env, p)) is None else (mask,))
        for p in env.players() or [None]
    }


def play(env, steps, seed=0):
    """Play on at random, through resets, and return all that was seen."""
    rng, seen = np.random.default_rng(seed), [look(env)]
    for _ in range(steps):
        if env.is_done():
            env.reset()
        else:
            env.act(pick(env, rng))
        seen.append(look(env))
    return tuple(seen)


def started(env, steps=0, seed=1):
    """`env`, seeded, reset and played for a while."""
    env.seed(seed)
    env.reset()
    play(env, steps, seed)
    return env


def assert_twins(env, *twins, steps=12):
    """Each twin, played first, goes on as `env` then does."""
    futures = [play(twin, steps) for twin in twins]
    expected = play(env, steps)
    assert [trees.same(expected, future) for future in futures] == [True] * len(twins)


def restored(env, new, folder):
    """`new`, given the state of `env` by way of a file."""
    archive.write(folder / "env.safetensors", "test", {}, env.state_dict())
    new.load_state_dict(archive.read(folder / "env.safetensors", "test")[1])
    return new


class Leaving(AbstractEnv):
    """Two players act at once, and see the time. "a" leaves after two steps, and "b" after four."""

    t = 0

    def players(self):
        return ["a", "b"]

    def reset(self):
        self.t = 0

    def act(self, action):
        self.t += 1

    def state(self, player=None):
        return np.array([self.t + 1], np.float32)

    def reward(self, player=None):
        return float(player == "b")

    def is_terminated(self, player=None):
        return self.t >= (2 if player == "a" else 4)

    def state_space(self, player=None):
        return Box(-9, 9, (1,))

    def action_space(self, player=None):
        return Discrete(2)

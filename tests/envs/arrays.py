"""Users' array envs, each with a single env that follows the same rules."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from rlcore import AbstractEnv
from rlcore.envs import ArrayEnv, TensorEnv

SIZE = 6


class Corridors(ArrayEnv):
    """Lane `i` starts at `i % 3`. Stay, or step left or right; the walls are masked."""

    def __init__(self, n):
        self.n = n
        self.place, self.time = np.zeros(n, int), np.zeros(n, int)
        self.start, self.prize, self.limit = np.arange(n) % 3, np.ones(n), 9
        self.seen = np.zeros((n, 2), np.float32)

    def reset(self, lanes):
        self.place[lanes], self.time[lanes] = self.start[lanes], 0

    def act(self, action):
        assert self.legal_action_space_mask()[np.arange(self.n), action].all()
        assert not self.is_done().any()
        self.place += action - 1
        self.time += 1

    def state(self):
        self.seen[:, 0], self.seen[:, 1] = self.place, self.time
        return self.seen

    def reward(self):
        return np.where(self.is_terminated(), self.prize, -0.125)

    def is_terminated(self):
        return self.place == SIZE - 1

    def is_truncated(self):
        return self.time >= self.limit

    def info(self):
        return {"is_success": self.is_terminated(), "place": self.place}

    def legal_action_space_mask(self):
        return np.stack([self.place > 0, self.place % 2 == 0, self.place < SIZE], axis=1)

    def state_space(self):
        return Box(0, 99, (2,))

    def action_space(self):
        return Discrete(3)


class Corridor(AbstractEnv):
    def __init__(self, start):
        self.start, self.prize, self.limit = start % 3, 1.0, 9

    def reset(self):
        self.place, self.time = self.start, 0

    def act(self, action):
        assert self.legal_action_space_mask()[action]
        self.place, self.time = self.place + action - 1, self.time + 1

    def state(self):
        return np.array([self.place, self.time], np.float32)

    def reward(self):
        return self.prize if self.is_terminated() else -0.125

    def is_terminated(self):
        return self.place == SIZE - 1

    def is_truncated(self):
        return self.time >= self.limit

    def info(self):
        return {"is_success": self.is_terminated(), "place": self.place}

    def legal_action_space_mask(self):
        return np.array([self.place > 0, self.place % 2 == 0, self.place < SIZE])

    state_space, action_space = Corridors.state_space.__wrapped__, lambda self: Discrete(3)


class Shuffled(Corridors):
    def reset(self, lanes):
        self.start = self.rng.integers(3, size=self.n)
        super().reset(lanes)


class Drift(ArrayEnv):
    """Torch tensors, a generator of its own, and states with parts."""

    def __init__(self, n, device="cpu"):
        import torch

        super().__init__(n)
        self.x = torch.zeros(n, 2, device=device)
        self.time = torch.zeros(n, dtype=torch.int64, device=device)
        self.generator = torch.Generator(device)

    def seed(self, seed):
        self.generator.manual_seed(seed)

    def reset(self, lanes):
        self.x[lanes] = self.x[lanes].uniform_(-1, 1, generator=self.generator)
        self.time[lanes] = 0

    def act(self, action):
        self.x += 0.3 * self.x.new_tensor(action)
        self.time += 1

    def state(self):
        return {"x": self.x, "time": self.time}

    def reward(self):
        return -self.state()["x"].square().sum(1)

    def is_terminated(self):
        return self.x.abs().amax(1) > 1.2

    def is_truncated(self):
        return self.time >= 7

    def info(self):
        return {"is_success": self.x.norm(dim=1) < 0.5}

    def state_space(self):
        return Dict(x=Box(-2, 2, (2,)), time=Discrete(8))

    def action_space(self):
        return Box(-1, 1, (2,))


class Ledges(TensorEnv):
    """`Shuffled` in tensors. It changes one attribute in place, and assigns the other."""

    capturable = True

    def __init__(self, n, device="cpu"):
        import torch

        super().__init__(n, device)
        self.place, self.time = torch.zeros((2, n), dtype=torch.int64, device=device).clone()
        self.prize, self.limit = torch.ones(n, device=device), 9

    def reset(self, lanes):
        starts = self.place.new_empty(self.n).random_(3, generator=self.generator)
        self.place = starts.where(lanes, self.place)
        self.time.masked_fill_(lanes, 0)

    def act(self, action):
        self.place = self.place + action - 1
        self.time += 1

    def state(self):
        import torch

        return torch.stack([self.place, self.time], 1)

    def reward(self):
        return self.prize.where(self.is_terminated(), -0.125)

    def is_terminated(self):
        return self.place == SIZE - 1

    def is_truncated(self):
        return self.time >= self.limit

    def info(self):
        return {"is_success": self.is_terminated(), "done": self.is_done()}

    def legal_action_space_mask(self):
        import torch

        return torch.stack([self.place > 0, self.place % 2 == 0, self.place < SIZE], 1)

    def state_space(self):
        return Box(0, 99, (2,))

    def action_space(self):
        return Discrete(3)


class Dials(ArrayEnv):
    """Each lane allows a part of the actions, and the class makes its own saved state."""

    def __init__(self, n):
        self.n, self.low, self.time = n, np.zeros(n), np.zeros(n, int)

    def reset(self, lanes):
        self.low[lanes], self.time[lanes] = self.rng.integers(4, size=lanes.sum()), 0

    def act(self, action):
        assert ((self.low <= action[:, 0]) & (action[:, 0] <= self.low + 1)).all()
        self.low, self.time = (self.low + 1) % 4, self.time + 1

    def state(self):
        return self.low[:, None]

    def reward(self):
        return self.low

    def is_terminated(self):
        return self.time > self.low

    def legal_action_space(self):
        return [Box(low, low + 1, (1,)) for low in self.low.tolist()]

    def state_space(self):
        return Box(0, 4, (1,))

    action_space = state_space

    def state_dict(self):
        return {"arrays": [self.low.copy(), self.time.copy()], "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        (self.low, self.time), self.rng.bit_generator.state = state["arrays"], state["rng"]


class Auction(ArrayEnv):
    """Two players name listed bids at once. "b" leaves a step before "a"."""

    def __init__(self, n):
        self.n, self.left, self.high = n, np.zeros(n, int), np.zeros(n, bool)

    def players(self):
        return ["a", "b"]

    def reset(self, lanes):
        self.left[lanes] = self.rng.integers(2, 5, lanes.sum())

    def act(self, action):
        self.high = action["a"] == "high"
        assert not (self.high & (self.left == 2)).any()
        self.left -= 1

    def state(self, player=None):
        return self.left

    def global_state(self):
        return self.left[:, None] * 1.0

    def reward(self, player=None):
        return self.high * 1.0 if player == "a" else -1.0 * (self.high & (self.left > 0))

    def is_terminated(self, player=None):
        return self.left <= (player == "b")

    def legal_action_space(self, player=None):
        return [["low"] if left == 2 else ["low", "high"] for left in self.left]

    def state_space(self, player=None):
        return Discrete(5)

    def action_space(self, player=None):
        return ["low", "high"]


class Panels(Shuffled):
    """Mixed actions, with a mask that is nested as they are."""

    def act(self, action):
        assert self.legal_action_space_mask()["move"][np.arange(self.n), action["move"]].all()
        self.place, self.time = self.place + action["move"] - 1, self.time + 1

    def legal_action_space_mask(self):
        return {"move": super().legal_action_space_mask(), "effort": None}

    def action_space(self):
        return Dict(move=Discrete(3), effort=Box(0, 1, (1,)))

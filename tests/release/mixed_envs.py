"""An env whose observations the releases showed their agents in another way."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence, Text


class Mixed(gymnasium.Env):
    """Has a small grid of bytes, a set, a graph and text. The return tells all its actions."""

    action_space = Discrete(3)
    observation_space = Dict(
        grid=Box(0, 255, (2, 2, 3), np.uint8),
        items=Sequence(Discrete(2)),
        links=Graph(Box(0, 1, (1,)), None),
        note=Text(1),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), int(action) / 3**self.time, self.time == 7, False, {}

    def observe(self):
        grid = np.random.default_rng(self.time).integers(256, size=(2, 2, 3), dtype=np.uint8)
        links = GraphInstance(np.ones((1, 1), np.float32), None, None)
        return {"grid": grid, "items": (1,) * self.time, "links": links, "note": "a"}

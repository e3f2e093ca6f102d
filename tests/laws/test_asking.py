"""The law of asking: `predict`, the controller and the ONNX file act as an evaluation does."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore import StopAfterNSteps, load, run
from rlcore._base import trees
from rlcore._base.checks import UsageError
from rlcore.algorithms import DQN, PPO, QLearning, Rainbow
from rlcore.envs import masks
from tests.learning.onnx_check import Exported

REPLAY = {"hidden": (8,), "batch_size": 4, "learning_starts": 4}
ROLLOUT = {"hidden": (8,), "n_steps": 8, "n_epochs": 1}
AGENTS = {
    "DQN": (DQN, REPLAY, Discrete(4, start=2)),
    "Rainbow": (Rainbow, REPLAY, Discrete(4)),
    "table": (QLearning, {}, Discrete(4)),
    "memory": (PPO, ROLLOUT | {"memory": "gru"}, Discrete(4)),
    "several": (PPO, ROLLOUT, MultiDiscrete([2, 3])),
    "mixed": (PPO, ROLLOUT, Dict(amount=Box(0, 1, (1,)), pick=Discrete(3))),
}


class Gates(gymnasium.Env):
    """Draws a state and a mask at each step, and notes them with the action that follows."""

    def __init__(self, actions, place):
        self.action_space, self.place, self.steps = actions, place, []
        self.observation_space, sizes = Dict(x=Discrete(5)), masks.choice_sizes(actions)
        if place == "observation":
            self.observation_space["action_mask"] = MultiBinary(sum(sizes))
        elif place == "observation, by part":
            self.observation_space["action_mask"] = Tuple(map(MultiBinary, sizes))

    def draw(self):
        draws = [self.np_random.random(size) for size in masks.choice_sizes(self.action_space)]
        parts = [np.int8(part >= np.median(part)) for part in draws]
        self.mask, self.seen = np.concatenate(parts), {"x": int(self.np_random.integers(5))}
        if self.place.startswith("observation"):
            self.seen["action_mask"] = self.mask if self.place == "observation" else tuple(parts)
        return self.seen, {"action_mask": self.mask} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = []
        return self.draw()

    def step(self, action):
        self.steps.append((self.seen, self.mask, action))
        observation, info = self.draw()
        return observation, -1.0, False, False, info


def flat(action):
    return np.hstack([np.ravel(leaf) for leaf in trees.leaves(action)])


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *((name, place) for name in AGENTS for place in ("observation", "info")),
        ("several", "observation, by part"),
        ("DQN", "nowhere"),
    ],
)
def test_every_way_of_asking_gives_the_actions_of_an_evaluation(name, place, tmp_path):
    cls, settings, actions = AGENTS[name]
    agent = cls(env := Gates(actions, place), **settings)
    run(agent, env, StopAfterNSteps(16), seed=0)
    run(agent, env, StopAfterNSteps(20), seed=1, learn=False)
    agent.save(tmp_path / "agent")
    (loaded := load(tmp_path / "agent")).export(tmp_path / "agent.onnx")
    file, memories = Exported(tmp_path / "agent.onnx"), {}

    def by_file(observation, mask):
        rows = trees.tree_map(lambda leaf: np.array([leaf]), observation)
        return file(rows, None if mask is None else [mask], memories=memories)

    ways = [each.controller() for each in (agent, loaded, agent.snapshot())]
    ways += [] if name == "memory" else [agent.predict]
    assert len(env.steps) == 20
    for way in [*ways, by_file]:
        for observation, mask, action in env.steps:
            found = way(observation, mask if place == "info" else None)
            assert flat(found) == pytest.approx(flat(action), abs=1e-5)
    if place == "info":
        for way in ways:
            with pytest.raises(UsageError, match="Pass mask="):
                way(env.seen)
        with pytest.raises(ValueError, match="mask"):
            by_file(env.seen, None)

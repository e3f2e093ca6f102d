"""Envs, wrappers, policies, hooks and functions as a user writes them.

Each calls `advance` whenever it is used, and behaves by the result. So if a copy or a resume loses
or disturbs any value that a part holds, the rest of the run differs.
"""

import functools
import zlib

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence

from rlcore import (
    AbstractEnv,
    AbstractHook,
    AbstractPolicy,
    Agent,
    RandomPolicy,
    StopAfterNSteps,
    current_run,
)
from rlcore.algorithms import DQN
from rlcore.envs import ArrayEnv, TicTacToeEnv
from rlcore.hooks import TotalRewardPerEpisode
from rlcore.pipes import Pipe
from rlcore.policies import EpsilonGreedy, Exponential, LearnedPolicy
from rlcore.wrappers import AbstractEnvWrapper, MaxTimeoutEnv, RewardTransformedEnv
from tests.laws import values

PLANS = {}
"""The plan of each attribute, by its name. It is kept here so that parts hold only their values."""
ILLEGAL = []
"""The illegal actions that any innermost env, or a copy of one, has been sent."""
N = 4


def give_values(part, names):
    """Give `part` the attributes `names`. One that ends in "late" is made by its first use."""
    vars(part).update(held=tuple(names), checksum=0)  # A wrapper may pass an assignment inwards.
    for name in names:
        if not name.endswith("late"):
            vars(part)[name] = values.make(PLANS[name])


def advance(part, *seen):
    """Change all that `part` holds. It returns a checksum of that, of `seen` and of its past."""
    own = vars(part)
    n = 1 + zlib.crc32(repr((part.checksum, seen)).encode()) % 7
    for name in part.held:
        value = own[name] if name in own else values.make(PLANS[name])
        own[name] = values.change(PLANS[name], value, n)
    own["checksum"] = zlib.crc32(repr((part.checksum, seen, contents(part))).encode())
    return part.checksum


def contents(part):
    own = vars(part)
    return {name: values.show(PLANS[name], own[name]) for name in part.held if name in own}


def mask_at(place):
    return np.arange(N) % 3 != place % 3


SETS = Dict(
    doors=Sequence(Box(0, 9, (2,)), stack=True),
    keys=Sequence(Discrete(5)),
    map=Graph(Discrete(5), None),
)


def as_sets(place):
    """A place with three or four doors to pick from, up to two keys, and a chain of nodes."""
    doors = np.float32([[door, place] for door in range(N - place % 2)])
    nodes = np.arange(place + 1)
    chain = GraphInstance(nodes, None, np.column_stack([nodes[:-1], nodes[1:]]))
    return {"doors": doors, "keys": (place,) * (place % 3), "map": chain}


class Maze(AbstractEnv):
    """Some actions are illegal in each place."""

    def reset(self):
        self.place, self.paid, self.left = int(self.rng.integers(5)), 0.0, 3 + advance(self) % 6

    def act(self, action):
        self.move(self.index_of(action))

    def index_of(self, action):
        if action not in range(N) or not mask_at(self.place)[action]:
            ILLEGAL.append((type(self).__name__, self.place, action))
        return int(action)

    def move(self, *actions):
        number = advance(self, self.place, actions, int(self.rng.integers(9)))
        self.place, self.paid, self.left = number % 5, float(number % 3), self.left - 1

    def state(self, player=None):
        return self.place

    def reward(self, player=None):
        return self.paid

    def is_terminated(self, player=None):
        return self.left <= 0

    def legal_action_space_mask(self, player=None):
        return mask_at(self.place)

    def state_space(self, player=None):
        return Discrete(5)

    def action_space(self, player=None):
        return Discrete(N)


class ArrayMaze(ArrayEnv):
    """Lanes that are much like `Maze`, held in arrays."""

    def __init__(self, n):
        super().__init__(n)
        self.place, self.left = np.zeros(n, int), np.zeros(n, int)

    def reset(self, lanes):
        self.place[lanes] = self.rng.integers(5, size=lanes.sum())
        self.left[lanes] = 3 + (advance(self) + self.place[lanes]) % 6

    def act(self, action):
        if not self.legal_action_space_mask()[np.arange(self.n), action].all():
            ILLEGAL.append(("ArrayMaze", self.place.tolist(), action.tolist()))
        numbers = advance(self, action.tolist()) + self.rng.integers(9, size=self.n)
        self.place[:], self.paid = numbers % 5, numbers % 3
        self.left -= 1

    def legal_action_space_mask(self):
        return mask_at(self.place[:, None])

    state, reward, is_terminated = Maze.state, Maze.reward, Maze.is_terminated
    state_space, action_space = Maze.state_space, Maze.action_space


class ListedMaze(Maze):
    """Its actions are listed."""

    def action_space(self, player=None):
        return ["wait", (0, 1), values.Mood.EAGER, 0]

    def index_of(self, action):
        return super().index_of(list(self.action_space()).index(action))


class ContinuousMaze(Maze):
    """Its actions are continuous, and each place allows a part of them."""

    def action_space(self, player=None):
        return Box(0.0, 6.0, (1,))

    def legal_action_space(self, player=None):
        return Box(self.place, self.place + 1.5, (1,))

    def index_of(self, action):
        if not self.place <= action[0] <= self.place + 1.5:
            ILLEGAL.append(("ContinuousMaze", self.place, action))
        return float(action[0])


class TurnBasedMaze(Maze):
    def players(self):
        return ["X", "O"]

    def current_player(self):
        return "XO"[self.left % 2]


class SimultaneousMaze(Maze):
    def players(self):
        return ["X", "O"]

    def act(self, action):
        self.move(*(self.index_of(action[player]) for player in "XO"))


class Board(TicTacToeEnv):
    def act(self, action):
        if action not in self.legal_action_space():
            ILLEGAL.append(("Board", action))
            action = self.legal_action_space()[0]
        advance(self, int(action))
        super().act(action)


class GymMaze(gymnasium.Env):
    observation_space, action_space = Discrete(5), Discrete(N)
    index_of = Maze.index_of

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = int(self.np_random.integers(5)), 3 + advance(self, options) % 6
        return self.place, {"action_mask": mask_at(self.place)}

    def step(self, action):
        number = advance(self, self.place, self.index_of(action), int(self.np_random.integers(9)))
        self.place, self.left = number % 5, self.left - 1
        info = {"action_mask": mask_at(self.place)}
        return self.place, float(number % 3), self.left <= 0, False, info


class GymBonus(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + advance(self, reward) % 2


def for_player(method, player):
    return method() if player is None else method(player)


def first_player(env):
    return next(iter(env.players()), None)


def actions_of(env):
    """An env's actions in order, or the two bounds of continuous ones."""
    space = for_player(env.action_space, first_player(env))
    if isinstance(space, Box):
        return [space.low, space.high]
    return list(range(space.n) if isinstance(space, Discrete) else space)


def for_each_player(f, action):
    return {p: f(a) for p, a in action.items()} if isinstance(action, dict) else f(action)


class Bonus(AbstractEnvWrapper):
    def act(self, action):
        self.env.act(action)
        advance(self)

    def reward(self, player=None):
        return for_player(self.env.reward, player) + self.checksum % 2


class Mirror(AbstractEnvWrapper):
    """Reverses the actions, and their mask with them."""

    def act(self, action):
        advance(self)
        order = actions_of(self.env)
        self.env.act(for_each_player(lambda one: order[-1 - order.index(one)], action))

    def legal_action_space_mask(self, player=None):
        return for_player(self.env.legal_action_space_mask, player)[::-1]


class ChangingTimeout(MaxTimeoutEnv):
    def __init__(self, env):
        super().__init__(env, 5)

    def reset(self):
        super().reset()
        self.max_steps = 3 + advance(self) % 4


class OwnRewardTransform(RewardTransformedEnv):
    def __init__(self, env):
        super().__init__(env, self.less)

    def less(self, reward):
        return reward - advance(self, reward) % 2


class BatchedBonus(AbstractEnvWrapper):
    batched = True

    def act(self, action):
        self.env.act(action)
        advance(self)

    def reward(self, player=None):
        return for_player(self.env.reward, player) + self.checksum % 2


class BatchedCarelessMirror(AbstractEnvWrapper):
    """Reverses the actions of all lanes, but not their masks."""

    batched = True

    def act(self, action):
        last = len(actions_of(self.env)) - 1
        self.env.act(for_each_player(lambda row: last - np.asarray(row), action))


class CarelessMirror(AbstractEnvWrapper):
    """Reverses the actions, but not their mask."""

    act = Mirror.act


class Sticky(AbstractEnvWrapper):
    """Repeats the last action at times, legal or not."""

    before = None

    def act(self, action):
        self.before = action if self.before is None or advance(self) % 2 else self.before
        self.env.act(self.before)


class Twice(AbstractEnvWrapper):
    """Takes each action twice."""

    def act(self, action):
        self.env.act(action)
        if not self.env.is_done():
            self.env.act(action)


class Lenient(AbstractEnvWrapper):
    """Calls everything legal."""

    def legal_action_space_mask(self, player=None):
        return np.ones_like(for_player(self.env.legal_action_space_mask, player))


class Opening(AbstractEnvWrapper):
    """Plays the first action itself."""

    def reset(self):
        self.env.reset()
        is_joint = self.players() and not hasattr(self.env, "current_player")
        first = actions_of(self.env)[0]
        self.env.act(dict.fromkeys(self.players(), first) if is_joint else first)


def legal_actions(env):
    legal = env.legal_action_space()
    return [legal.low, legal.high] if isinstance(legal, Box) else list(legal)


class OwnPolicy(AbstractPolicy):
    lane_aware = True

    def plan(self, env):
        legal = legal_actions(env)
        return legal[(advance(self) + int(self.rng.integers(2))) % len(legal)]

    def post_act(self, env):
        advance(self, float(env.reward()))


class OwnRandomPolicy(RandomPolicy):
    def plan(self, env):
        self.rng.random(advance(self) % 3)
        return super().plan(env)


class OwnLearnedPolicy(LearnedPolicy):
    def plan(self, env):
        self.rng.random(advance(self) % 3)
        return super().plan(env)


class OwnExplorer(EpsilonGreedy):
    def greedy(self, outputs, mask=None):
        return super().greedy(np.roll(outputs, advance(self) % 3, -1), mask)


class OwnDQN(DQN):
    def plan(self, env):
        self.policy.rng.random(advance(self) % 3)
        return super().plan(env)


class OwnNetwork(torch.nn.Module):
    """It keeps its values as plain attributes, beside its layer."""

    def __init__(self, inputs):
        super().__init__()
        self.layer = torch.nn.utils.skip_init(torch.nn.Linear, inputs, 3)
        torch.nn.init.constant_(self.layer.weight, 0.1)
        torch.nn.init.zeros_(self.layer.bias)

    def forward(self, observations):
        return self.layer(observations.flatten(1)) * (1 + advance(self) % 3)


class OwnPipe(Pipe):
    def process(self, outputs):
        return outputs.roll((advance(self) + int(self.rng.integers(2))) % 3, -1)


class PlainPipelineStep:
    """A step that is no `Pipe`."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for outputs in self.source:
            yield torch.roll(outputs, advance(self) % 3, -1)


class Diary(AbstractHook):
    lane_aware = True

    def pre_episode(self, agent, env):
        advance(self)

    def post_act(self, agent, env):
        advance(self, env.lane)


class Totals(TotalRewardPerEpisode):
    def post_episode(self, agent, env):
        super().post_episode(agent, env)
        advance(self, repr(self.rewards))


class LuckLogger(AbstractHook):
    """Logs a number at each step."""

    batched = True

    def post_act(self, agent, env):
        current_run().log("luck", advance(self) % 10)


class Curriculum(AbstractHook):
    """Changes the options of later resets."""

    batched = True

    def post_act(self, agent, env):
        if (level := advance(self) % 9) < 2:
            env.set_attr("reset_options", {"level": level})


class Tuner(AbstractHook):
    """Changes the learners' settings."""

    batched = True

    def __init__(self, agents):
        self.learners = lambda: [a.policy.learner for a in agents if isinstance(a, Agent)]

    def post_act(self, agent, env):
        number = advance(self)
        for learner in self.learners() if number % 5 == 0 else ():
            learner.gamma = number % 7 / 8
            learner.learning_rate = Exponential(0.01 * (1 + number % 3), 0.001, 200)


class OwnReset:
    """A reset condition."""

    def __call__(self, agent, env):
        return advance(self) % 5 == 0


class OwnStop(StopAfterNSteps):
    def __call__(self, agent, env):
        advance(self)
        return super().__call__(agent, env)


class Memory:
    """What one of the functions below holds. Each takes it as its first argument."""


def shape_reward(memory, reward):
    return reward - advance(memory, float(reward)) % 2


def shape_batch(memory, batch):
    batch.rewards = batch.rewards + advance(memory) % 2
    return batch


def touch_state(memory, state):
    advance(memory)
    return state


def choose_action(memory, env):
    legal = legal_actions(env)
    return legal[advance(memory) % len(legal)]


def note_step(memory, step, agent, env):
    advance(memory, step)


def ends_episode(memory, agent, env):
    return advance(memory) % 5 == 0


class CallableObject:
    def __init__(self, function, memory):
        self.function, self.memory = function, memory

    def __call__(self, *arguments):
        return self.function(self.memory, *arguments)

    def method(self, *arguments):
        return self(*arguments)


# The ways in which a callable can hold its memory.
FORMS = {
    "object": CallableObject,
    "bound method": lambda function, memory: CallableObject(function, memory).method,
    "partial": functools.partial,
    "closure": lambda function, memory: lambda *arguments: function(memory, *arguments),
    "global": lambda function, memory: values.from_a_script(
        "def f(*arguments): return function(memory, *arguments)", function=function, memory=memory
    ),
}

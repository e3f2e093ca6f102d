"""Classes as a user writes them. The samples hold their names and attributes, so rename nothing."""

import dataclasses
from collections import deque

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import AbstractEnv, AbstractHook, AbstractPolicy, AbstractStopCondition, Agent
from rlcore.algorithms import DQN, Algorithm, EpsilonSettings, ReplaySettings, configured_by
from rlcore.envs import ArrayEnv
from rlcore.hooks import Evaluate, TotalRewardPerEpisode
from rlcore.learning import Learner, Target, best_value, huber_loss, td_target, value_of
from rlcore.offline import BaseAgent, OfflineLearner, OfflineSettings
from rlcore.pipes import Pipe
from rlcore.policies import AbstractExplorer, GaussianNoise, LearnedPolicy
from rlcore.wrappers import AbstractEnvWrapper, MaxTimeoutEnv, ObservationFunction


class Ring(AbstractEnv):
    """Walk round eight squares. One of three moves is barred, and an episode has 5 to 9 steps."""

    def reset(self):
        self.square, self._left = int(self.rng.integers(8)), int(self.rng.integers(5, 10))
        self.paid = 0.0

    def act(self, action):
        self.square, self._left = (self.square + int(action) + 1) % 8, self._left - 1
        self.paid = self.square / 8 + self.rng.normal(0, 0.1)

    def state(self):
        return self.square

    def reward(self):
        return self.paid

    def is_terminated(self):
        return self._left == 0

    def legal_action_space_mask(self):
        return np.arange(3) != self.square % 3

    def state_space(self):
        return Discrete(8)

    def action_space(self):
        return Discrete(3)

    def render(self):
        return np.full((16, 16, 3), 30 * self.square, np.uint8)


class Screen(Ring):
    def state(self):
        return np.roll(255 * np.eye(8, dtype=np.uint8), self.square, axis=1)

    def state_space(self):
        return Box(0, 255, (8, 8), np.uint8)


class Toll(AbstractEnvWrapper):
    """Each step costs a little more than the one before."""

    def __init__(self, env):
        super().__init__(env)
        self.toll = 0.0

    def act(self, action):
        self.env.act(action)
        self.toll += 0.01

    def reward(self):
        return self.env.reward() - self.toll


class CountedTimeout(MaxTimeoutEnv):
    resets = 0

    def reset(self):
        super().reset()
        self.resets += 1


class Counted(ObservationFunction):
    """Shows each player how many players it has met."""

    def __init__(self):
        self.players = set()

    def __call__(self, agent_obs, **kw):
        agent_obs.pop("global_state", None)
        self.players |= set(agent_obs)
        return {player: np.float32([obs, len(self.players)]) for player, obs in agent_obs.items()}


@dataclasses.dataclass
class Entry:
    step: int
    reward: float


class Diary(AbstractHook):
    """Holds plain data of every kind, and objects that the run makes."""

    def __init__(self, span=3):
        self.span, self.entries, self.recent = span, [], deque(maxlen=span)
        self.visits, self.seen, self.sums = {}, set(), np.zeros(2)
        self.dice, self.trace = np.random.default_rng(5), torch.zeros(1)

    def pre_episode(self, agent, env):
        self._steps = 0

    def post_act(self, agent, env):
        self._steps += 1
        reward, roll = float(env.reward()), int(self.dice.integers(4))
        self.recent.append((self._steps, roll))
        self.visits[roll] = self.visits.get(roll, 0) + 1
        self.seen.add(roll)
        self.sums += reward, roll
        self.trace = 0.5 * self.trace + reward

    def post_episode(self, agent, env):
        self.entries.append(Entry(self._steps, float(env.reward())))

    def facts(self):
        return self.entries, self.recent, self.visits, sorted(self.seen), self.sums, self.trace


class OwnState(AbstractHook):
    """Says itself what to save."""

    def __init__(self):
        self.text = ""

    def pre_act(self, agent, env, action):
        self.text += str(int(action))

    def state_dict(self):
        return {"digits": [int(digit) for digit in self.text]}

    def load_state_dict(self, state):
        self.text = "".join(map(str, state["digits"]))


class BestReturn(TotalRewardPerEpisode):
    best = -1e9

    def post_episode(self, agent, env):
        super().post_episode(agent, env)
        self.best = max(self.best, self.rewards[-1])


class CountedEvaluate(Evaluate):
    calls = 0

    def post_act(self, agent, env):
        super().post_act(agent, env)
        self.calls += 1


class Purse(AbstractStopCondition):
    def __init__(self, goal):
        self.goal = goal

    def reset(self):
        self.earned = 0.0

    def __call__(self, agent, env):
        self.earned += abs(env.reward())
        return self.earned >= self.goal


class Bandit(AbstractPolicy):
    def __init__(self):
        self.values, self.last = np.zeros(3), None

    def plan(self, env):
        scores = self.values + self.rng.normal(size=3)
        return int(np.argmax(np.where(env.legal_action_space_mask(), scores, -np.inf)))

    def pre_act(self, env, action):
        self.last = action

    def post_act(self, env):
        self.values[self.last] += 0.3 * (env.reward() - self.values[self.last])


class CountingAgent(Agent):
    episodes = 0

    def post_episode(self, env):
        super().post_episode(env)
        self.episodes += 1


class CountingDQN(DQN):
    episodes = 0

    def post_episode(self, env):
        super().post_episode(env)
        self.episodes += 1


class Jitter(Pipe):
    calls = 0

    def process(self, values):
        if self.greedy:
            return values
        self.calls += 1
        return values + torch.tensor(self.rng.normal(0.0, 0.5, values.shape))


class InTurn(AbstractExplorer):
    """Favours each action in turn."""

    turn = 0

    def explore(self, outputs, mask, rng, step):
        self.turn += 1
        return self.greedy(outputs + 9 * np.eye(3)[self.turn % 3], mask)

    def greedy(self, outputs, mask):
        return np.where(True if mask is None else mask, outputs, -np.inf).argmax(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainQSettings(EpsilonSettings, ReplaySettings):
    tau: float = 0.05


class PlainQLearner(Learner):
    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.model.actor = self.network(spaces.n_actions)
        self.model.target = Target(self.model.actor)
        self.step = self.gradient_step(self.model.actor)
        self.rows_seen = 0

    def update(self, batch):
        self.rows_seen += len(batch)
        report = self.step(self.td_loss, batch, learning_rate=self.learning_rate)
        self.model.target.follow(self.settings.tau)
        return report

    def td_loss(self, batch):
        later = best_value(self.model.target(batch.next_observations), batch.next_masks)
        values = value_of(self.model.actor(batch.observations), batch.actions)
        return huber_loss(values, td_target(batch.rewards, batch.discounts, later)), {"q": values}


class TorchLearner(Learner):
    """Uses torch's own layers and optimiser."""

    def __init__(self, env, settings):
        super().__init__(env, settings)
        torch.manual_seed(0)
        self.model.actor = torch.nn.Linear(8, 3)
        self.optimiser = torch.optim.Adam(self.model.actor.parameters(), lr=0.05)

    def update(self, batch):
        values = value_of(self.model.actor(batch.observations), batch.actions)
        loss = (values - batch.rewards).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss.item()}


class PlainQ(Algorithm):
    @configured_by(PlainQSettings)
    def __init__(self, spaces, settings):
        policy = LearnedPolicy(PlainQLearner(spaces, settings), settings.explorer())
        super().__init__(policy, settings.trajectory(spaces))


class CloningLearner(OfflineLearner):
    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.model.actor = self.network(spaces.n_actions)
        self.step = self.gradient_step(self.model.actor)

    def update(self, batch):
        return self.step(self.distance, batch, learning_rate=self.learning_rate)

    def distance(self, batch):
        return (self.model.actor(batch.observations) - batch.actions).square().mean()


class Cloning(BaseAgent):
    @configured_by(OfflineSettings)
    def __init__(self, spaces, settings):
        super().__init__(CloningLearner(spaces, settings), GaussianNoise(0.2))


class Messages(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.speak = torch.nn.Linear(8, 2)

    def forward(self, observations):
        heard = sum(map(self.speak, observations.values()))
        return {player: torch.cat([own, heard], dim=1) for player, own in observations.items()}


def first_legal(env):
    return env.legal_action_space()[0]


def convolution():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(2, 2, 4, 4), torch.nn.Tanh(), torch.nn.Flatten())


class Walks(ArrayEnv):
    """Each lane walks along a line for seven steps, and may not step below 0."""

    def __init__(self, n):
        super().__init__(n)
        self.place, self.age = np.zeros(n), np.zeros(n, int)

    def reset(self, lanes):
        self.place[lanes], self.age[lanes] = self.rng.integers(3, size=lanes.sum()), 0

    def act(self, action):
        self.place += 2 * action - 1
        self.age += 1

    def state(self):
        return self.place[:, None]

    def reward(self):
        return self.place / 10

    def is_terminated(self):
        return self.age >= 7

    def legal_action_space_mask(self):
        return np.stack([self.place > 0, np.ones(self.n, bool)], axis=1)

    def state_space(self):
        return Box(0, 10, (1,))

    def action_space(self):
        return Discrete(2)


class StepCost(AbstractEnvWrapper):
    batched = True

    def __init__(self, env):
        super().__init__(env)
        self.steps = np.zeros(self.n)

    def reset(self, lanes):
        self.env.reset(lanes)
        self.steps[lanes] = 0

    def act(self, action):
        self.env.act(action)
        self.steps += self.active

    def reward(self):
        return self.env.reward() - 0.25 * self.steps

"""Scores with several players: python -m benchmarks.games [JOB]."""

import functools

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import nn

from benchmarks.jobs import UNSEEN, experiment_of, main
from rlcore import AbstractEnv, MultiAgentPolicy, RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore.algorithms import MAPPO, PPO
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make_vec
from rlcore.experiments.runs.recipe import Recipe


def tictactoe(seed):
    """The share of 1,000 games in each seat that the final agent loses to a random player."""
    experiment = experiment_of("selfplay-tictactoe", seed)
    experiment.run(seed=seed)
    agent, shares = experiment.agent.policies.agent, {}
    for seat, other in ("XO", "OX"):
        match = MultiAgentPolicy({seat: agent, other: RandomPolicy()})
        returns = evaluate(match, TicTacToeEnv(), 1000, seed=UNSEEN + seed, player=seat).returns
        shares |= {
            f"lost as {seat}": returns.count(-1) / 1000,
            f"won as {seat}": returns.count(1) / 1000,
        }
    return shares


def twostep(seed):
    """The greedy return with a central critic, and with a separate PPO for each player."""
    central = experiment_of("central-critic-twostep", seed)
    central.run(seed=seed)
    env = make_vec(TwoStepGameEnv, central.env.n)
    separate = {
        p: experiment_of("central-critic-twostep", 2 * seed + p, central=False) for p in (0, 1)
    }
    independent = MultiAgentPolicy({player: e.agent for player, e in separate.items()})
    run(independent, env, central.stop_condition, seed=seed)
    return {
        "central": evaluate(central.agent, central.env, 1, player=0).mean,
        "independent": evaluate(independent, env, 1, player=0).mean,
    }


def spread(seed):
    """The players' mean return over 100 episodes. Independent PPO has MAPPO's settings."""
    experiment, config = (
        experiment_of("mappo-spread", seed),
        Recipe("mappo-spread").config({}, None),
    )
    experiment.run(seed=seed)
    env = experiment.env
    independent = MultiAgentPolicy({player: config.agent(PPO, env) for player in env.players()})
    run(independent, env, experiment.stop_condition, seed=seed)
    agents = {"mappo": experiment.agent, "independent": independent, "random": RandomPolicy()}
    results = {
        name: evaluate(agent, env, 100, seed=UNSEEN + seed) for name, agent in agents.items()
    }
    return {name: float(np.mean(list(result.mean.values()))) for name, result in results.items()}


class Relay(AbstractEnv):
    """The seer sees one of four answers. Both are paid 1 if the speaker, who does not, gives it."""

    def players(self):
        return ["seer", "speaker"]

    def reset(self):
        self.answer, self.said = int(self.rng.integers(4)), None

    def act(self, action):
        self.said = action["speaker"]

    def state(self, player=None):
        return self.answer if player == "seer" else 4

    def reward(self, player=None):
        return float(self.said == self.answer)

    def is_terminated(self, player=None):
        return self.said is not None

    def state_space(self, player=None):
        return Discrete(5)

    def action_space(self, player=None):
        return Discrete(4)


class Channel(nn.Module):
    """Adds to each player's observation a learned message from all. It is silent at first."""

    def __init__(self, width, size=4):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, size))

    def forward(self, observations):
        message = sum(observations.values()) @ self.weight
        return {player: torch.cat([own, message], dim=1) for player, own in observations.items()}


def relay_score(seed, observer, steps=6000):
    """The share of 1,000 answers that MAPPO gets right."""
    env = make_vec(Relay, 8)
    agent = MAPPO(env, observer=observer, n_steps=16, n_epochs=5, learning_rate=3e-3)
    run(agent, env, StopAfterNSteps(steps), seed=seed)
    return evaluate(agent, env, 1000, seed=UNSEEN + seed, player="speaker").mean


def relay(seed):
    score = functools.partial(relay_score, seed)
    return {"with observer": score(Channel(5)), "without": score(None)}


if __name__ == "__main__":
    main({job.__name__: (job, 3) for job in (tictactoe, twostep, spread, relay)})

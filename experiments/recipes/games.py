"""Recipes with several players."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rlcore import AbstractEnv, AbstractPolicy, Experiment, MultiAgentPolicy, RandomPolicy
from rlcore._base import seeds
from rlcore._base.checks import UsageError, import_extra
from rlcore._persist.names import stored
from rlcore._persist.state import Stateful
from rlcore.algorithms import DQN, MAPPO, PPO, DQNSettings, MAPPOSettings, PPOSettings
from rlcore.algorithms.central_critic import FillInActions
from rlcore.envs import OpenSpielEnv, TicTacToeEnv, TwoStepGameEnv, make_vec
from rlcore.evaluation import Evaluation
from rlcore.experiments.recipes.envs import NamesItsEnv
from rlcore.experiments.recipes.training import Training, TrainingOnLanes
from rlcore.games import MCTS, League
from rlcore.learning.boards import ColumnScorer
from rlcore.wrappers import ObservationFunctionEnv, central_critic_observer


@dataclass(frozen=True, kw_only=True)
class TicTacToe(DQNSettings, Training):
    """Self-play on tic-tac-toe."""

    snapshot_every: int = 2_000
    """How many episodes lie between two snapshots."""
    snapshots: int = 5
    """How many of the latest snapshots to play against."""


@stored("pool", "agent", "every", "episodes")
class SelfPlay(Stateful):
    """Chooses the players. In half of the episodes, one of them is a snapshot of the agent."""

    def __init__(self, agent: AbstractPolicy, every: int, keep: int) -> None:
        self.agent, self.every, self.episodes = agent, every, 0
        self.pool: deque[AbstractPolicy] = deque(maxlen=keep)

    def __call__(self, env: AbstractEnv) -> dict[Any, AbstractPolicy]:
        """Return the next episode's policies, by player."""
        self.episodes += 1
        if self.episodes % self.every == 0:
            self.pool.append(self.agent.snapshot(greedy=False))
        line_up = dict.fromkeys(env.players(), self.agent)
        if self.pool and env.rng.random() < 0.5:
            seat = env.players()[int(env.rng.integers(2))]
            line_up[seat] = self.pool[env.rng.integers(len(self.pool))]
        return line_up


def _dread_losing(reward: float) -> float:
    """Triple a loss. Against opponents that explore, it would otherwise pay to risk one."""
    return 3 * reward if reward < 0 else reward


def selfplay_tictactoe(config: TicTacToe) -> Experiment:
    """Train DQN against itself and its snapshots, and score it as O against random play."""
    env = TicTacToeEnv()
    agent = config.agent(DQN, env, reward_transform=_dread_losing)
    training = MultiAgentPolicy(SelfPlay(agent, config.snapshot_every, config.snapshots))
    match = MultiAgentPolicy({"X": RandomPolicy(), "O": agent})
    return config.experiment(training, env, agent=lambda _: match, player="O")


@dataclass(frozen=True, kw_only=True)
class TwoStep(PPOSettings, TrainingOnLanes):
    """PPO on the two-step game."""

    central: bool = True
    """Show the critic what the other player sees and does. Without it, this is independent PPO."""


def central_critic_twostep(config: TwoStep) -> Experiment:
    """Train one PPO agent for both players. The safe branch pays 7, and cooperating pays 8."""
    env: AbstractEnv = make_vec(TwoStepGameEnv, config.lanes)
    if config.central:
        env = ObservationFunctionEnv(env, central_critic_observer)
    agent = config.agent(PPO, env, postprocess=FillInActions() if config.central else None)
    return config.experiment(agent, env, player=0)


@dataclass(frozen=True, kw_only=True)
class Spread(MAPPOSettings, TrainingOnLanes):
    """MAPPO on simple_spread."""


def simple_spread() -> Any:
    """Make mpe2's simple_spread, in which three players have 25 steps to cover three landmarks."""
    return import_extra("mpe2.simple_spread.simple_spread", "multiagent").parallel_env()


def mappo_spread(config: Spread) -> Experiment:
    """Train MAPPO on simple_spread, and score it by the mean of the players' returns."""
    env = make_vec(simple_spread, config.lanes)
    return config.experiment(config.agent(MAPPO, env), env, score=_mean_over_players)


def _mean_over_players(result: Evaluation) -> float:
    return float(sum(result.mean.values()) / len(result.mean))


@dataclass(frozen=True, kw_only=True)
class LeagueTraining(PPOSettings, Training):
    """PPO against itself and its snapshots."""

    lanes: int | None = None
    """How many games to play at once. With none it is 64, or fewer if the run is short."""
    snapshot_every: int | None = None
    """How many steps lie between two snapshots. With none it is 20,000, or a tenth of the run."""
    snapshots: int = 8
    """How many snapshots to keep."""

    def train(
        self, make: Callable[[], AbstractEnv], opponent: AbstractPolicy, **replaced: object
    ) -> Experiment:
        """Build the league. It is scored as the last player, with `opponent` as the others."""
        if not (players := (game := make()).players()):
            raise UsageError(f"A league needs a game with players; for {game!r}, use ppo.")
        filled = self.steps // (2 * self.n_steps * len(players))
        env = make_vec(make, self.lanes or min(max(filled, 1), 64))
        every = self.snapshot_every or min(max(self.steps // 10, 1), 20_000)
        league = League(self.agent(PPO, env, **replaced), every, self.snapshots)
        match = MultiAgentPolicy(dict.fromkeys(players, opponent) | {players[-1]: league.agent})
        return self.experiment(league, env, env=game, agent=lambda _: match, player=players[-1])


@dataclass(frozen=True, kw_only=True)
class AnyGame(LeagueTraining, NamesItsEnv):
    """A league on a user's game."""

    env: str = "rlcore.envs:TicTacToeEnv"
    """The game. Name its class, or a function that makes it, as my_file.py:name."""


def ppo_league(config: AnyGame) -> Experiment:
    """Train a league, and score it against random play."""
    return config.train(config.env_maker(), RandomPolicy())


def ppo_league_connect4(config: LeagueTraining) -> Experiment:
    """Train a league at OpenSpiel's Connect Four, and score it against `MCTS(25)`."""
    with seeds.globals_kept():
        torch.manual_seed(config.seed or 0)
        network = ColumnScorer()
    return config.train(functools.partial(OpenSpielEnv, "connect_four"), MCTS(25), network=network)

"""Lanes of games whose players take turns."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo.classic.tictactoe import tictactoe

from rlcore import (
    AbstractEnv,
    AbstractPolicy,
    Agent,
    IllegalActionError,
    MultiAgentPolicy,
    PerLane,
    PreActStage,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNSteps,
    current_run,
    evaluate,
    on,
    run,
)
from rlcore._persist.state import equal
from rlcore.algorithms import DQN, PPO
from rlcore.envs import KuhnPokerEnv, TicTacToeEnv, check_env, make_vec
from rlcore.hooks import Checkpoint, Evaluate, MultiAgentHook, TotalRewardPerEpisode
from rlcore.policies import AbstractTrajectory
from rlcore.wrappers import MaxTimeoutEnv, ObservationFunctionEnv


class Race(AbstractEnv):
    """Three players, one of whom may move twice or leave early. Each move pays everyone."""

    def __init__(self, sizes=(3, 3, 3)):
        self.sizes = sizes

    def players(self):
        return ("a", "b", "c")

    def current_player(self):
        return self.mover

    def reset(self):
        self.t, self.mover, self.left, self.last = 0, "a", set(), 0

    def act(self, action):
        self.t, self.last = self.t + 1, int(action) + 1
        self.left |= {"b"} if (self.mover, action) == ("b", 0) else set()
        staying = [player for player in self.players() if player not in self.left]
        self.mover = staying[int(self.rng.integers(len(staying)))]

    def state(self, player=None):
        return self.t + 10 * self.players().index(player or self.mover)

    def reward(self, player=None):
        return float(self.last * (1 + self.players().index(player or self.mover)))

    def is_terminated(self, player=None):
        return self.t >= 7 or player in self.left

    def legal_action_space(self, player=None):
        is_its_turn = (player or self.mover) == self.mover
        return [0, 1 + self.t % 2] if is_its_turn else []

    def state_space(self, player=None):
        return Discrete(30)

    def action_space(self, player=None):
        return Discrete(self.sizes[self.players().index(player or self.mover)])


class Diary(AbstractPolicy):
    """Plays by the state alone, and notes all that it is shown."""

    def __init__(self):
        self.notes = []

    def plan(self, env):
        legal = env.legal_action_space()
        return legal[int(np.sum(env.state()) + len(self.notes)) % len(legal)]

    def pre_episode(self, env):
        self.notes.append(("start", np.ravel(env.state()).tolist()))

    def post_act(self, env):
        ends = env.is_terminated(), env.is_truncated()
        mask = None if ends[0] else env.legal_action_space_mask().tolist()
        self.notes.append((np.ravel(env.state()).tolist(), env.reward(), *ends, mask))

    def post_episode(self, env):
        self.notes.append("end")


def seeded(build):
    """Lanes and single envs get other seeds from a run, so each is given the same here."""

    def factory():
        (env := build()).seed(3)
        return env

    return factory


GAMES = {
    "tic-tac-toe": TicTacToeEnv,
    "poker": KuhnPokerEnv,
    "race": Race,
    "other spaces": lambda: Race((3, 4, 5)),
    "cut off": lambda: MaxTimeoutEnv(Race(), 4),
}


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("reset", [None, ResetAfterNSteps(3)], ids=repr)
def test_each_player_is_shown_in_a_lane_what_it_is_in_a_single_game(game, reset):
    def play(env, lanes):
        team = {player: PerLane(Diary) for player in env.players()}
        hooks = {player: PerLane(TotalRewardPerEpisode) for player in env.players()}
        run(MultiAgentPolicy(team), env, StopAfterNSteps(41 * lanes), MultiAgentHook(hooks), reset)
        return [(team[p][lanes - 1].notes, hooks[p][lanes - 1].rewards) for p in team]

    factory = seeded(GAMES[game])
    assert play(make_vec(factory, 3), 3) == play(factory(), 1)


class Kept(AbstractTrajectory):
    def __init__(self):
        self.rows = {}

    def push(self, batch, streams):
        for row, seat in enumerate(streams):
            parts = batch.observations, batch.actions, batch.rewards, batch.next_observations
            self.rows.setdefault(seat, []).append([part[row].item() for part in parts])

    def batches(self):
        return iter(())


@pytest.mark.parametrize("reset", [None, lambda agent, env: env.t == 4])
def test_an_agent_in_all_seats_records_each_move_with_its_own_outcome(reset):
    def legal_by_time(env):
        return env.legal_action_space()[env.t % 3 > 0]

    def record(lanes):
        seeds = iter(lanes)

        def factory():
            (env := Race()).seed(next(seeds))
            return env

        env = make_vec(factory, len(lanes)) if len(lanes) > 1 else factory()
        run(
            agent := Agent(legal_by_time, Kept()),
            env,
            StopAfterNSteps(50 * len(lanes)),
            None,
            reset,
        )
        return agent.trajectory.rows

    together = record([0, 1, 2])
    for lane in range(3):
        assert all(together[lane, player] == rows for (_, player), rows in record([lane]).items())


def test_one_call_of_the_network_serves_both_seats_in_all_lanes():
    env, rows = make_vec(TicTacToeEnv, 8), []
    agent = PPO(env, hidden=(8,), n_steps=16)
    agent.policy.learner.model.actor.register_forward_hook(lambda *call: rows.append(len(call[2])))
    turns = []
    hook = on(PreActStage)(lambda agent, lane, action: turns.append(lane.current_player()))
    run(agent.for_evaluation(greedy=False), env, StopAfterNSteps(192), hook, seed=0)
    assert rows == [8] * (len(turns) // 8) and set(turns[-8:]) == {"X", "O"}


@pytest.mark.parametrize("processes", [False, 1])
def test_it_is_driven_by_hand(processes):
    with make_vec(TicTacToeEnv, 2, processes) as env:
        env.reset()
        env.act([4, 0])
        env.reset(1)
        assert env.current_player() == ["O", "X"] == [lane.current_player() for lane in env]
        assert env.state()[0].nonzero()[0].tolist() == [13] and not env.state()[1].any()
        assert (
            env.state("X")[0].nonzero()[0].tolist() == [4] == list(env[0].state("X").nonzero()[0])
        )
        assert env.legal_action_space_mask().sum(axis=1).tolist() == [8, 9]
        assert env.copy().current_player() == ["O", "X"]
        assert MultiAgentPolicy({"X": lambda env: 1, "O": lambda env: 2}).plan(env) == [2, 1]


def test_an_illegal_move_is_refused_with_its_lane():
    with pytest.raises(IllegalActionError, match="action 4 in lane 0 is not legal"):
        run(lambda env: 4, make_vec(TicTacToeEnv, 2))


@pytest.mark.parametrize("game", [TicTacToeEnv, tictactoe.env])
def test_returns_are_those_of_the_game(game):
    check_env(env := make_vec(game, 4))
    first, second = evaluate(RandomPolicy(), env, 40, seed=0).returns.values()
    assert set(first) == {-1, 0, 1} and first == [-total for total in second]


@pytest.mark.parametrize(
    "build",
    [
        lambda env: DQN(env, hidden=(8,), learning_starts=20, buffer_size=500),
        lambda env: PPO(env, hidden=(8,), n_steps=4, n_epochs=1),
    ],
)
def test_it_resumes_exactly_and_evaluation_changes_nothing(tmp_path, build):
    def script(folder, steps, *hooks):
        agent = build(env := make_vec(TicTacToeEnv, 3))
        run(
            agent,
            env,
            StopAfterNSteps(150) | crash_at(steps),
            [*hooks, Checkpoint(tmp_path / folder, every=12)],
            seed=0,
        )
        return agent.policy.learner.model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        script("parts", 70)
    whole = script("whole", None)
    assert equal(script("parts", None), whole)
    assert equal(script("judged", None, Evaluate(every=30, episodes=2)), whole)


def crash_at(step):
    def crash(agent, env):
        if step is not None and current_run().step > step:
            raise KeyboardInterrupt

    return crash


def test_an_observation_function_goes_inside_the_factory():
    with pytest.raises(ValueError, match="take turns.*inside"):
        ObservationFunctionEnv(make_vec(TicTacToeEnv, 2), lambda agent_obs, **kwargs: agent_obs)


def test_a_game_that_is_over_is_not_asked_who_is_to_move():
    class Strict(TicTacToeEnv):
        def current_player(self):
            assert self.active_players(), "nobody is to move"
            return super().current_player()

    hook = run(RandomPolicy(), make_vec(Strict, 2), StopAfterNSteps(40), TotalRewardPerEpisode())
    assert len(hook.rewards["X"]) >= 4

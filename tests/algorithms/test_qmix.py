import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from rlcore import (
    AbstractEnv,
    MultiAgentPolicy,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    evaluate,
    run,
)
from rlcore.algorithms import QMIX, VDN
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make, make_vec

AT_RANDOM = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}


@pytest.mark.parametrize(("algorithm", "found"), [(VDN, 7), (QMIX, 8)])
def test_the_two_step_game(algorithm, found):
    env = make_vec(TwoStepGameEnv, 8)
    pace = {"learning_starts": 100, "train_freq": 8, "target_update_interval": 200}
    agent = algorithm(env, hidden=(32,), learning_rate=5e-3, batch_size=64, **pace, **AT_RANDOM)
    run(agent, env, StopAfterNSteps(6_000), seed=0)
    assert evaluate(agent, env, 1).mean == {0: found, 1: found}
    safe = agent.value({0: 1, 1: 5, "global_state": [0, 1, 0, 0]})
    assert safe == pytest.approx({0: 7, 1: 7}, abs=0.3)
    assert agent.action_values({1: 6}, {1: [False, True]})[1][0] == -np.inf


class Thinning(AbstractEnv):
    """Player p leaves after step p + 1, and the last is cut off. Step t pays it t + p."""

    def players(self):
        return (0, 1, 2)

    def reset(self):
        self.t = 0

    def act(self, action):
        self.t += 1

    def state(self, player=None):
        return self.t

    def reward(self, player=None):
        return float(self.t + player)

    def is_terminated(self, player=None):
        return player < 2 and self.t > player

    def is_truncated(self, player=None):
        return self.t > 2

    def legal_action_space(self, player=None):
        return [] if self.is_terminated(player) else [player]

    def state_space(self, player=None):
        return Discrete(4)

    def action_space(self, player=None):
        return Discrete(3)


@pytest.mark.parametrize("lanes", [None, 1])
def test_a_row_holds_the_players_that_are_in_the_game(lanes):
    env = make_vec(Thinning, lanes) if lanes else Thinning()
    run(agent := VDN(env, buffer_size=9), env, StopAfterNEpisodes(1))
    rows = agent.trajectory.buffer[:]
    assert rows.observations["present"].tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert rows.next_observations["present"].tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 1]]
    assert rows.actions.tolist() == [[0, 1, 2], [0, 1, 2], [0, 0, 2]]
    assert rows.rewards.tolist() == [2, 3.5, 5]
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 0, 0], [0, 0, 1])
    assert rows.masks[0].reshape(3, 3).tolist() == np.eye(3).tolist()
    assert agent.policy.learner.steps == 3


def test_the_team_is_the_seats_that_it_holds():
    env = Thinning()
    agent = QMIX(env, buffer_size=9, learning_starts=1, train_freq=1, batch_size=4)
    run(MultiAgentPolicy({0: agent, 1: agent, 2: RandomPolicy()}), env, StopAfterNEpisodes(1))
    rows = agent.trajectory.buffer[:]
    assert (rows.rewards.tolist(), rows.terminated.tolist()) == ([1.5, 3], [0, 1])
    assert agent.policy.learner.updates == 2


def test_vdns_loss_by_hand():
    run(agent := VDN(env := Thinning(), buffer_size=9, gamma=0.5), env, StopAfterNEpisodes(1))
    learner, rows = agent.policy.learner, agent.trajectory.buffer[:]
    learner.model.target.follow()

    def team(t, players):
        return sum(agent.action_values({p: t}, {p: [True] * 3})[p][p] for p in players)

    now = np.array([team(0, [0, 1, 2]), team(1, [1, 2]), team(2, [2])])
    after = np.array([team(1, [1, 2]), team(2, [2]), team(3, [2])])
    errors = learner.td_loss(learner.prepare(rows))[1]["errors"]
    assert errors.tolist() == pytest.approx(rows.rewards + 0.5 * after - now, abs=1e-5)


def test_the_mixed_value_rises_with_each_players():
    mixer = QMIX(TwoStepGameEnv(), seed=0).policy.learner.model.mixer
    values = torch.randn(100, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    mixer(values, {"global": torch.eye(4).repeat(25, 1)}).sum().backward()
    assert (values.grad > 0).all()


def test_mistakes():
    with pytest.raises(ValueError, match="QMIX needs an env with several players.*use DQN"):
        QMIX(make("CartPole-v1"))
    with pytest.raises(ValueError, match="VDN needs players that act at once"):
        VDN(TicTacToeEnv())


def test_vdn_moves_its_target_part_of_the_way_though_its_mixer_has_no_weights():
    agent = VDN(env := TwoStepGameEnv(), tau=0.5, target_update_interval=2, learning_starts=50)
    model = agent.policy.learner.model
    online, target = next(model.actor.parameters()), next(model.target.parameters())
    online.detach().fill_(1), target.fill_(0)
    run(agent, env, StopAfterNSteps(2), seed=0)
    assert (target == 0.5).all()

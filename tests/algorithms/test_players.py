"""The algorithms in games."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.games import Channel, Relay, relay_score
from rlcore import MultiAgentPolicy, RandomPolicy, StopAfterNSteps, evaluate, load, run
from rlcore.algorithms import DQN, MAPPO, PPO, FillInActions
from rlcore.envs import KuhnPokerEnv, TicTacToeEnv, TwoStepGameEnv, as_env, make, make_vec
from rlcore.hooks import DoEveryNSteps
from rlcore.wrappers import ObservationFunctionEnv, central_critic_observer
from tests.algorithms.entries import same_state, weights
from tests.envs.zoo import connect_four, spread

QUICK = {
    DQN: {"hidden": (8,), "learning_starts": 20, "batch_size": 8, "train_freq": 8},
    PPO: {"hidden": (8,), "n_steps": 16, "n_epochs": 1},
}


def test_the_losers_last_transition_is_terminal_and_from_its_own_side():
    env, moves = TicTacToeEnv(), iter([0, 3, 1, 4, 2])
    agent = DQN(env)
    agent.policy.plan = lambda view: next(moves)
    run(MultiAgentPolicy({"X": lambda view: next(moves), "O": agent}), env)
    rows = agent.trajectory.buffer[:]
    assert (rows.rewards.tolist(), rows.terminated.tolist()) == ([0, -1], [False, True])
    assert rows.next_observations[1].nonzero()[0].tolist() == [3, 4, 9, 10, 11]


def test_one_agent_in_both_seats_keeps_their_episodes_apart():
    agent = DQN(TicTacToeEnv())
    run(agent, TicTacToeEnv(), StopAfterNSteps(60), seed=0)
    buffer = agent.trajectory.buffer
    rows, followers = buffer[:], buffer.followers[: len(buffer)]
    linked = followers >= 0
    assert len(buffer) == 60
    assert np.array_equal(linked, ~(rows.terminated | rows.truncated))
    assert np.array_equal(rows.next_observations[linked], rows.observations[followers[linked]])


@pytest.mark.parametrize("algorithm", QUICK)
def test_trains_unchanged_on_connect_four(algorithm):
    agent = algorithm(connect_four(), **QUICK[algorithm])
    run(agent, connect_four(), StopAfterNSteps(101), seed=0)
    assert agent.policy.learner.steps == 101
    assert np.isfinite(agent.policy.learner.loss)


def test_a_waiting_player_that_is_cut_off_bootstraps_without_a_mask():
    agent = DQN(connect_four())
    run(agent, connect_four(), StopAfterNSteps(3), seed=0)
    rows = agent.trajectory.buffer[:]
    assert rows.truncated.tolist() == [False, True, True]
    assert rows.next_masks.all()


@pytest.mark.parametrize("algorithm", QUICK)
def test_evaluating_another_line_up_leaves_self_play_bit_identical(algorithm):
    def self_play(evaluating):
        env, pool, results = TicTacToeEnv(), [], []
        agent = algorithm(env, 0, **QUICK[algorithm])

        def line_up(env):
            if env.rng.random() < 0.3:
                pool.append(agent.snapshot(greedy=False))
            return {"X": agent, "O": [agent, *pool][env.rng.integers(len(pool) + 1)]}

        @DoEveryNSteps(25).do
        def versus_random(t, _, env):
            results.append(evaluate(MultiAgentPolicy({"X": RandomPolicy(), "O": agent}), env, 3))

        hook = versus_random if evaluating else None
        run(MultiAgentPolicy(line_up), env, StopAfterNSteps(200), hook, seed=0)
        assert len(results) == 8 * evaluating and len(pool) > 1
        return agent.state_dict()

    assert same_state(self_play(True), self_play(False))


def central(lanes=None):
    env = TwoStepGameEnv() if lanes is None else make_vec(TwoStepGameEnv, lanes)
    return ObservationFunctionEnv(env, central_critic_observer)


@pytest.mark.parametrize("lanes", [None, 3])
def test_the_critic_sees_what_the_other_really_played(lanes):
    env, batches = central(lanes), []
    agent = PPO(env, postprocess=FillInActions(), n_steps=6, n_epochs=1)
    learner = agent.policy.learner
    learner.update = lambda batch: batches.append(batch) or 0.0

    def other(view):  # Plays 1 in the first step and 0 in the second.
        return int(view.state()["own_obs"] == 4)

    run(MultiAgentPolicy({0: agent, 1: other}), env, StopAfterNSteps(6 * (lanes or 1)), seed=0)
    (batch,) = batches
    first = batch.observations["own_obs"][:, 0] == 1
    assert first.sum() == len(batch) / 2
    assert (batch.observations["opponent_action"][first] == torch.tensor([0, 1])).all()
    assert (batch.observations["opponent_action"][~first] == torch.tensor([1, 0])).all()
    assert (batch.next_observations["opponent_action"][first] == torch.tensor([1, 0])).all()


def test_the_other_fields_reach_the_critic_but_cannot_change_an_action(tmp_path):
    env = central(2)
    trained = PPO(env, postprocess=FillInActions(), n_steps=8, normalize_observations=True)
    run(trained, env, StopAfterNSteps(64), seed=0)
    trained.save(tmp_path / "a")
    agent, rng = load(tmp_path / "a"), np.random.default_rng(0)
    assert agent.settings.postprocess == FillInActions()
    others = {
        "opponent_obs": rng.normal(0, 9, (50, 8)),
        "opponent_action": rng.normal(0, 9, (50, 2)),
    }
    observations, model = {"own_obs": np.full(50, 2), **others}, agent.policy.learner.model
    inputs = model.inputs({key: torch.from_numpy(x) for key, x in observations.items()})
    outputs = agent.policy.learner.outputs(observations)
    assert np.ptp(outputs, axis=0).max() < 1e-7
    assert model.critic(inputs).std() > 0.01


def test_fill_in_actions_needs_the_observer_and_simultaneous_players():
    with pytest.raises(ValueError, match="central_critic_observer"):
        PPO(TwoStepGameEnv(), postprocess=FillInActions())
    turns = ObservationFunctionEnv(KuhnPokerEnv(), central_critic_observer)
    with pytest.raises(ValueError, match="act at once"):
        run(PPO(turns, postprocess=FillInActions()), turns)


@pytest.mark.parametrize("env", [spread, lambda: make_vec(spread, 2), TicTacToeEnv, connect_four])
def test_mappo_trains_in_every_kind_of_game(env):
    env = as_env(env())
    agent = MAPPO(env, **QUICK[PPO])
    run(agent, env, StopAfterNSteps(70), DoEveryNSteps(50, lambda t, a, e: run(a, e)), seed=0)
    assert agent.policy.learner.updates >= 2


def test_mappos_actor_reads_one_player_and_its_critic_all():
    env = as_env(spread())
    env.reset()
    agent, states = MAPPO(env, 0), env.state()
    assert agent.predict({"agent_1": states["agent_1"]}) == {
        "agent_1": agent.predict(states)["agent_1"]
    }
    model = agent.policy.learner.model
    observation = torch.utils._pytree.tree_map(
        torch.from_numpy, agent.policy.observe(env.view("agent_0"))
    )
    x = model.inputs(observation)
    for part in (x["all"][2], x["global"]):
        logits, value = model.actor(x), model.critic(x)
        part += 1
        assert torch.equal(model.actor(x), logits) and model.critic(x) != value


def test_a_learned_observer_carries_the_answer_and_without_one_it_is_chance():
    assert relay_score(0, Channel(5)) == 1
    assert relay_score(0, None, steps=2500) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("make_observer", [lambda: Channel(5), lambda: nn.Conv1d(2, 2, 1)])
def test_the_observer_is_trained_and_saved(make_observer, tmp_path):
    observer, env = make_observer(), make_vec(Relay, 4)
    before, agent = observer.weight.detach().clone(), MAPPO(env, observer=observer, n_steps=8)
    run(agent, env, StopAfterNSteps(64), seed=0)
    assert not torch.equal(observer.weight, before)
    agent.save(tmp_path / "a")
    with pytest.raises(ValueError, match="observer="):
        load(tmp_path / "a")
    loaded = load(tmp_path / "a", observer=make_observer())
    assert same_state(weights(loaded), weights(agent))
    with pytest.raises(TypeError, match="all of them"):
        loaded.predict({"speaker": 4})


def test_mappo_names_what_it_cannot_take():
    with pytest.raises(ValueError, match="use PPO"):
        MAPPO(make("CartPole-v1"))
    with pytest.raises(ValueError, match="observer failed"):
        MAPPO(Relay(), observer=nn.Linear(99, 2))
    with pytest.raises(ValueError, match="plays a game of"):
        run(MAPPO(Relay()), TwoStepGameEnv())

"""PPO and MAPPO with a memory."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import AbstractEnv, PostActStage, PreActStage, StopAfterNSteps, evaluate, on, run
from rlcore.algorithms import MAPPO, PPO, FillInActions
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make_vec
from rlcore.games import League, exploitability
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.learning.recurrent import Cell, Sequences, chains_of, sequences_in
from rlcore.wrappers import ObservationFunctionEnv, central_critic_observer
from tests.algorithms.entries import same_state, weights
from tests.learning.onnx_check import assert_export_matches
from tests.probes import Tempting, Wander

SMALL = {"hidden": (16,), "n_steps": 16, "batch_size": 32, "n_epochs": 2}
kinds = pytest.mark.parametrize("memory", ["lstm", "gru"])


class Cue(AbstractEnv):
    """The first state shows the answer, which is due three to five steps later."""

    def reset(self):
        self.answer, self.t, self.paid = int(self.rng.integers(2)), 0, 0.0
        self.length = int(self.rng.integers(3, 6))

    def act(self, action):
        self.t += 1
        self.paid = float(self.is_terminated() and action == self.answer)

    def state(self):
        return np.float32([(2 * self.answer - 1) * (self.t == 0), self.t == self.length - 1])

    def reward(self):
        return self.paid

    def is_terminated(self):
        return self.t == self.length

    def state_space(self):
        return Box(-1, 1, (2,))

    def action_space(self):
        return Discrete(2)


@pytest.mark.parametrize(
    ("memory", "shared", "score"), [("lstm", False, 1), ("gru", True, 1), (None, False, 0.5)]
)
def test_only_a_memory_recalls_the_cue(memory, shared, score):
    env = make_vec(Cue, 8)
    settings = SMALL | {"batch_size": 64, "n_epochs": 4, "learning_rate": 1e-2}
    agent = PPO(env, memory=memory, share_features=shared, **settings)
    run(agent, env, StopAfterNSteps(2_500), seed=0)
    assert evaluate(agent, make_vec(Cue, 5), 100, seed=1).mean == pytest.approx(score, abs=0.12)
    assert_export_matches(agent, rows=50)


class LongCue(Cue):
    """The answer is due at the eighth step, and until then only waiting is legal."""

    def reset(self):
        super().reset()
        self.length = 8

    def action_space(self):
        return Discrete(3)

    def legal_action_space_mask(self):
        return np.array([self.t == 7, self.t == 7, self.t != 7])


@kinds
def test_a_cue_lasts_eight_steps_from_the_start_and_is_learned(memory):
    agent = PPO(env := make_vec(LongCue, 16), memory=memory, seed=0, n_steps=8, batch_size=128)
    learner, gaps = agent.policy.learner, []
    memories = learner.blank_memory(2, acting_only=True)
    for step in range(8):
        memories = learner.remembering(np.float32([[1, 0], [-1, 0]]) * (step == 0), memories)[1]
        gaps.append(np.linalg.norm(memories[0] - memories[1]))
    assert gaps[-1] > 0.1 * gaps[0]  # Gates that start half open leave 0.03 of it.
    run(agent, env, StopAfterNSteps(2_000), seed=0)
    assert evaluate(agent, LongCue(), 20, seed=1).mean == 1


@kinds
def test_a_cell_is_torchs_step_by_step_and_along_sequences(memory):
    cell, theirs = Cell(memory, 3), getattr(torch.nn, memory.upper())(3, 3)
    for mine, other in zip(
        [
            cell.of_input[0].weight,
            cell.of_memory[0].weight,
            cell.of_input[0].bias,
            cell.of_memory[0].bias,
        ],
        theirs.parameters(),
        strict=True,
    ):
        mine.data.copy_(other)
    x, state = torch.randn(5, 3), torch.zeros(1, cell.memory_size)
    steps = [state := cell(row[None], state) for row in x]
    assert torch.allclose(torch.cat(steps)[:, :3], theirs(x)[0], atol=1e-6)
    before = torch.cat([torch.zeros(1, cell.memory_size), *steps[:-1]])
    cut = Sequences(*map(torch.from_numpy, sequences_in(np.arange(5), np.array([1, -1, 3, 4, -1]))))
    assert torch.allclose(cell.along(x, before, cut), theirs(x)[0], atol=1e-6)


def test_interleaved_lanes_are_sorted_into_their_episodes():
    followers = np.array([2, 3, -1, 5, 6, -1, -1])
    assert [chain.tolist() for chain in chains_of(followers)] == [[0, 2], [1, 3, 5], [4, 6]]


GAMES = {
    "masked lanes": (PPO, lambda: make_vec(Tempting, 3)),
    "turns": (PPO, TicTacToeEnv),
    "turns on lanes": (PPO, lambda: make_vec(TicTacToeEnv, 3)),
    "a team on lanes": (MAPPO, lambda: make_vec(TwoStepGameEnv, 3)),
    "a team that takes turns": (MAPPO, TicTacToeEnv),
}


@pytest.mark.parametrize("name", GAMES)
def test_training_on_sequences_meets_what_acting_met(name):
    algorithm, make = GAMES[name]
    agent, batches = algorithm(env := make(), memory="lstm", learning_rate=0, **SMALL), []
    learner = agent.policy.learner
    learner.update = lambda batch, own=learner.update: batches.append(batch) or own(batch)
    run(agent, env, StopAfterNSteps(250), seed=0)
    assert batches and abs(learner.metrics["approx_kl"]) < 1e-9
    batch = batches[-1]
    memory, links = batch.notes["memory"], batch.followers
    after = learner.model.actor(batch.observations, memory[:, :32])[1]
    assert torch.allclose(memory[links[links >= 0], :32], after[links >= 0], atol=1e-5)
    firsts = [chain[0] for chain in chains_of(links.numpy())]
    assert (memory[firsts].abs().sum(1) == 0).sum() >= len(firsts) - 6  # But for those under way.


def test_with_normalisation_each_update_starts_at_the_policy_that_acted():
    env = make_vec("Pendulum-v1", 2)
    settings = {"hidden": (16,), "n_steps": 32, "batch_size": 8, "n_epochs": 1, "log_std_init": -3}
    agent = PPO(env, memory="gru", learning_rate=0, normalize_observations=True, **settings)
    for updates in (1, 2):
        run(agent, env, StopAfterNSteps(64), seed=0)
        assert abs(agent.policy.learner.metrics["approx_kl"]) < 1e-7
        assert agent.policy.learner.model.inputs.parts[0].count == 64 * updates


def test_it_learns_under_torchs_precision_setting(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    run(agent := PPO(Cue(), memory="lstm", **SMALL), Cue(), StopAfterNSteps(40), seed=0)
    assert agent.policy.learner.updates and torch.backends.cudnn.enabled


def test_a_hook_that_asks_for_a_plan_or_chances_leaves_the_memory_alone():
    def train(hook):
        agent = PPO(env := Wander(), memory="gru", **SMALL)
        run(agent, env, StopAfterNSteps(40), hook, seed=0)
        return weights(agent)

    @on(PostActStage)
    def ask(agent, env):
        state = agent.policy.rng.bit_generator.state
        agent.plan(env)
        agent.policy.rng.bit_generator.state = state
        assert agent.prob(env).sum() == pytest.approx(1)

    assert same_state(train(ask), train(None))


def test_a_controller_follows_an_evaluation_and_predict_says_that_it_does_not():
    agent, seen = PPO(Cue(), memory="lstm", seed=0, **SMALL), []
    agent.policy.learner.model.actor.after[0].weight.data.normal_(generator=torch.Generator())
    watch = on(PreActStage)(lambda _, env, action: seen.append((env.t, env.state(), action)))
    evaluate(agent, Cue(), 20, seed=0, hook=watch)
    controller = agent.controller()
    for t, state, action in seen:
        if t == 0:
            controller.reset()
        assert controller(state) == action
    assert len({action for t, state, action in seen if not state.any()}) == 2
    with pytest.raises(ValueError, match="remembers 1 streams, and got 3"):
        controller(np.zeros((3, 2)))
    with pytest.raises(ValueError, match=r"use agent\.controller\(\)"):
        agent.predict(seen[0][1])
    with pytest.raises(ValueError, match="value can't know the episode"):
        agent.value(seen[0][1])


def test_a_league_with_memories_resumes_exactly(tmp_path):
    def train(folder, steps):
        env = make_vec(TicTacToeEnv, 2)
        league = League(PPO(env, memory="gru", **SMALL), every=30, size=2)
        run(league, env, StopAfterNSteps(steps), Checkpoint(tmp_path / folder), seed=0)
        return weights(league.agent)

    train("parts", 74)
    assert same_state(train("parts", 200), train("whole", 200))


def test_what_cannot_follow_a_memory_says_so():
    game = ObservationFunctionEnv(TwoStepGameEnv(), central_critic_observer)
    with pytest.raises(ValueError, match="FillInActions can't work with memory"):
        PPO(game, memory="lstm", postprocess=FillInActions())
    with pytest.raises(ValueError, match="memory needs the features"):
        PPO(Cue(), memory="lstm", network=torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"memory must be one of \['lstm', 'gru'\]"):
        PPO(Cue(), memory="LSTM")
    with pytest.warns(UserWarning, match="compile=True does not cover memory"):
        PPO(Cue(), memory="gru", compile=True)
    fixed = PPO(Cue(), memory="gru").snapshot()
    with pytest.raises(ValueError, match="hears of no episode's start"):
        run(lambda env: fixed.plan(env), Cue())
    with pytest.raises(ValueError, match="has a memory, and prob"):
        exploitability(PPO(TicTacToeEnv(), memory="gru"), TicTacToeEnv())


@pytest.mark.parametrize("way", ["assigned", "resumed"])
def test_prob_still_knows_the_episode_after_a_setting_is_assigned_or_a_resume(way, tmp_path):
    def ask(t, agent, env):
        if way == "assigned":
            agent.gamma = 0.5
        totals.append(agent.prob(env).sum())

    totals = []
    for steps in (2, 4):
        agent = PPO(env := LongCue(), memory="gru", **SMALL)
        hooks = [DoEveryNSteps(1, ask), *[Checkpoint(tmp_path)] * (way == "resumed")]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
    assert totals == pytest.approx([1] * (4 if way == "resumed" else 6))

"""Outside a run, the mask is the given one, or else the observation's, or else it is asked for."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rlcore import Dataset, RandomPolicy, StopAfterNSteps, fit, load, run
from rlcore._base.checks import UsageError
from rlcore.algorithms import DQN, MAPPO, PPO, QMIX, SAC, TD3, QLearning
from rlcore.envs import as_env, make_vec
from rlcore.envs.adapters.from_gymnasium import MASK_METHODS
from rlcore.offline import BC, CQL
from rlcore.policies import Spaces
from rlcore.wrappers import ActionTransformedEnv
from tests.algorithms.entries import Solo
from tests.learning.onnx_check import Exported
from tests.policies.test_asking import MASK, WORDS, Arms, Valve

REPLAY = {"hidden": (8,), "batch_size": 4, "learning_starts": 4}
ROLLOUT = {"hidden": (8,), "n_steps": 4, "n_epochs": 1}
SMALL = {PPO: ROLLOUT, MAPPO: ROLLOUT, QLearning: {"learning_rate": 1}}


def trained(cls, env, steps=12):
    run(agent := cls(env, **SMALL.get(cls, REPLAY)), env, StopAfterNSteps(steps), seed=0)
    return agent


class Toll(gymnasium.Env):
    """Four steps that each cost 1. Action 0 is never legal, and the other two take turns."""

    observation_space, action_space = Discrete(5), Discrete(3)

    def legal(self):
        return np.int8([0, self.t % 2, 1 - self.t % 2])

    def look(self):
        return self.t

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        assert self.legal()[action]
        self.t += 1
        return self.look(), -1.0, self.t == 4, False, {}


class Shown(Toll):
    observation_space = Dict(observation=Discrete(5), action_mask=MultiBinary(3))

    def look(self):
        return {"observation": self.t, "action_mask": self.legal()}


class Hidden(Toll):
    action_masks = Toll.legal


LAST = {"observation": 3, "action_mask": np.int8([0, 1, 0])}


def test_values_count_only_legal_actions():
    shown, hidden = trained(QLearning, Shown()), trained(QLearning, Hidden())
    assert shown.value(LAST) == hidden.value(3, [0, 1, 0]) == hidden.value(3, mask=[0, 1, 0]) == -1
    assert shown.action_values(LAST).tolist() == [-np.inf, -1, -np.inf]
    assert shown.value(LAST, [1, 1, 1]) == 0 and shown.predict(LAST, [0, 0, 1]) == 2
    for ask in (hidden.predict, hidden.value, hidden.action_values, hidden.controller()):
        with pytest.raises(UsageError, match="Pass mask="):
            ask(3)


def test_a_critics_value_needs_no_mask():
    agent = trained(PPO, Hidden())
    assert agent.value(3) == agent.value(3, [0, 1, 0])


def test_each_row_of_a_batch_has_its_own_mask_and_one_may_have_ended():
    agent = trained(DQN, make_vec(Shown, 2))
    rows = {"observation": [0, 1, 4], "action_mask": [[0, 0, 1], [0, 1, 0], [0, 0, 0]]}
    assert agent.predict(rows)[:2].tolist() == agent.predict(rows, greedy=False)[:2].tolist()
    assert agent.predict(rows)[:2].tolist() == [2, 1]
    with pytest.raises(UsageError, match="mask is empty"):
        agent.predict({"observation": 4, "action_mask": [0, 0, 0]})


def test_a_mask_that_the_state_space_leaves_out_is_used():
    assert DQN(Spaces(Dict(observation=Discrete(5)), Discrete(3))).predict(LAST) == 1


def test_a_mask_in_the_observation_that_was_not_the_envs_is_not_trusted():
    agent = trained(DQN, ActionTransformedEnv(as_env(Shown()), lambda a: 2 - a, Discrete(3)))
    with pytest.raises(UsageError, match="Pass mask="):
        agent.predict(LAST)


def test_no_mask_is_needed_if_training_met_no_illegal_action():
    free = type("Free", (Toll,), {"legal": lambda _: np.ones(3), "action_masks": lambda _: [1] * 3})
    agent = trained(DQN, free())
    run(agent, Hidden(), learn=False)
    assert agent.predict(0) == agent.predict(0, [1, 1, 1])


def test_listed_actions_need_their_mask():
    agent = trained(DQN, Arms(WORDS))
    assert agent.predict(0, [0, 0, 0, 1]) == "d"
    with pytest.raises(UsageError, match="Pass mask="):
        agent.predict(0)


def test_a_padded_mask_in_the_observation_is_used_and_its_file_asks_for_one(tmp_path):
    state = Dict(action_mask=MultiBinary((2, 3)))
    agent = PPO(Spaces(state, MultiDiscrete([2, 3])), seed=0)
    assert agent.predict({"action_mask": [[0, 1, 0], [0, 0, 1]]}).tolist() == [1, 2]
    agent.export(tmp_path / "a.onnx")
    assert not Exported(tmp_path / "a.onnx").metadata["inputs"][-1]["optional"]


def test_a_file_uses_a_given_mask_before_the_observations(tmp_path):
    agent, rows = trained(DQN, Shown()), {key: [value] for key, value in LAST.items()}
    agent.export(tmp_path / "a.onnx")
    assert Exported(tmp_path / "a.onnx")(rows, [[1, 0, 0]]) == 0
    agent.export(tmp_path / "a.onnx", mask=False)
    assert "mask" not in (file := Exported(tmp_path / "a.onnx")).names and file(rows) == 1
    with pytest.raises(UsageError, match="Leave mask=False out"):
        trained(DQN, Hidden()).export(tmp_path / "a.onnx", mask=False)


@pytest.mark.parametrize("cls", [SAC, TD3, PPO])
def test_a_narrower_box_is_asked_for(cls, tmp_path):
    agent, legal = trained(cls, env := Valve()), Box(np.float32([9, 9]), np.float32([9, 9]))
    with pytest.raises(UsageError, match="Pass mask=, the legal Box"):
        agent.predict([0.5])
    assert agent.predict([0.5], env.action_space()) not in legal
    if cls is not PPO:
        x, actions = torch.tensor([[0.5]]), torch.full((1, 2), 0.8)
        expected = agent.policy.learner.model.critics(x, actions).min().item()
        assert agent.value([0.5], legal) == pytest.approx(expected)
    agent.export(tmp_path / "a.onnx")
    inputs = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
    assert [each.name for each in inputs] == ["observation", "low", "high"]


@pytest.mark.parametrize("cls", [MAPPO, QMIX])
def test_teams_follow_the_rule(cls, tmp_path):
    shown, hidden = (trained(cls, Solo(as_env(env))) for env in (Shown(), Hidden()))
    assert shown.predict({"solo": LAST}) == hidden.predict({"solo": 3}, {"solo": [0, 1, 0]})
    assert shown.predict({"solo": LAST}) == {"solo": 1}
    shown.export(tmp_path / "a.onnx")
    rows = {"observation": [0, 0], "action_mask": [[1, 0, 0], [0, 0, 1]]}
    assert Exported(tmp_path / "a.onnx")(rows, player=[0, 0]).tolist() == [0, 2]
    for ask in [hidden.predict, *[hidden.value, hidden.action_values] * (cls is QMIX)]:
        with pytest.raises(UsageError, match="Pass mask="):
            ask({"solo": 3})
    if cls is QMIX:
        each = [hidden.value({"solo": 3}, {"solo": mask})["solo"] for mask in np.eye(3)]
        assert len(set(each)) == 3
        assert hidden.value({"solo": 3}, {"solo": [1, 1, 1]})["solo"] == max(each)


@pytest.mark.parametrize("cls", [BC, CQL, DQN])
def test_an_agent_that_was_fitted_to_masks_needs_them(cls, tmp_path):
    zeros, ends, legal = np.zeros((8, 1), np.float32), np.ones(8, bool), np.tile(MASK, (8, 1))
    steps = zeros, np.zeros(8, int), np.ones(8), zeros, ends, ~ends
    data = Dataset(*steps, masks=legal, next_masks=legal, action_space=Discrete(4))
    fit(agent := cls(data, hidden=(8,), batch_size=4), data, StopAfterNSteps(2), seed=0)
    agent.save(tmp_path / "agent")
    for each in (agent, load(tmp_path / "agent")):
        assert each.controller()([0.0], [0, 0, 1, 0]) == 2
        with pytest.raises(UsageError, match="Pass mask="):
            each.controller()([0.0])


def test_a_pettingzoo_observation_holds_its_mask():
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    agent = trained(DQN, tictactoe.env())
    (game := tictactoe.env()).reset(seed=0)
    while not game.last()[2]:
        observation = game.last()[0]
        action = agent.predict(observation)
        assert observation["action_mask"][action]
        game.step(action)


@pytest.mark.parametrize("name", MASK_METHODS)
def test_a_mask_method_is_found_under_its_usual_names(name):
    class Wrapper(gymnasium.Wrapper):
        pass

    setattr(Wrapper, name, property(lambda self: self.unwrapped.legal()))
    for env in type("Mine", (Toll,), {name: Toll.legal})(), Wrapper(Toll()):
        run(RandomPolicy(), env := as_env(env), StopAfterNSteps(10), seed=0)
        assert env.legal_action_space() == [2]


def test_a_vector_env_finds_the_mask_method_too():
    kind = type("Mine", (Toll,), {"valid_action_mask": Toll.legal})
    env = as_env(gymnasium.vector.SyncVectorEnv([kind] * 2))
    run(RandomPolicy(), env, StopAfterNSteps(4), seed=0)
    assert env.legal_action_space_mask().tolist() == [[False, False, True]] * 2


def test_a_mask_method_that_takes_arguments_is_refused_by_name():
    env = type("Mine", (Toll,), {"action_mask": lambda self, state: self.legal()})()
    with pytest.raises(UsageError, match=r"action_mask\(\) takes arguments"):
        run(RandomPolicy(), env)


class MeanOfPositives(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.sum(1, keepdim=True) / (x > 0).sum(1, keepdim=True))


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_no_action_is_picked_from_nan_outputs(cls):
    class Empty(Arms):
        def state(self):
            return np.zeros(2, np.float32)

        def state_space(self):
            return Box(0, 1, (2,))

    agent = cls(env := Empty(), network=MeanOfPositives(1, 4), seed=0)
    assert agent.predict([1, 0], MASK) != 1
    for ask in (lambda: agent.predict([0, 0], MASK), lambda: run(agent, env)):
        with pytest.raises(UsageError, match="The network gave NaN"):
            ask()

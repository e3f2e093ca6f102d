"""A pipeline's chances, samples and values, and its listed and bounded actions."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlcore import Agent, StopAfterNSteps, load, run
from rlcore._base.checks import UsageError
from rlcore._persist.state import equal
from rlcore.algorithms import DQN, PPO, SAC, TD3, QLearning
from rlcore.envs import TicTacToeEnv, make_vec
from rlcore.hooks import DoEveryNSteps
from rlcore.pipes import ArgMaxer, ExplorerSelector, NumpyConverter, Pipe, PipelinePolicy
from rlcore.policies import UCB, Softmax, Spaces
from tests.data.test_listed_actions import LISTS, Menu, each_list
from tests.pipes.test_policy import QUICK, Jitter, Sway, by_hand, constant, epsilon, pipeline
from tests.probes import CONTINUOUS, Tempting, Wander

VALUES = constant(0.0, 1.0, 2.0)


def started(env):
    env.seed(0)
    env.reset()
    return env


class Flip(Pipe):
    def process(self, index):
        return 2 - index


class Global(Pipe):
    def process(self, values):
        return values + torch.randn(3)


def softmax(source):
    return ExplorerSelector(source, Softmax())


@pytest.mark.parametrize(
    ("steps", "chances"),
    [
        ([ArgMaxer], [0, 0, 1]),
        ([ArgMaxer, Flip], [1, 0, 0]),
        ([epsilon(0.3), NumpyConverter], [0.1, 0.1, 0.8]),
        ([ArgMaxer, epsilon(0.3)], [0.1, 0.1, 0.8]),
        ([Sway, softmax], np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum()),
    ],
)
def test_prob_is_the_last_selectors_and_changes_nothing(steps, chances):
    policy, env = PipelinePolicy(pipeline(VALUES, *steps)), started(Wander(Discrete(3)))
    policy.seed(0)
    before = policy.state_dict()
    assert policy.prob(env) == pytest.approx(chances, abs=1e-6)
    assert policy.for_evaluation().prob(env).max() == 1 and equal(policy.state_dict(), before)


def test_prob_honours_masks_lanes_parts_players_and_random_steps():
    policy = PipelinePolicy(pipeline(VALUES, epsilon(0.5)))
    lanes = started(make_vec(lambda: Menu(LISTS[0]), 5))
    by_barred = [[0, 0.25, 0.75], [0.25, 0, 0.75], [0.25, 0.75, 0]]
    assert policy.prob(lanes).tolist() == [by_barred[b] for b in lanes.get_attr("barred")]
    policy.random_steps = 1
    assert (policy.prob(lanes) == lanes.legal_action_space_mask() / 2).all()
    parts = PipelinePolicy(pipeline(constant(1.0, 0.0, 0.0, 0.0, 1.0), epsilon(0.6)))
    chances = parts.prob(started(make_vec(lambda: Wander(MultiDiscrete([2, 3])), 2)))
    assert chances == pytest.approx(np.array([[0.7, 0.3, 0.2, 0.2, 0.6]] * 2))
    game = started(TicTacToeEnv())
    game.act(4)
    assert by_hand(game).prob(game) == pytest.approx((np.arange(9) != 4) / 8)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Jitter, ArgMaxer], "draws from Jitter.rng"),
        ([Global, ArgMaxer], "draws from a global generator"),
        ([epsilon(0.5), Flip], "what Flip makes of each action"),
    ],
)
def test_chances_that_cannot_be_known_are_refused(steps, message):
    with pytest.raises(UsageError, match=message):
        PipelinePolicy(pipeline(VALUES, *steps)).prob(started(Wander(Discrete(3))))


def test_predict_explores_on_request_and_leaves_training_as_it_was():
    policy = PipelinePolicy(pipeline(VALUES, epsilon(0.6)), env=Wander(Discrete(3)))
    policy.seed(0)
    drawn = policy.predict(np.zeros((600, 3)), [0, 1, 1], greedy=False)
    assert np.bincount(drawn) / 600 == pytest.approx([0, 0.3, 0.7], abs=0.06)
    assert len({policy.predict([0, 0, 0], greedy=False) for _ in range(40)}) == 3
    assert set(policy.snapshot(greedy=False).predict(np.zeros((30, 3)))) == {2}
    agents = [by_hand(Tempting(), Jitter) for _ in range(2)]
    asking = DoEveryNSteps(3, lambda t, agent, env: agent.predict(env.state(), [1] * 4, False))
    for agent, hook in zip(agents, (None, asking), strict=True):
        run(agent, Tempting(), StopAfterNSteps(30), hook, seed=0)
    assert equal(*(agent.policy.state_dict() for agent in agents))


def test_values_are_the_learners():
    dqn, state, mask = DQN(Tempting(), seed=0, **QUICK), [1, 0, 0], [0, 1, 1, 1]
    piped = PipelinePolicy(pipeline(dqn.policy.learner, ArgMaxer))
    assert piped.action_values(state, mask).tolist() == dqn.action_values(state, mask).tolist()
    assert piped.value(state) == dqn.value(state)
    with pytest.raises(UsageError, match="no learner that estimates values"):
        PipelinePolicy(pipeline(VALUES, ArgMaxer)).action_values(state)


class Narrow(Wander):
    def __init__(self):
        super().__init__(CONTINUOUS)
        self.taken = []

    def legal_action_space(self):
        return Box(3.0, 4.0, (1,))

    def act(self, action):
        self.taken.append(action.item())
        super().act(action)


@pytest.mark.parametrize("lanes", [0, 2])
def test_it_acts_within_a_legal_box(lanes):
    env = make_vec(Narrow, lanes) if lanes else Narrow()
    policy = PipelinePolicy(pipeline(constant(5.0)))
    policy.random_steps = 20
    run(policy, env, StopAfterNSteps(30), seed=0)
    taken = env.get_attr("taken")[0] if lanes else env.taken
    assert all(3 < action < 4 for action in taken[:10]) and taken[-5:] == [4.0] * 5
    assert policy.predict([0, 0, 0], Box(3.0, 3.5, (1,))) == [3.5]


def test_it_learns_there_as_the_plain_agent_does():
    plain, parts = (PPO(Narrow(), n_steps=16, hidden=(4,)) for _ in range(2))
    head = pipeline(parts.policy.learner, lambda s: ExplorerSelector(s, parts.policy.explorer))
    piped = Agent(PipelinePolicy(head), parts.trajectory)
    for agent in (plain, piped):
        run(agent, Narrow(), StopAfterNSteps(32), seed=0)
    assert equal(*(agent.policy.learner.model.state_dict() for agent in (plain, piped)))


def exported(agent, path, **options):
    agent.export(path, **options)
    session = onnxruntime.InferenceSession(path)
    return session, {
        k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()
    }


@pytest.mark.parametrize("algorithm", [SAC, TD3, PPO])
def test_an_onnx_file_takes_the_legal_box_on_request(algorithm, tmp_path):
    agent, states = algorithm(Narrow(), seed=0, hidden=(4,)), np.eye(3, dtype=np.float32)
    session, metadata = exported(agent, tmp_path / "a.onnx", bounds=True)
    low, high = np.float32([[[2], [5], [2]], [[6], [6], [2.5]]])
    (actions,) = session.run(None, {"observation": states, "low": low, "high": high})
    legal = list(map(Box, low, high))
    assert actions == pytest.approx(agent.predict(states, legal), abs=1e-5) and actions[1] == 5
    assert [one["name"] for one in metadata["inputs"]] == ["observation", "low", "high"]
    with pytest.raises(UsageError, match="leave bounds=True out"):
        DQN(Tempting(), **QUICK).export(tmp_path / "a.onnx", bounds=True)


@each_list
@pytest.mark.parametrize("build", [by_hand, QLearning])
def test_listed_actions_are_played_saved_and_exported(actions, build, tmp_path):
    def agent_for(env):
        if build is by_hand:
            return by_hand(env)
        return QLearning(Spaces(Box(0, 1, (3,), np.int64), actions))

    env, states, mask = Menu(actions), np.eye(3, dtype=np.float32), ~np.eye(3, dtype=bool)
    run(agent := agent_for(env), env, StopAfterNSteps(30), seed=0)
    agent.save(tmp_path / "agent")
    members = load(tmp_path / "agent", into=agent_for(env)).predict(states, mask).tolist()
    assert members == [agent.predict(*row) for row in zip(states, mask, strict=True)]
    holder = agent.policy if build is by_hand else agent
    session, metadata = exported(holder, tmp_path / "a.onnx")
    rows = states.astype(metadata["inputs"][0]["dtype"])
    (given,) = session.run(None, {"observation": rows, "mask": mask})
    assert metadata["action_holds"] == ("members" if actions in LISTS[:4] else "places")
    if metadata["action_holds"] == "places":
        assert [actions[place] for place in given] == members
    else:
        assert given.tolist() == np.array(members).tolist()


def test_ucb_exports_as_its_greedy_self_and_needs_one_choice(tmp_path):
    def policy(env):
        model = torch.nn.Linear(3, 4)
        return PipelinePolicy(pipeline(model, lambda s: ExplorerSelector(s, UCB())), env=env)

    run(trained := policy(Tempting()), Tempting(), StopAfterNSteps(9), seed=0)
    session, _ = exported(trained, tmp_path / "a.onnx")
    states = np.eye(3, dtype=np.float32)
    assert (session.run(None, {"observation": states})[0] == trained.predict(states)).all()
    with pytest.raises(UsageError, match="UCB needs Discrete or listed"):
        policy(Wander(MultiDiscrete([2, 2])))

"""What every offline algorithm must do."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary

from rlcore import StopAfterNSteps, evaluate, load, run
from rlcore._base.checks import UsageError
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate
from rlcore.offline import BC, CQL, IQL, MOPO, MOPP, TD3BC
from rlcore.policies import Linear
from rlcore.policies.fitting import fit
from tests.offline.logs import Tank, log, same_weights, tank_log

ALL = [BC, TD3BC, IQL, CQL, MOPO, MOPP]
TANK = tank_log(5)
each = pytest.mark.parametrize("cls", ALL)


def small(cls, data=TANK, **settings):
    settings = {"hidden": (32,), "batch_size": 32, "buffer_size": 100} | settings
    if cls.needs:
        settings = {"dynamics_hidden": (32,), "dynamics_members": 2} | settings
    return cls(data, **settings)


def fitted(cls, steps=6, hook=None, seed=0, data=TANK, **settings):
    agent = small(cls, data, **settings)
    fit(agent, data, StopAfterNSteps(steps), hook, seed=seed)
    return agent


@each
def test_a_probe_gets_its_exact_answer(cls):
    # The best action is 30 in one state and 70 in the other; the log scatters evenly round it.
    pairs = [(s, best + miss, miss) for s, best in ((0, 30), (1, 70)) for miss in range(-28, 29, 4)]
    data = log([(s, a, -((miss / 20) ** 2), s, "end") for s, a, miss in pairs], Box(0, 100, (1,)))
    extra = {"ent_coef": 0.01} if cls in (CQL, MOPO) else {}
    agent = fitted(cls, 300, data=data, learning_rate=Linear(2e-2, 0, 300), **extra)
    assert agent.predict([[0], [1]]).ravel() == pytest.approx([30, 70], abs=5)


@pytest.mark.parametrize("cls", ALL[1:])
@pytest.mark.parametrize(("ending", "value"), [("end", 10), ("cut", 20)])
def test_values_bootstrap_through_truncation_only(cls, ending, value):
    data = log([(0, a, 10, 0, ending) for a in (-1, -0.5, 0, 0.5, 1)], Box(-1, 1, (1,)))
    extra = {CQL: {"conservative_weight": 0}, MOPO: {"ent_coef": 0}}.get(cls, {})
    agent = fitted(cls, 150, data=data, gamma=0.5, tau=0.5, learning_rate=1e-2, **extra)
    learner, action = agent.policy.learner, torch.from_numpy(agent.predict([[0]]))
    if cls is MOPP:
        q = learner.parts["q"].values(data.observations, data.actions)
    else:
        q = learner.model.critics(torch.zeros(1, 1), action) * learner.reward_scale
    assert q.mean().item() == pytest.approx(value, rel=0.05)


@each
def test_one_seed_fixes_a_fit_and_nested_evaluation_changes_nothing(cls):
    before = torch.get_rng_state()
    plain, evaluation = fitted(cls), Evaluate(Tank(), every=3, episodes=1)
    assert same_weights(plain, fitted(cls, hook=evaluation)) and len(evaluation.history) == 2
    assert not same_weights(plain, fitted(cls, seed=1))
    assert torch.get_rng_state().equal(before)


@each
def test_a_fit_resumes_exactly(cls, tmp_path):
    def hooks(fail_at):
        return [DoEveryNSteps(1, lambda t, *_: 1 / (t != fail_at)), Checkpoint(tmp_path, every=3)]

    with pytest.raises(ZeroDivisionError):
        fitted(cls, 8, hooks(5))
    resumed = fitted(cls, 8, again := hooks(None))
    assert again[1].resumed_from == 3 and same_weights(resumed, fitted(cls, 8))


@each
def test_fit_then_run_fine_tunes_on_lanes(cls):
    agent = fitted(cls, learning_starts=4)
    old, scaling = agent.snapshot(), agent.policy.learner.model.inputs.state_dict()
    scaling = {name: value.clone() for name, value in scaling.items()}
    run(agent, make_vec(Tank, 2), StopAfterNSteps(8), seed=0)
    assert agent.policy.learner.updates == 11 and not same_weights(agent, old)
    now = agent.policy.learner.model.inputs.state_dict()
    assert all(now[name].equal(value) for name, value in scaling.items())
    assert old._dataset is None and np.isfinite(evaluate(old, Tank(), 1).mean)


def test_all_load_in_a_new_process_and_predict_by_name(tmp_path):
    expected = []
    for cls in ALL:
        (agent := fitted(cls)).save(tmp_path / cls.__name__)
        expected.append([cls.__name__, "Valve", agent.predict([470, 7]).item()])
    script = """if True:
        import json, sys, rlcore
        agents, row = map(rlcore.load, sys.argv[1:]), {"Pressure": 7, "Level": 470}
        found = [[type(a).__name__, *a.action_names, a.predict(row).item()] for a in agents]
        print(json.dumps(found))
    """
    command = [sys.executable, "-c", script, *(tmp_path / cls.__name__ for cls in ALL)]
    assert json.loads(subprocess.check_output(command)) == expected


@each
def test_a_loaded_agent_goes_on_as_the_saved_one(cls, tmp_path):
    (agent := fitted(cls)).save(tmp_path / "agent")
    loaded = load(tmp_path / "agent")
    for one in (agent, loaded):
        fit(one, TANK, StopAfterNSteps(3), seed=5)
    assert same_weights(agent, loaded)


@each
def test_unsuitable_spaces_are_refused(cls):
    spaces = [Box(-np.inf, np.inf, (1,)), MultiBinary(1)] + [Discrete(2)] * (cls not in (BC, CQL))
    for space in spaces:
        env = Tank()
        env.action_space = lambda space=space: space
        with pytest.raises(UsageError, match=f"{cls.__name__} needs"):
            cls(env)


@pytest.mark.parametrize("cls", [BC, CQL])
def test_discrete_agents_honour_masks(cls):
    # Action -1 pays 100 in state 1, which is reached from state 0 only with -1 forbidden.
    rows = [(0, 0, 0, 1, ""), (1, 1, 2, 2, "end"), *[(1, -1, 100, 2, "end")] * 2]
    masks = np.array([[0, 1, 0], [0, 0, 1], [1, 1, 1], [1, 1, 1]], bool)
    following = np.array([[0, 0, 1], *[[0, 0, 0]] * 3], bool)
    data = log(rows, Discrete(3, start=-1), masks=masks, next_masks=following)
    extra = {"conservative_weight": 1e-3, "tau": 0.5} if cls is CQL else {}
    agent = fitted(cls, 400, data=data, gamma=0.5, learning_rate=Linear(2e-2, 0, 400), **extra)
    assert agent.predict([1], [1, 1, 1]) == -1 and agent.predict([1], [0, 0, 1]) == 1
    learner = agent.policy.learner
    outputs = learner.outputs(np.array([[0], [1]], np.float32))
    if cls is CQL:
        assert outputs[0, 1] * learner.reward_scale == pytest.approx(1, abs=0.5)
    else:  # A forced move says nothing of what is preferred.
        assert torch.from_numpy(outputs[1]).softmax(0)[0] > 0.95

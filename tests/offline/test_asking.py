"""What offline agents say of a state, in the data's own units and actions."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from rlcore import Dataset, RandomPolicy, StopAfterNSteps, evaluate, fit, load
from rlcore._base.checks import UsageError
from rlcore.offline import BC, CQL, FQE, MOPO, MOPP, BehaviourQ, LeaEnv, ModelBasedOPE, make_config
from rlcore.offline.config_data import settings_of
from rlcore.offline.trainer import data_checksum
from rlcore.policies import Exponential, Piecewise
from tests.offline.logs import log

SMALL = {"hidden": (16,), "batch_size": 16, "learning_rate": 0.02}


def trained(cls, data, **settings):
    fit(agent := cls(data, **SMALL | settings), data, StopAfterNSteps(120), seed=0)
    return agent


def menu(members):
    """The first member pays 100. The second pays 300, and is logged three times as often."""
    picks, zeros, ends = np.arange(32) % 4 > 0, np.zeros((32, 1)), np.ones(32, bool)
    actions, rewards = [members[int(pick)] for pick in picks], 100 + 200 * picks
    names = {"action_space": members, "state_names": ["Level"]}
    return Dataset(zeros, actions, rewards, zeros, ends, ~ends, **names)


@pytest.mark.parametrize("cls", [MOPO, MOPP])
def test_model_based_values_are_in_raw_units_and_are_saved(cls, tmp_path):
    data = log([(0, a, 500, 0, "end") for a in (-1, 0, 1)], Box(-1, 1, (1,)))
    trained(cls, data, dynamics_hidden=(8,), dynamics_members=2).save(tmp_path / "agent")
    agent = load(tmp_path / "agent")
    assert agent.value([[0], [0]]) == pytest.approx([500, 500], rel=0.1)
    assert agent.predict([0], greedy=False) != agent.predict([0])
    with pytest.raises(NotImplementedError, match="no value for each discrete action"):
        agent.action_values([0])


def test_listed_actions_are_learned_modelled_and_estimated():
    data = menu(members := [("fan", 0), ("fan", 1)])
    agent, env = trained(CQL, data, conservative_weight=0), LeaEnv(data, **SMALL).train(200, seed=0)
    assert agent.predict({"level": 0}) == members[1]
    assert agent.action_values([0], [1, 0]) == pytest.approx([100, -np.inf], rel=0.05)
    assert evaluate(agent, env, 5, seed=0).mean == pytest.approx(300, rel=0.1)
    for policy, value in [(agent, 300), (lambda env: members[0], 100), (RandomPolicy(), 200)]:
        for estimator in (FQE(policy, data, steps=100, **SMALL), ModelBasedOPE(policy, data, env)):
            assert estimator.eval().value == pytest.approx(value, rel=0.1)
    env.reset()
    assert trained(BC, data).prob(env) == pytest.approx([0.25, 0.75], abs=0.1)
    assert data_checksum(data) == data_checksum(menu([("fan", i) for i in range(2)]))


def test_the_behaviours_values_take_names_and_members():
    q = trained(BehaviourQ, menu(["off", "on"]))
    assert (q.value({"level": 0}), q.value([0], "off")) == pytest.approx((250, 100), rel=0.15)
    with pytest.raises(UsageError, match="NaN"):
        q.value([np.nan])
    with pytest.raises(UsageError, match="not a policy"):
        q.prob(None)


def test_a_config_takes_any_schedule_and_an_override_replaces_it_whole(tmp_path):
    def rate(**given):
        overrides = {"model.bc.hyper_params.learning_rate": given} if given else {}
        return settings_of(make_config(overrides, path), "bc", BC)["learning_rate"]

    (path := tmp_path / "a.json5").write_text(
        "{model: {model_name: 'bc', bc: {hyper_params: "
        "{learning_rate: {start: 1, end: 0.1, steps: 5, exponential: true}}}}}"
    )
    assert (rate(), rate(steps=9)) == (Exponential(1, 0.1, 5), Exponential(1, 0.1, 9))
    assert rate(points=[[0, 1], [5, 0]]) == Piecewise([(0, 1), (5, 0)])
    with pytest.raises(UsageError, match="exponential must be true or false"):
        rate(exponential="no")

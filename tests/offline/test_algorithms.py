import dataclasses

import numpy as np
import polars
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlcore import StopAfterNSteps, evaluate, load, run
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.algorithms import configured_by
from rlcore.offline import (
    BC,
    CQL,
    IQL,
    MOPO,
    MOPP,
    TD3BC,
    BaseAgent,
    BehaviourQ,
    OfflineLearner,
    OfflineSettings,
    agent_class,
    agent_names,
    base,
    register_agent,
)
from rlcore.offline.algorithms.iql import expectile_loss
from rlcore.offline.algorithms.mopo import uncertainty
from rlcore.offline.algorithms.mopp import plan_weights
from rlcore.offline.dynamics_models import Step
from rlcore.offline.learned_env import LeaEnv
from rlcore.policies import GaussianNoise, Linear
from rlcore.policies.fitting import fit
from tests.offline.logs import Tank, log, same_weights, tank_log

TANK = tank_log()


def fitted(cls, data, steps, **settings):
    usual = {"hidden": (32,), "batch_size": 64, "learning_rate": Linear(1e-2, 0, steps)}
    agent = cls(data, seed=0, **usual | settings)
    fit(agent, data, StopAfterNSteps(steps))
    return agent


@pytest.fixture(scope="module")
def parts():
    return {
        "dynamics": LeaEnv(TANK, hidden=(32, 32), members=3, batch_size=64).train(500, seed=0),
        "behaviour": fitted(BC, TANK, 200),
        "q": fitted(BehaviourQ, TANK, 300, gamma=0.8),
    }


def test_cloning_gives_raw_units():
    data = log([(s, 75, 0, s, "end") for s in range(5)], Box(0, 100, (1,)))
    assert fitted(BC, data, 300).predict([2]) == pytest.approx([75], abs=0.5)


def test_declared_actions_stay_even_if_unseen():
    agent = fitted(BC, log([(a, a, 0, a, "end") for a in range(3)], Discrete(5)), 150)
    assert agent.predict([[0], [1], [2]]).tolist() == [0, 1, 2]
    assert agent.predict([0], [0, 0, 0, 0, 1]) == 4


def test_cloning_takes_several_discrete_parts():
    data = log([(0, [0, 2], 0, 0, "end"), (1, [1, 0], 0, 0, "end")], MultiDiscrete([2, 3]))
    assert fitted(BC, data, 50).predict([[0], [1]]).tolist() == [[0, 2], [1, 0]]


def test_a_constant_column_scales_to_zero(parts):
    scaled = parts["behaviour"].policy.learner.model.inputs(torch.from_numpy(TANK.observations))
    assert not scaled[:, 1].any() and scaled[:, 0].std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("cls", [TD3BC, IQL, CQL, MOPO, MOPP])
def test_each_beats_cloning_a_sluggish_operator(cls, parts):
    if cls is MOPP:
        agent = MOPP(TANK, gamma=0.8).use(**parts)
    else:
        rate, extra = Linear(1e-2, 0, 300), {"conservative_weight": 0.1} if cls is CQL else {}
        agent = cls(
            TANK, gamma=0.8, hidden=(32,), batch_size=64, learning_rate=rate, tau=0.1, **extra
        )
        agent.use(dynamics=parts["dynamics"] if cls is MOPO else None)
        fit(agent, TANK, StopAfterNSteps(300), seed=0)
    ours, cloned = (evaluate(a, Tank(), 5, seed=0).mean for a in (agent, parts["behaviour"]))
    assert cloned < 0 and ours > 0.8 * cloned


def test_cql_values_an_unlogged_action_below_a_logged_loss():
    agent = fitted(CQL, log([(0, 1, -1, 0, "end")], Discrete(3)), 100)
    assert agent.predict([0]) == 1
    agent = fitted(CQL, log([(0, 0.5, -1, 0, "end")], Box(-1, 1, (1,))), 200, ent_coef=0.01)
    assert agent.predict([0]) == pytest.approx([0.5], abs=0.15)


def test_the_formulas_on_hand_computed_numbers():
    assert expectile_loss(torch.tensor([2.0, -1.0]), 0.7) == pytest.approx((0.7 * 4 + 0.3) / 2)
    spread, centre = torch.tensor([[[1.0, 0]], [[1, 4]]]), torch.tensor([[[0.0, 0]], [[4, 0]]])
    assert uncertainty(Step(None, None, None, spread, centre)).item() == pytest.approx(5)
    returns, doubts = torch.tensor([[0.0, 2, 99]]), torch.tensor([[0.1, 0.1, 5]])
    weights = plan_weights(returns, doubts, 1, np.log(3) / 2)
    assert weights.tolist() == [pytest.approx([0.25, 0.75, 0])]
    assert plan_weights(returns, torch.tensor([[9.0, 5, 7]]), 1, 1).tolist() == [[0, 1, 0]]


def test_handed_parts_are_copied_held_still_and_saved(parts, tmp_path):
    agent = MOPP(TANK, gamma=0.8, batch_size=8).use(dynamics=parts["dynamics"], q=parts["q"])
    fit(agent, TANK, StopAfterNSteps(3), seed=1)
    mine, theirs = agent.policy.learner.parts, parts["q"].policy.learner
    assert mine["q"] is not theirs and mine["behaviour"].updates == 3
    assert all(map(torch.equal, mine["q"].model.parameters(), theirs.model.parameters()))
    agent.use(behaviour=parts["behaviour"]).save(tmp_path / "agent")
    loaded = load(tmp_path / "agent")
    assert same_weights(agent, loaded) and not loaded.learns
    assert loaded.predict({"Level": 450, "Pressure": 7}) == agent.predict([450, 7])
    with pytest.raises(UsageError, match="Skip the fit"):
        fit(loaded, TANK, StopAfterNSteps(1))


def test_unsuitable_parts_are_refused(parts):
    own_reward = LeaEnv(TANK, reward_function=lambda *_: 0).train(1)
    mistakes = {
        "uses no dynamics": lambda: IQL(TANK).use(dynamics=parts["dynamics"]),
        "not trained": lambda: MOPO(TANK).use(dynamics=LeaEnv(TANK)),
        "must be a BC": lambda: MOPP(TANK).use(behaviour=parts["q"]),
        "gamma=0.99": lambda: MOPP(TANK).use(q=parts["q"]),
        "data's loader": lambda: MOPO(TANK).use(dynamics=own_reward),
        "Fit it before": lambda: run(MOPO(TANK), Tank()),
        "not a policy": lambda: run(parts["q"], Tank()),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((UsageError, UsageTypeError), match=message):
            mistake()


def test_predict_by_name(parts):
    agent = parts["behaviour"]
    expected = agent.predict([[450, 7], [550, 7]])
    assert agent.predict({" pressure": 7, "time": "noon", "LEVEL": 450}) == pytest.approx(
        expected[0]
    )
    columns = {"Pressure": [7, 7], "Level": [450, 550]}
    for table in (columns, polars.DataFrame(columns)):
        assert agent.predict(table).tolist() == expected.tolist()
    mistakes = {
        "'Level' is missing, NaN": {"Level": np.nan, "Pressure": 7},
        "'Pressure' is missing": {"Level": 1, "Pressure": None},
        "Did you mean 'Levl'": {"Levl": 450, "Pressure": 7},
        "must be a number": {"Level": "high", "Pressure": 7},
        "one length": {"Level": [1, 2], "Pressure": [7]},
        "Keep one": {"level": 1, "LEVEL": 2, "Pressure": 7},
        "NaN": [np.nan, 7],
    }
    for message, observation in mistakes.items():
        with pytest.raises(UsageError, match=message):
            agent.predict(observation)
    with pytest.raises(UsageError, match="same order"):
        fit(agent, tank_log(1, state_names=["Pressure", "Level"]), StopAfterNSteps(1))


def test_it_plays_in_an_env_with_wider_bounds_than_were_logged():
    data = log([([500, 7], 50, 0, [500, 7], "cut")], Box(40, 60, (1,)), 1, Tank().state_space())
    agent = fitted(BC, data, 1, learning_starts=1)
    run(agent, Tank())
    assert agent.policy.learner.updates == 11


@dataclasses.dataclass(frozen=True, kw_only=True)
class MedianSettings(OfflineSettings):
    scale: float = 1.0


class MedianLearner(OfflineLearner):
    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.model.actor = self.network(spaces.n_actions)
        self.step, self.rewards = self.gradient_step(self.model.actor), []

    def update(self, batch):
        self.rewards = (batch.rewards * self.reward_scale).tolist()
        return self.step(self.distance, batch, learning_rate=self.learning_rate)

    def distance(self, batch):
        return (self.model.actor(batch.observations) - batch.actions).abs().mean()


class Median(BaseAgent):
    @configured_by(MedianSettings)
    def __init__(self, spaces, settings):
        super().__init__(MedianLearner(spaces, settings), GaussianNoise())


def test_a_users_agent_is_registered_fitted_and_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_AGENTS", dict(base._AGENTS))
    assert {"bc", "cql", "iql", "mopo", "mopp", "td3_bc"} <= set(agent_names())
    register_agent("median")(Median)
    data = log([(0, a, 0, 0, "end") for a in (10, 10, 10, 90)], Box(0, 100, (1,)))
    fitted(agent_class("median"), data, 150, scale=2).save(tmp_path / "agent")
    loaded = load(tmp_path / "agent")
    assert loaded.settings.scale == 2 and loaded.predict([0]) == pytest.approx([10], abs=1)
    with pytest.raises(UsageError, match="belongs to BC"):
        register_agent("bc")(Median)
    with pytest.raises(UsageError, match="Did you mean 'td3_bc'"):
        agent_class("td3bc")
    with pytest.raises(UsageTypeError, match="takes a name"):
        register_agent(Median)


def test_fine_tuning_keeps_a_share_of_the_dataset_in_each_batch():
    data = log([([500, 7], 50, 4, [500, 7], "cut")], Box(0, 100, (1,)), 1, Tank().state_space())
    agent = fitted(Median, data, 1, dataset_share=0.25, learning_starts=1)
    run(agent, Tank())
    assert agent.policy.learner.rewards.count(4) == 16

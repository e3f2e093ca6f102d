import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import RandomPolicy, StopAfterNSteps
from rlcore._base.checks import MistakeError
from rlcore.offline import BC, FQE, MOPO, BehaviourQ, FarFromDataWarning, ModelBasedOPE
from rlcore.offline.evidence.players import actor_of
from rlcore.offline.learned_env import LeaEnv
from rlcore.offline.statistics import interval
from rlcore.policies import LearnedPolicy, Linear
from rlcore.policies.fitting import fit
from tests.offline.logs import Tank, controller, log, same_weights, tank_log, three_steps, two_steps

QUICK = {"steps": 300, "hidden": (32,), "batch_size": 32, "tau": 0.5}
QUICK["learning_rate"] = Linear(2e-2, 1e-3, 300)
MODEL = {"hidden": (32, 32), "members": 3, "batch_size": 64, "learning_rate": 5e-3, "seed": 0}


def zero_then_one(env):
    return int(np.ravel(env.state())[0])


def rest(env):
    return np.zeros(1)


def test_fqe_gives_the_known_value():
    estimate = FQE(zero_then_one, two_steps(), gamma=0.9, batch_size=32).eval()
    assert estimate.value == pytest.approx(2.8, abs=0.01)
    assert estimate.low <= estimate.value <= estimate.high < estimate.low + 0.1
    assert estimate.behaviour_value == pytest.approx(1.9) and estimate.far_share == 0


def test_fqe_takes_start_states_and_random_policies():
    data = two_steps(state_space=Discrete(3))
    estimate = FQE(zero_then_one, data, 0.9, start_states=[1], **QUICK).eval()
    assert (estimate.value, estimate.behaviour_value) == pytest.approx((2, 1), abs=0.15)
    many = log([(0, a, 2 * a, 0, "end") for a in (0, 1)], Discrete(2), 8)
    assert FQE(RandomPolicy(), many, 0.9, **QUICK).eval().value == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("ending", "value"), [("end", 1), ("cut", 2)])
def test_fqe_and_the_behaviour_bootstrap_through_truncation_only(ending, value):
    data = log([(0, 0, 1, 0, ending), (1, 0, 0, 1, "")], Box(-1, 1, (1,)), episode_ids=[0, 1])
    estimate = FQE(rest, data, 0.5, **QUICK).eval()
    assert (estimate.value, estimate.behaviour_value) == pytest.approx((value / 2,) * 2, abs=0.03)


def test_fqe_honours_masks():
    def highest(env):
        return env.legal_action_space()[-1]

    rows = [(0, 0, 0, 1, ""), (1, 0, 1, 2, "end"), (3, 1, 9, 2, "end")]
    masks = np.array([[1, 0], [1, 0], [1, 1]], bool)
    data = log(rows, Discrete(2), masks=masks, next_masks=masks[[0, 0, 0]])
    fqe = FQE(highest, data, 0.5, start_states=[[0]], **QUICK | {"steps": 600})
    assert fqe.eval().value == pytest.approx(0.5, abs=0.15)
    with pytest.raises(MistakeError, match="legal actions are unknown"):
        FQE(highest, data, 0.5, steps=1).eval([[7]])
    with pytest.raises(MistakeError, match="not legal"):
        FQE(lambda env: 1, data, 0.5, steps=1).eval()


def test_the_model_based_estimate_stops_at_termination_and_at_the_horizon():
    data = three_steps()
    env = LeaEnv(data, **MODEL).train(600)
    estimate = ModelBasedOPE(rest, data, env, gamma=0.9, horizon=10).eval()
    assert estimate.value == pytest.approx(2.71, abs=0.01)
    assert estimate.behaviour_value == pytest.approx(2.71)
    short = ModelBasedOPE(rest, data, env, gamma=0.9, horizon=2).eval()
    assert (short.value, short.behaviour_value) == pytest.approx((1.9, 1.9), abs=0.01)
    late = ModelBasedOPE(rest, data, env, gamma=0.9).eval(start_states=[2])
    assert (late.value, late.behaviour_value) == pytest.approx((1, 1), abs=0.01)


def test_both_come_near_the_true_values_of_controllers():
    data = tank_log(noise=30)
    env, misses = LeaEnv(data, **MODEL).train(600), data.observations[data.initial_rows, 0] - 500
    for gain in (0.1, 0.4):
        truth = -np.mean((misses / 50) ** 2) * (1 - gain) ** 2 / (1 - 0.5 * (1 - gain) ** 2)
        fqe = FQE(controller(gain), data, 0.5, **QUICK | {"steps": 700, "hidden": (32, 32)})
        for estimator in (fqe, ModelBasedOPE(controller(gain), data, env, 0.5, rollouts=2)):
            assert estimator.eval().value == pytest.approx(truth, abs=0.25)


def test_a_real_env_may_stand_for_the_model():
    estimate = ModelBasedOPE(lambda env: np.full(1, 50.0), tank_log(2), Tank(), 0.5, 2).eval()
    assert estimate.low < -1.5 * 4 / 3 < estimate.high < estimate.low + 1


def test_actions_far_from_the_data_warn():
    data = tank_log(10, noise=2)
    env = LeaEnv(data, **MODEL).train(1)
    wide_open = lambda env: np.full(1, 100.0)  # noqa: E731
    for estimator in (FQE(wide_open, data, steps=1), ModelBasedOPE(wide_open, data, env)):
        with pytest.warns(FarFromDataWarning, match="far from those logged"):
            assert estimator.eval().far_share > 0.9
    with pytest.warns(UserWarning, match="has not converged") as caught:
        assert FQE(controller(0.2), data, steps=1).eval().far_share == 0
    assert [warning.category for warning in caught] == [UserWarning]
    with pytest.warns(FarFromDataWarning):
        FQE(lambda env: 1, log([(0, 0, 1, 0, "end")], Discrete(2), 8), steps=1).eval()


def test_an_estimate_repeats_and_leaves_the_agent_as_it_was():
    data = tank_log(5)
    agent = BC(data, hidden=(8,))
    fit(agent, data, StopAfterNSteps(1), seed=0)
    before, start = agent.snapshot(), {"Level": 450, "Pressure": 7}
    first, second = (FQE(agent, data, steps=3, start_states=start).eval() for _ in range(2))
    assert first == second and same_weights(agent, before)
    assert FQE(lambda env: agent.predict(env.state()), data, steps=3).eval(start).value == (
        pytest.approx(first.value, abs=1e-4)
    )


def test_the_interval_is_students():
    radius = 4.303 * (4 / 3) ** 0.5
    assert interval(np.array([1.0, 2, 3])) == pytest.approx((2, 2 - radius, 2 + radius))


def test_mistakes_name_their_fix():
    data, policy = tank_log(2), controller(0.2)
    mistakes = {
        "policy comes first": lambda: FQE(data, policy),
        "no setting 'hiden'": lambda: FQE(policy, data, hiden=(8,)),
        "gamma below 1": lambda: FQE(policy, data, gamma=1).eval(),
        "state space": lambda: FQE(BC(three_steps()), data),
        "does not fit": lambda: FQE(policy, data, start_states=[1, 2, 3]),
        "not a policy": lambda: FQE(BehaviourQ(data), data),
        "must be finite": lambda: FQE(lambda env: [np.nan], data).eval(),
        "sees only state": lambda: FQE(lambda env: env.level, data).eval(),
        "not trained": lambda: ModelBasedOPE(policy, data, LeaEnv(data)).eval(),
        "Only a LeaEnv": lambda: ModelBasedOPE(policy, data, Tank()).eval([500, 7]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(MistakeError, match=message):
            mistake()


def test_a_gamma_or_steps_that_is_assigned_takes_effect():
    estimator = FQE(rest, three_steps(), steps=1, hidden=(32,), batch_size=32, tau=0.5)
    estimator.gamma, estimator.steps = 0.5, 400
    estimate = estimator.eval()
    assert (estimate.value, estimate.behaviour_value) == pytest.approx((1.75, 1.75), abs=0.05)


def test_a_reward_transform_holds_for_the_policy_and_the_log_alike():
    data, triple = three_steps(), {"reward_transform": lambda reward: 3 * reward}
    env = LeaEnv(data, **triple, **MODEL).train(300)
    for estimator in (FQE(rest, data, 0.5, **triple, **QUICK), ModelBasedOPE(rest, data, env, 0.5)):
        estimate = estimator.eval()
        assert (estimate.value, estimate.behaviour_value) == pytest.approx((5.25, 5.25), abs=0.1)


def test_overridden_methods_of_the_env_and_the_policy_count():
    class Generous(LeaEnv):
        def reward(self):
            return 10 * super().reward()

    class Blind(LearnedPolicy):
        def observe(self, env):
            return np.zeros((1, 1), np.float32)

    data = three_steps()
    env = Generous(data, done_function=lambda p, s, a, n: n[:, 0] > 2.5, **MODEL).train(300)
    assert ModelBasedOPE(rest, data, env, 1, rollouts=4).eval().value == pytest.approx(30, abs=1)
    with pytest.raises(ValueError, match="not its own reward"):
        MOPO(data).use(dynamics=Generous(data, **MODEL).train(1))
    blind = Blind(BC(data, seed=0).policy.learner)
    assert np.ptp(actor_of(blind, data, 0)(data.observations, None)) == 0

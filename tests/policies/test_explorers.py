import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore.envs import make_vec
from rlcore.policies import EpsilonGreedy, Gaussian, GaussianNoise, Greedy, Linear, Softmax
from tests.probes import Anything, Tempting

ROWS = 20_000
MASK = np.tile([False, True, True], (ROWS, 1))


def shares(explorer, scores, mask=MASK, step=0):
    outputs = np.tile(np.float32(scores), (ROWS, 1))
    picks = explorer.explore(outputs, mask, np.random.default_rng(0), step)
    return np.bincount(picks, minlength=3) / ROWS


def test_greedy_takes_the_best_legal_action():
    assert shares(Greedy(), [9, 1, 2]).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "explorer", [Greedy(), EpsilonGreedy(1), EpsilonGreedy(0, random_ties=True), Softmax()]
)
@pytest.mark.parametrize("scores", [[9, 1, 2], [-np.inf] * 3, [np.inf, -np.inf, -np.inf]])
def test_no_explorer_picks_an_illegal_action(explorer, scores):
    assert shares(explorer, scores)[0] == 0


@pytest.mark.parametrize(("step", "epsilon"), [(0, 1.0), (50, 0.6), (100, 0.2), (999, 0.2)])
def test_epsilon_follows_its_schedule(step, epsilon):
    found = shares(EpsilonGreedy(Linear(1, 0.2, 100)), [9, 1, 2], step=step)
    assert found[1] == pytest.approx(epsilon / 2, abs=0.01)


def test_softmax_renormalises_over_the_legal_actions():
    assert shares(Softmax(), np.log([5, 1, 3])) == pytest.approx([0, 0.25, 0.75], abs=0.01)


def test_continuous_explorers_have_the_stated_spread():
    rng, outputs = np.random.default_rng(0), np.tile([0.5, np.log(0.1)], (ROWS, 1))
    for draws in (
        Gaussian().explore(outputs, None, rng, 0),
        np.arctanh(Gaussian(squash=True).explore(outputs, None, rng, 0)),
        GaussianNoise(0.1).explore(outputs[:, :1], None, rng, 0),
    ):
        assert (draws.mean(), draws.std()) == pytest.approx((0.5, 0.1), abs=0.005)


def test_bad_rates_are_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        EpsilonGreedy(Linear(2, 0, 10))
    with pytest.raises(TypeError, match="Linear"):
        EpsilonGreedy(lambda step: 0.1)
    with pytest.raises(ValueError, match="at least 1"):
        Linear(1, 0, 0)


def test_random_policy_covers_exactly_the_legal_actions():
    single, lanes = Tempting(), make_vec(Tempting, 3)
    for env in (single, lanes):
        run(RandomPolicy(), env, StopAfterNSteps(300), seed=0)
    legal = {(s, action) for s in range(3) for action in range(4) if action != s}
    assert set(single.taken) == legal
    assert {pair for taken in lanes.get_attr("taken") for pair in taken} == legal


@pytest.mark.parametrize(
    "space",
    [Box(-1, 2, (2,)), MultiDiscrete([3, 4]), Dict(a=MultiBinary(3), b=Tuple([Discrete(3)]))],
)
def test_random_policy_is_seeded_on_any_space(space):
    def actions(seed):
        env, policy = Anything(Discrete(2), space), RandomPolicy()
        policy.seed(seed)
        drawn = [policy.plan(env) for _ in range(9)]
        assert all(action in space for action in drawn)
        return str(drawn)

    assert actions(0) == actions(0) != actions(1)

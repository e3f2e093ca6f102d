"""`assess`, and the checks behind `Estimate.trusted`."""

import functools
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import evaluate
from rlcore._base.checks import MistakeError
from rlcore.hooks import RewardsPerEpisode
from rlcore.offline import FQE, IQL, TD3BC, AppDataLoader, LeaEnv, ModelBasedOPE, assess
from rlcore.offline.evidence.players import Player
from tests.offline.logs import log, two_steps
from tests.offline.plant import GAMMA, PI, Heater, heater_log

RIG = Path(__file__).parents[3] / "shared" / "data" / "tclab_mimo.csv"
QUICK = {"hidden": (16,), "batch_size": 32, "seed": 0}


def discounted(policy, env, episodes):
    evaluate(policy, env, episodes, seed=0, hook=(hook := RewardsPerEpisode()))
    return np.mean([np.dot(r, GAMMA ** np.arange(len(r))) for r in hook.rewards])


def sound(env):
    temperature, goal = env.state()[:2]
    return [50 + 0.5 * (goal - 50) + 0.1 * (goal - temperature)]


POLICIES = {"today": PI(), "<b>sound</b>": sound, "runaway": PI(-0.5, -0.3)}


@functools.cache
def verdict(noise):
    return assess(POLICIES, heater_log(noise), GAMMA, steps=200)


def test_a_sound_policy_is_trusted_and_a_runaway_is_not():
    found = verdict(2.0)
    assert found.best == "<b>sound</b>" and str(found).startswith(
        "Try the policy '<b>sound</b>'; these results hold"
    )
    for name in ("today", "<b>sound</b>"):
        estimate, truth = found[name], discounted(POLICIES[name], Heater(), 300)
        assert estimate.trusted and not estimate.reasons
        assert estimate.low < estimate.value == pytest.approx(truth, rel=0.15)
    assert found.behaviour_value == pytest.approx(heater_log().episode_returns(GAMMA).mean(), 0.01)
    assert not found["runaway"].trusted and POLICIES["today"].integral == 0
    assert "leave the logged states" in " ".join(found["runaway"].reasons)


def test_a_log_without_excitation_vouches_only_for_its_own_controller():
    found = verdict(0.0)
    assert found.best is None and found["today"].trusted
    assert "can't separate" in " ".join(found["<b>sound</b>"].reasons)
    assert str(found).startswith("Keep the logged controller; these results hold")


def test_the_page_holds_everything_and_users_text_stays_text(tmp_path):
    verdict(2.0).write_html(tmp_path / "verdict.html")
    page = (tmp_path / "verdict.html").read_text()
    assert "<b>sound" not in page
    assert "<h1>Try the policy &#39;&lt;b&gt;sound&lt;/b&gt;&#39;; these results" in page
    assert page.count("<img") == 2 + len(POLICIES) and "leave the logged states" in page
    assert "<script" not in page and "http" not in page.replace("http-equiv", "")


def test_a_short_fit_claims_no_gain():
    found = assess({"sound": sound}, heater_log(episodes=10), GAMMA, steps=3)
    assert found.best is None and "%" not in str(found).split("A value")[0]
    assert sum("has not converged" in reason for reason in found["sound"].reasons) == 2
    text = " ".join(str(found).split())
    assert "assess again with more steps" in text and "The log can't tell" not in text
    assert "it took 3 of at least 100 steps" in text


def test_a_controlled_column_that_is_called_exogenous_is_caught():
    data = heater_log(exogenous=["Temperature", "Set point"])
    found = assess({"sound": sound}, data, GAMMA, steps=3)
    assert "The actions do move 'Temperature'" in " ".join(found["sound"].reasons)


class Held(Heater):
    goal = property(lambda self: 50, lambda self, value: None)


class Dithered(PI):
    def plan(self, env):
        return super().plan(env) + env.rng.normal(0, 2)


@pytest.mark.filterwarnings("ignore:.*estimate can't be trusted")
def test_in_a_pinned_env_the_logs_value_is_of_the_same_task():
    env = LeaEnv(data := heater_log(history=1), members=2, **QUICK).train(100)
    env.set_attr("Set point", 50)
    estimate = ModelBasedOPE(PI(), data, env, GAMMA, rollouts=40).eval()
    assert estimate.value == pytest.approx(discounted(PI(), Held(), 300), rel=0.2)
    assert estimate.behaviour_value == pytest.approx(discounted(Dithered(), Held(), 300), rel=0.2)


def test_fqe_alone_judges_what_no_model_takes():
    found = assess(
        {"last": lambda env: int(env.state() == 1)},
        two_steps(state_space=Discrete(3)),
        0.9,
        steps=150,
    )
    assert found["last"].value == pytest.approx(2.8, abs=0.05) and "FQE stands alone" in str(found)


def closure():
    integral = [0.0]

    def plan(env):
        integral[0] += (error := float(env.state()[1] - env.state()[0]))
        return [50 + 0.1 * error + 0.05 * integral[0]]

    return plan


def test_a_controller_with_a_memory_is_played_as_evaluate_plays_it():
    data = heater_log(history=1)
    env = LeaEnv(data, members=2, **QUICK).train(100)
    values = [ModelBasedOPE(p, data, env, GAMMA, rollouts=40).eval() for p in (PI(), closure())]
    assert values[0].value == pytest.approx(discounted(PI(), env, 60), rel=0.15)
    assert values[0].value == pytest.approx(values[1].value) and values[0].trusted


def test_a_memory_is_told_from_chance():
    data, rng = heater_log(episodes=2), np.random.default_rng(0)
    policies = PI(), closure(), PI().plan, PI(ki=0), sound, lambda env: rng.uniform(0, 100, 1)
    assert [Player(p, data, 0).remembers for p in policies] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "script",
    [
        "total = 0\ndef plan(env):\n global total\n total += 1\n return [total]",
        "kept = []\ndef plan(env):\n kept.append(1)\n return [len(kept)]",
        "kept = []\ndef f():\n kept.append(1)\n return [len(kept)]\nplan = lambda env: f()",
        "def plan(env):\n plan.total += 1\n return [plan.total]\nplan.total = 0",
    ],
)
def test_a_memory_in_a_scripts_variables_is_each_episodes_own(script):
    exec(script, names := {})
    data = heater_log(episodes=2)
    play = Player(names["plan"], data, 0).playing(np.arange(2), None)
    assert [play(data.observations[:2]).tolist() for _ in range(2)] == [[[1], [1]], [[2], [2]]]
    assert names["plan"](None) == [1]


def test_the_default_gamma_is_not_taken_in_silence():
    rows = [(t, a, 1, t + 1, "end" * (t == 9)) for a in (-1, 1) for t in range(10)]
    agent = TD3BC(data := log(rows, Box(-1, 1, (1,))), gamma=0.5, **QUICK)
    assert FQE(agent, data).gamma == 0.5 and FQE(agent, data, gamma=0.99).gamma == 0.99
    with pytest.warns(UserWarning, match="can't be trusted"):
        estimate = FQE(agent, data, gamma=0.5, steps=1).eval()
    assert estimate.behaviour_value == pytest.approx(1.998, abs=1e-3) and not estimate.trusted


def test_mistakes_name_their_fix():
    data = heater_log(episodes=2)
    agents = {"a": IQL(data, gamma=0.5, **QUICK), "b": IQL(data, **QUICK)}
    mistakes = {
        "by name": lambda: assess(agents["a"], data),
        "at least one": lambda: assess({}, data),
        "different discounts": lambda: assess(agents, data),
        "'pi': .*Pass an instance": lambda: assess({"pi": PI}, data),
        "'pi': .*must be finite": lambda: assess({"pi": lambda env: [np.nan]}, data),
        r"Read env.state\(\)": lambda: assess({"p": lambda state: [state[0]]}, data),
        "not its controller": lambda: assess({"a": agents["a"].controller()}, data),
        "history=0 .* history=1": lambda: assess(agents, heater_log(episodes=2, history=1), 0.9),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(MistakeError, match=message):
            mistake()
    with pytest.raises(KeyError, match="Did you mean 'today'"):
        verdict(2.0)["todya"]


@pytest.mark.skipif(not RIG.exists(), reason="the public data files are not here")
def test_a_real_rigs_step_test_vouches_for_nothing():
    def reward(past_a, s, a, next_s):
        return -abs(next_s - [45, 35]).sum(1)

    space, policy = Box(0, 100, (2,)), lambda env: (8 * ([45, 35] - env.state()) + 30).clip(0, 100)
    data = AppDataLoader(RIG, [3, 4], [1, 2], reward, time=0, action_space=space).load()
    found = assess({"p": policy}, data, 0.95, steps=150)
    assert found.best is None and "can't separate" in " ".join(found["p"].reasons)

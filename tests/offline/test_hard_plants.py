"""Verdicts on plants that drift, ignite, hide a cause or integrate noise, beside their truth."""

import dataclasses
import functools

import numpy as np
import polars as pl
import pytest
from gymnasium.spaces import Box, Discrete

from benchmarks.plants.controllers import PI, Hold, Staged
from benchmarks.plants.plant import GAMMA
from benchmarks.plants.tuning import PLANTS
from rlcore import Dataset
from rlcore._base.checks import MistakeError
from rlcore.offline import FQE, AppDataLoader, LeaEnv, ModelBasedOPE, assess
from rlcore.offline.cliffs import cliffs
from rlcore.offline.evidence.clone import Clone
from rlcore.offline.evidence.coverage import _ending_is_bad
from rlcore.offline.evidence.residuals import Residuals, steady_since
from rlcore.offline.evidence.simulation import best_simulation
from tests.offline import plant as heater
from tests.offline.logs import log

STEPS = 300
SMALL = {"members": 2, "hidden": (16,), "seed": 0}


@functools.cache
def logged(name):
    return PLANTS[name].log(seed=0)


def judged(name, policy):
    """The verdict on one policy, its estimate, and its true value."""
    data, starts = logged(name)
    verdict = assess({"p": policy}, data, GAMMA, steps=STEPS)
    return verdict, verdict["p"], PLANTS[name].true_outcome(policy, data, starts)[0]


def words(verdict):
    return " ".join(str(verdict).split())


def loaded(rows, state, reward, **options):
    """`rows` is (steps, columns, episodes): the state's columns, then the valve."""
    cells = np.array(rows).transpose(2, 0, 1)
    frame = pl.DataFrame(cells.reshape(-1, len(state) + 1), [*state, "valve"], orient="row")
    frame = frame.with_columns(run=np.arange(len(cells)).repeat(cells.shape[1]))
    options |= {"episode": "run", "action_space": Box(0, 100, (1,))}
    return AppDataLoader(frame, state, ["valve"], reward, **options).load()


def test_a_drifting_plant_is_judged_as_it_is_at_the_logs_end():
    plant = PLANTS["drifting"]
    verdict, estimate, truth = judged("drifting", PI(plant, 2.5, 2.5))
    assert verdict.best is None and "The plant changed within the log" in words(verdict)
    assert estimate.value == pytest.approx(truth, rel=0.15)  # Over the whole log it is 30% less.
    now = plant.logged_outcome(logged("drifting")[1])[0]
    assert verdict.behaviour_value == pytest.approx(now, rel=0.05)


@pytest.mark.parametrize(
    ("name", "reason"), [("drifting", "plant changed"), ("dryer", "random actions contradict")]
)
def test_the_two_estimators_warn_of_what_only_assess_makes_up_for(name, reason):
    data, policy = logged(name)[0], Hold(PLANTS[name], 50)
    env = LeaEnv(data, **SMALL).train(100)
    for estimator in (
        FQE(policy, data, 0.5, steps=30),
        ModelBasedOPE(policy, data, env, 0.5, horizon=5, rollouts=2),
    ):
        with pytest.warns(UserWarning, match=reason):
            estimator.eval()


@pytest.mark.parametrize(
    ("gain", "offset", "since"),
    [
        (lambda t: 1, lambda t: 0, (0, 0)),
        (lambda t: 1 + (t >= 4_000), lambda t: 0, (4_000, 4_500)),
        (lambda t: 1 + (t < 500), lambda t: 0, (500, 1_500)),
        (lambda t: 1, lambda t: t >= 3_000, (3_000, 3_600)),
        (lambda t: 1 + (t >= 5_700), lambda t: 0, None),
        (lambda t: np.random.default_rng(1).uniform(0.7, 1.3, 60)[t // 100], lambda t: 0, (0, 0)),
    ],
    ids=["steady", "a step", "an early step", "an offset", "a late step", "batches differ"],
)
def test_a_change_of_the_plant_is_found_and_dated(gain, offset, since):
    rng, t = np.random.default_rng(0), np.arange(6_000)
    inputs = rng.normal(size=(6_000, 4))
    changes = (gain(t) * inputs[:, 0] + offset(t) + rng.normal(0, 0.3, 6_000))[:, None]
    found = steady_since(Residuals(t, inputs, changes, changes - inputs[:, :1], np.zeros(1)))
    assert found is None if since is None else since[0] <= found <= since[1]


def test_a_setting_that_trips_the_reactor_in_a_few_batches_is_not_trusted(tmp_path):
    def done(past_a, s, a, next_s):
        return next_s[:, 0] > 345

    def reward(past_a, s, a, next_s):
        return next_s[:, 1] - 8 - 5000 * (next_s[:, 0] > 345)

    def reactor(valve, n):
        rng = np.random.default_rng(0)
        heat, left = rng.uniform(320, 326, n), rng.uniform(0.87, 0.9, n)
        aim, feeds = rng.uniform(320, 334, n), rng.uniform(348, 352, (6, n)).repeat(20, 0)
        rows, has_tripped = [], np.zeros(n, bool)
        for feed in feeds[:101]:
            usual = (67 + 1.5 * (aim - heat) + rng.normal(0, 4, n)).clip(0, 100)
            u = usual if valve is None else np.full(n, valve)
            rows.append((heat, 100 * (1 - left), feed, u))
            for _ in range(10):
                rate = 7.2e10 * np.exp(-8750 / heat) * left
                gained = feed - heat + 209.2 * rate + 2.092 * (285 + 0.25 * u - heat)
                left, heat = left + 0.02 * (1 - left - rate), np.minimum(heat + 0.02 * gained, 360)
            heat = heat + rng.normal(0, 0.15, n)
            has_tripped |= heat > 345
        return rows, has_tripped.mean()

    assert 0.08 < reactor(70.0, 500)[1] < 0.2 and reactor(62.0, 500)[1] == 0
    options = {"done": done, "history": 1, "max_change": 10, "exogenous": ["feed"]}
    data = loaded(reactor(None, 60)[0], ["T", "conversion", "feed"], reward, **options)
    policies = {str(u): lambda env, u=u: [u] for u in (62.0, 70.0, 100.0)}
    verdict = assess(policies, data, GAMMA, steps=STEPS)
    reasons = {name: " ".join(estimate.reasons) for name, estimate in verdict.items()}
    assert verdict.best is None and "risks a failure" not in reasons["62.0"]
    assert "risks a failure" in reasons["70.0"] and "'T' above" in reasons["70.0"]
    assert (verdict["62.0"].failure, verdict["62.0"].behaviour_failure) == (0, 0)
    assert verdict["100.0"].failure > 0.9
    verdict.write_html(tmp_path / "page.html")
    for shown in (str(verdict), (tmp_path / "page.html").read_text()):
        assert "Failure" in shown and f"{verdict['100.0'].failure:.1%}" in shown


@pytest.mark.parametrize(
    ("reward", "done", "expected"),
    [
        (lambda x: -abs(x - 5), None, [np.nan, np.nan]),
        (lambda x: -((x - 5) ** 2), None, [np.nan, np.nan]),
        (lambda x: np.sqrt(x), None, [np.nan, np.nan]),
        (lambda x: np.arange(11)[x.astype(int)], None, [np.nan, np.nan]),
        (lambda x: x - 500 * (x > 18), None, [np.nan, 20]),
        (lambda x: x - 100 * np.maximum(-3 - x, 0), None, [-5, np.nan]),
        (lambda x: x, lambda x: abs(x - 5) > 20, [-20, 30]),
    ],
    ids=["distance", "square", "root", "table", "penalty", "steep penalty", "done"],
)
def test_a_cliff_is_told_from_a_cost_that_grows_smoothly(reward, done, expected):
    data = log([(x, 0, reward(np.array([x]))[0], x, "cut") for x in range(11)], Discrete(2))
    functions = (f and (lambda past_a, s, a, next_s, f=f: f(next_s[:, 0])) for f in (reward, done))
    assert np.array_equal(cliffs(data, *functions)[:, 0], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("step", "last", "is_bad"), [(1, 1, True), (-1, -50, True), (-1, -1, False), (0, 1, False)]
)
def test_reaching_a_goal_is_no_failure(step, last, is_bad):
    rows = [(t, 0, step, t + 1, "") for t in range(9)] + [(9, 0, last, 10, "end")]
    assert _ending_is_bad(log(rows, Discrete(2)), 0.9) == is_bad


def test_one_freak_episode_does_not_vouch_for_a_policy_that_runs_near_a_limit():
    rng = np.random.default_rng(0)
    heat, rows = np.full(60, 50.0), []
    for _ in range(20):
        valve = 50 + rng.normal(0, 3, 60) + 15 * (np.arange(60) == 30)
        rows.append((heat, valve))
        heat = heat + 0.5 * (valve - heat) + rng.normal(0, 0.2, 60)
    rules = (lambda past_a, s, a, next_s: next_s[:, 0], lambda past_a, s, a, n: n[:, 0] > 80)
    data = loaded(rows, ["T"], rules[0], done=rules[1])
    verdict = assess({str(u): lambda env, u=u: [u] for u in (51.0, 60.0)}, data, 0.5, steps=100)
    assert ["risks a failure" in " ".join(e.reasons) for e in verdict.values()] == [False, True]


def test_failures_that_only_a_column_records_mark_a_limit_too():
    def tank(aim, episodes):
        rng = np.random.default_rng(0)
        level, alive, rows = rng.uniform(48, 54, episodes), np.ones(episodes, bool), []
        for _ in range(50):
            inflow = 0.4 * (aim - level) + rng.normal(0, 1, episodes)
            spills = (after := level + inflow + rng.normal(0, 1, episodes)) > 62
            rows += np.column_stack([range(episodes), level, inflow, spills])[alive].tolist()
            level, alive = after, alive & ~spills
        return pl.DataFrame(sorted(rows, key=lambda row: row[0]), list("exud"), orient="row")

    data = AppDataLoader(tank(56.5, 60), "x", "u", "x", "d", "e").load()
    policies = {str(k): lambda env, k=k: 0.4 * (k - env.state()) for k in (56.5, 58.0)}
    verdict = assess(policies, data, GAMMA, steps=STEPS)
    assert verdict["56.5"].behaviour_failure == data.terminated.sum() / 60 > 0
    assert "risks a failure" not in " ".join(verdict["56.5"].reasons)
    assert "'x' above" in " ".join(verdict["58.0"].reasons)


def test_without_a_record_the_first_sentence_says_what_the_verdict_rests_on():
    verdict = assess({"p": lambda env: [46.0]}, logged("dryer_unrecorded")[0], 0.5, steps=3)
    assert "knew nothing that the log lacks" in words(verdict).split(". ")[0]


def test_a_recorded_dither_shows_what_the_operator_was_making_up_for():
    verdict, estimate, truth = judged("dryer", PI(PLANTS["dryer"], 1.4, 1.4))
    assert truth < 1.1 * verdict.behaviour_value  # Without the record, it seems the better one.
    assert estimate.trusted and estimate.low < truth < estimate.high and verdict.best is None
    assert "knew nothing" not in words(verdict)


def test_a_recorded_propensity_does_the_same_for_discrete_actions():
    verdict, estimate, truth = judged("dosing", Staged(PLANTS["dosing"], 2))
    assert estimate.trusted and estimate.low < truth < estimate.high and verdict.best == "p"
    assert "knew nothing" not in words(verdict)


@pytest.mark.parametrize("record", ["randomized", "propensity"])
def test_a_record_corrects_a_log_of_single_decisions(record):
    """The sick are treated, so treating looks harmful, though it adds 1 to the reward."""
    rng, n = np.random.default_rng(0), 4_000
    seen, is_sick, ended = rng.normal(size=(n, 1)), rng.random(n) < 0.5, np.ones(n, bool)
    if record == "randomized":
        drawn = rng.normal(0, 0.4, n)
        doses = is_sick + drawn
    else:
        doses = (is_sick ^ (is_random := rng.random(n) < 0.2)).astype(int)
        drawn = np.where(is_random, 0.2, 0.8)
    rewards = seen[:, 0] + doses - 3 * is_sick
    actions = doses[:, None] if record == "randomized" else doses
    data = Dataset(seen, actions, rewards, seen, ended, ~ended, **{record: drawn})
    estimate = assess({"treat": lambda env: 1}, data, 0.9, steps=STEPS)["treat"]
    assert estimate.value - estimate.behaviour_value == pytest.approx(0.5, abs=0.15)


def test_propensities_that_the_state_explains_weigh_nothing():
    data, _ = dataclasses.replace(PLANTS["hopper"], dither=0.6, records=True).log(seed=0)
    assert Clone(data, 0, STEPS).weights() is None


def test_a_noisy_level_loop_can_be_judged():
    rng = np.random.default_rng(0)
    level, rows = rng.uniform(45, 55, 60), []
    for _ in range(101):
        valve = (50 + 3 * (50 - level) + rng.normal(0, 4, 60)).clip(0, 100)
        rows.append((level, valve))
        level = level + 0.1 * (valve - 50) + rng.normal(0, 0.5, 60)
    data = loaded(rows, ["level"], lambda past_a, s, a, next_s: -abs(next_s[:, 0] - 50))
    policies = {"p": lambda env: [50 + 3 * (50 - env.state()[0])]}
    estimate = assess(policies, data, 0.9, steps=STEPS)["p"]
    assert estimate.trusted and estimate.value == pytest.approx(-8.11, rel=0.05)  # By simulation.


def test_a_noisy_integrator_with_discrete_actions_can_be_judged():
    verdict, estimate, truth = judged("hopper", Staged(PLANTS["hopper"], 2))
    assert verdict.best == "p" and estimate.low < truth < estimate.high


def test_an_undeclared_set_point_is_found_beside_past_actions_that_were_added_by_hand():
    frame = heater.frame().with_columns(Before=pl.col("Valve").shift(fill_value=50).over("Batch"))
    roles = {"episode": "Batch", "action_space": Box(0, 100, (1,))}
    data = AppDataLoader(frame, [*heater.STATE, "Before"], "Valve", heater.distance, **roles).load()
    verdict = assess({"today": heater.PI()}, data, heater.GAMMA, steps=STEPS)
    assert verdict["today"].trusted and "exogenous=['Set point']" in words(verdict)
    assert verdict["today"].value == pytest.approx(verdict.behaviour_value, rel=0.1)


def test_a_column_that_jumps_because_of_the_actions_is_not_replayed():
    rng = np.random.default_rng(0)
    stem, rows = np.full(40, 50.0), []
    for _ in range(50):
        valve = 50 + rng.normal(0, 2, 40)
        rows.append((stem, valve))
        stem = np.where(abs(valve - stem) > 4, valve, stem)
    data = loaded(rows, ["stem"], lambda past_a, s, a, next_s: next_s[:, 0])
    assert 30 < (data.observations != data.next_observations).sum() < 0.2 * len(data)
    assert best_simulation(data, 0.5, 3, 0).data.framing.exogenous == ()


def test_the_record_follows_its_rows():
    columns = {"x": [0, 1, 2, 3, 4], "u": [0, 1, 0, 1, 1], "z": [0.1, None, 0.3, 0.4, 0.5]}
    for role in ("randomized", "propensity"):
        data = AppDataLoader(pl.DataFrame(columns), "x", "u", "x", **{role: "z"}).load()
        assert getattr(data, role).ravel() == pytest.approx([0.1, 0.3, 0.4])
        assert data.dropped["with missing values"] == 1
        assert getattr(data.split(0.3)[1], role).ravel() == pytest.approx([0.4])


def test_a_wrong_record_names_its_fix():
    def dataset(actions, **record):
        return Dataset([0.0, 1.0], actions, [0, 0], [1.0, 2.0], [0, 0], [0, 0], **record)

    mistakes = {
        "Give propensity": lambda: dataset([0, 1], randomized=[0.1, 0.2]),
        "give randomized": lambda: dataset([0.5, 1.5], propensity=[0.1, 0.2]),
        "Row 1 of propensity is 80": lambda: dataset([0, 1], propensity=[1, 80]),
        "Row 0 of propensity is 0": lambda: dataset([0, 1], propensity=[0, 1]),
        "always 1": lambda: dataset([0, 1], propensity=[1, 1]),
        "never varies": lambda: dataset([0.5, 1.5], randomized=[0, 0]),
        "one column for each": lambda: AppDataLoader("a.csv", "x", ["u", "v"], "r", randomized="z"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(MistakeError, match=message):
            mistake()

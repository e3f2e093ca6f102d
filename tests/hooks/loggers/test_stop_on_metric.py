import math

import pytest

from rlcore import StopAfterNSteps, StopOnMetric, StopOnReturn, current_run, run
from rlcore._base.checks import MistakeError
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate, History
from tests.hooks.loggers.parts import Goal
from tests.hooks.test_logs import Learning
from tests.loop_parts import Count, Script, lanes_of, zero


def steps_until(stop, env, *hooks, agent=zero):
    clock = DoEveryNSteps(1, lambda t, agent, env: None)
    run(agent, env, stop | StopAfterNSteps(2_000), [clock, *hooks])
    return clock.t


@pytest.mark.parametrize(
    ("stop", "steps"),
    [
        (StopOnMetric("episode/success", above=0.9, window=4), 18),
        (StopOnMetric("episode/success", above=0.5, window=4), 15),
        (StopOnMetric("episode/success", below=0.9, window=3), 9),
        (StopOnMetric("episode/distance", below=5), 18),
        (StopOnMetric("episode/distance", above=5, below=8), 9),
        (StopOnMetric("episode/distance", above=20, below=8), 9),
        (StopOnMetric("episode/length", above=9) | StopOnMetric("episode/return", above=2), 3),
        (StopOnMetric("train/loss", below=1), 1_000),
        (StopOnMetric("time/steps_per_second", above=0), 1_000),
    ],
    ids=repr,
)
def test_it_needs_no_logger_and_starts_afresh_in_each_run(stop, steps):
    assert [steps_until(stop, Goal(), agent=Learning(0.5)) for _ in range(2)] == [steps] * 2


def test_it_sees_what_hooks_log_and_keeps_a_loggers_pace():
    values = [9, math.nan, math.inf, -math.inf, 9, 9, 9, 0]
    note = DoEveryNSteps(1, lambda t, agent, env: current_run().log("x", values[t - 1]))
    assert steps_until(StopOnMetric("x", above=5, window=3), Count(), note) == 7
    assert steps_until(StopOnMetric("eval/a/return", 2), Count(), Evaluate(every=5, name="a")) == 5
    stop = StopOnMetric("train/loss", below=1, window=2)
    assert steps_until(stop, Count(), History(10), History(20), agent=Learning(0.5)) == 20


def test_lanes_games_and_nested_runs():
    stop = StopOnMetric("episode/success", above=0.9, window=4)
    assert steps_until(stop, lanes_of(Goal(), Goal(0))) == 24
    game = Script(("A", {"B": 1}), ("B", {}))
    assert steps_until(StopOnMetric("episode/return/B", above=0, window=2), game) == 4
    inner = []
    nested = DoEveryNSteps(1, lambda t, agent, env: inner.append(steps_until(stop, Goal())))
    run(zero, Count(1), None, nested)
    assert inner == [18]


@pytest.mark.parametrize("lane", range(4))
def test_the_order_of_the_lanes_does_not_matter(lane):
    def steps(stop):
        return steps_until(stop, lanes_of(*(Count(pay=4 * (i == lane)) for i in range(4))))

    stops = StopOnMetric("episode/return", above=5), StopOnMetric("episode/return", 11, 13)
    assert [steps(stop) for stop in stops] == [12, 12]
    for window in (2, 5):  # The mean of each step's episodes is 3.
        enough = 12 * math.ceil(window / 4)
        assert steps(StopOnMetric("episode/return", 2.9, 3.1, window)) == enough
        assert steps(StopOnReturn(3, window)) == enough
        assert steps(StopOnReturn(3.1, window)) == 2_000


def test_its_window_is_resumed(tmp_path):
    for budget in (14, 99, 99):
        stop = StopOnMetric("episode/success", above=0.9, window=4) | StopAfterNSteps(budget)
        run(zero, env := Goal(), stop, Checkpoint(tmp_path))
        assert env.acts == min(budget, 18)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("episode/sucess", "'episode/success'"),
        ("episode/distanse", "'episode/distance'"),
        ("q", ""),
    ],
)
def test_a_name_that_never_comes_is_warned_of(name, advice):
    with pytest.warns(UserWarning, match=f"never logged.*{advice}") as caught:
        steps_until(StopOnMetric(name, above=0), Goal())
    assert len(caught) == 1


@pytest.mark.parametrize(
    "arguments", [("x",), (1, 1), ("x", "1"), ("x", math.nan), ("x", 1, None, 0)]
)
def test_bad_arguments(arguments):
    with pytest.raises(MistakeError):
        StopOnMetric(*arguments)

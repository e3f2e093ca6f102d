import contextlib
import csv
import io
import re
import types

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlcore import MultiAgentPolicy, StopAfterNEpisodes, StopAfterNSteps, current_run, load, run
from rlcore._base import escaping
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import QLearning
from rlcore.hooks import (
    Checkpoint,
    CSVLog,
    DoEveryNSteps,
    DoOnExit,
    Evaluate,
    MultiAgentHook,
    Progress,
    TensorBoard,
)
from rlcore.hooks.loggers import buffered
from tests.hooks.resuming import Crash, Trap
from tests.loop_parts import Count, Recorder, Script, lanes_of, zero


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return [(int(r["step"]), r["name"], float(r["value"])) for r in csv.DictReader(file)]


def read_events(folder):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    tags = events.Tags()["scalars"]
    return sorted((e.step, tag, e.value) for tag in tags for e in events.Scalars(tag))


@pytest.fixture
def log(tmp_path):
    """Both logging hooks, and a function that reads them back and checks that they agree."""
    hook = CSVLog(tmp_path / "a" / "log.csv", every=4) + TensorBoard(tmp_path / "b", every=4)

    def read():
        rows = read_csv(hook[0].path)
        assert sorted(rows) == read_events(hook[1].logdir)
        return rows

    return hook, read


class Learning(Recorder):
    def __init__(self, loss):
        super().__init__()
        self.trajectory = []
        learner = types.SimpleNamespace(loss=loss, metrics={"q": 2.0})
        self.policy = types.SimpleNamespace(learner=learner)


def test_episodes_and_the_learner_are_logged_and_steps_add_up(log):
    hook, read = log
    run(Learning(None), Count(), StopAfterNSteps(5), hook)
    run(Learning(0.5), Count(pay=2), StopAfterNSteps(3), hook)
    assert read() == [
        (3, "episode/return", 3),
        (3, "episode/length", 3),
        (8, "train/loss", 0.5),
        (8, "train/q", 2),
        (8, "episode/return", 6),
        (8, "episode/length", 3),
    ]


def test_two_lanes_that_end_on_one_step_are_both_logged(log):
    run(zero, lanes_of(Count(1, 1), Count(1, 3)), None, log[0])
    assert [row for row in log[1]() if "return" in row[1]] == [
        (2, "episode/return", 1),
        (2, "episode/return", 3),
    ]


def test_a_game_is_logged_by_player(log):
    game = Script(*[("A", {"A": 1}), ("B", {"B": 2})] * 2)
    run(MultiAgentPolicy({"A": Learning(1.0), "B": Learning(3.0)}), game, None, log[0])
    assert {name: value for _, name, value in log[1]()} == {
        **{"train/loss/A": 1, "train/q/A": 2, "train/loss/B": 3, "train/q/B": 2},
        **{"episode/return/A": 2, "episode/return/B": 4, "episode/length": 4},
    }


def test_self_play_logs_its_one_learner_plainly(log):
    agent = Learning(1.0)
    run(MultiAgentPolicy(lambda: {"A": agent, "B": agent}), Script(*[("A", {})] * 4), None, log[0])
    assert [name for _, name, _ in log[1]()][:2] == ["train/loss", "train/q"]


def test_a_players_own_log(log):
    note = DoEveryNSteps(2, lambda t, agent, env: current_run().log("x", 7))
    run(zero, Script(("A", {"B": 1}), ("B", {"B": 2})), None, note + MultiAgentHook({"B": log[0]}))
    assert log[1]() == [(2, "x", 7), (2, "episode/return", 3), (2, "episode/length", 1)]


def test_a_log_in_a_nested_run_uses_the_outermost_step(log):
    nested = DoEveryNSteps(5, lambda t, agent, env: run(agent, env, None, log[0]))
    run(Learning(1.0), Count(), StopAfterNSteps(10), nested)
    names = "eval/episode/return", "eval/episode/length"
    assert log[1]() == [(step, name, 3) for step in (5, 10) for name in names]


def test_awkward_names_survive_and_an_error_loses_no_row(log):
    @DoEveryNSteps(1).do
    def note(t, agent, env):
        current_run().log('é,"x"\n', 0.25)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(zero, Count(), None, log[0] + note)
    assert log[1]() == [(1, 'é,"x"\n', 0.25)]


def test_rows_reach_the_file_during_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(buffered, "_FLUSH_SECONDS", 0)
    path, seen = tmp_path / "log.csv", []
    look = DoEveryNSteps(4, lambda t, agent, env: seen.extend(read_csv(path)))
    run(zero, Count(), StopAfterNSteps(4), CSVLog(path) + look)
    assert len(seen) == 2


def test_a_trained_agent_goes_on_after_half_a_row(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("step,time,name,value\n9,0.1,x,1")
    run(agent := QLearning(Count()), Count())
    run(agent, Count(), None, CSVLog(str(path)))
    assert read_csv(path) == [(9, "x", 1), (12, "episode/return", 3), (12, "episode/length", 3)]


def test_a_bad_place_is_refused_before_the_first_step(tmp_path):
    path, env = tmp_path / "data.csv", Count()
    path.write_text("a,b\n1,2")
    for hook in (CSVLog(path), CSVLog(tmp_path), CSVLog(path / "x.csv"), TensorBoard(path)):
        with pytest.raises(UsageError, match=re.escape(str(tmp_path))):
            run(zero, env, None, hook)
    assert path.read_text() == "a,b\n1,2" and env.acts == 0
    with pytest.raises(MistakeError, match="must be a path"):
        CSVLog(None)


def test_progress_prints_plain_lines_off_a_terminal(capsys):
    hooks = [Evaluate(every=4, episodes=1), Progress(seconds=0)]
    run(zero, Count(), StopAfterNSteps(8) | StopAfterNEpisodes(100), hooks)
    lines = capsys.readouterr().out.splitlines()
    rest = r"[\d,]+ steps/s  return 3  eval 3"
    assert re.fullmatch(rf" 50%  step 5/8  {rest}  \d+:\d\d left", lines[3])
    assert re.fullmatch(rf"100%  step 8/8  {rest}  took \d+:\d\d", lines[-1])


def test_progress_with_no_known_end_and_with_players(capsys):
    game = Script(("A", {"A": 1, "B": -1}))
    run(zero, game, lambda agent, env: current_run().step == 2, Progress())
    assert re.fullmatch(r"step 2  .* return A=1 B=-1  took .*\n", capsys.readouterr().out)


def test_progress_is_a_bar_on_a_terminal_and_gives_the_cursor_back(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    screen = Terminal()
    with pytest.raises(ZeroDivisionError):
        run(lambda env: 0 // (5 - env.acts), Count(), StopAfterNSteps(10), Progress(file=screen))
    assert "━" in screen.getvalue() and "50%  step 5/10" in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[?25h")


def steps_of(rows, name="episode/return"):
    return [step for step, logged, _ in rows if logged == name]


@pytest.mark.parametrize(("kind", "read"), [(CSVLog, read_csv), (TensorBoard, read_events)])
@pytest.mark.parametrize("killed_at", [None, 4, 17])
def test_a_loaded_agents_steps_go_on_in_its_log(tmp_path, kind, read, killed_at):
    def train(agent, *hooks):
        run(agent, Count(), StopAfterNSteps(31), [kind(tmp_path / "log"), *hooks], seed=0)

    train(agent := QLearning(Count()))
    agent.save(tmp_path / "agent")
    with contextlib.suppress(Crash):
        train(load(tmp_path / "agent"), Trap(killed_at), Checkpoint(tmp_path / "saves", every=10))
    train(load(tmp_path / "agent"), Trap(), Checkpoint(tmp_path / "saves", every=10))
    assert steps_of(read(tmp_path / "log")) == [*range(3, 31, 3), *range(34, 62, 3)]


def test_a_trained_agents_new_log_starts_at_zero_even_when_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(buffered, "_FLUSH_SECONDS", 0)
    for killed_at in (7, None):
        run(agent := QLearning(Count()), Count(), StopAfterNSteps(30))
        hooks = [CSVLog(tmp_path / "log"), Trap(killed_at), Checkpoint(tmp_path / "saves")]
        with contextlib.suppress(Crash):
            run(agent, Count(), StopAfterNSteps(9), hooks, seed=0)
    assert steps_of(read_csv(tmp_path / "log")) == [3, 6, 9]


@pytest.mark.parametrize(
    ("kind", "read", "old"),
    [(CSVLog, read_csv, "log.{}.csv"), (TensorBoard, read_events, "log.csv/earlier-{}")],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_script_that_is_run_again_keeps_its_old_log_apart(tmp_path, kind, read, old, is_nested):
    for pay in (1, 2, 3):
        log = kind(tmp_path / "log.csv")
        hook = Evaluate(every=3, episodes=1, hook=log) if is_nested else log
        run(zero, Count(pay=pay), StopAfterNSteps(6), hook)
    for pay, name in enumerate([old.format(1), old.format(2), "log.csv"], 1):
        returns = [(step, value) for step, name, value in read(tmp_path / name) if "return" in name]
        assert returns == [(3, 3 * pay), (6, 3 * pay)]


@pytest.mark.parametrize(
    ("kind", "read", "old"),
    [(CSVLog, read_csv, "log.1"), (TensorBoard, read_events, "log/earlier-1")],
)
@pytest.mark.parametrize("killed_at", [4, 17])
def test_an_old_log_outlasts_a_new_runs_resume(tmp_path, kind, read, old, killed_at):
    run(zero, Count(), StopAfterNSteps(60), kind(tmp_path / "log"))
    for step in (killed_at, None):
        hooks = [kind(tmp_path / "log"), Trap(step), Checkpoint(tmp_path / "saves", every=10)]
        with contextlib.suppress(Crash):
            run(zero, Count(), StopAfterNSteps(21), hooks)
    assert steps_of(read(tmp_path / old)) == [*range(3, 61, 3)]
    assert steps_of(read(tmp_path / "log")) == [*range(3, 22, 3)]


def test_what_a_later_hook_logs_at_the_end_is_written_at_its_step(log):
    run(zero, Count(), None, log[0] + DoOnExit(lambda: current_run().log("last", 1)))
    assert log[1]()[-1] == (3, "last", 1)


@pytest.mark.parametrize(
    "name", ["a\rb", "a\r\n", "\r", "=1+1", " @x", "-x", "+x", "\tx", "'=1", "'a", "a=", "\0"]
)
def test_a_name_stays_text(tmp_path, name):
    note = DoEveryNSteps(1, lambda t, agent, env: current_run().log(name, -1))
    run(zero, Count(), StopAfterNSteps(2), [note, CSVLog(tmp_path / "log.csv")])
    rows = read_csv(tmp_path / "log.csv")
    assert [(s, escaping.unescaped_cell(cell), v) for s, cell, v in rows] == [
        (1, name, -1),
        (2, name, -1),
    ]
    assert not rows[0][1].lstrip(" ").startswith(tuple("=+-@\t\r"))


def test_a_name_that_is_not_unicode_is_spelt_out(log):
    note = DoEveryNSteps(1, lambda t, agent, env: current_run().log("a\udc80", 1))
    run(zero, Count(), StopAfterNSteps(1), log[0] + note)
    assert log[1]() == [(1, r"a\udc80", 1)]

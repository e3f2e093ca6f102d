"""The real packages, with no network: conftest.py puts W&B offline and turns telemetry off."""

import contextlib
import json
import random
import struct
import sys
from pathlib import Path
from unittest import mock

import mlflow
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from rlcore import StopAfterNSteps, current_run, run
from rlcore._base.checks import MissingExtraError, UsageError, UsageTypeError
from rlcore.algorithms import QLearning
from rlcore.hooks import Checkpoint, DoEveryNSteps, DoOnExit, Evaluate, History, MLflow, WandB
from rlcore.hooks.loggers import buffered
from tests.hooks.loggers.parts import Goal, media_hook, rows_of
from tests.hooks.resuming import Crash, Trap
from tests.loop_parts import Count, lanes_of, zero

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    yield
    wandb.teardown()


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/store.db"


def train(logger, steps, killed_at=None, folder="saves"):
    env = lanes_of(Goal(), Goal())
    hooks = [History(10), logger, Evaluate(every=20, episodes=1), Trap(killed_at)]
    hooks += [Checkpoint(folder, every=20)]
    with contextlib.suppress(Crash):
        run(QLearning(env, gamma=0.5), env, StopAfterNSteps(steps), hooks, seed=3)
    return rows_of(hooks[0])


def wandb_records(file):
    """The file is in LevelDB's log format: blocks of 32 KiB, holding pieces of records."""
    content, start, record = file.read_bytes(), 7, b""
    while (start := start + (room if (room := -start % 32_768) < 7 else 0)) < len(content):
        size, kind = struct.unpack_from("<HB", content, start + 4)
        record, start = record + content[start + 7 : start + 7 + size], start + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def read_wandb(*folders):
    wandb.teardown()  # Older versions write the last records only then.
    ids, config, rows = set(), {}, []
    files = (file for folder in folders for file in Path(folder).glob("wandb/offline*/*.wandb"))
    for record in (record for file in files for record in wandb_records(file)):
        if record.HasField("run"):
            ids.add((record.run.project, record.run.run_id))
            config |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
        line = {
            i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in record.history.item
        }
        step = line.pop("global_step", None)
        rows += [(step, name, value) for name, value in line.items() if name[0] != "_"]
    return ids, config, rows


def read_mlflow(uri, experiment):
    client = mlflow.MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    histories = (client.get_metric_history(found.info.run_id, key) for key in found.data.metrics)
    return found, sorted((m.step, m.key, m.value) for history in histories for m in history)


def test_wandb_goes_on_in_one_run():
    train(WandB("maze", every=10, config={"size": (3, 3)}, dir="a"), 30)
    rows = train(WandB("maze", every=10, dir="b"), 60)
    ids, config, found = read_wandb("a", "b")
    assert [project for project, _ in ids] == ["maze"] and sorted(found) == sorted(rows)
    assert [config[key] for key in ("agent", "gamma", "seed", "size")] == [
        "QLearning",
        0.5,
        3,
        [3, 3],
    ]


def test_wandb_shows_media_and_what_is_logged_last():
    last = DoOnExit(lambda: current_run().log("global_step", 7))
    run(zero, Count(), StopAfterNSteps(2), [WandB(), media_hook(), last])
    found = {name: value for step, name, value in read_wandb(".")[2] if step == 2}
    assert (found["words"], found["frame.width"], found["figure.height"]) == ("<b>é</b>", 6, 50)
    assert sum(found["weights.values"]) == 3 and found["global_step_"] == 7


@pytest.mark.parametrize("killed_at", [None, 14, 26])
def test_mlflow_goes_on_in_one_run_and_repeats_nothing(uri, killed_at):
    name = f"maze {killed_at}"
    train(MLflow(name, tracking_uri=uri, every=10, tags={"a": "b"}), 30, killed_at)
    assert read_mlflow(uri, name)[0].info.status == ("FAILED" if killed_at else "FINISHED")
    rows = train(MLflow(name, tracking_uri=uri, every=10), 60)
    found, stored = read_mlflow(uri, name)
    assert stored == sorted(rows) and found.info.status == "FINISHED"
    assert (found.data.params["gamma"], found.data.tags["a"]) == ("0.5", "b")


def test_mlflow_takes_media_and_any_name_and_leaves_the_generators(uri):
    note = DoOnExit(lambda: current_run().log("../a=b//é", 1))
    before = random.getstate()
    run(zero, Count(), StopAfterNSteps(2), [MLflow("media", tracking_uri=uri), media_hook(), note])
    assert random.getstate() == before
    found, rows = read_mlflow(uri, "media")
    folder = Path(found.info.artifact_uri.removeprefix("file://"))
    assert rows == [(2, "_/a_b/_/é", 1)]
    assert (folder / "words/step-000000002.txt").read_text(encoding="utf-8") == "<b>é</b>"
    assert sorted(f.suffix for f in folder.glob("*/*")) == [".json", ".png", ".png", ".txt"]


def test_a_store_that_fails_for_a_while_costs_one_warning_and_no_number(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(buffered, "_FLUSH_SECONDS", 0)
    store, away = tmp_path / "store", tmp_path / "away"
    moves = {10: lambda: store.rename(away), 20: lambda: away.rename(store)}
    hooks = [History(), DoEveryNSteps(1, lambda t, agent, env: moves.get(t, int)())]
    with pytest.warns(UserWarning, match="MLflow.*failed.*goes on") as caught:
        run(zero, Count(), StopAfterNSteps(30), [*hooks, MLflow("x", tracking_uri=store.as_uri())])
    assert sum(warning.category is UserWarning for warning in caught) == 1
    assert read_mlflow(store.as_uri(), "x")[1] == sorted(rows_of(hooks[0]))


@pytest.mark.parametrize(
    "build",
    [
        lambda: WandB("a/b"),
        lambda: MLflow(tracking_uri="nonesuch://"),
        lambda: MLflow(tracking_uri=Path(__file__) / "mlruns"),
    ],
)
def test_a_tracker_that_can_never_start_is_refused_before_the_first_step(build):
    with pytest.raises(UsageError, match="W&B refuses|Pass another tracking_uri"):
        run(zero, env := Count(), StopAfterNSteps(30), build())
    assert env.acts == 0


@pytest.fixture
def server(monkeypatch):
    """Stands for W&B's, which gives a resumed run its summary back. It returns the rows."""
    rows, summary = [], {}

    def init(**options):
        remote = mock.Mock(summary=summary, resumed=bool(rows))
        remote.log = lambda line: rows.extend(
            (line["global_step"], *item) for item in line.items() if item[0] != "global_step"
        )
        return remote

    monkeypatch.setattr(wandb, "init", init)
    return rows


@pytest.mark.parametrize("killed_at", [14, 26])
def test_wandb_gets_each_row_once_after_a_kill(server, killed_at):
    train(WandB(every=10), 30, killed_at)
    rows = train(WandB(every=10), 60)
    assert sorted(server) == sorted(rows)


def test_a_new_script_that_goes_on_in_a_wandb_run_loses_no_row(server):
    rows = [row for folder in "ab" for row in train(WandB(every=10), 30, folder=folder)]
    assert sorted(server) == sorted(rows)


def test_names_that_mlflow_refuses_stay_apart_across_a_resume(uri):
    @DoEveryNSteps(1).do
    def note(t, agent, env):
        current_run().log(*[("T>5", 1), ("T<5", 2)][t > 1])

    for steps in (1, 2):
        hooks = [note, MLflow("names", tracking_uri=uri), Checkpoint("saves")]
        run(zero, Count(), StopAfterNSteps(steps), hooks)
    assert read_mlflow(uri, "names")[1] == [(1, "T_5", 1), (2, "T_5_2", 2)]


def test_mlflow_logs_where_the_user_has_pointed_it(uri, monkeypatch):
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_experiment("pointed")
    run(zero, Count(), None, MLflow())
    assert (3, "episode/return", 3) in read_mlflow(uri, "pointed")[1]
    with mlflow.start_run() as active:
        for pay in (2, 3):
            run(zero, Count(pay=pay), None, MLflow())
        found = mlflow.get_run(active.info.run_id)
    assert (found.info.status, found.data.metrics["episode/return"]) == ("RUNNING", 6)
    query = f"tags.mlflow.parentRunId = '{active.info.run_id}'"
    (child,) = mlflow.MlflowClient().search_runs([active.info.experiment_id], query)
    assert child.data.metrics["episode/return"] == 9


def test_mistakes(monkeypatch):
    with pytest.raises(UsageTypeError, match="Did you mean 'entity'"):
        WandB(entitty="us")
    for kind, extra in ((WandB, "wandb"), (MLflow, "mlflow")):
        monkeypatch.setitem(sys.modules, extra, None)
        with pytest.raises(MissingExtraError, match=f'"{extra}" extra'):
            kind()


def test_wandb_going_away_in_mid_run_costs_one_warning(monkeypatch):
    monkeypatch.setattr(buffered, "_FLUSH_SECONDS", 0)
    leave = DoEveryNSteps(10, lambda t, agent, env: wandb.teardown())
    with pytest.warns(UserWarning, match="WandB.*failed.*goes on") as caught:
        run(zero, env := Count(), StopAfterNSteps(19), [WandB(), leave])
    assert env.acts == 19 and sum(warning.category is UserWarning for warning in caught) == 1

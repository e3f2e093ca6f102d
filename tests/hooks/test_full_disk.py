"""A limit on the size of files stands for a full disk: a write is cut short, and then fails."""

import contextlib
import io
import os
import warnings

import minari
import numpy as np
import pytest

from rlcore import StopAfterNSteps, run
from rlcore.hooks import (
    Checkpoint,
    CSVLog,
    DoEveryNSteps,
    Evaluate,
    Progress,
    RecordDataset,
    RecordVideo,
    TensorBoard,
    record_dataset,
)
from rlcore.hooks.full_disk import StagedFile
from rlcore.hooks.loggers import buffered
from tests.hooks.test_logs import read_csv, read_events
from tests.hooks.test_video import Grey, states
from tests.loop_parts import Bandit, Count, zero

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def disk(limits):
    """Yields a hook that sets the limit at each of these steps, and expects one warning."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def change(t, agent, env):
        if t in limits:
            size = limits[t]() if callable(limits[t]) else limits[t]
            resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))

    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield DoEveryNSteps(1, change)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    said = [str(w.message) for w in caught if w.category is UserWarning]
    said = [text for text in said if "checkpoint at step" not in text]
    assert len(said) == 1 and "The run goes on" in said[0]


@pytest.mark.parametrize(("kind", "read"), [(CSVLog, read_csv), (TensorBoard, read_events)])
@pytest.mark.parametrize("room_returns", [True, False])
def test_a_log_stays_whole_and_catches_up(tmp_path, monkeypatch, kind, read, room_returns):
    monkeypatch.setattr(buffered, "_FLUSH_SECONDS", 0)
    run(zero, Count(), StopAfterNSteps(60), kind(tmp_path / "whole"))
    with disk({1: 333} | ({50: None} if room_returns else {})) as fill:
        run(zero, Count(), StopAfterNSteps(60), [fill, kind(tmp_path / "log")])
    rows, whole = read(tmp_path / "log"), read(tmp_path / "whole")
    assert rows == whole if room_returns else set() < set(rows) < set(whole)


@pytest.mark.parametrize("room_returns", [True, False])
def test_a_dataset_stays_whole_and_catches_up(tmp_path, monkeypatch, room_returns):
    monkeypatch.setattr(record_dataset, "_STEPS_PER_WRITE", 6)
    folder = tmp_path / "count-v0" / "data"
    limits = {13: lambda: (folder / "main_data.hdf5").stat().st_size + 100}
    with disk(limits | ({40: None} if room_returns else {})) as fill:
        run(zero, Count(), StopAfterNSteps(60), [fill, RecordDataset(folder.parent)])
    seen = [episode.observations.tolist() for episode in minari.MinariDataset(folder)]
    assert seen == [[0, 1, 2, 3]] * (20 if room_returns else 4)


@pytest.mark.parametrize("name", ["a.mp4", "folder"])
def test_a_video_catches_up(tmp_path, name):
    with disk({4: 50, 8: None}) as fill:
        hook = run(zero, Grey(), StopAfterNSteps(9), [fill, RecordVideo(tmp_path / name)])[1]
    assert [state for path in hook.files for state in states(path)] == [0, 1, 2, 3] * 3


def test_a_gif_that_cannot_grow_stays_as_it_was(tmp_path):
    hook = run(zero, Grey(), None, RecordVideo(tmp_path / "a.gif"))
    with disk({1: 50}) as fill:
        run(zero, Grey(), None, [fill, hook])
    assert states(hook.path) == [0, 1, 2, 3] and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(("room", "kept"), [({7: None}, "4"), ({}, "2")])
def test_the_best_agent_is_written_once_there_is_room(tmp_path, room, kept):
    class Growing(Bandit):
        def save(self, path):
            super().save(path)
            path.write_text(path.read_text() + " " * 200 * int(path.read_text().split()[0]))

    scores = iter([1, 5, 2, 3])
    hook = Evaluate(every=2, keep_best=tmp_path / "best", score=lambda result: next(scores))
    with disk({3: 600} | room) as fill:
        run(Growing(), Count(), StopAfterNSteps(8), [fill, hook])
    text = hook.keep_best.read_text()
    assert text.split()[0] == kept and text.endswith(" " * 200 * int(kept))


def test_progress_into_a_full_file(tmp_path):
    file = io.TextIOWrapper(io.FileIO(tmp_path / "out", "w"), write_through=True)
    with file, disk({1: 30}) as fill:
        run(zero, env := Count(), StopAfterNSteps(9), [fill, Progress(0, file)])
    assert env.acts == 9


@pytest.mark.parametrize("seed", range(5))
def test_a_staged_file_acts_as_a_file(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "file"
    path.write_bytes(before := rng.bytes(100))
    twin = io.BytesIO(before)
    with StagedFile(path) as staged:
        for _ in range(60):
            offset, size = rng.integers(0, 200), rng.integers(1, 40)
            assert staged.seek(0, os.SEEK_END) == twin.seek(0, os.SEEK_END)
            assert staged.seek(offset) == twin.seek(offset)
            if rng.random() < 0.3:
                assert staged.write(content := rng.bytes(size)) == twin.write(content)
            else:
                assert staged.read(size) == twin.read(size)
        assert path.read_bytes() == before
        staged.commit()
    assert path.read_bytes() == twin.getvalue()


def test_a_checkpointed_run_outlasts_a_full_disk_and_its_resume_writes_the_rest(tmp_path):
    def train(*hooks):
        saving = [CSVLog(tmp_path / "log.csv"), Checkpoint(tmp_path / "saves", every=10)]
        run(zero, env := Count(), StopAfterNSteps(30), [*hooks, *saving])
        return env.acts

    with disk({15: 30}) as fill:
        assert train(fill) == 30
    assert train(DoEveryNSteps(1, lambda t, agent, env: None)) == 30
    assert [step for step, *_ in read_csv(tmp_path / "log.csv")[::2]] == [*range(3, 31, 3)]

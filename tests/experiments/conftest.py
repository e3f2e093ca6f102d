import contextlib
import sys

import pytest

from rlcore.experiments.cli import main


class Cli:
    """The `rlcore` command, in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def call(self, *arguments):
        status = main([str(argument) for argument in arguments])
        return status, *self.capsys.readouterr()

    def __call__(self, *arguments):
        status, out, err = self.call(*arguments)
        assert status == 0, err
        return out

    def refusal(self, *arguments):
        status, _, err = self.call(*arguments)
        assert status == 2
        assert err.startswith("rlcore: ") and "Traceback" not in err
        return err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return Cli(capsys)


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing takes longer than the small runs do."""
    monkeypatch.setattr("rlcore.experiments.runs.training._draw", lambda out: None)


@pytest.fixture
def handed_out(monkeypatch):
    """The names of the trials that sweeps hand to the pool, which runs none."""
    names = []

    @contextlib.contextmanager
    def note(recipe, shared, trials, jobs, ray):
        names.extend(trial.name for trial in trials)
        yield ()

    monkeypatch.setattr("rlcore.experiments.sweeps.run_trials", note)
    return names

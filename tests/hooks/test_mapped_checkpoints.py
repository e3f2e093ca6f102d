"""Windows can't rename or delete a file that is mapped, so a resume must let go of each in time."""

import gc
import os
from pathlib import Path

import pytest

from rlcore import StopAfterNSteps, run
from rlcore.algorithms import DQN
from rlcore.envs import make
from rlcore.hooks import Checkpoint, RewardsPerEpisode

MAPS = Path("/proc/self/maps")
pytestmark = pytest.mark.skipif(not MAPS.exists(), reason="It reads Linux's list of maps.")


@pytest.fixture(autouse=True)
def as_on_windows(monkeypatch):
    def refusing_maps(real):
        def call(path, *args, **named):
            assert os.path.realpath(path) not in MAPS.read_text(), f"{path} is mapped."
            return real(path, *args, **named)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, refusing_maps(getattr(os, name)))
    gc.disable()  # A map that only a cycle holds must not be freed by luck.
    yield
    gc.enable()


def train(folder, steps):
    agent = DQN(env := make("CartPole-v1"), hidden=(4,), learning_starts=5, buffer_size=100)
    saving = Checkpoint(folder, every=10)
    run(agent, env, StopAfterNSteps(steps), [RewardsPerEpisode(), saving], seed=0)
    return saving.resumed_from


def test_a_damaged_checkpoint_is_set_aside(tmp_path):
    train(tmp_path, 30)
    content = bytearray((newest := max(tmp_path.glob("run-*"))).read_bytes())
    content[-5] ^= 1
    newest.write_bytes(content)
    with pytest.warns(UserWarning, match="is damaged"):
        assert train(tmp_path, 30) == 20


def test_the_checkpoint_of_an_extended_run_is_renamed_and_then_dropped(tmp_path):
    train(tmp_path, 20)
    assert train(tmp_path, 50) == 20
    assert len(list(tmp_path.glob("run-*"))) == 2

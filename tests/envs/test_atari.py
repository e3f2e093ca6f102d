"""`make_atari`: its frames, and its lanes in workers."""

import numpy as np
import pytest

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import UsageError
from rlcore.envs import make_atari
from rlcore.envs.adapters import atari
from rlcore.envs.vector.base import backend_of
from rlcore.hooks import Checkpoint


@pytest.mark.parametrize("height", [210, 250])
def test_a_frame_is_the_mean_of_the_screen_by_area(height):
    screen = np.random.default_rng(0).integers(256, size=(height, 160), dtype=np.uint8)
    fine = screen.repeat(42, 0).repeat(21, 1).reshape(84, height // 2, 84, 40)
    assert (atari._shrunk(screen) == np.rint(fine.sum((1, 3)) / (height * 20))).all()


def test_the_lanes_use_the_allotted_cores_and_resume_in_any_process(monkeypatch, tmp_path):
    def played(cores, steps, *hooks):
        monkeypatch.setenv("RLCORE_CORES", cores)
        with make_atari("Pong", 2) as env:
            run(RandomPolicy(), env, StopAfterNSteps(steps), list(hooks), seed=0)
            assert (env[1].copy().state() == env.state()[1]).all()
            return env.state().tolist(), bool(backend_of(env).layers())

    whole, is_here = played("1", 60)
    played("1", 40, Checkpoint(tmp_path))
    assert is_here and played("2", 60, Checkpoint(tmp_path)) == (whole, False)
    with pytest.raises(UsageError, match="Give n lanes"):
        make_atari("Pong", processes=2)


def test_a_game_resumes_from_frames_that_were_rounded_otherwise(monkeypatch):
    shrunk, env = atari._shrunk, make_atari("Pong")
    with monkeypatch.context() as patch:
        patch.setattr(atari, "_shrunk", lambda screen: shrunk(screen) + 1)
        run(RandomPolicy(), env, StopAfterNSteps(5), seed=0)
    assert (env.copy().state() == env.state()).all()
    monkeypatch.setattr(atari, "_shrunk", lambda screen: shrunk(screen) + 3)
    with pytest.raises(UsageError, match="same observation"):
        env.copy()

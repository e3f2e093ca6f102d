"""A seed gives the weights that it gave in the first release.

The tolerance is for another processor's rounding. Other draws move the weights much further.
"""

import pytest

from tests.release.agents import IDLE
from tests.release.facts import STORED, differences, plain, recorded, require_same
from tests.release.seeded_runs import RUNS, play

EXPECTED = recorded(STORED / "version-1" / "seeded-runs")
pytestmark = pytest.mark.filterwarnings(IDLE)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_seeded_run_ends_with_the_releases_weights(name):
    require_same(play(name), EXPECTED[name], tolerance=2e-4)


def test_a_slightly_different_run_is_told_apart(monkeypatch):
    cls, env, _ = RUNS["SAC"]
    monkeypatch.setitem(RUNS, "SAC", (cls, env, {"buffer_size": 25}))
    assert list(differences(plain(play("SAC"))["weights"], EXPECTED["SAC"]["weights"], 2e-3))


@pytest.mark.parametrize("found", [{}, {"a": [1]}, {"a": [2, 0.5]}, {"a": [1, 0.51]}, {"a": None}])
def test_a_value_that_is_missing_or_off_is_reported(found):
    assert list(differences(found, {"a": [1, 0.5]}, 1e-3))
    assert not list(differences({"a": [1, 0.5001], "b": 0}, {"a": [1, 0.5]}, 1e-3))

"""Checkpoints of every release are restored whole, and their runs go on.

A seed need not give a learner the same draws in two releases. So the rest of a run is compared with
the release's only where nothing learns.
"""

import importlib.metadata
import shutil
import warnings
from unittest.mock import ANY

import numpy as np
import pytest

from tests.release.facts import (
    differences,
    label,
    recorded,
    require_numbers_kept,
    require_same,
    samples,
)
from tests.release.scenarios import SCENARIOS, play

# The learner that is assembled by hand returns no errors to its prioritised sampler.
pytestmark = pytest.mark.filterwarnings("ignore:Prioritised replay draws uniformly")


def test_every_scenario_has_a_sample():
    assert {sample.name for sample in samples("checkpoints")} == set(SCENARIOS)


@pytest.mark.parametrize("sample", samples("checkpoints"), ids=label)
def test_a_killed_run_goes_on(sample, tmp_path):
    if sample.name == "pettingzoo_in_turns" and importlib.metadata.version("pettingzoo") < "1.28":
        warnings.filterwarnings("ignore", ".*action_spaces")  # The sample's game is of 1.28.
    expected = recorded(sample)
    found, script, resumed_from = play(sample.name, shutil.copytree(sample, tmp_path / "sample"))
    cut, end = found["cut"], found["end"]

    assert resumed_from == expected["cut"]["step"] < end["step"]
    require_same(cut, expected["cut"], tolerance=1e-6)
    if found["state"] is not None:
        require_numbers_kept(max(sample.glob("checkpoints/run-*")), found["state"], "parts.agent.")

    if not script.learns:
        if sample.name == "a_fixed_table_with_every_hook":
            forget_later_episodes(expected["end"], resumed_from)
        if sample.name == "a_history_with_a_reset_condition_on_lanes":
            forget_later_scores(expected["end"], resumed_from)
        require_same(end, expected["end"], tolerance=2e-4)
        return
    require_same(written_by(resumed_from, end), written_by(resumed_from, expected["end"]), 1e-6)
    if "weights" in cut:
        assert end["updates"] > cut["updates"]
        assert end["weights"] != cut["weights"] and np.isfinite(end["weights"]).all()


def forget_later_episodes(facts, step):
    """After `step`, an evaluation's episodes have other seeds than the release gave them."""
    history = facts["records"][3]
    for place, record in enumerate(history):
        if record["step"] > step:
            history[place] = {"step": record["step"], "lengths": record["lengths"]}
    facts["records"][4] = facts["best"] = {}
    for log in ("log", "board"):
        for name in ("eval/return", "eval/return_std", "eval/score"):
            del facts[log][name]


def forget_later_scores(facts, step):
    """The same for a `History`. The evaluations must still come at the same steps."""
    facts["evaluations"] = [
        record if record["step"] <= step else {"step": record["step"]}
        for record in facts["evaluations"]
    ]
    for name, points in facts["history"].items():
        if name.startswith("eval/"):
            points[:] = [[at, value if at <= step else ANY] for at, value in points]


def written_by(step, facts):
    """The part of a run's files that it had written by `step`."""
    found = {}
    for log in {"log", "board"} & facts.keys():
        for name, points in facts[log].items():
            assert len(dict(points)) == len(points), f"{name} is logged twice at one step."
            found[f"{log} {name}"] = [point for point in points if point[0] <= step]
    if "dataset" in facts:
        found["dataset"] = [column[:step] for column in facts["dataset"]]
        found["film"] = facts["film"][: step // 3]  # Every second episode is filmed.
    return {name: part for name, part in found.items() if part}


@pytest.mark.parametrize("found", [{}, {"a": [1]}, {"a": [2, 0.5]}, {"a": [1, 0.51]}, {"a": None}])
def test_a_value_that_is_missing_or_off_is_reported(found):
    assert list(differences(found, {"a": [1, 0.5]}, 1e-3))
    assert not list(differences({"a": [1, 0.5001], "b": 0}, {"a": [1, 0.5]}, 1e-3))

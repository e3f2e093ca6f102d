"""Writes the samples that a version lacks: `python -m tests.release.record VERSION`.

Run it with that version's release as `rlcore`. A sample that exists is never written again.
"""

import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import safetensors

from tests.release import run_folders, saved_agents, scenarios
from tests.release.facts import STORED, plain


def checkpoint(name, folder):
    """What the unbroken run held at the cut and at the end, and the files of a killed one."""
    with tempfile.TemporaryDirectory() as scratch:
        seen, *_ = scenarios.play(name, Path(scratch))
    try:
        scenarios.play(name, folder, killed=True)
    except scenarios.KilledError:
        return {"cut": seen["cut"], "end": seen["end"]}
    raise AssertionError(f"{name} ended before its cut.")


def write(folder, record, version):
    if folder.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        expected = record(folder.name, Path(scratch))
        for file in Path(scratch).rglob("*.safetensors"):
            written = safetensors.safe_open(file, "np").metadata()["version"]
            assert written == version, f"This rlcore writes version {written}."
        (Path(scratch) / "expected.json").write_text(json.dumps(plain(expected)) + "\n")
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("*lock", "*.png", "mlruns"))
    folder.chmod(0o755)


if __name__ == "__main__":
    version = sys.argv[1]
    warnings.filterwarnings("error", module="rlcore")
    warnings.filterwarnings("ignore", "Prioritised replay draws uniformly|.*Learner does not use")
    for kind, names, record in (
        ("checkpoints", scenarios.SCENARIOS, checkpoint),
        ("agents", saved_agents.NAMES, saved_agents.write),
        ("runs", run_folders.RUNS, run_folders.write),
    ):
        for name in names:
            write(STORED / f"version-{version}" / kind / name, record, version)

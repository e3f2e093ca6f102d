"""What the tests of the command line share."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

OWN = Path(__file__).with_name("own_recipes.py")
COMMAND = [sys.executable, "-m", "rlcore.experiments"]


def read(path):
    return json.loads(Path(path).read_text())


def rows(folder):
    """metrics.csv, times aside."""
    with Path(folder, "metrics.csv").open() as file:
        return [(row["step"], row["name"], row["value"]) for row in csv.DictReader(file)]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes, **options)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)

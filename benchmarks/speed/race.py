"""Timing processes that take turns, so that a machine's drift slows all of them alike."""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.work import TURNS

ROOT = Path(__file__).parents[2]
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"),
    "1",
)
OPTIONS = {"compiled": {"compile": True}, "bf16": {"compile": True, "precision": "bf16"}}
OPTIONS["users"] = {"compile": True, "users_actor": True}
VENVS = {"sbx": "jax", "rejax": "jax"}


@dataclasses.dataclass
class Result:
    """One run. The first of `seconds` includes starting Python, the imports and compiling."""

    seconds: list = dataclasses.field(default_factory=list)
    megabytes: float = 0.0
    score: float = 0.0


def command(name, job, seed):
    library = "rlcore" if name in (*OPTIONS, "baseline") else name
    peer = ROOT / ".build" / "peers" / VENVS.get(library, library) / "bin" / "python"
    python = sys.executable if library in ("rlcore", "gymnasium") else peer
    options = json.dumps(OPTIONS.get(name, {}))
    return [python, "-m", f"benchmarks.speed.with_{library}", job, str(seed), options]


def race(job, names, seed, compiler_cache, turns=TURNS, baseline=None):
    """Run `job` once with each contestant. Only one process is ever awake.

    With fewer `turns` the job is cut short, and has no score. `baseline` is another checkout.
    """
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores drift apart, too.
    env = os.environ | ONE_THREAD | {"TORCHINDUCTOR_CACHE_DIR": str(compiler_cache)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    results, running = {name: Result() for name in names}, {}
    with contextlib.ExitStack() as stack:

        def wake(name):
            if name in running:
                print(file=running[name][0].stdin)
            else:
                log = stack.enter_context(tempfile.TemporaryFile("w+"))
                folder = baseline if name == "baseline" else ROOT
                own = env | {"PYTHONPATH": str(folder)}
                process = subprocess.Popen(
                    command(name, job, seed), stderr=log, env=own, cwd=folder, **pipes
                )
                running[name] = stack.enter_context(process), log
            process, log = running[name]
            if not (answer := process.stdout.readline()):
                log.seek(0)
                sys.exit(f"{name} failed at {job}:\n{log.read()}")
            return json.loads(answer)

        for _ in range(turns):
            for name, result in results.items():
                result.megabytes, total = wake(name)
                result.seconds.append(total - sum(result.seconds))
        for name, result in results.items():
            result.score = wake(name) if turns == TURNS else math.nan
        for name in OPTIONS.keys() & running.keys():
            log = running[name][1]
            log.seek(0)
            if "going on without" in (said := log.read()):
                sys.exit(said)
    return results

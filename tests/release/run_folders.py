"""The commands whose run folders the releases wrote. Most settings are left to their defaults."""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

from rlcore import current_run, load
from rlcore.experiments.cli import main
from rlcore.hooks import CSVLog
from tests.release.saved_agents import describe

STEPS, SAVED_AT = 120, 60
SHORT = f"--steps {STEPS} --checkpoint-every {SAVED_AT} --hidden 4 --eval-every 40"
SHORT += " --eval-episodes 1 --test-episodes 1"
DQN = f"run dqn {SHORT} --learning-starts 20"
RUNS = {
    "dqn_finished": DQN,
    "dqn_killed": DQN,
    "dqn_interrupted": DQN,
    "ppo_on_lanes_killed": f"run ppo {SHORT} --lanes 2 --n-steps 8 --batch-size 8",
    "dqn_with_sets_finished": f"{DQN} --env tests.release.mixed_envs:Mixed",
}


def log_up_to(step, run):
    """The rows have their times, so a run that had started afresh would not give the same."""
    rows = (run / "metrics.csv").read_text().splitlines()[1:]
    return [row for row in rows if int(row.split(",")[0]) <= step]


def write(name, folder):
    """Run a command. A killed run's folder is a copy that was taken while it ran."""

    def post_act(logger, agent, env):
        original(logger, agent, env)
        if current_run().step == SAVED_AT + 10 and not name.endswith("finished"):
            if name.endswith("killed"):
                shutil.copytree(out, folder / "run", dirs_exist_ok=True)
            else:
                signal.raise_signal(signal.SIGINT)

    original = CSVLog.post_act
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(CSVLog, "post_act", post_act):
        out = Path(scratch, "run")
        with contextlib.suppress(SystemExit):
            main([*RUNS[name].split(), "--out", str(out)])
        if not name.endswith("killed"):
            shutil.copytree(out, folder / "run")
        kept = STEPS - 1 if name.endswith("finished") else SAVED_AT
        return {"final": describe(load(out / "final.safetensors")), "log": log_up_to(kept, out)}

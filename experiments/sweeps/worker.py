"""The program that a trial's process runs."""

import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from rlcore.experiments.runs import mistakes
from rlcore.experiments.runs.folder import RunConfig, sign_checkpoints
from rlcore.experiments.sweeps.trial import ERROR


def _end_with_parent() -> None:
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _main(job: str) -> int:
    _end_with_parent()
    from rlcore.experiments.runs.recipe import Recipe
    from rlcore.experiments.runs.training import prepared, train
    from rlcore.experiments.sweeps import offline

    parts = json.loads(job)
    out = Path(parts["out"])
    try:
        config = here = RunConfig(**parts["config"])
        if parts["here"] is not None:
            here = RunConfig(**parts["here"])
            sign_checkpoints(out)  # The sweep has checked them, but with a key that it keeps.
        if config.is_offline:
            offline.train(config, out)
        else:
            train(prepared(Recipe(here.recipe), config, out, here.settings), out)
    except Exception as error:
        traceback.print_exc()
        print(ERROR + mistakes.describe(error), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))

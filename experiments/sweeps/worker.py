"""The program that a trial's process runs."""

import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from rlcore._base import sources
from rlcore._persist import archive
from rlcore.experiments.runs import mistakes
from rlcore.experiments.runs.config import RunConfig, for_each_checkpoint
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.training import PreparedRun
from rlcore.experiments.sweeps.trial import ERROR, sent_name


def _end_with_parent() -> None:
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _train(config: RunConfig, out: Path, sent_to: str) -> None:
    def here(path: Path) -> Path:
        return sent_to / sent_name(path) if sent_to else path

    if sent_to:
        for_each_checkpoint(out, archive.sign)  # The sweep has checked them, with its own key.
    if config.is_offline:
        from rlcore.experiments.sweeps import offline

        return offline.train(config, out)
    if config.modules_in:
        sources.add_to_path(here(Path(config.modules_in)), first=bool(sent_to))
    recipe = Recipe(sources.relocated(config.recipe, here))
    PreparedRun(recipe, config, out, recipe.with_paths(config.settings, here)).train(out)


if __name__ == "__main__":
    _end_with_parent()
    job = json.loads(sys.argv[1])
    try:
        _train(RunConfig(**job["config"]), Path(job["out"]), job["sent_to"])
    except Exception as error:
        traceback.print_exc()
        sys.exit(ERROR + mistakes.describe(error))

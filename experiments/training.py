"""Running a recipe into a run folder."""

from __future__ import annotations

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._base.files import replacing
from rlcore.context import current_run
from rlcore.envs import as_env
from rlcore.experiment import Experiment
from rlcore.experiments import folder, mistakes
from rlcore.experiments.folder import RunConfig, StoredRun
from rlcore.experiments.scoring import Scorer
from rlcore.hook import AbstractHook, flatten
from rlcore.hooks import CSVLog, TensorBoard
from rlcore.loop import run


def unseen_seed(seed: int) -> int:
    """The seed of the unseen episodes. Nested runs derive theirs from longer keys."""
    return seeds.derive(seed, seeds.Stream.NESTED)


def train(
    experiment: Experiment, config: RunConfig, out: Path, watchers: Sequence[AbstractHook] = ()
) -> dict[str, Any]:
    """Train, save, score and draw; return the summary, which is written however the run ends."""
    if not folder.is_vacant(out):
        raise UsageError(f"{out} already holds a run. Choose another --out, or delete it.")
    (out / folder.METRICS).unlink(missing_ok=True)
    config.write(out)
    scorer, clock = Scorer(experiment), _Clock()
    if scorer.can_keep_best():
        scorer.judge.keep_best = out / folder.BEST
    logs = [CSVLog(out / folder.METRICS), TensorBoard(out)]
    hooks = [clock, *flatten(experiment.hook), *logs, *watchers]

    def write(status: str, **more: Any) -> dict[str, Any]:
        summary = {"status": status, **clock.totals, **more}
        folder.write_stamped(out / folder.SUMMARY, summary)
        return summary

    write("unfinished")
    try:
        try:
            run(
                experiment.agent, experiment.env, experiment.stop_condition, hooks, seed=config.seed
            )
        except KeyboardInterrupt:
            _save(scorer, out)
            raise
        _save(scorer, out)
        summary = write("finished", **_test(scorer, config, out))
    except KeyboardInterrupt:
        write("interrupted")
        _draw(out)
        raise
    except Exception as error:
        write("failed", error=mistakes.describe(error))
        raise
    finally:
        as_env(experiment.env).close()
    _draw(out)
    return summary


class _Clock(AbstractHook):
    """How far the run got."""

    def __init__(self) -> None:
        self.totals: dict[str, Any] = {"steps": 0, "episodes": 0, "seconds": 0.0}
        self._start = time.monotonic()

    def post_experiment(self, agent: Any, env: Any) -> None:
        now, seconds = current_run(), round(time.monotonic() - self._start, 3)
        self.totals = {"steps": now.step, "episodes": now.episodes, "seconds": seconds}


def _has_kept(scorer: Scorer) -> bool:
    return scorer.judge.keep_best is not None and scorer.judge.best is not None


def _save(scorer: Scorer, out: Path) -> None:
    if scorer.can_save():
        scorer.agent.save(out / folder.FINAL)
        if not _has_kept(scorer):
            with replacing(out / folder.BEST) as scratch:
                shutil.copyfile(out / folder.FINAL, scratch)


def _test(scorer: Scorer, config: RunConfig, out: Path) -> dict[str, Any]:
    """Score both agents on the same episodes. The score that chose the kept one flatters it."""
    if not config.test_episodes:
        return {"final": None, "best": None}
    final = scorer.score(config.test_episodes, unseen_seed(config.seed))
    if (kept := scorer.judge.best) is None or not _has_kept(scorer):
        return {"final": final, "best": final | {"step": None}}
    if not scorer.can_load():
        return {"final": final, "best": None}
    scorer.load(out / folder.BEST)
    best = scorer.score(config.test_episodes, unseen_seed(config.seed))
    return {"final": final, "best": best | {"step": kept.step}}


def _draw(out: Path) -> None:
    from rlcore.experiments import curves

    curves.save([StoredRun(out)], out / folder.CURVE)

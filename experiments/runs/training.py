"""Running a recipe into a run folder."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlcore._base import files
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook, flatten
from rlcore.core.policy import AbstractPolicy
from rlcore.envs import AbstractEnv, as_env
from rlcore.experiment import Experiment
from rlcore.experiments.runs import folder, mistakes, tracking
from rlcore.experiments.runs.folder import RunConfig, StoredRun
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.scoring import Scorer, unseen_seed
from rlcore.experiments.runs.signals import sigterm_exits
from rlcore.experiments.runs.starting import start_from, starting_file
from rlcore.hooks import Checkpoint, CSVLog, Evaluate, TensorBoard
from rlcore.hooks.checkpoint_folder import Folder
from rlcore.hooks.evaluate import log_prefix_of
from rlcore.loop import run


@dataclasses.dataclass
class PreparedRun:
    """A run that is built and checked, and has written nothing yet."""

    experiment: Experiment
    config: RunConfig
    initial: Path | None


def prepared(
    recipe: Recipe, config: RunConfig, out: Path | None, here: Mapping[str, Any] | None = None
) -> PreparedRun:
    """Build a new run, or the one in `out`.

    On a Ray worker, `here` holds the settings with the paths that the files have there.
    """
    config = config if out is None else folder.continuing(out, config)
    built = dataclasses.replace(config, settings=dict(here or config.settings))
    source = recipe.init_from(built.settings)
    initial = starting_file(source, out) if source else None
    experiment = recipe.build(built)
    if initial:
        start_from(initial, experiment)
    return PreparedRun(experiment, tracking.with_store(config), initial)


def train(
    ready: PreparedRun,
    out: Path,
    watchers: Sequence[AbstractHook] = (),
    *,
    trust: bool = False,
    exact: bool = True,
) -> dict[str, Any]:
    """Start or resume the run in `out`; save, score and draw; and return the summary.

    `trust` and `exact` go to the run's `Checkpoint`.
    """
    experiment, config = ready.experiment, ready.config
    folder.earlier_run(out, config)  # Refuse another's folder before leaving a lock file in it.
    _refuse_linked_logs(out)
    with as_env(experiment.env), contextlib.closing(Folder(out)), sigterm_exits():
        for scratch in out.glob(".partial-*"):  # From a kill in the middle of a write.
            scratch.unlink(missing_ok=True)
        scorer, seed = Scorer(experiment), config.seed
        record = RunRecord(config, out, scorer.evaluator)
        if folder.earlier_run(out, config) is None or not folder.has_checkpoints(out):
            _clear(out)
            record.begin()
            if ready.initial:
                files.copy(ready.initial, out / folder.INITIAL)
        elif not config.checkpoint_every:
            raise UsageError(f"{out} has checkpoints. To resume, drop --checkpoint-every 0.")
        if scorer.can_keep_best():
            scorer.evaluator.keep_best = out / folder.BEST
        logs: list[AbstractHook] = [CSVLog(out / folder.METRICS), TensorBoard(out)]
        if config.track is not None:
            tracker = tracking.tracker(config, out)
            logs += [tracker] * (type(tracker) not in map(type, flatten(experiment.hook)))
        hooks = [*_with_checkpoint(flatten(experiment.hook), config, out), *logs, *watchers, record]
        for hook in hooks:
            if isinstance(hook, Checkpoint):
                hook.trust, hook.exact = hook.trust or trust, hook.exact and exact
        try:
            try:
                stop, reset = experiment.stop_condition, experiment.reset_condition
                run(experiment.agent, experiment.env, stop, hooks, reset, seed=seed)
            except (KeyboardInterrupt, SystemExit):
                if record.has_begun:
                    _save(scorer, out)
                raise
            _save(scorer, out)
            summary = record.write("finished", **_test(scorer, config, out))
        except (KeyboardInterrupt, SystemExit):
            record.write("interrupted")
            raise
        except Exception as error:
            record.write("failed", error=mistakes.describe(error))
            raise
        _draw(out)
        return summary


@stored(extra=["seconds"])
class RunRecord(AbstractHook):
    """Writes config.json and summary.json. A refused resume leaves both as they were."""

    def __init__(self, config: RunConfig, out: Path, evaluator: Evaluate) -> None:
        self.config, self.out, self._evaluator = config, out, evaluator
        self._names: dict[str, str] = {}
        self.has_begun = False
        self._progress = {"steps": 0, "episodes": 0}
        self._start = time.monotonic()
        self._end: float | None = None

    def begin(self) -> None:
        self.has_begun = True
        # In this order, a kill never leaves a larger budget beside the status "finished".
        if (self.out / folder.CONFIG).exists():
            self.write("unfinished")
        self.config.write(self.out)

    def write(self, status: str, **more: object) -> dict[str, Any]:
        summary = {
            "status": status,
            **self._progress,
            **self._state_to_save(),
            **self._names,
            **more,
        }
        if self.has_begun:
            folder.write_stamped(self.out / folder.SUMMARY, summary)
        return summary

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        current_run().on_start(self._once_restored, early=True)

    def _once_restored(self) -> None:
        if len([hook for hook in current_run().hooks if isinstance(hook, Evaluate)]) > 1:
            self._names = {"kept_by": log_prefix_of(self._evaluator)}
        self._note_progress()
        self.begin()

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._note_progress()
        self._end = time.monotonic()

    def _note_progress(self) -> None:
        self._progress = {"steps": current_run().step, "episodes": current_run().episodes}

    def _state_to_save(self) -> dict[str, Any]:
        return {"seconds": round((self._end or time.monotonic()) - self._start, 3)}

    def _load_state(self, saved: Saved) -> None:
        self._start = time.monotonic() - saved.take("seconds")


def _refuse_linked_logs(out: Path) -> None:
    """Through a link in someone else's folder, a resume could append their bytes to any file."""
    for log in (out / folder.METRICS, *out.glob("*tfevents*")):
        if log.is_symlink():
            raise UsageError(f"{log} is a link, and the run would write to it. Put a copy there.")


def _clear(out: Path) -> None:
    """Delete the files of an earlier attempt that has no checkpoint, so as to start again."""
    if folder.read_summary(out)["status"] == "finished":
        raise UsageError(
            f"{out} is finished and has no checkpoint to go on from. Choose another --out."
        )
    if (out / folder.CONFIG).exists():
        patterns = (*folder.RESULTS, "events.out.tfevents.*", f"{folder.CHECKPOINTS}/run-*")
        for file in [file for pattern in patterns for file in out.glob(pattern)]:
            file.unlink()


def _with_checkpoint(hooks: list[AbstractHook], config: RunConfig, out: Path) -> list[AbstractHook]:
    """A recipe's own `Checkpoint` keeps its settings, but saves in the run's folder."""
    for hook in hooks:
        if isinstance(hook, Checkpoint):
            hook.path = out / folder.CHECKPOINTS
            return hooks
    if not config.checkpoint_every:
        return hooks
    return [*hooks, Checkpoint(out / folder.CHECKPOINTS, config.checkpoint_every)]


def _save(scorer: Scorer, out: Path) -> None:
    if scorer.can_save():
        scorer.agent.save(out / folder.FINAL)
        if scorer.kept is None:
            files.copy(out / folder.FINAL, out / folder.BEST)


def _test(scorer: Scorer, config: RunConfig, out: Path) -> dict[str, Any]:
    """Score the final and the kept agent on the same unseen episodes.

    The evaluation that chose the kept agent overrates it, so that score is not used.
    """
    if not config.test_episodes:
        return {"final": None, "best": None}
    final = scorer.score(config.test_episodes, unseen_seed(config.seed))
    if (kept := scorer.kept) is None:
        return {"final": final, "best": final | {"step": None}}
    if not scorer.can_load():
        return {"final": final, "best": None}
    scorer.load(out / folder.BEST)
    best = scorer.score(config.test_episodes, unseen_seed(config.seed))
    return {"final": final, "best": best | {"step": kept.step}}


def _draw(out: Path) -> None:
    from rlcore._base import figures
    from rlcore.experiments.runs import curves

    figures.save(curves.draw([StoredRun(out)]), out / folder.CURVE)

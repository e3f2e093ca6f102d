"""Running a recipe into a run folder."""

import contextlib
import dataclasses
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlcore._base import files
from rlcore._base.checks import UsageError, name_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook, flatten
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import AbstractStopCondition
from rlcore.envs import AbstractEnv, as_env
from rlcore.experiments.runs import folder, mistakes, pruning, tracking
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.formats import write_stamped
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.scoring import Scorer, unseen_seed
from rlcore.hooks import Checkpoint, CSVLog, Evaluate, TensorBoard
from rlcore.hooks.checkpoint_folder import Folder
from rlcore.hooks.evaluate import log_prefix_of


class PreparedRun:
    """A new run, or the one in `out`, that is built and checked but has written nothing yet.

    On a Ray worker, `here` holds the settings with the paths that the files have there.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: RunConfig,
        out: Path | None,
        here: dict[str, Any] | None = None,
    ) -> None:
        old = folder.resumable(out, config) if out else None
        self.is_resumed = old is not None
        config = config.continuing(old) if old else config
        built = dataclasses.replace(config, settings=here or config.settings)
        source = recipe.init_from(built.settings)
        self._initial = folder.starting_file(source, out) if source else None
        self.experiment = recipe.build(built)
        self.scorer, self.config = Scorer(self.experiment), tracking.with_store(config)
        if self._initial:
            self.scorer.start_from(self._initial)

    def train(
        self, out: Path, extra: Sequence[AbstractHook] = (), trust: bool = False, exact: bool = True
    ) -> dict[str, Any]:
        """Start or resume the run in `out`. Then save, score and draw it, and return the summary.

        The `extra` hooks join the recipe's. `trust` and `exact` go to the run's `Checkpoint`.
        """
        scorer, config = self.scorer, self.config
        record = RunRecord(config, out, scorer.evaluator)
        _refuse_linked_logs(out)
        with as_env(self.experiment.env), working_in(out, config, record.write):
            for scratch in out.glob(".partial-*"):  # From a kill in the middle of a write.
                scratch.unlink(missing_ok=True)
            if folder.resumable(out, config) is None:
                _clear(out)
                record.begin()
                if self._initial:
                    files.copy(self._initial, out / folder.INITIAL)
            elif not config.checkpoint_every:
                raise UsageError(f"{out} has checkpoints. To resume, drop --checkpoint-every 0.")
            if scorer.can_keep_best():
                scorer.evaluator.keep_best = out / folder.BEST
            hooks = [*self._hooks(out, trust, exact), *extra, record]
            stop = self.experiment.stop_condition
            if config.prune_below:
                record.pruner = scorer.evaluator.pruned_by(pruning.BelowTheBar(config.prune_below))
                stop = stop | record.pruner
            experiment = dataclasses.replace(self.experiment, stop_condition=stop, hook=hooks)
            try:
                experiment.run(seed=config.seed)
            except (KeyboardInterrupt, SystemExit):
                if record.has_begun:
                    _save(scorer, out)
                raise
            _save(scorer, out)
            # A pruned trial gets no score, which keeps it out of every comparison.
            is_tested = config.test_episodes and not record.facts["pruned"]
            scores = _test(scorer, config, out) if is_tested else {"final": None, "best": None}
            summary = record.write("finished", **scores)
        _draw(out)
        return summary

    def _hooks(self, out: Path, trust: bool, exact: bool) -> list[AbstractHook]:
        """Add a `Checkpoint` and the logs to the recipe's hooks. Its own `Checkpoint` is kept."""
        hooks, config = flatten(self.experiment.hook), self.config
        if own := [hook for hook in hooks if isinstance(hook, Checkpoint)]:
            own[0].path = out / folder.CHECKPOINTS
        elif config.checkpoint_every:
            own = [Checkpoint(out / folder.CHECKPOINTS, config.checkpoint_every)]
            hooks += own
        for hook in own:
            hook.trust, hook.exact = hook.trust or trust, hook.exact and exact
        hooks += [CSVLog(out / folder.METRICS), TensorBoard(out)]
        if config.track and type(tracker := tracking.tracker(config, out)) not in map(type, hooks):
            hooks.append(tracker)
        return hooks


@contextlib.contextmanager
def working_in(out: Path, config: RunConfig, write: Callable[..., object]) -> Iterator[None]:
    """Lock a run's folder. If the block is interrupted or fails, `write` gets that status."""
    folder.earlier_run(out, config)  # Refuse another's folder before leaving a lock file in it.
    with contextlib.closing(Folder(out)), sigterm_exits():
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            write("interrupted")
            raise
        except Exception as error:
            write("failed", error=mistakes.describe(error))
            raise


@contextlib.contextmanager
def sigterm_exits() -> Iterator[None]:
    """Within the block SIGTERM raises `SystemExit(143)`, unless the program handles it itself."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


@stored(extra=["seconds"])
class RunRecord(AbstractHook):
    """Writes config.json and summary.json. A refused resume leaves both as they were."""

    def __init__(self, config: RunConfig, out: Path, evaluator: Evaluate) -> None:
        self.config, self.out, self._evaluator = config, out, evaluator
        self.has_begun = False
        self.pruner: AbstractStopCondition | None = None
        self.facts: dict[str, object] = {"steps": 0, "episodes": 0}
        self._start = time.monotonic()
        self._end: float | None = None

    def begin(self) -> None:
        self.has_begun = True
        # In this order, a kill never leaves a larger budget beside the status "finished".
        if (self.out / folder.CONFIG).exists():
            self.write("unfinished")
        self.config.write(self.out)

    def write(self, status: str, **more: object) -> dict[str, Any]:
        summary = {"status": status, **self.facts, **self._state_to_save(), **more}
        if self.has_begun:
            write_stamped(self.out / folder.SUMMARY, summary)
        return summary

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        current_run().on_start(self._once_restored, early=True)

    def _once_restored(self) -> None:
        evaluators = [hook for hook in current_run().hooks if isinstance(hook, Evaluate)]
        if [log_prefix_of(hook) for hook in evaluators] not in ([], ["eval"]):
            self.facts["kept_by"] = log_prefix_of(self._evaluator)
        self._note_progress()
        self.begin()

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._note_progress()
        self._end, held = time.monotonic(), current_run().stopped_by
        self.facts["stopped_by"] = list(map(_described, held))
        self.facts["pruned"] = len(held) == 1 and held[0] is self.pruner

    def _note_progress(self) -> None:
        self.facts |= {"steps": current_run().step, "episodes": current_run().episodes}

    def _state_to_save(self) -> dict[str, Any]:
        return {"seconds": round((self._end or time.monotonic()) - self._start, 3)}

    def _load_state(self, saved: Saved) -> None:
        self._start = time.monotonic() - saved.take("seconds")


def _described(condition: object) -> str:
    """Name a stop condition, without the address that Python shows for functions and objects."""
    return name_of(condition) if " at 0x" in repr(condition) else repr(condition)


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


def _save(scorer: Scorer, out: Path) -> None:
    if scorer.can_save():
        scorer.agent.save(out / folder.FINAL)
        if scorer.kept is None:
            files.copy(out / folder.FINAL, out / folder.BEST)


def _test(scorer: Scorer, config: RunConfig, out: Path) -> dict[str, Any]:
    """Score the final and the kept agent on the same unseen episodes.

    The evaluation that chose the kept agent overrates it, so that score is not used.
    """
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

    figures.save(curves.draw([folder.StoredRun(out)]), out / folder.CURVE)

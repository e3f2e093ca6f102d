"""Runs a sweep's trials, on this machine or on Ray, and shows their progress."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from rich import progress
from rich.console import Console

from rlcore.experiments.recipes.values import short
from rlcore.experiments.runs import tracking
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.folder import StoredRun
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.training import sigterm_exits
from rlcore.experiments.sweeps import on_ray
from rlcore.experiments.sweeps.trial import Running, Trial, TrialProcess, as_they_end

_MOST_ON_RAY = 200  # Each trial that is handed out holds a lock, which is an open file.


@contextlib.contextmanager
def run_trials(
    recipe: Recipe, shared: RunConfig, trials: Iterable[Trial], jobs: int | None, ray: bool | str
) -> Iterator[Iterator[Running]]:
    """Yield an iterator that runs the trials, and gives each one as it ends.

    The next trial is taken from `trials` only once there is room for it, so it may depend on the
    results so far. Trials that still run when the block ends are stopped.
    """
    with sigterm_exits(), contextlib.ExitStack() as stack:
        start: Callable[[Trial], Running] = TrialProcess
        if ray:
            start = stack.enter_context(on_ray.cluster(recipe, shared, ray))
        else:
            tracking.make_store(shared)
        jobs = jobs or (_MOST_ON_RAY if ray else max(1, cores() // shared.threads))
        yield stack.enter_context(contextlib.closing(as_they_end(map(start, trials), jobs)))


def cores() -> int:
    """Count the cores that this process may use. Under a job scheduler, that is not all of them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def outcome_of(ended: Running) -> str:
    """Say in a few words how a trial went."""
    if ended.error is not None:
        return "failed"
    if (score := (run := StoredRun(ended.trial.out)).score("final")) is None:
        return f"pruned at step {run.summary['steps']:,}" if run.summary["pruned"] else "finished"
    return f"score {short(score)}" + ", not trusted" * bool(run.doubts)


@contextlib.contextmanager
def display(total: int, done: int, shown: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a line for a trial that ended, above a bar on a terminal."""
    console = Console(quiet=not shown, markup=False, highlight=False, emoji=False)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "trials"
    times = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
    # Trials may end hours apart, so the speed is estimated from them all.
    bar = progress.Progress(
        *columns, *times, console=console, transient=True, speed_estimate_period=1e9
    )
    task = bar.add_task("", total=total, completed=done)

    def show(line: str) -> None:
        bar.advance(task)
        console.print(f"[{bar.tasks[0].completed}/{total}] {line}", soft_wrap=True)

    console.print(f"Running {total - done} of {total} trials.")
    with bar if shown and console.is_terminal else contextlib.nullcontext():
        yield show

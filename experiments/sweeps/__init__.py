"""`sweep`, which runs a recipe over seeds and a grid of settings, and its pool of trials."""

import contextlib
import dataclasses
import itertools
import json
import math
import types
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from rich import progress as bars
from rich.console import Console

from rlcore._base import checks, files, limits, sources
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.runtime import allotted_cores
from rlcore._persist.trust import trusting
from rlcore.experiments.recipes import values
from rlcore.experiments.recipes.settings import is_added
from rlcore.experiments.runs import folder, tracking
from rlcore.experiments.runs.config import RunConfig, names_config
from rlcore.experiments.runs.formats import write_stamped
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.training import sigterm_exits
from rlcore.experiments.sweeps import on_ray
from rlcore.experiments.sweeps.trial import Running, Trial, TrialProcess, as_they_end
from rlcore.hooks.progress import short

_MOST_ON_RAY = 200  # Each trial that is handed out holds a lock, which is an open file.


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns. A trial's name is its folder within the sweep's.

    Attributes:
        finished: The trials that this call finished.
        skipped: Those that were finished already.
        failed: The error of each trial that failed.
    """

    finished: list[str]
    skipped: list[str]
    failed: dict[str, str]


def sweep(
    recipe: files.PathLike | Callable[..., Any],
    out: files.PathLike,
    *,
    seeds: Iterable[int] = range(5),
    grid: Mapping[str, Iterable[Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    ray: bool | str = False,
    shard: tuple[int, int] | None = None,
    threads: int = 1,
    test_episodes: int = 20,
    checkpoint_every: int = 10_000,
    progress: bool = True,
    track: Literal["wandb", "mlflow"] | None = None,
    trust: bool = False,
) -> SweepResult:
    """Run every combination of `grid` with every seed. Called again, it finishes what is missing.

    A failed trial does not stop the others, and raises nothing: look at the result's `failed`.

    Args:
        recipe: A built-in name, `"my_file.py:function"`, or a function at the top of a file. Or
            an offline config's file, whose dotted keys are then the settings.
        out: The sweep's folder, which gets a run folder for each trial.
        seeds: The seeds.
        grid: The values to try, by setting.
        settings: Values that all trials share. These and the grid also take `wrapper`, `init_from`,
            and the env's keywords as `"env_kwargs.KEY"`; or here a dict as `env_kwargs`.
        jobs: How many trials at once. By default, as many as there are cores for. On Ray, that
            is the cluster's cores, up to 200 trials.
        ray: True to use Ray, or the address of a cluster.
        shard: `(i, n)` runs the `i`th of `n` shares. Count from 0 or from 1.
        threads: torch's threads in each trial.
        test_episodes: Unseen episodes that score the final and kept agents.
        checkpoint_every: Steps between checkpoints; 0 for none.
        progress: Whether to show it.
        track: A tracker, in which each trial is a run.
        trust: Go on from checkpoints in `out` that this account did not write, and make whatever
            env an offline config's dataset names.
    """
    if sources.is_running_a_file():
        raise UsageError(
            "This file starts a sweep when it is imported, and each trial imports it. Put the call "
            'under `if __name__ == "__main__":`.'
        )
    found, home = _recipe(recipe), files.as_path("out", out)
    jobs = None if jobs is None else checks.count("jobs", jobs)
    if track not in (None, "wandb", "mlflow"):
        raise UsageError(f'track must be "wandb", "mlflow" or None, got {track!r}.')
    shared = RunConfig(
        found.reference,
        found.spread(settings or {}),
        threads=limits.within("threads", checks.count("threads", threads), limits.WORKERS),
        test_episodes=checks.count("test_episodes", test_episodes, 0),
        checkpoint_every=checks.count("checkpoint_every", checkpoint_every, 0),
        track=track,
    )
    shared = folder.with_stored_defaults(home / folder.SWEEP, shared)
    trials = _trials(found, shared, home, seeds, grid or {})
    mine = _shard_of(trials, shard)
    done = {trial.name: folder.is_done(trial.out, trial.config) for trial in trials}
    missing = [trial for trial in mine if not done[trial.name]]
    failed: dict[str, str] = {}
    with trusting(trust):
        require_runnable(found, missing, home, min(jobs or 1, len(mine)), ray)
        write_listing(home, shared, list(done))
        if missing:
            counts = len(mine) - len(missing), len(mine)
            failed = run_and_show(run_trials(found, shared, missing, jobs, ray), *counts, progress)
    finished = [trial.name for trial in missing if trial.name not in failed]
    return SweepResult(finished, [trial.name for trial in mine if done[trial.name]], failed)


@contextlib.contextmanager
def run_trials(
    recipe: Recipe, shared: RunConfig, trials: Iterable[Trial], jobs: int | None, ray: bool | str
) -> Iterator[Iterator[Running]]:
    """Yield an iterator that runs the trials, here or on Ray, and gives each one as it ends.

    The next trial is taken from `trials` only once there is room for it, so it may depend on the
    results so far. Trials that still run when the block ends are stopped.
    """
    with sigterm_exits(), contextlib.ExitStack() as stack:
        start: Callable[[Trial], Running] = TrialProcess
        if ray:
            start = stack.enter_context(on_ray.cluster(recipe, shared, ray))
        else:
            tracking.make_store(shared)
        jobs = jobs or (_MOST_ON_RAY if ray else max(1, allotted_cores() // shared.threads))
        yield stack.enter_context(contextlib.closing(as_they_end(start, trials, jobs)))


def run_and_show(
    pool: contextlib.AbstractContextManager[Iterator[Running]],
    done: int,
    total: int,
    shown: bool = True,
    note: Callable[[Running], str] = lambda ended: "",
) -> dict[str, str]:
    """Run the trials of `run_trials`, and return the error of each that failed.

    Each trial that ends gets a line, to which `note` adds. On a terminal, a bar stands below them.
    """
    console = Console(quiet=not shown, markup=False, highlight=False, emoji=False)
    columns = bars.BarColumn(), bars.MofNCompleteColumn(), "trials"
    times = bars.TimeElapsedColumn(), bars.TimeRemainingColumn()
    # Trials may end hours apart, so the speed is estimated from them all.
    bar = bars.Progress(
        *columns, *times, console=console, transient=True, speed_estimate_period=1e9
    )
    task, failed = bar.add_task("", total=total, completed=done), {}
    console.print(f"Running {total - done} of {total} trials.")
    with bar if shown and console.is_terminal else contextlib.nullcontext(), pool as endings:
        for count, ended in enumerate(endings, done + 1):
            if ended.error is not None:
                failed[ended.trial.name] = ended.error
            bar.advance(task)
            line = f"[{count}/{total}] {ended.trial.name}: {_outcome(ended)}{note(ended)}"
            console.print(line, soft_wrap=True)
    return failed


def _outcome(ended: Running) -> str:
    if ended.error is not None:
        return "failed"
    if (score := (run := folder.StoredRun(ended.trial.out)).score("final")) is None:
        return f"pruned at step {run.summary['steps']:,}" if run.summary["pruned"] else "finished"
    return f"score {short(score)}" + ", not trusted" * bool(run.doubts)


def write_listing(home: Path, shared: RunConfig, trials: list[str]) -> None:
    """Write sweep.json."""
    listing = {"recipe": shared.recipe, "defaults": shared.defaults, "trials": trials}
    write_stamped(home / folder.SWEEP, listing | {"hides_sets": shared.hides_sets})


def _recipe(recipe: object) -> Recipe:
    if isinstance(recipe, str | Path):
        if not names_config(str(recipe)):
            return Recipe(str(recipe))
        from rlcore.experiments.sweeps.offline import ConfigRecipe  # It imports torch.

        return ConfigRecipe(str(recipe))
    if not isinstance(recipe, types.FunctionType):
        raise UsageTypeError(f"A recipe is a name or a function, not {recipe!r}.")
    file = recipe.__globals__.get("__file__", "")
    is_top_level = recipe.__globals__.get(recipe.__name__) is recipe
    if not file.endswith(".py") or not is_top_level:
        raise UsageError(
            f"Each trial imports its recipe, so define {name_of(recipe)} at the top level of a "
            ".py file."
        )
    if recipe.__globals__.get("__package__") and recipe.__module__ != "__main__":
        return Recipe(f"{recipe.__module__}:{recipe.__name__}")
    return Recipe(f"{file}:{recipe.__name__}")


def _trials(
    recipe: Recipe, shared: RunConfig, home: Path, seeds: Iterable[int], grid: Mapping[str, Any]
) -> list[Trial]:
    """List the trials seed by seed, so that a sweep stopped early has some of every setting."""
    numbers = _distinct("seeds", seeds, lambda seed: checks.count("A seed", seed, 0), limits.SEEDS)
    axes: dict[str, list[Any]] = {}
    fixed = {recipe.setting(name).name for name in shared.settings}
    for name, choices in grid.items():
        setting = recipe.setting(name)
        if setting.name in fixed | set(axes):
            raise UsageError(f"{setting.name} is given twice. List all its values in one grid.")
        axes[setting.name] = _distinct(name, choices, setting.read, limits.TRIALS)
    total = len(numbers) * math.prod(map(len, axes.values()))
    limits.within("The number of trials", total, limits.TRIALS)
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    variants = {_folder_name(point): recipe.configure(point, shared) for point in points}
    return [
        Trial(dataclasses.replace(config, seed=seed), home / name / f"seed-{seed}")
        for seed in numbers
        for name, config in variants.items()
    ]


def require_runnable(
    recipe: Recipe, trials: list[Trial], home: Path, jobs: int, ray: bool | str
) -> None:
    """Find mistyped keywords, missing files and sizes past the limits now, not in each trial."""
    if not ray:
        limits.within("jobs", jobs, limits.WORKERS)
    if folder.is_one_run(home):
        raise UsageError(f"{home} is one run's folder. Give the sweep another --out.")
    largest: dict[str, RunConfig] = {}  # For each choice of env.
    for trial in sorted(trials, key=lambda trial: _size(list(trial.config.settings.values()))):
        chosen = trial.config.settings
        env = {name: chosen[name] for name in chosen if name == "env" or is_added(name)}
        largest[repr(env)] = trial.config
        if source := recipe.init_from(chosen):
            folder.starting_file(source, trial.out)
    for config in largest.values():
        # A cluster's workers may have packages that this machine lacks.
        with contextlib.suppress(*[ImportError] * bool(ray)):
            recipe.try_out(config.settings)
            if config.track:
                checks.import_extra(config.track, config.track)


def _distinct(name: str, items: object, read: Callable[[object], object], most: int) -> list[Any]:
    """Read each item and return their JSON forms. A repeated value is refused."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise UsageTypeError(f"{name} takes a list of values, such as [{items!r}].")
    if len(listed := list(itertools.islice(items, most + 1))) > most:
        raise UsageError(f"{name} has more than {most:,} values, which is the limit. Use fewer.")
    if not (listed := [values.plain(read(item)) for item in listed]):
        raise UsageError(f"{name} needs at least one value.")
    item, times = Counter(map(values.text, listed)).most_common(1)[0]
    if times > 1:
        raise UsageError(f"{item} stands {times} times in {name}. Give each value once.")
    return listed


def _size(value: object) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else value if type(value) is int else 0


def _folder_name(point: Mapping[str, Any]) -> str:
    """Name a point of the grid uniquely, also on a file system that ignores case."""
    text = ",".join(f"{name}={values.text(point[name])}" for name in sorted(point)) or "default"
    if (safe := folder.safe_name(text)[:100]) == text.lower():
        return text
    return f"{safe}~{zlib.crc32(json.dumps(point, sort_keys=True).encode()):08x}"


def _shard_of(trials: list[Trial], shard: tuple[int, int] | None) -> list[Trial]:
    if shard is None:
        return trials
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise UsageTypeError(f"shard takes a pair such as (0, 4), not {shard!r}.")
    index, n = checks.count("A shard's index", shard[0], 0), checks.count("shards", shard[1])
    if index > n:
        raise UsageError(f"There is no shard {index} of {n}. Count 0 to {n - 1}, or 1 to {n}.")
    return trials[index % n :: n]

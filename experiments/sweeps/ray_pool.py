"""Running a sweep's trials on a Ray cluster. Code and results travel as bytes, not by disk."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore._base.checks import UsageError, import_extra
from rlcore._base.ray_clusters import connected
from rlcore._persist import trust
from rlcore.experiments.recipes import sources
from rlcore.experiments.runs import folder, tracking
from rlcore.experiments.runs.folder import RunConfig
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.starting import starting_file
from rlcore.experiments.sweeps import offline
from rlcore.experiments.sweeps.shipping import Files, code_in, pack, unpack
from rlcore.experiments.sweeps.trial import RETRIES, Trial, TrialProcess
from rlcore.hooks.checkpoint_folder import Folder

_MOST_AT_ONCE = 200  # Each trial that is handed out holds a lock, which is an open file.
_SCRATCH = "<rlcore scratch>"
_LOSSES = ("WorkerCrashed", "NodeDied", "LocalRayletDied", "ObjectLost")


def run_on_ray(
    recipe: Recipe, trials: Sequence[Trial], out: Path, jobs: int | None, address: str | None
) -> Generator[tuple[Trial, str | None], None, None]:
    """Yield each trial as it ends and its files have arrived, with its error if it failed."""
    ray = import_extra("ray", "ray")
    waiting = deque((trial, RETRIES) for trial in trials)
    running: dict[object, tuple[Trial, int, Folder]] = {}
    losses = tuple(getattr(ray.exceptions, f"{name}Error") for name in _LOSSES)
    with connected(ray, address) as env:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        _require_room(nodes, trials, is_ours=bool(env))
        if any(trial.config.track for trial in trials):
            env |= tracking.variables()
        if trust.VARIABLE in os.environ:
            env[trust.VARIABLE] = os.environ[trust.VARIABLE]
        shipped = functools.cache(lambda path: ray.put(_contents(path)))
        # Ray's own retries are off, since it repeats without end a task that it killed for memory.
        task = ray.remote(num_cpus=trials[0].config.threads, max_retries=0)(_work)
        try:
            while waiting or running:
                while waiting and len(running) < (jobs or _MOST_AT_ONCE):
                    trial, retries = waiting.popleft()
                    try:
                        folder.require_signed_checkpoints(out / trial.name)
                        lock = Folder(out / trial.name)
                    except UsageError as refusal:
                        yield trial, str(refusal)
                        continue
                    here, paths = _on_a_worker(recipe, trial.config, out / trial.name)
                    earlier = pack(out / trial.name)
                    job = trial.config, here, earlier, os.getcwd(), env, *map(shipped, paths)
                    handle = task.options(num_gpus=_gpus(nodes, trial.config)).remote(*job)
                    running[handle] = trial, retries, lock
                for handle in ray.wait(list(running), timeout=0.5)[0] if running else ():
                    trial, retries, lock = running.pop(handle)
                    try:
                        with contextlib.closing(lock):
                            error = _store(trial.config, out / trial.name, *ray.get(handle))
                    except ray.exceptions.RayError as lost:
                        if retries and isinstance(lost, losses):
                            waiting.appendleft((trial, retries - 1))
                            continue
                        error = _cause(ray, lost)
                    yield trial, error
        finally:
            for handle, (_, _, lock) in running.items():
                ray.cancel(handle, force=True)
                lock.close()


def _devices(config: RunConfig) -> set[str]:
    return {str(v) for name, v in config.settings.items() if name.rpartition(".")[2] == "device"}


def _gpus(nodes: list[dict[str, float]], config: RunConfig) -> int:
    """How many GPUs a trial asks for."""
    devices = _devices(config)
    takes_any = "auto" in devices and any(node.get("GPU") for node in nodes)
    return int(takes_any or bool(devices & {"cuda", "cuda:0"}))


def _require_room(nodes: list[dict[str, float]], trials: Sequence[Trial], is_ours: bool) -> None:
    """Refuse trials that need more than any node has, since Ray would wait for ever."""
    devices = {device for trial in trials for device in _devices(trial.config)}
    if picked := [name for name in devices - {"cuda:0"} if name.startswith("cuda:")]:
        raise UsageError(f'Ray picks each trial\'s GPU, so write "cuda" for {picked[0]!r}.')
    if devices & {"cuda", "cuda:0"} and not any(node.get("GPU") for node in nodes):
        raise UsageError(
            'Each trial on "cuda" needs a GPU, and the Ray cluster has none. Start a node that has '
            "one, or use --device cpu."
        )
    threads = trials[0].config.threads
    if threads > (most := max((node.get("CPU", 0) for node in nodes), default=0)):
        problem = f"Each trial needs {threads} cores, and Ray's largest node has {most:g}."
        if is_ours:
            raise UsageError(f"{problem} Lower --threads.")
        warnings.warn(f"{problem} The sweep waits for a larger one to join.", stacklevel=4)


def _cause(ray: ModuleType, lost: Exception) -> str:
    cause = str(getattr(lost, "cause", lost)).strip().partition("\n")[0]
    if isinstance(lost, ray.exceptions.OutOfMemoryError):
        return f"Ray killed it as its node ran out of memory; try fewer --jobs. {cause}"
    return f"Ray could not run it ({type(lost).__name__}): {cause}"


def _store(config: RunConfig, out: Path, files: Files, error: str | None) -> str | None:
    """Write a trial's folder as it came back, and sign it in place of the worker."""
    unpack(files, out)
    for stale in [*out.glob(f"{folder.CHECKPOINTS}/run-*"), *out.glob("events.out.tfevents.*")]:
        if stale.relative_to(out).as_posix() not in files:
            stale.unlink()
    if folder.CONFIG in files:
        folder.sign(out, config)
    if config.is_offline:
        offline.sign_summaries(config, out)
    return error


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    """Make a folder that is deleted when the block ends, or when this process is killed."""
    scratch = tempfile.TemporaryDirectory(prefix="rlcore-trial-")
    program = Path(__file__).with_name("janitor.py")
    command = [sys.executable, "-P", str(program), scratch.name, f"{scratch.name}/run/.lock"]
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **pipes), scratch:
        yield scratch.name


def _on_a_worker(recipe: Recipe, config: RunConfig, out: Path) -> tuple[RunConfig, list[Path]]:
    """Return the config as a worker will see it, and the folders and files to send with it.

    The Nth of those is unpacked in `_SCRATCH`/N, and the config's paths point there.
    """
    paths: dict[Path, int] = {}
    source = recipe.init_from(config.settings)

    def move(file: Path) -> Path:
        is_agent = str(file) == source
        file = starting_file(str(file), out) if is_agent else file
        place = paths.setdefault(file if is_agent else file.parent, len(paths))
        return Path(_SCRATCH, str(place), file.name)

    reference, chosen = (
        sources.relocated(config.recipe, move),
        recipe.with_paths(config.settings, move),
    )
    return dataclasses.replace(config, recipe=reference, settings=chosen), list(paths)


def _contents(path: Path) -> Files:
    return code_in(path) if path.is_dir() else {path.name: path.read_bytes()}


def _work(
    config: RunConfig, here: RunConfig, earlier: Files, cwd: str, env: dict[str, str], *sent: Files
) -> tuple[Files, str | None]:
    """Run one trial on a worker."""
    with _scratch() as scratch:
        unpack(earlier, out := Path(scratch, "run"))
        for place, files in enumerate(sent):
            unpack(files, Path(scratch, str(place)))
        written = json.dumps(vars(here)).replace(_SCRATCH, json.dumps(scratch)[1:-1])
        folder_here = Path(cwd if os.path.isdir(cwd) else scratch)
        process = TrialProcess(config, out, RunConfig(**json.loads(written)), folder_here, env)
        try:
            while not process.has_ended():
                time.sleep(0.05)
        finally:
            process.stop()
            process.wait()
        return pack(out), process.error

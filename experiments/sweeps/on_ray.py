"""Runs a sweep's trials on a Ray cluster. Code and results travel as bytes, not by disk."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlcore._base.checks import UsageError, import_extra
from rlcore._base.ray_clusters import connected
from rlcore._persist import archive, trust
from rlcore.experiments.runs import folder, tracking
from rlcore.experiments.runs.config import RunConfig, for_each_checkpoint, sign
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.sweeps import offline
from rlcore.experiments.sweeps.shipping import Files, files_for, pack, unpack
from rlcore.experiments.sweeps.trial import Running, Trial, TrialProcess, as_they_end
from rlcore.hooks.checkpoint_folder import Folder

_LOSSES = ("WorkerCrashedError", "NodeDiedError", "LocalRayletDiedError", "ObjectLostError")


@contextlib.contextmanager
def cluster(
    recipe: Recipe, shared: RunConfig, address: bool | str
) -> Iterator[Callable[[Trial], Running]]:
    """Join or start a cluster, and yield the function that starts a trial on it."""
    ray = import_extra("ray", "ray")
    with connected(ray, address if isinstance(address, str) else None) as own_variables:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        _require_cores(nodes, shared.threads, can_grow=not own_variables)
        env = own_variables | (tracking.variables() if shared.track else {})
        if trust.VARIABLE in os.environ:
            env[trust.VARIABLE] = os.environ[trust.VARIABLE]
        put = functools.cache(lambda files: ray.put({n: file.read_bytes() for n, file in files}))
        # Ray's own retries are off, since it repeats without end a task that it killed for memory.
        task = ray.remote(num_cpus=shared.threads, max_retries=0)(_work)

        def start(trial: Trial) -> Running:
            remote = task.options(num_gpus=_gpus(nodes, trial.config)).remote
            sent = put(tuple(files_for(recipe, trial).items()))
            return RayTask(
                trial, ray, lambda: remote(trial, pack(trial.out), sent, os.getcwd(), env)
            )

        yield start


class RayTask(Running):
    """A trial on a Ray worker. Its folder here stays locked until its files have come back."""

    def __init__(self, trial: Trial, ray: Any, submit: Callable[[], object]) -> None:
        super().__init__(trial)
        self._ray, self._submit = ray, submit
        try:
            for_each_checkpoint(trial.out, archive.require_signed)
            self._lock = Folder(trial.out)
        except UsageError as refusal:
            self.error = str(refusal)
        else:
            self._handle = submit()

    def has_ended(self) -> bool:
        ray = self._ray
        if self.error or not ray.wait([self._handle], timeout=0, fetch_local=False)[0]:
            return bool(self.error)
        try:
            self.error = _store(self.trial, *ray.get(self._handle))
        except ray.exceptions.RayError as lost:
            if self.retries and isinstance(
                lost, tuple(getattr(ray.exceptions, n) for n in _LOSSES)
            ):
                self.retries, self._handle = self.retries - 1, self._submit()
                return False
            cause = str(getattr(lost, "cause", lost)).strip().partition("\n")[0]
            self.error = f"Ray could not run it ({type(lost).__name__}): {cause}"
            if isinstance(lost, ray.exceptions.OutOfMemoryError):
                self.error = (
                    f"Ray killed it as its node ran out of memory; try fewer --jobs. {cause}"
                )
        self._lock.close()
        return True

    def stop(self) -> None:
        if not self.error:
            self._ray.cancel(self._handle, force=True)
            self._lock.close()


def _gpus(nodes: list[dict[str, float]], config: RunConfig) -> int:
    """Count the GPUs that a trial asks for. Ray would wait for ever for one that no node has."""
    devices = {str(v) for name, v in config.settings.items() if name.split(".")[-1] == "device"}
    if picked := [name for name in devices - {"cuda:0"} if name.startswith("cuda:")]:
        raise UsageError(f'Ray picks each trial\'s GPU, so write "cuda" for {picked[0]!r}.')
    has_gpu, needs_gpu = any(node.get("GPU") for node in nodes), bool(devices & {"cuda", "cuda:0"})
    if needs_gpu and not has_gpu:
        raise UsageError(
            'Each trial on "cuda" needs a GPU, and the Ray cluster has none. Start a node that has '
            "one, or use --device cpu."
        )
    return int(needs_gpu or (has_gpu and "auto" in devices))


def _require_cores(nodes: list[dict[str, float]], threads: int, can_grow: bool) -> None:
    if threads > (most := max((node.get("CPU", 0) for node in nodes), default=0)):
        problem = f"Each trial needs {threads} cores, and Ray's largest node has {most:g}."
        if not can_grow:
            raise UsageError(f"{problem} Lower --threads.")
        warnings.warn(f"{problem} The sweep waits for a larger one to join.", stacklevel=2)


def _store(trial: Trial, files: Files, error: str | None) -> str | None:
    """Write a trial's folder as it came back, and sign it in place of the worker."""
    unpack(files, out := trial.out)
    for stale in [*out.glob(f"{folder.CHECKPOINTS}/run-*"), *out.glob("events.out.tfevents.*")]:
        if stale.relative_to(out).as_posix() not in files:
            stale.unlink()
    if folder.CONFIG in files:
        sign(out, trial.config)
    if trial.config.is_offline:
        offline.sign_summaries(trial.config, out)
    return error


def _work(
    trial: Trial, earlier: Files, sent: Files, cwd: str, env: dict[str, str]
) -> tuple[Files, str | None]:
    """Run one trial on a worker, in a scratch folder that goes even if the worker is killed."""
    scratch = tempfile.TemporaryDirectory(prefix="rlcore-trial-")
    out, sent_to = Path(scratch.name, "run"), Path(scratch.name, "sent")
    janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), str(out)]
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True, **pipes), scratch:
        unpack(earlier, out)
        unpack(sent, sent_to)
        here, cwd = dataclasses.replace(trial, out=out), cwd if os.path.isdir(cwd) else scratch.name
        (ended,) = as_they_end(iter([TrialProcess(here, sent_to, cwd, env)]), 1)
        return pack(out), ended.error

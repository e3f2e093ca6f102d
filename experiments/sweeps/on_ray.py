"""Runs a sweep's trials on a Ray cluster. Code and results travel as bytes, not by disk."""

import ast
import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlcore._base import sources
from rlcore._base.checks import UsageError, import_extra
from rlcore._base.files import write_bytes
from rlcore._base.ray_clusters import connected
from rlcore._persist import archive, trust
from rlcore.experiments.runs import folder, tracking
from rlcore.experiments.runs.config import RunConfig, for_each_checkpoint, sign
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.sweeps.trial import Running, Trial, TrialProcess, as_they_end, sent_name
from rlcore.hooks.checkpoint_folder import Folder

Files = dict[str, bytes]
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
            arguments = sent, os.getcwd(), env
            return RayTask(trial, ray, lambda: remote(trial, pack(trial.out), *arguments))

        yield start


class RayTask(Running):
    """A trial on a Ray worker. Its folder here stays locked until its files have come back."""

    def __init__(self, trial: Trial, ray: Any, submit: Callable[[], object]) -> None:
        super().__init__(trial)
        self._ray = ray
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
            self.was_killed = isinstance(lost, tuple(getattr(ray.exceptions, n) for n in _LOSSES))
            why = f"Ray could not run it ({type(lost).__name__}):"
            if isinstance(lost, ray.exceptions.OutOfMemoryError):
                why = "Ray killed it as its node ran out of memory; try fewer --jobs."
            cause = str(getattr(lost, "cause", lost)).strip().partition("\n")[0]
            self.error = f"{why} {cause}"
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
        from rlcore.experiments.sweeps import offline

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
        cwd = cwd if os.path.isdir(cwd) else scratch.name
        start = functools.partial(TrialProcess, sent_to=str(sent_to), cwd=cwd, env=env)
        (ended,) = as_they_end(start, [Trial(trial.config, out)], 1)
        return pack(out), ended.error


def files_for(recipe: Recipe, trial: Trial) -> dict[str, Path]:
    """Find the code that a trial imports and the agent that it starts from, by `sent_name`."""
    config, found = trial.config, set[Path]()
    references = itertools.chain([config.recipe], *recipe.env_code(config.settings).values())
    roots = {Path(config.modules_in)} if config.modules_in else set()
    waiting = list(filter(None, map(sources.file_of, references)))
    roots |= {root for file in waiting for root in (file.parent, sources.package_root(file))}
    for module in filter(None, map(sources.module_of, config.named_code())):
        waiting += (file for root in roots for file in _files_of(module, root))
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            packages = file.parents[: file.parents.index(sources.package_root(file))]
            waiting += [package / "__init__.py" for package in packages]
            waiting += _imported_by(file, roots)
    files = {sent_name(file).as_posix(): file for file in sorted(found)}
    if source := recipe.init_from(config.settings):
        files[sent_name(Path(source)).as_posix()] = folder.starting_file(source, trial.out)
    return files


def _imported_by(file: Path, roots: set[Path]) -> Iterator[Path]:
    """Find the user's files that a file imports, in its functions too.

    Text counts if it is an entry point such as "envs.maze:Maze", or is given to `import_module`.
    """
    with contextlib.suppress(SyntaxError):  # If the trial does import it, it reports the error.
        for node in ast.walk(ast.parse(file.read_bytes())):
            places = roots
            match node:
                case ast.Import(names):
                    modules = [each.name for each in names]
                case ast.ImportFrom(module, names, level):
                    modules = [f"{module or ''}.{each.name}" for each in names]
                    places = set(file.parents[level - 1 : level]) if level else roots
                case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+:[\w./-]+", text):
                    modules = [text.partition(":")[0]]
                case ast.Call(func, [ast.Constant(str(text))]) if "import" in ast.unparse(func):
                    modules = [text]
                case _:
                    continue
            yield from (f for name in modules for place in places for f in _files_of(name, place))


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """Find the files under `root` that importing a module runs. rlcore's own are never sent."""
    for part in [] if module.split(".")[0] == "rlcore" else filter(None, module.split(".")):
        root = root / part
        yield from filter(os.path.isfile, [root / "__init__.py", root.with_name(f"{root.name}.py")])


def pack(home: Path) -> Files:
    """Read all the files of a run's folder."""
    files = (file for file in home.rglob("*") if file.is_file() and not file.name.startswith("."))
    return {file.relative_to(home).as_posix(): file.read_bytes() for file in files}


def unpack(files: Files, home: Path) -> None:
    """Write what was packed."""
    # The old summary goes first and the new one comes last, so half a folder is never finished.
    (home / folder.SUMMARY).unlink(missing_ok=True)
    for name in sorted(files, key=lambda name: (name == folder.SUMMARY, name != folder.CONFIG)):
        write_bytes(home / name, files[name])

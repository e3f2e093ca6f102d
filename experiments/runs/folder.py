"""A run's folder: reading its files, and deciding whether a command may go on in it."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlcore._base import sources
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore.experiments.recipes import values
from rlcore.experiments.runs.config import CHECKPOINT_FILES, RunConfig
from rlcore.experiments.runs.config import CONFIG as CONFIG
from rlcore.experiments.runs.formats import is_stamped, read_or_nothing, read_stamped, start_of
from rlcore.experiments.runs.metrics import Series, read_metrics
from rlcore.experiments.runs.mistakes import describe

SUMMARY, METRICS, CURVE = "summary.json", "metrics.csv", "curve.png"
BEST, FINAL, CHECKPOINTS = "best.safetensors", "final.safetensors", "checkpoints"
SWEEP, LOG, INITIAL, MODELS = "sweep.json", "log.txt", "initial.safetensors", "models"
RESULTS = (METRICS, CURVE, BEST, FINAL)


class StoredRun:
    """A run's folder on disk. Its summary and metrics are read when they are first used."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.config = RunConfig.read(self.path)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        return read_summary(self.path)

    @functools.cached_property
    def metrics(self) -> dict[str, Series]:
        path = self.path / METRICS
        if self.summary["status"] == "finished" and path.exists() and not path.stat().st_size:
            raise UsageError(f"{path} is empty, though its run has finished.")
        return read_metrics(path) if path.exists() else {}

    def pass_over_damaged_metrics(self) -> str | None:
        """Treat a metrics.csv that can't be read as empty, and return what is wrong with it."""
        try:
            self.metrics = self.metrics
        except (UsageError, OSError) as error:
            self.metrics = {}
            return describe(error)
        return None

    def score(self, agent: str) -> float | None:
        """Return the score of the "final" or "best" agent, if it has one."""
        score: float | None = (self.summary.get(agent) or {}).get("score")
        return score

    @property
    def doubts(self) -> list[str]:
        """The reasons to distrust the final score, if it is an estimate from a log."""
        is_played = (self.summary.get("final") or {}).get("episodes")
        return [] if is_played else (self.summary.get("estimate") or {}).get("reasons", [])

    def agent_file(self, which: str | None) -> Path:
        """Return the file of the "best" or "final" agent. With None, take the first that exists."""
        names = [name for name in (BEST, FINAL) if name.startswith(which or "")]
        for name in names:
            if (self.path / name).exists():
                return self.path / name
        status, unsaved = self.summary["status"], "its agent has no save(path), and was not saved"
        cause = unsaved if status == "finished" else f"its status is {status}"
        raise UsageError(f"{self.path} has no {' or '.join(names)}: {cause}.")


def read_summary(folder: Path) -> dict[str, Any]:
    """Read summary.json. A run that was killed before it wrote one is unfinished."""
    if not (folder / SUMMARY).exists():
        return {"status": "unfinished"}
    return read_stamped(folder / SUMMARY)


def find_runs(paths: Iterable[PathLike]) -> list[StoredRun]:
    """Find the runs in these folders, at any depth."""
    return list(map(StoredRun, _run_folders(paths)))


def readable_runs(paths: Iterable[PathLike]) -> tuple[list[StoredRun], dict[Path, str]]:
    """Return the runs that can be read, and what is wrong with each of the others."""
    runs, damaged = [], {}
    for folder in _run_folders(paths):
        try:
            run = StoredRun(folder)
            run.summary = read_summary(folder)
            runs.append(run)
        except (UsageError, OSError) as error:
            damaged[folder] = describe(error)
    if damaged and not runs:
        raise UsageError("\n".join(damaged.values()))
    return runs, damaged


def _run_folders(paths: Iterable[PathLike]) -> list[Path]:
    found: dict[Path, Path] = {}  # A run that is named twice counts once.
    for path in map(Path, paths):
        if not path.is_dir():
            RunConfig.read(path)  # It says what is wrong.
        inside = (file.parent for name in (CONFIG, SUMMARY) for file in path.rglob(name))
        folders = [path] if is_one_run(path) else list(filter(_is_run, set(inside)))
        if not folders and not (path / SWEEP).exists():
            raise UsageError(f"There is no run in {path}. `rlcore run` makes one.")
        for folder in sorted(folders, key=natural_order):
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def is_one_run(folder: Path) -> bool:
    """Say whether a folder is that of a run which has logged, and so holds no others."""
    return (folder / CONFIG).exists() and (folder / METRICS).exists()


def _is_run(folder: Path) -> bool:
    """Say whether this is a run's folder. If its config is lost, its other files still show it."""
    if is_stamped(folder / CONFIG) or is_stamped(folder / SUMMARY):
        return True
    if start_of(folder / CONFIG).rstrip().endswith((b"}", b"]")):
        return False
    has_log = start_of(folder / METRICS).startswith(b"step,time,name,value")
    return has_log or has_checkpoints(folder) or (folder.parent.parent / SWEEP).exists()


def fitted_policy(source: Path) -> Path | None:
    """Find the policy's file, if `source` is a model folder of offline training."""
    if not source.is_dir() or (source / CONFIG).exists():
        return None
    files = sorted(source.glob("*.safetensors"))
    # `rlcore fit` writes a summary beside each policy.
    policies = [file for file in files if file.with_suffix(".summary.json").exists()] or files
    if len(policies) > 1:
        raise UsageError(f"Name the file to use: {', '.join(map(str, policies))}.")
    return policies[0] if policies else None


def starting_file(source: str, out: Path | None) -> Path:
    """Find the file of `--init-from`. A resumed run has its own copy, as the source may change."""
    if out is not None and has_checkpoints(out) and (out / INITIAL).exists():
        return out / INITIAL
    if not (path := Path(source)).exists():
        raise UsageError(f"There is no {path} for --init-from.{sources.nearest(path)}")
    path = fitted_policy(path) or path
    return path if path.is_file() else StoredRun(path).agent_file(None)


def natural_order(name: object) -> list[Any]:
    """Return a sort key that puts seed-2 before seed-10."""
    parts = re.split(r"([0-9]{1,100})", str(name))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def safe_name(text: str) -> str:
    """Turn `text` into a folder name that is valid on any system."""
    return re.sub(r"[^\w=,+.-]+", "-", text).strip("-.")


def run_name(recipe: str) -> str:
    """Turn a recipe's short name into the start of a folder's name."""
    return safe_name(recipe.replace(".py:", "-"))[:200]


def new_folder(name: str) -> Path:
    """Make runs/NAME, or runs/NAME-2 and so on if that is taken."""
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", run_name(name) + f"-{attempt}" * (attempt > 1))).mkdir()
            break
    return folder


def with_stored_defaults(file: Path, config: RunConfig) -> RunConfig:
    """Add the `defaults` and `hides_sets` of a config.json or sweep.json of the same recipe."""
    if (stored := read_or_nothing(file)).get("recipe") != config.recipe:
        return config
    return dataclasses.replace(config, defaults=stored["defaults"], hides_sets=stored["hides_sets"])


def earlier_run(folder: Path, config: RunConfig) -> RunConfig | None:
    """Return the stored run that `config` continues, or None. A different run is refused."""
    advice = "Choose another --out, or delete it."
    files = [name for name in (CONFIG, SUMMARY, *RESULTS) if (folder / name).exists()]
    if not files and not has_checkpoints(folder):
        return None
    if not is_stamped(folder / CONFIG):
        if _is_run(folder):
            raise UsageError(f"{folder} holds a run whose {CONFIG} is damaged or gone. {advice}")
        raise UsageError(f"{folder} holds a {[*files, CHECKPOINTS][0]} of something else. {advice}")
    summary = read_summary(folder)
    if summary["status"] == "failed" and summary.get("steps") == 0:
        return None  # It never started, so there is nothing to lose.
    if differences := config.differences(old := RunConfig.read(folder)):
        raise UsageError(f"{folder} holds another run, with {'; '.join(differences)}. {advice}")
    return old


def resumable(folder: Path, config: RunConfig) -> RunConfig | None:
    """Return the `earlier_run`, if it has a checkpoint to go on from."""
    old = earlier_run(folder, config)
    return old if has_checkpoints(folder) else None


def is_done(folder: Path, config: RunConfig) -> bool:
    """Say whether `folder` holds exactly this run, and it has finished."""
    old = earlier_run(folder, config)
    if old is None or old.test_episodes != config.test_episodes:
        return False
    # A larger budget is the one difference that `earlier_run` lets pass.
    if values.text(old.settings.get("steps")) != values.text(config.settings.get("steps")):
        return False
    return bool(read_summary(folder)["status"] == "finished")


def has_checkpoints(folder: Path) -> bool:
    """Say whether there is anything to resume from."""
    return any((folder / CHECKPOINTS).glob(CHECKPOINT_FILES))

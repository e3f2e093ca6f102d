"""A run's folder: reading its files, and deciding whether a command may go on in it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import rlcore
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore._persist import archive
from rlcore._persist import trust as trusted
from rlcore.experiments.recipes import sources, values
from rlcore.experiments.runs import signing
from rlcore.experiments.runs.formats import bears_stamp, start_of
from rlcore.experiments.runs.formats import read_stamped as read_stamped
from rlcore.experiments.runs.formats import write_stamped as write_stamped
from rlcore.experiments.runs.metrics import Series, read_metrics
from rlcore.experiments.runs.mistakes import describe

CONFIG, SUMMARY, METRICS, CURVE = "config.json", "summary.json", "metrics.csv", "curve.png"
BEST, FINAL, CHECKPOINTS = "best.safetensors", "final.safetensors", "checkpoints"
SWEEP, LOG, INITIAL = "sweep.json", "log.txt", "initial.safetensors"
MODELS = "models"
RESULTS = (METRICS, CURVE, BEST, FINAL)
_CHECKPOINT_FILES = "run-*.safetensors"


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """Everything that is needed to build a run again, as config.json holds it."""

    recipe: str
    settings: dict[str, Any]
    seed: int = 0
    threads: int = 1
    test_episodes: int = 20
    checkpoint_every: int = 10_000
    first_budget: float | None = None  # The `steps` that an extended run began with.
    track: str | None = None
    track_in: str | None = None  # MLflow's store, if it is local.
    # The defaults that the run began with, where the recipe has others now.
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    signature: str | None = dataclasses.field(default=None, compare=False, repr=False)
    # The settings that are at their defaults, which a stored run that lacks them had too.
    usual: list[str] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @property
    def name(self) -> str:
        return sources.short_name(self.recipe)

    @property
    def is_offline(self) -> bool:
        """Whether this is a trial of an offline sweep, whose `recipe` is a config file."""
        return sources.names_config(self.recipe)

    def differences(self, old: RunConfig) -> list[str]:
        """List how this run differs from `old`. A larger `steps` is no difference."""
        was, now = ({**c.settings, "recipe": c.name, "seed": c.seed} for c in (old, self))
        budgets: list[Any] = [was.get("steps"), now.get("steps")]
        if all(isinstance(budget, int | float) for budget in budgets):
            was["steps"] = max(budgets)
        was = {name: now[name] for name in self.usual} | was
        if self.track is not None:  # Left out, it stays as it was.
            was["track"], now["track"] = old.track, self.track
        was |= {name: now[name] for name in was.keys() & now if _has_moved(was[name], now[name])}
        was, now = ({name: values.text(value) for name, value in run.items()} for run in (was, now))
        names = [name for name in was | now if was.get(name) != now.get(name)]
        return [
            f"{name} {was.get(name, 'unset')}, not {now.get(name, 'unset')}"
            for name in (["recipe"] if "recipe" in names else names)
        ]

    def write(self, folder: Path) -> None:
        """Write and sign config.json. A config that was read must first pass `trusted_config`."""
        versions = {"rlcore": rlcore.__version__, "python": platform.python_version()}
        for package in ("torch", "numpy", "gymnasium"):
            versions[package] = importlib.metadata.version(package)
        content = dataclasses.asdict(self) | {"versions": versions}
        del content["usual"]
        content["signature"] = signing.signature_of(self.recipe, self.settings)
        write_stamped(folder / CONFIG, content)

    @classmethod
    def read(cls, folder: Path) -> RunConfig:
        path = folder / CONFIG
        if not path.is_file():
            inside = next(itertools.chain(*(folder.glob("*/" * n + CONFIG) for n in (1, 2))), None)
            problem = f"it has no {CONFIG}" if folder.exists() else "it does not exist"
            hint = f" Name one of the runs in it, such as {inside.parent}." if inside else ""
            raise UsageError(f"{folder} is not a run folder: {problem}.{hint}")
        content = read_stamped(path)
        names = (field.name for field in dataclasses.fields(cls) if field.name != "usual")
        return cls(**{name: content[name] for name in names})


def trusted_config(folder: Path, trust: bool) -> RunConfig:
    """Read a run's config in order to run the code that it names. `trust` also signs the folder."""
    config = RunConfig.read(folder)
    if code := signing.named_code(config.recipe, config.settings):
        trusted.require_trust(
            folder,
            ", ".join(code),
            trust=trust,
            content=signing.signed_content(config.recipe, config.settings),
            signature=config.signature,
            argument='"--trust" among the arguments',
        )
    if trust:
        with contextlib.suppress(OSError):  # A read-only folder is trusted for this command alone.
            sign(folder, config)
    return config


def sign(folder: Path, config: RunConfig) -> None:
    """Sign a folder as that of the run `config`. If it holds another run, it stays untrusted."""
    stored = read_stamped(folder / CONFIG)
    signature = signing.signature_of(config.recipe, config.settings)
    if stored["signature"] != signature:
        write_stamped(folder / CONFIG, stored | {"signature": signature})
    sign_checkpoints(folder)


def sign_checkpoints(folder: Path) -> None:
    """Sign the checkpoints in a run's folder, and in an offline trial's models."""
    for file in folder.rglob(_CHECKPOINT_FILES):
        with contextlib.suppress(archive.DamagedFileError):  # A resume passes over such a file.
            archive.sign(file)


def require_signed_checkpoints(folder: Path) -> None:
    """Refuse a folder with a checkpoint that this account would not resume from."""
    for file in folder.rglob(_CHECKPOINT_FILES):
        with contextlib.suppress(archive.DamagedFileError):
            archive.require_signed(file)


def _has_moved(was: object, now: object) -> bool:
    """Whether `now` names the same files as `was`, after they were moved to another folder."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return all(a == b or _has_moved(a, b) for a, b in zip(was, now, strict=True))
    if not (isinstance(was, str) and isinstance(now, str) and (file := sources.file_of(was))):
        return False
    return sources.shown(was) == sources.shown(now) and not os.path.exists(file)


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
        """The score of the "final" or "best" agent, if it has one."""
        score: float | None = (self.summary.get(agent) or {}).get("score")
        return score

    @property
    def doubts(self) -> list[str]:
        """The reasons to distrust the final score, if it is an estimate from a log."""
        is_played = (self.summary.get("final") or {}).get("episodes")
        return [] if is_played else (self.summary.get("estimate") or {}).get("reasons", [])

    def agent_file(self, which: str | None) -> Path:
        """The file of the "best" or "final" agent; with None, of the first that there is."""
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
    """The runs in these folders, at any depth."""
    return [StoredRun(folder) for folder in _run_folders(paths)]


def sound_runs(paths: Iterable[PathLike]) -> tuple[list[StoredRun], dict[Path, str]]:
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


def _run_folders(paths: Iterable[PathLike]) -> Iterator[Path]:
    seen = set()
    for path in map(Path, paths):
        if not path.is_dir():
            RunConfig.read(path)
        if (path / CONFIG).exists() and (path / METRICS).exists():
            folders = [path]
        else:
            inside = {file.parent for name in (CONFIG, SUMMARY) for file in path.rglob(name)}
            folders = sorted(filter(_is_run, inside), key=natural_order)
        if not folders and not (path / SWEEP).exists():
            raise UsageError(f"There is no run in {path}. `rlcore run` makes one.")
        for folder in folders:
            if folder.resolve() not in seen:
                seen.add(folder.resolve())
                yield folder


def _is_run(folder: Path) -> bool:
    """Whether this is a run's folder. If its config is lost, its other files still show it."""
    if bears_stamp(folder / CONFIG) or bears_stamp(folder / SUMMARY):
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


def natural_order(name: object) -> list[Any]:
    """A sort key that puts seed-2 before seed-10."""
    parts = re.split(r"([0-9]{1,100})", str(name))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def safe_name(text: str) -> str:
    """Turn `text` into a folder name that is valid on any system."""
    return re.sub(r"[^\w=,+.-]+", "-", text).strip("-.")


def new_folder(name: str) -> Path:
    """Make runs/NAME, or runs/NAME-2 and so on if that is taken."""
    Path("runs").mkdir(exist_ok=True)
    name = safe_name(name.replace(".py:", "-"))[:200]
    for attempt in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", name + f"-{attempt}" * (attempt > 1))).mkdir()
            break
    return folder


def stored_defaults(file: Path, recipe: str) -> dict[str, Any]:
    """Read the defaults that a config.json or sweep.json keeps, if it is of this recipe."""
    try:
        content = read_stamped(file)
    except (UsageError, OSError):  # If the file matters, its own reader says what is wrong.
        return {}
    return dict(content["defaults"]) if content.get("recipe") == recipe else {}


def earlier_run(folder: Path, config: RunConfig) -> RunConfig | None:
    """Return the stored run that `config` continues, or None. A different run is refused."""
    advice = "Choose another --out, or delete it."
    files = [name for name in (CONFIG, SUMMARY, *RESULTS) if (folder / name).exists()]
    if not files and not has_checkpoints(folder):
        return None
    if not bears_stamp(folder / CONFIG):
        if _is_run(folder):
            raise UsageError(f"{folder} holds a run whose {CONFIG} is damaged or gone. {advice}")
        raise UsageError(f"{folder} holds a {[*files, CHECKPOINTS][0]} of something else. {advice}")
    summary = read_summary(folder)
    if summary["status"] == "failed" and summary.get("steps") == 0:
        return None  # It never started, so there is nothing to lose.
    if differences := config.differences(old := RunConfig.read(folder)):
        raise UsageError(f"{folder} holds another run, with {'; '.join(differences)}. {advice}")
    return old


def continuing(folder: Path, config: RunConfig) -> RunConfig:
    """Add to `config` what a resumed run keeps from `folder`: its first budget and tracker."""
    if (old := earlier_run(folder, config)) is None or not has_checkpoints(folder):
        return config
    first = old.first_budget or old.settings.get("steps")
    is_extended = first != config.settings.get("steps")
    first = first if is_extended else None
    return dataclasses.replace(config, first_budget=first, track=old.track, track_in=old.track_in)


def is_done(folder: Path, config: RunConfig) -> bool:
    """Whether `folder` holds exactly this run, and it has finished."""
    old = earlier_run(folder, config)
    if old is None or old.test_episodes != config.test_episodes:
        return False
    # A larger budget is the one difference that `earlier_run` lets pass.
    if values.text(old.settings.get("steps")) != values.text(config.settings.get("steps")):
        return False
    return bool(read_summary(folder)["status"] == "finished")


def has_checkpoints(folder: Path) -> bool:
    """Whether there is anything to resume from."""
    return any((folder / CHECKPOINTS).glob(_CHECKPOINT_FILES))

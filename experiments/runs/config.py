"""A run's config.json: what builds the run again, and the signature on the code that it names."""

from __future__ import annotations

import contextlib
import dataclasses
import filecmp
import importlib.metadata
import itertools
import json
import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rlcore
from rlcore._base import sources
from rlcore._base.checks import UsageError
from rlcore._persist import archive
from rlcore._persist import trust as trusted
from rlcore.experiments.recipes import RECIPES, keywords, values
from rlcore.experiments.runs.formats import read_stamped, write_stamped

CONFIG = "config.json"
CHECKPOINT_FILES = "run-*.safetensors"


def names_config(reference: str) -> bool:
    """Say whether a reference names an offline config, and not a recipe."""
    return reference.lower().endswith((".json5", ".json"))


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """Everything that is needed to build a run again.

    Attributes:
        first_budget: The `steps` that an extended run began with.
        track_in: MLflow's store, if it is local.
        defaults: The defaults that the run began with, where the recipe has others now.
        hides_sets: Whether the agent is not shown the `Sequence` and `Graph` fields of a `Dict`.
            It is stored only if it is true.
        modules_in: The folder that holds the modules which the run names, if they are the user's.
        prune_below: In a trial of `rlcore tune`, the scores that it must reach by certain steps.
        usual: The settings that are at their defaults. A stored run that lacks one of them is older
            than that setting, and does not differ in it. This list is not stored.
    """

    recipe: str
    settings: dict[str, Any]
    seed: int = 0
    threads: int = 1
    test_episodes: int = 20
    checkpoint_every: int = 10_000
    first_budget: float | None = None
    track: str | None = None
    track_in: str | None = None
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    hides_sets: bool = False
    modules_in: str | None = None
    prune_below: Sequence[tuple[int, float]] = ()
    usual: list[str] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @property
    def name(self) -> str:
        return sources.short_name(self.recipe)

    @property
    def is_offline(self) -> bool:
        """Whether this is a trial of an offline sweep, whose `recipe` is a config file."""
        return names_config(self.recipe)

    def differences(self, old: RunConfig) -> list[str]:
        """List how this run differs from `old`. A larger `steps` is no difference."""
        was, now = ({**run.described(), "seed": run.seed} for run in (old, self))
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

    def continuing(self, old: RunConfig) -> RunConfig:
        """Add what a resumed run keeps from its start, such as its first budget and its tracker."""
        kept = {n: getattr(old, n) for n in ("track", "track_in", "prune_below", "hides_sets")}
        first = old.first_budget or old.settings.get("steps")
        is_extended = first != self.settings.get("steps")
        return dataclasses.replace(self, first_budget=first if is_extended else None, **kept)

    def described(self) -> dict[str, Any]:
        """Return the settings, with the recipe's name among them."""
        return {**self.settings, "recipe": self.name}

    def named_code(self) -> list[str]:
        """List the files and modules that building this run would import, apart from rlcore's."""
        # An offline trial is never built again from its folder.
        named = [] if self.recipe in RECIPES or self.is_offline else [self.recipe]
        for name, value in self.settings.items():
            match name.replace("-", "_").partition(".")[0]:
                case "wrapper" if value:
                    named += map(str, value if isinstance(value, list) else [value])
                case "env" | "game" if ":" in str(value) or ".py" in str(value):
                    named.append(str(value))
                case "env_kwargs":
                    named += trusted.imports_in(keywords.read(value))
        return [reference for reference in named if not trusted.is_builtin_class(reference)]

    def signed_content(self) -> bytes:
        """Return what the signature covers.

        That is all the settings, since a user's recipe may import whatever any of them names. It
        also has whole paths, since a relative name finds another file from another folder.
        """
        places = [sources.relocated(each, os.path.abspath) for each in self.named_code()]
        places += filter(None, [self.modules_in])
        as_stored = json.loads(json.dumps(["run", self.recipe, places, self.settings], default=str))
        return json.dumps(as_stored, sort_keys=True).encode()

    def signature(self) -> str | None:
        """Sign the run. One that names no code needs no signature."""
        return trusted.sign(self.signed_content()) if self.named_code() else None

    def write(self, folder: Path) -> None:
        """Write and sign config.json. A config that was read must first pass `trusted_config`."""
        versions = {"rlcore": rlcore.__version__, "python": platform.python_version()}
        for package in ("torch", "numpy", "gymnasium"):
            versions[package] = importlib.metadata.version(package)
        content = {name: value for name, value in vars(self).items() if name != "usual"}
        content |= {"signature": self.signature(), "versions": versions}
        write_stamped(folder / CONFIG, content)

    @classmethod
    def read(cls, folder: Path) -> RunConfig:
        """Read a folder's config.json. This runs none of the code that it names."""
        if not (folder / CONFIG).is_file():
            inside = next(itertools.chain(*(folder.glob("*/" * n + CONFIG) for n in (1, 2))), None)
            problem = f"it has no {CONFIG}" if folder.exists() else "it does not exist"
            hint = f" Name one of the runs in it, such as {inside.parent}." if inside else ""
            raise UsageError(f"{folder} is not a run folder: {problem}.{hint}")
        content = read_stamped(folder / CONFIG)
        names = (field.name for field in dataclasses.fields(cls) if field.name != "usual")
        return cls(**{name: content[name] for name in names})


def trusted_config(folder: Path, trust: bool) -> RunConfig:
    """Read a run's config in order to run the code that it names. `trust` also signs the folder."""
    config = RunConfig.read(folder)
    if code := config.named_code():
        named = ", ".join(code) + (f", from {config.modules_in}" if config.modules_in else "")
        signature = read_stamped(folder / CONFIG)["signature"]
        require_signed(folder, named, config.signed_content(), signature, trust)
    else:  # Nothing signs such a folder, so it must not say where modules come from.
        config = dataclasses.replace(config, modules_in=None)
    if trust:
        with contextlib.suppress(OSError):  # A read-only folder is trusted for this command alone.
            sign(folder, config)
    return config


def require_signed(folder: Path, code: str, content: bytes, signature: object, trust: bool) -> None:
    """Refuse to run the code that a folder names, unless it is signed or the user trusts it."""
    how = '"--trust" among the arguments'
    trusted.require_trust(
        folder, code, trust=trust, content=content, signature=signature, argument=how
    )


def sign(folder: Path, config: RunConfig) -> None:
    """Sign a folder as that of the run `config`. If it holds another run, it stays untrusted."""
    if (stored := read_stamped(folder / CONFIG))["signature"] != config.signature():
        write_stamped(folder / CONFIG, stored | {"signature": config.signature()})
    for_each_checkpoint(folder, archive.sign)


def for_each_checkpoint(folder: Path, action: Callable[[Path], object]) -> None:
    """Call `action` on the checkpoints in a run's folder, and on those of an offline trial."""
    for file in folder.rglob(CHECKPOINT_FILES):
        with contextlib.suppress(archive.DamagedFileError):  # A resume passes over such a file.
            action(file)


def _has_moved(was: object, now: object) -> bool:
    """Say whether `now` names the same files as `was`, moved or copied to another folder."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return all(a == b or _has_moved(a, b) for a, b in zip(was, now, strict=True))
    if not (isinstance(was, str) and isinstance(now, str) and (file := sources.file_of(was))):
        return False
    if sources.shown(was) != sources.shown(now) or not os.path.exists(file):
        return sources.shown(was) == sources.shown(now)
    new = sources.file_of(now)
    return new is not None and os.path.isfile(new) and filecmp.cmp(file, new, shallow=False)

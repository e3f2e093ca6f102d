"""The commands for offline learning: `rlcore data`, `fit` and `assess`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from rlcore._base import files, sources
from rlcore._base.checks import UsageError
from rlcore._persist.trust import trusting
from rlcore.data.validation import Count
from rlcore.experiments.cli.flags import Words, option, page_file
from rlcore.experiments.cli.options import MayTrust, UsesThreads
from rlcore.experiments.runs import offline_job
from rlcore.experiments.runs.offline_job import Job
from rlcore.experiments.runs.recipe import prepare

if TYPE_CHECKING:
    from rlcore.offline import Config

_ROLES = "state", "action", "time", "next_state", "reward", "done", "timeout", "episode"


@dataclasses.dataclass(kw_only=True)
class DataCommand(MayTrust):
    """`rlcore data`.

    A COLUMN is a name, or a position that counts from 0. The columns that you leave out are guessed
    from their names. To stop a guess, give `none`, as in --time none.
    """

    files: Words = option("FILE")
    """A log in a CSV, TSV, .gz, Excel or Parquet file, or a dataset in HDF5 or from Minari."""
    state: Words = option("COLUMN", ())
    """The columns that the policy observes."""
    action: Words = option("COLUMN", ())
    """The columns that the policy sets."""
    time: Words = option("COLUMN", ())
    """The columns that hold each row's date and time."""
    next_state: Words = option("COLUMN", ())
    """The columns that hold the state after the action, if the log has them."""
    reward: Words = option("COLUMN", (), nargs=1, action="store")
    """The column that holds the reward."""
    done: Words = option("COLUMN", (), nargs=1, action="store")
    """The column that marks where an episode really ends."""
    timeout: Words = option("COLUMN", (), nargs=1, action="store")
    """The column that marks where an episode was cut short."""
    episode: Words = option("COLUMN", (), nargs=1, action="store")
    """The column that says which episode a row belongs to."""
    max_gap: float | None = None
    """The longest time between two rows that still counts as one step."""
    time_format: str | None = option("FORMAT", None)
    """How the times are written, such as "%d/%m/%Y %H:%M"."""
    decimal: Literal[".", ","] | None = option("MARK", None)
    """Whether numbers are written with a decimal point or a decimal comma."""
    sheet: Words = option("NAME", ())
    """The sheets of a workbook to read. The default is every visible one that has the columns."""
    missing: Words = option("WORD", ())
    """More words or numbers that mean a missing value, such as Bad or -9999."""
    action_space: Words = option("ACTION", ())
    """The codes or labels that the action column may hold, such as off low high."""
    out: Path = option("FILE", Path("data.png"))
    """The picture to write, which is a .png, .svg or .pdf file."""

    def main(self) -> None:
        from rlcore._base import figures
        from rlcore.experiments.reports import data_picture, data_report
        from rlcore.offline.config_data import benchmark_loader

        figures.format_of(self.out)  # A wrong name is refused before a long load.
        roles = {role: _columns(words) for role in _ROLES if (words := getattr(self, role))}
        settings = {name: getattr(self, name) for name in ("max_gap", "time_format", "decimal")}
        for name in ("sheet", "missing", "action_space"):
            settings[name] = list(map(_number_or_text, map(str.strip, getattr(self, name)))) or None
        if (loader := benchmark_loader(self.files[0], self.trust)) is None:
            report = data_report.of_log(list(self.files), roles, settings)
        elif len(self.files) > 1 or roles or any(settings.values()):
            raise UsageError(f"{self.files[0]} describes itself. Name it alone, with no columns.")
        else:
            report = data_report.of_benchmark(self.files[0], loader)
        print(report.text())
        data_picture.save(report, self.out)
        print(f"\nDrew {self.out}")


def _number_or_text(word: str) -> float | str:
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    return float(word) if re.fullmatch(r"-?\d*\.\d+", word) else word


def _columns(words: Words) -> list[Any]:
    names = [] if words == ("none",) else map(str.strip, words)
    return [int(name) if re.fullmatch(r"-?\d+", name) else name for name in names]


@dataclasses.dataclass(kw_only=True)
class FitCommand(UsesThreads):
    """`rlcore fit`."""

    config: Path = option("CONFIG")
    """The offline config, which is a JSON5 file such as model_config.json5."""
    overrides: Words = option("KEY=VALUE", nargs="*")
    """A value that replaces the config's, such as train.seed=1."""

    @classmethod
    def read(cls, name: str, argv: Sequence[str]) -> Self:
        for key in (word[2:].split("=")[0] for word in argv if re.match(r"--[^=]*\.", word)):
            raise UsageError(f"Write a config key with no dashes: {key}=VALUE.")
        return super().read(name, argv)

    def main(self) -> None:
        job = Job(self.config.expanduser(), dict(map(offline_job.override, self.overrides)))
        with trusting(self.trust):
            offline_job.perform(job, self.threads)


@dataclasses.dataclass(kw_only=True)
class AssessCommand(UsesThreads):
    """`rlcore assess`."""

    folders: tuple[Path, ...] = option("DIR")
    """A folder that `rlcore fit` or an offline sweep wrote, or an agent's file."""
    policy: Words = option("[NAME=]FILE.py:NAME", ())
    """Judge these controllers of your own beside the fitted policies."""
    gamma: float | None = None
    """The discount. The default is the one that `rlcore fit` used."""
    config: Path | None = option("FILE", None)
    """The config that names the log. The default is the one that `rlcore fit` used."""
    out: Path | None = option("FILE", None)
    """The page to write. The default is verdict.html in the first folder."""
    steps: Count | None = None
    """How many updates each estimator is trained for."""

    def main(self) -> None:
        from rlcore.loading import load
        from rlcore.offline import Data

        found = {file: s for each in self.folders for file, s in _policies_in(each).items()}
        home = self.folders[0] if self.folders[0].is_dir() else self.folders[0].parent
        files.require_writable(out := page_file(self.out or home / "verdict.html"))
        with trusting(self.trust):
            config = _config(found, self.config, self.trust)
            prepare(config.train.seed, self.threads)
            agents = [load(file, trust=self.trust) for file in found]
            policies: dict[str, Any] = dict(zip(_names(list(found)), agents, strict=True))
            policies |= self._users_policies(config, policies)
            print(data := Data(config).data, flush=True)
            gamma = _gamma(found, config) if self.gamma is None else self.gamma
            verdict = offline_job.verdict_on(policies, data, config, gamma, self.steps)
        print(f"\n{verdict}", flush=True)
        verdict.write_html(out)
        print(f"\nPage: {out}")

    def _users_policies(self, config: Config, fitted: dict[str, Any]) -> dict[str, Any]:
        given: dict[str, object] = dict(config.eval.policies)
        for word in self.policy:
            name, _, reference = word.partition("=") if "=" in word else ("", "", word)
            found = sources.find(reference) if sources.module_of(reference) else reference
            given[name or reference.rpartition(":")[2]] = found
        for name in given.keys() & fitted:
            raise UsageError(f"Two policies are named {name!r}. Write --policy NAME=FILE.py:NAME.")
        return {name: offline_job.users_policy(reference) for name, reference in given.items()}


def _policies_in(source: Path) -> dict[Path, dict[str, Any]]:
    """Find each policy's file, with its summary from `rlcore fit` if it has one."""
    if source.is_file():
        return {source: offline_job.summaries_in(source.parent).get(source, {})}
    if not source.is_dir():
        raise UsageError(f"There is no folder {source}. Name the model_dir of `rlcore fit`.")
    homes = sorted({file.parent for file in source.rglob("*.summary.json")})
    found = {
        f: s for home in homes for f, s in offline_job.summaries_in(home).items() if f.exists()
    }
    # A Trainer writes no summaries.
    saved = (f for f in sorted(source.glob("*.safetensors")) if f.with_suffix(".json").exists())
    found |= {
        f: {} for f in saved if f.stem not in ("dynamics", "behaviour", "q") and f not in found
    }
    if not found:
        raise UsageError(f"There is no policy in {source}. `rlcore fit CONFIG` makes one.")
    return found


def _config(found: dict[Path, dict[str, Any]], given: Path | None, trust: bool) -> Config:
    """Load the config that names the log: the one given, or else that of the policies' own jobs."""
    named = {policy: offline_job.job_in(found[policy], policy.parent) for policy in found}
    jobs = {policy: job for policy, job in named.items() if job is not None}
    first = next(iter(jobs), None)
    if given is not None:
        job = Job(given, _shared_overrides(list(jobs.values()), given))
        # The user has chosen the file, but the overrides come from the folder.
        if first is not None and job.code_in_overrides():
            offline_job.require_trusted(job, first, found[first], trust)
        return job.config()
    if first is None or not jobs[first].file.is_file():
        why = f"{next(iter(found))} does not name its config"
        why = why if first is None else f"{jobs[first].file} is gone"
        raise UsageError(f"{why}. Say which one names the log, as in --config model_config.json5.")
    jobs = {policy: job for policy, job in jobs.items() if job.file.is_file()}
    for policy, job in jobs.items():
        offline_job.require_trusted(job, policy, found[policy], trust)
    # Every config is run, since each may register an agent of its own.
    config, *others = (job.config() for job in jobs.values())
    if any(_log_of(other) != _log_of(config) for other in others):
        raise UsageError(
            "These policies were fitted to different logs, or to one loaded in different ways. "
            "Assess them apart, each by its own folder. If they share their history and "
            "max_change, --config can name one log that judges them all."
        )
    return config


def _shared_overrides(jobs: list[Job], given: Path) -> dict[str, Any]:
    """Return the overrides that all jobs had, if `given` is their config or takes its place."""
    if not jobs or (jobs[0].file.exists() and jobs[0].file != given.resolve()):
        return {}
    overrides = jobs[0].overrides.items()
    return {k: v for k, v in overrides if all(job.overrides.get(k) == v for job in jobs)}


def _log_of(config: Config) -> tuple[object, object]:
    return config.data, config.env.external.data_file_path


def _gamma(found: dict[Path, dict[str, Any]], config: Config) -> float | None:
    used = {s["verdict"].get("gamma") for s in found.values() if "verdict" in s}
    if config.eval.gamma is None and len(used) == 1:
        return used.pop()  # type: ignore[no-any-return]
    return offline_job.usual_gamma(config) if len(used) < 2 else config.eval.gamma


def _names(paths: list[Path]) -> list[str]:
    """Name the policies by their files, adding the folders where those names repeat."""
    if len({path.stem for path in paths}) == len(paths):
        return [path.stem for path in paths]
    whole = [path.absolute().with_suffix("") for path in paths]
    names = (path.relative_to(os.path.commonpath(whole)).as_posix() for path in whole)
    return [name.replace("/models/", "/") for name in names]

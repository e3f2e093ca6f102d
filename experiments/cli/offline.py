"""The commands for offline learning: `rlcore data`, `fit` and `assess`.

Each imports its code only when it runs, since that imports torch, which `--help` does not need.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from rlcore._base import files
from rlcore._base.checks import UsageError
from rlcore._persist.trust import trusting
from rlcore.data.validation import Count
from rlcore.experiments.cli.flags import MayTrust, UsesThreads, Words, option, page_file
from rlcore.experiments.runs.recipe import prepare

_ROLES = "state", "action", "time", "next_state", "reward", "done", "timeout", "episode"


class DataCommand(MayTrust):
    """`rlcore data`.

    A COLUMN is a name, or a position that counts from 0. The columns that you leave out are guessed
    from their names, and the time also from its cells. To stop a guess, write --time none.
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


class FitCommand(UsesThreads):
    """`rlcore fit`."""

    config: Path = option("CONFIG")
    """The offline config, which is a JSON5 file such as model_config.json5."""
    overrides: Words = option("KEY=VALUE", nargs="*")
    """A value that replaces the config's, such as train.seed=1."""

    on_unknown_option = " A setting is a config key, as in train.total_train_steps=500."

    @classmethod
    def read(cls, name: str, argv: Sequence[str]) -> Self:
        for key in (word[2:].split("=")[0] for word in argv if re.match(r"--[^=]*\.", word)):
            raise UsageError(f"Write a config key with no dashes: {key}=VALUE.")
        return super().read(name, argv)

    def main(self) -> None:
        from rlcore.experiments.runs.offline_job import Job, override, perform

        job = Job(self.config.expanduser(), dict(map(override, self.overrides)))
        with trusting(self.trust):
            perform(job, self.threads)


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
        from rlcore.experiments.runs import offline_job as jobs
        from rlcore.offline import Data

        found = {file: s for each in self.folders for file, s in jobs.policies_in(each).items()}
        home = self.folders[0] if self.folders[0].is_dir() else self.folders[0].parent
        files.require_writable(out := page_file(self.out or home / "verdict.html"))
        with trusting(self.trust):
            config = jobs.config_for(found, self.config, self.trust)
            prepare(config.train.seed, self.threads)
            policies = jobs.load_policies(list(found), self.policy, config, self.trust)
            print(data := Data(config).data, flush=True)
            gamma = jobs.gamma_for(found, config) if self.gamma is None else self.gamma
            verdict = jobs.verdict_on(policies, data, config, gamma, self.steps or 0)
        print(f"\n{verdict}", flush=True)
        verdict.write_html(out)
        print(f"\nPage: {out}")

"""`rlcore assess`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlcore._base import files
from rlcore._base.checks import UsageError
from rlcore._persist.trust import trusting
from rlcore.experiments.cli.flags import Parser
from rlcore.experiments.runs import offline_job
from rlcore.experiments.runs.offline_job import Job

if TYPE_CHECKING:
    from rlcore.offline import Config


def main(argv: Sequence[str]) -> None:
    parser = Parser("assess", "DIR... [options]")
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="fit's or a sweep's, or an agent's file",
    )
    own = "a controller of your own, to judge beside them"
    add("--policy", nargs="+", action="extend", metavar="[NAME=]FILE.py:NAME", help=own)
    add("--gamma", type=float, metavar="G", help="the discount (default: that of `rlcore fit`)")
    add("--config", type=Path, metavar="FILE", help="names the log (default: that of `rlcore fit`)")
    add("--out", type=Path, metavar="FILE", help="the page (default: DIR/verdict.html)")
    parser.count("--steps", 1, "updates for each estimator")
    parser.count("--threads", 1, "torch's threads", 1)
    parser.switch("trust")
    options = parser.read(argv)
    with trusting(options.trust):
        _assess(options)


def _assess(options: Namespace) -> None:
    found = {file: s for source in options.sources for file, s in _policies_in(source).items()}
    first = options.sources[0]
    out = options.out or (first if first.is_dir() else first.parent) / "verdict.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The page's name must end in .html, got {out}.")
    files.require_writable(out)

    from rlcore.experiments.runs.recipe import prepare
    from rlcore.loading import load
    from rlcore.offline import Data

    config = _config(found, options.config, options.trust)
    prepare(config.train.seed, options.threads)
    agents = [load(file, trust=options.trust) for file in found]
    policies: dict[str, Any] = dict(zip(_names(list(found)), agents, strict=True))
    given = dict(config.eval.policies)
    for word in options.policy or ():
        name, _, reference = word.partition("=") if "=" in word else ("", "", word)
        given[name or reference.rpartition(":")[2]] = reference
    if twice := sorted(given.keys() & policies):
        raise UsageError(f"Two policies are named {twice[0]!r}. Write --policy NAME=FILE.py:NAME.")
    policies |= {name: offline_job.users_policy(reference) for name, reference in given.items()}
    print(data := Data(config).data, flush=True)
    gamma = _gamma(found, config) if options.gamma is None else options.gamma
    verdict = offline_job.verdict_on(policies, data, config, gamma, options.steps)
    print(f"\n{verdict}", flush=True)
    verdict.write_html(out)
    print(f"\nPage: {out}")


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
    """The config that names the log: the one given, or else that of the policies' own jobs."""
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
    """The overrides that all jobs had, if `given` is their config file or takes its place."""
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

"""Sweeps an offline config: its keys are the settings, and each trial is one `fit`."""

import dataclasses
import json
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlcore._base import files, sources
from rlcore._base.checks import UsageError
from rlcore.experiments.recipes.settings import REQUIRED, Setting
from rlcore.experiments.runs import folder, offline_job
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.formats import write_stamped
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.training import working_in
from rlcore.offline import Data
from rlcore.offline.config import read_raw

_CHECKSUM = "config checksum"
_SET_BY_THE_SWEEP = {"train.seed": "--seeds", "train.model_dir": "--out"}


class _ConfigKey(Setting):
    """A key of the config. A section's value is kept as text, as a run's settings are flat."""

    def read(self, value: object) -> object:
        value = _parsed(self.name, str(value) if isinstance(value, Path) else value)
        return json.dumps(value, default=str) if isinstance(value, Mapping) else value


def _parsed(key: str, value: object) -> object:
    return offline_job.override(f"{key}={value}")[1] if isinstance(value, str) else value


def _job(reference: str, settings: Mapping[str, Any], **more: object) -> offline_job.Job:
    given = {key: _parsed(key, value) for key, value in settings.items() if key != _CHECKSUM}
    return offline_job.Job(Path(reference), given | more)


class ConfigRecipe(Recipe):
    """Lets a sweep use a config file as it uses a recipe."""

    def __init__(self, reference: str) -> None:
        sources.require_file(path := Path(reference).expanduser())
        self.reference, self.name = str(path.resolve()), path.name
        self.settings, self.added, self._names_env = {}, {}, False

    def setting(self, name: str) -> Setting:
        if (key := name.replace("-", "_")) in _SET_BY_THE_SWEEP:
            raise UsageError(f"A sweep sets {key} for each trial. Use {_SET_BY_THE_SWEEP[key]}.")
        return _ConfigKey(key, object, REQUIRED)

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {key.name: key.read(given[name]) for name in given for key in [self.setting(name)]}

    def configure(self, given: Mapping[str, Any], options: RunConfig) -> RunConfig:
        if options.track is not None:
            raise UsageError("An offline sweep has no tracker. Leave track out.")
        chosen = self.complete(options.settings | dict(given))
        config = _job(self.reference, chosen).config()
        if config.eval.gamma is None:  # One for all trials, whatever each agent learns with.
            shared = _job(self.reference, self.complete(options.settings)).config()
            gamma = offline_job.usual_gamma(shared)
            chosen["eval.gamma"] = 0.99 if gamma is None else gamma
        # With a checksum among the settings, an edited config does not count as finished.
        content = repr(read_raw(Path(self.reference)))
        chosen[_CHECKSUM] = f"#{zlib.crc32(content.encode()):08x}"
        return dataclasses.replace(options, settings=chosen)

    def try_out(self, chosen: Mapping[str, Any]) -> None:
        """Load the log once, so that a wrong column is not found anew by each trial."""
        Data(_job(self.reference, chosen).config())


def train(config: RunConfig, out: Path) -> None:
    """Start or resume one trial in a run folder. Its models go into the subfolder `models`."""
    job, start = _trial_job(config, out), time.monotonic()

    def write(status: str, **facts: object) -> None:
        if status == "failed" and not any((out / folder.MODELS).rglob("*.safetensors")):
            facts["steps"] = 0
        seconds = round(time.monotonic() - start, 1)
        write_stamped(out / folder.SUMMARY, {"status": status, "seconds": seconds, **facts})

    with working_in(out, config, write):
        config.write(out)
        if (summary := offline_job.perform(job, config.threads, estimates=False)) is None:
            raise UsageError('A sweep compares policies. Put "agent" in the train_schedule.')
        write("finished", **_results(job, summary, out))


def sign_summaries(config: RunConfig, out: Path) -> None:
    """Name and sign a trial's job in its summaries, after another machine has written them."""
    job, home = _trial_job(config, out), out / folder.MODELS
    for policy, summary in offline_job.summaries_in(home).items():
        offline_job.sign_summary(policy, summary | {"job": job.to_json(home)}, job)


def _trial_job(config: RunConfig, out: Path) -> offline_job.Job:
    own = {"train.seed": config.seed, "train.model_dir": str(out.absolute() / folder.MODELS)}
    return _job(config.recipe, config.settings, **own)


def _results(job: offline_job.Job, summary: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """Copy out the policy and its log, and return the summary's keys.

    The score is the simulator's if there is one, and otherwise the verdict's value.
    """
    config = job.config()
    name, home = config.model.model_name, config.train.model_dir
    copies = {folder.FINAL: f"{name}.safetensors", folder.METRICS: f"logs/{name}.csv"}
    for target, source in copies.items():
        if (home / source).exists():
            files.copy(home / source, out / target)
    found: dict[str, Any] = {"steps": config.train.total_train_steps}
    if estimate := summary.get("verdict", {}).get("policies", {}).get(name):
        found |= {"estimate": estimate, "final": {"score": estimate["value"]}}
    if played := summary.get("simulator"):
        scores = {"score": played["mean"], "mean": played["mean"], "std": played["std"]}
        found["final"] = scores | {"episodes": len(played["returns"])}
    return found

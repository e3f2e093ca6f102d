"""`rlcore tune`: a sweep in which Optuna chooses each trial from the results so far.

The trials' folders are the search's only state, so a search resumes as any sweep does.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlcore._base import files, runtime, seeds
from rlcore._base.checks import UsageError, import_extra
from rlcore.data.validation import options_of
from rlcore.experiments.recipes import RECIPES, keywords, values
from rlcore.experiments.recipes.settings import Setting
from rlcore.experiments.runs import folder, pruning
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.sweeps import require_runnable, run_and_show, run_trials, write_listing
from rlcore.experiments.sweeps.trial import Running, Trial

BEST = "best.toml"
_NUMBER = r"\s*([-+]?[\d_.]+(?:e[-+]?\d+)?)\s*"


class AdaptiveSweep:
    """A search over some of a recipe's settings.

    Args:
        shared: What all trials have in common. The search overrides its settings.
        space: The values to try, by setting, as "LOW:HIGH", "log:LOW:HIGH" or "A,B,C".

    Attributes:
        finished: The trials that have run to their end or were pruned, by name.
        failed: The error of each trial that has failed, by name.
    """

    def __init__(
        self, recipe: Recipe, shared: RunConfig, home: Path, space: Mapping[str, str]
    ) -> None:
        fixed = {name: value for name, value in shared.settings.items() if name not in space}
        shared = folder.with_stored_defaults(
            home / folder.SWEEP, dataclasses.replace(shared, settings=fixed)
        )
        self.recipe, self.shared, self.home = recipe, shared, home
        self.finished: dict[str, folder.StoredRun] = {}
        self.failed: dict[str, str] = {}
        self._optuna = import_extra("optuna", "tune")
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        self.space = {name: self._range(recipe.setting(name), space[name]) for name in space}
        if not shared.test_episodes:
            raise UsageError("Trials are compared by their test episodes. Raise --test-episodes.")

    def run(self, n_trials: int, jobs: int | None, ray: bool | str) -> None:
        """Finish the trials that the folder holds, and add new ones until there are `n_trials`."""
        # A trial learns only from those that have ended, so most must start after the first few.
        room = n_trials if ray else runtime.allotted_cores() // self.shared.threads
        jobs = jobs or max(1, min(n_trials // 5, room))
        names = [f"trial-{number}/seed-{self.shared.seed}" for number in range(n_trials)]
        outs = [self.home / name for name in names]
        stored = self.home.glob(f"trial-*/seed-*/{folder.CONFIG}")
        begun = {file.parent: self._begun(file.parent) for file in stored}
        extremes = [self._trial(params, outs[0]) for params in self._extremes()]
        for trial in extremes if self.recipe.reference in RECIPES else ():
            self.recipe.config(trial.config.settings, 0)  # It refuses a value that is out of range.
        require_runnable(self.recipe, extremes, self.home, min(jobs, n_trials), ray)
        for trial in begun.values():
            if folder.is_done(trial.out, trial.config):
                self.finished[trial.name] = folder.StoredRun(trial.out)
        write_listing(self.home, self.shared, names)
        missing = [number for number, name in enumerate(names) if name not in self.finished]
        trials = (begun.get(outs[n]) or self._next(n, outs[n]) for n in missing)
        pool = run_trials(self.recipe, self.shared, trials, jobs, ray)
        self.failed = run_and_show(pool, n_trials - len(missing), n_trials, note=self._take)
        self._write_best()

    def _take(self, ended: Running) -> str:
        """Learn from a trial that has ended, and return what its line adds."""
        if ended.error is None:
            self.finished[ended.trial.name] = folder.StoredRun(ended.trial.out)
            self._write_best()
        return f", with {self.shown(ended.trial.config)}"

    @property
    def best(self) -> folder.StoredRun | None:
        """The trial whose final agent has the highest score, if any has one."""
        runs = (self.finished[name] for name in sorted(self.finished, key=folder.natural_order))
        scored = [run for run in runs if run.score("final") is not None]
        return max(scored, key=lambda run: run.summary["final"]["score"], default=None)

    def shown(self, config: RunConfig) -> str:
        """Describe the values that a trial has for the searched settings."""
        return " ".join(f"{n}={values.text(config.settings.get(n))}" for n in self.space)

    def _range(self, setting: Setting, written: str) -> Any:
        """Read one setting's values as a distribution. A choice is kept as JSON text."""
        kinds = self._optuna.distributions
        if not (found := re.fullmatch(f"(log:)?{_NUMBER}:{_NUMBER}", written.strip().lower())):
            named = ({setting.name: values.plain(setting.read(v))} for v in values.split(written))
            choices = (self.recipe.with_paths(each, Path.resolve)[setting.name] for each in named)
            return kinds.CategoricalDistribution(list(dict.fromkeys(map(json.dumps, choices))))
        low, high = (setting.read(end) for end in found.groups()[1:])
        is_log = bool(found[1])
        if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
            raise UsageError(f"{setting.name}={written} is no range of numbers from LOW to HIGH.")
        if is_log and low <= 0:
            raise UsageError(f"The log scale of {setting.name} must start above 0, not at {low}.")
        takes_floats = any(member.origin is float for member in options_of(setting.kind))
        if takes_floats or isinstance(high - low, float):
            return kinds.FloatDistribution(low, high, log=is_log)
        return kinds.IntDistribution(low, high, log=is_log)

    def _extremes(self) -> Iterator[dict[str, Any]]:
        """Yield trials that together hold every choice, and both ends of every range."""
        ends = {n: getattr(d, "choices", None) or [d.low, d.high] for n, d in self.space.items()}
        for place in range(max(map(len, ends.values()))):
            yield {name: each[min(place, len(each) - 1)] for name, each in ends.items()}

    def _trial(self, params: Mapping[str, Any], out: Path, bar: pruning.Bar = ()) -> Trial:
        chosen = {name: json.loads(v) if isinstance(v, str) else v for name, v in params.items()}
        config = self.recipe.configure(chosen, self.shared)
        return Trial(dataclasses.replace(config, prune_below=bar), out)

    def _params_of(self, config: RunConfig) -> dict[str, Any]:
        """Turn a trial's settings into the values that Optuna knows it by."""
        params = {}
        for name, each in self.space.items():
            value = config.settings.get(name, self.recipe.setting(name).default)
            params[name] = json.dumps(value) if hasattr(each, "choices") else value
        return params

    def _begun(self, out: Path) -> Trial:
        """Rebuild a stored trial. Only values of this search are taken from its folder."""
        stored = RunConfig.read(out)
        params = self._params_of(stored)
        try:
            self._optuna.create_trial(params=params, distributions=self.space, value=0)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"{out} holds a trial of another search. {error} Choose another --out."
            ) from None
        return self._trial(params, out, stored.prune_below)

    def _next(self, number: int, out: Path) -> Trial:
        """Choose the settings of a new trial, and the scores below which it is pruned."""
        optuna, curves = self._optuna, []
        seed = seeds.derive(self.shared.seed, seeds.Stream.NESTED, number) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for name in sorted(self.finished, key=folder.natural_order):
            run = self.finished[name]
            curves.append(pruning.curve_of(run))
            score = run.score("final")
            earlier = optuna.create_trial(
                state=optuna.trial.TrialState["PRUNED" if score is None else "COMPLETE"],
                value=score,
                params=self._params_of(run.config),
                distributions=self.space,
                intermediate_values=curves[-1],
            )
            study.add_trial(earlier)
        params = study.ask(self.space).params
        for name, each in self.space.items():
            if isinstance(params[name], float):  # Five digits keep the labels in a report short.
                params[name] = min(max(float(f"{params[name]:.5g}"), each.low), each.high)
        return self._trial(params, out, pruning.bar_from(curves))

    def _write_best(self) -> None:
        """Write the settings that were given or searched, as the best trial has them."""
        if self.best is not None:
            config = self._trial(self._params_of(self.best.config), self.best.path).config
            names = {*self.shared.defaults, *self.shared.settings, *self.space}
            chosen = {name: value for name, value in config.settings.items() if name in names}
            files.write_bytes(self.home / BEST, _as_toml(self.recipe, chosen).encode())


def _as_toml(recipe: Recipe, chosen: dict[str, Any]) -> str:
    """Write settings as `--config` reads them."""

    def literal(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(literal, value))}]"
        return json.dumps("none" if value is None else value, ensure_ascii=False)

    # TOML has no tuples and no None, so the env's keywords are written as on the command line.
    table = {name: value for name, value in chosen.items() if not recipe.is_keyword(name)}
    if names := [name for name in chosen if name not in table]:
        table["env_kwargs"] = [f"{n.removeprefix(keywords.PREFIX)}={chosen[n]}" for n in names]
    return "".join(f"{n if n.isascii() else literal(n)} = {literal(table[n])}\n" for n in table)

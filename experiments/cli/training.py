"""The commands that train one run: `rlcore run` and `rlcore resume`."""

import dataclasses
import shlex
import sys
from pathlib import Path
from typing import Any

from rlcore._base.checks import UsageError
from rlcore._base.escaping import printable
from rlcore.core.hook import flatten
from rlcore.data.validation import Count
from rlcore.experiment import Experiment
from rlcore.experiments.cli.flags import Natural, option
from rlcore.experiments.cli.options import MayTrust, OpensARun, TakesARecipe
from rlcore.experiments.runs import folder, scoring
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.recipe import Recipe
from rlcore.experiments.runs.training import PreparedRun
from rlcore.hooks import Profile, Progress


@dataclasses.dataclass(kw_only=True)
class TrainsARun(MayTrust):
    """A command that starts or resumes a run."""

    inexact: bool = False
    """Resume even if some of the run's state could not be saved."""

    def check(self, experiment: Experiment) -> None:
        """Look for mistakes before anything is written."""

    def train(self, recipe: Recipe, config: RunConfig, out: Path | None) -> None:
        """Train with a progress display, and show the outcome."""
        if out is not None and folder.is_done(out, config):
            print(f"{out} is already finished.")
            return _show(folder.read_summary(out), out)
        ready = PreparedRun(recipe, config, out)
        self.check(ready.experiment)
        out = out or folder.new_folder(f"{recipe.name}-seed{config.seed}")
        hooks = flatten(ready.experiment.hook)
        watchers = [] if any(isinstance(hook, Progress) for hook in hooks) else [Progress()]
        profile = Profile()
        resumed = folder.earlier_run(out, config) and folder.has_checkpoints(out)
        verb = "Resuming" if resumed else "Training"
        print(f"{verb} {config.name}, seed {config.seed}, in {out}", flush=True)
        try:
            summary = ready.train(out, [*watchers, profile], self.trust, exact=not self.inexact)
        except (KeyboardInterrupt, SystemExit):
            saved = f" The agent is in {out / folder.FINAL}." * (out / folder.FINAL).exists()
            onward = f" To go on: rlcore resume {shlex.quote(str(out))}"
            print(f"Interrupted.{saved}{onward * folder.has_checkpoints(out)}", file=sys.stderr)
            raise
        _show(summary, out)
        print(f"Time spent:     {_shares(profile.seconds)}")


@dataclasses.dataclass(kw_only=True)
class RunCommand(TrainsARun, TakesARecipe):
    """`rlcore run`."""

    seed: Natural = 0
    """The seed that fixes the whole run."""
    out: Path | None = option("DIR", None)
    """The run's folder. A run that it holds is resumed. The default is a new one in runs/."""
    no_check: bool = False
    """Skip `check_agent`, which first tries a recipe's own network or learner on a copy."""

    def check(self, experiment: Experiment) -> None:
        from rlcore.learning import checking  # It imports torch, which `--help` is spared.

        if self.no_check or not checking.has_own_code(experiment.agent):
            return
        try:
            checking.check_agent(experiment.agent, experiment.env)
        except checking.AgentCheckError as error:
            raise UsageError(f"{error}\nTo train it all the same, pass --no-check.") from error
        except UsageError as error:  # Something can't be copied, which need not stop the training.
            print(f"rlcore: The agent was not checked. {error}", file=sys.stderr)

    def main(self) -> None:
        out = self.out and self.out.expanduser()
        shared = self.shared(self.seed, out and out / folder.CONFIG)
        self.train(self.recipe, self.recipe.configure({}, shared), out)


@dataclasses.dataclass(kw_only=True)
class ResumeCommand(TrainsARun, OpensARun):
    """`rlcore resume`."""

    steps: Count | None = None
    """Extend the run to this many steps in all."""

    def main(self) -> None:
        if (self.folder / folder.SWEEP).exists():
            raise UsageError(f"{self.folder} is a sweep. To finish it, repeat its command.")
        recipe, config = self.reopened()
        if self.steps is not None:
            budget = config.settings.get(recipe.setting("steps").name)
            if isinstance(budget, int | float) and self.steps < budget:
                raise UsageError(f"--steps can only raise the budget, which is {budget}.")
            config = dataclasses.replace(config, settings=config.settings | {"steps": self.steps})
        self.train(recipe, config, self.folder)


def _shares(seconds: dict[str, float]) -> str:
    """List the parts that took at least a hundredth of the time, with the largest first."""
    total = sum(seconds.values()) or 1.0
    parts = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return ", ".join(f"{n} {seconds[n] / total:.0%}" for n in parts if seconds[n] >= total / 100)


def _show(summary: dict[str, Any], out: Path) -> None:
    final, best = summary["final"], summary["best"]
    if summary["stopped_by"]:
        print(f"Stopped by:     {printable(', '.join(summary['stopped_by']))}")
    if final:
        print(f"Final agent:    {scoring.show(final)}")
    if best and best["step"] is not None:
        print(f"Kept agent:     {scoring.show(best)} (from step {best['step']:,})")
    if (out / folder.BEST).exists():
        print(f"Saved as:       {out / folder.BEST}")
    else:
        print("Saved as:       nothing; that needs one learning agent with a save(path) method")
    print(f"Learning curve: {out / folder.CURVE}")

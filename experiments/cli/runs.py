"""The commands for one run or env: `rlcore run`, `resume`, `eval`, `play`, `export` and `check`."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path
from typing import Any, Literal

from rlcore._base.checks import UsageError, import_extra
from rlcore._base.escaping import printable
from rlcore.core.hook import flatten
from rlcore.data.validation import Count
from rlcore.envs import check_env
from rlcore.experiment import Experiment
from rlcore.experiments.cli.flags import MayTrust, Natural, Words, option
from rlcore.experiments.cli.recipe_flags import MakesAnEnv, TakesARecipe
from rlcore.experiments.recipes import keywords
from rlcore.experiments.recipes.envs import EnvMaker
from rlcore.experiments.runs import folder, playing
from rlcore.experiments.runs.config import RunConfig
from rlcore.experiments.runs.folder import StoredRun
from rlcore.experiments.runs.recipe import Recipe, reopened
from rlcore.experiments.runs.scoring import Scorer, show, unseen_seed
from rlcore.experiments.runs.training import PreparedRun
from rlcore.hooks import Profile, Progress, RecordVideo

_MASKS = {"optional": None, "required": True, "none": False}


class OpensARun(MayTrust):
    """A command that builds a stored run again."""

    folder: Path = option("DIR")
    """The run's folder."""
    recipe: str | None = option("FILE.py:NAME", None)
    """Say where the run's recipe is now, if its file has moved."""
    env: str | None = option("FILE.py:NAME", None)
    """Say where the run's env is now, if its file has moved."""
    wrapper: Words = option("FILE.py:NAME", ())
    """Say where the run's wrappers are now, if their files have moved."""

    def reopened(self) -> tuple[Recipe, RunConfig]:
        """Load the run's recipe and its config."""
        moved = {name: at for name in ("recipe", "env", "wrapper") if (at := getattr(self, name))}
        return reopened(self.folder, moved, self.trust)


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
        verb = "Resuming" if ready.is_resumed else "Training"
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


class RunCommand(TrainsARun, TakesARecipe):
    """`rlcore run`."""

    seed: Natural = 0
    """The seed that fixes the whole run."""
    out: Path | None = option("DIR", None)
    """The run's folder. A run that it holds is resumed. The default is runs/RECIPE-seedN, with
    -2, -3 and so on added if that is taken."""
    no_check: bool = False
    """Skip `check_agent`, which first tries a recipe's own network or learner on a copy."""

    def check(self, experiment: Experiment) -> None:
        from rlcore.learning import checking  # It imports torch, which `--help` does not need.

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
        shared = self.shared(self.seed)
        shared = folder.with_stored_defaults(out / folder.CONFIG, shared) if out else shared
        self.train(self.recipe, self.recipe.configure({}, shared), out)


class ResumeCommand(TrainsARun, OpensARun):
    """`rlcore resume`."""

    steps: Count | None = None
    """Extend the run to this many steps in all."""

    on_unknown_option = (
        " A resumed run keeps its settings, and only --steps can change. For other settings, start "
        "a new run with --init-from DIR."
    )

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
        print(f"Final agent:    {show(final)}")
    if best and best["step"] is not None:
        print(f"Kept agent:     {show(best)} (from step {best['step']:,})")
    if (out / folder.BEST).exists():
        print(f"Saved as:       {out / folder.BEST}")
    else:
        print("Saved as:       nothing; that needs one learning agent with a save(path) method")
    print(f"Learning curve: {out / folder.CURVE}")


class UsesAnAgent(OpensARun):
    """A command that loads one of a run's agents."""

    agent: Literal["best", "final"] | None = None
    """Take the agent from the best evaluation, which is the default, or the final one. A run
    that kept no best agent uses its final one."""

    def rebuilt(self) -> tuple[Scorer, Path, RunConfig]:
        """Build the run again, and return its scorer, the chosen agent's file and its config."""
        path = StoredRun(self.folder).agent_file(self.agent)
        recipe, config = self.reopened()
        return Scorer(recipe.build(config)), path, config


class EvalCommand(UsesAnAgent):
    """`rlcore eval`."""

    episodes: Count | None = None
    """How many episodes to play. The default is as many as in the run's test, or 1 for a video."""
    seed: Natural | None = None
    """The seed that fixes the episodes. By default they are those of the run's test."""
    video: str | None = option("FILE", None)
    """Record the episodes in this .mp4 or .gif file."""
    json: bool = False
    """Print the numbers as JSON."""

    def main(self) -> None:
        video = RecordVideo(self.video) if self.video else None
        scorer, path, config = self.rebuilt()
        scorer.load(path)
        episodes = self.episodes or (1 if video else config.test_episodes or 20)
        seed = unseen_seed(config.seed) if self.seed is None else self.seed
        result = scorer.score(episodes, seed, video)
        print(json.dumps(result) if self.json else f"{path}: {show(result)}")
        if video and not self.json:
            print(f"Video: {self.video}")


class PlayCommand(UsesAnAgent):
    """`rlcore play`."""

    player: str | None = option("NAME", None)
    """The player that you take. The default is the first."""
    games: Count = 1
    """How many games to play."""
    seed: Natural | None = None
    """The seed that fixes the deals and the agent's random choices."""
    sample: bool = False
    """Let the agent sample its moves as it does in training, and not take its best one."""

    def main(self) -> None:
        scorer, path, _ = self.rebuilt()
        player = playing.chosen_player(game := scorer.one_env(), self.player)
        playing.play(scorer.load(path), game, player, self.games, self.seed, not self.sample)


class ExportCommand(UsesAnAgent):
    """`rlcore export`."""

    folder: Path = option("DIR")
    """A folder that `rlcore run` or `rlcore fit` wrote, or an agent's file."""
    out: Path | None = option("FILE", None)
    """The file to write. The default is the agent's file, with the ending .onnx."""
    mask: Literal["optional", "required", "none"] = option("|".join(_MASKS), "optional")
    """Whether the model takes an action mask. An agent that trained with masks requires one."""

    def main(self) -> None:
        import_extra("onnx", "export")
        from rlcore.learning.export import export
        from rlcore.loading import load

        source = folder.fitted_policy(self.folder) or self.folder
        if source.is_file() and any([self.agent, self.recipe, self.env, self.wrapper]):
            flags = "--agent, --recipe, --env and --wrapper"
            raise UsageError(f"{flags} are for a run folder, and {source} is a file.")
        run = None if source.is_file() else StoredRun(source)
        path = run.agent_file(self.agent) if run else source
        out = self.out or path.with_suffix(".onnx")
        if out.resolve() == path.resolve() or (out.suffix != ".onnx" and out.is_file()):
            raise UsageError(f"That would overwrite {out}. Give --out a name that ends in .onnx.")
        # Where there is a recipe it builds the agent, since the agent's own code comes from there.
        has_recipe = run and not run.config.is_offline
        agent = self.rebuilt()[0].load(path) if has_recipe else load(path, trust=self.trust)
        export(agent, out, mask=_MASKS[self.mask])
        print(f"Exported {path} to {out}")


class CheckCommand(MakesAnEnv):
    """`rlcore check`."""

    env: str = option("ENV")
    """A Gymnasium id, or my_file.py:name for your own env, its class or its factory."""
    steps: Count = 300
    """How many steps to play."""
    seed: Natural = 0
    """The seed that fixes the play."""

    def main(self) -> None:
        maker = EnvMaker(self.env, self.wrapper, keywords.among(keywords.named(self.env_kwargs)))
        with maker.wrapped(maker.bare()) as env:
            check_env(env, self.steps, self.seed)
        print(f"{self.env} passed every check in {self.steps:,} steps.")

"""The commands that play an agent or an env: `rlcore eval`, `play`, `export` and `check`."""

import dataclasses
import json
from pathlib import Path
from typing import Literal

from rlcore._base.checks import UsageError, import_extra
from rlcore.data.validation import Count
from rlcore.envs import check_env
from rlcore.experiments.cli.flags import Natural, option
from rlcore.experiments.cli.options import MakesAnEnv, OpensARun
from rlcore.experiments.recipes import keywords
from rlcore.experiments.recipes.envs import EnvMaker
from rlcore.experiments.runs import playing
from rlcore.experiments.runs.folder import StoredRun, fitted_policy
from rlcore.experiments.runs.scoring import Scorer, show, unseen_seed
from rlcore.hooks import RecordVideo

_MASKS = {"optional": None, "required": True, "none": False}


@dataclasses.dataclass(kw_only=True)
class UsesAnAgent(OpensARun):
    """A command that loads one of a run's agents."""

    agent: Literal["best", "final"] | None = None
    """Take the agent from the best evaluation, which is the default, or the final one."""

    def scorer(self) -> tuple[Scorer, Path]:
        """Build the run again, and return its scorer with the chosen agent's file."""
        path = StoredRun(self.folder).agent_file(self.agent)
        recipe, config = self.reopened()
        return Scorer(recipe.build(config)), path


@dataclasses.dataclass(kw_only=True)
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
        config = StoredRun(self.folder).config
        video = RecordVideo(self.video) if self.video else None
        scorer, path = self.scorer()
        scorer.load(path)
        episodes = self.episodes or (1 if video else config.test_episodes or 20)
        seed = unseen_seed(config.seed) if self.seed is None else self.seed
        result = scorer.score(episodes, seed, video)
        print(json.dumps(result) if self.json else f"{path}: {show(result)}")
        if video and not self.json:
            print(f"Video: {self.video}")


@dataclasses.dataclass(kw_only=True)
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
        scorer, path = self.scorer()
        player = playing.chosen_player(game := scorer.one_env(), self.player)
        playing.play(scorer.load(path), game, player, self.games, self.seed, not self.sample)


@dataclasses.dataclass(kw_only=True)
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

        source = fitted_policy(self.folder) or self.folder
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
        agent = self.scorer()[0].load(path) if has_recipe else load(path, trust=self.trust)
        export(agent, out, mask=_MASKS[self.mask])
        print(f"Exported {path} to {out}")


@dataclasses.dataclass(kw_only=True)
class CheckCommand(MakesAnEnv):
    """`rlcore check`."""

    env: str = option("ENV")
    """A Gymnasium id, or my_file.py:name for your own env, its class or its factory."""
    steps: Count = 300
    """How many steps to play."""
    seed: Natural = 0
    """The seed that fixes the play."""

    def main(self) -> None:
        given = keywords.among(keywords.from_words(self.env_kwargs))
        maker = EnvMaker(self.env, self.wrapper, given)
        with maker.wrapped(maker.bare()) as env:
            check_env(env, self.steps, self.seed)
        print(f"{self.env} passed every check in {self.steps:,} steps.")

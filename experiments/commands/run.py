"""`rlcore run`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rlcore.experiments.flags import Parser, at_least

if TYPE_CHECKING:
    from rlcore.experiment import Experiment
    from rlcore.experiments.folder import RunConfig


def main(argv: Sequence[str]) -> int:
    parser = Parser("run", "RECIPE [options] [--SETTING VALUE ...]")
    add = parser.add_argument
    add("--seed", type=at_least(0), default=0, metavar="N", help="fixes the run (default: 0)")
    add("--out", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add_run_options(parser)
    recipe, given, options = parser.read_with_recipe(argv)

    from rlcore.experiments.folder import RunConfig, new_folder

    settings = recipe.complete(given)
    config = RunConfig(
        recipe.reference, settings, options.seed, options.threads, options.test_episodes
    )
    experiment = recipe.build(settings, config.seed, config.threads)
    name = f"{recipe.name}-seed{config.seed}"
    return train(
        experiment, config, Path(options.out).expanduser() if options.out else new_folder(name)
    )


def add_run_options(parser: Parser) -> None:
    """The options that a run and a sweep share."""
    parser.add_argument(
        "--threads", type=at_least(1), default=1, metavar="N", help="torch's threads (default: 1)"
    )
    parser.add_argument(
        "--test-episodes",
        type=at_least(0),
        default=20,
        metavar="N",
        help="unseen episodes that score the final and kept agents (default: 20)",
    )


def train(experiment: Experiment, config: RunConfig, out: Path) -> int:
    """Train with a progress display, and show the outcome."""
    from rlcore.experiments import folder, scoring, training
    from rlcore.hook import flatten
    from rlcore.hooks import Progress

    has_progress = any(isinstance(hook, Progress) for hook in flatten(experiment.hook))
    print(f"{config.name}, seed {config.seed}, in {out}", flush=True)
    try:
        summary = training.train(experiment, config, out, [] if has_progress else [Progress()])
    except KeyboardInterrupt:
        saved = f" The agent is in {out / folder.FINAL}." * (out / folder.FINAL).exists()
        print(f"Interrupted.{saved}", file=sys.stderr)
        return 130
    final, best = summary["final"], summary["best"]
    if final:
        print(f"Final agent:    {scoring.show(final)}")
    if best and best["step"] is not None:
        print(f"Kept agent:     {scoring.show(best)} (from step {best['step']:,})")
    if (out / folder.BEST).exists():
        print(f"Saved as:       {out / folder.BEST}")
    else:
        print("Saved as:       nothing; that needs one learning agent with a save(path) method")
    print(f"Learning curve: {out / folder.CURVE}")
    return 0

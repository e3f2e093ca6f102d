"""`rlcore resume`."""

import dataclasses
from collections.abc import Sequence

from rlcore._base.checks import UsageError
from rlcore.experiments.cli.commands.run import train
from rlcore.experiments.cli.flags import Parser


def main(argv: Sequence[str]) -> int:
    parser = Parser("resume", "DIR [options]")
    parser.stored_run()
    parser.count("--steps", 1, "raise the recipe's `steps` to this")
    parser.switch("inexact")
    options = parser.read(argv)

    from rlcore.experiments.runs.folder import SWEEP
    from rlcore.experiments.runs.recipe import reopened

    if (options.folder / SWEEP).exists():
        raise UsageError(f"{options.folder} is a sweep. To finish it, repeat its `rlcore sweep`.")
    moved = options.recipe, options.env, options.wrapper
    recipe, config = reopened(options.folder, *moved, trust=options.trust)
    settings = dict(config.settings)
    if options.steps is not None:
        budget = settings.get(recipe.setting("steps").name)
        if isinstance(budget, int | float) and options.steps < budget:
            raise UsageError(f"--steps can only raise the budget, which is {budget}.")
        settings["steps"] = options.steps
    config = dataclasses.replace(config, settings=settings)
    return train(recipe, config, options.folder, options)

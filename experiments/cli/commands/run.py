"""`rlcore run`."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlcore.experiments.cli.flags import Parser

if TYPE_CHECKING:
    from rlcore.experiments.runs.folder import RunConfig
    from rlcore.experiments.runs.recipe import Recipe


def main(argv: Sequence[str]) -> int:
    parser = Parser("run", "RECIPE [options] [--SETTING VALUE ...]")
    parser.count("--seed", 0, "fixes the run", 0)
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder (default: a new one in runs/)"
    )
    recipe, given, options = parser.read_with_recipe(argv, switches=("trust", "inexact"))

    from rlcore.experiments.runs.folder import CONFIG, RunConfig, stored_defaults

    out = Path(options.out).expanduser() if options.out else None
    defaults = stored_defaults(out / CONFIG, recipe.reference) if out else {}
    sizes = options.threads, options.test_episodes, options.checkpoint_every
    shared = RunConfig(
        recipe.reference, {}, options.seed, *sizes, track=options.track, defaults=defaults
    )
    config = recipe.configure(defaults | options.file.settings | given, shared)
    return train(recipe, config, out, options)


def train(recipe: Recipe, config: RunConfig, out: Path | None, options: Namespace) -> int:
    """Train with a progress display, and show the outcome."""
    from rlcore.core.hook import flatten
    from rlcore.experiments.runs import folder, training
    from rlcore.hooks import Progress

    if out is not None and folder.is_done(out, config):
        print(f"{out} is already finished.")
        _show(folder.read_summary(out), out)
        return 0
    ready = training.prepared(recipe, config, out)
    out = out or folder.new_folder(f"{recipe.name}-seed{config.seed}")
    has_progress = any(isinstance(hook, Progress) for hook in flatten(ready.experiment.hook))
    resumed = folder.earlier_run(out, config) and folder.has_checkpoints(out)
    verb = "Resuming" if resumed else "Training"
    print(f"{verb} {config.name}, seed {config.seed}, in {out}", flush=True)
    watchers = [] if has_progress else [Progress()]
    try:
        summary = training.train(
            ready, out, watchers, trust=bool(options.trust), exact=not options.inexact
        )
    except (KeyboardInterrupt, SystemExit):
        saved = f" The agent is in {out / folder.FINAL}." * (out / folder.FINAL).exists()
        onward = f" To go on: rlcore resume {shlex.quote(str(out))}" * folder.has_checkpoints(out)
        print(f"Interrupted.{saved}{onward}", file=sys.stderr)
        raise
    _show(summary, out)
    return 0


def _show(summary: dict[str, Any], out: Path) -> None:
    from rlcore.experiments.runs import folder, scoring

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

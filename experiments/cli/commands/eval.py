"""`rlcore eval`."""

import json
from collections.abc import Sequence

from rlcore.experiments.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser("eval", "DIR [options]")
    parser.stored_run()
    add = parser.add_argument
    add("--agent", choices=("best", "final"), default="best", help="which one (default: best)")
    parser.count("--episodes", 1, "(default: as the run's test; 1 to film)")
    parser.count("--seed", 0, "fixes them (default: as the run's test)")
    add("--video", metavar="FILE", help="film the episodes, as .mp4 or .gif")
    add("--json", action="store_true", help="print the numbers as JSON")
    options = parser.read(argv)

    from rlcore.experiments.runs import folder, recipe, scoring
    from rlcore.hooks import RecordVideo

    run = folder.StoredRun(options.folder)
    path = run.agent_file(options.agent)
    video = RecordVideo(options.video) if options.video else None
    moved = options.recipe, options.env, options.wrapper
    found, config = recipe.reopened(run.path, *moved, trust=options.trust)
    scorer = scoring.Scorer(found.build(config))
    scorer.load(path)
    episodes = options.episodes or (1 if video else config.test_episodes or 20)
    seed = scoring.unseen_seed(config.seed) if options.seed is None else options.seed
    result = scorer.score(episodes, seed, video)
    print(json.dumps(result) if options.json else f"{path}: {scoring.show(result)}")
    if video and not options.json:
        print(f"Video: {options.video}")

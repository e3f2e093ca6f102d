"""`rlcore play`."""

from collections.abc import Sequence

from rlcore.experiments.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser("play", "DIR [options]")
    parser.stored_run()
    add = parser.add_argument
    add("--agent", choices=("best", "final"), default="best", help="which one (default: best)")
    add("--player", metavar="NAME", help="the one that you play (default: the first)")
    parser.count("--games", 1, "(default: 1)")
    parser.count("--seed", 0, "fixes the deals and the agent's draws")
    add("--sample", action="store_true", help="let the agent sample its moves, as in training")
    options = parser.read(argv)

    from rlcore.experiments.runs import folder, playing, recipe, scoring

    run = folder.StoredRun(options.folder)
    path = run.agent_file(options.agent)
    moved = options.recipe, options.env, options.wrapper
    found, config = recipe.reopened(run.path, *moved, trust=options.trust)
    scorer = scoring.Scorer(found.build(config))
    game = scorer.one_env()
    player = playing.chosen_player(game, options.player)
    agent = scorer.load(path)
    playing.play(agent, game, player, options.games or 1, options.seed, not options.sample)

"""`rlcore export`."""

from collections.abc import Sequence
from pathlib import Path

from rlcore._base.checks import UsageError, import_extra
from rlcore.experiments.cli.flags import Parser

_MASKS = {"optional": None, "required": True, "none": False}


def main(argv: Sequence[str]) -> None:
    parser = Parser("export", "DIR [options]")
    parser.stored_run("a folder of `run` or `fit`, or an agent's file")
    add = parser.add_argument
    add("--agent", choices=("best", "final"), help="which of a run's agents (default: best)")
    add("--out", type=Path, metavar="FILE", help="(default: the agent's file, ending in .onnx)")
    add(
        "--mask",
        choices=_MASKS,
        default="optional",
        help="the mask input (default: optional, if it can be)",
    )
    options = parser.read(argv)

    import_extra("onnx", "export")
    from rlcore.experiments.runs import folder, recipe, scoring
    from rlcore.learning.export import export
    from rlcore.loading import load

    source = folder.fitted_policy(options.folder) or options.folder
    moved = options.recipe, options.env, options.wrapper
    if source.is_file() and (options.agent or any(moved)):
        flags = "--agent, --recipe, --env and --wrapper"
        raise UsageError(f"{flags} are for a run folder, and {source} is a file.")
    run = None if source.is_file() else folder.StoredRun(source)
    path = run.agent_file(options.agent) if run else source
    out: Path = options.out or path.with_suffix(".onnx")
    if out.resolve() == path.resolve() or (out.suffix != ".onnx" and out.is_file()):
        raise UsageError(f"That would overwrite {out}. Give --out a name that ends in .onnx.")
    if run and not run.config.is_offline:
        # The recipe builds the agent, since that is where its own code comes from.
        found, config = recipe.reopened(run.path, *moved, trust=options.trust)
        agent = scoring.Scorer(found.build(config)).load(path)
    else:
        agent = load(path, trust=options.trust)
    export(agent, out, mask=_MASKS[options.mask])
    print(f"Exported {path} to {out}")

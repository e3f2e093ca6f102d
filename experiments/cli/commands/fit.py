"""`rlcore fit`."""

from collections.abc import Sequence
from pathlib import Path

from rlcore._base.checks import UsageError
from rlcore._persist.trust import trusting
from rlcore.experiments.cli.flags import Parser
from rlcore.experiments.runs.offline_job import Job, override, perform


def main(argv: Sequence[str]) -> None:
    parser = Parser("fit", "CONFIG [KEY=VALUE ...]")
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a JSON5 file, such as model_config.json5")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="such as train.seed=1")
    parser.count("--threads", 1, "torch's threads", 1)
    parser.switch("trust")
    if dotted := [word for word in argv if word.startswith("--") and "." in word.split("=")[0]]:
        raise UsageError(f"Write a config key with no dashes: {dotted[0][2:].split('=')[0]}=VALUE.")
    options = parser.read(argv)
    overrides = dict(map(override, options.overrides))
    with trusting(options.trust):
        perform(Job(Path(options.config).expanduser(), overrides), options.threads)

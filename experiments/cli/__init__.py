"""The `rlcore` command. A command's module is imported only when it is asked for."""

import os
import pkgutil
import sys
from collections.abc import Sequence

import rlcore
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.escaping import printable_lines
from rlcore.experiments.runs import mistakes

COMMANDS = {
    "list": ("listing", "Show the built-in recipes."),
    "run": ("runs", "Train an agent with a recipe, and keep the results in a run folder."),
    "resume": ("runs", "Go on with a run that was stopped, or extend a finished one."),
    "eval": ("runs", "Score a run's saved agent, or record a video of it."),
    "play": ("runs", "Play against a run's saved agent, in the terminal."),
    "plot": ("results", "Draw the learning curves of runs."),
    "check": ("runs", "Play an env, and report anything that would spoil training."),
    "sweep": ("sweeps", "Run a recipe or an offline config with many seeds and settings."),
    "tune": ("sweeps", "Search for a recipe's best settings, and end poor trials early."),
    "report": ("results", "Compare runs, in tables and on an HTML page."),
    "data": ("offline", "Describe and draw a log or a benchmark dataset."),
    "fit": ("offline", "Train offline from a config file, and give a verdict on the policy."),
    "assess": ("offline", "Say which fitted policy to try, or why the log can't tell."),
    "export": ("runs", "Write a run's agent as an ONNX file, for deployment."),
}
"""Each command's module and purpose. The class of `rlcore run` is `RunCommand`, and so on."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # Not every terminal has every character.
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        raise
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_has_gone():
            return 141
        message = mistakes.explain(error)
        if message is None or os.environ.get("RLCORE_TRACEBACK", "0") not in ("", "0"):
            raise
        print(f"rlcore: {printable_lines(message)}", file=sys.stderr)
        return 2


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("usage: rlcore COMMAND ...\n")
        for name, (_, purpose) in COMMANDS.items():
            print(f"  {name:<8}{purpose}")
        print("\n`rlcore COMMAND --help` shows a command's options.")
        print("To begin, try `rlcore run dqn-cartpole`.")
        return 0
    if argv[0] == "--version":
        print(f"rlcore {rlcore.__version__}")
        return 0
    if argv[0] not in COMMANDS:
        hint = suggestion(argv[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {argv[0]!r}.{hint}")
    command = pkgutil.resolve_name(f"{__name__}.{COMMANDS[argv[0]][0]}:{argv[0].title()}Command")
    return command.read(argv[0], argv[1:]).main() or 0


def _reader_has_gone() -> bool:
    """Say whether the broken pipe is our own output, as in `rlcore list | head -1`."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False

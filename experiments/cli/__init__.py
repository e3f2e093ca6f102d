"""The `rlcore` command. A command's module is imported only when it is asked for."""

import importlib
import os
import sys
from collections.abc import Sequence

import rlcore
from rlcore._base.checks import UsageError, suggestion
from rlcore._base.escaping import printable_lines
from rlcore.experiments.runs import mistakes

COMMANDS = {
    "list": "Show the built-in recipes.",
    "run": "Train with a recipe, into a run folder.",
    "resume": "Go on with a run that was stopped, or extend a finished one.",
    "eval": "Play a run's saved agent, optionally to a video.",
    "play": "Play against a run's saved agent, in the terminal.",
    "plot": "Draw the learning curves of runs.",
    "check": "Play an env and report what would spoil training.",
    "sweep": "Run a recipe or an offline config over seeds and settings, here or on Ray.",
    "report": "Compare runs, in a table and an HTML page.",
    "data": "Describe and draw a log or a benchmark dataset.",
    "fit": "Train offline from a config file, and give a verdict on the policy.",
    "assess": "Say which fitted policy to try on the plant, or why the log can't tell.",
    "export": "Write a run's agent as an ONNX file, for deployment.",
}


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
        for name, purpose in COMMANDS.items():
            print(f"  {name:<8}{purpose}")
        print("\n`rlcore COMMAND --help` shows a command's options. Try: rlcore run dqn-cartpole")
        return 0
    if argv[0] == "--version":
        print(f"rlcore {rlcore.__version__}")
        return 0
    if argv[0] not in COMMANDS:
        hint = suggestion(argv[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {argv[0]!r}.{hint}")
    command = importlib.import_module(f"rlcore.experiments.cli.commands.{argv[0]}")
    return command.main(argv[1:]) or 0


def _reader_has_gone() -> bool:
    """Whether the broken pipe is our own output, as in `rlcore list | head -1`."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False

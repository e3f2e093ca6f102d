"""Telling a user's mistake from a bug in rlcore, and describing it in one message."""

import traceback
from pathlib import Path

from rlcore._base import sources
from rlcore._base.checks import MistakeError


def explain(error: BaseException) -> str | None:
    """Return the message for a user's mistake, or None for an error that needs its traceback."""
    place = _place(error)
    if isinstance(error, MistakeError):
        text = str(error)
    elif isinstance(error, OSError):
        text = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    elif place is None:
        return None
    else:
        detail = error.msg if isinstance(error, SyntaxError) else str(error)
        text = f"{type(error).__name__}: {detail}".removesuffix(": ")
        text += "\nSet RLCORE_TRACEBACK=1 to see the traceback."
    return text if place is None else f"{place}: {text}"


def describe(error: BaseException) -> str:
    """Describe any error in one line, for a run's summary."""
    text = explain(error) or f"{type(error).__name__}: {error}"
    return " ".join(text.split("\nSet RLCORE_TRACEBACK")[0].split())


def _place(error: BaseException | None) -> str | None:
    """Find the innermost line of the traceback that is in code which the user has named."""
    if error is None:
        return None
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if sources.is_users(str(frame.f_globals.get("__name__")), Path(frame.f_code.co_filename))
    ]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno or 1))
    for name, line in reversed(lines):
        if (path := Path(name).resolve()).is_file():
            shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            return f"{shown}, line {line}"
    return _place(error.__cause__)

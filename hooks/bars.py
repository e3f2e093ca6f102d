"""The progress bars of `Progress`, for a terminal and for a notebook's cell."""

from __future__ import annotations

import html
import importlib
import sys
from typing import TYPE_CHECKING, Protocol, TextIO

if TYPE_CHECKING:
    from rich.console import Console


class Bar(Protocol):
    """A line that is drawn over and over."""

    def show(self, share: float | None, text: str) -> None: ...

    def stop(self) -> None: ...


def bar_for(file: TextIO | None) -> Bar | None:
    """A bar for `file`, or for standard output, if one can be drawn there."""
    # If the user has redirected the output, it is no longer of ipykernel's class.
    if file in (None, sys.stdout) and type(sys.stdout).__module__.startswith("ipykernel."):
        return _InNotebook()
    if (file := file or sys.stdout).isatty():
        from rich.console import Console

        if (console := Console(file=file)).is_interactive:
            return _OnTerminal(console)
    return None


class _OnTerminal:
    def __init__(self, console: Console) -> None:
        from rich.live import Live

        self._live = Live(console=console, auto_refresh=False)
        self._live.start()

    def show(self, share: float | None, text: str) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row, room = Table.grid(padding=(0, 1)), self._live.console.width - len(text) - 1
        bar = [] if share is None or room < 5 else [ProgressBar(1, share, width=min(room, 30))]
        row.add_row(*bar, Text(text))
        self._live.update(row, refresh=True)

    def stop(self) -> None:
        self._live.stop()


class _InNotebook:
    """Plain HTML, which needs no widgets and stays in the saved notebook."""

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, share: float | None, text: str) -> None:
        bar = "" if share is None else f'<progress value="{share:.3f}" max="1"></progress> '
        line = f'<span style="font-family: monospace; white-space: pre">{html.escape(text)}</span>'
        self._output.update({"text/plain": text, "text/html": bar + line}, raw=True)

    def stop(self) -> None:
        pass

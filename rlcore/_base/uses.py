"""What a function uses while it is recorded, noted where any layer can reach it without torch."""

from contextvars import ContextVar

Uses = set[tuple[int, str]]
"""The changing attributes that a function has used, each with the id of its owner."""
uses: ContextVar[Uses | None] = ContextVar("uses", default=None)
"""It is a set while a function is being recorded."""
THE_RUN = 0, "current_run"
"""The entry for a function that has asked for the run, which changes at every step."""

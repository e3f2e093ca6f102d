"""Forwards to `rlcore.learning.export`."""

from rlcore.learning.export import export as export

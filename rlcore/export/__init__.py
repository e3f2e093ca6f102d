"""Forwards to `rlcore.learning.export`."""

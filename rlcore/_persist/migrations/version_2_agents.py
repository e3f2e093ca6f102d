"""From version 2, for agents, learners and their settings."""

from rlcore._persist.migrations.table import Migration

MIGRATION = Migration()

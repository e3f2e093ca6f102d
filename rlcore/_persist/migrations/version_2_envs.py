"""From version 2, for envs and wrappers."""

from rlcore._persist.migrations.table import Migration

MIGRATION = Migration()

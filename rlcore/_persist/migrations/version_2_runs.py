"""From version 2, for hooks, stop conditions and the adapters of other libraries' envs."""

from rlcore._persist.migrations.table import Migration

MIGRATION = Migration()

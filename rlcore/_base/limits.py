"""The largest size that rlcore accepts for each kind of input, as in docs/limits.md."""

from rlcore._base.checks import UsageError

LANES = 65_536
WORKERS = 1_024
LAYER_SIZE = 65_536
LAYERS = 1_024
BATCH_SIZE = 1 << 24
SPACE_SIZE = 1 << 26
WEIGHTS = 1 << 28
MEMBERS = 1_024
LOOK_AHEAD = 100_000
REPEATS = 1_000_000
SEEDS = 10_000
TRIALS = 100_000
NESTING = 100
LINE_BYTES = 16 << 20
HEADER_BYTES = 32 << 20
COLUMNS = 100_000
CONFIG_BYTES = 1 << 20
CONFIG_NESTING = 20
EXPANSION = 2_000
CHOICES = 1_000_000
HISTORY = 1_000
LABELS = 100
ROLLOUTS = 1_000_000
CHANCE_TURNS = 100_000
TREE_POSITIONS = 2_000_000
TREE_DEPTH = 10_000
SEARCH_TREE = 10**10
SEARCH_DEPTH = 200


class LimitError(UsageError):
    """Input that is past a limit."""


def within(name: str, value: int, limit: int) -> int:
    """Return `value`, or raise `LimitError` if it is above `limit`."""
    if value > limit:
        shown = f"{value:,}" if value < 10**30 else "far larger"
        raise LimitError(f"{name} is {shown}, and the limit is {limit:,}. Use less.")
    return value

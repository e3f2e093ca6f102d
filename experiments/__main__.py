"""`python -m rlcore.experiments` is the `rlcore` command."""

import sys

from rlcore.experiments.cli import main

if __name__ == "__main__":
    sys.exit(main())

"""A program that removes a trial's scratch folder once its Ray worker has ended or died."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock

if __name__ == "__main__":
    if hasattr(os, "fork") and os.fork():  # Ray kills a worker's own children with it.
        os._exit(0)
    sys.stdin.read()
    lock = Path(sys.argv[1], ".lock")
    # The trial outlives its worker by a moment, and writes until it lets go of its folder.
    with FileLock(lock) if lock.exists() else contextlib.nullcontext():
        shutil.rmtree(lock.parents[1], ignore_errors=True)

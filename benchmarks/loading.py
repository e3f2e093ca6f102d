"""How long loading takes, and how much memory: python benchmarks/loading.py [ROWS ...]

The log has a time stamp, an episode, four states, two actions and a reward. Each load runs in a
process of its own, so that its peak memory is its own.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import polars as pl

STATE, ACTION = ["s0", "s1", "s2", "s3"], ["a0", "a1"]
FILES = {
    "CSV": "log.csv",
    "CSV, semicolons and decimal commas": "commas.csv",
    "Parquet": "log.parquet",
    "D4RL": "log.h5",
}


def write(folder, rows):
    rng, index = np.random.default_rng(0), np.arange(rows)
    frame = pl.DataFrame(
        {"time": np.datetime64("2025-01-01", "ms") + 1000 * index, "episode": index // 1000}
        | {name: rng.normal(size=rows).round(4) for name in [*STATE, *ACTION, "reward"]}
    )
    stamps = {"datetime_format": "%Y-%m-%d %H:%M:%S"}
    frame.write_csv(folder / "log.csv", **stamps)
    frame.write_csv(folder / "commas.csv", separator=";", decimal_comma=True, **stamps)
    frame.write_parquet(folder / "log.parquet")
    with h5py.File(folder / "log.h5", "w") as file:
        for key, names in {"observations": STATE, "actions": ACTION, "rewards": "reward"}.items():
            file[key] = frame[names].to_numpy().astype(np.float32)
        file["terminals"], file["timeouts"] = index < 0, index % 1000 == 999


def load(path):
    from rlcore.offline import AppDataLoader, D4rlDataLoader

    loader = AppDataLoader(path, STATE, ACTION, "reward", episode="episode", time="time")
    start, cpu = time.perf_counter(), time.process_time()
    data = (D4rlDataLoader(path) if path.suffix == ".h5" else loader).load()
    data.sample(256)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seconds = time.perf_counter() - start, time.process_time() - cpu
    return seconds, peak, len(data) + sum(data.dropped.values())


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    print("| Format | Rows | File | Time | CPU time | Peak memory |\n|---|--:|--:|--:|--:|--:|")
    for rows in [int(float(word)) for word in sys.argv[1:]] or [10**6, 10**7]:
        with tempfile.TemporaryDirectory() as scratch:
            apart(write, Path(scratch), rows)
            for label, name in FILES.items():
                seconds, peak, accounted = apart(load, path := Path(scratch, name))
                assert accounted == rows
                size = f"{path.stat().st_size / 1e6:,.0f} MB"
                times = " | ".join(f"{part:.1f} s" for part in seconds)
                print(f"| {label} | {rows:,} | {size} | {times} | {peak / 1e9:.1f} GB |")


if __name__ == "__main__":
    main()

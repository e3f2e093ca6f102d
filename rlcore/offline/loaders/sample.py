"""A made-up plant log, to try things on."""

import datetime
from pathlib import Path

import numpy as np

from rlcore._base import checks, files
from rlcore._base.files import PathLike

_HEADER = "Time,Batch,Temperature,Ambient,Set point,Heater,Reward"


def write_sample_log(path: PathLike, batches: int = 40, rows: int = 60, seed: int = 0) -> Path:
    """Write the CSV log of a simulated heated tank under a mediocre controller; return its path.

    The columns are Time, Batch, Temperature, Ambient, Set point, Heater (0 to 100) and Reward,
    which is minus the next temperature's distance from the set point. As in a real log, a few
    readings are missing, and so are a few rows.
    """
    target = files.as_path("The log's path", path)
    rng, lines = np.random.default_rng(seed), [_HEADER]
    for batch in range(checks.count("batches", batches)):
        start = datetime.datetime(2025, 3, 3, 8) + datetime.timedelta(days=batch)
        ambient, goal, gain = rng.uniform([15, 35, 1], [25, 55, 6]).round(1).tolist()
        temperature = ambient + rng.uniform(0, 30)
        for minute in range(checks.count("rows", rows)):
            heater = float(np.clip(20 + gain * (goal - temperature) + rng.normal(0, 15), 0, 100))
            after = temperature + 0.06 * heater - 0.1 * (temperature - ambient) + rng.normal(0, 0.1)
            reading = f"{temperature:.2f}" if rng.random() > 0.002 else ""
            if rng.random() > 0.002:
                time = start + datetime.timedelta(minutes=minute)
                lines.append(
                    f"{time},{batch + 1},{reading},{ambient},{goal},{heater:.1f},"
                    f"{-abs(after - goal):.2f}"
                )
            temperature = after
    with files.replacing(target) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return target

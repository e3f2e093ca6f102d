"""Verdicts on simulated plants: python -m benchmarks.plants [tuning | reporting | PLANT ...]

It prints a row for each policy, and then the figures of docs/offline-reference.md.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import rlcore
from benchmarks.plants import reporting, tuning
from benchmarks.plants.plant import GAMMA, SwitchedPlant
from rlcore import StopAfterNSteps, fit, offline

HALVES = {"tuning": tuning.PLANTS, "reporting": reporting.PLANTS}
PLANTS = tuning.PLANTS | reporting.PLANTS
SOUND = -0.1
"""A policy is sound if its true gain over the log is at least this."""


def usual_algorithm(plant, seed):
    """Each seed trains one algorithm, in turn."""
    names = ("CQL", "BC", "CQL") if isinstance(plant, SwitchedPlant) else ("TD3BC", "IQL", "MOPO")
    return names[seed % len(names)]


def trained(algorithm, data, updates, path):
    """An algorithm with its default settings, fitted once and then kept at `path`."""
    if not path.exists():
        agent = getattr(offline, algorithm)(data, seed=0)
        fit(agent, data, StopAfterNSteps(updates), seed=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        agent.save(path)
    return rlcore.load(path)


def judge(name, seed, args):
    """A row for each policy on one log."""
    plant = PLANTS[name]
    data, starts = plant.log(seed)
    policies = plant.controllers()
    for algorithm in args.algorithms or [usual_algorithm(plant, seed)]:
        path = args.cache / f"{name}-{seed}-{algorithm}-{args.updates}.safetensors"
        policies[algorithm] = trained(algorithm, data, args.updates, path)
    began = time.process_time()
    verdict = offline.assess(policies, data, GAMMA, seed=seed)
    print(f"\n{name}, seed {seed}: assess took {time.process_time() - began:.1f} CPU seconds")
    logged, _ = plant.logged_outcome(starts)
    for key, policy in policies.items():
        truth, trips = plant.true_outcome(policy, data, starts)
        row = {"plant": name, "seed": seed, "policy": key, "truth": truth, "trips": trips}
        row |= {"gain": (truth - logged) / abs(logged), "is_best": key == verdict.best}
        yield row | vars(verdict[key])


def is_endorsed(row):
    return row["trusted"] and row["low"] > row["behaviour_value"]


def holds(row):
    return row["low"] <= row["truth"] <= row["high"]


def show(row):
    truth = f"{row['truth']:7.1f} {row['gain']:+5.0%} {row['trips']:4.0%}"
    said = f"{row['value']:7.1f} ({row['low']:.1f} to {row['high']:.1f})"
    said += " best" if row["is_best"] else " better" * is_endorsed(row)
    said += " MISSED" * (row["trusted"] and not holds(row))
    said += "".join(f" [{reason[:36]}]" for reason in row["reasons"])
    print(f"{row['policy']:17} {truth} {said}", flush=True)


def figures(title, rows):
    """One line of the table."""
    trusted = [row for row in rows if row["trusted"]]
    endorsed = [row for row in rows if is_endorsed(row)]
    sound = [row for row in rows if row["gain"] >= SOUND]
    errors = [abs(row["value"] / row["truth"] - 1) for row in trusted] or [np.nan]
    widths = [(row["high"] - row["low"]) / 2 / abs(row["truth"]) for row in trusted] or [np.nan]
    cells = [
        f"{sum(row['gain'] < 0 for row in endorsed)} of {len(endorsed)}",
        f"{sum(map(holds, trusted))} of {len(trusted)}",
        f"{sum(row['trusted'] for row in sound)} of {len(sound)}",
        f"{np.median(errors):.1%}",
        f"{np.median(widths):.0%}",
        ", ".join(f"{row['gain']:+.0%}" for row in rows if row["is_best"]) * (title in PLANTS),
    ]
    print(f"| {title} | {' | '.join(cells)} |")


def table(rows):
    """A line for each plant, and the sums over those whose log holds its causes or its dither."""
    print(
        "\n| Plant | Endorsed but worse | Trusted intervals that hold | Sound and trusted "
        "| Median error | Median half-width | True gain of best |"
    )
    for name in dict.fromkeys(row["plant"] for row in rows):
        figures(name, [row for row in rows if row["plant"] == name])
    for half, plants in HALVES.items():
        fair = {name: p for name, p in plants.items() if p.records or not p.hides_a_cause}
        if own := [row for row in rows if row["plant"] in fair]:
            figures(half, own)
        if switched := [row for row in own if isinstance(fair[row["plant"]], SwitchedPlant)]:
            figures(f"{half}, discrete", switched)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("plants", nargs="*", help=f"any of {', '.join([*HALVES, *PLANTS])}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--algorithms", nargs="+", help="to train on every log, such as BC or CQL")
    parser.add_argument("--updates", type=int, default=1_000, help="for each algorithm")
    parser.add_argument("--cache", type=Path, default=Path(".build/plants"), help="for the agents")
    args = parser.parse_args()
    names = [name for word in args.plants or HALVES for name in HALVES.get(word, [word])]
    if unknown := set(names) - set(PLANTS):
        parser.error(f"no such plant: {', '.join(unknown)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*outside the logged range")
    print("Each row has a policy; its true value, gain over the log and trips; and the verdict.")
    rows = []
    for name in names:
        for seed in args.seeds:
            for row in judge(name, seed, args):
                rows.append(row)
                show(row)
    (args.cache / "rows.json").write_text(json.dumps(rows))
    table(rows)


if __name__ == "__main__":
    main()

"""Time rlcore against its peers: make bench ARGS="[JOB ...] [--repeats N]"."""

import argparse
import dataclasses
import json
import tempfile

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.speed.race import OPTIONS, ROOT, race
from benchmarks.speed.work import STEPS, TURNS
from rlcore.learning.products import has_bf16

JOBS = {
    "loop": ("A step of `run`", ["rlcore", "gymnasium"]),
    "act": ("DQN acts and stores", ["rlcore", "sb3", "tianshou"]),
    "evaluate": ("An evaluation step", ["rlcore", "sb3", "tianshou"]),
    "ppo": ("PPO on 8 lanes", ["rlcore", "compiled", "users", "sb3", "sbx"]),
    "ppo_arrays": ("PPO on 8 array lanes", ["compiled", "rejax"]),
    "wide": ("PPO on 256 lanes", ["rlcore", "compiled", "sb3", "sbx"]),
    "wide_arrays": ("PPO on 256 array lanes", ["compiled", "rejax"]),
    "dqn": ("DQN on CartPole", ["rlcore", "compiled", "sb3", "sbx"]),
    "sac": ("SAC on Pendulum", ["rlcore", "compiled", "bf16", "sb3", "sbx", "rejax"]),
    "atari": ("PPO on Pong", ["rlcore", "sb3"]),
    "td3bc": ("A TD3+BC update", ["rlcore", "compiled", "d3rlpy"]),
    "iql": ("An IQL update", ["rlcore", "compiled", "d3rlpy"]),
}
OURS = {"rlcore": "rlcore", "compiled": "rlcore, compiled"}
VARIANTS = {"bf16": '`precision="bf16"`', "users": "a user's `nn.Sequential`"}
PEERS = {
    "gymnasium": "A hand-written loop",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "rejax",
    "tianshou": "Tianshou",
    "d3rlpy": "d3rlpy",
    "baseline": "The baseline",
}


def steady(runs):
    return np.array([run["seconds"][1:] for run in runs]).ravel()


def speedup(ours, theirs):
    return steady(theirs).sum() / steady(ours).sum()


def ratio(ours, theirs):
    """How many times faster over all steady turns, and the 10th to 90th percentile by turn."""
    low, high = np.percentile(steady(theirs) / steady(ours), [10, 90])
    return f"{speedup(ours, theirs):.2f}× ({low:.2f} to {high:.2f})"


def whole_command(name, runs):
    first, *later = seconds = [sum(run["seconds"]) for run in runs]
    if name not in OPTIONS:
        return f"{np.mean(seconds):.1f}"
    # Only the first repeat finds the compiler's cache empty.
    return f"{first:.1f} cold" + (f", {np.mean(later):.1f} cached" if later else "")


def tables(results):
    ratios = ["| Job | Against | Default | `compile=True` |", "|---|---|---|---|"]
    details = [
        "| Job | Library | µs a step | Whole command, s | Peak MB | Scores |",
        "|---" * 6 + "|",
    ]
    for job, (title, _) in JOBS.items():
        for name, runs in (by_name := results.get(job, {})).items():
            if name in PEERS:
                cells = [ratio(by_name[ours], runs) if ours in by_name else "" for ours in OURS]
                ratios.append(f"| {' | '.join([title, PEERS[name], *cells])} |")
            if name in VARIANTS:
                faster = ratio(runs, by_name["compiled"])
                ratios.append(f"| {title}, {VARIANTS[name]} | The same without | | {faster} |")
            cells = [
                title,
                (OURS | VARIANTS | PEERS)[name],
                f"{steady(runs).mean() / (STEPS[job] / TURNS) * 1e6:,.1f}",
                whole_command(name, runs),
                f"{max(run['megabytes'] for run in runs):.0f}",
                ", ".join(f"{run['score']:.0f}".replace("-", "−") for run in runs),
            ]
            details.append(f"| {' | '.join(cells)} |")
    return "\n".join([*ratios, "", *details, ""])


def draw(results, path):
    """A bar for each job that learns and each peer, by default and compiled."""
    rows = [
        (f"{title}, against {PEERS[peer]}", by_name, by_name[peer])
        for job, (title, _) in JOBS.items()
        for peer in ("sb3", "sbx", "rejax", "d3rlpy")
        if job not in ("act", "evaluate") and peer in (by_name := results.get(job, {}))
    ]
    figure = Figure(figsize=(8, 1 + 0.4 * len(rows)), layout="constrained")
    axes, behind = figure.subplots(), {"color": "white", "pad": 0.5}
    for name, label, shift in ("rlcore", "Default", -0.2), ("compiled", "compile=True", 0.2):
        places = [place for place, (_, by_name, _) in enumerate(rows) if name in by_name]
        ratios = [speedup(rows[place][1][name], rows[place][2]) for place in places]
        bars = axes.barh(np.add(places, shift), ratios, 0.38, label=label)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8, bbox=behind)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    axes.set_xlabel("How many times faster rlcore is on one core")
    axes.margins(0.1, 0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs, each with its own seed")
    parser.add_argument("--turns", type=int, default=TURNS, help="fewer cut each job short")
    parser.add_argument("--baseline", help="another checkout of rlcore, to race with the default")
    parser.add_argument("--chart", action="store_true", help="only draw docs/speed.png")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    saved = ROOT / ".build" / "speed.json"  # Jobs that are not run keep their earlier results.
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if args.chart:
        return draw(results, ROOT / "docs" / "speed.png")
    for job in args.jobs or JOBS:
        results[job] = {}
        names = [name for name in JOBS[job][1] if name != "bf16" or has_bf16(torch.device("cpu"))]
        names += ["baseline"] if args.baseline and "rlcore" in names else []
        with tempfile.TemporaryDirectory() as compiler_cache:
            for seed in range(args.repeats):
                print(f"{job}: run {seed + 1} of {args.repeats}", flush=True)
                found = race(job, names, seed, compiler_cache, args.turns, args.baseline)
                for name, result in found.items():
                    results[job].setdefault(name, []).append(dataclasses.asdict(result))
                saved.write_text(json.dumps(results))
                saved.with_suffix(".md").write_text(tables(results))
    print(f"\n{tables(results)}\nThese tables are in {saved.with_suffix('.md').relative_to(ROOT)}.")


if __name__ == "__main__":
    main()

"""Where a job's time goes, by sampling: python -m benchmarks.speed.breakdown JOB [--compile]."""

import argparse
import collections
import signal
import time

import torch

from benchmarks.speed.with_rlcore import JOBS
from benchmarks.speed.work import TURNS

STEPS = {"loop": 200_000, "act": 60_000, "sac": 1_000, "td3bc": 1_000, "iql": 1_000}
STEPS |= {"ppo": 51_200, "ppo_arrays": 51_200, "wide": 327_680, "wide_arrays": 327_680}
STEPS |= {"dqn": 20_480}
# A sample belongs to the innermost of these functions that is on the stack.
PARTS = {
    "TimeLimit.step": "Gymnasium",
    "TimeLimit.reset": "Gymnasium",
    "PPOLearner.update": "The first pass, and advantages",
    "PPOLearner.train_on": "Minibatches",
    "Learner.outputs": "The network, acting",
    "Agent.plan": "Reading the state, and exploring",
    "Agent.pre_act": "Building the transition",
    "Agent.post_act": "Building the transition",
    "Trajectory.push": "Storing it",
    "Rollout.push": "Storing it",
    "UniformSampler.sample": "Sampling and preparing a batch",
    "Learner.prepare": "Sampling and preparing a batch",
    "AbstractLearner.learn": "The rest of an update",
    "Watch.is_current": "Checking that the record still holds",
    "Program.__call__": "Passing its arguments",
    "GradientStep._descend": "The loss and its gradient",
    "_replayed": "The loss and its gradient",
    "GradientStep.__call__": "Adam, and the check for NaN",
    "Target.follow": "Moving the targets",
}


class Sampler:
    """Samples every turn but the first few."""

    def __init__(self):
        self.seconds, self.turns = collections.Counter(), 0
        signal.signal(signal.SIGALRM, self.sample)

    def sample(self, _, frame):
        while frame is not None and frame.f_code.co_qualname not in PARTS:
            frame = frame.f_back
        part = "The loop" if frame is None else PARTS[frame.f_code.co_qualname]
        # A signal waits for a long C call, so a sample stands for all the time since the last.
        self.seconds[part] += (now := time.process_time()) - self.last
        self.last = now

    def turn(self):
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.turns += 1
        self.last = time.process_time()
        if TURNS // 5 <= self.turns < TURNS:
            signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-3)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=STEPS)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sampler = Sampler()
    JOBS[args.job](STEPS[args.job], 0, sampler.turn, **{"compile": True} if args.compile else {})
    total = sampler.seconds.total()
    for part, seconds in sampler.seconds.most_common():
        print(f"{seconds / total:4.0%}  {part}")
    print(f"{total / STEPS[args.job] * 5 / 4 * 1e6:.1f} microseconds a step")


if __name__ == "__main__":
    main()

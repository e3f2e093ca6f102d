"""The loop that one would write by hand, with the same records and limits as `run` is given."""

import time

import gymnasium
import numpy as np

from benchmarks.speed.work import TURNS, serve


def loop(steps, seed, turn):
    env, deadline, every = gymnasium.make("CartPole-v1"), time.monotonic() + 1e6, steps // TURNS
    env.reset(seed=seed)
    step, total, returns = 0, 0.0, []
    while step < steps and time.monotonic() < deadline:
        _, reward, terminated, truncated, _ = env.step(0)
        step, total = step + 1, total + reward
        if step % every == 0:
            turn()
        if terminated or truncated:
            returns.append(total)
            total = 0.0
            env.reset()
    return lambda: np.mean(returns)


if __name__ == "__main__":
    serve({"loop": loop})

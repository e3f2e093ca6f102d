"""TQC, CrossQ and warm starts, scored on unseen episodes: python -m benchmarks.research [JOB]."""

import functools
import time

import gymnasium
import numpy as np

from benchmarks.jobs import UNSEEN, experiment_of, main
from rlcore import Dataset, StopAfterNSteps, evaluate, fit, run
from rlcore.algorithms import SAC, CrossQ
from rlcore.envs import make, make_vec
from rlcore.hooks import DoEveryNSteps

CLONING_STEPS = 10_000


class Race(DoEveryNSteps):
    """Notes the steps and the training's CPU seconds when the agent first scores `target`."""

    def __init__(self, every, judge, episodes, target):
        super().__init__(every, self.look)
        self.judge, self.episodes, self.target = judge, episodes, target
        self.start, self.reached = time.process_time(), {}

    def seconds(self):
        return time.process_time() - self.start

    def look(self, t, agent, env):
        trained = self.seconds()
        if not self.reached and evaluate(agent, self.judge, self.episodes).mean >= self.target:
            self.reached = {"steps to target": t, "cpu_s to target": trained}
        self.start = time.process_time() - trained


def half_cheetah(algorithm, steps, seed, **settings):
    """CrossQ plays all its steps. SAC, which is only timed, stops once it has the score."""
    agent = algorithm(env := make("HalfCheetah-v5"), **settings)
    race = Race(2_500, make("HalfCheetah-v5"), 2, target=4_000)
    stop = StopAfterNSteps(steps) | (lambda agent, env: bool(race.reached) and algorithm is SAC)
    run(agent, env, stop, race, seed=seed)
    speed = {"updates_per_cpu_s": agent.policy.learner.updates / race.seconds()}
    return {"final": evaluate(agent, env, 10, seed=UNSEEN + seed).mean} | race.reached | speed


def sb3_crossq_speed(seed, steps=2_000):
    """The pace of sb3-contrib's CrossQ, with critics and batches as large as ours."""
    from sb3_contrib import CrossQ as Theirs

    shape = {"net_arch": {"pi": [256, 256], "qf": [256, 256]}}
    model = Theirs("MlpPolicy", "HalfCheetah-v5", batch_size=128, policy_kwargs=shape, seed=seed)
    model.learn(200)
    start = time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return {"updates_per_cpu_s": steps / (time.process_time() - start)}


def recipe(name, episodes, seed, **settings):
    (experiment := experiment_of(name, seed, **settings)).run(seed=seed)
    env = experiment.hook.env
    return {"final": evaluate(experiment.agent, env, episodes, seed=UNSEEN + seed).mean}


def landings(seed, episodes=20):
    """Episodes of Gymnasium's own landing rule that scored at least 200."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env, kept = gymnasium.make("LunarLander-v3"), []
    env.reset(seed=seed)
    while len(kept) < episodes:
        rows, state = [], env.reset()[0]
        while not rows or not any(rows[-1][4:]):
            after, reward, *ends, _ = env.step(action := heuristic(env, state))
            rows.append((state, action, reward, state := after, *ends))
        kept += [rows] * bool(sum(row[2] for row in rows) >= 200)
    columns = map(np.array, zip(*(row for rows in kept for row in rows), strict=True))
    return Dataset(*columns, state_space=env.observation_space, action_space=env.action_space)


def lunar_lander(is_warm, steps, seed):
    """The recipe's PPO, which ends at `steps` or, if it starts cold, once it scores 200."""
    experiment = experiment_of("ppo-lunarlander", seed, normalize_observations=True)
    judge = make_vec("LunarLander-v3", 10)
    agent, env, scores = experiment.agent, experiment.env, {}
    if is_warm:
        fit(agent, landings(seed), StopAfterNSteps(CLONING_STEPS), seed=seed)
        scores["cloned"] = evaluate(agent, judge, 50, seed=UNSEEN + seed).mean
    race = Race(16_384 if is_warm else 65_536, judge, 10, target=200)
    stop = StopAfterNSteps(steps) | (lambda agent, env: bool(race.reached) and not is_warm)
    run(agent, env, stop, race, seed=seed)
    return scores | {"final": evaluate(agent, judge, 50, seed=UNSEEN + seed).mean} | race.reached


if __name__ == "__main__":
    main(
        {
            "crossq-halfcheetah": (functools.partial(half_cheetah, CrossQ, 25_000), 3),
            "sac-halfcheetah": (functools.partial(half_cheetah, SAC, 40_000, compile=True), 3),
            "sb3-crossq-speed": (sb3_crossq_speed, 1),
            "tqc-bipedalwalker": (
                functools.partial(recipe, "tqc-bipedalwalker", 100, compile=True, precision="bf16"),
                3,
            ),
            "tqc-pendulum": (functools.partial(recipe, "tqc-pendulum", 100), 3),
            "lunarlander-warm": (functools.partial(lunar_lander, True, 65_536), 3),
            "lunarlander-cold": (functools.partial(lunar_lander, False, 1_000_000), 3),
        }
    )

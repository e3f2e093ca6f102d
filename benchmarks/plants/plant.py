"""What the simulated plants share: how they are played, logged and valued.

A plant holds its measured values at set points that jump at random. Its actions are valves from 0
to 100, or a few levels. It plays many episodes side by side, so arrays are (episodes, loops).
"""

import dataclasses

import numpy as np
import polars as pl
from gymnasium.spaces import Box, Discrete

from benchmarks.plants.controllers import PI, Hold, Learned, Staged
from rlcore.offline import AppDataLoader

EPISODES, STEPS, GAMMA = 60, 100, 0.95
REPEATS = 40
"""How often a true value is played from each logged start."""


def repeated(part):
    """The starts, or any part of them, `REPEATS` times over."""
    if isinstance(part, np.ndarray):
        return np.tile(part, (REPEATS, 1))
    return part and [repeated(each) for each in part]


@dataclasses.dataclass(frozen=True)
class Plant:
    """A plant with valves under PI control.

    A subclass defines `rest(values, rng)`, which gives the hidden state and the valves at rest, and
    `advance(values, hidden, valves, rng, age)`, which gives the next values and hidden state. `age`
    runs from 0 in the log's first episode to 1 in its last, and is 1 for a true value.

    Attributes:
        dither: The deviation of the noise that is added to each logged action.
        records: Whether the log holds that noise, or for levels the propensity.
    """

    kp: float = 1.0
    ki: float = 0.1
    dither: float = 4.0
    max_change: float | None = 10
    loops: int = 1
    history: int = 4
    sensor_noise: float = 0.1
    set_points: tuple[float, float] = (40, 60)
    records: bool = False

    done = None
    hides_a_cause = False
    record_role = "randomized"

    def reward(self, past_a, s, a, next_s):
        return -abs(next_s[:, : self.loops] - s[:, self.loops :]).mean(1)

    def action_space(self):
        return Box(0, 100, (self.loops,))

    def controllers(self):
        """The policies that are written by hand, from good to runaway."""
        tunings = {
            "PI as logged": (1, 1),
            "PI x0.7": (0.7, 0.7),
            "PI x1.4": (1.4, 1.4),
            "PI, gain x2": (2, 1),
            "PI x2.5": (2.5, 2.5),
            "PI, integral x5": (1, 5),
        }
        found = {name: PI(self, *gains) for name, gains in tunings.items()}
        return found | {"PI, 2 too high": PI(self, offset=2), "hold 46": Hold(self, 46)}

    def foresight(self, hidden):
        """What the operator adds to the controller's action, from what no column holds."""
        return 0

    def behaviour(self, rng):
        """The logged controller. It gives its action, and the record of what chance did."""
        pi = PI(self)

        def act(readings, last, hidden):
            noise = rng.normal(0, self.dither, last.shape)
            return (pi.control(readings, last) + self.foresight(hidden) + noise).clip(0, 100), noise

        return act

    def play(self, act, starts, rng, age=1.0):
        """Yield each step's readings, actions, record, rewards and which episodes still go on."""
        values, goals, hidden, valves = starts
        seen, alive = values, np.ones(len(values), bool)
        for _ in range(STEPS + 1):
            readings = np.hstack([seen, goals])
            valves, record = act(readings, valves, hidden)
            values, hidden = self.advance(values, hidden, valves, rng, age)
            seen = values + rng.normal(0, self.sensor_noise, values.shape)
            jumps = rng.random(goals.shape) < 1 / 40
            goals = np.where(jumps, rng.uniform(*self.set_points, goals.shape), goals)
            step = None, readings, valves, np.hstack([seen, goals])
            yield readings, valves, record, self.reward(*step), alive
            alive = alive & ~self.done(*step) if self.done else alive

    def log(self, seed):
        """The dataset, and the plant's start in each of its episodes."""
        rng = np.random.default_rng(seed)
        first = rng.uniform(*self.set_points, (2, EPISODES, self.loops))
        starts = *first, *self.rest(first[0], rng)
        ages = np.linspace(0, 1, EPISODES)[:, None]
        steps = list(self.play(self.behaviour(rng), starts, rng, ages))
        rows = np.stack([np.hstack(step[:3]) for step in steps], axis=1)
        alive = np.stack([step[4] for step in steps], axis=1)
        is_logged = np.hstack([alive[:, :1], alive[:, :-1]])  # A trip's last reading is a row too.
        kinds = "Value", "Set point", "Action", "Record"
        values, goals, actions, records = ([f"{k} {i}" for i in range(self.loops)] for k in kinds)
        frame = pl.DataFrame(rows[is_logged].round(3), [*values, *goals, *actions, *records])
        data = AppDataLoader(
            frame.with_columns(Batch=np.nonzero(is_logged)[0]),
            state=[*values, *goals],
            action=actions,
            reward=self.reward,
            done=self.done,
            episode="Batch",
            action_space=self.action_space(),
            history=self.history,
            max_change=self.max_change,
            exogenous=goals,
            **({self.record_role: records} if self.records else {}),
        ).load()
        return data, starts

    def outcome(self, act, starts):
        """The value and the share of trips from the log's starts, with new noise and set points."""
        steps = list(self.play(act, repeated(starts), np.random.default_rng(1_000)))
        value = sum(GAMMA**t * (s[3] * s[4]).mean() for t, s in enumerate(steps[:STEPS]))
        return float(value), float(1 - steps[-1][4].mean())

    def true_outcome(self, policy, data, starts):
        """`outcome` for a policy, whose moves are held within `max_change`."""
        policy = policy if hasattr(policy, "control") else Learned(policy, data.framing)
        policy.pre_episode(None)

        def act(readings, last, hidden):
            reach = self.max_change or np.inf
            return policy.control(readings, last).clip(last - reach, last + reach), None

        # As in the dataset's first states, the first logged action stands for the one before it.
        first = data.actions[data.initial_rows].reshape(EPISODES, -1).astype(float)
        return self.outcome(act, (*starts[:3], first))

    def logged_outcome(self, starts):
        """`outcome` for the behaviour that made the log."""
        return self.outcome(self.behaviour(np.random.default_rng(2_000)), starts)


@dataclasses.dataclass(frozen=True)
class SwitchedPlant(Plant):
    """A plant whose action is one of a few levels. `dither` is the chance of a random one."""

    dither: float = 0.2
    max_change: float | None = None
    history: int = 1
    levels: int = 3
    cost: float = 0.2

    record_role = "propensity"

    def reward(self, past_a, s, a, next_s):
        return super().reward(past_a, s, a, next_s) - self.cost * np.ravel(a)

    def action_space(self):
        return Discrete(self.levels)

    def controllers(self):
        rules = {
            "rule as logged": (1, 0),
            "rule x0.5": (0.5, 0),
            "rule x2": (2, 0),
            "rule x5": (5, 0),
            "rule, 1 too high": (1, 1),
            "rule, 1 too low": (1, -1),
            "rule, 4 too high": (1, 4),
        }
        found = {name: Staged(self, *rule) for name, rule in rules.items()}
        return found | {"always off": Hold(self, 0)}

    def behaviour(self, rng):
        rule = Staged(self)

        def act(readings, last, hidden):
            meant = (rule.control(readings, last) + self.foresight(hidden)).clip(0, self.levels - 1)
            is_random = rng.random(last.shape) < self.dither
            taken = np.where(is_random, rng.integers(self.levels, size=last.shape), meant)
            return taken, self.dither / self.levels + (1 - self.dither) * (taken == meant)

        return act

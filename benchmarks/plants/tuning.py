"""The plants on which the checks are tuned. Each trait has a different plant in `reporting.py`."""

import numpy as np

from benchmarks.plants.controllers import PI, Hold, Staged
from benchmarks.plants.plant import Plant, SwitchedPlant


class DeadTime(Plant):
    """A heater whose effect arrives three steps late."""

    def rest(self, values, rng):
        valves = (values - 20) / 0.6
        return [valves] * 3, valves

    def advance(self, values, pipe, valves, rng, age):
        change = 0.12 * (20 + 0.6 * pipe[0] - values) + rng.normal(0, 0.05, values.shape)
        return values + change, [*pipe[1:], valves]


class Level(Plant):
    """A noisy tank with a pumped outflow, which integrates. Its valve lags, and is not linear."""

    def rest(self, values, rng):
        return np.full_like(values, 50.0), np.full_like(values, 50.0)

    def advance(self, values, opening, valves, rng, age):
        opening = opening + 0.6 * (valves - opening)
        change = 2 * ((opening / 50) ** 1.4 - 1) + rng.normal(0, 0.5, values.shape)
        return (values + change).clip(0, 100), opening


class Acid(Plant):
    """A pH loop, in tenths of a unit. Its gain is ten times higher at neutral than at the ends."""

    def rest(self, values, rng):
        excess = 1.5 * np.sinh((values - 70) / 6)
        return excess, 50 + excess

    def advance(self, values, excess, valves, rng, age):
        excess = excess + 0.25 * (valves - 50 - excess) + rng.normal(0, 0.1, values.shape)
        return 70 + 6 * np.arcsinh(excess / 1.5), excess


class Sticking(Plant):
    """A flow whose valve stays put until the signal is 3 away, and then slips all the way."""

    def rest(self, values, rng):
        return values, values

    def advance(self, values, stem, valves, rng, age):
        stem = np.where(abs(valves - stem) > 3, valves, stem)
        return values + 0.3 * (stem - values) + rng.normal(0, 0.1, values.shape), stem


class Inverse(Plant):
    """A temperature that first moves the wrong way, since a fast path opposes a slow one."""

    def rest(self, values, rng):
        return (values, values), values

    def advance(self, values, hidden, valves, rng, age):
        slow, fast = hidden
        slow = slow + 0.12 * (valves - slow) + rng.normal(0, 0.05, values.shape)
        fast = fast + 0.6 * (valves - fast)
        return 1.6 * slow - 0.6 * fast, (slow, fast)


class Reactor(Plant):
    """An exothermic reactor. It yields more when hot, but it can ignite, and it trips at 345 K."""

    def done(self, past_a, s, a, next_s):
        return next_s[:, 0] > 345

    def reward(self, past_a, s, a, next_s):
        heat = next_s[:, 0]
        return 0.5 * (heat - 320) - 0.2 * abs(heat - s[:, 1]) - 2_000 * (heat > 345)

    def controllers(self):
        found = {f"PI, {k} hotter": PI(self, offset=k) for k in (1, 2, 4)}
        found |= {"PI as logged": PI(self), "PI x1.4": PI(self, 1.4, 1.4)}
        return found | {f"hold {k}": Hold(self, k) for k in (68, 70, 71)}

    def rest(self, values, rng):
        rate = 7.2e10 * np.exp(-8750 / values)
        left = 1 / (1 + rate)
        jacket = values - (350 - values + 209.2 * rate * left) / 2.092
        return (left, np.zeros_like(values)), 4 * (jacket - 285)

    def advance(self, heat, hidden, valves, rng, age):
        left, feed = hidden
        feed = 0.9 * feed + rng.normal(0, 0.4, heat.shape)
        for _ in range(10):
            rate = 7.2e10 * np.exp(-8750 / heat) * left
            gained = 350 + feed - heat + 209.2 * rate + 2.092 * (285 + 0.25 * valves - heat)
            left, heat = left + 0.02 * (1 - left - rate), np.minimum(heat + 0.02 * gained, 360)
        return heat, (left, feed)


class Drifting(Plant):
    """A heater with two steps of dead time, whose gain doubles steadily over the log."""

    def rest(self, values, rng):
        return [np.full_like(values, 50.0)] * 2, np.full_like(values, 50.0)

    def advance(self, values, pipe, valves, rng, age):
        change = 0.2 * (50 + 0.7 * (1 + age) * (pipe[0] - 50) - values)
        return values + change + rng.normal(0, 0.1, values.shape), [*pipe[1:], valves]


class Dryer(Plant):
    """The operator sees how wet the feed is and adds steam for it. No column holds the wetness."""

    hides_a_cause = True

    def reward(self, past_a, s, a, next_s):
        return super().reward(past_a, s, a, next_s) - 0.1 * (a[:, 0] - 50)

    def foresight(self, wetness):
        return 0.9 * wetness

    def rest(self, values, rng):
        return rng.normal(0, 4, values.shape), values

    def advance(self, values, wetness, valves, rng, age):
        values = values + 0.2 * (valves - wetness - values) + rng.normal(0, 0.1, values.shape)
        return values, 0.7 * wetness + rng.normal(0, 2.9, values.shape)


class Thermostat(SwitchedPlant):
    """A room with a heater that is on or off, and whose element takes time to warm."""

    def controllers(self):
        offsets = -2, -1, -0.5, 0, 0.5, 1, 4
        found = {f"rule, offset {k}": Staged(self, offset=k) for k in offsets}
        return found | {"always off": Hold(self, 0)}

    def rest(self, values, rng):
        return (values - 35) / 30, np.zeros_like(values)

    def advance(self, values, element, levels, rng, age):
        element = element + 0.5 * (levels - element)
        change = 0.08 * (35 + 30 * element - values) + rng.normal(0, 0.15, values.shape)
        return values + change, element


class Hopper(SwitchedPlant):
    """A hopper with a three-speed feeder and a noisy draw, which integrates."""

    def rest(self, values, rng):
        return None, np.ones_like(values)

    def advance(self, values, hidden, levels, rng, age):
        return values + 0.9 * (levels - 1) + rng.normal(0, 0.6, values.shape), None


class Dosing(SwitchedPlant):
    """The operator sees dirty water coming and doses a level more. No column holds the dirt."""

    hides_a_cause = True

    def foresight(self, dirt):
        return np.sign(dirt) * (abs(dirt) > 0.6)

    def rest(self, values, rng):
        return rng.normal(0, 0.8, values.shape), np.ones_like(values)

    def advance(self, values, dirt, levels, rng, age):
        change = 0.1 * (50 - values) + 1.2 * (levels - 1 - dirt) + rng.normal(0, 0.1, values.shape)
        return values + change, 0.5 * dirt + rng.normal(0, 0.7, values.shape)


PLANTS = {
    "dead_time": DeadTime(kp=1.5, ki=0.2, dither=1),
    "level": Level(kp=2.0, ki=0.12),
    "acid": Acid(kp=0.3, ki=0.08, dither=1.5, set_points=(58, 82)),
    "sticking": Sticking(kp=0.6, ki=0.2, dither=2),
    "inverse": Inverse(kp=0.4, ki=0.06, dither=3),
    "reactor": Reactor(kp=2.0, ki=0.5, dither=3, history=1, set_points=(321, 328)),
    "drifting": Drifting(kp=0.8, ki=0.12, set_points=(44, 56)),
    "dryer": Dryer(kp=0.8, ki=0.15, dither=3, set_points=(46, 54), records=True),
    "dryer_unrecorded": Dryer(kp=0.8, ki=0.15, dither=3, set_points=(46, 54)),
    "thermostat": Thermostat(levels=2, set_points=(45, 55)),
    "hopper": Hopper(kp=0.3, set_points=(45, 55), history=0),
    "dosing": Dosing(kp=0.25, dither=0.3, set_points=(46, 54), records=True),
}

"""The plants on which the checks are tuned. Their results are not held out."""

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


class Coupled(Plant):
    """Two zones, each warmed by the other's heater too, through elements that lag."""

    GAINS = np.array([[0.42, 0.2], [0.16, 0.4]])

    def rest(self, values, rng):
        valves = ((values - 20) @ np.linalg.inv(self.GAINS.T)).clip(0, 100)
        return valves, valves

    def advance(self, values, elements, valves, rng, age):
        elements = elements + 0.5 * (valves - elements)
        change = [0.16, 0.11] * (20 + elements @ self.GAINS.T - values)
        return values + change + rng.normal(0, 0.05, values.shape), elements


class Exchanger(Plant):
    """An exchanger with five steps of dead time, whose load wanders and is not measured."""

    def rest(self, values, rng):
        valves = 100 * ((values - 10) / 65) ** (1 / 0.7)
        return ([valves] * 5, np.zeros_like(values)), valves

    def advance(self, values, hidden, valves, rng, age):
        pipe, load = hidden
        load = 0.97 * load + rng.normal(0, 0.7, load.shape)
        change = 0.15 * (10 + 65 * (pipe[0] / 100) ** 0.7 + load - values)
        return values + change, ([*pipe[1:], valves], load)


class Stiction(Plant):
    """A slow pressure loop whose valve sticks within 4 of the signal, and slips to within 1."""

    def rest(self, values, rng):
        valves = 50 + (values - 50) / 0.8
        return valves, valves

    def advance(self, values, stem, valves, rng, age):
        stem = np.where(abs(valves - stem) > 4, valves - np.sign(valves - stem), stem)
        change = 0.15 * (50 + 0.8 * (stem - 50) - values)
        return values + change + rng.normal(0, 0.08, values.shape), stem


class Boiler(Plant):
    """A drum level, which integrates, and shrinks at first when cold water is added."""

    def rest(self, values, rng):
        return (values, np.zeros_like(values)), np.full_like(values, 50.0)

    def advance(self, values, hidden, valves, rng, age):
        water, shrink = hidden
        water = water + 0.06 * (valves - 50) + rng.normal(0, 0.08, values.shape)
        shrink = shrink + 0.4 * (0.25 * (valves - 50) - shrink)
        return water - shrink, (water, shrink)


class Curing(Plant):
    """A curing oven whose charge heats itself, and runs away from about 66 degrees. 90 trips it."""

    def done(self, past_a, s, a, next_s):
        return next_s[:, 0] > 90

    def reward(self, past_a, s, a, next_s):
        heat = next_s[:, 0]
        return 0.3 * (heat.clip(max=70) - 40) - 0.1 * abs(heat - s[:, 1]) - 1_500 * (heat > 90)

    def controllers(self):
        found = {f"PI, {k} hotter": PI(self, offset=k) for k in (1, 3, 6)}
        found |= {"PI as logged": PI(self), "PI x1.4": PI(self, 1.4, 1.4)}
        return found | {f"hold {k}": Hold(self, k) for k in (54, 56, 57)}

    @staticmethod
    def released(heat):
        return 8 * np.exp((heat - 66) / 8)

    def rest(self, values, rng):
        return np.zeros_like(values), values - self.released(values)

    def advance(self, heat, charge, valves, rng, age):
        charge = 0.9 * charge + rng.normal(0, 0.7, heat.shape)
        change = 0.25 * (valves + charge + self.released(heat) - heat)
        return np.minimum(heat + change, 100), charge


class Retrimmed(Plant):
    """A flow loop that gets a larger and slower valve two thirds of the way through the log."""

    def rest(self, values, rng):
        return [np.full_like(values, 50.0)] * 2, np.full_like(values, 50.0)

    def advance(self, values, pipe, valves, rng, age):
        flow = np.where(age > 2 / 3, 1.5 * (pipe[0] - 50), 0.9 * (pipe[1] - 50))
        change = 0.25 * (50 + flow - values) + rng.normal(0, 0.1, values.shape)
        return values + change, [pipe[1], valves]


class Kiln(Plant):
    """The operator sees the ore on the belt and fires for it. Both reach the kiln a step later."""

    hides_a_cause = True

    def reward(self, past_a, s, a, next_s):
        return super().reward(past_a, s, a, next_s) - 0.05 * (a[:, 0] - 50)

    def foresight(self, hidden):
        return 0.7 * hidden[0]

    def rest(self, values, rng):
        return (rng.normal(0, 3, values.shape), values), values

    def advance(self, values, hidden, valves, rng, age):
        ore, late = hidden
        values = values + 0.15 * (late - values) + rng.normal(0, 0.1, values.shape)
        return values, (0.85 * ore + rng.normal(0, 1.6, values.shape), valves - ore)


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


class Pumps(SwitchedPlant):
    """A reservoir with up to four pumps running, which integrates a wandering demand."""

    def rest(self, values, rng):
        return np.zeros_like(values), np.full_like(values, 2.0)

    def advance(self, values, demand, levels, rng, age):
        demand = 0.8 * demand + rng.normal(0, 0.2, values.shape)
        return values + 0.5 * (levels - 2) - demand + rng.normal(0, 0.3, values.shape), demand


class Burner(SwitchedPlant):
    """A burner that is off, low or high, with a step of dead time and losses that grow fast."""

    def rest(self, values, rng):
        return np.ones_like(values), np.ones_like(values)

    def advance(self, values, late, levels, rng, age):
        change = 1.3 * late**0.8 - 1.3 * (values / 50) ** 4
        return values + change + rng.normal(0, 0.2, values.shape), levels


class Irrigation(SwitchedPlant):
    """The grower waters less when rain is due. No column holds the weather."""

    hides_a_cause = True

    def foresight(self, is_raining):
        return -1.0 * is_raining

    def rest(self, values, rng):
        return rng.random(values.shape) < 0.3, np.ones_like(values)

    def advance(self, values, is_raining, levels, rng, age):
        change = 0.08 * (50 - values) + levels - 1.4 + 1.5 * is_raining
        will_rain = rng.random(values.shape) < np.where(is_raining, 0.6, 0.17)
        return values + change + rng.normal(0, 0.2, values.shape), will_rain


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
    "coupled": Coupled(kp=2.0, ki=0.3, dither=1, loops=2, set_points=(45, 55)),
    "exchanger": Exchanger(kp=0.9, ki=0.12, history=2),
    "stiction": Stiction(kp=1.2, ki=0.2, dither=2.5),
    "boiler": Boiler(kp=1.2, ki=0.03, dither=3),
    "curing": Curing(kp=1.5, ki=0.3, dither=3, history=1, set_points=(50, 60)),
    "retrimmed": Retrimmed(kp=0.6, ki=0.12, dither=3, set_points=(44, 56)),
    "kiln": Kiln(kp=1.0, ki=0.12, dither=2.5, set_points=(45, 55), records=True),
    "thermostat": Thermostat(levels=2, set_points=(45, 55)),
    "hopper": Hopper(kp=0.3, set_points=(45, 55), history=0),
    "dosing": Dosing(kp=0.25, dither=0.3, set_points=(46, 54), records=True),
    "pumps": Pumps(kp=0.5, levels=5, cost=0.1, set_points=(45, 55)),
    "burner": Burner(kp=0.4, dither=0.15, set_points=(45, 55)),
    "irrigation": Irrigation(kp=0.3, levels=4, dither=0.3, set_points=(46, 54), records=True),
}

"""The plants on which the figures are reported.

No check may be tuned on them. If one is changed after their verdicts have been seen, move them to
`tuning.py` and write new ones.
"""

import numpy as np

from benchmarks.plants.controllers import PI, Hold, Staged
from benchmarks.plants.plant import Plant, SwitchedPlant


class Fouling(Plant):
    """A heater that fouls ever faster: it loses half its gain, and its wall lags more and more."""

    def rest(self, values, rng):
        return (values, values), values

    def advance(self, values, hidden, valves, rng, age):
        late, wall = hidden
        scale = age**2
        wall = wall + (0.8 - 0.55 * scale) * (50 + (1 - 0.5 * scale) * (late - 50) - wall)
        change = 0.25 * (wall - 3 * scale - values) + rng.normal(0, 0.12, values.shape)
        return values + change, (valves, wall)


class Compressor(Plant):
    """It earns more at a high pressure, but may surge without warning, and more often up there."""

    def done(self, past_a, s, a, next_s):
        return next_s[:, 0] < 25

    def reward(self, past_a, s, a, next_s):
        pressure = next_s[:, 0]
        earned = 0.4 * (pressure - 40) - 0.2 * abs(pressure - s[:, 1])
        return np.where(pressure < 25, -600, earned)

    def controllers(self):
        found = {f"PI, {k} higher": PI(self, offset=k) for k in (1, 2, 4)}
        found |= {"PI as logged": PI(self), "PI x1.4": PI(self, 1.4, 1.4)}
        return found | {f"hold {k}": Hold(self, k) for k in (52, 57, 61)}

    def rest(self, values, rng):
        speed = 50 * np.sqrt(values / 50)
        return (speed, np.zeros_like(values)), 2 * speed - 50

    def advance(self, pressure, hidden, valves, rng, age):
        speed, draw = hidden
        speed = speed + 0.4 * (25 + valves / 2 - speed)
        draw = 0.85 * draw + rng.normal(0, 0.5, draw.shape)
        surges = rng.random(draw.shape) < 0.002 * np.exp((pressure - 60) / 1.3)
        pressure = pressure + 0.3 * (speed**2 / 50 - draw - pressure)
        return np.where(surges, 15.0, pressure), (speed, draw)


class Mill(Plant):
    """The operator hears when the ore turns hard, and adds power. Hard ore also lowers the gain."""

    hides_a_cause = True

    def reward(self, past_a, s, a, next_s):
        return super().reward(past_a, s, a, next_s) - 0.06 * (a[:, 0] - 50)

    def foresight(self, hidden):
        return 6 * hidden[0]

    def rest(self, values, rng):
        return (rng.uniform(-1, 1, values.shape), values), values

    def advance(self, values, hidden, valves, rng, age):
        hardness, charge = hidden
        charge = charge + 0.5 * (valves * (1 - 0.13 * hardness) - charge)
        values = values + 0.3 * (charge - values) + rng.normal(0, 0.1, values.shape)
        is_new_load = rng.random(values.shape) < 0.15
        return values, (np.where(is_new_load, rng.uniform(-1, 1, values.shape), hardness), charge)


class Silo(Plant):
    """A cone-shaped silo, which integrates. Lumps leave it at random, and its feeder lags."""

    def rest(self, values, rng):
        return (np.full_like(values, 50.0), np.zeros_like(values)), np.full_like(values, 50.0)

    def advance(self, values, hidden, valves, rng, age):
        feeder, draw = hidden
        feeder = feeder + 0.35 * (valves - feeder)
        draw = 0.98 * draw + rng.normal(0, 0.04, values.shape)
        flow = 0.07 * (feeder - 50) - draw + 0.3 * rng.standard_t(3, values.shape)
        return values + flow * (50 / values.clip(30)) ** 2, (feeder, draw)


class Damper(Plant):
    """An air flow whose damper has a backlash of 5, and a gain that grows as it opens."""

    def rest(self, values, rng):
        blade = 50 + 25 * np.log(values / 50)
        return blade, blade

    def advance(self, values, blade, valves, rng, age):
        blade = blade.clip(valves - 2.5, valves + 2.5)
        change = 0.35 * (50 * np.exp((blade - 50) / 25) - values)
        return values + change + rng.normal(0, 0.15, values.shape), blade


class Conveyor(Plant):
    """A belt scale whose dead time is 3 to 7 steps, and longer when the feed is low."""

    def rest(self, values, rng):
        return np.tile(values, 7), values

    def advance(self, values, belt, valves, rng, age):
        delay = np.rint(5 - (belt.mean(1, keepdims=True) - 50) / 5).clip(3, 7).astype(int)
        arriving = np.take_along_axis(belt, delay - 1, axis=1)
        change = 0.4 * (arriving - values) + rng.normal(0, 0.2, values.shape)
        return values + change, np.hstack([valves, belt[:, :-1]])


class Turbine(Plant):
    """A water turbine, whose power first falls when its gate opens. Its surge shaft oscillates."""

    def rest(self, values, rng):
        return (values, np.zeros_like(values), np.zeros_like(values)), values

    def advance(self, values, hidden, valves, rng, age):
        flow, shaft, rising = hidden
        rising = 0.93 * rising - 0.1 * shaft - 0.06 * (valves - flow)
        shaft = shaft + rising + rng.normal(0, 0.05, values.shape)
        flow = flow + 0.3 * (valves - flow)
        power = 2.2 * flow - 1.2 * valves + shaft
        return values + 0.4 * (power - values), (flow, shaft, rising)


class Dam(SwitchedPlant):
    """A dam with up to three gates open. It earns more when full, but a rare storm overtops it."""

    def done(self, past_a, s, a, next_s):
        return next_s[:, 0] > 63

    def reward(self, past_a, s, a, next_s):
        level = next_s[:, 0]
        return 0.3 * (level - 40) - 0.2 * abs(level - s[:, 1]) - 500 * (level > 63)

    def controllers(self):
        found = {f"rule, offset {k}": Staged(self, offset=k) for k in (-1, 0, 1, 2, 4)}
        found |= {f"rule x{k}": Staged(self, k) for k in (0.5, 2)}
        return found | {"always 1": Hold(self, 1)}

    def rest(self, values, rng):
        return np.zeros_like(values), np.ones_like(values)

    def advance(self, values, storm, levels, rng, age):
        storm = 0.7 * storm + (rng.random(values.shape) < 0.012) * rng.exponential(1.5, storm.shape)
        change = 0.9 + storm - 0.65 * levels * np.sqrt(values.clip(0) / 50)
        return values + change + rng.normal(0, 0.15, values.shape), storm


class Hall(SwitchedPlant):
    """The caretaker turns the fans up when a crowd is due. No column holds the bookings."""

    hides_a_cause = True

    def foresight(self, hidden):
        return 1.0 * (hidden[0] > 0.5)

    def rest(self, values, rng):
        return (rng.random(values.shape), np.full_like(values, 0.5)), np.ones_like(values)

    def advance(self, values, hidden, levels, rng, age):
        booked, crowd = hidden
        crowd = crowd + 0.6 * (booked - crowd)
        change = 0.6 + 2.6 * crowd - (0.015 + 0.04 * levels) * (values - 28)
        is_next_event = rng.random(values.shape) < 0.25
        booked = np.where(is_next_event, rng.random(values.shape), booked)
        return values + change + rng.normal(0, 0.15, values.shape), (booked, crowd)


class Chillers(SwitchedPlant):
    """A cold store with three chillers. Each stops at once, but cools only after three steps on."""

    def rest(self, values, rng):
        return (np.ones((len(values), 2)), np.zeros_like(values)), np.ones_like(values)

    def advance(self, values, hidden, levels, rng, age):
        earlier, load = hidden
        running = np.minimum(levels, earlier.min(1, keepdims=True))
        load = 0.9 * load + rng.normal(0, 0.08, values.shape)
        change = 0.05 * (68 - values) + load - 0.8 * running + rng.normal(0, 0.1, values.shape)
        return values + change, (np.hstack([levels, earlier[:, :1]]), load)


class Queue(SwitchedPlant):
    """A backlog that integrates orders, which come in bursts. More crews get less done each."""

    def rest(self, values, rng):
        return rng.random(values.shape) < 0.25, np.full_like(values, 2.0)

    def advance(self, values, is_busy, levels, rng, age):
        orders = rng.poisson(np.where(is_busy, 6, 3))
        finished = rng.poisson(2.2 * levels**0.8)
        is_busy = rng.random(values.shape) < np.where(is_busy, 0.85, 0.05)
        return (values + 0.35 * (orders - finished)).clip(0), is_busy


PLANTS = {
    "fouling": Fouling(kp=0.7, ki=0.14, dither=3, set_points=(44, 56)),
    "compressor": Compressor(kp=0.8, ki=0.15, dither=2.5, history=2, set_points=(48, 59)),
    "mill": Mill(kp=0.6, ki=0.1, dither=2.5, set_points=(45, 55), records=True),
    "mill_unrecorded": Mill(kp=0.6, ki=0.1, dither=2.5, set_points=(45, 55)),
    "silo": Silo(kp=1.8, ki=0.07, dither=3, history=2),
    "damper": Damper(kp=0.3, ki=0.08, dither=2, set_points=(35, 70)),
    "conveyor": Conveyor(kp=0.25, ki=0.07, dither=2, history=3),
    "turbine": Turbine(kp=0.15, ki=0.06, dither=1.5, history=3),
    "dam": Dam(kp=-0.4, levels=4, set_points=(48, 57)),
    "hall": Hall(kp=-0.25, levels=4, dither=0.25, set_points=(45, 55), records=True),
    "chillers": Chillers(kp=-0.35, levels=4, dither=0.15, set_points=(45, 55)),
    "queue": Queue(kp=-0.4, levels=5, cost=0.3, set_points=(45, 55)),
}

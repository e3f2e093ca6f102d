"""Gymnasium's classic control tasks, with all lanes in NumPy arrays or in torch tensors.

The spaces, the time limit and the constants come from the env that Gymnasium makes. Each constant
keeps its name there and has an entry for each lane, so `set_attr` works as on separate envs.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import gymnasium
import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.envs.adapters import reset_options
from rlcore.envs.adapters.adapt import make
from rlcore.envs.adapters.foreign import foreign_layers
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.base import AbstractEnv
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.arrays import ArrayEnv
from rlcore.envs.vector.base import Lanes, indices_of
from rlcore.envs.vector.devices import to_numpy, to_tensor
from rlcore.envs.vector.tensors import TensorEnv

Bounds = tuple[Any, Any]
C = TypeVar("C", bound="_Control")


@stored("coordinates", "max_episode_steps", "reset_options", steps="_steps", outcome="_outcome")
class _Control(ArrayEnv):
    """`coordinates` has a row for each lane: what Gymnasium's env keeps in `state`."""

    _unsaved: ClassVar[tuple[str, ...]] = ("spec", "metadata", "_spaces")
    _constants: ClassVar[tuple[str, ...]]
    _size: ClassVar[int]
    _options: ClassVar[dict[str, float]]
    """The reset options that it reads, with their defaults."""

    def __init__(self, model: gymnasium.Env[Any, Any], n: int, *device: Any) -> None:
        super().__init__(n, *device)
        core = model.unwrapped
        assert model.spec is not None
        self.spec, self.metadata = model.spec, core.metadata
        self._spaces = core.observation_space, core.action_space
        for name in self._constants:
            setattr(self, name, self._own(np.full(n, float(getattr(core, name)))))
        self.max_episode_steps = self._own(np.full(n, model.spec.max_episode_steps or math.inf))
        self.reset_options: Any = None
        self.coordinates = self._own(np.zeros((n, self._size)))
        self._steps = self._own(np.zeros(n, int))
        self._outcome: tuple[Any, Any] = 0.0, False

    def _own(self, array: np.ndarray) -> Any:
        """An array as this env holds it."""
        return array

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        """Move the coordinates on, and return the rewards and which lanes have terminated."""
        raise NotImplementedError

    def _start_bounds(self, options: Mapping[str, float]) -> Bounds:
        return options["low"], options["high"]

    def reset(self, lanes: np.ndarray) -> None:
        low, high = self._bounds_in(picked := lanes.nonzero()[0])
        self.coordinates[picked] = low + (high - low) * self.rng.random((len(picked), self._size))
        self._steps[picked] = 0

    def _bounds_in(self, lanes: np.ndarray) -> Any:
        """The lowest and the highest start, for the numbered lanes together or for each."""
        if not isinstance(options := self.reset_options, list):
            return self._bounds_for(options)
        rows = [self._bounds_for(options[lane]) for lane in lanes.tolist()]
        ends = [[np.broadcast_to(end, self._size) for end in row] for row in rows]
        return np.reshape(ends, (-1, 2, self._size)).swapaxes(0, 1)

    def _bounds_for(self, options: Mapping[str, Any] | None) -> Bounds:
        if options is None:
            return self._start_bounds(self._options)
        given = {name: options.get(name, usual) for name, usual in self._options.items()}
        if all(isinstance(value, numbers.Real) for value in given.values()):
            low, high = self._start_bounds(given)
            if np.all(low <= high):
                return low, high
        raise UsageError(
            f"The reset options of {self!r} must be numbers that span a range: {given}."
        )

    def act(self, action: np.ndarray) -> None:
        self._outcome = self._advance(action)
        self._steps += 1

    def state(self) -> Any:
        return _as_state(self.coordinates)

    def reward(self) -> Any:
        return self._outcome[0]

    def is_terminated(self) -> Any:
        return self._outcome[1]

    def is_truncated(self) -> Any:
        return self._steps >= self.max_episode_steps

    def state_space(self) -> AnySpace:
        return self._spaces[0]

    def action_space(self) -> AnySpace:
        return self._spaces[1]

    def render(self, lane: int = 0) -> Any:
        painter = _painter(self.spec.id)
        for name in self._constants:
            painter.set_attr(name, float(getattr(self, name)[lane]))
        painter.set_attr("state", to_numpy(self.coordinates[lane]).astype(float))
        return painter.render()

    def get_attr(self, name: str, lanes: Lanes = None) -> list[Any]:
        return super().get_attr("coordinates" if name == "state" else name, lanes)

    def set_attr(self, name: str, value: object, lanes: Lanes = None) -> None:
        if name == reset_options.NAME:
            self._bounds_for(value := reset_options.checked(value))
            if lanes is None or len(set(indices_of(self, lanes))) == self.n:
                self.reset_options = None
            elif not isinstance(self.reset_options, list):
                self.reset_options = [self.reset_options] * self.n
        super().set_attr("coordinates" if name == "state" else name, value, lanes)

    def __repr__(self) -> str:
        return f"ArrayEnv({self.n} x {self.spec.id})"


@functools.cache
def _painter(id: str) -> AbstractEnv:
    (env := make(id)).reset()
    return env


def _with_constants(cls: type[C]) -> type[C]:
    """Make the class's annotated attributes its constants, and store them."""
    cls._constants = tuple(inspect.get_annotations(cls))
    return stored(*cls._constants)(cls)


@_with_constants
class CartPoleArrays(_Control):
    """A pole on a cart with no friction, in Euler steps. `length` is half the pole's."""

    _unsaved = ("_pays_at_end", "_ones")
    _size, _options = 4, {"low": -0.05, "high": 0.05}
    gravity: np.ndarray
    masspole: np.ndarray
    total_mass: np.ndarray
    length: np.ndarray
    polemass_length: np.ndarray
    force_mag: np.ndarray
    tau: np.ndarray
    x_threshold: np.ndarray
    theta_threshold_radians: np.ndarray

    def __init__(self, model: gymnasium.Env[Any, Any], n: int, *device: Any) -> None:
        super().__init__(model, n, *device)
        self._pays_at_end = bool(self.spec.kwargs.get("sutton_barto_reward"))
        self._ones = self._own(np.ones(n))

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        old, xp = self.coordinates.T, _library(self.coordinates)
        angle, spin, mass, moment = old[2], old[3], self.total_mass, self.polemass_length
        sin, cos = xp.sin(angle), xp.cos(angle)
        drive = ((2.0 * action - 1.0) * self.force_mag + moment * (spin * spin) * sin) / mass
        inertia = self.length * (4 / 3 - self.masspole * (cos * cos) / mass)
        turning = (self.gravity * sin - cos * drive) / inertia
        rates = _rows((old[1], drive - moment * turning * cos / mass, spin, turning))
        new = old + self.tau * rates
        self.coordinates = new.T
        fell = (abs(new[0]) > self.x_threshold) | (abs(new[2]) > self.theta_threshold_radians)
        return (0.0 - 1.0 * fell if self._pays_at_end else self._ones), fell


@_with_constants
class PendulumArrays(_Control):
    """A rod that a torque swings up. Its angle is 0 at the top."""

    _size, _options = 2, {"x_init": math.pi, "y_init": 1.0}
    g: np.ndarray
    m: np.ndarray
    l: np.ndarray  # noqa: E741
    dt: np.ndarray
    max_speed: np.ndarray
    max_torque: np.ndarray

    def _start_bounds(self, options: Mapping[str, float]) -> Bounds:
        reach = np.array([options["x_init"], options["y_init"]])
        return -reach, reach

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        (angle, spin), xp = self.coordinates.T, _library(self.coordinates)
        torque = _within(action[:, 0], self.max_torque)
        cost = _about_zero(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        # A rod turning about its end has the inertia m l² / 3, and its weight acts at l / 2.
        turning = 1.5 * self.g / self.l * xp.sin(angle) + 3 * torque / (self.m * self.l**2)
        spin = _within(spin + turning * self.dt, self.max_speed)
        self.coordinates = _rows((angle + spin * self.dt, spin)).T
        return -cost, False

    def state(self) -> Any:
        (angle, spin), xp = self.coordinates.T, _library(self.coordinates)
        return _as_state(_rows((xp.cos(angle), xp.sin(angle), spin)).T)


_GRAVITY = 9.8


@_with_constants
class AcrobotArrays(_Control):
    """Two links with a motor at the elbow, in one Runge-Kutta step of the fourth order."""

    _size, _options = 4, {"low": -0.1, "high": 0.1}
    LINK_LENGTH_1: np.ndarray
    LINK_MASS_1: np.ndarray
    LINK_MASS_2: np.ndarray
    LINK_COM_POS_1: np.ndarray
    LINK_COM_POS_2: np.ndarray
    LINK_MOI: np.ndarray
    MAX_VEL_1: np.ndarray
    MAX_VEL_2: np.ndarray
    dt: np.ndarray

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        xp = _library(self.coordinates)
        torque, span, dt = action - 1.0, self.LINK_LENGTH_1, self.dt
        upper = self.LINK_MASS_1 * self.LINK_COM_POS_1
        lower = self.LINK_MASS_2 * self.LINK_COM_POS_2
        elbow = lower * self.LINK_COM_POS_2 + self.LINK_MOI
        shoulder = upper * self.LINK_COM_POS_1 + self.LINK_MOI + self.LINK_MASS_2 * span**2 + elbow
        coupling = lower * span
        weights = _GRAVITY * (upper + self.LINK_MASS_2 * span), _GRAVITY * lower

        def rates(y: np.ndarray) -> Any:
            """Solves M(q) q'' = (first, second), where M is [[whole, mixed], [mixed, elbow]]."""
            q1, q2, w1, w2 = y
            along, across = coupling * xp.cos(q2), coupling * xp.sin(q2)
            whole, mixed, sag = shoulder + 2 * along, elbow + along, weights[1] * xp.sin(q1 + q2)
            first = across * w2 * (w2 + 2 * w1) - weights[0] * xp.sin(q1) - sag
            second = torque - across * w1 * w1 - sag
            a2 = (whole * second - mixed * first) / (whole * elbow - mixed * mixed)
            return _rows((w1, w2, (first - mixed * a2) / whole, a2))

        y = self.coordinates.T
        k1 = rates(y)
        k2 = rates(y + dt / 2 * k1)
        k3 = rates(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * (k2 + k3) + rates(y + dt * k3))
        y[:2] = _about_zero(y[:2])
        y[2], y[3] = _within(y[2], self.MAX_VEL_1), _within(y[3], self.MAX_VEL_2)
        self.coordinates = y.T
        is_up = xp.cos(y[0]) + xp.cos(y[0] + y[1]) < -1
        return 1.0 * is_up - 1.0, is_up

    def state(self) -> Any:
        (q1, q2, w1, w2), xp = self.coordinates.T, _library(self.coordinates)
        return _as_state(_rows((xp.cos(q1), xp.sin(q1), xp.cos(q2), xp.sin(q2), w1, w2)).T)


@_with_constants
class MountainCarArrays(_Control):
    """A weak car in a valley whose height goes as sin 3x, with a wall on the left."""

    _size, _options = 2, {"low": -0.6, "high": -0.4}
    force: np.ndarray
    gravity: np.ndarray
    max_speed: np.ndarray
    min_position: np.ndarray
    max_position: np.ndarray
    goal_position: np.ndarray
    goal_velocity: np.ndarray

    def _start_bounds(self, options: Mapping[str, float]) -> Bounds:
        return np.array([options["low"], 0.0]), np.array([options["high"], 0.0])

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        (x, speed), xp = self.coordinates.T, _library(self.coordinates)
        pull = (action - 1.0) * self.force - self.gravity * xp.cos(3 * x)
        speed = _within(speed + pull, self.max_speed)
        x = xp.minimum(xp.maximum(x + speed, self.min_position), self.max_position)
        speed = xp.where((x == self.min_position) & (speed < 0), 0.0, speed)
        self.coordinates = _rows((x, speed)).T
        return -1.0, (x >= self.goal_position) & (speed >= self.goal_velocity)


def _within(values: np.ndarray, limit: np.ndarray) -> Any:
    xp = _library(values)
    return xp.minimum(xp.maximum(values, -limit), limit)  # np.clip takes longer.


def _about_zero(angles: np.ndarray) -> Any:
    return (angles + math.pi) % math.tau - math.pi


def _library(array: object) -> Any:
    """NumPy or torch, which have the same names for what the equations use."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _rows(parts: Sequence[Any]) -> Any:
    return np.array(parts) if type(parts[0]) is np.ndarray else _library(parts[0]).stack(parts)


def _as_state(rows: Any) -> Any:
    return rows.astype(np.float32, order="C") if type(rows) is np.ndarray else rows


class _ControlTensors(_Control, TensorEnv):
    """The same task in float32 tensors."""

    capturable = True

    def _own(self, array: np.ndarray) -> Any:
        return to_tensor(array, self.device)

    def reset(self, lanes: Any) -> None:
        # All lanes draw a start, since picking some would read `lanes` on the host.
        ends = np.array(self._bounds_in(np.arange(self.n)), np.float32)
        low, high = _kept_on(self.device, ends.tobytes(), ends.shape)
        draws = self.coordinates.new_empty(self.n, self._size).uniform_(generator=self.generator)
        self.coordinates = (low + (high - low) * draws).where(lanes[:, None], self.coordinates)
        self._steps.masked_fill_(lanes, 0)


@functools.lru_cache(maxsize=8)
def _kept_on(device: Any, numbers: bytes, shape: tuple[int, ...]) -> Any:
    """Numbers on a device, sent there once and not at each reset."""
    return to_tensor(np.frombuffer(numbers, np.float32).reshape(shape), device)


class CartPoleTensors(CartPoleArrays, _ControlTensors):  # type: ignore[misc]
    """`CartPoleArrays` on a device."""


class PendulumTensors(PendulumArrays, _ControlTensors):
    """`PendulumArrays` on a device."""


class AcrobotTensors(AcrobotArrays, _ControlTensors):
    """`AcrobotArrays` on a device."""


class MountainCarTensors(MountainCarArrays, _ControlTensors):
    """`MountainCarArrays` on a device."""


_BY_CLASS: dict[str, tuple[type[_Control], type[_Control]]] = {
    "CartPoleEnv": (CartPoleArrays, CartPoleTensors),
    "PendulumEnv": (PendulumArrays, PendulumTensors),
    "AcrobotEnv": (AcrobotArrays, AcrobotTensors),
    "MountainCarEnv": (MountainCarArrays, MountainCarTensors),
}
_USUAL_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}


def in_arrays(model: AbstractEnv, n: int, device: Any = None) -> ArrayEnv:
    """`n` lanes of the task that `model` is, as `make` returned it. On a device, in tensors."""
    if type(model) is GymnasiumEnv:
        *wrappers, core = map(type, foreign_layers(model.env))
        is_plain = _USUAL_WRAPPERS.issuperset(wrapper.__name__ for wrapper in wrappers)
        if is_plain and core.__module__.startswith("gymnasium.envs.classic_control."):
            if core.__name__ in _BY_CLASS and model.env.spec is not None:
                arrays, tensors = _BY_CLASS[core.__name__]
                return arrays(model.env, n) if device is None else tensors(model.env, n, device)
    raise UsageError(
        f"There is no built-in ArrayEnv for {model!r}, only for CartPole-v1, Pendulum-v1, "
        "Acrobot-v1 and MountainCar-v0. Leave out arrays, or write a subclass of ArrayEnv."
    )

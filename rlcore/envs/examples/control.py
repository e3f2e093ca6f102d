"""Gymnasium's classic control tasks, with all lanes in arrays.

The spaces, the time limit and the constants come from the env that Gymnasium makes. Each constant
keeps its name there and has an entry for each lane, so `set_attr` works as on separate envs.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Mapping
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

Bounds = tuple[Any, Any]
C = TypeVar("C", bound="_Control")


@stored("coordinates", "max_episode_steps", "reset_options", steps="_steps", outcome="_outcome")
class _Control(ArrayEnv):
    """`coordinates` has a row for each lane: what Gymnasium's env keeps in `state`."""

    _unsaved = ("spec", "metadata", "_spaces")
    _constants: ClassVar[tuple[str, ...]]
    _size: ClassVar[int]
    _options: ClassVar[dict[str, float]]
    """The reset options that it reads, with their defaults."""

    def __init__(self, model: gymnasium.Env[Any, Any], n: int) -> None:
        super().__init__(n)
        core = model.unwrapped
        assert model.spec is not None
        self.spec, self.metadata = model.spec, core.metadata
        self._spaces = core.observation_space, core.action_space
        for name in self._constants:
            setattr(self, name, np.full(n, float(getattr(core, name))))
        self.max_episode_steps = np.full(n, model.spec.max_episode_steps or math.inf)
        self.reset_options: Any = None
        self.coordinates = np.zeros((n, self._size))
        self._steps = np.zeros(n, int)
        self._outcome: tuple[Any, Any] = 0.0, False

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        """Move the coordinates on, and return the rewards and which lanes have terminated."""
        raise NotImplementedError

    def _start_bounds(self, options: Mapping[str, float]) -> Bounds:
        return options["low"], options["high"]

    def reset(self, lanes: np.ndarray) -> None:
        picked, options = lanes.nonzero()[0], self.reset_options
        if isinstance(options, list):
            rows = [self._bounds_for(options[lane]) for lane in picked.tolist()]
            ends = [[np.broadcast_to(end, self._size) for end in row] for row in rows]
            low, high = np.reshape(ends, (-1, 2, self._size)).swapaxes(0, 1)
        else:
            low, high = self._bounds_for(options)
        self.coordinates[picked] = low + (high - low) * self.rng.random((len(picked), self._size))
        self._steps[picked] = 0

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

    def state(self) -> np.ndarray:
        return self.coordinates.astype(np.float32, order="C")

    def reward(self) -> Any:
        return self._outcome[0]

    def is_terminated(self) -> Any:
        return self._outcome[1]

    def is_truncated(self) -> np.ndarray:
        return self._steps >= self.max_episode_steps

    def state_space(self) -> AnySpace:
        return self._spaces[0]

    def action_space(self) -> AnySpace:
        return self._spaces[1]

    def render(self, lane: int = 0) -> Any:
        painter = _painter(self.spec.id)
        for name in self._constants:
            painter.set_attr(name, float(getattr(self, name)[lane]))
        painter.set_attr("state", self.coordinates[lane].copy())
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


_PUSHES = np.array([-1.0, 1.0])


@_with_constants
class CartPoleArrays(_Control):
    """A pole on a cart with no friction, in Euler steps. `length` is half the pole's."""

    _unsaved = ("_pays_at_end", "_ones")  # type: ignore[assignment]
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

    def __init__(self, model: gymnasium.Env[Any, Any], n: int) -> None:
        super().__init__(model, n)
        self._pays_at_end = bool(self.spec.kwargs.get("sutton_barto_reward"))
        self._ones = np.ones(n)

    def _advance(self, action: np.ndarray) -> tuple[Any, Any]:
        old = self.coordinates.T
        angle, spin, mass, moment = old[2], old[3], self.total_mass, self.polemass_length
        sin, cos = np.sin(angle), np.cos(angle)
        drive = (_PUSHES[action] * self.force_mag + moment * (spin * spin) * sin) / mass
        inertia = self.length * (4 / 3 - self.masspole * (cos * cos) / mass)
        turning = (self.gravity * sin - cos * drive) / inertia
        rates = np.array((old[1], drive - moment * turning * cos / mass, spin, turning))
        new = old + self.tau * rates
        self.coordinates = new.T
        fell = (abs(new[0]) > self.x_threshold) | (abs(new[2]) > self.theta_threshold_radians)
        return (0.0 - fell if self._pays_at_end else self._ones), fell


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
        angle, spin = self.coordinates.T
        torque = _within(action[:, 0], self.max_torque)
        cost = _about_zero(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        # A rod turning about its end has the inertia m l² / 3, and its weight acts at l / 2.
        turning = 1.5 * self.g / self.l * np.sin(angle) + 3 * torque / (self.m * self.l**2)
        spin = _within(spin + turning * self.dt, self.max_speed)
        self.coordinates = np.array((angle + spin * self.dt, spin)).T
        return -cost, False

    def state(self) -> np.ndarray:
        angle, spin = self.coordinates.T
        return _side_by_side(np.cos(angle), np.sin(angle), spin)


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
        torque, span, dt = action - 1.0, self.LINK_LENGTH_1, self.dt
        upper, lower = (
            self.LINK_MASS_1 * self.LINK_COM_POS_1,
            self.LINK_MASS_2 * self.LINK_COM_POS_2,
        )
        elbow = lower * self.LINK_COM_POS_2 + self.LINK_MOI
        shoulder = upper * self.LINK_COM_POS_1 + self.LINK_MOI + self.LINK_MASS_2 * span**2 + elbow
        coupling = lower * span
        weights = _GRAVITY * (upper + self.LINK_MASS_2 * span), _GRAVITY * lower

        def rates(y: np.ndarray) -> np.ndarray:
            """Solves M(q) q'' = (first, second), where M is [[whole, mixed], [mixed, elbow]]."""
            q1, q2, w1, w2 = y
            along, across = coupling * np.cos(q2), coupling * np.sin(q2)
            whole, mixed, sag = shoulder + 2 * along, elbow + along, weights[1] * np.sin(q1 + q2)
            first = across * w2 * (w2 + 2 * w1) - weights[0] * np.sin(q1) - sag
            second = torque - across * w1 * w1 - sag
            a2 = (whole * second - mixed * first) / (whole * elbow - mixed * mixed)
            return np.array((w1, w2, (first - mixed * a2) / whole, a2))

        y = self.coordinates.T
        k1 = rates(y)
        k2 = rates(y + dt / 2 * k1)
        k3 = rates(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * (k2 + k3) + rates(y + dt * k3))
        y[:2] = _about_zero(y[:2])
        y[2], y[3] = _within(y[2], self.MAX_VEL_1), _within(y[3], self.MAX_VEL_2)
        self.coordinates = y.T
        is_up = np.cos(y[0]) + np.cos(y[0] + y[1]) < -1
        return is_up - 1.0, is_up

    def state(self) -> np.ndarray:
        q1, q2, w1, w2 = self.coordinates.T
        return _side_by_side(np.cos(q1), np.sin(q1), np.cos(q2), np.sin(q2), w1, w2)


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
        x, speed = self.coordinates.T
        pull = (action - 1.0) * self.force - self.gravity * np.cos(3 * x)
        speed = _within(speed + pull, self.max_speed)
        x = np.minimum(np.maximum(x + speed, self.min_position), self.max_position)
        speed[(x == self.min_position) & (speed < 0)] = 0
        self.coordinates = np.array((x, speed)).T
        return -1.0, (x >= self.goal_position) & (speed >= self.goal_velocity)


def _within(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    clipped: np.ndarray = np.minimum(np.maximum(values, -limit), limit)  # np.clip takes longer.
    return clipped


def _about_zero(angles: np.ndarray) -> np.ndarray:
    turned: np.ndarray = (angles + math.pi) % math.tau
    turned -= math.pi
    return turned


def _side_by_side(*columns: np.ndarray) -> np.ndarray:
    return np.array(columns).T.astype(np.float32, order="C")


_BY_CLASS: dict[str, type[_Control]] = {
    "CartPoleEnv": CartPoleArrays,
    "PendulumEnv": PendulumArrays,
    "AcrobotEnv": AcrobotArrays,
    "MountainCarEnv": MountainCarArrays,
}
_USUAL_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}


def in_arrays(model: AbstractEnv, n: int) -> ArrayEnv:
    """`n` lanes of the task that `model` is, as `make` returned it."""
    if type(model) is GymnasiumEnv:
        *wrappers, core = map(type, foreign_layers(model.env))
        is_plain = _USUAL_WRAPPERS.issuperset(wrapper.__name__ for wrapper in wrappers)
        if is_plain and core.__module__.startswith("gymnasium.envs.classic_control."):
            if core.__name__ in _BY_CLASS and model.env.spec is not None:
                return _BY_CLASS[core.__name__](model.env, n)
    raise UsageError(
        f"There is no built-in ArrayEnv for {model!r}, only for CartPole-v1, Pendulum-v1, "
        "Acrobot-v1 and MountainCar-v0. Leave out arrays, or write a subclass of ArrayEnv."
    )

"""`AbstractLogger`: what every logger logs by itself."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner.players import learning_agents
from rlcore.core.context import as_number, current_run
from rlcore.core.hook import Media
from rlcore.core.policy import AbstractPolicy, training_numbers
from rlcore.core.stages import check_parameters, overrides
from rlcore.envs.base import AbstractEnv, MissingMethodError, Player, ask, steps_taken
from rlcore.hooks.loggers.media import shown
from rlcore.hooks.tally import Tally

SPEED = "time/steps_per_second"
EPISODE_NAMES = ("return", "length")


@stored(
    steps="_steps_counted",
    earlier_steps="_earlier_steps",
    earlier_seconds="_earlier_seconds",
    infos_seen="_infos_seen",
)
class AbstractLogger(Tally):
    """The base of loggers. Define `write`; there is no need to call `super().__init__()`.

    It gets whatever is sent to `current_run().log`. By itself it logs `episode/return`,
    `episode/length`, `episode/success` and the learner's `train/` numbers.

    Args:
        every: The env steps between two logs of the learner's numbers.
        info_keys: Entries of each episode's last `info()`, to log as `episode/<key>`.
        speed: Also log `time/steps_per_second`, which a resumed run can't repeat.
    """

    every = 1_000
    _info_keys: tuple[str, ...] = ()
    _logs_speed = False
    _steps_counted = _earlier_steps = 0
    _earlier_seconds = 0.0
    _infos_seen: tuple[str, ...] = ()
    _clock_started: float | None = None
    _speed_mark = 0.0, 0
    _unsaved: ClassVar[tuple[str, ...]] = (
        "every",
        "_info_keys",
        "_logs_speed",
        "_clock_started",
        "_speed_mark",
    )

    def __init__(
        self, every: int = 1_000, *, info_keys: Iterable[str] = (), speed: bool = False
    ) -> None:
        super().__init__()
        self.every = checks.count("every", every)
        self._info_keys, self._logs_speed = _checked_keys(info_keys), speed
        self._steps_counted = self._earlier_steps = 0
        self._earlier_seconds = 0.0

    def write(self, name: str, value: float, step: int) -> None:
        """Record one number. Steps add up over the runs that the logger is used in."""
        raise _no_write(self)

    def write_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        """Record text or an array. A picture or figure comes as uint8 (height, width, 3 or 4)."""

    def on_log(self, name: str, value: float, step: int) -> None:
        self.write(name, value, self._earlier_steps + step)

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not overrides(self, AbstractLogger, "write"):
            raise _no_write(self)
        for name in ("write", "write_media"):
            label = f"{type(self).__name__}.{name}"
            check_parameters(getattr(self, name), label, ["name", "value", "step"])
        self._begin_run(agent)

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._clock_started is None:  # A subclass has its own pre_experiment.
            self._begin_run(agent)
        Tally.post_act(self, agent, env)
        self._steps_counted += (steps := steps_taken(env))
        if self._steps_counted % self.every < steps:
            if current_run().learning:
                self._log_learning(agent)
            if self._logs_speed:
                self._log_speed()

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        returns, length = self._outcome(env)
        for player, total in returns.items():
            self._log_own(with_player("episode/return", player), total)
        self._log_own("episode/length", length)
        for player in returns:
            if info := _info_of(env, player):
                self._log_info(info, player)
            # Some envs put `is_success` in the info only when the episode succeeded.
            if (name := with_player("episode/success", player)) in self._infos_seen:
                self._log_own(name, success_in(info) or 0.0)

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"earlier_seconds": self._seconds_run()}

    def _load_state(self, saved: Saved) -> None:
        super()._load_state(saved)
        if self._clock_started is not None:
            self._start_clock()

    def _on_media(self, name: str, value: Media, step: int) -> None:
        if overrides(self, AbstractLogger, "write_media"):
            self.write_media(name, shown(value), self._earlier_steps + step)

    def _begin_run(self, agent: AbstractPolicy) -> None:
        self._infos_seen = ()
        self._start_clock()
        current_run().on_exit(self._end_run)  # A later hook may log in its post_experiment.

    def _end_run(self) -> None:
        run = current_run()
        if run.parent is None:
            self._earlier_steps += run.step
        self._earlier_seconds, self._clock_started = self._seconds_run(), None
        had_a_chance = run.episodes or not isinstance(run.env, AbstractEnv)
        if had_a_chance and run.error is None and not run.replaying:
            self._warn_of_missing()

    def _warn_of_missing(self) -> None:
        for key in self._info_keys:
            if key not in self._infos_seen:
                warnings.warn(
                    f"{self!r} has {key!r} in info_keys, but no episode ended with it in info()."
                    f"{checks.suggestion(key, self._infos_seen)}",
                    stacklevel=2,
                )

    def _start_clock(self) -> None:
        self._clock_started = time.monotonic()
        self._speed_mark = time.perf_counter(), self._steps_counted

    def _seconds_run(self) -> float:
        running = 0.0 if self._clock_started is None else time.monotonic() - self._clock_started
        return self._earlier_seconds + running

    def _log_own(self, name: str, value: object) -> None:
        """Log to this hook alone, since any other logger logs the same for itself."""
        run = current_run()
        self.on_log(run.logged_name(name), as_number(name, value), run.outermost.step)

    def _log_info(self, info: Mapping[object, object], player: Player) -> None:
        seen = [key for key in info if isinstance(key, str)] if self._info_keys else []
        if success_in(info) is not None:
            seen.append(with_player("episode/success", player))
        self._infos_seen += tuple(key for key in seen if key not in self._infos_seen)
        for key in self._info_keys:
            if info.get(key) is not None and not (key == "success" and "is_success" in info):
                self._log_own(with_player(f"episode/{key}", player), info[key])

    def _log_learning(self, agent: AbstractPolicy) -> None:
        found = learners_in(agent)
        for player, one, learner in found:
            if getattr(learner, "loss", None) is not None:
                numbers = {"loss": learner.loss, **learner.metrics}
                for name, value in (numbers | training_numbers(one) | numbers).items():
                    if value is not None:
                        owner = player if len(found) > 1 else None
                        self._log_own(with_player(f"train/{name}", owner), value)

    def _log_speed(self) -> None:
        (then, before), now = self._speed_mark, time.perf_counter()
        self._speed_mark = now, self._steps_counted
        self._log_own(SPEED, (self._steps_counted - before) / max(now - then, 1e-9))


def with_player(name: str, player: Player) -> str:
    """The logged name of one player's number."""
    return name if player is None else f"{name}/{player}"


def learners_in(agent: AbstractPolicy) -> list[tuple[Player, AbstractPolicy, Any]]:
    """List `(player, agent, learner)` for each agent that has a learner."""
    agents = learning_agents(agent)
    found = ((p, one, getattr(getattr(one, "policy", None), "learner", None)) for p, one in agents)
    return [entry for entry in found if entry[2] is not None]


def success_in(info: object) -> float | None:
    """An info's `is_success`, if it has one that is a number."""
    if isinstance(info, Mapping) and "is_success" in info:
        with contextlib.suppress(UsageTypeError):
            return as_number("is_success", info["is_success"])
    return None


def _info_of(env: AbstractEnv, player: Player) -> Mapping[object, object]:
    try:
        info = ask(env.info, player)
    except TypeError:  # A game's info() may take no player.
        return {}
    return info if isinstance(info, Mapping) else {}


def _checked_keys(info_keys: Iterable[str]) -> tuple[str, ...]:
    is_many = isinstance(info_keys, Iterable) and not isinstance(info_keys, str)
    keys = list(info_keys) if is_many else [str(info_keys)]
    if not isinstance(info_keys, Iterable) or not all(isinstance(key, str) for key in keys):
        raise UsageTypeError(f'info_keys takes names, as in ["distance"], got {info_keys!r}.')
    if taken := [key for key in keys if key in EPISODE_NAMES]:
        raise UsageError(f"episode/{taken[0]} is logged already. Rename that entry of the info.")
    return tuple(dict.fromkeys(keys))


def _no_write(logger: AbstractLogger) -> MissingMethodError:
    name = type(logger).__name__
    return MissingMethodError(f"{name} must define `def write(self, name, value, step)`.")

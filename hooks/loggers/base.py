"""`AbstractLogger`, the base of all loggers, which logs episodes and learning by itself."""

import contextlib
import time
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner.players import learning_agents
from rlcore.core.context import Episode, as_number, current_run
from rlcore.core.hook import Media
from rlcore.core.policy import AbstractPolicy, training_numbers
from rlcore.core.stages import check_parameters, overrides
from rlcore.envs.base import AbstractEnv, MissingMethodError, Player, ask, steps_taken
from rlcore.envs.vector.base import VectorEnv, columns_of
from rlcore.envs.vector.infos import entries_of
from rlcore.hooks.loggers.media import shown
from rlcore.hooks.records import Tally, returns_of

Rows = Sequence[tuple[str, float]]
"""Names with their numbers, all of one step."""
_NUMBERS = int, float, np.integer, np.floating, np.bool_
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
        self._info_keys, self._logs_speed = checked_keys(info_keys, "episode", EPISODE_NAMES), speed
        # Only an instance's own attributes are saved, and a resume must reset these too.
        self._steps_counted = self._earlier_steps = 0
        self._earlier_seconds = 0.0

    def write(self, name: str, value: float, step: int) -> None:
        """Record one number. Steps add up over the runs that the logger is used in."""
        self._write_rows([(name, value)], step)

    def _write_rows(self, rows: Rows, step: int) -> None:
        """Built-in loggers define this in place of `write`, so that many numbers cost one call."""
        raise _no_write(self)

    def write_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        """Record text or an array. A picture or figure comes as uint8 (height, width, 3 or 4)."""

    def on_log(self, name: str, value: float, step: int) -> None:
        self.write(name, value, self._earlier_steps + step)

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not any(overrides(self, AbstractLogger, name) for name in ("write", "_write_rows")):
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

    def _add_episodes(self, env: AbstractEnv, ended: Sequence[Episode]) -> None:
        (lanes, lengths, _), returns = zip(*ended, strict=True), returns_of(ended)
        columns: dict[str, Sequence[Any]] = {
            with_player("episode/return", player): each for player, each in returns.items()
        }
        columns["episode/length"] = lengths
        for player in returns:
            columns |= self._info_columns(env, lanes, player)
        episodes = zip(*columns.values(), strict=True)
        self._log_own([pair for own in episodes for pair in zip(columns, own, strict=True)])

    def _info_columns(
        self, env: AbstractEnv, lanes: Sequence[int], player: Player
    ) -> dict[str, Sequence[Any]]:
        """What to log of the last infos of these lanes' episodes, by name."""
        infos, lanes = _infos_of(env, lanes, player)
        columns = {key: entries_of(infos, key, lanes) for key in self._info_keys}
        seen = [key for key, entries in columns.items() if _has_any(entries)]
        if self._info_keys and isinstance(first := infos[lanes[0]], Mapping):
            seen += [key for key in first if isinstance(key, str)]  # To suggest in a warning.
        success = with_player("episode/success", player)
        flags = successes(entries_of(infos, "is_success", lanes), success in self._infos_seen)
        if flags is not None:
            columns["success"] = flags
            seen.append(success)
        self._infos_seen = tuple(dict.fromkeys([*self._infos_seen, *seen]))
        return {with_player(f"episode/{key}", player): each for key, each in columns.items()}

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
        warn_of_missing(self, self._info_keys, self._infos_seen)

    def _start_clock(self) -> None:
        self._clock_started = time.monotonic()
        self._speed_mark = time.perf_counter(), self._steps_counted

    def _seconds_run(self) -> float:
        running = 0.0 if self._clock_started is None else time.monotonic() - self._clock_started
        return self._earlier_seconds + running

    def _log_own(self, numbers: Iterable[tuple[str, Any]]) -> None:
        """Log the numbers that are not None, to this logger alone. Others work out their own."""
        run = current_run()
        prefix, step = run.log_prefix, run.outermost.step
        rows = [
            (prefix + name, float(value) if isinstance(value, _NUMBERS) else as_number(name, value))
            for name, value in numbers
            if value is not None
        ]
        if overrides(self, AbstractLogger, "write") or overrides(self, AbstractLogger, "on_log"):
            for name, value in rows:
                self.on_log(name, value, step)
        elif rows:
            self._write_rows(rows, self._earlier_steps + step)

    def _log_learning(self, agent: AbstractPolicy) -> None:
        found = learners_in(agent)
        for player, one, learner in found:
            if getattr(learner, "loss", None) is not None:
                numbers = {"loss": learner.loss, **learner.metrics}
                numbers = numbers | training_numbers(one) | numbers
                owner = player if len(found) > 1 else None
                self._log_own((with_player(f"train/{k}", owner), v) for k, v in numbers.items())

    def _log_speed(self) -> None:
        (then, before), now = self._speed_mark, time.perf_counter()
        self._speed_mark = now, self._steps_counted
        self._log_own([(SPEED, (self._steps_counted - before) / max(now - then, 1e-9))])


def with_player(name: str, player: Player) -> str:
    """The logged name of one player's number."""
    return name if player is None else f"{name}/{player}"


def learners_in(agent: AbstractPolicy) -> list[tuple[Player, AbstractPolicy, Any]]:
    """List `(player, agent, learner)` for each agent that has a learner."""
    agents = learning_agents(agent)
    found = ((p, one, getattr(getattr(one, "policy", None), "learner", None)) for p, one in agents)
    return [entry for entry in found if entry[2] is not None]


def successes(entries: Sequence[Any], is_expected: bool = False) -> list[float] | None:
    """Return the episodes' `is_success` as numbers, or None if none has it and it is unexpected.

    An episode without it has failed, since some envs mention only their successes.
    """
    flags = [e if e is None or isinstance(e, _NUMBERS) else _number_in(e) for e in entries]
    if not is_expected and not _has_any(flags):
        return None
    return [float(flag or 0) for flag in flags]


def _has_any(entries: Sequence[object]) -> bool:
    return bool([entry for entry in entries if entry is not None])


def _number_in(entry: object) -> float | None:
    with contextlib.suppress(UsageTypeError):
        return as_number("is_success", entry)
    return None


def _infos_of(
    env: AbstractEnv, lanes: Sequence[int], player: Player
) -> tuple[Sequence[Any], Sequence[int]]:
    """The infos of `env`, and which of them belong to `lanes`."""
    if isinstance(env, VectorEnv):
        return columns_of(env)[player].info, lanes
    try:
        return [ask(env.info, player)], [0]
    except TypeError:  # A game's info() may take no player.
        return [{}], [0]


def checked_keys(info_keys: Iterable[str], prefix: str, taken: Collection[str]) -> tuple[str, ...]:
    """Check an `info_keys` argument. The names in `taken` are logged under `prefix` already."""
    is_many = isinstance(info_keys, Iterable) and not isinstance(info_keys, str)
    keys = list(info_keys) if is_many else [info_keys]
    for key in keys:
        if not isinstance(key, str):
            raise UsageTypeError(f'info_keys takes names, as in ["distance"], got {info_keys!r}.')
        if key in taken:
            raise UsageError(f"{prefix}/{key} is logged already. Rename that entry of the info.")
    return tuple(dict.fromkeys(map(str, keys)))


def warn_of_missing(hook: object, info_keys: Iterable[str], seen: Collection[str]) -> None:
    """Warn of each key that is not among those seen."""
    for key in info_keys:
        if key not in seen:
            warnings.warn(
                f"{hook!r} has {key!r} in info_keys, but no episode ended with it in info()."
                f"{checks.suggestion(key, seen)}",
                stacklevel=2,
            )


def _no_write(logger: AbstractLogger) -> MissingMethodError:
    name = type(logger).__name__
    return MissingMethodError(f"{name} must define `def write(self, name, value, step)`.")

"""`StopOnMetric`: stopping on any logged number."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore.core.context import current_run
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stop import AbstractStopCondition, mean_of
from rlcore.envs.base import AbstractEnv
from rlcore.hooks.loggers.base import EPISODE_NAMES, SPEED, AbstractLogger, Rows


class StopOnMetric(AbstractStopCondition):
    """Stops when the mean of the last `window` values of a logged number passes a limit.

    It sees all that a logger would, with or without one in the run, and any `episode/<key>` of
    the info. A name that never comes is warned of when the run ends.

    Args:
        name: Such as "episode/success", "eval/return" or "train/loss".
        above: Stop on a mean that is greater than this.
        below: Stop on a mean that is less than this. With both, either will do, unless `above`
            is the lower: then the mean must lie between them.
        window: How many values must have come. With 1, any value of the latest step will do.
            Otherwise the values of one step count alike, whichever lanes they come from.
    """

    batched = True
    _unsaved = ("name", "above", "below", "window", "_listener")

    def __init__(
        self, name: str, above: float | None = None, below: float | None = None, window: int = 1
    ) -> None:
        if not isinstance(name, str) or not name:
            raise UsageTypeError(f'StopOnMetric takes a name first, like "eval/return": {name!r}.')
        if above is None and below is None:
            raise UsageError(f"StopOnMetric({name!r}) needs a limit. Pass above= or below=.")
        self.name, self.window = name, checks.count("window", window)
        self.above = None if above is None else checks.number("above", above)
        self.below = None if below is None else checks.number("below", below)
        self._listener = _MetricListener(self)

    def reset(self) -> None:
        self._listener.forget()

    def __call__(self, agent: AbstractPolicy, env: AbstractEnv) -> bool:
        if self._listener._clock_started is None:
            raise UsageError(
                f"{self!r} would never fire, since the run does not know of it. Pass it as the "
                "stop condition, or combine it with | and &."
            )
        above, below = self.above, self.below
        for mean in self._listener.means():
            passes = above is not None and mean > above, below is not None and mean < below
            is_band = above is not None and below is not None and above < below
            if all(passes) if is_band else any(passes):
                return True
        return False

    def __repr__(self) -> str:
        limits = {"above": self.above, "below": self.below}
        given = "".join(f", {key}={value:g}" for key, value in limits.items() if value is not None)
        window = f", window={self.window}" if self.window > 1 else ""
        return f"StopOnMetric({self.name!r}{given}{window})"

    def _watchers(self) -> Sequence[AbstractHook]:
        return (self._listener,)

    def _check_env(self, env: AbstractEnv) -> None:
        if self.name.startswith("episode/") and not isinstance(env, AbstractEnv):
            raise UsageError(
                f"{self!r} waits for episodes, and fit plays none. Add Evaluate(env), and watch "
                '"eval/return" or "eval/success".'
            )


@stored(latest="_latest")
class _MetricListener(AbstractLogger):
    """Keeps the latest values of the watched name, and only the names of all other numbers."""

    _unsaved = ("_condition", "_watched", "_new", "_means")

    def __init__(self, condition: StopOnMetric) -> None:
        super().__init__()
        self._condition = condition
        self._watched = condition.name
        self.forget()

    def forget(self) -> None:
        """Forget all values, for a new run."""
        self._latest: dict[str, list[float]] = {}
        self._new: list[float] = []  # The watched values since the last check.
        self._means: list[float] | None = None
        self._steps_counted = 0

    def means(self) -> list[float]:
        """Return the means to compare with the limits. There is none until the window is full."""
        if self._new or self._means is None:
            window, new, self._new = self._condition.window, self._new, []
            values = self._latest.get(self._watched, [])
            if new:
                values = new if window == 1 else (values + [mean_of(new)] * len(new))[-window:]
                self._latest[self._watched] = values
            is_full = len(values) >= window
            self._means = values if window == 1 else [mean_of(values[-window:])] if is_full else []
        return self._means

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        run, name = current_run(), self._condition.name
        self._watched = run.logged_name(name)
        loggers = (hook for hook in run.hooks if isinstance(hook, AbstractLogger))
        paces = [hook.every for hook in loggers if not isinstance(hook, _MetricListener)]
        self.every, self._logs_speed = min(paces, default=1_000), name.endswith(SPEED)
        key = name.partition("episode/")[2]
        keys = [key, key.rpartition("/")[0]]  # The second is without a player.
        self._info_keys = tuple(key for key in keys if key and key not in EPISODE_NAMES)
        super().pre_experiment(agent, env)

    def _write_rows(self, rows: Rows, step: int) -> None:
        for name, value in rows:
            self._latest.setdefault(name, [])
            if name == self._watched:
                self._new.append(value)

    def _end_run(self) -> None:
        super()._end_run()
        run, name = current_run(), self._watched
        if name not in self._latest and run.error is None and not run.replaying:
            infos = (k if "episode/" in k else f"episode/{k}" for k in self._infos_seen)
            near = checks.suggestion(name, [*self._latest, *infos])
            logged = f" The run logged {', '.join(list(self._latest)[:12]) or 'nothing'}."
            warnings.warn(
                f"{self._condition!r} could not fire: {name!r} was never logged.{near or logged}",
                stacklevel=2,
            )

    def _warn_of_missing(self) -> None:
        """Stay silent, since this listener's info keys are only derived from the watched name."""

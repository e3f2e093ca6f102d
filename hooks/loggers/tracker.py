"""The base of `WandB` and `MLflow`, which keeps one tracker run across a script's resumes."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner.players import learning_agents
from rlcore.core.context import current_run, is_replaying
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv
from rlcore.hooks.loggers.base import AbstractLogger

Row = tuple[str, float, int, int]
"""A name, its value, the step, and the time in milliseconds, which no two rows share."""

_SEND_SECONDS = 1.0
_BATCH = 1_000


@stored(extra=["id", "unsent"])
class Tracker(AbstractLogger):
    """Sends rows in batches. What can't be sent waits for a later try."""

    _unsaved: ClassVar[tuple[str, ...]] = ("_id", "_unsent", "_config", "_settings", "_link")

    def __init__(
        self, config: Mapping[str, object] | None, every: int, info_keys: Iterable[str], speed: bool
    ) -> None:
        super().__init__(every, info_keys=info_keys, speed=speed)
        if config is not None and not isinstance(config, Mapping):
            raise UsageTypeError(f"config takes a dict of settings by name, got {config!r}.")
        self._config = {str(key): _plain(value) for key, value in (config or {}).items()}
        self._settings: dict[str, object] = {}
        self._id = uuid.uuid4().hex[:16]
        self._unsent: list[Row] = []
        self._link = _Link()

    def _connect(self, config: Mapping[str, object]) -> None:
        """Start the tracker run that `_id` names, or go on in it."""
        raise NotImplementedError

    def _send(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def _send_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        raise NotImplementedError

    def _disconnect(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def write(self, name: str, value: float, step: int) -> None:
        if not is_replaying():
            self._link.stamp = max(self._link.stamp + 1, int(time.time() * 1_000))
            self._unsent.append((name, value, step, self._link.stamp))

    def write_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        if not is_replaying():
            self._link.media.append((name, value, step))

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        super().post_act(agent, env)
        if (self._unsent or self._link.media) and time.monotonic() >= self._link.due:
            self._flush()

    def _state_to_save(self) -> dict[str, Any]:
        if self._link.is_open and not self._link.is_failing:  # Or a resume would send them again.
            self._flush()
        return super()._state_to_save() | {"id": self._id, "unsent": list(self._unsent)}

    def _load_state(self, saved: Saved) -> None:
        self._id, self._unsent = saved.take("id"), list(saved.take("unsent"))
        super()._load_state(saved)

    def _begin_run(self, agent: AbstractPolicy) -> None:
        super()._begin_run(agent)
        run = current_run()
        self._settings = self._settings or _settings_of(
            agent, run.outermost.env, run.outermost.seed
        )
        run.on_start(self._start)  # A checkpoint may yet bring the id of an earlier process.
        run.outermost.on_exit(self._finish)

    def _start(self) -> None:
        if not self._link.is_failing:
            self._flush()

    def _flush(self) -> None:
        link = self._link
        if is_replaying():
            return
        media, link.media = link.media, []
        with self._attempt():
            if not link.is_open:
                self._connect(self._settings | self._config)
                link.is_open = True
            while self._unsent:
                self._send(self._unsent[:_BATCH])
                del self._unsent[:_BATCH]
            for item in media:
                self._send_media(*item)

    def _finish(self) -> None:
        self._flush()
        if self._link.is_open:
            self._link.is_open = False
            with self._attempt():
                self._disconnect(current_run().error)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        link, began = self._link, time.monotonic()
        try:
            with seeds.globals_kept():  # MLflow draws its runs' names from `random`.
                yield
            link.is_failing = False
        except Exception as error:  # A network, a server or a database may raise anything.
            link.is_failing = True
            if not link.has_warned:
                link.has_warned = True
                warnings.warn(
                    f"{self!r} failed ({type(error).__name__}: {error}). The run goes on, and "
                    "its numbers will be sent if the tracker comes back before it ends.",
                    stacklevel=2,
                )
        # Retries to a server that is down take at most a tenth of the run's time.
        now = time.monotonic()
        link.due = now + max(_SEND_SECONDS, 10 * (now - began) * link.is_failing)


class _Link:
    """The state of the connection in this process, which is not saved."""

    def __init__(self) -> None:
        self.is_open = self.is_failing = self.has_warned = False
        self.due, self.stamp = 0.0, 0
        self.media: list[tuple[str, str | np.ndarray, int]] = []


def _settings_of(agent: AbstractPolicy, env: AbstractEnv, seed: int | None) -> dict[str, object]:
    found: dict[str, object] = {"agent": name_of(agent), "env": repr(env)}
    agents = learning_agents(agent)
    for player, one in agents:
        settings = getattr(one, "settings", None)
        if dataclasses.is_dataclass(settings):
            settings = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings)}
        for key, value in settings.items() if isinstance(settings, Mapping) else ():
            found[f"{player}/{key}" if len(agents) > 1 else str(key)] = _plain(value)
    return found if seed is None else found | {"seed": seed}


def _plain(value: object) -> object:
    """A setting as JSON would hold it."""
    if isinstance(value, np.generic):
        return _plain(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return name_of(value) if hasattr(value, "__name__") else str(value)

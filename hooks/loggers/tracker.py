"""The base of `WandB` and `MLflow`, which keeps one tracker run across a script's resumes."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner.players import learning_agents
from rlcore.core.context import current_run
from rlcore.core.policy import AbstractPolicy
from rlcore.hooks.full_disk import Attempts
from rlcore.hooks.loggers.base import Rows
from rlcore.hooks.loggers.buffered import BufferedLogger

Record = tuple[str, Any, int, int]
"""A name, its number or medium, the step, and how many records the logger had made before."""

_BATCH = 900  # MLflow takes 1,000 entries at once, tags included.
_MEDIA = str, np.ndarray


@stored(id="_id", count="_count", extra=["unsent"])
class Tracker(BufferedLogger):
    """Sends records in batches, each with a bookmark that says how far the logger has come.

    A resumed run makes the records since its checkpoint again, and skips those up to the bookmark.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("_config", "_settings", "_bookmark")

    def __init__(
        self, config: Mapping[str, object] | None, every: int, info_keys: Iterable[str], speed: bool
    ) -> None:
        super().__init__(every, info_keys, speed)
        if config is not None and not isinstance(config, Mapping):
            raise UsageTypeError(f"config takes a dict of settings by name, got {config!r}.")
        self._config = {str(key): _plain(value) for key, value in (config or {}).items()}
        self._settings: dict[str, object] = {}
        self._id, self._count = uuid.uuid4().hex[:16], 0
        self._bookmark: list[int] | None = None  # It is None while there is no connection.
        self._attempts = Attempts(
            Exception,  # A network, a server or a database may raise anything.
            "{where} failed ({error!r}). The run goes on, and its numbers will be sent if the "
            "tracker comes back before it ends.",
        )

    def _connect(self, config: Mapping[str, object]) -> str | None:
        """Start the tracker run, or go on in it. Return the bookmark that it holds for `_id`."""
        raise NotImplementedError

    def _send(self, numbers: list[Record], bookmark: str) -> None:
        raise NotImplementedError

    def _send_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        raise NotImplementedError

    def _disconnect(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def write_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        self._pending.append((name, value, step, self._count))
        self._count += 1

    def _encode(self, rows: Rows, step: int) -> list[Record]:
        first, self._count = self._count, self._count + len(rows)
        return [(name, value, step, count) for count, (name, value) in enumerate(rows, first)]

    def _begin_run(self, agent: AbstractPolicy) -> None:
        super()._begin_run(agent)
        self._settings = self._settings or _settings_of(agent)
        current_run().outermost.on_exit(self._finish)

    @seeds.globals_kept()  # MLflow draws its runs' names from `random`.
    def _deliver(self) -> None:
        if self._bookmark is None:
            self._bookmark = json.loads(self._connect(self._settings | self._config) or "[]")
        while batch := self._pending[:_BATCH]:
            new = [record for record in batch if list(record[2:]) > self._bookmark]
            for name, value, step, _ in new:
                if isinstance(value, _MEDIA):
                    send = functools.partial(self._send_media, name, value, step)
                    self._attempts.succeeds(send, self)  # A bad picture must not hold up the rest.
            if new:
                self._send(
                    [r for r in new if not isinstance(r[1], _MEDIA)], json.dumps(new[-1][2:])
                )
            del self._pending[:_BATCH]

    def _finish(self) -> None:
        if self._pending and self._due < math.inf:
            self._flush()
        self._due = math.inf
        if self._bookmark is not None:
            self._bookmark = None
            self._attempts.succeeds(lambda: self._disconnect(current_run().error), self)

    def _state_to_save(self) -> dict[str, Any]:
        if self._bookmark is not None and not self._is_failing:
            self._flush()
        return super()._state_to_save() | {"unsent": list(self._pending)}

    def _load_state(self, saved: Saved) -> None:
        self._pending = list(saved.take("unsent"))
        super()._load_state(saved)


def _settings_of(agent: AbstractPolicy) -> dict[str, object]:
    run, agents = current_run().outermost, learning_agents(agent)
    found: dict[str, object] = {"agent": name_of(agent), "env": repr(run.env)}
    for player, one in agents:
        settings = getattr(one, "settings", None)
        if dataclasses.is_dataclass(settings):
            settings = {f.name: getattr(settings, f.name) for f in dataclasses.fields(settings)}
        for key, value in settings.items() if isinstance(settings, Mapping) else ():
            found[f"{player}/{key}" if len(agents) > 1 else str(key)] = _plain(value)
    return found if run.seed is None else found | {"seed": run.seed}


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

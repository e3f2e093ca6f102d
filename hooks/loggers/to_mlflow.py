"""`MLflow`: logging to an MLflow store."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore.hooks.loggers.media import is_picture
from rlcore.hooks.loggers.tracker import Record, Tracker

_TAG, _BOOKMARK = "rlcore.id", "rlcore.bookmark"
_PARAMS_AT_ONCE = 100


@stored(valid_names="_valid_names")
class MLflow(Tracker):
    """Logs to an MLflow run. It needs the "mlflow" extra.

    A resumed script goes on in the same MLflow run, and repeats no number. If MLflow fails, it
    warns once and the run goes on. Characters that MLflow refuses in a name become `_`, and a
    name that would then be another's gets a number.

    Args:
        experiment: Its name. By default it logs to the active MLflow run if there is one, and
            otherwise to the experiment of `mlflow.set_experiment` or `MLFLOW_EXPERIMENT_NAME`.
        tracking_uri: The store or server. By default, MLflow's own choice.
        run_name: The run's name.
        tags: The run's tags.
        config: More for the run's parameters, which hold the agent's settings.
        every: See `AbstractLogger` for this, `info_keys` and `speed`.
    """

    _unsaved = ("_place", "_labels", "_client", "_run_id", "_is_own_run", "_timestamp")

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        config: Mapping[str, object] | None = None,
        every: int = 1_000,
        info_keys: Iterable[str] = (),
        speed: bool = False,
    ) -> None:
        super().__init__(config, every, info_keys, speed)
        checks.import_extra("mlflow", "mlflow")
        self._place = tracking_uri and os.fspath(tracking_uri), experiment
        self._labels = run_name, {str(key): str(value) for key, value in (tags or {}).items()}
        self._client: Any = None
        self._run_id, self._is_own_run, self._timestamp = "", True, 0
        self._valid_names: dict[str, str] = {}

    def _connect(self, config: Mapping[str, object]) -> str | None:
        mlflow = checks.import_extra("mlflow", "mlflow")
        try:
            self._client = client = mlflow.MlflowClient(self._place[0])
        except Exception as error:  # It calls no server yet, so the store itself is at fault.
            raise UsageError(
                f"MLflow can't open its store ({error}). Pass another tracking_uri, such as "
                '"sqlite:///mlflow.db".'
            ) from error
        run = self._find_run(mlflow)
        self._run_id = run.info.run_id
        new = {self._key(name): str(value)[:6_000] for name, value in config.items()}
        params = [mlflow.entities.Param(*p) for p in new.items() if p[0] not in run.data.params]
        for start in range(0, len(params), _PARAMS_AT_ONCE):
            client.log_batch(self._run_id, params=params[start : start + _PARAMS_AT_ONCE])
        bookmark: str | None = run.data.tags.get(_BOOKMARK)
        return bookmark

    def _find_run(self, mlflow: Any) -> Any:
        """The run that this logger had before, or else the user's active one, or else a new one."""
        client, (uri, name), (run_name, tags) = self._client, self._place, self._labels
        is_pointed = name is None and uri in (None, mlflow.get_tracking_uri())
        active = mlflow.active_run() if is_pointed else None
        if active is not None:
            experiment = active.info.experiment_id
        elif not (is_pointed and (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID"))):
            name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
            with contextlib.suppress(mlflow.MlflowException):  # Another trial may have made it.
                client.get_experiment_by_name(name) or client.create_experiment(name)
            experiment = client.get_experiment_by_name(name).experiment_id
        tags = tags | {_TAG: self._id} | ({"mlflow.runName": run_name} if run_name else {})
        if found := client.search_runs([experiment], f"tags.`{_TAG}` = '{self._id}'"):
            client.update_run((run := found[0]).info.run_id, "RUNNING")
        elif (
            active is not None and _TAG not in (run := client.get_run(active.info.run_id)).data.tags
        ):
            client.log_batch(
                run.info.run_id, tags=[mlflow.entities.RunTag(*t) for t in tags.items()]
            )
        else:  # If another logger has the active run, this one gets a child of it.
            tags |= {"mlflow.parentRunId": active.info.run_id} if active else {}
            run = client.create_run(experiment, tags=tags)
        self._is_own_run = active is None or run.info.run_id != active.info.run_id
        return run

    def _send(self, numbers: list[Record], bookmark: str) -> None:
        entities, metrics = checks.import_extra("mlflow.entities", "mlflow"), []
        for name, value, step, _ in numbers:
            # MLflow drops a row that equals another, as two lanes' might.
            self._timestamp = max(self._timestamp + 1, int(time.time() * 1_000))
            metrics.append(entities.Metric(self._key(name), value, self._timestamp, step))
        self._client.log_batch(self._run_id, metrics, tags=[entities.RunTag(_BOOKMARK, bookmark)])

    def _send_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        file = f"{self._key(name)}/step-{step:09}"
        if isinstance(value, str):
            text = value.encode(errors="backslashreplace").decode()
            self._client.log_text(self._run_id, text, f"{file}.txt")
        elif is_picture(value):
            self._client.log_image(self._run_id, value, f"{file}.png")
        else:
            self._client.log_dict(self._run_id, {"values": value.tolist()}, f"{file}.json")

    def _disconnect(self, error: BaseException | None) -> None:
        failure = "FAILED" if isinstance(error, Exception) else "KILLED"
        client, self._client = self._client, None
        if self._is_own_run:
            client.set_terminated(self._run_id, "FINISHED" if error is None else failure)

    def _key(self, name: str) -> str:
        """Make a name valid for MLflow, both as a key and as a path."""
        if name not in self._valid_names:
            parts = re.sub(r"[^/\w.\- ]", "_", name)[:240].split("/")
            key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
            keys = (key if n == 1 else f"{key}_{n}" for n in itertools.count(1))
            self._valid_names[name] = next(k for k in keys if k not in self._valid_names.values())
        return self._valid_names[name]

    def __repr__(self) -> str:
        return f"MLflow({self._place[1]!r})" if self._place[1] else "MLflow()"

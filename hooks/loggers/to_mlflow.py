"""`MLflow`: logging to an MLflow store."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore.hooks.loggers.media import is_picture
from rlcore.hooks.loggers.tracker import Row, Tracker

_TAG = "rlcore.id"
_PARAMS_AT_ONCE = 100


class MLflow(Tracker):
    """Logs to an MLflow run. It needs the "mlflow" extra.

    A resumed script goes on in the same MLflow run, and repeats no number. If MLflow fails, it
    warns once and the run goes on. Characters that MLflow refuses in a name become `_`.

    Args:
        experiment: Its name. By default `MLFLOW_EXPERIMENT_NAME`, or "Default".
        tracking_uri: The store or server. By default, MLflow's own choice.
        run_name: The run's name.
        tags: The run's tags.
        config: More for the run's parameters, which hold the agent's settings.
        every: See `AbstractLogger` for this, `info_keys` and `speed`.
    """

    _unsaved = ("_place", "_labels", "_client", "_run_id", "_earlier")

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
        experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        self._place = tracking_uri and os.fspath(tracking_uri), experiment
        self._labels = run_name, {str(key): str(value) for key, value in (tags or {}).items()}
        self._client: Any = None
        self._run_id = ""
        # By name, the rows that the run had before; None until they are needed.
        self._earlier: dict[str, Counter[tuple[int, str]] | None] = {}

    def _connect(self, config: Mapping[str, object]) -> None:
        mlflow = checks.import_extra("mlflow", "mlflow")
        (uri, name), (run_name, tags) = self._place, self._labels
        self._client = client = mlflow.MlflowClient(uri)
        try:
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        except mlflow.MlflowException:  # Another trial of a sweep may have just made it.
            if (known := client.get_experiment_by_name(name)) is None:
                raise
            experiment = known.experiment_id
        if found := client.search_runs([experiment], f"tags.`{_TAG}` = '{self._id}'"):
            client.update_run((run := found[0]).info.run_id, "RUNNING")
        else:
            run = client.create_run(experiment, tags=tags | {_TAG: self._id}, run_name=run_name)
        self._run_id, self._earlier = run.info.run_id, dict.fromkeys(run.data.metrics)
        new = {_key(key): str(value)[:6_000] for key, value in config.items()}
        params = [mlflow.entities.Param(*p) for p in new.items() if p[0] not in run.data.params]
        for start in range(0, len(params), _PARAMS_AT_ONCE):
            client.log_batch(self._run_id, params=params[start : start + _PARAMS_AT_ONCE])

    def _send(self, rows: list[Row]) -> None:
        metric = checks.import_extra("mlflow.entities", "mlflow").Metric
        metrics, repeated = [], Counter[tuple[str, int, str]]()
        for name, value, step, stamp in rows:
            row = (key := _key(name)), step, repr(value)
            if repeated[row] < self._rows_before(key)[row[1:]]:
                repeated[row] += 1
            else:
                metrics.append(metric(key, value, stamp, step))
        self._client.log_batch(self._run_id, metrics=metrics)
        for (key, step, text), count in repeated.items():
            self._rows_before(key)[step, text] -= count

    def _rows_before(self, key: str) -> Counter[tuple[int, str]]:
        """Count the rows that the MLflow run already has, so that a resume sends none twice."""
        if (rows := self._earlier.setdefault(key, Counter())) is None:
            history = self._client.get_metric_history(self._run_id, key)
            rows = self._earlier[key] = Counter((m.step, repr(float(m.value))) for m in history)
        return rows

    def _send_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        file = f"{_key(name)}/step-{step:09}"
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
        client.set_terminated(self._run_id, "FINISHED" if error is None else failure)

    def __repr__(self) -> str:
        return f"MLflow({self._place[1]!r})"


def _key(name: str) -> str:
    """Make a name valid for MLflow, both as a key and as a path."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:240].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)

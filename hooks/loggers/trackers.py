"""`WandB` and `MLflow`, and their base, which keeps one tracker run across a script's resumes."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from rlcore._base import checks, seeds
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner.players import learning_agents
from rlcore.core.context import current_run
from rlcore.core.policy import AbstractPolicy
from rlcore.hooks.full_disk import Attempts
from rlcore.hooks.loggers.base import Rows
from rlcore.hooks.loggers.buffered import BufferedLogger
from rlcore.hooks.loggers.media import histogram, is_picture

Record = tuple[str, Any, int, int]
"""A name, its number or medium, the step, and how many records the logger had made before."""

_BATCH = 900  # MLflow takes 1,000 entries at once, tags included.
_MEDIA = str, np.ndarray
# W&B's own step can't go back after a resume, nor hold two episodes that end together.
_STEP = "global_step"
_TAG, _BOOKMARK = "rlcore.id", "rlcore.bookmark"
_PARAMS_AT_ONCE = 100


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
                numbers = [record for record in new if not isinstance(record[1], _MEDIA)]
                self._send(numbers, json.dumps(new[-1][2:]))
            del self._pending[:_BATCH]

    def _finish(self) -> None:
        super()._finish()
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


@stored(run_id="_run_id")
class WandB(Tracker):
    """Logs to a Weights & Biases run, against `global_step`. It needs the "wandb" extra.

    A resumed script goes on in the same W&B run, and repeats no number that the server has. If W&B
    fails, it warns once and the run goes on.

    Args:
        project: The W&B project.
        config: More for the run's config, which holds the agent's settings.
        every: See `AbstractLogger` for this, `info_keys` and `speed`.
        **options: For `wandb.init`, such as `name`, `entity`, `group`, `tags`, `dir` or `mode`.
    """

    _unsaved = ("_options", "_remote")

    def __init__(
        self,
        project: str | None = None,
        *,
        config: Mapping[str, object] | None = None,
        every: int = 1_000,
        info_keys: Iterable[str] = (),
        speed: bool = False,
        **options: object,
    ) -> None:
        super().__init__(config, every, info_keys, speed)
        known = inspect.signature(checks.import_extra("wandb", "wandb").init).parameters
        for name in options:
            if name not in known:
                near = checks.suggestion(name, [*known, "every", "info_keys", "speed"])
                raise UsageTypeError(f"Neither WandB nor wandb.init takes {name}=.{near}")
        self._run_id = str(options.pop("id", None) or os.environ.get("WANDB_RUN_ID") or self._id)
        if isinstance(folder := options.get("dir"), str | os.PathLike):
            options["dir"] = os.path.abspath(folder)  # W&B's service may have started elsewhere.
        self._options = {"project": project, "resume": "allow", "reinit": "create_new"} | options
        self._remote: Any = None

    def _connect(self, config: Mapping[str, object]) -> str | None:
        wandb = checks.import_extra("wandb", "wandb")
        try:
            self._remote = wandb.init(id=self._run_id, config=dict(config), **self._options)
        except wandb.errors.UsageError as error:
            raise UsageError(f"W&B refuses {self!r}: {error}") from error
        self._remote.define_metric("*", step_metric=_STEP)
        return self._remote.summary.get(f"rlcore_{self._id}") if self._remote.resumed else None

    def _send(self, numbers: list[Record], bookmark: str) -> None:
        lines: list[dict[str, float]] = []
        for name, value, step, _ in numbers:
            key = _wandb_key(name)
            if not lines or lines[-1][_STEP] != step or key in lines[-1]:
                lines.append({_STEP: step})
            lines[-1][key] = value
        for line in lines:
            self._remote.log(line)
        self._remote.summary[f"rlcore_{self._id}"] = bookmark

    def _send_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        wandb = checks.import_extra("wandb", "wandb")
        item: object = value
        if not isinstance(value, str) and is_picture(value):
            item = wandb.Image(value)
        elif not isinstance(value, str):
            item = wandb.Histogram(np_histogram=histogram(value))
        self._remote.log({_wandb_key(name): item, _STEP: step})

    def _disconnect(self, error: BaseException | None) -> None:
        remote, self._remote = self._remote, None
        remote.finish(exit_code=int(error is not None))

    def __repr__(self) -> str:
        return f"WandB({self._options['project']!r})"


def _wandb_key(name: str) -> str:
    is_taken = name in (_STEP, "_step", "_runtime", "_timestamp", "")
    return f"{name}_" if is_taken else name.encode(errors="backslashreplace").decode()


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
        # Given no place of its own, it logs where the user has pointed MLflow.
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
        elif active and _TAG not in (run := client.get_run(active.info.run_id)).data.tags:
            entities = [mlflow.entities.RunTag(*tag) for tag in tags.items()]
            client.log_batch(run.info.run_id, tags=entities)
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

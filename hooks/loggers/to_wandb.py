"""`WandB`: logging to Weights & Biases."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore.hooks.loggers.media import histogram, is_picture
from rlcore.hooks.loggers.tracker import Record, Tracker

# W&B's own step can't go back after a resume, nor hold two episodes that end together.
_STEP = "global_step"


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
            key = _key(name)
            if not lines or lines[-1][_STEP] != step or key in lines[-1]:
                lines.append({_STEP: step})
            lines[-1][key] = value
        for line in lines:
            self._remote.log(line)
        self._remote.summary[f"rlcore_{self._id}"] = bookmark

    def _send_media(self, name: str, value: str | np.ndarray, step: int) -> None:
        wandb = checks.import_extra("wandb", "wandb")
        item = value
        if not isinstance(value, str):
            as_picture = is_picture(value)
            item = (
                wandb.Image(value) if as_picture else wandb.Histogram(np_histogram=histogram(value))
            )
        self._remote.log({_key(name): item, _STEP: step})

    def _disconnect(self, error: BaseException | None) -> None:
        remote, self._remote = self._remote, None
        remote.finish(exit_code=int(error is not None))

    def __repr__(self) -> str:
        return f"WandB({self._options['project']!r})"


def _key(name: str) -> str:
    is_taken = name in (_STEP, "_step", "_runtime", "_timestamp", "")
    return f"{name}_" if is_taken else name.encode(errors="backslashreplace").decode()

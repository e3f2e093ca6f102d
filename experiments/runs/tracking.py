"""`--track`: the hook that logs a run to Weights & Biases or MLflow."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from rlcore._base.checks import import_extra
from rlcore.experiments.runs.config import RunConfig
from rlcore.hooks import MLflow, WandB

_SQLITE = "sqlite:///"


def with_store(config: RunConfig) -> RunConfig:
    """Record the absolute path of MLflow's local store, so that any resume finds it."""
    if config.track is None:
        return config
    library = import_extra(config.track, config.track)
    if config.track != "mlflow":
        return config
    uri = config.track_in or library.get_tracking_uri()
    if uri.startswith(_SQLITE):
        uri = _SQLITE + os.path.abspath(uri.removeprefix(_SQLITE))
    elif os.path.isabs(uri) or (":" not in uri and uri != "databricks"):
        uri = os.path.abspath(uri)
    elif not uri.startswith("file:"):
        # A server's address comes only from the environment: it may hold a password, and one in
        # someone else's folder would be sent the user's own.
        return dataclasses.replace(config, track_in=None)
    return dataclasses.replace(config, track_in=uri)


def make_store(config: RunConfig) -> None:
    """Create a local MLflow store first, so that trials which start together don't race to."""
    if store := with_store(config).track_in:
        import_extra("mlflow", "mlflow").MlflowClient(store)


def tracker(config: RunConfig, out: Path) -> WandB | MLflow:
    """Make the hook for a run that is tracked."""
    name = f"{config.name}-seed{config.seed}"
    settings = config.described() | {"seed": config.seed}
    if config.track == "mlflow":
        return MLflow(tracking_uri=config.track_in, run_name=name, config=settings)
    usual = {"project": "rlcore", "name": name, "dir": str(out.absolute())}
    unset: Any = {key: v for key, v in usual.items() if f"WANDB_{key.upper()}" not in os.environ}
    return WandB(unset.pop("project", None), config=settings, **unset)


def variables() -> dict[str, str]:
    """Return the environment variables that say where and how to track."""
    return {name: v for name, v in os.environ.items() if name.startswith(("WANDB_", "MLFLOW_"))}

"""`make_config`: an offline job's settings, from a JSON5 file and dotted overrides."""

import contextlib
import dataclasses
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlcore._base import checks, files, limits, sources
from rlcore._base.checks import MistakeError, UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore.data.framing import checked_history
from rlcore.offline import config_schema as schema
from rlcore.offline.algorithms.bc import BC
from rlcore.offline.base import BaseAgent, agent_class, agent_names
from rlcore.offline.config_data import FUNCTION, setting_names, settings_of
from rlcore.offline.config_schema import CONFIG_VERSION, AlgorithmConfig, Config, ModelConfig
from rlcore.offline.dynamics import Dynamics
from rlcore.offline.evaluators import FQE, ModelBasedOPE
from rlcore.offline.loaders.minari import find_data
from rlcore.offline.loaders.table import no_such_file
from rlcore.offline.values import BehaviourQ

PARTS: dict[str, type[BaseAgent]] = {"dynamics": Dynamics, "behaviour": BC, "q": BehaviourQ}
ESTIMATORS = {"fqe": FQE, "mb_ope": ModelBasedOPE}
_LEA_ENV_KEYS = ("held_out", "max_steps")
_PAIR = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_CODE_KEYS = "data.reward", "data.done", "env.external.data_loader"
_DATA = "env.external.data_file_path"


def make_config(overrides: Mapping[str, Any] | None = None, path: PathLike | None = None) -> Config:
    """Read and check a config. An unknown key or a wrong value is an error that names it.

    Args:
        overrides: Values by dotted key, such as `{"train.seed": 1}`. They win over the file.
        path: A JSON5 file. Paths in it count from its own folder. Any Python file that it
            names is run.
    """
    if overrides is not None and not isinstance(overrides, Mapping):
        raise UsageTypeError(
            f"make_config takes a dict of overrides first, got {overrides!r}. For a file, write "
            "make_config(path=...)."
        )
    raw: dict[str, Any] = {}
    file = None if path is None else files.as_path("The config's path", path)
    folder = Path.cwd() if file is None else file.absolute().parent
    _merge(raw, {"train.model_dir": schema.TrainConfig.model_dir}, folder)
    _merge(raw, {} if file is None else read_raw(file), folder)
    _merge(raw, overrides or {}, Path.cwd())
    if isinstance(version := raw.get("version", 0), int) and version > CONFIG_VERSION:
        raise UsageError(f"This config has version {version}, which needs a later rlcore.")
    for file in schema.build(Config, {"imports": raw.get("imports", [])}, "", []).imports:
        sources.run_file(file)

    names, model = agent_names(), raw.setdefault("model", {})
    everywhere = list(schema.dotted_keys(Config))
    chosen = _choose_algorithm(model, names) if isinstance(model, dict) else ""
    everywhere += schema.dotted_keys(AlgorithmConfig, f"model.{chosen}.")
    schema.require_known(model, ["model_name", *PARTS, *names], "model.", everywhere)
    algorithms = {
        name: schema.build(AlgorithmConfig, model.pop(name, {}), f"model.{name}.", everywhere)
        for name in names
        if name not in PARTS
    }
    config = schema.build(Config, raw, "", everywhere)
    model = dataclasses.replace(config.model, _algorithms=algorithms)
    _check(config := dataclasses.replace(config, model=model), everywhere)
    return config


def _choose_algorithm(model: dict[str, Any], names: list[str]) -> object:
    """Fill in a missing `model_name`: the default, or else the only algorithm with a section."""
    given = [name for name in names if name in model]
    if "model_name" not in model and given and ModelConfig.model_name not in given:
        if len(given) > 1:
            raise UsageError(f"The config has sections for {given}. Set model.model_name to one.")
        model["model_name"] = given[0]
    return model.get("model_name", ModelConfig.model_name)


def require_config(config: object, who: str) -> Config:
    """Refuse what `make_config` did not make."""
    if not isinstance(config, Config):
        raise UsageTypeError(f"{who} needs the result of make_config(...), got {config!r}.")
    return config


def parse_json5(text: str, source: str) -> object:
    """The value that `text` spells. Bad syntax is a `ValueError`."""
    text = _PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)  # json5 can't join surrogates.
    try:
        return checks.import_extra("json5", "offline").loads(text, allow_duplicate_keys=False)
    except RecursionError:
        raise _too_deep(source) from None


def _too_deep(what: str) -> UsageError:
    return UsageError(f"{what} nests deeper than the limit of {limits.CONFIG_NESTING} levels.")


def read_raw(path: Path) -> dict[str, Any]:
    """A config file's values, unchecked."""
    if not path.is_file():
        raise no_such_file(path)
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise UsageError(
            f"{path} is over the limit of {limits.CONFIG_BYTES:,} bytes for a config. If it is the "
            "data, name it in a config, as env.external.data_file_path."
        )
    try:
        content = parse_json5(files.decode(path.read_bytes()), str(path))
    except UsageError:
        raise
    except ValueError as error:
        reason = str(error).replace("<string>:", "line ")
        raise UsageError(f"{path} is not a valid JSON5 config: {reason}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one object, as in {{train: {{seed: 1}}}}.")
    return content


def _merge(raw: dict[str, Any], given: Mapping[str, Any], folder: Path, prefix: str = "") -> None:
    """Put values in, by dotted keys or nested ones, and keep what they don't mention."""
    if prefix.count(".") > limits.CONFIG_NESTING:
        raise _too_deep(f"The config key {prefix[:60]}...")
    for key, value in given.items():
        name, dot, rest = str(key).partition(".")
        if not dot and not isinstance(value, Mapping):
            raw[name] = anchored(prefix + name, value, folder)
            continue
        is_schedule = not dot and ("points" in value or {"start", "end", "steps"} <= set(value))
        if is_schedule or not isinstance(raw.get(name), dict):
            raw[name] = {}
        _merge(raw[name], {rest: value} if dot else value, folder, f"{prefix}{name}.")


def anchored(key: str, value: object, folder: Path) -> object:
    """A key's value, with any path in it made absolute and a Minari id made its folder."""
    is_code = key in _CODE_KEYS or key.startswith("eval.policies.")
    if is_code and isinstance(value, str) and FUNCTION.fullmatch(value):
        return str(folder / os.path.expanduser(value))
    if key not in ("imports", _DATA, "train.model_dir"):
        return value
    if isinstance(value, list | tuple):
        return [anchored(key, item, folder) for item in value]
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        return value
    path = folder / os.path.expanduser(value)
    if "\0" in str(path) or max(len(part) for part in path.parts) > 255:
        raise UsageError(f"{key} must be a path, got {value!r:.100}.")
    is_id = key == _DATA and isinstance(value, str) and not os.path.exists(path)
    return ((is_id and find_data(value)) or path).absolute()


@contextlib.contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except MistakeError as error:
        raise UsageError(f"{key}: {error}") from None


def _check(config: Config, everywhere: list[str]) -> None:
    """Check what the types can't express, so that it fails now and not after training."""
    with _about("model.model_name"):
        agent_class(name := config.model.model_name)
        if name in PARTS or name in dir(ModelConfig):
            raise UsageError(f"model.{name} has another meaning. Register the agent anew.")
    for name in dict.fromkeys([*PARTS, *agent_names()]):
        cls, section = PARTS.get(name) or agent_class(name), getattr(config.model, name)
        own = [*setting_names(cls), *_LEA_ENV_KEYS * (name == "dynamics")]
        schema.require_known(section.hyper_params, own, f"model.{name}.hyper_params.", everywhere)
        if section.hyper_params:
            with _about(f"model.{name}.hyper_params"):
                settings = settings_of(config, name, cls).items()
                cls.settings_class(**{k: v for k, v in settings if k in setting_names(cls)})
        schedule = getattr(section, "train_schedule", None)
        if schedule is not None and not 0 < len(schedule) == len(set(schedule)):
            raise UsageError(
                f"model.{name}.train_schedule needs at least one phase, and each at most once; "
                f"got {list(schedule)}."
            )
    for name, estimator in ESTIMATORS.items():
        taken = ("policy", "dataset", "env", "settings")
        own = [key for key in inspect.signature(estimator).parameters if key not in taken]
        own += setting_names(BehaviourQ) * (estimator is FQE)
        schema.require_known(getattr(config.eval, name), own, f"eval.{name}.", everywhere)
    with _about("data.history"):
        checked_history(config.data.history or 0)
    checks.count("train.seed", config.train.seed, minimum=0)
    scores = config.env.external.reference_scores
    if scores is not None and not (len(scores) == 2 and scores[0] < scores[1]):
        raise UsageError(
            f"env.external.reference_scores must be [random, expert], got {list(scores)}."
        )

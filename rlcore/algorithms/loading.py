"""Rebuilding an agent from the file that its `save` wrote."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore._persist import archive, migrations
from rlcore._persist import state as states
from rlcore._persist.names import find_class
from rlcore.algorithms.base import MAKERS, Algorithm, activations_of, arguments_of, as_json
from rlcore.algorithms.central_critic import FillInActions
from rlcore.data.schedules import SCHEDULES
from rlcore.envs import literals
from rlcore.learning.boards import ColumnScorer
from rlcore.learning.learner import AbstractLearner, replace_rate
from rlcore.learning.optimizers import MissingCodeError
from rlcore.policies import Agent, Spaces
from rlcore.policies.settings import first_values_of, is_code, warn_if_over

_DATA = {cls.__name__: cls for cls in (*SCHEDULES, FillInActions, ColumnScorer)}
_FORMS = {"code"}, {"literal"}, {"data", "fields"}
"""The keys with which `as_json` describes a setting that is not plain JSON."""
_ONLY_FOR_LEARNING = ("reward_transform", "postprocess", "optimizer", "demonstrations")
_SPARE_WEIGHTS = 1 << 24  # For parts that are built, and then replaced by the saved ones.


class _WeightLimit(TorchFunctionMode):
    """Refuses to allocate more weights than a file holds, whatever sizes its header claims."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.left = count

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.full):  # What layers and tables are allocated with.
            self.left -= func(*args, **kwargs | {"device": "meta"}).numel()
            if self.left < 0:
                raise UsageError(
                    "The saved network differs from this one: these settings and spaces need far "
                    "more weights than the file holds, which is the limit. Use those that it was "
                    "saved with."
                )
        return func(*args, **kwargs)


def load(path: PathLike, *, into: Agent | None = None, **settings: object) -> Any:
    """`rlcore.load`, for a file whose class has been imported."""
    return agent_from(path, archive.read(path, "agent"), into, settings)


def agent_from(
    path: PathLike,
    contents: archive.Contents,
    into: Agent | None,
    settings: dict[str, Any],
    load_state: Callable[[Any, dict[str, Any], int], None] = states.load,
) -> Agent:
    """`rlcore.load`, once the file has been read."""
    header, state, version = contents
    header = migrations.upgraded_agent_header(header, version)
    if into is None:
        with _WeightLimit(_SPARE_WEIGHTS + _numbers_in(state)):
            agent = _build(path, header, settings)
    elif settings or not isinstance(into, Agent):
        raise UsageTypeError("into= takes an Agent that is already built, and no other settings.")
    else:
        agent = into
        saved = header.get("class", "").rpartition(":")[2].rpartition(".")[2]
        kinds = [cls.__name__ for cls in type(into).__mro__]
        if isinstance(into, Algorithm) and saved and saved not in kinds:
            raise UsageError(f"{path} holds a {saved}, which can't be loaded into {into!r}.")
        _require_activations(path, header, into)
    agent._require_spaces(header["spaces"])
    new = [name for name, value in settings.items() if _is_new(header["settings"], name, value)]
    if _has_new_explorer(agent, state.get("explorer"), new):
        state["explorer"] = migrations.SKIP
    load_state(agent.policy, state, version)
    agent._connect_parts()
    if into is None and "activation" not in settings:
        _require_activations(path, header, agent)
    learner = getattr(agent.policy, "learner", None)
    if isinstance(learner, AbstractLearner) and isinstance(agent, Algorithm):
        given = {k: v for k, v in first_values_of(agent.settings).items() if k in settings}
        agent.settings._overwrite(given)  # They take the place of what had been assigned.
        # `priority_beta` goes by the replay buffer's count, which starts again.
        rates = {name: settings[name] for name in new if name != "priority_beta"}
        warn_if_over(agent.settings, rates, learner.steps, stacklevel=4)
        had_function = isinstance(header["settings"].get("optimizer"), dict)  # It gave the rate.
        if "learning_rate" in settings or ("optimizer" in new and had_function):
            replace_rate(learner, settings.get("learning_rate", agent.settings.learning_rate))
    return agent


def _require_activations(path: PathLike, header: dict[str, Any], agent: Agent) -> None:
    """Refuse an agent with other activations than the file's, though its weights would fit."""
    own = activations_of(agent)
    for place, layer in header.get("activations", {}).items():
        if own.get(place, layer) != layer:
            raise UsageError(
                f"{path} has a {layer} at model.{place}, and this agent a {own[place]}. Use the "
                "activation or network that it had. If you changed its layers, do so again and "
                "pass into=agent."
            )


def _numbers_in(state: object) -> int:
    if isinstance(state, dict | list | tuple):
        return sum(map(_numbers_in, state.values() if isinstance(state, dict) else state))
    return math.prod(getattr(state, "shape", ()))


def _is_new(saved: dict[str, object], name: str, value: object) -> bool:
    """Whether a given setting is data, and not what the file has."""
    was, now = (json.dumps(x, default=repr) for x in (saved.get(name), as_json(value)))
    return name not in ("device", "demonstrations") and not is_code(value) and now != was


def _has_new_explorer(agent: Agent, saved: object, new: list[str]) -> bool:
    """Whether the explorer that was built from new settings takes the saved one's place."""
    if not new or not isinstance(saved, dict):
        return False
    kind = str(saved.get("class")).rpartition(":")[2].rpartition(".")[2]
    is_alike = kind == type(agent.policy.explorer).__name__
    return is_alike or any(name.startswith("exploration_") for name in new)


def _build(path: PathLike, header: dict[str, Any], given: dict[str, Any]) -> Agent:
    if "class" not in header:
        raise UsageError(
            f"{path} holds an agent that was assembled by hand. Build it again the same way, and "
            "call load(path, into=agent)."
        )
    cls, settings = find_class(header["class"], Algorithm), {}
    for name, value in header["settings"].items():
        if name in MAKERS and value and (arguments := arguments_of(given.get(name))):
            if "(" in value["code"] and not value["code"].endswith(arguments):
                raise UsageError(
                    f"{path} was saved with {name}={value['code']}, and holds the attributes that "
                    "those arguments gave. Pass the same ones, and then assign the attributes."
                )
        if name in given or name == "device":
            continue
        if not isinstance(value, dict) or set(value) not in _FORMS:
            settings[name] = value
        elif "literal" in value:
            settings[name] = literals.from_json(value["literal"])
        elif "data" in value:
            settings[name] = _DATA[value["data"]](**value["fields"])
        else:
            message = (
                f"{path} was saved with {name}={value['code']}, and a file holds no code or "
                f"dataset. Pass it again: load(path, {name}=...)."
            )
            if name not in _ONLY_FOR_LEARNING:
                raise UsageError(message)
            settings[name] = functools.partial(_refuse, message)
    agent: Agent = cls(Spaces.from_json(header["spaces"]), **settings, **given)
    return agent


def _refuse(message: str, *args: object) -> NoReturn:
    raise MissingCodeError(message)

"""Copies of an agent's parts to act through, so that acting changes nothing of the originals."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from rlcore._base.checks import UsageError
from rlcore._persist import values
from rlcore._persist.copying import twin_of, uncopyable_in
from rlcore._persist.names import is_ours
from rlcore.core.context import Run
from rlcore.data.buffer import ReplayBuffer
from rlcore.data.signature import Spaces
from rlcore.data.trajectories import AbstractTrajectory
from rlcore.envs.adapters.adapt import is_env
from rlcore.envs.base import ExperienceSource
from rlcore.policies.settings import Settings

T = TypeVar("T")
_SHARED = ExperienceSource, Run, ReplayBuffer, AbstractTrajectory, Spaces, Settings


@dataclasses.dataclass
class _Viewing:
    memo: dict[int, Any] = dataclasses.field(default_factory=dict)
    is_built_in: bool = True


_viewing: ContextVar[_Viewing | None] = ContextVar("viewing", default=None)


@contextmanager
def viewing(owner: object) -> Iterator[_Viewing]:
    """Copy all the views in the block together, so that they share what their originals share."""
    token = _viewing.set(now := _viewing.get() or _Viewing())
    now.is_built_in &= is_ours(type(owner))
    try:
        yield now
    finally:
        _viewing.reset(token)


def view_of(owner: T, learner: object, *pairs: tuple[object, object]) -> T:
    """A deep copy of `owner` that shares the learner's weights, experience, envs and datasets.

    Args:
        pairs: Other parts of `owner`, each with its replacement in the copy.
    """
    with viewing(owner) as now:
        model = getattr(learner, "model", None)
        shared = [part for part in weights_of(model) if part is not model]
        if now.is_built_in and is_built_in(learner):
            shared.append(learner)
        for part, stand_in in (*zip(shared, shared, strict=True), *pairs):
            now.memo.setdefault(id(part), stand_in)
        return copied(owner, now.memo, _SHARED)


def weights_of(model: object) -> list[object]:
    """The parts of a module that a view shares: its weights, and layers with no user's code."""
    if not values.is_module(model):
        return []
    return [*(m for m in model.modules() if all(map(_is_stock, m.modules()))), *model.parameters()]


def independent(view: T) -> T:
    """A copy of a view that has weights of its own."""
    return copied(view, {}, (ExperienceSource, Run))


def is_built_in(*parts: object) -> bool:
    """Whether these and their layers are all ours or torch's, so that acting changes none."""
    models = [model for part in parts if values.is_module(model := getattr(part, "model", None))]
    layers = (layer for model in models for layer in model.modules())
    return all(is_ours(type(part)) for part in parts) and all(map(_is_stock, layers))


def _is_stock(layer: object) -> bool:
    return is_ours(type(layer)) or type(layer).__module__.startswith("torch.nn.modules.")


def copied(owner: T, memo: dict[int, Any], kinds: tuple[type, ...]) -> T:
    """A deep copy that shares envs, open files, locks and all objects of these types."""
    uncopyable: list[str] = []
    try:
        twin = twin_of(owner, memo, uncopyable, lambda v: isinstance(v, kinds) or is_env(v))
    except Exception as error:  # Copying runs users' code, which may raise anything.
        raise _cannot_copy(owner, f"{uncopyable_in(owner)} ({error})") from error
    if uncopyable:
        raise _cannot_copy(owner, f", because of {', '.join(dict.fromkeys(uncopyable))}")
    return copy.copy(owner) if twin is owner else twin


def _cannot_copy(owner: object, why: str) -> UsageError:
    return UsageError(
        f"{type(owner).__name__} can't be copied for an evaluation or a snapshot{why}. If they "
        "may share that value, hold it in an object whose __deepcopy__ returns self."
    )

"""Copies of an agent's parts to act through, so that acting changes nothing of the originals."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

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
_CONTAINERS = list, tuple, set, frozenset, deque


@dataclasses.dataclass
class _Viewing:
    memo: dict[int, Any] = dataclasses.field(default_factory=dict)
    is_built_in: bool = True


_viewing: ContextVar[_Viewing | None] = ContextVar("viewing", default=None)


@contextmanager
def viewing(owner: object) -> Iterator[_Viewing]:
    """Make the views in the block as one, so that what their originals share, they share too."""
    token = _viewing.set(now := _viewing.get() or _Viewing())
    now.is_built_in &= is_ours(type(owner))
    try:
        yield now
    finally:
        _viewing.reset(token)


def view_of(owner: T, learner: object, *pairs: tuple[object, object]) -> T:
    """A deep copy of `owner` that shares the learner's weights, experience, envs and datasets.

    Args:
        pairs: Other parts of `owner`, each with what is to stand for it in the copy.
    """
    with viewing(owner) as now:
        model = getattr(learner, "model", None)
        shared = [part for part in weights_of(model) if part is not model]
        if now.is_built_in and is_built_in(learner):
            shared.append(learner)
        for part, stand_in in (*zip(shared, shared, strict=True), *pairs):
            now.memo.setdefault(id(part), stand_in)
        return _copied(owner, now.memo, _SHARED)


def weights_of(model: object) -> list[object]:
    """What a view shares of a module: its weights, and the layers that hold nothing of a user's."""
    if not values.is_module(model):
        return []
    return [*(m for m in model.modules() if all(map(_is_stock, m.modules()))), *model.parameters()]


def independent(view: T) -> T:
    """A copy of a view that has weights of its own."""
    return _copied(view, {}, (ExperienceSource, Run))


def is_built_in(*parts: object) -> bool:
    """Whether these and their models are all ours or torch's, which a forward pass can't change."""
    models = [model for part in parts if values.is_module(model := getattr(part, "model", None))]
    layers = (layer for model in models for layer in model.modules())
    return all(is_ours(type(part)) for part in parts) and all(map(_is_stock, layers))


def _is_stock(layer: object) -> bool:
    return type(layer).__module__.startswith(("rlcore.", "torch.nn.modules."))


def _copied(owner: T, memo: dict[int, Any], kinds: tuple[type, ...]) -> T:
    _set_aside(owner, memo, kinds)
    attempt, shared = dict(memo), list[str]()
    try:
        twin = twin_of(owner, attempt, shared)
        # deepcopy keeps its originals under the memo's own id, which another object may get next.
        memo.setdefault(id(memo), []).extend(attempt.pop(id(attempt), ()))
        memo.update(attempt)
    except Exception:  # Copying runs users' code, which may raise anything.
        twin, shared = owner, [f"{type(owner).__name__}{uncopyable_in(owner)},"]
    for name in dict.fromkeys(shared):
        _warn(name)
    return copy.copy(owner) if twin is owner else twin


def _set_aside(owner: object, memo: dict[int, Any], kinds: tuple[type, ...]) -> None:
    """Put into `memo` what is of one of these kinds, or an env, so that it is shared."""
    seen, unseen = set(), [owner]
    while unseen:
        if id(value := unseen.pop()) in seen or id(value) in memo:
            continue
        seen.add(id(value))
        if isinstance(value, kinds) or is_env(value):
            memo[id(value)] = value
        elif values.is_tensor(value):
            if not value.is_leaf:  # Torch copies no result of a computation.
                memo[id(value)] = value.detach().clone()
        elif not isinstance(value, type | types.ModuleType) and not values.is_handle(value):
            unseen += [part for part in _parts(value) if type(part) not in values.SCALARS]


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    items = value.values() if isinstance(value, dict) else value
    held = items if isinstance(items, (*_CONTAINERS, ValuesView)) else ()
    return [*held, *values.attributes(value).values()]


def _warn(name: str) -> None:
    warnings.warn(
        f"{name} can't be copied, so evaluations and snapshots share it, and may change it. If "
        "that is right, hold it in an object whose __deepcopy__ returns self.",
        stacklevel=2,
    )

"""The steps that turn values into legal actions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlcore._base import checks
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore.data.schedules import Rate, check_rate
from rlcore.pipes.base import Acting, Pipe, acting_of, steps_of
from rlcore.pipes.runners import as_array
from rlcore.pipes.step import fields_of
from rlcore.policies import AbstractExplorer, EpsilonGreedy, GaussianNoise, Greedy, Spaces
from rlcore.policies.explorers import Mask, _legal_scores, one_hot
from rlcore.policies.picking import Picker


class LegalActionMasker(Pipe):
    """Sets the values of illegal actions to -inf, by the `mask` of the step that they came from."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(source)
        _ = self.base
        if (earlier := selector_before(self)) is not None:
            raise UsageError(f"{name_of(self)} masks values, so put it before {name_of(earlier)}.")

    def __iter__(self) -> Iterator[Any]:
        for values, step in self.with_inputs():
            if (mask := _mask_for(self, step, _require_values(self, values).shape)) is None:
                yield values
            elif not isinstance(values, Tensor):
                yield _legal_scores(values, mask)
            else:
                values = values if values.is_floating_point() else values.float()
                # A legal action that scores -inf must still beat an illegal one.
                floored = values.clamp(min=torch.finfo(values.dtype).min)
                yield floored.masked_fill(torch.from_numpy(~mask).to(values.device), -math.inf)


@stored("explorer", "steps")
class ExplorerSelector(Pipe):
    """Picks an action from each row of values with any explorer; greedily in an evaluation.

    It honours the step's mask, and gives a tensor for a tensor and an array for an array.

    Args:
        seed: Fixes its draws outside a run. In a run, the run's seed does.
    """

    _unsaved, _shown = ("_latest",), "explorer"

    def __init__(
        self, source: Iterable[Any], explorer: AbstractExplorer, seed: int | None = None
    ) -> None:
        super().__init__(source)
        if not isinstance(explorer, AbstractExplorer):
            raise UsageTypeError(
                f"{name_of(self)} needs an explorer, such as Softmax(), got {explorer!r}."
            )
        self.explorer = explorer
        self.steps = 0  # The step for schedules, when no policy drives the pipeline.
        self._latest: tuple[int, ...] = ()
        if seed is not None:
            self.seed(checks.count("seed", seed, minimum=0))
        needs_values = type(explorer) not in (Greedy, EpsilonGreedy)  # Not just the best action.
        if (earlier := selector_before(self)) is not None and needs_values:
            raise UsageError(
                f"{name_of(self)} picks from values, but {name_of(earlier)} before it has already "
                "picked. Keep one of them."
            )

    def __iter__(self) -> Iterator[Any]:
        earlier, acting = selector_before(self), acting_of(self)
        sizes = acting.spaces.sizes if acting else []
        for item, step in self.with_inputs():
            if earlier is None:
                values = as_array(_require_values(self, item))
            else:
                shape = earlier._latest  # Make values whose best actions are those indices.
                values = one_hot(as_array(item), sizes or shape[-1:]).reshape(shape)
            if sizes and values.shape[-1] != sum(sizes):
                raise UsageError(
                    f"{name_of(self)} got {values.shape[-1]} values, but the env has {sum(sizes)} "
                    "actions to choose from. The model must give one value for each."
                )
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise UsageError(f"{name_of(self)} got values with NaN: {values}. Check the model.")
            self._latest = values.shape
            picked = self._select(values, _mask_for(self, step, values.shape), acting)
            yield torch.tensor(picked, device=item.device) if isinstance(item, Tensor) else picked

    def _select(self, values: np.ndarray, mask: Mask, acting: Acting | None) -> np.ndarray:
        rows = values.reshape(-1, values.shape[-1])
        legal = None if mask is None else np.broadcast_to(mask, values.shape).reshape(rows.shape)
        if acting is None:
            pick = Picker(self.explorer, _indices(rows.shape[1]), self.rng, self.steps)
            picked, self.steps = pick(rows, legal), self.steps + len(rows)
        else:
            picked = self._pick(rows, legal, acting)
        return np.reshape(picked, values.shape[:-1] + picked.shape[1:])

    def _pick(self, rows: np.ndarray, legal: Mask, acting: Acting) -> Any:
        spaces = acting.spaces
        pick = Picker(self.explorer, spaces, None if acting.greedy else self.rng, acting.steps)
        if acting.asked is self:
            allowed = np.ones((len(rows), spaces.n_actions), bool) if legal is None else legal
            acting.chances.append(pick.chances(rows, allowed))
            pick.rng = None
        if acting.is_scaled or pick.rng is None or not isinstance(self.explorer, GaussianNoise):
            return pick(rows, legal)
        centre, radius = Spaces(spaces.state, spaces.action).centre_and_radius
        return pick((rows - centre) / radius, legal) * radius + centre  # It clips to [-1, 1].


class ArgMaxer(ExplorerSelector):
    """Gives the index of the largest legal value in each row."""

    _shown = ""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(source, Greedy())


class EpsilonSelector(ExplorerSelector):
    """Gives a random legal index with probability `epsilon`, else the best.

    It takes values, or the indices of an `ArgMaxer` before it.

    Args:
        epsilon: A number or a schedule. It can be set at any time.
        seed: Fixes its draws outside a run. In a run, the run's seed does.
    """

    explorer: EpsilonGreedy
    _shown = "epsilon"

    def __init__(self, source: Iterable[Any], epsilon: Rate = 0.1, seed: int | None = None) -> None:
        super().__init__(source, EpsilonGreedy(epsilon), seed)

    @property
    def epsilon(self) -> Rate:
        """The share of random actions."""
        return self.explorer.epsilon

    @epsilon.setter
    def epsilon(self, rate: Rate) -> None:
        self.explorer.epsilon = check_rate("epsilon", rate, high=1)


def selector_before(step: Pipe) -> ExplorerSelector | None:
    """The nearest step before `step` that picks actions."""
    return next((s for s in steps_of(step.source)[::-1] if isinstance(s, ExplorerSelector)), None)


@functools.lru_cache
def _indices(n: int) -> Spaces:
    """The spaces in which a selector picks when no policy drives it."""
    return Spaces(Discrete(1), Discrete(n))


def _require_values(step: Pipe, values: object) -> Tensor | np.ndarray:
    if not isinstance(values, Tensor | np.ndarray) or not values.ndim:
        got = "one number" if hasattr(values, "ndim") else f"a {name_of(type(values))}"
        raise UsageTypeError(
            f"{name_of(step)} needs a tensor or array with a value for each action, but got {got}. "
            "Put it after SimpleModelRunner."
        )
    return values


def _mask_for(reader: Pipe, step: object, shape: tuple[int, ...]) -> np.ndarray | None:
    """The step's mask, checked against values of this shape."""
    if (given := fields_of(step).get("mask")) is None:
        return None
    mask = as_array(given)
    if mask.shape not in (tuple(shape), tuple(shape[-1:])):
        raise UsageError(
            f"{name_of(reader)} got values shaped {list(shape)}, but the step's mask is shaped "
            f"{list(mask.shape)}. Both need one entry for each action."
        )
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise UsageError(f"{name_of(reader)} needs a mask of true and false, got {mask}.")
    if not mask.any(axis=-1).all():
        raise UsageError(f"{name_of(reader)} got an empty mask. Allow at least one action.")
    return mask.astype(bool, copy=False)

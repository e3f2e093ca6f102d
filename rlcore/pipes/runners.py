"""The pipeline steps that select a record's fields, run the model, and convert to arrays."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from rlcore._base import checks, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore.data.signature import as_rows, has_rows
from rlcore.learning import AbstractLearner, Learner
from rlcore.pipes.base import Pipe, acting_of, learner_of
from rlcore.pipes.step import SimpleStep, field_of

Tensors: TypeAlias = "Tensor | dict[Any, Tensors] | tuple[Tensors, ...]"
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


class StepFieldSelector(Pipe):
    """Picks one field of each step: a `SimpleStep`, or any other record or dict."""

    _unsaved, _shown = ("field",), "field"

    def __init__(self, source: Iterable[Any], field: str = "state") -> None:
        super().__init__(source)
        if not isinstance(field, str):
            raise UsageTypeError(
                f"StepFieldSelector takes one field, got {field!r}. StepModelFeeder joins several."
            )
        self.field = field

    def process(self, item: object) -> Any:
        return field_of(item, self.field, self)


class SimpleModelRunner(Pipe):
    """Runs the base's model on each tensor, on the model's device and keeping gradients.

    A single input gains a batch axis. A dict or tuple of tensors is passed on as one.

    Args:
        ndim: How many axes a single input has. By default that is a vector, an image before a
            convolution, or a state of the env or learner; more axes make a batch.
    """

    _unsaved = ("ndim",)

    def __init__(self, source: Iterable[Any], ndim: int | None = None) -> None:
        super().__init__(source)
        self.ndim = None if ndim is None else checks.count("ndim", ndim, minimum=0)
        if self.base.model is None:
            raise UsageError(f"{name_of(self)} needs a model to run; pass one to AgentBase.")
        learner = learner_of(self.base)
        shape = None if learner is None else learner.spaces.state.shape
        if ndim is not None and shape is not None and ndim != len(shape):
            warnings.warn(
                f"ndim={ndim} has no effect: a learner's input is a state, which has {len(shape)} "
                "axes. Leave it out.",
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[Any]:
        for item, step in self.with_inputs():
            yield self._run(self._tensors(item), step)

    def _inputs(self) -> Iterator[Tensors]:
        """What the earlier steps hand to the model."""
        yield from map(self._tensors, self.source)

    def _tensors(self, item: object) -> Any:
        if hasattr(item, "_fields"):
            raise UsageTypeError(
                f"{name_of(self)} needs a tensor, but got a {name_of(item)}. Put "
                'StepFieldSelector(source, "state") before it.'
            )
        for leaf in trees.leaves(item):
            require_tensor(self, leaf)
        return item

    def _run(self, x: Tensors, step: SimpleStep) -> Any:
        base = self.base
        try:
            if (learner := learner_of(base)) is not None:
                return _learners_outputs(learner, x)
            if self._is_single(x, step):
                x = trees.tree_map(lambda leaf: leaf.unsqueeze(0), x)
            return base.model(trees.tree_map(lambda leaf: fitted(leaf, base.model), x))
        except Exception as error:
            shapes = trees.tree_map(lambda leaf: list(leaf.shape), x)
            error.add_note(f"{name_of(self)} was running the model on an input shaped {shapes}.")
            raise

    def _is_single(self, x: Tensors, step: SimpleStep) -> bool:
        base, shapes = self.base, [leaf.shape for leaf in trees.leaves(x)]
        fewest = min(map(len, shapes))
        if self.ndim is not None or fewest <= 1:
            return fewest <= (1 if self.ndim is None else self.ndim)
        layers = base.model.modules() if isinstance(base.model, nn.Module) else ()
        first = next((layer for layer in layers if [*layer.parameters(recurse=False)]), None)
        if isinstance(first, _CONVOLUTIONS) and fewest == len(first.kernel_size) + 1:
            return True
        if acting_of(self) is None:
            return False
        # A policy's input is one decision, so only an earlier step can have added a batch axis.
        states = [np.shape(leaf) for leaf in trees.leaves(step.state)]
        return any(shape[0] != 1 or shape in states for shape in shapes)


class StepModelFeeder(SimpleModelRunner):
    """Joins the fields `keys` of each step along their last axis, and runs the model on that."""

    _unsaved, _shown = ("keys",), "keys"

    def __init__(self, source: Iterable[Any], keys: Sequence[str], ndim: int | None = None) -> None:
        super().__init__(source, ndim)
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        if not self.keys or not all(isinstance(key, str) for key in self.keys):
            raise UsageError(
                f'StepModelFeeder\'s keys name fields, as ["state"] does; got {keys!r}.'
            )

    def _tensors(self, item: object) -> Any:
        fields = [field_of(item, key, self) for key in self.keys]
        for key, field in zip(self.keys, fields, strict=True):
            for leaf in trees.leaves(field):
                require_tensor(self, leaf, f" in the field {key!r}")
        if len(fields) == 1:
            return fields[0]
        parts = [torch.atleast_1d(leaf) for leaf in trees.leaves(tuple(fields))]  # type: ignore[no-untyped-call]
        lead = max((part.shape[:-1] for part in parts), key=len)
        # Next to a batch of states, a field with one number for each row becomes a column.
        parts = [part.unsqueeze(-1) if part.shape == lead else part for part in parts]
        if any(part.shape[:-1] != lead for part in parts):
            named = dict(zip(self.keys, fields, strict=True))
            shown = trees.tree_map(lambda leaf: list(leaf.shape), named)
            raise UsageError(
                f"{name_of(self)} can't join fields shaped {shown}: only their last axes may "
                "differ. Flatten them in a step before it."
            )
        return torch.cat([part.to(parts[0].device) for part in parts], dim=-1)


class NumpyConverter(Pipe):
    """Turns each tensor, on any device, into an array of the same shape and values."""

    def process(self, item: object) -> Any:
        return trees.tree_map(lambda leaf: as_array(require_tensor(self, leaf)).copy(), item)


def after_one_pass(steps: list[Any]) -> list[Any] | None:
    """If a pipeline begins by running its model on the state as it is, the steps after that."""
    _, first, *rest = steps
    if type(first) is StepFieldSelector and first.field == "state":
        return rest[1:] if type(rest[0]) is SimpleModelRunner else None
    return rest if type(first) is StepModelFeeder and first.keys == ["state"] else None


def require_tensor(step: object, value: object, where: str = "") -> Tensor:
    """Return `value` if it is a tensor, and otherwise raise an error that names the step."""
    if not isinstance(value, Tensor):
        raise UsageTypeError(
            f"{name_of(step)} needs a tensor{where}, but got a {name_of(type(value))}. Convert it "
            "first, as torch.as_tensor(x) does."
        )
    return value


def as_array(value: object) -> np.ndarray:
    """Convert to an array, which may share a tensor's memory."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def fitted(x: Tensor, model: object) -> Tensor:
    """Move `x` to the model's device, and to its dtype unless `x` may hold indices."""
    if not isinstance(model, nn.Module):
        return x
    if (weight := next(itertools.chain(model.parameters(), model.buffers()), None)) is None:
        return x
    first: Any = model
    while isinstance(first, nn.Sequential):
        first = next((layer for layer in first if not isinstance(layer, nn.Flatten)), None)
    needs_floats = x.is_floating_point() or isinstance(first, (nn.Linear, *_CONVOLUTIONS))
    dtype = weight.dtype if needs_floats and weight.is_floating_point() else None
    return x.to(weight.device, dtype)


def _learners_outputs(learner: AbstractLearner, x: Tensors) -> Tensor:
    """Return the learner's outputs for raw observations."""
    space, arrays = learner.spaces.state, trees.tree_map(as_array, x)
    is_batch = has_rows(space, arrays)
    rows = as_rows(space, arrays, is_batch)
    is_plain = type(learner).outputs is Learner.outputs
    if not (isinstance(learner, Learner) and is_plain and torch.is_grad_enabled()):
        return torch.from_numpy(learner.outputs(rows))
    x = trees.tree_map(lambda leaf: (leaf if is_batch else leaf[None]).to(learner.device), x)
    outputs: Tensor = learner.model.actor(learner.model.inputs(x))
    return outputs

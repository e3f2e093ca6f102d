"""The two ends of a pipeline, and the base of the steps between them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist import state as states
from rlcore._persist import values
from rlcore._persist.copying import twin_of
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved, Seeded
from rlcore.core.stages import STAGES
from rlcore.envs.adapters.adapt import is_env
from rlcore.envs.base import AbstractEnv, MissingMethodError
from rlcore.learning import AbstractLearner
from rlcore.learning.layers import held_still, require_shapes
from rlcore.policies import Spaces

_OUT_OF_STEP = "{} got {} items than the pipeline had inputs. Each step must give one output each."
_LONG = 10_000
ModelLike = Callable[..., object] | AbstractLearner | None


@dataclasses.dataclass(slots=True)
class Acting:
    """What a `PipelinePolicy` tells the steps while they decide.

    Attributes:
        inputs: What the base gives out, in place of its own queue.
        is_scaled: Whether continuous actions are on a learner's scale, or in the env's units.
        asked: A selector that is to draw nothing, and to add its chances to `chances`.
    """

    inputs: list[Any]
    spaces: Spaces
    is_scaled: bool
    greedy: bool
    steps: int
    asked: object = None
    chances: list[np.ndarray] = dataclasses.field(default_factory=list)


class Pipe(Seeded):
    """A step of a pipeline: it reads `source`, and gives one output for each item.

    Define `process(item)`, or `__iter__`. Draw randomness from `self.rng`. Plain attributes are
    saved with the agent, and an evaluation works on a copy of them.

    Attributes:
        lane_aware: Set it if the step has a `pre_episode(env)` and keeps its state apart by lane.
    """

    source: Iterable[Any]
    lane_aware = False
    _unsaved: ClassVar[tuple[str, ...]] = ("source",)
    _shown = ""  # The attribute that a printed pipeline shows.

    def __init__(self, source: Iterable[Any]) -> None:
        if not isinstance(source, Iterable):
            raise UsageTypeError(
                f"{name_of(self)} reads from the step before it, but got a {name_of(source)}. "
                f"Start with the base: {name_of(self)}(AgentBase(model))."
            )
        self.source = source

    def process(self, item: Any) -> Any:
        """The output for one item."""
        raise MissingMethodError(f"{name_of(self)} must define `def process(self, item)`.")

    def __iter__(self) -> Iterator[Any]:
        for item in self.source:
            yield self.process(item)

    @property
    def base(self) -> AgentBase:
        """The start of this pipeline."""
        if not isinstance(first := steps_of(self)[0], AgentBase):
            raise UsageError(
                f"{name_of(self)} needs a pipeline that starts with AgentBase(model), but this one "
                f"starts with a {name_of(first)}. A step of your own must keep the one before it "
                "as `self.source` or `self.source_datapipe`."
            )
        return first

    @property
    def source_datapipe(self) -> Any:
        """fastrl's name for `source`. A step that assigns only this has that as its source."""
        return self._assigned("source_datapipe", "source")

    @source_datapipe.setter
    def source_datapipe(self, source: Iterable[Any]) -> None:
        own = vars(self)
        if is_ours(type(self)):
            self.source = source
            return
        if "source" not in own or own["source"] is own.get("source_datapipe"):
            self.source = source
        own["source_datapipe"] = source

    @property
    def agent_base(self) -> Any:
        """fastrl's name for `base`. What a step assigns to it stays the step's own."""
        return self._assigned("agent_base", "base")

    @agent_base.setter
    def agent_base(self, base: object) -> None:
        vars(self)["agent_base"] = base

    def _assigned(self, theirs: str, ours: str) -> Any:
        return vars(self)[theirs] if theirs in vars(self) else getattr(self, ours)

    @property
    def greedy(self) -> bool:
        """Whether this is an evaluation or a `predict`, in which a step should not explore."""
        acting = acting_of(self)
        return acting is not None and acting.greedy

    def with_inputs(self) -> Iterator[tuple[Any, Any]]:
        """Each item of `source`, with the input that it was made from; None if there is no base."""
        if not isinstance(base := steps_of(self)[0], AgentBase):
            yield from ((item, None) for item in self.source)
            return
        # A queue, since a step before this one may read ahead.
        inputs: deque[Any] = deque()
        base._listeners[id(inputs)] = inputs
        try:
            for item in self.source:
                if not inputs:
                    raise UsageError(_OUT_OF_STEP.format(name_of(self), "more"))
                yield item, inputs.popleft()
            if inputs:
                raise UsageError(_OUT_OF_STEP.format(name_of(self), "fewer"))
        finally:
            del base._listeners[id(inputs)]

    def __repr__(self) -> str:
        return " -> ".join(map(label, steps_of(self)))


@stored("model")
class AgentBase(Pipe):
    """Starts a pipeline. It gives out copies of the queued inputs, so no step can change one.

    Args:
        model: A module or function of a batch; or a learner, whose network then acts.
        action_iterator: Inputs to start with. An iterator is read only as far as needed.
        live: Make that very list the queue, so that what is appended later is processed too.

    Attributes:
        iterable: The queue of inputs, a list.
    """

    _unsaved = ("_queue", "_taken", "_is_live", "_stream", "_listeners", "_acting", "_actor_of")
    _shown = "model"
    _queue: list[Any]
    _taken: int

    def __init__(
        self, model: ModelLike, action_iterator: Iterable[Any] | None = None, *, live: bool = False
    ) -> None:
        is_model = callable(model) and not isinstance(model, type | Pipe)
        if not (is_model or model is None or isinstance(model, AbstractLearner)):
            raise UsageTypeError(
                f"AgentBase takes an nn.Module, a function or a learner, got {model!r}. For an "
                "agent's network, pass agent.policy.learner."
            )
        self.model: Any = model
        self._actor_of: tuple[object, AbstractLearner | None] = None, None
        self.iterable = []
        self._stream: Iterable[Any] = ()
        self._is_live = live
        if live and action_iterator is not None:
            if not isinstance(action_iterator, list):
                raise UsageTypeError(
                    f"live=True makes a list the queue, but got a {name_of(action_iterator)}. Pass "
                    "a list, or leave live out."
                )
            self.iterable = action_iterator
        elif isinstance(action_iterator, Iterator) and not isinstance(action_iterator, Sized):
            self._stream = action_iterator
        elif action_iterator is not None:
            self.iterable.extend(_require_inputs(action_iterator, "AgentBase's action_iterator"))
        self._listeners: dict[int, deque[Any]] = {}
        self._acting: Acting | None = None

    def __iter__(self) -> Iterator[Any]:
        for item in self._queued() if self._acting is None else self._acting.inputs:
            for listener in self._listeners.values():
                listener.append(item)
            yield item if self._acting else _copied(item)  # A policy's inputs are its own.

    def _queued(self) -> Iterator[Any]:
        for item in self._stream:
            yield item
        while self._taken < len(self._queue):
            item, self._taken = self._queue[self._taken], self._taken + 1
            # Dropping a list's first item moves all others, so a long one drops many at a time.
            if self._is_live or len(self._queue) < _LONG or self._taken > len(self._queue) // 2:
                self._drop_taken()
            yield item

    @property
    def iterable(self) -> list[Any]:
        self._drop_taken()
        return self._queue

    @iterable.setter
    def iterable(self, queue: list[Any]) -> None:
        self._queue, self._taken = queue, 0

    def _drop_taken(self) -> None:
        del self._queue[: self._taken]
        self._taken = 0

    def _load_state(self, saved: Saved) -> None:
        model = saved.peek("model") or {}
        if isinstance(self.model, nn.Module) and model.get(states.TAG) == "foreign":
            require_shapes(self.model, model["state"], "model")
        super()._load_state(saved)


@stored(extra=["names", "steps"])
class AgentHead(Pipe):
    """Ends a pipeline. Call it with a list of inputs, then iterate for one output each."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(source)
        _ = self.base
        for step in steps_of(self):
            _refuse_unused_methods(type(step))

    def __call__(self, inputs: Iterable[Any]) -> Self:
        """Queue `inputs`."""
        if inputs is not self.base.iterable:  # A live list is queued already.
            self.base.iterable.extend(_require_inputs(inputs, name_of(self)))
        return self

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.source
        except GeneratorExit:
            raise
        except BaseException:
            if acting_of(self) is None:
                self.base.iterable.clear()  # Otherwise the next call would get their outputs.
            raise

    def _state_to_save(self) -> dict[str, Any]:
        steps = steps_of(self.source)
        return super()._state_to_save() | {"names": list(map(name_of, steps)), "steps": steps}

    def _load_state(self, saved: Saved) -> None:
        require_steps(self, saved.take("names"))
        saved.take("steps", steps_of(self.source))
        super()._load_state(saved)


def _refuse_unused_methods(cls: type) -> None:
    reader = next(base for base in cls.__mro__ if "__iter__" in vars(base) or base is object)
    if reader is not Pipe and is_ours(reader) and not is_ours(cls.process):  # type: ignore[attr-defined]
        raise UsageError(
            f"{cls.__name__}.process would never be called, since {reader.__name__} has its own "
            "__iter__. Override that, or put a Pipe of your own before or after this step."
        )
    for name in STAGES:
        if name != "pre_episode" and callable(getattr(cls, name, None)):
            raise UsageError(
                f"{cls.__name__}.{name} would never be called: a step's only stage is "
                "pre_episode(env). Give it another name, and call it from a hook."
            )


def require_steps(head: AgentHead, saved: list[str]) -> None:
    """Refuse the state of a pipeline whose steps had other names."""
    if saved != (mine := list(map(name_of, steps_of(head.source)))):
        raise UsageError(
            f"The saved pipeline is {' -> '.join(saved)}, but this one is {' -> '.join(mine)}. "
            "Build it with the same steps."
        )


def traverse(agent: object) -> dict[Any, Any]:
    """A pipeline's graph, from its end: `{step: {its source: {...}}}`, with `{}` for the base.

    It also takes a `PipelinePolicy`, or an `Agent` of one.
    """
    policy = getattr(agent, "policy", agent)
    end = getattr(policy, "pipeline", policy)
    if not isinstance(end, Pipe) and source_of(end) is None:
        raise UsageTypeError(f"traverse takes a pipeline, got a {name_of(agent)}.")
    graph: dict[Any, Any] = {}
    for step in steps_of(end):
        if isinstance(step, Pipe) or source_of(step) is not None:  # Not a list that it starts from.
            graph = {step: graph}
    return graph


def source_of(step: object) -> Any:
    """The step before this one, under our name or fastrl's; None for the first."""
    source = getattr(step, "source", None)
    return getattr(step, "source_datapipe", None) if source is None else source


def steps_of(end: object) -> list[Any]:
    """The steps up to and including `end`, in the order in which an input meets them."""
    steps: list[Any] = [end]
    while (source := source_of(steps[-1])) is not None:
        steps.append(source)
    return steps[::-1]


def acting_of(step: object) -> Acting | None:
    """What the policy has said, if one is driving this step now."""
    return first._acting if isinstance(first := steps_of(step)[0], AgentBase) else None


def drive(base: AgentBase, outputs: Iterable[Any], acting: Acting) -> list[Any]:
    """Run the steps on a policy's inputs, and list `outputs`. The user's own queue is not read."""
    before, base._acting = base._acting, acting
    try:
        with held_still(base.model):
            return list(outputs)
    finally:
        base._acting = before


def idle_parts(base: AgentBase) -> list[tuple[object, object]]:
    """The queues that a copy of the pipeline does not take, each with its empty replacement."""
    return [(base.iterable, []), (base._listeners, {}), (base._stream, ())]


def learner_of(base: AgentBase, trained: AbstractLearner | None = None) -> AbstractLearner | None:
    """The learner that converts the model's inputs: `trained`, if the model is its actor."""
    if trained is not None and base.model is getattr(trained.model, "actor", ()):
        base._actor_of = base.model, trained
    if isinstance(base.model, AbstractLearner):
        return base.model
    return base._actor_of[1] if base._actor_of[0] is base.model else None


def label(step: object) -> str:
    """One step, as a printed pipeline shows it."""
    if not isinstance(step, Pipe) or not (shown := type(step)._shown):
        return name_of(step)
    spell = name_of if shown in ("model", "explorer") else repr
    return f"{name_of(step)}({spell(getattr(step, shown))})"


def _require_inputs(inputs: object, taker: str) -> list[Any]:
    if isinstance(inputs, AbstractEnv):
        raise UsageTypeError(f"{taker} takes inputs, not an env. Run PipelinePolicy(pipeline).")
    is_one = isinstance(inputs, Tensor | np.ndarray | Mapping | str) or hasattr(inputs, "_fields")
    if is_one or not isinstance(inputs, Iterable):
        raise UsageTypeError(
            f"{taker} takes a list of inputs, but got one {name_of(inputs)}. Put it in a list: [x]."
        )
    return list(inputs)


def _copied(item: object) -> Any:
    """A copy that gradients flow through, as they would not through `copy.deepcopy`."""

    def is_shared(value: object) -> bool:
        return callable(value) or is_env(value)

    held = (place.value for place in values.walk(item, lambda place: not is_shared(place.value)))
    return twin_of(item, {id(x): x.clone() for x in held if isinstance(x, Tensor)}, [], is_shared)

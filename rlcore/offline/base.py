"""`BaseAgent`, the base of agents that learn from a dataset: its settings, learner and names."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from typing_extensions import TypeVar

from rlcore._base.checks import UsageError, UsageTypeError, name_of, suggestion
from rlcore._persist.names import class_name, is_ours, stored
from rlcore._persist.state import Saved
from rlcore.algorithms import Algorithm
from rlcore.algorithms.replay import ActorCriticSettings
from rlcore.data.dataset import Dataset, framing_of
from rlcore.data.framing import Framed, Framing, give_framing, parsed
from rlcore.data.signature import Spaces, SpacesLike
from rlcore.envs import AbstractEnv
from rlcore.learning import Learner
from rlcore.learning.inputs import Normalizer
from rlcore.learning.legal_box import MARGINS, NEXT_MARGINS
from rlcore.offline.logged_policy import LoggedPolicy
from rlcore.offline.whitening import Whitening
from rlcore.policies import AbstractExplorer, Batch, LearnedPolicy
from rlcore.policies.fitting import calibrate_inputs, shaped, take_columns
from rlcore.policies.settings import differences, fixed

L = TypeVar("L", bound=Learner, default=Any, covariant=True)
_SAMPLE = 100_000
# Scripts that compare algorithms give these to all alike.
_SHARED_BY_ALL = {"gamma", "tau", "reward_transform", "normalize_rewards"}
A = TypeVar("A", bound="BaseAgent")
_AGENTS: dict[str, type[BaseAgent]] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineSettings(ActorCriticSettings):
    """What every offline algorithm takes. The replay settings matter only online, in `run`."""

    normalize_observations: bool | tuple[str, ...] = True
    """Scale Box observations by the dataset's statistics, which are saved with the agent."""
    normalize_rewards: bool = fixed(True)
    """Divide rewards by their root mean square, so that other settings don't depend on units."""
    buffer_size: int = 100_000
    dataset_share: float = 0.5
    """In a `run` after a `fit`, the share of each batch that still comes from the dataset."""

    limits = {"dataset_share": (0, 1)}


@stored(
    "calibrated",
    "reward_scale",
    framing="_framing",
    optional=["calibrated", "reward_scale", "framing"],
)
class OfflineLearner(Framed, Learner):
    """A `Learner` whose scales come from its first dataset and then hold still.

    Put it before an online learner among the bases to reuse that learner's losses. If the dataset
    has a `max_change`, -1 and 1 stand for the lowest and highest action that a state allows.

    Attributes:
        reward_scale: What rewards, and so values, are divided by in `update`.
    """

    settings: Any
    reward_scale = 1.0
    calibrated = False

    def calibrate(self, dataset: Dataset) -> None:
        """Take what is needed from the whole dataset. It is called once, before any update."""
        self._frame(dataset.framing)
        if isinstance(self.model.inputs, Whitening):
            self.model.inputs.fit(dataset.observations, dataset.framing)
        calibrate_inputs(self, dataset)
        # The policy can't pin the constant columns of such states, so they are scaled to 0.
        if framing_of(dataset) is None:
            for part in self.model.inputs.modules():
                if isinstance(part, Normalizer):
                    part.variance[part.variance <= (1e-12 * part.mean) ** 2] = 1e60
        if self.settings.normalize_rewards:
            transform = self.settings.reward_transform
            stride = 1 if transform is None else -(-len(dataset) // _SAMPLE)
            rewards = shaped(transform, dataset.rewards[::stride])
            self.reward_scale = float(np.sqrt(np.square(rewards, dtype=float).mean())) or 1.0
        self.calibrated = True

    def _frame(self, framing: Framing | None) -> None:
        """Build what depends on how the dataset's states are made."""
        if framing is not None and self.framing is None:
            give_framing(self, framing)
            if self.settings.normalize_observations:
                self.model.inputs = Whitening(framing.size)

    def _load_state(self, saved: Saved) -> None:
        framing = saved_framing(saved.peek("framing"))
        if framing is not None and (framing.size,) != self.spaces.state.shape:
            raise UsageError(
                f"The saved states don't fit {self.spaces.state}. Build it the same way."
            )
        self._frame(framing)
        super()._load_state(saved)

    def _idle(self) -> tuple[str, ...]:
        """The settings that it inherits and never reads."""
        return ()

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        for name in _idle_among(self, differences(self.settings, changes)):
            raise UsageError(f"{name_of(self)} does not use {name}, so it can't be assigned.")
        super()._assign_settings(changes)

    def observe(self, batch: Batch) -> None:
        if self.calibrated:
            self.steps += len(batch)
        else:
            super().observe(batch)

    def prepare(self, batch: Batch) -> Batch:
        scaled = Batch(**vars(batch) | {"rewards": batch.rewards / self.reward_scale})
        ready = super().prepare(scaled)
        if (framing := self.framing) is not None and framing.max_change:
            moves = functools.partial(framing.moves, self.spaces.action)
            ready.actions = self.tensor(moves(batch.observations, batch.actions))
            if batch.next_actions is not None:
                ready.next_actions = self.tensor(moves(batch.next_observations, batch.next_actions))
            for key, states in (
                (MARGINS, batch.observations),
                (NEXT_MARGINS, batch.next_observations),
            ):
                if key in (batch.notes or ()):  # The legal Box goes to the scale of the moves too.
                    above, below = batch.notes[key].swapaxes(0, 1)
                    low, high = (
                        moves(states, self.spaces.decode(x)) for x in (above - 1, 1 - below)
                    )
                    ready.notes[key] = self.tensor(np.stack([1 + low, 1 - high], 1).clip(0, 2))
        return ready


def saved_framing(node: object) -> Framing | None:
    """The framing that a learner's state holds under the key "framing"."""
    return parsed(node) if isinstance(node, str) else None


def _idle_among(learner: object, names: Iterable[str]) -> list[str]:
    """Those of these settings that the learner never reads. A user's subclass may read any."""
    if isinstance(learner, OfflineLearner) and is_ours(type(learner)):
        return sorted(set(names) & set(learner._idle()))
    return []


def _refuse_ignored_columns(framing: Framing | None, dataset: Dataset) -> None:
    """Refuse a column that varies now, but was constant in the first fit and so is scaled to 0."""
    if framing is not None and framing.low:
        readings, names = dataset.observations[:, : framing.width], dataset.state_names
        for i in np.flatnonzero(np.equal(framing.low, framing.high) & (np.ptp(readings, 0) > 0)):
            raise UsageError(
                f"{repr(names[i]) if names else f'Column {i}'} was constant in the log that this "
                "agent was first fitted to, so it can't learn from it. Fit a new agent to this log."
            )


@stored("parts", optional=["parts"])
class BaseAgent(Algorithm[LearnedPolicy[L]]):
    """An agent that is built as `Name(dataset, seed=None, **settings)` and trained by `fit`.

    A subclass decorates `__init__(self, spaces, settings)` with `configured_by`, and passes an
    `OfflineLearner` and an explorer to `super().__init__`. It can then be saved, loaded,
    checkpointed and fine-tuned by `run`; `register_agent` gives it a name for config files.

    Attributes:
        needs: The training phases whose results `use` takes: "d" (dynamics), "b" (behaviour)
            and "q" (the behaviour's values).
    """

    needs: ClassVar[tuple[str, ...]] = ()
    _unsaved: ClassVar[tuple[str, ...]] = ("_dataset",)
    _dataset: Dataset | None = None

    def __init__(self, learner: L, explorer: AbstractExplorer | None = None) -> None:
        super().__init__(LoggedPolicy(learner, explorer), self.settings.trajectory(self.spaces))

    def _check_env(self, env: SpacesLike) -> None:
        super()._check_env(env)
        # A saved agent is rebuilt from its spaces, with every setting that its file holds.
        if is_ours(type(self)) and not isinstance(env, Spaces):
            given = differences(type(self.settings)(), self.settings).keys() - _SHARED_BY_ALL
            for name in _idle_among(self.policy.learner, given):
                raise UsageError(f"{name_of(self)} does not use {name} on this data. Leave it out.")
        if isinstance(env, Dataset) and env.framing is not None:
            take_columns(self.policy, env)  # Its spaces don't say what a state holds.

    @property
    def state_names(self) -> tuple[str, ...]:
        """The state columns of the data that it was fitted to; empty if they had no names."""
        return tuple(self.policy.state_names)

    @property
    def action_names(self) -> tuple[str, ...]:
        """The names of the entries of an action; empty if the data had none."""
        return tuple(self.policy.action_names)

    @property
    def learns(self) -> bool:
        """Whether `fit` has anything to train. A planner that was handed all its parts has not."""
        return True

    def use(
        self,
        *,
        dynamics: AbstractEnv | None = None,
        behaviour: BaseAgent | None = None,
        q: BaseAgent | None = None,
    ) -> Self:
        """Take copies of trained parts, instead of learning them during `fit`.

        Args:
            dynamics: A trained `LeaEnv`.
            behaviour: A fitted `BC`.
            q: A fitted `BehaviourQ`.
        """
        given = {"dynamics": dynamics, "behaviour": behaviour, "q": q}
        parts = {name: part for name, part in given.items() if part is not None}
        for name in parts:
            if name[0] not in self.needs:
                raise UsageError(f"{type(self).__name__} uses no {name} model. Leave it out.")
        self.take_parts(parts)
        return self

    def take_parts(self, parts: dict[str, Any]) -> None:
        """Keep what `use` was given. By default it goes into `self.parts`, by keyword."""
        self.parts = getattr(self, "parts", {}) | copy.deepcopy(parts)

    def pre_fit(self, dataset: Dataset) -> None:
        """Called at the start of each `fit`. Extend it to look at the whole dataset."""
        learner = self.policy.learner
        if not isinstance(learner, OfflineLearner):
            if not learner.steps:
                calibrate_inputs(learner, dataset)
        elif not (learner.calibrated or learner.updates):
            learner.calibrate(dataset)
        elif learner.framing is not None:
            _refuse_ignored_columns(self.policy.framing, dataset)
        self._dataset = None if isinstance(self, Part) else dataset  # For a later `run`.

    def _logged_rows(self) -> tuple[Dataset | None, float]:
        # A few fresh transitions alone would soon wipe out what the dataset taught.
        given = super()._logged_rows()[0]
        return self._dataset if given is None else given, getattr(self.settings, "dataset_share", 0)

    def for_evaluation(self, greedy: bool = True) -> Self:
        view = super().for_evaluation(greedy)
        view._dataset = None  # Otherwise every snapshot would copy the dataset.
        return view


class Part(BaseAgent[L]):
    """A model that is fitted, saved and loaded as an agent is, but that takes no actions."""

    def plan(self, env: object) -> NoReturn:
        raise UsageError(f"{type(self).__name__} is a model, not a policy, so it can't act.")

    def prob(self, env: object) -> NoReturn:
        self.plan(env)

    def predict(self, observation: object, mask: object = None, greedy: bool = True) -> NoReturn:
        self.plan(None)


def register_agent(name: str) -> Callable[[type[A]], type[A]]:
    """A class decorator that lets a config's `model.model_name` pick a `BaseAgent` by `name`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise UsageTypeError(
            f'register_agent takes a name first, as in @register_agent("my_bc"), got {name!r}.'
        )

    def register(cls: type[A]) -> type[A]:
        if not (isinstance(cls, type) and issubclass(cls, BaseAgent)):
            raise UsageTypeError(f"Only a subclass of BaseAgent can be registered, not {cls!r}.")
        # A notebook cell that is run again defines the same class anew.
        if class_name(taken := _AGENTS.get(name, cls)) != class_name(cls):
            raise UsageError(f"The name {name!r} belongs to {taken.__name__}. Pick another.")
        _AGENTS[name] = cls
        return cls

    return register


def agent_names() -> list[str]:
    """The registered names, such as "td3_bc"."""
    return sorted(_AGENTS)


def agent_class(name: str) -> Any:
    """The subclass of `BaseAgent` that is registered as `name`."""
    if name not in _AGENTS:
        raise UsageError(
            f"There is no offline algorithm {name!r}; there are {agent_names()}."
            f"{suggestion(str(name), _AGENTS)}"
        )
    return _AGENTS[name]

"""What MOPO and MOPP share: parts that are either handed over trained, or learned alongside."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium.spaces import Box

from rlcore._base import seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._base.limits import MEMBERS
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.data.framing import give_framing
from rlcore.envs import AbstractEnv
from rlcore.learning import GradientStep, code, fixed
from rlcore.learning.layers import seed_weights
from rlcore.offline.algorithms.bc import BC, BCLearner, BCSettings
from rlcore.offline.base import BaseAgent, OfflineLearner, OfflineSettings, saved_framing
from rlcore.offline.dynamics import DynamicsLearner, DynamicsSettings, require_modelled
from rlcore.offline.learned_env import LeaEnv, own_rules
from rlcore.offline.values import BehaviourQ, ValueLearner, ValueSettings
from rlcore.policies import Dataset, Spaces
from rlcore.policies.fitting import require_same_columns, require_same_limits

_OF_NETWORKS = "hidden", "activation", "layer_norm", "normalize_observations"
# For each part: what `use` takes, its learner and settings, and those that shape its weights.
_KINDS: dict[str, tuple[type[LeaEnv | BaseAgent], Any, Any, tuple[str, ...]]] = {
    "dynamics": (LeaEnv, DynamicsLearner, DynamicsSettings, ("hidden", "members")),
    "behaviour": (BC, BCLearner, BCSettings, _OF_NETWORKS),
    "q": (BehaviourQ, ValueLearner, ValueSettings, ("hidden", "members", "normalize_observations")),
}
_SHARED = (
    *("gamma", "reward_transform", "normalize_rewards"),
    *("device", "compile", "max_grad_norm", "optimizer"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelBasedSettings(OfflineSettings):
    """The settings of an algorithm with a dynamics model."""

    reward_transform: Callable[[float], float] | None = code(fixed=True)
    dynamics_hidden: tuple[int, ...] = fixed(DynamicsSettings.hidden)
    """The hidden layers of the dynamics models, unless `use` hands them over."""
    dynamics_members: int = fixed(DynamicsSettings.members)
    """How many dynamics models there are, unless `use` hands them over."""

    limits = {"dynamics_members": (2, MEMBERS)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_steps != 1:
            raise UsageError("A dynamics model learns from single steps, so n_steps must be 1.")


@stored("parts", "handed", extra=["shapes"], optional=["parts", "handed"])
class ModelBasedLearner(OfflineLearner):
    """A learner with other learners as its parts.

    Attributes:
        parts: The learners by name. `model.<name>` holds each one's networks.
        handed: The names of those that came trained, and stay as they are.
    """

    parts: dict[str, Any]
    handed: list[str]

    def add_parts(self, **shapes: dict[str, Any]) -> None:
        """Build the named parts, each with some settings of its own."""
        self.parts, self.handed = {}, []
        for name, shape in shapes.items():
            self.build_part(name, shape)

    def build_part(self, name: str, shape: dict[str, Any]) -> Any:
        """Build one part, or build it anew."""
        _, learner, settings, _ = _KINDS[name]
        shared = {key: getattr(self.settings, key) for key in _SHARED}
        part = self.parts[name] = learner(self.spaces, settings(**shared, **shape))
        setattr(self.model, name, part.model)
        return part

    def _gradient_steps(self) -> list[GradientStep]:
        learning = (part for name, part in self.parts.items() if name not in self.handed)
        return super()._gradient_steps() + [part.step for part in learning]

    def calibrate(self, dataset: Dataset) -> None:
        super().calibrate(dataset)
        for name, part in self.parts.items():
            if name not in self.handed:
                part._frame(self.framing)
                part.calibrate(dataset)

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        super()._assign_settings(changes)
        if "max_grad_norm" in changes:  # The parts have settings of their own.
            for part in self.parts.values():
                part.max_grad_norm = changes["max_grad_norm"]

    def _state_to_save(self) -> dict[str, Any]:
        # A part that was handed over may have another shape than the settings say.
        shapes = {name: shape_of(name, part.settings) for name, part in self.parts.items()}
        return super()._state_to_save() | {"shapes": shapes}

    def _load_state(self, saved: Saved) -> None:
        for name, shape in saved.take("shapes").items():
            if shape != shape_of(name, self.parts[name].settings):
                self.build_part(name, shape)
        # The model holds the parts' networks, so they must have their shapes before it loads.
        for name, part in self.parts.items():
            part._frame(saved_framing(saved.peek("parts")[name]["state"].get("framing")))
        super()._load_state(saved)


M = TypeVar("M", bound=ModelBasedLearner)


class ModelBasedAgent(BaseAgent[M]):
    """A `BaseAgent` whose learner is a `ModelBasedLearner`."""

    def require_spaces(self, spaces: Spaces) -> None:
        """Refuse what can't be modelled and planned in."""
        self.require_actions(Box, bounded=True)
        require_modelled(spaces)

    def take_parts(self, parts: dict[str, Any]) -> None:
        sources = {name: self._source(name, part) for name, part in parts.items()}
        learner = self.policy.learner
        for name, source in sources.items():
            theirs = source.policy.learner
            part = learner.build_part(name, shape_of(name, theirs.settings))
            part.load_state_dict(copy.deepcopy(theirs.state_dict()))
            seed_weights(part.model, seeds.fresh())  # Marks them as set, and draws nothing.
            learner.handed = sorted({*learner.handed, name})
            for kind in ("state_names", "action_names"):
                if names := getattr(source, kind):
                    setattr(self.policy, kind, names)
            if name != "dynamics":  # The others' actions are on the scale of their log's guide.
                learner._frame(theirs.framing)
                own, other = learner.framing, theirs.framing
                if own and other and own.guide != other.guide:
                    raise UsageError(f"Fit the {name} model to the same log as the other parts.")
            if (seen := source.policy.framing) is not None:
                known = self.policy.framing or seen
                give_framing(self.policy, known.widened(np.array([seen.low, seen.high])))

    def _source(self, name: str, part: object) -> BaseAgent:
        """The agent that holds a part's weights, having checked that they suit this one."""
        kind = _KINDS[name][0]
        if not isinstance(part, kind):
            raise UsageTypeError(f"{name} must be a {kind.__name__}, got {part!r}.")
        source = part.dynamics if isinstance(part, LeaEnv) else part
        if not source.policy.learner.updates:
            fix = "Call its train() or load()" if kind is LeaEnv else "Fit it"
            raise UsageError(f"The {name} model {part!r} is not trained. {fix} first.")
        self.spaces.require_fit(source.spaces, f"the {name} model")
        require_same_columns(self.policy, source)  # type: ignore[arg-type]
        require_same_limits(self.policy, source.policy)
        if isinstance(part, LeaEnv) and (rules := own_rules(part)):
            raise UsageError(
                f"{type(self).__name__} takes only the models of this LeaEnv, and not its own "
                f"{rules[0]}. Give such functions to the data's loader, not to LeaEnv."
            )
        if source.settings.network is not None:
            raise UsageError(f"The {name} model must be built with hidden=, not network=.")
        if name == "q" and source.settings.gamma != self.settings.gamma:
            raise UsageError(f"Build the BehaviourQ with the agent's gamma={self.settings.gamma}.")
        if name != "behaviour" and source.reward_transform is not self.reward_transform:
            raise UsageError(f"Build the {name} model with the agent's reward_transform.")
        return source

    def pre_experiment(self, env: AbstractEnv) -> None:
        if not self._is_fixed and not self.policy.learner.parts["dynamics"].calibrated:
            raise UsageError(f"{type(self).__name__} starts from a dataset. Fit it before a run.")
        super().pre_experiment(env)


def shape_of(name: str, settings: OfflineSettings) -> dict[str, Any]:
    """Those of the settings that shape the weights of this kind of part."""
    return {key: getattr(settings, key) for key in _KINDS[name][3]}

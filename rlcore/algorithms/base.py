"""`Algorithm`: an agent assembled from spaces and settings, which is what lets it be loaded."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore._base.checks import UsageError, UsageTypeError, name_of, suggestion
from rlcore._base.files import PathLike
from rlcore._persist.baseline import in_force
from rlcore._persist.names import class_name, stored
from rlcore._persist.passes import borrowing, one_pass
from rlcore.data.signature import SpacesLike
from rlcore.envs.adapters.adapt import as_env, is_env
from rlcore.envs.base import ExperienceSource
from rlcore.envs.masks import leaves_of
from rlcore.envs.spaces import numbered
from rlcore.export.onnx_file import export
from rlcore.learning.boards import ColumnScorer
from rlcore.learning.learner import adopt_own_rate, is_code
from rlcore.learning.settings import Settings, first_defaults
from rlcore.policies import AbstractTrajectory, Agent, Spaces
from rlcore.policies.agent import P
from rlcore.policies.fitting import DatasetFitting
from rlcore.policies.tuning import INSTEAD, catch_up, note_baked, noting_reads, rebase

K = ParamSpec("K")
S = TypeVar("S", bound=Settings)
A = TypeVar("A", bound="Algorithm")

_SUITED: dict[type, str] = {Box: "SAC, TD3 or PPO", Discrete: "DQN or PPO"}
_SUITED |= dict.fromkeys([MultiDiscrete, MultiBinary, Tuple, Dict], "PPO")


@stored(extra=["defaults"], optional=["defaults"])
class Algorithm(Agent[P]):
    """An `Agent` built as `Name(env, seed=None, **settings)`.

    A subclass decorates its `__init__(self, spaces, settings)` with `configured_by`, and passes
    a policy and a trajectory to `super().__init__`. `rlcore.load` can then rebuild it.

    Attributes:
        spaces: What it was built for.
    """

    spaces: Spaces
    settings_class: ClassVar[type[Settings]]
    _unsaved: ClassVar[tuple[str, ...]] = ("_built_with", "spaces", "_first_defaults", "_defaults")
    _first_defaults: Mapping[str, object] = {}
    """The first release's values of the settings that were left at defaults which have changed."""
    _defaults = 2

    def __init__(self, policy: P | Callable[[Any], object], trajectory: AbstractTrajectory) -> None:
        super().__init__(policy, trajectory, self.settings.reward_transform)

    @property
    def settings(self) -> Any:
        """What it was built with, and what has been assigned since."""
        catch_up(self)
        return self._settings_follower.now if self._settings_follower else self._built_with

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._built_with = settings
        if self._settings_follower is not None:
            self._settings_follower.now = settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls.__init__, "settings_class"):
            cls.settings_class = cls.__init__.settings_class

    @classmethod
    def spaces_for(cls, env: SpacesLike) -> Spaces:
        """The spaces that this algorithm works in, given the env."""
        return Spaces.of(env)

    def require_actions(self, *kinds: type, bounded: bool = False) -> None:
        """Refuse an action space that is not of one of these kinds, or lacks finite bounds.

        Listed actions count as Discrete.
        """
        space, name = self.spaces.action, type(self).__name__
        if not isinstance(numbered(space), kinds):
            others = _SUITED.get(type(numbered(space)), "another space")
            raise UsageError(
                f"{name} needs {' or '.join(kind.__name__ for kind in kinds)} actions, but the "
                f"action space is {space}{' (continuous)' * isinstance(space, Box)}. Use "
                f"{others}, or convert the actions with ActionTransformedEnv."
            )
        if not (parts := [part for part, _ in leaves_of(space)]):
            raise UsageError(f"{name} needs actions, and {space} has none.")
        for part in parts:
            if isinstance(part, Box) and part.low.dtype.kind != "f":
                raise UsageError(f"{name} needs a Box of floats, not {part}. Use MultiDiscrete.")
            if part is not space and not isinstance(part, kinds):
                raise UsageError(
                    f"{name} needs actions whose parts are Discrete, MultiDiscrete, MultiBinary or "
                    f"Box, and one is {part}. Convert them with ActionTransformedEnv."
                )
        if bounded and isinstance(space, Box) and _reach(space) > 1e30:
            raise UsageError(
                f"{name} needs finite bounds on its actions, but the action space is {space}. Set "
                "them in the env, or with ActionTransformedEnv(env, f, action_space=Box(...))."
            )

    def _meet(self, env: SpacesLike) -> None:
        """Check, once it is built, whatever needs the env itself and not just its spaces."""
        if getattr(self.settings, "hindsight", 0) and is_env(env):
            self.trajectory.pre_experiment(as_env(env))  # type: ignore[arg-type]

    def _use_first_defaults(self) -> None:
        self._defaults = 1 if self._first_defaults else self._defaults
        rebase(self, self._first_defaults)

    def _fitting(self, source: ExperienceSource) -> DatasetFitting | None:
        self._use_first_defaults()  # Over several steps, returns would be the log's own.
        return super()._fitting(source)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"defaults": self._defaults}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = dict(state)
        if own.pop("defaults", 1) != Algorithm._defaults:  # The run began with the first release.
            self._use_first_defaults()
            if self._first_defaults and (baseline := in_force.get()) is not None:
                with baseline.retaken(), one_pass(apart=True), borrowing():
                    self.state_dict()  # Or later checkpoints would take them for the run's changes.
        super().load_state_dict(own)

    def export(self, path: PathLike, *, mask: bool | None = None, bounds: bool = False) -> None:
        """Write an ONNX file that goes from raw observations to actions, as `predict` does.

        Args:
            mask: For discrete actions, the file has a `mask` input that may be left out. True
                makes it required and False drops it.
            bounds: For continuous actions, add the inputs `low` and `high`: the legal Box.
        """
        export(self, path, mask=mask, bounds=bounds)

    def _description(self) -> dict[str, Any]:
        # What was assigned since is in the learner's state, but for code, which it can't hold.
        now, first = (
            self.settings,
            self._settings_follower.built if self._settings_follower else self.settings,
        )
        settings = {
            field.name: as_json(getattr(now if field.metadata.get("code") else first, field.name))
            for field in dataclasses.fields(first)
        }
        built = {"class": class_name(type(self)), "settings": settings}
        return super()._description() | built

    def __repr__(self) -> str:
        pairs = ((f, getattr(self.settings, f.name)) for f in dataclasses.fields(self.settings))
        changed = (
            f"{field.name}={name_of(value) if field.metadata.get('code') else repr(value)}"
            for field, value in pairs
            if value != field.default
        )
        return f"{type(self).__name__}({', '.join(changed)})"


def _reach(space: Box) -> float:
    return max(float(space.high.max()), -float(space.low.min()))


def as_json(value: object) -> Any:
    """A setting as an agent's file has it."""
    if type(value) is ColumnScorer:  # It takes no arguments, so `load` can build it again.
        return {"data": "ColumnScorer", "fields": {}}
    if is_code(value):
        return {"code": name_of(value)}
    return {"data": type(value).__name__, "fields": vars(value)} if callable(value) else value


def configured_by(
    settings_class: Callable[K, S],
) -> Callable[[Callable[[A, Spaces, S], None]], Callable[Concatenate[A, Any, K], None]]:
    """Turn `__init__(self, spaces, settings)` into `__init__(self, env, seed=None, **settings)`.

    The keywords are the fields of `settings_class`, for type checkers and `help()` too.
    """
    parameters = inspect.signature(settings_class).parameters

    def decorate(assemble: Callable[[A, Spaces, S], None]) -> Any:
        def __init__(self: A, env: SpacesLike, *args: K.args, **keywords: K.kwargs) -> None:
            name = type(self).__name__
            if isinstance(env, str) and args:
                raise UsageTypeError(
                    f"{name} takes the env first, and no policy name: {name}(env)."
                )
            for key in keywords.keys() - parameters.keys():
                hint = f" Use {INSTEAD[key]}." if key in INSTEAD else suggestion(key, parameters)
                raise UsageTypeError(f"{name} has no setting {key!r}.{hint}")
            settings = self.settings = settings_class(*args, **keywords)
            if changed := {k: v for k, v in first_defaults(settings).items() if k not in keywords}:
                self._first_defaults = changed
            self.spaces = self.spaces_for(env)
            with noting_reads(settings) as reads:
                assemble(self, self.spaces, settings)
            note_baked(self._tuned(), settings, reads)
            self._meet(env)
            if callable(getattr(settings, "optimizer", None)) and "learning_rate" not in keywords:
                adopt_own_rate(self._tuned())
            if settings.seed is not None:
                self.seed(settings.seed)

        lead = list(inspect.signature(__init__).parameters.values())[:2]
        signature = inspect.Signature([*lead, *parameters.values()])
        vars(__init__).update(__signature__=signature, settings_class=settings_class)
        return __init__

    return decorate

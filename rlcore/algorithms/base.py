"""`Algorithm`: an agent that is built from spaces and settings, so that `load` can rebuild it."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Concatenate, NoReturn, ParamSpec, TypeVar

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rlcore._base import limits, seeds
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.files import PathLike
from rlcore._persist.names import class_name, is_library, is_ours, stored
from rlcore._persist.state import Saved
from rlcore._persist.values import SCALARS, is_module
from rlcore.data.signature import SpacesLike
from rlcore.data.trajectories import AbstractTrajectory, Rollout, Trajectory
from rlcore.data.validation import declaring_class, default_of
from rlcore.envs import literals
from rlcore.envs.adapters.adapt import as_env, is_env
from rlcore.envs.base import AbstractEnv, ExperienceSource
from rlcore.envs.masks import leaves_of
from rlcore.envs.spaces import numbered
from rlcore.learning.boards import ColumnScorer
from rlcore.learning.export import export
from rlcore.learning.learner import Learner, adopt_own_rate, torch_seeded
from rlcore.policies import Agent, Batch, Dataset, Spaces, fitting
from rlcore.policies.agent import P
from rlcore.policies.learned import LearnerLike
from rlcore.policies.settings import (
    Settings,
    first_values_of,
    is_code,
    set_first_values,
    unknown_setting,
    values_of,
    with_history,
)

K = ParamSpec("K")
S = TypeVar("S", bound=Settings)
A = TypeVar("A", bound="Algorithm")
L = TypeVar("L", bound=Learner)

MAKERS = "learner", "critic", "distribution"
"""The settings that make a part, whose attributes an agent's file then holds."""
_SUITED: dict[type, str] = {Box: "SAC, TD3 or PPO", Discrete: "DQN or PPO"}
_SUITED |= dict.fromkeys([MultiDiscrete, MultiBinary, Tuple, Dict], "PPO")


@stored(extra=["other defaults"])
class Algorithm(Agent[P]):
    """An `Agent` built as `Name(env, seed=None, **settings)`.

    A subclass decorates its `__init__(self, spaces, settings)` with `configured_by`, and passes
    a policy and a trajectory to `super().__init__`. `rlcore.load` can then rebuild it.

    Attributes:
        spaces: What it was built for.
        settings: What it was built with, and what has been assigned since.
    """

    spaces: Spaces
    settings: Any
    settings_class: ClassVar[type[Settings]]
    _unsaved: ClassVar[tuple[str, ...]] = ("spaces", "settings")
    _unsaved += ("_built_with", "_given_settings", "_defaults")
    _built_with: Settings
    _given_settings: frozenset[str]
    """The settings that were passed or assigned."""
    _defaults: Mapping[str, object] = {}
    """Defaults that replace the usual ones, by the name of the settings class and of the field."""

    def __init__(self, policy: P | Callable[[Any], object], trajectory: AbstractTrajectory) -> None:
        # The learner may have been built on a changed copy, or taken from another agent.
        learners = getattr(getattr(policy, "learner", None), "settings", None)
        if isinstance(learners, type(self.settings)):
            vars(self)["settings"] = learners
        super().__init__(policy, trajectory)

    def _settings_now(self) -> Settings | None:
        return vars(self).get("settings")

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        held = super()._settings_now()
        if "policy" not in vars(self):
            self.settings._assign_settings(changes)
        elif held is self.settings or (held and changes.keys() == {"learning_rate"}):
            super()._assign_settings(changes)
        else:
            raise UsageError(
                f"{name_of(self)}'s learner does not hold its settings, so assigning "
                f"{', '.join(changes)} would have no effect. Build the learner with them."
            )
        self._given_settings = self._given_settings.union(changes)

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

    def build_learner(self, usual: type[L], *args: object) -> L:
        """Build `usual(spaces, settings, *args)`, or the subclass that was passed as `learner=`.

        The agent's seed also fixes the first weights of any torch layers that are made meanwhile.
        """
        chosen: Any = self.settings.learner or usual
        made = getattr(chosen, "func", chosen)  # A partial may give it arguments of its own.
        if not (isinstance(made, type) and issubclass(made, usual)):
            raise UsageTypeError(
                f"learner must be a subclass of {usual.__name__}, got {name_of(chosen)}."
            )
        for name in _learners_methods(usual) if is_ours(usual) else ():
            if callable(getattr(type(self), name, None)):
                raise UsageError(
                    f"{name_of(self)}.{name} would never be called, since it is the learner that "
                    f"has this method. Override it in a subclass of {usual.__name__}, and pass "
                    "that class as learner=."
                )
        _refuse_misnamed_methods(made, usual)
        with torch_seeded(seeds.derive(self.settings.seed or 0, seeds.Stream.WEIGHTS)):
            learner: L = chosen(self.spaces, self.settings, *args)
        return learner

    @classmethod
    def load(cls, *args: object, **keywords: object) -> NoReturn:
        """Refused, since `rlcore.load(path)` opens the file of any agent."""
        raise UsageError(f"Use agent = rlcore.load(path) in place of {cls.__name__}.load(path).")

    def pre_experiment(self, env: AbstractEnv) -> None:
        if not self._is_fixed:
            fitting.require_demonstrations(getattr(self.settings, "demonstrations", None), env)
        super().pre_experiment(env)

    def _replay_mirror(self) -> Any:
        # Logged rows are joined to the agent's own as arrays, so those stay on the host.
        return super()._replay_mirror() if self._logged_rows()[0] is None else None

    def _logged_rows(self) -> tuple[Dataset | None, float]:
        """The dataset that gives a share of each batch in a run, and that share."""
        return getattr(self.settings, "demonstrations", None), 0.5

    def _learn_from(self, learner: LearnerLike, batch: Batch) -> None:
        dataset, share = self._logged_rows()
        if dataset is None:
            super()._learn_from(learner, batch)
        else:
            fitting.learn_with_logged_rows(self, batch, dataset, share)

    def _check_env(self, env: SpacesLike) -> None:
        """Once the agent is built, make the checks that need the env and not only its spaces."""
        reads_env = getattr(self.settings, "hindsight", 0) or type(self.trajectory) is Rollout
        if reads_env and is_env(env):
            self.trajectory.pre_experiment(as_env(env))  # type: ignore[arg-type]

    def _fitting(self, source: ExperienceSource) -> fitting.DatasetFitting | None:
        if isinstance(self.trajectory, Trajectory) and hasattr(self.settings, "n_steps"):
            # A return over several steps would be that of the logged behaviour.
            if is_ours(owner := declaring_class(type(self.settings), "n_steps")):
                self._use_defaults({**self._defaults, f"{owner.__name__}.n_steps": 1})
        return super()._fitting(source)

    def _use_defaults(self, defaults: Mapping[str, object]) -> None:
        """Replace `_defaults`, and apply them to the settings that were not passed or assigned."""
        cls, values = type(self.settings), {}
        for field in dataclasses.fields(cls):
            key = f"{declaring_class(cls, field.name).__name__}.{field.name}"
            if field.name not in self._given_settings and key in {*defaults, *self._defaults}:
                values[field.name] = defaults.get(key, default_of(field))
        self._connect_parts()
        set_first_values(self.settings, values)
        self._defaults = defaults

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"other defaults": dict(self._defaults)}

    def _load_state(self, saved: Saved) -> None:
        self._use_defaults(saved.take("other defaults", {}))
        super()._load_state(saved)

    def export(
        self, path: PathLike, *, mask: bool | None = None, bounds: bool | None = None
    ) -> None:
        """Write an ONNX file that goes from raw observations to actions, as `predict` does.

        Args:
            mask: For discrete actions, True makes the `mask` input required, and False drops it.
                By default it is required if `predict` would need one, and otherwise optional.
            bounds: For continuous actions, whether to add the inputs `low` and `high`, the ends of
                the legal Box. By default they are added if `predict` would need that Box.
        """
        export(self, path, mask=mask, bounds=bounds)

    def _description(self) -> dict[str, Any]:
        # The learner's state has what was assigned since, except for code, which is named here.
        now, settings = values_of(self.settings), {}
        for name, first in first_values_of(self._built_with).items():
            settings[name] = as_json(now[name] if is_code(now[name]) or is_code(first) else first)
            if name in MAKERS and (arguments := arguments_of(now[name])):
                settings[name]["code"] += arguments
        built = {"class": class_name(type(self)), "settings": settings}
        return super()._description() | built | {"activations": activations_of(self)}

    def __repr__(self) -> str:
        pairs = ((f, getattr(self.settings, f.name)) for f in dataclasses.fields(self.settings))
        changed = (
            f"{field.name}={name_of(value) if field.metadata.get('code') else repr(value)}"
            for field, value in pairs
            if value != field.default
        )
        return f"{type(self).__name__}({', '.join(changed)})"


def activations_of(agent: Agent) -> dict[str, str]:
    """By path, the activations and users' other layers that no weight shows."""
    model, found = getattr(getattr(agent.policy, "learner", None), "model", None), {}
    for path, layer in model.named_modules() if is_module(model) else ():
        bases = (b for b in type(layer).__mro__ if b.__module__ == "torch.nn.modules.activation")
        if (base := next(bases, None)) or not (is_library(type(layer)) or [*layer.parameters()]):
            found[path] = base.__name__ if base else "layer"  # A user may rename a class.
    return found


def _learners_methods(cls: type[Learner]) -> list[str]:
    """The methods in which one algorithm's learner differs from another's."""
    added = set(dir(cls)).difference(dir(Learner), dir(Algorithm))
    return ["update", "prepare", *sorted(name for name in added if name[0] != "_")]


def _refuse_misnamed_methods(cls: type, usual: type[Learner]) -> None:
    """Refuse a method of a user's learner whose name says that it was meant as an override."""
    bases = [base for base in cls.__mro__ if is_ours(base) or base in usual.__mro__]
    known = [name for base in bases for name in _public_methods(base)]
    own = [name for base in cls.__mro__ if base not in bases for name in _public_methods(base)]
    free = [name for name in dict.fromkeys(known) if name not in own]
    overrides = any(name in known for name in own)  # If so, the others may be its helpers.
    cutoff = 0.88 if overrides else 0.8
    for name in (name for name in own if name not in known):
        meant = [other for other in free if sorted(other) == sorted(name)]
        meant = meant or difflib.get_close_matches(name.lower(), free, 1, cutoff)
        if name in ("loss", "compute_loss") and not overrides:
            meant = [other for other in free if other.endswith("_loss")] or ["update"]
        if meant:
            raise UsageError(
                f"{cls.__name__}.{name} overrides nothing, so {usual.__name__} would never call "
                f"it. Name it {' or '.join(meant)}. If it is a helper of yours, call it _{name}."
            )


def _public_methods(cls: type) -> list[str]:
    return [name for name in vars(cls) if name[0] != "_" and callable(getattr(cls, name, None))]


def _require_few_choices(spaces: Spaces) -> None:
    parts = (part for part, _ in leaves_of(spaces.action) if not isinstance(part, Box))
    choices = sum(math.prod(part.shape or ()) for part in parts)
    limits.within("The number of discrete parts in an action", choices, limits.LAYER_SIZE)


def _reach(space: Box) -> float:
    return max(float(space.high.max()), -float(space.low.min()))


def arguments_of(maker: object) -> str:
    """The numbers and strings that a `functools.partial` passes on, as text."""
    if not isinstance(maker, functools.partial):
        return ""
    pairs = [*enumerate(maker.args), *sorted(maker.keywords.items())]
    return f"({', '.join(f'{k}={v!r}' for k, v in pairs if isinstance(v, int | float | str))})"


def as_json(value: object) -> Any:
    """A setting as an agent's file has it."""
    if type(value) is ColumnScorer:  # It takes no arguments, so `load` can build it again.
        return {"data": "ColumnScorer", "fields": {}}
    if is_code(value) or isinstance(value, Dataset):
        return {"code": name_of(value)}
    if callable(value):
        return {"data": type(value).__name__, "fields": vars(value)}
    if SCALARS.issuperset(map(type, value if isinstance(value, list | tuple) else [value])):
        return value
    try:
        return {"literal": literals.to_json(value)}
    except UsageError:  # Like code, it has to be passed again.
        return {"code": name_of(value)}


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
                raise unknown_setting(name, key, parameters)
            if (logged := keywords.get("demonstrations")) is not None:
                keywords.setdefault("learning_starts", 0)
            settings = self._built_with = vars(self)["settings"] = settings_class(*args, **keywords)
            self._given_settings, self.spaces = frozenset(keywords), self.spaces_for(env)
            _require_few_choices(self.spaces)
            assemble(self, self.spaces, with_history(settings))
            settings._history.built = values_of(settings)
            self._check_env(env)
            if logged is not None:
                fitting.take_demonstrations(self, logged)
            chosen = getattr(settings, "learner", None)
            if chosen and not isinstance(self._learner, getattr(chosen, "func", chosen)):
                raise UsageError(
                    f"{name} does not take learner=. To let it, build its learner with "
                    "self.build_learner(TheUsualLearner)."
                )
            if callable(getattr(settings, "optimizer", None)) and "learning_rate" not in keywords:
                adopt_own_rate(self._learner)
            if settings.seed is not None:
                self.seed(settings.seed)

        lead = list(inspect.signature(__init__).parameters.values())[:2]
        signature = inspect.Signature([*lead, *parameters.values()])
        vars(__init__).update(__signature__=signature, settings_class=settings_class)
        return __init__

    return decorate

"""`LeaEnv`: an env that is learned from a dataset."""

import copy
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box

from rlcore._base import checks, files
from rlcore._base.checks import UsageError, UsageTypeError, suggestion
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore.algorithms.loading import load
from rlcore.core.hook import HookLike, flatten
from rlcore.core.stop import Condition, StopAfterNSteps
from rlcore.data.columns import by_name
from rlcore.data.dataset import Dataset, RowFunction
from rlcore.data.signature import action_rows
from rlcore.envs import AbstractEnv
from rlcore.envs.adapters.reset_options import for_one_reset
from rlcore.envs.spaces import AnySpace
from rlcore.offline.cliffs import cliffs
from rlcore.offline.config_data import data_of, model_file, settings_of
from rlcore.offline.config_schema import Config
from rlcore.offline.driven import CalledSpace, Options, Stepping, shown
from rlcore.offline.dynamics import (
    FEWEST_TO_SPLIT,
    LONGEST_HORIZON,
    Dynamics,
    DynamicsLearner,
    require_unmasked,
)
from rlcore.offline.statistics import places, spread_evenly
from rlcore.policies import LearnedPolicy
from rlcore.policies.fitting import fit, require_dataset, require_same_columns, require_same_limits

_ERROR_ROWS = 2_000
_OF_UPDATES = "learning_rate", "batch_size", "max_grad_norm", "reward_transform"
_OF_TRAINING = "device", "compile", *_OF_UPDATES
_OF_MASKS = "legal_action_space", "legal_action_space_mask"
_OF_PLAYING = "reset", "act", "state", "reward", "is_terminated", "is_truncated", *_OF_MASKS


@dataclasses.dataclass(frozen=True)
class ModelErrors:
    """Root mean square errors in raw units, one for each state column. Print it for a table.

    Attributes:
        one_step: The error of the next state.
        many_steps: The error `steps` ahead, with the logged actions and no correction on the way.
        unchanged: The error `steps` ahead of guessing that the state stays as it is.
        reward: The reward model's error.
        held_out: Whether these rows were kept out of training.
    """

    names: tuple[str, ...]
    one_step: np.ndarray
    many_steps: np.ndarray
    unchanged: np.ndarray
    steps: int
    reward: float
    held_out: bool

    def __str__(self) -> str:
        width = max(map(len, (*self.names, "reward")))
        rows = zip(self.names, self.one_step, self.many_steps, self.unchanged, strict=True)
        lines = [
            f"RMS error on {'held-out' if self.held_out else 'training'} data",
            f"{'':{width}} {'1 step':>10} {f'{self.steps} steps':>10} {'no model':>10}",
            *(f"{name:{width}} {a:10.3g} {b:10.3g} {c:10.3g}" for name, a, b, c in rows),
            f"{'reward':{width}} {self.reward:10.3g}",
        ]
        return "\n".join(lines)


@stored(
    "reward_function",
    "done_function",
    "exogenous",
    dynamics="_dynamics",
    state="_state",
    past="_past",
    member="_member",
    age="_age",
    reward="_reward",
    ended="_ended",
    disagreement="_disagreement",
    replayed="_replayed",
    optional=["reward_function", "done_function", "exogenous", "replayed"],
)
class LeaEnv(Stepping, AbstractEnv):
    """An env made of an ensemble of probabilistic models. Call `train` or `load` before playing.

    An episode starts in one of the dataset's initial states, and is sampled from one member.
    Rewards and termination come from the dataset's functions, if it was loaded with any, and
    else from the models. `info()["disagreement"]` grows where the data says little. It can also be
    driven as Gymnasium's envs are, by `reset(seed=)` and `step`.

    An action is held within the dataset's `max_change`. Its `exogenous` columns are replayed from
    the episode's own start in the log; `set_attr("Set point", 45)` pins one, and None frees it.

    Args:
        source: A `Dataset`; a config; or a file that `save` wrote, which is loaded at once.
        path: Where `save` and `load` go by default.
        held_out: The share of the data that is kept from training, for `errors`. Of fewer than
            200 transitions, none is kept.
        max_steps: Episodes are truncated here. By default the dataset's longest, at most 1,000.
        reward_function: `(past_a, s, a, next_s)` on batches, in place of the dataset's.
        done_function: The same for termination.
        **settings: Those of `DynamicsSettings`, such as `seed`, `members` and `hidden`.
    """

    _unsaved = ("dataset", "path", "held_out", "max_steps", "spaces", "_settings", "action_space")
    exogenous: Mapping[str, object] = {}
    """The pinned columns' values by name. It is replaced, never changed."""
    _replayed = 0

    def __init__(
        self, source: Dataset | Config | PathLike, path: PathLike | None = None, **settings: Any
    ) -> None:
        self._dynamics: Dynamics | None = None
        vars(self)["action_space"] = CalledSpace(self.action_space)
        self.dataset: Dataset | None = None
        if isinstance(source, str | os.PathLike):
            path = source if path is None else path
        elif isinstance(source, Config):
            self.dataset = data_of(source)
            path = model_file(source, "dynamics") if path is None else path
            settings = settings_of(source, "dynamics", Dynamics) | settings
        else:
            self.dataset = require_dataset(source, "LeaEnv")
            require_unmasked(source)
        self.path, self._settings = path, settings
        held_out, max_steps = settings.pop("held_out", 0.1), settings.pop("max_steps", None)
        self.held_out = checks.number("held_out", held_out, 0, 0.9)
        self.max_steps = None if max_steps is None else checks.count("max_steps", max_steps)
        self.reward_function = self._rule("reward_function")
        self.done_function = self._rule("done_function")
        self._state: Any = None
        self._past: Any = None
        self._member = self._age = 0
        self._reward, self._ended, self._disagreement = 0.0, False, 0.0
        if isinstance(source, str | os.PathLike):
            saved = vars(self.load(source).dynamics.settings)
            if idle := [k for k, v in settings.items() if not np.array_equal(saved.get(k), v)]:
                raise UsageError(
                    f"{source} holds the models as they were trained, so {', '.join(idle)} has no "
                    f"effect.{checks.suggestion(idle[0], set(saved) - set(idle))} Leave it out, or "
                    "pass it to LeaEnv(dataset, ...) and train."
                )
        elif source is self.dataset:  # For a config they are built later, since they may go unused.
            self._dynamics = Dynamics(source, **settings)

    def _rule(self, name: str) -> RowFunction | None:
        """The function among the settings, or else the dataset's."""
        if (own := self._settings.pop(name, None)) is not None:
            checks.function(name, own, "(past_a, s, a, next_s)")
        return own or getattr(self.dataset, name, None)

    @property
    def dynamics(self) -> Dynamics:
        """The models, as the agent that `fit` trains."""
        if self._dynamics is None:
            self._dynamics = Dynamics(self.dataset, **self._settings)
        return self._dynamics

    @property
    def trained(self) -> bool:
        """Whether the models have been trained or loaded."""
        return self._dynamics is not None and self._dynamics.policy.learner.updates > 0

    @property
    def _learner(self) -> DynamicsLearner:
        if not self.trained:
            raise UsageError(
                'This LeaEnv is not trained. Call its train() or load(), or put "d" in the '
                "train_schedule."
            )
        return self.dynamics.policy.learner

    def train(
        self,
        stop_condition: Condition | int = 5_000,
        hook: HookLike = None,
        *,
        seed: int | None = None,
    ) -> Self:
        """Fit the models for so many updates, or until a stop condition holds, as `fit` does."""
        stop = stop_condition if callable(stop_condition) else StopAfterNSteps(stop_condition)
        training = self._split()[0]
        assert self.dataset is not None
        is_new = not (learner := self.dynamics.policy.learner).calibrated
        self.dynamics.pre_fit(self.dataset)  # Ranges and start states come from all the data.
        if is_new:
            learner.reach(cliffs(self.dataset, self.reward_function, self.done_function))
            if training is not self.dataset:
                learner.fit_linear(training)
        fit(self.dynamics, training, stop, flatten(hook), seed=seed)
        return self

    def _split(self) -> tuple[Dataset, Dataset]:
        if self.dataset is None:
            raise UsageError("This LeaEnv has no data. Use LeaEnv(dataset).load(path).")
        if self.held_out and len(self.dataset) >= FEWEST_TO_SPLIT:
            return self.dataset.split(self.held_out)
        return self.dataset, self.dataset

    def save(self, path: PathLike | None = None) -> None:
        """Write the models to one safetensors file. A reward or done function is not in it."""
        self._learner  # noqa: B018
        self.dynamics.save(self._path(path))

    def load(self, path: PathLike | None = None) -> Self:
        """Replace the models by those that `save` wrote, and return this env.

        The file gives their shape. Settings such as `learning_rate` hold for further training.
        """
        kept = {key: value for key, value in self._settings.items() if key in _OF_TRAINING}
        file = self._path(path)
        if path is None and self.dataset is not None and not os.path.exists(file):
            raise FileNotFoundError(
                f"There are no models at {self.path}. Call train() and save() first, or with a "
                'config, put "d" in the train_schedule and train.'
            )
        if not isinstance(loaded := load(file, **kept), Dynamics):
            raise UsageError(f"{file} holds {loaded!r}, not a LeaEnv. Use rlcore.load.")
        if self.dataset is not None:
            loaded.spaces.require_fit(self.dataset.spaces, "the dataset")
            require_same_columns(loaded.policy, self.dataset)
            require_same_limits(loaded.policy, self.dataset)
            framings = loaded.policy.framing, self.dataset.framing
            if len({framing.exogenous if framing else () for framing in framings}) > 1:
                raise UsageError(f"{file} was trained with other exogenous columns. Train it anew.")
        self._dynamics = loaded
        return self

    def _path(self, path: PathLike | None) -> PathLike:
        if path is None and self.path is None:
            raise UsageError("Say which file: pass a path here, or LeaEnv(dataset, path).")
        return files.as_path("path", self.path if path is None else path)

    def errors(self, steps: int = 10, dataset: Dataset | None = None) -> ModelErrors:
        """How far the ensemble's mean is from the held-out data, or from `dataset`.

        Args:
            steps: How far to look ahead. It is shortened if no episode is that long.
        """
        learner, steps = self._learner, checks.count("steps", steps)
        data = self._split()[1] if dataset is None else require_dataset(dataset, "errors")
        learner.spaces.require_fit(data.spaces, "the dataset")
        room = places(data)[1] + 1
        steps = min(steps, int(room.max()))

        read = slice(learner.framing.width if learner.framing else None)

        def ahead(n: int) -> tuple[np.ndarray, np.ndarray, float]:
            rows = spread_evenly(np.flatnonzero(room >= n), _ERROR_ROWS)
            states = first = learner.states(data.observations[rows])
            for offset in range(n):
                actions = learner.vectors(data.actions[rows + offset])
                step = learner.model.dynamics(states, actions.expand(*states.shape[:-1], -1))
                states = step.states
                if learner.framing is not None and (given := list(learner.framing.exogenous)):
                    logged = learner.states(data.next_observations[rows + offset])
                    states[..., given] = logged[:, given]
            truth = learner.states(data.next_observations[rows + n - 1])
            missed = step.rewards.mean(0) - learner.tensor(data.rewards[rows + n - 1])
            model, none = (_rms(guess - truth)[read] for guess in (states.mean(0), first))
            return model, none, float(_rms(missed))

        (one_step, _, reward), (many_steps, unchanged, _) = ahead(1), ahead(steps)
        names = tuple(data.state_names or (f"state {i}" for i in range(len(one_step))))
        is_new = data is not self.dataset
        return ModelErrors(names[read], one_step, many_steps, unchanged, steps, reward, is_new)

    def reset(self, *, seed: int | None = None, options: Options = None) -> Any:
        """Start an episode, and return its state and info, as Gymnasium's envs do."""
        if seed is not None:
            self.seed(seed)
        with for_one_reset(self, options):
            learner, space = self._learner, self.state_space()
            place = int(self.rng.integers(len(learner.starts)))
        self._state = learner.starts[place].reshape(space.shape or ()).astype(space.dtype)
        self._member = int(self.rng.integers(learner.settings.members))
        self._past, self._age = None, 0
        self._reward, self._ended, self._disagreement = 0.0, False, 0.0
        if learner.replay is not None:
            self._replayed = place
            self._state = with_pins(self, self._state[None], throughout=True)[0]
        # A subclass's `state` may need what its own `reset` sets after this call returns.
        is_whole = type(self).reset is LeaEnv.reset
        return shown(self) if is_whole else (self._state.copy(), LeaEnv.info(self))

    def act(self, action: Any) -> None:
        learner, space = self._learner, self.action_space()
        members, outside = learner.settings.members, None
        if isinstance(space, Box):
            action = by_name(self.dynamics.policy.action_names, action)
            if np.size(action) != space.low.size or not np.isfinite(action).all():
                raise UsageError(f"An action is {space.low.size} finite numbers, not {action!r}.")
        actions = action_rows(space, [action] * members, True).reshape(members, *space.shape or ())
        states = np.array([self.state()] * members)
        if learner.framing is not None:
            actions = learner.framing.limited(states, actions)
        if learner.replay is not None:  # Past the logged episode's end, its last values hold.
            logged, firsts, ends = learner.replay
            outside = logged[min(firsts[self._replayed] + self._age, ends[self._replayed] - 1)]
        past = actions if self._past is None else self._past
        states, rewards, ended, centre = advance(self, states, actions, past, self.rng, outside)
        self._state, self._reward = states[self._member], float(rewards[self._member])
        self._ended, self._disagreement = bool(ended[self._member]), float(centre.std(0).max())
        self._past, self._age = actions, self._age + 1

    def state(self) -> Any:
        if self._state is None:
            raise UsageError("Call reset() before reading or stepping a LeaEnv.")
        return with_pins(self, self._state.copy()[None])[0]

    def _source(self) -> Dataset | LearnedPolicy:
        """What knows its spaces and columns: the dataset, or else the loaded models."""
        return self.dynamics.policy if self.dataset is None else self.dataset

    def get_attr(self, name: str) -> Any:
        is_column = self._owner(name) is None and name in _column_entries(self._source())
        return self.exogenous.get(name) if is_column else super().get_attr(name)

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute, or pin the exogenous column of this name."""
        columns = _column_entries(self._source()) if self._owner(name) is None else {}
        if name in columns or checks.suggestion(name, columns):  # A near miss is refused by name.
            name, value = "exogenous", {**self.exogenous, name: value}
        super().set_attr(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "exogenous":
            _pinned_entries(self._source(), value := {} if value is None else value)
            value = {column: given for column, given in value.items() if given is not None}
        super().__setattr__(name, value)

    def reward(self) -> float:
        return self._reward

    def is_terminated(self) -> bool:
        return self._ended

    def is_truncated(self) -> bool:
        if not self._age or self._ended:
            return False
        return self._age >= (self.max_steps or min(self._learner.longest, LONGEST_HORIZON))

    def info(self) -> dict[str, Any]:
        return {"disagreement": self._disagreement}

    def state_space(self) -> AnySpace:
        return self._source().spaces.state

    def action_space(self) -> AnySpace:
        return self._source().spaces.action

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.dataset)] = self.dataset  # It is large, and never changed.
        twin = memo[id(self)] = copy.copy(self)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"LeaEnv({'trained' if self.trained else 'untrained'})"


def with_pins(env: LeaEnv, states: np.ndarray, throughout: bool = False) -> np.ndarray:
    """`states`, changed in place to hold the pinned values: now, or in their history too."""
    if env.exogenous and (framing := env._learner.framing) is not None:
        for entry, value in _pinned_entries(env._source(), env.exogenous).items():
            end = framing.readings_end if throughout else entry + 1
            states[:, entry : end : framing.width] = value
    return states


def advance(
    env: LeaEnv,
    states: np.ndarray,
    actions: np.ndarray,
    past: np.ndarray,
    rng: np.random.Generator,
    outside: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, torch.Tensor]:
    """Sample a step for rows that are grouped by member, in groups of one size.

    It returns the next states, the rewards, the terminations and the scaled mean outcomes.
    `outside` holds the next values of the exogenous columns.
    """
    learner, rows = env._learner, len(states)
    shape = learner.settings.members, rows // learner.settings.members, -1
    flat = learner.states(states).reshape(shape)
    framing = learner.framing
    outcomes = (framing.width if framing else flat.shape[2]) + 1
    noise = learner.tensor(rng.standard_normal((*shape[:2], outcomes), np.float32))
    step = learner.model.dynamics(flat, learner.vectors(actions).reshape(shape), noise)
    space: Any = env.state_space()
    following = step.states.cpu().numpy().reshape(rows, *space.shape)
    following = (following if space.dtype.kind == "f" else following.round()).astype(space.dtype)
    following = following.clip(space.low, space.high)  # float32 may round past a bound.
    rewards = step.rewards.cpu().numpy().ravel().astype(float)
    ended = rng.random(rows) < step.endings.cpu().numpy().ravel()
    arguments = past, states, actions, following
    if framing is not None:
        if outside is not None:
            following[:, framing.exogenous] = outside
        if framing.action_lags:  # Exactly, since the next limit counts from it.
            following[:, framing.last_action] = actions.reshape(rows, -1)
        arguments = past, framing.named(states), actions, framing.named(with_pins(env, following))
    if env.reward_function is not None:
        rewards = _one_a_row("reward", env.reward_function(*arguments), rows)
    if env.done_function is not None:
        ended = _one_a_row("done", env.done_function(*arguments), rows) != 0
    return following, rewards, ended, step.centre


def own_rules(env: LeaEnv) -> list[str]:
    """The names of its functions and overridden methods that did not come from the dataset."""
    names = "reward_function", "done_function"
    given = [n for n in names if getattr(env, n) not in (None, getattr(env.dataset, n, None))]
    return given + overridden(env)


def overridden(env: LeaEnv) -> list[str]:
    """The methods for playing an episode that its class overrides."""
    return [name for name in _OF_PLAYING if getattr(type(env), name) is not getattr(LeaEnv, name)]


def _rms(errors: torch.Tensor) -> np.ndarray:
    return np.asarray(errors.square().mean(0).sqrt().cpu().numpy())


def _one_a_row(kind: str, result: object, rows: int) -> np.ndarray:
    values = np.asarray(result, float).ravel()
    if len(values) not in (1, rows) or not math.isfinite(values.sum()):
        raise UsageError(
            f"The {kind} function must return a finite number for each of its {rows} rows, "
            f"got {result!r}."
        )
    return np.broadcast_to(values, rows)


def _column_entries(source: Dataset | LearnedPolicy) -> dict[str, range]:
    """Each named column's entries in a reading."""
    framing, names = source.framing, source.state_names or ()
    sizes, found, start = dict(framing.texts if framing else ()), {}, 0
    while start < len(names[: framing.width if framing else None]):
        own = range(start, start + sizes.get(start, 1))
        found[names[start].rpartition("=")[0] if start in sizes else names[start]] = own
        start = own.stop
    return found


def _pinned_entries(source: Dataset | LearnedPolicy, pins: object) -> dict[int, float]:
    """The value of each entry of a reading that `pins` holds, by column name."""
    if not isinstance(pins, Mapping):
        raise UsageTypeError(f'exogenous takes a dict such as {{"Set point": 45}}, got {pins!r}.')
    outside, names = source.framing.exogenous if source.framing else (), source.state_names or ()
    free = {name: own for name, own in _column_entries(source).items() if own[0] in outside}
    found: dict[int, float] = {}
    for name, value in pins.items():
        if name not in free:
            raise UsageError(
                f"{name!r} can't be pinned, since only {list(free)} are exogenous."
                f"{suggestion(str(name), free) or ' Load the log with it in exogenous=[...].'}"
            )
        if value is not None:
            values = by_name([names[i] for i in free[name]], {name: value})
            if values.ndim > 1:
                raise UsageError(f"Pin {name!r} to one value, not {value!r}.")
            found |= zip(free[name], values.tolist(), strict=True)
    return found

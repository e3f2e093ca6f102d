"""`Agent`: a policy that records its experience, and lets its learner learn from it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self

import numpy as np
from typing_extensions import TypeVar

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.files import PathLike
from rlcore._persist import archive
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved
from rlcore._persist.values import is_tensor
from rlcore._runner import dispatch
from rlcore.core.context import active
from rlcore.core.policy import AbstractPolicy, as_policy, ignores_seats
from rlcore.core.stages import overrides
from rlcore.data.batch import Batch
from rlcore.data.following import Follower, FromSettings
from rlcore.data.samplers import PrioritizedSampler
from rlcore.data.schedules import SCHEDULES, rate_at
from rlcore.data.signature import Spaces, action_rows, as_rows
from rlcore.data.trajectories import AbstractTrajectory, OneStep, Rollout, Trajectory
from rlcore.envs import masks
from rlcore.envs.base import (
    AbstractEnv,
    ExperienceSource,
    NoSuchAttributeError,
    Player,
    Seat,
    has_lanes,
    is_masked,
    seat_of,
)
from rlcore.envs.queries import mask_of, mixed_masks_of
from rlcore.envs.vector.base import active_lanes, is_turn_view
from rlcore.envs.vector.devices import on_host, to_numpy
from rlcore.policies import idle
from rlcore.policies.controller import Controller, GuardedController
from rlcore.policies.fitting import DatasetFitting, shaped
from rlcore.policies.learned import LearnedPolicy, LearnerLike, not_finite_error
from rlcore.policies.picking import for_each_mover
from rlcore.policies.settings import HasSettings, give_to_parts, values_before_runs
from rlcore.policies.views import independent, view_of, viewing

P = TypeVar("P", bound=AbstractPolicy, default=Any, covariant=True)


@stored(
    "policy",
    "trajectory",
    "reward_transform",
    open="_open",
    extra=["spaces", "greedy"],
    optional=["reward_transform"],
)
class Agent(HasSettings, Follower, AbstractPolicy, Generic[P]):
    """Acts through `policy`, records transitions in `trajectory`, and has `policy.learner` learn.

    It takes any number of lanes and seats. A policy with no learner only records.

    Args:
        reward_transform: A function of one reward. It shapes what is learned from, not the scores.
    """

    batched = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_spaces", "_is_view", "_warned_of")
    # These last only for a run.
    _unsaved += ("_outer", "_run_began", "_records_plans", "_seen", "_planned", "_device_actor")
    _is_view = False  # Whether it shares its learner, and so its settings, with another agent.
    _warned_of: tuple[str, ...] = ()
    _run_began = 0
    _records_plans = False  # Whether `pre_act` may record what `plan` has read from the env.
    _device_actor: Any = None  # It is True until the first step shows the env's device.
    reward_transform = FromSettings()

    def __init__(
        self,
        policy: P | Callable[[Any], object],
        trajectory: AbstractTrajectory,
        reward_transform: Callable[[float], float] | None = None,
    ) -> None:
        if not isinstance(trajectory, AbstractTrajectory):
            raise UsageTypeError(
                f"An Agent's trajectory is a Trajectory, Rollout or OneStep, not {trajectory!r}."
            )
        early = list(vars(self))
        self.policy: P = as_policy(policy)  # type: ignore[assignment]
        self.trajectory: Any = trajectory
        vars(self).setdefault("reward_transform", reward_transform)
        self._open: dict[Player, tuple[Any, ...]] = {}  # By player: a step that awaits its outcome.
        self._outer: list[Any] = []
        self._spaces: Spaces | None = getattr(self._learner, "spaces", None)
        self._connect_parts()
        self._claim_setting_names(name for name in early if name in vars(self))

    def _learner_now(self) -> Any:
        return getattr(vars(self).get("policy"), "learner", None)

    _learner = property(_learner_now)

    def _inner_parts(self) -> list[object]:
        return [self.policy, self.trajectory]

    def _connect_parts(self) -> None:
        """Have the parts follow the settings, including any that a user has put in since."""
        if "policy" in vars(self) and (settings := self._settings_now()) is not None:
            give_to_parts(self, self._learner, settings)

    def _start_learning(self) -> None:
        self._connect_parts()
        if (settings := self._settings_now()) is not None:
            values_before_runs(settings)
        if hasattr(self._learner, "_check_before_run"):
            self._learner._check_before_run()

    def _assign_settings(self, changes: Mapping[str, Any]) -> None:
        if self._is_view:
            raise UsageError(
                "An evaluation changes nothing of the agent, so its settings can't be assigned "
                "there. Assign them on the agent itself, or evaluate a snapshot()."
            )
        self._connect_parts()
        super()._assign_settings(changes)

    def seed(self, seed: int) -> None:
        self.policy.seed(seed)
        if self._is_fixed:
            return
        self.trajectory.seed(seeds.derive(seed, seeds.Stream.TRAJECTORY))
        if self._learner is not None and not isinstance(self.policy, LearnedPolicy):
            self._learner.seed(seeds.derive(seed, seeds.Stream.LEARNER))

    def plan(self, env: AbstractEnv) -> Any:
        policy: Any = self.policy
        if self._device_actor is not None and (planned := self._plan_on_device(env)):
            self.__dict__["_planned"] = planned  # Going by `__dict__` saves a call at each step.
            return planned[0]
        if not (self._records_plans and type(policy) is LearnedPolicy):
            return dispatch.plan(policy, env)
        seen = policy.observe(env), policy._choices(env) if is_masked(env) else None
        self.__dict__["_seen"] = seen
        return policy._plan_on(env, *seen)

    def _plan_on_device(self, env: Any) -> Any:
        """A tensor of actions and the step to record, or None if it must plan in NumPy."""
        run, keeps_tensors = active.run, type(self.trajectory) is Rollout
        if run is None or env is not run.env or type(self.policy) is not LearnedPolicy:
            return None
        if self._device_actor is True:
            self._device_actor = self._learner._device_actor_for(env, keeps_tensors)
        return self._device_actor and self._device_actor.plan(self.policy, env)

    @for_each_mover
    def prob(self, env: AbstractEnv) -> Any:
        """The probability of each discrete action now, with exploration, laid out as a mask is.

        On lanes there is a row for each. In a game it answers for the player to move, or gives a
        dict by player if all move at once. An agent with a memory can be asked only about the env
        that it is playing.
        """
        return dispatch.prob(self.policy, env)

    def predict(self, observation: Any, mask: Any = None, greedy: bool = True) -> Any:
        """The action in the env's units, for one observation or for each of a batch.

        Args:
            mask: The legal discrete actions; for continuous ones, the legal Box. By default it is
                the observation's "action_mask". With neither, an agent that was trained with masks
                raises an error.
            greedy: False explores or samples, as training would, yet leaves training as it was.
        """
        predict = self._from_policy("predict")
        return predict(observation, mask) if greedy else predict(observation, mask, greedy=False)

    def action_values(self, observation: object, mask: object = None) -> Any:
        """Each discrete action's Q value, and -inf for an illegal one; a row each for a batch.

        They are in the units of the rewards that it learned from.
        """
        return self._from_policy("action_values")(observation, mask)

    def value(self, observation: Any, mask: Any = None) -> Any:
        """The discounted return that it expects from a state, or from each of a batch.

        Where that is the best action's value, only legal actions count, found as in `predict`.
        """
        value = self._from_policy("value")
        return value(observation) if mask is None else value(observation, mask)

    def controller(self) -> Any:
        """For a loop of your own: `controller(observation, mask=None)` gives the greedy action.

        It keeps any memory or history that the agent has, until `controller.reset()`. Given a batch
        of observations, it treats each row as a separate stream with its own memory.
        """
        if callable(own := getattr(self.policy, "controller", None)):
            return own()
        self._from_policy("predict")
        if isinstance(self.policy, LearnedPolicy) and self.policy.framing is not None:
            return GuardedController(self, self.policy)
        return Controller(self)

    def _from_policy(self, name: str) -> Any:
        if not callable(method := getattr(self.policy, name, None)):
            raise NoSuchAttributeError(f"{self.policy!r} has no {name}, so neither has its agent.")
        return method

    def _training_numbers(self) -> dict[str, float]:
        learner = self._learner
        numbers = {"learning_rate": getattr(learner, "learning_rate", None)}
        epsilon = getattr(getattr(self.policy, "explorer", None), "epsilon", None)
        if isinstance(epsilon, (float, int, *SCHEDULES)):
            numbers["epsilon"] = rate_at(epsilon, getattr(learner, "steps", 0))
        if hasattr(learner, "_gradient_norm"):
            numbers["grad_norm"] = learner._gradient_norm()
        return {k: float(v) for k, v in numbers.items() if isinstance(v, int | float)}

    def pre_experiment(self, env: AbstractEnv) -> None:
        dispatch.require_lane_safety(self.policy, env)
        if self._is_fixed:
            return
        learner = self._learner
        self._start_learning()
        self._spaces = self._spaces or Spaces.of(env)
        self._outer.append(self._open)
        self._open, self._run_began = {}, getattr(learner, "steps", 0)
        self.trajectory.pre_experiment(env)
        if type(self.trajectory) is Trajectory:
            self.trajectory._mirror = self._replay_mirror()
        self.trajectory.cut()  # In case this run is nested in another of ours.
        self.policy.pre_experiment(env)
        # If the loop calls our own methods, nothing can change the env between two of them.
        is_plain = self._has_stock("plan", "choose", "observe", "pre_act", "post_act")
        is_plain &= active.run is not None and active.run.policy is self
        self._records_plans = is_plain and is_ours(learner.outputs)  # Ours changes no input.
        suits_device = is_plain and has_lanes(env) and not self.policy._framing  # type: ignore[attr-defined]
        self._device_actor = (suits_device and hasattr(learner, "_device_actor_for")) or None

    def _replay_mirror(self) -> Any:
        """What keeps a copy of the replay buffer on the learner's GPU, or None."""
        return self._learner._replay_mirror() if hasattr(self._learner, "_replay_mirror") else None

    def _has_stock(self, *methods: str) -> bool:
        """Whether its policy is a plain `LearnedPolicy`, and no user has replaced these methods."""
        if type(self.policy) is not LearnedPolicy or vars(self.policy).keys() & methods:
            return False
        return not any(hasattr(Agent, name) and overrides(self, Agent, name) for name in methods)

    def _starts_lanes_together(self) -> Callable[[Any, np.ndarray], None] | None:
        is_stock = self._has_stock("pre_episode", "post_episode")
        is_ready = self._is_fixed or type(self.trajectory) in (Rollout, Trajectory)
        return self._start_lanes if is_stock and is_ready else None

    def _start_lanes(self, env: Any, lanes: np.ndarray) -> None:
        self.policy.pre_episode(env[int(lanes[0])])  # It only checks the spaces.
        if not self._is_fixed:
            self.trajectory.cut([(lane, None) for lane in lanes.tolist()])

    def pre_episode(self, env: AbstractEnv) -> None:
        if not self._is_fixed:
            self.trajectory.cut([seat_of(env)])
        self.policy.pre_episode(env)

    def pre_act(self, env: AbstractEnv, action: Any) -> None:
        if self._is_fixed:
            return
        if (planned := self.__dict__.pop("_planned", None)) and planned[0] is action:
            self._open[None] = planned[1]
            return
        policy, spaces = self.policy, self._spaces
        space = env.action_space() if spaces is None else spaces.action
        actions = action_rows(space, action, has_lanes(env))
        if type(policy) is not LearnedPolicy:  # It has no `pre_act`, and a call costs 3% of a step.
            dispatch.tell(policy, "pre_act", None, env, action)
        if isinstance(policy, LearnedPolicy):
            actions = policy.recorded(env, actions) if policy._drawn else actions
            notes = policy.noted(env, None)
        else:
            notes = None if self._learner is None else self._learner.note(env, None)
        seen = self.__dict__.pop("_seen", None)
        observations, mask = seen if seen and self._records_plans else self._read(env)
        step: tuple[Any, ...] = observations, actions, mask, notes
        if (player := seat_of(env)[1]) in self._open and is_turn_view(env):
            step = tuple(map(functools.partial(_merged, env.active), step, self._open[player]))
        self._open[player] = step

    def post_act(self, env: AbstractEnv) -> None:
        if self._is_fixed:
            return
        if type(self.policy) is not LearnedPolicy:
            dispatch.tell(self.policy, "post_act", None, env)
        batch, streams = self._close(env)
        if not streams:
            return
        if self._device_actor is not None and type(self.trajectory) is not Rollout:
            batch = batch.map(to_numpy)
        self.trajectory.push(batch, streams)
        if (learner := getattr(self.policy, "learner", None)) is not None:
            learner.observe(batch)
            for due in self.trajectory.batches():
                self._learn_from(learner, due)

    def _close(self, env: Any, following: Any = None) -> tuple[Batch, Sequence[Seat]]:
        """The transitions that this step completes, and whose they are.

        Args:
            following: The next observations, if the caller has read them already.
        """
        seat = seat_of(env)
        observations, actions, mask, notes = step = self._open.pop(seat[1])
        if seat[1] is not None and is_turn_view(env):  # In the other lanes, its step is still open.
            self._open[seat[1]] = step
        rewards = np.array(env.reward(), float, ndmin=1)
        terminated = np.array(env.is_terminated(), bool, ndmin=1)
        truncated = np.array(env.is_truncated(), bool, ndmin=1)
        policy = self.policy
        if is_on_device := self._device_actor is not None and is_tensor(actions):
            following, legal = self._device_actor.read(env)
        else:
            following, legal = self._read(env, following)
        batch = Batch(observations, actions, rewards, following, terminated, truncated, mask, legal)
        if notes is not None:
            note = policy.noted if isinstance(policy, LearnedPolicy) else self._learner.note
            batch.notes = note(env, notes)
        streams: Sequence[Seat] = [seat]
        if has_lanes(env):
            streams = _seats(env.n, seat[1])
            if np.count_nonzero(env.active) < env.n:
                playing = active_lanes(env)
                batch, streams = batch[playing], [streams[lane] for lane in playing]
        if batch.masks is not None and isinstance(policy, LearnedPolicy) and not policy.needs_mask:
            policy.note_masks(on_host(batch.observations), to_numpy(batch.masks))
        if not is_on_device:  # On a device, the next plan makes these checks.
            if not trees.is_finite(batch.next_observations):
                raise not_finite_error(batch.next_observations)
            if (legal := batch.next_masks) is not None:
                if not (masks.has_choice(env.action_space(), legal) | batch.terminated).all():
                    raise masks.empty_mask_error()
        if (transform := (self._sole_source or self).reward_transform) is not None:
            batch.rewards = shaped(transform, batch.rewards)
        return batch, streams

    def _read(self, env: AbstractEnv, observations: Any = None) -> tuple[Any, np.ndarray | None]:
        """The observations, unless they are given, and the masks that `env` shows now."""
        policy = self.policy if isinstance(self.policy, LearnedPolicy) else None
        if observations is None and policy is not None:
            observations = policy.observe(env)
        elif observations is None:
            observations = as_rows(env.state_space(), env.state(), has_lanes(env))
        if not is_masked(env):
            return observations, None
        mask = mixed_masks_of(env) if policy is not None and policy.spaces.parts else mask_of(env)
        return observations, None if mask is None else np.array(mask, ndmin=2)

    def _learn(self, learner: LearnerLike) -> None:
        for batch in self.trajectory.batches():
            self._learn_from(learner, batch)

    def _learn_from(self, learner: LearnerLike, batch: Batch) -> None:
        if (errors := learner.learn(batch)) is not None:
            self.trajectory.reprioritize(batch, errors)
        elif type(getattr(self.trajectory, "sampler", None)) is PrioritizedSampler:
            self._say_once(
                f"Prioritised replay draws uniformly, since {name_of(learner)}.update returns "
                'no "errors". Return each row\'s error under that key.'
            )

    def post_episode(self, env: AbstractEnv) -> None:
        if self._is_fixed:
            return
        self.trajectory.cut([seat_of(env)])  # A reset condition ends an episode after `post_act`.
        if isinstance(self.trajectory, OneStep) and self._learner is not None:
            self._learn(self._learner)  # The transition that was held for the next action.
        self.policy.post_episode(env)

    def post_experiment(self, env: AbstractEnv) -> None:
        if self._is_fixed or not self._outer:
            return
        self._open, self._records_plans = self._outer.pop(), False
        actor, self._device_actor = self._device_actor, None
        self.trajectory.cut()
        run, learner = active.run, self._learner
        if ends_well := learner is not None and (run is None or run.error is None):
            if actor not in (None, True):
                actor.require_no_faults()
            self._learn(learner)
            if hasattr(learner, "_require_finite"):
                learner._require_finite()
        self.policy.post_experiment(env)
        if ends_well and run is not None and run.parent is None and run.progress in (None, 1):
            self._say_once(idle.why_nothing_was_learned(self, self._run_began))

    def _say_once(self, message: str | None) -> None:
        if message is not None and (gist := message[:20]) not in self._warned_of:
            self._warned_of = (*self._warned_of, gist)
            warnings.warn(message, idle.NothingLearnedWarning, stacklevel=2)

    def for_evaluation(self, greedy: bool = True) -> Self:
        """A copy that shares the weights, records nothing and changes nothing."""
        unused = self._open, self._outer, self.reward_transform, self._device_actor
        with viewing(self):
            policy = self.policy.for_evaluation(greedy=greedy)
            view = view_of(self, self._learner, (self.policy, policy), *((x, x) for x in unused))
        vars(view).update(policy=policy, trajectory=None, _open={}, _outer=[], _device_actor=None)
        view._is_fixed, view._is_view, view._records_plans = True, True, False
        vars(view).pop("rng", None)
        return view

    def snapshot(self, greedy: bool = True) -> Self:
        snapshot = independent(self.for_evaluation(greedy))
        snapshot._is_view = False
        if isinstance(snapshot.policy, LearnedPolicy):
            snapshot.policy.greedy = greedy
        return snapshot

    def _blank_copy(self) -> Self:
        return self.snapshot()

    def _ignores_seats(self) -> bool:
        return not overrides(self, Agent, "plan") and ignores_seats(self.policy)

    def _fitting(self, source: ExperienceSource) -> DatasetFitting | None:
        self._start_learning()
        self.policy._fitting(source)  # It raises if the policy can't be fitted.
        return None if self._learner is None else DatasetFitting(self, source)

    def save(self, path: PathLike) -> None:
        """Write the policy and its learner, but not the replay buffer, to one safetensors file.

        The file is replaced whole or not at all. `rlcore.load` reads it.
        """
        archive.write(path, "agent", self._description(), self.policy.state_dict())

    def _description(self) -> dict[str, Any]:
        """What `rlcore.load` needs to build this agent again."""
        return {"spaces": self._spaces and self._spaces.to_json()}

    def _require_spaces(self, saved: Mapping[str, Any] | None) -> None:
        """Refuse the spaces of a file or checkpoint that this agent can't work in."""
        if saved is not None and self._spaces is not None:
            self._spaces.require_fit(Spaces.from_json(saved), "the saved one")

    def _state_to_save(self) -> dict[str, Any]:
        greedy = getattr(self.policy, "greedy", None)
        return super()._state_to_save() | Agent._description(self) | {"greedy": greedy}

    def _load_state(self, saved: Saved) -> None:
        self._require_spaces(saved.take("spaces"))
        if (greedy := saved.take("greedy")) is not None and self._is_fixed:
            self.policy.greedy = greedy  # type: ignore[attr-defined]
        if self._is_fixed != (saved.peek("trajectory") is None):
            raise UsageError("A snapshot's state and a learning agent's are not interchangeable.")
        super()._load_state(saved)
        self._connect_parts()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.policy!r}, {type(self.trajectory).__name__})"


@functools.lru_cache(64, typed=True)
def _seats(lanes: int, player: Player) -> Sequence[Seat]:
    return tuple((lane, player) for lane in range(lanes))


def _merged(lanes: np.ndarray, new: object, old: object) -> object:
    """The rows of `new` in the marked lanes, and of `old` in the others."""
    if new is None and old is None:
        return None
    parts = (True if part is None else part for part in (new, old))  # None allows everything.
    return trees.tree_map(functools.partial(trees.where, lanes), *parts)

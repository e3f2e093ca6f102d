"""`LearnedPolicy`: a learner's outputs, turned into the env's actions by an explorer."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Protocol, Self

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from typing_extensions import TypeVar

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError
from rlcore._base.trees import Arrays
from rlcore._persist.names import stored
from rlcore.core.policy import AbstractPolicy
from rlcore.data.batch import Batch
from rlcore.data.columns import by_name
from rlcore.data.following import Follower, FromSettings
from rlcore.data.framing import Framed, framed_input
from rlcore.data.signature import Spaces, as_rows, has_rows, space_tree
from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, Player, has_lanes, is_masked, seat_of
from rlcore.envs.spaces import Choices
from rlcore.policies import legality
from rlcore.policies.explorers import AbstractExplorer, Greedy, Mask, uniform_choice
from rlcore.policies.legality import Bounds, legal_actions, legal_bounds
from rlcore.policies.picking import Picker, for_each_mover, is_left_behind
from rlcore.policies.settings import HasSettings
from rlcore.policies.views import independent, is_built_in, view_of


class LearnerLike(Protocol):
    """What a policy and its `Agent` use of a `rlcore.learning.AbstractLearner`."""

    spaces: Spaces
    steps: int

    def seed(self, seed: int, /) -> None: ...
    def outputs(self, observations: Arrays, /) -> np.ndarray: ...
    def note(self, env: AbstractEnv, earlier: dict[str, np.ndarray] | None, /) -> object: ...
    def observe(self, batch: Batch, /) -> None: ...
    def learn(self, batch: Batch, /) -> object: ...


L = TypeVar("L", bound=LearnerLike, default=Any, covariant=True)


@stored(
    "explorer",
    "learner",
    "state_names",
    "action_names",
    "needs_mask",
    framing="_framing",
    optional=["state_names", "action_names", "needs_mask", "framing"],
)
class LearnedPolicy(HasSettings, Follower, Framed, AbstractPolicy, Generic[L]):
    """Acts on what a learner's network puts out. It honours masks and takes all lanes at once.

    Args:
        learner: A `rlcore.learning.Learner`, or another `AbstractLearner`.
        explorer: Picks the actions.
        random_steps: In training, act uniformly at random until the learner has this many steps.
    """

    batched = True
    state_names: tuple[str, ...] = ()
    """The columns of an observation, if it was fitted on a table. `predict` then takes names."""
    action_names: tuple[str, ...] = ()
    needs_mask = False
    """Whether training restricted its actions in a way that its observations did not show."""
    _unsaved: ClassVar[tuple[str, ...]] = ("spaces", "random_steps", "greedy")  # The script's.
    _unsaved += ("_fits", "_drawn", "_side_rng")  # Caches.
    _side_rng: tuple[str, np.random.Generator] | None = None
    random_steps = FromSettings("_random_steps")
    noted: Any = property(operator.attrgetter("learner.note"))
    """The function that gives `batch.notes`: the learner's `note`, unless a subclass adds to it."""

    def __init__(
        self, learner: L, explorer: AbstractExplorer | None = None, random_steps: int = 0
    ) -> None:
        early = list(vars(self))
        self.random_steps = random_steps
        self.explorer = Greedy() if explorer is None else explorer
        self.spaces: Spaces = learner.spaces
        self.greedy = False
        self._fits: tuple[Any, Any] = (None, None)  # The env's spaces that were last checked.
        # By player, the latest continuous actions: as they were sent, and as they were drawn.
        self._drawn: dict[Player, tuple[np.ndarray, np.ndarray]] = {}
        self.learner: L = learner
        self._claim_setting_names(early)

    def _inner_parts(self) -> list[object]:
        return [self.explorer]

    def seed(self, seed: int) -> None:
        super().seed(seeds.derive(seed, seeds.Stream.POLICY))
        self._side_rng = None
        if not self._is_fixed:
            self.learner.seed(seeds.derive(seed, seeds.Stream.LEARNER))

    def pre_episode(self, env: AbstractEnv) -> None:
        seen = env.state_space(), env.action_space()
        if seen[0] is not self._fits[0] or seen[1] is not self._fits[1]:
            self.spaces.require_fit(self.spaces_of(env), repr(env))
            self._fits = seen

    def spaces_of(self, env: AbstractEnv) -> Spaces:
        """The spaces of what `observe` reads from `env`, and of its actions."""
        return Spaces(env.state_space(), env.action_space())

    def observe(self, env: AbstractEnv) -> Any:
        """A copy of the observation, with a batch axis."""
        rows = as_rows(self.spaces.state, env.state(), has_lanes(env))
        return framed_input(self, rows, learns=not self._is_fixed) if self._framing else rows

    def plan(self, env: AbstractEnv) -> Any:
        return self._plan_on(env, self.observe(env), self._choices(env) if is_masked(env) else None)

    def _plan_on(self, env: Any, observations: Any, mask: Mask) -> Any:
        """The action for `env`, given what `observe` and `_choices` have read from it."""
        lanes = has_lanes(env)
        if self.spaces.select_from is not None:
            mask = legality.selectable(self.spaces, env, observations, mask)
        is_random = self.random_steps > 0 and self._is_warming_up()
        if is_random:
            encoded = self._random(env.n if lanes else 1, mask)
        else:
            rng, step = (None, 0) if self.greedy else (self.rng, getattr(self.learner, "steps", 0))
            pick = Picker(self.explorer, self.spaces, rng, step, env)
            encoded = self.choose(observations, mask, pick)
        actions = drawn = self.spaces.decode(encoded)
        if not self.spaces.sizes:
            if not self.spaces.parts and (bounds := legal_bounds(env)) is not None:
                actions = bounds.clip(bounds.spread(actions, encoded) if is_random else actions)
                drawn = np.where(bounds.is_narrower, np.nan, actions)  # Learn from what is sent.
                self.needs_mask |= not self._is_fixed
            if not self._is_fixed:
                self._drawn[seat_of(env)[1]] = drawn, encoded
        return actions if lanes else first_action(self.spaces, actions)

    def _choices(self, env: Any) -> Mask:
        return legality.choices_in(env, bool(self.spaces.parts))

    def _outputs_in(self, env: AbstractEnv) -> np.ndarray:
        """What the explorer would pick from now, with nothing changed."""
        return self.learner.outputs(self.observe(env))

    def _is_warming_up(self) -> bool:
        return not (self.greedy or self._is_fixed) and self.learner.steps < self.random_steps

    @for_each_mover
    def prob(self, env: AbstractEnv) -> Any:
        self.spaces.require_fit(self.spaces_of(env), repr(env))
        allowed, learner = legality.allowed_in(env), self.learner
        if all(is_left_behind(self, method, "choose") for method in ("prob", "_outputs_in")):
            raise UsageError(f"{self!r} has a choose of its own, so it must define prob(env) too.")
        if self.spaces.select_from is not None:
            allowed = legality.selectable(self.spaces, env, self.observe(env), allowed)
        if self._is_warming_up():
            chances = legality.evenly(self.spaces.action, allowed)
        else:
            view = self if is_built_in(self, learner, self.explorer) else view_of(self, learner)
            rng = None if self.greedy else view.rng
            pick = Picker(view.explorer, self.spaces, rng, learner.steps, env)
            chances = pick.chances(view._outputs_in(env), allowed)
        return chances if has_lanes(env) else chances[0]

    def _ignores_seats(self) -> bool:
        return type(self) is LearnedPolicy and bool(self.spaces.sizes)

    def choose(self, observations: Any, mask: Mask, pick: Picker) -> Any:
        """The encoded action for each of a batch of observations."""
        return pick(self.learner.outputs(observations), mask)

    def _random(self, rows: int, mask: Mask) -> Any:
        shape, space = (rows, self.spaces.n_actions), self.spaces.action
        if not self.spaces.sizes:
            return self.rng.uniform(-1.0, 1.0, shape)
        parts = masks.split(space, np.ones(shape, bool) if mask is None else mask)
        picks = [uniform_choice(part, self.rng) for part in parts]
        return np.stack(picks, axis=1) if isinstance(space, MultiDiscrete) else picks[0]

    def recorded(self, env: AbstractEnv, actions: Any) -> Any:
        """The actions to learn from. Where a sample was clipped to the bounds, it is unclipped."""
        drawn = self._drawn.pop(seat_of(env)[1], None)
        if drawn is None or abs(drawn[1]).max() <= 1:
            return actions
        unclipped = self.spaces.decode(drawn[1], clip=False)
        return trees.tree_map(_as_drawn, actions, drawn[0], unclipped)

    def note_masks(self, observations: Any, legal: np.ndarray) -> None:
        """Called with the masks that it is trained with, to keep `needs_mask` up to date."""
        if not self.needs_mask and legality.are_hidden(self.spaces, observations, legal):
            self.needs_mask = True

    def predict(self, observation: Any, mask: Any = None, greedy: bool = True) -> Any:
        """The action for one observation, or for each of a batch. See `Agent.predict`."""
        observations, rows = self._as_batch(observation)
        legal = legal_actions(self.spaces, observation, observations, mask, rows, self.needs_mask)
        pick = self._side_picker(greedy)
        if isinstance(legal, Bounds):
            actions = legal.clip(self.spaces.decode(self.choose(observations, None, pick)))
        else:
            actions = self.spaces.decode(self.choose(observations, legal, pick))
        return actions if rows else first_action(self.spaces, actions)

    def action_values(self, observation: object, mask: object = None) -> Any:
        """Each discrete action's Q value. See `Agent.action_values`."""
        estimate = self._estimator("estimate_action_values")
        observations, rows = self._as_batch(observation)
        values = np.array(estimate(observations), float)
        if (legal := self._legal(observation, mask)) is not None:
            values[~legal] = -np.inf
        return values if rows else values[0]

    def value(self, observation: Any, mask: Any = None) -> Any:
        """The state's value. See `Agent.value`."""
        return self._value(observation, lambda: self._legal(observation, mask))

    def _value(self, observation: Any, find_legal: Callable[[], Any]) -> Any:
        """The legal actions are found only if `estimate_values` has a parameter `legal`."""
        estimate, options = self._estimator("estimate_values"), {}
        if "legal" in inspect.signature(self.learner.estimate_values).parameters:  # type: ignore[attr-defined]
            if isinstance(legal := find_legal(), Bounds):
                if self.framing and self.framing.max_change:
                    raise UsageError("With max_change, value can't keep to a narrower Box too.")
                legal = np.stack([self.spaces.encode(legal.low), self.spaces.encode(legal.high)])
            options["legal"] = legal
        observations, rows = self._as_batch(observation)
        values = np.array(estimate(observations, **options), float)
        return values if rows else float(values[0])

    def _estimator(self, name: str) -> Callable[..., np.ndarray]:
        if not callable(estimate := getattr(self.learner, name, None)):
            raise UsageError(f"{self!r} has no learner that estimates values.")
        return estimate  # type: ignore[no-any-return]

    def _as_batch(self, observation: object) -> tuple[Arrays, bool]:
        """The observations with a batch axis, and whether they came with one."""
        observation = by_name(self.state_names, observation)
        rows = has_rows(self.spaces.state, observation)
        observations = as_rows(self.spaces.state, observation, rows)
        require_finite(observations)
        return framed_input(self, observations), rows

    def _legal(self, observation: object, mask: object) -> Any:
        """The legal actions for what a caller passed, by the rule in `legality.py`."""
        observations, rows = self._as_batch(observation)
        return legal_actions(self.spaces, observation, observations, mask, rows, self.needs_mask)

    def _side_picker(self, greedy: bool) -> Picker:
        """A picker for use outside the run, which leaves the explorer and `rng` as they are."""
        if greedy:
            return Picker(self.explorer, self.spaces)
        explorer, step = view_of(self.explorer, self.learner), getattr(self.learner, "steps", 0)
        return Picker(explorer, self.spaces, self._side_generator(), step)

    def _side_generator(self) -> np.random.Generator:
        """A generator that is seeded from the policy's, without advancing that one."""
        bits = self.rng.bit_generator
        if self._side_rng is None or self._side_rng[0] != repr(bits.state):
            side = np.random.default_rng(copy.deepcopy(self.rng).integers(2**63, size=2))
            self._side_rng = repr(bits.state), side
        return self._side_rng[1]

    def for_evaluation(self, greedy: bool = True) -> Self:
        """A copy that shares the weights. A snapshot that explores still does so in its copy."""
        view = view_of(self, self.learner, (self._fits, self._fits), (self._drawn, {}))
        view.greedy = greedy and (self.greedy or not self._is_fixed)
        view._is_fixed, view._drawn = True, {}
        view.rng = np.random.default_rng(getattr(self.learner, "steps", 0))
        return view

    def snapshot(self, greedy: bool = True) -> Self:
        snapshot = independent(self.for_evaluation(greedy))
        snapshot.greedy = greedy
        return snapshot

    def __repr__(self) -> str:
        parts = type(self.learner).__name__, type(self.explorer).__name__
        return f"{type(self).__name__}({', '.join(parts)})"


def _as_drawn(sent: np.ndarray, clipped: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    return np.where(sent == clipped, drawn, sent)


def first_action(spaces: Spaces, actions: Any) -> Any:
    """The first of a batch of actions, as a single env takes it."""
    if spaces.parts:
        leaves = map(first_action, spaces.parts, trees.leaves(actions))
        return trees.tree_map(lambda _: next(leaves), space_tree(spaces.action))
    return actions.item() if isinstance(spaces.action, (Discrete, Choices)) else actions[0, ...]


def require_finite(observations: Arrays) -> None:
    """Refuse what would turn a network's outputs, and then its weights, into NaN."""
    if not trees.is_finite(observations):
        raise not_finite_error(observations)


def not_finite_error(observations: Arrays) -> UsageError:
    """The error that shows the part of an observation that is not finite."""
    leaf = next(leaf for leaf in trees.leaves(observations) if not trees.is_finite(leaf))
    return UsageError(f"An observation holds NaN or infinity: {leaf}. Replace or clip such values.")

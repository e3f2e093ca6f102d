"""`PipelinePolicy`: a pipeline as a policy for `run`."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor, nn

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.files import PathLike
from rlcore._persist import archive, values
from rlcore._persist import state as states
from rlcore._persist.names import is_ours, stored
from rlcore._persist.state import Saved
from rlcore.core.context import Run
from rlcore.data.signature import SpacesLike, as_rows, count_of, has_rows
from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, ExperienceSource, Player, has_lanes, is_masked, seat_of
from rlcore.envs.queries import mask_of
from rlcore.envs.vector.base import VectorEnv, active_lanes
from rlcore.learning import AbstractLearner
from rlcore.learning.export import export
from rlcore.learning.export.greedy import ExportError, learners_network, network_of
from rlcore.learning.layers import seed_weights
from rlcore.pipes import base as chain
from rlcore.pipes import runners, selectors
from rlcore.pipes.base import Acting, AgentBase, AgentHead, label, learner_of, steps_of
from rlcore.pipes.runners import NumpyConverter, SimpleModelRunner, after_one_pass, as_array
from rlcore.pipes.selectors import ArgMaxer, EpsilonSelector, ExplorerSelector, selector_before
from rlcore.pipes.step import SimpleStep
from rlcore.policies import AbstractExplorer, GaussianNoise, LearnedPolicy, Spaces
from rlcore.policies.explorers import Mask, one_hot
from rlcore.policies.legality import allowed_in, evenly
from rlcore.policies.picking import Picker, for_each_mover, require_explorer_for
from rlcore.policies.views import view_of, weights_of

_PASSIVE = {selectors.LegalActionMasker, NumpyConverter, AgentHead}
"""The steps that never change which action is picked."""
_SELECTORS = {ArgMaxer, EpsilonSelector, ExplorerSelector}
_ONE_PICK = [ArgMaxer], [EpsilonSelector], [ExplorerSelector], [ArgMaxer, EpsilonSelector]
_NEEDS_SPACES = "needs to know the env's spaces. Run the policy first, or build it with env=env."
_SHARED = AbstractLearner, ExperienceSource, Run
_OWN_PROB = "Subclass PipelinePolicy and define prob(env)."


class _Unscaled(Spaces):
    """The spaces of a model that no learner trains, whose outputs are in the env's own units."""

    @functools.cached_property
    def centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.n_actions), np.ones(self.n_actions)


@stored("pipeline", "steps")
class PipelinePolicy(LearnedPolicy):
    """Feeds a pipeline one `SimpleStep` for each decision, and plays what comes out.

    For discrete actions that is an index from 0. Continuous ones are in the env's units, or with a
    learner on its scale, where -1 and 1 are the bounds; either way they are clipped to the bounds.

    Args:
        agent: The pipeline's `AgentHead`.
        learner: What an `Agent` trains. By default, the one that `AgentBase` was given, if any.
        env: An env or its `Spaces`, for `predict` and `export` before a run and with no learner.
    """

    _unsaved = ("_spaces_given", "_acted_on")
    spaces: Any

    def __init__(
        self,
        agent: AgentHead,
        learner: AbstractLearner | None = None,
        env: SpacesLike | None = None,
    ) -> None:
        if not isinstance(agent, AgentHead):
            raise UsageTypeError(
                f"PipelinePolicy takes a pipeline that ends in AgentHead(...), got {agent!r}."
            )
        if learner is not None and not isinstance(learner, AbstractLearner):
            raise UsageTypeError(f"learner must be a Learner, got {learner!r}.")
        converter = learner_of(agent.base, learner)
        self.pipeline, self.steps = agent, 0
        self.spaces, self.random_steps, self.greedy, self._is_fixed = None, 0, False, False
        self._fits, self._drawn = (None, None), {}
        # By player, the observations of the latest decision, and what the learner was shown.
        self._acted_on: dict[Player, tuple[Any, Any]] = {}
        self.learner = converter if learner is None else learner
        self._spaces_given = self.learner is not None or env is not None
        if (source := env if self.learner is None else self.learner.spaces) is not None:
            self._use_spaces(Spaces.of(source))
        if env is not None:
            self.spaces.require_fit(Spaces.of(env), repr(env))

    def _inner_parts(self) -> list[object]:
        steps = steps_of(self.pipeline)
        return [step.explorer for step in steps if isinstance(step, ExplorerSelector)]

    def _use_spaces(self, spaces: Spaces) -> None:
        action = spaces.action
        if spaces.has_sets:
            raise UsageError(
                f"A pipeline's steps need states of one size, unlike those of {spaces.state}. Use "
                "the agent's own policy."
            )
        if not spaces.sizes and not (isinstance(action, Box) and action.low.dtype.kind == "f"):
            raise UsageError(
                f"PipelinePolicy needs listed, Discrete, MultiDiscrete or float Box actions, not "
                f"{action}. Convert them with ActionTransformedEnv."
            )
        selector = selector_before(self.pipeline)
        if not spaces.sizes and isinstance(selector, ArgMaxer | EpsilonSelector):
            raise UsageError(
                f"{name_of(selector)} picks an index, but the actions are continuous: {action}. "
                "Leave it out, or use ExplorerSelector(source, GaussianNoise())."
            )
        if selector is not None:
            require_explorer_for(spaces, selector.explorer)
        self.spaces = _Unscaled(spaces.state, action) if self.learner is None else spaces

    @property
    def explorer(self) -> AbstractExplorer:  # type: ignore[override]
        """The explorer of the last step that picks actions; with none, one that adds nothing."""
        selector = selector_before(self.pipeline)
        return GaussianNoise(0.0) if selector is None else selector.explorer

    def seed(self, seed: int) -> None:
        own, last = seeds.derive(seed, seeds.Stream.POLICY), selector_before(self.pipeline)
        for place, step in enumerate(steps_of(self.pipeline)):
            if callable(getattr(step, "seed", None)):
                # The last selector draws as a LearnedPolicy would, whatever steps precede it.
                step.seed(own if step is last else seeds.derive(own, seeds.Stream.POLICY, place))
        if self._is_fixed:
            return
        self.rng = np.random.default_rng(seeds.derive(own, seeds.Stream.POLICY))
        self._side_rng = None
        if self.learner is not None:
            self.learner.seed(seeds.derive(seed, seeds.Stream.LEARNER))
        if isinstance(model := self.pipeline.base.model, nn.Module):
            seed_weights(model, seeds.derive(seed, seeds.Stream.WEIGHTS))

    def pre_episode(self, env: AbstractEnv) -> None:
        self._check_spaces(env)
        for step in self._episodic():
            step.pre_episode(env)

    def _episodic(self) -> list[Any]:
        return [step for step in steps_of(self.pipeline) if hasattr(step, "pre_episode")]

    def _check_spaces(self, env: AbstractEnv) -> None:
        """Check the env's spaces against ours, or take them if we have none of our own."""
        seen = env.state_space(), env.action_space()
        if not self._spaces_given and any(map(operator.is_not, seen, self._fits)):
            self._use_spaces(Spaces(*seen))
        super().pre_episode(env)

    def plan(self, env: AbstractEnv) -> Any:
        if not self._spaces_given:
            self._check_spaces(env)
        observations, mask = super().observe(env), self._choices(env) if is_masked(env) else None
        if not self._is_fixed and self._changes_states():
            self._acted_on[seat_of(env)[1]] = observations, self._shown(observations, mask, env)
        policy = self
        if self.learner is None and self._is_warming_up():  # It draws on a learner's scale.
            policy = copy.copy(self)
            policy.spaces, policy.rng = Spaces(self.spaces.state, self.spaces.action), self.rng
        action = policy._plan_on(env, observations, mask)
        if not self._is_fixed:
            self.steps += len(active_lanes(env)) if isinstance(env, VectorEnv) else 1
        return action

    def choose(self, observations: object, mask: Mask, pick: Picker) -> Any:
        """The encoded actions for a batch. In `predict`, they come from a copy of the steps."""
        if (env := pick.env) is None:
            view = self._copy(greedy=pick.rng is None)
            if pick.rng is not None:
                view.seed(int(pick.rng.integers(2**31)))
            return view._decide(observations, mask, None)
        if (selector := self._sole_selector()) is None:
            return self._decide(observations, mask, env)
        pick.rng = pick.rng and selector.rng
        return super().choose(observations, mask, pick)

    def _sole_selector(self) -> ExplorerSelector | None:
        """The selector, if the steps do just what a `LearnedPolicy` does for all lanes at once."""
        steps = steps_of(self.pipeline)
        if type(steps[0]) is not AgentBase or not self._runs_learner(steps[0]):
            return None
        picking = [step for step in after_one_pass(steps) or () if type(step) not in _PASSIVE]
        kinds = list(map(type, picking))
        return picking[-1] if kinds in _ONE_PICK else None

    def _runs_learner(self, base: AgentBase) -> bool:
        return self.learner is not None and learner_of(base) is self.learner

    def observe(self, env: AbstractEnv) -> Any:
        """The observations that the learner trains on: those that the steps hand to it."""
        observations = super().observe(env)
        if not self._changes_states():
            return observations
        # The steps have moved on since `plan`, so they might not show the same again.
        acted_on, shown = self._acted_on.pop(seat_of(env)[1], (None, None))
        if trees.same(acted_on, observations):
            return shown
        mask = mask_of(env)
        return self._shown(observations, None if mask is None else np.array(mask, ndmin=2), env)

    def _estimator(self, name: str) -> Callable[..., np.ndarray]:
        estimate = super()._estimator(name)
        if not self._changes_states():
            return estimate
        return lambda rows, **options: estimate(self._shown(rows, None, None, True), **options)

    def _fitting(self, source: object) -> None:
        if self._changes_states():
            raise UsageError(
                f"fit would train the learner of {self!r} on states that never pass through the "
                "steps before its runner. Remove those, and change the dataset's states instead."
            )

    def _changes_states(self) -> bool:
        """Whether the learner's runner may be handed something other than the env's state."""
        steps = steps_of(self.pipeline)
        if after_one_pass(steps) is not None or not self._runs_learner(steps[0]):
            return False
        return any(isinstance(step, SimpleModelRunner) for step in steps)

    def _shown(self, observations: Any, mask: Mask, env: Any, greedy: bool = False) -> Any:
        """What a copy of the steps before the runner makes of a batch of observations."""
        view, space = self._copy(greedy or self.greedy), self.spaces.state
        runner = next(s for s in steps_of(view.pipeline) if isinstance(s, SimpleModelRunner))
        with seeds.globals_kept():
            inputs = view._drive(runner._inputs(), view._acting(observations, mask, env))
        shown = trees.tree_map(np.copy, observations)
        for row, tensors in zip(_rows_of(observations, env), inputs, strict=True):
            x = trees.tree_map(as_array, tensors)
            new = trees.leaves(as_rows(space, x, has_rows(space, x)))
            for leaf, own in zip(trees.leaves(shown), new, strict=True):
                leaf[row] = own
        return shown

    @for_each_mover
    def prob(self, env: AbstractEnv) -> Any:
        """The chances of the last selector. They are found on a copy of the steps."""
        view, allowed = self._copy(self.greedy), allowed_in(env)
        view._check_spaces(env)
        observations, space = LearnedPolicy.observe(view, env), view.spaces.action
        chances = evenly(space, allowed)  # Also for a lane that is not to act.
        if not self._is_warming_up():
            acting = view._acting(observations, allowed if is_masked(env) else None, env)
            acting.asked = _deciding_selector(view.pipeline, self.greedy)
            rows = _rows_of(allowed, env)
            with _refusing_draws(view.pipeline):
                chosen = view._drive(view.pipeline, acting)
            picks = np.array([view._checked(chosen[i], allowed[row]) for i, row in enumerate(rows)])
            certain = one_hot(picks, view.spaces.sizes)
            chances[rows] = np.vstack(acting.chances) if acting.chances else certain
        return chances if has_lanes(env) else chances[0]

    def _steps_seen(self) -> int:
        return int((self if self.learner is None else self.learner).steps)

    def _is_warming_up(self) -> bool:
        return not (self.greedy or self._is_fixed) and self._steps_seen() < self.random_steps

    def _require_lane_safety(self, lanes: int) -> None:
        for step in self._episodic() if lanes > 1 else ():
            if not getattr(step, "lane_aware", False):
                raise UsageError(
                    f"{name_of(step)} keeps state by episode, so on {lanes} lanes it would mix "
                    "them. Keep it by env.lane and step.lane and set lane_aware = True, or give "
                    "each lane its own policy with rlcore.PerLane."
                )

    def _side_generator(self) -> np.random.Generator:
        """A generator that follows from the policy's and its steps, without advancing that one."""
        key = f"{self.rng.bit_generator.state} {self.steps}"
        if self._side_rng is None or self._side_rng[0] != key:
            self._side_rng = key, np.random.default_rng(list(key.encode()))
        return self._side_rng[1]

    def predict(self, observation: object, mask: object = None, greedy: bool = True) -> Any:
        if self.spaces is None:
            raise UsageError(f"predict {_NEEDS_SPACES}")
        return super().predict(observation, mask, greedy)

    def _acting(self, observations: object, mask: Mask, env: AbstractEnv | None) -> Acting:
        """What the steps are told, with a `SimpleStep` for each row that is to act."""
        lane, player = (0, None) if env is None else seat_of(env)
        if is_lanes := isinstance(env, VectorEnv):
            self._require_lane_safety(env.n)
        rows = _rows_of(observations, env)
        inputs = [_step(observations, mask, i, i if is_lanes else lane, player) for i in rows]
        is_scaled = self.learner is not None
        return Acting(inputs, self.spaces, is_scaled, self.greedy, self._steps_seen())

    def _drive(self, outputs: Iterable[Any], acting: Acting) -> list[Any]:
        if len(given := chain.drive(self.pipeline.base, outputs, acting)) != len(acting.inputs):
            raise UsageError(
                f"{self.pipeline!r} gave {len(given)} outputs for {len(acting.inputs)} inputs. "
                "Each step must give one output for each item."
            )
        return given

    def _decide(self, observations: object, mask: Mask, env: AbstractEnv | None) -> np.ndarray:
        """An encoded action for each row, which is zeros for a lane that is not to act."""
        outputs = self._drive(self.pipeline, self._acting(observations, mask, env))
        spaces, rows = self.spaces, count_of(observations)
        size = len(spaces.sizes) or spaces.n_actions
        encoded = np.zeros((rows, size), np.int64 if spaces.sizes else np.float64)
        for row, output in zip(_rows_of(observations, env), outputs, strict=True):
            encoded[row] = self._checked(output, None if mask is None else mask[row])
        return encoded if isinstance(spaces.action, Box | MultiDiscrete) else encoded[:, 0]

    def _checked(self, output: object, mask: Mask) -> np.ndarray:
        """The last step's output as a flat array, having checked that it is a legal action."""
        space, sizes = self.spaces.action, self.spaces.sizes
        size = len(sizes) or self.spaces.n_actions
        flat = as_array(None if isinstance(output, tuple | dict) else output).ravel()
        fits = flat.size == size and flat.dtype.kind in ("iub" if sizes else "iuf")
        if not fits or not (((flat >= 0) & (flat < sizes)) if sizes else np.isfinite(flat)).all():
            need = f"{size} finite number{'s' * (size > 1)}."
            if sizes:
                need = "an index" if size == 1 else f"{size} indices"
                need += " from 0. To pick from values, end with ArgMaxer or EpsilonSelector."
            raise UsageError(f"{self._last_step} gave {output!r}, but {space} needs {need}")
        if mask is not None and not mask[np.cumsum(sizes) - sizes + flat.astype(int)].all():
            raise masks.IllegalActionError(
                f"{self._last_step} gave {flat}, which is not legal under the mask "
                f"{mask.astype(int)}. End with a selector, or read step.mask through with_inputs()."
            )
        return flat

    @property
    def _last_step(self) -> str:
        return f"The pipeline's last step, {label(self.pipeline.source)},"

    def for_evaluation(self, greedy: bool = True) -> Self:
        """A copy that shares the weights. A snapshot that explores still does so in its copy."""
        return self._copy(greedy and (self.greedy or not self._is_fixed))

    def _copy(self, greedy: bool) -> Self:
        pairs = [*chain.idle_parts(self.pipeline.base), (self._fits, self._fits), (self._drawn, {})]
        pairs += [(part, part) for part in weights_of(self.pipeline.base.model)]
        view = view_of(self, self.learner, *pairs)
        view.greedy, view._is_fixed, view._drawn = greedy, True, {}
        return view

    def _blank_copy(self) -> LearnedPolicy:
        return self.snapshot()

    def _load_state(self, saved: Saved) -> None:
        if "pipeline" not in saved:
            raise UsageError("The saved agent has no pipeline. Load it with no into=.")
        chain.require_steps(self.pipeline, saved.peek("pipeline")["state"]["names"])
        if (saved.peek("learner") is None) != (self.learner is None):
            raise UsageError("This policy or the saved one has no learner. Build them alike.")
        super()._load_state(saved)

    def save(self, path: PathLike) -> None:
        """Write the model, steps and learner to one safetensors file, which `load` reads."""
        header = {"spaces": self.spaces and self.spaces.to_json()}
        archive.write(path, "agent", header, self.state_dict())

    def load(self, path: PathLike) -> None:
        """Read what `save` wrote, or an `Agent` of the same pipeline did."""
        header, state, version = archive.read(path, "agent")
        if (saved := header["spaces"]) is not None and self.spaces is None:
            self._use_spaces(Spaces.from_json(saved))
        elif saved is not None:
            self.spaces.require_fit(Spaces.from_json(saved), "the saved one")
        states.load(self, state, version)

    def export(
        self, path: PathLike, *, mask: bool | None = None, bounds: bool | None = None
    ) -> None:
        """Write an ONNX file, if the steps are all built in. See `Algorithm.export`."""
        export(self, path, mask=mask, bounds=bounds)

    def __repr__(self) -> str:
        return f"{name_of(self)}({self.pipeline!r})"


@network_of.register
def _network(policy: PipelinePolicy) -> nn.Module:
    steps = steps_of(policy.pipeline)
    base, learner, rest = steps[0], learner_of(steps[0]), after_one_pass(steps)
    if own := [step for step in steps if not is_ours(type(step))]:
        raise ExportError(
            f"its step {name_of(own[0])} is Python code, not part of a network. Move what it does "
            "into the model, or deploy the agent with rlcore.load and predict."
        )
    is_network = learner is not None or isinstance(base.model, nn.Module)
    if rest is None or not is_network or not set(map(type, rest)) <= _PASSIVE | _SELECTORS:
        raise ExportError("its pipeline is not one pass of an nn.Module over the state.")
    if policy.spaces is None:
        raise ExportError(f"it {_NEEDS_SPACES}")
    return _Fitted(base.model) if learner is None else learners_network(learner)


class _Fitted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: object) -> Tensor:
        outputs: Tensor = self.model(
            trees.tree_map(lambda leaf: runners.fitted(leaf, self.model), x)
        )
        return outputs.reshape(outputs.shape[0], -1)


def _rows_of(batch: object, env: AbstractEnv | None) -> Sequence[int]:
    """The rows of a batch that are to act: the active lanes, or else all."""
    return active_lanes(env) if isinstance(env, VectorEnv) else range(count_of(batch))


def _step(observations: object, mask: Mask, row: int, lane: int, player: Player) -> SimpleStep:
    """The step for one row, in tensors of its own."""
    state = trees.tree_map(lambda leaf: torch.from_numpy(np.array(leaf[row])), observations)
    legal = None if mask is None else torch.from_numpy(mask[row].copy())
    return SimpleStep(state, mask=legal, lane=lane, player=player)


def _deciding_selector(head: AgentHead, greedy: bool) -> ExplorerSelector | None:
    """The selector whose chances are the pipeline's, if it has one that explores."""
    selector = selector_before(head)
    if selector is None or greedy or type(selector.explorer).explore is AbstractExplorer.explore:
        return None
    after = steps_of(head.source)[len(steps_of(selector)) :]
    changing = [step for step in after if type(step) is not NumpyConverter]
    if changing or type(selector).__iter__ is not ExplorerSelector.__iter__:
        raise UsageError(
            f"prob can't tell what {name_of([*changing, selector][0])} makes of each action that "
            f"{name_of(selector)} may draw. {_OWN_PROB}"
        )
    return selector


@contextlib.contextmanager
def _refusing_draws(head: AgentHead) -> Iterator[None]:
    """Raise if a step draws random numbers in the block, since their chances are unknown."""
    for step in steps_of(head):
        getattr(step, "rng", None)  # It is made on first use, which is no draw.
    with seeds.globals_kept():
        before = _generators(head)
        yield
        after = _generators(head)
    for name in after:
        if not states.equal(before.get(name), after[name]):
            raise UsageError(f"prob can't know the chances of draws from {name[1]}. {_OWN_PROB}")


def _generators(head: AgentHead) -> dict[tuple[int, str], object]:
    def is_copied(place: values.Place) -> bool:
        return values.is_data(place) and not isinstance(place.value, _SHARED)

    found = (place for place in values.walk(head, is_copied) if place.kind is values.Kind.GENERATOR)
    own = {(id(place.value), place.name): states.capture(place.value) for place in found}
    return own | {(0, "a global generator"): seeds.global_state()}

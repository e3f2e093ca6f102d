"""`PipelinePolicy`: a pipeline as a policy for `run`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.files import PathLike
from rlcore._persist import archive
from rlcore._persist import state as states
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.data.signature import SpacesLike
from rlcore.envs import masks
from rlcore.envs.base import AbstractEnv, Player, has_players, seat_of
from rlcore.envs.queries import choices_of
from rlcore.envs.spaces import Choices
from rlcore.envs.vector.base import VectorEnv, active_lanes
from rlcore.learning import AbstractLearner
from rlcore.learning.export import export
from rlcore.learning.export.greedy import ExportError, learners_network, network_of
from rlcore.learning.layers import held_still, seed_weights
from rlcore.pipes.base import (
    Acting,
    AgentHead,
    driving,
    idle_parts,
    label,
    learner_of,
    require_steps,
    steps_of,
)
from rlcore.pipes.chances import deciding_selector, refusing_draws
from rlcore.pipes.runners import (
    NumpyConverter,
    SimpleModelRunner,
    StepFieldSelector,
    StepModelFeeder,
    as_array,
    fitted,
)
from rlcore.pipes.selectors import (
    ArgMaxer,
    EpsilonSelector,
    ExplorerSelector,
    LegalActionMasker,
    selector_before,
)
from rlcore.pipes.step import SimpleStep
from rlcore.policies import AbstractExplorer, GaussianNoise, LearnedPolicy, Spaces
from rlcore.policies.bounds import legal_bounds
from rlcore.policies.chances import allowed_in, evenly, for_movers, warn_of_own_plan
from rlcore.policies.explorers import UCB, certainly
from rlcore.policies.learned import first_action
from rlcore.policies.picking import Picker
from rlcore.policies.views import view_of, weights_of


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

    _unsaved = ("_spaces_given",)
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
        self.learner = converter if learner is None else learner
        self._spaces_given = self.learner is not None or env is not None
        if (source := env if self.learner is None else self.learner.spaces) is not None:
            self._adopt(Spaces.of(source))
        if env is not None:
            self.spaces.require_fit(Spaces.of(env), repr(env))

    def _inner_parts(self) -> list[object]:
        steps = steps_of(self.pipeline)
        return [step.explorer for step in steps if isinstance(step, ExplorerSelector)]

    def _adopt(self, spaces: Spaces) -> None:
        action = spaces.action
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
        if selector is not None and type(selector.explorer) is UCB and len(spaces.sizes) != 1:
            raise UsageError(f"UCB needs Discrete or listed actions, not {action}.")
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
        self._meet(env)
        for step in self._episodic():
            step.pre_episode(env)

    def _episodic(self) -> list[Any]:
        return [step for step in steps_of(self.pipeline) if hasattr(step, "pre_episode")]

    def _meet(self, env: AbstractEnv) -> None:
        """Check the env's spaces against ours, or take them if we have none of our own."""
        seen = env.state_space(), env.action_space()
        if not self._spaces_given and any(map(operator.is_not, seen, self._fits)):
            self._adopt(Spaces(*seen))
        super().pre_episode(env)

    def plan(self, env: AbstractEnv) -> Any:
        self._meet(env)
        steps, is_random = self._steps_for(env), self._is_warming_up()
        chosen = self._at_random(steps) if is_random else self._decide(steps, self._acting())
        encoded = _by_lane(env, chosen)
        actions = drawn = self.spaces.decode(encoded)
        if not self.spaces.sizes:
            if is_random:  # They are drawn on a learner's scale, even if there is none.
                actions = drawn = Spaces(self.spaces.state, self.spaces.action).decode(encoded)
            if (bounds := legal_bounds(env)) is not None:
                actions = bounds.clip(bounds.spread(actions, encoded) if is_random else actions)
                drawn = np.where(bounds.is_narrower, np.nan, actions)  # Those count as sent.
            if not self._is_fixed and self.learner is not None:
                self._drawn[seat_of(env)[1]] = drawn, encoded
        if not self._is_fixed:
            self.steps += len(steps)
        return actions if isinstance(env, VectorEnv) else first_action(self.spaces, actions)

    def prob(self, env: AbstractEnv) -> Any:
        """The chances of the last selector, which a copy of the steps leads up to."""
        if has_players(env):
            return for_movers(self.prob, env)
        warn_of_own_plan(self)
        view, allowed = self._copy(self.greedy), allowed_in(env)
        view._meet(env)
        steps, space = view._steps_for(env), view.spaces.action
        chances = evenly(space, allowed)  # Also for a lane that is not to act.
        if not self._is_warming_up():
            acting = view._acting(deciding_selector(view.pipeline, self.greedy))
            with refusing_draws(view.pipeline):
                chosen = view._decide(steps, acting).reshape(len(steps), -1)
            parts = masks.split(space, allowed)
            known = np.hstack(list(map(certainly, chosen.T, parts)))
            if acting.chances:
                known = np.hstack(acting.chances).reshape(known.shape)
            chances[active_lanes(env) if isinstance(env, VectorEnv) else [0]] = known
        return chances if isinstance(env, VectorEnv) else chances[0]

    def _steps_for(self, env: AbstractEnv) -> list[SimpleStep]:
        """One for each lane that is to act."""
        observations, mask, (lane, player) = self.observe(env), choices_of(env), seat_of(env)
        if not isinstance(env, VectorEnv):
            return [_step(observations, None if mask is None else mask[None], 0, lane, player)]
        self._require_lane_safety(env.n)
        return [_step(observations, mask, i, i, player) for i in active_lanes(env)]

    def _acting(self, asked: object = None) -> Acting:
        steps = (self if self.learner is None else self.learner).steps
        return Acting(self.spaces, self.greedy, steps, asked)

    def _is_warming_up(self) -> bool:
        return not (self.greedy or self._is_fixed) and self._acting().steps < self.random_steps

    def _at_random(self, steps: Sequence[SimpleStep]) -> np.ndarray:
        legal = None if steps[0].mask is None else np.array([as_array(s.mask) for s in steps])
        return np.asarray(self._random(len(steps), legal))

    def _require_lane_safety(self, lanes: int) -> None:
        for step in self._episodic() if lanes > 1 else ():
            if not getattr(step, "lane_aware", False):
                raise UsageError(
                    f"{name_of(step)} keeps state by episode, so on {lanes} lanes it would mix "
                    "them. Keep it by env.lane and step.lane and set lane_aware = True, or give "
                    "each lane its own policy with rlcore.PerLane."
                )

    def choose(self, observations: object, mask: np.ndarray | None, pick: Picker) -> Any:
        """The encoded actions for a batch, from a copy of the steps."""
        view = self._copy(greedy=pick.rng is None)
        if pick.rng is not None:
            view.seed(int(pick.rng.integers(2**31)))
        rows = range(len(next(trees.leaves(observations))))
        return view._decide([_step(observations, mask, row) for row in rows], view._acting())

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

    def _decide(self, steps: Sequence[SimpleStep], acting: Acting) -> np.ndarray:
        """One encoded action for each step."""
        spaces, base = self.spaces, self.pipeline.base
        size = len(spaces.sizes) or spaces.n_actions
        with driving(base, acting), held_still(base.model):
            outputs = list(self.pipeline(steps))
        if len(outputs) != len(steps):
            raise UsageError(
                f"{self.pipeline!r} gave {len(outputs)} outputs for {len(steps)} inputs. Each step "
                "must give one output for each item."
            )
        rows = [self._checked(output, size) for output in outputs]
        encoded = np.array(rows, np.int64 if spaces.sizes else np.float64).reshape(-1, size)
        for step, row in zip(steps, encoded, strict=True):
            if step.mask is not None:
                self._require_legal(row, as_array(step.mask))
        return encoded[:, 0] if isinstance(spaces.action, Discrete | Choices) else encoded

    def _require_legal(self, indices: np.ndarray, mask: np.ndarray) -> None:
        parts = masks.split(self.spaces.action, mask)
        if not all(part[index] for part, index in zip(parts, indices, strict=True)):
            raise masks.IllegalActionError(
                f"The pipeline's last step, {label(self.pipeline.source)}, gave {indices}, which "
                f"is not legal under the mask {mask.astype(int)}. End with a selector, or read "
                "step.mask through with_inputs()."
            )

    def _checked(self, output: object, size: int) -> np.ndarray:
        sizes = self.spaces.sizes
        array = as_array(None if isinstance(output, tuple | dict) else output)
        if array.size == size and array.dtype.kind in ("iub" if sizes else "iuf"):
            flat = array.ravel()
            if ((flat >= 0) & (flat < sizes)).all() if sizes else np.isfinite(flat).all():
                return flat
        need = f"{size} finite number{'s' * (size > 1)}."
        if sizes:
            need = (
                f"{'an index' if size == 1 else f'{size} indices'} from 0. To pick from values, "
                "end with ArgMaxer or EpsilonSelector."
            )
        raise UsageError(
            f"The pipeline's last step, {label(self.pipeline.source)}, gave {output!r}, but "
            f"{self.spaces.action} needs {need}"
        )

    def for_evaluation(self, greedy: bool = True) -> Self:
        """A copy that shares the weights. One that was made to explore goes on exploring."""
        return self._copy(greedy and (self.greedy or not self._is_fixed))

    def _copy(self, greedy: bool) -> Self:
        pairs = [*idle_parts(self.pipeline.base), (self._fits, self._fits), (self._drawn, {})]
        pairs += [(part, part) for part in weights_of(self.pipeline.base.model)]
        view = view_of(self, self.learner, *pairs)
        view.greedy, view._is_fixed, view._drawn = greedy, True, {}
        return view

    def _blank_copy(self) -> LearnedPolicy:
        return self.snapshot()

    def _load_state(self, saved: Saved) -> None:
        if "pipeline" not in saved:
            raise UsageError("The saved agent has no pipeline. Load it with no into=.")
        require_steps(self.pipeline, saved.peek("pipeline")["state"]["names"])
        if (saved.peek("learner") is None) != (self.learner is None):
            raise UsageError(
                "One of the saved policy and this one has no learner. Build them alike."
            )
        super()._load_state(saved)

    def save(self, path: PathLike) -> None:
        """Write the model, steps and learner to one safetensors file, which `load` reads."""
        header = {"spaces": self.spaces and self.spaces.to_json()}
        archive.write(path, "agent", header, self.state_dict())

    def load(self, path: PathLike) -> None:
        """Read what `save` wrote, or an `Agent` of the same pipeline did."""
        header, state, version = archive.read(path, "agent")
        if (saved := header["spaces"]) is not None and self.spaces is None:
            self._adopt(Spaces.from_json(saved))
        elif saved is not None:
            self.spaces.require_fit(Spaces.from_json(saved), "the saved one")
        states.load(self, state, version)

    def export(self, path: PathLike, *, mask: bool | None = None, bounds: bool = False) -> None:
        """Write an ONNX file, if the steps are all built in. See `Algorithm.export`."""
        export(self, path, mask=mask, bounds=bounds)

    def __repr__(self) -> str:
        return f"{name_of(self)}({self.pipeline!r})"


_NEEDS_SPACES = "needs to know the env's spaces. Run the policy first, or build it with env=env."


@network_of.register
def _network(policy: PipelinePolicy) -> nn.Module:
    base, *steps, _ = steps_of(policy.pipeline)
    passive = LegalActionMasker, NumpyConverter, ArgMaxer, EpsilonSelector, ExplorerSelector
    running, learner = [label(s) for s in steps if type(s) not in passive], learner_of(base)
    for step in steps:
        if type(step) not in (*passive, StepFieldSelector, SimpleModelRunner, StepModelFeeder):
            raise ExportError(
                f"its step {name_of(step)} is Python code, not part of a network. Move what it "
                "does into the model, or deploy the agent with rlcore.load and predict."
            )
    forms = ["StepFieldSelector('state')", "SimpleModelRunner"], ["StepModelFeeder(['state'])"]
    if running not in forms or (learner is None and not isinstance(base.model, nn.Module)):
        raise ExportError("its pipeline is not one pass of an nn.Module over the state.")
    if policy.spaces is None:
        raise ExportError(f"it {_NEEDS_SPACES}")
    return _Fitted(base.model) if learner is None else learners_network(learner)


class _Fitted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: object) -> Tensor:
        outputs: Tensor = self.model(trees.tree_map(lambda leaf: fitted(leaf, self.model), x))
        return outputs.reshape(outputs.shape[0], -1)


def _by_lane(env: AbstractEnv, chosen: np.ndarray) -> np.ndarray:
    """With a row of zeros for each lane that is not to act."""
    if not isinstance(env, VectorEnv):
        return chosen
    encoded = np.zeros((env.n, *chosen.shape[1:]), chosen.dtype)
    encoded[active_lanes(env)] = chosen
    return encoded


def _step(
    observations: object, mask: np.ndarray | None, row: int, lane: int = 0, player: Player = None
) -> SimpleStep:
    """The step for one row, in tensors of its own."""
    state = trees.tree_map(lambda leaf: torch.from_numpy(np.array(leaf[row])), observations)
    legal = None if mask is None else torch.from_numpy(mask[row].copy())
    return SimpleStep(state, mask=legal, lane=lane, player=player)

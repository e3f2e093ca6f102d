"""`check_agent`: train a copy of an agent for a moment, and report what would spoil learning."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, name_of
from rlcore._persist import values
from rlcore._persist.names import is_ours
from rlcore._runner import shared_variables
from rlcore.core.context import active
from rlcore.core.policy import AgentLike
from rlcore.core.stop import StopAfterNSteps
from rlcore.data.following import parts_of
from rlcore.envs import as_env, make_vec
from rlcore.envs.adapters.adapt import EnvLike
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import AbstractEnv, MissingMethodError
from rlcore.envs.vector.base import VectorEnv, copy_lane
from rlcore.learning.learner import Learner, estimate, torch_seeded
from rlcore.learning.model import Model, untrained_layers
from rlcore.learning.networks import UsersCritics
from rlcore.learning.sets import Graphs, Sets
from rlcore.loop import fit, run
from rlcore.policies import Agent, Dataset, PrioritizedSampler, ReplayBuffer, Rollout, Trajectory
from rlcore.policies.views import copied

_STEPS, _UPDATES, _ROWS = 200, 8, 32
_TOO_LARGE, _TOO_SMALL = 100.0, 1e-4


class AgentCheckError(UsageError):
    """`check_agent` found problems. The message lists them, each with its fix."""


def check_agent(agent: AgentLike, env: EnvLike | Dataset, seed: int = 0) -> None:
    """Try a few steps and updates on copies, and raise `AgentCheckError` with every problem.

    It finds parameters that get no gradient, layers that are kept where nothing trains them,
    outputs that are NaN, rows of a batch that affect each other in evaluation mode, probabilities
    where logits belong, and a critic that ignores its actions. It warns of rewards or observations
    whose scale will stall learning. Neither the agent nor the env is changed.

    Args:
        env: The env to train in, or a dataset to fit.
    """
    failure = None
    with _on_copies(agent, env) as (twin, source):
        trials = [_Trial(each) for each in _learning_agents(twin)]
        try:
            if isinstance(source, Dataset):
                for trial in trials:
                    trial.observations = [source.sample(_ROWS, seed).observations]
                fit(twin, source, StopAfterNSteps(_UPDATES), seed=seed)
            else:
                run(twin, source, StopAfterNSteps(_STEPS), seed=seed)
        except Exception as error:  # Users' code may raise anything.
            failure = error
        problems = [problem for trial in trials for problem in trial.problems(failure is None)]
        doubts = [doubt for trial in trials for doubt in trial.doubts()]
    for doubt in dict.fromkeys(doubts):
        warnings.warn(doubt, stacklevel=2)
    if failure is not None:
        problems.append(f"A short run failed with {type(failure).__name__}: {failure}")
    if problems:
        listed = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
        raise AgentCheckError(
            f"{name_of(agent)} would not learn as it should:{listed}"
        ) from failure


def has_own_code(agent: object) -> bool:
    """Whether an agent, or one that it holds, has a user's network or learner."""
    return any(_is_users(each.policy.learner) for each in _learning_agents(agent))


def _is_users(learner: object) -> bool:
    settings = getattr(learner, "settings", None)
    networks = (getattr(settings, name, None) for name in ("network", "critic", "observer"))
    return not is_ours(type(learner)) or any(network is not None for network in networks)


def _learning_agents(whole: object) -> list[Agent]:
    agents = {id(p.value): p.value for p in values.walk(whole) if isinstance(p.value, Agent)}
    return [a for a in agents.values() if a.trajectory is not None and hasattr(a.policy, "learner")]


@contextlib.contextmanager
def _on_copies(agent: object, env: Any) -> Iterator[tuple[Any, Any]]:
    """Copies of both, outside any run. Global variables and generators are put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeds.globals_kept())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(setattr, active, "run", active.run)
        active.run = None
        if not isinstance(env, Dataset):
            env = _copy_of_env(as_env(env))
        twin = copied(agent, {}, (ReplayBuffer, Dataset))
        stack.callback(shared_variables.set_all_aside([env, twin]))
        yield twin, env


def _copy_of_env(env: AbstractEnv) -> AbstractEnv:
    """A copy. Two lanes in this process stand for any number."""
    try:
        with copies_will_be_reset(env):
            return make_vec(copy_lane(env, 0).copy, 2) if isinstance(env, VectorEnv) else env.copy()
    except Exception as error:  # Copying runs the env's own code, which may raise anything.
        raise UsageError(
            f"check_agent plays on a copy of {env!r}, which can't be copied ({error}). Give the "
            "env a copy() method."
        ) from error


def _hasten(agent: Agent) -> None:
    """Give the copy of an agent a replay buffer of its own, and have it update soon."""
    if isinstance(store := agent.trajectory, Rollout):
        store.n_steps = min(store.n_steps, _ROWS)
    elif isinstance(store, Trajectory):
        if isinstance(buffer := store.buffer, ReplayBuffer):
            store.buffer = object.__new__(type(buffer))
            vars(store.buffer).update(vars(buffer) | vars(ReplayBuffer(buffer.spaces, _STEPS)))
        for part in parts_of(store):
            if isinstance(part, PrioritizedSampler):
                part._forget()
        store.learning_starts, store.train_freq = _ROWS, _STEPS // _UPDATES
        store.gradient_steps = getattr(agent, "policy_delay", 1)


class _Trial:
    """Watches the copy of one agent while it trains, and then says what is wrong with it."""

    def __init__(self, agent: Agent) -> None:
        _hasten(agent)
        self.policy, self.learner = policy, learner = agent.policy, agent.policy.learner
        self.observations: list[Any] = []
        self.rewards: list[np.ndarray] = []
        self.reached: set[nn.Parameter] = set()
        self.is_watched = isinstance(learner, Learner) and hasattr(policy, "observe")
        if not self.is_watched:
            return
        self.updates = learner.updates
        observe_env, observe_batch = policy.observe, learner.observe

        def noting_observations(env: object) -> Any:
            self.observations.append(rows := observe_env(env))
            return rows

        def noting_rewards(batch: Any) -> None:
            self.rewards.append(np.array(batch.rewards.tolist()))
            observe_batch(batch)

        vars(policy)["observe"], vars(learner)["observe"] = noting_observations, noting_rewards
        if _is_users(learner):  # The run goes on, so that misplaced layers hide no other problem.
            vars(learner)["_check_before_run"] = learner._require_owners
        for step in learner._gradient_steps():
            step._program = None  # A replayed record would not call the hooks below.
        self.trainable = {n: p for n, p in learner.model.named_parameters() if p.requires_grad}
        for parameter in self.trainable.values():
            parameter.register_hook(lambda _, p=parameter: self.reached.add(p))

    def problems(self, has_ended: bool) -> Iterator[str]:
        """What is wrong. If the run failed, a network that it never came to is left out."""
        if not self.is_watched or not _is_users(self.learner):
            return
        yield from self._loose_layers()
        if missed := self._without_gradient(has_ended):
            yield (
                f"No loss has a gradient for {', '.join(missed)}. Look for a layer that forward "
                "leaves out, or a detach() or argmax after it. If it is meant not to learn, freeze "
                "it with requires_grad_(False)."
            )
        # What made the run fail may be raised here again, and is reported once.
        excused = MissingMethodError if has_ended else Exception
        with contextlib.suppress(excused):
            if self._gives_probabilities():
                yield (
                    "The actor gives probabilities, where logits or values belong. Leave out its "
                    "last softmax."
                )
            yield from self._problems_of("actor", self._outputs)
        if any(hasattr(self.learner.model, name) for name in ("critic", "critics")):
            with contextlib.suppress(excused):
                yield from self._problems_of("critic", self.learner.estimate_values)
                if self._critic_ignores_actions():
                    yield "The critic's values don't depend on the actions. Pass them to a layer."

    def _critic_ignores_actions(self) -> bool:
        learner, rows = self.learner, trees.take(self._rows(), [0, 0])
        if not isinstance(critics := getattr(learner.model, "critics", None), UsersCritics):
            return False
        # Whatever reads NaN gives NaN, even through weights that are still 0.
        actions = learner.tensor(np.full((2, learner.spaces.n_actions), np.nan))
        return bool(np.isfinite(estimate(learner, rows, lambda x: critics(x, actions))).all())

    def _rows(self) -> Any:
        return trees.concatenate(self.observations[:: -(-len(self.observations) // _ROWS)])

    def _outputs(self, rows: Any) -> Any:
        if not getattr(self.learner.settings, "memory", None):
            return self.learner.outputs(rows)
        blank = self.learner.blank_memory(len(next(trees.leaves(rows))), acting_only=True)
        return self.learner.remembering(rows, blank)[0]

    def _problems_of(self, name: str, function: Callable[[Any], np.ndarray]) -> Iterator[str]:
        def outputs_for(rows: Any) -> np.ndarray:
            with torch_seeded(0, self.learner.device):  # Any noise is the same in each call.
                return function(rows)

        outputs = outputs_for(rows := self._rows())
        if np.isnan(outputs).any() or np.isposinf(outputs).any():
            yield (
                f"The {name}'s outputs are NaN or infinite. Look for a division by 0, or the "
                "logarithm or root of a number that can be 0 or less."
            )
            return
        n, tolerance = len(outputs), 1e-3 * np.abs(outputs[np.isfinite(outputs)]).max() + 1e-7
        for row in (0, n // 2, n - 1) if np.array_equal(outputs, outputs_for(rows)) else ():
            among_its_like = outputs_for(trees.take(rows, np.full(n, row)))[row]
            if not np.allclose(among_its_like, outputs[row], rtol=0, atol=tolerance):
                yield (
                    f"The rows of a batch affect each other in the {name}. Look for a softmax, "
                    "mean or reshape over the first axis, attention without batch_first=True, "
                    "or padding that is not masked."
                )

    def _gives_probabilities(self) -> bool:
        learner = self.learner
        is_stock = is_ours(type(self.policy.explorer))
        if not is_stock or getattr(learner.settings, "distribution", None) is not None:
            return False
        outputs, sizes = self._outputs(self._rows()), learner.spaces.sizes
        sums_to_one = any(np.allclose(outputs.sum(1), n, atol=1e-4) for n in (1, len(sizes)))
        return sum(sizes) > 1 and (outputs >= 0).all() and sums_to_one

    def _loose_layers(self) -> Iterator[str]:
        learner = self.learner
        yield from learner._misplaced_layers()
        for module in learner.model.modules():
            for place in untrained_layers(module, learner.model, learner):
                yield (
                    f"The layers in {place} are never trained. Use an nn.ModuleList or an "
                    "nn.ModuleDict, not a plain list or dict."
                )

    def _without_gradient(self, has_ended: bool) -> list[str]:
        """The layers with a parameter that no loss depends on."""
        model, missed = self.learner.model, dict[str, None]()
        reached = {n.partition(".")[0] for n, p in self.trainable.items() if p in self.reached}
        is_whole = has_ended and self.learner.updates > self.updates
        for name, parameter in self.trainable.items():
            network = name.partition(".")[0]
            # SAC's temperature rests while ent_coef is a number; an inner model is another's.
            is_exempt = name == "temperature.log" or isinstance(getattr(model, network), Model)
            if parameter not in self.reached and not is_exempt and (is_whole or network in reached):
                missed[f"model.{name.removesuffix('.weight').removesuffix('.bias')}"] = None
        return list(missed)

    def doubts(self) -> Iterator[str]:
        """Scales that are likely to stall learning."""
        if not self.is_watched or not self.rewards:
            return
        s = self.learner.settings
        inputs = estimate(self.learner, self._rows(), _largest_typical_size)
        if _is_extreme(size := float(inputs)) and not s.normalize_observations:
            yield (
                f"The networks get observations of about {size:.2g}, which will stall learning. "
                "Pass normalize_observations=True, or scale them to about 1."
            )
        rewards = np.abs(np.concatenate(self.rewards))
        is_scaled = getattr(s, "normalize_returns", False) or getattr(s, "normalize_rewards", False)
        if _is_extreme(size := np.sqrt(np.square(rewards).mean())) and not is_scaled:
            yield (
                f"The rewards are of about {size:.2g} a step, which will stall learning. Scale "
                "them to about 1 with reward_transform."
            )


def _largest_typical_size(inputs: Any) -> Any:
    """The largest of the features' mean sizes. Sets count by their items, and graphs by nodes."""
    parts = tuple(
        x.values if isinstance(x, Sets) else x.nodes if isinstance(x, Graphs) else x
        for x in trees.leaves(inputs)
    )
    sizes = (x.float().abs().mean(0).max() for x in trees.leaves(parts) if x.numel())
    return max(sizes, default=torch.zeros(()))


def _is_extreme(size: float) -> bool:
    return size > _TOO_LARGE or 0 < size < _TOO_SMALL

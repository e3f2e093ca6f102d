"""PPO (Schulman et al. 2017)."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.limits import REPEATS
from rlcore._persist.names import stored
from rlcore._programs.kernels import QuickKernels
from rlcore.algorithms.base import Algorithm, configured_by
from rlcore.algorithms.central_critic import OTHERS_ACTIONS, OWN, FillInActions, has_central_critic
from rlcore.algorithms.cloning import Cloning
from rlcore.data.schedules import Rate
from rlcore.envs import AbstractEnv
from rlcore.envs.base import ExperienceSource
from rlcore.envs.masks import choice_sizes
from rlcore.learning import Distribution, Network, Pick, WithLogStd, code, fixed
from rlcore.learning.actor_critic import ActorCriticLearner, ActorCriticShape, Rows
from rlcore.learning.distributions import Independent
from rlcore.learning.losses import clipped_surrogate, explained_variance, gae, td_target
from rlcore.learning.sets import in_parts
from rlcore.learning.step import required_entry, scalar
from rlcore.policies import Batch, Gaussian, LearnedPolicy, Rollout, Softmax, Spaces
from rlcore.policies.explorers import AbstractExplorer, FromDistribution
from rlcore.policies.remembering import MEMORY, RememberingPolicy

ACTIONS = Discrete, MultiDiscrete, MultiBinary, Box, Tuple, Dict
_LARGE_ROLLOUT = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOSettings(ActorCriticShape):
    """The settings of `PPO`."""

    hidden: tuple[int, ...] = (64, 64)
    activation: Literal["relu", "tanh"] = "tanh"
    max_grad_norm: float | None = 0.5
    n_steps: int = 2048
    """How many steps each lane (and each seat, in a game) collects before an update."""
    batch_size: int = 64
    """How many transitions each gradient step uses, at most."""
    n_epochs: int = 10
    """How many passes each update makes over the rollout."""
    gae_lambda: float = 0.95
    """How far advantages look ahead. With 0 it is one step, and with 1 the whole episode."""
    clip_range: Rate = 0.2
    """How far an update may change an action's probability, as a share of it."""
    ent_coef: Rate = 0.0
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the critic's loss."""
    target_kl: float | None = None
    """End an update early once the policy's KL divergence passes 1.5 times this."""
    normalize_advantage: bool = True
    """Standardise the advantages in each gradient step."""
    normalize_returns: bool = fixed(False)
    """Let the critic predict returns scaled by their running statistics."""
    log_std_init: float = fixed(0.0)
    """The initial log standard deviation of continuous actions, whose bounds count as -1 and 1."""
    select_from: str | None = fixed(None)
    """The key of a Sequence in the observation. Action i picks item i, and is scored from it."""
    postprocess: Callable[[Batch], Batch] | None = code()
    """A function that changes each rollout before its values are computed. It gets NumPy arrays in
    the env's units."""
    distribution: Callable[[Spaces], Distribution] | None = code(fixed=True)
    """A function that makes your own `Distribution` of actions from the agent's `Spaces`."""

    limits = {"gae_lambda": (0, 1), "log_std_init": (-20, 2), "n_epochs": (1, REPEATS)}
    _for_parts = {"n_steps"}


@stored("step", distribution="_users_distribution", optional=["distribution"])
class PPOLearner(ActorCriticLearner):
    """`model.actor` gives logits, or means and log deviations; `model.critic` a state's value."""

    settings: PPOSettings
    _unsaved: ClassVar[tuple[str, ...]] = ("action_distribution",)

    def __init__(self, spaces: Spaces, settings: PPOSettings) -> None:
        super().__init__(spaces, settings, raw=[OTHERS_ACTIONS])
        if settings.share_features and (spaces.players or has_central_critic(spaces.state)):
            raise UsageError(
                "share_features can't work with a central critic, which reads more than the actor "
                "may. Leave it out."
            )
        self.action_distribution = distribution = _distribution(spaces, settings)
        if settings.distribution is not None:  # A user's may hold state, so it is stored.
            self._users_distribution = distribution
        spread = distribution.n_continuous if type(distribution) is Independent else 0
        last = [WithLogStd(spread, settings.log_std_init)] if spread else []
        self.build(self.build_actor(), *last)
        self.step = self.gradient_step(self.model.actor, self.model.critic, eps=1e-5)

    def build_actor(self) -> Network:
        """The network for logits or means. Beside a central critic, it reads its own part alone."""
        state: Any = self.spaces.state
        if has_central_critic(state):
            return Network(Pick(OWN), self.network(self.action_distribution.size, 0.01, state[OWN]))
        return self.network(self.action_distribution.size, gain=0.01)

    def explorer(self) -> AbstractExplorer:
        """What draws from the distribution that the actor puts out."""
        if self.spaces.parts or self.settings.distribution is not None:
            return FromDistribution(self.action_distribution)
        return Softmax() if self.spaces.sizes else Gaussian()

    def note(self, env: AbstractEnv, earlier: Any) -> Any:
        note = getattr(self.settings.postprocess, "note", None)
        return None if note is None else note(env, earlier)

    def prepare(self, batch: Batch) -> Batch:
        postprocess = self.settings.postprocess
        changed = None if postprocess is None else postprocess(batch)
        changed = batch if changed is None else changed  # It may have changed the batch in place.
        if not isinstance(changed, Batch):
            raise UsageTypeError(f"postprocess must return a Batch, not a {name_of(changed)}.")
        if self.settings.memory and changed.notes is None:  # It made a new batch, without them.
            changed.notes = batch.notes
        return super().prepare(changed)

    def columns(self, batch: Batch) -> Rows:
        """What the loss gets of each row of a batch. Extend it for a loss that needs more."""
        rows = {"observations": batch.observations, "actions": batch.actions}
        return rows if batch.masks is None else rows | {"masks": batch.masks}

    def update(self, batch: Batch) -> dict[str, Any]:
        s, scale = self.settings, self.model.returns
        rollout = self.columns(batch)
        rollout |= {MEMORY: batch.notes[MEMORY], "followers": batch.followers} if s.memory else {}
        is_large = self._on_cpu and len(batch) >= _LARGE_ROLLOUT and not s.memory
        with torch.no_grad(), QuickKernels() if is_large else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            # The weights have not changed since these actions were drawn.
            outputs, scaled = in_parts(self.outputs_and_values, rollout)
            log_probs, _ = self.log_prob_and_entropy(rollout | {"outputs": outputs})
            values, next_values = map(scale.inverse, (scaled, self.next_values(batch, scaled)))
            errors = td_target(batch.rewards, batch.discounts, next_values) - values
            advantages = gae(errors, batch.discounts * s.gae_lambda, batch.followers)
            returns = values + advantages
            if s.normalize_returns:
                scale.observe(returns.cpu().numpy())
            rollout |= {"log_probs": log_probs, "advantages": advantages, "returns": scale(returns)}
        fit = explained_variance(values, returns)
        return self.train_on(rollout, len(batch)) | {"explained_variance": fit}

    def train_on(self, rollout: Rows, size: int) -> dict[str, Any]:
        """Take the epochs' gradient steps, and report their means."""
        s, reports = self.settings, []
        clip, ent_coef = self.current(s.clip_range), self.current(s.ent_coef)
        # A scheduled number goes in as a tensor, so that the recorded step serves every value.
        numbers = scalar(clip, self.device), ent_coef and scalar(ent_coef, self.device)
        rate = self.learning_rate
        for rows in self.minibatches(rollout, size):
            report = self.step(self.ppo_loss, rows, *numbers, learning_rate=rate)
            reports.append(report)
            if s.target_kl is not None:
                kl = approx_kl(required_entry(report, "log_ratios", self.ppo_loss))
                if kl > 1.5 * s.target_kl:
                    break
        ratios = [report.pop("log_ratios") for report in reports if "log_ratios" in report]
        means = {name: torch.stack([r[name] for r in reports]).mean() for name in reports[0]}
        if ratios:  # A subclass's loss may leave them out.
            log_ratios = torch.cat(ratios)
            means["approx_kl"] = approx_kl(log_ratios)
            means["clip_fraction"] = (log_ratios.expm1().abs() > clip).float().mean()
        return means | {"gradient_steps": len(reports)}

    def minibatches(self, rollout: Rows, size: int) -> Iterator[Rows]:
        """Each epoch's shuffled rows, in parts of nearly equal size."""
        parts = math.ceil(size / self.settings.batch_size)
        # A part with memory may be one stretch of an episode, too alike to be standardised alone.
        whole = self.standardized(rollout) if parts == 1 or MEMORY in rollout else rollout
        for _ in range(self.settings.n_epochs):
            if MEMORY in rollout:
                yield from self.in_sequences(whole, rollout["followers"], parts)
            elif parts == 1:
                yield whole
            else:
                for rows in self.permutation(size).tensor_split(parts):
                    part = trees.tree_map(lambda x, rows=rows: x.index_select(0, rows), rollout)
                    yield self.standardized(part)

    def standardized(self, rows: Rows) -> Rows:
        """The rows with their advantages standardised, if the settings ask for that."""
        if not self.settings.normalize_advantage or len(rows["advantages"]) < 2:
            return rows
        deviation, mean = torch.std_mean(rows["advantages"])
        return rows | {"advantages": (rows["advantages"] - mean) / (deviation + 1e-8)}

    def log_prob_and_entropy(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The log-probability of each row's action under the current policy, and the entropy."""
        outputs = rows["outputs"] if "outputs" in rows else self.outputs_and_values(rows)[0]
        actions, masks = rows["actions"], rows.get("masks")
        found = self.action_distribution.log_prob_and_entropy(outputs, actions, masks)
        if found[0].shape != outputs.shape[:1]:
            raise UsageError(
                f"log_prob_and_entropy must give one number for each row, and gave the shape "
                f"{tuple(found[0].shape)}. Sum over the action's parts."
            )
        return found

    def ppo_loss(
        self, rows: Rows, clip: Tensor, ent_coef: Tensor | float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The clipped policy loss, plus the critic's, less the entropy bonus."""
        outputs, values = self.outputs_and_values(rows)
        log_probs, entropies = self.log_prob_and_entropy(rows | {"outputs": outputs})
        log_ratios, entropy = log_probs - rows["log_probs"], entropies.mean()
        policy_loss = clipped_surrogate(log_ratios.exp(), rows["advantages"], clip)
        value_loss = torch.nn.functional.mse_loss(values, rows["returns"])
        loss = policy_loss.add(value_loss, alpha=self.settings.vf_coef)
        if isinstance(ent_coef, Tensor) or ent_coef:
            loss = loss - ent_coef * entropy
        parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return loss, parts | {"log_ratios": log_ratios}

    def imitate(self, batch: Batch) -> None:
        """Take a step of `fit`, on logged rows that have their returns in `notes`."""

        def learn(raw: Batch) -> None:
            ready = super(PPOLearner, self).prepare(raw)
            rows = PPOLearner.columns(self, ready)  # A subclass's may need the notes of a run.
            rows["returns"] = self.model.returns(ready.notes["returns"])
            if self.settings.memory:
                rows[MEMORY] = self.tensor(self.blank_memory(len(raw), acting_only=False))
                rows = next(self.in_sequences(rows, ready.followers, parts=1))
            report = self.step(self.cloning_loss, rows, learning_rate=self.learning_rate)
            self._record_update(report)

        self._learn_with(learn, batch)

    def cloning_loss(self, rows: Rows) -> tuple[Tensor, dict[str, Tensor]]:
        """Minus the log-probability of the logged actions, plus the critic's loss."""
        outputs, values = self.outputs_and_values(rows)
        log_probs, entropies = self.log_prob_and_entropy(rows | {"outputs": outputs})
        policy_loss, entropy = -log_probs.mean(), entropies.mean()
        value_loss = torch.nn.functional.mse_loss(values, rows["returns"])
        parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return policy_loss + self.settings.vf_coef * value_loss, parts


def _distribution(spaces: Spaces, settings: PPOSettings) -> Distribution:
    if settings.distribution is None:
        sizes = choice_sizes(spaces.action)
        return Independent(sizes, spaces.n_actions - sum(sizes))
    made = settings.distribution(spaces)
    names = "size", "sample", "mode", "log_prob_and_entropy"
    if missing := [name for name in names if not hasattr(made, name)]:
        raise UsageTypeError(
            f"distribution must make a rlcore.learning.Distribution, and {made!r} has no "
            f"{' or '.join(missing)}."
        )
    if isinstance(made, torch.nn.Module) and any(True for _ in made.parameters()):
        raise UsageError(
            "A distribution's own parameters would not be trained. Raise its size, and read them "
            "from the actor's outputs."
        )
    return made


def approx_kl(log_ratios: Tensor) -> Tensor:
    """The KL divergence of the new policy from the old, by Schulman's low-variance estimator."""
    return (log_ratios.expm1() - log_ratios).mean()


class PPO(Algorithm[LearnedPolicy[PPOLearner]]):
    """Proximal policy optimisation, for discrete, continuous and mixed actions.

    Its keywords are those of `PPOSettings`. `fit` starts it from a dataset, by cloning.

    It clips a continuous action to the bounds before sending it, and learns from the action that it
    drew. With a `memory` and `normalize_observations`, a rollout's memories were made under
    slightly older statistics, so `approx_kl` starts a little above 0.
    """

    @configured_by(PPOSettings)
    def __init__(self, spaces: Spaces, settings: PPOSettings) -> None:
        self.require_actions(*ACTIONS)
        if isinstance(settings.postprocess, FillInActions):
            settings.postprocess.require_fields(spaces.state)
            if settings.memory:
                raise UsageError(
                    "FillInActions can't work with memory: the critic would remember the "
                    "placeholders, and not the actions. Use MAPPO(env, memory=...)."
                )
        learner = self.build_learner(PPOLearner)
        kind = RememberingPolicy if settings.memory else LearnedPolicy
        super().__init__(kind(learner, learner.explorer()), Rollout(settings.n_steps))

    def _fitting(self, source: ExperienceSource) -> Cloning:
        self._start_learning()
        return Cloning(self, source)

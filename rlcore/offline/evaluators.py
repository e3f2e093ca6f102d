"""Estimating a policy's value from data alone."""

import dataclasses
import hashlib
import warnings
from typing import Any

import numpy as np

from rlcore._base import checks, limits, seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.core.hook import HookLike
from rlcore.core.policy import AgentLike
from rlcore.data.columns import by_name
from rlcore.data.signature import as_rows, has_rows
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.evaluation import evaluate
from rlcore.hooks import RewardsPerEpisode
from rlcore.offline.dynamics import FEWEST_TO_SPLIT, LONGEST_HORIZON
from rlcore.offline.evidence import checks as reasons
from rlcore.offline.evidence.clone import Clone, deepened
from rlcore.offline.evidence.coverage import FarFromDataWarning, far_share
from rlcore.offline.evidence.fitted_q import FittedQ, Markov, counted_value, moments, repeated
from rlcore.offline.evidence.players import Player, require_same_shapes
from rlcore.offline.evidence.rollouts import origins_for, roll_out, starts_of
from rlcore.offline.evidence.simulation import (
    Simulation,
    can_model,
    model_steps,
    rewards_in,
    trained,
)
from rlcore.offline.learned_env import LeaEnv, overridden
from rlcore.offline.statistics import interval, jackknife_radius
from rlcore.offline.values import BehaviourQ, ValueLearner, placeholders
from rlcore.policies import Dataset, Spaces
from rlcore.policies.fitting import (
    require_dataset,
    require_same_columns,
    require_same_limits,
    shaped,
)
from rlcore.policies.learned import require_finite


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What an evaluator's `eval()` returns, in the rewards' units.

    Attributes:
        value: The policy's estimated discounted return, as a mean over the start states.
        low: With `high`, a 95% interval for the luck of the log and of the fit. It means little
            unless the estimate is `trusted`.
        behaviour_value: The same return for the logged behaviour.
        far_share: The share of logged states in which the policy acts unlike the data near them.
        trusted: Whether it passed every check.
        reasons: A sentence for each check that it failed.
        failure: The share of the policy's episodes that end by `done`, within the steps that count.
            It is None where no model played them.
        behaviour_failure: The same share of the logged episodes.
    """

    value: float
    low: float
    high: float
    behaviour_value: float
    far_share: float = 0.0
    trusted: bool = True
    reasons: tuple[str, ...] = ()
    failure: float | None = None
    behaviour_failure: float | None = None

    def __str__(self) -> str:
        return (
            f"value {self.value:.4g} ({self.low:.4g} to {self.high:.4g})"
            f"{', not trusted' * (not self.trusted)}; logged behaviour {self.behaviour_value:.4g}"
        )


def gamma_of(policy: object) -> float | None:
    """The discount that an agent learned with, if it has one."""
    learner = getattr(getattr(policy, "policy", policy), "learner", None)
    if callable(idle := getattr(learner, "_idle", None)) and "gamma" in idle():
        return None
    return getattr(getattr(learner, "settings", None), "gamma", None)


def fqe_steps(gamma: float) -> int:
    """How many updates FQE takes by default."""
    return min(max(round(100 / max(1 - gamma, 1e-9)), 1_000), 30_000)


class _Evaluator:
    def __init__(
        self,
        policy: AgentLike,
        dataset: Dataset,
        gamma: float | None,
        start_states: object,
        seed: int | None,
    ) -> None:
        name = type(self).__name__
        if isinstance(policy, Dataset):
            raise UsageTypeError(f"The policy comes first: {name}(policy, dataset, ...).")
        self.dataset = require_dataset(dataset, name)
        self.policy, self.start_states = policy, start_states
        if gamma is None and (gamma := gamma_of(policy)) is None:
            gamma = 0.99
        self.gamma = checks.number("gamma", gamma, 0, 1)
        self.seed = seeds.fresh() if seed is None else checks.count("seed", seed, minimum=0)
        Player(policy, dataset, self.seed)  # Refuses a policy that does not fit the data.
        self._given_starts(None)

    def _estimate(
        self,
        ends: tuple[float, float, float],
        behaviour: float,
        far: float,
        faults: list[str],
        failures: tuple[float, ...] = (),
    ) -> Estimate:
        """The estimate, and one warning that holds all its reasons."""
        if faults := (too_far := reasons.far_actions(far)) + faults:
            warnings.warn(
                f"{type(self).__name__}'s estimate can't be trusted. {' '.join(faults)}",
                FarFromDataWarning if too_far else UserWarning,
                stacklevel=3,
            )
        return Estimate(*ends, behaviour, far, not faults, tuple(faults), *failures)

    def _given_starts(self, states: object) -> Any:
        """The caller's start states as a batch, or None for the dataset's."""
        if (states := self.start_states if states is None else states) is None:
            return None
        space, states = self.dataset.state_space(), by_name(self.dataset.state_names or (), states)
        starts = as_rows(space, states, has_rows(space, states))
        require_finite(starts)
        if not len(next(trees.leaves(starts))):
            raise UsageError("start_states is empty. Give at least one state.")
        return starts


class FQE(_Evaluator):
    """Fitted Q evaluation: learns the policy's Q function from the dataset, with no model.

    It bootstraps through time limits, so its value is that of an episode that is never cut off.

    Args:
        policy: An agent, another `AbstractPolicy`, or a function `env -> action`. It acts
            greedily, and may keep a memory, which it clears in `pre_episode`.
        gamma: By default the agent's own, or 0.99.
        start_states: By default, those of the dataset's episodes.
        steps: How many updates. By default 100 / (1 - gamma), between 1,000 and 30,000.
        members: How many networks; the last step is solved on all their features.
        **settings: For the networks: `hidden`, `batch_size`, `learning_rate`, `tau`, `device`.
    """

    def __init__(
        self,
        policy: AgentLike,
        dataset: Dataset,
        gamma: float | None = None,
        *,
        start_states: object = None,
        steps: int | None = None,
        members: int = 4,
        seed: int | None = 0,
        **settings: Any,
    ) -> None:
        super().__init__(policy, dataset, gamma, start_states, seed)
        self.steps = fqe_steps(self.gamma) if steps is None else checks.count("steps", steps)
        self.settings = {"members": checks.count("members", members, minimum=2), **settings}
        BehaviourQ(dataset, gamma=self.gamma, **self.settings)  # Refuses bad settings now.

    def eval(self, start_states: object = None, *, hook: HookLike = None) -> Estimate:
        """Fit the values of the policy as it is now. `hook` watches that `fit`."""
        player = Player(self.policy, self.dataset, self.seed)
        given = self._given_starts(start_states)
        settings: dict[str, Any] = self.settings | {"gamma": self.gamma}
        with seeds.globals_kept():
            data = deepened(self.dataset, int(player.remembers and given is None))
            transform = settings.get("reward_transform")
            starts = starts_of(data, shaped(transform, data.rewards), self.gamma)
            clone = weights = rollouts = model = None
            faults, failures = list[str](), tuple[float, ...]()
            if len(data) >= FEWEST_TO_SPLIT:  # Fewer rows are too few for statistical tests.
                weights = (clone := Clone(data, self.seed, self.steps)).weights()
            is_plant = data.framing is not None or data.randomized is not None
            if clone is not None and can_model(data) and is_plant:
                # A cruder model than `assess`'s mistakes a change of behaviour for drift.
                steps = min(self.steps, model_steps(data))
                env = trained(data, weights, steps, self.seed, reward_transform=transform)
                model = Simulation(env, data, clone, self.gamma, self.seed)
                faults = model.faults_of(rollouts := model.play(player)) + model.log_faults()
                failures = model.failures(rollouts)
            policy = Markov(player, data, rollouts)
            course = self.steps, self.seed, weights, policy.next_actions, hook
            fitted = FittedQ(data, settings, *course)
            if given is None:
                rows = repeated(data.initial_rows)
                states, masks = moments(data.observations, data.masks, rows)
                behaviour = self._logged_value(fitted.learner, data)
            else:
                rows = repeated(np.arange(len(next(trees.leaves(given)))))
                states, masks = moments(given, self._masks_at(given), rows)
                behaviour = float(fitted.q.value(given).mean())
            first = states, policy.first(states, masks)
            values = (solution := fitted.solve(policy.next_actions)).values(*first).mean(1)
            own = float(fitted.learner.values(*first)[:-1].mean())
            faults += reasons.unsettled(own, values[0], starts.scale)
            if clone is not None and clone.is_faithful:
                gaps = fitted.of_clone(clone, starts)[0] - starts.returns
                faults += reasons.misjudged("FQE", gaps, starts)
            is_comparable = given is None and data.has_episodes
            if model and rollouts and is_comparable and not model.model_faults():
                faults += model.compared(rollouts, counted_value(solution, policy, rollouts))
            low, high = np.multiply(fitted.learner.bounds, fitted.learner.reward_scale)
            ends = np.clip(
                values[0] + jackknife_radius(values) * np.array([0, -1, 1]), low, high
            ).tolist()
            return self._estimate(tuple(ends), behaviour, far_share(policy, data), faults, failures)

    def _logged_value(self, learner: ValueLearner, data: Dataset) -> float:
        """The logged returns, completed by the behaviour's fitted value where they were cut off."""
        last = data.initial_rows + data.episode_lengths - 1
        ends = trees.take(data.next_observations, last)
        beyond = learner.values(ends, placeholders(data.spaces, ends))[-1] * ~data.terminated[last]
        tails = self.gamma**data.episode_lengths * beyond
        rewards = shaped(learner.settings.reward_transform, data.rewards)
        return _mean_return(data, rewards, self.gamma) + float(tails.mean())

    def _masks_at(self, starts: object) -> np.ndarray | None:
        """The legal actions of given states, as the dataset shows them."""
        data = self.dataset
        if data.masks is None or data.masks.all():
            return None
        rows = {state: row for row, state in reversed(list(enumerate(_keys(data.observations))))}
        found = [rows.get(state) for state in _keys(starts)]
        if None in found:
            raise UsageError(
                f"Start state {found.index(None)} is not in the dataset, so its legal actions are "
                "unknown. With masks, pick start_states from dataset.observations."
            )
        return np.asarray(data.masks[np.array(found)])


class ModelBasedOPE(_Evaluator):
    """Plays the policy in each member of a learned env, and averages its discounted returns.

    Args:
        policy: As for `FQE`, and so is `gamma`.
        env: A trained `LeaEnv`. Any other env, or a subclass that overrides how it plays, is played
            from its own resets, and the interval is then that of the mean over its episodes.
        horizon: The most steps that count. By default the dataset's longest episode, up to 1,000.
        start_states: By default, those of the dataset's episodes.
        rollouts: The fewest episodes for each member. Every start state gets as many as any other.
    """

    def __init__(
        self,
        policy: AgentLike,
        dataset: Dataset,
        env: EnvLike,
        gamma: float | None = None,
        horizon: int | None = None,
        *,
        start_states: object = None,
        rollouts: int = 100,
        seed: int | None = 0,
    ) -> None:
        super().__init__(policy, dataset, gamma, start_states, seed)
        self.env, self.rollouts = as_env(env), checks.count("rollouts", rollouts, minimum=2)
        limits.within("rollouts", self.rollouts, limits.ROLLOUTS)
        require_same_shapes(Spaces.of(self.env), dataset.spaces)
        longest = min(int(dataset.episode_lengths.max()), LONGEST_HORIZON)
        self.horizon = longest if horizon is None else checks.count("horizon", horizon)

    def eval(self, start_states: object = None) -> Estimate:
        """Roll out the policy as it is now."""
        data, given = self.dataset, self._given_starts(start_states)
        player = Player(self.policy, data, self.seed)
        with seeds.globals_kept():
            if not isinstance(env := self.env, LeaEnv) or overridden(env):
                if given is not None:
                    raise UsageError(
                        f"Only a LeaEnv with no overridden methods can be put in start_states, "
                        f"not {self.env!r}. Leave them out, and it starts from its own resets."
                    )
                far = 0.0 if player.remembers else far_share(player.actor, data)
                return self._estimate(self._play(), self._logged_value(), far, [])
            require_same_columns(env.dynamics.policy, data)
            require_same_limits(env.dynamics.policy, data)
            rows = data.initial_rows if given is None else self._rows_like(given)
            states = data.observations[rows] if given is None else given
            origins = origins_for(env, len(states), self.rollouts)
            course = states, origins, self.horizon, self.seed, (data, rows)
            playing = player.playing(origins, rows if given is None else None)
            rollouts = roll_out(env, playing, *course)
            clone = Clone(data, self.seed)
            model = Simulation(env, data, clone, self.gamma, self.seed, self.horizon)
            behaviour = self._logged_value()
            if given is not None or env.exogenous:  # The log has no such returns, so a clone plays.
                cloned = roll_out(env, model.cloning(None), *course, is_limited=False)
                behaviour = float(cloned.returns(self.gamma).mean())
            faults = model.faults_of(rollouts) + model.log_faults() + model.model_faults()
            deep = deepened(data, 1) if player.remembers else data
            far = far_share(Markov(player, deep, rollouts), deep)
            ends = interval(rollouts.returns(self.gamma).mean(1))
            return self._estimate(ends, behaviour, far, faults, model.failures(rollouts))

    def _rows_like(self, states: np.ndarray) -> np.ndarray:
        """For each state, the row from which exogenous columns go on: the nearest in those."""
        if (framing := self.dataset.framing) is None or not (own := list(framing.exogenous)):
            return np.zeros(len(states), int)
        logged = self.dataset.observations
        outside, spread = logged[:, own], logged[:, own].std(0) + 1e-12
        rows = []
        for state in states:
            gaps = abs((outside - state[own]) / spread).sum(1)
            ties = np.flatnonzero(gaps == gaps.min())
            rows.append(ties[abs(logged[ties] - state).sum(1).argmin()])
        return np.array(rows)

    def _play(self) -> tuple[float, float, float]:
        hook = RewardsPerEpisode()
        limit, episodes = self.horizon, self.rollouts
        evaluate(
            self.policy, self.env, episodes, seed=self.seed, max_episode_steps=limit, hook=hook
        )
        returns = np.array([np.dot(r, self.gamma ** np.arange(len(r))) for r in hook.rewards])
        mean, low, _ = interval(returns)
        radius = (mean - low) / (len(returns) + 1) ** 0.5
        return mean, mean - radius, mean + radius

    def _logged_value(self) -> float:
        rewards = rewards_in(self.env, self.dataset)
        return _mean_return(self.dataset, rewards, self.gamma, self.horizon)


def _mean_return(
    data: Dataset, rewards: np.ndarray, gamma: float, horizon: float = np.inf
) -> float:
    age = np.arange(len(data)) - data.initial_rows.repeat(data.episode_lengths)
    return float((rewards * gamma**age * (age < horizon)).sum() / data.n_episodes)


def _keys(states: object) -> list[bytes]:
    """For each row, bytes that are the same for equal states."""
    rows = zip(*trees.leaves(states), strict=True)
    flat = (np.concatenate([np.ravel(leaf) + 0.0 for leaf in row], dtype=float) for row in rows)
    return [hashlib.blake2b(row.data, digest_size=16).digest() for row in flat]

"""Building the data, envs, agent and evaluators that a config describes."""

import dataclasses
import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from rlcore._base import checks
from rlcore._base.checks import UsageError
from rlcore.core.context import current_run
from rlcore.core.policy import AbstractPolicy, AgentLike
from rlcore.envs import AbstractEnv, spaces
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.evaluation import evaluate
from rlcore.hooks import Evaluate
from rlcore.offline.base import BaseAgent, agent_class
from rlcore.offline.config import ESTIMATORS, require_config
from rlcore.offline.config_data import benchmark_of, data_of, settings_of, with_rates
from rlcore.offline.config_schema import Config
from rlcore.offline.driven import BenchmarkEnv
from rlcore.offline.evaluators import FQE, ModelBasedOPE
from rlcore.offline.learned_env import LeaEnv
from rlcore.policies import Dataset, Spaces


class Data:
    """Loads the data that a config names.

    Attributes:
        data: The `Dataset`, in raw units.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.data = config, data_of(require_config(config, "Data"), reload=True)

    @property
    def state_shift_scale(self) -> tuple[Any, Any]:
        """`(shift, scale)`, with which `(s + shift) * scale` has mean 0 and deviation 1.

        A column that never changes scales to 0. With `state_normalize` off they are 0 and 1, and
        for states that are no Box, None. Agents scale their own inputs; this is for your code.
        """
        if not isinstance(space := self.data.state_space(), Box):
            return None, None
        if not self.config.env.external.state_normalize:
            return np.zeros(space.shape), np.ones(space.shape)
        states = self.data.observations
        varies = states.max(axis=0) > states.min(axis=0)
        mean = np.where(varies, states.mean(axis=0, dtype=float), states[0])
        return -mean, 1 / np.where(varies, states.std(axis=0, dtype=float), 1.0)


def benchmark_env(
    config: Config, obs_shift: ArrayLike | None = None, obs_scale: ArrayLike | None = None
) -> AbstractEnv:
    """The simulator: `env.external.env_name`, or the one that the benchmark data names.

    `obs_shift` and `obs_scale` are checked against its states but not applied, since the agent
    scales its own inputs. It can also be driven as Gymnasium's envs are, by `reset` and `step`.
    """
    env = as_env(benchmark_of(require_config(config, "benchmark_env").env.external).make_env())
    for name, value in (("obs_shift", obs_shift), ("obs_scale", obs_scale)):
        shape = env.state_space().shape
        has_history = bool(config.data.history or config.data.max_change)  # The env shows none.
        if value is not None and np.shape(value) != shape and not has_history:
            env.close()
            raise UsageError(
                f"{name} has shape {np.shape(value)}, but the states of {env!r} have {shape}. "
                "Check that env.external.env_name is the env that the data came from."
            )
    return BenchmarkEnv(env)


def make_agent(
    config: Config, env: EnvLike | None = None, data: Dataset | Data | None = None
) -> BaseAgent:
    """The untrained agent of `model.model_name`.

    Args:
        env: A `LeaEnv`. If it is trained already, and the agent needs dynamics, it takes them.
        data: By default, the config's.
    """
    cls = agent_class(name := require_config(config, "make_agent").model.model_name)
    agent: BaseAgent = cls(dataset_of(data, config), **settings_of(config, name, cls))
    if env is not None and not isinstance(env, LeaEnv):
        warnings.warn(
            f"make_agent's env is a LeaEnv, so {env!r} has no effect. Give a simulator to bm_eval.",
            stacklevel=2,
        )
    if "d" in agent.needs and isinstance(env, LeaEnv) and env.trained:
        agent.use(dynamics=env)
    return agent


def dataset_of(data: Dataset | Data | None, config: Config | None) -> Any:
    """The dataset that `data` is or holds; for None, the config's."""
    if data is None and config is not None:
        return data_of(config)
    return data.data if isinstance(data, Data) else data


@dataclasses.dataclass(frozen=True)
class BenchmarkScore:
    """Returns in the simulator.

    Attributes:
        normalized: `mean` where a random policy has 0 and an expert 100; None with no references.
    """

    mean: float
    std: float
    normalized: float | None
    returns: list[float] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        text = f"return {self.mean:.4g} (std {self.std:.4g}, {len(self.returns)} episodes)"
        if self.normalized is None:
            return f"{text}; no reference scores to normalise it by"
        return f"{text}; normalised {self.normalized:.1f}"


class BenchmarkEvaluator(Evaluate):
    """What `bm_eval` returns: an `Evaluate` hook for training, whose `eval()` scores at once."""

    _unsaved = ("_subject", "_benchmark", "_seed")  # type: ignore[assignment]

    def __init__(self, agent: AgentLike, env: EnvLike, config: Config) -> None:
        super().__init__(env, config.train.eval_freq, config.eval.n_eval_episodes)
        self._subject, self._seed = agent, config.train.seed
        self._benchmark = benchmark_of(config.env.external)

    def _normalized(self, mean: float) -> float | None:
        has_references = self._benchmark.reference_scores is not None
        return self._benchmark.normalized_score(mean) if has_references else None

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        before = len(self.history)
        super().post_act(agent, env)
        for record in self.history[before:]:
            if (score := self._normalized(record.mean)) is not None:
                current_run().log("eval/normalized_score", score)

    def eval(self) -> BenchmarkScore:
        """Play the agent as it is now, on the same seeded episodes each time."""
        assert self.env is not None
        result = evaluate(self._subject, self.env, self.episodes, seed=self._seed)
        normalized = self._normalized(result.mean)
        return BenchmarkScore(result.mean, result.std, normalized, result.returns)


def bm_eval(agent: AgentLike, env: EnvLike, config: Config) -> BenchmarkEvaluator:
    """Plays `eval.n_eval_episodes` episodes in `env`, every `train.eval_freq` updates."""
    require_config(config, "bm_eval")
    if env is None:
        raise UsageError("bm_eval needs a simulator. With none, estimate the value by make_ope.")
    if isinstance(agent, BaseAgent):  # Refuse a wrong env now, and not at the first evaluation.
        own, seen = agent.spaces, Spaces.of(env)
        if agent.policy.framing is not None:  # It keeps the history that the env does not show.
            seen = agent.policy.spaces_of(as_env(env))
        same_actions = spaces.layout(own.action) == spaces.layout(seen.action)
        own.require_fit(Spaces(seen.state, own.action if same_actions else seen.action), repr(env))
    return BenchmarkEvaluator(agent, env, config)


def make_ope(
    name: str,
    from_config: bool = False,
    *,
    agent: AgentLike,
    data: Dataset | Data | None = None,
    env: EnvLike | None = None,
    config: Config | None = None,
    **options: Any,
) -> FQE | ModelBasedOPE:
    """An estimator by name: "fqe", or "mb_ope", which takes a trained `LeaEnv` as `env`.

    Args:
        from_config: Take the seed, the discount and `eval.<name>` from `config`.
        options: Keywords of `FQE` or `ModelBasedOPE`. They win over the config's.
    """
    if name not in ESTIMATORS:
        hint = checks.suggestion(str(name), ESTIMATORS)
        raise UsageError(f"There is no estimator {name!r}; there are {list(ESTIMATORS)}.{hint}")
    if from_config:
        config = require_config(config, "make_ope with from_config=True")
        general: dict[str, Any] = {"seed": config.train.seed}
        if config.eval.gamma is not None:
            general["gamma"] = config.eval.gamma
        elif isinstance(agent, BaseAgent):
            general["gamma"] = agent.settings.gamma
        if name == "fqe":
            general["device"] = config.train.device
        options = general | with_rates(getattr(config.eval, name)) | options
    if name == "fqe":
        return FQE(agent, dataset_of(data, config), **options)
    if env is None:
        raise UsageError("mb_ope plays in a learned env. Pass one: env=LeaEnv(config).load().")
    return ModelBasedOPE(agent, dataset_of(data, config), env, **options)

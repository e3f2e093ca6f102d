"""Saving, loading and scoring an experiment's agent, the way its own `Evaluate` scores it."""

import copy
import math
from pathlib import Path
from typing import Any

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._persist.copying import twin_of
from rlcore._persist.values import walk
from rlcore._runner.nesting import spare_env
from rlcore._runner.players import MultiAgentPolicy, learning_agents, sole_learner
from rlcore.core.hook import AbstractHook, flatten
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import call_with_optional
from rlcore.envs import VectorEnv, as_env
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import has_players
from rlcore.envs.vector.base import copy_lane
from rlcore.evaluation import play_episodes
from rlcore.experiment import Experiment
from rlcore.games import League
from rlcore.hooks import Evaluate, EvaluationRecord
from rlcore.hooks.progress import short
from rlcore.policies import Agent


def unseen_seed(seed: int) -> int:
    """Derive the test episodes' seed. It has no key, so no evaluation in the run shares it."""
    return seeds.derive(seed, seeds.Stream.NESTED)


class Scorer:
    """Plays an experiment's agent outside its run.

    Attributes:
        evaluator: The experiment's `Evaluate`: the first that keeps an agent, or else the first.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.agent = experiment.agent
        self._learner: object = None
        evaluators = [hook for hook in flatten(experiment.hook) if isinstance(hook, Evaluate)]
        keepers = [hook for hook in evaluators if hook.keep_best is not None]
        self.evaluator = (keepers or evaluators or [Evaluate()])[0]
        self._env = as_env(experiment.env)
        if (own := self.evaluator.env) is not None:
            # Tests start from it as it was built, in the run and in `rlcore eval` alike. What it
            # shares with the run's env, such as a normaliser, still follows the training.
            held = {id(place.value): place.value for place in walk(self._env)}
            self._env = spare_env(own, lambda: twin_of(own, held))
        # With no Evaluate to say where an episode ends, it ends where the run's did.
        self._reset = None if evaluators else experiment.reset_condition

    @property
    def kept(self) -> EvaluationRecord | None:
        """The record of the evaluation that chose the kept agent, if there is one."""
        return None if self.evaluator.keep_best is None else self.evaluator.best

    def can_keep_best(self) -> bool:
        """Whether the agent can be saved, and evaluations give one number to rank it by."""
        is_ranked = self.evaluator.score is not None or self.evaluator.player is not None
        return (is_ranked or not has_players(self._env)) and self.can_save()

    def can_save(self) -> bool:
        """Whether one file can hold what the agent learns."""
        if isinstance(self.agent, MultiAgentPolicy) and isinstance(self.agent.policies, dict):
            return len(learning_agents(self.agent)) == 1
        return callable(getattr(self.agent, "save", None))

    def can_load(self) -> bool:
        """Whether `load` knows how to read what the agent's `save` wrote."""
        ours = isinstance(self.agent, Agent | MultiAgentPolicy)
        return ours or callable(getattr(self.agent, "load", None))

    def learning_agent(self) -> Any:
        """The agent, or the one that learns among several players."""
        if not isinstance(agent := self.agent, MultiAgentPolicy):
            return agent
        if isinstance(agent, League):
            return agent.agent
        if self._learner is None:
            if callable(agent.policies) and not learning_agents(agent):  # No line-up is made yet.
                (env := self.one_env()).reset()
                agent = MultiAgentPolicy(call_with_optional(agent.policies, env))
            self._learner = sole_learner(agent)
        return self._learner

    def load(self, path: Path) -> Any:
        """Load the file into the learning agent, and return that agent."""
        if not self.can_load():
            raise UsageError(f"{self.agent!r} can't read {path}. Give it a load(path) method.")
        agent = self.learning_agent()
        if isinstance(agent, Agent):
            from rlcore.loading import load

            load(path, into=agent)
        else:
            agent.load(path)
        return agent

    def start_from(self, path: Path) -> None:
        """Give the agent the file's model. Its settings, schedules and generators stay its own."""
        policy: Any = getattr(self.learning_agent(), "policy", None)
        if not hasattr(getattr(policy, "learner", None), "model"):
            self.load(path)
            return
        fresh = copy.deepcopy(policy.state_dict())
        explorer = policy.explorer
        policy.explorer = copy.deepcopy(explorer)  # The file's would replace it, or change it.
        self.load(path)
        policy.explorer = explorer
        learned = copy.deepcopy((model := policy.learner.model).state_dict())
        rules = getattr(getattr(model, "inputs", None), "rules", None)
        policy.load_state_dict(fresh)
        if rules is not None and rules != model.inputs.rules:  # The weights are trained to them.
            model.inputs.use_rules(rules)
        model.load_state_dict(learned)

    def score(self, episodes: int, seed: int, hook: AbstractHook | None = None) -> dict[str, Any]:
        """Play, and return the numbers as summary.json holds them."""
        evaluator = self.evaluator
        played = self.agent if evaluator.agent is None else evaluator.agent
        if evaluator.agent is not None and not isinstance(evaluator.agent, AbstractPolicy):
            played = call_with_optional(evaluator.agent, self.agent)
        env = self._env if hook is None else self.one_env()
        env = spare_env(env)  # So that no test depends on an earlier one.
        rules = evaluator.greedy, evaluator.max_episode_steps, evaluator.player
        result = play_episodes(played, env, episodes, seed, *rules, hook, self._reset)
        score = None if isinstance(result.mean, dict) else result.mean
        return {
            "score": _json(score if evaluator.score is None else evaluator.score(result)),
            "mean": _json(result.mean),
            "std": _json(result.std),
            "episodes": episodes,
        }

    def one_env(self) -> Any:
        """The env that the agent is scored on, or a copy of its first lane."""
        if not isinstance(self._env, VectorEnv):
            return self._env
        with copies_will_be_reset(self._env):
            return copy_lane(self._env, 0)


def _json(number: float | dict[Any, float] | None) -> Any:
    if isinstance(number, dict):
        return {str(player): _json(each) for player, each in number.items()}
    return float(number) if number is not None and math.isfinite(number) else None


def show(result: dict[str, Any]) -> str:
    """Describe a result of `Scorer.score` for the terminal."""

    def spread(mean: object, std: object) -> str:
        if isinstance(mean, float) and isinstance(std, float):
            return f"{short(mean)} ± {short(std)}"
        return "not finite"

    mean, std, episodes = result["mean"], result["std"], result["episodes"]
    if isinstance(mean, dict) and isinstance(std, dict):
        text = "return " + ", ".join(f"{p}: {spread(mean[p], std.get(p))}" for p in mean)
    else:
        text = f"return {spread(mean, std)}"
    if result["score"] is not None and result["score"] != mean:
        text = f"score {short(result['score'])}, {text}"
    return f"{text} over {episodes:,} unseen episode{'s' * (episodes > 1)}"

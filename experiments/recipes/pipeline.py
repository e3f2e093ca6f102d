"""A recipe for DQN that acts through a pipeline."""

from rlcore.algorithms import DQN, Algorithm, DQNSettings, configured_by
from rlcore.experiments.recipes.any_env import recipe_for
from rlcore.pipes import (
    AgentBase,
    AgentHead,
    EpsilonSelector,
    LegalActionMasker,
    PipelinePolicy,
    SimpleModelRunner,
    StepFieldSelector,
)
from rlcore.policies import Spaces


class PipelineDQN(Algorithm):
    """DQN's learner and replay, with a pipeline as the acting half."""

    @configured_by(DQNSettings)
    def __init__(self, spaces: Spaces, settings: DQNSettings) -> None:
        dqn = DQN(spaces, **vars(settings))
        states = StepFieldSelector(AgentBase(dqn.policy.learner), "state")
        values = LegalActionMasker(SimpleModelRunner(states))
        actions = EpsilonSelector(values, settings.explorer().epsilon)
        super().__init__(PipelinePolicy(AgentHead(actions)), dqn.trajectory)


pipeline_dqn = recipe_for(PipelineDQN)

"""Each name of ours in docs/names.md exists, and each of ReinforcementLearning.jl's is there."""

import ast
import builtins
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import gymnasium.spaces
import pytest
import torch

import rlcore
from rlcore.algorithms import DQN
from rlcore.envs import KuhnPokerEnv, TicTacToeEnv

PAGE = (Path(__file__).parents[1] / "docs/names.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (.*?) \| (.*) \|$", PAGE, re.MULTILINE)
CELLS = [there + here if here.startswith("The same names") else here for there, here in ROWS]
OURS = sorted({code for cell in CELLS for code in re.findall(r"`([^`]+)`", cell)})
PACKAGES = "envs", "hooks", "wrappers", "policies", "learning", "algorithms", "pipes", "offline"
MODULES = [rlcore, *(importlib.import_module(f"rlcore.{name}") for name in PACKAGES)]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
EXPORTS = """
AbstractEnv AbstractPolicy AbstractEnvironmentModel act! reset! seed! plan! optimise! prob priority
state state_space action_space legal_action_space legal_action_space_mask reward is_terminated copy
copyto! child children has_children walk nameof players current_player next_player! chance_player
simultaneous_player spectator_player DEFAULT_PLAYER CHANCE_PLAYER SIMULTANEOUS_PLAYER NumAgentStyle
DynamicStyle InformationStyle ChanceStyle RewardStyle UtilityStyle ActionStyle StateStyle
DefaultStateStyle Observation InternalState InformationSet GoalState ArrayProductDomain
NamedTupleProductDomain Experiment AbstractStage PreExperimentStage PostExperimentStage
PreEpisodeStage PostEpisodeStage PreActStage PostActStage AbstractStopCondition StopAfterNSteps
StopAfterNEpisodes StopIfEnvTerminated StopSignal StopAfterNoImprovement StopAfterNSeconds StopIfAll
StopIfAny AbstractResetCondition ResetIfEnvTerminated ResetAfterNSteps AbstractHook EmptyHook
ComposedHook StepsPerEpisode RewardsPerEpisode TotalRewardPerEpisode BatchStepsPerEpisode
TimePerStep DoEveryNEpisodes DoEveryNSteps DoOnExit MultiAgentPolicy MultiAgentHook Player
PlayerTuple Agent OfflineAgent OfflineBehavior RandomPolicy QBasedPolicy AbstractLearner TDLearner
FluxApproximator TabularApproximator TabularVApproximator TabularQApproximator TargetNetwork target
model AbstractExplorer EpsilonGreedyExplorer GreedyExplorer UCBExplorer BatchExplorer
WeightedExplorer WeightedSoftmaxExplorer GumbelSoftmaxExplorer ActorCritic GaussianNetwork
SoftGaussianNetwork CovGaussianNetwork CategoricalNetwork DuelingNetwork PerturbationNetwork VAE
normlogpdf mvnormlogpdf diagnormlogpdf mvnormkldivergence diagnormkldivergence normkldivergence
global_norm clip_by_global_norm! find_all_max discount_rewards discount_rewards!
discount_rewards_reduced generalized_advantage_estimation generalized_advantage_estimation!
flatten_batch orthogonal
"""


class Game(TicTacToeEnv):
    def global_state(self): ...


def keywords(thing):
    """What `thing` takes by name, an algorithm's settings included."""
    settings = getattr(rlcore.algorithms, f"{getattr(thing, '__name__', '')}Settings", None)
    fields = dataclasses.fields(settings) if settings else ()
    return {*inspect.signature(thing).parameters, *(field.name for field in fields)}


@pytest.fixture(scope="module")
def known():
    agent = DQN(Game(), hidden=(2,), buffer_size=1)
    return {
        **{name: getattr(gymnasium.spaces, name) for name in gymnasium.spaces.__all__},
        **PUBLIC,
        **{"rlcore": rlcore, "torch": torch, "repr": builtins.repr, "env": Game(), "agent": agent},
        **{"policy": agent.policy, "learner": agent.policy.learner, "hook": rlcore.AbstractHook()},
        **{"game": KuhnPokerEnv(chance=True), "wrapper": PUBLIC["StateCachedEnv"](Game())},
    }


def resolve(node, known):
    """What `node` names, with each attribute and keyword on the way checked."""
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return known[node.id]
        case ast.Attribute():
            return getattr(resolve(node.value, known), node.attr)
    called = resolve(node.func, known)
    assert not node.keywords or {word.arg for word in node.keywords} <= keywords(called)
    made = {
        rlcore.current_run: rlcore.Run,
        rlcore.envs.EnvTraits.of: rlcore.envs.EnvTraits.of(Game()),
    }
    return made.get(called, called)


def check(code, known):
    word = code.partition("=")[0]
    if word.isidentifier() and word not in known and word != "None":
        takers = [DQN, PUBLIC["PPO"], PUBLIC["TD3"], PUBLIC["make_vec"]]
        assert any(word in keywords(taker) for taker in takers)
    else:
        resolve(ast.parse(code, mode="eval").body, known)


@pytest.mark.parametrize("code", OURS)
def test_each_name_of_ours_exists(code, known):
    check(code, known)


@pytest.mark.parametrize("code", ["Absent", "env.absent()", "DQN(env, absent=1)", "absent=True"])
def test_one_that_does_not_is_caught(code, known):
    with pytest.raises((AssertionError, AttributeError)):
        check(code, known)


def test_julias_exports_are_covered():
    theirs = {code for there, _ in ROWS for code in re.findall(r"`([^`]+)`", there)}
    assert set(EXPORTS.split()) - theirs == set()

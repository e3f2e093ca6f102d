import cProfile
import pstats

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn

from rlcore import (
    Agent,
    MultiAgentPolicy,
    PerLane,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    evaluate,
    fit,
    load,
    run,
)
from rlcore._base.checks import UsageError
from rlcore._persist.state import equal
from rlcore.algorithms import DQN, PPO, SAC, TD3, Linear, QLearning
from rlcore.envs import TicTacToeEnv, make, make_vec
from rlcore.experiments.recipes.pipeline import PipelineDQN
from rlcore.experiments.runs.recipe import Recipe
from rlcore.hooks import Checkpoint, Evaluate, RewardsPerEpisode, TotalRewardPerEpisode
from rlcore.learning.export import ExportError
from rlcore.pipes import (
    AgentBase,
    AgentHead,
    ArgMaxer,
    EpsilonSelector,
    ExplorerSelector,
    LegalActionMasker,
    NumpyConverter,
    Pipe,
    PipelinePolicy,
    SimpleModelRunner,
    SimpleStep,
    StepFieldSelector,
    traverse,
)
from rlcore.policies import GaussianNoise, OneStep, Spaces
from tests.learning.onnx_check import assert_export_matches
from tests.probes import CONTINUOUS, Anything, Tempting, Wander

QUICK = {"hidden": (8,), "learning_starts": 10, "batch_size": 8, "exploration_steps": 50}


def pipeline(model, *steps, before=()):
    pipe = StepFieldSelector(AgentBase(model), "state")
    for step in (*before, SimpleModelRunner, *steps):
        pipe = step(pipe)
    return AgentHead(pipe)


def constant(*values):
    return lambda x: torch.tensor([values])


def epsilon(rate):
    return lambda source: EpsilonSelector(source, rate)


def weights(agent):
    return agent.policy.learner.model.state_dict()


class Jitter(Pipe):
    """A user's step, with randomness and a count of its own."""

    calls = 0

    def process(self, values):
        self.calls += 1
        return values if self.greedy else values + torch.tensor(self.rng.normal(0, 1, values.shape))


class Sway:
    """One that is no `Pipe`."""

    def __init__(self, source):
        self.source, self.count = source, 0

    def __iter__(self):
        for values in self.source:
            self.count += 1
            yield values.roll(self.count // 7, -1)


def by_hand(env, *steps):
    dqn = DQN(env, **QUICK, normalize_observations=True)
    head = pipeline(dqn.policy.learner, *steps, epsilon(Linear(1.0, 0.1, 50)))
    return Agent(PipelinePolicy(head), dqn.trajectory)


def test_the_recipe_leaves_the_very_weights_and_scores_that_dqn_does():
    given = {"steps": 1_400, "learning_starts": 1_000, "eval_every": 700, "eval_episodes": 2}
    plain, piped = (Recipe(f"{name}-cartpole").experiment(given, 3) for name in ("dqn", "pipeline"))
    for experiment in (plain, piped):
        run(experiment.agent, experiment.env, experiment.stop_condition, experiment.hook, seed=3)
    assert piped.agent.policy.learner.updates == plain.agent.policy.learner.updates > 0
    assert equal(weights(piped.agent), weights(plain.agent))
    assert piped.hook.history == plain.hook.history


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (DQN, Tempting, QUICK),
        (QLearning, lambda: Tempting("discrete"), {}),
        (PPO, lambda: Wander(MultiDiscrete([2, 3], start=[1, -1])), {"n_steps": 32}),
        (PPO, lambda: Wander(CONTINUOUS), {"n_steps": 32}),
    ],
)
def test_any_learner_and_explorer_learn_as_they_do_without_a_pipeline(algorithm, env, settings):
    plain, parts = algorithm(env(), **settings), algorithm(env(), **settings)
    head = pipeline(parts.policy.learner, lambda s: ExplorerSelector(s, parts.policy.explorer))
    piped = Agent(PipelinePolicy(head), parts.trajectory)
    for agent in (plain, piped):
        run(agent, env(), StopAfterNSteps(70), seed=0)
    assert piped.policy.learner.loss is not None and equal(weights(piped), weights(plain))


class Drift(Pipe):
    """Adds the count of its inputs to each, and some noise."""

    seen = ()

    def process(self, state):
        shifted = state + len(self.seen) + self.rng.random() + torch.rand(())
        self.seen += (shifted.tolist(),)
        return shifted


@pytest.mark.parametrize("lanes", [0, 2])
def test_a_learner_trains_on_what_the_steps_before_its_runner_hand_to_it(lanes):
    env = make_vec("CartPole-v1", lanes) if lanes else make("CartPole-v1")
    dqn, batches = DQN(env, hidden=(4,)), []
    dqn.policy.learner.observe = batches.append
    head = pipeline(dqn.policy.learner, epsilon(0.1), before=[Drift])
    run(Agent(PipelinePolicy(head), dqn.trajectory), env, StopAfterNSteps(6), seed=0)
    seen, rows = head.source.source.source.seen, lanes or 1
    assert len(seen) == 6
    assert np.concatenate([batch.observations for batch in batches]).tolist() == list(seen)
    following = np.concatenate([batch.next_observations for batch in batches])
    assert following[:-rows].tolist() == list(seen[rows:])


def test_values_pass_through_those_steps_and_fit_is_refused():
    class Doubled(Pipe):
        def process(self, state):
            return 2 * state

    dqn = DQN(Wander(), seed=0, hidden=(4,))
    agent = Agent(
        PipelinePolicy(pipeline(dqn.policy.learner, ArgMaxer, before=[Doubled])), dqn.trajectory
    )
    assert agent.action_values([1, 0, 0]).tolist() == dqn.action_values([2, 0, 0]).tolist()
    assert agent.value([1, 0, 0]) == dqn.value([2, 0, 0])
    with pytest.raises(UsageError, match="steps before its runner"):
        fit(agent.policy, Wander(), StopAfterNSteps(1))


@pytest.mark.parametrize("selectors", [[epsilon(0.1)], [LegalActionMasker, ArgMaxer, epsilon(0.1)]])
def test_built_in_steps_cost_few_more_calls_than_the_plain_agent(selectors):
    def calls(agent):
        profile = cProfile.Profile()
        profile.runcall(run, agent, make_vec("CartPole-v1", 4), StopAfterNSteps(800), seed=0)
        return pstats.Stats(profile).total_calls

    plain, parts = (DQN(make("CartPole-v1"), learning_starts=790) for _ in range(2))
    piped = Agent(PipelinePolicy(pipeline(parts.policy.learner, *selectors)), parts.trajectory)
    assert calls(piped) < 1.5 * calls(plain)


def test_noise_on_a_bare_models_action_is_not_cut_to_the_learners_scale():
    head = pipeline(constant(4.0), lambda source: ExplorerSelector(source, GaussianNoise(0.1)))
    policy = PipelinePolicy(head, env=Wander(CONTINUOUS))
    policy.seed(0)
    actions = policy.predict(np.zeros((400, 3)), greedy=False)
    assert (actions.mean(), actions.std()) == pytest.approx((4.0, 0.2), abs=0.04)


def test_a_learners_own_actor_gets_the_learners_conversions():
    env = make("Taxi-v4")
    dqn = DQN(env, seed=0, hidden=(8,))
    learner, states = dqn.policy.learner, np.arange(50)
    policy = PipelinePolicy(pipeline(learner.model.actor, ArgMaxer), learner)
    assert policy.predict(states).tolist() == dqn.predict(states).tolist()


def test_the_index_becomes_the_envs_action():
    taken = []

    class Shifted(Wander):
        def act(self, action):
            taken.append(action)
            super().act(action)

        def legal_action_space_mask(self):
            return [1, 0, 0]

    head = pipeline(constant(0.0, 1.0, 2.0), LegalActionMasker, ArgMaxer, NumpyConverter)
    run(PipelinePolicy(head), Shifted(Discrete(3, start=-1)), StopAfterNEpisodes(3))
    assert set(taken) == {-1} and type(taken[0]) is int


def test_lanes_get_a_step_each_with_their_own_mask():
    seen = []

    class Watch(Pipe):
        def __iter__(self):
            for index, step in self.with_inputs():
                seen.append((step.lane, int(step.state.argmax()), int(index)))
                yield index

    policy = PipelinePolicy(pipeline(constant(3.0, 2.0, 1.0, 0.0), epsilon(0.5), Watch))
    run(policy, make_vec(Tempting, 3), StopAfterNSteps(300), seed=0)
    assert [lane for lane, _, _ in seen] == [0, 1, 2] * 100
    assert {pair[1:] for pair in seen} == {(s, a) for s in range(3) for a in range(4) if a != s}


def test_it_plays_and_learns_in_games():
    env = TicTacToeEnv()
    agent = by_hand(env)
    run(
        MultiAgentPolicy({"X": agent, "O": agent.snapshot(False)}), env, StopAfterNSteps(60), seed=0
    )
    run(agent, env, StopAfterNSteps(30), seed=1)
    assert agent.policy.learner.updates > 0
    result = evaluate(MultiAgentPolicy({"X": agent, "O": RandomPolicy()}), env, 3, player="X")
    assert len(result.returns) == 3


@pytest.mark.parametrize("shape", [(), (4,), (3, 3), (1, 5), (1, 4, 4)])
def test_a_decision_is_one_input_whatever_its_shape(shape):
    shapes = set()

    def model(x):
        shapes.add((x["x"].shape, x["x"].dtype, x["n"].shape, x["n"].dtype))
        return torch.zeros(1, 2)

    def plain(x):
        shapes.add(x.shape)
        return torch.zeros(1, 2)

    box = Box(0, 1, shape, np.float64)
    for f, space in ((model, Dict(x=box, n=Discrete(3))), (plain, box)):
        run(PipelinePolicy(pipeline(f, ArgMaxer)), Anything(space, Discrete(2)))
    assert shapes == {((1, *shape), torch.float32, (1,), torch.int64), (1, *shape)}


def test_continuous_actions_are_in_the_envs_units_unless_a_learner_scales_them():
    env, state = Wander(CONTINUOUS), np.float32([1, 0, 0])
    assert PipelinePolicy(pipeline(constant(2.5)), env=env).predict(state) == [2.5]
    assert PipelinePolicy(pipeline(constant(9.0)), env=env).predict(state) == [6.0]
    td3 = TD3(env, seed=0, hidden=(8,))
    assert PipelinePolicy(pipeline(td3.policy.learner)).predict(state) == td3.predict(state)


def test_evaluation_is_greedy():
    policy, env = PipelinePolicy(pipeline(constant(0.0, 0.0, 0.0, 1.0), epsilon(1.0))), Tempting()
    evaluate(policy, env, 5, seed=0)
    assert {action for _, action in env.taken} == {3}
    evaluate(policy, env, 5, seed=0, greedy=False)
    assert len({action for _, action in env.taken}) == 4 and policy.steps == 0


def test_evaluating_and_predicting_leave_training_as_it_was():
    class Asking(Evaluate):
        def post_episode(self, agent, env):
            agent.predict(np.eye(3), [0, 1, 1, 1])
            super().post_episode(agent, env)

    agents = [by_hand(Tempting(), Jitter, Sway) for _ in range(2)]
    for agent, hook in zip(agents, (None, Asking(every=10, episodes=1)), strict=True):
        run(agent, Tempting(), StopAfterNSteps(60), hook, seed=0)
    assert len(hook.history) == 6
    assert equal(*(agent.policy.state_dict() for agent in agents))


def test_dropout_and_batch_norm_hold_still_and_the_users_queue_is_kept():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    head, waiting = pipeline(model, ArgMaxer), SimpleStep(torch.zeros(5, 3))
    policy = PipelinePolicy(head([waiting]))
    run(policy, Tempting(), StopAfterNSteps(5))
    assert len(set(policy.predict(np.ones((30, 3))))) == 1
    assert model[1].training and model[1].num_batches_tracked == 0
    assert len(head.base.iterable) == 1 and head.base.iterable[0] is waiting


def test_a_view_follows_the_weights_and_a_snapshot_does_not():
    model = nn.Linear(3, 2)
    policy = PipelinePolicy(pipeline(model, ArgMaxer), env=Wander())
    model.bias.data = torch.tensor([9.0, 0.0])
    view, snapshot = policy.for_evaluation(), policy.snapshot()
    model.bias.data = torch.tensor([0.0, 9.0])
    assert (view.predict([1, 0, 0]), snapshot.predict([1, 0, 0])) == (1, 0)


def plain_policy(env=None, width=4):
    torch.manual_seed(0)
    head = pipeline(nn.Linear(3, width), Jitter, Sway, epsilon(Linear(1.0, 0.0, 80)))
    return PipelinePolicy(head)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("build", [plain_policy, lambda env: by_hand(env, Jitter, Sway)])
def test_it_resumes_exactly(build, lanes, tmp_path):
    def script(folder, steps):
        env = Tempting() if lanes == 1 else make_vec(Tempting, lanes)
        agent, rewards = build(env), RewardsPerEpisode()
        run(agent, env, StopAfterNSteps(steps), [rewards, Checkpoint(tmp_path / folder)], seed=0)
        return rewards.rewards, getattr(agent, "policy", agent).state_dict()

    script("parts", 33)
    assert equal(script("parts", 90), script("whole", 90))


def test_an_agent_is_saved_and_loaded(tmp_path):
    env, path, states = Tempting(), tmp_path / "agent.safetensors", np.eye(3)
    agent = by_hand(env, Jitter)
    run(agent, env, StopAfterNSteps(40), seed=0)
    agent.save(path)
    loaded = load(path, into=by_hand(env, Jitter))
    assert equal(loaded.policy.state_dict(), agent.policy.state_dict())
    assert loaded.policy.pipeline.base.model is loaded.policy.learner
    assert loaded.predict(states, [1] * 4).tolist() == agent.predict(states, [1] * 4).tolist()
    other = by_hand(env)
    before = other.policy.state_dict()
    with pytest.raises(UsageError, match="saved pipeline is .* Jitter"):
        load(path, into=other)
    assert equal(other.policy.state_dict(), before)
    DQN(env).save(path)
    with pytest.raises(UsageError, match="no pipeline"):
        load(path, into=other)


def test_an_algorithm_with_a_pipeline_loads_by_itself(tmp_path):
    agent = PipelineDQN(Tempting(), seed=0, **QUICK)
    agent.save(tmp_path / "agent.safetensors")
    assert equal(weights(load(tmp_path / "agent.safetensors")), weights(agent))
    assert list(traverse(agent)) == [agent.policy.pipeline]


def test_a_policy_alone_is_saved_and_loaded(tmp_path):
    policy, path = plain_policy(), tmp_path / "best.safetensors"
    nn.init.eye_(policy.pipeline.base.model.weight)
    run(policy, Tempting(), StopAfterNSteps(10), Evaluate(every=10, keep_best=path), seed=0)
    alone, within = plain_policy(), Agent(plain_policy(), OneStep())
    alone.load(path)
    load(path, into=within)
    assert equal(alone.state_dict(), within.policy.state_dict())
    assert equal(alone.state_dict(), policy.state_dict())
    assert alone.predict(np.eye(3)).tolist() == policy.predict(np.eye(3)).tolist()
    with pytest.raises(UsageError, match=r"weight is \(4, 3\) there and \(5, 3\) here"):
        plain_policy(width=5).load(path)


class Age(Pipe):
    """Counts an episode's decisions."""

    oldest = 0

    def pre_episode(self, env):
        self.age = 0

    def process(self, item):
        self.age += 1
        self.oldest = max(self.oldest, self.age)
        return item


def test_a_step_hears_of_episodes_and_must_not_mix_lanes():
    def build():
        return PipelinePolicy(pipeline(constant(0.0, 1.0), ArgMaxer, Age))

    def env():
        return Anything(Box(0, 1, (2,)), Discrete(2))

    run(policy := build(), env(), StopAfterNEpisodes(3))
    assert policy.pipeline.source.oldest == 5
    with pytest.raises(UsageError, match="Age keeps state by episode"):
        run(build(), make_vec(env, 2), StopAfterNSteps(4))
    totals = run(PerLane(build), make_vec(env, 2), StopAfterNSteps(10), TotalRewardPerEpisode())
    assert totals.rewards == [5, 5]


def test_built_in_steps_export():
    assert_export_matches(PipelineDQN(Tempting(), seed=0, **QUICK), rows=100)
    sac = SAC(Wander(CONTINUOUS), seed=0, hidden=(8,)).policy
    head = pipeline(sac.learner, lambda s: ExplorerSelector(s, sac.explorer))
    assert_export_matches(PipelinePolicy(head), rows=100)
    torch.manual_seed(0)
    for model, steps, env in (
        (nn.Embedding(3, 4), [ArgMaxer], Tempting("discrete")),
        (nn.Linear(3, 1), [], Spaces(Box(-20, 20, (3,)), CONTINUOUS)),
    ):
        assert_export_matches(PipelinePolicy(pipeline(model, *steps), env=env), rows=100)


@pytest.mark.parametrize(
    ("policy", "why"),
    [
        (plain_policy, "its step Jitter is Python code"),
        (lambda: PipelinePolicy(pipeline(constant(1.0), ArgMaxer)), "not one pass of an nn.Module"),
        (lambda: PipelinePolicy(pipeline(nn.Identity(), ArgMaxer)), "env=env"),
    ],
)
def test_other_pipelines_say_why_they_do_not(policy, why, tmp_path):
    with pytest.raises(ExportError, match=why):
        policy().export(tmp_path / "agent.onnx")


@pytest.mark.parametrize(
    ("head", "actions", "message"),
    [
        (pipeline(constant(0.0, 1.0)), Discrete(2), "SimpleModelRunner, gave .* end with ArgMaxer"),
        (pipeline(constant(2)), Discrete(2), "needs an index from 0"),
        (pipeline(constant(0.0, 1.0, 2.0), ArgMaxer), Discrete(2), "got 3 values, but .* 2"),
        (pipeline(constant(0.0, 1.0), ArgMaxer), CONTINUOUS, "actions are continuous"),
        (pipeline(constant(torch.nan)), CONTINUOUS, "needs 1 finite number"),
        (pipeline(constant(0, 1)), MultiBinary(2), "ActionTransformedEnv"),
        (AgentHead(AgentBase(None)), Discrete(2), "AgentBase.*needs an index"),
    ],
)
def test_an_output_that_is_no_action_names_the_step(head, actions, message):
    with pytest.raises(UsageError, match=message):
        run(PipelinePolicy(head), Wander(actions))


def test_other_mistakes():
    with pytest.raises(TypeError, match="ends in AgentHead"):
        PipelinePolicy(ArgMaxer(AgentBase(None)))
    with pytest.raises(UsageError, match="env=env"):
        plain_policy().predict([1, 0, 0])
    with pytest.raises(UsageError, match="built for the action space"):
        run(by_hand(Tempting()), Wander())
    with pytest.raises(TypeError, match="PipelinePolicy"):
        run(pipeline(constant(0.0, 1.0), ArgMaxer), Wander())

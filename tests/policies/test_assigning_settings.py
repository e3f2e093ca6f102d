"""Assigning a setting has its effect, or is refused."""

import copy
import dataclasses
import functools
import sys
from typing import Any

import pytest
import torch

from rlcore import Agent, Dataset, MultiAgentPolicy, StopAfterNSteps, fit, load, run
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import (
    DQN,
    MAPPO,
    PPO,
    QMIX,
    SAC,
    SARSA,
    TD3,
    Algorithm,
    Linear,
    configured_by,
)
from rlcore.algorithms.dqn import DQNLearner, DQNSettings
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, make
from rlcore.experiments.recipes.pipeline import PipelineDQN
from rlcore.games import League
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.learning import fixed
from rlcore.offline import IQL
from rlcore.policies import (
    AbstractExplorer,
    LearnedPolicy,
    PrioritizedSampler,
    Spaces,
    UniformSampler,
)
from tests.algorithms.entries import same_state, weights
from tests.probes import Tempting
from tests.release.agents import tank_log

REPLAY = {"hidden": (4,), "batch_size": 4, "learning_starts": 4, "buffer_size": 50}
ROLLOUT = {"hidden": (4,), "n_steps": 4, "batch_size": 2, "n_epochs": 2}
AGENTS = {
    "DQN": (DQN, Tempting, REPLAY | {"prioritized": True, "n_steps": 2, "train_freq": 2}),
    "PPO": (PPO, lambda: make("Pendulum-v1"), ROLLOUT),
    "MAPPO": (MAPPO, TwoStepGameEnv, ROLLOUT),
    "QMIX": (QMIX, TwoStepGameEnv, REPLAY | {"prioritized": True, "n_steps": 2, "train_freq": 2}),
    "SAC": (SAC, lambda: make("Pendulum-v1"), REPLAY),
    "TD3": (TD3, lambda: make("Pendulum-v1"), REPLAY),
    "SARSA": (SARSA, lambda: make("Taxi-v4"), {"exploration_steps": 5}),
    "IQL": (IQL, tank_log, REPLAY),
}


def another(name, value):
    if name == "reward_transform":
        return abs
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1 if isinstance(value, int) else (value * 0.5 or 0.25)
    return {"auto": 0.25, "relu": "tanh", "tanh": "relu"}.get(
        value, 0.01 if value is None else (5,)
    )


def trained(agent, source):
    (fit if isinstance(source, Dataset) else run)(agent, source, StopAfterNSteps(10), seed=0)
    rates = [getattr(agent.policy.explorer, name, None) for name in ("epsilon", "sigma")]
    return weights(agent), repr(rates)


@pytest.mark.parametrize("name", AGENTS)
def test_assigning_any_setting_equals_building_with_it_or_is_refused(name):
    cls, make_source, base = AGENTS[name]
    source, live = make_source(), []
    for place, (key, value) in enumerate(vars(cls(source, **base).settings).items()):
        is_code = key in ("network", "observer", "postprocess", "learner", "critic")
        if is_code or key in ("seed", "device", "compile", "demonstrations"):
            continue
        agent, new = cls(source, **base), another(key, value)
        before, refusal = copy.copy(agent.settings), None
        try:
            setattr((agent, agent.policy, agent.policy.learner)[place % 3], key, new)
        except MistakeError as error:
            refusal = str(error)
        if refusal:
            assert key in refusal and agent.settings == before
            if "is fixed" not in refusal:
                with pytest.raises(MistakeError):
                    cls(source, **base | {key: new})
        else:
            built = cls(source, **base | {key: new})
            assert same_state(trained(agent, source), trained(built, source)), key
            live.append(key)
    assert "learning_rate" in live and len(live) >= 6


def ppo(env, **settings):
    return PPO(env, **ROLLOUT | settings)


def test_a_hooks_assignment_counts_from_the_next_update_and_is_resumed(tmp_path):
    def script(folder, steps, change=True):
        def tune(t, agent, env):
            if t == 6 and change:
                agent.policy.learner.ent_coef = 10
                agent.n_steps, agent.clip_range = 3, Linear(0.3, 0.1, 50)

        agent = ppo(env := Tempting())
        hooks = [DoEveryNSteps(1, tune), Checkpoint(tmp_path / folder)]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return agent

    assert same_state(weights(script("a", 6)), weights(script("b", 6, change=False)))
    assert not same_state(weights(script("a", 8)), weights(script("b", 8, change=False)))
    resumed, whole = script("a", 30), script("whole", 30)
    assert same_state(weights(resumed), weights(whole))
    assert resumed.ent_coef == resumed.settings.ent_coef == 10 and resumed.trajectory.n_steps == 3


def test_assignments_are_saved_and_give_way_to_loads_keywords(tmp_path):
    agent = DQN(Tempting(), **REPLAY)
    agent.batch_size, agent.gamma, agent.exploration_final_eps = 9, 0.5, 0.5
    agent.save(path := tmp_path / "agent")
    loaded, other = load(path), load(path, batch_size=7)
    assert (loaded.trajectory.sampler.batch_size, loaded.policy.learner.settings.gamma) == (9, 0.5)
    assert (other.trajectory.sampler.batch_size, other.policy.explorer.epsilon.end) == (7, 0.5)
    twin = copy.deepcopy(agent)
    twin.batch_size *= 2
    assert [a.trajectory.sampler.batch_size for a in (agent, twin)] == [9, 18]


def test_loading_a_state_undoes_later_assignments():
    agent = DQN(Tempting(), **REPLAY)
    state = agent.state_dict()
    agent.batch_size = 9
    agent.load_state_dict(state)
    assert agent.batch_size == agent.trajectory.sampler.batch_size == 4


def test_code_that_was_assigned_is_asked_for_again_by_load(tmp_path):
    agent = ppo(Tempting())
    agent.reward_transform = abs
    agent.save(tmp_path / "agent")
    with pytest.raises(UsageError, match="reward_transform=abs"):
        run(load(tmp_path / "agent"), Tempting(), StopAfterNSteps(4))


class RunningScale:
    squares = 0.0

    def __call__(self, reward):
        self.squares += reward**2 + 1
        return reward / self.squares


@pytest.mark.parametrize("is_assigned", [False, True])
def test_what_a_callable_setting_holds_is_resumed(is_assigned, tmp_path):
    def script(folder, steps):
        def assign(t, agent, env):
            if is_assigned and t == 3:
                agent.reward_transform = RunningScale()

        agent = ppo(env := Tempting(), reward_transform=None if is_assigned else RunningScale())
        hooks = [DoEveryNSteps(1, assign), Checkpoint(tmp_path / folder)]
        run(agent, env, StopAfterNSteps(steps), hooks, seed=0)
        return weights(agent), agent.reward_transform.squares

    script("parts", 6)
    assert same_state(script("parts", 20), script("whole", 20))


def test_a_resumed_script_keeps_all_that_the_run_did_not_assign(tmp_path):
    def script(steps, assigned, **settings):
        agent = DQN(env := Tempting(), **REPLAY, **settings)
        for name, value in assigned.items():
            setattr(agent, name, value)
        tune = DoEveryNSteps(5, lambda t, agent, env: t == 5 and setattr(agent, "gamma", 0.5))
        run(agent, env, StopAfterNSteps(steps), [tune, Checkpoint(tmp_path)], seed=0)
        return agent

    script(6, {"tau": 0.1, "train_freq": 2})
    for steps in (8, 10):
        agent = script(steps, {"tau": 0.2, "batch_size": 3}, gamma=0.9, exploration_steps=77)
        assert (agent.gamma, agent.tau, agent.policy.explorer.epsilon.steps) == (0.5, 0.2, 77)
        assert (agent.batch_size, agent.train_freq) == (3, DQNSettings.train_freq)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rat", 0, "Did you mean 'learning_rate'"),
        ("gama", 0, "Did you mean 'gamma'"),
        ("lr", 0, "Use learning_rate"),
        ("tau", 0, "no setting 'tau'"),
        ("hidden", (3,), "hidden is fixed"),
        ("device", "cuda", "device is fixed"),
        ("seed", 3, "seed is fixed"),
    ],
)
def test_a_misspelt_or_fixed_setting_is_refused(name, value, message):
    agent = ppo(Tempting())
    for owner in (agent, agent.policy, agent.policy.learner, League(agent)):
        with pytest.raises(MistakeError, match=message):
            setattr(owner, name, value)
    assert agent.settings == ppo(Tempting()).settings and callable(agent.seed)


def test_a_bad_value_is_refused_and_other_attributes_are_quiet():
    agent = DQN(Tempting(), **REPLAY)
    for name, value in [("gamma", 2), ("gradient_steps", 0), ("learning_rate", -1)]:
        with pytest.raises(UsageError, match=name):
            setattr(agent, name, value)
    agent.name = agent.policy.learner.visits = "mine"
    assert agent.name == "mine" and agent.settings == DQN(Tempting(), **REPLAY).settings
    assert not hasattr(agent, "losss")


def test_other_libraries_ways_to_train_are_answered_with_ours():
    for name in ("learn", "fit"):
        with pytest.raises(AttributeError, match=rf"DQN has no {name}. Use rlcore.run\("):
            getattr(DQN(Tempting()), name)
    with pytest.raises(TypeError, match=r"Use fit\(agent, dataset"):
        PPO(Tempting(), demonstrations=None)


class Weighted(DQNLearner):
    def __init__(self, spaces, settings, weight):
        super().__init__(spaces, settings)
        self.weight = weight


def test_load_refuses_other_arguments_for_a_learner_whose_attributes_it_restores(tmp_path):
    agent = DQN(Tempting(), **REPLAY, learner=functools.partial(Weighted, weight=0.1))
    agent.policy.learner.weight /= 2
    agent.save(path := tmp_path / "agent")
    assert load(path, learner=functools.partial(Weighted, weight=0.1)).policy.learner.weight == 0.05
    with pytest.raises(UsageError, match=r"learner=partial\(weight=0.1\).* Pass the same"):
        load(path, learner=functools.partial(Weighted, weight=0.9))


def test_the_settings_own_replay_is_prioritised_if_they_say_so():
    sampler = by_hand(DQNSettings(**REPLAY, prioritized=True)).trajectory.sampler
    assert (type(sampler), sampler.alpha) == (PrioritizedSampler, 0.6)


def test_replacing_the_settings_is_assigning_each():
    agent = DQN(Tempting(), **REPLAY)
    agent.policy.learner.settings = dataclasses.replace(agent.settings, batch_size=9)
    agent.settings = dataclasses.replace(agent.settings, tau=0.5)
    assert (agent.trajectory.sampler.batch_size, agent.policy.learner.settings.tau) == (9, 0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnSettings(DQNSettings):
    width: int = fixed(3)
    bonus: float = 0.0

    limits = {"bonus": (-5, 5)}


class OwnLearner(DQNLearner):
    def __init__(self, spaces, settings):
        self.tau = 0.25
        super().__init__(spaces, settings)
        self.bonus, self.width, self.lr = settings.bonus, settings.width, "own"

    def update(self, batch):
        self.gamma = 0.5
        return super().update(batch) | {"bonus": self.settings.bonus}


class Holding(AbstractExplorer):
    def __init__(self, settings):
        self.settings, self.seen = settings, None

    def explore(self, outputs, mask, rng, step):
        self.seen = self.settings.bonus
        return self.greedy(outputs, mask)


class Own(Algorithm):
    @configured_by(OwnSettings)
    def __init__(self, spaces, settings):
        trajectory = settings.trajectory(spaces)
        self.batch_size = 3
        super().__init__(LearnedPolicy(OwnLearner(spaces, settings), Holding(settings)), trajectory)


def test_a_settings_name_means_the_setting_in_a_users_classes():
    agent = Own(env := Tempting(), **REPLAY)
    learner, sampler, agent.bonus = agent.policy.learner, agent.trajectory.sampler, -2
    run(agent, env, StopAfterNSteps(4), seed=0)
    assert (sampler.gamma, sampler.batch_size, agent.tau, learner.lr) == (0.5, 3, 0.25, "own")
    assert learner.metrics["bonus"] == agent.policy.explorer.seen == -2
    for name, message in [("width", "width is fixed"), ("bonus", "between -5 and 5")]:
        with pytest.raises(UsageError, match=message):
            setattr(agent, name, 6)


def test_a_users_part_still_holds_the_settings_after_a_resume(tmp_path):
    for steps in (4, 8):
        agent = Own(env := Tempting(), **REPLAY)
        run(agent, env, StopAfterNSteps(steps), Checkpoint(tmp_path), seed=0)
    assert agent.policy.explorer.settings is agent.settings is agent.policy.learner.settings


@pytest.mark.parametrize("is_early", [False, True])
def test_a_subclass_assigns_the_setting_in_its_constructor(is_early):
    class Mine(DQN):
        def __init__(self, env):
            if is_early:
                self.gamma = 0.5
            super().__init__(env)
            if not is_early:
                self.gamma = 0.5

    agent = Mine(Tempting())
    assert agent.gamma == agent.settings.gamma == agent.trajectory.sampler.gamma == 0.5


def test_a_users_settings_may_have_slots_and_types_of_their_own():
    @dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
    class Mine(DQNSettings):
        weights: tuple[float, ...] = (1.0,)
        anything: tuple[Any, ...] = ("a", 1)

    agent = by_hand(Mine(weights=[2, -1]))
    agent.gamma = 0.5
    twin = copy.deepcopy(agent)
    twin.anything = [None]
    assert (twin.weights, twin.gamma, twin.anything) == ((2, -1), 0.5, [None])
    assert agent.anything == ("a", 1)
    with pytest.raises(TypeError, match="weights must be a list in which each is a number"):
        agent.weights = ["heavy"]


def test_a_class_attribute_that_would_hide_a_setting_is_refused():
    class Mine(DQN):
        gamma = 0.5

    with pytest.raises(UsageError, match="Mine.gamma would hide the setting"):
        Mine(Tempting())


def test_a_league_and_a_team_pass_settings_on():
    first, second = (DQN(TicTacToeEnv(), **REPLAY) for _ in range(2))
    league, team = League(first), MultiAgentPolicy({"X": first, "O": second})
    league.gamma = 0.5
    assert (league.gamma, first.trajectory.sampler.gamma, second.gamma) == (0.5, 0.5, 0.99)
    with pytest.raises(AttributeError, match="differ in gamma"):
        team.gamma  # noqa: B018
    team.gamma = 0.25
    assert team.gamma == first.gamma == second.gamma == 0.25


def test_a_sampler_and_its_agent_agree_whichever_is_assigned():
    agent = DQN(Tempting(), **REPLAY, prioritized=True)
    agent.trajectory.sampler.batch_size, agent.trajectory.sampler.alpha = 7, 0.1
    assert (agent.batch_size, agent.priority_alpha) == (7, 0.1)
    agent.trajectory.sampler = UniformSampler(2, 3, agent.gamma)
    agent.gamma = 0.5
    assert (agent.trajectory.sampler.gamma, agent.trajectory.sampler.n_steps) == (0.5, 3)
    for name in ("batch_size", "priority_alpha"):
        with pytest.raises(UsageError, match=f"No part of this agent reads {name}"):
            setattr(agent, name, 9)


def test_a_snapshot_has_settings_of_its_own_and_an_evaluation_can_assign_none():
    agent = TD3(make("Pendulum-v1"), **REPLAY)
    snapshot, view = agent.snapshot(greedy=False), agent.for_evaluation(greedy=False)
    snapshot.action_noise, view.policy.explorer.sigma = 0.5, 0.7
    with pytest.raises(UsageError, match="An evaluation changes nothing"):
        view.action_noise = 0.9
    assert [each.policy.explorer.sigma for each in (agent, snapshot, view)] == [0.1, 0.5, 0.7]


def by_hand(settings):
    spaces = Spaces.of(Tempting())
    return Agent(LearnedPolicy(DQNLearner(spaces, settings)), settings.trajectory(spaces))


def test_an_agent_that_was_assembled_by_hand_takes_assignments():
    agent = by_hand(DQNSettings(**REPLAY, reward_transform=abs))
    agent.learning_rate, agent.batch_size = 0, 9
    assert (agent.policy.learner.learning_rate, agent.trajectory.sampler.batch_size) == (0, 9)
    assert agent.reward_transform is abs
    with pytest.raises(UsageError, match="No part .* exploration_steps"):
        agent.exploration_steps = 5


@pytest.mark.parametrize("is_an_agents", [False, True])
def test_one_settings_object_does_not_tie_two_agents_together(is_an_agents):
    settings = DQN(Tempting(), **REPLAY).settings if is_an_agents else DQNSettings(**REPLAY)
    first, second = by_hand(settings), by_hand(settings)
    first.gamma = 0.5
    assert [each.trajectory.sampler.gamma for each in (first, second)] == [0.5, 0.99]
    assert settings.gamma == 0.99


def test_a_pipelines_explorer_follows_the_settings():
    agent = PipelineDQN(Tempting(), **REPLAY)
    agent.exploration_final_eps, agent.batch_size = 0.5, 9
    assert agent.policy.pipeline.source.epsilon.end == 0.5
    assert agent.trajectory.sampler.batch_size == 9


def test_a_step_without_an_update_reads_settings_without_a_call():
    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.endswith(("following.py", "settings.py")):
            calls.append(frame.f_code.co_name)

    totals = []
    for steps in (3, 6):
        agent, calls = DQN(env := make("CartPole-v1"), seed=0), []
        sys.setprofile(count)
        try:
            run(agent, env, StopAfterNSteps(steps), seed=0)
        finally:
            sys.setprofile(None)
        totals.append(len(calls))
    assert totals[1] <= totals[0]


def test_a_compiled_step_follows_an_assignment(monkeypatch):
    # The trace is what holds the constants. Turning it into C++ would take half a minute.
    traces = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: traces.append(1) or graph)

    def after(compile):
        agent = ppo(env := Tempting(), compile=compile, learning_rate=0.02)
        run(agent, env, StopAfterNSteps(4), seed=0)
        for step in range(5):  # It is an argument of the loss, so nothing is compiled again.
            agent.ent_coef = step / 100
            run(agent, env, StopAfterNSteps(4), seed=0)
        agent.vf_coef = 0
        run(agent, env, StopAfterNSteps(8), seed=1)
        return weights(agent)

    torch.testing.assert_close(after(True), after(False), atol=1e-4, rtol=1e-4)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "given",
    [
        {"learning_rate": Linear(1e-3, 0, 10)},
        {"exploration_steps": 8},
        {"exploration_initial_eps": 0.5},
    ],
)
def test_a_new_schedule_that_is_over_already_warns(tmp_path, given):
    agent = DQN(env := Tempting(), **REPLAY, exploration_steps=10)
    run(agent, env, StopAfterNSteps(10), seed=0)
    agent.save(path := tmp_path / "agent")
    ((name, value),) = given.items()
    with pytest.warns(UserWarning, match=f"taken 10. So {name}"):
        load(path, **given)
    with pytest.warns(UserWarning, match=f"taken 10. So {name}"):
        setattr(agent, name, value)
    assert load(path, learning_rate=Linear(1e-3, 0, 20), exploration_steps=10).learning_rate == 5e-4

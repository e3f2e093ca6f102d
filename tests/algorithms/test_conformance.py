"""What every algorithm must do."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)

from rlcore import PreActStage, StopAfterNSteps, evaluate, load, on, run
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps
from tests.algorithms.entries import ENTRIES, is_continuous, label, same_state, weights
from tests.hooks.resuming import Crash, Trap
from tests.learning.onnx_check import assert_export_matches
from tests.probes import Anything, Delayed, Endless, Matching, Probe, Reusing, Tempting, Wander


def over(entries):
    return pytest.mark.parametrize("entry", list(entries), ids=label)


every = over(ENTRIES)
neural = over(entry for entry in ENTRIES if entry.states == "box")


def trained(entry, probe=Wander, steps=250, seed=0, lanes=None, hook=None, **settings):
    env = entry.env(probe, lanes)
    agent = entry.agent(env, **settings)
    run(agent, env, StopAfterNSteps(steps), hook, seed=seed)
    assert agent.policy.learner.updates > 0
    return agent


def choices(entry, agent, states):
    probe = Probe(entry.actions, entry.states)
    return [probe.choice(entry.predict(agent, probe.show(s))) for s in states]


@every
@pytest.mark.parametrize("lanes", [None, 4])
def test_learns_the_action_that_each_state_needs(entry, lanes):
    per_lane = {"n_steps": 8} if lanes and "n_epochs" in entry.settings else {}
    agent = trained(entry, Matching, entry.steps, lanes=lanes, **per_lane)
    assert choices(entry, agent, [0, 1]) == pytest.approx([0, 1], abs=0.25)


@every
def test_gives_up_reward_now_for_more_later(entry):
    assert choices(entry, trained(entry, Delayed, entry.steps), [0])[0] > 0.5


@every
@pytest.mark.parametrize(("truncates", "value"), [(True, 2.0), (False, 1.0)])
def test_bootstraps_through_truncation_but_not_termination(entry, truncates, value):
    env = entry.env(Endless, truncates=truncates)
    agent = entry.agent(env, gamma=0.5)
    run(agent, env, StopAfterNSteps(min(entry.steps, 1000)), seed=0)
    if truncates and "memory" in entry.settings:
        # The state after the cut comes with a memory that no episode of one step trains on.
        critic = agent.policy.learner.model.critic
        seen = agent.policy.observe(env.view("solo") if entry.is_game else env)
        seen = agent.policy.learner.model.inputs(
            torch.utils._pytree.tree_map(torch.from_numpy, seen)
        )
        memory = critic(seen, torch.zeros(1, critic.memory_size))[1]
        value = 1 + 0.5 * agent.policy.learner.model.returns.inverse(critic(seen, memory)[0]).item()
        assert value > 1.3
    assert entry.value(agent, env) == pytest.approx(value, abs=0.1)


@over(entry for entry in ENTRIES if isinstance(entry.actions, Discrete))
def test_never_picks_an_illegal_action(entry, tmp_path):
    probe = Tempting(entry.states)
    env = entry.wrap(probe)
    agent = entry.agent(env, gamma=0.5)
    run(agent, env, StopAfterNSteps(entry.steps), seed=0)
    agent.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent")
    for greedy in (True, False):
        evaluate(loaded, env, 10, seed=0, greedy=greedy)
    assert len(probe.taken) > entry.steps
    assert all(action != s for s, action in probe.taken)
    best = [entry.predict(loaded, probe.show(s), np.arange(4) != s) for s in range(3)]
    assert best == [1, 0, 0]


@every
@pytest.mark.parametrize("lanes", [None, 3])
def test_one_seed_fixes_the_run_and_another_changes_it(entry, lanes):
    first, again, other = (trained(entry, seed=seed, lanes=lanes) for seed in (0, 0, 1))
    assert same_state(first.state_dict(), again.state_dict())
    assert not same_state(weights(first), weights(other))


@every
def test_leaves_the_global_generators_alone(entry):
    def draws():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()  # noqa: NPY002

    before = draws()
    trained(entry)
    assert same_state(before, draws())


@every
@pytest.mark.parametrize("lanes", [None, 3])
def test_nested_evaluation_changes_nothing(entry, lanes):
    lengths = []

    @DoEveryNSteps(23).do
    def nested(t, agent, env):
        run(agent, env)
        lengths.extend(evaluate(agent, env, 2, greedy=False).lengths)

    with_it, without = (trained(entry, lanes=lanes, hook=hook) for hook in (nested, None))
    assert len(lengths) == 20
    assert same_state(with_it.state_dict(), without.state_dict())


@every
def test_survives_an_env_that_reuses_its_state_array(entry):
    assert same_state(weights(trained(entry, Reusing)), weights(trained(entry, Wander)))


@every
def test_a_zero_learning_rate_stops_the_online_weights(entry):
    env, frozen = entry.env(Wander), {}

    def online(agent):
        model = agent.policy.learner.model
        trainable = {n: p.detach().clone() for n, p in model.named_parameters() if p.requires_grad}
        return trainable or weights(agent)

    @DoEveryNSteps(1).do
    def freeze(t, agent, env):
        if t == 250:
            agent.policy.learner.learning_rate = 0
            frozen.update(weights=online(agent), updates=agent.policy.learner.updates)

    agent = entry.agent(env)
    run(agent, env, StopAfterNSteps(350), freeze, seed=0)
    assert 0 < frozen["updates"] < agent.policy.learner.updates
    assert same_state(frozen["weights"], online(agent))


@every
def test_saved_on_one_lane_goes_on_learning_on_four(entry, tmp_path):
    agent = trained(entry)
    agent.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent")
    assert same_state(agent.policy.state_dict(), loaded.policy.state_dict())
    run(loaded, entry.env(Wander, 4), StopAfterNSteps(300), seed=1)
    assert loaded.policy.learner.steps == 550
    assert loaded.policy.learner.updates > agent.policy.learner.updates
    assert not same_state(weights(loaded), weights(agent))


@every
def test_a_snapshot_is_independent_and_fixed(entry):
    agent = trained(entry)
    snapshot, before = agent.snapshot(), weights(agent)
    for player in (snapshot, agent):
        run(player, entry.env(Wander), StopAfterNSteps(100), seed=1)
    assert same_state(weights(snapshot), before)
    assert not same_state(weights(agent), before)


@every
def test_a_run_that_crashed_resumes_exactly(entry, tmp_path):
    def finish(folder, trap):
        env = entry.env(Wander, 2)
        agent, hooks = entry.agent(env), [Checkpoint(tmp_path / folder, every=70), trap]
        run(agent, env, StopAfterNSteps(260), hooks, seed=0)
        return agent.state_dict()

    with pytest.raises(Crash):
        finish("crashed", Trap(230))
    steps = []
    resumed = finish("crashed", Trap(0, lambda: steps.append(1)))
    assert len(steps) == (260 - 210) / 2
    assert same_state(resumed, finish("whole", Trap()))


@every
def test_a_controller_plays_as_an_evaluation_does_and_changes_nothing(entry):
    agent, played = trained(entry), []
    watch = on(PreActStage)(lambda agent, env, action: played.append((env.copy(), action)))
    evaluate(agent, entry.env(Wander), 1, seed=3, hook=watch)
    before, controller = agent.state_dict(), agent.controller()
    for _ in range(2):
        controller.reset()
        for env, action in played:
            seen = {"solo": env.state("solo")} if entry.is_game else env.state()
            assert same_state(controller(seen), action)
    assert len(played) > 1 and same_state(before, agent.state_dict())


@every
def test_onnxruntime_gives_predicts_actions_on_1000_observations(entry):
    assert_export_matches(trained(entry), rows=1_000)


NEW_PROCESS = """
import json, sys
import rlcore
from tests.algorithms.entries import ENTRIES, label
from tests.probes import Probe
def actions(entry):
    agent, probe = rlcore.load(f"{sys.argv[1]}/{label(entry)}"), Probe(entry.actions, entry.states)
    return repr([entry.predict(agent, probe.show(s)) for s in range(3)])
print(json.dumps({label(entry): actions(entry) for entry in ENTRIES}))
"""


def test_a_new_process_loads_each_and_gives_the_same_actions(tmp_path, request):
    expected = {}
    for entry in ENTRIES:
        agent, probe = trained(entry), Probe(entry.actions, entry.states)
        agent.save(tmp_path / label(entry))
        actions = [entry.predict(agent, probe.show(s)) for s in range(3)]
        expected[label(entry)] = repr(actions)
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path]
    output = subprocess.check_output(command, cwd=request.config.rootpath)
    assert json.loads(output) == expected


@every
def test_refuses_an_unsuitable_space_by_name(entry):
    states = Probe(states=entry.states).states
    actions = Tuple([Discrete(2), Text(3)])
    with pytest.raises(ValueError, match=rf"{entry.algorithm.__name__} needs .*Text\(1, 3"):
        entry.agent(entry.wrap(Anything(states, actions)))
    with pytest.raises((TypeError, ValueError), match=r"Text\("):
        entry.agent(entry.wrap(Anything(Text(5), entry.actions)))


@every
def test_refuses_an_env_that_it_was_not_built_for(entry):
    agent = entry.agent(entry.env(Wander))
    with pytest.raises(ValueError, match=r"built for the state space"):
        run(agent, entry.wrap(Anything(Discrete(9), entry.actions)))


IMAGE = Box(0, 255, (12, 10, 3), np.uint8)
STATE_SPACES = {
    "discrete": Discrete(4, start=-2),
    "multidiscrete": MultiDiscrete([[2, 3], [4, 2]]),
    "multibinary": MultiBinary([2, 3]),
    "scalar": Box(-1, 1, (), np.float64),
    "image": IMAGE,
    "nested": Dict(
        a=Tuple([Discrete(3), Box(-9, 9, (2, 2))]), b=Dict(view=IMAGE, c=MultiBinary(2))
    ),
    "set and graph": Dict(a=Sequence(Box(-1, 1, (2,))), b=Graph(Box(-1, 1, (2,)), Discrete(2))),
}


@neural
@pytest.mark.parametrize("kind", STATE_SPACES)
def test_takes_every_kind_of_observation(entry, kind, tmp_path):
    def make():
        return entry.wrap(Anything(STATE_SPACES[kind], entry.actions))

    early = {"learning_starts": 56} if "learning_starts" in entry.settings else {}
    agent = entry.agent(make(), **early)
    run(agent, make_vec(make, 2), StopAfterNSteps(64), seed=0)
    assert np.isfinite(agent.policy.learner.loss)
    agent.save(tmp_path / "agent")
    observation = STATE_SPACES[kind].sample()
    action = entry.predict(load(tmp_path / "agent"), observation)
    assert action in entry.actions
    assert same_state(action, entry.predict(agent, observation))


@neural
def test_takes_a_users_network_with_dropout_and_batch_norm(entry, tmp_path):
    def network():
        layers = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Tanh()
        return torch.nn.Sequential(*layers)

    mine = network()
    agent, state = trained(entry, network=mine, layer_norm=False), np.eye(3, dtype=np.float32)
    assert mine[1].num_batches_tracked > 0
    mine.train()
    before, first = weights(agent), entry.predict(agent, state)
    assert all(same_state(entry.predict(agent, state), first) for _ in range(5))
    assert same_state(before, weights(agent))
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"load\(path, network=\.\.\.\)"):
        load(tmp_path / "agent")
    assert same_state(entry.predict(load(tmp_path / "agent", network=network()), state), first)


@neural
def test_acting_in_numpy_matches_torch(entry):
    agent, env = trained(entry), entry.env(Wander)
    observation = agent.policy.observe(env.view("solo") if entry.is_game else env)
    learner = agent.policy.learner
    tensors = torch.utils._pytree.tree_map(torch.from_numpy, observation)
    if "memory" in entry.settings:
        memory = np.random.default_rng(0).normal(size=learner.blank_memory(1, True).shape)
        memory = memory.astype(np.float32)
        plain = learner.model.actor(learner.model.inputs(tensors), torch.from_numpy(memory))
        fast = learner.model.actor.infer(learner.model.inputs.infer(observation), memory)
        assert np.hstack(fast) == pytest.approx(torch.hstack(plain).detach().numpy(), abs=1e-5)
        return
    assert learner.model.actor.infer(learner.model.inputs.infer(observation)) is not None
    plain = learner.model.actor(learner.model.inputs(tensors)).detach().numpy()
    assert learner.outputs(observation) == pytest.approx(plain, abs=1e-5)


@over(entry for entry in ENTRIES if is_continuous(entry))
def test_continuous_actions_are_in_the_envs_units(entry):
    space = Box(np.float32([[0, -100]]), np.float32([[1, -90]]))
    env, taken = Anything(Box(-1, 1, (2,)), space), []
    env.act = lambda action, act=env.act: (taken.append(action), act(action))
    agent = entry.agent(env)
    run(agent, env, StopAfterNSteps(220), seed=0)
    actions = np.array([action for action in taken if action is not None])
    assert all(action in space for action in actions)
    assert (actions.std(axis=0) > 0.1 * (space.high - space.low)).all()
    assert agent.predict(np.zeros((7, 2))).shape == (7, 1, 2)

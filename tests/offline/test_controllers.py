"""`history`, `max_change` and `exogenous`, through agents, controllers, learned envs and ONNX."""

import copy
import json
import pickle

import numpy as np
import onnxruntime
import polars as pl
import pytest
from gymnasium.spaces import Box

from rlcore import Dataset, StopAfterNSteps, evaluate, fit, load, run
from rlcore._base.checks import MistakeError
from rlcore.algorithms import DQN, SAC
from rlcore.envs import make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.offline import BC, CQL, IQL, MOPO, MOPP, TD3BC, AppDataLoader, BehaviourQ, LeaEnv
from rlcore.wrappers import MaxTimeoutEnv
from tests.offline.logs import same_weights
from tests.offline.plant import PI, STATE, Heater, distance, frame, heater_log

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the logged range")
SMALL = {"hidden": (8,), "batch_size": 16, "seed": 0}
READINGS = np.random.default_rng(0).uniform(46, 54, (6, 2)).astype(np.float32)


def fitted(cls, data, steps=4, **settings):
    settings |= {"dynamics_hidden": (8,)} if cls in (MOPO, MOPP) else {}
    fit(agent := cls(data, **SMALL | settings), data, StopAfterNSteps(steps))
    return agent


def played(controller, previous_action=None):
    controller.reset(previous_action=previous_action)
    return np.array([controller(reading) for reading in READINGS])


def by_onnx(agent, path, first=()):
    agent.export(path)
    session, actions = onnxruntime.InferenceSession(path), []
    memory = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    memory[0, : len(first)] = first
    for reading in READINGS:
        action, memory = session.run(None, {"observation": reading[None], "memory": memory})
        actions.append(action[0])
    names = json.loads(session.get_modelmeta().custom_metadata_map["state_names"])
    return np.array(actions), names


@pytest.mark.parametrize("cls", [BC, TD3BC, IQL, CQL, MOPO, MOPP], ids=lambda cls: cls.__name__)
def test_every_algorithm_keeps_the_history_and_the_limit(cls, tmp_path):
    data = heater_log(episodes=10, history=2, max_change=0.3)
    agent = fitted(cls, data, learning_rate=0.3)
    actions = played(agent.controller(), {"Valve": 40})
    moves = abs(np.diff(actions[:, 0].astype(float), prepend=40))
    assert 0.05 < moves.max() <= 0.3
    state = [*READINGS[2], *READINGS[1], *READINGS[0], *actions[1], *actions[0]]
    assert agent.predict(state) == pytest.approx(actions[2])
    sampled = agent.predict(data.observations[:40], greedy=False)
    assert abs(sampled - data.observations[:40, 6:7].astype(float)).max() <= 0.3
    agent.save(tmp_path / "agent")
    assert np.array_equal(played(load(tmp_path / "agent").controller(), [40]), actions)
    if cls is not MOPP:
        exported, names = by_onnx(agent, tmp_path / "a.onnx", [1, 40])
        assert exported == pytest.approx(actions, abs=1e-3) and names == STATE
        assert abs(np.diff(exported[:, 0].astype(float), prepend=40)).max() <= 0.3


def test_a_policy_stays_as_near_to_a_quiet_logs_controller_as_the_log_does(tmp_path):
    data = heater_log(noise=0.01, history=2, max_change=5)
    wild = fitted(TD3BC, data, learning_rate=0.5)
    later = ~np.isin(np.arange(len(data)), data.initial_rows)
    assert abs(wild.predict(data.observations) - data.actions)[later].max() < 0.5
    exported = by_onnx(wild, tmp_path / "a.onnx")[0]
    assert exported == pytest.approx(played(wild.controller()), abs=1e-3)


def test_cloning_a_pi_controller_gives_that_controller():
    clone = fitted(BC, heater_log(noise=0.0, history=1, max_change=5), steps=20)
    theirs, ours = (evaluate(p, Heater(), 5, seed=0).mean for p in (PI(), clone))
    assert ours == pytest.approx(theirs, rel=0.05)


def test_an_agent_keeps_its_own_history_in_a_run_on_lanes(tmp_path):
    data = heater_log(episodes=3, history=1, max_change=1)

    def trained(*stops):
        for stop in stops:
            agent, env = fitted(TD3BC, data, learning_starts=0), make_vec(Heater, 2)
            run(agent, env, StopAfterNSteps(stop), Checkpoint(tmp_path / str(stops)), seed=0)
        return agent

    agent = trained(70)
    rows = agent.trajectory.buffer[np.arange(70)]
    assert np.array_equal(rows.next_observations[:, 2:4], rows.observations[:, :2])
    assert np.array_equal(rows.next_observations[:, 4:], rows.actions)
    assert abs(rows.actions - rows.observations[:, 4:]).max() <= 1
    assert (rows.observations[:, :2] == rows.observations[:, 2:4]).all(1).sum() == 4
    assert same_weights(agent, trained(20, 70))


def test_online_agents_keep_a_history_and_refuse_a_limit(tmp_path):
    agent = fitted(SAC, heater_log(episodes=3, history=1))
    actions = played(agent.controller())
    assert agent.predict([*READINGS[1], *READINGS[0], *actions[0]]) == pytest.approx(actions[1])
    assert by_onnx(agent, tmp_path / "a.onnx")[0] == pytest.approx(actions, abs=1e-3)
    with pytest.raises(MistakeError, match="can't keep to the dataset's max_change"):
        fitted(SAC, heater_log(episodes=3, max_change=1))


def test_discrete_actions_and_texts_have_a_history_too(tmp_path):
    source = frame(episodes=3).with_columns(
        Valve=(pl.col("Valve") > 50).cast(int), Mode=pl.Series(["auto", "manual"] * 45)
    )
    roles = {"episode": "Batch", "history": 1, "exogenous": ["Mode"]}
    data = AppDataLoader(source, [*STATE, "Mode"], ["Valve"], distance, **roles).load()
    controller = (agent := fitted(DQN, data)).controller()
    controller.reset(previous_action=1)
    first = controller({"Temperature": 50, "Set point": 47, "Mode": "Manual"})
    assert first == agent.predict([50, 47, 0, 1] * 2 + [1])
    with pytest.raises(MistakeError, match="only .'auto', 'manual'"):
        controller({"Temperature": 50, "Set point": 47, "Mode": "cascade"})
    (env := LeaEnv(data, **SMALL).train(2)).set_attr("Mode", "auto")
    env.reset()
    assert env.step(1)[0][[2, 3, 6, 7, 8]].tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize("cls", [TD3BC, SAC], ids=lambda cls: cls.__name__)
def test_a_column_that_was_constant_has_no_effect(cls, tmp_path):
    data = heater_log(episodes=3, state=[*STATE, "Pressure"], exogenous=None)
    fitted(cls, data, normalize_observations=True).save(tmp_path / "agent")
    (agent := load(tmp_path / "agent")).export(tmp_path / "a.onnx")
    states = np.float32([[48, 52, 50], [48, 52, 50.01], [48, 52, 900]])
    (exported,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        None, {"observation": states}
    )
    assert np.ptp(agent.predict(states)) == np.ptp(exported) == 0


def test_a_constant_within_a_dict_has_no_effect():
    states = {"level": READINGS, "pressure": np.full((6, 1), 50.1)}
    data = Dataset(states, READINGS[:, :1], np.ones(6), states, np.zeros(6), np.zeros(6))
    agent, moved = fitted(BC, data), states | {"pressure": np.full((6, 1), 50.2)}
    assert np.array_equal(agent.predict(states), agent.predict(moved))


def test_one_seed_fixes_an_agent_whose_model_is_built_late():
    data = heater_log(episodes=10, history=1)
    assert same_weights(fitted(MOPO, data), fitted(MOPO, data))


def test_the_guard_warns_by_column_once_an_excursion(recwarn):
    controller = fitted(BC, heater_log(episodes=10, history=1)).controller()
    for temperature in (50, 90, 91, 50, 10):
        controller({"Temperature": temperature, "Set point": 50})
    said = [str(warning.message)[:44] for warning in recwarn]
    assert said == [f"'Temperature' is {t}, outside the logged rang" for t in (90, 10)]


def test_mistakes_name_their_fix_and_leave_the_history_alone():
    data = heater_log(episodes=3, history=1, max_change=1)
    controller = (agent := fitted(BC, data)).controller()
    expected = played(controller)[:2]
    controller.reset()
    controller(READINGS[0])
    mistakes = {
        "missing, NaN": lambda: controller({"Temperature": np.nan, "Set point": 50}),
        "does not fit": lambda: controller([1, 2, 3]),
        "follows 1 streams": lambda: controller(READINGS),
        "must be an action of": lambda: controller.reset(previous_action=[400]),
        "Use agent.controller": lambda: agent.predict({"Temperature": 50, "Set point": 50}),
        r"max_change=\[1.0\], but": lambda: fit(
            agent, heater_log(history=1, max_change=2), StopAfterNSteps(1)
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(MistakeError, match=message):
            mistake()
    assert controller(READINGS[1]) == expected[1]


def test_a_planner_that_is_handed_its_parts_keeps_the_limit(tmp_path):
    data = heater_log(noise=0.1, episodes=10, history=1, max_change=2)
    parts = {"behaviour": fitted(BC, data), "q": fitted(BehaviourQ, data)}
    planner = MOPP(data).use(dynamics=LeaEnv(data, **SMALL).train(2), **parts)
    planner.save(tmp_path / "planner")
    actions = played(planner.controller(), [50])
    assert np.array_equal(played(load(tmp_path / "planner").controller(), [50]), actions)
    assert abs(np.diff(actions, axis=0)).max() <= 2


def course(env, valve):
    states = [env.reset(seed=3)[0]]
    return np.array(states + [env.step([valve])[0] for _ in range(29)])


def test_a_learned_env_replays_pins_and_limits(tmp_path):
    data = heater_log(history=1, max_change=3)
    LeaEnv(data, **SMALL).train(2).save(tmp_path / "env")
    shut, wide = (course(env := LeaEnv(tmp_path / "env"), valve) for valve in (0, 100))
    logged = data.next_observations[:, 1].reshape(40, -1)
    assert np.array_equal(shut[:, 1], wide[:, 1]) and np.ptp(shut[:, 1]) > 0
    assert (logged == shut[1:, 1]).all(1).any() and wide[-1, 0] > shut[-1, 0] + 8
    assert np.diff(wide[:10, 4]) == pytest.approx(3, abs=1e-4)
    assert np.array_equal(wide[1:, 2:4], wide[:-1, :2])
    MaxTimeoutEnv(env, 99).set_attr("Set point", 45)
    assert env.state()[1] == env.get_attr("Set point") == 45
    assert (course(copy.deepcopy(env), 0)[:, [1, 3]] == 45).all()
    env.set_attr("Set point", None)
    assert np.array_equal(course(env, 0), shut)
    with pytest.raises(MistakeError, match="only .'Set point'. are exogenous"):
        env.set_attr("Temperature", 45)


def test_a_run_in_a_learned_env_resumes_with_its_pins(tmp_path):
    data = heater_log(episodes=10, history=1)

    def last_state(*stops):
        for stop in stops:
            env = LeaEnv(data, **SMALL).train(2)
            pin = DoEveryNSteps(33, lambda t, agent, env: env.set_attr("Set point", t))
            run(PI(), env, StopAfterNSteps(stop), [pin, Checkpoint(tmp_path / str(stops))], seed=0)
        return env.state().tolist()

    assert last_state(40) == last_state(10, 35, 40) and last_state(40)[1] == 33


def test_a_learned_env_is_driven_as_gymnasiums_are():
    env = LeaEnv(heater_log(episodes=3, exogenous=None), **SMALL).train(2)
    state, info = env.reset(seed=0)
    assert state in env.observation_space and env.action_space() == Box(0, 100, (1,))
    twin = pickle.loads(pickle.dumps(env))
    state, reward, terminated, truncated, info = env.step(action := env.action_space.sample())
    twin.act(action)
    assert (state.tolist(), reward, info) == (twin.state().tolist(), twin.reward(), twin.info())
    assert (terminated, truncated) == (False, False)


def test_a_set_point_that_only_stepped_between_episodes_may_step_within_one(tmp_path):
    steady = frame().with_columns(pl.col("Set point").first().over("Batch"))
    roles = {"episode": "Batch", "history": 2, "action_space": Box(0, 100, (1,))}
    data = AppDataLoader(steady, STATE, ["Valve"], distance, **roles).load()
    agent, env = fitted(BC, data, 50), LeaEnv(data, members=2, **SMALL).train(5)
    settled, stepped = [50, 53, 50, 53, 50, 53, 50, 50], [50, 53, 50, 47, 50, 47, 50, 50]
    assert agent.predict(stepped) == pytest.approx(agent.predict(settled), abs=1e-3)
    model = env.dynamics.policy.learner.model.dynamics
    assert model.whitening.gain[[1, 3, 5]].bool().tolist() == [True, False, False]
    actions = by_onnx(agent, tmp_path / "a.onnx")[0]
    assert actions == pytest.approx(played(agent.controller()), abs=1e-2)


def test_a_column_that_stays_ignored_stays_guarded():
    varied = frame().with_columns(Pressure=pl.col("Temperature") + 1)
    roles = {"episode": "Batch", "history": 1, "action_space": Box(0, 100, (1,))}
    first, later = (
        AppDataLoader(log, [*STATE, "Pressure"], ["Valve"], distance, **roles).load()
        for log in (frame(), varied)
    )
    agent = fitted(BC, first)
    with pytest.raises(ValueError, match="'Pressure' was constant .* Fit a new agent"):
        fit(agent, later, StopAfterNSteps(2))
    with pytest.warns(UserWarning, match="Pressure"):
        agent.controller()([50, 50, 52])


def test_a_reading_may_be_written_as_the_log_was():
    log = frame(episodes=4).with_columns(
        Fan=pl.Series(["on", "off"] * 60), Mode=pl.Series(["eco", "fast", "fast"] * 40)
    )
    data = AppDataLoader(log, ["Temperature", "Fan", "Mode"], ["Valve"], distance).load()
    agent = fitted(BC, data)
    for reading in ({"Temperature": 50, "Fan": "On", "Mode": "fast"}, [50, "on", "fast"]):
        assert agent.predict(reading) == agent.predict([50, 1, 0, 1])


def test_a_learned_env_takes_named_actions_and_refuses_bad_ones():
    env = LeaEnv(heater_log(episodes=4), members=2, **SMALL).train(2)
    env.reset()
    (twin := copy.deepcopy(env)).act([40.0])
    env.act({"Valve": 40})
    assert env.state().tolist() == twin.state().tolist()
    for action in ([1, 2], [np.nan]):
        with pytest.raises(MistakeError, match="1 finite number"):
            env.act(action)
    with pytest.raises(MistakeError, match="Did you mean 'Set point'"):
        env.set_attr("Setpoint", 50)

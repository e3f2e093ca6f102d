import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import MistakeError, UsageError
from rlcore.envs import make
from rlcore.hooks.record_dataset import RecordDataset
from rlcore.offline import Data, LeaEnv, benchmark_env, bm_eval, make_agent, make_config, make_ope
from rlcore.policies import Linear

FILE = """\
// A comment.
{
  model: {model_name: 'bc', bc: {hyper_params: {hidden: [8], gamma: 0.9,},},},
  "env.external.data_file_path": "logs/día.csv",
  data: {state: ["x", "same"], action: "u", reward: "rules.py:reward"},
  train: {seed: 3, total_train_steps: 1e3},
}
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "día.csv").write_text("x,same,u\n1,0.1,0\n3,0.1,1\n5,0.1,2\n7,0.1,0\n")
    (tmp_path / "rules.py").write_text("def reward(past_a, s, a, next_s):\n return -next_s[:, 0]")
    (path := tmp_path / "model_config.json5").write_text(FILE, encoding="utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_describes_a_csv_job_from_its_own_folder(job, encoding):
    job.write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    config = make_config(path=job)
    assert (config.train.total_train_steps, config.train.model_dir) == (1000, job.parent / "models")
    assert Data(config).data.rewards.tolist() == [-3, -5, -7]


def test_overrides_win_and_keep_their_neighbours(job):
    rate = {"start": 0.1, "end": 0, "steps": 10}
    given = {"model.bc.hyper_params": {"learning_rate": rate}, "train": {"batch_size": 4}}
    config = make_config(given | {"model.bc.hyper_params.hidden": [4, 4]}, job)
    assert config.model.bc.hyper_params == {"hidden": [4, 4], "gamma": 0.9, "learning_rate": rate}
    agent = make_agent(config)
    assert (agent.settings.hidden, agent.settings.batch_size, agent.settings.seed) == ((4, 4), 4, 3)
    assert agent.settings.learning_rate == Linear(0.1, 0, 10)
    assert make_ope("fqe", from_config=True, agent=agent, config=config).gamma == 0.9
    assert make_ope("fqe", agent=agent, config=config).gamma == 0.99
    assert make_config().model.td3_bc.train_schedule is None


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.total_steps", 1, "no config key 'train.total_steps'.*'train.total_train_steps'"),
        ("trian.seed", 1, "Did you mean 'train'"),
        ("seed", 1, "Did you mean 'train.seed'"),
        ("env.env_name", "x", "Did you mean 'env.external.env_name'"),
        ("model.td3bc.train_schedule", ["d"], "Did you mean 'model.td3_bc'"),
        ("model.model_name", "td3bc", "model.model_name: .*Did you mean 'td3_bc'"),
        ("model.iql.hyper_params.gama", 1, "'model.iql.hyper_params.gamma'"),
        ("model.iql.hyper_params.gamma", 2, "model.iql.hyper_params: gamma must be between"),
        ("model.dynamics.hyper_params.member", 2, "members"),
        ("model.bc.train_schedule", ["dyn"], "each is one of 'd', 'b', 'q', 'agent'"),
        ("model.bc.train_schedule", ["d", "d"], "each at most once"),
        ("eval.fqe.step", 5, "'eval.fqe.steps'"),
        ("train.seed", "one", "train.seed must be a whole number, got 'one'"),
        ("train.batch_size", 0, "at least 1"),
        ("train.seed", -1, "train.seed must be a whole number of at least 0"),
        ("train.model_dir", "", "must be a path"),
        ("data.state", {"x", "y"}, "a list in which each"),
        ("data.reward", 1.5, "or a function"),
        ("train.batch_size", True, "whole number"),
        ("train", 5, "train is a section"),
        ("model", 5, "model is a section"),
        ("env.external.state_normalize", "no", "true or false"),
        ("env.external.reference_scores", [1], r"\[random, expert\]"),
        ("version", 2, "later rlcore"),
        ("imports", ["nowhere.py"], "no file .*nowhere.py"),
    ],
)
def test_a_wrong_key_or_value_is_named(key, value, message):
    with pytest.raises(MistakeError, match=message):
        make_config({key: value})


@pytest.mark.parametrize(
    ("text", "message"),
    [("{train:\n {seed 1}}", "line 2"), ("{a: 1, a: 2}", "Duplicate"), ("[]", "one object")],
)
def test_a_broken_file_is_named(job, text, message):
    job.write_text(text)
    with pytest.raises(UsageError, match=message):
        make_config(path=job)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.external.data_file_path": None}, "Set env.external.data_file_path"),
        ({"data.reward": None}, "needs data.reward"),
        ({"data.action_low": 0}, "with data.action_high"),
        ({"data.action_low": [0, 0], "data.action_high": 1}, "one number, or 1"),
        ({"data.action_low": 2, "data.action_high": 1}, "must not be above"),
    ],
)
def test_data_that_is_not_fully_described(job, overrides, message):
    with pytest.raises(UsageError, match=message):
        Data(make_config(overrides, job))


def test_a_declared_action_space(job):
    def space(**data):
        return Data(make_config({"data": data}, job)).data.action_space()

    assert (space(), space(n_actions=5)) == (Discrete(3), Discrete(5))
    assert space(action_low=0, action_high=100) == Box(0, 100, (1,))


@pytest.mark.parametrize("key", ["randomized", "propensity"])
def test_a_record_of_random_actions_reaches_the_dataset(job, key):
    (job.parent / "logs" / "día.csv").write_text("x,same,u,z\n1,0,0,0.5\n3,0,1,0.25\n5,0,1,1\n")
    data = Data(make_config({f"data.{key}": "z"}, job)).data
    assert getattr(data, key).ravel().tolist() == [0.5, 0.25]


def test_loading_dynamics_that_were_never_trained_names_the_schedule(job):
    with pytest.raises(FileNotFoundError, match="train_schedule"):
        LeaEnv(make_config(path=job)).load()


def test_a_column_that_never_changes_scales_to_zero(job):
    data = Data(make_config(path=job))
    shift, scale = data.state_shift_scale
    scaled = (data.data.observations + shift) * scale
    np.testing.assert_allclose(scaled[:, 0], [-(1.5**0.5), 0, 1.5**0.5])
    assert scaled[:, 1].tolist() == [0, 0, 0]
    config = make_config({"env.external.state_normalize": False}, job)
    assert [part.tolist() for part in Data(config).state_shift_scale] == [[0, 0], [1, 1]]
    assert not make_agent(config).settings.normalize_observations


def test_the_simulator_and_its_scores(tmp_path, monkeypatch, job):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    run(RandomPolicy(), make("CartPole-v1"), StopAfterNSteps(5), RecordDataset(tmp_path / "c-v0"))
    external = {"data_file_path": "c-v0", "reference_scores": [0, 50]}
    config = make_config({"env.external": external, "eval.n_eval_episodes": 3})
    assert len(Data(config).data) == 5
    env = benchmark_env(config, np.full(4, 9), np.full(4, 9))
    score = bm_eval(lambda env: 0, env, config).eval()
    assert (len(score.returns), score.normalized) == (3, pytest.approx(2 * score.mean))
    env.reset()
    assert abs(env.state()).max() <= 0.05
    with pytest.raises(UsageError, match=r"obs_scale has shape \(3,\)"):
        benchmark_env(config, obs_scale=np.ones(3))
    with pytest.raises(UsageError, match="env.external.env_name"):
        benchmark_env(make_config(path=job))
    with pytest.raises(UsageError, match="built for the state space"):
        bm_eval(make_agent(make_config(path=job)), env, config)


def test_numbers_and_paths_of_any_kind_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = {"seed": np.int32(2), "batch_size": np.float32(8), "model_dir": Path("m")}
    data = {"state": (np.str_("x"), np.int64(1), 2.0), "max_gap": 3, "action_low": [0, 0.5]}
    config = make_config({"train": train, "data": data, "env.external.data_file_path": ["a", "b"]})
    assert repr((config.train.seed, config.train.batch_size)) == "(2, 8)"
    assert repr((config.data.max_gap, config.data.action_low)) == "(3.0, (0.0, 0.5))"
    assert config.data.state == ("x", 1, 2) and config.train.model_dir == tmp_path / "m"
    assert config.env.external.data_file_path == (tmp_path / "a", tmp_path / "b")


def test_names_as_json_escapes_them_are_read_whole(job):
    job.write_text(json.dumps({"data": {"state": ["温度", "🔥", "𠀋"]}}))
    assert make_config(path=job).data.state == ("温度", "🔥", "𠀋")


def test_a_config_that_sets_up_one_algorithm_trains_that_one():
    assert make_config({"model.iql.hyper_params.beta": 1}).model.model_name == "iql"
    with pytest.raises(ValueError, match="Set model.model_name"):
        make_config({"model.iql.hyper_params.beta": 1, "model.bc.hyper_params.seed": 1})
    make_config({"model.iql.hyper_params.beta": 1, "model.model_name": "bc"})

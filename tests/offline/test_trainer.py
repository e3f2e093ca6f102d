import json

import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import rlcore
from rlcore._base.checks import UsageError
from rlcore.envs import make
from rlcore.hooks import DoEveryNSteps
from rlcore.offline import BC, Data, LeaEnv, Trainer, bm_eval, make_agent, make_config
from rlcore.offline.trainer import data_checksum

SCRIPT = """
from rlcore.offline import (
    Data, LeaEnv, Trainer, benchmark_env, bm_eval, make_agent, make_config, make_ope
)

kwargs = {"model.model_name": "td3_bc", "model.td3_bc.train_schedule": ["d", "agent"]}
config = make_config(kwargs, path="model_config.json5")   # path is optional
bm_data = Data(config)
s_norm = dict(zip(["obs_shift", "obs_scale"], bm_data.state_shift_scale))
data = bm_data.data
env = benchmark_env(config=config, **s_norm)
lea_env = LeaEnv(config)
agent = make_agent(config=config, env=lea_env, data=data)
evaluator = bm_eval(agent=agent, env=env, config=config)
Trainer(agent=agent, train_data=data, config=config, env=lea_env, evaluator=evaluator).train()
fqe = make_ope("fqe", from_config=True, agent=agent, data=data, config=config).eval()
lea_env = LeaEnv(config)
lea_env.load()
mb = make_ope("mb_ope", from_config=True, agent=agent, data=data, env=lea_env, config=config).eval()
"""
TINY = {"hyper_params": {"hidden": [8]}}
CONFIG = {
    "model": dict.fromkeys(["td3_bc", "bc", "mopo", "mopp", "dynamics", "behaviour", "q"], TINY),
    "env": {"external": {"env_name": "Pendulum-v1", "data_file_path": "pendulum.h5"}},
    "train": {"total_train_steps": 6, "batch_size": 8, "eval_freq": 6, "save_freq": 2},
    "eval": {"n_eval_episodes": 1, "fqe": {"steps": 5, "hidden": [8]}, "mb_ope": {"rollouts": 2}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, rng, rows = make("Pendulum-v1"), np.random.default_rng(0), []
    env.seed(0)
    for step in range(60):
        if step % 10 == 0:
            env.reset()
        state, action = env.state(), rng.uniform(-2, 2, 1)
        env.act(action)
        rows.append((state, action, env.reward(), False, step % 10 == 9))
    with h5py.File("pendulum.h5", "w") as file:
        keys = "observations", "actions", "rewards", "terminals", "timeouts"
        file.update(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    (tmp_path / "model_config.json5").write_text(json.dumps(CONFIG))


class Noting(Trainer):
    """Notes the phases that really run."""

    def train(self):
        self.ran = []
        super().train()
        return self

    def hooks(self, phase):
        self.ran += [phase] * (phase not in self.ran)
        return super().hooks(phase)


def trainer(name="td3_bc", schedule=None, cls=Noting, evaluator=None, **train):
    given = {"model.model_name": name, f"model.{name}.train_schedule": schedule, "train": train}
    config = make_config(given, "model_config.json5")
    return cls(make_agent(config), Data(config).data, config, evaluator=evaluator)


def weights(agent):
    return torch.cat([w.flatten() for w in agent.policy.learner.model.parameters()]).tolist()


@pytest.mark.filterwarnings("ignore:.*estimate can't be trusted")
def test_the_documented_script_runs_and_runs_again(capsys):
    first, again = {}, {}
    exec(SCRIPT, first)
    assert [record.step for record in first["evaluator"].history] == [6]
    assert first["mb"].behaviour_value == pytest.approx(first["data"].episode_returns(0.99).mean())
    assert first["fqe"].low <= first["fqe"].value <= first["fqe"].high
    assert weights(rlcore.load("models/td3_bc.safetensors")) == weights(first["agent"])
    exec(SCRIPT, again)
    assert (again["fqe"], again["mb"]) == (first["fqe"], first["mb"])
    assert capsys.readouterr().out == ""


def test_later_phases_use_earlier_ones_and_none_is_repeated():
    first = trainer("mopp", ["q", "b", "d", "agent"]).train()
    assert first.ran == ["q", "b", "d", "agent"]
    parts = first.agent.policy.learner.model
    assert all(map(torch.equal, parts.q.parameters(), first.q.policy.learner.model.parameters()))
    assert first.train().ran == []
    again = trainer("mopp").train()
    assert (again.ran, weights(again.agent)) == ([], weights(first.agent))
    other = trainer("mopo", ["agent"]).train()
    assert (other.ran, other.agent.policy.learner.handed) == (["agent"], ["dynamics"])
    assert other.train().ran == []


@pytest.mark.parametrize(
    ("name", "schedule", "lacking"),
    [("mopo", ["agent"], "d"), ("mopo", ["agent", "d"], "d"), ("mopp", ["d", "q", "agent"], "b")],
)
def test_a_phase_that_lacks_one_says_which_before_any_work(tmp_path, name, schedule, lacking):
    with pytest.raises(UsageError, match=f'which "{lacking}" trains'):
        trainer(name, schedule).train()
    assert not (tmp_path / "models").exists()


def test_a_broken_phase_resumes_and_a_larger_budget_extends():
    steps = []

    def watch(crash_at=None):
        def step(t, agent, env):
            steps.append(t)
            if t == crash_at:
                raise RuntimeError("power cut")

        return DoEveryNSteps(1, step)

    with pytest.raises(RuntimeError, match="power cut"):
        trainer(schedule=["b", "agent"], evaluator=watch(5)).train()
    assert trainer(schedule=["b", "agent"], evaluator=watch()).train().ran == ["agent"]
    longer = trainer(evaluator=watch(), total_train_steps=8).train()
    assert steps == [1, 2, 3, 4, 5, 6, 7, 8]  # The list is resumed too, as it was at step 4.
    unbroken = trainer(total_train_steps=8, model_dir="other").train()
    assert weights(longer.agent) == weights(unbroken.agent)


def test_a_larger_budget_leaves_the_parts_that_an_agent_rests_on(tmp_path):
    trainer("mopo").train()
    stored = {path: path.read_bytes() for path in (tmp_path / "models").glob("dyn*.safetensors")}
    longer = trainer("mopo", total_train_steps=8).train()
    assert (longer.ran, longer.agent.policy.learner.updates) == (["agent"], 8)
    given = {"model.model_name": "mopo", "model.dynamics.steps": 9, "train.total_train_steps": 8}
    config = make_config(given, "model_config.json5")
    with pytest.raises(UsageError, match="model.dynamics.steps asks for more"):
        Trainer(make_agent(config), Data(config).data, config).train()
    assert stored and all(path.read_bytes() == content for path, content in stored.items())


def test_another_jobs_model_is_neither_reused_nor_overwritten(tmp_path):
    first = trainer("bc").train()
    with pytest.raises(UsageError, match="differ in batch_size.*delete that file"):
        trainer("bc", batch_size=4).train()
    with h5py.File("pendulum.h5", "a") as file:
        file["rewards"][0] = 1
    with pytest.raises(UsageError, match="differ in data"):
        trainer("bc").train()
    assert weights(rlcore.load("models/bc.safetensors")) == weights(first.agent)
    (tmp_path / "models" / "bc.safetensors").unlink()
    assert trainer("bc", batch_size=4).train().agent.policy.learner.updates == 6


def test_a_phase_can_be_overridden():
    class Brief(Trainer):
        def _train_agent(self):
            rlcore.fit(self.agent, self.train_data, rlcore.StopAfterNSteps(2))

    trainer("bc", cls=Brief).train()
    assert rlcore.load("models/bc.safetensors").policy.learner.updates == 2


def test_a_job_is_finished_though_its_note_lacks_a_setting_that_came_later(tmp_path):
    trainer().train()
    note = json.loads((path := tmp_path / "models" / "td3_bc.json").read_text())
    assert "rlcore.offline" not in path.read_text()
    del note["origin"]["tau"], note["origin"]["max_grad_norm"]
    path.write_text(json.dumps(note))
    assert trainer().train().ran == []
    del note["origin"]["hidden"]  # Which is not at its default.
    path.write_text(json.dumps(note))
    with pytest.raises(UsageError, match=r"differ in hidden\."):
        trainer().train()


@pytest.mark.parametrize(
    ("states", "actions", "space", "first_releases"),
    [
        (np.eye(2), [0, 1], None, "721f7cdf"),
        (np.eye(2), [0, 1], Discrete(2, dtype=np.int32), "eb444288"),
        ({"a": np.eye(2), "b": np.arange(2)}, [[0, 1], [1, 0]], MultiDiscrete([2, 2]), "e16d9355"),
    ],
)
def test_data_keeps_the_checksum_that_model_folders_know_it_by(
    states, actions, space, first_releases
):
    data = rlcore.Dataset(states, actions, [0.0, 1.0], states, [0, 1], [0, 0], action_space=space)
    assert data_checksum(data) == first_releases


class Holding(BC):
    limit = 1

    def pre_fit(self, dataset):
        super().pre_fit(dataset)
        self.usual = dataset.actions.mean(0)
        self.seen = getattr(self, "seen", None) or {"updates": 0}


class Calibrated(LeaEnv):
    def train(self, *args, **keywords):
        self.noise = super().train(*args, **keywords).errors().one_step
        return self


class Counting(rlcore.AbstractHook):
    def __init__(self, fail_at=None):
        self.steps, self.fails = [], lambda step: step == fail_at

    def post_act(self, agent, env):
        agent.seen["updates"] += 1
        self.steps.append(agent.seen["updates"])
        if self.fails(len(self.steps)):
            raise ZeroDivisionError


def test_what_subclasses_and_hooks_hold_comes_back_in_a_broken_and_in_a_finished_job():
    given = {"model.model_name": "bc", "model.bc.train_schedule": ["d", "agent"]}
    config = make_config(given, "model_config.json5")
    data = Data(config).data

    def start(fail_at=None, limit=1):
        agent, env = Holding(data, hidden=(8,), batch_size=8), Calibrated(config)
        agent.limit = limit
        hooks = [Counting(fail_at), bm_eval(agent, make("Pendulum-v1"), config)]
        return Noting(agent, data, config, env, hooks).train()

    with pytest.raises(ZeroDivisionError):
        start(fail_at=5)
    resumed, finished = start(), start(limit=2)
    assert (resumed.ran, finished.ran, finished.agent.limit) == (["agent"], [], 2)
    for job in (resumed, finished):
        assert job.agent.seen == {"updates": 6} and job.evaluator[0].steps == [1, 2, 3, 4, 5, 6]
        assert job.agent.usual == data.actions.mean(0)
        assert job.env.noise.tolist() == job.env.errors().one_step.tolist()
    assert finished.evaluator[1].history == resumed.evaluator[1].history != []


@pytest.mark.parametrize("name", ["_train_behavour", "train_agent", "_train_dynamic"])
def test_a_misspelt_phase_is_named(name):
    with pytest.raises(ValueError, match=f"never calls Mine.{name}. Name it _train_"):
        type("Mine", (Trainer,), {name: lambda self: None})
    type("Mine", (Trainer,), {"_train_agent_once": lambda self: None, "_train_v": None})


def test_d2cs_spelling_of_a_phase_is_called():
    class Spelt(Trainer):
        def _train_behavior(self):
            super()._train_behaviour()
            self.was_called = True

    (job := trainer("bc", ["b"], Spelt)).train()
    assert job.was_called and job.behaviour.policy.learner.updates


def test_settings_for_a_part_that_the_trainer_hands_over_are_refused():
    given = {"model.model_name": "mopo", "model.mopo.hyper_params.dynamics_members": 3}
    config = make_config(given, "model_config.json5")
    with pytest.raises(ValueError, match="Set model.dynamics.hyper_params.members"):
        Trainer(make_agent(config), Data(config), config).train()


def test_another_held_out_share_or_a_damaged_note_is_refused(tmp_path):
    trainer(schedule=["d"]).train()
    (other := trainer(schedule=["d"])).env.held_out = 0.5
    with pytest.raises(UsageError, match="differ in held_out"):
        other.train()
    (tmp_path / "models" / "dynamics.json").write_text('{"format": "rlcore.phase"}')
    with pytest.raises(UsageError, match="is damaged"):
        trainer(schedule=["d"]).train()


def test_one_bound_serves_every_action_of_an_hdf5_file():
    with h5py.File("pendulum.h5", "a") as file:
        del file["actions"]
        file["actions"] = np.zeros((60, 3))
    config = make_config({"data.action_low": -3, "data.action_high": 3}, "model_config.json5")
    assert Data(config).data.action_space() == Box(-3, 3, (3,))


def test_a_simulator_is_no_env_for_make_agent():
    with pytest.warns(UserWarning, match="has no effect. Give a simulator to bm_eval"):
        make_agent(make_config(path="model_config.json5"), make("Pendulum-v1"))

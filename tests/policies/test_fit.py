import csv
import io

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from rlcore import (
    AbstractHook,
    Dataset,
    PostEpisodeStage,
    RandomPolicy,
    StopAfterNEpisodes,
    StopAfterNSteps,
    StopOnReturn,
    current_run,
    on,
    run,
)
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.algorithms import DQN, PQN, SAC, TD3
from rlcore.hooks import (
    Checkpoint,
    CSVLog,
    DoEveryNEpisodes,
    DoEveryNSteps,
    Evaluate,
    Progress,
    RecordVideo,
    TensorBoard,
    TotalRewardPerEpisode,
)
from rlcore.policies.fitting import fit
from tests.algorithms.entries import same_state, weights
from tests.offline.logs import Tank, log, same_weights, tank_log, two_steps

SMALL = {"hidden": (16,), "batch_size": 16, "buffer_size": 100}
TANK = tank_log(5)


class Stages(AbstractHook):
    def __init__(self):
        self.seen = []

    def __call__(self, stage, agent, env, *args):
        self.seen.append((stage.method, current_run().step, agent.policy.learner.updates))
        assert env is TANK and current_run().learning


def test_a_step_is_one_update_and_post_act_follows_it():
    hook = Stages()
    assert fit(TD3(TANK, **SMALL), TANK, StopAfterNSteps(2), hook) is hook
    steps = [("post_act", 1, 1), ("post_act", 2, 2)]
    assert hook.seen == [("pre_experiment", 0, 0), *steps, ("post_experiment", 2, 2)]


def test_post_experiment_runs_after_an_exception():
    hook = Stages()
    with pytest.raises(ZeroDivisionError):
        fit(TD3(TANK, **SMALL), TANK, lambda agent, data: 1 / 0, hook)
    assert hook.seen[-1] == ("post_experiment", 1, 1)


@pytest.mark.parametrize("settings", [{}, {"prioritized": True}])
def test_dqn_finds_the_exact_values(settings):
    data = two_steps()
    agent = DQN(data, gamma=0.9, learning_rate=5e-3, hidden=(32,), **settings)
    fit(agent, data, StopAfterNSteps(1_100), seed=0)
    q = agent.policy.learner.outputs(np.array([[0], [1]], np.float32))
    assert q == pytest.approx(np.array([[2.8, 2.8], [0, 2]]), abs=0.01)


@pytest.mark.parametrize("cls", [SAC, TD3])
def test_online_agents_fit_and_then_go_on_online(cls):
    agent = cls(Tank(), normalize_observations=True, learning_starts=5, **SMALL)
    fit(agent, TANK, StopAfterNSteps(10), seed=0)
    scaled = agent.policy.learner.model.inputs(torch.from_numpy(TANK.observations))
    assert scaled[:, 0].std().item() == pytest.approx(1, abs=0.2)
    assert len(agent.trajectory) == 0
    assert agent.predict({"Pressure": 7, "Level": 450}) == agent.predict([450, 7])
    run(agent, Tank(), StopAfterNSteps(10))
    assert agent.policy.learner.updates == 16 and len(agent.trajectory) == 10


def test_an_agent_may_have_wider_bounds_than_the_log_but_not_narrower():
    narrow, wide = (log([(0, 0.5, 1, 0, "end")], Box(-b, b, (1,))) for b in (1, 2))
    agent = TD3(wide, **SMALL)
    fit(agent, narrow, StopAfterNSteps(1))
    assert agent.policy.learner.updates == 1
    with pytest.raises(UsageError, match="action space"):
        fit(TD3(narrow, **SMALL), wide, StopAfterNSteps(1))


def test_reward_transform_shapes_what_is_learned_and_leaves_the_data():
    data = log([(0, 0, 1, 0, "end")], Discrete(1))
    agent = DQN(data, reward_transform=lambda r: -r, learning_rate=1e-2, **SMALL)
    fit(agent, data, StopAfterNSteps(150), seed=0)
    assert agent.policy.learner.outputs(data.observations).item() == pytest.approx(-1, abs=0.02)
    assert data.rewards.tolist() == [1]


def test_logs_progress_and_evaluation_work(tmp_path):
    shown, evaluation = io.StringIO(), Evaluate(Tank(), every=5, episodes=1)
    logs = [CSVLog(tmp_path / "log.csv", every=5), TensorBoard(tmp_path, every=5)]
    hooks = [Progress(file=shown), *logs, evaluation]
    stop = StopAfterNSteps(100) | evaluation.plateau(2)
    assert fit(TD3(TANK, **SMALL), TANK, stop & StopAfterNSteps(1), hooks, seed=0)[3] is evaluation
    assert [record.step for record in evaluation.history][:3] == [5, 10, 15]
    assert f"step {evaluation.history[-1].step}" in shown.getvalue()
    cells = {cell for row in csv.reader((tmp_path / "log.csv").open()) for cell in row}
    assert {"train/loss", "eval/return"} <= cells


def test_a_fit_inside_a_run_still_learns():
    agent = TD3(TANK, **SMALL)
    inner = DoEveryNSteps(2, lambda t, *_: fit(agent, TANK, StopAfterNSteps(3)))
    run(RandomPolicy(), Tank(), StopAfterNSteps(4), inner)
    assert agent.policy.learner.updates == 6


def test_a_script_that_fits_and_then_runs_resumes_in_either(tmp_path):
    def script(folder, fail_at=None):
        agent = SAC(TANK, learning_starts=2, **SMALL)
        crash = DoEveryNSteps(1, lambda t, *_: 1 / (t != fail_at))
        hooks = [crash, Checkpoint(tmp_path / folder, every=4)]
        fit(agent, TANK, StopAfterNSteps(10), hooks, seed=0)
        run(agent, Tank(), StopAfterNSteps(10), hooks, seed=1)
        return agent

    for step in (6, 16):
        with pytest.raises(ZeroDivisionError):
            script("broken", step)
    assert same_weights(script("broken"), script("whole"))


@pytest.mark.parametrize(
    ("stop", "hook"),
    [
        (StopAfterNEpisodes(1), None),
        (StopAfterNSteps(1) | StopOnReturn(0), None),
        (StopAfterNSteps(1), TotalRewardPerEpisode()),
        (StopAfterNSteps(1), [Progress() + DoEveryNEpisodes(1, print)]),
        (StopAfterNSteps(1), on(PostEpisodeStage)(lambda agent, env: None)),
        (StopAfterNSteps(1), RecordVideo("never.gif")),
    ],
)
def test_what_waits_for_episodes_is_refused(stop, hook):
    with pytest.raises(UsageError, match="waits for episodes"):
        fit(TD3(TANK, **SMALL), TANK, stop, hook)


def test_mistakes_name_their_fix():
    agent, stop = TD3(TANK, **SMALL), StopAfterNSteps(1)
    mistakes = {
        "swapped": (TANK, agent, stop),
        "use run": (agent, Tank(), stop),
        "StopAfterNSteps": (agent, TANK, 100),
        "needs an Agent": (RandomPolicy(), TANK, stop),
        "own latest steps": (PQN(two_steps()), two_steps(), stop),
        "snapshot": (agent.snapshot(), TANK, stop),
        "state space": (agent, two_steps(), stop),
        "no env to copy": (agent, TANK, stop, Evaluate()),
        "n_steps=1": (TD3(TANK, n_steps=2, reward_transform=abs, **SMALL), TANK, stop),
    }
    for message, arguments in mistakes.items():
        with pytest.raises((UsageError, UsageTypeError), match=message):
            fit(*arguments)
    assert agent.policy.learner.updates == 0


def test_fit_replays_the_rows_with_large_errors_more_often_and_resumes(tmp_path):
    states, done = np.eye(50, dtype=np.float32), np.ones(50, bool)
    rewards = np.append(100.0, np.zeros(49))
    data = Dataset(
        states,
        np.zeros(50, int),
        rewards,
        states,
        terminated=done,
        truncated=~done,
        action_space=Discrete(2),
    )

    def fitted(folder, steps):
        agent = DQN(data, hidden=(4,), batch_size=16, prioritized=True, priority_alpha=1)
        fit(agent, data, StopAfterNSteps(steps), Checkpoint(tmp_path / folder), seed=0)
        return agent

    fitted("parts", 10)
    resumed, whole = fitted("parts", 30), fitted("whole", 30)
    assert same_state(weights(resumed), weights(whole))
    assert (whole.trajectory.dataset_sampler.sample(data.buffer).indices == 0).mean() > 0.5

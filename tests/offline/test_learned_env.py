import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env as check_gymnasium

from rlcore import RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore._base.checks import UsageError
from rlcore.envs import check_env, make_vec, to_gymnasium
from rlcore.hooks import Checkpoint, DoEveryNSteps, TotalRewardPerEpisode
from rlcore.offline import BC
from rlcore.offline.learned_env import LeaEnv
from rlcore.wrappers import MaxTimeoutEnv
from tests.offline.logs import controller, log, same_weights, tank_log, three_steps, two_steps

TANK = tank_log()
SMALL = {"hidden": (32, 32), "members": 3, "batch_size": 64, "learning_rate": 5e-3}


@pytest.fixture(scope="module")
def env():
    return LeaEnv(TANK, **SMALL).train(500, seed=0)


def test_it_predicts_in_raw_units_and_a_constant_stays(env):
    env.seed(0)
    env.reset()
    before = env.state()
    assert before.tolist() in TANK.observations[TANK.initial_rows].tolist()
    env.act(np.array([60.0]))
    assert env.state()[0] == pytest.approx(before[0] + 10, abs=2) and env.state()[1] == 7
    assert env.reward() == pytest.approx(-(((before[0] - 490) / 50) ** 2), abs=0.3)


def test_it_reports_held_out_errors(env):
    errors = env.errors(steps=50)
    assert errors.held_out and errors.steps == 10
    assert 0 < errors.one_step[0] < errors.many_steps[0] < errors.unchanged[0] / 10
    assert errors.one_step[1] == errors.many_steps[1] == 0
    assert "held-out" in str(errors) and "Level" in str(errors)
    assert not LeaEnv(three_steps(), **SMALL).train(1).errors().held_out


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_it_is_an_env_like_any_other(env):
    check_env(env)
    check_gymnasium(to_gymnasium(env.copy()), skip_render_check=True)
    assert evaluate(controller(0.5), env, 2).lengths == [10, 10]
    assert evaluate(RandomPolicy(), MaxTimeoutEnv(env, 3), 1).lengths == [3]
    assert evaluate(RandomPolicy(), make_vec(env.copy, 2), 2).lengths == [10, 10]
    assert env.copy().dataset is TANK


def test_the_members_disagree_away_from_the_data(env):
    def doubt(level):
        env.reset()
        env._state = np.array([level, 7], np.float32)
        env.act(np.array([50.0]))
        return env.info()["disagreement"]

    assert doubt(1500) > 5 * doubt(500)


def test_it_learns_termination_and_discrete_actions():
    env = LeaEnv(two_steps(), **SMALL).train(400, seed=0)
    for action in (0, 1):
        result = evaluate(lambda env, action=action: action, env, 5, seed=0)
        assert result.mean == pytest.approx(1 + 2 * action, abs=0.1) and env.is_terminated()


def test_the_datasets_functions_give_reward_and_termination():
    data = three_steps(
        reward_function=lambda past_a, s, a, next_s: (a - past_a)[:, 0],
        done_function=lambda past_a, s, a, next_s: next_s[:, 0] > 1.5,
    )
    env, seen = LeaEnv(data, **SMALL).train(1), []
    env.reset()
    for action in (-1, 0.5):
        env.act(np.array([action]))
        seen.append((env.state().item(), env.reward(), env.is_terminated()))
    assert seen == [(1, 0, False), (2, 1.5, True)]
    with pytest.raises(UsageError, match="finite number for each"):
        run(RandomPolicy(), LeaEnv(data, reward_function=lambda *_: np.nan, **SMALL).train(1))


def test_it_saves_and_loads_with_or_without_its_data(env, tmp_path):
    env.save(tmp_path / "env")
    expected = evaluate(controller(0.5), env, 2, seed=0).returns
    for other in (
        LeaEnv(tmp_path / "env"),
        LeaEnv(TANK).load(tmp_path / "env"),
        LeaEnv(TANK, tmp_path / "env").load(),
    ):
        assert evaluate(controller(0.5), other, 2, seed=0).returns == expected
    with pytest.raises(UsageError, match="state space"):
        LeaEnv(three_steps()).load(tmp_path / "env")
    BC(TANK).save(tmp_path / "agent")
    with pytest.raises(UsageError, match="not a LeaEnv"):
        LeaEnv(tmp_path / "agent")


def test_training_and_playing_resume_exactly(tmp_path):
    def script(folder, fail_at=None):
        crash = DoEveryNSteps(1, lambda t, *_: 1 / (t != fail_at))
        hooks, returns = [crash, Checkpoint(tmp_path / folder, every=4)], TotalRewardPerEpisode()
        env = LeaEnv(TANK, **SMALL).train(8, hooks, seed=0)
        run(RandomPolicy(), env, StopAfterNSteps(10), [*hooks, returns], seed=0)
        return env.dynamics, returns.rewards

    for step in (6, 14):
        with pytest.raises(ZeroDivisionError):
            script("broken", step)
    resumed, whole = script("broken"), script("whole")
    assert same_weights(resumed[0], whole[0]) and resumed[1] == whole[1] != []


def test_mistakes_name_their_fix():
    masks = np.array([[1, 0]], bool)
    mistakes = {
        "not trained": lambda: run(RandomPolicy(), LeaEnv(TANK)),
        "which file": lambda: LeaEnv(TANK).load(),
        "Box of measurements": lambda: LeaEnv(two_steps(state_space=Discrete(3))),
        "has masks": lambda: LeaEnv(
            log([(0, 0, 0, 0, "end")], Discrete(2), masks=masks, next_masks=masks)
        ),
        "at least 2": lambda: LeaEnv(log([(0, 0, 0, 0, "end")], Box(0, 1, (1,))), members=1),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=message):
            mistake()


def test_settings_beside_a_file_take_effect_or_are_warned_of(env, tmp_path):
    env.save(path := tmp_path / "env")
    still = LeaEnv(TANK, learning_rate=0).load(path).train(2)
    pairs = (e.dynamics.policy.learner.model.dynamics.body.parameters() for e in (env, still))
    assert all(a.equal(b) for a, b in zip(*pairs, strict=True))
    LeaEnv(path, **SMALL)
    with pytest.raises(ValueError, match="member has no effect. Did you mean 'members'"):
        LeaEnv(path, member=3)

"""`ObservationFunctionEnv` on single envs and on lanes, and `central_critic_observer`."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.spaces import Box, Discrete

from rlcore import RandomPolicy, StopAfterNSteps, evaluate, run
from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs import TicTacToeEnv, TwoStepGameEnv, VectorEnv, check_env, make_vec
from rlcore.wrappers import ObservationFunction, ObservationFunctionEnv, central_critic_observer
from rlcore.wrappers.central_critic import flatten
from tests.envs.toys import SPACES, Counter, Noise, Shifts, restored, started

BOTH = {"a": 0, "b": 0}


class Pair(Shifts):
    def __init__(self, length=2):
        super().__init__(a=(0, length), b=(0, length))

    def state(self, player=None):
        return self.t + {"a": 1, "b": 2}[player]


class PairInAWorld(Pair):
    def global_state(self):
        return 101 + self.t


class WithGlobal(ObservationFunction):
    def __call__(self, agent_obs, **kw):
        shared = agent_obs.pop("global_state")
        return {player: [obs, shared] for player, obs in agent_obs.items()}


class BatchedWithGlobal(ObservationFunction):
    batched = True

    def __init__(self):
        self.sizes = []

    def __call__(self, agent_obs, **kw):
        shared = agent_obs.pop("global_state")
        self.sizes.append(len(shared))
        return {player: np.stack([obs, shared], axis=1) for player, obs in agent_obs.items()}


@pytest.mark.parametrize("fn", [WithGlobal, WithGlobal(), BatchedWithGlobal])
def test_the_global_state_is_merged_in_up_to_the_final_step(fn):
    env = ObservationFunctionEnv(PairInAWorld(1), fn)
    assert env.state_space("a").shape == (2,)
    env.reset()
    assert {p: list(state) for p, state in env.state().items()} == {"a": [1, 101], "b": [2, 101]}
    env.act(BOTH)
    assert env.is_done() and list(env.view("b").state()) == [3, 102]


def test_players_share_observations():
    def share(obs):
        return {
            "a": {"self": obs["a"], "other": obs["b"]},
            "b": {"self": obs["b"], "other": obs["a"]},
        }

    env = started(ObservationFunctionEnv(Pair(), share))
    assert env.state() == {"a": {"self": 1, "other": 2}, "b": {"self": 2, "other": 1}}
    check_env(env, steps=5)


@pytest.mark.parametrize("fn", [lambda o, env: {None: env.t}, lambda o, **kw: {None: kw["env"].t}])
def test_the_env_comes_by_keyword(fn):
    env = ObservationFunctionEnv(Counter(first=50), fn, Discrete(9))
    assert (env.child(0).state(), env.state_space()) == (1, Discrete(9))


def lacks_b(obs):
    return {"a": 0}


def grows(obs):
    return {"a": 0, "b": [0] * obs["b"]}


def changes_keys(obs):
    return {"a": 0, "b": {obs["b"]: 0}}


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("fn", [lacks_b, grows, changes_keys])
def test_a_bad_result_names_the_player(fn, lanes):
    with pytest.raises(UsageError, match=f"{fn.__name__} returned .*player 'b'"):
        run(RandomPolicy(), ObservationFunctionEnv(make_vec(Pair, 2) if lanes else Pair(), fn))


@pytest.mark.parametrize("lanes", [False, True])
def test_a_batched_result_needs_its_axis_of_lanes(lanes):
    def fn(obs):
        return {"a": obs["a"], "b": 0}

    fn.batched = True
    with pytest.raises(UsageError, match="player 'b'"):
        ObservationFunctionEnv(make_vec(Pair, 2) if lanes else Pair(), fn).reset()


def test_what_is_no_function_or_no_dict_is_refused():
    with pytest.raises(UsageTypeError, match="must be a function"):
        ObservationFunctionEnv(Pair(), None)
    with pytest.raises(UsageTypeError, match="must return a dict"):
        ObservationFunctionEnv(Pair(), list).reset()
    with pytest.raises(NotImplementedError, match="must define"):
        ObservationFunctionEnv(Pair(), ObservationFunction).reset()


def test_a_subclass_may_have_its_own_constructor():
    class Zeros(ObservationFunctionEnv):
        def __init__(self, size, *, of):
            super().__init__(of, lambda obs: dict.fromkeys(obs, np.zeros(size)))

    assert Zeros(3, of=Pair()).state("a").shape == (3,)


def uneven_lanes(fn):
    lengths = iter([1, 3, 3])
    return ObservationFunctionEnv(make_vec(lambda: PairInAWorld(next(lengths)), 3), fn)


@pytest.mark.parametrize("fn", [WithGlobal, BatchedWithGlobal])
def test_lanes_show_the_results_through_single_resets(fn, tmp_path):
    env = uneven_lanes(fn)
    assert isinstance(env, VectorEnv) and env.state_space("a").shape == (2,)
    env.reset()
    env.act({"a": [0] * 3, "b": [0] * 3})
    assert env.is_done().tolist() == [True, False, False]
    assert env[0].view("a").state().tolist() == [2, 102]
    env.reset([0])
    twins = env.copy(), pickle.loads(pickle.dumps(env)), restored(env, uneven_lanes(fn), tmp_path)
    for each in (*twins, env):
        assert each.state("b").tolist() == [[2, 101], [3, 102], [3, 102]]
        each.act({"a": [0] * 3, "b": [0] * 3})
        assert each.get_attr("t") == [1, 2, 2] and each[1].global_state() == 103
    assert list(env[1].copy().child(BOTH).state("a")) == [4, 104]


def test_a_batched_function_gets_all_lanes_in_one_call():
    env = uneven_lanes(fn := BatchedWithGlobal())
    env.reset()
    env.act({"a": [0] * 3, "b": [0] * 3})
    assert fn.sizes == [3, 3]


def test_a_gymnasium_vector_env_keeps_its_episodes():
    def build():
        return gymnasium.make_vec("CartPole-v1", 3)

    env = ObservationFunctionEnv(build(), lambda obs: {None: obs[None][:2]})
    expected = evaluate(lambda env: 0, build(), 6, seed=0).lengths
    assert list(evaluate(lambda env: 0, env, 6, seed=0).lengths) == list(expected)
    assert np.array_equal(env.state()[env.active], env.env.state()[env.active, :2])


@pytest.mark.parametrize("lanes", [False, True])
def test_the_central_critic_sees_the_others(lanes):
    inner = make_vec(TwoStepGameEnv, 2) if lanes else TwoStepGameEnv()
    env = ObservationFunctionEnv(inner, central_critic_observer)
    space = env.state_space(1)
    assert [*space] == ["own_obs", "opponent_obs", "opponent_action"]
    assert space["own_obs"] == Discrete(8) and space["opponent_obs"] == Box(0, 1, (8,))
    env.reset()
    env.act({0: [1, 1], 1: [0, 0]} if lanes else {0: 1, 1: 0})
    state = (env[1] if lanes else env).state(1)
    expected = {"own_obs": 6, "opponent_obs": np.eye(8)[2], "opponent_action": [0, 0]}
    assert trees.same(state, expected) and state in space
    run(RandomPolicy(), env, StopAfterNSteps(10))


def test_the_central_critic_keeps_its_layout_as_players_come_and_go():
    single = started(ObservationFunctionEnv(Shifts(), central_critic_observer))
    lanes = ObservationFunctionEnv(make_vec(Shifts, 1), central_critic_observer)
    lanes.reset()
    seen = []
    while not single.is_done():
        assert trees.same(single.state("b"), lanes[0].state("b"))
        seen.append(single.state("b")["opponent_obs"].reshape(2, 20).argmax(axis=1).tolist())
        lanes.act({player: [0] for player in single.active_players()})
        single.act(dict.fromkeys(single.active_players(), 0))
    assert seen == [[1, 0], [2, 0], [3, 0], [0, 4], [0, 5]]


def test_the_central_critic_takes_turns_and_needs_players():
    check_env(ObservationFunctionEnv(TicTacToeEnv(), central_critic_observer), steps=12)
    with pytest.raises(UsageError, match="several players"):
        ObservationFunctionEnv(Counter(), central_critic_observer)


@pytest.mark.parametrize("kind", SPACES)
def test_batched_flattening_agrees_with_gymnasium(kind):
    space, env = SPACES[kind], make_vec(lambda: Noise(SPACES[kind]), 3)
    env.seed(0)
    env.reset()
    expected = [gym.flatten(space, lane.state()) for lane in env]
    assert np.array_equal(flatten(space, env.state()), np.array(expected, np.float32))


def test_the_built_in_function_can_be_called_directly():
    seen = central_critic_observer({"a": 1, "b": np.array([2, 3]), "global_state": 9})
    assert list(seen) == ["a", "b"] and seen["a"]["own_obs"] == 1
    assert seen["a"]["opponent_obs"].tolist() == [2, 3] and seen["b"]["opponent_obs"] == [1]
    assert seen["a"]["opponent_action"].tolist() == [0]
    seen = central_critic_observer({0: 0, 1: 4}, env=TwoStepGameEnv())
    assert seen[0]["opponent_obs"].argmax() == 4 and seen[0]["opponent_action"].shape == (2,)

"""A wrapper round lanes gives what lanes of wrapped envs give."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlcore import AbstractHook, RandomPolicy, ResetAfterNSteps, StopAfterNSteps, evaluate, run
from rlcore import wrappers as w
from rlcore._base import trees
from rlcore._base.checks import MistakeError
from rlcore.algorithms import MAPPO
from rlcore.envs import IllegalActionError, TicTacToeEnv, VectorEnv, check_env, make, make_vec
from rlcore.hooks import Checkpoint, Evaluate, RewardsPerEpisode
from tests.envs.arrays import Corridor, Corridors
from tests.envs.test_arrays import corridors
from tests.envs.toys import SPACES, Leaving, Noise
from tests.hooks.resuming import Crash, Trap
from tests.wrappers.test_every_wrapper import AT_ONCE, SINGLE, WRAPPERS, wrap


class Seen(AbstractHook):
    lane_aware = True

    def __init__(self):
        self.lines = []

    def pre_episode(self, agent, env):
        self.post_act(agent, env)

    def post_act(self, agent, env):
        for args in [(player,) for player in env.players()] or [()]:
            self.lines.append(
                (env.reward(*args), env.is_terminated(*args), env.is_truncated(*args))
            )
            if not args or args[0] in env.active_players():
                state = [np.asarray(leaf).tolist() for leaf in trees.leaves(env.state(*args))]
                self.lines.append((env.lane, state, env.info(*args), env.legal_action_space(*args)))


def played(env, *hooks, reset=None, steps=30):
    hooks = run(RandomPolicy(), env, StopAfterNSteps(steps), [Seen(), *hooks], reset, seed=0)
    return hooks[0].lines


def both(wrapping, build):
    inside, around = make_vec(lambda: wrapping(build()), 3), wrapping(make_vec(build, 3))
    assert isinstance(around, VectorEnv)
    for player in inside.players() or [None]:
        assert around.state_space(player) == inside.state_space(player)
        assert around.action_space(player) == inside.action_space(player)
    return inside, around


@pytest.mark.parametrize("kind", SINGLE | AT_ONCE)
@pytest.mark.parametrize("name", WRAPPERS)
def test_each_wrapper_equals_wrapping_each_lane(name, kind):
    inside, around = both(lambda env: wrap(name, env), (SINGLE | AT_ONCE)[kind])
    assert played(around, reset=ResetAfterNSteps(4)) == played(inside, reset=ResetAfterNSteps(4))
    assert repr(around).startswith(f"{name}(VectorEnv(3")


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("name", ["FlattenStateEnv", "StackFramesEnv"])
def test_every_kind_of_state_is_reshaped(name, space):
    inside, around = both(lambda env: wrap(name, env), lambda: Noise(SPACES[space]))
    assert played(around, steps=12) == played(inside, steps=12)


def tower(env):
    for name in WRAPPERS:
        env = wrap(name, env)
    return w.RepeatActionEnv(w.MaxTimeoutEnv(w.StackFramesEnv(env, 2), 5), 2)


@pytest.mark.parametrize("kind", ["masked", "shifts"])
def test_a_tower_of_them_evaluates_copies_and_resumes(kind, tmp_path):
    build = (SINGLE | AT_ONCE)[kind]
    inside, around = both(tower, build)
    judges = [Evaluate(every=12, episodes=2) for _ in range(2)]
    whole = played(inside, judges[0])
    assert played(around, judges[1]) == whole and judges[0].history == judges[1].history
    for twin in around.copy(), copy.deepcopy(around), pickle.loads(pickle.dumps(around)):
        assert played(twin) == whole
    check_env(around, steps=8)
    with pytest.raises(Crash):
        played(tower(make_vec(build, 3)), Checkpoint(tmp_path, 9), Trap(21))
    assert played(tower(make_vec(build, 3)), Checkpoint(tmp_path, 9), Trap()) == whole


def batched(f):
    f.batched = True
    return f


@pytest.mark.parametrize(
    ("wrapper", "for_one", "for_all"),
    [
        (w.StateTransformedEnv, lambda s: s[:1], batched(lambda s: s[:, :1])),
        (w.RewardTransformedEnv, lambda r: 1 if r > 0 else -1, np.sign),
        (w.RewardOverriddenEnv, lambda e: e.state()[0], batched(lambda e: e.state()[:, 0])),
        (w.ActionTransformedEnv, lambda a: [2, 1, 0][a], batched(lambda a: 2 - a)),
        (
            w.LegalActionsEnv,
            lambda e: [e.state()[1] > 2, True, True],
            batched(lambda e: e.state()[:, 1:] > [2, -1, -1]),
        ),
    ],
)
def test_a_batched_function_gets_whole_arrays(wrapper, for_one, for_all):
    expected = played(wrapper(corridors(3), for_one))
    assert played(wrapper(Corridors(3), for_all)) == expected
    assert played(wrapper(Corridors(3), for_one)) == expected


def test_a_function_for_all_lanes_is_told_to_say_so():
    with pytest.raises(IndexError, match="set its `batched` to True"):
        w.StateTransformedEnv(Corridors(3), lambda s: s[:, 0]).reset()
    with pytest.raises(IllegalActionError, match="sent an illegal action.* in lane 0"):
        played(w.ActionTransformedEnv(make_vec("CartPole-v1", 2), batched(lambda a: a + 2)))


def test_actions_repeat_in_an_array_env_as_in_separate_ones():
    options = {"low": 0.02, "high": 0.02}
    lanes = (make_vec("CartPole-v1", 5, arrays=a, reset_options=options) for a in (True, False))
    fast, slow = (played(w.RepeatActionEnv(w.StackFramesEnv(env, 2), 4), steps=60) for env in lanes)
    assert fast[::2] == slow[::2] and {reward for reward, *_ in fast[::2]} >= {0, 2, 4}
    np.testing.assert_allclose([s[1] for s in fast[1::2]], [s[1] for s in slow[1::2]], atol=1e-6)


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_gymnasiums_vector_envs_are_wrapped_too(mode):
    def native():
        return gymnasium.make_vec("CartPole-v1", 3, mode)

    bare, stacked = played(native(), steps=90), played(w.StackFramesEnv(native(), 2), steps=90)
    assert bare[::2] == stacked[::2] and any(ended for _, ended, _ in bare[::2])
    latest = {}
    for (paid, *_), (lane, [state], *_), (_, [frames], *_) in zip(
        bare[::2], bare[1::2], stacked[1::2], strict=True
    ):
        assert frames == [latest[lane] if paid else state, state]
        latest[lane] = state


class Momentum(w.AbstractEnvWrapper):
    """Shows the sum of the episode's states, and forbids going left twice."""

    batched = True

    def __init__(self, env, bonus=0.5):
        super().__init__(env)
        self.bonus, self.sum, self.last = bonus, np.zeros((self.n, 2)), np.ones(self.n, int)

    def reset(self, lanes):
        super().reset(lanes)
        self.sum[lanes], self.last[lanes] = self.env.state()[lanes], 1

    def act(self, action):
        self.env.act(action)
        self.sum, self.last = self.sum + self.env.state(), action.copy()

    def state(self):
        return self.sum

    def state_space(self):
        return Box(0, 999, (2,))

    def reward(self):
        return self.env.reward() + self.bonus

    def legal_action_space_mask(self):
        return super().legal_action_space_mask() & (self.last[:, None] + np.arange(3) > 0)


@pytest.mark.parametrize("build", [Corridors, corridors])
def test_a_users_batched_wrapper_takes_part_in_everything(build, tmp_path):
    def script(*hooks):
        env = w.MaxTimeoutEnv(Momentum(build(3)), 6)
        return played(env, Evaluate(every=9, episodes=1), *hooks)

    with pytest.raises(Crash):
        script(Checkpoint(tmp_path, 9), Trap(21))
    assert script(Checkpoint(tmp_path, 9), Trap()) == script()
    env = Momentum(build(3))
    assert isinstance(env, Momentum) and repr(env).startswith("Momentum(")
    env.prize, env.bonus = 2, 1
    assert env.get_attr("prize") == env.unwrapped.get_attr("prize") == [2] * 3
    env.reset()
    env.act([2, 0, 2])
    assert env.state().tolist() == [[1, 1], [1, 1], [5, 1]] and env[1].legal_action_space() == [
        1,
        2,
    ]
    twin = pickle.loads(pickle.dumps(env))
    assert evaluate(lambda env: 2, twin, 3).returns == [6.5, 5.625, 4.75]  # By lane.
    check_env(env, steps=10)


def test_a_resume_with_another_wrapper_is_refused(tmp_path):
    played(Corridors(3), Checkpoint(tmp_path), steps=6)
    with pytest.raises(MistakeError, match="was Corridors, and is now Mine round Corridors"):
        played(mine(batched=True)(Corridors(3)), Checkpoint(tmp_path))


def test_a_users_subclass_of_a_built_in_one():
    class Doubled(w.MaxTimeoutEnv):
        batched = True

        def reward(self):
            return 2 * super().reward()

    hook = run(RandomPolicy(), Doubled(Corridors(2), 2), hook=RewardsPerEpisode(), seed=0)
    assert hook.rewards == [[-0.25, -0.25]] * 2


def test_a_batched_wrapper_that_sends_illegal_actions_is_refused():
    class Mirror(w.AbstractEnvWrapper):
        batched = True

        def act(self, action):
            self.env.act(2 - action)

    with pytest.raises(IllegalActionError, match="Mirror sent"):
        run(lambda env: 2, Mirror(Corridors(2)))


def mine(**members):
    return type("Mine", (w.AbstractEnvWrapper,), members)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mine()(Corridors(2)), "inside the factory.*batched = True"),
        (lambda: w.StateCachedEnv(make_vec(TicTacToeEnv, 2)), "take turns.*inside the factory"),
        (lambda: w.RepeatActionEnv(Corridors(2), 2), "can't wait"),
        (lambda: w.MaxTimeoutEnv(gymnasium.make_vec("CartPole-v1", 2), 5), "can't reset one lane"),
        (lambda: mine(batched=True, n=7)(Corridors(2)), "its own n"),
        (lambda: mine(batched=True, reset=lambda self: None)(Corridors(2)), "takes no lanes"),
        (
            lambda: mine(batched=True, action_space=lambda self: Discrete(2))(Corridors(2)),
            "leaves the inner env's mask",
        ),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(MistakeError, match=message):
        build().reset()


def noisy(env):
    return env.reward() + env.rng.normal()


@pytest.mark.parametrize(
    "build",
    [
        lambda: w.RewardOverriddenEnv(make_vec("CartPole-v1", 2), noisy),
        lambda: w.RewardOverriddenEnv(make_vec("CartPole-v1", 2, arrays=True), noisy),
        lambda: w.RewardOverriddenEnv(TicTacToeEnv(), noisy),
    ],
)
def test_the_generator_of_a_lane_or_a_seat_is_seeded_and_resumed(build, tmp_path):
    def rewards(steps, *hooks):
        hooks = [RewardsPerEpisode(), *hooks]
        return run(RandomPolicy(), build(), StopAfterNSteps(steps), hooks, seed=0)[0].rewards

    rewards(50, Checkpoint(tmp_path))
    assert rewards(120, Checkpoint(tmp_path)) == rewards(120) == rewards(120, Evaluate(every=20))


class Marking(w.AbstractEnvWrapper):
    batched = True

    def info(self):
        for info in (infos := self.env.info()):
            info["is_success"] = True
        return infos


def test_what_a_wrapper_adds_to_the_infos_stays():
    (env := Marking(make_vec("CartPole-v1", 2, arrays=True))).reset()
    assert list(env.info()) == [{"is_success": True}] * 2
    with pytest.raises(AttributeError, match="only lanes have"):
        assert Marking(make("CartPole-v1")).n


def test_a_reward_that_was_summed_over_the_lanes_is_refused():
    class Summing(Marking):
        def reward(self):
            return self.env.reward().sum()

    (env := Summing(make_vec("CartPole-v1", 2))).reset()
    with pytest.raises(MistakeError, match="one value, 2.0, for 2 lanes.*axis=1"):
        env.act([0, 1])


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_keeps_its_class_and_has_lanes_only_round_lanes(name):
    single, lanes = wrap(name, make("CartPole-v1")), wrap(name, make_vec("CartPole-v1", 2))
    assert type(single) is type(lanes) is getattr(w, name)
    assert isinstance(lanes, VectorEnv) and len(lanes) == len(list(lanes)) == lanes.n == 2
    assert single and not isinstance(single, VectorEnv) and not hasattr(single, "__len__")
    with pytest.raises(TypeError, match="single env"):
        len(single)


@pytest.mark.parametrize("wrapper", [w.StateTransformedEnv, w.RewardTransformedEnv])
def test_a_function_runs_as_often_round_lanes_as_inside_them(wrapper):
    def calls(build):
        seen = []
        space = [Box(0, 99, (2,))] if wrapper is w.StateTransformedEnv else []
        played(build(lambda env: wrapper(env, lambda x: seen.append(x) or x, *space)), steps=60)
        return len(seen)

    starts = iter(range(3))
    inside = calls(lambda wrap: make_vec(lambda: wrap(Corridor(next(starts))), 3))
    assert calls(lambda wrap: wrap(Corridors(3))) == inside


def test_an_attribute_that_is_set_shows_at_once_through_the_stack():
    (env := w.StackFramesEnv(w.StateTransformedEnv(Corridors(2), np.negative), 2)).reset()
    env[1].place = 4
    assert env.state()[:, :, 0].tolist() == [[0, 0], [-4, -4]]


def test_a_player_who_has_left_shows_the_plain_placeholder_however_it_is_wrapped():
    def shifted(env):
        return w.StackFramesEnv(w.StateTransformedEnv(env, lambda state: state - 7), 2)

    def weights(env):
        agent = MAPPO(env, hidden=(4,), n_steps=8, n_epochs=1)
        run(agent, env, StopAfterNSteps(32), seed=0)
        return [each.tolist() for each in agent.policy.learner.model.parameters()]

    inside, around = make_vec(lambda: shifted(Leaving()), 1), shifted(make_vec(Leaving, 1))
    assert weights(around) == weights(inside) == weights(shifted(Leaving()))
    around.reset()
    for shown in ([-6, -5], [-5, -4], [0, 0]):
        around.act({"a": [0], "b": [0]})
        assert around.state("a").ravel().tolist() == shown


def test_a_repeat_stops_where_a_player_joins_a_masked_game():
    class Late(Leaving):
        def active_players(self):
            return [p for p in "ab" if not self.is_terminated(p) and (p == "a" or self.t)]

    def repeating(env):
        return w.RepeatActionEnv(w.LegalActionsEnv(env, lambda view: np.ones(2, bool)), 2)

    inside, around = both(repeating, Late)
    assert played(around) == played(inside)


def test_each_lane_may_have_its_own_time_limit():
    env = w.MaxTimeoutEnv(make_vec("CartPole-v1", 3), [2, 3, 4])
    assert evaluate(RandomPolicy(), env, 3, seed=0).lengths == [2, 3, 4]
    with pytest.raises(MistakeError, match="max_steps"):
        w.MaxTimeoutEnv(make_vec("CartPole-v1", 3), [2, 0, 4])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_wrapper_may_not_step_gymnasiums_lanes_past_an_end(mode):
    class Twice(w.AbstractEnvWrapper):
        batched = True

        def act(self, action):
            self.env.act(action)
            self.env.act(action)

    lanes = gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.make("CartPole-v1", max_episode_steps=3)] * 2, autoreset_mode=mode
    )
    with pytest.raises(MistakeError, match="Twice stepped a lane .* whose episode had ended"):
        played(Twice(lanes))

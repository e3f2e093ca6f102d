"""Envs whose lanes are torch tensors: a `TensorEnv`, and a Gymnasium vector env."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore import (
    AbstractHook,
    AbstractPolicy,
    RandomPolicy,
    ResetAfterNSteps,
    StopAfterNSteps,
    run,
)
from rlcore._base.checks import MistakeError, UsageError
from rlcore.algorithms import DQN, PPO
from rlcore.envs import IllegalActionError, TensorEnv, as_env, check_env, make_vec
from rlcore.envs.vector.base import batch_of, device_of
from rlcore.envs.vector.devices import to_tensor
from rlcore.hooks import Checkpoint, DoEveryNSteps, Evaluate, StepsPerEpisode, TotalRewardPerEpisode
from rlcore.wrappers import (
    AbstractEnvWrapper,
    ActionTransformedEnv,
    FlattenStateEnv,
    LegalActionsEnv,
    MaxTimeoutEnv,
    RepeatActionEnv,
    RewardTransformedEnv,
    StackFramesEnv,
    StateTransformedEnv,
)
from tests.envs.arrays import Ledges
from tests.envs.test_arrays import IDS, SMALL, TINY, pumping
from tests.programs import no_host_reads, plainly, replaying


class OnDevice(AbstractPolicy):
    """Plans with a function of the columns, and never reads them on the host."""

    batched = True

    def __init__(self, choose):
        self.choose = choose

    def plan(self, env):
        columns = batch_of(env).columns[None]
        return self.choose(columns.replace(state=to_tensor(columns.state, "cpu")))


def rightwards(columns):
    return torch.full((len(columns.reward),), 2)


def tensors(id, n=3, **options):
    return make_vec(id, n, arrays=True, device="cpu", **options)


@pytest.fixture
def reads(monkeypatch):
    """The tensors whose values have been read on the host."""
    seen = []
    for name in ("numpy", "tolist", "item", "__bool__", "__int__", "__float__", "nonzero"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=read: seen.append(x) or read(x))
    return seen


@pytest.mark.parametrize("id", IDS)
def test_the_built_in_tensors_step_as_the_arrays_do(id):
    ours, arrays, rng = tensors(id), make_vec(id, 3, arrays=True), np.random.default_rng(0)
    assert isinstance(ours, TensorEnv) and ours.state_space() == arrays.state_space()
    ours.seed(0)
    done = np.ones(3, bool)
    for _ in range(205):
        for env in ours, arrays:
            env.reset(done)
        arrays.coordinates = ours.coordinates.double().numpy()
        actions = pumping(id, ours.state(), rng)
        for env in ours, arrays:
            env.act(actions)
        np.testing.assert_allclose(ours.state(), arrays.state(), atol=1e-4)
        np.testing.assert_allclose(ours.reward(), arrays.reward(), atol=1e-4)
        assert (ours.is_terminated() == arrays.is_terminated()).all()
        assert (ours.is_truncated() == arrays.is_truncated()).all()
        done = ours.is_done()
    check_env(ours, steps=10)


def test_options_and_constants_reach_single_lanes():
    env = tensors("CartPole-v1", reset_options={"low": 0.25, "high": 0.25})
    env.set_attr("reset_options", {"low": 0.125, "high": 0.125}, lanes=1)
    env.set_attr("gravity", 5, lanes=[0, 1])
    env.reset()
    assert env.state()[:, 0].tolist() == [0.25, 0.125, 0.25]
    assert env.get_attr("gravity") == pytest.approx([5, 5, 9.8])


def test_a_seed_fixes_the_generator_and_a_copy_has_its_own():
    def first_state(seed=None):
        env = tensors("CartPole-v1")
        seed is None or env.seed(seed)
        twin = env.copy()
        env.reset()
        twin.reset()
        assert env.state().tolist() == twin.state().tolist()
        return env.state().tolist()

    assert first_state(2**70) == first_state(2**70) != first_state(1)
    assert first_state() != first_state()


def test_its_code_gets_tensors_and_hooks_get_numpy():
    got, seen = [], []

    class Noting(Ledges):
        capturable = False

        def reset(self, lanes):
            got.append(lanes)
            super().reset(lanes)

        def act(self, action):
            got.extend([action, self.is_done()])
            super().act(action)

        def push(self, lanes):
            got.append(lanes)

    class Looking(AbstractHook):
        batched = True

        def pre_act(self, agent, env, action):
            seen.extend([action, env.state(), env.reward(), env.legal_action_space_mask()])

    env = make_vec(Noting, 3, device="cpu")
    for policy in RandomPolicy(), OnDevice(rightwards):
        run(policy, env, StopAfterNSteps(30), Looking(), seed=0)
    env.call("push", lanes=1)
    env.reset(torch.tensor([True, False, False]))
    assert {each.dtype for each in got} == {torch.bool, torch.int64}
    assert {type(each) for each in seen} == {np.ndarray}


@pytest.mark.parametrize(
    ("build", "choose"),
    [
        (lambda: Ledges(4), rightwards),
        (lambda: AbstractEnvWrapper(Ledges(4)), rightwards),
        (lambda: tensors("CartPole-v1", 4), lambda seen: (seen.state[:, 2] < 0).long()),
        (lambda: tensors("Pendulum-v1", 4), lambda seen: seen.state[:, :1]),
    ],
)
def test_a_step_reads_the_host_once_and_needs_no_float64(build, choose, reads):
    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) is not torch.float64
            return result

    hooks = TotalRewardPerEpisode(), StepsPerEpisode()
    with NoFloat64():
        stop = StopAfterNSteps(4 * 40)
        run(OnDevice(choose), build(), stop, list(hooks), ResetAfterNSteps(12), seed=0)
    cuts = 40 // 12 * 4  # The ends are read again after a cut.
    assert 40 < len(reads) <= 41 + cuts and len(hooks[0].rewards) >= 12
    reads.clear()
    run(OnDevice(choose), build(), StopAfterNSteps(4 * 40), list(hooks), seed=0)
    assert len(reads) == 41  # The first states are checked at once.


class Taking(TensorEnv):
    """Takes any space of actions, and asserts that it never gets an action outside it."""

    def __init__(self, space):
        super().__init__(2)
        self.space = space

    def reset(self, lanes):
        pass

    def act(self, action):
        rows = torch.utils._pytree.tree_map(lambda part: part[1].numpy(), action)
        assert self.space.contains(rows)

    def state(self):
        return torch.zeros(2, 1)

    def reward(self):
        return 1

    def is_terminated(self):
        return False

    def state_space(self):
        return Box(-1, 1, (1,))

    def action_space(self):
        return self.space


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (Discrete(3, start=-1), -1, 2),
        (Discrete(3), 2, -1),
        (Discrete(3), 2, 1.5),
        (Box(-1, 1, (2,)), [1.0, -1.0], [0.0, 1.5]),
        (Box(-1, 1, (2,)), [1.0, -1.0], [0.0, np.nan]),
        (Box(-1, 1, (1,), float), [0.1], [-2.0]),
        (MultiDiscrete([2, 4]), [1, 3], [2, 3]),
        (MultiBinary(2), [1, 0], [2, 0]),
        (Dict(a=Discrete(2)), 1, 2),
    ],
)
def test_an_illegal_tensor_of_actions_is_named_and_never_reaches_the_env(space, good, bad):
    def playing(second):
        actions = torch.tensor([good, second])
        return OnDevice(lambda _: {"a": actions} if isinstance(space, Dict) else actions)

    run(playing(good), Taking(space), StopAfterNSteps(4))
    with pytest.raises(IllegalActionError, match="in lane"):
        run(playing(bad), Taking(space), StopAfterNSteps(4))


def test_a_masked_action_is_refused_before_any_post_act():
    class Never(AbstractHook):
        batched = True

        def post_act(self, agent, env):
            assert (env.state()[:, 0] >= 0).all()

    env, leftwards = Ledges(3), OnDevice(lambda seen: rightwards(seen) * 0)
    with pytest.raises(IllegalActionError, match=r"0 in lane \d is not legal"):
        run(leftwards, env, StopAfterNSteps(30), Never(), seed=0)
    assert (env.place >= 0).all()


@pytest.mark.parametrize("policy", ["tensors", "numpy", "agent"])
@pytest.mark.parametrize(
    ("method", "time", "message"),
    [("state", 0, "observation"), ("state", 2, "observation"), ("reward", 2, "reward")],
)
def test_nan_is_named_with_its_lane(method, time, message, policy):
    def spoiled(self):
        values = getattr(Ledges, method)(self).float()
        self.steps = getattr(self, "steps", 0) + 1
        if self.steps > 3 and self.time[1] == time:
            values[1] = torch.nan
        return values

    env = type("Spoiled", (Ledges,), {method: spoiled})(3)
    policies = {"tensors": OnDevice(rightwards), "numpy": RandomPolicy(), "agent": PPO(env, **TINY)}
    with pytest.raises(UsageError, match=f"NaN or infinite {message} in lane 1"):
        run(policies[policy], env, StopAfterNSteps(300), seed=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: MaxTimeoutEnv(env, 3),
        lambda env: RepeatActionEnv(env, 5),
        lambda env: FlattenStateEnv(StackFramesEnv(env, 2)),
        lambda env: RewardTransformedEnv(env, np.negative),
        lambda env: StateTransformedEnv(env, lambda state: state[:2]),
        lambda env: ActionTransformedEnv(env, lambda action: 1 - action),
        lambda env: LegalActionsEnv(env, lambda env: [False, True]),
    ],
)
def test_wrappers_give_what_they_do_round_arrays(wrap):
    def played(device):
        start = {"low": 0.03125, "high": 0.03125}
        env = wrap(make_vec("CartPole-v1", 3, arrays=True, device=device, reset_options=start))
        env.set_attr("force_mag", 2, lanes=1)
        policy = OnDevice(lambda seen: rightwards(seen) - 1)
        return run(policy, env, StopAfterNSteps(90), TotalRewardPerEpisode()).rewards, env.state()

    (returns, state), (expected, expected_state) = played("cpu"), played(None)
    assert returns == expected and returns
    np.testing.assert_allclose(state, expected_state, atol=1e-5)


def test_a_users_wrapper_gets_numpy_actions():
    class Flipped(AbstractEnvWrapper):
        batched = True

        def act(self, action):
            self.env.act(1 - action.astype(int))

    env = Flipped(tensors("CartPole-v1"))
    run(OnDevice(lambda seen: rightwards(seen) - 1), env, StopAfterNSteps(9), seed=0)
    assert (env.state()[:, 1] < 0).all() and device_of(env) == torch.device("cpu")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_vec("CartPole-v1", 2, device="cpu"), "arrays=True"),
        (lambda: make_vec("CartPole-v1", 2, arrays=True, device="nowhere"), "not available"),
        (lambda: type("Bare", (Ledges,), {"__init__": lambda self: None})().reset(), "super"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises(MistakeError, match=message):
        build()


class Counters(gymnasium.vector.VectorEnv):
    """Lane `i` adds up its actions, and ends at `i + 3`. It takes and gives only tensors."""

    def __init__(self, mode):
        self.num_envs, self.metadata = 3, {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = Box(0, 9, (1,)), Discrete(3)
        self.count, self.ended = torch.zeros(3, 1), torch.zeros(3, dtype=torch.bool)

    def reset(self, *, seed=None, options=None):
        self.count[(options or {}).get("reset_mask", slice(None))] = 0
        self.ended = torch.zeros(3, dtype=torch.bool)
        return self.count, {"action_mask": torch.tensor([[0, 1, 1]] * 3)}

    def step(self, actions):
        assert torch.is_tensor(actions)
        mode, info = self.metadata["autoreset_mode"], {"action_mask": torch.tensor([[0, 1, 1]] * 3)}
        self.count += actions[:, None]
        if mode is AutoresetMode.NEXT_STEP:
            self.count[self.ended] = 0
        self.ended = self.count[:, 0] >= torch.arange(3, 6)
        if mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = self.count.clone()
            self.count[self.ended] = 0
        return self.count, actions.float(), self.ended, torch.zeros(3, dtype=torch.bool), info


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_gymnasium_vector_env_keeps_its_tensors(mode, reads):
    class Finals(AbstractHook):
        def post_episode(self, agent, env):
            assert env.state()[0] == [4, 4, 6][env.lane]

    env, policy = as_env(Counters(mode)), OnDevice(rightwards)
    hook = run(policy, env, StopAfterNSteps(30), TotalRewardPerEpisode())
    columns = batch_of(env).columns[None]
    assert all(map(torch.is_tensor, (columns.state, columns.reward, columns.legal)))
    assert hook.rewards[:3] == [4, 4, 6] and {each.ndim for each in reads} == {1}
    run(policy, env, StopAfterNSteps(30), Finals())


@pytest.mark.parametrize("mode", AutoresetMode)
def test_such_an_env_trains_and_resumes(mode, tmp_path):
    def trained(steps, *hooks):
        env = as_env(Counters(mode))
        agent, hook = DQN(env, **SMALL), TotalRewardPerEpisode()
        run(agent, env, StopAfterNSteps(steps), [hook, *hooks], seed=0)
        return hook.rewards, env.state().tolist()

    trained(20, Checkpoint(tmp_path))
    assert trained(60, Checkpoint(tmp_path)) == trained(60)


class Trails(Ledges):
    """It swaps tensors, keeps its action, and holds tensors in a dict and a tuple."""

    def __init__(self, n):
        super().__init__(n)
        self.last = self.zeros = torch.zeros(n, dtype=torch.int64)
        self.parts, self.pair = {"action": self.zeros}, (self.zeros, 2)

    def act(self, action):
        self.last, self.parts["action"], self.pair = self.place, action, (self.pair[0] + 1, 2)
        super().act(action)

    def info(self):
        return {"last": self.last + self.zeros, "more": {**self.parts, "count": self.pair[0]}}


class Counted(Ledges):
    """A Python attribute changes at each step."""

    steps = 0

    def act(self, action):
        self.steps += 1
        self.prize = self.prize * 0 + self.steps
        super().act(action)


class Aliased(Ledges):
    """It reads by one name what it changes in place by another."""

    def reset(self, lanes):
        if not hasattr(self, "alias"):
            self.alias = self.place
        self.place.masked_fill_(lanes, 1)
        self.time.masked_fill_(lanes, 0)

    def act(self, action):
        super().act(action)
        self.alias = self.place

    def info(self):
        return {"alias": self.alias}


class Peeking(Ledges):
    """It breaks its promise."""

    def reset(self, lanes):
        if lanes[0]:
            self.prize += 1
        super().reset(lanes)


CAPTURABLE = [*(lambda n, id=id: tensors(id, n) for id in IDS), Ledges, Trails]


@pytest.mark.parametrize("build", CAPTURABLE)
def test_a_capturable_env_reads_nothing_on_the_host(build):
    env, lanes = build(3), np.array([True, False, True])
    env.reset()
    actions = np.ones((3, *env.action_space().shape), env.action_space().dtype)
    with no_host_reads():
        for _ in range(3):
            env.act(actions)
            env.reset(lanes)


class Diary(AbstractHook):
    batched = True

    def __init__(self):
        self.entries = []

    def post_act(self, agent, env):
        seen = env.state(), env.reward(), env.is_done()
        self.entries.append([each.tolist() for each in seen] + [repr(list(env.info()))])


def change(step, agent, env):
    """Sets a tensor's rows, and then a Python value."""
    if isinstance(env, Ledges):
        env.set_attr(*("prize", step) if step < 50 else ("limit", 3))
    elif step < 50:
        env.set_attr(env._constants[0], 2.0, lanes=1)
    else:
        env.set_attr(
            "reset_options", {"low": -0.5, "high": -0.4, "x_init": 0.1}, lanes=step % 7 % 3
        )


def diary_of(env, steps=150, *more):
    judge = Evaluate(every=60, episodes=1, max_episode_steps=4)
    hooks = [diary := Diary(), DoEveryNSteps(45, change), judge, *more]
    run(RandomPolicy(), env, StopAfterNSteps(steps), hooks, ResetAfterNSteps(5), seed=0)
    return diary.entries, [record.score for record in judge.history]


@pytest.mark.parametrize("build", [*CAPTURABLE, Counted, Aliased, Peeking])
def test_replayed_steps_equal_plain_ones_through_changes_evaluation_and_resuming(build, tmp_path):
    with plainly():
        (plain := build(3)).capturable = False
        expected = diary_of(plain)
    with replaying():
        diary_of(build(3), 75, Checkpoint(tmp_path))
        assert diary_of(build(3), 150, Checkpoint(tmp_path)) == expected
    with replaying() as replays:
        assert diary_of(build(3)) == expected
    assert len(replays) > 30 or build not in CAPTURABLE


def test_a_masked_stack_of_frames_is_evaluated_inside_a_run():
    frames = StackFramesEnv(make_vec("CartPole-v1", 3, arrays=True, device="cpu"), 2)
    env, hook = LegalActionsEnv(frames, lambda env: [True, False]), Evaluate(every=6, episodes=2)
    run(RandomPolicy(), env, StopAfterNSteps(6), hook, seed=0)
    assert 8 <= hook.history[0].score <= 11  # That is how long pushing left lasts.


@pytest.mark.parametrize("space", [Discrete(5), MultiDiscrete([5, 5])], ids=str)
def test_a_state_outside_a_discrete_space_is_refused(space):
    class Counter(TensorEnv):
        def reset(self, lanes):
            self.t = torch.zeros(self.n, dtype=torch.int64)

        def act(self, action):
            self.t = self.t + 1

        def state(self):
            return torch.stack([self.t, 0 * self.t], 1) if space.shape else self.t

        def reward(self):
            return 1.0

        def is_terminated(self):
            return False

        def state_space(self):
            return space

        def action_space(self):
            return Discrete(2)

    run(PPO(env := Counter(2), n_steps=4), env, StopAfterNSteps(2 * 5), seed=0)
    with pytest.raises(ValueError, match="does not fit the state space"):
        run(PPO(env), env, StopAfterNSteps(2 * 6), seed=0)


def test_random_continuous_actions_on_lanes_fill_their_box_evenly():
    (env := make_vec("Pendulum-v1", 4_000, arrays=True)).reset()
    (policy := RandomPolicy()).seed(0)
    actions = policy.plan(env)
    assert (actions.shape, actions.dtype) == ((4_000, 1), np.float32)
    assert np.allclose(np.quantile(actions, [0, 0.25, 0.5, 0.75, 1]), [-2, -1, 0, 1, 2], atol=0.1)

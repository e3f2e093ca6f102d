"""What a checkpoint stores once, what it pickles, and who may open one that holds pickles."""

import dataclasses
import os

import gymnasium
import numpy as np
import pandas
import pytest
import safetensors
from gymnasium.spaces import Discrete

from rlcore import AbstractHook, RandomPolicy, StopAfterNSteps, StopOnMetric, run
from rlcore._base.checks import UsageError
from rlcore._persist import archive, nodes
from rlcore._persist.trust import UntrustedError
from rlcore.envs import make, make_vec
from rlcore.hooks import Checkpoint, DoEveryNSteps, StepsPerEpisode, TotalRewardPerEpisode
from tests.hooks.resuming import script
from tests.hooks.test_checkpoint import EXPERIMENTS
from tests.loop_parts import Count, zero


def latest(folder):
    return max(folder.glob("run-*"))


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


class Shop(gymnasium.Env):
    """Its stock outlasts an episode, and shows in the reward."""

    observation_space = action_space = Discrete(2)

    def __init__(self, kind=pandas.DataFrame):
        self.stock = kind([0.0, 0.0])

    def reset(self, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        self.stock += float(action)
        return 0, float(self.stock.to_numpy().sum()), self.t == 4, False, {}


def shop(folder, steps, env=None, **options):
    hooks = [TotalRewardPerEpisode(), Checkpoint(folder, **options)]
    env = Shop() if env is None else env
    return run(RandomPolicy(), env, StopAfterNSteps(steps), hooks, seed=0)[0].rewards


@pytest.mark.parametrize("kind", [pandas.DataFrame, pandas.Series])
def test_an_envs_changed_table_is_resumed(tmp_path, kind):
    shop(tmp_path / "parts", 10, Shop(kind))
    assert shop(tmp_path / "parts", 24, Shop(kind)) == shop(tmp_path / "whole", 24, Shop(kind))


def test_lanes_with_tables_move_to_a_worker_and_back(tmp_path):
    for steps, processes in ((6, False), (14, 1), (22, 1), (30, False)):
        with make_vec(Shop, 2, processes) as env:
            rewards = shop(tmp_path / "parts", steps, env)
    assert rewards == shop(tmp_path / "whole", 30, make_vec(Shop, 2))


@pytest.mark.parametrize("processes", [False, 1])
def test_an_env_is_restored_whole_and_the_scripts_other_values_are_named(tmp_path, processes):
    def gravity(steps, g):
        with make_vec(lambda: make("Pendulum-v1", g=g), 1, processes) as env:
            shop(tmp_path, steps, env)
            return env.get_attr("g")

    gravity(3, 10.0)
    with pytest.warns(UserWarning, match="built PendulumEnv.g with other values.*set_attr"):
        assert gravity(6, 1.0) == [10.0]


def test_what_replayed_lanes_share_is_not_advanced_by_their_replays(tmp_path):
    class Streaming(Shop):
        def reset(self, seed=None, options=None):
            self.stream = (t for t in range(9))
            return super().reset()

        def step(self, action):
            self.till["steps"] += 1
            return 0, self.till["steps"], next(self.stream) == 3, False, {}

    def rewards(folder, steps):
        till = {"steps": 0}
        lanes = [Streaming(list) for _ in range(3)]
        for lane in lanes:
            lane.till = till
        return shop(tmp_path / folder, steps, make_vec(lanes.pop, 3))

    rewards("parts", 18)
    assert rewards("parts", 36) == rewards("whole", 36)


def test_progress_that_a_save_finds_at_its_first_value_is_not_named(tmp_path):
    class Wheel(Count):
        def __init__(self, place):
            super().__init__()
            self.place = place

        def act(self, action):
            super().act(action)
            self.place = (self.place + 1) % 3

    shop(tmp_path, 3, Wheel(0))
    shop(tmp_path, 4, env := Wheel(2))
    assert env.place == 1


@dataclasses.dataclass
class Record:
    step: int
    notes: list


class Diary(AbstractHook):
    def __init__(self, make_entry, count):
        self.entries, self.make_entry, self.count = [], make_entry, count

    def post_act(self, agent, env):
        self.entries += [self.make_entry(i) for i in range(self.count)]


def test_a_long_list_is_pickled_and_its_records_stay_shared(tmp_path):
    class Keeping(Diary):
        def post_act(self, agent, env):
            if not self.entries:
                self.notes = []
                self.entries += [Record(i, self.notes) for i in range(self.count)]
                self.best, self.some = self.entries[5], self.entries[:1500]
            self.best.step += 1
            self.notes.append(1)

    for steps in (2, 5):
        run(
            zero,
            Count(),
            StopAfterNSteps(steps),
            [hook := Keeping(None, 2000), Checkpoint(tmp_path)],
        )
    assert "Keeping.entries" in metadata_of(latest(tmp_path))["pickled"]
    assert hook.best is hook.entries[5] is hook.some[5]
    assert (hook.entries[5].step, len(hook.entries[-1].notes)) == (10, 5)


def test_many_small_arrays_never_overfill_the_header(tmp_path):
    arrays = {"a long name " * 15: [np.full(2, i) for i in range(5_000)]}
    archive.write(tmp_path / "file", "checkpoint", {}, arrays)
    assert nodes.equal(archive.read(tmp_path / "file", "checkpoint").state, arrays)
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        assert len(file.keys()) < 2_010


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_large_array_that_lanes_share_is_stored_once(tmp_path, is_changed):
    def size(steps):
        table = np.ones(200_000)

        def lane():
            env = Count()
            env.table = table
            return env

        change = DoEveryNSteps(4, lambda t, agent, env: is_changed and table.fill(t))
        hooks = [change, Checkpoint(tmp_path, every=4)]
        run(zero, env := make_vec(lane, 4), StopAfterNSteps(steps), hooks)
        assert all(own is table for own in env.get_attr("table"))
        return sum(file.stat().st_size for file in tmp_path.iterdir()) // table.nbytes

    assert size(8) == size(16) == (2 if is_changed else 1)


def test_a_condition_finds_its_own_state_when_another_is_put_before_it(tmp_path):
    def episodes(steps, *more):
        stop = StopAfterNSteps(steps)
        for condition in (*more, StopOnMetric("episode/return", above=0, window=12)):
            stop = stop | condition
        return len(run(zero, Count(), stop, [StepsPerEpisode(), Checkpoint(tmp_path)])[0].steps)

    assert episodes(24) == 8
    assert episodes(999, StopOnMetric("episode/length", above=1e9)) == 12


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_librarys_own_parts_need_no_pickle(tmp_path, name):
    script(EXPERIMENTS[name], tmp_path, 40)
    assert metadata_of(latest(tmp_path / "checkpoints")).get("pickled") is None


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """Makes this process another account than the one that wrote a checkpoint with pickles."""
    shop(tmp_path / "saved", 10)
    monkeypatch.setenv("RLCORE_KEY_FILE", str(tmp_path / "another.key"))
    return tmp_path / "saved"


def test_a_strangers_pickles_are_refused_unread(stranger, monkeypatch):
    monkeypatch.setattr("rlcore._persist.pickling.load", lambda *_: pytest.fail("unpickled"))
    with pytest.raises(UntrustedError, match=r"Shop.stock.*Checkpoint\(trust=True\)"):
        shop(stranger, 20)
    assert not list(stranger.glob("*.damaged"))


@pytest.mark.parametrize("how", ["argument", "variable", "signing"])
def test_a_strangers_pickles_open_once_they_are_trusted(stranger, tmp_path, monkeypatch, how):
    if how == "variable":
        monkeypatch.setenv("RLCORE_TRUST", "1")
    if how == "signing":
        archive.sign(latest(stranger))
    assert shop(stranger, 20, trust=how == "argument") == shop(tmp_path / "whole", 20)


def rewrite(path, change):
    """Change a file's metadata or arrays, behind a checksum that is right again."""
    metadata, arrays = archive._sound_contents(path, "checkpoint", mapped=False)
    change(metadata, arrays)
    metadata["crc32"] = archive._checksum(metadata["header"], arrays)
    archive._write_arrays(path, metadata, arrays)


def test_the_signature_covers_the_contents_and_cannot_be_left_out(tmp_path):
    shop(tmp_path, 10, keep=1)
    rewrite(latest(tmp_path), lambda metadata, arrays: arrays.update(more=np.zeros(1)))
    with pytest.raises(UntrustedError):
        shop(tmp_path, 20)
    rewrite(latest(tmp_path), lambda metadata, arrays: metadata.pop("pickled"))
    with pytest.raises(UsageError, match="pickle that its header does not declare"):
        shop(tmp_path, 20)


def an_object(name):
    return {"@": "object", "class": name, "version": 3, "state": {}}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"@": "same", "state": ("hook Diary 1", "tools", 0)}, "where the script did not"),
        (an_object("subprocess:Popen"), "only a signed pickle"),
        (an_object("functools:partial"), "only a signed pickle"),
        ({"@": "pickle", "state": b"."}, "a pickle is expected"),
    ],
)
def test_an_unsigned_checkpoint_cannot_bring_in_code(tmp_path, node, message):
    def attempt(steps):
        hook = Diary(lambda i: i, 1)
        hook.tools = [os.getcwd]
        run(zero, Count(), StopAfterNSteps(steps), [hook, Checkpoint(tmp_path)])

    attempt(2)
    header, saved, _ = archive.read(latest(tmp_path), "checkpoint")
    saved["parts"]["roots"]["hook Diary 1"]["state"]["make_entry"] = node
    archive.write(latest(tmp_path), "checkpoint", header, saved)
    with pytest.raises(UsageError, match=message):
        attempt(4)

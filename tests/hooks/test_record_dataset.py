import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Tuple

from rlcore import PerLane, RandomPolicy, StopAfterNSteps, run
from rlcore._base.checks import UsageError
from rlcore.envs import make, make_vec
from rlcore.hooks import RecordDataset
from rlcore.offline import MinariDataLoader
from rlcore.wrappers import LegalActionsEnv
from tests.loop_parts import Count

ANGLE = Box(0, 9, (1,))


class Arm(Count):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def state(self):
        return {"arm": ({self.key: np.float32([self.t])},)}

    def state_space(self):
        return Dict(arm=Tuple([Dict({self.key: ANGLE})]))

    def info(self):
        return {"a/b": 1, "\0": 2, "\ud800": 3, 4: 4, "fine": 5}


@pytest.mark.parametrize("key", ["arm/angle", "/", "", ".", "a\0b", "\udc80", 3, ("a", 1)])
def test_a_key_that_minari_could_not_read_is_refused_at_once(tmp_path, key):
    with pytest.raises(UsageError, match="can't store"):
        run(RandomPolicy(), env := Arm(key), None, RecordDataset(tmp_path / "arm-v0"))
    assert env.acts == 0


@pytest.mark.parametrize("key", ["arm.angle", "..", "角度", "_index_0", "a b\n", "a\\b"])
def test_any_other_key_loads(tmp_path, key):
    run(RandomPolicy(), Arm(key), None, RecordDataset(tmp_path / "arm-v0"))
    data = MinariDataLoader(tmp_path / "arm-v0").load()
    assert data.observations["arm"][0][key].ravel().tolist() == [0, 1, 2]


def test_hooks_that_take_turns_at_one_dataset_lose_nothing(tmp_path):
    first = RecordDataset(tmp_path / "d")
    for hook in (first, RecordDataset(tmp_path / "d", append=True), first):
        run(RandomPolicy(), make("CartPole-v1"), StopAfterNSteps(30), hook, seed=0)
    assert len(MinariDataLoader(tmp_path / "d").load()) == 90


def test_two_hooks_of_one_run_with_one_path_are_refused(tmp_path):
    hooks = PerLane(lambda: RecordDataset(tmp_path / "d"))
    with pytest.raises(UsageError, match="Two hooks would write"):
        run(RandomPolicy(), make_vec("CartPole-v1", 2), StopAfterNSteps(30), hooks)


def test_episodes_without_masks_allow_everything_beside_those_with_masks(tmp_path):
    plain = make("MountainCar-v0")
    for env in (LegalActionsEnv(plain, lambda env: [True, False, True]), plain):
        run(RandomPolicy(), env, StopAfterNSteps(2), RecordDataset(tmp_path / "d", append=True))
    masks = MinariDataLoader(tmp_path / "d").load().masks
    assert masks.tolist() == [[True, False, True]] * 2 + [[True] * 3] * 2

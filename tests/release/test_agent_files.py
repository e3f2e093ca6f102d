"""Agent files of every release open whole, and go on learning."""

import shutil

import numpy as np
import pytest

from rlcore import Agent
from tests.release.facts import label, recorded, require_numbers_kept, require_same, samples
from tests.release.saved_agents import NAMES, describe, reopen, train

# The learner that is assembled by hand returns no errors to its prioritised sampler.
pytestmark = pytest.mark.filterwarnings("ignore:Prioritised replay draws uniformly")


def test_every_agent_has_a_sample():
    assert {sample.name for sample in samples("agents")} == set(NAMES)


@pytest.mark.parametrize("sample", samples("agents"), ids=label)
def test_an_agent_opens_whole_and_learns(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "sample")
    agent, env = reopen(sample.name, folder)
    opened = describe(agent)
    require_same(opened, recorded(sample)["opened"], tolerance=1e-6)
    require_numbers_kept(folder / "agent.safetensors", agent.state_dict())

    train(agent, env, seed=1)
    trained = describe(agent)
    assert trained != opened
    if isinstance(agent, Agent):
        assert trained["updates"] > opened["updates"]
        assert trained["weights"] != opened["weights"] and np.isfinite(trained["weights"]).all()

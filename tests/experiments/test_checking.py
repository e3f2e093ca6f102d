"""`rlcore run` checks a recipe's own network before it trains."""

from pathlib import Path

RECIPE = """
from torch import nn

from rlcore import Experiment, StopAfterNSteps
from rlcore.algorithms import DQN
from rlcore.envs import make


def with_softmax():
    network = nn.Sequential(nn.Linear(4, 2), nn.Softmax(dim=1))
    return Experiment(DQN(env := make("CartPole-v1"), network=network), env, StopAfterNSteps(5))
"""


def test_a_mistake_is_refused_before_anything_is_written(cli, no_curves):
    Path("mine.py").write_text(RECIPE)
    command = "run", "mine.py:with_softmax", "--out", "out", "--test-episodes", 0
    message = cli.refusal(*command)
    assert "gives probabilities" in message and "--no-check" in message
    assert not Path("out").exists()
    cli(*command, "--no-check")
    assert Path("out/final.safetensors").exists()

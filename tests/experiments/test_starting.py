"""`--init-from DIR`."""

import shutil
from pathlib import Path

import pytest
import torch

import rlcore
from rlcore.algorithms import DQN
from rlcore.envs import make
from rlcore.policies import EpsilonGreedy
from tests.experiments.helpers import LEARN, OWN, outcome, read

pytestmark = pytest.mark.usefixtures("no_curves")
SMALL = [
    "--hidden",
    8,
    "--batch-size",
    8,
    "--eval-every",
    1000,
    "--test-episodes",
    0,
    "--steps",
    48,
]


def weights(path):
    actor = rlcore.load(path).policy.learner.model.actor
    return torch.cat([p.detach().flatten() for p in actor.parameters()])


@pytest.mark.parametrize("recipe", ["dqn", "ppo", "selfplay-tictactoe"])
def test_the_weights_are_the_sources_and_the_schedules_start_again(cli, recipe):
    run = [
        "run",
        recipe,
        *SMALL,
        *(["--n-steps", 16] if recipe == "ppo" else ["--learning-starts", 20]),
    ]
    cli(*run, "--learning-rate", "linear:0.01:0:40", "--out", "a")
    cli(*run, "--learning-rate", 0, "--init-from", "a", "--seed", 1, "--out", "still")
    assert torch.equal(weights("still/final.safetensors"), weights("a/best.safetensors"))
    cli(*run, "--learning-rate", "linear:0.01:0:40", "--init-from", "a", "--out", "moved")
    assert not torch.equal(weights("moved/final.safetensors"), weights("a/best.safetensors"))
    steps = [rlcore.load(f"{n}/final.safetensors").policy.learner.steps for n in ("a", "moved")]
    assert steps[0] == steps[1]


def test_a_seed_fixes_it_and_it_resumes_once_the_source_is_gone(cli):
    cli("run", LEARN, "--out", "a")
    for out, seed, steps in ("whole", 1, 90), ("other", 2, 90), ("b", 1, 40):
        cli(
            "run",
            LEARN,
            "--init-from",
            "a/final.safetensors",
            "--seed",
            seed,
            "--steps",
            steps,
            "--out",
            out,
        )
    shutil.rmtree("a")
    cli("resume", "b", "--steps", 90)
    assert outcome("b") == outcome("whole") != outcome("other")
    assert "return" in cli("eval", "b")


def test_an_agent_of_a_users_own_loads_it(cli):
    cli("run", f"{OWN}:unjudged", "--out", "a")
    cli("run", f"{OWN}:unjudged", "--init-from", "a", "--out", "b")
    assert Path("b/final.safetensors").read_text() == "60"
    assert read("b/config.json")["settings"] == {"init_from": str(Path("a").resolve())}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["dqn", "--hidden", 9], "hidden"),
        (["dqn", "--hidden", 8, "--env", "Acrobot-v1"], "space"),
        (["ppo"], "holds a DQN"),
        ([f"{OWN}:draws"], "load(path)"),
    ],
)
def test_an_agent_that_does_not_fit_is_refused_before_anything_is_written(cli, flags, message):
    cli("run", "dqn", *SMALL, "--out", "a")
    assert message in cli.refusal("run", *flags, "--init-from", "a")
    assert not Path("runs").exists()


def test_the_explorer_is_the_new_runs_own(cli):
    source = DQN(make("CartPole-v1"), hidden=(8,))
    source.policy.explorer = EpsilonGreedy(0.0)
    source.save("a.safetensors")
    flags = "--exploration-initial-eps", 0.25, "--exploration-final-eps", 0.25
    cli("run", "dqn", *SMALL, *flags, "--init-from", "a.safetensors", "--out", "b")
    assert rlcore.load("b/final.safetensors").policy.explorer.epsilon(0) == 0.25


def test_another_activation_is_refused(cli):
    DQN(make("CartPole-v1"), hidden=(8,), activation="tanh").save("a.safetensors")
    assert "has a Tanh" in cli.refusal("run", "dqn", *SMALL, "--init-from", "a.safetensors")

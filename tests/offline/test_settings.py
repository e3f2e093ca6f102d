"""Every setting of every offline algorithm has its effect, or is warned of."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from rlcore import StopAfterNSteps, fit, run
from rlcore.hooks import Checkpoint, DoEveryNSteps
from rlcore.offline import BC, CQL, IQL, MOPO, MOPP, TD3BC, BehaviourQ
from rlcore.offline.base import Part
from rlcore.offline.dynamics import Dynamics
from rlcore.wrappers import ActionTransformedEnv
from tests.offline.logs import Tank, log, same_weights, tank_log

TANK = tank_log(2)
ROWS = zip(TANK.observations, TANK.actions > 50, TANK.rewards, TANK.next_observations, strict=True)
SWITCH = log([(*row, "") for row in ROWS], Discrete(2), 1, TANK.state_space())
KINDS = [(cls, TANK) for cls in (BC, TD3BC, IQL, CQL, MOPO, MOPP, BehaviourQ, Dynamics)]
KINDS += [(BC, SWITCH), (CQL, SWITCH)]
# Values far enough from the defaults to show within a few updates. Other numbers are halved.
OTHER = {
    **{"seed": 1, "hidden": (5,), "dynamics_hidden": (5,), "activation": "tanh", "device": "cpu:0"},
    **{"network": torch.nn.Linear(2, 3), "reward_transform": abs, "max_grad_norm": 1e-3},
    **{"learning_starts": 6, "train_freq": 2, "gradient_steps": 2, "n_steps": 2, "members": 3},
    **{"ent_coef": 0.1, "target_entropy": 50.0, "epsilon": 1.0, "max_weight": 1.0},
    **{"dynamics_steps": 1, "real_share": 0.5, "max_disagreement": 0.0, "policy_delay": 3},
    **{"target_noise_clip": 0.01, "batch_size": 6, "optimizer": "sgd", "images": True},
    **{"hindsight": 1, "precision": "bf16"},
}
# These shape nothing that a few updates show.
UNSEEN = {"seed", "device", "compile", "buffer_size", "network", "images", "share_features"}
UNSEEN |= {"precision"}  # Not every processor has another.


def built(cls, data, **settings):
    small = {"seed": 0, "hidden": (8,), "batch_size": 8, "buffer_size": 50}
    small |= {} if issubclass(cls, Part) else {"learning_starts": 1}
    small |= {"dynamics_hidden": (4,), "dynamics_members": 4} if cls.needs else {}
    small |= {"horizon": 2, "candidates": 8} if cls is MOPP else {}
    return cls(data, **small | settings)


def outcome(agent, data, hook=None):
    """The weights and actions after a short fit and a short run."""
    fit(agent, data, StopAfterNSteps(4), hook, seed=0)
    actions = []
    if not isinstance(agent, Part):
        env = Tank()
        if data is SWITCH:
            env = ActionTransformedEnv(env, lambda on: np.float32([40 + 20 * on]), Discrete(2))
        run(agent, env, StopAfterNSteps(4), seed=0)
        actions = agent.predict(data.observations).ravel().tolist()
    weights = agent.policy.learner.model.state_dict().values()
    return [w.tolist() for w in weights], actions


def changes(cls, data):
    settings = built(cls, data).settings
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name in OTHER:
            yield field.name, OTHER[field.name]
        elif field.name not in ("learner", "critic", "demonstrations"):  # Tested elsewhere.
            yield field.name, not value if isinstance(value, bool) else type(value)(value / 2)


def is_silent(attempt, name, usual):
    """Whether `attempt` gave the usual outcome, with no word of `name`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{name}")
        try:
            return attempt() == usual
        except (UserWarning, ValueError) as said:
            return name not in str(said)


@pytest.mark.parametrize(("cls", "data"), [KINDS[0], *KINDS[5:]])  # These inherit idle ones.
def test_a_setting_that_is_given_counts(cls, data):
    usual = outcome(built(cls, data), data)
    silent = {
        name
        for name, value in changes(cls, data)
        if name not in UNSEEN
        and is_silent(lambda s={name: value}: outcome(built(cls, data, **s), data), name, usual)
    }
    # As the docs say, these pass quietly: a script may give them to every algorithm alike.
    shared = {"gamma", "tau", "normalize_rewards"}
    quiet = {BC: shared | {"reward_transform"}, Dynamics: shared, MOPP: {"tau"}}
    assert silent == quiet.get(cls, set())


@pytest.mark.parametrize(("cls", "data"), KINDS)
def test_a_setting_that_a_hook_assigns_counts(cls, data):
    def assigned(name, value):
        hook = DoEveryNSteps(1, lambda t, a, _: t == 1 and setattr(a.policy.learner, name, value))
        return outcome(built(cls, data), data, hook)

    usual = outcome(built(cls, data), data)
    assert assigned("batch_size", 8) == usual
    pairs = changes(cls, data)
    assert [n for n, v in pairs if is_silent(lambda n=n, v=v: assigned(n, v), n, usual)] == []


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (TD3BC, "alpha"),
        (IQL, "beta"),
        (CQL, "conservative_weight"),
        (MOPO, "penalty"),
        (MOPP, "max_grad_norm"),
    ],
)
def test_an_assigned_setting_is_resumed(cls, name, tmp_path):
    def script(folder, steps):
        agent = built(cls, TANK)
        hook = DoEveryNSteps(1, lambda t, a, _: t == 2 and setattr(a.policy.learner, name, 0.03))
        fit(agent, TANK, StopAfterNSteps(steps), [hook, Checkpoint(tmp_path / folder)], seed=0)
        return agent

    script("parts", 4)
    resumed = script("parts", 8)
    assert getattr(resumed.settings, name) == 0.03 and same_weights(resumed, script("whole", 8))

"""From version 2, for agents, learners and their settings."""

from __future__ import annotations

import functools
import warnings

from rlcore._persist.migrations.table import SKIP, Migration, State, part

_UNCHANGED = "@unchanged"
_DQN_DEFAULTS = {
    "DQNSettings.learning_rate": 1e-3,
    "DQNSettings.n_steps": 1,
    "DQNSettings.batch_size": 128,
    "DQNSettings.exploration_final_eps": 0.05,
}
"""DQN's defaults in version 1. Version 2 kept them for such a run, and for `fit`."""


def _name_the_defaults(state: State) -> None:
    """A run stored only which release's defaults it had, and version 1 not even that."""
    state["other defaults"] = {} if state.get("defaults") == 2 else dict(_DQN_DEFAULTS)


def _move_changes_to_settings(state: State) -> None:
    """The learner held the assigned settings, with only the name of one that was a function."""
    changes, assigned = state.get("changes", SKIP), {}
    for name, node in () if changes == SKIP else changes.items():
        if isinstance(node, dict) and "code" in node:
            warnings.warn(
                f"{name} had been set to {node['code']}, which this older checkpoint does not "
                "hold. Unless the script sets it before the run, set it again.",
                stacklevel=2,
            )
        else:
            assigned[name] = node
    state["settings"] = part({"assigned": assigned}, 3)
    state.pop(".settings", None)  # A whole copy, from when `fit` had changed the defaults.


def _drop_if_unchanged(key: str, state: State) -> None:
    """An explorer stored its rate even if that came from the script, whose settings now give it."""
    node = state.get(key)
    if isinstance(node, dict) and isinstance(schedule := node.get("state"), dict):
        is_unchanged = schedule.keys() - {_UNCHANGED} <= schedule.get(_UNCHANGED, {}).keys()
    else:
        is_unchanged = key in state.get(_UNCHANGED, ())
    if is_unchanged:
        state[key] = SKIP
        state[_UNCHANGED] = {k: v for k, v in state.get(_UNCHANGED, {}).items() if k != key}


def _move_optimizer_attributes(state: State) -> None:
    """The attributes of a user's optimiser were part of its state."""
    if isinstance(optimizer := state.get("optimizer"), dict) and "attributes" in optimizer:
        state["optimizer"] = {k: v for k, v in optimizer.items() if k != "attributes"}
        state["optimizer attributes"] = optimizer["attributes"]


def _add_layer_norm(state: State) -> None:
    """In version 1, a behaviour model could not have it."""
    if "behaviour" in (shapes := state["shapes"]):
        state["shapes"] = shapes | {"behaviour": {"layer_norm": False} | shapes["behaviour"]}


def _drop_checksum(state: State) -> None:
    """Version 2's checksum of a game covered other arrays, so it can't be compared."""
    state["game"] = None


MIGRATION = Migration(
    added={
        "AbstractLearner": ["settings"],
        "Agent": ["reward_transform"],
        "Algorithm": ["other defaults"],
        "GradientStep": ["optimizer attributes"],
        "LearnedPolicy": ["needs_mask"],
        "Trajectory": ["dataset_sampler"],
    },
    converted={
        "AbstractLearner": _move_changes_to_settings,
        "Algorithm": _name_the_defaults,
        "CFR": _drop_checksum,
        "EpsilonGreedy": functools.partial(_drop_if_unchanged, "epsilon"),
        "GaussianNoise": functools.partial(_drop_if_unchanged, "sigma"),
        "GradientStep": _move_optimizer_attributes,
        "ModelBasedLearner": _add_layer_norm,
        "Softmax": functools.partial(_drop_if_unchanged, "temperature"),
    },
    dropped={"AbstractLearner": ["changes"], "Algorithm": ["defaults"]},
)

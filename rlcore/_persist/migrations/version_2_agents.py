"""From version 2, for agents, learners and their settings."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlcore._persist import nodes
from rlcore._persist.migrations.table import Change, part
from rlcore._persist.nodes import SKIP, UNCHANGED, State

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


def _move_to_settings(state: State) -> None:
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
        is_unchanged = schedule.keys() - {UNCHANGED} <= schedule.get(UNCHANGED, {}).keys()
    else:
        is_unchanged = key in state.get(UNCHANGED, ())
    if is_unchanged:
        state[key] = SKIP
        state[UNCHANGED] = {k: v for k, v in state.get(UNCHANGED, {}).items() if k != key}


def _move_attributes(state: State) -> None:
    """The attributes of a user's optimiser were part of its state."""
    if isinstance(optimizer := state.get("optimizer"), dict) and "attributes" in optimizer:
        state["optimizer"] = {k: v for k, v in optimizer.items() if k != "attributes"}
        state["optimizer attributes"] = optimizer["attributes"]


def _name_the_parameters(state: State, step: Mapping[str, Any]) -> None:
    """The moments were laid out by position. With no layout, they were those of all the parameters
    or, in version 1, of those that needed gradients."""
    if "momentum" not in state or "count" not in state:  # The check of the keys reports it.
        return
    momentum, count = nodes.bare(state["momentum"]), int(nodes.bare(state["count"]))
    parameters = list(step.get("_parameters", {}).items())
    layout = nodes.bare(state.get("layout", SKIP))
    if not len(momentum):  # It was another optimiser than the built-in Adam.
        members, skipped = [], []
    elif layout not in (SKIP, None):
        members, skipped = [parameters[i] for i in layout["members"]], layout["skipped"]
    else:
        trainable = [(name, p) for name, p in parameters if p.requires_grad]
        # The parameters that a step trains only since version 3 come last.
        guesses = [parameters, trainable, *(parameters[:n] for n in range(len(parameters)))]
        fitting = (each for each in guesses if sum(p.numel() for _, p in each) == len(momentum))
        members = next(fitting, [])
        skipped = [0] * len(members)
        if not members:
            warnings.warn(
                "The saved optimiser is of a network with other parameters frozen, so it starts "
                "afresh.",
                stacklevel=2,
            )
    state.pop(UNCHANGED, None)  # It describes the forms that the moments had then.
    state["layout"] = [[name, p.numel()] for name, p in members]
    state["count"], state["counts"] = count, momentum.new_tensor([count - n for n in skipped])


def _add_input_rules(state: State) -> None:
    """Every large grid was an image, and all bytes were scaled. Version 1 normalised no image."""
    model = nodes.bare(state.get("model"))
    weights = nodes.bare(model.get("state", {})) if isinstance(model, dict) else {}
    has_normalizer = any(key.startswith("inputs.") and ".normalizer." in key for key in weights)
    rules = {"keeps_shapes": False, "scales_codes": True, "normalizes_images": has_normalizer}
    state["input rules"] = rules


def with_image_rule(header: State) -> State:
    """A user's own network got every large grid as an image, which is now `images="large"`."""
    settings = header.get("settings")
    if isinstance(settings, dict) and settings.get("network") and settings.get("images") is None:
        if _has_wide_grid(header.get("spaces")):
            return header | {"settings": settings | {"images": "large"}}
    return header


def _has_wide_grid(spaces: object) -> bool:
    """Whether the JSON of some spaces has a Box of three axes or more, of more than bytes."""
    if isinstance(spaces, dict) and spaces.get("type") == "Box":
        return len(spaces["shape"]) > 2 and np.dtype(spaces["dtype"]).itemsize > 1
    parts = list(spaces.values()) if isinstance(spaces, dict) else spaces
    return isinstance(parts, list) and any(map(_has_wide_grid, parts))


def _add_layer_norm(state: State) -> None:
    """In version 1, a behaviour model could not have it."""
    if "behaviour" in (shapes := state["shapes"]):
        state["shapes"] = shapes | {"behaviour": {"layer_norm": False} | shapes["behaviour"]}


def _drop_checksum(state: State) -> None:
    """Version 2's checksum of a game covered other arrays, so it can't be compared."""
    state["game"] = None


CHANGES = {
    "AbstractLearner": Change(added=["settings"], convert=_move_to_settings, dropped=["changes"]),
    "ActorCriticLearner": Change(added=["calibrated"]),
    "Agent": Change(added=["reward_transform"]),
    "Algorithm": Change(added=["other defaults"], convert=_name_the_defaults, dropped=["defaults"]),
    "CFR": Change(convert=_drop_checksum),
    "EpsilonGreedy": Change(convert=functools.partial(_drop_if_unchanged, "epsilon")),
    "GaussianNoise": Change(convert=functools.partial(_drop_if_unchanged, "sigma")),
    "GradientStep": Change(
        added=["optimizer attributes", "counts"], convert=_move_attributes, fit=_name_the_parameters
    ),
    "LearnedPolicy": Change(added=["needs_mask"]),
    "Learner": Change(added=["input rules"], convert=_add_input_rules),
    "ModelBasedLearner": Change(convert=_add_layer_norm),
    "Softmax": Change(convert=functools.partial(_drop_if_unchanged, "temperature")),
    "Trajectory": Change(added=["dataset_sampler"]),
}

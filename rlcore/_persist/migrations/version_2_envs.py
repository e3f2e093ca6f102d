"""From version 2, for envs and wrappers.

Version 2 had a class for each kind of lanes and for each wrapper around lanes, and each kept what
its lanes showed in keys of its own. Those keys are now a batch, and the rest a backend's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlcore._persist import names
from rlcore._persist.migrations.table import Change, part
from rlcore._persist.nodes import SKIP, UNCHANGED, State, bare, is_skip

TAGS = {
    **dict.fromkeys(("EnvLanes", "TurnLanes", "GymnasiumLanes"), "VectorEnv"),
    **dict.fromkeys(("_GameLane", "_SeatLane"), "LaneView"),
    "PlayerTurns": "PlayerLanes",
    "_Remembering": "RememberingWrapper",
    "LanesWrapper": "AbstractEnvWrapper",
    "ActionTransformedLanes": "ActionTransformedEnv",
    "FlatLanes": "FlattenStateEnv",
    "LegalActionsLanes": "LegalActionsEnv",
    "ObservedLanes": "ObservationFunctionEnv",
    "RepeatingLanes": "RepeatActionEnv",
    "RewardOverriddenLanes": "RewardOverriddenEnv",
    "RewardTransformedLanes": "RewardTransformedEnv",
    "StackedLanes": "StackFramesEnv",
    "StateCachedLanes": "StateCachedEnv",
    "StateTransformedLanes": "StateTransformedEnv",
    "TimeoutLanes": "MaxTimeoutEnv",
}
_GYMNASIUM_KEYS = "next_seed", "ended", "fresh", "upcoming", "layers", "reset_options"


def _spelling(state: State, key: str) -> str | None:
    """How `state` spells a key. Version 1's migration takes that of a lost class for a user's."""
    spellings = key, names.USERS + key, f"{names.USERS}_{key}"
    return next((spelling for spelling in spellings if spelling in state), None)


def _pop(state: State, key: str, default: object = None) -> Any:
    node = state.pop(_spelling(state, key) or key, SKIP)
    return default if is_skip(node) else node


def _has_lanes(state: State) -> bool:
    """A user's single wrapper may have an attribute with one of these names, but hardly all."""
    return all(_spelling(state, key) for key in ("now", "global_states", "last_actions"))


def _make_batch(state: State, **turns: object) -> None:
    columns, global_states = _pop(state, "now"), _pop(state, "global_states")
    _pop(state, "last_actions")
    if UNCHANGED in state:  # It names the classes of the parts, and those have other names now.
        state[UNCHANGED] = {k: v for k, v in state[UNCHANGED].items() if k != "env"}
    fields = {"columns": columns, "global_states": global_states, "has_tensors": False}
    fields |= {"turns": None, "since_move": None, "is_whole": True} | turns
    batch = part(fields, 3, "LaneBatch") | {"@": "object", "label": None}
    state["batch"] = batch if columns else None


def _convert_lanes(state: State) -> None:
    if not _has_lanes(state):
        return
    if "game" in state or not _spelling(state, "active"):  # A player's view, or an ArrayEnv.
        _make_batch(state)
        return
    backend = {"active": _pop(state, "active")}
    if _spelling(state, "lanes"):
        _pop(state, "readings")
        backend["lanes"] = [_driver(lane) for lane in _pop(state, "lanes")]
    else:
        backend |= {key: _pop(state, key, SKIP) for key in _GYMNASIUM_KEYS}
    turns = [key for key in ("turns", "since_move", "is_whole") if key in state]
    _make_batch(state, **{key: _pop(state, key, False) for key in turns})
    state["backend"] = part(backend, 2)


def _driver(lane: State) -> State:
    env = part(lane["env"], lane.get("version", 1))
    return part({"env": env, "is_lost": lane.get("lost", False)}, 3)


def _convert_wrapper(state: State) -> None:
    if _has_lanes(state):
        _make_batch(state)
        _pop(state, "active")
        state.setdefault("multiplayer", SKIP)


def _forget(*keys: str) -> Callable[[State], None]:
    """For what a wrapper kept beside its batch, and now works out again at the next step."""

    def convert(state: State) -> None:
        if not is_skip(state["batch"]):
            state.pop("allowed", None)
            state.update(dict.fromkeys(keys, SKIP))

    return convert


def _convert_frames(state: State) -> None:
    """Around lanes, the past frames were one array, with a flag for the lanes that had any."""
    state["is_new"] = {}
    if not is_skip(state["batch"]):
        state["is_new"] = _each_player(state.pop("has_past"), lambda flags: ~bare(flags))
        state["past"] = _each_player(state["past"], lambda frames: _split(bare(frames)))


def _each_player(node: Any, f: Callable[[Any], object]) -> Any:
    if (node := bare(node)).get("@") == "dict":
        return node | {"state": (node["state"][0], [*map(f, node["state"][1])])}
    return {player: f(own) for player, own in node.items()}


def _split(frames: Any) -> list[Any]:
    """A tree of arrays with an axis of frames after that of lanes, as a list of frames."""
    if isinstance(frames, np.ndarray):
        return list(frames.swapaxes(0, 1))
    if isinstance(frames, dict):
        each = zip(*(_split(bare(own)) for own in frames.values()), strict=True)
        return [dict(zip(frames, parts, strict=True)) for parts in each]
    return list(zip(*(_split(bare(own)) for own in frames), strict=True))


CHANGES = {
    "AbstractEnvWrapper": Change(added=["batch"], convert=_convert_wrapper),
    "GymnasiumEnv": Change(dropped=["maskable", "has_mask_method"]),
    "Ledger": Change(added=["awaits_pass"]),
    "LegalActionsEnv": Change(convert=_forget()),
    "ObservationFunctionEnv": Change(convert=_forget("shown", "before")),
    "StackFramesEnv": Change(added=["is_new"], convert=_convert_frames),
    "StateTransformedEnv": Change(convert=_forget("shown")),
    "VectorEnv": Change(added=["batch", "backend"], convert=_convert_lanes),
}


def upgraded_outline(outline: Mapping[str, str], now: Mapping[str, str]) -> Mapping[str, str]:
    """A checkpoint's outline, with today's names for the layers of its lanes."""
    layers = now.get("array env", "")
    if "array env" in outline:
        old = outline["array env"].split(" round ")
        layers = " round ".join(TAGS.get(name, name) for name in old)
    elif not layers.startswith("ObservationFunctionEnv"):  # Under that, none were listed.
        return outline
    return {**outline, "array env": layers}

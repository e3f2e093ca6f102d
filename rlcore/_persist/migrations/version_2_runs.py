"""From version 2, for a checkpoint's layout, for hooks, and for other libraries' envs."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlcore._persist import names, nodes, values
from rlcore._persist.migrations.table import Change, part
from rlcore._persist.nodes import SKIP, State, bare, is_skip, tag_of_node, tagged


@dataclasses.dataclass
class _Patch:
    """A node that changes only the listed attributes or items of whatever stands in its place."""

    state: dict[Any, Any]

    def __call__(self, restorer: Any, current: Any) -> Any:
        if values.kind_of(current) is values.Kind.OBJECT:
            restorer.patch(current, self.state)
            return current
        held = dict(values.contents(values.Place(current)))
        for key, node in self.state.items():
            new = restorer.value(held.get(key), node)
            is_item = isinstance(current, list | deque) and type(key) is int and key in held
            if new is not held.get(key) and (is_item or isinstance(current, dict)):
                current[key] = new
        return current


def convert_checkpoint(saved: State, version: int) -> None:
    """Make the stop conditions parts like any other. They had not yet counted the saved step."""
    stops = {name: part(state, version) for name, state in saved.pop("stops").items()}
    roots = saved["parts"] | saved.pop("users' stops") | stops
    saved["parts"] = nodes.document(nodes.rewritten(roots, _method), has_paths=False)
    saved |= {"is checked": False, "answers": {}, "settings": {}}


def _method(old: object, node: Any) -> Any:
    """A bound method was stored as its object."""
    return _Patch({"__self__": node["state"]}) if tag_of_node(node) == "method" else node


def line_up_roots(pickers: Sequence[object], is_member: Callable[[object], bool]) -> State:
    """The policies, hooks and functions that line-up functions name, which were stored by name."""
    found = {}
    for index, picker in enumerate(pickers):
        for name, value in _named_by(picker):
            items: Any = [("", value)]
            if isinstance(value, list | tuple | deque | dict):
                items = enumerate(value.values() if isinstance(value, dict) else value)
            for place, item in items:
                if name == "self" or is_member(item) or inspect.isfunction(item):
                    found[f"line-up {index} {name} {place}".strip()] = item
    return found


def _named_by(picker: object) -> Iterator[tuple[str, object]]:
    if inspect.ismethod(picker):
        yield "self", picker.__self__
        yield from values.attributes(picker.__self__).items()
    if inspect.isfunction(function := getattr(picker, "__func__", picker)):
        yield from values.contents(values.Place(function))


def _rewards(state: State) -> None:
    """Many episodes' rewards were packed into one array for each player."""
    if isinstance(packed := state.get("rewards"), tuple):
        players, records = [], []
        for player, numbers, ends in packed:
            flat, bounds = numbers.tolist(), itertools.pairwise([0, *ends.tolist()])
            players.append(player)
            records.append([flat[start:end] for start, end in bounds])
        state["rewards"] = records[0] if players == [None] else tagged("dict", (players, records))


def _history(state: State) -> None:
    """An `Evaluate`'s records were packed into tables of arrays, or else stored one by one."""
    records = []
    for table in state["history"]:
        if tag_of_node(table):
            records.append(table)
            continue
        columns = {name: array.tolist() for name, array in table.items() if name != "players"}
        for name in ("mean", "std", "returns") if table["players"] else ():
            columns[name] = [tagged("dict", (list(table["players"]), r)) for r in columns[name]]
        for row in zip(*columns.values(), strict=True):
            record = tagged("object", {"score": None} | dict(zip(columns, row, strict=True)))
            records.append(record | {"class": names.OURS + "EvaluationRecord", "version": 2})
    state["history"] = records


def _wandb(state: State) -> None:
    """The logger's id was that of its W&B run."""
    state["run_id"] = state["id"]


def _frames(state: State) -> None:
    """A buffer's frames were stored as their bare keys."""
    state["frames"] = part(state["frames"], 2)


def _steps(state: State) -> None:
    """A pipeline's step that has no `state_dict` was stored as its bare attributes."""
    state["steps"] = [s if tag_of_node(s) else _Patch(s) for s in state["steps"]]


def _layers(state: State) -> None:
    """Each layer of a foreign env was stored as its bare attributes."""
    if isinstance(layers := state.get("layers"), list):
        state["layers"] = [_partial(own) | {"label": f"layer {i}"} for i, own in enumerate(layers)]


def _partial(attributes: State) -> State:
    return tagged("partial", tagged("object", attributes))


def _without_patches(attributes: State) -> State:
    """The env keeps its start and stores it again, so that must consist of today's nodes."""
    return {
        key: _partial(_without_patches(node.state)) if isinstance(node, _Patch) else node
        for key, node in attributes.items()
    }


def _foreign_env(state: State) -> None:
    """An env that is replayed had its data by path, and its spaces' generators apart from that."""
    data = [] if is_skip(state.get("data", SKIP)) else _unescaped(state["data"])
    if "start" in state and "layers" not in state:
        start = _unescaped(state["start"]) or {}
        depth = len(data or start.get("layers", ()))
        state["layers"] = [{} for _ in range(depth)] or SKIP
        if start:
            own = start.pop("data", [])
            start["layers"][-1] = start["layers"][-1] | _without_patches(_by_path(own, "start"))
            _layers(start)
            state["start"] = _escaped(start, {"options"})
    for index, own in enumerate(data):
        state["layers"][index] = state["layers"][index] | _by_path(own, index)
    if state.get("spaces") and not is_skip(state["spaces"]) and not is_skip(state["layers"]):
        state["layers"][-1] |= state["spaces"]
    _layers(state)


def _by_path(data: list[tuple[tuple[Any, ...], Any]], scope: object) -> State:
    """Values by path, as nested patches. They were captured with labels of their own."""

    def relabelled(old: object, node: Any) -> Any:
        key = "state" if tag_of_node(node) == "same" else "label"
        has_label = tag_of_node(node) and key in node
        return node | {key: f"data {scope} {node[key]}"} if has_label else node

    attributes: State = {}
    for (*holders, last), node in data:
        held = attributes
        for key in holders:
            held = held.setdefault(key, _Patch({})).state
        held[last] = nodes.rewritten(node, relabelled)
    return attributes


def _unescaped(node: Any) -> Any:
    """The tree that was itself captured as data. The reset's options are no tree, and stay."""
    node = bare(node)
    if tag_of_node(node) == "dict":
        node = dict(zip(*node["state"], strict=True))
    elif tag_of_node(node):
        return node
    if isinstance(node, dict):
        return {key: held if key == "options" else _unescaped(held) for key, held in node.items()}
    return type(node)(map(_unescaped, node)) if isinstance(node, list | tuple) else node


def _escaped(tree: State, kept: set[str]) -> State:
    def escaped(old: object, node: Any) -> Any:
        return tagged("dict", (list(node), list(node.values()))) if tag_of_node(node) else node

    return {k: node if k in kept else nodes.rewritten(node, escaped) for k, node in tree.items()}


CHANGES = {
    "Acting": Change(added=["inputs", "is_scaled"]),
    "AgentHead": Change(convert=_steps),
    "Evaluate": Change(added=["kept agent"], convert=_history),
    "ForeignEnv": Change(convert=_foreign_env, dropped=["data", "spaces"]),
    "GymnasiumBackend": Change(added=["reset_keys"], convert=_layers),
    "MLflow": Change(added=["valid_names"]),
    "ReplayBuffer": Change(convert=_frames),
    "RewardsPerEpisode": Change(convert=_rewards),
    "Tracker": Change(added=["count"]),
    "WandB": Change(added=["run_id"], convert=_wandb),
}

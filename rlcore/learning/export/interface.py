"""What the caller of an ONNX file sees: its inputs, its output and its metadata."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Sequence

from rlcore._base import trees
from rlcore._base.checks import import_extra
from rlcore.data.signature import Spaces, space_tree, stored_dtype
from rlcore.envs import masks, spaces
from rlcore.learning.export.framed import shown_spaces
from rlcore.learning.export.sets import input_tree
from rlcore.policies import LearnedPolicy
from rlcore.policies.legality import mask_entry

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

FILE_VERSION = 2
MEMORY, NEXT_MEMORY = "memory", "next_memory"
_GIVEN_OR_USUAL = """given_or_usual () => () {
    has_mask = OptionalHasElement(mask)
    used_mask = If(has_mask) <
        then_branch = given () => (bool[?, ?] given_mask) { given_mask = OptionalGetElement(mask) },
        else_branch = usual () => (bool[?, ?] other_mask) { other_mask = Identity(usual_mask) }>
}"""


def input_paths(signature: Spaces) -> dict[str, list[Any]]:
    """Each leaf's input name, and the keys that lead to it within an observation."""
    paths: dict[str, list[Any]] = {}
    for keys in trees.paths(input_tree(signature.state)):
        stem = "observation"
        if signature.players:  # A team's observation holds its own, everyone's, and the seat.
            field, *keys = keys
            stem = {"seat": "player", "global": "global_state"}.get(field, stem)
            if field == "all":
                keys[0] = signature.players[keys[0]]
        paths[_free_name(stem, keys, paths)] = keys
    return paths


def output_paths(signature: Spaces) -> dict[str, list[Any]]:
    """Each output's name, and the keys that lead to it within an action."""
    paths: dict[str, list[Any]] = {}
    for keys in trees.paths(space_tree(signature.action)):
        paths[_free_name("action", keys, paths)] = keys
    return paths


def _free_name(stem: str, keys: list[Any], taken: Container[str]) -> str:
    name = ".".join(map(str, [stem, *keys]))
    while name in taken:  # The key "a.b" may stand beside a Dict "a" that has "b".
        name += "_"
    return name


def mask_inputs(signature: Spaces) -> list[str]:
    """The inputs that make up the observation's own mask, if it has one that lies end to end."""
    tree = input_tree(signature.state)
    names = iter(input_paths(signature))
    if (entry := mask_entry(signature, trees.tree_map(lambda _: next(names), tree))) is None:
        return []
    size = sum(math.prod(leaf.shape) for leaf in trees.leaves(mask_entry(signature, tree)))
    return list(trees.leaves(entry)) if size == masks.mask_size(signature.action) else []


def give_mask_a_default(model: ModelProto, signature: Spaces, keep_input: bool) -> None:
    """Use the observation's mask, or one of all true, wherever the input `mask` is left out."""
    onnx, graph = import_extra("onnx", "export"), model.graph
    make, node = onnx.helper, onnx.helper.make_node
    if parts := mask_inputs(signature):
        flags = [f"mask_flags_{i}" for i in range(len(parts))]
        added = [node("Concat", flags, ["usual_mask"], axis=1)]
        for name, flag in zip(parts, flags, strict=True):
            flatten = node("Flatten", [name], [f"flat_{flag}"])
            added[:0] = flatten, node("Cast", flatten.output, [flag], to=onnx.TensorProto.BOOL)
    else:
        read = set(_names_read(graph))
        first = next(value.name for value in graph.input if value.name in read)
        true = onnx.numpy_helper.from_array(np.array([True]))
        added = [
            node("Shape", [first], ["mask_rows"], end=1),
            node("Constant", [], ["mask_width"], value_ints=[masks.mask_size(signature.action)]),
            node("Concat", ["mask_rows", "mask_width"], ["mask_shape"], axis=0),
            node("ConstantOfShape", ["mask_shape"], ["usual_mask"], value=true),
        ]
    _rename(graph, "mask", "used_mask" if keep_input else "usual_mask")
    if keep_input:
        added += onnx.parser.parse_graph(_GIVEN_OR_USUAL).node
        mask = next(value for value in graph.input if value.name == "mask")
        mask.type.CopyFrom(make.make_optional_type_proto(mask.type))
    for each in reversed(added):
        graph.node.insert(0, each)


def tidy(model: ModelProto, signature: Spaces) -> None:
    """Drop the inputs that nothing reads, and declare the shapes of the outputs."""
    make, graph = import_extra("onnx", "export").helper, model.graph
    read = set(_names_read(graph))
    for value in [value for value in graph.input if value.name not in read]:
        graph.input.remove(value)
    for output, part in zip(graph.output, signature.parts or [signature], strict=False):
        kind, shape = output.type.tensor_type.elem_type, map(int, part.action.shape or ())
        output.CopyFrom(make.make_tensor_value_info(output.name, kind, ["batch", *shape]))
    for value in graph.input:
        if value.name == MEMORY:
            graph.output[-1].type.CopyFrom(value.type)


def look_up_members(model: ModelProto, signature: Spaces) -> None:
    """Make the output hold the listed actions in place of their indices, if a tensor can."""
    if (table := _members(signature)) is None:
        return
    onnx, graph = import_extra("onnx", "export"), model.graph
    _rename(graph, "action", "action_place")
    members, make = onnx.numpy_helper.from_array(table, "action_members"), onnx.helper
    graph.initializer.append(members)
    graph.node.append(make.make_node("Gather", [members.name, "action_place"], ["action"]))
    shape = ["batch", *table.shape[1:]]
    graph.output[0].CopyFrom(make.make_tensor_value_info("action", members.data_type, shape))


def keep_within_bounds(model: ModelProto) -> None:
    """Add the inputs `low` and `high`, to which each continuous action is clipped."""
    make, graph = import_extra("onnx", "export").helper, model.graph
    _rename(graph, "action", "free_action")
    graph.input.extend(make.make_value_info(end, graph.output[0].type) for end in ("low", "high"))
    graph.node.append(make.make_node("Max", ["free_action", "low"], ["raised_action"]))
    graph.node.append(make.make_node("Min", ["raised_action", "high"], ["action"]))


def _rename(graph: GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def _members(signature: Spaces) -> np.ndarray | None:
    """The listed actions as one array, if they are all text or all numbers, and of one shape."""
    if not isinstance(space := signature.action, spaces.Choices):
        return None
    try:
        table = np.array(list(space))
    except ValueError:
        return None
    if table.dtype.kind not in "biufU" or not all(row in space for row in table):
        return None  # NumPy makes text of the numbers in a mixed list.
    return table.astype(object) if table.dtype.kind == "U" else table


def _names_read(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g)


def describe(model: ModelProto, agent: object, policy: LearnedPolicy) -> None:
    """Put what a caller must know into the file's metadata, each value as JSON."""
    signature, framing = shown_spaces(policy), policy.framing
    state, paths = signature.state, input_paths(signature)
    leaves = dict(zip(paths, trees.leaves(input_tree(state)), strict=True))
    inputs = []
    for value in model.graph.input:
        if value.name in ("low", "high"):
            shape = list(map(int, signature.action.shape or ()))
            details = {"dtype": str(signature.action.dtype), "shape": shape}
        elif value.name == MEMORY:
            details = {"dtype": "float32", "shape": [value.type.tensor_type.shape.dim[1].dim_value]}
        elif (leaf := leaves.get(value.name)) is None:
            details = {"dtype": "bool", "shape": [masks.mask_size(signature.action)]}
        else:
            item: Any = leaf.feature_space if isinstance(leaf, Sequence) else leaf
            axes = [*[None] * (item is not leaf), *map(int, item.shape)]
            details = {"dtype": stored_dtype(item).name, "shape": axes}
        where = {"keys": paths[value.name]} if value.name.startswith("observation") else {}
        optional = value.type.HasField("optional_type")
        inputs.append({"name": value.name, **details, **where, "optional": optional})
    own: Any = state["own"] if signature.players else state  # type: ignore[index]
    outputs = [{"name": name, "keys": keys} for name, keys in output_paths(signature).items()]
    metadata = {
        "format": "rlcore.export",
        "version": FILE_VERSION,
        "agent": type(agent).__name__,
        "inputs": inputs,
        "actions": outputs,
        "state_space": spaces.to_json(own),
        "action_space": spaces.to_json(signature.action),
        "players": signature.players or None,
        "state_names": policy.state_names[: framing.width if framing else None] or None,
        "action_names": policy.action_names or None,
    }
    if isinstance(signature.action, spaces.Choices):
        metadata["action_holds"] = "places" if _members(signature) is None else "members"
    for key, content in metadata.items():
        if content is not None:
            model.metadata_props.add(key=key, value=_strict_json(content))
    model.producer_name, model.producer_version = "rlcore", sys.modules["rlcore"].__version__


def _strict_json(content: object) -> str:
    """Only Python reads JSON with Infinity in it, so unbounded ends become "inf" and "-inf"."""
    loose = json.dumps(content, default=str)
    return json.dumps(json.loads(loose, parse_constant=lambda word: str(float(word))))

"""Comparing an exported file with `predict`, reading only what the file says of itself."""

import functools
import json
import operator
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from gymnasium.spaces import Box, Sequence

from rlcore._base import trees
from rlcore.data.signature import space_tree
from rlcore.envs import masks as mask_tools
from rlcore.envs import spaces
from rlcore.learning.export import export


class Exported:
    """An ONNX file, called as a deployment would call it."""

    def __init__(self, path):
        onnx.checker.check_model(str(path), full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        written = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(value) for key, value in written.items()}
        self.names = [entry["name"] for entry in self.metadata["inputs"]]
        assert self.names == [entry.name for entry in self.session.get_inputs()]

    def __call__(self, observations, mask=None, player=None, memories=None):
        """`memories` holds each player's, from one call to the next."""
        feed = {}
        for entry in self.metadata["inputs"]:
            if entry["shape"][:1] == [None]:
                value = padded_input(self.metadata["state_space"], entry, observations)
            elif "keys" in entry:
                value = functools.reduce(operator.getitem, entry["keys"], observations)
            elif entry["name"] == "memory":
                blank = np.zeros((len(next(trees.leaves(observations))), *entry["shape"]))
                value = memories.get(player and player[0], blank)
            else:
                value = {"mask": mask, "player": player}[entry["name"]]
            if value is not None:
                feed[entry["name"]] = np.asarray(value, entry["dtype"])
        if "memory" in feed:
            (memories[player and player[0]],) = self.session.run(["next_memory"], feed)
        outputs = self.metadata.get("actions", [{"name": "action", "keys": []}])
        found = self.session.run([entry["name"] for entry in outputs], feed)
        by_keys = {tuple(e["keys"]): part for e, part in zip(outputs, found, strict=True)}
        return by_keys.get((), by_keys)


def padded_input(state_space, entry, observations):
    """One input for a batch of sets. Its padding is rubbish, which the file must not see."""
    keys, space = entry["keys"], spaces.from_json(state_space)
    depth = keys.index("items") if "items" in keys else len(keys) - 1
    space, sets = (
        functools.reduce(operator.getitem, keys[:depth], x) for x in (space, observations)
    )
    sets = [spaces.unstack(space.feature_space, own) if space.stack else own for own in sets]
    rubbish = {"bool": False, "float32": np.nan}.get(entry["dtype"], 99)
    rows = np.full((len(sets), max(map(len, sets)), *entry["shape"][1:]), rubbish, entry["dtype"])
    for row, items in zip(rows, sets, strict=True):
        for slot, item in enumerate(items):
            is_mask = keys[depth] == "present"
            row[slot] = is_mask or functools.reduce(operator.getitem, keys[depth + 1 :], item)
    return rows


def random_observations(space, rows, rng):
    def draw(leaf):
        if isinstance(leaf, Sequence):  # Two items are as many as the fewest actions.
            items, sizes = draw(leaf.feature_space), rng.integers(1, 3, rows)
            sets = [np.unique(items[row : row + n], axis=0) for row, n in enumerate(sizes)]
            return spaces.stack(leaf, sets)  # Equal items would tie.
        if isinstance(leaf, Box) and leaf.dtype.kind == "f":
            low, high = np.clip(leaf.low, -1e3, None), np.clip(leaf.high, None, 1e3)
            wide = (low == -1e3) | (high == 1e3)
            size = rows, *leaf.shape
            values = np.where(wide, rng.normal(0, 2, size), rng.uniform(low, high, size))
            return values.clip(leaf.low, leaf.high).astype(leaf.dtype)
        return np.array([spaces.sample(leaf, rng) for _ in range(rows)], leaf.dtype)

    return trees.tree_map(draw, space_tree(space))


def random_masks(space, rows, rng):
    draws = rng.random((rows, mask_tools.mask_size(space)))
    parts = mask_tools.split(space, draws)
    return np.hstack([(p > 0.5) | (p == p.max(1, keepdims=True)) for p in parts])


def assert_same_actions(actual, expected):
    if isinstance(actual, dict):
        assert len(actual) == len(list(trees.leaves(expected)))
        for keys, part in actual.items():
            assert_same_actions(part, functools.reduce(operator.getitem, keys, expected))
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        scale = max(1.0, float(abs(expected).max()))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_export_matches(agent, observations=None, masks=None, rows=1_000):
    """Export `agent`, and check that onnxruntime acts as `predict` does, with and without masks.

    `observations` and `masks` are batches as `predict` takes them (for MAPPO, dicts by player).
    Those left out are drawn from the agent's spaces. Returns the `Exported` file.
    """
    signature, rng = getattr(agent, "policy", agent).spaces, np.random.default_rng(1)
    players = signature.players
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent.onnx")
        agent.export(path) if hasattr(agent, "export") else export(agent, path)
        assert list(Path(folder).iterdir()) == [path]
        exported = Exported(path)

    def each(draw, space):
        return {p: draw(space, rows, rng) for p in players} if players else draw(space, rows, rng)

    if observations is None:
        state = signature.state["own"] if players else signature.state
        observations = each(random_observations, state)
    rows = len(next(trees.leaves(observations)))
    if masks is None and mask_tools.choice_sizes(signature.action):
        masks = each(random_masks, signature.action)
        if signature.select_from is not None:  # One of the items must be legal.
            masks[:, 0] = True
    act, memories = agent.controller() if "memory" in exported.names else agent.predict, {}
    is_needed = getattr(agent, "policy", agent).needs_mask
    for mask in [None] if masks is None else [masks] if is_needed else [None, masks]:
        expected = act(observations, mask)
        if not players:
            assert_same_actions(exported(observations, mask, None, memories), expected)
        for seat, player in enumerate(players):
            sees_all = any(name.startswith(f"observation.{player}") for name in exported.names)
            seen = observations if sees_all else observations[player]
            actions = exported(seen, mask and mask[player], [seat] * rows, memories)
            assert_same_actions(actions, expected[player])
    return exported

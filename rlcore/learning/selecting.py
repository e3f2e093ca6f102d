"""The actor for `select_from`, which scores action `i` from item `i` of a set."""

from __future__ import annotations

import dataclasses
from typing import Any

from gymnasium.spaces import Dict, Discrete, Sequence
from torch import Tensor, nn
from torch.nn import functional

from rlcore._base.checks import UsageError
from rlcore.data.signature import Spaces
from rlcore.envs.spaces import numbered
from rlcore.learning.inputs import Inputs
from rlcore.learning.networks import Network, output_width
from rlcore.learning.sets import Sets, side_by_side


class ItemScores(nn.Module):
    """Scores each item by the same layers, which also read features of the whole observation.

    They read the item times a `query` of those features too. Without that product, small networks
    are slow to learn that the best item depends on the rest of the observation.
    """

    def __init__(self, key: str, features: nn.Module, query: nn.Module, layers: Network) -> None:
        super().__init__()
        self.key, self.features, self.query, self.layers = key, features, query, layers

    def forward(self, x: dict[str, Any]) -> Tensor:
        sets: Sets = x[self.key]
        items, whole = side_by_side(sets.values), sets.spread(self.features(x))
        return sets.pad(self.layers(side_by_side((items, items * self.query(whole), whole))))


class OnePerAction(nn.Module):
    """Turns scores for a padded set into (rows, n). An action that has no item scores 0."""

    def __init__(self, key: str, scores: nn.Module, n: int) -> None:
        super().__init__()
        self.key, self.scores, self.n = key, scores, n

    def forward(self, x: dict[str, Any]) -> Tensor:
        scores = _with_columns(self.scores(x).flatten(1), self.n)
        return scores.where(has_item(x[self.key], self.n), 0.0)


def has_item(sets: Sets, n: int) -> Tensor:
    """Which of `n` actions have an item, (rows, n)."""
    return _with_columns(sets.present.float(), n) > 0


def _with_columns(x: Tensor, n: int) -> Tensor:
    return functional.pad(x, (0, n))[:, :n]


def outputs_per_item(network: nn.Module, inputs: Inputs, key: str) -> int:
    """How many numbers a network gives for each item of a set; 0 if it gives a fixed number."""
    flat, example = Network(network, nn.Flatten()), inputs.example(items=2)
    longer = example | {key: inputs.example(items=3)[key]}
    return output_width(flat, longer) - output_width(flat, example)


def with_selection(spaces: Spaces, settings: object) -> Spaces:
    """The spaces with the settings' `select_from`, which is checked against both."""
    if (key := getattr(settings, "select_from", None)) is None:
        return dataclasses.replace(spaces, select_from=None) if spaces.select_from else spaces
    if spaces.players:
        raise UsageError("select_from can't work in a team's agent. Use PPO or DQN for its seats.")
    parts = spaces.state.spaces if isinstance(spaces.state, Dict) else {}
    if not isinstance(parts.get(key), Sequence):
        raise UsageError(
            f"select_from={key!r} needs a Dict observation with a Sequence under that key, and the "
            f"state space is {spaces.state}."
        )
    if not isinstance(numbered(spaces.action), Discrete):
        raise UsageError(f"select_from needs Discrete actions, not {spaces.action}.")
    for name in ("dueling", "memory", "share_features", "distribution"):
        if getattr(settings, name, None):
            raise UsageError(f"select_from can't be combined with {name}. Leave one out.")
    return dataclasses.replace(spaces, select_from=key)

"""Batches of sets and of graphs as networks read them, and the default encoder for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlcore._base import trees
from rlcore.learning.layers import Dense

_WIDTH = 64
_MESSAGE_ROUNDS = 2
_ROWS_AT_ONCE = 256


class Sets:
    """A batch of sets. It unpacks as the pair `(items, present)`, which is padded when first read.

    Like a tensor, it can be indexed by a slice or a tensor of rows, and joined by `torch.cat`.

    Attributes:
        values: The items of all rows end to end, nested as an item is.
        counts: How many items each row has.
    """

    ndim = 1

    def __init__(self, values: Any, counts: Tensor) -> None:
        self.values, self.counts, self.shape = values, counts, counts.shape

    @functools.cached_property
    def items(self) -> Any:
        """(rows, longest, ...), with zeros for padding, and nested as an item is."""
        return trees.tree_map(self.pad, self.values)

    @functools.cached_property
    def present(self) -> Tensor:
        """(rows, longest), true where there is an item. It has a column even if all are empty."""
        longest = max([1, *self.counts.tolist()])
        return torch.arange(longest, device=self.counts.device) < self.counts[:, None]

    @functools.cached_property
    def starts(self) -> Tensor:
        """Where each row's first item is in `values`."""
        return self.counts.cumsum(0) - self.counts

    @functools.cached_property
    def rows(self) -> Tensor:
        """The row of each item in `values`."""
        return torch.repeat_interleave(self.counts)

    def pad(self, per_item: Tensor) -> Tensor:
        """(items, ...) to (rows, longest, ...)."""
        padded = per_item.new_zeros(*self.present.shape, *per_item.shape[1:])
        return padded.index_put((self.present,), per_item)

    def spread(self, per_row: Tensor) -> Tensor:
        """(rows, n) to (items, n)."""
        # The gradient of an embedding is summed in a fixed order, unlike that of an index.
        return functional.embedding(self.rows, per_row)

    def pool(self, per_item: Tensor, mode: str) -> Tensor:
        """The "mean" or "max" of each row's items, (items, n) to (rows, n); 0 for an empty row."""
        every = torch.arange(len(per_item), device=per_item.device)
        return functional.embedding_bag(every, per_item, self.starts, mode=mode)

    def with_values(self, values: Any) -> Self:
        """The same sets, with other values for their items."""
        return type(self)(values, self.counts)

    def to(self, device: torch.device | None) -> Self:
        """The same sets on a device."""
        return type(self)(*trees.tree_map(lambda x: x.to(device), (self.values, self.counts)))

    def index_select(self, dim: int, rows: Any) -> Self:
        """Some rows."""
        counts = self.counts[rows]
        shifts = (self.starts[rows] - (counts.cumsum(0) - counts)).repeat_interleave(counts)
        places = shifts + torch.arange(len(shifts), device=shifts.device)
        return type(self)(trees.take(self.values, places), counts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            return (self.items, self.present)[index]
        return self.index_select(0, index)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.items, self.present))

    def __len__(self) -> int:
        return len(self.counts)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any, *rest: Any) -> Any:
        if function is not torch.cat:
            return NotImplemented
        parts = ((each.values, each.counts) for each in args[0])
        return cls(*trees.tree_map(lambda *leaves: torch.cat(leaves), *parts))

    def __repr__(self) -> str:
        shapes = trees.tree_map(lambda x: ["rows", "longest", *x.shape[1:]], self.values)
        return f"(items shaped {shapes}, present)"


class Graphs:
    """A batch of graphs, joined into one large graph as PyTorch Geometric joins them.

    Its four fields can be read by attribute or by key, or unpacked in this order. It is indexed by
    rows and joined as `Sets` are, and its `len` is the number of graphs.

    Attributes:
        nodes: The nodes of all graphs end to end, (nodes, ...).
        edges: The same for the edges. With no edge space, it is (edges, 0).
        edge_links: (edges, 2), the places in `nodes` of each edge's source and target.
        graph: (nodes,), the row that each node belongs to.
    """

    ndim = 1

    def __init__(self, node_sets: Sets, edge_sets: Sets) -> None:
        self.node_sets, self.edge_sets, self.shape = node_sets, edge_sets, node_sets.shape
        self.nodes, self.graph = node_sets.values, node_sets.rows
        self.edges, own_links = edge_sets.values
        self.edge_links = own_links + node_sets.starts[edge_sets.rows, None]

    def to(self, device: torch.device | None) -> Graphs:
        """The same graphs on a device."""
        return Graphs(self.node_sets.to(device), self.edge_sets.to(device))

    def index_select(self, dim: int, rows: Any) -> Graphs:
        """Some rows."""
        return Graphs(self.node_sets[rows], self.edge_sets[rows])

    def __getitem__(self, index: Any) -> Any:
        return getattr(self, index) if isinstance(index, str) else self.index_select(0, index)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.nodes, self.edges, self.edge_links, self.graph))

    def __len__(self) -> int:
        return len(self.node_sets)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any, *rest: Any) -> Any:
        if function is not torch.cat:
            return NotImplemented
        return cls(
            function([x.node_sets for x in args[0]]), function([x.edge_sets for x in args[0]])
        )

    def __repr__(self) -> str:
        return "(nodes, edges, edge_links, graph)"


def side_by_side(tree: Any) -> Tensor:
    """Every part of a batch flattened, and all joined as (rows, features)."""
    flat = [x if x.ndim == 2 else x[..., None].flatten(1) for x in trees.leaves(tree)]
    return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)


def in_parts(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function` of a rollout's rows, in parts if a network may pad them all to the longest set."""
    sets = next((x for x in trees.leaves(rows) if type(x) is Sets), ())
    if len(sets) <= _ROWS_AT_ONCE:
        return function(rows)
    starts = range(0, len(sets), _ROWS_AT_ONCE)
    results = [function(trees.take(rows, slice(i, i + _ROWS_AT_ONCE))) for i in starts]
    return trees.tree_map(lambda *parts: torch.cat(parts), *results)


def _summary(sets: Sets, features: Tensor) -> Tensor:
    pooled = [sets.pool(features, mode) for mode in ("mean", "max")]
    return torch.cat([*pooled, (sets.counts[:, None] + 1.0).log()], dim=1)


class SetEncoder(nn.Module):
    """Deep Sets (Zaheer et al. 2017): the mean and maximum of items' features, and their number."""

    def __init__(self, example: Sets, gain: float | None) -> None:
        super().__init__()
        self.first = Dense(side_by_side(example.values).shape[1], _WIDTH, gain)
        self.second = Dense(_WIDTH, _WIDTH, gain)

    def forward(self, sets: Sets) -> Tensor:
        return _summary(sets, self.second(self.first(side_by_side(sets.values)).relu()).relu())


class GraphEncoder(nn.Module):
    """Passes messages along the edges (Gilmer et al. 2017), and then reads the nodes as a set."""

    def __init__(self, example: Graphs, gain: float | None) -> None:
        super().__init__()
        self.first = Dense(side_by_side(example.nodes).shape[1], _WIDTH, gain)
        seen, rounds = 2 * _WIDTH + side_by_side(example.edges).shape[1], range(_MESSAGE_ROUNDS)
        self.messages = nn.ModuleList(Dense(seen, _WIDTH, gain) for _ in rounds)
        self.updates = nn.ModuleList(Dense(3 * _WIDTH + 1, _WIDTH, gain) for _ in rounds)

    def forward(self, graphs: Graphs) -> Tensor:
        nodes = self.first(side_by_side(graphs.nodes)).relu()
        targets, order = graphs.edge_links[:, 1].sort(stable=True)
        incoming = Sets(side_by_side(graphs.edges)[order], targets.bincount(minlength=len(nodes)))
        for message, update in zip(self.messages, self.updates, strict=True):
            ends = functional.embedding(graphs.edge_links[order], nodes)
            sent = message(side_by_side((ends, incoming.values))).relu()
            nodes = update(side_by_side((nodes, _summary(incoming, sent)))).relu()
        return _summary(graphs.node_sets, nodes)


ENCODERS = {Sets: SetEncoder, Graphs: GraphEncoder}

"""A game's whole tree, walked once into arrays.

A *node* is a position, a chance turn, or one player's pick where several act at once. A *sequence*
is all that one player has known and done up to one of its moves. A *slot* is a move's place in a
table by information state; where a key forgets the past, several sequences share one.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Discrete

from rlcore._base import limits, seeds
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist import state
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import AbstractEnv, Player, ask, has_lanes, layers_of, seat_of
from rlcore.envs.queries import for_player, require_methods, seats
from rlcore.envs.spaces import Choices
from rlcore.games.positions import action_of, branches, knowledge, movers, moves_of, rewards_of
from rlcore.games.probing import is_larger, sample_of, wrapper_hides

_CHANCE = -1
Visitor = Callable[[AbstractEnv, int, int, "Choice"], None]
"""Called at each turn with the game, the mover's seat, and its first sequence and choice."""


class Choice(NamedTuple):
    """An information state: its legal moves, and the first of the slots that they take up."""

    slot: int
    moves: Sequence[Any]


class _Level(NamedTuple):
    """The sequences of one length. Those that are alternatives stand together, as a group."""

    sequences: np.ndarray
    starts: np.ndarray
    groups: np.ndarray
    parents: np.ndarray
    """For each group, the sequence that leads to it."""


class PlayerSequences:
    """One player's part of the tree, which the walk fills in. Sequence 0 is the empty one.

    Attributes:
        choices: Each information state, by its key.
        slots: For each sequence, where its last move stands in a table by information state.
        at: The player's sequence at each node.
    """

    def __init__(self) -> None:
        self.choices: dict[Hashable, Choice] = {}
        self.n_slots = 0
        self._firsts: dict[tuple[int, int], int] = {}
        self._rows = [(0, 0, 0, 0)]  # Each sequence's slot, parent, first sibling and length.

    def choice(self, game: AbstractEnv, player: Player) -> Choice:
        """Return the player's information state in `game`, adding it if it is new."""
        moves = list(moves_of(game, player))
        if (choice := self.choices.get(key := key_of(game, player, moves))) is None:
            choice = self.choices[key] = Choice(self.n_slots, moves)
            self.n_slots += len(moves)
        elif choice.moves != moves and sorted(map(repr, choice.moves)) != sorted(map(repr, moves)):
            raise UsageError(
                f"{game!r} has the information_state() {key!r}{for_player(player)} with the legal "
                f"actions {choice.moves}, and with {moves}. Put in it all that the player knows."
            )
        return choice

    def first_sequence(self, parent: int, choice: Choice) -> int:
        """Return the sequence of `choice`'s first move after `parent`. Its other moves follow."""
        if (first := self._firsts.get((parent, choice.slot))) is None:
            first = self._firsts[parent, choice.slot] = len(self._rows)
            length = self._rows[parent][-1] + 1
            slots = range(choice.slot, choice.slot + len(choice.moves))
            self._rows += [(slot, parent, first, length) for slot in slots]
        return first

    def finish(self, at: np.ndarray) -> None:
        """Turn what the walk has found into arrays."""
        self.slots, parents, firsts, lengths = np.array(self._rows).T.copy()
        self.at, self._levels, self._rows, self._firsts = at, [], [], {}
        sizes = np.array([len(choice.moves) for choice in self.choices.values()], int)
        self._states, self._even = np.arange(len(sizes)).repeat(sizes), 1 / sizes.repeat(sizes)
        order = np.argsort(lengths, kind="stable")
        for level in np.split(order, np.cumsum(np.bincount(lengths))[:-1])[1:]:
            starts = np.flatnonzero(is_first := firsts[level] == level)
            groups = np.cumsum(is_first) - 1
            self._levels.append(_Level(level, starts, groups, parents[level[starts]]))

    def mix(self, weights: np.ndarray) -> np.ndarray:
        """The chance of each sequence's last move, in proportion to the slots' positive weights."""
        if not len(weights):  # The player never moves.
            return np.ones(1)
        positive = np.maximum(weights, 0)
        sums = np.bincount(self._states, positive)[self._states]
        chances = np.divide(positive, sums, out=self._even.copy(), where=sums > 0)
        return np.asarray(chances[self.slots])

    def reach(self, chances: np.ndarray) -> np.ndarray:
        """How likely the player is to play each sequence, given the chance of its last move."""
        reach = np.ones(len(chances))
        for sequences, _, groups, parents in self._levels:
            reach[sequences] = reach[parents][groups] * chances[sequences]
        return reach

    def best_reply(self, worth: np.ndarray) -> float:
        """The most that the player can get. `worth` is by node."""
        values = np.bincount(self.at, worth, len(self.slots))
        for sequences, starts, _, parents in reversed(self._levels):
            np.add.at(values, parents, np.maximum.reduceat(values[sequences], starts))
        return float(values[0])


def key_of(game: AbstractEnv, player: Player, moves: Sequence[object]) -> Hashable:
    """The key of a player's information state. A state alone may not tell what is legal."""
    key = knowledge(game, player)
    return key if hasattr(game, "information_state") else (key, repr(list(moves)))


class _Nodes:
    """The nodes that the walk has found. The lists describe the edge that leads to each."""

    def __init__(self) -> None:
        self.parents, self.depths, self.seats, self.sequences = [0], [0], [_CHANCE], [0]
        self.chances = [1.0]
        self.returns: dict[int, list[float]] = {}

    def add(self, parent: int, seat: int, sequence: int, chance: float = 1.0) -> int:
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.seats.append(seat)
        self.sequences.append(sequence)
        self.chances.append(chance)
        return len(self.parents) - 1


class Tree:
    """The tree of `env`, which is left as it is. It never changes, so copies share it.

    The nodes are ordered by depth.

    Attributes:
        players: The seats, in the order of `parts`, `moves` and the rows of `returns`.
        parents: Each node's parent.
        returns: Each seat's return at each node that ends the game, and 0 at the others.
        luck: How likely chance is to lead to each node.
        moves: The nodes that each seat's moves lead to, in the order of a depth-first walk.
    """

    def __init__(self, env: AbstractEnv, who: str, visit: Visitor | None = None) -> None:
        self._source, self._who = env, who
        with seeds.globals_kept():
            game = self._copy_of(env)
            self.players = list(seats(game))
            self.parts, nodes = [PlayerSequences() for _ in self.players], _Nodes()
            self._require_suited(game)
            self._walk(game, nodes, visit)
        self._as_walked = (repr(env), env.state_dict()) if visit is None else None
        self._lay_out(nodes)
        if not np.isfinite(self.returns).all():
            raise UsageError(f"{env!r} pays NaN or infinity. Make reward() return finite numbers.")

    def _lay_out(self, nodes: _Nodes) -> None:
        order = np.argsort(nodes.depths, kind="stable")
        place = np.argsort(order)
        ends = np.cumsum(np.bincount(nodes.depths)).tolist()
        levels = list(map(slice, [0, *ends], ends))
        self.parents = place[nodes.parents][order]
        self._levels = [(a, b, self.parents[b] - a.start) for a, b in itertools.pairwise(levels)]
        self.returns = np.zeros((len(self.parts), len(order)))
        self.returns[:, place[list(nodes.returns)]] = np.array(list(nodes.returns.values())).T
        self.moves = [place[np.equal(nodes.seats, seat)] for seat in range(len(self.parts))]
        self._chances = np.array(nodes.chances)[order]
        self.luck, at = self._chances.copy(), np.zeros(self.returns.shape, int)
        for own, moves in zip(at, self.moves, strict=True):
            own[moves] = np.array(nodes.sequences)[order[moves]]
        for level in levels[1:]:
            self.luck[level] *= self.luck[self.parents[level]]
            at[:, level] = np.where(at[:, level], at[:, level], at[:, self.parents[level]])
        for part, own in zip(self.parts, at, strict=True):
            part.finish(own)

    def values(self, seat: int, mixes: Sequence[np.ndarray]) -> np.ndarray:
        """What each node is worth to a seat, given the chance of each sequence's last move."""
        chances, values = self._chances.copy(), self.returns[seat].copy()
        for part, moves, mix in zip(self.parts, self.moves, mixes, strict=True):
            chances[moves] = mix[part.at[moves]]
        for above, level, parents in reversed(self._levels):
            shares = chances[level] * values[level]
            values[above] += np.bincount(parents, shares, above.stop - above.start)
        return values  # type: ignore[no-any-return]

    def reach_of_others(
        self, seat: int, reaches: Sequence[np.ndarray], nodes: np.ndarray | slice
    ) -> np.ndarray:
        """How likely the other seats and chance are to lead to `nodes`."""
        pairs = enumerate(zip(self.parts, reaches, strict=True))
        others = (reach[part.at[nodes]] for other, (part, reach) in pairs if other != seat)
        return np.asarray(math.prod(others) * self.luck[nodes])

    def was_made_from(self, env: AbstractEnv) -> bool:
        """Whether `env` is the very env that was walked, with nothing changed in it since."""
        return env is self._source and state.equal(self._as_walked, (repr(env), env.state_dict()))

    @functools.cached_property
    def checksum(self) -> int:
        """What identifies the game: its shape, chances and returns, and what each player knows."""
        arrays = self.returns, self.luck, self.parents, *(p.slots[p.at] for p in self.parts)
        return zlib.crc32(b"".join(array.astype("<f4").tobytes() for array in arrays))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def _copy_of(self, env: AbstractEnv) -> AbstractEnv:
        if has_lanes(env) or seat_of(env)[1] is not None:
            raise UsageTypeError(f"{self._who} takes one whole game, not lanes or a view: {env!r}.")
        require_methods(env)
        with copies_will_be_reset(env):
            game = env.copy()
        for player in seats(game):
            if not isinstance(space := ask(game.action_space, player), Discrete | Choices):
                raise UsageError(
                    f"{self._who} needs Discrete actions or a list of them, and {env!r} has "
                    f"{space}. Number them with ActionTransformedEnv."
                )
        return game

    def _require_suited(self, game: AbstractEnv) -> None:
        """Refuse what some random games show to be unsuited, before the long walk."""
        if is_larger(lambda dice: dice.reset(game.copy()), limits.TREE_POSITIONS):
            raise self._too_large()
        if sample_of(game, 0) != sample_of(game, 1):
            raise self._draws_at_random()
        owners = [layer for layer in layers_of(game) if hasattr(type(layer), "information_state")]
        if owners and owners[0] is game.unwrapped and wrapper_hides(game):
            raise UsageError(
                f"A wrapper in {game!r} hides part of the game's state, which {self._who} would "
                "see all the same. Give the wrapper an information_state(player) that hides it too."
            )

    def _walk(self, root: AbstractEnv, nodes: _Nodes, visit: Visitor | None) -> None:
        for layer in layers_of(root):
            if isinstance(layer, AbstractEnv):
                vars(layer).pop("rng", None)  # A draw will then show, as it makes a new one.
        places = {player: seat for seat, player in enumerate(self.players)}
        starts = self._outcomes(root, functools.partial(_reset_copy, root), nodes, 0)
        unseen = [(game, node, [0.0] * len(places), [0] * len(places)) for game, node in starts]
        unseen.reverse()
        while unseen:
            game, node, returns, played = unseen.pop()
            if not (due := movers(game)):
                if "rng" in vars(game.unwrapped):
                    raise self._draws_at_random()
                nodes.returns[node] = returns
                continue
            picks: list[tuple[int, list[int], list[object]]] = [(node, played, [])]
            for player in due:
                choice = self.parts[seat := places[player]].choice(game, player)
                first = self.parts[seat].first_sequence(played[seat], choice)
                picks = [
                    (nodes.add(parent, seat, i), [*done[:seat], i, *done[seat + 1 :]], [*moves, m])
                    for parent, done, moves in picks
                    for i, m in enumerate(choice.moves, first)
                ]
                if visit is not None:
                    visit(game, seat, first, choice)
            children = []
            for parent, done, moves in picks:
                make = functools.partial(game.child, action_of(game, due, moves))
                for child, node in self._outcomes(game, make, nodes, parent):
                    totals = [a + b for a, b in zip(returns, rewards_of(child), strict=True)]
                    children.append((child, node, totals, done))
            unseen += reversed(children)

    def _outcomes(
        self, game: AbstractEnv, make: Callable[[], AbstractEnv], nodes: _Nodes, start: int
    ) -> Iterator[tuple[AbstractEnv, int]]:
        """Each result of `make()` with its node, having added those of the chance turns."""
        added: dict[tuple[int, int], int] = {}
        for result, turns in branches(game, make):
            node = start
            for outcome, chance in turns:
                if (node, outcome) not in added:
                    added[node, outcome] = nodes.add(node, _CHANCE, 0, chance)
                node = added[node, outcome]
            if len(nodes.parents) > limits.TREE_POSITIONS or nodes.depths[node] > limits.TREE_DEPTH:
                raise self._too_large()
            yield result, node

    def _too_large(self) -> UsageError:
        return UsageError(
            f"{self._source!r} is too large for {self._who}, which walks the whole tree: the limit "
            f"is {limits.TREE_POSITIONS:,} positions, and {limits.TREE_DEPTH:,} moves in a game. "
            "Use a smaller game; or play by MCTS or self-play, and judge by evaluate."
        )

    def _draws_at_random(self) -> UsageError:
        return UsageError(
            f"{self._source!r} draws random numbers in reset() or act(), whose probabilities "
            f"{self._who} can't know. Make the draws chance turns, with CHANCE and "
            "chance_outcomes(), as KuhnPokerEnv(chance=True) does."
        )


def _reset_copy(game: AbstractEnv) -> AbstractEnv:
    twin = game.copy()
    twin.reset()
    return twin

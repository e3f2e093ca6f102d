"""The backends of `make_vec`: a separate env for each lane, in this process or in workers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count
from typing import Any, ClassVar

import numpy as np

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Remote, Saved
from rlcore.envs import spaces
from rlcore.envs.base import FULL_ACTION_SET, Player, layers_of
from rlcore.envs.ledger import as_reward
from rlcore.envs.vector.backend import Backend, LaneSpaces
from rlcore.envs.vector.batch import Columns, LaneBatch, all_legal, legal_column, with_rows
from rlcore.envs.vector.driver import Observed, Report, driver_of
from rlcore.envs.vector.workers import LocalPool, RemotePool

_FLOATS = frozenset({float, np.float64})
_Seats = tuple[list[Observed | None], np.ndarray, np.ndarray]
"""For each player of each of some lanes: what it observes, its reward, and its three flags."""


def backend_for(pool: LocalPool | RemotePool, n: int) -> SeparateBackend:
    """The backend for a pool of `n` drivers, having checked that their envs fit together."""
    try:
        described = pool.send("describe", [(lane, ()) for lane in range(n)])
        each, names, identities, take_turns = zip(*described, strict=True)
        _require_alike(each, identities)
    except BaseException:
        pool.close()
        raise
    return (TurnsBackend if take_turns[0] else SeparateBackend)(pool, n, each[0], names[0])


@stored(extra=["lanes"])
class SeparateBackend(Backend):
    """Sends commands to a pool with a `LaneDriver` for each lane, and stacks their reports."""

    takes_rows = can_pause = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_pool", "_name", "_blanks")

    def __init__(self, pool: LocalPool | RemotePool, n: int, own: LaneSpaces, name: str) -> None:
        super().__init__(n, own)
        self._pool, self._name = pool, name

    def send(self, method: str, *args: object, lanes: Sequence[int] | None = None) -> list[Any]:
        """Call a method of the given lanes' drivers, or of all."""
        chosen = range(self.n) if lanes is None else lanes
        return self._pool.send(method, [(lane, args) for lane in chosen])

    def seed(self, seed: int) -> None:
        derived = (seeds.derive(seed, seeds.Stream.LANE, lane) for lane in range(self.n))
        self._pool.send("ask", [(lane, ("seed", own)) for lane, own in enumerate(derived)])

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        chosen = lanes.nonzero()[0].tolist()
        return self._updated(batch, chosen, self.send("reset", lanes=chosen))

    def step(self, batch: LaneBatch, actions: list[Any]) -> LaneBatch:
        lanes = self.active.nonzero()[0].tolist()
        if len(lanes) < self.n:
            reports = self._pool.send("act", [(lane, (actions[lane],)) for lane in lanes])
        elif all(reports := self._pool.act(actions)):
            return self._updated(batch, lanes, reports)
        # The others were paused, or their worker was lost and they report None.
        stepped = list(compress(lanes, reports))
        (unpaid := np.ones(self.n, bool))[stepped] = False
        batch = self._updated(batch, stepped, list(filter(None, reports))).unpaid(unpaid)
        return batch if len(stepped) == len(lanes) else batch.truncating(unpaid & self.active)

    def _updated(self, old: Any, lanes: list[int], reports: list[Report]) -> LaneBatch:
        """The batch `old`, with what `lanes` have just reported."""
        if not lanes:
            return old  # type: ignore[no-any-return]
        if None in self.spaces.actions:
            return LaneBatch({None: self._merged(old, None, lanes, self._of_agent(lanes, reports))})
        seen, paid, ends, global_states, *turns = zip(*reports, strict=True)
        rewards = np.fromiter(chain.from_iterable(paid), float)
        flags = np.frombuffer(b"".join(ends), bool).reshape(-1, 3)
        batch = self._by_player(old, lanes, ([*chain.from_iterable(seen)], rewards, flags))
        fields = {}
        if self.spaces.has_global_state:
            fields["global_states"] = trees.stack(global_states)
        if turns:
            since_move = np.fromiter(chain.from_iterable(turns[1]), float).reshape(len(lanes), -1)
            fields |= {"turns": np.fromiter(turns[0], int), "since_move": since_move}
            batch.is_whole = False
        for name, rows in fields.items():
            whole = rows if len(lanes) == self.n else with_rows(getattr(old, name), lanes, rows)
            setattr(batch, name, whole)
        return batch

    def _merged(self, old: LaneBatch, player: Player, lanes: list[int], new: Columns) -> Columns:
        return new if len(lanes) == self.n else old.columns[player].with_rows(lanes, new)

    def _of_agent(self, lanes: list[int], reports: list[Report]) -> Columns:
        state, reward, terminated, truncated, info, *legal = zip(*reports, strict=False)
        # A Gymnasium env's whole step has no mask of its own, but any info may bring one.
        if not legal and (max(map(len, reports)) > 5 or (any(info) and any(map(_has_mask, info)))):
            legal = [tuple(sets[0] for sets in self.send("legal_sets", lanes=lanes))]
        if not _FLOATS.issuperset(map(type, reward)):
            pairs = zip(lanes, reward, strict=True)
            reward = tuple(as_reward(paid, self, f" in lane {lane}") for lane, paid in pairs)
        flags = bytearray(map(bool, terminated + truncated)) + b"\1" * len(lanes)
        ended, cut, playing = np.frombuffer(flags, bool).reshape(3, -1)
        sets = legal_column(self.spaces.actions[None], legal[0]) if legal else None
        states, rewards = self._states(None, lanes, state), np.array(reward, float)
        return Columns(states, rewards, ended, cut, playing, sets, list(info))

    def _by_player(self, old: LaneBatch, lanes: list[int], seats: _Seats) -> LaneBatch:
        (seen, rewards, flags), columns = seats, {}
        for place, player in enumerate(self.spaces.actions):
            own = slice(place, None, len(self.spaces.actions))
            new = self._of_seats(player, lanes, (seen[own], rewards[own], flags[own]))
            columns[player] = self._merged(old, player, lanes, new)
        return LaneBatch(columns)

    def _of_seats(self, player: Player, lanes: list[int], seats: _Seats) -> Columns:
        """The columns of some seats of `lanes`, which all have the spaces of `player`."""
        seen, rewards, flags = seats
        state, legal, info = self._observed(player, lanes, seen)
        ended, cut, playing = flags.T.copy()
        return Columns(state, rewards.copy(), ended, cut, playing, legal, info)

    def _observed(self, player: Player, lanes: list[int], seen: Sequence[Any]) -> Observed:
        """Such seats' states, legal actions and infos. All that observe nothing share a blank."""
        state, legal, info = zip(*filter(None, seen), self._blanks[player], strict=True)
        owners = (lanes[seat * len(lanes) // len(seen)] for seat, own in enumerate(seen) if own)
        sets = legal_column(self.spaces.actions[player], legal[:-1])
        if all(seen):
            return self._states(player, owners, state[:-1]), sets, list(info[:-1])
        # The blank comes last, so each seat that observes nothing takes row -1.
        places = count()
        rows = [next(places) if own else -1 for own in seen]
        index = np.fromiter(rows, int, len(rows))
        if sets is not None:
            sets = np.concatenate([sets, all_legal(sets, 1)]).take(index, 0)
        states = trees.tree_map(lambda x: x.take(index, 0), self._states(player, owners, state))
        return states, sets, [*map(info.__getitem__, rows)]

    @functools.cached_property
    def _blanks(self) -> dict[Player, Observed]:
        return {p: (spaces.placeholder(space), None, {}) for p, space in self.spaces.states.items()}

    def _states(self, player: Player, lanes: Iterable[int], states: Sequence[Any]) -> Any:
        space = self.spaces.states[player]
        try:
            batch = spaces.stack(space, states)
            # Put among the other lanes' rows, those of another shape might be broadcast.
            if len(states) < self.n and not spaces.has_shape(space, batch, len(states)):
                raise ValueError(f"Some lanes' states do not have the shape of {space}.")
        except (TypeError, ValueError, KeyError, IndexError) as error:
            for lane, state in zip(lanes, states, strict=False):
                if not spaces.contains(space, state):
                    raise UsageError(
                        f"Lane {lane} of {self!r} gave the state {state!r}, which is not in "
                        f"{space}. Make state() match state_space()."
                    ) from error
            raise
        return batch

    def will_be_masked(self) -> bool:
        return FULL_ACTION_SET in self.send("peek", "action_style")

    def with_ends(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        flags = np.zeros((self.n, len(batch.columns), 2), bool)
        flags[lanes] = self.send("ends", lanes=lanes.nonzero()[0].tolist())
        return batch.ending(lanes, dict(zip(batch.columns, flags.transpose(1, 2, 0), strict=True)))

    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        columns, by_player = {}, zip(*self.send("legal_sets"), strict=True)
        for (player, own), sets in zip(batch.columns.items(), by_player, strict=True):
            columns[player] = own.replace(legal=legal_column(self.spaces.actions[player], sets))
        return batch.replace(columns=columns)

    def get_attr(self, lanes: list[int], name: str) -> list[Any]:
        return self.send("ask", "get_attr", name, lanes=lanes)

    def set_attr(self, batch: LaneBatch | None, lanes: list[int], name: str, value: object) -> Any:
        self.send("ask", "set_attr", name, value, lanes=lanes)
        return batch

    def call(self, lanes: list[int], name: str, /, *args: object, **kwargs: object) -> list[Any]:
        return self.send("call", name, args, kwargs, lanes=lanes)

    def peek(self, lane: int, name: str) -> object:
        return self.send("peek", name, lanes=[lane])[0]

    def copy_lane(self, lane: int) -> Any:
        return self.call([lane], "copy")[0]

    def copy_memo(self) -> dict[int, Any]:
        twins = [functools.partial(driver_of, twin) for twin in self.send("ask", "copy")]
        return {id(self._pool): LocalPool(twins)}

    def layers(self) -> list[Any]:
        drivers = self._pool.items if isinstance(self._pool, LocalPool) else ()
        return [layer for driver in drivers for layer in layers_of(driver.env)]

    def close(self) -> None:
        self._pool.close()

    def __repr__(self) -> str:
        return f"VectorEnv({self.n} x {self._name})"

    def _drivers(self, command: str) -> list[Any] | Remote:
        if isinstance(pool := self._pool, LocalPool):
            return list(pool.items)
        return Remote(self.n, lambda requests: pool.send(command, [*enumerate(zip(requests))]))

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"lanes": self._drivers("save")}

    def _load_state(self, saved: Saved) -> None:
        if (n := len(saved.peek("active"))) != self.n:
            raise UsageError(f"The saved env had {n} lanes, and this one has {self.n}.")
        saved.take("lanes", self._drivers("load"))
        super()._load_state(saved)


class TurnsBackend(SeparateBackend):
    """For games whose players take turns. If their spaces are equal, all seats share one table."""

    takes_turns = True

    def _by_player(self, old: LaneBatch, lanes: list[int], seats: _Seats) -> LaneBatch:
        if not self.spaces.are_alike:
            return super()._by_player(old, lanes, seats)
        size = len(players := self.spaces.actions)
        table = self._of_seats(next(iter(players)), lanes, seats)
        if len(lanes) < self.n:
            rows = [lane * size + place for lane in lanes for place in range(size)]
            table = old.table.with_rows(rows, table)
        batch = LaneBatch({p: table.rows(slice(i, None, size)) for i, p in enumerate(players)})
        batch.table = table
        return batch

    def completed(self, batch: LaneBatch) -> LaneBatch:
        """A batch that is not whole, with what the waiting players see filled in."""
        columns, by_player = dict(batch.columns), zip(*self.send("observe_all"), strict=True)
        for (player, own), seen in zip(batch.columns.items(), by_player, strict=True):
            # A lane that has been cut off keeps what it showed then.
            if lanes := [lane for lane in own.playing.nonzero()[0].tolist() if seen[lane]]:
                state, legal, info = self._observed(player, lanes, [seen[lane] for lane in lanes])
                new = own.rows(np.array(lanes)).replace(state=state, legal=legal, info=info)
                columns[player] = own.with_rows(lanes, new)
        return batch.replace(columns=columns, is_whole=True)


def _has_mask(info: object) -> bool:
    return isinstance(info, dict) and "action_mask" in info


def _require_alike(each: Sequence[LaneSpaces], identities: Sequence[Any]) -> None:
    if len(set(identities)) < len(identities):
        raise UsageError(
            "make_vec's function returned the same env twice. Build the env inside the function."
        )
    for lane, own in enumerate(each):
        pairs = ("state", each[0].states, own.states), ("action", each[0].actions, own.actions)
        for kind, first, this in pairs:
            if first != this:
                raise UsageError(
                    f"The {kind} space of lane {lane} is {this.get(None, this)}, but lane 0 has "
                    f"{first.get(None, first)}. Give every lane the same spaces."
                )

"""The backend of `make_vec`: a separate env for each lane, in this process or in workers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Remote, Saved
from rlcore.envs import masks, spaces
from rlcore.envs.base import FULL_ACTION_SET, AbstractEnv, Player, layers_of
from rlcore.envs.ledger import as_reward
from rlcore.envs.vector.backend import Attribute, Backend, LaneSpaces
from rlcore.envs.vector.batch import Columns, LaneBatch, legal_column, with_rows
from rlcore.envs.vector.driver import Observed, Report, driver_of
from rlcore.envs.vector.workers import LocalPool, RemotePool

_FLOATS = frozenset({float, np.float64})


@stored(extra=["lanes"])
class SeparateBackend(Backend):
    """Sends commands to a pool with a `LaneDriver` for each lane, and stacks their reports."""

    takes_rows = can_pause = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_pool", "_name", "_blanks")

    def __init__(self, pool: LocalPool | RemotePool, n: int) -> None:
        self._pool, self.n = pool, n
        try:
            each, names, identities = zip(*self._send("describe"), strict=True)
            _require_alike(each, identities)
        except BaseException:
            pool.close()
            raise
        self._name = names[0]
        super().__init__(n, each[0])

    def _send(self, method: str, *args: object, lanes: Sequence[int] | None = None) -> list[Any]:
        chosen = range(self.n) if lanes is None else lanes
        return self._pool.send(method, [(lane, args) for lane in chosen])

    def _send_each(self, method: str, arguments: Sequence[object]) -> list[Any]:
        return self._pool.send(method, [*enumerate(zip(arguments))])

    def seed(self, seed: int) -> None:
        self._send_each("seed", [seeds.derive(seed, seeds.Stream.LANE, i) for i in range(self.n)])

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        chosen = lanes.nonzero()[0].tolist()
        return self._updated(batch, chosen, self._send("reset", lanes=chosen))

    def step(self, batch: LaneBatch, actions: list[Any]) -> LaneBatch:
        lanes = self.active.nonzero()[0].tolist()
        if len(lanes) == self.n:
            if all(reports := self._pool.act(actions)):
                return self._updated(batch, lanes, reports)
        else:
            reports = self._pool.send("act", [(lane, (actions[lane],)) for lane in lanes])
        # The others were paused, or their worker was lost and they report None.
        stepped = list(itertools.compress(lanes, reports))
        (unpaid := np.ones(self.n, bool))[stepped] = False
        batch = self._unpaid(self._updated(batch, stepped, list(filter(None, reports))), unpaid)
        return batch if len(stepped) == len(lanes) else batch.truncating(unpaid & self.active)

    def _unpaid(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        each = batch.columns.items()
        columns = {p: own.replace(reward=np.where(lanes, 0.0, own.reward)) for p, own in each}
        return batch.replace(columns=columns)

    def _updated(self, old: Any, lanes: list[int], reports: list[Report]) -> LaneBatch:
        """The batch `old`, with what `lanes` have just reported."""
        if not lanes:
            return old  # type: ignore[no-any-return]
        if None in self.spaces.actions:
            return LaneBatch({None: self._merged(old, None, lanes, self._of_agent(lanes, reports))})
        each = self._of_players(lanes, reports).items()
        columns = {player: self._merged(old, player, lanes, new) for player, new in each}
        return LaneBatch(columns, self._global_states(old, lanes, reports))

    def _merged(self, old: LaneBatch, player: Player, lanes: list[int], new: Columns) -> Columns:
        return new if len(lanes) == self.n else old.columns[player].with_rows(lanes, new)

    def _merged_rows(self, old: LaneBatch, field: str, lanes: list[int], rows: object) -> Any:
        return rows if len(lanes) == self.n else with_rows(getattr(old, field), lanes, rows)

    def _global_states(self, old: LaneBatch, lanes: list[int], reports: list[Report]) -> Any:
        if not self.spaces.has_global_state:
            return None
        rows = trees.stack([report[3] for report in reports])
        return self._merged_rows(old, "global_states", lanes, rows)

    def _of_agent(self, lanes: list[int], reports: list[Report]) -> Columns:
        state, reward, terminated, truncated, info, *legal = zip(*reports, strict=False)
        # A Gymnasium env's whole step has no mask of its own, but any info may bring one.
        if not legal and (max(map(len, reports)) > 5 or (any(info) and any(map(_has_mask, info)))):
            legal = [tuple(sets[0] for sets in self._send("legal_sets", lanes=lanes))]
        if not _FLOATS.issuperset(map(type, reward)):
            pairs = zip(lanes, reward, strict=True)
            reward = tuple(as_reward(paid, self, f" in lane {lane}") for lane, paid in pairs)
        flags = bytearray(map(bool, terminated + truncated)) + b"\1" * len(lanes)
        ended, cut, playing = np.frombuffer(flags, bool).reshape(3, -1)
        sets = legal_column(self.spaces.actions[None], legal[0]) if legal else None
        states, rewards = self._stacked(None, lanes, state), np.array(reward, float)
        return Columns(states, rewards, ended, cut, playing, sets, list(info))

    def _of_players(self, lanes: list[int], reports: list[Report]) -> dict[Player, Columns]:
        seen, paid, ends, *_ = zip(*reports, strict=True)
        rewards = np.array(paid, float).T.copy()
        flags = np.frombuffer(b"".join(ends), bool).reshape(len(lanes), -1, 3)
        flags = flags.transpose(1, 2, 0).copy()
        each = zip(self.spaces.actions, zip(*seen, strict=True), rewards, flags, strict=True)
        columns = {}
        for player, own, reward, (ended, cut, playing) in each:
            state, legal, info = self._observed(player, lanes, own)
            columns[player] = Columns(state, reward, ended, cut, playing, legal, info)
        return columns

    def _observed(self, player: Player, lanes: list[int], seen: Sequence[Any]) -> Observed:
        """The states, legal actions and infos of some lanes, as `Columns` holds them."""
        blank = self._blanks[player]
        state, legal, info = zip(*[own or blank for own in seen], strict=True)
        sets = legal_column(self.spaces.actions[player], legal)
        return self._stacked(player, lanes, state), sets, list(info)

    @functools.cached_property
    def _blanks(self) -> dict[Player, Observed]:
        return {p: (spaces.placeholder(space), None, {}) for p, space in self.spaces.states.items()}

    def _stacked(self, player: Player, lanes: list[int], states: Sequence[Any]) -> Any:
        space = self.spaces.states[player]
        try:
            batch = spaces.stack(space, states)
            if len(lanes) < self.n:  # Put among the others' rows, they might be broadcast.
                _require_shape(space, batch)
        except (TypeError, ValueError, KeyError, IndexError) as error:
            for lane, state in zip(lanes, states, strict=True):
                if not spaces.contains(space, state):
                    raise UsageError(
                        f"Lane {lane} of {self!r} gave the state {state!r}, which is not in "
                        f"{space}. Make state() match state_space()."
                    ) from error
            raise
        return batch

    def will_be_masked(self) -> bool:
        return FULL_ACTION_SET in self._send("get_attr", "action_style")

    def with_ends(self, batch: LaneBatch, lanes: np.ndarray) -> LaneBatch:
        flags = np.zeros((self.n, len(batch.columns), 2), bool)
        flags[lanes] = self._send("ends", lanes=lanes.nonzero()[0].tolist())
        return batch.ending(lanes, dict(zip(batch.columns, flags.transpose(1, 2, 0), strict=True)))

    def with_legal_sets(self, batch: LaneBatch) -> LaneBatch:
        each = zip(batch.columns.items(), zip(*self._send("legal_sets"), strict=True), strict=True)
        columns = {
            player: own.replace(legal=legal_column(self.spaces.actions[player], sets))
            for (player, own), sets in each
        }
        return batch.replace(columns=columns)

    def get_attr(self, name: str, lanes: list[int]) -> list[Any]:
        return self._send("get_attr", name, lanes=lanes)

    def set_attr(self, name: str, value: object, lanes: list[int]) -> None:
        self._send("set_attr", name, value, lanes=lanes)

    def call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: list[int]
    ) -> list[Any]:
        return self._send("call", name, args, kwargs, lanes=lanes)

    def peek(self, name: str, lane: int) -> Attribute:
        attribute: Attribute = self._send("peek", name, lanes=[lane])[0]
        return attribute

    def copy_lane(self, lane: int) -> AbstractEnv:
        env: AbstractEnv = self.call("copy", (), {}, [lane])[0]
        return env

    def copy_memo(self) -> dict[int, Any]:
        twins = [functools.partial(driver_of, twin) for twin in self._send("call", "copy", (), {})]
        return {id(self._pool): LocalPool(twins)}

    def layers(self) -> list[Any]:
        drivers = self._pool.items if isinstance(self._pool, LocalPool) else ()
        return [layer for driver in drivers for layer in layers_of(driver.env)]

    def close(self) -> None:
        self._pool.close()

    def __repr__(self) -> str:
        return f"VectorEnv({self.n} x {self._name})"

    def _drivers(self, command: str) -> list[Any] | Remote:
        if isinstance(self._pool, LocalPool):
            return list(self._pool.items)
        return Remote(self.n, functools.partial(self._send_each, command))

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"lanes": self._drivers("save")}

    def _load_state(self, saved: Saved) -> None:
        if (count := len(saved.peek("active"))) != self.n:
            raise UsageError(f"The saved env had {count} lanes, and this one has {self.n}.")
        saved.take("lanes", self._drivers("load"))
        super()._load_state(saved)


def _require_shape(space: spaces.AnySpace, batch: Any) -> None:
    if isinstance(batch, dict | tuple):
        for leaf, rows in masks.leaves_of(space, batch):
            _require_shape(leaf, rows)
    elif space.shape is not None and batch.shape[1:] != space.shape:
        raise ValueError(f"Some lanes' states have shape {batch.shape[1:]}, not {space.shape}.")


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

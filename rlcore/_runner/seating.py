"""Turning the stages of a game into each player's own."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, KeysView, Sequence
from typing import Any, Generic, TypeVar

from rlcore._persist.names import stored
from rlcore._persist.state import Stateful
from rlcore._runner.dispatch import Part, tell
from rlcore.core.context import active
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs import spaces
from rlcore.envs.base import AbstractEnv, Player, Seat, cut_off, has_lanes, movers_of, seat_of
from rlcore.envs.vector.base import (
    VectorEnv,
    are_players_alike,
    batch_of,
    columns_of,
    has_turn_lanes,
    lane_actions,
)

T = TypeVar("T")
P = TypeVar("P", AbstractPolicy, AbstractHook)
Occupant = Callable[[Seat], Part | None]
"""Gives the policy or hook in a seat, if there is one."""


@stored("waiting")
class Seating(Stateful):
    """Who is in an episode, and whose action still waits for its `post_act`.

    A player's `post_act` comes when it is next to move, or is done.
    """

    def __init__(self) -> None:
        self.waiting: dict[Seat, bool] = {}

    def start(self, env: AbstractEnv, relay: Relay) -> None:
        """Begin an episode of one lane."""
        lane = seat_of(env)[0]
        for player in env.players():
            self.waiting.pop((lane, player), None)
        self._seat(env, [(lane, player) for player in env.active_players()], relay)

    def movers(self, env: AbstractEnv, relay: Relay) -> list[Seat]:
        """The seats about to act. Any that have only just joined begin their episode."""
        seats = moving_seats(env)
        self._seat(env, [seat for seat in seats if seat not in self.waiting], relay)
        return seats

    def pre_act(self, env: AbstractEnv, action: Any, relay: Relay) -> None:
        """Tell the movers."""
        seats = self.movers(env, relay)
        self.waiting.update(dict.fromkeys(seats, True))
        for part, view in relay.views(env, seats):
            relay.tell(part, "pre_act", view, _own_action(view, env, action))

    def post_act(self, env: AbstractEnv, relay: Relay) -> None:
        """Tell those that are next or done, and end the episodes of those that leave early."""
        absent, next_up = _seats(env, are_playing=False), moving_seats(env)
        due = {*absent, *next_up}
        seats = [seat for seat, waits in self.waiting.items() if waits and seat in due]
        self.waiting.update(dict.fromkeys(seats, False))
        for part, view in relay.views(env, seats):
            relay.tell(part, "post_act", view)
        if absent:
            live = {lane for lane, _ in next_up or _seats(env, are_playing=True)}
            if early := {seat for seat in absent if seat[0] in live}:
                self._unseat(env, [seat for seat in self.waiting if seat in early], relay)

    def end(self, env: AbstractEnv, relay: Relay) -> None:
        """End an episode of one lane."""
        lane = seat_of(env)[0]
        seats = [(lane, player) for player in env.players() if (lane, player) in self.waiting]
        # An action still waits for its `post_act` if a reset condition cut the episode off.
        if waiting := [seat for seat in seats if self.waiting[seat]]:
            whole = whole_env(env)
            for part, view in relay.views(whole if has_lanes(whole) else env, waiting):
                relay.tell(part, "post_act", view)
        self._unseat(env, seats, relay)

    def cut(self, env: AbstractEnv, relay: Relay) -> None:
        """Close the actions that a stop leaves open, as truncated."""
        seats, self.waiting = [seat for seat, waits in self.waiting.items() if waits], {}
        # After an error, the last action may never have reached the env.
        if active.run is None or active.run.error is None:
            for part, view in relay.views(env, seats):
                cut_off(view)
                relay.tell(part, "post_act", view)

    def _seat(self, env: AbstractEnv, seats: Sequence[Seat], relay: Relay) -> None:
        for seat in seats:
            self.waiting[seat] = False
            relay.tell_seat(env, seat, "pre_episode")

    def _unseat(self, env: AbstractEnv, seats: Sequence[Seat], relay: Relay) -> None:
        for seat in seats:
            del self.waiting[seat]
            relay.tell_seat(env, seat, "post_episode")


@stored(seating="_seating", line_ups="_line_ups", regulars="_regulars")
class Team(Generic[P]):
    """A policy or hook that has one of its kind in each seat."""

    def _start_afresh(self) -> None:
        self._seating = Seating()
        self._line_ups: dict[int, dict[Player, P]] = {}
        self._regulars: list[tuple[Player, P]] = []  # Those owed a post_experiment.

    def keys(self) -> KeysView[Player]:
        """The players: those of the fixed line-up, or else of the first lane's latest one."""
        picker = self._picker()
        return (picker if picker and isinstance(picker, dict) else self._line_ups.get(0, {})).keys()

    def items(self) -> list[tuple[Player, Any]]:
        """Each player, with what is in its seat."""
        return [(player, self[player]) for player in self]  # type: ignore[index]

    def values(self) -> list[Any]:
        """What is in each seat."""
        return [part for _, part in self.items()]

    def __iter__(self) -> Iterator[Player]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        return True  # Also before its first line-up.

    def _picker(self) -> object:
        """The fixed line-up, or the function that picks one."""
        raise NotImplementedError

    def _begin(self, player: Player, part: P, agent: AbstractPolicy, env: AbstractEnv) -> None:
        """Give the part in a player's seat its `pre_experiment`."""
        raise NotImplementedError


def picker_of(team: Team[Any]) -> object:
    """A team's fixed line-up, or the function that picks one."""
    return team._picker()


def rejoin(team: Team[Any], agent: AbstractPolicy, env: AbstractEnv) -> bool:
    """On a resume, set up those that a function had picked by then. Were there any?"""
    late = [] if isinstance(team._picker(), dict) else team._regulars
    for player, part in late:
        team._begin(player, part, agent, env)
    return bool(late)


class Relay:
    """Reaches the policies or hooks in a game's seats.

    Args:
        agent_of: Gives a hook its agent.
        is_fixed: Whether each player has the same occupant in all lanes.
    """

    def __init__(
        self,
        occupant: Occupant,
        agent_of: Callable[[Seat], Any] | None = None,
        is_fixed: bool = False,
    ) -> None:
        self.occupant, self.agent_of, self.is_fixed = occupant, agent_of, is_fixed

    def groups(self, seats: Sequence[Seat]) -> Iterable[tuple[Any, Player, list[int]]]:
        """Each occupant of these seats, with its player and its lanes."""
        if self.is_fixed:
            by_player = defaultdict(list)
            for lane, player in seats:
                by_player[player].append(lane)
            return [(self.occupant((own[0], p)), p, own) for p, own in by_player.items()]
        groups: dict[tuple[int, int, Player], tuple[Part, Player, list[int]]] = {}
        for seat in seats:
            if (part := self.occupant(seat)) is not None:
                key = id(part), id(self.agent_of and self.agent_of(seat)), seat[1]
                groups.setdefault(key, (part, seat[1], []))[2].append(seat[0])
        return groups.values()

    def views(self, env: AbstractEnv, seats: Sequence[Seat]) -> Iterator[tuple[Any, Any]]:
        """Each occupant with its player's view; on lanes, active where it holds the seat."""
        memo: dict[object, Any] = {}
        for part, player, lanes in self.groups(seats):
            view: Any = env.view(player)
            if has_lanes(env):
                view.active[:] = False
                view.active[lanes] = True
            if self.agent_of is None:  # A hook may change the game between two seats.
                vars(view)["_memo"] = memo
            try:
                yield part, view
            finally:
                vars(view).pop("_memo", None)

    def tell(self, part: Part, name: str, view: AbstractEnv, *action: object) -> None:
        """Pass a stage on to one occupant."""
        agent = None
        if self.agent_of is not None:
            lane, player = seat_of(view)
            agent = self.agent_of(
                (int(view.active.argmax()) if isinstance(view, VectorEnv) else lane, player)
            )
        tell(part, name, agent, view, *action)

    def tell_seat(self, env: AbstractEnv, seat: Seat, name: str) -> None:
        """Pass a stage on to whoever is in `seat`."""
        if (part := self.occupant(seat)) is not None:
            view = (env[seat[0]] if isinstance(env, VectorEnv) else env).view(seat[1])
            tell(part, name, self.agent_of and self.agent_of(seat), view)


def once_for_all_seats(method: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """Have a policy's method of a view run once for all the seats that a stage goes round."""

    @functools.wraps(method)
    def once(self: object, view: AbstractEnv) -> Any:
        memo, key = vars(view).get("_memo", {}), (self, method)
        if key not in memo:
            memo[key] = method(self, view)
        return memo[key]

    return once


def whole_env(env: AbstractEnv) -> AbstractEnv:
    """The game with all its lanes, of which `env` may be one."""
    return env if active.run is None else active.run.env


def _own_action(view: Any, game: Any, action: Any) -> Any:
    """One player's part of the game's action, as its view takes it."""
    if not has_turn_lanes(game):
        return action if hasattr(game, "current_player") else action[view.player]
    if are_players_alike(game) and not isinstance(action, list):
        return action
    blank = spaces.placeholder(space := view.action_space())
    rows = zip(lane_actions(game, action), view.active.tolist(), strict=True)
    return spaces.stack(space, [own if is_its_turn else blank for own, is_its_turn in rows])


def _seats(env: Any, are_playing: bool) -> list[Seat]:
    """The seats whose players are in the game, or else those that have left or have yet to join."""
    if not has_lanes(env):
        lane, playing = seat_of(env)[0], set(env.active_players())
        return [(lane, player) for player in env.players() if (player in playing) == are_playing]
    return [
        (lane, player)
        for player, own in columns_of(env).items()
        for lane in (own.playing if are_playing else ~own.playing).nonzero()[0].tolist()
    ]


def moving_seats(env: Any) -> list[Seat]:
    """The seats whose actions the next `act` takes."""
    if not has_lanes(env):
        return [(seat_of(env)[0], player) for player in movers_of(env)]
    return batch_of(env).moving_seats if has_turn_lanes(env) else _seats(env, are_playing=True)

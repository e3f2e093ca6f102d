"""`MultiAgentPolicy`: a policy for each player."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore._runner import dispatch
from rlcore._runner.holding import HoldsAgents
from rlcore._runner.seating import Relay, Team, moving_seats, whole_env
from rlcore.core.context import active
from rlcore.core.policy import AbstractPolicy, FunctionPolicy, as_policy, ignores_seats, is_fixed
from rlcore.core.stages import call_with_optional, check_optional
from rlcore.envs import spaces
from rlcore.envs.base import AbstractEnv, Player, Seat, has_players, seat_of
from rlcore.envs.vector.base import (
    VectorEnv,
    active_lanes,
    are_players_alike,
    has_turn_lanes,
    lane_actions,
    movers_view,
)

LineUp = Mapping[Any, Any]
Seated = dict[Player, AbstractPolicy]


@stored(
    "policies",
    seed="_seed",
    arrivals="_arrivals",
    fixed="_fixed",
    extra=["met"],
)
class MultiAgentPolicy(HoldsAgents, Team[AbstractPolicy], AbstractPolicy):
    """Hands each player's policy its view of the game, so single-agent policies work unchanged.

    Args:
        policies: A policy by player; one policy may sit in several seats and learns from all.
            Or a function, of the env or of nothing, that returns such a dict for each episode.
            A policy is seeded, and gets `pre_experiment`, the first time that it is picked.
    """

    batched = True
    _unsaved: ClassVar[tuple[str, ...]] = ("_met", "_greedy", "_originals", "_outer")

    def __init__(self, policies: LineUp | Callable[..., LineUp]) -> None:
        self.policies = dict(policies) if isinstance(policies, Mapping) else policies
        self._outer: list[Any] = []
        self._seed: int | None = None
        self._arrivals = 0
        # Set in a view for evaluation, which seats views of the policies that were picked.
        self._greedy: bool | None = None
        self._originals: dict[int, Seated] = {}
        self._start_afresh()
        if isinstance(self.policies, dict):
            self._fixed = self._as_policies(self.policies)
        elif callable(policies):
            check_optional(policies, "MultiAgentPolicy's function", ["env"])
        else:
            raise UsageTypeError(
                f"MultiAgentPolicy takes a dict by player, or a function that returns one for "
                f"each episode, not {policies!r}."
            )

    def _start_afresh(self) -> None:
        super()._start_afresh()
        # The policies that this run has set up. Weak, so that dropped snapshots are freed.
        self._met: weakref.WeakValueDictionary[int, AbstractPolicy] = weakref.WeakValueDictionary()

    def __getitem__(self, player: Player) -> Any:
        """The policy of `player`, in the first lane's latest line-up."""
        if (policy := chosen_for(self, (0, player))) is None:
            raise KeyError(f"{self!r} has no policy for player {player!r}.")
        return policy

    def seed(self, seed: int) -> None:
        self._seed, self._arrivals = seed, 0
        if isinstance(self.policies, dict):
            for policy in _distinct(self._fixed.values()):
                self._seed_next(policy)

    def pre_experiment(self, env: AbstractEnv) -> None:
        self._require_players(env)
        self._outer.append((self._seating, self._line_ups, self._met, self._regulars))
        self._start_afresh()
        if isinstance(self.policies, dict):
            self._welcome(self._fixed, env)

    def pre_episode(self, env: AbstractEnv) -> None:
        self._require_players(env)
        line_up, lane = self._pick(env), seat_of(env)[0]
        if self._line_ups.get(lane) is not line_up or not self._met:
            self._welcome(line_up, env)
            self._line_ups[lane] = line_up
        self._seating.start(env, self._relay)

    def plan(self, env: AbstractEnv) -> Any:
        if self._seating.waiting:
            seats = self._seating.movers(env, relay := self._relay)
        else:  # Outside a run, nobody has been seated and no stage is owed.
            line_up = self._line_up_by_hand(env)
            relay = Relay(lambda seat: line_up[seat[1]])
            if not (seats := moving_seats(env)):
                raise UsageError(f"Nobody is to move in {env!r}; call reset() first.")
        if has_turn_lanes(env):
            return self._plan_turns(env, seats, relay)
        actions: dict[Player, Any] = {}
        for policy, view in relay.views(env, seats):
            action = dispatch.plan(policy, view)
            if isinstance(env, VectorEnv):
                if isinstance(action, list):
                    action = spaces.stack(view.action_space(), action)
                if view.player in actions:  # Another policy holds this seat in other lanes.
                    pick = functools.partial(trees.where, view.active)
                    action = trees.tree_map(pick, action, actions[view.player])
            actions[view.player] = action
        return next(iter(actions.values())) if hasattr(env, "current_player") else actions

    def _plan_turns(self, env: VectorEnv, seats: list[Seat], relay: Relay) -> Any:
        """Each lane's action. A policy that need not know its seats plans for them all at once."""
        rows: list[Any] = [None] * env.n
        lanes_of: dict[int, tuple[AbstractPolicy, list[int]]] = {}
        others = []
        for policy, _, lanes in relay.groups(seats):
            lanes_of.setdefault(id(policy), (policy, []))[1].extend(lanes)
        for policy, lanes in lanes_of.values():
            if are_players_alike(env) and ignores_seats(policy):
                lanes.sort()
                batch = policy.plan(view := movers_view(env, lanes))
                if len(lanes) == env.n:
                    return batch
                for lane, action in zip(lanes, lane_actions(view, batch), strict=True):
                    rows[lane] = action
            else:
                others += [seat for seat in seats if relay.occupant(seat) is policy]
        for policy, own in relay.views(env, others):
            planned = lane_actions(own, dispatch.plan(policy, own))
            for lane in active_lanes(own):
                rows[lane] = planned[lane]
        return rows

    def _line_up_by_hand(self, env: AbstractEnv) -> Seated:
        self._require_players(env)
        if (lane := seat_of(env)[0]) not in self._line_ups:
            self._line_ups[lane] = self._pick(env)
        _require_all(self._line_ups[lane], env)
        return self._line_ups[lane]

    def prob(self, env: AbstractEnv) -> Any:
        self._require_players(env)
        if hasattr(env, "current_player"):
            return self._prob_in(env.view(env.current_player()))
        return {player: self._prob_in(env.view(player)) for player in env.active_players()}

    def _prob_in(self, view: AbstractEnv) -> Any:
        lane, player = seat_of(view)
        if isinstance(self.policies, dict):
            return dispatch.prob(self._fixed[player], view)
        if isinstance(view, VectorEnv):
            return dispatch.prob_each_lane(self._prob_in, view)
        if lane not in self._line_ups:
            raise UsageError(f"{self!r} picks its line-up when an episode starts. Ask in a run.")
        return self._line_ups[lane][player].prob(view)

    def pre_act(self, env: AbstractEnv, action: object) -> None:
        self._seating.pre_act(env, action, self._relay)

    def post_act(self, env: AbstractEnv) -> None:
        self._seating.post_act(env, self._relay)

    def post_episode(self, env: AbstractEnv) -> None:
        self._seating.end(env, self._relay)

    def post_experiment(self, env: AbstractEnv) -> None:
        if not self._outer:
            return
        calls = [functools.partial(self._seating.cut, env, self._relay)]
        for player, policy in self._regulars:
            calls.append(functools.partial(policy.post_experiment, env.view(player)))
        try:
            dispatch.finish_all(calls)
        finally:
            outer = self._outer.pop()
            if self._outer:  # This was a learning run nested in one of our own.
                self._seating, self._line_ups, self._met, self._regulars = outer

    def for_evaluation(self, greedy: bool = True) -> MultiAgentPolicy:
        if isinstance(self.policies, dict):
            return MultiAgentPolicy(_views(self._fixed, greedy))
        view = MultiAgentPolicy(self.policies)
        view._greedy = greedy
        return view

    def snapshot(self, greedy: bool = True) -> MultiAgentPolicy:
        if not isinstance(self.policies, dict):
            raise UsageError("A line-up function has no fixed copy. Take snapshots of its agents.")
        copies = {id(p): p.snapshot(greedy) for p in _distinct(self._fixed.values())}
        return MultiAgentPolicy({player: copies[id(p)] for player, p in self._fixed.items()})

    def save(self, path: PathLike) -> None:
        """Save the one agent that learns here, as in self-play or play against fixed opponents."""
        sole_learner(self).save(path)

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"met": list(self._met.values())}

    def _load_state(self, saved: Saved) -> None:
        last = saved.split("met")
        if not isinstance(self.policies, dict):  # Seats change hands, so reuse nobody by seat.
            self._line_ups, self._regulars = {}, []
        else:  # Every lane has the fixed line-up, which is what to load its players into.
            self._line_ups = defaultdict(lambda: dict(self._fixed))
        super()._load_state(saved)
        self._line_ups = dict(self._line_ups)
        self._met = weakref.WeakValueDictionary((id(p), p) for p in last.take("met"))

    def _picker(self) -> object:
        return self.policies

    def _begin(self, player: Player, part: AbstractPolicy, agent: object, env: AbstractEnv) -> None:
        part.pre_experiment(env.view(player))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_met": list(self._met.values()), "_outer": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        met = weakref.WeakValueDictionary((id(policy), policy) for policy in state["_met"])
        vars(self).update(state, _met=met)

    def _learning_agents(self) -> list[Any]:
        is_built = "_regulars" in vars(self) and ("_fixed" in vars(self) or callable(self.policies))
        return [agent for _, agent in learning_agents(self)] if is_built else []

    def __setattr__(self, name: str, value: object) -> None:
        is_new = name[0] != "_" and not hasattr(type(self), name) and name not in vars(self)
        is_waiting = callable(vars(self).get("policies")) and not vars(self).get("_regulars")
        if is_new and is_waiting and type(self) is MultiAgentPolicy:
            raise UsageError(
                f"{self!r} has not picked its players yet, so {name} would reach none of them. "
                "Assign it on the agent itself."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        fixed = isinstance(self.policies, dict)
        return f"MultiAgentPolicy({self._fixed if fixed else name_of(self.policies)})"

    @property
    def _relay(self) -> Relay:
        is_fixed = isinstance(self.policies, dict)
        return Relay(lambda seat: self._line_ups[seat[0]][seat[1]], None, is_fixed)

    def _pick(self, env: AbstractEnv) -> Seated:
        if isinstance(self.policies, dict):
            return self._fixed
        line_up = self._as_policies(call_with_optional(self.policies, env))
        if self._greedy is not None:
            self._originals[seat_of(env)[0]] = line_up
            line_up = _views(line_up, self._greedy)
        for policy in _distinct(line_up.values()):
            if id(policy) not in self._met:
                self._seed_next(policy)
        return line_up

    def _as_policies(self, line_up: object) -> Seated:
        if not isinstance(line_up, Mapping):
            raise UsageTypeError(
                f"A line-up must be a dict of policies by player, got {line_up!r}."
            )
        made = {
            id(policy): policy if id(policy) in self._met else as_policy(policy)
            for policy in _distinct(line_up.values())
        }
        return {player: made[id(policy)] for player, policy in line_up.items()}

    def _seed_next(self, policy: AbstractPolicy) -> None:
        if self._seed is not None:
            policy.seed(seeds.derive(self._seed, seeds.Stream.SEAT, self._arrivals))
            self._arrivals += 1

    def _welcome(self, line_up: Seated, env: AbstractEnv) -> None:
        """Check the line-up, and give `pre_experiment` to the policies that are new in it."""
        _require_all(line_up, env)
        whole, learning = whole_env(env), active.run is None or active.run.learning
        for player, policy in line_up.items():
            if id(policy) not in self._met:
                self._met[id(policy)] = policy
                dispatch.require_lane_safety(policy, whole, None if learning else ["pre_episode"])
                if learning and not is_fixed(policy) and dispatch.has_experiment_stages(policy):
                    self._regulars.append((player, policy))
                    policy.pre_experiment(whole.view(player))

    def _require_players(self, env: AbstractEnv) -> None:
        if not has_players(env):
            raise UsageError(f"{env!r} has no players; run the policy itself, not {self!r}.")


def chosen_for(team: MultiAgentPolicy, seat: Seat) -> Any:
    """What the user put in `seat`, or None before the first line-up."""
    if isinstance(team.policies, dict):
        return team.policies.get(seat[1])
    policy = (team._originals or team._line_ups).get(seat[0], {}).get(seat[1])
    return policy.plan if isinstance(policy, FunctionPolicy) else policy


def learning_agents(agent: object) -> list[tuple[Player, Any]]:
    """Each agent that learns in a `MultiAgentPolicy`, with its first seat; or else `agent`."""
    if not isinstance(agent, MultiAgentPolicy):
        return [(None, agent)]
    found: dict[int, tuple[Player, Any]] = {}
    seated = agent._fixed.items() if isinstance(agent.policies, dict) else agent._regulars
    for player, policy in seated:
        if getattr(policy, "trajectory", None) is not None:
            found.setdefault(id(policy), (player, policy))
    return list(found.values())


def sole_learner(team: MultiAgentPolicy) -> Any:
    """The one agent that learns in `team`."""
    if len(agents := learning_agents(team)) != 1:
        raise UsageError(
            f"{team!r} has {len(agents)} learning agents, and a file holds one. Save each with its "
            "own save()."
        )
    return agents[0][1]


def _require_all(line_up: Seated, env: AbstractEnv) -> None:
    if set(line_up) != set(env.players()):
        raise UsageError(
            f"The line-up has players {list(line_up)}, but {env!r} has {list(env.players())}. "
            "Give each of them a policy."
        )


def _distinct(policies: Iterable[Any]) -> list[Any]:
    return list({id(policy): policy for policy in policies}.values())


def _views(line_up: Seated, greedy: bool) -> Seated:
    views = {id(p): as_policy(p.for_evaluation(greedy=greedy)) for p in _distinct(line_up.values())}
    return {player: views[id(policy)] for player, policy in line_up.items()}

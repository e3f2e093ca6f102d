"""`MultiAgentPolicy`: a policy for each player."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from rlcore import dispatch
from rlcore._base import seeds, trees
from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._base.files import PathLike
from rlcore.context import active
from rlcore.envs import spaces
from rlcore.envs.base import Player, Seat
from rlcore.policy import AbstractPolicy, as_policy
from rlcore.seating import Relay, Seating

LineUp = Mapping[Any, Any]


class MultiAgentPolicy(AbstractPolicy):
    """Hands each player's policy its view of the game, so single-agent policies work unchanged.

    Args:
        policies: A policy by player; one policy may sit in several seats and learns from all.
            Or a function, of the env or of nothing, that returns such a dict for each episode.
    """

    batched = True
    _unsaved = ("_met", "_greedy", "_outer")

    def __init__(self, policies: LineUp | Callable[..., LineUp]) -> None:
        if not isinstance(policies, Mapping) and not callable(policies):
            raise UsageTypeError(
                f"MultiAgentPolicy takes a dict by player, or a function that returns one for "
                f"each episode, not {policies!r}."
            )
        self.policies = dict(policies) if isinstance(policies, Mapping) else policies
        self._line_ups: dict[int, dict[Player, AbstractPolicy]] = {}
        self._seating = Seating()
        self._outer: list[Any] = []
        self._seed: int | None = None
        self._greedy: bool | None = None  # Set in a view for evaluation.
        self._arrivals = 0
        # The policies that this run has set up. Weak, so that dropped snapshots are freed.
        self._met: weakref.WeakValueDictionary[int, AbstractPolicy] = weakref.WeakValueDictionary()
        self._regulars: list[AbstractPolicy] = []
        if isinstance(self.policies, dict):
            self._fixed = self._as_policies(self.policies)

    def __getitem__(self, player: Player) -> Any:
        """The policy of `player`, in the first lane's current line-up."""
        return (self.policies if isinstance(self.policies, dict) else self._line_ups[0])[player]

    def seed(self, seed: int) -> None:
        self._seed, self._arrivals = seed, 0
        if isinstance(self.policies, dict):
            for policy in _distinct(self._fixed):
                self._seed_next(policy)

    def pre_experiment(self, env: Any) -> None:
        self._require_players(env)
        self._outer.append((self._seating, self._line_ups, self._met, self._regulars))
        self._seating, self._line_ups, self._regulars = Seating(), {}, []
        self._met = weakref.WeakValueDictionary()
        if isinstance(self.policies, dict):
            self._welcome(self._fixed, env)

    def pre_episode(self, env: Any) -> None:
        self._require_players(env)
        self._line_ups[env._seat[0]] = self._pick(env)
        self._seating.start(env, self._relay)

    def plan(self, env: Any) -> Any:
        actions: dict[Player, Any] = {}
        for policy, view in self._relay.views(env, self._seating.movers(env, self._relay)):
            action = dispatch.plan(policy, view)
            if env._vector:
                if isinstance(action, list):
                    action = spaces.stack(view.action_space(), action)
                if view.player in actions:  # Another policy holds this seat in other lanes.
                    pick = functools.partial(trees.where, view.active)
                    action = trees.tree_map(pick, action, actions[view.player])
            actions[view.player] = action
        return next(iter(actions.values())) if hasattr(env, "current_player") else actions

    def pre_act(self, env: Any, action: Any) -> None:
        self._seating.pre_act(env, action, self._relay)

    def post_act(self, env: Any) -> None:
        self._seating.post_act(env, self._relay)

    def post_episode(self, env: Any) -> None:
        self._seating.end(env, self._relay)

    def post_experiment(self, env: Any) -> None:
        if not self._outer:
            return
        calls = [functools.partial(self._seating.cut, env, self._relay)]
        for policy in self._regulars:
            view = env.view(self._seat_of(policy, env))
            calls.append(functools.partial(policy.post_experiment, view))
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
        copies = {id(policy): policy.snapshot(greedy) for policy in _distinct(self._fixed)}
        return MultiAgentPolicy({player: copies[id(p)] for player, p in self._fixed.items()})

    def save(self, path: PathLike) -> None:
        """Save the one agent that learns here, as in self-play or play against fixed opponents."""
        self._learner().save(path)

    def _learner(self) -> Any:
        seated = _distinct(self._fixed) if isinstance(self.policies, dict) else self._regulars
        learners = [policy for policy in seated if getattr(policy, "trajectory", None) is not None]
        if len(learners) != 1:
            raise UsageError(
                f"{self!r} has {len(learners)} learning agents, and a file holds one. Save each "
                "with its own save()."
            )
        return learners[0]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        seated = [policy for line_up in self._line_ups.values() for policy in line_up.values()]
        self._met.update((id(policy), policy) for policy in (*seated, *self._regulars))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_met": dict(self._met)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        met = weakref.WeakValueDictionary((id(policy), policy) for policy in state["_met"].values())
        vars(self).update(state, _met=met)

    def __repr__(self) -> str:
        fixed = isinstance(self.policies, dict)
        return f"MultiAgentPolicy({self._fixed if fixed else name_of(self.policies)})"

    @property
    def _relay(self) -> Relay:
        return Relay(self._occupant)

    def _occupant(self, seat: Seat) -> AbstractPolicy:
        return self._line_ups[seat[0]][seat[1]]

    def _seat_of(self, policy: AbstractPolicy, env: Any) -> Player:
        seats = (p for line_up in self._line_ups.values() for p in line_up if line_up[p] is policy)
        return next(seats, env.players()[0])

    def _pick(self, env: Any) -> dict[Player, AbstractPolicy]:
        if isinstance(self.policies, dict):
            line_up = self._fixed
        else:
            takes_env = bool(inspect.signature(self.policies).parameters)
            line_up = self._as_policies(self.policies(env) if takes_env else self.policies())
            if self._greedy is not None:
                line_up = _views(line_up, self._greedy)
            # Seeding at each seating, not just the first, needs no record of who has played.
            for policy in _distinct(line_up):
                if not any(policy is regular for regular in self._regulars):
                    self._seed_next(policy)
        self._welcome(line_up, env)
        return line_up

    def _as_policies(self, line_up: Any) -> dict[Player, AbstractPolicy]:
        if not isinstance(line_up, Mapping):
            raise UsageTypeError(
                f"A line-up must be a dict of policies by player, got {line_up!r}."
            )
        made = {key: self._met.get(key) for key in map(id, line_up.values())}
        for policy in line_up.values():
            if made[id(policy)] is None:
                made[id(policy)] = as_policy(policy)
        return {player: made[id(policy)] for player, policy in line_up.items()}  # type: ignore[misc]

    def _seed_next(self, policy: AbstractPolicy) -> None:
        if self._seed is not None:
            policy.seed(seeds.derive(self._seed, seeds.Stream.SEAT, self._arrivals))
            self._arrivals += 1

    def _welcome(self, line_up: dict[Player, AbstractPolicy], env: Any) -> None:
        """Check the line-up, and give `pre_experiment` to the policies that are new in it."""
        if set(line_up) != set(env.players()):
            raise UsageError(
                f"The line-up has players {list(line_up)}, but {env!r} has {list(env.players())}. "
                "Give each of them a policy."
            )
        whole = env if active.run is None else active.run._session.env
        learning = active.run is None or active.run.learning
        for player, policy in line_up.items():
            if id(policy) not in self._met:
                self._met[id(policy)] = policy
                dispatch.require_lane_safety(policy, whole)
                if learning and _has_experiment_stages(policy):
                    self._regulars.append(policy)
                    policy.pre_experiment(whole.view(player))

    def _require_players(self, env: Any) -> None:
        if not env._multiplayer:
            raise UsageError(f"{env!r} has no players; run the policy itself, not {self!r}.")


def _has_experiment_stages(policy: AbstractPolicy) -> bool:
    names = ("pre_experiment", "post_experiment")
    has_stages = any(dispatch.stage_call(policy, name, False) is not None for name in names)
    return has_stages and not policy._is_fixed


def _distinct(line_up: Mapping[Player, AbstractPolicy]) -> list[AbstractPolicy]:
    return list({id(policy): policy for policy in line_up.values()}.values())


def _views(line_up: Mapping[Player, AbstractPolicy], greedy: bool) -> dict[Player, AbstractPolicy]:
    views = {id(p): as_policy(p.for_evaluation(greedy=greedy)) for p in _distinct(line_up)}
    return {player: views[id(policy)] for player, policy in line_up.items()}

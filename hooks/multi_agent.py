"""`MultiAgentHook`: a hook for each player."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlcore._base.checks import UsageError, UsageTypeError, name_of
from rlcore._persist.names import stored
from rlcore._runner import dispatch
from rlcore._runner.players import MultiAgentPolicy, chosen_for
from rlcore._runner.seating import Relay, Team, whole_env
from rlcore.core.context import active
from rlcore.core.hook import AbstractHook, ComposedHook, check_hook, flatten, walk
from rlcore.core.policy import AbstractPolicy
from rlcore.core.stages import call_with_optional, check_optional
from rlcore.envs.base import AbstractEnv, Player, Seat, has_players, known_player, seat_of


@stored("hooks")
class MultiAgentHook(Team[AbstractHook], AbstractHook):
    """Hands each player's hook its view of the game, so single-agent hooks work unchanged.

    A player's `post_act` comes when it is next to move, or is done. If the run's agent is a
    `MultiAgentPolicy`, each hook gets its player's policy as `agent`.

    Args:
        hooks: A hook, or a list of them, by player; players may be left out. Or a function, of
            the env or of nothing, that returns such a dict for each episode.
    """

    batched = True
    _waits_for_episodes = True

    def __init__(self, hooks: Mapping[Any, Any] | Callable[..., Mapping[Any, Any]]) -> None:
        self.hooks: Any
        if callable(hooks) and not isinstance(hooks, AbstractHook):
            check_optional(hooks, "MultiAgentHook's function", ["env"])
            self.hooks = hooks
        else:
            self.hooks = _as_line_up(hooks)
        self._start_afresh()

    def __getitem__(self, player: Player) -> Any:
        """The hook of `player`, in the first lane's latest line-up."""
        return (self.hooks if isinstance(self.hooks, dict) else self._line_ups[0])[player]

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if not has_players(env):
            raise UsageError(f"{env!r} has no players; pass the hook itself, not {self!r}.")
        self._start_afresh()
        if isinstance(self.hooks, dict):
            self._set_up(self.hooks, agent, env)

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        line_up = self.hooks
        if not isinstance(line_up, dict):
            line_up = _as_line_up(call_with_optional(line_up, env))
            self._set_up(line_up, agent, env)
        self._line_ups[seat_of(env)[0]] = line_up
        self._seating.start(env, self._relay(agent))

    def pre_act(self, agent: AbstractPolicy, env: AbstractEnv, action: object) -> None:
        self._seating.pre_act(env, action, self._relay(agent))

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._seating.post_act(env, self._relay(agent))

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._seating.end(env, self._relay(agent))

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        calls = [functools.partial(self._seating.cut, env, self._relay(agent))]
        for player, hook in self._regulars:
            arguments = _agent_in(agent, (0, player)), env.view(player)
            calls.append(functools.partial(dispatch.tell, hook, "post_experiment", *arguments))
        try:
            dispatch.finish_all(calls)
        finally:
            self._regulars = []

    def _set_up(
        self, line_up: dict[Player, AbstractHook], agent: AbstractPolicy, env: AbstractEnv
    ) -> None:
        """Check the line-up, and give `pre_experiment` to the hooks that are new in it."""
        whole, known = whole_env(env), {id(hook) for _, hook in self._regulars}
        new = []
        for player, hooks in line_up.items():
            known_player(env, player)
            for hook in flatten(hooks):
                if id(hook) not in known:
                    known.add(id(hook))
                    for member in walk([hook]):
                        check_hook(member)
                    dispatch.require_lane_safety(hook, whole)
                    if dispatch.has_experiment_stages(hook):
                        new.append((player, hook))
        self._regulars += new
        for player, hook in new:
            self._begin(player, hook, agent, whole)

    def _begin(self, player: Player, part: AbstractHook, agent: Any, env: AbstractEnv) -> None:
        dispatch.tell(part, "pre_experiment", _agent_in(agent, (0, player)), env.view(player))

    def _picker(self) -> object:
        return self.hooks

    def _relay(self, agent: AbstractPolicy) -> Relay:
        return Relay(
            lambda seat: self._line_ups[seat[0]].get(seat[1]), functools.partial(_agent_in, agent)
        )

    def _members(self) -> Sequence[AbstractHook]:
        line_ups = [self.hooks] if isinstance(self.hooks, dict) else self._line_ups.values()
        seated = [hook for line_up in line_ups for hook in line_up.values()]
        return seated + [hook for _, hook in self._regulars]

    def __repr__(self) -> str:
        fixed = isinstance(self.hooks, dict)
        return f"MultiAgentHook({self.hooks if fixed else name_of(self.hooks)})"


def _as_line_up(hooks: object) -> dict[Player, AbstractHook]:
    if not isinstance(hooks, Mapping):
        raise UsageTypeError(
            "MultiAgentHook takes a dict of hooks by player, or a function that returns one for "
            f"each episode, but got {hooks!r}."
        )
    return {
        player: hook if isinstance(hook, AbstractHook) else ComposedHook(hook)
        for player, hook in hooks.items()
    }


def _agent_in(agent: AbstractPolicy, seat: Seat) -> Any:
    """The agent that the hook in `seat` gets."""
    if not isinstance(agent, MultiAgentPolicy):
        return agent
    # An evaluation picks its line-ups on a view of the agent.
    acting: Any = agent if active.run is None else active.run.policy
    chosen = chosen_for(agent if isinstance(agent.policies, dict) else acting, seat)
    return agent if chosen is None else chosen

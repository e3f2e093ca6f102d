"""What the agents that play a game as a team share: its spaces, an actor and a policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete, Tuple
from torch import Tensor, nn

from rlcore._base import trees
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import stored
from rlcore._runner.seating import once_for_all_seats
from rlcore.data.signature import SpacesLike, as_rows, count_of, has_rows
from rlcore.envs import as_env
from rlcore.envs.adapters.foreign import copies_will_be_reset
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Player, has_lanes, has_players, ledger_of
from rlcore.envs.spaces import AnySpace, infer, placeholder, stack
from rlcore.learning import Learner, Network, Pick, encoder, mlp
from rlcore.learning.export.greedy import learners_network, network_of
from rlcore.learning.networks import output_width
from rlcore.policies import LearnedPolicy, Spaces
from rlcore.policies.explorers import Mask
from rlcore.policies.learned import L
from rlcore.policies.picking import Picker
from rlcore.policies.remembering import RememberingPolicy


class _OwnFeatures(nn.Module):
    """What the actor reads when its features come from a user's `network` or `observer`."""

    def __init__(
        self, features: nn.Module, observer: nn.Module | None, players: Sequence[Player]
    ) -> None:
        super().__init__()
        self.features, self.observer, self.players = features, observer, players
        self.by_player = True

    def forward(self, x: dict[str, Any]) -> Tensor:
        if self.observer is None:
            return torch.cat([self.features(x["own"]), x["seat"]], dim=1)
        each = [self.features(observation) for observation in x["all"]]
        if self.by_player:
            seen = self.observer(dict(zip(self.players, each, strict=True)))
            stacked = torch.stack([seen[player] for player in self.players], dim=1)
        else:
            stacked = self.observer(torch.stack(each, dim=1))
        if stacked.ndim != 3:
            raise ValueError(f"the observer gave a tensor of shape {tuple(stacked.shape)}")
        return torch.cat([(stacked * x["seat"].unsqueeze(2)).sum(1), x["seat"]], dim=1)


def team_actor(
    learner: Learner, outputs: int, gain: float | None, observer: nn.Module | None
) -> Network:
    """A network that reads a player's own observation and its seat."""
    s = learner.settings
    state: Any = learner.spaces.state
    if observer is None and s.network is None:
        own = Dict([(key, state[key]) for key in ("own", "seat")])
        return Network(Pick("own", "seat"), learner.network(outputs, gain, own))
    features = s.network
    if features is None:
        features = encoder(state["own"], gain and 2**0.5, s.images, s.layer_norm)[0]
    reader = _OwnFeatures(features, observer, learner.spaces.players)
    errors = []
    for reader.by_player in (True, False):  # Try a dict by player, then one tensor.
        try:
            width = output_width(reader, learner.model.inputs.example())
            rest = mlp(width, s.hidden, outputs, s.activation, gain, layer_norm=s.layer_norm)
            return Network(reader, rest)
        except UsageError as error:
            errors.append(error)
    raise UsageError(
        f"The network or observer failed ({errors[0].__cause__}). A network maps one "
        "player's observations to (rows, n). An observer maps a dict by player of "
        "such tensors to another, or one (rows, players, n) tensor to another."
    ) from errors[0]


@stored(tag="_TeamPolicy")
class TeamPolicy(LearnedPolicy[L]):
    """A policy that is given one player's view, and observes the whole game behind it."""

    @property
    def _fields(self) -> dict[str, AnySpace]:
        assert isinstance(self.spaces.state, Dict)
        return self.spaces.state.spaces

    def spaces_of(self, env: AbstractEnv) -> Spaces:
        game, players = getattr(env, "game", None), self.spaces.players
        if game is None or tuple(game.players()) != players:
            raise UsageError(f"This agent plays a game of {list(players)}, not {env!r}.")
        fields = self._fields | {"own": env.state_space()}
        return Spaces(Dict(list(fields.items())), env.action_space())

    def observe(self, env: Any) -> Any:
        shared, seat = self._shared_in(env), self.spaces.players.index(env.player)
        seats = np.full(env.n if has_lanes(env) else 1, seat)
        return {"own": shared["all"][seat], "all": shared["all"], "seat": seats} | shared

    @once_for_all_seats
    def _shared_in(self, env: Any) -> dict[str, Any]:
        """The fields that are the same for every seat."""
        game, players, lanes = env.game, self.spaces.players, has_lanes(env)
        present, own = set(players if lanes else game.active_players()), self._fields["own"]
        if not lanes:  # As on lanes, one that has left is seen once more, or with turns always.
            movers = players if game.dynamic_style is SEQUENTIAL else ledger_of(game).last_action
            present.update(p for p in players if p in (movers or ()) and game.is_done(p))
        shown = {p: game.state(p) for p in players if p in present}
        parts = {"all": [shown[p] if p in shown else placeholder(own) for p in players]}
        if "global" in self._fields:
            parts["global"] = game.global_state()
        return {key: as_rows(self._fields[key], part, lanes) for key, part in parts.items()}

    @once_for_all_seats
    def _everyones_outputs(self, env: Any) -> list[np.ndarray]:
        shared, players = self._shared_in(env), len(self.spaces.players)
        rows = np.tile(np.arange(env.n if has_lanes(env) else 1), players)
        outputs = self.learner.outputs(as_players(shared) | trees.take(shared, rows))
        return np.split(outputs, players)

    def _outputs_in(self, env: Any) -> np.ndarray:
        if env.game.dynamic_style is SEQUENTIAL:
            return super()._outputs_in(env)
        return self._everyones_outputs(env)[self.spaces.players.index(env.player)]

    def choose(self, observations: Any, mask: Mask, pick: Picker) -> Any:
        if pick.env is None:
            return super().choose(observations, mask, pick)
        return pick(self._outputs_in(pick.env), mask)

    def predict(self, observation: object, mask: Any = None, greedy: bool = True) -> Any:
        needs_all = getattr(getattr(self.learner, "settings", None), "observer", None) is not None
        seen = self._by_player(observation, "predict", "its observer" if needs_all else None)
        ask, masks = super().predict, {} if mask is None else mask
        return {p: ask(parts, masks.get(p), greedy) for p, parts in seen.items()}

    def action_values(self, observation: object, mask: Any = None) -> Any:
        seen, ask = self._by_player(observation, "action_values", None), super().action_values
        return {player: ask(parts, (mask or {}).get(player)) for player, parts in seen.items()}

    def value(self, observation: object, mask: Any = None) -> Any:
        seen = self._by_player(observation, "value", "its critic")
        if "global" in self._fields:
            if not isinstance(observation, Mapping) or "global_state" not in observation:
                raise UsageTypeError('A team\'s critic also reads a "global_state". Add that key.')
            seen = {p: parts | {"global": observation["global_state"]} for p, parts in seen.items()}

        def everyones_masks() -> list[Any]:
            return [self._legal(parts, (mask or {}).get(p)) for p, parts in seen.items()]

        return {player: self._value(parts, everyones_masks) for player, parts in seen.items()}

    def _by_player(
        self, observation: object, method: str, needs_all: str | None
    ) -> dict[Player, dict[str, object]]:
        players = self.spaces.players
        seen = observation if isinstance(observation, Mapping) else {}
        given = set(seen) - {"global_state"}
        if not given or not given <= set(players) or (needs_all and given != set(players)):
            why = f" (all of them, for {needs_all})" if needs_all else ""
            raise UsageTypeError(
                f"A team's {method} takes a dict of observations by player, of {list(players)}"
                f"{why}, and masks likewise."
            )
        return {player: self._as_seen_by(player, seen) for player in players if player in given}

    def _as_seen_by(self, player: Player, seen: Mapping[Player, object]) -> dict[str, object]:
        fields, own, players = self._fields, seen[player], self.spaces.players
        parts: dict[str, object] = {"seat": players.index(player)}
        if "global" in fields:  # Only the critic reads it.
            parts["global"] = placeholder(fields["global"])
        if has_rows(fields["own"], own):
            rows = count_of(as_rows(fields["own"], own, True))
            parts = {key: stack(fields[key], [part] * rows) for key, part in parts.items()}
        return parts | {"own": own, "all": [seen.get(p, own) for p in players]}


class RememberingTeamPolicy(TeamPolicy[L], RememberingPolicy[L]):
    """Keeps a memory for each player."""

    choose, _outputs_in = RememberingPolicy.choose, RememberingPolicy._outputs_in


network_of.register(TeamPolicy, lambda policy: learners_network(policy.learner))


def as_players(shared: Any) -> Any:
    """Add each player's own fields to a team's rows: all of the first player's, then the next's."""
    players, steps = len(shared["all"]), count_of(shared["all"])
    own = {"own": trees.concatenate(shared["all"]), "all": shared["all"]}
    return own | {"seat": np.arange(players).repeat(steps)} | shared_part(shared)


def own_part(observations: Any) -> Any:
    """The fields that differ from seat to seat."""
    return {key: observations[key] for key in ("own", "seat")}


def shared_part(observations: Any) -> Any:
    """The fields that are the same for every seat."""
    return {key: observations[key] for key in ("all", "global") if key in observations}


def team_spaces(env: SpacesLike, name: str, alone: str) -> Spaces:
    """One player's spaces, with all that the team sees. `alone` names a one-player algorithm."""
    if isinstance(env, Spaces):
        return env
    game: Any = as_env(env)  # type: ignore[arg-type]
    if not has_players(game):
        raise UsageError(f"{name} needs an env with several players; for {game!r}, use {alone}.")
    each, players = Spaces.of(game), tuple(game.players())
    parts = {"own": each.state, "all": Tuple([each.state] * len(players))}
    parts["seat"] = Discrete(len(players))
    if hasattr(game, "global_state"):
        with copies_will_be_reset(game):
            probe = (game[0] if has_lanes(game) else game).copy()
        probe.reset()
        parts["global"] = infer(probe.global_state())
    return Spaces(Dict(list(parts.items())), each.action, players)

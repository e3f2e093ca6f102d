"""One player's single-agent view of a game."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from rlcore._base.checks import UsageError
from rlcore.envs import masks
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Player
from rlcore.envs.spaces import AnySpace
from rlcore.envs.wrapper import Layer


class PlayerView(Layer):
    """What `env.view(player)` returns. Its reward is all the player got since its last action.

    Attributes:
        player: Whose view this is.
        game: The whole env.
    """

    player: Player
    game: AbstractEnv
    _cut = False

    def __init__(self, game: AbstractEnv, player: Player) -> None:
        lane = game._seat[0]
        vars(self).update(game=game, player=player, lane=lane, _seat=(lane, player))

    def reset(self) -> None:
        raise self._read_only()

    def act(self, action: Any) -> None:
        if self.game.dynamic_style is not SEQUENTIAL or self.player not in self.game._movers():
            raise self._read_only()
        self.game.act(action)

    def state(self) -> Any:
        return self.game.state(self.player)

    def reward(self) -> float:
        return self.game._ledger.since_move.get(self.player, 0.0)

    def is_terminated(self) -> bool:
        return bool(self.game.is_terminated(self.player))

    def is_truncated(self) -> bool:
        return self._cut or bool(self.game.is_truncated(self.player))

    def info(self) -> Any:
        return self.game.info(self.player)

    def state_space(self) -> AnySpace:
        return self.game.state_space(self.player)

    def action_space(self) -> AnySpace:
        return self.game.action_space(self.player)

    def legal_action_space(self) -> Any:
        if self.is_truncated() and masks.part_sizes(self.action_space()):
            return masks.legal_from_mask(self.action_space(), self.legal_action_space_mask())
        return self.game.legal_action_space(self.player)

    def legal_action_space_mask(self) -> Any:
        mask = self.game.legal_action_space_mask(self.player)
        if self.is_truncated() and not self.is_terminated():
            # A player that is cut off while it waits has no mask yet, so it bootstraps without.
            game: Any = self.game
            mask = masks.as_mask(self.action_space(), mask)
            waiting = game.dynamic_style is SEQUENTIAL and game.current_player() != self.player
            if waiting or not masks.has_choice(self.action_space(), mask):
                return np.ones_like(mask)
        return mask

    @property
    def _masked(self) -> bool:  # type: ignore[override]
        return self.game._masked

    @property
    def _head_start(self) -> float:  # type: ignore[override]
        """What the player was paid before its first action, which no step of its own holds."""
        return self.game._ledger.before_first_move.get(self.player, self.reward())

    def copy(self) -> Self:
        return type(self)(self.game.copy(), self.player)

    def render(self) -> Any:
        return self.game.render()

    @property
    def unwrapped(self) -> AbstractEnv:
        return self.game.unwrapped

    def set_attr(self, name: str, value: Any) -> None:
        self.game.set_attr(name, value)

    def __repr__(self) -> str:
        return f"{self.game!r}.view({self.player!r})"

    def _layers(self) -> list[Any]:
        return [self, *self.game._layers()] if "game" in vars(self) else [self]

    def _read_only(self) -> UsageError:
        return UsageError(
            f"{self!r} is one player's view and can't drive the game. Run the whole env, with "
            "MultiAgentPolicy({player: policy, ...}) as the agent."
        )

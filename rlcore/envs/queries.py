"""Asking any env for its spaces, masks and legal actions, and checking what it answers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete, Space

from rlcore._base.checks import UsageError, UsageTypeError
from rlcore._persist.names import is_ours
from rlcore.envs import base, masks, spaces
from rlcore.envs.base import SEQUENTIAL, AbstractEnv, Player, ask
from rlcore.envs.chance import CHANCE
from rlcore.envs.masks import IllegalActionError
from rlcore.envs.spelling import check_spellings, unused_spellings

T = TypeVar("T")
_MASKABLE = Discrete, MultiDiscrete, spaces.Choices
_METHODS = ("reset", "act", "state", "reward", "is_terminated", "state_space", "action_space")


def require_methods(env: AbstractEnv) -> None:
    """Check that the env defines the seven methods, that nothing hides one, and their spelling."""
    for layer in base.layers_of(env):
        if not isinstance(layer, AbstractEnv):
            continue
        for name in (*_METHODS, "is_truncated", "is_done", "info", "seed"):
            if not callable(vars(layer).get(name, getattr(type(layer), name))):
                raise UsageTypeError(
                    f"{type(layer).__name__}.{name} must be a method, but an attribute or property "
                    f"hides it. Keep the value under another name, such as self._{name}."
                )
            if name in _METHODS and getattr(type(layer), name) is getattr(AbstractEnv, name):
                error = base.missing_method(layer, f"{name}(self{', action' * (name == 'act')})")
                misnamed = [
                    theirs for theirs, ours in unused_spellings(layer).items() if ours == name
                ]
                raise (
                    type(error)(f"{error} That is our name for `{misnamed[0]}`.")
                    if misnamed
                    else error
                )
        if not base.has_players(layer) and _needs_argument(layer.reward):
            raise UsageTypeError(
                f"{type(layer).__name__}.reward() must take no argument. Write `def reward(self)`; "
                "a wrapper reads self.env.reward() in it. Or use RewardTransformedEnv(env, f)."
            )
        check_spellings(layer)


def _needs_argument(method: Callable[..., object]) -> bool:
    if is_ours(method):
        return False
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    except ValueError:  # It has no signature to read.
        pass
    return False


def mask_of(env: AbstractEnv, player: Player = None) -> np.ndarray | None:
    """The env's mask, or None if all is legal or no mask covers its actions. It may be empty."""
    if not base.is_masked(env):
        return None
    space = ask(env.action_space, player)
    if not isinstance(space, _MASKABLE):
        return None
    mask: np.ndarray = ask(env.legal_action_space_mask, player)
    return mask if base.has_lanes(env) else masks.as_mask(space, mask)


def choices_of(env: AbstractEnv, player: Player = None) -> np.ndarray | None:
    """Like `mask_of`, for a state in which an action must be picked: an empty mask is an error."""
    if (mask := mask_of(env, player)) is None:
        return None
    usable = masks.has_choice(ask(env.action_space, player), mask)
    if usable.all() if base.has_lanes(env) else usable:
        return mask
    if base.has_lanes(env):
        if (stuck := ~usable & env.active).any():  # type: ignore[attr-defined]
            raise masks.empty_mask_error(f" in lane {stuck.argmax()}")
        return np.asarray(mask | ~usable[:, None])
    if base.awaits_chance(env):
        raise UsageError(f"It is chance's turn in {env!r}. Act on chance_outcomes().")
    raise masks.empty_mask_error(for_player(base.seat_of(env)[1] if player is None else player))


def mixed_masks_of(env: AbstractEnv) -> np.ndarray | None:
    """For mixed actions, a mask over the discrete parts for each lane; None if all is legal."""
    if not base.is_masked(env):
        return None
    space, legal = env.action_space(), env.legal_action_space()
    rows = legal if base.has_lanes(env) else [legal]
    if not masks.choice_sizes(space) and all(row == space for row in rows):
        return None
    return np.array([masks.mask_from_legal(space, row) for row in rows])


def any_mask_of(env: AbstractEnv, player: Player = None) -> np.ndarray | None:
    """`mask_of` for an env whose actions may be mixed."""
    space = ask(env.action_space, player)
    if not (base.is_masked(env) and masks.is_mixed(space) and masks.choice_sizes(space)):
        return mask_of(env, player)
    if base.has_lanes(env):
        return np.asarray(ask(env.legal_action_space_mask, player))
    return masks.mask_from_legal(space, ask(env.legal_action_space, player))


def legal_set(env: AbstractEnv, player: Player = None) -> Any:
    """The legal set of an env whose actions no mask covers: a space or a collection."""
    space = require_space(env, "action_space", ask(env.action_space, player))
    if not base.is_masked(env):
        return space
    legal = ask(env.legal_action_space, player)
    masks.check_subset(space, legal)
    return legal


def is_legal(env: AbstractEnv, action: object, player: Player = None) -> bool:
    """Whether one player of a single env may take `action` now."""
    if (mask := mask_of(env, player)) is not None:
        return masks.allows(ask(env.action_space, player), mask, action)
    legal = legal_set(env, player)
    if isinstance(legal, Space):
        return spaces.contains(legal, action)
    return any(np.array_equal(action, other) for other in legal)  # type: ignore[arg-type]


def require_legal(env: AbstractEnv, action: object) -> None:
    """Raise `IllegalActionError` unless `action` may be passed to a single env's `act` now."""
    for player, own in by_player(env, action).items():
        if not is_legal(env, own, player):
            choices_of(env, player)  # An empty mask is the env's fault, and not the action's.
            raise IllegalActionError(_why_illegal(env, own, player))


def by_player(env: AbstractEnv, action: object) -> dict[Player, Any]:
    """Each mover's part of what a single env's `act` takes. A single agent's key is None."""
    if not base.has_players(env):
        return {None: action}
    movers = base.movers_of(env)
    if env.dynamic_style is SEQUENTIAL:
        if not movers:
            raise IllegalActionError(f"{env!r} is over; call reset() before {action!r}.")
        return {movers[0]: action}
    if not isinstance(action, Mapping) or not all(player in action for player in movers):
        raise IllegalActionError(
            f"These players act at once, so the action must be a dict with an entry for each "
            f"of {list(movers)}, got {action!r}."
        )
    return {player: action[player] for player in movers}


def _why_illegal(env: AbstractEnv, action: object, player: Player) -> str:
    space = ask(env.action_space, player)
    where = f" in lane {env.lane}" if "_lanes" in vars(env) else ""
    what = f"The action {action!r}{for_player(player)}{where}"
    if spaces.contains(space, action):
        legal = ask(env.legal_action_space, player)
        fix = "Pick from env.legal_action_space()"
        return f"{what} is not legal now; the legal actions are {legal}. {fix}."
    if action is None:
        return f"{what} is not in {space}. Does plan() return its action?"
    fix = "Give it that space's shape and type, and keep it within bounds"
    if isinstance(space, spaces.Choices):
        fix = "Give the member itself, not its place in the list"
    return f"{what} is not in the action space {space}. {fix}."


def seats(env: AbstractEnv) -> Sequence[Player]:
    """The players, or None alone for a single agent."""
    return env.players() if base.has_players(env) else (None,)


def for_player(player: Player) -> str:
    """The words that name a player in a message, if there are several."""
    return "" if player is None else f" for player {player!r}"


def random_action(env: AbstractEnv, rng: np.random.Generator, player: Player = None) -> Any:
    """A uniformly drawn legal action for one player of a single env."""
    space = ask(env.action_space, player)
    if (mask := choices_of(env, player)) is not None:
        if isinstance(space, MultiDiscrete):
            picks = [rng.choice(values) for values in masks.Combinations(space, mask).values]
            return np.array(picks, space.dtype).reshape(space.shape)
        legal = masks.legal_from_mask(space, mask)
    else:
        legal = legal_set(env, player)
    if isinstance(legal, Space):
        return spaces.sample(legal, rng)
    if not len(legal):
        raise masks.empty_mask_error(for_player(player))
    return legal[int(rng.integers(len(legal)))]


def per_player(method: Callable[[Any, Any], T]) -> Callable[..., T]:
    """Resolve `player=None` for a query: the current player, or all of them as a dict."""

    @functools.wraps(method)
    def resolved(self: AbstractEnv, player: Player = None) -> Any:
        if player is not None:
            return method(self, base.known_player(self, player))
        if not self._multiplayer:
            return method(self, None)
        if self.dynamic_style is SEQUENTIAL:
            current = self.current_player()  # type: ignore[attr-defined]
            return method(self, self.players()[0] if current is CHANCE else current)
        return {p: method(self, p) for p in self.active_players() or self.players()}

    return resolved


def agent_spaces(env: AbstractEnv) -> tuple[spaces.AnySpace, spaces.AnySpace]:
    """The state and action space of an agent that may take any seat of `env`."""
    players = seats(env)
    found = [(ask(env.state_space, p), ask(env.action_space, p)) for p in players]
    for player, (states, actions) in zip(players, found, strict=True):
        require_space(env, "state_space", states)
        require_space(env, "action_space", actions)
        if spaces.layout(states) != spaces.layout(found[0][0]) or actions != found[0][1]:
            raise UsageError(
                f"Players {players[0]!r} and {player!r} have different spaces, so one agent can't "
                "play both. Build an agent for each from env.view(player)."
            )
    return found[0]


def require_space(env: AbstractEnv, method: str, space: object) -> spaces.AnySpace:
    """What that method of `env` gave, having checked that it is a space."""
    if not isinstance(space, Space):
        listed = f", or a list of the {method.partition('_')[0]}s"
        raise UsageTypeError(
            f"The {method}() of {env!r} gave {space!r}. Return a Gymnasium space, such as Discrete "
            f"or Box{listed}."
        )
    return space

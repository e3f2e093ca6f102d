"""`check_env`: play an env and report the first thing that would spoil training."""

from __future__ import annotations

import copy
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from rlcore._base import checks, trees
from rlcore._base.checks import MistakeError, UsageError
from rlcore.envs import base, masks, spaces
from rlcore.envs.adapters.adapt import EnvLike, as_env
from rlcore.envs.base import AbstractEnv, Player, advance, ask, begin, has_players, movers_of
from rlcore.envs.queries import choices_of, for_player, random_action, require_methods, seats
from rlcore.envs.vector.arrays import ArrayEnv
from rlcore.envs.vector.base import VectorEnv, backend_of, copy_lane


class EnvCheckError(UsageError):
    """`check_env` found a fault. The message names the method and the fix."""


def check_env(env: EnvLike, steps: int = 300, seed: int = 0) -> None:
    """Play `steps` random legal steps twice, and raise `EnvCheckError` at the first fault.

    It checks spaces, values, masks and players, that reading changes nothing, that a seed fixes
    the episodes, and that a copy is an independent twin. Of a `VectorEnv` it checks one lane,
    and of an `ArrayEnv` or a wrapper around lanes also that a reset leaves the other lanes alone.
    """
    steps = checks.count("steps", steps)
    env = as_env(env)
    checker = _Checker(copy_lane(env, 0) if isinstance(env, VectorEnv) else env)
    checker.check_definition()
    first, second = checker.play(steps, seed), checker.play(steps, seed)
    for step, (a, b) in enumerate(zip(first, second, strict=True)):
        if not trees.same(a, b):
            problem = f"does not fix the episodes: two plays with one seed differ at step {step}"
            fix = "Draw all randomness from self.rng, and let reset() restore everything"
            raise checker.fault("seed()", problem, fix)
    checker.check_copy(seed)
    if isinstance(env, VectorEnv) and env.n > 1:
        core = env.unwrapped
        if isinstance(core, ArrayEnv) or (core is not env and backend_of(core).can_pause):
            _check_lane_resets(env.copy(), seed)


def _check_lane_resets(env: VectorEnv, seed: int) -> None:
    checker, players, rng = _Checker(env), seats(env), np.random.default_rng(seed)

    def others() -> list[object]:
        return [trees.take(env.unwrapped.state(player), slice(1, None)) for player in players]

    env.seed(seed)
    env.reset()
    for _ in range(3):
        actions = {p: [_any_action(lane, rng, p) for lane in env] for p in players}
        checker.attempt("act()", env.act, actions.get(None, actions))
        before = others()
        checker.attempt("reset()", env.reset, 0)
        if not all(map(trees.same, before, others())):
            fix = "Change only the rows that are true in `lanes`"
            raise checker.fault("reset(lanes)", "changes lanes that it was not given", fix)
        checker.attempt("reset()", env.reset, env.is_done())


def _any_action(lane: AbstractEnv, rng: np.random.Generator, player: Player) -> object:
    if player is not None and player not in lane.active_players():
        return spaces.placeholder(lane.action_space(player))
    return random_action(lane, rng, player)


class _Checker:
    def __init__(self, env: AbstractEnv) -> None:
        self.env: Any = env
        self.players: list[Player] = []
        self.spaces: dict[tuple[str, Player], Any] = {}

    def fault(self, method: str, problem: str, fix: str) -> EnvCheckError:
        return EnvCheckError(f"{self.env!r}: {method} {problem}. {fix}.")

    def attempt(self, method: str, function: Callable[..., object], *args: object) -> Any:
        try:
            return function(*args)
        except MistakeError as error:
            raise EnvCheckError(f"{self.env!r}: in {method}: {error}") from error
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
            raise self.fault(method, problem, "Fix that error") from error

    def get(self, name: str, player: Player = None) -> Any:
        return self.attempt(f"{name}()", ask, getattr(self.env, name), player)

    def check_definition(self) -> None:
        self.attempt("the class", require_methods, self.env)
        players = self.attempt("players()", seats, self.env)
        if not isinstance(players, list | tuple | range) or not 0 < len(players) == len({*players}):
            raise self.fault("players()", f"gave {players!r}", "Return a list of distinct players")
        self.players = list(players)
        self.attempt("reset()", begin, self.env)
        for player in players:
            for name in ("state_space", "action_space"):
                if not isinstance(space := self.get(name, player), Space):
                    fix = "Return a Gymnasium space, such as Discrete or Box, or a list"
                    raise self.fault(f"{name}()", f"gave {space!r}", fix)
                self.spaces[name, player] = space

    def play(self, steps: int, seed: int) -> list[Any]:
        env, rng, seen = self.env, np.random.default_rng(seed), []
        self.attempt("seed()", env.seed, seed)
        done = True
        for _ in range(steps):
            if done:
                self.attempt("reset()", begin, env)
                seen.append(self.look(paid=False))
                if self.get("is_done"):
                    fix = "Let reset() clear whatever is_terminated() and is_truncated() read"
                    raise self.fault("reset()", "leaves the episode already over", fix)
            present = self.present()
            self.attempt("act()", advance, env, self.pick(rng))
            seen.append(self.look(paid=True, present=present))
            done = self.get("is_done")
        return seen

    def present(self) -> list[Player]:
        return list(self.get("active_players")) if has_players(self.env) else [None]

    def pick(self, rng: np.random.Generator) -> Any:
        env = self.env
        movers = self.attempt("current_player()", movers_of, env) if has_players(env) else [None]
        if not set(movers) <= set(self.present()):
            fix = f"Return one of the players still in the game, {self.present()}"
            raise self.fault("current_player()", f"gave {movers[0]!r}", fix)
        for player in movers:
            self.check_legal_actions(player)
            if hasattr(type(env.unwrapped), "information_state") and base.has_chance(env):
                self.attempt("information_state()", hash, self.get("information_state", player))
        method = "legal_action_space()"
        actions = {p: self.attempt(method, random_action, env, rng, p) for p in movers}
        return actions[movers[0]] if env.dynamic_style is base.SEQUENTIAL else actions

    def check_legal_actions(self, player: Player) -> None:
        mask = self.attempt("legal_action_space_mask()", choices_of, self.env, player)
        if mask is None:
            return
        space, legal = self.get("action_space", player), self.get("legal_action_space", player)
        implied = self.attempt("legal_action_space()", masks.mask_from_legal, space, legal)
        if not np.array_equal(mask, implied):
            problem = f"gave {legal}, which disagrees with legal_action_space_mask(), {mask}"
            raise self.fault("legal_action_space()", problem, "Define just one of the two")

    def look(self, paid: bool, present: Sequence[Player] = ()) -> Any:
        if has_players(self.env) and list(self.get("players")) != self.players:
            raise self.fault("players()", "changed", "List every possible player in a fixed order")
        for (name, player), space in self.spaces.items():
            if (now := self.get(name, player)) is not space and now != space:
                fix = "Keep it fixed; to restrict actions, define legal_action_space()"
                raise self.fault(f"{name}()", f"changed from {space} to {now}", fix)
        if has_players(self.env) and hasattr(self.env, "global_state"):
            if trees.has_nan(state := self.get("global_state")):
                raise self.fault("global_state()", f"holds NaN: {state!r}", "Return finite numbers")
        present = [*present, *self.present()]
        seen = {}
        for player in self.players:
            for name in ("is_terminated", "is_truncated"):
                if not isinstance(flag := self.get(name, player), bool | np.bool_):
                    raise self.fault(f"{name}()", f"gave {flag!r}", "Return True or False")
            if paid and player not in present:
                self.check_unpaid(player)
            state = self.check_state(player) if player in present else 0
            seen[player] = state, self.check_reward(player) if paid else 0, self.get("is_done")
        return seen

    def check_state(self, player: Player) -> Any:
        state, space = copy.deepcopy(self.get("state", player)), self.get("state_space", player)
        whose = for_player(player)
        if trees.has_nan(state):
            raise self.fault("state()", f"holds NaN{whose}: {state!r}", "Return finite numbers")
        if not spaces.contains(space, state):
            problem = f"gave {state!r}{whose}, which is not in state_space(), {space}"
            raise self.fault("state()", problem, "Match its shape and bounds, or widen the space")
        if not trees.same(state, self.get("state", player)):
            fix = "Compute it in reset() and act(), and only return it here"
            raise self.fault("state()", "changes when it is read twice", fix)
        if not isinstance(info := self.get("info", player), Mapping):
            raise self.fault("info()", f"gave {info!r}", "Return a dict")
        return state

    def check_reward(self, player: Player) -> float:
        reward = self.get("reward", player)
        is_scalar = isinstance(reward, np.ndarray) and not reward.ndim
        is_number = is_scalar or isinstance(reward, numbers.Real | np.bool_)
        if not is_number or not math.isfinite(reward):
            raise self.fault("reward()", f"gave {reward!r}", "Return one finite number")
        if reward != self.get("reward", player):
            fix = "Compute it in act(), and only return it here"
            raise self.fault("reward()", "changes when it is read twice", fix)
        return float(reward)

    def check_unpaid(self, player: Player) -> None:
        if self.env.is_done(player) and (reward := self.check_reward(player)):
            warnings.warn(
                f"{self.env!r}: reward() gave {reward} for player {player!r}, who had left the "
                "game, so it counts in the return but can't be learned from. Return 0, or keep the "
                "player in the game until it has been paid.",
                stacklevel=4,
            )

    def check_copy(self, seed: int) -> None:
        env, rng = self.env, np.random.default_rng(seed)
        begin(env)
        for _ in range(3):
            before, action, present = self.look(paid=False), self.pick(rng), self.present()
            twin = _Checker(self.attempt("copy()", env.copy))
            if not isinstance(twin.env, AbstractEnv):
                raise self.fault("copy()", f"gave {twin.env!r}", "Return the new env")
            twin.players = self.players
            twin.attempt("act() on a copy", advance, twin.env, action)
            independent = trees.same(before, self.look(paid=False))
            advance(env, action)
            alike = trees.same(self.look(True, present), twin.look(True, present))
            if not (independent and alike):
                fix = "Keep all state on the instance, or define a copy() that duplicates it"
                raise self.fault("copy()", "does not give an independent twin", fix)
            if env.is_done():
                return

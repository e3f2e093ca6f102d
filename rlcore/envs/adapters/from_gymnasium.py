"""A Gymnasium env as an `AbstractEnv`."""

from __future__ import annotations

import functools
import inspect
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageError
from rlcore._persist.names import stored
from rlcore._persist.state import Saved
from rlcore.envs import masks
from rlcore.envs.adapters.foreign import ForeignEnv, copies_will_be_reset, find_mask
from rlcore.envs.adapters.reset_options import Options, as_keyword
from rlcore.envs.adapters.simulators import renew_box2d_world
from rlcore.envs.base import QUERIES, WholeStep
from rlcore.envs.ledger import as_reward
from rlcore.envs.spaces import AnySpace

_STEP_METHODS = "act", *QUERIES
MASK_METHODS = (
    *("action_masks", "action_mask", "get_action_mask", "get_action_masks", "valid_action_mask"),
    *("valid_action_masks", "legal_action_mask", "legal_actions_mask", "legal_action_space_mask"),
)
"""The usual names of a method that gives the mask."""


def mask_method_of(layer: object) -> str | None:
    """The name of the method or property by which one Gymnasium env or wrapper gives its mask."""
    for name in MASK_METHODS:
        member = inspect.getattr_static(layer, name, None)
        if callable(member) or isinstance(member, property):
            return name
    return None


@stored(now="_now", shows_mask="_shows_mask")
class GymnasiumEnv(ForeignEnv):
    """Keeps the result of the latest step. The Gymnasium env is `self.env`."""

    env: gymnasium.Env[Any, Any]
    _unsaved = ("_masked", "_maskable", "_mask_method")  # type: ignore[assignment]

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        # Changed in place, which spares each step the cost of `Layer.__setattr__`.
        self._now: list[Any] = [None, 0.0, False, False, {}]
        self._maskable = bool(masks.choice_sizes(env.action_space))
        names = enumerate(map(mask_method_of, self._stack if self._maskable else ()))
        self._mask_method = next(((depth, name) for depth, name in names if name), None)
        self._shows_mask: bool | None = None

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.env.action_space.seed(seeds.derive(seed, seeds.Stream.SPACE))

    def _reset(self, seed: int | None, options: Options) -> None:
        if self._replays:
            renew_box2d_world(self._stack[-1])
        observation, info = self.env.reset(seed=seed, **as_keyword(options))
        self._now[:] = observation, 0.0, False, False, info
        if find_mask(observation, info) is not None:
            self._note_mask()
        if self._shows_mask is None:
            self._shows_mask = False
        if not self._started and self._masked:
            refuse_action_wrappers(self, self._stack[:-1])

    def _note_mask(self) -> None:
        """An env that has shown a mask once counts as masked from then on."""
        self.__dict__["_shows_mask"] = self.__dict__["_masked"] = self._maskable

    def act(self, action: object) -> None:
        self._now[:] = step = self.env.step(action)  # Not through `_step`, to spare a call.
        if "action_mask" in step[4]:
            self._note_mask()
        if self._replays:
            self._note(action)

    def _step(self, action: object) -> Any:
        self._now[:] = step = self.env.step(action)
        if "action_mask" in step[4]:
            self._note_mask()
        return step

    def _whole_step(self) -> WholeStep | None:
        is_plain = type(self) is GymnasiumEnv and self.__dict__.keys().isdisjoint(_STEP_METHODS)
        return self._step if is_plain and not (self._replays or self._masked) else None

    def _observation(self) -> Any:
        return self._now[0]

    def state(self) -> Any:
        if (observation := self._now[0]) is None:
            raise UsageError(f"{self!r} has no state yet; call reset() first.")
        return observation

    def reward(self) -> float:
        reward = self._now[1]
        return reward if type(reward) is float else as_reward(reward, self)

    def is_terminated(self) -> bool:
        return bool(self._now[2])

    def is_truncated(self) -> bool:
        return bool(self._now[3])

    def is_done(self) -> bool:
        if type(self) is not GymnasiumEnv:  # A subclass may have flags of its own.
            return bool(super().is_done())
        now = self._now
        return bool(now[2] or now[3])

    def info(self) -> Any:
        return self._now[4]

    def state_space(self) -> AnySpace:
        return self.env.observation_space

    def action_space(self) -> AnySpace:
        return self.env.action_space

    def legal_action_space_mask(self) -> np.ndarray:
        space = self.env.action_space
        mask, source = find_mask(self.state(), self._now[4]), "The env's action_mask"
        if mask is None and self._mask_method:
            mask, source = self._ask_for_mask(*self._mask_method)
        if mask is None:
            return np.ones(masks.mask_size(space), bool)
        return masks.as_mask(space, mask, source)

    def _ask_for_mask(self, depth: int, name: str) -> tuple[object, str]:
        source = f"The env's {name}()"
        if not callable(member := getattr(self._stack[depth], name)):
            return member, source
        try:
            return member(), source
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # The method itself failed.
                raise
            raise UsageError(
                f"{source} takes arguments, so it can't give the mask. Define action_masks(self) "
                f"to return the present one, or call it _{name} if it is a helper of yours."
            ) from error

    @functools.cached_property
    def _masked(self) -> bool:  # type: ignore[override]
        if self._shows_mask is None:
            self._shows_mask = self._maskable and self._probe_for_mask()
        return self._shows_mask or self._mask_method is not None

    def _load_state(self, saved: Saved) -> None:
        super()._load_state(saved)
        vars(self).pop("_masked", None)

    def _probe_for_mask(self) -> bool:
        """Only a reset shows whether there is a mask. A copy takes it, if one can be made."""
        env = self.env
        with suppress(TypeError, ValueError), copies_will_be_reset(self):
            env = self.copy().env
        return find_mask(*env.reset(**as_keyword(self._options))) is not None

    def __repr__(self) -> str:
        core = self.env.unwrapped
        return f"GymnasiumEnv({core.spec.id if core.spec else type(core).__name__})"


def refuse_action_wrappers(env: object, wrappers: list[Any]) -> None:
    """Refuse an action wrapper above an env's mask, since it would send what the mask forbids."""
    for layer in wrappers:
        own = (getattr(type(layer), name, None) for name in ("step", "observation"))
        may_mask = any(f and not f.__module__.startswith("gymnasium.") for f in own)
        if may_mask or mask_method_of(layer):
            return
        if isinstance(layer, gymnasium.ActionWrapper | gymnasium.vector.VectorActionWrapper):
            raise UsageError(
                f"{type(layer).__name__} changes the actions of {env!r} but not its mask, so the "
                "inner env may get an illegal one. Use ActionTransformedEnv, or give the wrapper "
                "an action_masks()."
            )

"""What Box2D, MuJoCo and the Atari emulator keep from one episode to the next."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlcore._base import trees


def renew_box2d_world(core: object) -> None:
    """Replace a world that resets reuse: its past orders its contacts, and so spoils a replay."""
    env: Any = core
    if type(vars(env).get("world")).__name__ == "b2World":
        reuses = {"BipedalWalker", "CarRacing"} & {cls.__name__ for cls in type(env).__mro__}
        if reuses and type(env).reset.__module__.startswith("gymnasium."):
            env._destroy()
            env.world = type(env.world)(gravity=tuple(env.world.gravity))


def mujoco_model(core: object) -> Any:
    """The env's MuJoCo model, or None."""
    model = vars(core).get("model")
    return model if type(model).__name__ == "MjModel" else None


def adopt_mujoco_model(core: object, model: object) -> None:
    """A fresh env has the default model, while users change masses and gravity in theirs."""
    if model is not None:
        data = importlib.import_module("mujoco").MjData(model)
        for owner in filter(None, (core, getattr(core, "mujoco_renderer", None))):
            vars(owner).update(model=model, data=data)


def physics(core: object) -> dict[str, np.ndarray]:
    """A MuJoCo model's masses, frictions, gravity and the like, which a run may have changed."""
    if (model := mujoco_model(core)) is None:
        return {}
    parts = ((name, getattr(owner, name)) for owner in (model, model.opt) for name in dir(owner))
    arrays = ((name, value) for name, value in parts if isinstance(value, np.ndarray))
    return {name: a for name, a in arrays if a.dtype == float and a.size and a.flags.writeable}


def set_physics(core: object, saved: Mapping[str, np.ndarray]) -> None:
    """Put back copies of what `physics` gave."""
    for name, array in physics(core).items():
        if name in saved and saved[name].shape == array.shape:
            array[...] = saved[name]


def shows_the_same(core: object, saved: Any, replayed: Any) -> bool:
    """Whether a replay came to the saved observation. A resized screen may be rounded otherwise."""
    is_screen = type(saved) is np.ndarray and saved.dtype == np.uint8 and saved.ndim > 1
    if is_screen and _is_emulator(core):
        return np.allclose(saved, replayed, rtol=0, atol=1)
    return trees.same(saved, replayed)


def _is_emulator(core: object) -> bool:
    return type(vars(core).get("ale")).__name__ == "ALEInterface"


def emulator_state(core: object) -> bytes | None:
    """An Atari emulator's state, whose generator of sticky actions runs on through resets."""
    if not _is_emulator(core):
        return None
    state: bytes = vars(core)["ale"].cloneState(include_rng=True).serialize()
    return state


def set_emulator_state(core: object, state: bytes | None) -> None:
    """Put back what `emulator_state` gave."""
    if state is not None:
        vars(core)["ale"].restoreState(importlib.import_module("ale_py").ALEState(state))

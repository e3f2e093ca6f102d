"""Suites of envs that register their ids with Gymnasium only once they are imported."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from typing import NamedTuple

import gymnasium

from rlcore._base.checks import MissingExtraError, extra_hint


class Suite(NamedTuple):
    """A pattern for the start of a suite's ids, its module, and the package that installs that."""

    ids: str
    module: str
    package: str


SUITES = (
    Suite(r"ALE/|\w+NoFrameskip-v", "ale_py", "ale-py"),
    Suite(r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    Suite(r"MiniWorld-", "miniworld", "miniworld"),
    Suite(r"MinAtar/", "minatar.gym", "minatar"),
    Suite(r"dm_control/", "shimmy", '"shimmy[dm-control]"'),
    Suite(r"GymV2[16]Environment-", "shimmy", "shimmy"),
    Suite(
        r"Fetch(Reach|Push|Slide|Pick)|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_"
        r"|FrankaKitchen",
        "gymnasium_robotics",
        "gymnasium-robotics",
    ),
    Suite(
        r"(highway|highway-fast|merge|roundabout|parking|intersection|racetrack)-v",
        "highway_env",
        "highway-env",
    ),
    Suite(r"Panda(Reach|Push|Slide|Pick|Stack|Flip)", "panda_gym", "panda-gym"),
    Suite(r"FlappyBird-", "flappy_bird_gymnasium", "flappy-bird-gymnasium"),
    Suite(r"popgym-", "popgym", "popgym"),
    Suite(r"Meta-World/", "metaworld", "metaworld"),
)


def register_suite_of(id: str) -> None:
    """Import the suite that an unknown id belongs to, or say how to install it."""
    if ":" in id or any(id in (known, known.rpartition("-v")[0]) for known in gymnasium.registry):
        return
    suite = next((suite for suite in SUITES if re.match(suite.ids, id)), None)
    if suite is None:
        # Atari's older ids, such as Pong-v4, bear no mark of their suite.
        if re.fullmatch(r"[A-Za-z]+-v[04]", id) and importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")
        return
    try:
        module = importlib.import_module(suite.module)
    except ImportError as error:
        raise _missing(id, suite, str(error)) from error
    if not any(re.match(suite.ids, known) for known in gymnasium.registry):
        if not hasattr(module, "register_envs"):
            raise _missing(id, suite, f"{suite.module} registered none of its ids")
        module.register_envs()


def missing_package(id: str, error: Exception) -> MissingExtraError:
    """Make the error for a registered env that could not import what it needs."""
    made = [each.entry_point for each in gymnasium.registry.values() if id in (each.id, each.name)]
    found = re.search(r"gymnasium\.envs\.(box2d|mujoco)\b", str(made))
    # Box2D has no build for later versions of Python, so there its extra would not help.
    if found and (found[1] != "box2d" or sys.version_info < (3, 14)):
        return MissingExtraError(f"{id} needs another package; {extra_hint(found[1])}.")
    return MissingExtraError(f"{id} needs another package; {str(error).rstrip('.')}.")


def _missing(id: str, suite: Suite, why: str) -> MissingExtraError:
    extra = {"ale-py": "atari", "minigrid": "minigrid"}.get(suite.package)
    fix = f"pip install {suite.package}" + (f", or {extra_hint(extra)}." if extra else "")
    return MissingExtraError(f"{id} needs another package ({why}): {fix}")

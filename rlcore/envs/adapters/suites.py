"""Suites of envs that register their ids with Gymnasium only once they are imported."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys

import gymnasium

from rlcore._base.checks import MissingExtraError, extra_hint

_ROBOTICS = r"Fetch(Reach|Push|Slide|Pick)|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_"
_DRIVING = r"(highway|highway-fast|merge|roundabout|parking|intersection|racetrack)-v"
SUITES = {
    r"ALE/|\w+NoFrameskip-v": ("ale_py", "ale-py"),
    r"MiniGrid-|BabyAI-": ("minigrid", "minigrid"),
    r"MiniWorld-": ("miniworld", "miniworld"),
    r"MinAtar/": ("minatar.gym", "minatar"),
    r"dm_control/": ("shimmy", '"shimmy[dm-control]"'),
    r"GymV2[16]Environment-": ("shimmy", "shimmy"),
    rf"{_ROBOTICS}|FrankaKitchen": ("gymnasium_robotics", "gymnasium-robotics"),
    _DRIVING: ("highway_env", "highway-env"),
    r"Panda(Reach|Push|Slide|Pick|Stack|Flip)": ("panda_gym", "panda-gym"),
    r"FlappyBird-": ("flappy_bird_gymnasium", "flappy-bird-gymnasium"),
    r"popgym-": ("popgym", "popgym"),
    r"Meta-World/": ("metaworld", "metaworld"),
}
"""By a pattern for the start of a suite's ids, its module and the package that installs that."""


def register_suite_of(id: str) -> None:
    """Import the suite that an unknown id belongs to, or say how to install it."""
    if ":" in id or any(id in (known, known.rpartition("-v")[0]) for known in gymnasium.registry):
        return
    if (pattern := next((each for each in SUITES if re.match(each, id)), None)) is None:
        # Atari's older ids, such as Pong-v4, do not name their suite.
        if re.fullmatch(r"[A-Za-z]+-v[04]", id) and importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")
        return
    name, package = SUITES[pattern]
    try:
        module = importlib.import_module(name)
        if not any(re.match(pattern, known) for known in gymnasium.registry):
            if not hasattr(module, "register_envs"):
                raise ImportError(f"{name} registered none of its ids")
            module.register_envs()
    except ImportError as error:
        extra = {"ale-py": "atari", "minigrid": "minigrid"}.get(package)
        fix = f"pip install {package}" + (f", or {extra_hint(extra)}." if extra else "")
        raise MissingExtraError(f"{id} needs another package ({error}): {fix}") from error


def missing_package(id: str, error: Exception) -> MissingExtraError:
    """Make the error for a registered env that could not import what it needs."""
    made = [each.entry_point for each in gymnasium.registry.values() if id in (each.id, each.name)]
    found = re.search(r"gymnasium\.envs\.(box2d|mujoco)\b", str(made))
    # Box2D has no build for later versions of Python, so there its extra would not help.
    if found and (found[1] != "box2d" or sys.version_info < (3, 14)):
        return MissingExtraError(f"{id} needs another package; {extra_hint(found[1])}.")
    return MissingExtraError(f"{id} needs another package; {str(error).rstrip('.')}.")

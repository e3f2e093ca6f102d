"""`D4rlDataLoader`: flat HDF5 files, as D4RL and d3rlpy write them."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from rlcore._base import checks, files, limits, trees
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore.data import dataset_checks
from rlcore.data.dataset import Dataset
from rlcore.envs.spaces import AnySpace
from rlcore.offline.loaders import table
from rlcore.offline.loaders.base import BaseBMLoader, clipped

# The returns of D4RL's random and expert policies (Fu et al. 2020), by task.
_REFERENCE_SCORES = {
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
    "antmaze": (0.0, 1.0),
    "kitchen": (0.0, 4.0),
    "pen": (96.262799, 3076.833102),
    "hammer": (-274.856578, 12794.134825),
    "door": (-56.512833, 2880.569309),
    "relocate": (-6.425911, 4233.877798),
    "maze2d-open": (0.01, 20.66),
    "maze2d-umaze": (23.85, 161.86),
    "maze2d-medium": (13.13, 277.39),
    "maze2d-large": (6.7, 273.99),
    "maze2d-open-dense": (11.17817, 27.166538620695782),
    "maze2d-umaze-dense": (68.537689, 193.66285642381482),
    "maze2d-medium-dense": (44.264742, 297.4552547777125),
    "maze2d-large-dense": (30.569041, 303.4857382709002),
}
_ENVS = {"halfcheetah": "HalfCheetah-v5", "hopper": "Hopper-v5", "walker2d": "Walker2d-v5"}
_QUALITIES = "random|medium|(v0_)?(expert|demos)|mixed|full|human|cloned|complete|partial|microwave"
_TIME_LIMITS = {"pen": 100, "hammer": 200, "door": 200, "relocate": 200}
_TIME_LIMITS |= dict.fromkeys(["halfcheetah", "hopper", "walker2d", "ant"], 1_000)
_BY_EPISODE = ("observations", "actions", "rewards", "terminated")
_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "episode_terminals", "next_observations")
_CHUNK = 1 << 16


class D4rlDataLoader(BaseBMLoader):
    """Reads `observations`, `actions`, `rewards` and `terminals` from an HDF5 file.

    It takes D4RL's files and those of d3rlpy 1 and 2, and ends episodes where their own readers
    do. Without `next_observations`, the last row of an episode that was cut short has no next
    state, and is dropped.

    Args:
        env_name: The Gymnasium id of the env. For D4RL's Hopper, HalfCheetah and Walker2d files it
            follows from the file's name.
        action_space: By default, round numbers that hold the logged actions, such as -1 and 1.
        reference_scores: A random and an expert policy's return. D4RL's own follow from the name.
        trust: Every loader takes it. These files can't name code, so it changes nothing here.
    """

    def __init__(
        self,
        path: PathLike,
        env_name: str | None = None,
        action_space: AnySpace | None = None,
        reference_scores: tuple[float, float] | None = None,
        *,
        trust: bool = False,
    ) -> None:
        self.path, self.action_space = files.as_path("The dataset's path", path), action_space
        task = task_of(self.path)
        self.env_name = env_name or _ENVS.get(task)
        self.reference_scores = reference_scores or _REFERENCE_SCORES.get(task)

    def load(self) -> Dataset:
        """Read the file."""
        data, is_discrete = self._read()
        actions, space = data["actions"], self.action_space
        if actions.shape[1:] in ((), (1,)):
            actions = actions.ravel() if isinstance(space, Discrete) else actions.reshape(-1, 1)
        spec = gymnasium.registry.get(self.env_name or "")
        limit = getattr(spec, "max_episode_steps", None) or _TIME_LIMITS.get(task_of(self.path))
        try:
            terminated, truncated = _episode_ends(data, task_of(self.path) == "antmaze", limit)
            if space is None and len(actions):
                space = _infer_space(actions, is_discrete)
            return self.from_steps(
                data["observations"],
                clipped(actions, space, self.path),
                data["rewards"],
                terminated,
                truncated,
                data.get("next_observations"),
                action_space=space,
            )
        except (UsageError, checks.UsageTypeError) as error:
            raise UsageError(f"{self.path}: {error}") from None

    def _read(self) -> tuple[dict[str, Any], bool | None]:
        with self._arrays() as found:
            flag = found.pop("discrete_action", None)
            arrays = {key: list(trees.leaves(each)) for key, each in found.items()}
            sizes = {key: sum(a.nbytes for a in each) for key, each in arrays.items()}
            states = sum(size for key, size in sizes.items() if key.startswith("observations"))
            needed = 2 * sum(sizes.values()) + states
            table.require_room([self.path], needed, "Load a copy with fewer rows.")
            claimed = (_bytes_in(self.path, a) for each in arrays.values() for a in each)
            require_stored(self.path, sum(claimed))
            told = None if flag is None or flag.size != 1 else bool(flag[()])
            data = trees.tree_map(lambda array: array[()], found)
            if "rewards_0" not in data:
                return data, told
            data = _joined(self.path, data)
            # d3rlpy 2 may store discrete actions as floats, and takes whole numbers as choices.
            actions = data["actions"]
            is_whole = actions.size == len(actions) and (actions == actions.round()).all()
            return data, bool(is_whole and actions.min() >= 0) or None

    @contextlib.contextmanager
    def _arrays(self) -> Iterator[dict[str, Any]]:
        h5py = checks.import_extra("h5py", "offline")
        if self.path.is_dir():
            raise UsageError(f"{self.path} is a folder. For Minari's, use MinariDataLoader.")
        if not self.path.exists():
            raise table.no_such_file(self.path)
        try:
            with h5py.File(self.path, "r") as file:
                if "rewards_0" in file and "rewards" not in file:
                    yield self._episodes(file)
                    return
                found = {k: file.get(k) for k in (*_REQUIRED, *_OPTIONAL, "discrete_action")}
                found = {k: v for k, v in found.items() if isinstance(v, h5py.Dataset)}
                found = {k: v for k, v in found.items() if v.shape or k == "discrete_action"}
                _require_keys(self.path, found, list(map(str, file)))
                yield found
        except UsageError:
            raise
        except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.path} can't be read as HDF5 ({error}). If its download was cut short, "
                "fetch it again; for CSV or Parquet, use AppDataLoader."
            ) from None

    def _episodes(self, file: Any) -> dict[str, Any]:
        """The arrays of a d3rlpy 2 file, which has four for each episode."""
        keys, found = set(file), {}
        count = sum(bool(re.fullmatch(r"rewards_\d+", key)) for key in keys)
        if "num_episodes" in keys:
            count = max(count, int(file["num_episodes"][()]))
        for name in (f"{key}_{i}" for i in range(count) for key in _BY_EPISODE):
            parts = itertools.takewhile(keys.__contains__, map(f"{name}_{{}}".format, range(99)))
            if name not in keys and not (several := tuple(file[part] for part in parts)):
                raise UsageError(f"{self.path} has no {name!r} array. Have d3rlpy dump it again.")
            found[name] = file[name] if name in keys else several
        return found


def _require_keys(path: Path, found: dict[str, Any], keys: list[str]) -> None:
    if missing := [key for key in _REQUIRED if key not in found]:
        hint = f"A D4RL file has {', '.join(_REQUIRED)}; this has {', '.join(keys[:12])}."
        if "episode_0" in keys:
            hint = "It is Minari's; read its folder with MinariDataLoader."
        raise UsageError(f"{path} has no {missing[0]!r} array. {hint}")


def action_width(loader: D4rlDataLoader) -> int:
    """How many numbers an action of the file has."""
    with loader._arrays() as found:
        return math.prod(found["actions" if "actions" in found else "actions_0"].shape[1:])


def task_of(path: Path) -> str:
    """The D4RL task that a file's name shows, such as "hopper". Other names give nothing."""
    name = path.name.lower().removeprefix("mini_").replace("walker_", "walker2d_")
    if found := re.match(r"maze2d(?:-eval)?(-(?:open|umaze|medium|large)(?:-dense)?)", name):
        return f"maze2d{found[1]}"
    found = re.match(rf"([a-z\d]+(?:[-_][a-z\d]+)??)[-_]({_QUALITIES})", name)
    return "antmaze" if name.startswith(("ant_maze", "antmaze")) else found[1] if found else ""


def _joined(path: Path, data: dict[str, Any]) -> dict[str, Any]:
    """A d3rlpy 2 file's episodes, laid out as d3rlpy 1 has them."""
    each = {key: [data[f"{key}_{i}"] for i in range(len(data) // 4)] for key in _BY_EPISODE}
    lengths = np.array([len(rewards) for rewards in each["rewards"]])
    for key in _BY_EPISODE[:2]:
        for i, episode in enumerate(each[key]):
            if any(len(leaf) != lengths[i] for leaf in trees.leaves(episode)):
                raise UsageError(f"In {path}, {key}_{i} has other rows than rewards_{i}.")
    lasts = np.zeros(lengths.sum(), bool)
    lasts[np.cumsum(lengths) - 1] = True
    ended = np.repeat(np.ravel(each.pop("terminated")).astype(bool), lengths)
    joined = {key: trees.concatenate(parts) for key, parts in each.items()}
    return joined | {"terminals": ended, "episode_terminals": lasts}


def _bytes_in(path: Path, array: Any) -> int:
    """The size that an HDF5 array claims, if `path` is the file that must hold it."""
    is_linked = array.is_virtual or array.external or not path.samefile(array.file.filename)
    return 0 if is_linked else int(array.nbytes)


def require_stored(path: Path, claimed: int) -> None:
    """Refuse a file that claims far more bytes than any compression could fit in it."""
    size = path.stat().st_size
    if claimed > max(limits.EXPANSION * size, 1 << 28):
        raise UsageError(
            f"{path} has {size:,} bytes but claims arrays of {claimed / 1e9:,.1f} GB, past the "
            f"limit of {limits.EXPANSION:,} times its size. It is damaged, or was never filled."
        )


def _infer_space(actions: np.ndarray, is_discrete: bool | None) -> AnySpace | None:
    if actions.dtype.kind not in "fiub" or not len(known := actions[np.isfinite(actions)]):
        return None  # The dataset's own checks say what is wrong.
    low, high = float(known.min()), float(known.max())
    if is_discrete is None:
        is_discrete = actions.dtype.kind != "f" and actions.size == len(actions)
    if max(-low, high) > (limits.CHOICES if is_discrete else 1e37):
        limit = f"the limit of {limits.CHOICES:,} choices" if is_discrete else "what float32 holds"
        raise UsageError(f"its actions run from {low:g} to {high:g}, past {limit}.")
    if is_discrete:
        return Discrete(int(high - min(low, 0)) + 1, start=int(min(low, 0)))
    # Simulators have round bounds, which the data seldom quite reach.
    reach = max(-low, high) * (1 - 1e-6)
    unit = 10.0 ** math.floor(math.log10(max(reach, 0.1)))
    bound = max(math.ceil(reach / unit), 1) * unit
    return Box(-bound if low < 0 else 0.0, bound, actions.shape[1:], np.float32)


def _episode_ends(
    data: Mapping[str, np.ndarray], is_maze: bool, time_limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows terminate an episode, and which are the last of one that was cut short.

    Args:
        is_maze: The file is known to be antmaze's, whose `terminals` mark each row at the goal.
        time_limit: The env's, for a file that marks none.
    """
    size = len(data["rewards"])
    terminals, timeouts, lasts = (
        None if key not in data else dataset_checks.flags(key, data[key], size)
        for key in ("terminals", "timeouts", "episode_terminals")
    )
    assert terminals is not None
    if lasts is not None and timeouts is None:  # d3rlpy 1 reads `terminals` on these rows alone.
        return terminals & lasts, lasts
    jumps = _jumps(data)
    is_last_of_run = terminals & ~np.append(terminals[1:], False)
    if is_maze or _lingers(terminals, is_last_of_run, timeouts, jumps, data["rewards"]):
        marked = (ends for ends in (timeouts, jumps) if ends is not None and ends.any())
        lasts = next(marked, is_last_of_run).copy()
        lasts[-1:] |= terminals[-1:]
        return terminals & lasts, lasts
    if timeouts is not None:
        return terminals, timeouts
    if jumps is not None or time_limit is None:
        return terminals, np.zeros(size, bool) if jumps is None else jumps
    rows = np.arange(size)
    first = np.maximum.accumulate(np.where(np.append(True, terminals[:-1])[:size], rows, 0))
    return terminals, (rows - first + 1) % time_limit == 0


def _jumps(data: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """The rows whose next state is not the row below; None if the file has no next states."""
    now, after = data["observations"], data.get("next_observations")
    if after is None or after.shape != now.shape or len(now) != len(data["rewards"]):
        return None
    if now.dtype.kind not in "fiub" or after.dtype.kind not in "fiub":
        return None
    jumps = np.zeros(len(now), bool)
    for start in range(0, len(now) - 1, _CHUNK):
        below = now[start + 1 : start + 1 + _CHUNK]
        same = np.isclose(after[start : start + len(below)], below, 1e-6, 1e-8, equal_nan=True)
        jumps[start : start + len(below)] = ~same.reshape(len(below), -1).all(1)
    return jumps


def _lingers(
    terminals: np.ndarray,
    is_last_of_run: np.ndarray,
    timeouts: np.ndarray | None,
    jumps: np.ndarray | None,
    rewards: np.ndarray,
) -> bool:
    """Whether terminal rows in a run are one stay at a goal, and not episodes of one step."""
    inner = terminals & ~is_last_of_run
    if not inner.any() or terminals.all():
        return False
    if jumps is not None:
        return not jumps[inner].any()
    if timeouts is not None and timeouts[is_last_of_run].all():
        return not timeouts[inner].any()
    is_alone = is_last_of_run & ~np.append(False, terminals[:-1])
    return not is_alone.any() and np.array_equal(np.ravel(rewards), terminals)

"""`RecordDataset`: a run's episodes, as a Minari dataset."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from rlcore._base import checks, files, trees
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore.core.context import current_run, is_replaying
from rlcore.core.hook import AbstractHook, walk
from rlcore.core.policy import AbstractPolicy
from rlcore.envs import masks, spaces
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.base import AbstractEnv, Seat, has_players, layers_of, seat_of
from rlcore.envs.ledger import as_reward
from rlcore.envs.queries import mask_of
from rlcore.envs.spaces import AnySpace
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.wrapper import AbstractEnvWrapper
from rlcore.hooks.full_disk import Attempts, StagedFile

FORMAT_KEY, FORMAT_VERSION = "rlcore_format", 1
_STEPS_PER_WRITE = 2_000
_UNSTORABLE = re.compile("[/\\0\\ud800-\\udfff]")
_SPACES = ("observation_space", "action_space")


def minari_root() -> Path:
    """Where Minari looks for datasets by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


@stored(written="_written", open="_open", finished="_finished", unwritten_steps="_unwritten_steps")
class RecordDataset(AbstractHook):
    """Records every step, as a dataset that `MinariDataLoader` and Minari itself open.

    An episode that the stop cuts short is kept, as truncated. Masks are stored in the infos as
    `action_mask`, beside the numeric `info` entries that every step of the episode has. In a game,
    record each player through `MultiAgentHook`. It needs the "offline" extra.

    Args:
        path: The dataset's folder. To open it by id too, put it under `MINARI_DATASETS_PATH` and
            end its name with a version, as in `cartpole/random-v0`.
        append: Add to a dataset that is already there. Otherwise that is an error.
    """

    lane_aware = True
    _waits_for_episodes = True
    _unsaved = ("path", "append", "_metadata", "_attempts", "_failed_at")

    def __init__(self, path: PathLike, append: bool = False) -> None:
        self.path, self.append = files.as_path("RecordDataset's path", path), append
        self._metadata: dict[str, Any] = {}
        self._written: tuple[int, int] | None = None  # Episodes and steps; None before the first.
        self._open: dict[Seat, dict[str, list[Any]]] = {}
        self._finished: list[dict[str, Any]] = []
        self._unwritten_steps = 0
        self._attempts, self._failed_at = Attempts(), 0  # The steps that a write last failed with.

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        checks.import_extra("h5py", "offline")
        if has_players(env):
            raise UsageError(
                "RecordDataset records one player. Give each its own: "
                "MultiAgentHook({player: RecordDataset(path)})."
            )
        others = (hook for hook in walk(current_run().hooks) if isinstance(hook, RecordDataset))
        if any(hook is not self and hook.path.resolve() == self.path.resolve() for hook in others):
            raise UsageError(
                f"Two hooks would write to {self.path}. One RecordDataset takes any number of "
                "lanes and seats, so use the same one for all, or give each its own path."
            )
        if self._written is None:
            files.require_writable(self.path / "data" / "metadata.json")
        self._catch_up_with_disk()
        metadata = self._describe(env[0] if isinstance(env, VectorEnv) else env)
        found = self._metadata or self._on_disk()
        if found and any(found.get(key) != metadata[key] for key in _SPACES):
            raise UsageError(
                f"The dataset in {self.path} has other spaces than {env!r}. Choose another path."
            )
        self._metadata = found or metadata

    def _on_disk(self) -> dict[str, Any]:
        path = self.path / "data" / "metadata.json"
        found: dict[str, Any] = files.read_json(path) if path.exists() else {}
        foreign = not found and (self.path / "data" / "main_data.hdf5").exists()
        if foreign or (found and found.get(FORMAT_KEY) != FORMAT_VERSION):
            raise UsageError(f"Another program wrote the dataset in {self.path}. Use a new path.")
        return found

    def _catch_up_with_disk(self) -> None:
        """Go on after any episodes that another hook has added since this one last looked."""
        if self._written is not None and self._metadata and (found := self._on_disk()):
            if found["total_episodes"] != self._metadata["total_episodes"]:
                self._metadata = found
                self._written = found["total_episodes"], found["total_steps"]

    def _describe(self, env: AbstractEnv) -> dict[str, Any]:
        minari = checks.import_extra("minari", "offline")
        serialize = checks.import_extra("minari.serialization", "offline").serialize_space
        metadata = {"dataset_id": self._id(), "minari_version": minari.__version__}
        metadata |= {"data_format": "hdf5", "jpeg_encoding": False, FORMAT_KEY: FORMAT_VERSION}
        for key, space in zip(_SPACES, (env.state_space(), env.action_space()), strict=True):
            _require_plain_keys(space)
            try:
                spaces.to_json(space)
                metadata[key] = serialize(space)
            except (UsageError, NotImplementedError):
                raise UsageError(
                    f"RecordDataset can't store members of {space}, which Minari lacks. "
                    "Turn them into numbers with ActionTransformedEnv or StateTransformedEnv."
                ) from None
        # Gymnasium's spec leaves out rlcore's wrappers, so with one it would name another env.
        layers = [x for x in layers_of(env) if isinstance(x, AbstractEnvWrapper | GymnasiumEnv)]
        if layers and all(isinstance(layer, GymnasiumEnv) for layer in layers):
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                metadata["env_spec"] = env.get_attr("spec").to_json()
        return metadata | {"total_episodes": 0, "total_steps": 0}

    def _id(self) -> str:
        path, root = self.path.resolve(), minari_root().resolve()
        name = path.relative_to(root).as_posix() if root in path.parents else path.name
        name = re.sub(r"[^-\w/]", "_", name)
        return name if re.search(r".-v\d+$", name) else f"{name}-v0"

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._close(seat_of(env))

    def pre_act(self, agent: AbstractPolicy, env: AbstractEnv, action: object) -> None:
        if self._written is None:  # Checked only now, since a resume may own the existing data.
            if self._metadata["total_episodes"] and not self.append and not is_replaying():
                raise UsageError(
                    f"{self.path} already holds a dataset. Delete it, choose another path, or "
                    "pass append=True."
                )
            self._written = self._metadata["total_episodes"], self._metadata["total_steps"]
        if (episode := self._open.get(seat_of(env))) is None:
            episode = {key: [] for key in ("observations", "infos", "actions", "rewards", "ends")}
            self._open[seat_of(env)] = episode
            _record_state(episode, env)
        episode["actions"].append(spaces.conform(env.action_space(), action))

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if (episode := self._open.get(seat_of(env))) is not None:
            _record_state(episode, env)
            episode["rewards"].append(as_reward(env.reward(), env))
            episode["ends"].append((bool(env.is_terminated()), bool(env.is_truncated())))

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._close(seat_of(env))
        if self._unwritten_steps >= max(_STEPS_PER_WRITE, 2 * self._failed_at):
            self._write()

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        for seat in list(self._open):
            self._close(seat)
        if self._written is not None:
            self._write()

    def _close(self, seat: Seat) -> None:
        if (episode := self._open.pop(seat, None)) is None or not episode["rewards"]:
            return
        steps = len(episode["rewards"])
        terminations, truncations = np.array(episode["ends"]).T.copy()
        truncations[-1] |= not terminations[-1]
        columns = {
            "observations": trees.stack(episode["observations"][: steps + 1]),
            "actions": trees.stack(episode["actions"][:steps]),
            "rewards": np.array(episode["rewards"]),
            "terminations": terminations,
            "truncations": truncations,
            "infos": _info_columns(episode["infos"][: steps + 1]),
        }
        self._finished.append(columns)
        self._unwritten_steps += steps

    def _write(self) -> None:
        self._catch_up_with_disk()
        assert self._written is not None
        count, steps = self._written
        totals = count + len(self._finished), steps + self._unwritten_steps
        if is_replaying() or self._attempts.succeeds(lambda: self._add(count, totals), self.path):
            self._written, self._finished, self._unwritten_steps = totals, [], 0
        self._failed_at = self._unwritten_steps

    def _add(self, count: int, totals: tuple[int, int]) -> None:
        """Write the finished episodes after the first `count`."""
        main, about = (self.path / "data" / name for name in ("main_data.hdf5", "metadata.json"))
        if count and not main.exists():
            raise UsageError(f"The {count:,} episodes in {self.path} are gone. Start anew.")
        if not about.exists():
            files.write_json(about, self._metadata)
        with StagedFile(main) as staged:
            mode = "r+" if count else "w"
            with checks.import_extra("h5py", "offline").File(staged, mode) as file:
                for index in range(len(file) - 1, count - 1, -1):  # Those after a checkpoint.
                    del file[f"episode_{index}"]
                for index, episode in enumerate(self._finished, count):
                    _store(file, f"episode_{index}", episode)
                    attributes = {"id": index, "total_steps": len(episode["rewards"])}
                    file[f"episode_{index}"].attrs.update(attributes)
            staged.commit()
        metadata = self._metadata | {"total_episodes": totals[0], "total_steps": totals[1]}
        files.write_json(about, metadata | {"dataset_size": round(main.stat().st_size / 1e6, 1)})
        self._metadata = metadata

    def __repr__(self) -> str:
        return f"RecordDataset({str(self.path)!r})"


def _is_name(key: object) -> bool:
    """Whether HDF5 stores an entry under this key as it stands."""
    return isinstance(key, str) and key not in ("", ".") and not _UNSTORABLE.search(key)


def _require_plain_keys(space: AnySpace) -> None:
    for key, part in space.items() if isinstance(space, Dict) else ():
        if not _is_name(key):
            raise UsageError(
                f"RecordDataset can't store the key {key!r}: Minari's keys are text with no "
                '"/" in it. Rename it in the env, or with a wrapper.'
            )
        _require_plain_keys(part)
    for part in space if isinstance(space, Tuple) else ():
        _require_plain_keys(part)


def _record_state(episode: dict[str, list[Any]], env: AbstractEnv) -> None:
    info, kept = env.info(), {}
    for key, value in info.items() if isinstance(info, Mapping) else ():
        is_name = _is_name(key) and key != "action_mask"
        if is_name and isinstance(value, bool | int | float | np.generic | np.ndarray):
            if (array := np.array(value)).dtype.kind in "fiub":
                kept[key] = array
    if (mask := mask_of(env)) is not None:
        # A player who is cut off while waiting has an empty mask, and bootstraps without one.
        usable = masks.has_choice(env.action_space(), mask) or env.is_terminated()
        kept["action_mask"] = (mask | (not usable)).astype(np.int8)
    episode["observations"].append(spaces.conform(env.state_space(), env.state()))
    episode["infos"].append(kept)


def _info_columns(infos: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The entries that every step has, with zeros where the reset lacks one."""
    columns = {}
    for key, last in infos[-1].items():
        blank = np.ones_like(last) if key == "action_mask" else np.zeros_like(last)
        padded = len(infos) if key == "action_mask" else 1
        values = [info.get(key, blank if i < padded else None) for i, info in enumerate(infos)]
        if all(value is not None and value.shape == last.shape for value in values):
            columns[key] = np.array(values)
    return columns


def _store(group: Any, name: str, tree: Any) -> None:
    if isinstance(tree, tuple):
        tree = {f"_index_{i}": part for i, part in enumerate(tree)}
    if isinstance(tree, dict):
        inner = group.create_group(name)
        for key, part in tree.items():
            _store(inner, key, part)
    else:
        group.create_dataset(name, data=tree, compression="gzip" if tree.ndim > 2 else None)

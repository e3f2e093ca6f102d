"""`MinariDataLoader`: datasets in Minari's format, `RecordDataset`'s among them."""

import dataclasses
import functools
import json
import math
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Text

from rlcore._base import checks, files, trees
from rlcore._base.checks import MistakeError, UsageError, UsageTypeError
from rlcore._base.files import PathLike
from rlcore._persist.trust import UntrustedError, imports_in, is_builtin_class, require_trust
from rlcore.data import signature
from rlcore.data.dataset import Dataset
from rlcore.data.signature import space_tree
from rlcore.envs import AbstractEnv, as_env, masks
from rlcore.envs.adapters.foreign import find_mask
from rlcore.envs.adapters.suites import register_suite_of
from rlcore.envs.spaces import AnySpace
from rlcore.hooks.record_dataset import FORMAT_KEY, FORMAT_VERSION, minari_root
from rlcore.offline.loaders import table
from rlcore.offline.loaders.base import INCOMPLETE, BaseBMLoader, clipped, is_finite
from rlcore.offline.loaders.d4rl import require_stored

_SPACES = ("observation_space", "action_space")
_SPLIT = "Split the dataset with Minari, and load one part."
# What Minari and h5py raise for a damaged dataset.
_DAMAGE = *checks.MISREADINGS, OSError, AssertionError, ImportError, gymnasium.error.Error


def find_data(id_or_path: PathLike) -> Path | None:
    """The folder with a dataset's metadata.json, from its id or from any path that names it."""
    path = files.as_path("The dataset's id or path", id_or_path)
    places = [path / "data", path, minari_root() / path / "data"]
    if path.name in ("main_data.hdf5", "metadata.json"):
        places.append(path.parent)
    return next((place for place in places if (place / "metadata.json").is_file()), None)


class MinariDataLoader(BaseBMLoader):
    """Reads a Minari dataset that is on this machine. It downloads nothing.

    Masks are taken from `action_mask` in the infos or the observations. A row that breaks its
    mask is dropped and counted. If many do, the masks are only advice, and are left out. Text in a
    `Dict` observation, such as a mission, is left out if it never changes.

    Args:
        id_or_path: The dataset's folder, or its id under `MINARI_DATASETS_PATH`.
        trust: Make the dataset's env whatever code it names. Otherwise it must be an id in
            Gymnasium's registry, inside Gymnasium's or rlcore's own wrappers.
    """

    def __init__(self, id_or_path: PathLike, *, trust: bool = False) -> None:
        self.id_or_path, self.trust = id_or_path, trust

    @functools.cached_property
    def _folder(self) -> Path:
        if (folder := find_data(self.id_or_path)) is not None:
            return folder
        root, name = minari_root(), os.fspath(self.id_or_path)
        folders = (path.parents[1] for path in root.rglob("data/metadata.json"))
        known = [folder.relative_to(root).as_posix() for folder in folders]
        raise table.NoSuchFileError(
            f"There is no Minari dataset at {name}, nor of that id in {root}."
            f"{checks.suggestion(name, known)} To fetch a published one: minari download {name}"
        )

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        metadata = files.read_json(self._folder / "metadata.json")
        if not isinstance(metadata, dict) or "total_episodes" not in metadata:
            raise UsageError(f"{self._folder / 'metadata.json'} is not a Minari dataset's.")
        for key in (FORMAT_KEY, "total_episodes", "total_steps"):
            checks.count(f"In {self._folder / 'metadata.json'}, {key}", metadata.get(key, 0), 0)
        if metadata.get(FORMAT_KEY, 0) > FORMAT_VERSION:
            raise UsageError(f"A later rlcore recorded {self.id_or_path}. Upgrade rlcore.")
        return metadata

    @functools.cached_property
    def reference_scores(self) -> tuple[float, float] | None:  # type: ignore[override]
        """The dataset's own `ref_min_score` and `ref_max_score`, if it has them."""
        low, high = (self._metadata.get(f"ref_{end}_score") for end in ("min", "max"))
        if low is None or high is None:
            return None
        with checks.reading(f"The reference scores of {self.id_or_path}"):
            return float(low), float(high)

    def make_env(self) -> AbstractEnv:
        """Make the env that the dataset names."""
        spec = self._metadata.get("eval_env_spec") or self._metadata.get("env_spec")
        if self.env_name is not None or spec is None:
            return super().make_env()
        try:
            return as_env(gymnasium.make(self._trusted_spec(spec)))
        except UntrustedError:
            raise
        except (ImportError, *checks.MISREADINGS, gymnasium.error.Error) as error:
            needs = " ".join(self._metadata.get("requirements", [])) or "its package"
            raise UsageError(
                f"The env of {self.id_or_path} can't be made ({error}). Install {needs}, or set "
                "env_name."
            ) from None

    def _trusted_spec(self, text: str) -> EnvSpec:
        spec = _read_spec(text)
        if code := _foreign_code(spec):
            require_trust(
                f"the env of {self.id_or_path}",
                ", ".join(code),
                trust=self.trust,
                argument="MinariDataLoader(path, trust=True)",
            )
        return spec

    def _spaces(self) -> list[AnySpace]:
        """The spaces of states and actions. Where the dataset lacks one, its env has it."""
        read = checks.import_extra("minari.serialization", "offline").deserialize_space
        spaces = {key: read(self._metadata[key]) for key in _SPACES if key in self._metadata}
        if len(spaces) < len(_SPACES):
            with gymnasium.make(self._trusted_spec(self._metadata["env_spec"])) as env:
                spaces = {key: getattr(env, key) for key in _SPACES} | spaces
        return [spaces[key] for key in _SPACES]

    def load(self) -> Dataset:
        """Read every episode."""
        storages = checks.import_extra("minari.dataset._storages", "offline")
        count = int(self._metadata["total_episodes"])
        if not count:
            raise UsageError(f"The dataset {self.id_or_path} has no episodes.")
        try:
            self._require_honest_sizes()
            states, actions = self._spaces()
            # Not MinariStorage.read, which would make the env itself, whatever code that names.
            storage = storages.get_minari_storage(self._metadata["data_format"])(
                self._folder, states, actions, bool(self._metadata.get("jpeg_encoding", True))
            )
            parts = states.spaces if isinstance(states, Dict) else {}
            texts = {name: set[str]() for name, part in parts.items() if isinstance(part, Text)}
            if texts:
                states = Dict([item for item in parts.items() if item[0] not in texts])
            self._require_room(states)
            episodes = []
            for episode in storage.get_episodes(range(count)):
                for name, seen in texts.items():
                    seen.update(episode["observations"].pop(name))
                    if len(seen) > 1:
                        raise self._unsupported(f"the text {name!r}, which changes")
                episodes.append(_rows(episode, actions))
            sizes = [len(episode[2]) for episode in episodes]
            columns = [_joined(parts, sizes) for parts in zip(*episodes, strict=True)]
        except MistakeError:
            raise
        except _DAMAGE as error:
            raise UsageError(
                f"Minari can't read {self._folder} ({type(error).__name__}: {error}). If it is "
                "damaged, fetch or record it again."
            ) from None
        ids = np.repeat(np.arange(count), sizes)
        del episodes
        columns[1] = clipped(columns[1], actions, self.id_or_path)
        complete = is_finite(tuple(columns), len(ids))
        illegal = complete & _break_masks(actions, columns)
        if illegal.sum() > max(1, 0.01 * len(ids)):  # The masks only advise, as Taxi's do.
            columns[6:], illegal[:] = (None, None), False
        if not (keep := complete & ~illegal).all():
            columns[5][:-1] |= ~keep[1:] & ~columns[4][:-1]
            columns, ids = [trees.take(column, keep) for column in columns], ids[keep]
        return Dataset(
            *columns,
            state_space=states,
            action_space=actions,
            episode_ids=ids,
            dropped={INCOMPLETE: (~complete).sum(), "that break their mask": illegal.sum()},
        )

    def _require_honest_sizes(self) -> None:
        """Check what the headers claim, before Minari makes arrays of those sizes."""

        def check(space: dict[str, Any]) -> dict[str, Any]:
            if "shape" in space and space.get("type") == "Box":  # Minari lists every bound.
                require_stored(metadata, 16 * math.prod(map(int, space["shape"])))
            return space

        metadata, data = self._folder / "metadata.json", self._folder / "main_data.hdf5"
        for key in self._metadata.keys() & _SPACES:
            json.loads(self._metadata[key], object_hook=check)
        if data.is_file():
            h5py, sizes = checks.import_extra("h5py", "offline"), list[int]()
            with h5py.File(data, "r") as file:
                file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
            require_stored(data, sum(sizes))
            table.require_room([data], sum(sizes), _SPLIT)

    def _require_room(self, space: AnySpace) -> None:
        parts = list(trees.leaves(space_tree(space)))
        for part in parts:
            if part.shape is None:
                raise self._unsupported(str(part))
        row = sum(int(np.prod(part.shape)) * part.dtype.itemsize for part in parts)
        stored = [path for path in self._folder.rglob("*.*") if path.name != "metadata.json"]
        needed = 4 * row * self._metadata.get("total_steps", 0)
        table.require_room(stored, needed, _SPLIT)

    def _unsupported(self, what: str) -> UsageTypeError:
        return UsageTypeError(
            f"The observations of {self.id_or_path} hold {what}, and agents take only numbers. "
            "Read the episodes with Minari, encode them, and pass the arrays to Dataset."
        )


def _joined(parts: tuple[Any, ...], sizes: list[int]) -> Any:
    """The episodes' parts of one column. Only masks may be missing, and then all is legal."""
    if (some := next((part for part in parts if part is not None), None)) is None:
        return None
    pairs = zip(parts, sizes, strict=True)
    return trees.concatenate(
        [np.ones((n, *some.shape[1:]), some.dtype) if p is None else p for p, n in pairs]
    )


def _break_masks(space: AnySpace, columns: list[Any]) -> Any:
    """Which rows take an action that their mask forbids, or lead to a state that allows none."""
    taken, terminated, now, after = (np.asarray(columns[i]) for i in (1, 4, 6, 7))
    if now.shape[1:] != (sum(masks.part_sizes(space)),) or signature.outside(taken, space).any():
        return False  # There are no masks, or the dataset's own checks say what is wrong.
    legal = np.take_along_axis(now, masks.positions(space, taken), axis=1).all(axis=1)
    return ~legal | ~(masks.has_choice(space, after != 0) | terminated)


def _rows(episode: dict[str, Any], action_space: AnySpace) -> tuple[Any, ...]:
    """An episode's columns, in the order that `Dataset` takes them."""
    seen, now, after = episode["observations"], slice(None, -1), slice(1, None)
    terminated = np.asarray(episode["terminations"], bool).ravel()
    mask = find_mask(seen, episode.get("infos")) if masks.part_sizes(action_space) else None
    if mask is not None and len(mask) != len(terminated) + 1:
        mask = None
    return (
        trees.take(seen, now),
        episode["actions"],
        np.ravel(episode["rewards"]),
        trees.take(seen, after),
        terminated,
        np.asarray(episode["truncations"], bool).ravel(),
        trees.take(mask, now),
        trees.take(mask, after),
    )


def _read_spec(text: str) -> EnvSpec:
    """Parse a spec, also one that Gymnasium 0.29 wrote, as many published datasets have."""
    spec, known = json.loads(text), {field.name for field in dataclasses.fields(EnvSpec)}
    spec = {key: value for key, value in spec.items() if key in known}
    wrappers = []
    for wrapper in spec.get("additional_wrappers") or ():
        module, _, name = wrapper["entry_point"].partition(":")
        if module.startswith("gymnasium.") and hasattr(gymnasium.wrappers, name):
            wrapper["entry_point"] = f"gymnasium.wrappers:{name}"
            if "deque_size" in (wrapper["kwargs"] or ()):
                wrapper["kwargs"]["buffer_length"] = wrapper["kwargs"].pop("deque_size")
        wrappers.append(wrapper)
    return EnvSpec.from_json(json.dumps(spec | {"additional_wrappers": wrappers}))


def _foreign_code(spec: EnvSpec) -> list[str]:
    """List what making the env would run, apart from a registered env and built-in wrappers."""
    register_suite_of(spec.id)
    registered = gymnasium.registry.get(spec.id)
    is_registered = registered is not None and registered.entry_point == spec.entry_point
    code = [] if is_registered else [str(spec.entry_point)]
    code += imports_in(spec.kwargs)
    for wrapper in spec.additional_wrappers:
        if not is_builtin_class(wrapper.entry_point):
            code.append(wrapper.entry_point)
        code += imports_in(wrapper.kwargs)
    return code

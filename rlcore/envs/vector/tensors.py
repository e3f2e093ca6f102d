"""`TensorEnv`: a simulator that holds all its lanes in torch tensors on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlcore._base import seeds, trees
from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import stored
from rlcore._persist.values import SCALARS, is_tensor
from rlcore.envs.base import Player
from rlcore.envs.vector.arrays import ArrayBackend, ArrayEnv
from rlcore.envs.vector.batch import Columns, LaneBatch, Outcome
from rlcore.envs.vector.devices import to_tensor, torch_device
from rlcore.envs.vector.infos import Infos

if TYPE_CHECKING:
    import torch

_Unpacked = tuple[dict[Player, Any], Any]
Path = tuple[object, ...]


@stored("generator")
class TensorEnv(ArrayEnv):
    """An `ArrayEnv` whose `act(action)` and `reset(lanes)` get tensors on its `device`.

    Its queries return tensors, which stay on the device. Hooks get NumPy copies when they ask.

    Attributes:
        device: Where its tensors live.
        generator: The `torch.Generator` to draw all randomness from, so that one seed fixes a run.
        capturable: Set it in the class if `act`, `reset` and the queries read no tensor's values
            in Python. They are then recorded and replayed, on a GPU as CUDA graphs. A tensor that
            they assign to an attribute is copied into the one that was there.
    """

    capturable = False
    _unwatched = ("_lane_batch", "_last_actions", "_touched", *ArrayEnv._CACHES)
    _unsaved: ClassVar[tuple[str, ...]] = ("device",)

    def __init__(self, n: int, device: str | torch.device = "cpu") -> None:
        import torch

        super().__init__(n)
        self.device = torch_device(device)
        self.generator = torch.Generator(self.device).manual_seed(seeds.fresh())

    def _new_backend(self) -> ArrayBackend:
        if "generator" not in vars(self):
            name = type(self).__name__
            raise UsageTypeError(f"{name}.__init__ must call super().__init__(n, device) first.")
        return TensorBackend(self)


class TensorBackend(ArrayBackend):
    """Steps a `TensorEnv`."""

    def __init__(self, env: TensorEnv) -> None:
        from rlcore._programs import Program

        super().__init__(env)
        self.device = env.device
        for name in ("reward", "terminated", "truncated", "playing"):
            setattr(self.blank, name, to_tensor(getattr(self.blank, name), self.device))
        self._program, self._in_place = Program(), InPlace()

    def seed(self, seed: int) -> None:
        self.env.generator.manual_seed(seeds.derive(seed, seeds.Stream.LANE))

    def reset(self, batch: LaneBatch | None, lanes: np.ndarray) -> LaneBatch:
        marks = to_tensor(lanes, self.device)
        if batch is None or not self.env.capturable:
            return super().reset(batch, marks)
        each = batch.columns.items()
        outcomes = {player: (own.reward, own.terminated, own.truncated) for player, own in each}
        return self._packed(*self._program(self._recordable_reset, outcomes, marks))

    def step(self, batch: LaneBatch, actions: Any) -> LaneBatch:
        if self._paused or not self.env.capturable:
            return super().step(batch, actions)
        return self._packed(*self._program(self._recordable_step, actions))

    def _recordable_reset(self, outcomes: dict[Player, Outcome], lanes: Any) -> _Unpacked:
        columns = {p: Columns(None, *own, lanes, None, ()) for p, own in outcomes.items()}
        with self._in_place.keeping(vars(self.env)):
            return _unpacked(super().reset(LaneBatch(columns), lanes))

    def _recordable_step(self, actions: object) -> _Unpacked:
        before = LaneBatch(dict.fromkeys(self.spaces.states, self.blank))
        with self._in_place.keeping(vars(self.env)):
            return _unpacked(super().step(before, actions))

    def _packed(self, parts: dict[Player, Any], global_states: object) -> LaneBatch:
        columns = {
            player: Columns(*own, Infos(info, self.n) if type(info) is dict else info)  # type: ignore[call-arg]
            for player, (*own, info) in parts.items()
        }
        return LaneBatch(columns, global_states, has_tensors=True)


def _unpacked(batch: LaneBatch) -> _Unpacked:
    """A batch in dicts and tuples, which a program rebuilds most quickly."""
    parts = {}
    for player, columns in batch.columns.items():
        *own, info = vars(columns).values()
        parts[player] = *own, info.info if isinstance(info, Infos) else info
    return parts, batch.global_states


class InPlace:
    """Keeps a simulator's tensors at fixed addresses, as a recording needs.

    An assignment of a new tensor becomes a copy into the old one. It writes only into tensors that
    it has made itself, since any other may be held elsewhere. So the first assignment to an
    attribute installs such a tensor.
    """

    def __init__(self) -> None:
        self._own: dict[Path, Any] = {}

    @contextlib.contextmanager
    def keeping(self, attributes: dict[str, Any]) -> Iterator[None]:
        """After the block, put the old objects back in `attributes`, with the new values."""
        before = list(_entries(attributes, ()))
        yield
        assigned = [
            (path, table, old, new)
            for path, table, old in before
            if (new := table.get(path[-1])) is not old and _are_alike(old, new)
        ]
        moved = {
            (*path, index): (old_leaf, new_leaf)
            for path, _, old, new in assigned
            for index, (old_leaf, new_leaf) in enumerate(_pairs(old, new))
            if is_tensor(new_leaf) and new_leaf is not old_leaf
        }
        if not moved or _has_aliases(attributes, [new for _, new in moved.values()]):
            return
        if any(self._own.get(key) is not old for key, (old, _) in moved.items()):
            self._own |= {key: new.clone() for key, (_, new) in moved.items()}
            own = {id(new): self._own[key] for key, (_, new) in moved.items()}
            for path, table, _, new in assigned:
                table[path[-1]] = trees.tree_map(lambda leaf: own.get(id(leaf), leaf), new)
            return
        # After `self.last, self.x = self.x, new`, one target is another's source.
        targets = {_memory_of(old) for old, _ in moved.values()}
        sources = [new.clone() if _memory_of(new) in targets else new for _, new in moved.values()]
        for (old, _), source in zip(moved.values(), sources, strict=True):
            old.copy_(source)
        for path, table, old, _ in assigned:
            table[path[-1]] = old


def _entries(table: dict[Any, Any], path: Path) -> Iterator[tuple[Path, dict[Any, Any], Any]]:
    """Each entry that may hold tensors, also within dicts, with the dict that it is in."""
    for key, value in table.items():
        if type(value) in (dict, tuple) or is_tensor(value):
            yield (*path, key), table, value
        if type(value) is dict:
            yield from _entries(value, (*path, key))


def _pairs(old: object, new: object) -> Iterator[tuple[Any, Any]]:
    return zip(trees.leaves(old), trees.leaves(new), strict=True)


def _are_alike(old: Any, new: Any) -> bool:
    """Whether two values differ only in the numbers within their tensors."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is dict:
        return list(old) == list(new) and all(map(_are_alike, old.values(), new.values()))
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_are_alike, old, new))
    if is_tensor(old):
        is_same_kind = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return is_same_kind and not new.requires_grad
    return type(old) in SCALARS and bool(old == new)


def _has_aliases(attributes: dict[str, Any], new: list[Any]) -> bool:
    """Whether a new tensor is held twice, or with its base or a view. Copies would differ."""
    held = [*filter(is_tensor, trees.leaves(attributes))]
    ids, bases = [*map(id, held)], {id(tensor._base) for tensor in held}
    return any(ids.count(id(x)) > 1 or id(x) in bases or id(x._base) in ids for x in new)


def _memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())

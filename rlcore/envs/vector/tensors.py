"""`TensorEnv`: a simulator that holds all its lanes in torch tensors on one device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlcore._base import seeds
from rlcore._base.checks import UsageTypeError
from rlcore._persist.names import stored
from rlcore.envs.base import Player
from rlcore.envs.vector.arrays import ArrayBackend, ArrayEnv
from rlcore.envs.vector.batch import Columns, LaneBatch, Outcome
from rlcore.envs.vector.devices import to_tensor, torch_device
from rlcore.envs.vector.in_place import InPlace
from rlcore.envs.vector.infos import Infos

if TYPE_CHECKING:
    import torch

_Unpacked = tuple[dict[Player, Any], Any]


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

    device: torch.device

    def __init__(self, env: TensorEnv) -> None:
        from rlcore._programs import Program

        super().__init__(env)
        self.device = env.device
        self.blank = self.blank.on(self.device)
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

"""What a model folder remembers of each phase, so that a restart repeats none."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlcore._base import files, trees
from rlcore._base.checks import UsageError
from rlcore._persist import archive, state
from rlcore._persist.migrations import documents
from rlcore._persist.names import tag_of
from rlcore.data.dataset import Dataset
from rlcore.offline.base import BaseAgent
from rlcore.offline.learned_env import LeaEnv

_IN_THE_MODEL = ("policy", "trajectory", "dynamics")


def checksum(arrays: Iterable[np.ndarray | None], text: str = "") -> str:
    """Tells some arrays, and a text that goes with them, from others."""
    crc = zlib.crc32(text.encode())
    for array in arrays:
        if array is not None:
            crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return f"{crc:08x}"


def data_checksum(data: Dataset) -> str:
    """Tells one dataset from another."""
    is_listed = data.actions.dtype == object
    actions = data.spaces.encode(data.actions) if is_listed else data.actions
    columns = data.observations, actions, data.rewards, data.next_observations
    arrays = trees.leaves((*columns, data.terminated, data.truncated, data.masks))
    text = documents.checksummed_text(data.spaces.to_json())
    if (framing := data.framing) is not None:
        text += repr((framing.history, framing.max_change, framing.exogenous))
    return checksum(arrays, text)


def held_by(part: state.HasState) -> dict[str, Any]:
    """The state of an agent, a learned env or a hook, less what a model's own file holds."""
    is_model = isinstance(part, BaseAgent | LeaEnv)
    return {k: v for k, v in part.state_dict().items() if not (is_model and k in _IN_THE_MODEL)}


def _names(parts: Sequence[object]) -> list[str]:
    return [tag_of(type(part)) for part in parts]


class PhaseRecord:
    """One phase's files: its model, its log, its checkpoints, and a note of what it was made from.

    Args:
        file: The model's path.
        origin: All that fixes the phase's result, except the number of updates.
        usual: The settings that are at their defaults. A note that lacks one had its default.
    """

    def __init__(self, file: Path, origin: dict[str, Any], usual: Iterable[str]) -> None:
        self.file, self.origin = file, json.loads(json.dumps(origin, default=str))
        self.log = file.parent / "logs" / f"{file.stem}.csv"
        self.checkpoints = file.parent / "checkpoints" / file.stem
        self._path = file.with_suffix(".json")
        self._held = file.with_suffix(".state.safetensors")
        self._note: dict[str, Any] = {}
        if self._path.exists():
            self._note = files.read_json(self._path)
            if not isinstance(self._note, dict) or self._note.get("format") != "rlcore.phase":
                raise UsageError(f"{self._path} is not rlcore's. Choose another train.model_dir.")
            self._note = documents.upgraded(self._path, self._note)
            steps, made_from = self._note.get("steps"), self._note.get("origin")
            if not (isinstance(steps, int) and isinstance(made_from, dict)):
                raise UsageError(f"{self._path} is damaged. To train anew, delete it and {file}.")
        assumed = [*usual, *documents.NOT_IN_EVERY_PHASE_NOTE]
        saved = {key: self.origin[key] for key in assumed if key in self.origin}
        saved |= self._note.get("origin", {})
        self._changed = [k for k in saved | self.origin if saved.get(k) != self.origin.get(k)]

    def steps_done(self) -> int:
        """The updates behind the saved model; 0 if there is none. Another job's is refused."""
        if not self.file.exists():
            return 0
        if self._changed:
            why = f": they differ in {', '.join(self._changed[:4])}" * bool(self._note)
            raise UsageError(
                f"{self.file} is from another job than this{why}. To keep it, choose another "
                "train.model_dir; to train anew, delete that file."
            )
        return int(self._note["steps"])

    def begin(self, hooks: list[str]) -> None:
        """Clear away what an unlike or discarded attempt left, and keep what can be resumed."""
        files.require_writable(self.file)
        was_deleted = self._note.get("steps") and not self.file.exists()
        if was_deleted or self._changed or self._note.get("hooks") != hooks:
            for stale in [*self.checkpoints.glob("run-*.safetensors"), self.log]:
                stale.unlink(missing_ok=True)
        self._write(hooks=hooks, steps=self._note.get("steps", 0) * self.file.exists())

    def keep(self, parts: Sequence[state.HasState], before: Sequence[Mapping[str, Any]]) -> None:
        """Save what the phase changed in `parts`, and no model file holds."""
        changes = [
            {k: v for k, v in held_by(part).items() if k not in old or not state.equal(old[k], v)}
            for part, old in zip(parts, before, strict=False)
        ]
        if any(changes):
            archive.write(self._held, "phase", {"parts": _names(parts)}, {"changes": changes})
        else:
            self._held.unlink(missing_ok=True)

    def give_back(self, parts: Sequence[state.HasState]) -> None:
        """Bring `parts` to where the finished phase left them. Other hooks stay as they are."""
        if self._held.exists():
            saved = archive.read(self._held, "phase")
            kept = zip(saved.header["parts"], saved.state["changes"], strict=True)
            for part, own, (name, changed) in zip(parts, _names(parts), kept, strict=False):
                if changed and name == own:
                    state.load(part, {**part.state_dict(), **changed}, saved.version)

    def finish(self, steps: int) -> None:
        """Note that the model has been saved."""
        self._write(steps=steps)

    def _write(self, **changes: object) -> None:
        self._note |= documents.stamp("rlcore.phase") | {"origin": self.origin}
        self._note |= changes
        files.write_json(self._path, self._note)

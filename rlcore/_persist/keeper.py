"""`Keeper`: capturing a run's parts again and again, and restoring them in another script."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rlcore._persist import nodes
from rlcore._persist.baseline import Baseline
from rlcore._persist.capturing import Capture
from rlcore._persist.nodes import State
from rlcore._persist.resuming import TrackedRestorer
from rlcore._persist.tracking import TrackedCapture


class PartsKeeper:
    """Remembers how the script left some parts, by capturing them once when it is made.

    Args:
        roots: The parts by name.
        outside: Objects that the parts may refer to, and that are not state.

    Attributes:
        first: The first capture. It borrows the live arrays, so read it at once.
    """

    def __init__(self, roots: Mapping[str, object], outside: Iterable[object] = ()) -> None:
        self._names = list(roots)
        self._roots = {f"outside {i}": value for i, value in enumerate(outside)} | dict(roots)
        self._baseline = Baseline()
        self.first = TrackedCapture(self._baseline).document(self._roots, self._names)
        self._baseline.is_taken = True

    def notice_progress(self) -> None:
        """Look at the envs between two steps, to tell their progress from their settings."""
        self._baseline.notice_progress()

    def first_fingerprint(self, name: str) -> int:
        """A checksum of how the script built one root, with the variables that its code uses."""
        own = [each.fingerprint for each in self._baseline.variables if each.path[0] == name]
        return nodes.fingerprint([self.first["roots"].get(name), own])

    def capture(self, only: Collection[str] | None = None) -> State:
        """The state now. It borrows the live arrays, so write it out at once.

        Args:
            only: Take these roots alone, as a full copy that can undo later changes to them.
        """
        capture = TrackedCapture(self._baseline, keeps_all=only is not None)
        document: State = capture.finish(capture.document(self._roots, only or self._names))
        return document

    def restorer(
        self, document: State, others: Mapping[str, object] | None = None
    ) -> TrackedRestorer:
        """What restores a capture: call its `root` for each root, and then its `finish`."""
        return TrackedRestorer(document, self._baseline, self._roots | dict(others or {}))


class Keeper:
    """Captures and restores one part in a worker process, on behalf of a `Remote`."""

    def __init__(self, part: object) -> None:
        self.part = part
        self._kept: PartsKeeper | None = None

    def answer(self, request: Any) -> Any:
        """Do what the `Remote` asks."""
        match request:
            case ("first",):
                self._kept = PartsKeeper({"part": self.part})
                first, self._kept.first = self._kept.first, {}
                return first
            case ("checkpoint",):
                self._kept = self._kept or PartsKeeper({"part": self.part})
                return self._kept.capture()
            case ("load", document):
                baseline = self._kept._baseline if self._kept else Baseline()
                restorer = TrackedRestorer(document, baseline, {"part": self.part})
                restorer.root("part")
                restorer.finish()
                return restorer.overruled
        return nodes.document({"part": Capture().tree_of(self.part)}, has_paths=False)

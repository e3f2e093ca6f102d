"""`Keeper`: capturing a run's parts again and again, and restoring them in another script."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rlcore._persist import nodes
from rlcore._persist.baseline import Baseline
from rlcore._persist.capturing import capture
from rlcore._persist.nodes import State
from rlcore._persist.restoring import Restorer
from rlcore._persist.tracking import TrackedCapture


class Keeper:
    """Captures and restores some parts, and remembers how the script left them.

    Args:
        roots: The parts by name. In a worker process there is one, named "part".
        outside: Objects that the parts may refer to, and that are not state.
    """

    def __init__(self, roots: Mapping[str, object], outside: Iterable[object] = ()) -> None:
        self._names = list(roots)
        self._roots = {f"outside {i}": value for i, value in enumerate(outside)} | dict(roots)
        self.baseline = Baseline()

    def take_baseline(self) -> State:
        """Note how the parts are now, and return that capture. It shares the live arrays."""
        self.baseline = Baseline()
        first = TrackedCapture(self.baseline).document(self._roots, self._names)
        self.baseline.is_taken = True
        return first

    def capture(self, only: Collection[str] | None = None) -> State:
        """The state now. It shares the live arrays, so write it out at once.

        Args:
            only: Take these roots alone, as a full copy that can undo later changes to them.
        """
        if not self.baseline.is_taken:  # A worker was started in place of one that died.
            self.take_baseline()
        tracked = TrackedCapture(self.baseline, keeps_all=only is not None)
        document: State = tracked.finish(tracked.document(self._roots, only or self._names))
        return document

    def restorer(self, document: State, others: Mapping[str, object] | None = None) -> Restorer:
        """What restores a capture: call its `root` for each root, and then its `finish`."""
        return Restorer(document, self._roots | dict(others or {}), self.baseline)

    def answer(self, request: Any) -> Any:
        """In a worker process, do what a `Remote` asks."""
        match request:
            case ("first",):
                return self.take_baseline()
            case ("checkpoint",):
                return self.capture()
            case ("load", document):
                restorer = self.restorer(document)
                restorer.root("part")
                restorer.finish()
                return restorer.overruled
        return nodes.document({"part": capture(self._roots["part"])}, has_paths=False)

"""`Verdict`: what `assess` returns."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping

from rich.cells import cell_len

from rlcore._base import files
from rlcore._base.checks import suggestion
from rlcore._base.files import PathLike
from rlcore.offline.evaluators import Estimate
from rlcore.offline.verdicts import wording
from rlcore.offline.verdicts.findings import Findings

_WIDTH = 100
_BULLET = textwrap.TextWrapper(_WIDTH, initial_indent="  - ", subsequent_indent="    ")


class Verdict(Mapping[str, Estimate]):
    """Each policy's `Estimate` by name. Print it for the advice, the table and the reasons.

    Attributes:
        best: Of the trusted policies whose whole interval lies above the log's value, the name of
            the one with the highest `low`; None if there is none.
        behaviour_value: What the logged behaviour earned.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.best = wording.best_of(findings)
        self.gamma, self.behaviour_value = findings.gamma, findings.log.estimate.value

    def __getitem__(self, name: str) -> Estimate:
        if name not in (found := self._findings.policies):
            raise KeyError(f"No policy was named {name!r}.{suggestion(str(name), found)}")
        return found[name].estimate

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings.policies)

    def __len__(self) -> int:
        return len(self._findings.policies)

    def write_html(self, path: PathLike) -> None:
        """Write one page, which loads nothing else: the values, the rollouts and the checks."""
        from rlcore.offline.verdicts.page import page  # It needs matplotlib, which is slow to load.

        files.require_writable(target := files.as_path("The page's path", path))
        text = page(self._findings)
        with files.replacing(target) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        found = self._findings
        table = wording.table(found)
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        lines = [textwrap.fill(" ".join(wording.headline(found)), _WIDTH), ""]
        for row in table:
            pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            middle = (pad + cell for pad, cell in zip(pads[1:-1], row[1:-1], strict=True))
            lines.append("  ".join([row[0] + pads[0], *middle, row[-1]]).rstrip())
        lines += ["", *(textwrap.fill(note, _WIDTH) for note in found.notes)]
        for name, reasons in wording.failed_checks(found):
            lines += ["", f"{name}:", *map(_BULLET.fill, reasons)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Verdict(best={self.best!r}, policies={list(self)})"

"""The style and fonts that all matplotlib figures share, and how they are written."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from rlcore._base.checks import UsageError
from rlcore._base.escaping import printable_lines
from rlcore._base.files import replacing

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A dollar sign in a user's name is not the start of a formula.
    "svg.hashsalt": "rlcore",
}
# What Linux, Windows and macOS have for the scripts that matplotlib's own font lacks.
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Noto Sans SC", "Noto Sans JP", "Noto Sans KR"),
    *("WenQuanYi Zen Hei", "Droid Sans Fallback", "Noto Sans Thai", "Noto Sans Devanagari"),
    *("Noto Sans Bengali", "Noto Sans Tamil", "Noto Sans Arabic"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Leelawadee UI", "Nirmala UI"),
    *("Arial Unicode MS", "Hiragino Sans", "Apple SD Gothic Neo"),
)


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw in the shared style, within a `with` block or a decorated function."""
    with matplotlib.rc_context(_STYLE):
        yield


def add_fallback_fonts(figure: Figure) -> None:
    """List the installed fallback fonts after each text's own, for matplotlib to try in turn."""
    installed = set(font_manager.get_font_names())
    fallbacks = [name for name in _FALLBACK_FONTS if name in installed]
    for text in figure.findobj(Text):
        text.set_fontfamily([*text.get_fontfamily(), *fallbacks])


def format_of(path: Path) -> str:
    """Return the format that a picture's name ends in."""
    if (kind := path.suffix.lower().lstrip(".")) not in ("png", "svg", "pdf"):
        raise UsageError(f"The picture's name must end in .png, .svg or .pdf, got {path}.")
    return kind


def print_advice(advice: str) -> None:
    """Show advice as the command line does."""
    print(f"rlcore: {advice}", file=sys.stderr)


def save(figure: Figure, path: Path) -> None:
    """Write a figure whole or not at all."""
    kind = format_of(path)
    with replacing(path) as scratch:
        render(figure, scratch, kind, print_advice)


def render(
    figure: Figure, target: Path | IO[bytes], kind: str, advise: Callable[[str], object]
) -> None:
    """Write a figure, the same each time. `advise` is told once if a font is missing."""
    for text in figure.findobj(Text):
        text.set_text(printable_lines(text.get_text()))
    add_fallback_fonts(figure)
    with styled(), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(target, format=kind, metadata={"Date": None} if kind == "svg" else {})
    if any(str(warning.message).startswith("Glyph") for warning in caught):
        advise(
            "No installed font has some of the characters, so the picture shows boxes. Install a "
            "Noto font for that script (for Chinese, Japanese and Korean, apt install "
            f"fonts-noto-cjk), delete matplotlib's list of fonts in {matplotlib.get_cachedir()}, "
            "and draw it again."
        )

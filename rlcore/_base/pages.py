"""HTML pages that load nothing else and run no script, made from the template `page.html`."""

import base64
import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence
from importlib import resources

import jinja2
from matplotlib.figure import Figure

from rlcore._base import figures
from rlcore._base.escaping import printable


@dataclasses.dataclass(frozen=True)
class Section:
    """A part of a page. The template shows only the fields that are given.

    Attributes:
        subtitle: A smaller heading, which `badge` follows in its colour.
        is_folded: Whether only the title shows until it is clicked.
        alt: What the figure shows, for those who can't see it.
        header: The table's first row.
        numeric: The indices of the table's columns that hold numbers.
    """

    title: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    is_folded: bool = False
    subtitle: str = ""
    badge: str = ""
    introduction: str = ""
    figure: Figure | None = None
    alt: str = ""
    numeric: Sequence[int] = ()
    bullets: Sequence[str] = ()
    notes: Sequence[str] = ()


def render(
    kind: str,
    title: str,
    summary: str,
    sections: Sequence[Section],
    *,
    advise: Callable[[str], object],
    accent: str | None = None,
    colours: Mapping[str, str] = {},
) -> str:
    """Return a page, with all text in it escaped.

    Args:
        kind: What the page is, for the browser's tab.
        advise: Is told if a figure needs a font that is missing.
        accent: The colour of the bar beside the title.
        colours: The colour of each word that may stand as a badge or in a table's last column.
    """

    def as_svg(figure: Figure) -> str:
        figures.render(figure, drawing := io.BytesIO(), "svg", advise)
        return base64.b64encode(drawing.getvalue()).decode()

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"as_svg": as_svg}
    environment.finalize = printable
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    heading = {"kind": kind, "title": title, "summary": summary, "accent": accent}
    return environment.from_string(template).render(heading, sections=sections, colours=colours)

"""Escaping users' text, so that terminals, pictures and spreadsheets show it as it is."""

import re

_LIKE_A_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def printable(text: object) -> str:
    """Spell out the control characters in a line of text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def printable_lines(text: str) -> str:
    """Spell out all control characters but the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def escaped_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _LIKE_A_FORMULA.match(text) else text


def unescaped_cell(cell: str) -> str:
    """Undo `escaped_cell`."""
    return cell[1:] if cell.startswith("'") and _LIKE_A_FORMULA.match(cell) else cell

"""Names of files and classes, as they may be shown on a terminal or in one field of a line."""

import unicodedata
from collections.abc import Sequence

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)  # the last two also end a line
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _CONTROLS}
_CELL_ESCAPES = {code: escape for code, escape in _ESCAPES.items() if chr(code) not in "\t\n"}
_SIGNS = ("=", "+", "-", "@")


def visible(text: object) -> str:
    """With each control character written as in Python, so that it cannot end a field or steer the terminal."""
    return str(text).translate(_ESCAPES)


def visible_lines(message: object) -> str:
    """The same for a message that may end in an indented list."""
    return "\n  ".join(map(visible, str(message).split("\n  ")))


def cell(text: str) -> str:
    """For a CSV field, which may hold tabs and newlines. A leading apostrophe keeps it from being read as a formula."""
    formula = text.startswith(("\t", "\r", "\n")) or unicodedata.normalize("NFKC", text).lstrip().startswith(_SIGNS)
    return "'" * formula + text.translate(_CELL_ESCAPES)


def some_of(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def counted(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"

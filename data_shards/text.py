"""Names of files and classes, as they may be shown on a terminal or in one field of a line."""

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)  # the last two also end a line
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _CONTROLS}


def visible(text: object) -> str:
    """With each control character written as in Python, so that it cannot end a field or steer the terminal."""
    return str(text).translate(_ESCAPES)


def visible_lines(message: object) -> str:
    """The same for a message that has lines of its own."""
    return "\n".join(map(visible, str(message).split("\n")))

"""Text on its way in from the user, and on its way out to a terminal."""

import re
import sys

# These would let a server move the cursor, retitle the window or write to the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def encoding_fault(text: str, encoding: str) -> str | None:
    """Says what is wrong with text decoded with `surrogateescape`, as arguments are."""
    # The control characters count too, since a UTF-16 or binary file can decode without an error.
    if bad := re.search(r"[\udc80-\udcff\0\x03-\x06]", text):
        byte, line = ord(bad[0]) & 0xFF, text.count("\n", 0, bad.start()) + 1
        return f"is not {encoding} text: line {line} has the byte {byte:#04x}"
    return None


def printable(text: str, *, err: bool = False) -> str:
    """Spells out control characters, even for a pipe, which may also end at a terminal."""
    if (sys.stderr if err else sys.stdout).isatty():
        text = text.replace("\r", "")  # A terminal would overwrite the line. Files keep CRLF.
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)

"""Text on its way in from the user, and on its way out to a terminal."""

import re
import sys

# These would let a server move the cursor, retitle the window or write to the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def encoding_fault(text: str, encoding: str) -> str | None:
    """Says what is wrong with text decoded with `surrogateescape`, as arguments are."""
    if text.startswith(("\udcff\udcfe", "\udcfe\udcff")) or re.search(r"[\0\x03-\x06]", text):
        # Without its byte-order mark, UTF-16 is often valid UTF-8 that is full of NULs, or of the
        # high bytes of Greek, Cyrillic, Hebrew or Arabic letters.
        return f"is not {encoding} text: it looks like UTF-16, or a binary file"
    if bad := re.search(r"[\udc80-\udcff]", text):
        byte, line = ord(bad[0]) - 0xDC00, text.count("\n", 0, bad.start()) + 1
        return f"is not {encoding} text: line {line} has the byte {byte:#x}, as Latin-1 might"
    return None


def printable(text: str, *, err: bool = False) -> str:
    """Spells out control characters, even for a pipe, which may also end at a terminal."""
    if (sys.stderr if err else sys.stdout).isatty():
        text = text.replace("\r", "")  # A terminal would overwrite the line. Files keep CRLF.
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)

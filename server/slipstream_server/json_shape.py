"""The depth and size of a JSON text, without building it.

A parser holds the GIL from start to end, and makes an object of each value. So a few megabytes of
brackets would stall every stream, and take hundreds of megabytes.
"""

from typing import NamedTuple

import numpy as np

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_STEP_OF = np.zeros(256, np.int8)  # [bytes] what each adds to the depth
_STEP_OF[list(b"[{")], _STEP_OF[list(b"]}")] = 1, -1
_AT_ONCE = 2**18
MEMBER_COST = 4  # In values. Its key is one more object to make, and must be hashed.


class Shape(NamedTuple):
    depth: int
    # Inside the outermost. An empty list or object counts as holding one, and an object's member
    # as MEMBER_COST.
    values: int


def shape_of(text: bytes) -> Shape:
    """For a text that is not JSON, it is right as far as a parser would get."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)  # [marks]
    depth = deepest = values = 0
    in_string = False
    for start in range(0, len(marks), _AT_ONCE):
        part = marks[start : start + _AT_ONCE]
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        in_string, outside = bool(quoted[-1]), part[~quoted]
        steps = _STEP_OF[outside]
        deepest = max(deepest, depth + int(np.cumsum(steps, dtype=np.int32).max(initial=0)))
        depth += int(steps.sum(dtype=np.int32))
        values += int(np.count_nonzero((steps > 0) | (outside == ord(","))))
        values += (MEMBER_COST - 1) * int(np.count_nonzero(outside == ord(":")))
    return Shape(deepest, values)

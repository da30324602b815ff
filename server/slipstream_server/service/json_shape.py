"""The depth and size of a JSON text, without building it.

A parser holds the GIL from start to end, and makes an object of each value. So a few megabytes of
brackets would stall every stream, and take hundreds of megabytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slipstream_server.config.caps import Caps

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_STEP_OF = np.zeros(256, np.int8)  # [bytes] what each adds to the depth
_STEP_OF[list(b"[{")], _STEP_OF[list(b"]}")] = 1, -1
_AT_ONCE = 2**18
# Extra costs, counted in values, since a key is hashed and an object may become a pydantic model.
KEY_COST, OBJECT_COST = 3, 32
_COST_OF = np.zeros(256, np.int8)  # [bytes]
_COST_OF[list(b",[:{")] = 1, 1, KEY_COST, 1 + OBJECT_COST
_VALUE_BYTES = 64


class JsonShape(NamedTuple):
    depth: int
    values: int  # Inside the outermost, with the costs above. An empty container holds one.


def shape_of(text: bytes) -> JsonShape:
    """For a text that is not JSON, the result covers as much as a parser would read."""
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
        values += int(_COST_OF[outside].sum(dtype=np.int32))
    return JsonShape(deepest, values)


def check_shapes(texts: Sequence[bytes], caps: Caps, param: str | None = None) -> None:
    """The texts' values count together. A text that is too small to exceed a limit is not read."""
    may_be_many = sum(len(x) + OBJECT_COST * x.count(b"{") for x in texts) > caps.max_json_values
    values = 0
    for text in texts:
        if may_be_many or text.count(b"[") + text.count(b"{") > caps.max_json_depth:
            shape = shape_of(text)
            values += shape.values
            caps.check("max_json_depth", shape.depth, "levels of JSON", param)
            caps.check("max_json_values", values, "JSON values", param)


def parsed_bytes(text: bytes, caps: Caps) -> int:
    """A quick estimate of the memory that a text within the limits takes once it is parsed."""
    containers = text.count(b"[") + OBJECT_COST * text.count(b"{")
    return len(text) + _VALUE_BYTES * min(containers, caps.max_json_values)

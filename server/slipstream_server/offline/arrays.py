"""Turns a caller's arrays into plain values. It knows JAX's by their methods, with no import."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_PLAIN = frozenset((int, float, bool, str, type(None)))


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def start_transfers(value: Any) -> None:
    """Starts to copy every device array in it to the host, so that their waits overlap."""
    if hasattr(value, "copy_to_host_async"):
        value.copy_to_host_async()
    elif isinstance(value, Mapping):
        start_transfers(list(value.values()))
    elif isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        for each in value:
            start_transfers(each)


def to_plain(value: Any) -> Any:
    """Converts tuples and arrays to lists and numbers.

    An array is fetched whole, since each step of iterating over a JAX array runs a program.
    """
    if is_array(value):
        array = np.asarray(value)
        if array.dtype != object or not array.ndim:
            return array.tolist()
        value = array.tolist()
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(value if _PLAIN.issuperset(map(type, value)) else map(to_plain, value))
    return value

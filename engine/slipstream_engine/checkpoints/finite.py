"""Refuses weights that would make every logit NaN."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.options import Dtype


def check_finite(array: NDArray[Any], served_as: Dtype) -> None:
    """Raises ValueError. Unless float32 was asked for, some device would round to bfloat16."""
    peak = _peak(array)
    if not np.isfinite(peak):
        raise ValueError("holds NaN or infinity")
    with np.errstate(over="ignore"):
        if served_as != "float32" and not np.isfinite(peak.astype(ml_dtypes.bfloat16)):
            raise ValueError(f"holds {peak:g}, which is infinity in bfloat16")


def _peak(array: NDArray[Any]) -> Any:
    """The largest magnitude in float32, or NaN.

    Without its sign, a float's bits order it as they would an integer, with NaN above infinity.
    NumPy finds the largest of integers many times as fast as of 16-bit floats, and with no copy.
    """
    signed, unsigned = (np.dtype(f"{kind}{array.itemsize}") for kind in "iu")
    negative = int(array.view(unsigned).max()) & np.iinfo(signed).max
    bits = max(int(array.view(signed).max()), negative)
    return np.array(bits, signed).view(array.dtype).astype(np.float32)[()]

"""Random weights, for benchmarking a model without its checkpoint."""

import zlib
from collections.abc import Iterator

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slipstream_engine.checkpoints.tensors import NamedArray
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.platform.progress import with_progress


def read_dummy(config: ModelConfig) -> Iterator[NamedArray]:
    """The weights are deterministic, and small enough to keep activations finite."""
    for name, shape in with_progress(list(config.tensors().items()), "Making up weights"):
        if len(shape) == 1:
            yield name, np.full(shape, not name.endswith("_bias"), np.float32)
            continue
        outputs, inputs = shape
        # Each row is the previous row shifted by one, because drawing 70 billion numbers is slow.
        draws = np.random.default_rng(zlib.crc32(name.encode())).normal(size=outputs + inputs - 1)
        yield name, sliding_window_view((draws * inputs**-0.5).astype(ml_dtypes.bfloat16), inputs)

"""The TPU's kernels as JAX operations.

Matmuls are the reference's: the compiler widens int8 weights inside each one, on their way from
HBM to the matrix unit. `slipstream plan --compile` checks that it still does.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels import reference_delta_net
from slipstream_engine.kernels.interface import (
    DeltaNetWeights,
    Pages,
    Rotation,
    Scoring,
    Spans,
    States,
)
from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.kernels.tpu import attention, blocking
from slipstream_engine.kernels.tpu.delta_net import PallasRecurrence

_MIN_PAGE, _MAX_PAGE = 32, 1024
_MAX_PAGE_BYTES = 8 * 2**20  # The kernel keeps four pages in vector memory.


@dataclass(frozen=True)
class XlaKernels(ReferenceKernels):
    """The reference kernels, with a TPU's smallest bucket."""

    name = "xla"
    min_rows = blocking.MIN_TILE


@dataclass(frozen=True)
class PallasKernels(XlaKernels):
    """Packs weights as `XlaKernels` does, so a fallback to XLA need not reload them."""

    interpret: Any = False  # Or Pallas's InterpretParams, to run on a CPU.
    tuning: blocking.Tuning = field(default=blocking.Tuning(), kw_only=True)

    name = "pallas"

    def page_type(self, kv_heads: int, head_size: int, page_size: int, *, int8: bool) -> Pages:
        smallest = blocking.LANES if int8 else _MIN_PAGE  # A page's scales lie along the lanes.
        if not smallest <= page_size <= _MAX_PAGE or page_size.bit_count() != 1:
            raise SetupError(
                f"--block-size must be a power of two from {smallest} to {_MAX_PAGE} on a TPU"
                + " with an int8 cache" * int8
            )
        dtype = np.dtype(np.int8) if int8 else self.dtype
        strip = blocking.strip_tokens(dtype)
        entries = (page_size // strip, kv_heads, strip, 2 * blocking.padded_head(head_size))
        if (size := math.prod(entries) * dtype.itemsize) > _MAX_PAGE_BYTES:
            largest = blocking.power_of_two_within(page_size * _MAX_PAGE_BYTES // size)
            raise SetupError(
                f"--block-size {largest} is the largest whose pages fit vector memory, "
                f"with {kv_heads} KV heads a chip"
            )
        return Pages.types(entries, dtype, (2, kv_heads, 1, page_size) if int8 else None)

    def blocking_for(
        self, qkv_shape: tuple[int, ...], head_size: int, pages: Pages
    ) -> blocking.Blocking:
        """Chooses the block sizes, and refuses a tuning that does not fit vector memory."""
        chosen = blocking.choose_blocking(qkv_shape, head_size, pages.entries, self.tuning)
        attention.vmem_limit(chosen)
        return chosen

    def attend(
        self,
        qkv: jax.Array,
        rotation: Rotation,
        pages: Pages,
        spans: Spans,
        scoring: Scoring,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, Pages]:
        return attention.attend(
            qkv, rotation, pages, spans, scoring, sinks, self.tuning, self.interpret
        )

    def gated_delta_net(
        self,
        qkvz: jax.Array,
        ba: jax.Array,
        weights: DeltaNetWeights,
        states: States,
        spans: Spans,
        indices: jax.Array,
        shape: DeltaNet,
        epsilon: float,
    ) -> tuple[jax.Array, States]:
        fits = blocking.fits_delta_net_kernel(shape)
        recurrence = PallasRecurrence(self.interpret) if fits else reference_delta_net.recur
        return reference_delta_net.gated_delta_net(
            qkvz, ba, weights, states, spans, indices, shape, epsilon, recurrence
        )

"""Every kernel in plain XLA: what the others are tested against, and the path on a GPU."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels import reference_attention
from slipstream_engine.kernels.interface import (
    Gate,
    Matrix,
    Pages,
    Prologue,
    RmsNorm,
    Rotation,
    Scoring,
    Spans,
)


@dataclass(frozen=True)
class ReferenceKernels:
    dtype: np.dtype[Any]  # Of activations and the cache.

    @property
    def name(self) -> str:
        return "reference"

    @property
    def min_rows(self) -> int:
        return 1

    def packed_shape(self, outputs: int, inputs: int, dtype: np.dtype[Any]) -> tuple[int, ...]:
        return (outputs, inputs)

    def pack(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def page_type(self, kv_heads: int, head_size: int, page_size: int, *, int8: bool) -> Pages:
        entries, scales = (page_size, 2 * kv_heads * head_size), (page_size, 2 * kv_heads)
        return Pages.types(entries, stored_as(self.dtype, int8), scales if int8 else None)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def lookup(self, matrix: Matrix, rows: jax.Array) -> jax.Array:
        found = matrix.values[rows]  # [tokens, inputs]
        if matrix.scales is not None:
            found = found * matrix.scales[rows, None]
        return found.astype(self.dtype)

    def linear(
        self,
        x: jax.Array,
        matrix: Matrix,
        live_rows: jax.Array,
        prologue: Prologue = None,
        *,
        float32: bool = False,
    ) -> jax.Array:
        x = _apply(prologue, x.astype(jnp.float32)).astype(self.dtype)
        # The same numbers, but for one float32 row XLA on CPU widens the weights as it reads
        # them. Otherwise it writes a widened copy first, which takes many times as long.
        operands = jnp.float32 if len(x) == 1 else self.dtype
        product = reference_attention.multiply(
            "ri,oi->ro", x.astype(operands), matrix.values.astype(operands)
        )
        if matrix.scales is not None:
            product *= matrix.scales
        return product if float32 else product.astype(self.dtype)

    def attend(
        self, qkv: jax.Array, rotation: Rotation, pages: Pages, spans: Spans, scoring: Scoring
    ) -> tuple[jax.Array, Pages]:
        return reference_attention.attend(qkv, rotation, pages, spans, scoring)


def stored_as(dtype: np.dtype[Any], int8: bool) -> np.dtype[Any]:
    """bfloat16 pages are kept as their bits. On CPU, XLA would convert the whole of a bfloat16
    cache to float32 to write one token."""
    return np.dtype(np.int8 if int8 else np.uint16 if dtype == jnp.bfloat16 else dtype)


def _apply(prologue: Prologue, x: jax.Array) -> jax.Array:
    match prologue:
        case RmsNorm(gain, epsilon):
            return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
        case Gate(activation):
            gate, up = jnp.split(x, 2, axis=-1)
            if activation == "gelu_tanh":
                return jax.nn.gelu(gate, approximate=True) * up
            return gate * jax.lax.logistic(gate) * up
        case None:
            return x

"""Every kernel in plain XLA: the reference for tests, the GPU's path, and a TPU's fallback."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels import reference_attention, reference_delta_net, reference_experts
from slipstream_engine.kernels.interface import (
    DeltaNetWeights,
    GatedActivation,
    Matrix,
    Packed,
    Pages,
    RmsNorm,
    Rotation,
    Scoring,
    Spans,
    States,
    biased,
    rms_norm,
)
from slipstream_engine.kernels.reference_lora import add_lora
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.quantization import HADAMARD, INT4_GROUPS, ZERO_STEPS, Recipe, Tensor


@dataclass(frozen=True)
class ReferenceKernels:
    dtype: np.dtype[Any]  # Of activations and the cache.
    int4_dtype: Any = field(default=jnp.int4, kw_only=True)  # The dtype that stores an int4 weight.

    name = "reference"
    min_rows = 1

    def packed_types(self, outputs: int, inputs: int, recipe: Recipe) -> tuple[Any, Any, Any]:
        array: Any = jax.ShapeDtypeStruct
        if recipe == "none":
            return array((outputs, inputs), self.dtype), None, None
        if groups := INT4_GROUPS.get(recipe):
            shape = (inputs // groups.size, outputs)
            values = array((shape[0], groups.size, outputs), self.int4_dtype)
            zeros = array(shape, np.int8) if groups.has_zeros else None
            return values, array(shape, groups.scale_dtype), zeros
        return array((outputs, inputs), np.int8), array((outputs,), np.float32), None

    def pack(self, tensor: Tensor, *, temporary: bool = False) -> Packed:
        """It also takes traced arrays, to pack new weights on the device."""
        recipe, values, scales, zeros = tensor
        if scales is None:
            return values.astype(self.dtype, copy=False), None, None
        if groups := INT4_GROUPS.get(recipe):
            # Only in this order does the TPU compiler apply the scales inside the matmul.
            grouped = values.T.reshape(-1, groups.size, len(values))
            zeros = None if zeros is None else zeros.T
            return grouped.copy().astype(self.int4_dtype), scales.T, zeros
        return values, scales, None

    def pack_lora(self, b: NDArray[Any]) -> NDArray[Any]:
        return b

    def page_type(self, kv_heads: int, head_size: int, page_size: int, *, int8: bool) -> Pages:
        entries, scales = (page_size, 2 * kv_heads * head_size), (2 * kv_heads, page_size)
        return Pages.types(entries, stored_as(self.dtype, int8), scales if int8 else None)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def lookup(self, matrix: Matrix, rows: jax.Array) -> jax.Array:
        found = matrix.values[rows]  # [tokens, inputs]
        if matrix.scales is not None:
            found = found * matrix.scales[rows, None]
        return (rotate(found) if matrix.recipe == "w8a8" else found).astype(self.dtype)

    def linear(
        self,
        x: jax.Array,
        matrix: Matrix,
        live_rows: jax.Array,
        norm: RmsNorm | None = None,
        *,
        bias: jax.Array | None = None,
        gate: GatedActivation | None = None,
        residual: jax.Array | None = None,
        float32: bool = False,
    ) -> jax.Array:
        x = (rms_norm(x, norm.gain, norm.epsilon) if norm else x).astype(self.dtype)
        if missing := matrix.inputs - x.shape[1]:
            x = jnp.pad(x, ((0, 0), (0, missing)))
        multiply = _MULTIPLIES.get(matrix.recipe, _multiply)
        product = multiply(x, matrix).astype(jnp.float32 if float32 else self.dtype)
        out = biased(add_lora(product, x, matrix.lora) if matrix.lora else product, bias)
        if gate:
            out = _gated(out.astype(jnp.float32), gate).astype(out.dtype)
        return out if residual is None else residual + out

    def topk_softmax(
        self, logits: jax.Array, live_rows: jax.Array, k: int, *, renormalize: bool
    ) -> tuple[jax.Array, jax.Array]:
        return reference_experts.topk_softmax(logits, live_rows, k, renormalize=renormalize)

    def grouped_linear(
        self,
        x: jax.Array,
        matrix: Matrix,
        choices: jax.Array,
        norm: RmsNorm | None = None,
        *,
        bias: jax.Array | None = None,
        gate: GatedActivation | None = None,
        weights: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        def linear(tile: jax.Array, expert: Matrix, bias: jax.Array | None) -> jax.Array:
            return self.linear(tile, expert, jnp.int32(len(tile)), bias=bias, gate=gate)

        x = (rms_norm(x, norm.gain, norm.epsilon) if norm else x).astype(self.dtype)
        out = reference_experts.grouped(linear, x, matrix, bias, choices, weights)
        return out if residual is None else residual + out

    def attend(
        self,
        qkv: jax.Array,
        rotation: Rotation,
        pages: Pages,
        spans: Spans,
        scoring: Scoring,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, Pages]:
        return reference_attention.attend(qkv, rotation, pages, spans, scoring, sinks)

    def state_type(self, shape: DeltaNet) -> States:
        return reference_delta_net.state_type(shape)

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
        return reference_delta_net.gated_delta_net(
            qkvz, ba, weights, states, spans, indices, shape, epsilon
        )


def stored_as(dtype: np.dtype[Any], int8: bool) -> np.dtype[Any]:
    """bfloat16 pages are kept as their bits. On CPU, XLA would convert the whole of a bfloat16
    cache to float32 to write one token."""
    return np.dtype(np.int8 if int8 else np.uint16 if dtype == jnp.bfloat16 else dtype)


def rotate(x: jax.Array) -> jax.Array:
    """w8a8's rotation of [rows, inputs], which is its own inverse."""
    # Two blocks at once fill a TPU's lanes.
    rotation = np.kron(np.eye(1 if x.shape[1] % (2 * len(HADAMARD)) else 2), HADAMARD)
    blocks = x.reshape(len(x), -1, len(rotation))
    rotated = reference_attention.multiply("rbi,ij->rbj", blocks, jnp.asarray(rotation, x.dtype))
    return rotated.astype(x.dtype).reshape(x.shape)


def _multiply(x: jax.Array, matrix: Matrix) -> jax.Array:
    # For a single float32 row, XLA on CPU widens the weights as it reads them. With any other
    # operands it first writes a widened copy, which is many times slower. The result is the same.
    operands = jnp.float32 if len(x) == 1 else x.dtype
    product = reference_attention.multiply(
        "ri,oi->ro", x.astype(operands), matrix.values.astype(operands)
    )
    return product if matrix.scales is None else product * matrix.scales


def _multiply_w8a8(x: jax.Array, matrix: Matrix) -> jax.Array:
    assert matrix.scales is not None
    x = rotate(x).astype(jnp.float32)
    steps = jnp.abs(x).max(axis=1, keepdims=True) / 127  # [rows, 1]
    levels = jnp.round(x * jnp.where(steps > 0, 1 / steps, 0)).astype(jnp.int8)
    sums = jnp.einsum("ri,oi->ro", levels, matrix.values, preferred_element_type=jnp.int32)
    return sums * steps * matrix.scales


def _multiply_int4(x: jax.Array, matrix: Matrix) -> jax.Array:
    assert matrix.scales is not None and matrix.zeros is not None
    zeros = matrix.zeros[:, None].astype(jnp.float32) / ZERO_STEPS  # [groups, 1, outputs]
    return _multiply_groups(x, (matrix.values.astype(jnp.float32) - zeros) * matrix.scales[:, None])


def _multiply_mxfp4(x: jax.Array, matrix: Matrix) -> jax.Array:
    assert matrix.scales is not None
    # A table would be a gather, which cannot fuse with the matmul. MXFP4_MAGNITUDES rises in steps
    # of a half up to index 4, of one up to index 6, and then of two.
    levels = matrix.values.astype(jnp.float32)
    values = 2 * levels - jnp.clip(levels, -6, 6) - jnp.clip(levels, -4, 4) / 2
    # A scale is the exponent field of a float32.
    scales = (matrix.scales.astype(jnp.uint32) << 23).view(jnp.float32)
    return _multiply_groups(x, values * scales[:, None])


def _multiply_groups(x: jax.Array, weights: jax.Array) -> jax.Array:
    groups = x.reshape(len(x), *weights.shape[:2])  # [rows, groups, group size]
    return reference_attention.multiply("rgi,gio->ro", groups, weights.astype(x.dtype))


_MULTIPLIES = dict.fromkeys(map(str, INT4_GROUPS), _multiply_int4)
_MULTIPLIES |= {"w8a8": _multiply_w8a8, "mxfp4": _multiply_mxfp4}


def _gated(x: jax.Array, activation: GatedActivation) -> jax.Array:
    gate, up = jnp.split(x, 2, axis=-1)
    if activation.activation == "gelu_tanh":
        return jax.nn.gelu(gate, approximate=True) * up
    if activation.activation == "swigluoai":
        limit = activation.limit
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        return gate * jax.lax.logistic(activation.alpha * gate) * (up + 1)
    return gate * jax.lax.logistic(gate) * up

"""The C++ kernels as JAX operations."""

import ctypes
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.cpu.build import load_library
from slipstream_engine.kernels.cpu.huge_pages import copy_to_huge_pages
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
)
from slipstream_engine.kernels.reference import rotate, stored_as
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.quantization import INT4_GROUPS, Recipe, Tensor
from slipstream_engine.sizes import ceil_div, round_up

_GATE_CODES = {"silu": 1, "gelu_tanh": 2, "swigluoai": 3}  # As in epilogue.h.
_INT4_DEPTH = 4  # As in dot.h.
_LINE_FLOATS = 16  # As in simd.h. Every variant's vectors divide it.

_CommonOperands = tuple[
    jax.Array, Matrix, RmsNorm | None, jax.Array | None, GatedActivation | None, jax.Array | None
]


class PackingLayout(NamedTuple):
    """A variant's constants, read from its library. dot.h and linear.h explain them."""

    block_channels: int
    input_unit: int
    depth: int
    offset: int
    strip: int


@dataclass(frozen=True)
class CpuKernels:
    """Activations are float32 whatever the dtype, because CPUs have no narrower arithmetic."""

    name: str
    layout: PackingLayout
    dtype: np.dtype[Any]  # Of the cache, and of weights that are not quantized.

    min_rows = 1

    def packed_types(self, outputs: int, inputs: int, recipe: Recipe) -> tuple[Any, Any, Any]:
        array: Any = jax.ShapeDtypeStruct
        channels = self.layout.block_channels
        blocks, padded = ceil_div(outputs, channels), round_up(inputs, self.layout.input_unit)
        if recipe == "none":
            return array((blocks, padded, channels, 1), self.dtype), None, None
        if groups := INT4_GROUPS.get(recipe):
            values = array((blocks, padded // _INT4_DEPTH, channels // 2, _INT4_DEPTH), np.uint8)
            shape = (blocks, padded // groups.size, channels)
            zeros = array(shape, np.int8) if groups.has_zeros else None
            return values, array(shape, groups.scale_dtype), zeros
        depth = self.layout.depth
        values = array((blocks, padded // depth, channels, depth), np.int8)
        return values, array((outputs,), np.float32), None

    def pack(self, tensor: Tensor, *, temporary: bool = False) -> Packed:
        in_order: Any = np.ascontiguousarray if temporary else copy_to_huge_pages
        recipe, values, scales, zeros = tensor
        outputs, inputs = values.shape
        shape = self.packed_types(outputs, inputs, recipe)[0].shape
        blocks, channels, depth = shape[0], self.layout.block_channels, shape[3]

        def in_blocks(array: NDArray[Any], width: int, dtype: Any) -> NDArray[Any]:
            padded = np.zeros((blocks * channels, width), dtype)
            padded[:outputs, : array.shape[1]] = array
            return padded.reshape(blocks, channels, width)

        padded = in_blocks(values, shape[1] * depth, self.dtype if scales is None else np.int8)
        if recipe in INT4_GROUPS:
            # A byte holds one input's weights for two channels, half a block apart.
            low, high = np.split((padded + np.int8(8)).view(np.uint8), 2, axis=1)
            padded = low | high << 4
            scales, zeros = jax.tree.map(
                lambda x: in_order(in_blocks(x, x.shape[1], x.dtype).transpose(0, 2, 1)),
                (scales, zeros),
            )
        elif scales is not None and self.layout.offset:
            padded.view(np.uint8)[:] += self.layout.offset
        # Moving `depth` values as one word makes the transpose several times as fast.
        words = padded.view(f"u{depth * padded.itemsize}").transpose(0, 2, 1)
        return in_order(words).view(padded.dtype).reshape(shape), scales, zeros

    def pack_lora(self, b: NDArray[Any]) -> NDArray[Any]:
        channels = self.layout.block_channels
        padded = np.pad(b, ((0, 0), (0, -b.shape[1] % channels)))
        halves = padded.reshape(len(b), -1, 2, channels // 2).transpose(1, 0, 2, 3)
        # In bfloat16, a word holds the factors of two channels that are half a block apart.
        ordered = halves.swapaxes(2, 3) if b.itemsize == 2 else halves
        return ordered.reshape(-1, len(b), channels)

    def page_type(self, kv_heads: int, head_size: int, page_size: int, *, int8: bool) -> Pages:
        strip = self.layout.strip
        if page_size % strip:
            raise SetupError(f"--block-size must be a multiple of {strip} for the CPU kernels")
        shape = (kv_heads, 2, page_size, round_up(head_size, strip))
        return Pages.types(shape, stored_as(self.dtype, int8), shape[:-1] if int8 else None)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        call = jax.ffi.ffi_call(_target(self.name, "allocate"), jax.ShapeDtypeStruct(shape, dtype))
        return call()

    def lookup(self, matrix: Matrix, rows: jax.Array) -> jax.Array:
        block, channel = jnp.divmod(rows, self.layout.block_channels)
        stored = matrix.values[block, :, channel].reshape(len(rows), -1)[:, : matrix.inputs]
        if matrix.scales is None:
            return stored.astype(jnp.float32)
        levels = (stored.view(np.uint8) - np.uint8(self.layout.offset)).view(np.int8)
        found = levels.astype(jnp.float32)
        # Whole numbers sum exactly in any order, so the batch's size cannot change a row's bits.
        return (rotate(found) if matrix.recipe == "w8a8" else found) * matrix.scales[rows, None]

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
        lora = matrix.lora
        factors: tuple[Any, ...] = ()
        if lora:
            factors = (lora.a, lora.b, lora.ranks, lora.first_slot, lora.row_slots)
        return self._multiply(
            "lora_linear" if lora else "linear",
            (len(x), matrix.outputs // (2 if gate else 1)),
            (x, matrix, norm, bias, gate, residual),
            (live_rows, *factors),
            zero_padding=float32,  # These are logits, and the sampler reads every row of them.
            **({"widths": np.array(lora.widths, np.int32)} if lora else {}),
        )

    def topk_softmax(
        self, logits: jax.Array, live_rows: jax.Array, k: int, *, renormalize: bool
    ) -> tuple[jax.Array, jax.Array]:
        results = [jax.ShapeDtypeStruct((len(logits), k), x) for x in (np.int32, np.float32)]
        choices, weights = jax.ffi.ffi_call(_target(self.name, "topk_softmax"), results)(
            logits, live_rows, renormalize=renormalize
        )
        return choices, weights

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
        rows = choices.shape if weights is None else choices.shape[:1]
        return self._multiply(
            "grouped_linear",
            (*rows, matrix.outputs // (2 if gate else 1)),
            (x, matrix, norm, bias, gate, residual),
            (choices, x if weights is None else weights),
        )

    def _multiply(
        self,
        kernel: str,
        shape: tuple[int, ...],
        common: _CommonOperands,
        operands: tuple[jax.Array, ...],
        **attributes: Any,
    ) -> jax.Array:
        x, matrix, norm, bias, gate, residual = common
        # A kernel always takes all its operands. Where it reads none, any array will do.
        optional = (matrix.scales, matrix.zeros, norm.gain if norm else None, bias)
        inputs = (x, matrix.values, *(x if each is None else each for each in optional), *operands)
        in_place = () if residual is None else (residual,)
        return jax.ffi.ffi_call(
            _target(self.name, kernel),
            jax.ShapeDtypeStruct(shape, x.dtype),
            input_output_aliases={len(inputs): 0} if in_place else {},
        )(
            *inputs,
            *in_place,
            gate=np.int32(_GATE_CODES[gate.activation] if gate else 0),
            alpha=np.float32(gate.alpha if gate else 0),
            limit=np.float32(gate.limit if gate else 0),
            epsilon=np.float32(norm.epsilon if norm else 0),
            normed=norm is not None,
            rotated=matrix.recipe == "w8a8",
            biased=bias is not None,
            **attributes,
        )

    def attend(
        self,
        qkv: jax.Array,
        rotation: Rotation,
        pages: Pages,
        spans: Spans,
        scoring: Scoring,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, Pages]:
        kv_heads, head_size = pages.entries.shape[1], 2 * rotation.cos.shape[1]
        output_shape = (len(qkv), qkv.shape[1] - 2 * kv_heads * head_size)
        schedule = (spans.positions, spans.starts, spans.page_table, spans.live)
        inputs = (qkv, *rotation, qkv if sinks is None else sinks, *schedule)
        arrays, tree = jax.tree.flatten(pages)
        output, *arrays = jax.ffi.ffi_call(
            _target(self.name, "attention"),
            (jax.ShapeDtypeStruct(output_shape, qkv.dtype), *arrays),
            input_output_aliases={len(inputs) + index: 1 + index for index in range(len(arrays))},
        )(
            *inputs,
            *arrays,
            window=np.int32(scoring.window or 0),
            soft_cap=np.float32(scoring.soft_cap or 0),
            has_sinks=sinks is not None,
        )
        return output, jax.tree.unflatten(tree, arrays)

    def state_type(self, shape: DeltaNet) -> States:
        conv = (shape.taps - 1, shape.channels)
        # Only the size of a head's state is as it seems here. delta_net.h has the order.
        recurrent = (shape.value_heads, shape.key_size, round_up(shape.value_size, _LINE_FLOATS))
        return States(*(jax.ShapeDtypeStruct(x, np.float32) for x in (conv, recurrent)))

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
        inputs = (qkvz, ba, *weights, spans.positions, spans.starts, indices, spans.live)
        output, conv, recurrent = jax.ffi.ffi_call(
            _target(self.name, "delta_net"),
            (jax.ShapeDtypeStruct((len(qkvz), shape.value_width), qkvz.dtype), *states),
            input_output_aliases={len(inputs): 1, len(inputs) + 1: 2},
        )(*inputs, *states, key_heads=np.int32(shape.key_heads), epsilon=np.float32(epsilon))
        return output, States(conv, recurrent)


def load_cpu_kernels(variant: str, dtype: np.dtype[Any], threads: int) -> CpuKernels:
    """Loads a variant. Its threads start at the first call, and their number is then fixed."""
    library = library_of(variant)
    library.slipstream_set_threads(threads)
    library.slipstream_layout.restype = ctypes.POINTER(ctypes.c_int32)
    return CpuKernels(
        variant, PackingLayout(*library.slipstream_layout()[: len(PackingLayout._fields)]), dtype
    )


@functools.cache
def library_of(variant: str) -> ctypes.CDLL:
    """The first call registers its kernels with XLA."""
    library = load_library(variant)
    for kernel in (
        "allocate",
        "attention",
        "delta_net",
        "grouped_linear",
        "linear",
        "lora_linear",
        "topk_softmax",
    ):
        handler = jax.ffi.pycapsule(getattr(library, f"slipstream_{kernel}"))
        jax.ffi.register_ffi_target(_target(variant, kernel), handler, platform="cpu")
    return library


def _target(variant: str, kernel: str) -> str:
    return f"slipstream_{kernel}_{variant.replace('-', '_')}"

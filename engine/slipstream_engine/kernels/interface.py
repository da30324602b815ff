"""The kernels that the decoder needs from a device. Every shape here is that of one shard."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.kernels.shapes import Activation, DeltaNet
from slipstream_engine.quantization import Recipe, Tensor


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Lora:
    """What the adapter in each slot adds to a matrix whose outputs are several parts side by side.

    Each part has its own `a`. Past its rank, both factors are zeros. On a CPU, bfloat16 is kept as
    its bits. The arrays also hold the slots of other layers, so that a step has few arguments.
    """

    a: jax.Array  # [layers * slots, parts * highest rank, inputs]
    b: jax.Array  # [layers * slots, highest rank, outputs] before `Kernels.pack_lora` laid it out
    ranks: jax.Array  # [layers * slots, parts]
    slots: int = field(metadata={"static": True})
    widths: tuple[int, ...] = field(metadata={"static": True})  # The outputs of each part.
    # These two are set during a step.
    first_slot: jax.Array | None = None  # [] where this layer's slots start
    row_slots: jax.Array | None = None  # [rows] counted from there; negative for no adapter


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Matrix:
    """The weights of a matmul, [outputs, inputs] before `Kernels.pack` laid them out.

    For a grouped matmul, each array stacks those of its `experts` along a new first axis.
    """

    values: jax.Array
    scales: jax.Array | None
    zeros: jax.Array | None
    recipe: Recipe = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})  # Padded to whole quantization groups.
    experts: int = field(default=0, metadata={"static": True})  # Zero for a plain matrix.
    lora: Lora | None = None  # `linear` adds it to the product.


def is_matrix(node: object) -> bool:
    """As `is_leaf`, it keeps each matrix of a tree whole."""
    return isinstance(node, Matrix)


Packed = tuple[NDArray[Any], NDArray[Any] | None, NDArray[Any] | None]  # As in `Matrix`.


@dataclass(frozen=True)
class RmsNorm:
    gain: jax.Array  # [inputs] in float32
    epsilon: float


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """Along the last axis, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain


def biased(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x if bias is None else (x + bias).astype(x.dtype)


@dataclass(frozen=True)
class GatedActivation:
    """activation(gate) * up, where those are the first and the second half of a row.

    swigluoai is gate * sigmoid(alpha * gate) * (up + 1), with the gate at most `limit` and up
    within it on both sides. The others ignore `alpha` and `limit`.
    """

    activation: Activation
    alpha: float = 1.0
    limit: float = math.inf


class Rotation(NamedTuple):
    """RoPE in Hugging Face's order: element i of a head pairs with element i + head_size / 2."""

    cos: jax.Array  # [tokens, head_size / 2]
    sin: jax.Array  # [tokens, head_size / 2]


class Spans(NamedTuple):
    """Which sequence each token of a step belongs to. Padding comes last."""

    live: jax.Array  # [] how many spans are real
    starts: jax.Array  # [spans + 1] token indices; from `live` on, the number of real tokens
    positions: jax.Array  # [tokens]
    page_table: jax.Array  # [spans, pages of the longest sequence]


class Pages(NamedTuple):
    """One layer's KV cache. The first axis is the page, and the kernels choose the others."""

    entries: Any  # Keys and values.
    scales: Any  # For int8 entries, a float32 for each token's key and value in each head; or None.

    @staticmethod
    def types(
        entries: tuple[int, ...], dtype: np.dtype[Any], scales: tuple[int, ...] | None
    ) -> "Pages":
        scales_type = jax.ShapeDtypeStruct(scales, np.float32) if scales else None
        return Pages(jax.ShapeDtypeStruct(entries, dtype), scales_type)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How attention departs from the plain causal form."""

    window: int | None = None  # A query sees this many keys at most, its own included.
    soft_cap: float | None = None  # A score becomes cap * tanh(score / cap).


class DeltaNetWeights(NamedTuple):
    """The small weights of a Gated DeltaNet layer, in float32."""

    conv: jax.Array  # [channels * taps], a channel's taps together and its oldest first
    a_log: jax.Array  # [value_heads]
    dt_bias: jax.Array  # [value_heads]
    norm: jax.Array  # [value_size] the gain of each head's output


class States(NamedTuple):
    """One layer's recurrent states. The first axis is the state; the kernels choose the rest."""

    conv: Any  # The convolution's latest inputs.
    recurrent: Any  # A float32 matrix for each value head.


class Kernels(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def min_rows(self) -> int:
        """The smallest bucket worth compiling, because fewer rows take as long."""

    def packed_types(self, outputs: int, inputs: int, recipe: Recipe) -> tuple[Any, Any, Any]:
        """The types of the arrays that `pack` gives."""

    def pack(self, tensor: Tensor, *, temporary: bool = False) -> Packed:
        """Lays out a matrix for the matmuls and `lookup`, on the host.

        A temporary result shares no memory with lasting ones, so dropping it frees all of it.
        """

    def pack_lora(self, b: NDArray[Any]) -> NDArray[Any]:
        """Lays out one slot of `Lora.b`, [highest rank, outputs], on the host."""

    def page_type(self, kv_heads: int, head_size: int, page_size: int, *, int8: bool) -> Pages:
        """The type of one page of one layer's cache."""

    def state_type(self, shape: DeltaNet) -> States:
        """The type of one state of one Gated DeltaNet layer."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        """Allocates memory for pages or states. It is uninitialized, and may hold NaN."""

    def lookup(self, matrix: Matrix, rows: jax.Array) -> jax.Array:
        """Rows [tokens] of an embedding, as activations [tokens, inputs]. It is never int4."""

    def linear(
        self,
        x: jax.Array,  # [rows, up to inputs]; zeros fill the rest
        matrix: Matrix,
        live_rows: jax.Array,  # [] later rows are padding, and their results unspecified
        norm: RmsNorm | None = None,
        *,
        bias: jax.Array | None = None,  # [outputs] in float32
        gate: GatedActivation | None = None,
        residual: jax.Array | None = None,  # Shaped like the result.
        float32: bool = False,  # Do not round the result to the activations' type.
    ) -> jax.Array:
        """residual + gate(norm(x) @ matrix.T + bias): [rows, outputs], or half as wide if gated.

        The steps around the product are part of the call so that a kernel can fuse them.
        """

    def topk_softmax(
        self,
        logits: jax.Array,  # [rows, experts] in float32
        live_rows: jax.Array,  # []
        k: int,
        *,
        renormalize: bool,  # The softmax is over the chosen experts, and not over all.
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's best experts, [rows, k], and their weights. Padding rows get expert -1."""

    def grouped_linear(
        self,
        x: jax.Array,  # [rows, up to inputs], or one for each choice: [rows, k, up to inputs]
        matrix: Matrix,
        choices: jax.Array,  # [rows, k] distinct experts. One that the matrix lacks is skipped.
        norm: RmsNorm | None = None,
        *,
        bias: jax.Array | None = None,  # [experts, outputs] in float32
        gate: GatedActivation | None = None,
        weights: jax.Array | None = None,  # [rows, k] in float32
        residual: jax.Array | None = None,  # [rows, outputs], only with `weights`
    ) -> jax.Array:
        """`linear` with the matrix of each chosen expert: [rows, k, outputs], which is unspecified
        where it was not computed. With `weights`, the weighted sum of the rest: [rows, outputs].

        Only chosen experts are read, and they take any number of rows.
        """

    def attend(
        self,
        qkv: jax.Array,  # [tokens, (heads + 2 * kv_heads) * head_size]
        rotation: Rotation,
        pages: Pages,  # [pages, *page_type]
        spans: Spans,
        scoring: Scoring,
        sinks: jax.Array | None = None,  # [heads] in float32: a further logit, which has no value
    ) -> tuple[jax.Array, Pages]:
        """Rotates queries and keys, writes keys and values to the pages, and attends causally.

        Returns [tokens, heads * head_size] and the pages. A page that lies wholly before a span's
        first position minus the window may be another sequence's, and no result depends on it.
        """

    def gated_delta_net(
        self,
        qkvz: jax.Array,  # [tokens, channels + value_width]: queries, keys, values, output gates
        ba: jax.Array,  # [tokens, 2 * value_heads] in float32: the inputs of beta, then of decay
        weights: DeltaNetWeights,
        states: States,  # [states, *state_type]
        spans: Spans,  # Its page table is not read.
        indices: jax.Array,  # [spans, 2] the state that each span reads, and the one that it writes
        shape: DeltaNet,
        epsilon: float,
    ) -> tuple[jax.Array, States]:
        """The convolution, the gated delta rule and the gated norm.

        A span that starts at position 0 reads no state, and starts from zeros. Several spans may
        read one state, but no other span may read or write the state that a span writes.

        Returns [tokens, value_width] and the states.
        """

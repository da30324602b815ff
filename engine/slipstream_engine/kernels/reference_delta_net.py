"""Gated DeltaNet over a ragged step, in plain XLA.

Each value head has a state S, [key_size, value_size], which a token changes and then reads:

    S *= decay;  S += outer(key, beta * (value - key @ S));  output = query @ S

Decodes do just that, several in each iteration of a loop. A longer span is cut into chunks, and
matmuls solve for all of a chunk's tokens at once. Both loops run for the live spans only.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from slipstream_engine.kernels.interface import DeltaNetWeights, Spans, States, rms_norm
from slipstream_engine.kernels.reference_blocking import delta_net_chunk, delta_net_decodes
from slipstream_engine.kernels.shapes import DeltaNet

_L2_EPSILON = 1e-6  # The model's own, which its config does not hold.
_LEAST_LOG_DECAY = -200.0  # Its exponential is zero too, and unlike -inf it can be multiplied by 0.


class Tokens(NamedTuple):
    """The inputs of the delta rule, in float32."""

    queries: jax.Array  # [n, key_heads, key_size]
    keys: jax.Array  # [n, key_heads, key_size]
    values: jax.Array  # [n, value_heads, value_size]
    beta: jax.Array  # [n, value_heads]
    log_decay: jax.Array  # [n, value_heads]


class Picked(NamedTuple):
    """Some of a step's spans, moved to the front. Entries from `live` on mean nothing."""

    live: jax.Array  # []
    first: jax.Array  # [spans] token indices
    end: jax.Array  # [spans]
    is_new: jax.Array  # [spans] it starts from zeros
    read: jax.Array  # [spans] state indices
    write: jax.Array  # [spans]


# From the decodes' tokens and `States.recurrent` to outputs shaped like the values, and the states.
Recurrence = Callable[[Tokens, jax.Array, Picked], tuple[jax.Array, jax.Array]]


def state_type(shape: DeltaNet) -> States:
    """The convolution's inputs are one row, oldest first, since a TPU would pad three to eight."""
    return States(
        jax.ShapeDtypeStruct(((shape.taps - 1) * shape.channels,), np.float32),
        jax.ShapeDtypeStruct((shape.value_heads, shape.key_size, shape.value_size), np.float32),
    )


def recur(tokens: Tokens, recurrent: jax.Array, decodes: Picked) -> tuple[jax.Array, jax.Array]:
    """The `Recurrence` in XLA."""
    spans, group = len(decodes.first), tokens.values.shape[1] // tokens.keys.shape[1]
    each = delta_net_decodes(spans, math.prod(recurrent.shape[1:]))

    def advance(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        output, recurrent = carry
        # The last slice may be moved back to fit, and then overlaps decodes that are done.
        start = jnp.minimum(turn * each, spans - each)
        index = start + jnp.arange(each)
        is_due = (index >= turn * each) & (index < decodes.live)
        own, (is_new, read, write), before = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, each),
            (tokens, (decodes.is_new, decodes.read, decodes.write), output),
        )
        queries, keys = (jnp.repeat(x, group, axis=1)[..., None] for x in own[:2])
        state = jnp.where(is_new[:, None, None, None], 0, recurrent.at[read].get(mode="clip"))
        state *= jnp.exp(own.log_decay)[..., None, None]
        # Both sums are of the old state, so that one pass over it can give them.
        recalled, answer = ((x * state).sum(axis=2) for x in (keys, queries))
        delta = own.beta[..., None] * (own.values - recalled)
        answer += (queries * keys).sum(axis=2) * delta
        answer = jnp.where(is_due[:, None, None], answer, before)
        return (
            lax.dynamic_update_slice_in_dim(output, answer, start, 0),
            _store(recurrent, write, is_due, state + keys * delta[:, :, None]),
        )

    start = (jnp.zeros_like(tokens.values), recurrent)
    output, recurrent = lax.fori_loop(0, -(-decodes.live // each), advance, start)
    return output, recurrent


def _gated_delta_net(
    qkvz: jax.Array,  # [tokens, channels + value_width]
    ba: jax.Array,  # [tokens, 2 * value_heads]
    weights: DeltaNetWeights,
    states: States,
    spans: Spans,
    indices: jax.Array,  # [spans, 2]
    shape: DeltaNet,
    epsilon: float,
    recurrence: Recurrence = recur,
) -> tuple[jax.Array, States]:
    qkv, z = jnp.split(qkvz, [shape.channels], axis=1)
    layer, lengths = _Layer(qkv, ba, weights, shape), jnp.diff(spans.starts)

    def picked(is_wanted: jax.Array) -> Picked:
        ends = jnp.cumsum(is_wanted)
        span = jnp.sum(jnp.arange(len(ends))[:, None] >= ends[:-1], axis=1)
        first, (read, write) = spans.starts[span], indices[span].T
        is_new = spans.positions.at[first].get(mode="clip") == 0
        return Picked(ends[-1], first, spans.starts[span + 1], is_new, read, write)

    output, states = layer.decodes(states, picked(lengths == 1), recurrence)
    if len(qkvz) > 1:
        output, states = layer.longer_spans(states, picked(lengths > 1), output)
    normed = rms_norm(output.reshape(len(z), shape.value_heads, -1), weights.norm, epsilon)
    return (normed.reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))).astype(z.dtype), states


# As a function of its own, it is traced and lowered once for all of a model's layers.
gated_delta_net: Callable[..., tuple[jax.Array, States]] = jax.jit(
    _gated_delta_net, static_argnames=("shape", "epsilon", "recurrence")
)


class _Layer(NamedTuple):
    qkv: jax.Array  # [tokens, channels]
    ba: jax.Array  # [tokens, 2 * value_heads]
    weights: DeltaNetWeights
    shape: DeltaNet

    def tokens(self, taps: list[jax.Array], ba: jax.Array) -> Tokens:
        """Takes the input of each tap, [n, channels], with the oldest first."""
        shape, weights = self.shape, self.weights
        kernel = weights.conv.reshape(shape.channels, shape.taps)
        mixed = jax.nn.silu(sum(x * kernel[:, tap] for tap, x in enumerate(taps)))
        both, values = jnp.split(mixed, [2 * shape.key_width], axis=1)
        both = both.reshape(len(ba), -1, shape.key_size)
        both *= lax.rsqrt(jnp.sum(both * both, axis=2, keepdims=True) + _L2_EPSILON)
        (queries, keys), (b, a) = jnp.split(both, 2, axis=1), jnp.split(ba, 2, axis=1)
        log_decay = -jnp.exp(weights.a_log) * jax.nn.softplus(a + weights.dt_bias)
        return Tokens(
            queries * shape.key_size**-0.5,
            keys,
            values.reshape(len(ba), -1, shape.value_size),
            jax.nn.sigmoid(b),
            jnp.maximum(log_decay, _LEAST_LOG_DECAY),
        )

    def decodes(
        self, states: States, decodes: Picked, recurrence: Recurrence
    ) -> tuple[jax.Array, States]:
        """The output is [tokens, value_width], with zeros for the other tokens."""
        qkv, ba = (x.at[decodes.first].get(mode="clip") for x in (self.qkv, self.ba))
        past = jnp.where(decodes.is_new[:, None], 0, states.conv.at[decodes.read].get(mode="clip"))
        window = jnp.hstack([past, qkv.astype(jnp.float32)])  # [spans, taps * channels]
        is_live = jnp.arange(len(window)) < decodes.live
        conv = _store(states.conv, decodes.write, is_live, window[:, self.shape.channels :])
        tokens = self.tokens(jnp.split(window, self.shape.taps, axis=1), ba)
        output, recurrent = recurrence(tokens, states.recurrent, decodes)
        # A gather puts the rows in place, since a TPU would scatter them one at a time.
        is_own = (jnp.arange(len(self.qkv))[:, None] == decodes.first) & is_live
        output = output.reshape(len(output), -1).astype(qkv.dtype)[is_own.argmax(axis=1)]
        return jnp.where(is_own.any(axis=1, keepdims=True), output, 0), States(conv, recurrent)

    def longer_spans(
        self, states: States, spans: Picked, output: jax.Array
    ) -> tuple[jax.Array, States]:
        """Adds their rows to the output."""
        shape, tokens = self.shape, len(output)
        size = delta_net_chunk(tokens)
        precision = "highest" if output.dtype == jnp.float32 else "high"
        # A chunk may start at any token, and a slice that ran past the end would be moved.
        qkv, ba, output = (jnp.pad(x, ((0, size), (0, 0))) for x in (self.qkv, self.ba, output))

        def run_span(span: jax.Array, carry: tuple[jax.Array, States]) -> tuple[jax.Array, States]:
            output, states = carry
            first, end, is_new, read, write = (x[span] for x in spans[1:])

            def run_chunk(
                chunk: jax.Array, carry: tuple[jax.Array, States]
            ) -> tuple[jax.Array, States]:
                output, (past, state) = carry
                start = first + chunk * size
                count = jnp.minimum(end - start, size)
                inside = jnp.arange(size)[:, None] < count
                own_qkv, own_ba, before = (
                    lax.dynamic_slice_in_dim(x, start, size) for x in (qkv, ba, output)
                )
                window = jnp.vstack([past, jnp.where(inside, own_qkv, 0).astype(jnp.float32)])
                own = self.tokens([window[tap : tap + size] for tap in range(shape.taps)], own_ba)
                own = own._replace(
                    beta=jnp.where(inside, own.beta, 0),
                    log_decay=jnp.where(inside, own.log_decay, 0),
                )
                answers, state = _solve_chunk(own, state, count, precision)
                answers = jnp.where(inside, answers.astype(before.dtype), before)
                return (
                    lax.dynamic_update_slice_in_dim(output, answers, start, 0),
                    States(lax.dynamic_slice_in_dim(window, count, len(past)), state),
                )

            past, state = (jnp.where(is_new, 0, x[read]) for x in states)
            start = (output, States(past.reshape(shape.taps - 1, shape.channels), state))
            output, (past, state) = lax.fori_loop(0, -((first - end) // size), run_chunk, start)
            pairs = zip(states, (past.reshape(-1), state), strict=True)
            return output, States(*(lax.dynamic_update_index_in_dim(*x, write, 0) for x in pairs))

        output, states = lax.fori_loop(0, spans.live, run_span, (output, states))
        return output[:tokens], states


def _solve_chunk(
    tokens: Tokens, state: jax.Array, count: jax.Array, precision: str
) -> tuple[jax.Array, jax.Array]:
    """Returns [n, value_width] and the next state. Tokens from `count` on have no beta or decay.

    A token's delta, which is what it adds to the state along its key, depends linearly on the
    deltas before it. So the deltas solve a triangular system.
    """

    def multiply(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, left, right, precision=precision)

    size, key_heads, _ = tokens.keys.shape
    queries, keys = (x.swapaxes(0, 1) for x in tokens[:2])  # [key_heads, n, key_size]
    values, beta, log_decay = (  # [key_heads, group, n, value_size or 1]
        x.swapaxes(0, 1).reshape(key_heads, len(state) // key_heads, size, -1) for x in tokens[2:]
    )
    grouped = state.reshape(key_heads, -1, *state.shape[1:])
    row, column = jnp.arange(size)[:, None], jnp.arange(size)
    # Each stretch is summed by itself. A difference of running sums would lose a weak decay that
    # follows a strong one.
    stretches = multiply(
        "im,hgmj->hgij", (row >= column).astype(jnp.float32), jnp.where(row > column, log_decay, 0)
    )
    between = jnp.where(row >= column, jnp.exp(stretches), 0)  # The decay from token j to token i.
    since_start = jnp.exp(stretches[..., :1] + log_decay[:, :, :1])

    both = jnp.hstack([queries, keys])
    scores, overlaps = jnp.split(multiply("hik,hjk->hij", both, keys)[:, None], 2, axis=2)
    answers, recalled = jnp.split(multiply("hik,hgkv->hgiv", both, grouped), 2, axis=2)
    inverse = _invert(beta * between * overlaps, count, precision)
    deltas = multiply("hgij,hgjv->hgiv", inverse, beta * (values - since_start * recalled))
    answers = since_start * answers + multiply("hgij,hgjv->hgiv", between * scores, deltas)
    added = multiply("hjk,hgjv->hgkv", keys, between[:, :, -1, :, None] * deltas)
    grouped = since_start[:, :, -1:] * grouped + added
    return jnp.moveaxis(answers, 2, 0).reshape(size, -1), grouped.reshape(state.shape)


def _invert(matrix: jax.Array, count: jax.Array, precision: str) -> jax.Array:
    """The inverse of the identity plus what [..., n, n] has below its diagonal, in `count` rows.

    Each turn joins pairs of inverted blocks on the diagonal, which is forward substitution by
    blocks. The power series takes as many matmuls, and overflows when keys repeat.
    """
    row, column = jnp.arange(matrix.shape[-1])[:, None], jnp.arange(matrix.shape[-1])

    def corners(level: jax.Array | int) -> jax.Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        half = jnp.matmul(inverse, corners(level), precision=precision)
        return inverse - jnp.matmul(half, inverse, precision=precision)

    levels = 32 - lax.clz(count - 1)
    inverse: jax.Array = lax.fori_loop(1, levels, join, (row == column) - corners(0))
    return inverse


def _store(array: jax.Array, index: jax.Array, is_due: jax.Array, rows: jax.Array) -> jax.Array:
    """Rows that are not due get distinct indices past the end, and are dropped."""
    index = jnp.where(is_due, index, len(array) + jnp.arange(len(index)))
    return array.at[index].set(rows, mode="drop", unique_indices=True)

"""Gated DeltaNet one token at a time in NumPy's float64, and steps that run a kernel beside it."""

import functools

import jax
import numpy as np

from slipstream_engine.kernels.interface import DeltaNetWeights, Spans

EPSILON = 1e-5


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def plain_delta_net(qkvz, ba, weights, shape):
    """The output for one whole sequence, [tokens, value_width]."""
    qkvz, ba = qkvz.astype(np.float64), ba.astype(np.float64)
    conv, a_log, dt_bias, gain = (np.asarray(x, np.float64) for x in weights)
    padded = np.pad(qkvz[:, : shape.channels], ((shape.taps - 1, 0), (0, 0)))
    state, rows = np.zeros((shape.value_heads, shape.key_size, shape.value_size)), []
    for token, (b, a) in enumerate(ba.reshape(len(ba), 2, -1)):
        mixed = silu((padded[token : token + shape.taps].T * conv.reshape(-1, shape.taps)).sum(1))
        both = mixed[: 2 * shape.key_width].reshape(2, shape.key_heads, -1)
        both /= np.sqrt((both**2).sum(axis=2, keepdims=True) + 1e-6)
        query, key = both.repeat(shape.value_heads // shape.key_heads, axis=1)
        value = mixed[2 * shape.key_width :].reshape(shape.value_heads, -1)
        state *= np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias))[:, None, None]
        delta = (value - np.einsum("hk,hkv->hv", key, state)) / (1 + np.exp(-b))[:, None]
        state += key[:, :, None] * delta[:, None]
        out = np.einsum("hk,hkv->hv", query, state) / np.sqrt(shape.key_size)
        rows.append(out / np.sqrt((out**2).mean(axis=1, keepdims=True) + EPSILON) * gain)
    return np.reshape(rows, (len(rows), -1)) * silu(qkvz[:, shape.channels :])


@functools.cache
def program_of(kernels):
    return jax.jit(kernels.gated_delta_net, static_argnums=(6, 7), donate_argnums=3)


def argument_types(kernels, shape, *, bucket, spans, states):
    def array(*sizes, dtype=np.float32):
        return jax.ShapeDtypeStruct(sizes, dtype)

    whole = functools.partial(array, dtype=np.int32)
    sizes = (shape.channels * shape.taps, shape.value_heads, shape.value_heads, shape.value_size)
    return (
        array(bucket, shape.channels + shape.value_width, dtype=kernels.dtype),
        array(bucket, 2 * shape.value_heads),
        DeltaNetWeights(*map(array, sizes)),
        jax.tree.map(lambda x: array(states, *x.shape), kernels.state_type(shape)),
        Spans(whole(), whole(spans + 1), whole(bucket), whole(spans, 1)),
        whole(spans, 2),
        shape,
        EPSILON,
    )


class Layer:
    """Random weights and sequences, and states in which all that is unwritten is NaN."""

    def __init__(self, kernels, shape, lengths, *, bucket, spans, states=12, dtype=np.float32):
        self.kernels, self.shape, self.bucket, self.spans = kernels, shape, bucket, spans
        rng = np.random.default_rng(0)

        def normal(*sizes):
            return rng.standard_normal(sizes, np.float32)

        # The heads range from one that remembers hundreds of tokens to one that forgets at once.
        a_log = np.linspace(-6, 1, shape.value_heads, dtype=np.float32)
        self.weights = DeltaNetWeights(
            normal(shape.channels * shape.taps) / 2,
            a_log,
            normal(shape.value_heads),
            1 + normal(shape.value_size) / 4,
        )
        self.qkvz = [normal(n, shape.channels + shape.value_width).astype(dtype) for n in lengths]
        self.ba = [normal(n, 2 * shape.value_heads) for n in lengths]
        self.outputs = [np.full((n, shape.value_width), np.nan, np.float32) for n in lengths]
        self.states = jax.tree.map(
            lambda x: jax.device_put(np.full((states, *x.shape), np.nan, x.dtype)),
            kernels.state_type(shape),
        )

    def step(self, *pieces):
        """Each piece is a sequence, its first and end positions, and the states to read and write.
        Checks that no other state changes."""
        qkvz, ba = (
            np.full((self.bucket, x[0].shape[1]), np.nan, x[0].dtype) for x in (self.qkvz, self.ba)
        )
        positions, starts = np.zeros(self.bucket, np.int32), np.zeros(self.spans + 1, np.int32)
        indices = np.zeros((self.spans, 2), np.int32)
        for span, (sequence, first, end, *pair) in enumerate(pieces):
            starts[span + 1 :] += end - first
            own, indices[span] = slice(*starts[span : span + 2]), pair
            qkvz[own], ba[own] = self.qkvz[sequence][first:end], self.ba[sequence][first:end]
            positions[own] = range(first, end)
        spans = Spans(np.int32(len(pieces)), starts, positions, np.zeros((self.spans, 1), np.int32))
        before = [np.array(x) for x in self.states]
        output, self.states = program_of(self.kernels)(
            qkvz, ba, self.weights, self.states, spans, indices, self.shape, EPSILON
        )
        assert output.dtype == qkvz.dtype
        output = np.asarray(output)
        for span, (sequence, first, end, *_) in enumerate(pieces):
            self.outputs[sequence][first:end] = output[starts[span] : starts[span + 1]]
        for old, new in zip(before, self.states, strict=True):
            kept = np.setdiff1d(range(len(old)), indices[: len(pieces), 1])
            np.testing.assert_array_equal(np.array(new)[kept], old[kept])

    def check(self, *sequences, tolerance=1e-4):
        for each in sequences or range(len(self.outputs)):
            expected = plain_delta_net(self.qkvz[each], self.ba[each], self.weights, self.shape)
            np.testing.assert_allclose(self.outputs[each], expected, tolerance, tolerance)

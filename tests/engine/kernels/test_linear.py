import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels.interface import Gate, Matrix, RmsNorm
from slipstream_engine.quantization import quantize_int8


def packed(kernels, values, scales):
    layout = kernels.pack(values)
    assert layout.shape == kernels.packed_shape(*values.shape, values.dtype)
    outputs, inputs = values.shape
    return Matrix(values=jnp.asarray(layout), scales=scales, outputs=outputs, inputs=inputs)


def linear(kernels, x, matrix, live=None, prologue=None):
    run = jax.jit(lambda x, matrix, live: kernels.linear(x, matrix, live, prologue))
    return np.asarray(run(x, matrix, np.int32(len(x) if live is None else live)))


def rounding_steps(kernels, x):
    """For each activation, the distance between the values that its variant can hold."""
    if kernels.name == "reference" or not kernels.layout.levels:
        return np.zeros_like(x)
    group, levels = kernels.layout.group, kernels.layout.levels
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], group), axis=1)
    return np.repeat(peaks, group, axis=1)[:, : x.shape[1]] / levels


@pytest.mark.parametrize("prologue", ["none", "norm", "silu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (7, 50, 37), (13, 1100, 70), (150, 2560, 48)]
)
def test_int8_matmul_is_within_rounding_of_float64(kernels_for, rows, inputs, outputs, prologue):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(rows)
    values, scales = quantize_int8(rng.normal(size=(outputs, inputs)))
    width = inputs if prologue in ("none", "norm") else 2 * inputs
    x = rng.standard_t(3, (rows, width)).astype(np.float32)
    gain = rng.normal(size=inputs).astype(np.float32)
    exact = x.astype(np.float64)
    if prologue == "norm":
        exact = exact / np.sqrt((exact**2).mean(axis=1, keepdims=True) + 0.1) * gain
    gate, up = exact[:, :inputs], exact[:, inputs:]
    if prologue == "silu":
        exact = gate / (1 + np.exp(-gate)) * up
    if prologue == "gelu_tanh":
        exact = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    given = {"none": None, "norm": RmsNorm(gain, 0.1)}.get(prologue, Gate(prologue))

    found = linear(kernels, x, packed(kernels, values, scales), prologue=given)

    weights = values * scales[:, None].astype(np.float64)
    # Six standard deviations of uniform rounding, and float32's own error.
    noise = np.sqrt(rounding_steps(kernels, exact) ** 2 / 12 @ weights.T**2)
    allowed = 6 * noise + 2e-6 * (np.abs(exact) @ np.abs(weights.T))
    assert (np.abs(found - exact @ weights.T) <= allowed).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_float_weights(kernels_for, dtype):
    kernels, rng = kernels_for(dtype), np.random.default_rng(0)
    weights, x = (
        rng.normal(size=(45, 1100)).astype(dtype),
        rng.normal(size=(13, 1100)).astype(dtype),
    )
    matrix, exact = packed(kernels, weights, None), weights.astype(np.float64)
    found = kernels.linear(jnp.float32(x), matrix, np.int32(13), float32=True)
    np.testing.assert_allclose(found, x.astype(np.float64) @ exact.T, atol=2e-4)
    rows = np.array([44, 0, 17])
    np.testing.assert_array_equal(np.float64(kernels.lookup(matrix, rows)), exact[rows])


def test_the_largest_products_neither_saturate_nor_overflow(kernels_for):
    kernels = kernels_for(np.float32)
    values = np.repeat(np.int8([[127], [-127]]), 4096, axis=1)
    x = np.repeat(np.float32([[1], [-1]]), 4096, axis=1)
    found = linear(kernels, x, packed(kernels, values, np.ones(2, np.float32)))
    np.testing.assert_allclose(found, 127 * 4096 * np.array([[1, -1], [-1, 1]]), rtol=1e-5)


def test_zeros_stay_zeros_and_a_bad_row_spoils_only_itself(kernels_for):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    weights = rng.normal(size=(20, 96))
    weights[5] = 0
    x = rng.normal(size=(6, 96)).astype(np.float32)
    x[0], x[1, 40], x[2, 3], x[5] = 0, np.nan, np.inf, np.nan  # The last row is padding.
    found = linear(kernels, x, packed(kernels, *quantize_int8(weights)), live=5)
    assert (found[0] == 0).all() and (found[3:5, 5] == 0).all()
    assert not np.isfinite(found[1:3, :5]).any()
    np.testing.assert_allclose(found[3:5], x[3:5] @ weights.T, atol=0.5)


def test_a_row_gets_the_same_bits_alone_and_in_a_batch(kernels_for):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    if kernels.name == "reference":
        pytest.skip("XLA chooses its own order of summing for each shape")
    matrix = packed(kernels, *quantize_int8(rng.normal(size=(40, 1200))))
    x = rng.normal(size=(17, 1200)).astype(np.float32)
    alone = [linear(kernels, x[row : row + 1], matrix)[0] for row in (0, 9, 16)]
    np.testing.assert_array_equal(linear(kernels, x, matrix)[[0, 9, 16]], alone)


def test_lookup_reads_rows_back_from_the_packed_layout(kernels_for):
    kernels = kernels_for(np.float32)
    values, scales = quantize_int8(np.random.default_rng(0).normal(size=(70, 50)))
    rows = np.array([69, 0, 33, 33, 15])
    found = kernels.lookup(packed(kernels, values, jnp.asarray(scales)), jnp.asarray(rows))
    np.testing.assert_array_equal(found, values[rows] * scales[rows, None])

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels.interface import GatedActivation, RmsNorm
from slipstream_engine.quantization import Tensor, quantize
from tests.support.recipes import as_floats, packed, rotated

RECIPES = ["int8", "w8a8", "int4"]


def linear(kernels, x, matrix, live=None, **fused):
    run = jax.jit(lambda x, matrix, live: kernels.linear(x, matrix, live, **fused))
    return np.asarray(run(x, matrix, np.int32(len(x) if live is None else live)))


def rounding_steps(kernels, x, recipe):
    """For each activation, the distance between the values that its variant can hold."""
    if kernels.name == "portable" or (kernels.name == "reference" and recipe != "w8a8"):
        return np.zeros_like(x)
    if kernels.name in ("avx2", "avx512") and recipe != "int4":
        return bundle_steps(x)
    group = {"int8": 16, "w8a8": x.shape[1], "int4": 32}[recipe]
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], group), axis=1)
    return np.repeat(peaks, group, axis=1)[:, : x.shape[1]] / 127


def bundle_steps(x):
    """A bundle is every other pair of eight. Neither sign's levels may add up past 128."""
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 8))).reshape(len(x), -1, 2, 2, 2)
    sums = [np.maximum(sign * padded, 0).sum(axis=(2, 4), keepdims=True) for sign in (1, -1)]
    loads = np.broadcast_to(np.maximum(*sums), padded.shape).reshape(len(x), -1)[:, : x.shape[1]]
    return (loads + loads.max(axis=1, keepdims=True) / 254) / 126


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 32), (7, 50, 37), (13, 1100, 70), (250, 2560, 48)]
)
def test_a_matmul_is_within_rounding_of_float64(kernels_for, rows, inputs, outputs, recipe, normed):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(rows)
    tensor = quantize(rng.normal(size=(outputs, inputs)), recipe)
    x = rng.standard_t(3, (rows, inputs)).astype(np.float32)
    gain = rng.normal(size=inputs).astype(np.float32)
    exact = x.astype(np.float64)
    if normed:
        exact = exact / np.sqrt((exact**2).mean(axis=1, keepdims=True) + 0.1) * gain

    found = linear(kernels, x, packed(kernels, tensor), norm=RmsNorm(gain, 0.1) if normed else None)

    weights = as_floats(tensor)
    exact = np.pad(exact, ((0, 0), (0, weights.shape[1] - inputs)))
    exact = rotated(exact) if recipe == "w8a8" else exact
    # Six standard deviations of uniform rounding, and float32's own error.
    noise = np.sqrt(rounding_steps(kernels, exact, recipe) ** 2 / 12 @ weights.T**2)
    allowed = 6 * noise + 2e-6 * (np.abs(exact) @ np.abs(weights.T))
    assert (np.abs(found - exact @ weights.T) <= allowed).all()


# Unless its width fills whole blocks, a gate's second half starts inside a block of weights.
@pytest.mark.parametrize(
    ("recipe", "activation", "width"),
    [
        ("w8a8", "silu", 64),
        ("w8a8", "gelu_tanh", 75),
        ("int8", None, 37),
        ("int4", "silu", 45),
        ("none", "silu", 3),
        ("int8", "swigluoai", 45),
    ],
)
def test_the_bias_the_gate_and_the_residual_follow_the_product(
    kernels_for, recipe, activation, width
):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    weights = rng.normal(size=(2 * width if activation else width, 100)).astype(np.float32)
    matrix = packed(kernels, quantize(weights, recipe))
    x = np.float32(rng.normal(size=(27, 100)) * np.geomspace(0.01, 30, 27)[:, None])
    bias, residual = (np.float32(rng.normal(size=size)) for size in (len(weights), (27, width)))
    gate = activation and GatedActivation(activation, alpha=1.702, limit=7.0)

    found = linear(kernels, x, matrix, bias=bias, gate=gate, residual=residual)

    exact = linear(kernels, x, matrix).astype(np.float64) + bias
    if activation == "swigluoai":
        y, up = np.split(exact, 2, axis=1)
        y, up = y.clip(None, 7), up.clip(-7, 7)
        exact = (up + 1) * y * (1 + np.tanh(1.702 * y / 2)) / 2
    elif activation:
        y, up = np.split(exact, 2, axis=1)
        gelu = np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)
        exact = y * (1 + np.tanh(y / 2 if activation == "silu" else gelu)) / 2 * up
    np.testing.assert_allclose(found, residual + exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_float_weights(kernels_for, dtype):
    kernels, rng = kernels_for(dtype), np.random.default_rng(0)
    weights, x = (
        rng.normal(size=(45, 1100)).astype(dtype),
        rng.normal(size=(13, 1100)).astype(dtype),
    )
    matrix, exact = packed(kernels, Tensor("none", weights)), weights.astype(np.float64)
    found = kernels.linear(jnp.float32(x), matrix, np.int32(13), float32=True)
    np.testing.assert_allclose(found, x.astype(np.float64) @ exact.T, atol=2e-4)
    rows = np.array([44, 0, 17])
    np.testing.assert_array_equal(np.float64(kernels.lookup(matrix, rows)), exact[rows])


@pytest.mark.parametrize("group", [32, 64, 128])
def test_four_bits_with_a_checkpoints_own_groups_and_zero_points(kernels_for, group):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    values, groups = rng.integers(-8, 8, (70, 384), np.int8), (70, 384 // group)
    scales, zeros = np.float32(rng.normal(size=groups)), rng.integers(-128, 128, groups, np.int8)
    tensor = Tensor(f"int4-g{group}", values, scales, zeros)
    x = np.float32(rng.integers(-127, 128, (7, 384)))
    x[:, ::32] = 127  # So no variant's rounding changes them.
    found = linear(kernels, x, packed(kernels, tensor))
    np.testing.assert_allclose(found, x @ as_floats(tensor).T, rtol=1e-5, atol=0.02)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_mxfp4_is_exact(kernels_for, dtype):
    kernels, rng = kernels_for(dtype), np.random.default_rng(0)
    values, scales = (
        rng.integers(-7, 8, (70, 96), np.int8),
        rng.integers(125, 130, (70, 3), np.uint8),
    )
    x = np.float32(rng.integers(-127, 128, (7, 96)))
    x[:, ::32] = 127  # So no variant's rounding changes them.
    # These take each partial sum to its extreme, and the scales far to both sides.
    values[:4] = 7 * np.tile([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [-1, -1, 1, 1]], 24)
    x[:4], scales[4], scales[5] = 127 * np.sign(values[:4]), 20, 230
    tensor = Tensor("mxfp4", values, scales)
    found = linear(kernels, x, packed(kernels, tensor), float32=True)
    np.testing.assert_array_equal(found, x @ as_floats(tensor).T)


def test_the_largest_products_neither_saturate_nor_overflow(kernels_for):
    kernels = kernels_for(np.float32)
    values = np.repeat(np.int8([[127], [-127], [1]]), 4096, axis=1)
    x = np.repeat(np.float32([[1], [-1]]), 4096, axis=1)
    found = linear(kernels, x, packed(kernels, Tensor("int8", values, np.ones(3, np.float32))))
    # The last column is the sum of the activations as they were rounded.
    np.testing.assert_allclose(found[:, 2], [4096, -4096], rtol=1 / 62)
    np.testing.assert_allclose(found[:, :2], found[:, 2:] * [127, -127], rtol=1e-5)


@pytest.mark.parametrize("recipe", ["int8", "w8a8"])
def test_weights_that_follow_the_signs_of_a_row_overflow_no_partial_sum(kernels_for, recipe):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    x = rng.uniform(0.5, 1, (32, 4096)) * rng.choice([-1, 1], (32, 4096))
    x[:8] = np.abs(x[:8])
    x[8:16] *= rng.random((8, 4096)) < 0.3
    values = np.int8(127 * np.sign(np.concatenate([x, -x])))
    matrix = packed(kernels, Tensor(recipe, values, np.ones(64, np.float32)))
    # The rotation is its own inverse, so the kernel then rounds x itself.
    found = linear(kernels, np.float32(rotated(x) if recipe == "w8a8" else x), matrix)
    exact = x @ values.T.astype(np.float64)
    assert (np.abs(found - exact) < 0.003 * np.abs(exact).max(axis=1, keepdims=True)).all()


def test_a_row_longer_than_an_integer_can_sum(kernels_for):
    kernels = kernels_for(np.float32)
    if kernels.name == "reference":
        pytest.skip("XLA sums a whole row at once")
    values = np.repeat(np.int8([[127], [-127]]), 140_032, axis=1)
    matrix = packed(kernels, Tensor("w8a8", values, np.ones(2, np.float32)))
    x = np.tile(np.float32(rotated(np.ones((2, 64)) * [[1], [-2]])), 140_032 // 64)
    expected = 127 * 140_032 * np.array([[1, -1], [-2, 2]])
    np.testing.assert_allclose(linear(kernels, x, matrix), expected, rtol=1 / 62)


def test_the_extremes_of_int4_neither_saturate_nor_overflow(kernels_for):
    kernels = kernels_for(np.float32)
    values = np.repeat(np.int8([[7], [-8]]), 4096, axis=1)
    x = np.repeat(np.float32([[1], [-1]]), 4096, axis=1)
    zeros = np.repeat(np.int8([[-128], [112]]), 128, axis=1)
    matrix = packed(kernels, Tensor("int4", values, np.ones((2, 128), jnp.bfloat16), zeros))
    expected = 4096 * np.array([[15, -15], [-15, 15]])
    np.testing.assert_allclose(linear(kernels, x, matrix), expected, rtol=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_zeros_stay_zeros_and_a_bad_row_spoils_only_itself(kernels_for, recipe):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    weights = rng.normal(size=(20, 96))
    weights[5] = 0
    x = rng.normal(size=(6, 96)).astype(np.float32)
    x[0], x[1, 40], x[2, 3], x[5] = 0, np.nan, np.inf, np.nan  # The last row is padding.
    found = linear(kernels, x, packed(kernels, quantize(weights, recipe)), live=5)
    assert (found[0] == 0).all() and (found[3:5, 5] == 0).all()
    assert not np.isfinite(found[1:3, :5]).any()
    np.testing.assert_allclose(found[3:5], x[3:5] @ weights.T, atol=3 if recipe == "int4" else 0.5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_row_gets_the_same_bits_alone_and_in_a_batch(kernels_for, recipe):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    if kernels.name == "reference":
        pytest.skip("XLA chooses its own order of summing for each shape")
    matrix = packed(kernels, quantize(rng.normal(size=(40, 1200)), recipe))
    x = rng.normal(size=(17, 1200)).astype(np.float32)
    fused = {"norm": RmsNorm(x[0], 0.1), "gate": GatedActivation("silu")}
    alone = [linear(kernels, x[row : row + 1], matrix, **fused)[0] for row in (0, 9, 16)]
    np.testing.assert_array_equal(linear(kernels, x, matrix, **fused)[[0, 9, 16]], alone)


def test_a_rotated_row_is_looked_up_alike_alone_and_in_a_batch(kernels_for):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    if kernels.name == "reference":
        pytest.skip("XLA chooses its own order of summing for each shape")
    matrix, lookup = packed(kernels, quantize(rng.normal(size=(70, 64)), "w8a8")), kernels.lookup
    alone, together = (jax.jit(lookup)(matrix, np.arange(rows)) for rows in (1, 70))
    np.testing.assert_array_equal(alone, together[:1])


def test_lookup_reads_rows_back_from_the_packed_layout(kernels_for):
    kernels = kernels_for(np.float32)
    weights = np.random.default_rng(0).normal(size=(70, 50))
    _, values, scales, _ = tensor = quantize(weights, "int8")
    rows = np.array([69, 0, 33, 33, 15])
    found = kernels.lookup(packed(kernels, tensor), jnp.asarray(rows))
    np.testing.assert_array_equal(found, values[rows] * scales[rows, None])
    turned_back = kernels.lookup(packed(kernels, quantize(weights, "w8a8")), jnp.asarray(rows))
    np.testing.assert_allclose(turned_back[:, :50], weights[rows], atol=0.03)

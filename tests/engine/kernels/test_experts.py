"""Routing and the grouped matmul, against NumPy and against `linear`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from slipstream_engine.kernels.interface import GatedActivation, RmsNorm
from slipstream_engine.quantization import quantize
from tests.support.recipes import packed


def experts_of(kernels, rng, count, shape, recipe):
    """Each expert's own matrix, and their stack."""
    each = [packed(kernels, quantize(rng.normal(size=shape), recipe)) for _ in range(count)]
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)
    return each, dataclasses.replace(stack, experts=count)


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_best_experts_and_their_weights(kernels_for, renormalize):
    logits = np.random.default_rng(0).normal(0, 30, (9, 37)).astype(np.float32)
    logits[1], logits[6, 5], logits[7:] = 0, np.nan, np.nan
    route = jax.jit(
        lambda x: kernels_for(np.float32).topk_softmax(x, 7, 4, renormalize=renormalize)
    )
    choices, weights = map(np.asarray, route(logits))

    best = np.argsort(-logits[:6], axis=1, kind="stable")[:, :4]
    expected = np.take_along_axis(scipy.special.softmax(np.float64(logits[:6]), axis=1), best, 1)
    expected /= expected.sum(axis=1, keepdims=True) if renormalize else 1
    np.testing.assert_array_equal(choices[:6], best)
    np.testing.assert_allclose(weights[:6], expected, atol=1e-5)
    assert ((choices[6] >= 0) & (choices[6] < 37)).all() and (choices[7:] == -1).all()


@pytest.mark.parametrize(
    ("recipe", "rows"), [("none", 450), ("int8", 1), ("w8a8", 300), ("int4", 13), ("mxfp4", 20)]
)
def test_each_row_meets_its_own_experts_however_uneven_their_load(kernels_for, recipe, rows):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    ups, up = experts_of(kernels, rng, 5, (2 * 45, 1100), recipe)
    downs, down = experts_of(kernels, rng, 5, (70, 45), recipe)
    x, residual = (np.float32(rng.normal(size=(rows, width))) for width in (1100, 70))
    weights = np.float32(rng.random((rows, 3)))
    # Every row chooses expert 4, and none expert 2. The other shards have experts -3 and 5.
    choices = np.int32([[4, *rng.choice([-3, 0, 1, 3, 5], 2, replace=False)] for _ in range(rows)])
    norm, gate = RmsNorm(x[0], 0.1), GatedActivation("silu")
    up_bias, down_bias = (np.float32(rng.normal(size=(5, width))) for width in (90, 70))

    @jax.jit
    def run(x, up, down, choices):
        wide = kernels.grouped_linear(x, up, choices, norm, bias=up_bias, gate=gate)
        summed = {"weights": weights, "residual": residual}
        return wide, kernels.grouped_linear(wide, down, choices, bias=down_bias, **summed)

    wide, found = map(np.asarray, run(x, up, down, choices))

    linear, expected = jax.jit(kernels.linear, static_argnames="gate"), np.float64(residual)
    normed = jax.jit(lambda matrix, b: kernels.linear(x, matrix, rows, norm, bias=b, gate=gate))
    for expert in (0, 1, 3, 4):
        row, choice = np.nonzero(choices == expert)
        own = np.asarray(normed(ups[expert], up_bias[expert]))[row]
        np.testing.assert_allclose(wide[row, choice], own, rtol=1e-4, atol=1e-2)
        inputs = np.zeros((rows, 45), np.float32)
        inputs[row] = wide[row, choice]
        narrow = np.asarray(linear(inputs, downs[expert], rows))[row] + down_bias[expert]
        expected[row] += weights[row, choice, None] * narrow
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (jnp.bfloat16, 0.15)])
def test_padding_and_experts_that_nobody_chose_spoil_nothing(kernels_for, dtype, tolerance):
    kernels, rng = kernels_for(dtype), np.random.default_rng(0)
    weights = np.float32(rng.normal(size=(3, 40, 50)))
    weights[1] = np.nan
    each = [packed(kernels, quantize(matrix, "none")) for matrix in weights]
    stack = dataclasses.replace(jax.tree.map(lambda *x: jnp.stack(x), *each), experts=3)
    x, shares = np.float32(rng.normal(size=(4, 50))), np.float32(rng.random((4, 2)))
    x[2:], shares[2:] = np.nan, np.nan
    run = jax.jit(lambda x, choices: kernels.grouped_linear(x, stack, choices, weights=shares))

    found = run(x, np.int32([[2, 0], [0, 2], [-1, -1], [-1, -1]]))

    expected = np.einsum("rk,ri,rkoi->ro", shares[:2], x[:2], weights[[[2, 0], [0, 2]]])
    np.testing.assert_allclose(np.float32(found[:2]), expected, atol=tolerance)
    assert not np.any(run(x, np.full((4, 2), 3, np.int32)))


@pytest.mark.parametrize("recipe", ["w8a8", "int4"])
def test_a_row_gets_the_same_bits_alone_and_in_a_batch(kernels_for, recipe):
    kernels, rng = kernels_for(np.float32), np.random.default_rng(0)
    if kernels.name == "reference":
        pytest.skip("XLA chooses its own order of summing for each shape")
    up, down = (experts_of(kernels, rng, 6, x, recipe)[1] for x in ((80, 100), (100, 40)))
    x = np.float32(rng.normal(size=(90, 100)))

    @jax.jit
    def run(x):
        choices, weights = kernels.topk_softmax(x[:, :6], len(x), 3, renormalize=True)
        wide = kernels.grouped_linear(x, up, choices, gate=GatedActivation("silu"))
        return kernels.grouped_linear(wide, down, choices, weights=weights, residual=x)

    np.testing.assert_array_equal(run(x), np.concatenate([run(row[None]) for row in x]))

"""The recipes, by themselves and through the whole decoder."""

import numpy as np
import pytest

from slipstream_engine.kernels.cpu.build import runnable_variants
from slipstream_engine.quantization import quantize
from tests.reference import from_transformers
from tests.support import tiny_model
from tests.support.recipes import as_floats, rotated
from tests.support.scoring import score

TINY = from_transformers()["tiny"]
WEIGHTS = np.random.default_rng(0).standard_t(5, size=(300, 704)) * np.arange(300)[:, None]


@pytest.mark.parametrize("recipe", ["int8", "w8a8"])
def test_each_channel_rounds_to_its_own_nearest_step(recipe):
    _, values, scales, _ = tensor = quantize(WEIGHTS, recipe)
    assert not values[0].any() and (np.abs(values[1:]).max(axis=1) == 127).all()
    exact = rotated(WEIGHTS) if recipe == "w8a8" else WEIGHTS
    assert (np.abs(as_floats(tensor) - exact) <= 0.5001 * scales[:, None]).all()


def between_extremes(weights):
    """Plain rounding to 16 levels from each group's lowest weight to its highest."""
    groups = weights.reshape(-1, 32)
    lowest, steps = groups.min(axis=1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    return (np.rint((groups - lowest) / steps) * steps + lowest).reshape(weights.shape)


def test_int4_beats_rounding_between_the_extremes():
    tensor, weights = quantize(WEIGHTS, "int4"), WEIGHTS[1:]
    assert (tensor.values.min(), tensor.values.max()) == (-8, 7) and not as_floats(tensor)[0].any()
    found, plain = as_floats(tensor)[1:], between_extremes(weights)
    assert ((found - weights) ** 2).sum() < 0.9 * ((plain - weights) ** 2).sum()


def test_int4_takes_the_nearest_level_under_the_stored_scale_and_zero_point():
    tensor = quantize(WEIGHTS, "int4")
    found = np.abs(as_floats(tensor) - WEIGHTS)
    for step in (-1, 1):
        other = as_floats(tensor._replace(values=(tensor.values + step).clip(-8, 7)))
        assert (found <= 1.0001 * np.abs(other - WEIGHTS)).all()


def test_int4_spares_small_columns_whose_inputs_are_large():
    rng, sizes = np.random.default_rng(1), np.ones(256)
    sizes[5::64] = 0.1
    weights, inputs = rng.normal(size=(600, 256)) * sizes, rng.normal(size=(256, 50))
    inputs[5::64] *= 30
    found, plain = as_floats(quantize(weights, "int4")), between_extremes(weights)
    assert (((found - weights) @ inputs) ** 2).sum() < 0.2 * (
        ((plain - weights) @ inputs) ** 2
    ).sum()


@pytest.mark.parametrize("size", [1e-30, 1, 3.3e38])
@pytest.mark.parametrize("inputs", [1, 33, 64])
def test_int4_keeps_constant_one_signed_and_lone_weights_of_any_size(inputs, size):
    ramp, lone = np.linspace(0, 1, inputs), np.eye(inputs)[0]
    flat = [0 * ramp, 0 * ramp + 1, 0 * ramp - 0.3, 1 - ramp / 1000, lone, -lone]
    weights = np.array([*flat, ramp, -ramp, 0.5 + ramp / 2, np.cos(9 * ramp)]) * size
    found = as_floats(quantize(weights.astype(np.float32), "int4"))
    error = np.abs(found[:, :inputs] - weights) / size
    assert not found[0].any() and error[: len(flat)].max() < 0.01 and error.max() < 0.1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 1])  # Only the first is among those that size the columns.
def test_int4_refuses_weights_that_are_not_finite(row, bad):
    weights = np.ones((600, 40), np.float32)
    weights[row, 35] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize(weights, "int4")


def errors(folder, **options):
    logprobs = score(folder, ids=TINY["ids"][:-1], **options)
    assert np.isfinite(logprobs).all()
    return np.abs(logprobs[range(len(logprobs)), TINY["ids"][1:]] - TINY["logprobs"])


def variants(*quick):
    every = ["reference", *runnable_variants()]
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in every]


@pytest.mark.parametrize("kernels", variants("reference", runnable_variants()[0]))
@pytest.mark.parametrize(("recipe", "bound"), [("w8a8", 0.08), ("int4", 0.5)])
def test_a_recipe_stays_close_with_rows_channels_and_heads_of_zeros(
    tiny_folder, recipe, bound, kernels
):
    found = errors(tiny_folder, quantization=recipe, cpu_kernels=kernels, dtype="bfloat16")
    assert 1e-4 < found.mean() < bound


@pytest.mark.parametrize(
    ("recipe", "kernels"),
    [pytest.param("w8a8", "portable", marks=pytest.mark.slow), ("int4", "reference")],
)
def test_shards_that_cut_through_groups_compute_the_same(tmp_path, recipe, kernels):
    """Four shards hold 24 and 25 inputs each. These kernels do not round activations."""
    folder, options = tiny_model.write(tmp_path), {"quantization": recipe, "cpu_kernels": kernels}
    whole, split = (score(folder, tensor_parallel_size=size, **options) for size in (1, 4))
    np.testing.assert_allclose(split, whole, atol=1e-4)

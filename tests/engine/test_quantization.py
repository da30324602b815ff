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


def test_int4_beats_rounding_to_a_scale_from_the_largest_weight():
    tensor, groups = quantize(WEIGHTS, "int4"), WEIGHTS[1:].reshape(-1, 32)
    assert (tensor.values.min(), tensor.values.max()) == (-8, 7) and not as_floats(tensor)[0].any()
    steps = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1) / -8
    plain = np.rint(groups / steps).clip(-8, 7) * steps
    found = as_floats(tensor)[1:].reshape(-1, 32)
    assert ((found - groups) ** 2).sum() < 0.97 * ((plain - groups) ** 2).sum()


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

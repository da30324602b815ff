"""The reference and the C++ kernels, against dense attention in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans
from tests.support.ragged import Batches, Case

SHAPES = [
    {"heads": 6, "kv_heads": 2, "head_size": 64, "page_size": 16},
    {"heads": 2, "kv_heads": 2, "head_size": 12, "page_size": 32, "window": 70, "seed": 1},
    {"heads": 6, "kv_heads": 2, "head_size": 16, "page_size": 16, "window": 9, "sinks": True},
    {"heads": 7, "kv_heads": 1, "head_size": 80, "page_size": 16, "soft_cap": 1.5, "seed": 2},
]
FORMS = [{}, {"dtype": "bfloat16"}, {"int8": True}]


WIDE = [  # As in Gemma 4's full layers.
    pytest.param(
        Case(heads=8, kv_heads=1, head_size=512, page_size=16, tokens=48, **form),
        marks=pytest.mark.slow,
    )
    for form in FORMS[1:]
]


@pytest.mark.parametrize("case", [Case(**a, **b) for a in SHAPES for b in FORMS] + WIDE, ids=str)
def test_paged_attention(kernels_for, case):
    kernels, batches = kernels_for(case.dtype), Batches(case)
    found = batches.through(kernels, None if kernels.name == "reference" else np.float32)
    tolerance = 4e-2 if case.int8 or case.dtype == "bfloat16" else 1e-5
    np.testing.assert_allclose(found, batches.dense(), atol=tolerance)
    assert np.abs(found - batches.dense()).mean() < tolerance / 10


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("shape", SHAPES[:2], ids=["plain", "window"])
def test_a_token_gets_the_same_bits_however_its_sequence_is_chunked(kernels_for, shape, form):
    case = Case(**shape, **form)
    kernels, batches = kernels_for(case.dtype), Batches(case)
    if kernels.name == "reference":
        pytest.skip("XLA chooses its own order of summing for each shape")
    # Scores that keep growing move the softmax's base in most blocks.
    batches.qkv[0] *= np.linspace(1, 9, len(batches.qkv[0])).astype(case.dtype)[:, None, None]

    def in_chunks(*counts):
        firsts = np.cumsum([0, *counts[:-1]])
        batches.steps = [[(0, first, n)] for first, n in zip(firsts, counts, strict=True)]
        return batches.through(kernels, np.float32)

    whole = in_chunks(160)
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(in_chunks(1, 2, 57, 9, 1, 1, 50, 5, 3, 31), whole)


def test_a_page_outside_the_cache_is_an_error_and_not_a_wild_write(kernels_for):
    kernels = kernels_for(np.float32)
    if kernels.name == "reference":
        pytest.skip("XLA checks its own bounds")
    pages = Pages(jnp.zeros((2, *kernels.page_type(1, 16, 16, int8=False).entries.shape)), None)
    spans = Spans(np.int32(1), np.int32([0, 1]), np.int32([0]), np.int32([[2]]))
    rotation = Rotation(jnp.ones((1, 8)), jnp.zeros((1, 8)))
    with pytest.raises(Exception, match="outside the batch or the cache"):
        jax.block_until_ready(kernels.attend(jnp.ones((1, 48)), rotation, pages, spans, Scoring()))

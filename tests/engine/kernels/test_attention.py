"""Each kernel fills its own cache over several ragged steps, against dense attention in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels.interface import Rotation, Spans

TOKENS, SPANS = 160, 6
# How many tokens each of four sequences adds in each step: page edges, decodes beside chunks,
# chunks longer than a tile, and contexts longer than a block.
STEPS = [(15, 16, 17, 1), (1, 1, 140, 1), (1, 0, 1, 1), (47, 33, 2, 0), (1, 1, 1, 1), (0, 0, 1, 0)]


def dense_attention(qkv, angles, heads, kv_heads):
    """qkv is [tokens, heads + 2 * kv_heads, head] for a whole sequence."""
    half = qkv.shape[-1] // 2
    turned = (qkv[..., :half] + 1j * qkv[..., half:]) * np.exp(1j * angles[: len(qkv), None])
    turned = np.concatenate([turned.real, turned.imag], axis=-1)
    keys = np.repeat(turned[:, heads : heads + kv_heads], heads // kv_heads, axis=1)
    values = np.repeat(qkv[:, heads + kv_heads :], heads // kv_heads, axis=1)
    scores = np.einsum("qhd,khd->hqk", turned[:, :heads], keys) / np.sqrt(2 * half)
    weights = np.exp(scores) * np.tri(len(qkv))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)


def padded(rows, length, fill):
    rows = np.asarray(rows)
    return np.concatenate([rows, np.full((length - len(rows), *rows.shape[1:]), fill, rows.dtype)])


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 4e-2)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "page_size"),
    [(6, 2, 64, 16), (2, 2, 12, 32), (7, 1, 80, 16)],
)
def test_paged_attention(kernels_for, dtype, tolerance, heads, kv_heads, head_size, page_size):
    kernels, rng = kernels_for(dtype), np.random.default_rng(heads)
    lengths = np.sum(STEPS, axis=0)
    qkv = [rng.normal(size=(length, heads + 2 * kv_heads, head_size)) for length in lengths]
    angles = rng.uniform(0, 6, (lengths.max(), head_size // 2))
    expected = [dense_attention(sequence, angles, heads, kv_heads) for sequence in qkv]
    table = rng.permutation(4 * 11).reshape(4, 11).astype(np.int32)
    page = kernels.page_type(kv_heads, head_size, page_size)
    pages = jnp.asarray(np.full((table.size, *page.shape), np.nan, dtype).view(page.dtype))
    attend = jax.jit(kernels.attend, donate_argnums=2)

    done = np.zeros(4, int)
    for counts in STEPS:
        live = [index for index in rng.permutation(4) if counts[index]]
        tokens = [(index, done[index] + at) for index in live for at in range(counts[index])]
        positions = padded(np.int32([position for _, position in tokens]), TOKENS, 0)
        starts = np.cumsum([0, *(counts[index] for index in live)], dtype=np.int32)
        spans = Spans(
            np.int32(len(live)),
            padded(starts, SPANS + 1, len(tokens)),
            positions,
            padded(table[live], SPANS, 0),
        )
        x = padded([qkv[index][at].ravel() for index, at in tokens], TOKENS, np.nan)
        rotation = Rotation(*np.float32([np.cos(angles[positions]), np.sin(angles[positions])]))
        x = x.astype(dtype if kernels.name == "reference" else np.float32)
        found, pages = attend(x, rotation, pages, spans)
        wanted = [expected[index][at].ravel() for index, at in tokens]
        np.testing.assert_allclose(np.float32(found)[: len(tokens)], wanted, atol=tolerance)
        done += counts


def test_a_page_outside_the_cache_is_an_error_and_not_a_wild_write(kernels_for):
    kernels = kernels_for(np.float32)
    if kernels.name == "reference":
        pytest.skip("XLA checks its own bounds")
    pages = jnp.zeros((2, *kernels.page_type(1, 16, 16).shape))
    spans = Spans(np.int32(1), np.int32([0, 1]), np.int32([0]), np.int32([[2]]))
    rotation = Rotation(jnp.ones((1, 8)), jnp.zeros((1, 8)))
    with pytest.raises(Exception, match="outside the batch or the cache"):
        jax.block_until_ready(kernels.attend(jnp.ones((1, 48)), rotation, pages, spans))

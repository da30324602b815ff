"""XLA's attention is fit to serve: its work follows the contexts, and no row affects another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels import reference_attention
from slipstream_engine.kernels.interface import Pages, Rotation, Scoring, Spans
from slipstream_engine.kernels.reference_blocking import choose_xla_blocking
from slipstream_engine.planning.attention_cost import XlaAttentionCost
from slipstream_engine.planning.records import AttentionWork

TOKENS, SPANS, WIDTH, PAGE, HEAD = 256, 32, 1024, 128, 8


def step(spans, window=None, poisoned=None):
    """Each span is a first position and a length, and all its pages are the page of its number."""
    positions = np.concatenate([first + np.arange(length) for first, length in spans])
    starts = np.cumsum([0, *(length for _, length in spans)])
    table = np.tile(np.arange(SPANS)[:, None], WIDTH)
    batch = Spans(
        len(spans),
        np.pad(starts, (0, SPANS + 1 - len(starts)), "edge"),
        np.pad(positions, (0, TOKENS - len(positions))),
        table,
    )
    rng = np.random.default_rng(0)
    entries = rng.normal(size=(SPANS, PAGE, 2 * HEAD)).astype(np.float32)
    if poisoned is not None:
        entries[poisoned] = np.nan
    rotation = Rotation(jnp.ones((TOKENS, HEAD // 2)), jnp.zeros((TOKENS, HEAD // 2)))
    qkv = rng.normal(size=(TOKENS, 4 * HEAD)).astype(np.float32)
    attend = jax.jit(lambda *x: reference_attention.attend(*x, Scoring(window=window))[0])
    return np.asarray(attend(qkv, rotation, Pages(entries, None), batch))[: len(positions)]


@pytest.mark.parametrize(("window", "decode_turns", "chunk_turns"), [(None, 11, 9), (200, 2, 3)])
def test_it_reads_the_blocks_in_use_and_is_priced_for_them(
    monkeypatch, window, decode_turns, chunk_turns
):
    attend_blocks, turns = reference_attention._attend_blocks, []

    def counting(queries, *others):
        jax.debug.callback(lambda: turns.append(queries.shape[1]))
        return attend_blocks(queries, *others)

    monkeypatch.setattr(reference_attention, "_attend_blocks", counting)
    spans = [(40_000, 1), (1_900, 200), *[(100, 1)] * 30]
    step(spans, window)
    jax.effects_barrier()
    # With every span as long as the longest, the decodes would take 313 turns.
    assert (turns.count(1), turns.count(128)) == (decode_turns, chunk_turns)

    work = AttentionWork(1, window, has_window_table=False, page_bytes=0, blockings={})
    blocking = choose_xla_blocking(TOKENS, (SPANS, WIDTH), 2, 1, HEAD, PAGE)
    monkeypatch.setattr(XlaAttentionCost, "_iteration", lambda self, keys, queries: queries)
    priced = XlaAttentionCost(work, blocking, None, 0).of_spans(spans)
    assert np.ceil(priced) == sum(turns)


def test_a_sequence_of_nan_leaves_the_others_of_its_turn_alone():
    spans = [(300, 1), (500, 1), (5, 1)]
    clean, poisoned = step(spans), step(spans, poisoned=1)
    assert np.isnan(poisoned[1]).all() and np.isfinite(clean).all()
    np.testing.assert_array_equal(poisoned[[0, 2]], clean[[0, 2]])

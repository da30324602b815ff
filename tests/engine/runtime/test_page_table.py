"""The page table that the kernels get, against the plan's own pages."""

import jax
import numpy as np
import pytest

from slipstream_engine.contract import Span, StepPlan
from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime import batch, page_table
from slipstream_engine.startup.load import load_executor
from tests.support.driver import request, run
from tests.support.fake_executor import limits

LONG = limits(max_model_len=131_000, page_size=128, max_sequences=256, max_step_tokens=2048)
WIDTH = 1024


@pytest.mark.parametrize(
    ("counts", "bucket", "fits"),
    [
        ([WIDTH, 1, 5], 8, True),  # This table is too small for lines.
        ([1, 31, 32, 33, WIDTH, 64, 2], 256, True),
        ([64] * 256, 256, True),
        ([64] * 255 + [65], 256, False),
        ([WIDTH] * 9, 16, False),
    ],
    ids=["small", "ragged", "full", "one page more", "few and long"],
)
def test_each_span_gets_its_pages_and_then_zeros(counts, bucket, fits):
    expected, rng = np.zeros((bucket, WIDTH), np.int32), np.random.default_rng(0)
    for row, count in zip(expected, counts, strict=False):
        row[:count] = rng.integers(1, 10**6, count)
    spans = (Span(at, 0, (7,), tuple(expected[at, :count])) for at, count in enumerate(counts))
    packed, whole = batch.pack_forward(StepPlan(tuple(spans), ()), LONG, bucket)
    assert (whole is None) == fits
    whole = np.zeros(page_table.whole_shape(LONG), np.int32) if fits else whole
    inputs = jax.jit(batch.unpack_forward, static_argnums=(2, 3))(packed, whole, LONG, bucket)
    np.testing.assert_array_equal(inputs.spans[0].page_table, expected)


def test_a_long_context_adds_little_to_a_steps_upload():
    assert 4 * batch.packed_size(batch.forward_shapes(LONG, 256)) < 72 * 2**10


@pytest.mark.slow
def test_answers_are_the_same_from_lines_and_from_a_whole_table(
    tiny_folder, tiny_executor, monkeypatch
):
    """With lines of one page and none to spare, the short start fits and the rest does not."""
    asked = [request([x, 5, 900], 40) for x in range(3)]
    expected = [x.tokens for x in run(tiny_executor(), asked)[0]]
    sent_whole, pack = [], page_table.pack

    def spy(*arguments):
        whole = pack(*arguments)
        sent_whole.append(whole is not None)
        return whole

    for name, value in {"_LINE": 1, "_SPARE_LINES": 0, "pack": spy}.items():
        monkeypatch.setattr(page_table, name, value)
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "tensor_parallel_size": 2}
    executor = load_executor(
        str(tiny_folder), EngineOptions(device="cpu", dtype="float32", **small)
    )
    assert [x.tokens for x in run(executor, asked)[0]] == expected
    assert set(sent_whole) == {False, True}

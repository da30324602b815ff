"""The Pallas kernel against the XLA reference, and both against NumPy."""

import dataclasses
import itertools
import traceback
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.tpu import blocking, page_stream
from tests.support.ragged import Batches, Case

BF16 = {"dtype": "bfloat16"}
CASES = [  # Between them, the first two have every option.
    Case(heads=9, kv_heads=3, head_size=64, page_size=128, tokens=320, **BF16),
    Case(
        heads=14,
        kv_heads=2,
        head_size=80,
        page_size=256,
        tokens=300,
        int8=True,
        window=200,
        soft_cap=2,
        sinks=True,
        seed=4,
    ),
    Case(heads=4, kv_heads=1, head_size=128, page_size=128, tokens=512, int8=True, seed=1, **BF16),
    Case(heads=8, kv_heads=1, head_size=256, page_size=32, window=300, tokens=256, seed=2, **BF16),
    Case(heads=5, kv_heads=5, head_size=128, page_size=64, window=37, soft_cap=1.5, seed=3),
    Case(heads=2, kv_heads=2, head_size=12, page_size=128, int8=True, window=1, seed=5),
    Case(heads=17, kv_heads=1, head_size=64, page_size=32, tokens=16, steps=12, seed=6),
    Case(heads=16, kv_heads=2, head_size=64, page_size=32, window=40, sinks=True, **BF16),
    Case(heads=4, kv_heads=2, head_size=512, page_size=32, tokens=64, steps=4, **BF16),
]
QUICK = [(CASES[0], "on_wait")]


@pytest.mark.parametrize(
    ("case", "dma_mode"),
    [
        pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow)
        for pair in itertools.product(CASES, ["eager", "on_wait"])
    ],
    ids=str,
)
def test_it_matches_the_reference(tpu_kernels, on_chips, case, dma_mode):
    batches = Batches(dataclasses.replace(case, seed=case.seed + 100 * (dma_mode == "eager")))
    found = batches.through(tpu_kernels(case.dtype, dma_mode))
    expected = batches.through(ReferenceKernels(np.dtype(case.dtype)))
    exact = case.dtype == "float32" and not on_chips  # A chip approximates exp and tanh.
    # A key that lies halfway between two int8 steps may round either way.
    tolerance = 2e-2 if not exact else 2e-3 if case.int8 else 1e-5
    np.testing.assert_allclose(found, expected, atol=tolerance, equal_nan=False)
    assert np.abs(found - expected).mean() < (1e-6 if exact else 1e-3)
    np.testing.assert_allclose(found, batches.dense(), atol=max(tolerance, 4e-2 * case.int8))


@pytest.mark.slow
@pytest.mark.parametrize("dma_mode", ["eager", "on_wait"])
def test_a_context_that_goes_twice_round_the_ring(tpu_kernels, on_chips, monkeypatch, dma_mode):
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 1)
    batches = Batches(Case(heads=2, kv_heads=1, head_size=64, page_size=64, tokens=448))
    assert len(batches.qkv[0]) > 8 * 128
    found = batches.through(tpu_kernels("float32", dma_mode))
    np.testing.assert_allclose(found, batches.dense(), atol=1e-2 if on_chips else 1e-5)


class _WithoutWaits:
    """Pallas's TPU module, with the waits on one line of our source deleted."""

    def __init__(self, line):
        self._line = line

    def __getattr__(self, name):
        return getattr(pltpu, name)

    def make_async_copy(self, *arguments):
        copy = pltpu.make_async_copy(*arguments)
        return SimpleNamespace(start=copy.start, wait=lambda: self._deleted() or copy.wait())

    def _deleted(self):
        return any(self._line in frame.line for frame in traceback.extract_stack())


SMALL = Case(heads=2, kv_heads=1, head_size=64, page_size=32, tokens=48, steps=4)


@pytest.mark.parametrize("line", ["self._table_copy(item.span).wait()", "same_size"])
def test_a_deleted_wait_is_caught(tpu_kernels, on_chips, monkeypatch, complaints, line):
    if on_chips:
        pytest.skip("it could hang a chip")
    monkeypatch.setattr(page_stream, "pltpu", _WithoutWaits(line))
    try:
        Batches(SMALL).through(tpu_kernels("float32", "eager"))
    except jax.errors.JaxRuntimeError as error:  # Newer versions of JAX raise as well.
        print(error)
    assert complaints()

"""The Pallas kernel's path for the short spans that verify a draft."""

import base64
import dataclasses
import json
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax._src.lib import tpu
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir import ir

from slipstream_engine.errors import KernelFault
from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.tpu.blocking import Tuning
from slipstream_engine.kernels.tpu.ops import PallasKernels
from slipstream_engine.kernels.tpu.softmax import Softmax
from slipstream_engine.options import EngineOptions
from slipstream_engine.startup.self_check import check_attention
from tests.support.ragged import SEQUENCES, Batches, Case
from tests.tpu.lowering import operations
from tests.tpu.test_serving import planned

pytestmark = pytest.mark.slow
EDGE = 128  # Of a page, of a block of keys and of a tile.


def case(**settings):
    return Case(tokens=2 * EDGE, **settings)


CASES = [  # Each has the most tokens that a draft may have.
    (case(heads=6, kv_heads=2, head_size=64, page_size=32, window=5, soft_cap=2, sinks=True), 7),
    (case(heads=2, kv_heads=2, head_size=256, page_size=128, int8=True, dtype="bfloat16"), 8),
]


class Drafts(Batches):
    """Spans of 1 + k tokens among decodes and chunks. A token whose position a later step computes
    again is a rejected draft, and holds other numbers than the sequence does."""

    def __init__(self, case, k):
        self._whole = 1 + k
        super().__init__(case)

    def _draw_steps(self, rng):
        n, page = self._whole, self.case.page_size
        steps = [
            [(3, 0, 4), (0, 0, EDGE - 2), (2, 0, EDGE - 3)],
            # Sequence 0 crosses all three edges, and sequence 2 ends at a page's.
            [(4, 0, EDGE - 4), (0, EDGE - 2, n), (3, 1, 1), (2, EDGE - 3, 3)],
            # Sequence 0 goes back to the page before, and sequence 4 is too long for the path.
            [(0, EDGE - 1, n), (3, 2, 2), (4, EDGE - 4, 17), (2, EDGE, n)],
            [(2, EDGE + 2, 1), (1, page, n), (0, EDGE - 1 + n, 3), (3, 4, n)],
        ]
        return steps, [2 * EDGE] * SEQUENCES

    def accepted(self, step):
        later = [span for each in self.steps[self.steps.index(step) + 1 :] for span in each]
        return np.array(
            [
                not any(other == index and again <= position for other, again, _ in later)
                for index, first, count in step
                for position in range(first, first + count)
            ]
        )

    def inputs(self, step, activations=None):
        qkv, *others = super().inputs(step, activations)
        qkv[np.flatnonzero(~self.accepted(step))] *= -1
        return qkv, *others


def tuned(kernels, case, k):
    tuning = Tuning(
        kv_pages_per_block=EDGE // case.page_size, queries_per_block=EDGE, draft_tokens=k
    )
    return dataclasses.replace(kernels, tuning=tuning)


@pytest.mark.parametrize(("case", "k"), CASES, ids=str)
def test_it_matches_the_reference_and_forgets_rejected_drafts(tpu_kernels, on_chips, case, k):
    batches = Drafts(case, k)
    found = batches.through(tuned(tpu_kernels(case.dtype), case, k))
    expected = batches.through(ReferenceKernels(np.dtype(case.dtype)))
    tolerance = 1e-5 if case.dtype == "float32" and not on_chips else 2e-2
    np.testing.assert_allclose(found, expected, atol=tolerance, equal_nan=False)
    kept = np.concatenate([batches.accepted(step) for step in batches.steps])
    assert (~kept).sum() > 2 * k
    tolerance = max(tolerance, 5e-2 * case.int8)
    np.testing.assert_allclose(found[kept], batches.dense()[kept], atol=tolerance)


def mosaic_of(case, k):
    """The kernel's operations as they are lowered for a TPU: each one's name and operands."""
    batches, kernels = Drafts(case, k), tuned(PallasKernels(np.dtype(case.dtype)), case, k)
    traced = batches.program(kernels).trace(
        batches.pages(kernels), *batches.inputs(batches.steps[0])
    )
    lowered = traced.lower(lowering_platforms=("tpu",))
    (call,) = (x for x in operations(lowered) if x.name == "stablehlo.custom_call")
    body = json.loads(call.attributes["backend_config"].value)["custom_call_config"]["body"]
    found = []

    def note(operation):
        name = operation.name.removeprefix("stable_mosaic.")
        found.append((name, tuple(str(x.type) for x in operation.operands)))
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        ir.Module.parse(base64.b64decode(body)).operation.walk(note)
    return found


@pytest.mark.parametrize(("case", "k"), CASES, ids=str)
def test_it_lowers_to_two_more_products_and_to_no_new_construct(case, k):
    plain, drafting = mosaic_of(case, 0), mosaic_of(case, k)
    assert {name for name, _ in drafting} == {name for name, _ in plain}

    def of(kind, found):
        return Counter(operands for name, operands in found if name == kind)

    assert of("tpu.enqueue_dma", drafting) == of("tpu.enqueue_dma", plain) != Counter()
    added = of("tpu.matmul", drafting) - of("tpu.matmul", plain)
    rows = case.heads // case.kv_heads * (8 if k < 8 else 16)
    assert added.total() == 2
    assert all(left.startswith(f"vector<{case.kv_heads}x{rows}x") for left, *_ in added)


def test_the_self_check_finds_a_rare_fault_in_it(tiny_folder, on_chips, monkeypatch):
    def kernels(dtype):
        interpret = False if on_chips else pltpu.InterpretParams()
        return PallasKernels(dtype, interpret, tuning=Tuning(draft_tokens=7))

    limits = {"max_model_len": 48, "max_num_seqs": 8, "max_num_batched_tokens": 16}
    options = EngineOptions(dtype="float32", block_size=32, **limits)
    model, plan = planned(tiny_folder, options, kernels)
    short = Softmax._short

    def one_position_late(self, item, buffer):
        """Only a span that fills the short tile, at the end of a long context, goes wrong."""
        late = jnp.int32((item.end - item.first == 8) & (item.end == 48))
        short(self, item._replace(first=item.first + late, end=item.end + late), buffer)

    monkeypatch.setattr(Softmax, "_short", one_position_late)
    with pytest.raises(KernelFault, match=r"disagrees .*at position 4\d, in a short span"):
        check_attention(model, plan.limits)

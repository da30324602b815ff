"""The Pallas kernel's settings, and the order of a TPU's chips."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.tpu import blocking
from slipstream_engine.kernels.tpu.ops import PallasKernels
from slipstream_engine.kernels.tpu.page_stream import ring_types
from slipstream_engine.kernels.tpu.softmax import sums_types
from slipstream_engine.kernels.tpu.staging import staged_types
from slipstream_engine.platform import devices
from tests.support.ragged import Batches, Case
from tests.tpu.test_compiler import job_for


@pytest.mark.slow
def test_a_tuned_kernel_is_still_right(tpu_kernels, on_chips):
    tuning = blocking.Tuning(
        kv_pages_per_block=4, queries_per_block=32, unroll=True, bounds_checks=False
    )
    batches = Batches(Case(heads=4, kv_heads=2, head_size=64, page_size=32, tokens=96, seed=3))
    assert len(batches.qkv[0]) > 4 * 32
    found = batches.through(dataclasses.replace(tpu_kernels("float32"), tuning=tuning))
    np.testing.assert_allclose(found, batches.dense(), atol=1e-2 if on_chips else 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tpu_kv_pages_per_block": 3}, "power of two"),
        ({"tpu_kv_pages_per_block": 1, "block_size": 32}, "at least 4 with --block-size 32"),
        ({"tpu_queries_per_block": 48}, "16, 32, 64 or 128"),
        ({"tpu_kv_pages_per_block": 64}, "of vector memory, and a chip has 128"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_the_plan(options, message):
    with pytest.raises(SetupError, match=message):
        job_for("llama-3-8b", "v5e-1", {"quantization": "int8", **options})


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_size", "int8", "pages"),
    [(32, 1, 128, False, 1), (8, 4, 128, True, 16), (1, 8, 256, False, 32), (3, 3, 64, True, 2)],
)
def test_the_estimate_of_vector_memory_covers_the_kernels_buffers(
    kv_heads, group, head_size, int8, pages
):
    tuning = blocking.Tuning(kv_pages_per_block=pages, draft_tokens=8 * int8)
    kernels = PallasKernels(np.dtype("bfloat16"), tuning=tuning)
    page = kernels.page_type(kv_heads, head_size, 128, int8=int8)
    cache = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), page)
    chosen = kernels.blocking_for((512, (group + 2) * kv_heads * head_size), head_size, cache)
    buffers = (ring_types(chosen, cache, 128).blocks, staged_types(chosen), sums_types(chosen))
    held = sum(  # The last axis is padded to the lanes.
        math.prod(x.shape[:-1]) * max(x.shape[-1], 128) * np.dtype(x.dtype).itemsize
        for x in jax.tree.leaves(buffers)
    )
    assert held < blocking.vmem_bytes(chosen) < 4 * held


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(32, 4, 512), (16, 2, 512), (8, 1, 512), (32, 16, 256), (24, 4, 256), (64, 8, 64)],
)
def test_wide_heads_and_large_groups_leave_xla_its_half_of_vector_memory(
    heads, kv_heads, head_size
):
    kernels = PallasKernels(np.dtype("bfloat16"), tuning=blocking.Tuning(draft_tokens=15))
    for chips, int8 in itertools.product((1, 4, 8), (False, True)):
        own = -(-kv_heads // chips)
        page = kernels.page_type(own, head_size, 128, int8=int8)
        cache = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), page)
        chosen = kernels.blocking_for(
            (2048, (heads // chips + 2 * own) * head_size), head_size, cache
        )
        assert blocking.vmem_bytes(chosen) < blocking.VMEM_BYTES // 2


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple
    device_kind: str
    platform = "tpu"
    core_on_chip = process_index = 0


def chips_in(columns, rows, kind="TPU v5 lite"):
    places = itertools.product(range(rows), range(columns))
    return [Chip(index, (x, y, 0), kind) for index, (y, x) in enumerate(places)]


@pytest.mark.parametrize("shape", [(2, 2), (4, 4)])
def test_neighbours_in_the_mesh_share_a_link(shape):
    ring = [chip.coords for chip in devices.mesh_of(chips_in(*shape)).devices]
    assert {math.dist(a, b) for a, b in zip(ring, [*ring[1:], ring[0]], strict=True)} == {1}


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v6 lite"])
@pytest.mark.parametrize(
    ("shape", "count"),
    [((2, 4), count) for count in (1, 2, 3, 4, 6, 8)] + [((1, 4), 4), ((1, 2), 2), ((4, 8), 32)],
)
def test_any_part_of_a_host_or_slice_makes_a_mesh(shape, count, kind):
    chips = chips_in(*shape, kind)[:count]
    assert sorted(chip.id for chip in devices.mesh_of(chips).devices) == list(range(count))

import itertools

import pytest

from slipstream_engine.runtime.buckets import (
    processor_buckets,
    row_buckets,
    sparse_token_buckets,
    token_buckets,
)


@pytest.mark.parametrize("buckets", [token_buckets, row_buckets])
@pytest.mark.parametrize("largest", [1, 16, 100, 256, 300, 2048, 10_000])
def test_buckets_rise_to_the_limit_and_a_tpus_fill_whole_registers(buckets, largest):
    assert all(size.bit_count() == 1 for size in buckets(largest, 1, False)[:-1])
    *sizes, last = buckets(largest, 16, True)
    assert last == largest and all(size % 16 == 0 for size in sizes)
    assert all(a < b for a, b in itertools.pairwise([*sizes, last]))


@pytest.mark.parametrize("largest", [1, 2, 8, 9, 512, 3000])
def test_sparse_buckets_leave_one_token_alone_and_pad_a_large_step_at_most_fourfold(largest):
    sizes = sparse_token_buckets(largest)
    assert (sizes[0], sizes[-1]) == (1, largest)
    assert all(a < b <= max(8, 4 * a) for a, b in itertools.pairwise(sizes))


def test_a_penalty_does_not_pad_a_tpus_step_any_further():
    assert processor_buckets(256, 16, True) == row_buckets(256, 16, True)


def test_padding_is_a_small_part_of_a_tpus_batch_of_decodes():
    sizes = token_buckets(2048, 16, True)
    for tokens in range(97, 513):
        assert tokens / min(size for size in sizes if size >= tokens) > 0.8

"""What Gated DeltaNet layers cost on one chip between their matmuls, in time and in memory."""

import functools
from collections.abc import Iterable

from slipstream_engine.kernels.reference_blocking import delta_net_chunk, delta_net_decodes
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.kernels.tpu.blocking import LANES, fits_delta_net_kernel
from slipstream_engine.planning.prices import (
    DELTA_NET_JOIN,
    XLA_ITERATION,
    XLA_SCATTERED_ROW,
    Prices,
)
from slipstream_engine.planning.records import DeltaNetWork
from slipstream_engine.sizes import ceil_div, round_up

# XLA reads and writes a state to gather it, reads it for its sums, reads and writes it to update
# it, and does so again to scatter it.
_STATE_PASSES = 7
# A decode's window is gathered, joined and scattered, each a read and a write, and then convolved.
_WINDOW_PASSES = 7
_TOKEN_PASSES = 4  # The inputs and the outputs are padded, and read and written by the loops.
# A float32 product takes three passes of the matrix unit. In a float32 model it takes the six that
# the prices count already.
_PRODUCT_PASSES = 3
_CHUNK_MATRICES = 12  # For each head, the arrays that an iteration makes of its chunk and state.


class DeltaNetCost:
    """Prices Gated DeltaNet in one bucket. XLA takes decodes in batches, and here each further
    decode pays its share of one."""

    def __init__(
        self, work: DeltaNetWork, bucket: int, prices: Prices, activation_bytes: int
    ) -> None:
        spans = min(bucket, work.max_spans)

        def seconds(*lengths: int) -> float:
            return work.layers * delta_net_seconds(
                work.shape,
                prices,
                lengths,
                bucket=bucket,
                spans=spans,
                activation_bytes=activation_bytes,
                pallas=work.pallas,
            )

        self._decode = (seconds(*[1] * spans) - seconds(1)) / max(spans - 1, 1)
        self._fixed = seconds(1) - self._decode
        self._longer = functools.cache(lambda length: seconds(length) - seconds())

    def of_tiles(self, tokens: int, bucket: int) -> float:
        return self._fixed

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        return sum(self._decode if length == 1 else self._longer(length) for _, length in spans)


def delta_net_seconds(
    shape: DeltaNet,  # Of one chip.
    prices: Prices,
    lengths: Iterable[int],  # Of the step's spans.
    *,
    bucket: int,
    spans: int,  # How many the bucket has room for.
    activation_bytes: int,
    pallas: bool,  # The kernels are Pallas's, and not XLA's.
) -> float:
    """The loops follow the live spans. The arrays around them follow the bucket."""
    state, size = _state_bytes(shape), delta_net_chunk(bucket)
    moved = _TOKEN_PASSES * bucket * (shape.channels + 2 * shape.value_width) * activation_bytes
    moved += _WINDOW_PASSES * spans * 4 * shape.taps * shape.channels
    # Picking the spans, the decodes' convolution and the norm each take an iteration's operations.
    total = 3 * XLA_ITERATION + spans * XLA_SCATTERED_ROW + prices.attention(moved)
    decodes = 0
    for length in lengths:
        if length == 1:
            decodes += 1
            continue
        whole, rest = divmod(length, size)
        total += 2 * prices.gather(state) + whole * _chunk_seconds(shape, prices, size, size)
        total += _chunk_seconds(shape, prices, size, rest) if rest else 0
    if pallas and fits_delta_net_kernel(shape):
        turns, rows = max(decodes, 1), _kernel_row_bytes(shape)
        return (
            total
            + prices.stream(spans * rows)
            + prices.attention(turns * (2 * state + rows), iterations=turns)
        )
    each = delta_net_decodes(spans, shape.value_width * shape.key_size)
    iteration = XLA_ITERATION + prices.attention(_STATE_PASSES * each * state)
    return total + ceil_div(decodes, each) * (iteration + each * XLA_SCATTERED_ROW)


def delta_net_scratch_bytes(shape: DeltaNet, bucket: int, spans: int) -> int:
    """An upper estimate for either kind of kernels, with all in float32 and little fused."""
    size = delta_net_chunk(bucket)
    by_token = 4 * (bucket + size) * (2 * shape.channels + 4 * shape.value_width)
    by_span = 4 * (3 * shape.taps * shape.channels + bucket) + _kernel_row_bytes(shape)
    each = delta_net_decodes(spans, shape.value_width * shape.key_size)
    decodes = spans * by_span + 3 * each * _state_bytes(shape)
    return by_token + max(decodes, _chunk_bytes(shape, size))


def _chunk_seconds(shape: DeltaNet, prices: Prices, size: int, tokens: int) -> float:
    """Every matmul is of the whole chunk. Only the number of joins follows its live tokens."""
    joins = max(0, (tokens - 1).bit_length() - 1)
    n, key, value = (round_up(x, LANES) for x in (size, shape.key_size, shape.value_size))
    # The decays and the inverse, the state's reads and its update, and the deltas and their mix.
    per_value_head = (1 + 2 * joins) * n * n + 3 * key * value + 2 * n * value
    products = size * (shape.value_heads * per_value_head + shape.key_heads * 2 * n * key)
    operations = 2 * products * (1 if prices.float32 else _PRODUCT_PASSES)
    # Each array is written and read. A join reads four matrices and writes two.
    moved = 2 * _chunk_bytes(shape, size) + 6 * joins * shape.value_heads * _matrix_bytes(
        size, size
    )
    return XLA_ITERATION + joins * DELTA_NET_JOIN + prices.attention(moved, operations)


def _chunk_bytes(shape: DeltaNet, size: int) -> int:
    rows, columns = max(size, shape.key_size), max(size, shape.value_size)
    return _CHUNK_MATRICES * shape.value_heads * _matrix_bytes(rows, columns)


def _state_bytes(shape: DeltaNet) -> int:
    return shape.value_heads * _matrix_bytes(shape.key_size, shape.value_size)


def _kernel_row_bytes(shape: DeltaNet) -> int:
    """What the Pallas kernel reads and writes for a decode, beside its state."""
    group = shape.value_heads // shape.key_heads
    return shape.key_heads * sum(_matrix_bytes(n, LANES) for n in (2 + 3 * group, group))


def _matrix_bytes(rows: int, columns: int) -> int:
    """In float32, and padded to a TPU's tiles."""
    return 4 * round_up(rows, 8) * round_up(columns, LANES)

"""The sizes that a step is padded to. Each size is a program, and each program is compiled once."""

# From about a hundred rows on, a TPU's matmuls are compute-bound, so padding costs time. The
# buckets are densest at the sizes of decode batches, because most steps are those.
_TPU_TOKENS = (*range(96, 256, 16), *range(256, 512, 64), 768, 1536, 3072, 6144)
_TPU_ROWS = (96, 192, 384, 768)
# A CPU samples up to this many rows one after another, in one program. More are quicker together.
LOOPED_ROWS = 8


def token_buckets(largest: int, smallest: int, on_tpu: bool) -> tuple[int, ...]:
    """The sizes of `forward`, for a budget of `largest` tokens."""
    return _with_extra(_TPU_TOKENS if on_tpu else (), _powers(largest, smallest))


def sparse_token_buckets(largest: int) -> tuple[int, ...]:
    """The sizes of `forward` for the C++ kernels. Only the few operations that are left to XLA pay
    for padding there."""
    return tuple(sorted({1, *_powers(largest, 1, first_power=3, step=2)}))


def row_buckets(largest: int, smallest: int, on_tpu: bool) -> tuple[int, ...]:
    """The sizes of `sample`, for at most `largest` rows."""
    return _with_extra(_TPU_ROWS if on_tpu else (), _powers(largest, smallest))


def processor_buckets(largest: int, smallest: int, on_tpu: bool) -> tuple[int, ...]:
    """The sizes of `sample_with_processors`. It compiles slowly, so a GPU gets few."""
    if on_tpu:
        return row_buckets(largest, smallest, on_tpu)
    return _powers(largest, smallest, first_power=3, step=3)


def _with_extra(more: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({*sizes, *(size for size in more if sizes[0] < size < sizes[-1])}))


def _powers(largest: int, smallest: int, first_power: int = 0, step: int = 1) -> tuple[int, ...]:
    powers = (1 << power for power in range(first_power, (largest - 1).bit_length(), step))
    return (*(size for size in powers if size >= smallest), largest)

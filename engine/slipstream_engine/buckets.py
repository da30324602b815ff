"""The sizes that a step is padded to. Each size is a program, and each program is compiled once.

This module imports no JAX, so that the scheduler and the cost model know the sizes too.
"""


def token_buckets(largest: int, smallest: int, on_tpu: bool) -> tuple[int, ...]:
    """The sizes of `forward`, for a budget of `largest` tokens."""
    return _powers(largest, smallest)


def row_buckets(largest: int, smallest: int, on_tpu: bool) -> tuple[int, ...]:
    """The sizes of `sample`, for at most `largest` rows."""
    return _powers(largest, smallest)


def steer_buckets(largest: int, smallest: int) -> tuple[int, ...]:
    """The sizes of `steer`. It needs few, since most of its work follows the live rows."""
    return _powers(largest, smallest, first_power=3, step=3)


def _powers(largest: int, smallest: int, first_power: int = 0, step: int = 1) -> tuple[int, ...]:
    powers = (1 << power for power in range(first_power, (largest - 1).bit_length(), step))
    return (*(size for size in powers if size >= smallest), largest)

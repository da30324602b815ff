"""What a run sends."""

import random

import msgspec

# Clear of the special tokens at either end of any vocabulary of 32,000 or more.
_TOKEN_IDS = range(1000, 30_000)


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    input_len: int
    output_len: int
    num_prompts: int
    max_concurrency: int
    temperature: float
    seed: int


def random_prompts(workload: Workload, count: int, vocab_size: int | None) -> list[list[int]]:
    """Prompts are ids, because decoding random ids and encoding them again changes their number."""
    ids = _TOKEN_IDS if vocab_size is None or vocab_size >= _TOKEN_IDS.stop else range(vocab_size)
    rng = random.Random(workload.seed)
    return [rng.choices(ids, k=workload.input_len) for _ in range(count)]

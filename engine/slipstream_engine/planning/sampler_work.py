"""How much work the sampler is expected to do in a step, by the options of its rows."""

from typing import NamedTuple

from slipstream_engine.contract import Sampling


class SamplerWork(NamedTuple):
    """Both figures are expectations, for a real model's logits."""

    passes: float  # One pass reads or writes the float32 logits of the whole bucket once.
    all_reduces: float  # Each carries at most 128 numbers a row.


def sampler_work(sampling: Sampling, rows: int, bucket: int, vocab_size: int) -> SamplerWork:
    """The work of a step in which `rows` rows, of a bucket of that size, have these options."""
    if not sampling.temperature:
        return SamplerWork(1, 4)
    turns = 1 if sampling.top_p == 1 and not sampling.top_k else 4
    bisection = 32 if sampling.top_k and sampling.top_p < 1 else 0
    return SamplerWork(1 + turns + bisection, 4 + 4 * turns + bisection)

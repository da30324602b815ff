"""The compiler's process, with each fault that an audit looks for built into the engine."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from slipstream_engine.kernels.tpu.ops import PallasKernels
from slipstream_engine.planning import proof
from slipstream_engine.platform.devices import AXIS
from slipstream_engine.runtime import programs
from slipstream_engine.sampling import sampler

attend, linear = PallasKernels.attend, PallasKernels.linear
sample, lower = sampler.sample, programs.lower


def attend_and_read_the_old_cache(self, qkv, rotation, pages, spans, scoring, sinks=None):
    mixed, written = attend(self, qkv, rotation, pages, spans, scoring, sinks)
    old = pages.entries[spans.positions[0] + jnp.int32(mixed[0, 0] > 0)]
    return lax.pmax(mixed + old.sum().astype(mixed.dtype), AXIS), written


def linear_from_a_wide_copy(self, x, matrix, *arguments, **options):
    values = lax.optimization_barrier(matrix.values.astype(jnp.bfloat16))
    wide = dataclasses.replace(matrix, values=values)
    return linear(self, x, wide, *arguments, **options)


def sample_by_sorting(logits, options, processed=None, reporting=None):
    logits = logits.at[jnp.arange(len(logits)), options.target].add(options.top_p)
    whole = lax.all_gather(lax.pmax(logits, AXIS), AXIS, axis=1, tiled=True)
    return sample(jnp.sort(whole) - lax.approx_max_k(whole, 5)[0][:, 4:], options)


if __name__ == "__main__":
    PallasKernels.attend, PallasKernels.linear = (
        attend_and_read_the_old_cache,
        linear_from_a_wide_copy,
    )
    sampler.sample = sample_by_sorting
    programs.lower = lambda *arguments, donate=(): lower(*arguments)
    proof.main()

"""Measures JAX's dispatch time for a step, by calling programs that do nothing.

The programs have as many arrays and devices as the real ones, and the same uploads. They run on
CPU devices, so the figure leaves out the cost of a TPU's own runtime.
"""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from slipstream_bench.targets.subprocess_runner import in_subprocess
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.records import ChipWork

_WARM_UP, _STEPS = 20, 200


class CallShape(NamedTuple):
    """The arguments that one host passes to the forward program."""

    devices: int
    weight_arrays: int
    cache_arrays: int
    upload_bytes: int

    @classmethod
    def of(cls, work: ChipWork, hardware: Hardware) -> "CallShape":
        devices = work.chips // hardware.hosts
        return cls(devices, work.weight_arrays, work.cache_arrays, work.upload_bytes)


@functools.cache
def dispatch_seconds(call: CallShape) -> float:
    """Measures in a subprocess, since the number of CPU devices is fixed once JAX starts."""
    (seconds,) = in_subprocess(functools.partial(_measure, call))
    return seconds


def _measure(call: CallShape) -> Iterator[float]:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", call.devices)
    whole = jax.NamedSharding(jax.make_mesh((call.devices,), ("chips",)), jax.P())

    def arrays(count: int) -> list[jax.Array]:
        return [jax.device_put(np.full(1, index), whole) for index in range(count)]

    def forward(weights: Any, cache: Any, packed: jax.Array) -> Any:
        return packed[:1], cache

    def sample(hidden: jax.Array, packed: jax.Array) -> Any:
        return [hidden + index for index in range(5)]  # As many results as the real one has.

    def compiled(function: Any, *arguments: Any, **options: Any) -> Any:
        jitted = jax.jit(function, in_shardings=whole, keep_unused=True, **options)
        return jitted.lower(*arguments).compile()

    weights, cache = arrays(call.weight_arrays), arrays(call.cache_arrays)
    packed = np.zeros(call.upload_bytes // 4, np.int32)  # [inputs]
    options = packed[:4096]  # [inputs]
    forward = compiled(forward, weights, cache, packed, donate_argnums=1)
    sample = compiled(sample, packed[:1], options)
    times = []
    for _ in range(_WARM_UP + _STEPS):
        # Thread time leaves out the waits for these devices, which stand in for the chips.
        start = time.thread_time()
        hidden, cache = forward(weights, cache, packed)
        np.asarray(sample(hidden, options)[0])
        times.append(time.thread_time() - start)
    yield statistics.fmean(times[_WARM_UP:])

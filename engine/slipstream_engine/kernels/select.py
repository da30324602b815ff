"""Picks the fastest kernels that a platform has."""

import logging
from typing import Any

import numpy as np

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.cpu.build import VARIANTS, runnable_variants
from slipstream_engine.kernels.cpu.ops import load_cpu_kernels
from slipstream_engine.kernels.interface import Kernels
from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.tpu.blocking import Tuning
from slipstream_engine.options import CpuKernelVariant, EngineOptions
from slipstream_engine.platform import host

log = logging.getLogger(__name__)


def select_kernels(platform: str, dtype: np.dtype[Any], options: EngineOptions) -> Kernels:
    if platform == "tpu":
        return _tpu_kernels(dtype, options)
    if options.tpu_kernels == "pallas":
        raise SetupError(f"--tpu-kernels pallas needs a TPU, and this is a {platform.upper()}")
    if platform != "cpu":
        return ReferenceKernels(dtype)
    # On CPU, JAX 0.10.2 cannot pass an int4 array to a program that was compiled ahead of time.
    reference = ReferenceKernels(dtype, int4_dtype=np.int8)
    if (variant := options.cpu_kernels) == "reference":
        return reference
    threads = options.cpu_threads or host.usable_cores()
    if variant != "auto":
        check_runnable(variant)
        return load_cpu_kernels(variant, dtype, threads)
    try:
        return load_cpu_kernels(runnable_variants()[0], dtype, threads)
    except SetupError as error:
        log.warning("Running on the reference kernels, which are many times slower: %s.", error)
        return reference


def _tpu_kernels(dtype: np.dtype[Any], options: EngineOptions) -> Kernels:
    # Imported late, because Pallas is slow to import.
    from slipstream_engine.kernels.tpu import ops

    if options.tpu_kernels == "xla":
        return ops.XlaKernels(dtype)
    tuning = Tuning(
        kv_pages_per_block=options.tpu_kv_pages_per_block,
        queries_per_block=options.tpu_queries_per_block,
        unroll=options.tpu_unroll,
        bounds_checks=options.tpu_bounds_checks,
        draft_tokens=drafter.max_draft_tokens if (drafter := options.speculative_config) else 0,
    )
    return ops.PallasKernels(dtype, tuning=tuning)


def check_runnable(variant: CpuKernelVariant) -> None:
    if variant in VARIANTS and (missing := VARIANTS[variant].needs - host.processor_flags()):
        raise SetupError(
            f"--cpu-kernels {variant}: this processor lacks {', '.join(sorted(missing))}; "
            f"it can run {', '.join(runnable_variants())}"
        )

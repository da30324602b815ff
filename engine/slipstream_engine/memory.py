"""The memory plan: from the config alone, what fits on a device and how large the cache is."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any

import jax

from slipstream_engine import sharding
from slipstream_engine.contract import Limits
from slipstream_engine.devices import platform_of
from slipstream_engine.errors import SetupError
from slipstream_engine.model import Model
from slipstream_engine.options import EngineOptions
from slipstream_engine.sizes import ceil_div, format_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Defaults:
    max_sequences: int
    max_step_tokens: int
    max_prefill_beside_decodes: int | None
    page_size: int
    usable_share: float  # Of free memory. The rest is for program code and fragmentation.
    max_cache_bytes: int | None


# A CPU shares its memory with everything else, and takes milliseconds for each prompt token.
_CPU = _Defaults(
    max_sequences=64,
    max_step_tokens=512,
    max_prefill_beside_decodes=64,
    page_size=16,
    usable_share=0.9,
    max_cache_bytes=2 * 2**30,
)
_ACCELERATOR = _Defaults(
    max_sequences=256,
    max_step_tokens=2048,
    max_prefill_beside_decodes=None,
    page_size=32,
    usable_share=0.95,
    max_cache_bytes=None,
)

# Scoring a prompt takes a row for each token, so a step has this many however few the slots.
_MIN_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Bytes are for one device."""

    limits: Limits
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int


def plan_memory(model: Model, options: EngineOptions, free_bytes: int) -> MemoryPlan:
    defaults = _CPU if platform_of(model.mesh) == "cpu" else _ACCELERATOR
    limits = _wanted_limits(model, options, defaults)
    page_bytes = _device_bytes(model.cache_types(limits.page_size, 1))
    weights, scratch = _device_bytes(model.weight_types()), _scratch_bytes(model, limits)
    usable = int(free_bytes * defaults.usable_share)
    room = usable - weights - scratch
    if room < page_bytes:
        raise SetupError(
            f"the weights ({format_bytes(weights)} a device) and scratch ({format_bytes(scratch)}) "
            f"leave no room for a cache in {format_bytes(usable)}; "
            + _remedies(model, usable - scratch - page_bytes)
        )

    sequence_pages = ceil_div(limits.max_model_len, limits.page_size)
    if (asked := options.kv_cache_memory_bytes) is not None:
        if not page_bytes <= asked <= room:
            raise SetupError(
                f"--kv-cache-memory-bytes must be from {page_bytes} (one page) to {room} "
                f"(what the weights leave), not {asked}"
            )
        page_count = asked // page_bytes
    else:
        page_count = min(room // page_bytes, limits.max_sequences * sequence_pages)
        if defaults.max_cache_bytes:
            capped = max(sequence_pages, defaults.max_cache_bytes // page_bytes)
            page_count = min(page_count, capped)

    # Preemption can always make progress only if one longest sequence fits.
    max_model_len = min(limits.max_model_len, page_count * limits.page_size)
    if max_model_len < limits.max_model_len:
        shortfall = (
            f"a sequence of {limits.max_model_len} tokens needs a cache of "
            f"{format_bytes(sequence_pages * page_bytes)}, "
            f"and there is room for {format_bytes(page_count * page_bytes)}"
        )
        if options.max_model_len:
            raise SetupError(f"{shortfall}; --max-model-len {max_model_len} fits")
        log.warning("The context is limited to %d tokens: %s.", max_model_len, shortfall)
    return MemoryPlan(
        limits=dataclasses.replace(limits, max_model_len=max_model_len, page_count=page_count),
        weight_bytes=weights,
        cache_bytes=page_count * page_bytes,
        scratch_bytes=scratch,
    )


def _wanted_limits(model: Model, options: EngineOptions, defaults: _Defaults) -> Limits:
    """The limits before memory has its say, with no pages yet."""
    trained = model.config.max_positions
    if options.max_model_len and options.max_model_len > trained:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than the model's {trained} positions"
        )
    tokens = options.max_num_batched_tokens or max(
        defaults.max_step_tokens, options.max_num_seqs or 0
    )
    sequences = options.max_num_seqs or min(defaults.max_sequences, tokens)
    if sequences > tokens:
        raise SetupError(
            f"--max-num-batched-tokens {tokens} must be at least --max-num-seqs {sequences}, "
            "so that every running sequence gets a token in each step"
        )
    beside = options.max_prefill_beside_decodes or defaults.max_prefill_beside_decodes or tokens
    return Limits(
        vocab_size=model.config.vocab_size,
        max_model_len=options.max_model_len or trained,
        max_sequences=sequences,
        max_step_tokens=tokens,
        max_step_rows=min(tokens, max(sequences, _MIN_ROWS)),
        max_prefill_beside_decodes=min(beside, tokens),
        page_size=options.block_size or defaults.page_size,
        page_count=0,
    )


def _scratch_bytes(model: Model, limits: Limits) -> int:
    """An upper estimate of what the hungriest program needs beside its arguments."""
    config, shards = model.config, model.mesh.size
    vocab = sharding.vocab_per_shard(config, shards)
    query_width = config.heads * config.head_size // shards
    kv_width = 2 * sharding.kv_heads_per_shard(config, shards) * config.head_size
    layer = 4 * config.width + 3 * config.mlp_width // shards + 6 * query_width + 2 * kv_width
    gathered_keys = 3 * limits.max_sequences * max(128, limits.page_size) * kv_width
    forward = limits.max_step_tokens * layer + gathered_keys
    sample = 8 * limits.max_step_rows * vocab
    return 4 * max(forward, sample)


def _remedies(model: Model, room_for_weights: int) -> str:
    """The settings under which the weights would fit."""
    fitting = []
    one_device = platform_of(model.mesh) == "cpu"  # CPU devices all share one memory.
    for quantization in dict.fromkeys((model.quantization, "int8")):
        total = model.mesh.size * _device_bytes(
            dataclasses.replace(model, quantization=quantization).weight_types()
        )
        counts = [model.mesh.size] if one_device else sharding.shard_counts(model.config)
        if shards := next((n for n in counts if total / n <= room_for_weights), None):
            flags = [f"--quantization {quantization}"] * (quantization != model.quantization)
            flags += [f"--tensor-parallel-size {shards}"] * (shards != model.mesh.size)
            fitting.append(" ".join(flags))
    if not fitting:
        return "no setting makes this model fit: choose a smaller one, or a larger machine"
    return "it would fit with " + ", or with ".join(fitting)


def _device_bytes(types: Any) -> int:
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(types)
    )

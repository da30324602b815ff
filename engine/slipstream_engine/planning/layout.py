"""Chooses how a machine's chips divide into replicas, or finds the settings that would fit."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from slipstream_engine.contract import CacheCounts, Limits
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.cache_size import CacheSizes
from slipstream_engine.planning.hardware import CHIP_BOUNDS, needs_a_flag
from slipstream_engine.planning.matmuls import expert_work
from slipstream_engine.planning.memory import DoesNotFit, plan_memory
from slipstream_engine.planning.priced_layouts import speed_of
from slipstream_engine.planning.records import CacheDivision, Layout, MemoryPlan, TargetMachine
from slipstream_engine.sizes import ceil_div
from slipstream_engine.weights import sharding
from slipstream_engine.weights.model import Model, abstract_model

# A one-chip replica should have at least this much cache, about forty chats of average length.
_MIN_CACHE_TOKENS = 16_384

# The settings that reduce memory, with the value to try. None means the default.
_SAVINGS: dict[str, Any] = {
    "quantization": "int8",
    "kv_cache_dtype": "int8",
    "dtype": "bfloat16",
    "tensor_parallel_size": None,
    "data_parallel_size": None,
    "max_num_batched_tokens": None,
    "max_num_seqs": None,
    "kv_cache_memory_bytes": None,
    "max_model_len": None,
    "gpu_memory_utilization": None,
}


def choose_layout(
    config: ModelConfig,
    options: EngineOptions,
    machine: TargetMachine,
    # Larger machines to suggest, keyed by their flag.
    alternatives: Mapping[str, TargetMachine] | None = None,
) -> Layout:
    try:
        safe = _choose(config, options, machine)
    except DoesNotFit as error:
        found = list(_remedies(config, options, machine))
        if error.context and not any(each.keys() == {"max_model_len"} for each in found):
            found.append({"max_model_len": error.context})
        remedies = list(map(_as_flags, found))
        for flag, other in (alternatives or {}).items():
            changes = next(_remedies(config, options, other), None)
            # Suggest a larger machine only if it needs fewer changes than this one does.
            if changes is not None and not any(each.keys() <= changes.keys() for each in found):
                remedies.append(f"{flag} {_as_flags(changes)}".strip())
                break
        if not found:  # int4 is the last resort, because it costs far more quality than the others.
            int4 = _remedies(config, dataclasses.replace(options, quantization="int4"), machine)
            remedies += [_as_flags({"quantization": "int4"} | changes) for changes in int4]
        if not remedies:
            raise SetupError(
                f"{error}; no setting makes it fit: choose a smaller model or a larger machine"
            ) from error
        raise SetupError(f"{error}; it would fit with {', or with '.join(remedies)}") from error
    is_forced = options.tensor_parallel_size or options.data_parallel_size or machine.hosts > 1
    if is_forced or not machine.generation or widest_split(config, machine.chips) == 1:
        return safe
    return _fastest(config, options, machine, machine.generation, safe)


def widest_split(config: ModelConfig, chips: int) -> int:
    """The largest tensor-parallel size of this model that divides `chips`."""
    return max(size for size in sharding.shard_counts(config) if chips % size == 0)


def layout_of_size(
    config: ModelConfig,
    options: EngineOptions,
    machine: TargetMachine,
    size: int,
    reason: str = "as --tensor-parallel-size asks",
) -> Layout:
    model = abstract_model(config, size, machine.platform, options)
    memory = plan_memory(model, options, machine.free_bytes)
    # A process cannot be pinned to a group of three.
    replicas = options.data_parallel_size or (machine.chips // size if size in CHIP_BOUNDS else 1)
    experts = expert_work(model)
    return Layout(
        replicas=replicas,
        tensor_parallel_size=size,
        reason=reason,
        memory=memory,
        cache=_cache_division(model, memory.limits),
        experts=experts.share if experts else None,
        kv_head_copies=ceil_div(size, min(x.kv_heads for x in config.softmax_attention)),
    )


def _cache_division(model: Model, limits: Limits) -> CacheDivision:
    layers, units = model.config.softmax_attention, CacheSizes.of(model, limits).unit_bytes
    windowed = [bool(x.window and limits.windows) for x in layers if x.kv_source is None]
    return CacheDivision(
        full_layers=windowed.count(False),
        window_layers=windowed.count(True),
        state_layers=model.config.layers - len(layers),
        pool_bytes=CacheCounts(*map(operator.mul, limits.pools, units)),
    )


def replica_sizes(config: ModelConfig, machine: TargetMachine) -> list[int]:
    """The tensor-parallel sizes at which replicas can use all the chips."""
    sizes = {*CHIP_BOUNDS, machine.chips} if machine.hosts == 1 else {machine.chips}
    return [x for x in sharding.shard_counts(config) if x in sizes and machine.chips % x == 0]


def _fastest(
    config: ModelConfig,
    options: EngineOptions,
    machine: TargetMachine,
    generation: str,
    safe: Layout,
) -> Layout:
    """The fastest layout that holds as long a context as `safe`, and needs no explicit flag."""
    context, fitting = safe.memory.limits.max_model_len, {safe.tensor_parallel_size: safe}
    for size in replica_sizes(config, machine):
        with contextlib.suppress(SetupError):
            fitting[size] = layout_of_size(config, options, machine, size)
    long_enough = [x for x in fitting.values() if x.memory.limits.max_model_len >= context]

    def cost(layout: Layout) -> float:
        if config.pooling:  # It only prefills, so more shards add nothing but all-reduces.
            return layout.tensor_parallel_size
        return -speed_of(config, options, generation, layout, context).output_throughput

    ranked = sorted(long_enough, key=cost)
    allowed = [x for x in ranked if not needs_a_flag(x.replicas, x.tensor_parallel_size)]
    if not allowed:
        reason = (
            f"only four chips hold a context of {context:,}, "
            "and two replicas of four need --tensor-parallel-size 4"
        )
        return dataclasses.replace(safe, replicas=1, reason=reason)
    best = "the smallest replicas" if config.pooling else "projected to be the fastest"
    reason = f"{best} with a context of {context:,}"
    reason += ", but for replicas of four chips" * (allowed[0] is not ranked[0])
    return dataclasses.replace(allowed[0], reason=reason)


def _choose(config: ModelConfig, options: EngineOptions, machine: TargetMachine) -> Layout:
    """Chooses by memory alone. This decides whether the model fits, and the context length."""
    layout = functools.partial(layout_of_size, config, options, machine)
    _check_sizes(config, options, machine)
    if machine.hosts > 1:
        return layout(machine.chips, f"one replica spans the {machine.hosts} hosts")
    if size := options.tensor_parallel_size:
        return layout(size)
    share = machine.chips // (options.data_parallel_size or 1)
    if (widest := widest_split(config, share)) == 1:
        uneven = f"the model's heads or MLP cannot be split evenly over {share} chips"
        return layout(1, "each replica has one chip" if share == 1 else uneven)
    try:
        alone = layout(1, "the model fits one chip with room for its cache")
    except DoesNotFit:
        return layout(widest, "the model does not fit one chip")
    context = options.max_model_len or config.max_positions
    if options.kv_cache_memory_bytes or _has_enough_cache(alone.memory, context):
        return alone
    return layout(widest, "one chip would leave too little room for the cache")


def _check_sizes(config: ModelConfig, options: EngineOptions, machine: TargetMachine) -> None:
    if machine.hosts == 1:
        sharding.check_shard_count(config, options.tensor_parallel_size or 1)
    check_chip_counts(options, machine)
    if machine.hosts > 1 and machine.chips not in (allowed := sharding.shard_counts(config)):
        raise SetupError(
            f"this model cannot be split over the {machine.chips} devices of {machine.hosts} "
            f"hosts; the numbers that work are {', '.join(map(str, allowed))}"
        )


def check_chip_counts(options: EngineOptions, machine: TargetMachine) -> None:
    """Refuses parallel sizes that this machine cannot provide for any model."""
    replicas, size = options.data_parallel_size or 1, options.tensor_parallel_size or 1
    if machine.hosts > 1:
        return _check_slice(options, machine)
    if replicas * size > machine.chips:
        sizes = {"--data-parallel-size": replicas, "--tensor-parallel-size": size}
        flags = " with ".join(f"{flag} {count}" for flag, count in sizes.items() if count > 1)
        raise SetupError(
            f"{flags} needs {replicas * size} devices, "
            f"and this machine has {machine.chips} ({machine.platform})"
        )
    if replicas > 1 and size not in CHIP_BOUNDS:
        raise SetupError(f"several replicas can have 1, 2 or 4 chips each, not {size}")


def _check_slice(options: EngineOptions, machine: TargetMachine) -> None:
    if (options.data_parallel_size or 1) > 1:
        raise SetupError(
            "several hosts make one replica, so they take no --data-parallel-size; "
            "for more replicas, run more servers"
        )
    devices = f"the {machine.chips} devices of {machine.hosts} hosts"
    if (size := options.tensor_parallel_size) not in (None, machine.chips):
        raise SetupError(f"--tensor-parallel-size {size} must cover {devices}, or be left out")


def _has_enough_cache(memory: MemoryPlan, context: int) -> bool:
    limits = memory.limits
    wanted = min(_MIN_CACHE_TOKENS, limits.max_sequences * limits.max_model_len)
    return limits.max_model_len == context and limits.cache_tokens >= wanted


def _remedies(
    config: ModelConfig, options: EngineOptions, machine: TargetMachine
) -> Iterator[dict[str, Any]]:
    """Yields each minimal set of changed settings with which the model fits."""
    unused = [name for name, value in _SAVINGS.items() if getattr(options, name) != value]
    if options.dtype == "auto":
        unused.remove("dtype")
    found: list[set[str]] = []
    for count in range(len(unused) + 1):
        for names in itertools.combinations(unused, count):
            if any(earlier <= set(names) for earlier in found):
                continue
            changed = dataclasses.replace(options, **{name: _SAVINGS[name] for name in names})
            try:
                layout = _choose(config, changed, machine)
            except SetupError:
                continue
            found.append(set(names))
            values = _SAVINGS | {
                "tensor_parallel_size": layout.tensor_parallel_size,
                "data_parallel_size": layout.replicas,
                "max_num_batched_tokens": layout.memory.limits.max_step_tokens,
                "max_num_seqs": layout.memory.limits.max_sequences,
                "kv_cache_memory_bytes": layout.memory.cache_bytes,
                "max_model_len": layout.memory.limits.max_model_len,
                "gpu_memory_utilization": 1,
            }
            yield {name: values[name] for name in names}


def _as_flags(changes: Mapping[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())

"""The memory plan: from the config alone, what fits on a device and how large the cache is."""

import dataclasses

from slipstream_engine.contract import Limits, LoraLimits
from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.reference_blocking import (
    XlaBlocking,
    choose_xla_blocking,
    expert_tiling,
    lora_tiling,
)
from slipstream_engine.kernels.tpu.blocking import Blocking
from slipstream_engine.models.cache_groups import window_groups
from slipstream_engine.models.config import Attention, ModelConfig
from slipstream_engine.options import PLATFORM_DEFAULTS, EngineOptions, PlatformDefaults
from slipstream_engine.planning import speculation
from slipstream_engine.planning.cache_size import CacheSizes
from slipstream_engine.planning.delta_net_cost import delta_net_scratch_bytes
from slipstream_engine.planning.matmuls import expert_work, lora_work
from slipstream_engine.planning.records import MemoryPlan
from slipstream_engine.runtime import batch, page_table, programs, window_tables
from slipstream_engine.sampling.sizes import TILE_ROWS
from slipstream_engine.sizes import DEFAULT_MAX_LOGPROBS, format_bytes, round_up
from slipstream_engine.weights import adapters, sharding
from slipstream_engine.weights.model import Model, device_bytes

# The share of free memory to plan with. The rest is for fragmentation and, off a TPU, for code.
_USABLE_SHARE = {"cpu": 0.9, "gpu": 0.95, "tpu": 0.99}
# Scoring a prompt takes a row for each token, so a step has at least this many rows.
_MIN_ROWS = 64
# A context shorter than this is of little use, so it needs an explicit --max-model-len.
_MIN_CONTEXT = 2048
# These exceed every size that `make check-tpu` sees. Layers share code, so depth adds little.
_TPU_PROGRAM_BYTES = 12 * 2**20
_TPU_SPARE_SCRATCH = 96 * 2**20


class DoesNotFit(SetupError):
    """Settings that take less memory might work."""

    def __init__(self, message: str, context: int | None = None) -> None:
        super().__init__(message)
        self.context = context  # A shorter context length that would fit.


def plan_memory(
    model: Model, options: EngineOptions, free_bytes: int, max_cache_bytes: int | None = None
) -> MemoryPlan:
    defaults = PLATFORM_DEFAULTS[model.platform]
    limits = _wanted_limits(model, options, defaults)
    sizes = CacheSizes.of(model, limits)
    page_bytes, smallest = sizes.unit_bytes.pages, sizes.sequence_bytes(1)
    bare = MemoryPlan(
        limits=limits,
        weight_bytes=device_bytes(model.weight_types()),
        adapter_bytes=device_bytes(adapters.slot_types(model, limits.lora)),
        cache_bytes=0,
        counts_bytes=device_bytes(programs.counts_type(model, limits)),
        scratch_bytes=_scratch_bytes(model, limits),
        code_bytes=_code_bytes(model, limits),
        output_bytes=_output_bytes(model, limits),
        notice=None,
    )
    draft_bytes, draft_page_bytes = _draft_bytes(speculation.draft_of(model, options), bare)
    share = min(_USABLE_SHARE[model.platform], options.gpu_memory_utilization or 1)
    usable = int(free_bytes * share)
    room = usable - bare.total_bytes - draft_bytes
    if draft_page_bytes:
        room = room * page_bytes // (page_bytes + draft_page_bytes)
    if room < smallest:
        the_draft = f", the draft model ({format_bytes(draft_bytes)})" * bool(draft_bytes)
        slots = f", the adapters' slots ({format_bytes(bare.adapter_bytes)}; see --max-loras)"
        raise DoesNotFit(
            f"the weights ({format_bytes(bare.weight_bytes)} a device){the_draft}"
            f"{slots * bool(limits.lora)} and the programs "
            f"({format_bytes(bare.total_bytes - bare.weight_bytes - bare.adapter_bytes)}) "
            f"leave no room for a cache in {format_bytes(usable)}"
        )

    if (asked := options.kv_cache_memory_bytes) is not None:
        if not smallest <= asked <= room:
            raise (DoesNotFit if asked > room else SetupError)(
                f"--kv-cache-memory-bytes must be from {smallest} (one page) to {room} "
                f"(what the weights leave), not {asked}"
            )
        budget = ceiling = asked
    else:
        ceiling = min(
            room, sizes.most_bytes(), room if max_cache_bytes is None else max_cache_bytes
        )
        budget = min(ceiling, defaults.kv_cache_memory_bytes or ceiling)
    divided = sizes.divide(budget, ceiling, options.max_model_len or 0, options.typical_seq_len)
    max_model_len, cache_bytes = divided.max_model_len, sizes.bytes_of(divided.pools)
    notice = None
    if model.config.limited_by and not options.max_model_len:
        notice = f"The context is limited to {max_model_len} tokens: {_limit_reason(model.config)}."
    if max_model_len < limits.max_model_len:
        shortfall = (
            f"a sequence of {limits.max_model_len} tokens needs a cache of "
            f"{format_bytes(sizes.sequence_bytes(limits.max_model_len))} a device, "
            f"and there is room for {format_bytes(sizes.sequence_bytes(max_model_len))}"
        ) + " beside the draft model" * bool(draft_bytes and asked is None)
        if not options.max_model_len and any(divided.pools[1:]) and page_bytes:
            shortfall += " beside the other sequences' windows or states"
        if options.max_model_len or (max_model_len < _MIN_CONTEXT and asked is None):
            raise DoesNotFit(shortfall, max_model_len)
        notice = f"The context is limited to {max_model_len} tokens: {shortfall}."
    return dataclasses.replace(
        bare,
        limits=divided,
        cache_bytes=cache_bytes,
        notice=notice,
        draft_bytes=draft_bytes + divided.page_count * draft_page_bytes,
    )


def _draft_bytes(draft: Model | None, main: MemoryPlan) -> tuple[int, int]:
    """What a draft model adds without its cache, and for each page."""
    if draft is None:
        return 0, 0
    limits = speculation.draft_limits(draft, main.limits)
    own = speculation.draft_programs(programs.start_up_programs(draft, limits))
    working = (
        _output_bytes(draft, limits)
        + len(own) * _TPU_PROGRAM_BYTES * (draft.platform == "tpu")
        + max(0, _scratch_bytes(draft, limits) - main.scratch_bytes)  # One program runs at a time.
    )
    page_bytes = CacheSizes.of(draft, limits).unit_bytes.pages
    return device_bytes(draft.weight_types()) + working, page_bytes


def _wanted_limits(model: Model, options: EngineOptions, defaults: PlatformDefaults) -> Limits:
    """The limits that the options ask for, before memory is considered. Its pools are empty."""
    trained = model.config.max_positions
    if options.max_model_len and options.max_model_len > trained:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than the model's {trained} positions"
            + (f": {_limit_reason(model.config)}" if model.config.limited_by else "")
        )
    tokens, sequences = step_sizes(options, model.platform)
    beside = options.max_prefill_beside_decodes or defaults.max_prefill_beside_decodes or tokens
    rows = max(sequences, _MIN_ROWS)
    if model.platform == "tpu":  # The sampler would copy logits that end in part of a tile.
        rows = round_up(rows, TILE_ROWS)
    context, asked = options.max_model_len or trained, options.speculative_config
    return Limits(
        vocab_size=model.config.vocab_size,
        max_model_len=context,
        max_sequences=sequences,
        max_step_tokens=tokens,
        max_step_rows=min(tokens, rows),
        max_prefill_beside_decodes=min(beside, tokens),
        page_size=options.block_size or defaults.block_size,
        page_count=0,
        long_rope_above=model.config.long_rope_above,
        speculation=speculation.speculation_of(model, options),
        # A draft model reads a sequence from its start, and into pages of the same ids.
        windows=None if asked and asked.draft_model else window_groups(model.config, context),
        lora=LoraLimits(slots=options.max_loras, rank=options.max_lora_rank)
        if options.enable_lora
        else None,
        state_count=0 if model.config.delta_net else None,
        max_logprobs=min(options.max_logprobs, model.config.vocab_size),
        logprobs_mode=options.logprobs_mode,
        pooling=model.config.pooling,
    )


def step_sizes(options: EngineOptions, platform: str) -> tuple[int, int]:
    """The most tokens in a step, and the most sequences."""
    defaults = PLATFORM_DEFAULTS[platform]
    tokens = options.max_num_batched_tokens or max(
        defaults.max_num_batched_tokens, options.max_num_seqs or 0
    )
    sequences = options.max_num_seqs or min(defaults.max_num_seqs, tokens)
    if sequences > tokens:
        raise SetupError(
            f"--max-num-batched-tokens {tokens} must be at least --max-num-seqs {sequences}, "
            "so that every running sequence gets a token in each step"
        )
    return tokens, sequences


def _limit_reason(config: ModelConfig) -> str:
    return f"its config has {config.limited_by}, which is not supported beyond that length"


def _scratch_bytes(model: Model, limits: Limits) -> int:
    """An upper estimate of the most temporary memory that any program needs."""
    config, tokens = model.config, limits.max_step_tokens
    logits = limits.max_step_rows * sharding.vocab_per_shard(config, model.mesh.size)
    forward = max(_layer_scratch_bytes(model, limits, x) for x in config.attention_kinds)
    forward += _expert_scratch_bytes(model, tokens) + _lora_scratch_bytes(model, limits)
    if delta_net := config.delta_net:
        shape = delta_net.per_shard(model.mesh.size)
        forward += delta_net_scratch_bytes(shape, tokens, limits.max_sequences)
    forward += 4 * 3 * tokens * config.layers * config.per_layer_width
    # The loop that lists alternatives may hold two copies of their ids and logprobs. The usual
    # number of them is within the allowance for the logits.
    listed = 2 * 8 * limits.max_step_rows * max(0, limits.max_logprobs - DEFAULT_MAX_LOGPROBS)
    if model.platform == "tpu":
        return _TPU_SPARE_SCRATCH + max(forward, 5 * logits + listed)
    return max(forward, 32 * logits + listed)


def _layer_scratch_bytes(model: Model, limits: Limits, attention: Attention) -> int:
    config, shards = model.config, model.mesh.size
    query_width = config.heads * attention.head_size // shards
    kv_width = 2 * sharding.kv_heads_per_shard(attention, shards) * attention.head_size
    blocking = blocking_of(model, limits, limits.max_step_tokens, attention)
    mlp_width = config.mlp_width * (2 if config.double_mlp_layers else config.has_dense_mlp)
    if isinstance(blocking, XlaBlocking):
        layer = 4 * config.width + 3 * mlp_width // shards + 6 * query_width + 2 * kv_width
        return 4 * limits.max_step_tokens * layer + blocking.scratch_bytes
    # One layer's results in float32. Fusions and the attention kernel store nothing else.
    layer = 2 * (config.width + mlp_width // shards + query_width) + kv_width
    return 4 * limits.max_step_tokens * layer


def _lora_scratch_bytes(model: Model, limits: Limits) -> int:
    """For an iteration of XLA's loop, in float32: a block of factors, and a tile's rows."""
    if (work := lora_work(model, limits.lora)) is None:
        return 0
    tile, block = lora_tiling(limits.max_step_tokens, work.slots, work.rank)
    widest = max(len(widths) * inputs + sum(widths) for inputs, widths in work.matrices)
    return 4 * widest * (block * work.rank + 2 * tile)


def _expert_scratch_bytes(model: Model, tokens: int) -> int:
    """For one layer, in float32. Every token might choose experts of the same shard."""
    if (work := expert_work(model)) is None:
        return 0
    share, width = work.share, model.config.width
    pairs, wide = tokens * share.per_token, max(matmul.inputs for matmul in work.down)
    routing = 2 * tokens * share.total
    if not isinstance(model.kernels, ReferenceKernels):
        # The C++ kernels keep each pair's inputs and results, for both matmuls.
        return 4 * (routing + 2 * pairs * (width + wide))
    tilings = [
        expert_tiling(tokens, share.per_token, share.per_chip, matmul.recipe)
        for matmul in (*work.gate_up, *work.down)
    ]
    # Results are stored by tile and then by pair, and XLA may copy the expert that it multiplies.
    rows = max(tile * most_tiles for tile, most_tiles in tilings) + pairs
    return 4 * (routing + 2 * pairs * share.per_chip + rows * (width + wide) + 2 * width * wide)


def blocking_of(
    model: Model, limits: Limits, tokens: int, attention: Attention
) -> Blocking | XlaBlocking:
    """Attention's block sizes for a bucket. XLA's also bound the memory of the C++ kernels."""
    shards, size = model.mesh.size, attention.head_size
    heads, kv_heads = model.config.heads // shards, sharding.kv_heads_per_shard(attention, shards)
    if model.kernels.name == "pallas":
        from slipstream_engine.kernels.tpu.ops import PallasKernels  # Imported late, as it is slow.

        assert isinstance(model.kernels, PallasKernels)
        pages = model.layer_cache_type(attention, limits.page_size, 1)
        return model.kernels.blocking_for((tokens, (heads + 2 * kv_heads) * size), size, pages)
    table = (min(tokens, limits.max_sequences), page_table.whole_shape(limits)[1])
    if attention.window and limits.windows:
        table = (table[0], window_tables.shapes(limits, table[0], tokens)["window_tables"][2])
    return choose_xla_blocking(tokens, table, heads, kv_heads, size, limits.page_size)


def _code_bytes(model: Model, limits: Limits) -> int:
    if model.platform != "tpu":
        return 0
    return len(programs.start_up_programs(model, limits)) * _TPU_PROGRAM_BYTES


def _output_bytes(model: Model, limits: Limits) -> int:
    """The inputs and results of two steps in flight, doubled to allow for the device's padding."""
    inputs = batch.packed_size(batch.forward_shapes(limits, limits.max_step_tokens))
    results = limits.max_step_rows * (model.config.width + 2 * limits.max_logprobs + 16)
    inputs += batch.packed_size(batch.processor_shapes(limits, limits.max_step_rows))
    # Two steps in flight may each have these. An empty one for each bucket also stays on the
    # device, and those add up to at most three times the largest.
    optional = (
        programs.banned_type(model, limits.max_step_rows),
        programs.biases_type(model, limits.max_step_rows),
        programs.whole_table_type(model, limits),
    )
    return 2 * 2 * 4 * (inputs + results) + 5 * device_bytes(optional)

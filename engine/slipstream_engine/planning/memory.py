"""The memory plan: from the config alone, what fits on a device and how large the cache is."""

import dataclasses

from slipstream_engine.contract import Limits, LoraLimits
from slipstream_engine.errors import SetupError
from slipstream_engine.models.cache_groups import window_groups
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import PLATFORM_DEFAULTS, EngineOptions, PlatformDefaults
from slipstream_engine.planning import speculation, working_memory
from slipstream_engine.planning.cache_size import CacheSizes
from slipstream_engine.planning.records import MemoryPlan
from slipstream_engine.runtime import programs
from slipstream_engine.sampling.sizes import TILE_ROWS
from slipstream_engine.sizes import format_bytes, round_up
from slipstream_engine.weights import adapters
from slipstream_engine.weights.model import Model, device_bytes

# The share of free memory to plan with. The rest is for fragmentation and, off a TPU, for code.
_USABLE_SHARE = {"cpu": 0.9, "gpu": 0.95, "tpu": 0.99}
# Scoring a prompt takes a row for each token, so a step has at least this many rows.
_MIN_ROWS = 64
# A context shorter than this is of little use, so it needs an explicit --max-model-len.
_MIN_CONTEXT = 2048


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
        scratch_bytes=working_memory.scratch_bytes(model, limits),
        code_bytes=working_memory.code_bytes(model, len(programs.start_up_programs(model, limits))),
        output_bytes=working_memory.output_bytes(model, limits),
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
    working = working_memory.output_bytes(draft, limits) + working_memory.code_bytes(
        draft, len(own)
    )
    # One program runs at a time, so the two models share their scratch.
    working += max(0, working_memory.scratch_bytes(draft, limits) - main.scratch_bytes)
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

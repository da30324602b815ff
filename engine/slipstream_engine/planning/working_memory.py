"""Estimates what the programs take beside the weights and the cache: scratch, code and results."""

from slipstream_engine.contract import Limits
from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.reference_blocking import (
    XlaBlocking,
    choose_xla_blocking,
    expert_tiling,
    lora_tiling,
)
from slipstream_engine.kernels.tpu.blocking import Blocking
from slipstream_engine.models.config import Attention
from slipstream_engine.planning.delta_net_cost import delta_net_scratch_bytes
from slipstream_engine.planning.matmuls import expert_work, lora_work
from slipstream_engine.runtime import batch, page_table, programs, window_tables
from slipstream_engine.sizes import DEFAULT_MAX_LOGPROBS
from slipstream_engine.weights import sharding
from slipstream_engine.weights.model import Model, device_bytes

# These exceed every size that `make check-tpu` sees. Layers share code, so depth adds little.
_TPU_PROGRAM_BYTES = 12 * 2**20
_TPU_SPARE_SCRATCH = 96 * 2**20


def scratch_bytes(model: Model, limits: Limits) -> int:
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


def code_bytes(model: Model, program_count: int) -> int:
    return program_count * _TPU_PROGRAM_BYTES if model.platform == "tpu" else 0


def output_bytes(model: Model, limits: Limits) -> int:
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

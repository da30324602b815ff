"""Builds the cost model of a layout on a TPU, and projects the layout's speed on chats."""

from collections import Counter

import jax

from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.models import decoder
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.cache_size import CacheSizes
from slipstream_engine.planning.cost_model import CostModel
from slipstream_engine.planning.lengths import chat_lengths
from slipstream_engine.planning.matmuls import (
    all_reduce_widths,
    dense_matmuls,
    expert_work,
    lora_work,
    matmul_of,
)
from slipstream_engine.planning.records import (
    AttentionWork,
    ChipWork,
    DeltaNetWork,
    Layout,
    LayoutSpeed,
)
from slipstream_engine.planning.speculation import draft_limits, draft_of, draft_programs
from slipstream_engine.planning.steady_state import SteadyState
from slipstream_engine.planning.working_memory import blocking_of
from slipstream_engine.runtime import batch, programs
from slipstream_engine.weights import adapters
from slipstream_engine.weights.model import Model, abstract_model, device_bytes

_WITHOUT_DRAFTS = {
    "speculation": "these speeds are of plain decoding, in the memory that the drafter leaves; "
    "`slipstream-bench project --acceptance` prices drafts"
}
_WITHOUT_ADAPTERS = {
    "adapters": "these speeds are of the base model, in the memory that the slots leave; "
    "`slipstream-bench project --lora-modules` prices adapters"
}


def speed_of(
    config: ModelConfig, options: EngineOptions, generation: str, layout: Layout, context: int
) -> LayoutSpeed:
    """Projects the speed on chats that fit `context`. Compare layouts only at the same context."""
    costs, limits = cost_model_of(config, options, generation, layout), layout.memory.limits
    found = SteadyState(costs, limits, chat_lengths(context), Sampling()).fastest()
    return LayoutSpeed(
        replicas=layout.replicas,
        tensor_parallel_size=layout.tensor_parallel_size,
        max_model_len=limits.max_model_len,
        sequences=round(layout.replicas * found.sequences),
        output_throughput=layout.replicas * found.output_throughput,
        step_ms=1000 * found.step_seconds,
        doubts=costs.unsupported_prices
        | (_WITHOUT_DRAFTS if limits.speculation else {})
        | (_WITHOUT_ADAPTERS if limits.lora else {}),
    )


def cost_model_of(
    config: ModelConfig, options: EngineOptions, generation: str, layout: Layout
) -> CostModel:
    model = abstract_model(config, layout.tensor_parallel_size, "tpu", options)
    limits, draft = layout.memory.limits, draft_of(model, options)
    draft_work = _chip_work(draft, draft_limits(draft, limits), draft_programs) if draft else None
    return CostModel(_chip_work(model, limits), generation, draft=draft_work)


def _chip_work(
    model: Model, limits: Limits, select_programs: programs.ProgramFilter = list
) -> ChipWork:
    """Lists what one chip computes, from the types that its programs are lowered with."""
    config, weights = model.config, model.weight_types()
    cache = model.cache_types(limits)
    started = select_programs(programs.start_up_programs(model, limits))

    def sizes(kind: str) -> tuple[int, ...]:
        return tuple(program.size for program in started if program.kind == kind)

    attention = tuple(
        AttentionWork(
            layers=count,
            window=layer.window,
            has_window_table=bool(layer.window and limits.windows),
            page_bytes=device_bytes(model.layer_cache_type(layer, limits.page_size, 1)),
            blockings={x: blocking_of(model, limits, x, layer) for x in sizes("forward")},
        )
        for layer, count in config.attention_kinds.items()
    )
    delta_net = None
    if shape := config.delta_net:
        delta_net = DeltaNetWork(
            layers=config.layers - len(config.softmax_attention),
            shape=shape.per_shard(model.mesh.size),
            max_spans=limits.max_sequences,
            pallas=model.kernels.name == "pallas",
        )
    units = CacheSizes.of(model, limits).unit_bytes
    return ChipWork(
        chips=model.mesh.size,
        width=config.width,
        vocab_size=config.vocab_size,
        activation_bytes=model.dtype.itemsize,
        matmuls=dense_matmuls(model),
        experts=expert_work(model),
        head=matmul_of(decoder.head_of(weights).matrix),
        all_reduces=dict(Counter(all_reduce_widths(config))),
        attention=attention,
        delta_net=delta_net,
        lora=lora_work(model, limits.lora),
        copy_bytes=units.pages + units.window_pages,  # The program copies a page of each pool.
        token_buckets=sizes("forward"),
        sample_buckets=sizes("sample"),
        processor_buckets=sizes(programs.WITH_PROCESSORS),
        weight_arrays=len(jax.tree.leaves((weights, adapters.slot_types(model, limits.lora)))),
        cache_arrays=len(jax.tree.leaves(cache)),
        upload_bytes=4 * batch.packed_size(batch.forward_shapes(limits, limits.max_step_tokens)),
    )

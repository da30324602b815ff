"""How much work the stages do on each kind of device."""

from typing import NamedTuple

from slipstream_bench.load.workload import Workload
from slipstream_bench.recipes.schema import Flags, StepGrid
from slipstream_bench.results.records import StepShape
from slipstream_engine.options import Quantization


class Sizes(NamedTuple):
    model: str  # Only its config is read, since the stages use dummy weights.
    quantization: Quantization
    grid: StepGrid
    load: Workload
    load_flags: Flags
    attention_flags: Flags
    layout_flags: Flags

    @property
    def step_flags(self) -> Flags:
        """The smallest engine limits that fit the grid."""
        sizes = self.grid.sizes
        return {
            "max_num_seqs": max(sequences for sequences, _, _ in sizes),
            "max_num_batched_tokens": max(sequences * tokens for sequences, tokens, _ in sizes),
            "max_model_len": max(tokens + context for _, tokens, context in sizes),
        }


# A step of serving is mostly decodes. The chunk is far into its prompt, where attention counts.
SWEEP_SHAPES = {
    "128 decodes after 1,000 tokens": StepShape(128, 1, 1000),
    "a chunk of 512 after 3,584": StepShape(1, 512, 3584),
}
SWEEP_FLAGS = {"max_num_seqs": 128, "max_num_batched_tokens": 512, "max_model_len": 4096}

_FULL = Sizes(
    model="llama-3.1-8b",
    quantization="int8",
    grid=StepGrid(
        batch_sizes=(1, 16, 64, 128),
        context_lens=(100, 380),  # One v5e chip has no room for a fourth page for each.
        prefill_lens=(512, 2048),
        prefill_context_lens=(0,),
    ),
    # More clients would measure the load generator, which is one process.
    load=Workload(per_chip=True, max_concurrency=16, num_prompts=64, input_len=256),
    load_flags={},  # With no flags, this is exactly the start that a user gets.
    attention_flags={},
    layout_flags={"max_num_seqs": 4, "max_num_batched_tokens": 16},
)
# This model has a third of the weights to generate, none to quantize, and fewer programs.
_QUICK = _FULL._replace(
    model="gemma-2b",
    quantization="none",
    grid=StepGrid(
        batch_sizes=(1, 16, 64),
        context_lens=(1000,),
        prefill_lens=(512,),
        prefill_context_lens=(0,),
    ),
    load=Workload(per_chip=True, max_concurrency=16, num_prompts=32),
    load_flags={"max_num_seqs": 32, "max_num_batched_tokens": 64, "max_model_len": 2048},
)
_CPU = Sizes(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    quantization="int8",
    grid=StepGrid(
        batch_sizes=(1, 8), context_lens=(128,), prefill_lens=(64,), prefill_context_lens=(0,)
    ),
    load=Workload(max_concurrency=4, num_prompts=8, input_len=32, output_len=32),
    load_flags={"max_num_seqs": 4, "max_num_batched_tokens": 4, "max_model_len": 128},
    attention_flags={"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 256},
    layout_flags={"max_num_seqs": 1, "max_num_batched_tokens": 1},
)


def sizes_for(platform: str, *, quick: bool) -> Sizes:
    if platform == "cpu":
        return _CPU
    if platform == "gpu":  # The larger model would not fit a card of 16 GB beside its cache.
        return _QUICK if quick else _FULL._replace(model=_QUICK.model, quantization="none")
    return _QUICK if quick else _FULL

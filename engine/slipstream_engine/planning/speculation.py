"""Describes the draft model on the main model's mesh, and what drafting costs."""

import dataclasses
import functools

from slipstream_engine.checkpoints.draft import about_the_draft, find_draft
from slipstream_engine.contract import Limits, Speculation
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions, Quantization
from slipstream_engine.planning.expert_cost import expert_seconds
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.planning.matmuls import expert_work, matrices_in
from slipstream_engine.planning.prices import ALL_REDUCE_LATENCY, Prices
from slipstream_engine.planning.records import ExpertWork
from slipstream_engine.runtime.programs import Program
from slipstream_engine.sizes import DEFAULT_MAX_LOGPROBS
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_engine.weights import sharding
from slipstream_engine.weights.model import Model, device_bytes

# So many more tokens double the time of a step that has one. A CPU's is measured. The others are
# half of the tokens at which the chip's arithmetic takes as long as reading int8 weights, because
# attention and sampling grow with the tokens too. With experts it takes fewer.
_DOUBLING_TOKENS = {"cpu": 16, "gpu": 64, "tpu": 64}
# A draft step has costs that do not shrink with its weights, as a share of a step of the model.
_DRAFT_STEP_OVERHEAD = 0.03
# For each layer of a step, the host spends this time once for each device, and twice besides.
# That was measured with CPU devices in the chips' place.
_DISPATCH_SECONDS = 8e-6
_PRICES = Prices(CHIPS["v5e"])


def draft_of(model: Model, options: EngineOptions) -> Model | None:
    asked = options.speculative_config
    if not (asked and asked.draft_model):
        return None
    config, quantization = _found(asked, options.quantization)
    with about_the_draft():
        sharding.check_shard_count(config, model.mesh.size)
        _refuse_recurrent(config)
        _refuse_embedding(config)
    return dataclasses.replace(model, config=config, quantization=quantization)


def speculation_of(model: Model, options: EngineOptions) -> Speculation | None:
    if (asked := options.speculative_config) is None:
        return None
    _refuse_recurrent(model.config)
    _refuse_embedding(model.config)
    device, host = _step_seconds(model)
    step, step_cost = max(device, host), None
    if draft := draft_of(model, options):
        step_cost = round(max(_step_seconds(draft)) / step + _DRAFT_STEP_OVERHEAD, 4)
    doubling_tokens, first_tokens_cost = _token_costs(model, step, asked.max_draft_tokens)
    return Speculation(
        max_draft_tokens=asked.max_draft_tokens,
        prompt_lookup=asked.prompt_lookup,
        doubling_tokens=doubling_tokens,
        draft_step_cost=step_cost,
        wait_cost=round(min(device, host) / step + first_tokens_cost, 4),
    )


def draft_limits(draft: Model, limits: Limits) -> Limits:
    """The draft model has the same slots and page ids as the main one."""
    return dataclasses.replace(
        limits,
        vocab_size=draft.config.vocab_size,
        long_rope_above=draft.config.long_rope_above,
        speculation=None,
        lora=None,
        max_logprobs=DEFAULT_MAX_LOGPROBS,
        logprobs_mode="raw_logprobs",
    )


def draft_programs(every: list[Program]) -> list[Program]:
    """A draft needs no logits processors, and its steps are too cheap to be worth every bucket."""
    largest = {program.kind: program.size for program in every}
    return [
        program
        for program in every
        if program.kind in ("forward", "sample")
        and (program.size.bit_count() == 1 or program.size == largest[program.kind])
    ]


def _refuse_embedding(config: ModelConfig) -> None:
    if config.pooling:
        raise SetupError(
            "an embedding model draws no tokens, so --speculative-config cannot use it"
        )


def _refuse_recurrent(config: ModelConfig) -> None:
    if config.delta_net:
        raise SetupError(
            f"{config.family} has recurrent layers, whose state cannot take back a rejected draft; "
            "leave out --speculative-config"
        )


@functools.cache  # A search for a layout plans the memory many times.
def _found(asked: SpeculativeConfig, usual: Quantization) -> tuple[ModelConfig, Quantization]:
    draft = find_draft(EngineOptions(speculative_config=asked, quantization=usual))
    assert draft
    return draft.config, draft.options.quantization


def _token_costs(model: Model, step: float, longest_draft: int) -> tuple[int, float]:
    """The tokens that double a step, and the most by which a draft costs more than that implies.

    Each token of a draft brings in experts of its own, and the first tokens bring in the most.
    """
    dense = _DOUBLING_TOKENS[model.platform]
    if (work := expert_work(model)) is None:
        return dense, 0

    def added(tokens: int) -> float:
        experts = _expert_seconds(model, work, 1 + tokens) - _expert_seconds(model, work, 1)
        return tokens / dense + experts / step

    # Nothing is drafted unless fewer sequences run than this, so it is at least two.
    doubling = max(n for n in range(2, dense + 1) if n == 2 or added(n) <= 1)
    return doubling, max(added(n) - n / doubling for n in range(longest_draft + 1))


def _step_seconds(model: Model) -> tuple[float, float]:
    """Roughly what a step of one token takes of the device, and of the host meanwhile.

    Every device counts as a v5e chip. On a CPU only the ratio of two models' times is used.
    """
    layers, chips = model.config.layers, model.mesh.size
    reading = _PRICES.stream(_bytes_always_read(model))
    if work := expert_work(model):
        reading += _expert_seconds(model, work, 1)
    if model.platform == "cpu":  # The host shares the cores, so a plain step hides nothing.
        return reading, 0
    all_reduces = 2 * layers * ALL_REDUCE_LATENCY * (chips > 1)
    return reading + all_reduces, layers * (2 + min(chips, 8)) * _DISPATCH_SECONDS


def _bytes_always_read(model: Model) -> int:
    """That leaves out the experts, and an embedding that is not also the head."""
    weights = model.weight_types()
    experts = [matrix for matrix in matrices_in(weights.layers) if matrix.experts]
    looked_up = (weights.head and weights.embedding, weights.per_layer and weights.per_layer[0])
    return device_bytes(weights) - device_bytes((experts, looked_up))


def _expert_seconds(model: Model, work: ExpertWork, tokens: int) -> float:
    """What the experts take in a step of so many tokens, as the cost model prices it.

    The price of routing is that of XLA's loop over tiles, which the C++ kernels do not have.
    """
    found = expert_seconds(work, _PRICES, tokens, tokens, model.dtype.itemsize)
    return found.matmuls + found.routing * (model.platform != "cpu")

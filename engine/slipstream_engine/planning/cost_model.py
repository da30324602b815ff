"""Estimates a step's time on a TPU from its plan, without JAX. Nothing here is measured.

As in the executor, a step runs the smallest `forward` bucket that holds its tokens, and then the
smallest sampling bucket that holds its rows.
"""

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from slipstream_engine.contract import Row, Sampling, StepPlan
from slipstream_engine.kernels.reference_blocking import XlaBlocking
from slipstream_engine.planning.attention_cost import LayersCost, attention_costs
from slipstream_engine.planning.delta_net_cost import DeltaNetCost
from slipstream_engine.planning.expert_cost import expert_seconds
from slipstream_engine.planning.expert_load import UNIFORM_ROUTING
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.planning.lora_cost import LoraCost, load_seconds
from slipstream_engine.planning.prices import ATTENTION_OVERHEAD, Prices
from slipstream_engine.planning.records import ChipWork
from slipstream_engine.planning.sampler_work import sampler_work
from slipstream_engine.quantization import INT4_GROUPS
from slipstream_engine.sampling.sizes import RUN

PARTS = MATMULS, QUANTIZATION, ATTENTION, OVERHEAD, ALL_REDUCES, LOGITS, SAMPLING = (
    "matmuls",
    "quantization",
    "attention",
    "attention overhead",
    "all-reduces",
    "logits",
    "sampling",
)
EXPERTS, ROUTING = "experts", "routing"  # Only a mixture of experts has these parts.
DELTA_NET = "linear attention"  # Gated DeltaNet between its matmuls, in a model that has it.
ADAPTERS, ADAPTER_LOADS = "adapters", "adapter loads"  # Only with LoRA.
DRAFT_MODEL = "draft model"  # The one part of a step that the draft model runs.
Seconds = Mapping[str, float]  # Keyed by the names of parts.

_SAMPLER_SUM_BYTES = RUN * 4  # One of the sampler's all-reduces carries at most this for a row.
_PROCESSOR_FIELDS = ("logit_bias", "presence_penalty", "frequency_penalty", "repetition_penalty")


class CostModel:
    """Prices one replica's steps. `efficiency` multiplies every assumed share of a peak speed."""

    def __init__(
        self,
        work: ChipWork,
        generation: str,
        efficiency: float = 1.0,
        draft: ChipWork | None = None,
    ) -> None:
        self.work, self.generation = work, generation
        self.draft: CostModel | None = None
        if draft:
            self.draft = CostModel(draft, generation, efficiency)
        self._prices = Prices(CHIPS[generation], efficiency, float32=work.activation_bytes == 4)
        self._layers = _layer_costs(work, self._prices)
        self._attention_layers = sum(kind.layers for kind in work.attention)
        self._lora = {
            bucket: LoraCost(work.lora, self._prices, bucket, work.activation_bytes)
            for bucket in work.token_buckets
            if work.lora
        }
        self.forward = functools.cache(self._forward)
        self.sample = functools.lru_cache(2**12)(self._sample)

    def at_efficiency(self, efficiency: float) -> "CostModel":
        draft = self.draft.work if self.draft else None
        return CostModel(self.work, self.generation, efficiency, draft)

    @property
    def unsupported_prices(self) -> dict[str, str]:
        """The prices of this replica that no published timing supports, by short name."""
        experts = self.work.experts
        grouped = (*experts.gate_up, *experts.down) if experts else ()
        recipes = {matmul.recipe for matmul in (*self.work.matmuls, *grouped)}
        blocking = self.work.attention[0].blockings[self.work.token_buckets[0]]
        found = {
            "v6e's efficiencies": self.generation != "v5e"
            and "v6e is given the shares of peak speed that were timed on v5e",
            "w8a8's price": "w8a8" in recipes
            and "one estimate of the compiler, and no timing, is behind w8a8's rotation",
            "int4's price": not (recipes - {"mxfp4"}).isdisjoint(INT4_GROUPS)
            and "nothing is known of the cost of widening int4's weights, so it is priced as int8",
            "MXFP4's price": "mxfp4" in recipes
            and "nothing is known of the cost of widening MXFP4 weights, so it is priced as int8",
            "XLA attention's price": isinstance(blocking, XlaBlocking)
            and "no timing is behind XLA's attention, which is priced by its bytes and its loops",
            "float32's price": self._prices.float32
            and "no timing is behind float32, whose product is assumed to cost six of bfloat16",
            "the experts' price": bool(experts)
            and "no timing is behind the loop over experts, which is priced by its tiles, "
            "its gathers and a fixed time for each iteration",
            "Gated DeltaNet's price": bool(self.work.delta_net)
            and "no timing is behind Gated DeltaNet, which is priced by its states' bytes, "
            "its chunks' matmuls and a fixed time for each iteration",
            "LoRA's price": bool(self.work.lora)
            and "no timing is behind the adapters' loop, which is priced by its matmuls, its "
            "rows' bytes and a fixed time for each iteration, or behind loading them",
        } | (UNIFORM_ROUTING if experts else {})
        of_the_draft = self.draft.unsupported_prices if self.draft else {}
        return {name: reason for name, reason in found.items() if reason} | of_the_draft

    def step(self, plan: StepPlan) -> dict[str, float]:
        """The seconds of device time for each part, or for DRAFT_MODEL alone."""
        if plan.draft:
            assert self.draft
            return {DRAFT_MODEL: total([self.draft.step(plan._replace(draft=False))])}
        loading = {}
        if plan.adapter_loads and (lora := self.work.lora):
            layers = (load.layer for load in plan.adapter_loads)
            loading[ADAPTER_LOADS] = load_seconds(lora, layers, self.work.chips)
            if not plan.spans:
                return loading
        spans = [(span.start, len(span.tokens)) for span in plan.spans]
        tokens = sum([length for _, length in spans])
        parts = dict.fromkeys(PARTS, 0.0) | dict(self.forward(tokens)) | loading
        if self._lora:
            adapted = zip((length for _, length in spans), plan.adapter_slots, strict=False)
            parts[ADAPTERS] = self._lora[_bucket(self.work.token_buckets, tokens)].of_spans(adapted)
        for part, seconds in self.attention(spans, tokens).items():
            parts[part] += seconds
        copied = 2 * len(plan.page_copies) * self.work.copy_bytes
        parts[ATTENTION] += self._prices.attention(copied)
        for part, seconds in self._of_rows(plan.rows).items():
            parts[part] += seconds
        return parts

    def attention(self, spans: Sequence[tuple[int, int]], tokens: int) -> Seconds:
        """Prices spans, each a first position and a length, in a step of `tokens` tokens."""
        parts = {OVERHEAD: ATTENTION_OVERHEAD * len(spans) * self._attention_layers}
        bucket = _bucket(self.work.token_buckets, tokens)
        for part, costs in self._layers:
            parts[part] = parts.get(part, 0) + costs[bucket].of_spans(spans)
        return parts

    def _forward(self, tokens: int) -> Seconds:
        """Prices the part of `forward` that does not depend on the spans."""
        work, prices, bucket = self.work, self._prices, _bucket(self.work.token_buckets, tokens)
        parts = {
            MATMULS: sum(n * prices.matmul(x, bucket) for x, n in work.matmuls.items()),
            QUANTIZATION: sum(n * prices.beside_matmul(x, bucket) for x, n in work.matmuls.items()),
            ALL_REDUCES: sum(
                n * prices.all_reduce(bucket * width * work.activation_bytes, work.chips)
                for width, n in work.all_reduces.items()
            ),
        }
        for part, costs in self._layers:
            parts[part] = parts.get(part, 0) + costs[bucket].of_tiles(tokens, bucket)
        if work.experts:
            found = expert_seconds(work.experts, prices, tokens, bucket, work.activation_bytes)
            parts[QUANTIZATION] += found.quantization
            parts |= {EXPERTS: found.matmuls, ROUTING: found.routing}
        return parts

    def _of_rows(self, rows: Sequence[Row]) -> Seconds:
        # Hashing each row's options would take longer than all the rest of a step's price.
        if len({id(row.sampling) for row in rows}) == 1:
            return self.sample(rows[0].sampling, len(rows))
        return self._of_kinds(Counter(_without_seed(row.sampling) for row in rows)) if rows else {}

    def _sample(self, sampling: Sampling, rows: int) -> Seconds:
        return self._of_kinds({sampling: rows})

    def _of_kinds(self, counts: Mapping[Sampling, int]) -> Seconds:
        """All rows share a greedy step's work, and each kind of row adds what it needs beyond.

        Part of the sampler applies the logits processors to the whole bucket, so every kind of row
        is priced with the costliest processors of any row. That overestimates the time.
        """
        heaviest = max(counts, key=lambda x: (len(x.logit_bias), x.penalizes))
        processors = {name: getattr(heaviest, name) for name in _PROCESSOR_FIELDS}
        work, prices = self.work, self._prices
        buckets = work.processor_buckets if heaviest.needs_processors else work.sample_buckets
        bucket = _bucket(buckets, sum(counts.values()))
        passes, all_reduces = greedy = sampler_work(
            Sampling(), bucket, bucket, work.vocab_size, work.chips
        )
        for sampling, count in counts.items():
            processed = dataclasses.replace(sampling, **processors)
            own = sampler_work(processed, count, bucket, work.vocab_size, work.chips)
            passes += own.passes - greedy.passes
            all_reduces += own.all_reduces - greedy.all_reduces
        return {
            LOGITS: prices.matmul(work.head, bucket),
            QUANTIZATION: prices.beside_matmul(work.head, bucket),
            SAMPLING: passes * prices.logits_pass(bucket * work.head.outputs),
            ALL_REDUCES: all_reduces * prices.all_reduce(bucket * _SAMPLER_SUM_BYTES, work.chips),
        }


def total(costs: Iterable[Seconds]) -> float:
    return sum(sum(parts.values()) for parts in costs)


def _layer_costs(work: ChipWork, prices: Prices) -> list[tuple[str, Mapping[int, LayersCost]]]:
    """For each kind of layer, the part that it counts in and its cost in each bucket."""
    size = work.activation_bytes
    found: list[tuple[str, Mapping[int, LayersCost]]] = [
        (ATTENTION, attention_costs(kind, prices, size)) for kind in work.attention
    ]
    if own := work.delta_net:
        found += [(DELTA_NET, {x: DeltaNetCost(own, x, prices, size) for x in work.token_buckets})]
    return found


def _without_seed(sampling: Sampling) -> Sampling:
    return dataclasses.replace(sampling, seed=0, choice=0)


def _bucket(buckets: Sequence[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]

"""The replica configurations that are worth simulating, each with its closed-form bounds."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slipstream_bench.recipes.schema import Flags
from slipstream_bench.sizing.bounds import Bounds, bounds_of
from slipstream_bench.sizing.demand import Demand
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.contract import Limits, Sampling
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.cost_model import CostModel, total
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.layout import layout_of_size, replica_sizes
from slipstream_engine.planning.priced_layouts import cost_model_of

_PRECISIONS: tuple[Flags, ...] = (
    {},
    {"quantization": "int8"},
    *({"quantization": x, "kv_cache_dtype": "int8"} for x in ("int8", "w8a8", "int4")),
)
_FEW_SLOTS, _MOST_SLOTS = 64, 1024
_WORTH_A_FLAG = 1.03  # Doubling the slots must raise the load by this factor.
_PREFILL_CHUNKS = (1024, 512, 256, 128)
_CHUNK_SHARE = 0.7  # A chunk's share of the limit on the time per token. Decodes need the rest.


@dataclass(frozen=True, kw_only=True)
class Candidate:
    engine: EngineSpec  # It has every flag that the server needs.
    hosts: Sequence[Hardware]  # The hosts that such replicas fill, smallest first.
    limits: Limits
    costs: CostModel
    bounds: Bounds

    @property
    def chips(self) -> int:
        return self.costs.work.chips

    @property
    def precision(self) -> tuple[str, str]:
        options = self.engine.options
        return options.quantization, options.kv_cache_dtype


def candidates(
    engine: EngineSpec, hardware: Sequence[Hardware], demand: Demand
) -> Iterator[Candidate]:
    """Every candidate keeps the flags that the user gave."""
    for size, hosts in _sizes(engine, hardware):
        for flags in precisions(engine):
            sized = engine.with_flags(**flags | {"tensor_parallel_size": size})
            if found := _with_best_slots(sized, hosts, demand):
                yield found


def precisions(engine: EngineSpec) -> list[Flags]:
    """Returns the engine's flags with each precision that they allow, highest precision first."""
    stored = {"quantization": engine.options.quantization}
    fixed = engine.flags | (stored if engine.checkpoint.is_quantized() else {})
    return list({tuple(sorted((x | fixed).items())): x | fixed for x in _PRECISIONS}.values())


def _sizes(
    engine: EngineSpec, hardware: Sequence[Hardware]
) -> Iterator[tuple[int, list[Hardware]]]:
    hosts: dict[tuple[str, int], list[Hardware]] = {}
    for host in sorted(hardware, key=lambda host: host.chips):
        for size in replica_sizes(engine.config, host.machine):
            if engine.options.tensor_parallel_size in (None, size):
                hosts.setdefault((host.generation, size), []).append(host)
    return ((size, each) for (_, size), each in hosts.items())


def _with_best_slots(
    engine: EngineSpec, hosts: Sequence[Hardware], demand: Demand
) -> Candidate | None:
    def with_slots(slots: int) -> Candidate | None:
        return _planned(engine.with_flags(max_num_seqs=slots), hosts, demand)

    best = _planned(engine, hosts, demand)
    if "max_num_seqs" in engine.flags:
        return best
    if best is None:  # Each slot takes memory for its logits and its counts.
        return with_slots(_FEW_SLOTS)
    while best.limits.max_sequences == best.bounds.sequences < _MOST_SLOTS:
        more = with_slots(2 * best.limits.max_sequences)
        if not more or more.bounds.load < _WORTH_A_FLAG * best.bounds.load:
            break
        best = more
    return best


def with_shorter_prefills(candidate: Candidate, demand: Demand) -> Iterator[Candidate]:
    """A long chunk of prompt stalls every stream, which can break a limit on the time per token."""
    engine, costs, limits = candidate.engine, candidate.costs, candidate.limits
    limit = demand.workload.goodput.get("tpot")
    if not limit or "max_prefill_beside_decodes" in engine.flags:
        return

    def is_short(tokens: int) -> bool:
        step = costs.forward(min(tokens, limits.max_step_tokens))
        return 1000 * total([step]) <= _CHUNK_SHARE * limit

    chunk = next(filter(is_short, _PREFILL_CHUNKS), _PREFILL_CHUNKS[-1])
    if chunk < limits.max_step_tokens:
        limits = dataclasses.replace(limits, max_prefill_beside_decodes=chunk)
        yield dataclasses.replace(
            candidate,
            engine=engine.with_flags(max_prefill_beside_decodes=chunk),
            limits=limits,
            bounds=bounds_of(costs, limits, demand, sampling_of(engine, demand)),
        )


def _planned(engine: EngineSpec, hosts: Sequence[Hardware], demand: Demand) -> Candidate | None:
    config, options = engine.config, engine.options
    with contextlib.suppress(SetupError):
        size = engine.flags["tensor_parallel_size"]
        layout = layout_of_size(config, options, hosts[0].machine, size)
        costs, limits = (
            cost_model_of(config, options, hosts[0].generation, layout),
            layout.memory.limits,
        )
        bounds = bounds_of(costs, limits, demand, sampling_of(engine, demand))
        return Candidate(engine=engine, hosts=hosts, limits=limits, costs=costs, bounds=bounds)
    return None


def sampling_of(engine: EngineSpec, demand: Demand) -> Sampling:
    return dataclasses.replace(engine.default_sampling, **demand.workload.sampling_settings)

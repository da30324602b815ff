"""The stages that time steps, and that project what was measured."""

from slipstream_bench.measures.steps.timing import price_steps, timed_rounds
from slipstream_bench.projection.project import Projector
from slipstream_bench.qualify.few_programs import only_programs_for
from slipstream_bench.qualify.stage import Findings, StageContext, start_checks
from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import Check, LoadResult, Record, of_type
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.planning.hardware import Hardware


def steps(
    engine: EngineSpec, grid: StepGrid, hardware: Hardware | None, context: StageContext
) -> Findings:
    engine = context.on_working_kernels(engine)
    tokens = {sequences * each for sequences, each, _ in grid.sizes}
    programs = only_programs_for(tokens, rows={sequences for sequences, _, _ in grid.sizes})
    for timed in timed_rounds(engine, grid, None, programs):
        yield timed
    kernels = timed.server["kernels"]
    yield Check("steps", "passed", f"{len(timed.steps)} shapes on {kernels} kernels")
    yield from start_checks(timed.server)
    if hardware:
        yield price_steps(_as_it_ran(engine, timed), grid, hardware)


def projected_load(engine: EngineSpec, hardware: Hardware, context: StageContext) -> Findings:
    """Needs no chip, but measures the host's costs, so it cannot run beside another stage."""
    if engine.options.speculative_config:
        yield Check("projection", "note", "with a drafter, run `project --acceptance` instead")
    elif runs := of_type(LoadResult, context.earlier):
        yield Projector.on_tpu(_as_it_ran(engine, runs[0]), hardware).project(runs[0].workload)
    else:
        yield Check("projection", "cut", "no load was measured, so there is nothing to project")


def _as_it_ran(engine: EngineSpec, measured: Record) -> EngineSpec:
    """A start may have taken other kernels, another layout or a smaller cache than planned."""
    facts = measured.server
    if "cache_size" in facts["fallbacks"]:
        engine = engine.with_flags(kv_cache_memory_bytes=facts["cache_bytes"] // facts["chips"])
    return engine.with_flags(
        tpu_kernels="pallas" if facts["kernels"] == "pallas" else "xla",
        data_parallel_size=facts["replicas"],
        tensor_parallel_size=facts["chips"] // facts["replicas"],
        max_model_len=facts["max_model_len"],
    )

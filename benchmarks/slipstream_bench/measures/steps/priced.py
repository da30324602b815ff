"""The same steps on a TPU that is not there: priced by the cost model, and not timed."""

from slipstream_bench.measures.steps.peaks import peaks_of
from slipstream_bench.measures.steps.roofline import Roofline
from slipstream_bench.measures.steps.shapes import plan_of, sampling_of, shapes_within
from slipstream_bench.recipes.schema import StepGrid
from slipstream_bench.results.records import COST_MODEL, StepResult
from slipstream_bench.targets.engines import Engine, facts_of
from slipstream_engine.planning.hardware import Hardware


def price_steps(engine: Engine, grid: StepGrid, hardware: Hardware) -> StepResult:
    layout, info, costs = engine.planned_on(hardware)
    limits, sampling = layout.memory.limits, sampling_of(grid)
    roofline = Roofline(engine.config, info, limits, peaks_of(info))
    shapes, doubts = shapes_within(grid, limits)
    return StepResult(
        label=engine.label,
        model_id=engine.public_name,
        doubts=doubts | costs.unsupported_prices,
        chips=info.chips,
        server=facts_of(info, limits),
        priced_by=COST_MODEL,
        temperature=grid.temperature,
        top_p=grid.top_p,
        peaks=roofline.peaks,
        steps=tuple(
            roofline.step(shape, [sum(costs.step(plan_of(shape, limits, sampling)).values())])
            for shape in shapes
        ),
    )

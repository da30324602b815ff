"""The back-test: our figures beside those that others measured for the same work."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slipstream_bench.recipes.schema import BackTest, Recipe
from slipstream_bench.reports.engine_tables import step_text
from slipstream_bench.reports.tables import MEASURED, PROJECTED, Table, number
from slipstream_bench.reports.tpu_tables import tpu_entries
from slipstream_bench.reports.words import dtype_text, workload_text
from slipstream_bench.results.records import Result, StepsResult, of_type


class BackTestRow(NamedTuple):
    kind: str  # Whether our figure is measured or projected.
    work: str
    unit: str
    theirs: float
    ours: float
    ratio: float  # Our time over theirs.


def back_test_rows(
    recipe: Recipe, test: BackTest, results: Sequence[Result]
) -> Iterator[BackTestRow]:
    theirs = dict(zip(recipe.steps.sizes if recipe.steps else (), test.ms, strict=True))
    for result in of_type(StepsResult, results):
        kind = PROJECTED if result.priced_by else MEASURED
        for step in result.steps:
            if ms := theirs.get(step.shape.sizes):
                ours = step.median_ms
                yield BackTestRow(kind, step_text(step.shape), "ms", ms, ours, ours / ms)
    for entry in tpu_entries([recipe], {recipe.name: results}):
        if (rate := test.tokens_per_second) and entry.comparable:
            work, ours = workload_text(entry.workload), entry.tokens_per_second
            yield BackTestRow(entry.kind, work, "tokens/s", rate, ours, rate / ours)


def back_test_table(recipes: Sequence[Recipe], results: Mapping[str, Sequence[Result]]) -> Table:
    """A row holds two kinds of figure, so its columns say which is which."""
    return Table(
        {
            "Model": recipe.model,
            "Device": recipe.hardware,
            "dtype": dtype_text(*map(recipe.serve.get, ("quantization", "kv_cache_dtype"))),
            "Work": check.work,
            "Published by": test.by,
            "Theirs, published": f"{number(check.theirs)} {check.unit}",
            f"Ours, {check.kind}": f"{number(check.ours)} {check.unit}",
            "Our time over theirs": f"{check.ratio:.2f}",
            "Aim": "met" if test.within[0] <= check.ratio <= test.within[1] else "missed",
        }
        for recipe in recipes
        if (test := recipe.back_test)
        for check in back_test_rows(recipe, test, results[recipe.name])
    )

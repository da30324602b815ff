"""Published, projected and measured throughput on a TPU, each in the same form."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slipstream_bench.load.workload import Workload
from slipstream_bench.recipes.schema import Published, Recipe
from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.tables import MEASURED, PROJECTED, PUBLISHED, middle
from slipstream_bench.reports.words import dtype_words, grouped
from slipstream_bench.results.doubts import fell_short
from slipstream_bench.results.records import LoadResult, Outcome, Projection, Result
from slipstream_engine.planning.hardware import find_hardware

_LATENCIES = [f"{kind}_{name}_ms" for kind in ("median", "p90") for name in ("ttft", "tpot")]


class Entry(NamedTuple):
    recipe: Recipe
    kind: str
    label: str
    workload_name: str
    workload: Workload
    date: str
    model: str
    dtype: str
    cache_length: int | None
    batch_size: int
    chips: int
    tokens_per_second: float
    layout: str = ""
    halved: float | None = None
    uncapped: float | None = None  # Where the front end, and not the chips, sets the figure.
    latencies: Mapping[str, float | None] = {}
    cost: float | None = None  # Of a million output tokens.
    doubts: str = ""
    comparable: bool = True  # It did the work that was asked.

    @property
    def per_chip(self) -> float:
        return self.tokens_per_second / self.chips

    @property
    def generation(self) -> str:
        return find_hardware(self.recipe.hardware).generation

    @property
    def device(self) -> str:
        return f"{self.generation}-{self.chips}"


def tpu_entries(recipes: Sequence[Recipe], results: Mapping[str, Sequence[Result]]) -> list[Entry]:
    entries = []
    for recipe in recipes:
        entries += [_published(recipe, recipe.published)] if recipe.published else []
        entries += _ours(recipe, results[recipe.name])
    return entries


def beside_published(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Each published row, with our first server's figure for the same work."""
    alike = grouped(entries, lambda x: (x.recipe.name, x.workload_name))
    return [(x[0], x[1]) for x in alike if x[0].kind == PUBLISHED and x[1:] and x[1].comparable]


def _published(recipe: Recipe, row: Published) -> Entry:
    name, load = next(iter(recipe.workloads.items()))
    return Entry(
        recipe=recipe,
        kind=PUBLISHED,
        label=row.by,
        workload_name=name,
        workload=load,
        date=row.date.isoformat(),
        model=recipe.model,
        dtype=dtype_words(recipe.serve.get("quantization"), recipe.serve.get("kv_cache_dtype")),
        cache_length=recipe.serve.get("max_model_len"),
        batch_size=row.batch_size,
        chips=find_hardware(recipe.hardware).chips,
        tokens_per_second=row.tokens_per_second,
    )


def _ours(recipe: Recipe, results: Sequence[Result]) -> Iterator[Entry]:
    ours = [x for x in results if isinstance(x, LoadResult | Projection)]
    for alike in grouped(ours, lambda x: (x.label, x.workload_name)):
        first, runs = alike[0], [x for x in alike if isinstance(x, LoadResult)]
        replicas, chips = first.server["replicas"], first.chips or first.server["chips"]
        entry = Entry(
            recipe=recipe,
            kind=MEASURED,
            label=first.label,
            workload_name=first.workload_name or "",
            workload=first.workload,
            date=first.date,
            model=first.model_id,
            dtype=dtype_words(first.server["quantization"], first.server["kv_cache_dtype"]),
            cache_length=first.server["max_model_len"],
            batch_size=replicas * first.server["max_sequences"],
            chips=chips,
            tokens_per_second=middle(x.output_throughput for x in runs) or 0,
            layout=f"{replicas} x {chips // replicas}",
            latencies={key: middle(getattr(x, key) for x in runs) for key in _LATENCIES},
            cost=middle(x.cost_per_million_output_tokens for x in runs),
            doubts=doubt_names(alike),
            comparable=not fell_short(runs),
        )
        yield (
            _as_projected(entry, first.projected, first.halved)
            if isinstance(first, Projection)
            else entry
        )


def _as_projected(entry: Entry, outcome: Outcome, halved: Outcome | None) -> Entry:
    speed, uncapped = outcome.output_throughput, outcome.replicas_output_throughput
    return entry._replace(
        kind=PROJECTED,
        tokens_per_second=speed,
        halved=halved.output_throughput if halved else None,
        uncapped=uncapped if uncapped > speed else None,
        latencies=outcome.latencies,
        cost=outcome.cost_per_million_output_tokens,
    )

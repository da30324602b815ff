"""TPU throughput, in the columns of JetStream's tables: published rows, and ours below each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slipstream_bench.recipes import Recipe
from slipstream_bench.reports.tables import MEASURED, PROJECTED, PUBLISHED, Table, middle, number
from slipstream_bench.reports.words import dtype_words, grouped
from slipstream_bench.results.records import LoadResult, Projection, Result
from slipstream_engine.planning.hardware import find_hardware


class Entry(NamedTuple):
    recipe: Recipe
    kind: str
    label: str
    workload: str  # Its name in the recipe.
    date: str
    dtype: str
    batch_size: int
    chips: int
    tokens_per_second: float
    layout: str = ""
    halved: float | None = None

    @property
    def series(self) -> tuple[object, ...]:
        """Equal for entries that differ only in their chips."""
        generation = find_hardware(self.recipe.hardware).generation
        return self.recipe.model, generation, self.kind, self.label, self.workload, self.dtype


def tpu_entries(recipes: Sequence[Recipe], results: Mapping[str, Sequence[Result]]) -> list[Entry]:
    return [entry for recipe in recipes for entry in _entries(recipe, results[recipe.name])]


def tpu_table(entries: Sequence[Entry]) -> Table:
    on_one_chip = {x.series: x.tokens_per_second for x in entries if x.chips == 1}

    def row(x: Entry) -> dict[str, object]:
        recipe, load, speed = x.recipe, x.recipe.workloads[x.workload], x.tokens_per_second
        ours, alone = x.kind != PUBLISHED, on_one_chip.get(x.series)
        # More prompts than were published would make the ratio an unfair one.
        rival = recipe.published if ours and not load.per_chip else None
        remarked = not ours and recipe.published and recipe.published.remark
        return {
            "Kind": x.kind,
            "Server": x.label,
            "Model": recipe.model,
            "Date": x.date,
            "Device": recipe.hardware,
            "dtype": x.dtype,
            "Batch size": x.batch_size,
            "Cache length": recipe.serve.get("max_model_len"),
            "Max input": load.max_input_len,
            "Max output": load.max_output_len,
            "Workload": x.workload * ours,
            "Replicas x shards": x.layout,
            "Tokens/s": number(speed) + " †" * bool(remarked),
            "Per chip": number(speed / x.chips),
            "Scaling": f"{speed / alone:.2f}" if alone and x.chips > 1 else "",
            "Against published": rival and f"{speed / rival.tokens_per_second:.2f}",
            "Efficiencies halved": number(x.halved),
        }

    return Table(map(row, entries))


def _entries(recipe: Recipe, results: Sequence[Result]) -> Iterator[Entry]:
    if row := recipe.published:
        yield Entry(
            recipe=recipe,
            kind=PUBLISHED,
            label=row.by,
            workload=next(iter(recipe.workloads)),
            date=row.date.isoformat(),
            dtype=dtype_words(recipe.serve.get("quantization"), recipe.serve.get("kv_cache_dtype")),
            batch_size=row.batch_size,
            chips=find_hardware(recipe.hardware).chips,
            tokens_per_second=row.tokens_per_second,
        )
    ours = [x for x in results if isinstance(x, LoadResult | Projection)]
    for alike in grouped(ours, lambda x: (x.label, x.workload_name)):
        first = alike[0]
        if first.workload_name not in recipe.workloads:
            continue
        speed, halved = (
            middle(x.output_throughput for x in alike if isinstance(x, LoadResult)),
            None,
        )
        if isinstance(first, Projection):
            speed, halved = first.projected.output_throughput, first.halved
        replicas = first.server["replicas"]
        yield Entry(
            recipe=recipe,
            kind=PROJECTED if isinstance(first, Projection) else MEASURED,
            label=first.label,
            workload=first.workload_name or "",
            date=first.date,
            dtype=dtype_words(first.server["quantization"], first.server["kv_cache_dtype"]),
            batch_size=replicas * first.server["max_sequences"],
            chips=first.chips,
            tokens_per_second=speed or 0,
            layout=f"{replicas} x {first.chips // replicas}",
            halved=halved.output_throughput if halved else None,
        )

"""TPU throughput, in the columns of JetStream's tables: published rows, and ours below each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from slipstream_bench.recipes import Recipe
from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.tables import MEASURED, PROJECTED, PUBLISHED, Table, middle, number
from slipstream_bench.reports.words import dtype_words, grouped
from slipstream_bench.results.doubts import fell_short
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
    model: str
    lengths: tuple[int | None, ...]  # Of the cache, and the most in and out.
    per_chip: bool = False
    layout: str = ""
    halved: float | None = None
    uncapped: float | None = None  # Where the front end, and not the chips, sets the figure.
    doubts: str = ""
    comparable: bool = True  # It did the work that was asked.

    @property
    def series(self) -> tuple[object, ...]:
        """Equal for entries that differ only in their chips."""
        generation = find_hardware(self.recipe.hardware).generation
        return self.model, generation, self.kind, self.label, self.workload, self.dtype


def tpu_entries(recipes: Sequence[Recipe], results: Mapping[str, Sequence[Result]]) -> list[Entry]:
    return [entry for recipe in recipes for entry in _entries(recipe, results[recipe.name])]


def tpu_table(entries: Sequence[Entry]) -> Table:
    on_one_chip = {x.series: x.tokens_per_second for x in entries if x.chips == 1 and x.comparable}

    def row(x: Entry) -> dict[str, object]:
        recipe, speed = x.recipe, x.tokens_per_second
        ours, alone = x.kind != PUBLISHED, on_one_chip.get(x.series)
        # More prompts than were published would make the ratio an unfair one.
        rival = recipe.published if ours and x.comparable and not x.per_chip else None
        remarked = not ours and recipe.published and recipe.published.remark
        return {
            "Kind": x.kind,
            "Server": x.label,
            "Model": x.model,
            "Date": x.date,
            "Device": f"{find_hardware(recipe.hardware).generation}-{x.chips}",
            "dtype": x.dtype,
            "Batch size": x.batch_size,
            **dict(zip(("Cache length", "Max input", "Max output"), x.lengths, strict=True)),
            "Workload": x.workload * ours,
            "Replicas x shards": x.layout,
            "Tokens/s": number(speed) + " †" * bool(remarked) + " (capped)" * bool(x.uncapped),
            "Per chip": number(speed / x.chips),
            "Scaling": f"{speed / alone:.2f}" if alone and x.comparable and x.chips > 1 else "",
            "Against published": rival and f"{speed / rival.tokens_per_second:.2f}",
            "Efficiencies halved": number(x.halved),
            "Without the front end's cap": number(x.uncapped),
            "Doubts": x.doubts,
        }

    return Table(map(row, entries))


def _entries(recipe: Recipe, results: Sequence[Result]) -> Iterator[Entry]:
    if row := recipe.published:
        name, load = next(iter(recipe.workloads.items()))
        load = load.settled()
        yield Entry(
            recipe=recipe,
            kind=PUBLISHED,
            label=row.by,
            workload=name,
            model=recipe.model,
            lengths=(recipe.serve.get("max_model_len"), load.max_input_len, load.max_output_len),
            date=row.date.isoformat(),
            dtype=dtype_words(recipe.serve.get("quantization"), recipe.serve.get("kv_cache_dtype")),
            batch_size=row.batch_size,
            chips=find_hardware(recipe.hardware).chips,
            tokens_per_second=row.tokens_per_second,
        )
    ours = [x for x in results if isinstance(x, LoadResult | Projection)]
    for alike in grouped(ours, lambda x: (x.label, x.workload_name)):
        first, load = alike[0], alike[0].workload.settled()
        runs = [x for x in alike if isinstance(x, LoadResult)]
        speed = middle(x.output_throughput for x in runs)
        halved = uncapped = None
        if isinstance(first, Projection):
            speed, halved = first.projected.output_throughput, first.halved
            if first.projected.replicas_output_throughput > speed:
                uncapped = first.projected.replicas_output_throughput
        replicas, chips = first.server["replicas"], first.chips or first.server["chips"]
        yield Entry(
            recipe=recipe,
            kind=PROJECTED if isinstance(first, Projection) else MEASURED,
            label=first.label,
            workload=first.workload_name or "",
            model=first.model_id,
            lengths=(first.server["max_model_len"], load.max_input_len, load.max_output_len),
            per_chip=load.per_chip,
            uncapped=uncapped,
            date=first.date,
            dtype=dtype_words(first.server["quantization"], first.server["kv_cache_dtype"]),
            batch_size=replicas * first.server["max_sequences"],
            chips=chips,
            tokens_per_second=speed or 0,
            layout=f"{replicas} x {chips // replicas}",
            halved=halved.output_throughput if halved else None,
            doubts=doubt_names(alike),
            comparable=not fell_short(runs),
        )

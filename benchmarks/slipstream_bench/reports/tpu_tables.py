"""Tables of published, projected and measured throughput on a TPU."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from slipstream_bench.load.workload import Workload
from slipstream_bench.recipes.schema import Published, Recipe
from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.engine_tables import cost_text, drafting_cells, latency_cells
from slipstream_bench.reports.speculation import acceptance_cells
from slipstream_bench.reports.tables import MEASURED, PROJECTED, PUBLISHED, Table, median_of, number
from slipstream_bench.reports.words import dtype_text, grouped, workload_text
from slipstream_bench.results.doubts import fell_short
from slipstream_bench.results.records import LoadResult, Projection, Result, of_type
from slipstream_engine.planning.hardware import find_hardware

_LATENCIES = [f"{kind}_{name}_ms" for kind in ("median", "p90") for name in ("ttft", "tpot")]
# Entries that agree in these fields form one series of the scaling table.
_SERIES = ("model", "generation", "kind", "label", "workload_name", "dtype", "cache_length")


class TpuEntry(NamedTuple):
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
    uncapped: float | None = None  # The chips' throughput, where the front end is the bottleneck.
    latencies: Mapping[str, float | None] = {}
    cost: float | None = None  # The cost of a million output tokens.
    doubts: str = ""
    comparable: bool = True  # It did the work that was asked.
    has_drafter: bool = False
    drafting: Mapping[str, str] = {}  # The cells that describe its drafts.

    @property
    def per_chip(self) -> float:
        return self.tokens_per_second / self.chips

    @property
    def generation(self) -> str:
        return find_hardware(self.recipe.hardware).generation

    @property
    def device(self) -> str:
        return f"{self.generation}-{self.chips}"


def tpu_entries(
    recipes: Sequence[Recipe], results: Mapping[str, Sequence[Result]]
) -> list[TpuEntry]:
    entries = []
    for recipe in recipes:
        entries += [_published(recipe, recipe.published)] if recipe.published else []
        entries += _ours(recipe, results[recipe.name])
    return entries


def beside_published(entries: Sequence[TpuEntry]) -> list[tuple[TpuEntry, TpuEntry]]:
    """Pairs each published row with our first server's figure for the same work."""
    plain = (x for x in entries if not x.has_drafter)
    alike = grouped(plain, lambda x: (x.recipe.name, x.workload_name))
    return [(x[0], x[1]) for x in alike if x[0].kind == PUBLISHED and x[1:] and x[1].comparable]


def _published(recipe: Recipe, row: Published) -> TpuEntry:
    name, load = next(iter(recipe.workloads.items()))
    return TpuEntry(
        recipe=recipe,
        kind=PUBLISHED,
        label=row.by,
        workload_name=name,
        workload=load,
        date=row.date.isoformat(),
        model=recipe.model,
        dtype=dtype_text(recipe.serve.get("quantization"), recipe.serve.get("kv_cache_dtype")),
        cache_length=recipe.serve.get("max_model_len"),
        batch_size=row.batch_size,
        chips=find_hardware(recipe.hardware).chips,
        tokens_per_second=row.tokens_per_second,
    )


def _ours(recipe: Recipe, results: Sequence[Result]) -> Iterator[TpuEntry]:
    ours = [x for x in results if isinstance(x, LoadResult | Projection)]
    for alike in grouped(ours, lambda x: (x.label, x.workload_name)):
        first, runs = alike[0], of_type(LoadResult, alike)
        replicas, chips = first.server["replicas"], first.chips or first.server["chips"]
        entry = TpuEntry(
            recipe=recipe,
            kind=MEASURED,
            label=first.label,
            workload_name=first.workload_name or "",
            workload=first.workload,
            date=first.date,
            model=first.model_id,
            dtype=dtype_text(first.server["quantization"], first.server["kv_cache_dtype"]),
            cache_length=first.server["max_model_len"],
            batch_size=replicas * first.server["max_sequences"],
            chips=chips,
            tokens_per_second=median_of(x.output_throughput for x in runs) or 0,
            layout=f"{replicas} x {chips // replicas}",
            latencies={key: median_of(getattr(x, key) for x in runs) for key in _LATENCIES},
            cost=median_of(x.cost_per_million_output_tokens for x in runs),
            doubts=doubt_names(alike),
            comparable=not fell_short(runs),
            has_drafter=any(x.has_drafter for x in runs),
            drafting=acceptance_cells(runs),
        )
        yield _as_projected(entry, first) if isinstance(first, Projection) else entry


def _as_projected(entry: TpuEntry, projection: Projection) -> TpuEntry:
    outcome, halved = projection.projected, projection.halved
    speed, uncapped = outcome.output_throughput, outcome.replicas_output_throughput
    return entry._replace(
        kind=PROJECTED,
        tokens_per_second=speed,
        halved=halved.output_throughput if halved else None,
        uncapped=uncapped if uncapped > speed else None,
        latencies=outcome.latencies,
        cost=outcome.cost_per_million_output_tokens,
        has_drafter=bool(projection.drafting),
        drafting=drafting_cells(projection),
    )


def tpu_tables(entries: Sequence[TpuEntry]) -> list[Table]:
    """Every entry appears in at least one table, and one with a drafter only in the last."""
    plain = [x for x in entries if not x.has_drafter]
    drafted = {x.recipe.name for x in entries if x.has_drafter}
    # Per-chip workloads have more prompts than the published one, so their ratio would be unfair.
    rivals = [x for x in plain if x.recipe.published and not x.workload.per_chip]
    undrafted = (x for x in entries if x.recipe.name not in drafted)
    ours = (x for x in undrafted if x.kind != PUBLISHED and x.comparable)
    series = [each for each in grouped(ours, attrgetter(*_SERIES)) if _shows_scaling(each)]
    shown = [*rivals, *(x for each in series for x in each)]
    rest = [
        x for x in entries if x not in shown or (x.recipe.name in drafted and x.kind != PUBLISHED)
    ]
    return [
        Table(_published_rows(rivals)),
        Table(map(_scaling_row, series)),
        Table(_serving_row(x, _gain(x, plain)) for x in rest),
    ]


def _published_rows(entries: Sequence[TpuEntry]) -> Iterator[dict[str, object]]:
    """A server's row shows the published workload, and has a column for each other workload."""
    for x, *others in grouped(entries, lambda x: (x.recipe.name, x.kind, x.label)):
        rival = x.recipe.published if x.kind != PUBLISHED and x.comparable else None
        remarked = x.kind == PUBLISHED and x.recipe.published and x.recipe.published.remark
        yield {
            "Kind": x.kind,
            "Server": x.label + f", {x.date}" * (x.kind == PUBLISHED),
            "Model": x.model,
            "Device": x.device,
            "dtype": x.dtype,
            "Cache length": x.cache_length,
            "Replicas x shards": x.layout,
            "Batch size": x.batch_size,
            "Tokens/s": _speed(x) + " †" * bool(remarked),
            "Per chip": number(x.per_chip),
            "Against published": rival and f"{x.tokens_per_second / rival.tokens_per_second:.2f}",
            "Per chip, efficiencies halved": number(x.halved and x.halved / x.chips),
            **{f"Per chip, {y.workload_name}": number(y.per_chip) for y in others},
            "Without the front end's cap": number(x.uncapped),
            "Doubts": ", ".join(dict.fromkeys(y.doubts for y in (x, *others) if y.doubts)),
        }


def _shows_scaling(series: Sequence[TpuEntry]) -> bool:
    chips = {x.chips for x in series}
    return 1 in chips and 1 < len(chips) == len(series)


def _scaling_row(series: Sequence[TpuEntry]) -> dict[str, object]:
    alone, *more = sorted(series, key=lambda x: x.chips)
    return {
        "Kind": alone.kind,
        "Server": alone.label,
        "Model": alone.model,
        "dtype": alone.dtype,
        "Workload": alone.workload_name,
        f"Tokens/s on {alone.device}": _speed(alone),
        **{
            f"On {x.device} (scaling)": (
                f"{_speed(x)} ({x.tokens_per_second / alone.tokens_per_second:.2f})"
            )
            for x in more
        },
        "Doubts": ", ".join(dict.fromkeys(x.doubts for x in series if x.doubts)),
    }


def _gain(entry: TpuEntry, plain: Sequence[TpuEntry]) -> float | None:
    """Its speed over that of the server which its recipe names as the same without a drafter."""
    server = entry.recipe.servers.get(entry.label)
    wanted = entry.recipe.name, entry.workload_name, server and server.plain
    found = (x for x in plain if (x.recipe.name, x.workload_name, x.label) == wanted)
    fair = (x for x in found if x.comparable and entry.comparable)
    return next((entry.tokens_per_second / x.tokens_per_second for x in fair), None)


def _serving_row(x: TpuEntry, gain: float | None) -> dict[str, object]:
    return {
        "Kind": x.kind,
        "Server": x.label + f", {x.dtype}" * (x.dtype not in x.label),
        "Model": x.model,
        "Device": x.device,
        "Replicas x shards": x.layout,
        "Workload": workload_text(x.workload),
        **x.drafting,
        "Tokens/s": _speed(x),
        "Over plain decoding": number(gain),
        "Per chip": number(x.per_chip),
        "Per chip, efficiencies halved": number(x.halved and x.halved / x.chips),
        **latency_cells(x.latencies, "p90"),
        "Cost of a million": cost_text(x.cost),
        "Without the front end's cap": number(x.uncapped),
        "Doubts": x.doubts,
    }


def _speed(entry: TpuEntry) -> str:
    return number(entry.tokens_per_second) + " (capped)" * bool(entry.uncapped)

"""TPU throughput as tables: beside published rows, by the number of chips, and with latencies."""

from collections.abc import Iterator, Sequence

from slipstream_bench.reports.engine_tables import cost_words, latency_cells
from slipstream_bench.reports.tables import PUBLISHED, Table, number
from slipstream_bench.reports.tpu_entries import Entry
from slipstream_bench.reports.words import grouped, workload_words


def tpu_tables(entries: Sequence[Entry]) -> list[Table]:
    """Each entry is in one of them at least."""
    # More prompts than were published would make the ratio an unfair one.
    rivals = [x for x in entries if x.recipe.published and not x.workload.per_chip]
    alike = grouped(
        (x for x in entries if x.kind != PUBLISHED and x.comparable),
        lambda x: (
            x.model,
            x.generation,
            x.kind,
            x.label,
            x.workload_name,
            x.dtype,
            x.cache_length,
        ),
    )
    series = [each for each in alike if _shows_scaling(each)]
    shown = [*rivals, *(x for each in series for x in each)]
    return [
        Table(_published_rows(rivals)),
        Table(map(_scaling_row, series)),
        Table(_serving_row(x) for x in entries if x not in shown),
    ]


def _published_rows(entries: Sequence[Entry]) -> Iterator[dict[str, object]]:
    """A server's row is of the published workload, and has a column for each other one."""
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


def _shows_scaling(series: Sequence[Entry]) -> bool:
    chips = {x.chips for x in series}
    return 1 in chips and 1 < len(chips) == len(series)


def _scaling_row(series: Sequence[Entry]) -> dict[str, object]:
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


def _serving_row(x: Entry) -> dict[str, object]:
    return {
        "Kind": x.kind,
        "Server": x.label + f", {x.dtype}" * (x.dtype not in x.label),
        "Model": x.model,
        "Device": x.device,
        "Replicas x shards": x.layout,
        "Workload": workload_words(x.workload),
        "Tokens/s": _speed(x),
        "Per chip": number(x.per_chip),
        "Per chip, efficiencies halved": number(x.halved and x.halved / x.chips),
        **latency_cells(x.latencies, "p90"),
        "Cost of a million": cost_words(x.cost),
        "Without the front end's cap": number(x.uncapped),
        "Doubts": x.doubts,
    }


def _speed(entry: Entry) -> str:
    return number(entry.tokens_per_second) + " (capped)" * bool(entry.uncapped)

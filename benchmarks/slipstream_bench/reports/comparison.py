"""Sets of runs side by side: how their figures differ, and how their settings do."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import msgspec

from slipstream_bench.reports.caveats import doubt_names, doubt_notes
from slipstream_bench.reports.speculation import acceptance_cells, decoding_text
from slipstream_bench.reports.tables import Table, escape, flattened, median_of, number, ratio_text
from slipstream_bench.reports.words import (
    device_text,
    grouped,
    model_name,
    precision_text,
    work_of,
    workload_text,
)
from slipstream_bench.results.doubts import why_not_comparable
from slipstream_bench.results.ratios import ratio
from slipstream_bench.results.records import LoadResult
from slipstream_engine.errors import SetupError

log = logging.getLogger(__name__)

Sides = Mapping[str, Sequence[LoadResult]]  # The first side is the baseline.

_FIGURES = {
    "Output tokens/s": "output_throughput",
    "First token, ms": "median_ttft_ms",
    "Per token, ms": "median_tpot_ms",
}
_SETTINGS = ("model_id", "protocol", "chips", "server", "environment", "workload", "dataset_sha256")
# A difference in one of these changes what a ratio means, so it is spelled out above the figures.
_ASPECTS: dict[str, Callable[[LoadResult], str]] = {
    "model": model_name,
    "workload": lambda run: workload_text(run.workload),
    "protocol": lambda run: run.protocol or "a protocol that was not recorded",
    "device": device_text,
    "dtype": precision_text,
    "decoding": decoding_text,
}
_SETTINGS_NAMED = 6


def comparison(sides: Sides, *, paired: bool) -> str:
    """`paired` means that the sides' rounds were interleaved, so runs match by index."""
    first, *others = sides
    unlike = {x: cause for x in others if (cause := why_not_comparable(sides[x], sides[first]))}
    differences = Table(_differing_settings(sides))
    parts = [
        *_heading(sides, [row[" Setting"] for row in differences.rows]),
        *(escape(f"There is no ratio of {x} to {first}, since {y}.") for x, y in unlike.items()),
        Table(_figure_rows(sides, unlike, paired)).markdown(aligned=True),
    ]
    if len(unlike) < len(others) and min(map(len, sides.values())) < 2:
        parts.append("One run says nothing of the noise, so no difference can be shown.")
    elif len(unlike) < len(others) and not paired:
        parts.append("These runs are not paired, so a machine's drift may pass for a difference.")
    named = (msgspec.structs.replace(x, label=name) for name, runs in sides.items() for x in runs)
    parts += (notes := doubt_notes(named))
    if differences.rows:
        parts += ["What differed:", differences.markdown(aligned=True)]
    elif not (unlike or notes):
        parts.append("Nothing differed in the recorded settings and environments.")
    return "\n\n".join(parts)


def _heading(sides: Sides, settings: Sequence[str]) -> Iterator[str]:
    """Says how the sides differ. The title has only what they share."""
    told = {
        aspect: {x: " and ".join(dict.fromkeys(map(text, runs))) for x, runs in sides.items()}
        for aspect, text in _ASPECTS.items()
    }
    if differing := [x for x in told if len({*told[x].values()}) > 1]:
        lines = (f"{x}: {'; '.join(filter(None, (told[y][x] for y in differing)))}" for x in sides)
        yield f"The sides differ in {', '.join(differing)}:"
        yield "\n".join(f"- {escape(line)}" for line in lines)
    elif settings:
        more = " and more" * (len(settings) > _SETTINGS_NAMED)
        yield escape(f"The sides differ in {', '.join(settings[:_SETTINGS_NAMED])}{more}.")
    if shared := [told[x][next(iter(sides))] for x in ("model", "workload") if x not in differing]:
        yield escape(": ".join(shared))


def _told_apart(runs: Sequence[LoadResult]) -> list[LoadResult]:
    """Runs of one label with another model, protocol or decoding share no median."""
    labelled = []
    for run in runs:
        namesakes = [x for x in runs if x.label == run.label]
        texts = [_ASPECTS[x] for x in ("model", "protocol", "decoding")]
        words = [text(run) for text in texts if len({*map(text, namesakes)}) > 1]
        labelled.append(msgspec.structs.replace(run, label=", ".join([run.label, *words])))
    return labelled


def comparable(sources: Sides) -> list[Sides]:
    """Groups stored runs, which are keyed by their file or folder, into comparable sides."""
    sources = {source: _told_apart(runs) for source, runs in sources.items()}
    labels = [{run.label for run in runs} for runs in sources.values()]
    # With two results of one recipe, each server is compared with its own earlier runs.
    by_label = len(labels) > 1 and all(each == labels[0] for each in labels)
    named = [
        (source if by_label or len(own) == 1 else f"{source}: {run.label}", run)
        for (source, runs), own in zip(sources.items(), labels, strict=True)
        for run in runs
    ]
    if len(sources) == 1:
        named = [(run.label, run) for _, run in named]
    groups = grouped(named, lambda x: (x[1].recipe, work_of(x[1]), x[1].label * by_label))
    kinds = [{(run.label, work_of(run)) for run in runs} for runs in sources.values()]
    if all(len(own) == 1 for own in kinds):
        groups = [named]  # If their workloads are not the same, they are shown with no ratio.
    found, alone = list[Sides](), list[str]()
    for group in groups:
        sides = {x[0][0]: [run for _, run in x] for x in grouped(group, lambda x: x[0])}
        if by_label and len(labels[0]) > 1:
            sides = {f"{name}: {runs[0].label}": runs for name, runs in sides.items()}
        if len(sides) > 1:
            found.append(sides)
        else:
            alone.append(f"{next(iter(sides))} ({workload_text(group[0][1].workload)})")
    if not found:
        raise SetupError("nothing can be compared: no two servers or files ran the same workload")
    if alone:
        log.warning(
            "no other side ran the workload of these, so they are left out: %s", "; ".join(alone)
        )
    return found


def _figure_rows(
    sides: Sides, unlike: Collection[str], paired: bool
) -> Iterator[dict[str, object]]:
    first, *others = sides
    for title, key in _FIGURES.items():
        figures = {name: [getattr(run, key) for run in runs] for name, runs in sides.items()}
        for name, own in figures.items():
            against = "no ratio" * (name in unlike)
            if name != first and name not in unlike and all(own + figures[first]):
                is_paired = paired and len(own) == len(figures[first])
                among = len(_FIGURES) * len(others)
                found = ratio(own, figures[first], paired=is_paired, among=among)
                against = ratio_text(found)
                if found.differs:
                    is_better = (found.value > 1) == (key == "output_throughput")
                    against += ", faster" if is_better else ", slower"
            yield {
                "Figure": title,
                "Of": name,
                "Runs": len(own),
                "Median": number(median_of(own)),
                "Against the first (95%)": against,
                **acceptance_cells(sides[name] if key == "output_throughput" else ()),
                "Doubts": doubt_names(sides[name]),
            }


def _settings(run: LoadResult) -> dict[str, object]:
    run = msgspec.structs.replace(run, workload=run.workload.with_default_limits())
    found = flattened({name: msgspec.to_builtins(getattr(run, name)) for name in _SETTINGS})
    return {key: value for key, value in found.items() if value is not None}


def _differing_settings(sides: Sides) -> Iterator[dict[str, object]]:
    settings = {name: [_settings(run) for run in runs] for name, runs in sides.items()}
    keys = dict.fromkeys(key for runs in settings.values() for run in runs for key in run)
    for key in keys:
        values = {
            name: ", ".join(sorted({str(run.get(key, "not given")) for run in runs}))
            for name, runs in settings.items()
        }
        if key != "workload.seed" and len(set(values.values())) > 1:
            yield {" Setting": key, **values}

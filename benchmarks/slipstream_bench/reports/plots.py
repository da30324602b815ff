"""Plots of results. A file's ending chooses its format."""

import contextlib
import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from slipstream_bench.reports.tables import MEASURED, PROJECTED, middle
from slipstream_bench.reports.words import grouped, model_name, work_of
from slipstream_bench.results.files import write_whole
from slipstream_bench.results.records import LoadResult, Record, StepResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".svg", ".png", ".pdf")


def digest(results: Sequence[Record]) -> str:
    """An SVG holds it, since the rest of its bytes vary with matplotlib's version."""
    return hashlib.sha256(msgspec.json.encode(results)).hexdigest()[:16]


def plot_sweep(results: Sequence[LoadResult], loads: Sequence[float], path: Path) -> None:
    with _figure(
        path, results, 2, f"{model_name(results[0])} on {results[0].label}, {MEASURED}"
    ) as panels:
        speeds = [x.output_throughput for x in results]
        for axes, name in zip(panels, ("ttft", "tpot"), strict=True):
            for kind in ("p99", "median"):
                times = [getattr(x, f"{kind}_{name}_ms") or float("nan") for x in results]
                axes.plot(speeds, times, marker="o", label=kind)
            for load, point in zip(loads, zip(speeds, times, strict=True), strict=True):
                axes.annotate(f"{load:g}", point, xytext=(4, -11), textcoords="offset points")
            if limit := results[0].workload.goodput.get("ttft" if name == "ttft" else "tpot"):
                axes.axhline(limit, color="grey", linestyle=":", label="limit")
            words = "Time to first token" if name == "ttft" else "Time per token"
            axes.set(xlabel="Output tokens/s", ylabel=f"{words}, ms")
            axes.set_ylim(bottom=0)
            axes.legend()


def plot_loads(results: Sequence[LoadResult], path: Path) -> None:
    works = grouped(results, work_of)
    with _figure(path, results, len(works), f"{model_name(results[0])}, {MEASURED}") as panels:
        for axes, work in zip(panels, works, strict=True):
            servers = grouped(work, lambda x: x.label)
            for place, runs in enumerate(servers):
                speeds = [run.output_throughput for run in runs]
                axes.barh(place, middle(speeds) or 0)
                axes.plot(speeds, [place] * len(speeds), "k|")
            axes.set_yticks(range(len(servers)), [runs[0].label for runs in servers])
            axes.set(title=work[0].workload_name, xlabel="Output tokens/s, and each run")
            axes.invert_yaxis()


def plot_steps(results: Sequence[StepResult], path: Path) -> None:
    kind = PROJECTED if results[0].compiler else MEASURED
    with _figure(path, results, 2, f"One step of {model_name(results[0])}, {kind}") as (
        decodes,
        prefills,
    ):
        for result in results:
            for steps in grouped(result.steps, lambda x: (x.shape.tokens == 1, x.shape.context)):
                shape = steps[0].shape
                sizes = [x.shape.sequences * x.shape.tokens for x in steps]
                axes = decodes if shape.tokens == 1 else prefills
                label = f"{result.label}, after {shape.context}"
                (line,) = axes.plot(sizes, [x.median_ms for x in steps], marker="o", label=label)
                if result.peaks:
                    bounds = [max(x.memory_ms or 0, x.compute_ms or 0) for x in steps]
                    axes.plot(sizes, bounds, color=line.get_color(), linestyle=":")
        for axes, words in ((decodes, "Sequences in a decode"), (prefills, "Tokens in a prefill")):
            axes.set(xlabel=words, ylabel="ms; the roofline is dotted")
            axes.set_ylim(bottom=0)
            if axes.lines:
                axes.legend()


@contextlib.contextmanager
def _figure(
    path: Path, results: Sequence[Record], panels: int, title: str
) -> Iterator[Sequence["Axes"]]:
    # Late, since it takes a while.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # The same results give the same bytes, and a $ in a label is no formula.
    with rc_context({"svg.hashsalt": "0", "svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(4.5 * panels, 3.2), layout="constrained")
        figure.suptitle(title)
        yield list(figure.subplots(1, panels, squeeze=False)[0])
        drawn, kind = io.BytesIO(), path.suffix.lower()[1:]
        figure.savefig(
            drawn,
            format=kind,
            metadata={"Date": None, "Identifier": digest(results)} if kind == "svg" else None,
        )
    write_whole(path, drawn.getvalue())

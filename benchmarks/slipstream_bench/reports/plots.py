"""Plots of results. A file's ending chooses its format."""

import hashlib
import io
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from slipstream_bench.common.outputs import Kind
from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.tables import MEASURED, PROJECTED, median_of
from slipstream_bench.reports.tpu_tables import TpuEntry
from slipstream_bench.reports.words import grouped, model_name, work_of
from slipstream_bench.results.records import LoadResult, Record, StepsResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".svg", ".png", ".pdf")

_MAKER = "a plot of slipstream-bench"
_MARK = re.compile(rb"(Software\0|/Creator \()%s|<dc:identifier>[0-9a-f]{16}<" % _MAKER.encode())

PLOT = Kind(_MAKER, lambda path: bool(_MARK.search(path.read_bytes())))


def digest(results: Sequence[Record]) -> str:
    """`report --check` compares this digest, since an SVG's bytes vary by matplotlib version."""
    return hashlib.sha256(msgspec.json.encode(results)).hexdigest()[:16]


def plot_sweep(
    load_of: Callable[[LoadResult], float], results: Sequence[LoadResult], suffix: str
) -> bytes:
    def draw(panels: Sequence["Axes"]) -> None:
        speeds = [x.output_throughput for x in results]
        for axes, name in zip(panels, ("ttft", "tpot"), strict=True):
            for kind in ("p99", "median"):
                times = [getattr(x, f"{kind}_{name}_ms") or float("nan") for x in results]
                axes.plot(speeds, times, marker="o", label=kind)
            for result, speed, time in zip(results, speeds, times, strict=True):
                label = _starred(f"{load_of(result):g}", [result])
                axes.annotate(label, (speed, time), xytext=(4, -11), textcoords="offset points")
            if limit := results[0].workload.goodput.get("ttft" if name == "ttft" else "tpot"):
                axes.axhline(limit, color="grey", linestyle=":", label="limit")
            words = "Time to first token" if name == "ttft" else "Time per token"
            axes.set(xlabel="Output tokens/s", ylabel=f"{words}, ms")
            axes.set_ylim(bottom=0)
            axes.legend()

    title = f"{model_name(results[0])} on {results[0].label}, {MEASURED}"
    return _drawn(draw, 2, title, results, suffix)


def plot_loads(results: Sequence[LoadResult], suffix: str) -> bytes:
    works = grouped(results, work_of)

    def draw(panels: Sequence["Axes"]) -> None:
        for axes, work in zip(panels, works, strict=True):
            servers = grouped(work, lambda x: x.label)
            for place, runs in enumerate(servers):
                speeds = [run.output_throughput for run in runs]
                axes.barh(place, median_of(speeds) or 0)
                axes.plot(speeds, [place] * len(speeds), "k|")
            axes.set_yticks(range(len(servers)), [_starred(x[0].label, x) for x in servers])
            axes.set(title=work[0].workload_name, xlabel="Output tokens/s, and each run")
            axes.invert_yaxis()

    return _drawn(draw, len(works), f"{model_name(results[0])}, {MEASURED}", results, suffix)


def plot_steps(results: Sequence[StepsResult], suffix: str) -> bytes:
    def draw(panels: Sequence["Axes"]) -> None:
        decodes, prefills = panels
        for result in results:
            for steps in grouped(result.steps, lambda x: (x.shape.tokens == 1, x.shape.context)):
                shape = steps[0].shape
                sizes = [x.shape.sequences * x.shape.tokens for x in steps]
                axes = decodes if shape.tokens == 1 else prefills
                label = _starred(f"{result.label}, after {shape.context}", [result])
                (line,) = axes.plot(sizes, [x.median_ms for x in steps], marker="o", label=label)
                if result.peaks:
                    bounds = [x.roofline[0] for x in steps]
                    axes.plot(sizes, bounds, color=line.get_color(), linestyle=":")
        for axes, words in ((decodes, "Sequences in a decode"), (prefills, "Tokens in a prefill")):
            axes.set(xlabel=words, ylabel="ms; the roofline is dotted")
            axes.set_ylim(bottom=0)
            if axes.lines:
                axes.legend()

    kind = PROJECTED if results[0].priced_by else MEASURED
    return _drawn(draw, 2, f"One step of {model_name(results[0])}, {kind}", results, suffix)


def plot_published(
    pairs: Sequence[tuple[TpuEntry, TpuEntry]], results: Sequence[Record], suffix: str
) -> bytes:
    """Each pair is a published row and ours."""

    def draw(panels: Sequence["Axes"]) -> None:
        (axes,) = panels
        for place, (theirs, ours) in enumerate(pairs):
            style = {"hatch": "//", "alpha": 0.6} if ours.kind == PROJECTED else {}
            for x, shift, more in ((theirs, -0.2, {"color": "grey"}), (ours, 0.2, style)):
                look: dict[str, Any] = {"color": "C0", "label": f"{x.label}, {x.kind}", **more}
                axes.barh(place + shift, x.per_chip, 0.4, **look)
            if ours.halved:
                label = "The same with the assumed efficiencies halved"
                axes.plot(ours.halved / ours.chips, place + 0.2, "k|", label=label)
        names = [
            f"{x.model}, {x.dtype}, {x.device}, cache {x.cache_length}"
            + " †" * bool(x.recipe.published and x.recipe.published.remark)
            for x, _ in pairs
        ]
        axes.set_yticks(range(len(pairs)), names)
        axes.set(xlabel="Output tokens/s for each chip")
        axes.invert_yaxis()
        handles, labels = axes.get_legend_handles_labels()
        once = dict(zip(labels, handles, strict=True))
        axes.legend(once.values(), once.keys())

    size = 9, 1.5 + 0.32 * len(pairs)
    return _drawn(draw, 1, "Beside the published rows", results, suffix, size)


def _starred(name: str, results: Sequence[Record]) -> str:
    return name + " *" * bool(doubt_names(results))


def _drawn(
    draw: Callable[[Sequence["Axes"]], None],
    panels: int,
    title: str,
    results: Sequence[Record],
    suffix: str,
    size: tuple[float, float] | None = None,  # In inches.
) -> bytes:
    # These are imported late, since they are slow to import.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # With these settings, the same results give the same bytes, and a $ does not start a formula.
    with rc_context({"svg.hashsalt": "0", "svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=size or (4.5 * panels, 3.2), layout="constrained")
        figure.suptitle(title)
        if names := doubt_names(results):
            figure.supxlabel(f"* Doubts: {names}", fontsize="small", wrap=True)
        draw(list(figure.subplots(1, panels, squeeze=False)[0]))
        drawn, kind = io.BytesIO(), suffix.lower()[1:]
        marks: dict[str, dict[str, str | None]] = {
            "svg": {"Date": None, "Identifier": digest(results)},
            "png": {"Software": _MAKER},
            "pdf": {"Creator": _MAKER},
        }
        figure.savefig(drawn, format=kind, metadata=marks[kind])
    return drawn.getvalue()

"""Plots of results. A file's ending chooses its format."""

import hashlib
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from slipstream_bench.common.outputs import Kind
from slipstream_bench.reports.caveats import doubt_names
from slipstream_bench.reports.tables import MEASURED, PROJECTED, median_of
from slipstream_bench.reports.tpu_tables import TpuEntry
from slipstream_bench.reports.words import (
    device_text,
    grouped,
    model_name,
    precision_text,
    request_text,
    work_of,
    workload_text,
)
from slipstream_bench.results.records import LoadResult, Record, StepsResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".svg", ".png", ".pdf")

_MARKERS = "os^Dv<>"
_MAKER = "a plot of slipstream-bench"
_MARK = re.compile(rb"(Software\0|/Creator \()%s|<dc:identifier>[0-9a-f]{16}<" % _MAKER.encode())

PLOT = Kind(_MAKER, lambda path: bool(_MARK.search(path.read_bytes())))


def digest(results: Sequence[Record]) -> str:
    """`report --check` compares this digest, since an SVG's bytes vary by matplotlib version."""
    return hashlib.sha256(msgspec.json.encode(results)).hexdigest()[:16]


def plot_sweep(
    load_of: Callable[[LoadResult], float], results: Sequence[LoadResult], suffix: str
) -> bytes:
    """The legend names the loads, since labels would pile up where the server saturates."""

    def draw(panels: Sequence["Axes"]) -> None:
        speeds = [x.output_throughput for x in results]
        for axes, name in zip(panels, ("ttft", "tpot"), strict=True):
            for kind, style in (("p99", "--"), ("median", "-")):
                times = [getattr(x, f"{kind}_{name}_ms") or float("nan") for x in results]
                axes.plot(speeds, times, style, color="grey", linewidth=1, label=kind)
                for at, (x, speed, time) in enumerate(zip(results, speeds, times, strict=True)):
                    unit = "a second offered" if x.workload.request_rate else "at once"
                    label = _starred(f"{load_of(x):g} {unit}", [x]) * (kind == "median")
                    marker = _MARKERS[at % len(_MARKERS)]
                    axes.plot(speed, time, marker, color=f"C{at}", label=label, zorder=3)
            if limit := results[0].workload.goodput.get("ttft" if name == "ttft" else "tpot"):
                axes.axhline(limit, color="black", linestyle=":", label="limit")
            words = "Time to first token" if name == "ttft" else "Time per token"
            axes.set(xlabel="Output tokens/s", ylabel=f"{words}, ms")
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        _legend(panels, loc="upper left", bbox_to_anchor=(1.02, 1), fontsize="small")

    first = results[0]
    title = f"{model_name(first)} on {first.label} ({precision_text(first)}), {MEASURED}"
    notes = [_devices(results), f"{request_text(first.workload)}{_lengths_key(results)}"]
    size = 11, max(4, 1.9 + 0.2 * len(results))
    return _drawn(draw, 2, [title, "; ".join(notes)], results, suffix, size)


def plot_loads(results: Sequence[LoadResult], suffix: str) -> bytes:
    works = grouped(results, work_of)

    def draw(panels: Sequence["Axes"]) -> None:
        for axes, work in zip(panels, works, strict=True):
            servers = grouped(work, lambda x: x.label)
            for place, runs in enumerate(servers):
                speeds = [run.output_throughput for run in runs]
                axes.barh(place, median_of(speeds) or 0)
                axes.plot(speeds, [place] * len(speeds), "k|")
            names = [f"{_starred(x[0].label, x)}\n{precision_text(x[0])}".strip() for x in servers]
            axes.set_yticks(range(len(servers)), names, fontsize="small")
            axes.set_title(textwrap.fill(workload_text(work[0].workload), 34), fontsize="medium")
            axes.set(xlabel="Output tokens/s, and each run")
            axes.invert_yaxis()

    models = " and ".join(dict.fromkeys(map(model_name, results)))
    titles = [f"{models}, {MEASURED}", _devices(results) + _lengths_key(results)]
    return _drawn(draw, len(works), titles, results, suffix)


def plot_steps(results: Sequence[StepsResult], suffix: str) -> bytes:
    def draw(panels: Sequence["Axes"]) -> None:
        decodes, prefills = panels
        for result in results:
            for steps in grouped(result.steps, lambda x: (x.shape.tokens == 1, x.shape.context)):
                shape = steps[0].shape
                sizes = [x.shape.sequences * x.shape.tokens for x in steps]
                axes = decodes if shape.tokens == 1 else prefills
                label = _starred(
                    f"{result.label} ({precision_text(result)}), after {shape.context}", [result]
                )
                (line,) = axes.plot(sizes, [x.median_ms for x in steps], marker="o", label=label)
                if result.peaks:
                    bounds = [x.roofline[0] for x in steps]
                    axes.plot(sizes, bounds, color=line.get_color(), linestyle=":")
        for axes, words in ((decodes, "Sequences in a decode"), (prefills, "Tokens in a prefill")):
            axes.set(xlabel=words, ylabel="ms; the roofline is dotted")
            axes.set_ylim(bottom=0)
            if axes.lines:
                axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2))

    kind = PROJECTED if results[0].priced_by else MEASURED
    titles = [f"One step of {model_name(results[0])}, {kind}", _devices(results)]
    return _drawn(draw, 2, titles, results, suffix, (9, 4 + 0.4 * len(results)))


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
            f"{x.model}, {x.dtype}, {x.device}, cache {x.cache_length}, "
            + request_text(y.workload)
            + " †" * bool(x.recipe.published and x.recipe.published.remark)
            for x, y in pairs
        ]
        axes.set_yticks(range(len(pairs)), names)
        axes.set(xlabel="Output tokens/s for each chip")
        axes.invert_yaxis()
        _legend(panels)

    loads = dict.fromkeys(workload_text(ours.workload) for _, ours in pairs)
    titles = [
        "Beside the published rows. Lengths are tokens in/out",
        f"Our workloads: {'; '.join(loads)}",
    ]
    remarks = [
        f"† {x.model}, {x.dtype}, {x.device}: {x.recipe.published.remark}"
        for x, _ in pairs
        if x.recipe.published and x.recipe.published.remark
    ]
    return _drawn(draw, 1, titles, results, suffix, (10, 2.4 + 0.32 * len(pairs)), remarks)


def _legend(panels: Sequence["Axes"], **place: Any) -> None:
    """Draws one legend for all the panels, with each label once."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in panels)
    once = {label: handle for each in pairs for handle, label in each}
    panels[-1].legend(once.values(), once.keys(), **place)


def _devices(results: Sequence[Record]) -> str:
    return "On " + " and ".join(dict.fromkeys(map(device_text, results)))


def _lengths_key(results: Sequence[LoadResult]) -> str:
    return ". Lengths are tokens in/out" * any(not x.workload.dataset for x in results)


def _starred(name: str, results: Sequence[Record]) -> str:
    return name + " *" * bool(doubt_names(results))


def _drawn(
    draw: Callable[[Sequence["Axes"]], None],
    panels: int,
    titles: Sequence[str],  # The title, and the lines that let the plot stand alone.
    results: Sequence[Record],
    suffix: str,
    size: tuple[float, float] | None = None,  # In inches.
    footnotes: Sequence[str] = (),
) -> bytes:
    # These are imported late, since they are slow to import.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # With these settings, the same results give the same bytes, and a $ does not start a formula.
    with rc_context({"svg.hashsalt": "0", "svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=size or (max(7, 4.5 * panels), 3.6), layout="constrained")
        figure.suptitle("\n".join(titles), fontsize="medium", wrap=True)
        if names := doubt_names(results):
            footnotes = [*footnotes, f"* Doubts: {names}"]
        if footnotes:
            figure.supxlabel("\n".join(footnotes), fontsize="small", wrap=True)
        draw(list(figure.subplots(1, panels, squeeze=False)[0]))
        drawn, kind = io.BytesIO(), suffix.lower()[1:]
        marks: dict[str, dict[str, str | None]] = {
            "svg": {"Date": None, "Identifier": digest(results)},
            "png": {"Software": _MAKER},
            "pdf": {"Creator": _MAKER},
        }
        figure.savefig(drawn, format=kind, metadata=marks[kind])
    return drawn.getvalue()

"""A sweep reads well in a terminal, and a plot can be understood without its page."""

import re

import pytest

from slipstream_bench.measures.sweep import Sweep
from slipstream_bench.reports import plots
from slipstream_bench.reports.listing import listing
from slipstream_bench.reports.sweeps import sweep_report
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import StepsResult, of_type
from tests.bench.support import ROOT, bench, made_up, mock, workload

RATES = Sweep(over="rate", loads=[1.5, 12.375, 1000])


def points(**more):
    return [
        made_up(
            123_456.0,
            workload=workload(request_rate=rate, goodput={"ttft": 1, "tpot": 1}),
            completed=30_000,
            good_requests=29_699 + 301 * (rate < 2),
            total_cached_tokens=None,
            p99_ttft_ms=654_321.0,
            cost_per_million_output_tokens=0.012345,
            generator_cpu_share=0.9 + rate / 1e4,
            **more,
        )
        for rate in RATES.loads
    ]


def words_in(svg):
    return " ".join(re.findall(r">([^<]+)</text>", svg.decode()))


def test_a_sweep_fits_a_hundred_columns_with_every_column_filled():
    shown = sweep_report(RATES, points())
    assert max(map(len, shown.splitlines())) <= 100
    assert all(x in shown for x in ("123,456", "654,321", "0.0123", "98.9%", "not known"))


@pytest.mark.slow
def test_a_sweep_gives_each_warning_once(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "topic": "b"}')
    with mock() as url:
        flags = "--dataset", tmp_path / "a.jsonl", "--concurrency", "1,5,6"
        done = bench("sweep", "--base-url", url, *flags)
    shown = " ".join((done.stdout + done.stderr).split())
    assert shown.count("prompts repeat the data set's") == shown.count("not used: topic") == 1
    assert "(at 1; at 5; at 6): for example at 6, the 24 prompts" in shown


def test_a_sweeps_plot_has_no_text_over_its_lines(monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda x, *y, **z: (figures.append(x), save(x, *y, **z)))
    text = words_in(plots.plot_sweep(RATES.load_of, points(server={}), ".svg"))
    panels = figures[0].axes
    legends = [x.get_legend().get_window_extent() for x in panels if x.get_legend()]
    assert not any(x.texts or y.overlaps(x.bbox) for x in panels for y in legends)
    assert "12.375 a second offered" in text and "8/100" in text
    # The machine that sent the load is not the server's.
    assert "does not name" in text and points()[0].environment.machine.processor not in text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "beside-other-servers-on-a-cpu",
            ["2 cores of AMD EPYC", "vLLM bfloat16", "Q8_0", "16 clients, 128/128"],
        ),
        (
            "on-v5e-beside-jetstream-s-published-rows",
            ["v5e-8", "int8", "121/233", "cannot be as printed"],
        ),
    ],
)
def test_a_plot_of_the_summary_names_its_device_dtypes_and_workloads(name, words):
    text = words_in((ROOT / f"benchmarks/plots/{name}.svg").read_bytes())
    assert [x for x in words if x not in text] == []


def test_a_peers_dtype_is_in_its_table_and_its_plot():
    runs = read_results(ROOT / "benchmarks/results/cpu-peers-single.json")
    text = words_in(plots.plot_loads(runs, ".svg"))
    assert all(x in text for x in ("vLLM bfloat16", "int8 weights", "1 client, 128/128"))
    assert runs[0].environment.machine.processor in text
    assert "vLLM, bfloat16" in listing(runs)


def test_a_plot_of_steps_names_its_device_and_dtype():
    steps = of_type(StepsResult, read_results(ROOT / "benchmarks/results/cpu-steps.json"))
    text = words_in(plots.plot_steps(steps, ".svg"))
    assert steps[0].environment.machine.processor in text and "int8 weights" in text

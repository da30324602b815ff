"""Recipes from end to end, through real servers."""

import pytest

from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import (
    LoadResult,
    Projection,
    QualityResult,
    StepsResult,
    of_type,
)
from tests.bench.support import bench

TINY = """
title = "Tiny"
model = "{model}"
serve.quantization = "int8"
servers.tiny.serve = {{ max_num_seqs = 2, max_num_batched_tokens = 4, max_model_len = 32 }}
steps = {{ batch_sizes = [1, 2, 3], context_lens = [8], prefill_lens = [4], repeats = 2 }}
workloads.short = {{ num_prompts = 4, max_concurrency = 2, input_len = 6, output_len = 5 }}
quality = {{ text = "text.txt", window = 16 }}
"""
SCALING = """
title = "Scaling"
model = "llama-3-8b"
servers.one.waiting_ms = 1
servers.three = { waiting_ms = 1, serve.data_parallel_size = 3 }
workloads.a = { per_chip = true, num_prompts = 10, lengths = "uniform", output_len = 8 }
"""


@pytest.fixture
def recipes(tmp_path):
    (tmp_path / "benchmarks/recipes").mkdir(parents=True)
    return tmp_path / "benchmarks/recipes"


@pytest.mark.slow
def test_a_tiny_recipe_becomes_results_a_summary_and_a_plot(tiny_folder, tmp_path, recipes):
    (recipes / "tiny.toml").write_text(TINY.format(model=tiny_folder))
    (recipes / "text.txt").write_text("The rays of light are small bodies. " * 3)
    assert "left out 3 x 1 tokens" in bench("reproduce", "--root", tmp_path).stderr
    path = tmp_path / "benchmarks/results/tiny.json"
    steps, load, projection, quality = results = read_results(path)
    assert list(map(type, results)) == [StepsResult, LoadResult, Projection, QualityResult]
    assert {result.recipe for result in results} == {"tiny"} and "/" not in path.read_text()
    assert load.total_output_tokens == projection.total_output_tokens == 20
    assert len(steps.steps) == 3 and 0 < quality.mean_kl < 0.1
    assert projection.host.front_end_per_token > 0 and load.server["quantization"] == "int8"
    assert "<svg" in (tmp_path / "benchmarks/plots/tiny.svg").read_text()

    bench("report", "--check", "--root", tmp_path)
    assert "has changed" not in (tmp_path / "summary.md").read_text()
    for name in ("summary.md", "benchmarks/plots/tiny.svg"):
        whole = (tmp_path / name).read_text()
        (tmp_path / name).write_text(whole[:200])
        assert "out of date" in bench("report", "--check", "--root", tmp_path, status=1).stderr
        (tmp_path / name).write_text(whole)


@pytest.mark.slow
def test_a_recipe_that_fails_keeps_its_old_result_and_lets_the_others_run(tmp_path, recipes):
    (recipes / "a.toml").write_text(SCALING.replace("output_len = 8", "output_len = 9000"))
    (recipes / "b.toml").write_text(SCALING)
    (tmp_path / "benchmarks/results").mkdir()
    (tmp_path / "benchmarks/results/a.json").write_text("[]")
    assert "these recipes failed: a" in bench("reproduce", "--root", tmp_path, status=1).stderr
    assert (tmp_path / "benchmarks/results/a.json").read_text() == "[]"
    assert read_results(tmp_path / "benchmarks/results/a.partial.json")[0].partial
    results = of_type(LoadResult, read_results(tmp_path / "benchmarks/results/b.json"))
    assert [(x.chips, x.completed, x.wrong_length) for x in results] == [(1, 10, 0), (3, 30, 0)]


@pytest.mark.slow
def test_probes_are_stored_and_shown_beside_their_targets(tmp_path, recipes):
    (recipes / "host.toml").write_text(
        'title = "Host"\nmodel = "llama-3-8b"\nprobes = { loop_ms = 1e-6, grpc_token_us = 1e9 }'
    )
    bench("reproduce", "--root", tmp_path)
    loop, grpc = read_results(tmp_path / "benchmarks/results/host.json")
    assert (loop.name, grpc.name) == ("loop_ms", "grpc_token_us") and min(grpc.values) > 0
    rows = [x for x in (tmp_path / "summary.md").read_text().splitlines() if "at most" in x]
    assert [row.split("|")[-2].strip() for row in rows] == ["missed", "met"]

"""`size`, held against `project`, which runs the router and every replica of a host."""

import json
import re
import shlex

import pytest

from slipstream_bench.projection import project
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import HostCosts
from slipstream_bench.sizing import capacity, demand, quality, search
from slipstream_engine.models.folder import presets
from tests.bench.support import ROOT, call

SHAPE = ["--input-len", 300, "--output-len", 12]
LIMITS = ["--goodput", "ttft:150,tpot:30"]


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    costs = HostCosts(
        step=3e-4, step_per_sequence=5e-6, front_end_per_request=1e-3, front_end_per_token=3e-5
    )
    for module in (project, search):
        monkeypatch.setattr(module, "host_costs", lambda *_: costs)
    monkeypatch.setattr(capacity, "_CHATS", 400)
    monkeypatch.setattr(demand, "_MOST_CHATS", 600)


def offers(*arguments):
    """Each as its number of hosts, the host, its cost, the most load and its command's words."""
    text = call("size", *arguments)
    pattern = r"\d\. (\d+) x (\S+)\n.*?Cost +([\d.]+) .*?up to (\S+) .*?slipstream serve (.*?)\n"
    found = re.findall(pattern, text.replace(",", ""), re.DOTALL)
    assert found and "projected" in text.splitlines()[0]
    return text, [(int(n), x, float(y), float(z), shlex.split(w)) for n, x, y, z, w in found]


def share_kept(tmp_path, words, hardware, rate):
    out = tmp_path / f"{rate}.json"
    load = [*SHAPE, *LIMITS, "--request-rate", rate, "--num-prompts", 600, "--temperature", 1]
    call("project", *words, "--hardware", hardware, *load, "--out", out)
    (result,) = read_results(out)
    return result.projected.good_requests / result.completed


def test_an_offer_keeps_the_limits_and_much_more_load_breaks_them(tmp_path):
    fixed = ["--quantization", "int8", "--kv-cache-dtype", "int8", "--hardware", "v5e-1"]
    text, found = offers("gemma-2b", "--request-rate", 200, "--price", 2, *SHAPE, *LIMITS, *fixed)
    ((hosts, hardware, cost, most, words),) = found
    assert hosts > 1 and cost == 2 * hosts and most >= 1.149 * 200
    assert "int8 weights and an int8 cache" in text and "load balancer" in text
    assert share_kept(tmp_path, words, hardware, 200 / hosts) >= 0.98
    assert share_kept(tmp_path, words, hardware, 1.4 * most / hosts) < 0.98


@pytest.mark.slow
def test_the_cheapest_come_first_and_one_loses_nothing():
    text, found = offers("llama-3.1-8b", "--max-concurrency", 4, *SHAPE, "--goodput", "tpot:40")
    assert [offer[2] for offer in found] == sorted(offer[2] for offer in found)
    assert found[0][:3] == (1, "v5e-1", 1.2) and "int8" in found[0][4]
    assert found[-1][1] == "v5e-4" and "--quantization" not in found[-1][4]  # 16 GB of bfloat16.
    assert "int4" not in text  # It would save nothing.


@pytest.mark.slow
def test_each_generation_has_its_own_price(monkeypatch):
    monkeypatch.setattr(search, "_ALL_SECONDS", 0)  # Headroom does not matter here.
    for prices, cheapest in (("v5e:1,v6e:3", "v5e-1"), ("v5e:3,v6e:1", "v6e-1")):
        hardware = ["--hardware", "v5e-1,v6e-1", "--price", prices]
        _, found = offers("gemma-2b", "--max-concurrency", 2, *SHAPE, *hardware)
        assert found[0][1:3] == (cheapest, 1)


ONE_KIND = ["gemma-2b", "--hardware", "v5e-1", "--quantization", "none", "--kv-cache-dtype", "auto"]


def test_a_steady_load_finds_its_prefixes_cached():
    """Each takes 60 ms the first time, and twenty of 400 requests would be first."""
    load = ["--request-rate", 2, "--prefix-len", 2000, "--num-prefixes", 20, "--output-len", 2]
    _, found = offers(*ONE_KIND, *load, "--input-len", 10, "--goodput", "ttft:40")
    assert found[0][:2] == (1, "v5e-1")


def test_the_front_end_bounds_the_rate_of_short_requests():
    _, found = offers(*ONE_KIND, "--request-rate", 1500, "--input-len", 2, "--output-len", 1)
    ((hosts, _, _, most, _),) = found
    assert hosts == 2 and most / hosts < 1000  # Each takes a millisecond.


def test_the_models_own_sampling_is_the_default(tmp_path):
    (tmp_path / "config.json").write_text(presets()["gemma-2b"].read_text())
    own = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (tmp_path / "generation_config.json").write_text(json.dumps(own))
    small = [tmp_path, "--max-concurrency", 1, "--output-len", 2, "--hardware", "v5e-1"]
    small += ["--quantization", "none", "--kv-cache-dtype", "auto"]
    assert "temperature 0.6, top-k 20, top-p 0.95\n" in offers(*small)[0]
    assert "Sampling  greedy\n" in offers(*small, "--temperature", 0)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gemma-2b --hardware v4-8", "'v4-8' is not one of v5e-1"),
        ("llama-3.1-70b --hardware v5e-1", "no layout of llama-3.1-70b fits v5e-1, .* would fit"),
        ("gemma-2b --hardware v5e-4 --tensor-parallel-size 8", "needs 8 devices"),
        ("gemma-2b --goodput ttft:900,e2el:500", "contradicts itself"),
        ("gemma-2b --goodput ttft:900,ttft:500", "ttft cannot be both 900 and 500"),
        ("gemma-2b --hardware v5e-1 --goodput tpot:1", r"tpot:1,.* nearest is .*int8.* 3\.\d ms"),
        ("gemma-2b --input-len 9000", "9128 tokens .* the model's 8192 positions"),
        ("gemma-2b --max-model-len 200", "exceeds --max-model-len 200"),
        ("gemma-2b --hardware v5e,v6e --price 1", "each generation has its own price"),
        ("gemma-2b --price v6e:1", "--hardware has no v6e"),
        ("gemma-2b --price free", "is no number above 0"),
        ("gemma-2b --request-rate 1 --max-concurrency 2", "and not both"),
        (f"gemma-2b --dataset {__file__}", "gemma-2b has no tokenizer .* pass --tokenizer"),
        ("gemma-2b --all-at-once", "steady load"),
    ],
)
def test_what_cannot_be_sized_is_refused_with_its_cause(words, cause):
    assert re.search(cause, call("size", *words.split(), fails=True))


def test_the_losses_are_those_that_were_measured():
    results = read_results(ROOT / "benchmarks/results/cpu-reference-quality.json")
    for result in (x for x in results if x.server["quantization"] != "none"):
        stated = quality.perplexity_rise(
            *map(result.server.get, ("quantization", "kv_cache_dtype"))
        )
        measured = 100 * (result.perplexity / result.exact_perplexity - 1)
        assert stated == pytest.approx(measured, abs=0.01) and quality.MODEL in result.model_id
    assert {x.server["quantization"] for x in results} == quality.WEIGHTS.keys()

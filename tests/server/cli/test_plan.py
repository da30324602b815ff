"""`slipstream plan`, without the compiler."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import presets
from slipstream_server.cli import main
from tests.support import live
from tests.support.embedders import TRANSFORMER, embedder, modules


def plan(words):
    arguments = ["plan", *words.split(), "--json"]
    return json.loads(
        CliRunner().invoke(main._slipstream, arguments, catch_exceptions=False).stdout
    )


@pytest.mark.parametrize(
    ("words", "replicas", "shards"),
    [
        ("gemma-2b", 8, 1),
        ("gemma-2b --hardware v5litepod-4", 4, 1),
        ("gemma-2b --hardware v5e-1", 1, 1),
        ("llama-3-8b", 4, 2),
        ("llama-3.1-8b --quantization int8", 4, 2),  # One chip is faster, and cuts the context.
        ("llama-3.1-8b", 1, 8),  # Four chips are faster, and need the flag.
        ("gemma-7b --hardware v5e-4", 1, 4),  # Four of four need none.
        ("qwen2.5-7b", 4, 2),
        ("llama-3-8b --quantization int8", 8, 1),
        ("llama-3-8b --hardware v6e-8", 8, 1),
        ("llama-3-8b --tensor-parallel-size 2", 4, 2),
        ("llama-2-7b --quantization int8", 4, 2),  # One chip has room, and is slower.
        ("llama-3.1-70b --quantization int8", 1, 8),
        ("llama-3.1-70b --hardware v5e-16", 1, 16),
        ("llama-3.1-70b --hardware v5litepod-32", 1, 32),
    ],
)
def test_the_layout(words, replicas, shards):
    found = plan(words)
    assert (found["replicas"], found["tensor_parallel_size"]) == (replicas, shards)
    assert 0.95 < found["per_chip"]["total_bytes"] / found["per_chip"]["memory_bytes"] < 1


def test_the_default_gives_up_no_context_for_speed_unless_asked():
    found = plan("gemma-3-27b --hardware v5e-4")  # No layout holds all of its context.
    assert found["per_replica"]["max_model_len"] > 50_000 and "projected" in found["reason"]
    found = plan("gemma-3-12b --quantization int8 --hardware v5e-4 --max-model-len 32768")
    layouts = [x for x in found["projected"]["layouts"] if x["max_model_len"] == 32768]
    fastest = max(layouts, key=lambda x: x["output_throughput"])
    assert len(layouts) == 3 and found["replicas"] == fastest["replicas"] == 2


def test_windows_make_room_for_four_times_as_many_long_sequences():
    found = plan("gemma-3-27b --quantization int8")
    layer_tokens = found["per_chip"]["cache_bytes"] // (2 * 2 * 128 * 2)
    fits = found["per_replica"]["sequences_that_fit"]["32768"]
    assert 4 * (layer_tokens // (62 * 32768)) <= fits <= layer_tokens // (10 * 32768 + 52 * 1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layers", "line"),
    [
        ("gpt-oss-20b", [12, 12, 0], r"window \(12\) keep 128 tokens .* share the others' pages"),
        ("gemma-4-e4b", [4, 20, 0], r"window \(20\) keep 512 tokens .* GiB a chip of their own"),
        ("qwen3.5-9b", [8, 0, 24], r"Recurrent layers \(24\) keep \d+ states in \S+ GiB"),
    ],
)
def test_it_says_how_the_cache_is_divided(model, layers, line):
    found = plan(f"{model} --hardware v5e-1 --quantization int8")
    assert [found["cache"][f"{kind}_layers"] for kind in ("full", "window", "state")] == layers
    assert sum(found["cache"]["pool_bytes"].values()) == found["per_chip"]["cache_bytes"]
    words = ["plan", model, "--hardware", "v5e-1", "--quantization", "int8"]
    assert re.search(line, CliRunner().invoke(main._slipstream, words).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma-4-e4b", "qwen3.5-9b"])
def test_it_names_the_flag_that_moves_memory_between_pools(model):
    def report(name, *flags):
        words = ["plan", name, "--hardware", "v5e-1", "--quantization", "int8", *flags]
        return CliRunner().invoke(main._slipstream, [*words, "--max-model-len", "32768"]).stdout

    def own_pool(text):
        return float(re.search(r"(\S+) GiB a chip", text)[1])

    usual = report(model)
    assert "A lower --typical-seq-len" in usual and "--typical" not in report("gemma-3-4b")
    assert ("more in sequences beyond the window" in usual) == (model == "gemma-4-e4b")
    assert own_pool(report(model, "--typical-seq-len", "1024")) > own_pool(usual)


def test_the_figures_are_those_of_plain_arithmetic():
    found = plan("llama-3-8b --hardware v5e-4 --tensor-parallel-size 4")
    assert found["per_chip"]["weight_bytes"] == pytest.approx(8.03e9 * 2 / 4, rel=0.005)
    tokens = found["per_chip"]["cache_bytes"] // (32 * 2 * 2 * 128 * 2)
    fits = found["per_replica"]["sequences_that_fit"]
    assert fits == {"8192": tokens // 8192, "1024": tokens // 1024}


@pytest.mark.parametrize(
    "words",
    [
        "llama-3.1-70b",
        "llama-3.1-70b --hardware v5e-1",
        "llama-2-13b --hardware v5e-1",
        "llama-3.1-70b --hardware v5e-4",
        "llama-3.1-8b --hardware v5e-1 --max-model-len 131072",
        "llama-3.1-8b --hardware v5e-1 --quantization int8 --max-model-len 131072",
        "llama-2-13b --dtype float32 --tensor-parallel-size 2",
    ],
)
def test_every_remedy_for_a_model_that_does_not_fit_works(words):
    with pytest.raises(SetupError, match="it would fit with") as refusal:
        plan(words)
    for remedy in str(refusal.value).partition("it would fit with ")[2].split(", or with "):
        assert plan(f"{words} {remedy}")["per_chip"]["cache_bytes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("llama-3.1-70b", "it would fit with --quantization int8"),
        ("llama-3.1-70b --hardware v5e-4", "or with --quantization int4"),
        ("gemma-2b --hardware v4-8", "not one of v5e-1, v5e-4"),
        ('llama-3-8b --speculative-config {"model":"llama-2-7b"}', "has another vocabulary"),
    ],
)
def test_a_refusal_is_one_line_and_a_failing_status(words, cause):
    run = live.command("plan", *words.split())
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1 and cause in line and run.stdout == ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gemma-2b --hardware v5e-4 --tensor-parallel-size 8", "needs 8 devices"),
        ("llama-3.1-70b", "or with --hardware v5e-16$"),
        ("gemma-2b --hardware v5e-16", "cannot be split over the 16 devices of 4 hosts"),
        ("llama-3-8b --hardware v5e-16 --tensor-parallel-size 8", "must cover the 16 devices"),
        ("llama-3-8b --hardware v5e-32 --data-parallel-size 2", "run more servers"),
        ("gemma-2b --block-size 48", "power of two"),
        ("llama-2-7b --hardware v5e-1 --block-size 1024", "--block-size 512 is the largest"),
        ("gemma-2b --kv-cache-memory-bytes 1000", "not 1000$"),
        ("llama-3.1-8b --hardware v5e-1 --max-model-len 131072", "int8 --max-model-len [0-9]+, or"),
        ("llama-3-8b --hardware v5e-4 --max-num-batched-tokens 1000000", "fit with [^,]+$"),
        ("llama-3.1-70b --hardware v6e-1", "with --hardware v6e-4"),
    ],
)
def test_a_refusal_says_what_would_help_and_no_more(words, message):
    with pytest.raises(SetupError, match=message):
        plan(words)


def test_it_prints_for_people_and_loads_no_libtpu():
    show_libraries = "import atexit; atexit.register(lambda: print(open('/proc/self/maps').read()))"
    script = f"{show_libraries}; from slipstream_server.cli.main import main; main()"
    text = subprocess.check_output([sys.executable, "-c", script, "plan", "gemma-2b"], text=True)
    assert "8 replicas x tensor parallelism 1" in text and re.search(r"weights +4\.7 GiB", text)
    assert "jaxlib" in text and "libtpu" not in text


def test_each_layout_that_fits_has_a_speed_and_the_advice_holds():
    def projected(flags=""):
        found = plan(f"llama-3.1-8b {flags}")
        by_size = {x["tensor_parallel_size"]: x for x in found["projected"]["layouts"]}
        return found, by_size, by_size[found["tensor_parallel_size"]]

    found, by_size, default = projected()
    assert list(by_size) == [2, 4, 8] and default["replicas"] == 1  # One chip cannot hold it.
    same, shorter = found["projected"]["advice"]
    assert "same context, --tensor-parallel-size 4 --data-parallel-size 2" in same
    assert "never the default" in same and "never the default" not in shorter
    flags, gain = re.search(r"context, (--max-model-len .*) is projected (\S+)", shorter).groups()
    found, _, advised = projected(flags)
    assert advised["max_model_len"] < default["max_model_len"] and not found["projected"]["advice"]
    ratio = advised["output_throughput"] / default["output_throughput"]
    assert ratio == pytest.approx(float(gain), abs=0.06) and ratio > 2


@pytest.mark.slow
def test_it_says_how_experts_and_kv_heads_are_shared():
    found = plan("qwen3-30b-a3b")
    assert found["experts"] == {"total": 128, "per_token": 8, "per_chip": 16}
    assert (found["tensor_parallel_size"], found["kv_head_copies"]) == (8, 2)
    assert found["per_chip"]["weight_bytes"] == pytest.approx(2 * 30.5e9 / 8, rel=0.02)
    text = CliRunner().invoke(main._slipstream, ["plan", "mixtral-8x7b"]).stdout
    assert "2 of a layer's 8 experts. Each chip holds 1/8 of every one." in text
    assert "Doubt about uniform routing" in text and "KV heads" not in text


def test_an_embedding_model_gets_the_smallest_replicas_and_no_speeds_of_generating(tmp_path):
    files = {
        "config.json": presets()["qwen3-8b"].read_text(),
        TRANSFORMER: '{"max_seq_length": 8192}',
    }
    files |= {"modules.json": modules("Transformer", "Pooling"), "1_Pooling/config.json": "{}"}
    found = plan(f"{embedder(tmp_path, files)}")
    assert (found["replicas"], found["tensor_parallel_size"], found["projected"]) == (4, 2, None)
    text = CliRunner().invoke(main._slipstream, ["plan", str(tmp_path)]).stdout
    assert "No speed is projected" in text and "tokens/s" not in text

"""What `serve` would run, compiled by the real TPU compiler for chips that are not there."""

import collections
import dataclasses
import json
import re
from pathlib import Path

import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.models.folder import presets
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning import compiler_process
from slipstream_engine.planning.compiler_process import Job, prove
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.planning.layout import choose_layout
from slipstream_engine.planning.plan import layout_speeds
from slipstream_engine.speculative_config import SpeculativeConfig
from slipstream_server.cli.plan_report import PlanReport
from tests.support import live, tiny_model
from tests.tpu.test_attention import CASES

ROOT = str(Path(__file__).parents[2])
INT8 = {"quantization": "int8", "kv_cache_dtype": "int8"}
NGRAM = SpeculativeConfig(method="ngram")  # With it, the kernel has its path for short spans.
pytestmark = [pytest.mark.libtpu, pytest.mark.usefixtures("default_xla_flags")]


def published(model, hardware, dtype, batch, context=2048):
    """A row of jetstream-pytorch's tables, whose int8 means weights and cache."""
    options = {"max_num_seqs": batch, "max_model_len": context} | (INT8 if dtype == "int8" else {})
    return model, hardware, options


FULL_SIZE = [
    published("gemma-2b", "v5e-1", "bf16", 1024),
    published("gemma-2b", "v5e-8", "bf16", 512),
    published("gemma-2b", "v5e-8", "int8", 1024),
    published("gemma-7b", "v5e-8", "bf16", 96),
    published("gemma-7b", "v5e-8", "int8", 128),
    published("llama-2-7b", "v5e-8", "bf16", 96),
    published("llama-2-7b", "v5e-8", "int8", 96),
    published("llama-2-13b", "v5e-8", "bf16", 48),
    published("llama-2-13b", "v5e-8", "int8", 96),
    published("llama-2-13b", "v5e-8", "bf16", 80, 1280),
    published("llama-2-13b", "v5e-8", "int8", 96, 1280),
    published("llama-3-8b", "v5e-8", "bf16", 128),
    published("llama-3-8b", "v5e-8", "int8", 256),
    ("gemma-2b", "v5e-1", {"quantization": "int8"}),
    ("gemma-2b", "v5e-8", {"tensor_parallel_size": 8, **INT8}),  # One KV head, repeated.
    ("llama-3.1-70b", "v5e-8", {"quantization": "int8"}),
    ("llama-3.1-70b", "v5e-16", {}),
    ("llama-3.1-8b", "v5e-4", {"max_model_len": 131_072, "max_num_seqs": 1024}),
    ("llama-3-8b", "v6e-4", {}),
    ("llama-2-7b", "v5e-1", {"quantization": "int8", "block_size": 512}),  # The largest pages.
    ("mistral-7b-v0.1", "v5e-1", {"quantization": "w8a8"}),
    ("gemma-2-9b", "v5e-4", {}),
    ("gemma-3-4b", "v5e-1", {"quantization": "int4"}),
    ("qwen2.5-7b", "v5e-4", {}),
    ("qwen3-8b", "v5e-1", {"quantization": "int8", "speculative_config": NGRAM}),
    ("phi-3-mini", "v5e-1", {}),
    ("mixtral-8x7b", "v5e-8", {"quantization": "int8"}),  # Each expert's width is split.
    ("qwen3-30b-a3b", "v5e-8", {}),  # Whole experts, and each KV head on two chips.
    ("gemma-4-e4b", "v5e-4", {}),  # Layers share caches, and each has an embedding of its own.
    ("gemma-4-26b-a4b", "v5e-8", {"quantization": "int8"}),
    ("qwen3.5-35b-a3b", "v5e-8", {}),
    ("qwen3.5-27b", "v5e-8", INT8),
    ("gpt-oss-20b", "v5e-1", {}),
    ("gpt-oss-120b", "v5e-8", {}),  # Whole experts, since no shard of 2880 fills the lanes.
    # Its shards cut through the rotation's blocks.
    ("llama-2-7b", "v5e-8", {"quantization": "w8a8", "tensor_parallel_size": 8}),
    ("llama-2-13b", "v5e-8", {"quantization": "int4", "tensor_parallel_size": 8}),
]


def job_for(model, hardware, options, ends_only=True):
    config, host = find_model(str(model)).model_config(), find_hardware(hardware)
    options = EngineOptions(**options)
    return Job(config, options, host, choose_layout(config, options, host.machine), ends_only)


def check(model, job):
    proof, plan = prove(job), job.layout.memory
    speeds = layout_speeds(job.config, job.options, job.hardware, job.layout)
    print(PlanReport(model, job.hardware, job.layout, proof, speeds).as_text())
    assert proof.faults == ()
    assert proof.total_bytes == pytest.approx(plan.total_bytes, rel=0.05)
    return proof


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=["default", "make serve"])
def test_every_program_of_the_first_model_that_a_user_runs(options):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    proof = check(model, job_for(model, "v5e-8", options, ends_only=False))
    kinds = collections.Counter(each.kind for each in proof.programs)
    assert kinds == {"forward": 8, "sample": 5, "steer": 2, "recount": 1, "copy": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "hardware", "options"), FULL_SIZE, ids=str)
def test_the_smallest_and_largest_buckets_at_full_size(model, hardware, options):
    assert len(check(model, job_for(model, hardware, options)).programs) == 2 + 2 + 3


@pytest.mark.slow
def test_the_kernel_cases_that_run_on_chips_compile(monkeypatch):
    monkeypatch.setattr(compiler_process, "_PROGRAM", "tests.tpu.compile_cases")
    monkeypatch.setenv("PYTHONPATH", ROOT)
    assert prove(job_for("gemma-2b", "v5e-1", {})) == [str(case) for case in CASES]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, *({"tensor_parallel_size": n, **INT8} for n in (1, 2, 8))]
)
def test_the_small_model_that_is_served_on_chips_compiles(tmp_path, options):
    (tmp_path / "config.json").write_text(
        json.dumps(tiny_model.CONFIG | {"intermediate_size": 104})
    )
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 32}
    assert prove(job_for(tmp_path, "v5e-8", small | options)).faults == ()


@pytest.fixture
def shallow(tmp_path):
    """Two layers of Llama-3 8B."""
    config = json.loads(presets()["llama-3-8b"].read_text()) | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path / "config.json"


def test_the_command_proves_a_plan(shallow):
    flags = ["--quantization", "int8", "--kv-cache-dtype", "int8", "--max-num-batched-tokens", "16"]
    run = live.command("plan", shallow, "--tensor-parallel-size", 8, *flags, "--compile", "--json")
    assert run.returncode == 0, run.stderr
    plan = json.loads(run.stdout)
    forward, *others = plan["compiled"]["programs"]
    assert plan["compiled"]["faults"] == []
    assert [each["kind"] for each in others] == ["sample", "steer", "recount", "copy"]
    assert forward["all_reduces"] == 2 * 2 + 1
    assert forward["argument_bytes"] > plan["per_chip"]["cache_bytes"] > 0


@pytest.mark.slow
def test_the_audit_finds_each_fault_that_it_looks_for(shallow, monkeypatch):
    monkeypatch.setattr(compiler_process, "_PROGRAM", "tests.tpu.sabotage")
    monkeypatch.setenv("PYTHONPATH", ROOT)
    options = {"quantization": "int8", "tensor_parallel_size": 8, "max_num_batched_tokens": 16}
    job = job_for(shallow, "v5e-8", options)
    stingy = dataclasses.replace(job.layout.memory, scratch_bytes=0, code_bytes=0)
    layout = dataclasses.replace(job.layout, memory=stingy)
    hardware = dataclasses.replace(job.hardware, memory_bytes=stingy.total_bytes)
    faults = "\n".join(prove(job._replace(layout=layout, hardware=hardware)).faults)
    for fault in [
        "forward 16: the cache is copied",
        "forward 16: the cache is not updated in place",
        "forward 16: .* widened copy",
        "forward 16: it has 7 all-reduces",
        "forward 16: its scratch takes",
        "sample 16: .* widened copy",
        "sample 16: .* sorts",
        "sample 16: .* takes a top-k",
        "sample 16: .* scatters over the vocabulary",
        "sample 16: .* collective other than",
        "sample 16: .* more than 128 numbers a row",
        "steer 16: the counts are not updated in place",
        "copy 1: the cache is not updated in place",
        "the code takes",
        "more than the chip has",
    ]:
        assert re.search(fault, faults), faults

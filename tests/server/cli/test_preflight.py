"""What the check before a VM finds. It runs in this process, so that JAX is imported only once."""

import json
import os
import socket
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from slipstream_engine.errors import SetupError
from slipstream_engine.models.folder import presets
from slipstream_server.cli import preflight
from tests.support import live
from tests.support.bucket import serve_bucket
from tests.support.folders import copy_of
from tests.support.hub import NAME, TOKEN, serve_hub, use_hub

DUMMY = ["--load-format", "dummy"]


def check(vm_type, *arguments, new=True):
    words = ["--type", vm_type, *["--new-vm"] * new, "--", *map(str, arguments)]
    command = preflight.preflight
    result = CliRunner().invoke(command, words, standalone_mode=False, catch_exceptions=False)
    checked, *unchecked = result.output.splitlines()
    assert len(unchecked) <= 1
    return checked, "".join(unchecked)


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "login"))
    monkeypatch.delenv("HF_TOKEN", raising=False)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Gives the folder of a gated model in shards, and the names of the files that were sent."""
    folder = copy_of("llama2", tmp_path / "model")
    (folder / "tokenizer.json").write_text("{}")
    with serve_hub({"main": folder}) as (address, sent):
        use_hub(address, monkeypatch)
        yield folder, sent


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantisation", "int8"], "No such option"),
        (["--quantization", "int3"], "int3 is not supported"),
        (["--help"], "No such option"),
        (["int8"], "extra argument"),
    ],
)
def test_a_mistyped_flag_is_found_though_the_model_is_out_of_sight(flags, cause):
    with pytest.raises(click.UsageError, match=cause):
        check("v5litepod-1", "/on/the/vm", *flags)


def test_a_model_that_is_too_large_is_refused_with_a_type_that_would_do():
    with pytest.raises(SetupError, match=r"on a v5litepod-1, .* --type v5litepod-4"):
        check("v5litepod-1", "llama-3.1-8b", *DUMMY, "--max-model-len", 131072)


@pytest.mark.parametrize(
    ("vm_type", "arguments", "cause"),
    [
        ("v5litepod-16", ["qwen2.5-7b", *DUMMY], "cannot be split over the 16 devices of 4 hosts"),
        ("v5litepod-8", ["gemma-2b"], "is only a config"),
        ("v5litepod-8", ["not a name"], "neither a folder nor a model"),
        ("v5litepod-8", ["/model", "--device", "gpu"], "has no GPU"),
    ],
)
def test_what_would_fail_on_the_vm_fails_here(vm_type, arguments, cause):
    with pytest.raises(SetupError, match=cause):
        check(vm_type, *arguments)


def test_this_machines_variables_and_files_count_for_nothing(monkeypatch):
    monkeypatch.setenv("SLIPSTREAM_MAX_NUM_SEQS", "many")
    monkeypatch.setenv("SLIPSTREAM_TENSOR_PARALLEL_SIZE", "4")
    paths = {"--chat-template": "/a", "--ssl-certfile": "/a", "--tokenizer": "/a"}
    paths["--profile-dir"] = __file__  # Here it is no folder.
    checked, unchecked = check("v5litepod-32", "llama-3.1-70b", *DUMMY, *sum(paths.items(), ()))
    assert "llama-3.1-70b fits a v5litepod-32" in checked
    assert all(flag in unchecked for flag in paths)


@pytest.mark.parametrize(
    ("vm_type", "arguments", "reason"),
    [
        ("v5litepod-1", [presets()["llama-3.1-70b"], *DUMMY], "llama-3.1-70b.json is on the VM"),
        ("v5litepod-1", ["a/b", "--hf-config-path", "/a"], "/a is on the VM"),
        ("v5litepod-1", ["a/b"], "this machine cannot read it"),
        ("v5litepod-1", ["llama-3.1-70b", *DUMMY, "--device=cpu"], "the VM's own memory"),
        ("v4-8", ["llama-3.1-70b", *DUMMY], "does not know a v4-8"),
    ],
)
def test_what_cannot_be_known_here_is_named_and_passes(vm_type, arguments, reason):
    checked, unchecked = check(vm_type, *arguments)
    assert checked == "Checked: the flags."
    assert unchecked.startswith("Not checked: ") and reason in unchecked


def test_only_the_weights_that_would_be_fetched_count_and_none_is(hub, monkeypatch):
    folder, sent = hub
    shards = sum(file.stat().st_size for file in folder.glob("model-*.safetensors"))
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("unused")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(preflight, "_BOOT_DISK_BYTES", preflight._OTHER_FILES_BYTES + shards)
    assert "fits the disk" in check("v5litepod-1", NAME)[0]
    monkeypatch.setattr(preflight, "_BOOT_DISK_BYTES", preflight._BOOT_DISK_BYTES - 1)
    with pytest.raises(SetupError, match="a new VM's disk has room for"):
        check("v5litepod-1", NAME)
    assert "fits the disk" in check("v5litepod-1", NAME, *DUMMY)[0]
    assert "the VM exists" in check("v5litepod-1", NAME, new=False)[1]
    assert sent and not [name for name in sent if name.endswith((".safetensors", ".bin"))]


def test_a_gated_model_fails_only_if_the_vm_can_have_no_better_token(hub, monkeypatch, tmp_path):
    assert "may keep a token" in check("v5litepod-1", NAME, new=False)[1]
    with pytest.raises(SetupError, match="is gated"):
        check("v5litepod-1", NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(SetupError, match="is gated"):
        check("v5litepod-1", NAME, new=False)
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "login").write_text(TOKEN)
    with pytest.raises(SetupError, match="own login is not sent"):
        check("v5litepod-1", NAME)


def test_a_model_with_only_pickles_is_refused(hub, monkeypatch):
    for file in hub[0].glob("model*"):
        file.unlink()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(SetupError, match=r"has no model\.safetensors"):
        check("v5litepod-1", NAME)


@pytest.mark.slow
def test_a_bucket_is_checked_if_this_machine_can_read_it(tmp_path):
    (run := tmp_path / "bucket/run").mkdir(parents=True)
    (run / "_METADATA").write_text(json.dumps({}))
    flags = ["--hf-config-path", "llama-3.1-70b", "--skip-tokenizer-init"]
    words = ["preflight", "--type", "v5litepod-8", "--new-vm", "--"]
    with serve_bucket(tmp_path) as env:
        assert "fit with" in live.command(*words, "gs://bucket/run", *flags, **env).stderr
        assert "there is no Orbax" in live.command(*words, "gs://bucket/typo", **env).stderr
        with socket.create_server(("127.0.0.1", 0)) as silent:
            env["TENSORSTORE_GCS_HTTP_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
            script = "from slipstream_server.cli import main, preflight as p\n"
            script += "p._TIMEOUT_SECONDS = 1; main.main()"
            result = subprocess.run(
                [sys.executable, "-c", script, *words, "gs://bucket/run"],
                env=os.environ | env,
                capture_output=True,
                text=True,
                timeout=120,
            )
    assert result.returncode == 0 and "since no answer came" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tpu-queries-per-block 48", "16, 32, 64 or 128"),
        ("--block-size 24", "power of two"),
        ("--tensor-parallel-size 8", "needs 8 devices"),
        ("--max-num-seqs 512 --max-num-batched-tokens 16", "at least --max-num-seqs"),
        ("--device cpu --tpu-kernels pallas", "needs a TPU"),
    ],
)
def test_flags_that_suit_no_model_are_refused_for_one_on_the_vm(flags, cause):
    with pytest.raises(SetupError, match=cause):
        check("v5litepod-1", "/data/model", *flags.split())


def test_a_draft_model_is_checked_unless_it_is_on_the_vm():
    def with_draft(draft):
        config = json.dumps({"model": draft})
        return check("v5litepod-1", "gemma-2b", *DUMMY, "--speculative-config", config)

    checked, unchecked = with_draft("/on/the/vm")
    assert "fits a v5litepod-1" in checked and "the draft model and whether it fits" in unchecked
    with pytest.raises(SetupError, match="another vocabulary"):
        with_draft("llama-3.2-1b")

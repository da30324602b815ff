"""From a training run to a served answer through the real commands, on disk and in a bucket."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner
from sentencepiece import SentencePieceProcessor

from slipstream_engine.errors import SetupError
from slipstream_server.cli.convert import convert as convert_command
from slipstream_server.text.templates.chat_template import ChatTemplate
from tests.reference import FAMILIES, from_transformers
from tests.server.text.tokenizers.test_sentencepiece import LLAMA
from tests.support import live, tiny_model
from tests.support.bucket import serve_bucket
from tests.support.folders import files_limited_to, tensors_of
from tests.support.orbax_trees import write_maxtext

TINY = from_transformers()["tiny"]
SMALL = ("--dtype", "float32", "--max-num-batched-tokens", 1)
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}"


def assert_serves_the_tiny_model(server):
    scored = server.openai.completions.create(
        model="m", prompt=TINY["ids"], echo=True, logprobs=0, max_tokens=0
    )
    found = scored.choices[0].logprobs.token_logprobs[1:]
    np.testing.assert_allclose(found, TINY["logprobs"], atol=1e-3)
    messages = [{"role": "user", "content": "Good morning"}]
    reply = server.openai.chat.completions.create(model="m", messages=messages, max_tokens=3)
    ids = SentencePieceProcessor(model_proto=LLAMA).encode("Good morning", add_bos=True)
    assert reply.usage.prompt_tokens == len(ids)


def maxtext_run(tiny_folder, run, tmp_path):
    """Gives the flags that it needs."""
    write_maxtext(tiny_folder, run, scanned=True, interleaved=True, optimizer_state=True)
    (tmp_path / "pieces.spm").write_bytes(LLAMA)
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    return (
        *("--hf-config-path", tiny_folder, "--rope-order", "interleaved"),
        *("--tokenizer", tmp_path / "pieces.spm", "--chat-template", tmp_path / "chat.jinja"),
    )


def test_a_template_for_tools_is_kept(tmp_path):
    model = tiny_model.write(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert live.command("convert", model, "--out", tmp_path / "out").returncode == 0
    template = ChatTemplate(tmp_path / "out", {})
    assert (template.source, template.tool_source) == (TEMPLATE, "{{ tools }}")


@pytest.mark.slow
def test_a_converted_run_needs_nothing_else(tiny_folder, tmp_path):
    flags = maxtext_run(tiny_folder, tmp_path / "run", tmp_path)
    done = live.command("convert", tmp_path / "run/0", *flags, "--out", tmp_path / "out")
    assert done.returncode == 0 and "slipstream serve" in done.stdout, done.stderr
    (tmp_path / "pieces.spm").unlink()
    with live.as_process(tmp_path / "out", "--served-model-name", "m", *SMALL) as server:
        assert_serves_the_tiny_model(server)


@pytest.mark.slow
def test_both_ends_may_be_in_a_bucket(tiny_folder, tmp_path):
    flags = maxtext_run(tiny_folder, tmp_path / "models/run", tmp_path)
    run, out = "gs://models/run/0/items", "gs://models/converted"
    with serve_bucket(tmp_path) as env:

        def error(*arguments):
            done = live.command("convert", *arguments, *flags, **env)
            assert done.returncode == bool("error" in done.stderr), done.stderr
            return done.stderr.partition("error: ")[2]

        assert "no Orbax or converted checkpoint at" in error("gs://models/absent", "--out", out)
        assert "PERMISSION_DENIED" in error("gs://forbidden/run", "--out", out)
        assert "PERMISSION_DENIED" in error(run, "--out", "gs://forbidden/out")
        assert "cannot write" in error(run, "--out", "gs://absent/out")
        assert "which the conversion reads" in error(run, "--out", "gs://models/run", "--overwrite")
        assert not error(run, "--out", out, "--quantization", "int4")
        assert "pass --overwrite" in error(run, "--out", out)
        assert not error(run, "--out", out, "--overwrite")
        (tmp_path / "models/converted/notes").write_text("mine")
        assert "holds notes" in error(run, "--out", out, "--overwrite")
        for model in ([run, *flags], [out]):
            with live.as_process(*model, "--served-model-name", "m", *SMALL, env=env) as server:
                assert_serves_the_tiny_model(server)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_nothing_that_looks_whole(tmp_path, number):
    model, out = from_transformers()["model"], tmp_path / "out"
    words = [sys.executable, "-m", "slipstream_server", "convert", model, "--out", out]
    words = ["env", "--default-signal=HUP", *words]  # The tests may run under nohup.
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        live.wait_until(lambda: any(tmp_path.glob(".out.partial-*/new/weights/*/ocdbt*")), 300)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0 and not list(tmp_path.rglob("slipstream.json"))
    assert len(os.listdir(tmp_path)) == (number == signal.SIGKILL) and not out.exists()


@pytest.mark.slow
def test_a_full_disk_is_named_in_one_line(tiny_folder, tmp_path):
    with files_limited_to(10_000):
        done = live.command(
            "convert", tiny_folder, "--out", tmp_path / "out", PYTHONDONTWRITEBYTECODE="1"
        )
    (line,) = [x for x in done.stderr.splitlines() if "Loading weights" not in x]
    assert f"error: cannot write {tmp_path}/out: File too large; make room" in line
    assert done.returncode == 1 and not list(tmp_path.iterdir())


def test_the_tokenizer_and_the_inputs_are_not_lost(tiny_folder, tmp_path):
    def convert(*arguments):
        words = [*map(str, arguments), "--out", str(out), "--overwrite"]
        with mock.patch.object(signal, "signal"):
            return CliRunner().invoke(convert_command, words)

    out = tmp_path / "out"
    assert "has no tokenizer.json" in str(convert(FAMILIES / "qwen2").exception)
    assert convert(tiny_folder).exit_code == 0
    for flag, path in [
        ("--tokenizer", out),
        ("--hf-config-path", out / "config.json"),
        ("--chat-template", out / "chat_template.jinja"),
    ]:
        assert "which the conversion reads" in str(convert(tiny_folder, flag, path).exception)
    assert convert(tiny_folder, "--skip-tokenizer-init").exit_code == 0
    assert not (out / "tokenizer.json").exists()


@pytest.mark.slow
def test_a_conversion_in_a_bucket_survives_its_replacement_at_every_moment(tiny_folder, tmp_path):
    folder, out = tmp_path / "models/out", "gs://models/out"
    shutil.copytree("tests/samples/checkpoint-v1-int4", folder)
    recipes, allowed = [], [25]

    def before_change():
        """The bucket is as a kill would leave it now."""
        try:
            recipes.append(tensors_of(folder)["layers/0/up"].recipe)
        except SetupError as error:
            recipes.append(str(error))
        return "The disk is full." * (len(recipes) > allowed[0])

    with serve_bucket(tmp_path, before_change) as env:
        flags = ("--out", out, "--overwrite", "--quantization", "int8")
        assert "The disk is full" in live.command("convert", tiny_folder, *flags, **env).stderr
        assert set(recipes) == {"int4"} and not (folder / "slipstream.json").exists()
        same = live.command("convert", f"{out}/", "--skip-tokenizer-init", *flags[:3], **env)
        assert "which the conversion reads" in same.stderr
        allowed[0] = 1000
        assert live.command("convert", tiny_folder, *flags, **env).returncode == 0
    assert [recipe for recipe, _ in itertools.groupby(recipes)] == ["int4", "int8"]
    assert [x.name for x in folder.rglob("slipstream*") if x.is_file()] == ["slipstream.json"]


def test_plan_takes_a_converted_checkpoints_recipe(tmp_path):
    def weight_bytes(*arguments):
        done = live.command("plan", *arguments, "--json", "--hardware", "v5e-1")
        return json.loads(done.stdout)["per_chip"]["weight_bytes"]

    original, out = [str(FAMILIES / "qwen2"), "--quantization", "int4"], str(tmp_path / "out")
    words = [*original, "--out", out, "--skip-tokenizer-init"]
    assert CliRunner().invoke(convert_command, words).exit_code == 0
    assert weight_bytes(out) == weight_bytes(*original)


@pytest.mark.slow
def test_a_slow_load_is_not_taken_for_a_hang(tmp_path):
    """Each read takes a while, as on a mounted bucket, and all take many step timeouts."""
    (tmp_path / "sitecustomize.py").write_text(
        "import time\n"
        "from slipstream_engine.checkpoints import safetensors_files as st\n"
        "st._read = lambda *arguments, read=st._read: time.sleep(0.6) or read(*arguments)\n"
    )
    model, env = tiny_model.write(tmp_path / "model"), {"PYTHONPATH": str(tmp_path)}
    with live.as_process(model, "--step-timeout", 1, *SMALL, env=env) as server:
        assert "Loading weights: " in server.log() and server.fetch("/health")[0] == 200

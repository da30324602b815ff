"""A command line that was written for vLLM."""

import contextlib
import json
import os
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
from slipstream_server.cli.serve import serve
from slipstream_server.cli.vllm import flags as vllm
from slipstream_server.cli.vllm.command import check_model, use_download_dir
from tests.reference import EMBEDDINGS
from tests.support import hub, live


def parse(line):
    """The flags' values, and the notices."""
    context = serve.make_context("serve", shlex.split(line))
    return context.params, context.meta["slipstream.notices"]


def refusal(line):
    with pytest.raises(click.UsageError) as caught:
        parse(line)
    return caught.value.format_message()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m -tp 2 -dp=4", "m --tensor-parallel-size 2 --data-parallel-size 4"),
        ("--max_num_seqs=3 --model=m", "m --max-num-seqs 3"),
        ("m --no_enable_prefix_caching", "m --no-enable-prefix-caching"),
        ("m --max-model-len 8k", "m --max-model-len 8000"),
        ("m --max-model-len 8K", "m --max-model-len 8192"),
        ("m --max-num-batched-tokens 32.3k", "m --max-num-batched-tokens 32300"),
        ("m --kv-cache-memory-bytes 2g", "m --kv-cache-memory-bytes 2000000000"),
        ("m --kv-cache-memory-bytes 2G", "m --kv-cache-memory-bytes 2147483648"),
        ("m --disable-log-requests", "m --no-enable-log-requests"),
        ("m --disable-log-requests --no-disable-log-requests", "m"),
        ("m --dtype float -q tpu_int8", "m --dtype float32 --quantization int8"),
        ("m --generation-config vllm --kv-cache-dtype bfloat16", "m --generation-config none"),
        ("m --tool-call-parser llama4_json", "m --tool-call-parser llama3_json"),
        (
            "m --speculative_config.method ngram --speculative-config.prompt_lookup_max=4",
            """m --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""",
        ),
    ],
)
def test_a_flag_with_a_meaning_here_has_it(theirs, ours):
    assert parse(theirs) == (parse(ours)[0], [])


def test_values_are_left_as_they_are():
    flags, _ = parse("--api-key -a_b.c=d --seed -1 --chat-template=--x_y -- -m_1")
    assert (flags["api_key"], flags["seed"]) == ("-a_b.c=d", -1)
    assert (flags["chat_template"], flags["model"]) == ("--x_y", "-m_1")


@pytest.mark.parametrize(
    ("words", "ours"),
    [
        ("--trust-remote-code", ""),
        ("--enforce-eager", ""),
        ("--enable-auto-tool-choice", ""),
        ("--no-enable-chunked-prefill", ""),
        ("--no-enable-sleep-mode", ""),
        ("--swap-space 16", ""),
        ("-O3", ""),
        ("-pp 1", ""),
        ("--cudagraph-capture-sizes 1 2 4", ""),
        ("""--allowed-headers '["*"]'""", ""),
        ("--max-model-len -1", ""),
        ("--quantization awq_marlin", ""),
        ("""--limit-mm-per-prompt '{"image": 0, "video": {"count": 0}}'""", ""),
        ("""--additional-config '{"sharding": {}}'""", ""),
        ("--dtype half", "--dtype bfloat16"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype int8"),
        ("--quantization fp8", "--quantization int8"),
    ],
)
def test_a_flag_that_is_not_followed_to_the_letter_has_one_notice(words, ours):
    flags, (notice,) = parse(f"{words} m")
    assert flags == parse(f"m {ours}")[0]
    assert notice.startswith(words.split()[0].rstrip("3")) and "\n" not in notice
    assert (f"taken as {ours.split()[1]}:" if ours else "has no effect:") in notice


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-pp 2", "-pp is not supported: there is no pipeline parallelism; use --tensor-"),
        ("--rope-scaling {}", "--hf-config-path"),
        ("--ssl-ca-certs a.pem", "--ssl-ca-certs is not supported"),
        ("--limit-mm-per-prompt.image 2", "images, audio and video are not served"),
        ("--limit-mm-per-prompt image=0", "not a valid JSON object"),
        ("""--additional_config '{"quantization": {}}'""", "pass --quantization w8a8"),
        ("""--additional-config '{"other": 1}'""", "'other'"),
        ("-q bitsandbytes", "-q bitsandbytes is not supported: choose one of none, int8"),
        ("--tool-call-parser pythonic", "or leave it out for the chat template's own"),
        ("--kv-cache-dtype bfloat16 --dtype float", "beside --dtype float32"),
        ("--convert classify", "classifiers"),
        ("--hf-token SECRET", "set HF_TOKEN"),
        ("--api-key one SECRET", "--api-key takes one key"),
        ("--trust-remote-code True", "after --trust-remote-code, which takes no value"),
        ("--num-speculative-tokens 3", "a key of --speculative-config"),
        ("""--allowed-methods '["GET"]'""", "put a proxy in front"),
        ("--model other", "a second MODEL"),
        ("--enforce-eager=false", "takes no value"),
        ("--swap-space --enforce-eager", "--swap-space needs a value"),
        ("--max-model-len 0k", "not in the range"),
        ("--max-model-len 8x", "'8x' is not a valid integer"),
        ("--enforce-eagre", "Did you mean --enforce-eager?"),
        ("--eplb-config {}", "No such option: --eplb-config. --help lists"),
        ("-sc {} -sc.method ngram", "either whole or key by key"),
    ],
)
def test_what_we_lack_is_refused_by_name(words, cause):
    message = refusal(f"m {words}")
    assert cause in message and "SECRET" not in message


def test_no_flag_of_ours_is_also_listed_as_one_that_we_lack():
    ours = {name for flag in serve.params for name in flag.opts + flag.secondary_opts}
    assert not ours & {*vllm.SWITCHES, *vllm.VALUED, *vllm.OPPOSITES}
    for flag, values in vllm.VALUES.items():
        for value in (x for x in values if not isinstance(values[x], vllm.Refused)):
            parse(f"m {flag} {value}")


def test_a_flags_last_value_holds_even_if_it_is_the_default(monkeypatch):
    plain = parse("m")[0]
    assert parse("m --kv-cache-dtype fp8 --kv-cache-dtype auto") == (plain, [])
    assert parse("m -q int8 --max-model-len 4k -q awq --max-model-len auto")[0] == plain
    monkeypatch.setenv("SLIPSTREAM_MAX_MODEL_LEN", "4k")
    assert parse("m --max-model-len -1")[0] == plain


@pytest.mark.parametrize(
    ("model", "is_stored"),
    [("reference/quantized/awq", True), ("samples/checkpoint-v2-awq", True), (None, False)],
)
def test_a_stored_format_needs_a_quantized_checkpoint(model, is_stored, tiny_folder):
    model = f"{live.ROOT}/tests/{model}" if model else str(tiny_folder)
    refused = pytest.raises(SetupError, match=r"-q awq is for .* not quantized; .*int4")
    outcome = contextlib.nullcontext() if is_stored else refused
    with serve.make_context("serve", [model, "-q", "awq"]), outcome:
        check_model(model, SourceOptions())


@pytest.mark.parametrize(
    ("words", "embeds"),
    [
        *((x, True) for x in ("--runner pooling", "--convert embed", "--task embedding")),
        *((x, False) for x in ("--runner generate", "--task generate --convert none")),
    ],
)
def test_a_task_must_be_the_models_own(words, embeds, tiny_folder):
    suits, other = map(str, [EMBEDDINGS, tiny_folder][:: 1 if embeds else -1])
    with serve.make_context("serve", ["m", *words.split()]):
        check_model(suits, SourceOptions())
        can = "generate" if embeds else "embed"
        with pytest.raises(SetupError, match=f"{words.split()[0]} .* can only {can}"):
            check_model(other, SourceOptions())


def test_a_file_may_list_any_method(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text('allowed-methods: ["*"]')
    assert "allows any method" in parse(f"m --config {path}")[1][0]


def test_a_download_dir_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", "")
    use_download_dir(parse("m --download-dir=~/models")[0]["download_dir"])
    assert os.environ["HF_HUB_CACHE"] == str(tmp_path / "models")


def test_several_served_names(monkeypatch):
    flags, _ = parse("m --served-model-name a 'b c' --port 1")
    assert (flags["model"], flags["served_model_name"]) == ("m", ("a", "b c"))
    assert parse("--served-model-name=a m")[0]["served_model_name"] == ("a",)
    assert "Put it first" in refusal("--served-model-name a m")
    monkeypatch.setenv("SLIPSTREAM_SERVED_MODEL_NAME", "b c")
    assert parse("m")[0]["served_model_name"] == ("b c",)


CONFIG = """\
model: from-file
port: 81
max_model_len: 2K
served-model-name: [a, b]
allowed-origins: ["http://a", "http://b"]
lora-modules: [x=/x, {name: y, path: /y}]
speculative-config: {method: ngram, num_speculative_tokens: 2}
enable-prefix-caching: false
disable-log-requests: true
no-api-key: false
revision:
enforce-eager: true
"""


def test_a_config_file_reads_as_its_flags(tmp_path):
    (path := tmp_path / "a.yaml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    flags, (notice,) = parse(f"--config {path}")
    same = """from-file --port 81 --max-model-len 2048 --served-model-name a b
        --allowed-origins http://a,http://b --lora-modules x=/x y=/y --no-enable-prefix-caching
        --speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'
        --no-enable-log-requests"""
    assert flags == parse(same)[0]
    assert notice.startswith(f"enforce-eager in {path} has no effect")


def test_a_files_digits_are_read_as_they_are_written(tmp_path):
    (path := tmp_path / "a.yaml").write_text("api-key: 0123\nserved-model-name: [3.10, 1_0]")
    flags, _ = parse(f"m --config {path}")
    assert (flags["api_key"], flags["served_model_name"]) == ("0123", ("3.10", "1_0"))


def test_flags_override_the_file_which_overrides_variables(tmp_path, monkeypatch):
    (path := tmp_path / "a.yaml").write_text(CONFIG + "pipeline-parallel-size: 2")
    monkeypatch.setenv("SLIPSTREAM_PORT", "82")
    assert f"pipeline-parallel-size in {path} is not supported" in refusal(f"--config={path}")
    flags, _ = parse(f"m --served-model-name c --enable-log-requests --config {path} -pp 1")
    assert (flags["model"], flags["served_model_name"], flags["port"]) == ("m", ("c",), 81)
    assert flags["enable_log_requests"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "must have lines such as"),
        ("port: 1\napi-key: SECRET: [", "not valid YAML at line 2"),
        ("port: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("max-modl-len: 1", "Did you mean --max-model-len?"),
        ("enable-lora: 'false'", "must be true or false"),
        ("revision: 2024-13-45", "not valid YAML"),
        ("served-model-name: &a [*a]", "not valid YAML"),
        ("host: yes", "host needs a value"),
        ("api-key:", "api-key is empty"),
        ("api-key: [one, SECRET]", "takes one key"),
        ("config: b.yaml", "another config"),
    ],
)
def test_a_bad_config_file_is_named(text, cause, tmp_path):
    path = tmp_path / "a.yaml"
    if text is not None:
        path.write_text(text)
    message = refusal(f"m --config {path}")
    assert cause in message and str(path) in message and "SECRET" not in message


def test_the_help_is_short_and_leads_to_every_flag():
    def shown(word):
        return CliRunner().invoke(serve, [word]).output

    short, whole = shown("--help"), shown("--help=all")
    assert len(short.splitlines()) < 90 and "--enforce-eager" not in short + whole
    for flag in serve.params[1:]:
        assert flag.opts[0] in short.split() and flag.opts[0] in whole.split()
    assert "--max-lora-rank" in shown("--help=lora") and "--port" not in shown("--help=lora")
    assert "Tokens in one page" in shown("--help=block-size")
    assert {*vllm.SWITCHES, *vllm.VALUED} <= set(shown("--help=vllm").split())
    assert "no topic" in shown("--help=nothing")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "run-batch -i in -o out"])
def test_floats_are_not_served_for_awq(command, tiny_folder, tmp_path):
    words = [sys.executable, "-m", "slipstream_server", *command.split(), tiny_folder, "-q", "awq"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "is not quantized" in done.stderr


@pytest.mark.slow
def test_such_a_line_serves_behind_the_key_that_vllm_had(tiny_folder):
    words = "--served_model_name a b --enforce-eager --max-num-batched-tokens=2 --log-format json"
    with live.as_process(
        "--model", tiny_folder, *words.split(), env={"VLLM_API_KEY": "k"}
    ) as server:
        assert server.fetch("/v1/models")[0] == 401
        client = server.openai.with_options(api_key="k")
        assert [model.id for model in client.models.list()] == ["a", "b"]
        assert client.completions.create(model="b", prompt="Hi", max_tokens=1).choices
        first = json.loads(server.log().splitlines()[0])
    assert first["message"].startswith("--enforce-eager has no effect")


@pytest.mark.slow
def test_the_download_dir_gets_the_config_and_the_weights(tiny_folder, tmp_path):
    with hub.serve_hub({"main": tiny_folder}) as (address, _):
        env = {"HF_ENDPOINT": address, "HF_TOKEN": hub.TOKEN, "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "usual"), "no_proxy": "127.0.0.1"}
        flags = ["--download_dir", tmp_path / "given", "--max-num-batched-tokens", 2]
        with live.as_process(hub.NAME, *flags, env=env):
            kept = {path.name for path in (tmp_path / "given").rglob("*")}
    assert {"config.json", "model.safetensors"} <= kept and not (tmp_path / "usual").exists()

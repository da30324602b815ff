"""The real command, as a process."""

import http.client
import json
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.processes.spawn import allow_open_files
from tests.support import live, tiny_model

SMALL = ["--max-num-batched-tokens", "2", "--quantization", "int8"]


def fails(*arguments, **env):
    free_ports = {"SLIPSTREAM_PORT": "0", "SLIPSTREAM_GRPC_PORT": "0"}
    run = live.command("serve", *arguments, **free_ports | env)
    assert run.returncode != 0 and run.stdout == ""
    return run.stderr.splitlines()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["not a name"], "neither a folder nor a model"),
        (["nobody/nothing"], "'nobody/nothing' is not a folder, and could not be downloaded"),
        (["./nowhere"], "there is no folder ./nowhere"),
        (["m", "--quantisation", "int8"], "--quantization"),
        (["m", "--dtype", "int4"], "choose one of auto, bfloat16, float32"),
        (["m", "--kv-cache-memory-bytes", "lots"], "not a size"),
        (["m", "--api-key", "two words"], "visible ASCII"),
        ([], "MODEL"),
    ],
)
def test_a_mistake_ends_in_one_line(arguments, cause):
    (line,) = fails(*arguments, HF_HUB_OFFLINE="1")
    assert line.startswith("slipstream: error: ") and cause in line


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_is_found_before_the_model_is_looked_for(flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        lines = fails("./nowhere", flag, port)
    assert lines == [f"slipstream: error: port {port} is in use; choose another with {flag}"]


def test_an_empty_key_does_not_turn_the_key_off():
    (line,) = fails("m", SLIPSTREAM_API_KEY="")
    assert "SLIPSTREAM_API_KEY is empty" in line


def test_the_variable_that_kubernetes_sets_is_ignored():
    warning, error = fails("./nowhere", "--port", 0, SLIPSTREAM_PORT="tcp://127.0.0.1:8000")
    assert "Ignoring SLIPSTREAM_PORT" in warning and "no folder" in error


def test_a_json_log_has_the_first_warning_and_the_last_error_as_json():
    flags = ["--port", 0, "--log-format", "json"]
    lines = map(json.loads, fails("./nowhere", *flags, SLIPSTREAM_PORT="tcp://127.0.0.1:8000"))
    assert [line["severity"] for line in lines] == ["WARNING", "ERROR"]


def test_ctrl_c_during_start_up_ends_it_quietly(tiny_folder):
    ports = ["--port", "0", "--grpc-port", "0"]
    command = [sys.executable, "-m", "slipstream_server", "serve", tiny_folder, *ports]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130


def test_too_few_open_files_are_named_in_one_line(tiny_folder):
    words = [sys.executable, "-m", "slipstream_server", "serve", tiny_folder, "--port", "0"]
    limited = ["sh", "-c", 'ulimit -n 20 && exec "$@" --grpc-port 0', "sh", *words]
    run = subprocess.run(limited, capture_output=True, text=True, timeout=120)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1 and "only 20 files" in line and "ulimit -n" in line


def test_the_limit_on_open_files_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (before[1] // 2, before[1]))
        assert allow_open_files() == before[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
def test_it_serves_without_a_compiler_and_finishes_a_stream_on_sigterm(tiny_folder, tmp_path):
    env = {
        "PATH": "",
        "CXX": "",
        "XDG_CACHE_HOME": str(tmp_path),
        "SLIPSTREAM_SERVED_MODEL_NAME": "m",
    }
    with live.as_process(tiny_folder, *SMALL, "--tensor-parallel-size", 2, env=env) as server:
        assert "no C++ compiler was found" in server.log() and "reference kernels" in server.log()
        assert len(list(tmp_path.glob("slipstream/*/xla/*"))) >= 4  # The programs were kept.

        connection = http.client.HTTPConnection(server.address)
        for pause in (6, 0):  # Longer than uvicorn's own limit on an idle connection.
            connection.request("GET", "/health")
            assert connection.getresponse().read() == b'{"status":"ok"}'
            time.sleep(pause)

        stream = server.openai.completions.create(
            model="m", prompt="a", max_tokens=250, stream=True, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_a_bare_config_serves_token_ids_on_random_weights_and_leaves_libtpu_alone(tmp_path):
    config = tmp_path / "shape.json"
    config.write_text(json.dumps(tiny_model.CONFIG), encoding="utf-8-sig")
    assert "--load-format dummy" in fails(config, *SMALL)[-1]
    with live.as_process(config, *SMALL, "--load-format", "dummy") as server:
        assert "with random weights" in server.log()
        assert 0 < server.metric("model_load_seconds") <= server.metric("start_up_seconds")
        status, reply = server.post(
            "/v1/completions", prompt=[1, 2, 3], max_tokens=5, logprobs=0, ignore_eos=True
        )
        (choice,) = reply["choices"]
        assert status == 200 and len(set(map(int, choice["text"].split()))) > 1
        assert all(-20 < logprob < 0 for logprob in choice["logprobs"]["token_logprobs"])
        asked = pb.DecodeRequest(token_content={"token_ids": [1, 2]}, max_tokens=1)
        assert next(server.stub.Decode(asked)).stream_content.samples[0].token_ids
        status, reply = server.post("/v1/completions", prompt="text")
        assert status == 400 and "send a list of token ids" in reply["error"]["message"]
        (replica,) = live.children(server, "replica")
        loaded = Path(f"/proc/{replica.pid}/maps").read_text()
        assert "jaxlib" in loaded and "libtpu" not in loaded

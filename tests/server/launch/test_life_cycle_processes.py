"""A request's life on real sockets, through the real supervisor, front end and replica."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support import live, tiny_model
from tests.support.live import wait_until

COMPLETE, KEY = "/v1/completions", {"Authorization": "Bearer k"}
STALLING = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def server(tiny_folder):
    flags = ["--slots", 2, "--context", 40_000, "--api-key", "k", "--model", tiny_folder]
    template = ["--chat-template", STALLING, "--template-timeout", 3]
    with live.mock_server(1, 0.05, *flags, *template) as server:
        yield server


def send(server, path=COMPLETE, **body):
    return server.send(path, KEY, **{"prompt": [1], "max_tokens": 9000, "ignore_eos": True} | body)


@pytest.mark.parametrize("when", ["queued", "in prefill", "streaming", "unstreamed", "grpc"])
def test_a_hang_up_frees_everything_within_two_steps(server, when):
    aborted = server.metric("requests_total", finish_reason="abort")
    if when == "grpc":
        asked = pb.DecodeRequest(text_content={"text": "a"}, ignore_eos=True)
        hang_up = server.stub.Decode(asked, metadata=[("authorization", "Bearer k")]).cancel
    else:
        prompt = [1] * (30_000 if when == "in prefill" else 1)
        count = 3 if when == "queued" else 1
        hang_up = send(server, prompt=prompt, n=count, stream=when != "unstreamed").close
    wait_until(
        lambda: server.metric("requests_waiting" if when == "queued" else "requests_running")
    )
    earlier = server.metric("steps_total")
    hang_up()
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") > aborted)
    steps = server.metric("steps_total")
    wait_until(server.is_empty)  # Though nothing more is sent.
    assert server.metric("steps_total") <= steps + 2
    # For the news to reach a slow machine: two seconds of steps, and far from the request's end.
    assert steps <= earlier + (5 if when == "in prefill" else 40)


def test_a_long_prompt_costs_a_stream_no_turn_and_a_short_one_passes_it(server):
    def steps_without_a_token():
        text = server.fetch("/metrics")[1]  # One scrape, so that both are of the same step.
        steps, tokens = (
            float(text.split(f'\nslipstream_{name}_total{{replica="0"}} ')[1].split()[0])
            for name in ("steps", "generated_tokens")
        )
        return steps - tokens

    stream, generated = send(server, stream=True), server.metric("generated_tokens_total")
    wait_until(lambda: server.metric("generated_tokens_total") > generated + 2)
    before = steps_without_a_token()
    assert send(server, prompt=[2] * 9000, max_tokens=1).getresponse().status == 200
    assert steps_without_a_token() == before - 1  # The prompt's own token.
    stream.close()
    wait_until(server.is_empty)

    long = send(server, prompt=[3] * 39_000, max_tokens=1)
    wait_until(lambda: server.metric("requests_running"))
    assert send(server, max_tokens=1).getresponse().status == 200
    assert server.metric("requests_running") == 1
    long.close()
    wait_until(server.is_empty)


def test_the_size_limit_comes_first_and_a_template_never_blocks_health(server):
    def chat(size):
        messages = [{"role": "user", "content": "a" * size}]
        response = send(server, "/v1/chat/completions", messages=messages, prompt=None)
        response = response.getresponse()
        return response.status, json.load(response)["error"]["message"]

    status, message = chat(17 * 2**20)
    assert status == 413 and "--max-request-bytes" in message
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(chat, 8 * 2**20)
        (front_end,) = live.children(server, "api")
        wait_until(front_end.children)
        assert server.fetch("/health")[0] == 200 and not stalled.done()
        late = "the model's chat template took more than 3 seconds (--template-timeout)"
        assert stalled.result() == (400, late)


@pytest.fixture(
    scope="module",
    params=[1, pytest.param(2, marks=pytest.mark.slow)],
    ids=["one device", "two devices"],
)
def engine(request, tiny_folder):
    """The real one, with pages for one and a half sequences of 128 tokens."""
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 4, "--max-model-len", 128]
    flags += ["--tensor-parallel-size", request.param]
    flags += ["--kv-cache-memory-bytes", 12 * 16 * 2 * 2 * 2 * 16 * 4 // request.param]
    with live.as_process(tiny_folder, *flags, env={"JAX_LOG_COMPILES": "1"}) as server:
        yield server


def tokens_of(server, **body):
    reply = server.post(COMPLETE, **{"logprobs": 0, "ignore_eos": True} | body)[1]
    logprobs = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
    return logprobs, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16)])
def test_warm_equals_cold(engine, length, cached):
    body = {"prompt": [length] * length, "temperature": 0}
    (cold,), none = tokens_of(engine, **body)
    (warm,), found = tokens_of(engine, **body)
    assert warm == pytest.approx(cold, abs=1e-4) and (none, found) == (0, cached)


def test_preemption_keeps_the_seed_and_the_penalties(engine):
    body = {"max_tokens": 120, "seed": 3, "frequency_penalty": 1, "repetition_penalty": 1.5}
    alone = [tokens_of(engine, prompt=prompt, **body)[0][0] for prompt in ([1, 2], [3, 4])]
    assert not engine.metric("preemptions_total")
    together, _ = tokens_of(engine, prompt=[[1, 2], [3, 4]], **body)
    assert engine.metric("preemptions_total")
    assert together == [pytest.approx(each, abs=1e-4) for each in alone]


def test_nothing_compiles_after_ready(engine):
    features = [
        {"top_k": 5, "top_p": 0.5, "min_p": 0.1},
        {"echo": True, "logprobs": 20},
        {"logit_bias": {"5": 1}, "presence_penalty": 1},
        {"guided_regex": "a+", "min_tokens": 1},
    ]
    for size in range(1, 6):
        for more in features:
            assert engine.post(COMPLETE, prompt=[9] * size, n=size, max_tokens=2, **more)[0] == 200
    before, _, after = engine.log().partition("Ready in")
    assert "Compiling jit" in before and "Compiling" not in after


def test_start_up_names_the_model_the_layout_and_the_memory_and_no_default(engine, request):
    printed = engine.log().partition("Ready in")[0]
    assert all(printed.count(f" {line}: ") == 1 for line in ("Model", "Layout", "Device", "Memory"))
    devices = 2 if "two devices" in request.node.name else 1
    assert f"Layout: 1 replica x tensor parallelism {devices}" in printed
    assert "Tokenizer:" not in printed and "Defaults" not in printed


@pytest.mark.slow
def test_a_model_that_fits_only_in_int8_is_refused_with_that_advice_and_then_serves(tmp_path):
    config = tiny_model.CONFIG | {"intermediate_size": 200_000}  # 173 MB in bfloat16.
    (tmp_path / "config.json").write_text(json.dumps(config))
    small = "from slipstream_engine.platform import host\n"
    small += "host.available_memory = lambda: 180 * 10**6\n"
    (tmp_path / "sitecustomize.py").write_text(small)
    flags = [tmp_path, "--max-num-batched-tokens", 1, "--port", 0]
    dummy = ["--load-format", "dummy"]
    run = live.command("serve", *flags, *dummy, "--grpc-port", 0, PYTHONPATH=str(tmp_path))
    assert run.returncode == 1 and "--quantization int8" in run.stderr.splitlines()[-1]
    assert "Loading weights" not in run.stderr
    env = {"PYTHONPATH": str(tmp_path)}
    with live.as_process(*flags, *dummy, "--quantization", "int8", env=env) as server:
        assert server.post(COMPLETE, prompt=[1], max_tokens=1)[0] == 200


@pytest.mark.slow
def test_a_missing_or_held_tpu_is_named_and_the_cpu_does_not_stand_in(tiny_folder, tmp_path):
    flags = ["serve", tiny_folder, "--device", "tpu", "--port", 0, "--grpc-port", 0]
    run = live.command(*flags)
    assert run.returncode == 1 and "this machine has no TPU chip" in run.stderr
    shutil.copy(f"{live.ROOT}/tests/support/held_tpu.py", tmp_path / "sitecustomize.py")
    run = live.command(*flags, "--load-format", "dummy", PYTHONPATH=str(tmp_path))
    assert run.returncode == 1 and "another process holds the chips" in run.stderr

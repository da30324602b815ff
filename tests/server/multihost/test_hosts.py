"""One model on several real processes, joined by jax.distributed on loopback."""

import contextlib
import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import live, tiny_model
from tests.support.live import wait_until

SMALL = ["--dtype", "float32", "--max-num-seqs", 4, "--max-num-batched-tokens", 8]
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
# Between them they run every kind of program.
REQUESTS = [
    {"prompt": list(range(1, 40)), "temperature": 0, "logprobs": 3, "echo": True},
    {"prompt": [5, 6, 7], "temperature": 0.9, "top_p": 0.8, "top_k": 50, "seed": -1, "n": 3},
    {"prompt": [9], "temperature": 0, "frequency_penalty": 1.5, "logit_bias": {"900": 3}},
    {"prompt": [8, 8], "temperature": 1, "seed": 2**63 + 1, "guided_json": SCHEMA},
]


@pytest.fixture
def port():
    return live.free_port_pair()


def host(folder, port, rank, *flags, count=2):
    place = ["--nnodes", count, "--node-rank", rank, "--master-port", port, "--grpc-port", 0]
    words = ["-m", "slipstream_server", "serve", folder, *SMALL, *place, *flags]
    return [sys.executable, *map(str, words)]


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    """With a text of its own for every id, so that HTTP shows which tokens were chosen."""
    folder, tokenizer = tiny_model.write(tmp_path_factory.mktemp("tiny")), tiny_model.tokenizer()
    tokenizer.add_tokens([f"({token})" for token in range(tokenizer.get_vocab_size(), 1001)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def child_of(process):
    (child,) = psutil.Process(process.pid).children()
    return child


def answers(server):
    def ask(body):
        status, reply = server.post("/v1/completions", **{"max_tokens": 16, "logprobs": 0} | body)
        assert status == 200, reply
        return reply["choices"]

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return [choice for choices in pool.map(ask, REQUESTS) for choice in choices]


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        ours, theirs = ours["logprobs"], theirs["logprobs"]
        assert ours["tokens"] == theirs["tokens"] and len(ours["tokens"]) > 4
        assert ours["token_logprobs"][1:] == pytest.approx(theirs["token_logprobs"][1:], abs=1e-4)


def endless(server):
    """A stream that has begun, and a reply that waits behind it."""
    body = {"prompt": [1], "max_tokens": 250, "ignore_eos": True, "n": 64}
    stream = server.send(**body, stream=True).getresponse()
    assert stream.readline().startswith(b"data: ")
    waiting = server.send(**body)
    wait_until(lambda: server.metric("requests_waiting") > 64)
    return stream, waiting


def last_event(stream):
    return json.loads(stream.read().decode().split("\n\n")[-3].strip().removeprefix("data: "))


@pytest.fixture(scope="module")
def alone(tiny_folder):
    with live.as_process(tiny_folder, *SMALL) as server:
        return answers(server)


@pytest.mark.slow
def test_two_hosts_answer_as_one_does_and_the_loss_of_one_is_an_error(tiny_folder, port, alone):
    with (
        live.running(host(tiny_folder, port, 1, "--master-addr", "127.0.0.2")) as follower,
        live.started(host(tiny_folder, port, 0, "--master-addr", "127.0.0.2")) as server,
    ):
        assert_same(answers(server), alone)
        # The collectives would take the address of the machine's name, which may be a public one.
        listening = [x for x in child_of(follower).net_connections() if x.status == "LISTEN"]
        assert {x.laddr.ip for x in listening} == {"127.0.0.2"}
        assert all(re.match(r"\d\d:\d\d:\d\d ", line) for line in server.log().splitlines())
        with pytest.raises(ConnectionRefusedError):  # Nobody else can ask for the plans.
            socket.create_connection(("127.0.0.2", port + 1))

        stream, waiting = endless(server)
        follower.kill()
        assert "host 1 was lost" in last_event(stream)["error"]["message"]
        assert waiting.getresponse().status == 503
        assert [server.fetch(route)[0] for route in ("/livez", "/readyz")] == [200, 503]


@pytest.mark.slow
def test_two_hosts_with_a_draft_model_answer_as_one_does_without(tiny_folder, port, alone):
    draft = tiny_model.write_first_layer(tiny_folder.parent / "draft-of-hosts", tiny_folder)
    flags = ["--speculative-config", json.dumps({"model": str(draft), "quantization": "int8"})]
    with (
        live.running(host(tiny_folder, port, 1, *flags)),
        live.started(host(tiny_folder, port, 0, *flags)) as server,
    ):
        assert_same(answers(server), alone)
        assert server.metric("spec_decode_drafts_total") > 0


@pytest.mark.slow
def test_the_hosts_meet_again_after_the_loss_of_either_and_drain_together(tiny_folder, port, alone):
    with contextlib.ExitStack() as stack:
        follower = stack.enter_context(live.running(host(tiny_folder, port, 1)))
        server = stack.enter_context(live.started(host(tiny_folder, port, 0)))
        follower.kill()
        wait_until(lambda: "Waiting for host 1" in server.log().partition("was lost")[2], 60)
        with socket.create_connection(("127.0.0.1", port + 1)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        follower = stack.enter_context(live.running(host(tiny_folder, port, 1)))
        wait_until(lambda: server.fetch("/readyz")[0] == 200, 300)
        assert_same(answers(server), alone)

        live.children(server, "replica")[0].kill()
        wait_until(lambda: "serving again" in follower.log(), 300)
        wait_until(lambda: server.fetch("/readyz")[0] == 200)

        # As when Kubernetes deletes the pods together.
        body = {"prompt": [1], "max_tokens": 100, "ignore_eos": True, "n": 4, "stream": True}
        stream = server.send(**body).getresponse()
        for process in (follower, server.process):
            process.send_signal(signal.SIGTERM)
        assert last_event(stream)["choices"][0]["finish_reason"] == "length"
        assert (server.process.wait(60), follower.wait(60)) == (0, 0)
        assert "Traceback" not in server.log() + follower.log()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "devices"), [(2, 4), (4, 4)])
def test_a_host_that_falls_silent_is_lost_too(tiny_folder, port, alone, count, devices):
    flags = ["--tensor-parallel-size", devices, "--heartbeat-timeout", 10]
    first, *others = (host(tiny_folder, port, rank, *flags, count=count) for rank in range(count))
    with contextlib.ExitStack() as stack:
        followers = [stack.enter_context(live.running(words)) for words in others]
        server = stack.enter_context(live.started(first))
        assert_same(answers(server), alone)
        stream, waiting = endless(server)
        child_of(followers[0]).suspend()
        assert "host 1 was lost: it gave no sign" in last_event(stream)["error"]["message"]
        assert waiting.getresponse().status == 503
        wait_until(lambda: server.fetch("/readyz")[0] == 200, 300)
        server.process.terminate()
        assert [each.wait(60) for each in (server.process, *followers)] == [0] * count


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("flag", "differ in --quantization: host 0 has none, and host 1 has int8"),
        pytest.param("weights", "differ in the weights", marks=pytest.mark.slow),
        pytest.param("damage", "is not a whole safetensors file", marks=pytest.mark.slow),
    ],
)
def test_what_is_wrong_on_one_host_ends_both_with_the_cause(
    tiny_folder, tmp_path, port, change, cause
):
    weights = tiny_model.tensors()
    weights["model.layers.1.mlp.down_proj.weight"] *= 1.01
    other = tiny_model.write(tmp_path, weights)
    if change == "damage":
        (other / "model.safetensors").write_bytes(b"cut short")
    flags = ["--quantization", "int8"] * (change == "flag")
    with (
        live.running(host(tiny_folder, port, 0)) as first,
        live.running(host(other, port, 1, *flags)) as second,
    ):
        for process in (first, second):
            assert process.wait(300) == 1
            assert cause in process.log().splitlines()[-1]


@pytest.mark.slow
def test_only_a_host_with_the_secret_is_heard(tiny_folder, port):
    """A host that is heard ends host 0 here, by its other flag."""
    other = host(tiny_folder, port, 1, "--quantization", "int8")
    with live.running(host(tiny_folder, port, 0), {"SLIPSTREAM_API_KEY": "secret"}) as first:
        with live.running(other) as keyless:
            assert keyless.wait(300) == 1
            assert "does not share this host's secret" in keyless.log().splitlines()[-1]
        assert first.poll() is None and "Refused 127.0.0.1" in first.log()
        with live.running(other, {"SLIPSTREAM_SLICE_SECRET": "secret", "SLIPSTREAM_API_KEY": "k"}):
            assert first.wait(300) == 1 and "differ in --quantization" in first.log()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--node-rank", 2], "must be below --nnodes 2"),
        (["--nnodes", 3], "cannot be split over the 3 devices of 3 hosts"),
        (["--master-addr", "0.0.0.0"], "the same SLIPSTREAM_SLICE_SECRET"),
        ([], "cannot listen on --master-addr 127.0.0.1"),
    ],
)
def test_a_mistake_is_named_before_any_host_is_waited_for(tiny_folder, port, flags, cause):
    with socket.create_server(("127.0.0.1", port)):
        run = live.command(*host(tiny_folder, port, 0, *flags)[3:], SLIPSTREAM_PORT="0")
    assert run.returncode != 0 and cause in run.stderr.splitlines()[-1]

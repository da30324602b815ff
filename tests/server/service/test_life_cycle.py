"""Hang-ups, a full queue, a failing engine and shutdown, over real sockets."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support.live import wait_until

COMPLETE = "/v1/completions"
LONG = {"max_model_len": 4000, "page_count": 2000, "max_sequences": 1}
SHORT_RPC = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=2)


def send(server, **body):
    connection = http.client.HTTPConnection(server.address, timeout=30)
    connection.request("POST", COMPLETE, json.dumps({"prompt": [1], "max_tokens": 1000} | body))
    return connection


def hold(server):
    """Stops the engine inside a step, with the next already submitted."""
    executor = server.executor
    wait_until(lambda: executor.results_read > 0)
    executor.unblocked.clear()
    wait_until(lambda: executor.blocked)


def is_empty(server):
    gauges = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
    return not any(map(server.metric, gauges))


def rpc_error(server):
    with pytest.raises(grpc.RpcError) as raised:
        list(server.stub.Decode(SHORT_RPC))
    return raised.value.code()


@pytest.mark.parametrize("when", ["streaming", "unstreamed", "in prefill", "grpc"])
def test_a_hang_up_frees_everything_and_no_further_step_runs(start, when):
    server = start(shape=LONG, step_seconds=0.02)
    if when == "grpc":
        call = server.stub.Decode(pb.DecodeRequest(text_content={"text": "a"}))
        hang_up = call.cancel
    else:
        prompt = [1] * (3000 if when == "in prefill" else 1)
        hang_up = send(server, prompt=prompt, stream=when != "unstreamed").close
    hold(server)
    assert not is_empty(server)
    steps = len(server.executor.plans)
    hang_up()
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 1)
    server.executor.unblocked.set()
    wait_until(lambda: is_empty(server))
    assert len(server.executor.plans) == steps


def test_a_full_queue_refuses_and_a_hang_up_in_it_makes_room(start):
    server = start(shape=LONG, max_queued=1, step_seconds=0.01)
    running = send(server, stream=True)
    hold(server)
    queued = send(server, prompt=[77], stream=True)
    response = queued.getresponse()
    assert response.status == 200

    refused = send(server, stream=True).getresponse()
    assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
    assert "queue is full" in json.load(refused)["error"]["message"]
    assert rpc_error(server) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert server.metric("requests_refused_total") == 2

    response.close()
    queued.close()
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 1)
    last = send(server, max_tokens=2, stream=True).getresponse()
    running.close()
    server.executor.unblocked.set()
    assert last.status == 200 and b'"length"' in last.read()
    assert all(77 not in span.tokens for plan in server.executor.plans for span in plan.spans)


def test_a_stop_string_frees_the_sequence(start):
    server = start(shape=LONG, step_seconds=0.02)
    assert server.post(COMPLETE, prompt="a", stop="xx", max_tokens=3000)[0] == 200
    wait_until(lambda: is_empty(server))
    assert len(server.executor.plans) < 1000


@pytest.mark.parametrize("fault", ["raises", "never returns"])
def test_a_broken_step_fails_its_waiters_and_the_health_check(start, fault):
    server = start(shape=LONG, step_timeout=2)
    if fault == "raises":
        server.executor.next_token = lambda context: 1 // (len(context) < 5)
    assert server.fetch("/health")[0] == 200
    server.executor.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        stream = send(server, stream=True).getresponse()
        whole = pool.submit(server.post, COMPLETE, prompt=[2])
        if fault == "raises":
            server.executor.unblocked.set()
        cause = "by zero" if fault == "raises" else "not finished in 2 seconds"
        assert cause in json.loads(stream.read().split(b"data: ")[-2])["error"]["message"]
        status, reply = whole.result()
    assert status >= 500 and cause in reply["error"]["message"]
    status, text = server.fetch("/health")
    assert status == 503 and cause in text
    assert not server.stub.HealthCheck(pb.HealthCheckRequest()).is_live
    assert rpc_error(server) == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(("deadline", "ending"), [(60, b'"length"'), (1, b"shut down before")])
def test_shutdown_refuses_new_work_and_gives_old_work_a_deadline(start, deadline, ending):
    server = start(shape=LONG, drain_seconds=deadline)
    server.executor.unblocked.clear()
    stream = send(server, stream=True, max_tokens=5).getresponse()
    server.begin_shutdown()
    wait_until(lambda: server.fetch("/health")[0] == 503)
    assert server.post(COMPLETE, prompt="a")[0] == 503
    if deadline == 60:
        server.executor.unblocked.set()
    assert ending in stream.read()


def test_an_upload_that_outlasts_the_drain_gets_a_503(start):
    server = start(drain_seconds=1)
    with server.connect() as link:
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\n"
        link.sendall(head + b"content-length: 9\r\n\r\n")
        assert b" 100 " in link.recv(4096)
        server.begin_shutdown()
        assert b" 503 " in link.recv(4096)

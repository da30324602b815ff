"""What waits for a client is counted in bytes, and what nobody waits for is dropped."""

import gc
import json
import socket
import threading
import tracemalloc

import grpc
import pytest

from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.api.guards.http_connection import Connection
from tests.support.fake_executor import hashed_logprob
from tests.support.live import wait_until

COMPLETE = "/v1/completions"
ROOMY = {"max_model_len": 4096, "page_size": 64, "page_count": 2000, "max_sequences": 32}
ROOMY |= {"max_step_tokens": 256, "max_step_rows": 64}
SCORED = {"prompt": [*range(1, 196)], "echo": True, "logprobs": 20, "max_tokens": 1}


def never_read(server, path=COMPLETE, **body):
    link, text = socket.socket(), json.dumps(body).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.connect(("127.0.0.1", int(server.address.rpartition(":")[2])))
    head = b"POST %s HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n" % path.encode()
    link.sendall(head + b"content-length: %d\r\n\r\n%s" % (len(text), text))
    return link


def test_an_unread_stream_counts_in_the_budget_which_a_small_stream_does_not_need(start):
    server, large = start(shape=ROOMY, max_pending_bytes=10**6), SCORED | {"n": 9}
    with never_read(server, **SCORED, n=128, stream=True):
        wait_until(lambda: server.metric("requests_total") == 128)
        status, reply = server.post(COMPLETE, **large)
        assert status == 429 and "--max-pending-bytes" in reply["error"]["message"]
        assert "--max-pending-bytes" in server.events(COMPLETE, **large)[-1]["error"]["message"]
        asked = pb.DecodeRequest(
            token_content={"token_ids": SCORED["prompt"]},
            max_tokens=1,
            logprobs=20,
            score_prompt=True,
        )
        with pytest.raises(grpc.RpcError, match="--max-pending-bytes"):
            list(server.stub.Decode(asked))
        events = server.events(COMPLETE, prompt="a", max_tokens=300, logprobs=2)
        assert "".join(event["choices"][0]["text"] for event in events) == "x" * 300
    wait_until(lambda: server.post(COMPLETE, **large)[0] == 200)
    wait_until(lambda: server.service.pending._bytes == 0)


def test_what_a_response_repeats_of_its_request_is_counted(start):
    server, wide = start(shape=ROOMY), {"a": "x" * 6_000_000 + "\U0001f600"}
    body = {"input": "a", "max_output_tokens": 1, "stream": True}
    assert server.fetch("/v1/responses", body)[0] == 200  # The first one fills caches.
    tracemalloc.start()
    try:
        with never_read(server, "/v1/responses", **body, metadata=wide):
            wait_until(lambda: server.metric("requests_total") == 2)
            assert 6_000_000 < tracemalloc.get_traced_memory()[0] < server.service.pending._bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stream", [False, True])
def test_output_that_had_to_wait_is_whole(start, stream):
    server, prompts = start(shape=ROOMY, max_pending_bytes=1), [[*range(1, 40)], [*range(50, 70)]]
    body = {"prompt": prompts, "n": 3, "echo": True, "logprobs": 20, "max_tokens": 30}
    replies = server.events(COMPLETE, **body) if stream else [server.post(COMPLETE, **body)[1]]
    found = [[] for _ in range(6)]
    for choice in (x for reply in replies for x in reply["choices"]):
        found[choice["index"]] += choice["logprobs"]["token_logprobs"]
    for index, logprobs in enumerate(found):
        ids = [*prompts[index // 3], *b"x" * 30]
        assert logprobs == [None, *(hashed_logprob(ids[:at], ids[at]) for at in range(1, len(ids)))]


@pytest.mark.parametrize("path", ["/tokenize", COMPLETE])
def test_work_that_has_not_begun_is_dropped_when_its_client_hangs_up(
    server, monkeypatch, caplog, path
):
    begun, go_on, encode = [], threading.Event(), server.service.tokenizer.encode

    def slow(text, **options):
        begun.append(text)
        go_on.wait(60)
        return encode(text, **options)

    caplog.set_level("INFO")
    monkeypatch.setattr(server.service.tokenizer, "encode", slow)
    links = [server.send(path, prompt="a") for _ in range(20)]
    try:
        wait_until(lambda: server.service.pending._count == 20 and len(begun) == 4)
        for link in links:
            link.close()
        wait_until(lambda: not server.service.pending._count, 10)
        # A cancellation reaches the threads in the event loop's next turn, which this waits for.
        assert server.fetch("/health")[0] == 200
    finally:
        go_on.set()
    assert server.post(path, prompt="b")[0] == 200 and begun == [*"aaaab"]
    wait_until(lambda: caplog.text.count(f"POST {path} - in") == 20)


def test_a_connection_that_its_client_resets_is_not_kept(server):
    def connections():
        gc.collect()
        return sum(isinstance(each, Connection) for each in gc.get_objects())

    before = connections()
    for _ in range(10):
        with server.connect() as client:
            client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"  # Closing with the rest unread sends a reset.
    wait_until(lambda: connections() <= before + 1, 5)  # The sweep refers to the last that it saw.

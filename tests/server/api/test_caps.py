"""Each limit: just within it a request is served, and just past it refused by the flag's name."""

import http.client
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.config.caps import flag_of
from tests.support.live import wait_until

COMPLETE = "/v1/completions"
DECODE = "/jetstream_proto.Orchestrator/Decode"
LONG = {"max_model_len": 10**6, "page_size": 1024, "page_count": 4000, "max_sequences": 8}
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def padded(size):
    return {"pad": "x" * (size - len('{"prompt": "a", "max_tokens": 1, "pad": ""}'))}


def reply_on(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, json.load(response)


def code_of(call):
    with pytest.raises(grpc.RpcError) as raised:
        list(call)
    return raised.value.code(), raised.value.details()


@pytest.mark.parametrize(
    ("cap", "limit", "body"),
    [
        ("max_request_bytes", 500, padded),
        ("max_json_depth", 9, lambda depth: {"pad": nested(depth - 1), "note": "[[[[[" * 9}),
        ("max_json_values", 60, lambda count: {"pad": ["{a,:b"] * (count - 32 - 3 * 4)}),
        ("max_schema_depth", 4, lambda depth: {"guided_json": nested(depth)}),
        ("max_schema_depth", 4, lambda depth: {"guided_json": json.dumps(nested(depth))}),
        ("max_prompts", 3, lambda count: {"prompt": ["a"] * count}),
        ("max_completions", 3, lambda count: {"n": count}),
        ("max_request_tokens", 10, lambda count: {"prompt": [[1] * 5, [2] * (count - 5)]}),
        ("max_request_tokens", 10, lambda count: {"max_tokens": count}),
        ("max_stop_strings", 70, lambda count: {"stop": ["y"] * count}),
        ("max_logit_biases", 3, lambda count: {"logit_bias": dict.fromkeys(range(count), 1)}),
        # The grammar around a regex counts too, so one within the limit is shorter by that much.
        ("max_grammar_size", 99, lambda size: {"guided_regex": "x" * (size - 45 * (size < 100))}),
    ],
)
def test_a_limit_on_a_body(start, cap, limit, body):
    server, usual = start(**{cap: limit}), {"prompt": "a", "max_tokens": 1}
    assert server.post(COMPLETE, **usual | body(limit))[0] == 200
    status, reply = server.post(COMPLETE, **usual | body(limit + 1))
    assert status == (413 if cap == "max_request_bytes" else 400)
    assert f"the limit is {limit} ({flag_of(cap)})" in reply["error"]["message"]
    wait_until(server.is_empty)


@pytest.mark.parametrize(
    ("arguments", "calls", "flag"),
    [
        ("[" * 986 + "]" * 986, 1, "--max-json-depth"),
        (json.dumps([0] * 600), 2, "--max-json-values"),  # Each alone is within it.
    ],
    ids=["deep", "many"],
)
def test_the_json_in_a_call_s_arguments_has_a_body_s_limits(start, arguments, calls, flag):
    server, call = start(max_json_values=1000), {"name": "f", "arguments": arguments}
    turn = {"role": "assistant", "tool_calls": [{"function": call}] * calls}
    item = {"type": "function_call", "call_id": "1", **call}
    for status, reply in (
        server.post("/v1/chat/completions", messages=[turn]),
        server.post("/v1/responses", input=[item] * calls),
    ):
        assert status == 400 and flag in reply["error"]["message"]


def test_slow_grpc_messages_are_refused_once_memory_has_grown_past_the_budget(start):
    server, never = start(max_pending_bytes=200 * 2**20), threading.Event()
    keyless = server.channel.stream_stream("/grpc.health.v1.Health/Check")
    calls = [keyless(iter(never.wait, True)) for _ in range(3)]
    asked = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=1)
    time.sleep(1)
    assert not any(call.done() for call in calls)
    growth = b"x" * 400 * 2**20  # The server is in this process.
    wait_until(lambda: sum(call.done() for call in calls) == 2)
    assert list(server.stub.Decode(asked))
    for code, details in (code_of(call) for call in calls if call.done()):
        assert code == grpc.StatusCode.RESOURCE_EXHAUSTED and "--max-pending-bytes" in details
    del growth
    never.set()


def test_slow_grpc_messages_are_not_blamed_for_earlier_growth(start):
    server = start(max_pending_bytes=50 * 2**20)
    earlier = b"x" * 100 * 2**20  # The server is in this process.

    def slowly():
        time.sleep(0.9)
        yield pb.DecodeRequest(text_content={"text": "a"}, max_tokens=1).SerializeToString()

    calls = [server.channel.stream_stream(DECODE)(slowly()) for _ in range(3)]
    assert all(map(list, calls))
    del earlier


def test_grpc_has_the_same_limits(start):
    server = start(max_request_bytes=200, max_completions=2, max_stop_strings=1)
    for fields, cause in [
        ({"num_samples": 3}, "--max-completions"),
        ({"stop": ["a", "b"]}, "--max-stop-strings"),
        ({"stop": ["a" * 300]}, "larger than max"),
    ]:
        asked = pb.DecodeRequest(text_content={"text": "a"}, **fields)
        assert cause in code_of(server.stub.Decode(asked))[1]
    keyless = start().channel.unary_stream("/grpc.health.v1.Health/Watch")
    assert "no more than 4096 bytes" in code_of(keyless(b" " * 5000))[1]


def test_a_body_is_refused_by_its_length_before_it_is_sent_or_else_as_it_comes(start):
    server = start(max_request_bytes=100)
    with server.connect() as link:
        link.sendall(HEAD + b"content-length: 101\r\n\r\n")
        assert reply_on(link)[0] == 413
    with server.connect() as link:
        link.sendall(HEAD + b"transfer-encoding: chunked\r\n\r\nffff\r\n" + b" " * 101)
        assert reply_on(link)[0] == 413


def test_large_bodies_share_one_budget_which_small_ones_do_not_need(start):
    server, large = start(max_pending_bytes=300_000), {"prompt": "a"} | padded(200_000)
    with server.connect() as stalled:
        stalled.sendall(HEAD + b"content-length: 999999\r\n\r\n" + b" " * 200_000)
        wait_until(lambda: server.post(COMPLETE, **large)[0] == 429)
        assert server.post(COMPLETE, prompt="a")[0] == 200
    wait_until(lambda: server.post(COMPLETE, **large)[0] == 200)


def test_an_unread_reply_counts_in_that_budget_until_its_client_is_dropped(start):
    server, large = start(max_pending_bytes=10**7, send_timeout=3), {"prompt": "a"} | padded(10**6)
    unread = server.send("/tokenize", prompt="\x00" * 900_000, return_token_strs=True)
    wait_until(lambda: server.service.pending._bytes > 9 * 10**6)
    assert server.post(COMPLETE, **large)[0] == 429
    wait_until(lambda: server.post(COMPLETE, **large)[0] == 200)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        unread.getresponse().read()


def test_a_text_far_past_the_context_is_not_tokenized_to_its_end(start, monkeypatch):
    server, lengths = start(shape=LONG | {"max_model_len": 100_000}), []
    tokenizer, encode = server.service.tokenizer, server.service.tokenizer.encode
    monkeypatch.setattr(tokenizer, "longest_token", 100)
    monkeypatch.setattr(
        tokenizer, "encode", lambda x, **y: lengths.append(len(x)) or encode(x, **y)
    )
    reply = server.post(COMPLETE, prompt="a" * 10**6)[1]
    assert reply["error"]["code"] == "context_length_exceeded" and sum(lengths) < 200_000


def test_slow_templates_hold_up_no_completion(start):
    stalling = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    server, chat = (
        start(chat_template=stalling, template_timeout=2),
        [{"role": "user", "content": ""}],
    )
    with ThreadPoolExecutor(12) as pool:
        chats = [pool.submit(server.post, "/v1/chat/completions", messages=chat) for _ in range(12)]
        wait_until(lambda: server.service.pending._count == 12)
        assert server.post(COMPLETE, prompt="a")[0] == 200 and not any(x.done() for x in chats)
    assert {each.result()[0] for each in chats} == {400, 429}


def test_a_client_that_sends_too_slowly_is_told_so_but_an_answer_may_take_longer(start):
    server = start(receive_timeout=1)
    server.executor.unblocked.clear()
    patient = server.send(prompt="a")
    beginnings = [b"", b"POST /v1/comp", HEAD + b"content-length: 9\r\n\r\n{"]
    links = [server.connect() for _ in beginnings]
    for link, beginning in zip(links, beginnings, strict=True):
        link.sendall(beginning)
    never = threading.Event()
    silent = server.channel.stream_stream(DECODE)(iter(never.wait, True))
    assert code_of(silent)[0] == grpc.StatusCode.DEADLINE_EXCEEDED
    never.set()
    for link in links:
        status, reply = reply_on(link)
        assert status == 408 and "--receive-timeout" in reply["error"]["message"]
        assert link.recv(1) == b""
    server.executor.unblocked.set()
    assert patient.getresponse().status == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEAD + b"x: " + b"y" * 70_000, 431),
        (HEAD + b"x: " + b"y" * 70_000 + b"\r\ncontent-length: 2\r\n\r\n{}", 431),
        (b"\x16\x03\x01 nonsense", 400),
    ],
    ids=["endless", "large", "senseless"],
)
def test_a_bad_head(server, sent, status):
    with server.connect() as link:
        link.sendall(sent)
        assert reply_on(link)[0] == status


@pytest.mark.parametrize("pause", [0, 0.1])
def test_an_offer_of_http_2_is_passed_over(server, pause):
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMA\r\n"
    head, body = HEAD + offer + b"content-length: 15\r\n\r\n", b'{"prompt": "a"}'
    with server.connect() as link:
        for _ in range(2):
            for part in [head, body] if pause else [head + body]:
                link.sendall(part)
                time.sleep(pause)
            assert reply_on(link)[1]["choices"][0]["text"].startswith("x")


def test_connections_that_send_no_request_lose_their_places(start):
    server = start(max_connections=2, receive_timeout=600)
    with server.connect(), server.connect() as slow:
        slow.sendall(b"POST /v1/comp")
        wait_until(lambda: server.post(COMPLETE, prompt="a")[0] == 200)


def test_the_log_has_the_status_and_cause_of_a_refusal(start, caplog):
    caplog.set_level("INFO", "slipstream_server.requests")
    server = start(receive_timeout=0.5, max_prompts=1)
    assert server.post(COMPLETE, prompt=["secret"] * 2)[0] == 400
    with server.connect() as link:
        link.sendall(HEAD + b"x-request-id: slow\r\ncontent-length: 9\r\n\r\n{")
        assert b"x-request-id: slow" in link.recv(4096)
    wait_until(lambda: re.search(r" 408 in .*--receive-timeout", caplog.text))
    assert re.search(r" 400 in .*: limit_exceeded", caplog.text) and "secret" not in caplog.text


def test_requests_sent_ahead_do_not_pile_up_or_hide_a_hang_up(start):
    server = start()
    request = HEAD + b'content-length: 15\r\n\r\n{"prompt": "a"}'
    with server.connect() as link, link.makefile("rb") as replies:
        link.sendall(request * 100)
        assert replies.read().count(b"200 OK") == 1
    server.executor.unblocked.clear()
    with server.connect() as link:
        link.sendall(request * 2)
        wait_until(lambda: server.metric("outstanding_tokens"))
    wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 1)


def test_past_the_open_connections_work_gets_429_probes_pass_and_idle_ones_make_room(start):
    server = start(max_connections=2)
    server.executor.unblocked.clear()
    busy = [server.send(prompt="a", stream=True) for _ in range(2)]
    streams = [connection.getresponse() for connection in busy]
    refused = server.send(prompt="a").getresponse()
    assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
    assert b"--max-connections" in refused.read() and server.fetch("/livez")[0] == 200
    asked = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=1)
    calls = [server.stub.Decode(asked) for _ in range(2)]
    wait_until(lambda: len(server.service._outputs._states) == 4)
    assert code_of(server.stub.Decode(asked))[0] == grpc.StatusCode.RESOURCE_EXHAUSTED
    server.executor.unblocked.set()
    assert all(stream.read() for stream in streams) and all(map(list, calls))
    wait_until(lambda: server.post(COMPLETE, prompt="a")[0] == 200)


@pytest.mark.parametrize("over", [pytest.param("http", marks=pytest.mark.slow), "grpc"])
@pytest.mark.parametrize("cap", [{"max_unread_tokens": 200}, {"send_timeout": 1}], ids=str)
def test_a_client_that_does_not_read_loses_its_slots_and_no_other_does(start, over, cap):
    server = start(shape=LONG, step_seconds=0.002, **cap)
    flood = {"max_tokens": 10**5, "logprobs": 20}
    if over == "grpc":
        # Or the library would read megabytes ahead.
        channel = grpc.insecure_channel(server.grpc_address, [("grpc.http2.bdp_probe", 0)])
        asked = pb.DecodeRequest(text_content={"text": "a"}, num_samples=7, **flood)
        call = channel.unary_stream(DECODE)(asked.SerializeToString())
    else:
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", int(server.address.rpartition(":")[2])))
        body = json.dumps({"prompt": "a", "n": 7, "stream": True} | flood).encode()
        link.sendall(
            HEAD + b"connection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )
    wait_until(lambda: server.metric("requests_running"))
    assert server.post(COMPLETE, prompt="a", max_tokens=9)[1]["choices"][0]["text"] == "x" * 9
    wait_until(server.is_empty, 120)
    if over == "grpc":
        code, details = code_of(call)
        assert code == grpc.StatusCode.RESOURCE_EXHAUSTED and flag_of(*cap) in details
    else:
        with link, link.makefile("rb") as reply:
            try:
                ending = reply.read()[-400:]
            except ConnectionResetError:
                ending = b""
        assert (b"--max-unread-tokens" in ending) == ("max_unread_tokens" in cap)


def test_a_grammar_that_takes_too_long_is_refused(start):
    server = start(grammar_timeout=0.01)
    slow = {"properties": {f"key{n}": {"pattern": f"^a{{{n % 99}}}b$"} for n in range(4999)}}
    status, reply = server.post(COMPLETE, prompt="a", guided_json=slow)
    assert status == 400 and "compiling it took more than 0.01" in reply["error"]["message"]
    assert server.post(COMPLETE, prompt="a")[0] == 200


def test_large_requests_do_not_take_the_threads_of_small_ones(start, monkeypatch):
    server, entered, go_on = start(), [], threading.Event()
    encode = server.service.tokenizer.encode

    def slow(text, **options):
        if text == "slow":
            entered.append(go_on.is_set())
            go_on.wait(60)
        return encode(text, **options)

    monkeypatch.setattr(server.service.tokenizer, "encode", slow)
    with ThreadPoolExecutor(12) as pool:
        large = [
            pool.submit(server.post, COMPLETE, prompt="slow", **padded(10**5)) for _ in range(12)
        ]
        wait_until(lambda: len(entered) == 2)
        assert server.post(COMPLETE, prompt="a")[0] == 200 and len(entered) == 2
        go_on.set()
    assert {each.result()[0] for each in large} == {200}

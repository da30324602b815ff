"""What an operator learns of a request: a line in the log, and a count."""

import json
import re
import time

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from slipstream_protos import jetstream_pb2 as pb
from tests.support.live import wait_until

COMPLETE, DECODE = "/v1/completions", "/jetstream_proto.Orchestrator/Decode"
KEY = {"Authorization": "Bearer KEYSECRET"}


@pytest.fixture
def lines(caplog):
    """Waits for so many lines about requests, and gives them without their durations."""
    caplog.set_level("INFO", "slipstream_server.requests")

    def ours():  # uvicorn logs too, since only a real server's set-up quiets it.
        return [text for name, _, text in caplog.record_tuples if name.startswith("slipstream")]

    def wait(count):
        wait_until(lambda: len(ours()) >= count)
        return [re.sub(r" in \S+ s", "", line) for line in ours()]

    return wait


def counts(server, name):
    families = text_string_to_metric_families(server.fetch("/metrics")[1])
    samples = (x for family in families for x in family.samples if x.name == name)
    return {" ".join(y for _, y in sorted(x.labels.items())): x.value for x in samples}


def send_raw(server, data):
    with server.connect() as link:
        link.sendall(data)
        return int(link.recv(4096).split()[1])


def test_http_refusals_have_a_path_a_cause_and_a_count(start, lines):
    server, secret = start(api_key="KEYSECRET", max_prompts=1), {"prompt": "SECRET"}
    for path, headers, body in [
        ("/v1/v1/completions?SECRET", KEY, secret),
        ("/KEYSECRET/v1/completions", KEY, secret),
        (COMPLETE, KEY, secret | {"model": "SECRET"}),
        (COMPLETE, KEY, {"prompt": ["SECRET"] * 2}),
        (COMPLETE, KEY, secret | {"top_p": "SECRET"}),
        (COMPLETE, KEY, secret | {"response_format": {"my SECRET\n": 1}}),
        ("/version", KEY, secret),
        (COMPLETE, {}, secret),
        ("/SECRET", {}, secret),
    ]:
        server.send(path, headers, **body).getresponse().read()
    assert send_raw(server, b"SECRET\r\n\r\n") == 400
    expected = [
        "POST /v1/v1/completions 404: not found",
        "POST - 404: not found",
        "POST /v1/completions 404: model_not_found, model",
        "POST /v1/completions 400: limit_exceeded, prompt, --max-prompts",
        "POST /v1/completions 400: invalid_request, top_p, float_type",
        "POST /v1/completions 400: unsupported, response_format.*",
        "POST /version 405: method not allowed",
        "POST /v1/completions 401: this server needs its API key",
        "POST - 401: this server needs its API key",
        "- 400: the request is not valid HTTP/1.1",
    ]
    found = lines(len(expected))
    assert [x[: len(y)] for x, y in zip(found, expected, strict=True)] == expected
    assert "SECRET" not in str(found)
    assert counts(server, "slipstream_http_requests_total") == {
        "none POST 404": 2,
        "/v1/completions POST 404": 1,
        "/v1/completions POST 400": 3,
        "/version POST 405": 1,
        "/v1/completions POST 401": 1,
        "none POST 401": 1,
        "none other 400": 1,
    }
    assert counts(server, "http_requests_total")["/v1/completions POST 4xx"] == 5


def test_a_clients_path_is_plain_text_in_the_log_and_no_label(server, lines):
    for method, path in [
        (b"PURGE", b"/a%0Ab%1b[31m"),
        (b"MOVE", b'/"%s{x}$(y)'),
        (b"PUT", b"/" + b"z" * 5000),
        (b"GET", b"/v1/models/other"),
    ]:
        assert (
            send_raw(server, b"%s %s HTTP/1.1\r\nhost: localhost\r\n\r\n" % (method, path)) == 404
        )
    assert [line.split()[1] for line in lines(4)] == [
        "/a%0Ab%1b%5B31m",
        "/%22%s%7Bx%7D%24%28y%29",
        "/" + "z" * 199,
        "/v1/models/other",
    ]
    expected = {"none other 404": 3, "/v1/models/{name:path} GET 404": 1}
    assert counts(server, "slipstream_http_requests_total") == expected


def test_grpc_refusals_have_them_too(start, lines):
    server, key = start(api_key="KEYSECRET"), [("authorization", "Bearer KEYSECRET")]
    good = pb.DecodeRequest(text_content={"text": "SECRET"}, max_tokens=1).SerializeToString()
    bad = pb.DecodeRequest(text_content={"text": "SECRET"}, top_p=2).SerializeToString()
    assert list(server.channel.unary_stream(DECODE)(good, metadata=key))
    for count, (method, request, metadata) in enumerate(
        [(DECODE, bad, key), ("/inference.Service/Infer", good, key), ("/SECRET/a", good, [])], 1
    ):
        lines(count)
        with pytest.raises(grpc.RpcError):
            list(server.channel.unary_stream(method)(request, metadata=metadata))
    _, invalid, *unknown = lines(4)
    assert invalid.startswith(f"{DECODE} INVALID_ARGUMENT: invalid_request, top_p, less_than_equal")
    assert unknown == [
        "/inference.Service/Infer UNIMPLEMENTED: there is no such method",
        "- UNIMPLEMENTED: there is no such method",
    ]
    assert counts(server, "slipstream_grpc_requests_total") == {
        f"{DECODE} OK": 1,
        f"{DECODE} INVALID_ARGUMENT": 1,
        "none UNIMPLEMENTED": 2,
    }


TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_a_line_has_the_waits_the_replys_id_and_the_trace(start, lines, caplog):
    server, ids = start(shape={"max_sequences": 1}), []
    server.executor.unblocked.clear()
    running = server.send(prompt="a", max_tokens=5, stream=True).getresponse()
    wait_until(lambda: server.executor.blocked)
    sent_at = time.monotonic()
    queued = server.send(
        "/v1/responses", {"traceparent": TRACE}, input="b", max_tokens=1, stream=True
    )
    replies, held_from = [running, queued.getresponse()], time.monotonic()
    time.sleep(0.05)
    held = time.monotonic() - held_from
    server.executor.unblocked.set()
    for reply in replies:
        event = json.loads(re.search(rb"data: (.*)", reply.read())[1])
        ids.append(event.get("response", event)["id"])
    found, whole = lines(2), time.monotonic() - sent_at
    fields = {x.fields["reply_id"]: x.fields for x in caplog.records if hasattr(x, "fields")}
    first, second = (fields[x] for x in ids)
    assert first["first_token_seconds"] - first["queue_seconds"] >= held - 0.002
    assert held - 0.001 <= second["queue_seconds"] <= second["first_token_seconds"] <= whole + 0.001
    assert first["completion_tokens"] == 5 and "has_prediction" not in first
    assert (first["traceparent"], second["traceparent"]) == (None, TRACE)
    assert any(x.endswith(f" reply_id={ids[1]} traceparent={TRACE}") for x in found)


def test_only_a_valid_traceparent_is_logged_on_either_port(server, lines):
    request = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=1)
    list(server.stub.Decode(request, metadata=[("traceparent", TRACE)]))
    assert re.search(
        rf"queue_seconds=\S+ first_token_seconds=\S+ traceparent={TRACE}$", lines(1)[0]
    )
    for given in (f"{TRACE} SECRET", f"00-{'0' * 32}{TRACE[35:]}", TRACE.upper()):
        server.send(COMPLETE, {"traceparent": given}, prompt="a", max_tokens=1).getresponse().read()
    wait_until(lambda: sum(COMPLETE in x for x in lines(4)) == 3)
    assert "traceparent=" not in str(lines(4)[1:]) and "SECRET" not in str(lines(4))

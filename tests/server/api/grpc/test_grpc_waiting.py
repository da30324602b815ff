"""Calls that wait long for their first reply, and clients that never read."""

import gc
import shutil
import socket
import subprocess
import time

import grpc
import pytest

from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos.jetstream_pb2_grpc import OrchestratorStub
from slipstream_server.api.guards import grpc_server, grpc_writer
from tests.support.live import free_port_pair, wait_until

SHORT = pb.DecodeRequest(text_content={"text": "a"}, max_tokens=1)
# Its first reply is several times the window of `own_channel`.
SCORED = pb.DecodeRequest(token_content={"token_ids": [5] * 3000}, score_prompt=True, logprobs=20)
LONG = {"max_model_len": 4000, "page_size": 1000, "page_count": 99, "max_step_tokens": 4000}
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS, PING, GOAWAY = 0, 1, 4, 6, 7


def frame(kind, flags, stream, body=b""):
    return len(body).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + body


class RawCall:
    """One call in plain HTTP/2, whose window is shut, so that the server can send it no reply."""

    def __init__(self, server, method, request):
        host, _, port = server.grpc_address.rpartition(":")
        self.link = socket.create_connection((host, int(port)), timeout=30)
        self.reader, body = self.link.makefile("rb"), request.SerializeToString()
        fields = {":method": "POST", ":scheme": "http", ":authority": "a", "te": "trailers"}
        fields = {":path": f"/jetstream_proto.Orchestrator/{method}", **fields}
        pairs = (fields | {"content-type": "application/grpc"}).items()
        head = "".join(f"\0{chr(len(x))}{x}{chr(len(y))}{y}" for x, y in pairs).encode()
        self.link.sendall(
            PREFACE
            + frame(SETTINGS, 0, 0, b"\0\4\0\0\0\0")
            + frame(HEADERS, 4, 1, head)
            + frame(DATA, 1, 1, len(body).to_bytes(5) + body)
        )

    def frames(self):
        """Their kinds, until the connection ends. An answer to a ping of ours is "pong"."""
        while head := self.reader.read(9):
            body, kind, is_answer = self.reader.read(int.from_bytes(head[:3])), head[3], head[4] & 1
            if kind in (SETTINGS, PING) and not is_answer:
                self.link.sendall(frame(kind, 1, 0, body * (kind == PING)))
            yield "pong" if kind == PING and is_answer else kind


def test_a_waiting_call_gets_its_headers_and_pings_and_may_send_its_own(start, monkeypatch):
    monkeypatch.setattr(grpc_server, "_PING_SECONDS", 0.1)
    monkeypatch.setattr(grpc_writer, "_HEADERS_SECONDS", 0.1)
    server = start()
    server.executor.unblocked.clear()
    call = RawCall(server, "Decode", SHORT)
    frames = call.frames()
    assert HEADERS in frames
    for _ in range(10):
        call.link.sendall(frame(PING, 0, 0, bytes(8)))
        assert "pong" in frames
    assert all(PING in frames for _ in range(3))
    call.link.close()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_a_waiting_call_outlasts_the_idle_limit_of_nginx(start, monkeypatch, tmp_path):
    monkeypatch.setattr(grpc_server, "_PING_SECONDS", 0.3)
    monkeypatch.setattr(grpc_writer, "_HEADERS_SECONDS", 0.3)
    server, address = start(), f"127.0.0.1:{free_port_pair()}"
    paths = [f"{x}_temp_path t;" for x in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")]
    (tmp_path / "conf").write_text(f"""
        daemon off; master_process off; pid pid; events {{}}
        http {{ access_log off; {" ".join(paths)} server {{ listen {address} http2;
            location / {{ grpc_pass {server.grpc_address}; grpc_read_timeout 3s; }} }} }}""")
    words = ["nginx", "-p", tmp_path, "-e", "errors", "-c", "conf"]
    with subprocess.Popen(words) as nginx, grpc.insecure_channel(address) as channel:
        try:
            server.executor.unblocked.clear()
            call = OrchestratorStub(channel).Decode(SHORT, wait_for_ready=True, timeout=60)
            wait_until(lambda: server.executor.blocked)
            time.sleep(4)
            server.executor.unblocked.set()
            assert [x.stream_content.samples[0].text for x in call] == ["x"]
        finally:
            nginx.kill()


def own_channel(server):
    """Without its probe of the bandwidth, the library does not read megabytes ahead."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    return grpc.insecure_channel(server.grpc_address, options)


def ended(server):
    return server.metric("grpc_requests_total", status="RESOURCE_EXHAUSTED")


@pytest.mark.slow
def test_unread_calls_get_their_status_until_they_hold_too_much(start, caplog):
    server = start(shape=LONG, send_timeout=0.2, max_pending_bytes=16 * 2**20)
    with own_channel(server) as modest, own_channel(server) as greedy:
        late = OrchestratorStub(modest).Decode(SCORED, timeout=30)
        wait_until(lambda: ended(server))
        assert list(server.stub.Decode(SHORT))
        calls = [OrchestratorStub(greedy).Decode(SCORED, timeout=30) for _ in range(8)]
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
        with pytest.raises(grpc.RpcError, match="--send-timeout"):
            list(late)
    wait_until(server.is_empty)
    gc.collect()
    assert not caplog.text


def test_a_stranger_that_reads_no_reply_loses_its_connection(start):
    call = RawCall(start(api_key="k", send_timeout=0.2), "HealthCheck", pb.HealthCheckRequest())
    assert DATA not in list(call.frames())
    call.link.close()

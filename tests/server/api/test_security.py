"""TLS, tenants' prefixes, forged turns, the log, and what other users can reach."""

import contextlib
import datetime
import http.client
import ipaddress
import json
import os
import re
import socket
import ssl
import urllib.request
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos.jetstream_pb2_grpc import OrchestratorStub
from slipstream_server.api.tls import tls_context
from slipstream_server.config.options import ServerOptions
from tests.support import live
from tests.support.live import wait_until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"


def write_identity(folder, password=None):
    folder.mkdir(exist_ok=True)
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, False).sign(key, hashes.SHA256())
    lock = serialization.BestAvailableEncryption(password) if password else None
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "key").write_bytes(
        key.private_bytes(pem, pkcs8, lock or serialization.NoEncryption())
    )
    (folder / "cert").write_bytes(certificate.public_bytes(pem))
    return folder / "cert", folder / "key"


@pytest.mark.parametrize("saved", ["as made", "in one file from Windows"])
def test_both_ports_speak_tls_and_nothing_else(tmp_path, saved):
    cert, key = write_identity(tmp_path)
    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key]
    if saved != "as made":
        text = f"{cert.read_text()}\n{key.read_text()}"
        (tmp_path / "both").write_text(text, "utf-8-sig", newline="\r\n")
        flags = ["--ssl-certfile", tmp_path / "both"]
    asked = pb.DecodeRequest(token_content={"token_ids": [1]}, max_tokens=1)
    with live.mock_server(1, 0, *flags) as server:
        assert "HTTP on https://" in server.log()
        url, trusting = (
            f"https://{server.address}{COMPLETE}",
            ssl.create_default_context(cafile=cert),
        )
        with urllib.request.urlopen(
            url, b'{"prompt": [1], "stream": true}', context=trusting
        ) as got:
            assert got.read().endswith(b"[DONE]\n\n")
        credentials = grpc.ssl_channel_credentials(cert.read_bytes())
        with grpc.secure_channel(server.grpc_address, credentials) as channel:
            assert list(OrchestratorStub(channel).Decode(asked))
        with pytest.raises(OSError):
            server.fetch("/health")
        with pytest.raises(grpc.RpcError):
            list(server.stub.Decode(asked))


def test_under_tls_too_a_reply_that_is_not_read_is_dropped(start, tmp_path):
    cert, key = write_identity(tmp_path)
    server = start(ssl_certfile=cert, ssl_keyfile=key, send_timeout=1)
    trusting = ssl.create_default_context(cafile=cert)
    unread = http.client.HTTPSConnection(server.address, context=trusting, timeout=60)
    unread.request(
        "POST", "/tokenize", json.dumps({"prompt": "\0" * 10**6, "return_token_strs": True})
    )
    wait_until(lambda: server.service.pending._bytes > 10**7)
    wait_until(server.service.pending.none_left.is_set)
    with pytest.raises((http.client.IncompleteRead, OSError)):
        unread.getresponse().read()


def is_closed(link):
    with contextlib.suppress(BlockingIOError):
        try:
            while link.recv(4096, socket.MSG_DONTWAIT):
                pass
        except ConnectionResetError:
            pass
        return True


def connect(address):
    link = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
    link.settimeout(None)
    return link


def test_a_silent_handshake_times_out_on_both_ports(start, tmp_path):
    cert, key = write_identity(tmp_path)
    server = start(ssl_certfile=cert, ssl_keyfile=key, receive_timeout=0.3)
    for address in (server.address, server.grpc_address):
        with connect(address) as silent, connect(address) as halting:
            halting.sendall(b"\x16\x03\x01")
            wait_until(lambda: is_closed(silent) and is_closed(halting))


def test_handshakes_count_as_connections_and_the_oldest_gives_way(start, tmp_path):
    cert, key = write_identity(tmp_path)
    server = start(ssl_certfile=cert, ssl_keyfile=key, max_connections=4, receive_timeout=600)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(server.address)) for _ in range(50)]
        wait_until(lambda: all(map(is_closed, silent[:30])))
        url, trusting = f"https://{server.address}/health", ssl.create_default_context(cafile=cert)
        assert urllib.request.urlopen(url, context=trusting, timeout=30).status == 200
        assert not any(map(is_closed, silent[31:]))


@pytest.mark.slow
def test_an_idle_grpc_connection_gives_up_its_place(start):
    server = start(api_key="k", max_connections=1, receive_timeout=0.5)
    own = [("grpc.use_local_subchannel_pool", 1), ("grpc.initial_reconnect_backoff_ms", 100)]
    with grpc.insecure_channel(server.grpc_address, own) as channel:
        for stub in (OrchestratorStub(channel), server.stub):
            assert stub.HealthCheck(
                pb.HealthCheckRequest(), wait_for_ready=True, timeout=20
            ).is_live


@pytest.mark.slow
def test_a_watch_without_the_key_ends_unless_its_connection_shows_the_key(start):
    server = start(api_key="k", receive_timeout=1)
    trusted = HealthStub(server.channel).Watch(HealthCheckRequest())
    next(trusted)
    server.stub.Describe(pb.DescribeRequest(), metadata=[("authorization", "Bearer k")])
    own = grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)])
    with own, pytest.raises(grpc.RpcError, match="--receive-timeout"):
        list(HealthStub(own).Watch(HealthCheckRequest(), timeout=20))
    assert trusted.is_active()


def test_a_certificate_that_cannot_serve_is_named(tmp_path):
    cert, key = write_identity(tmp_path)
    for files, cause in [
        ((None, key), "needs --ssl-certfile"),
        ((cert, None), "readable PEM"),
        ((cert, write_identity(tmp_path / "other")[1]), "another certificate's"),
        (write_identity(tmp_path / "locked", b"secret"), "is encrypted"),
    ]:
        with pytest.raises(SetupError, match=cause):
            tls_context(ServerOptions(ssl_certfile=files[0], ssl_keyfile=files[1]))


def test_only_the_same_salt_finds_a_prefix(start):
    server = start(replicas=2)

    def cached(salt):
        reply = server.post(COMPLETE, prompt=[7] * 9, max_tokens=1, cache_salt=salt)[1]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(salt):
        prompt = {"token_content": {"token_ids": [7] * 9}, "has_bos": True}
        (reply,) = server.stub.Decode(pb.DecodeRequest(**prompt, max_tokens=1, cache_salt=salt))
        return reply.usage.cached_tokens

    assert list(map(cached, [None, "a", "b", "a", None, "b"])) == [0, 0, 0, 8, 8, 8]
    assert list(map(over_grpc, ["a", "c", "c"])) == [8, 0, 8]


def test_users_text_is_never_a_template(start):
    server, text = start(), "{{ 7 * 7 }}{% x"
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": text}])[1]["tokens"]
    assert bytes(tokens[1:]) == f"[user]{text}[assistant]".encode()


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_log_has_each_requests_id_and_neither_its_text_nor_the_key(tiny_folder, form):
    template = "{{ raise_exception(messages[0].content) }}"
    flags = ["--model", tiny_folder, "--chat-template", template, "--api-key", "KEYSECRET"]
    with live.mock_server(1, 0.01, *flags, "--log-format", form) as server:

        def send(name, path, key="KEYSECRET", **body):
            headers = {"Authorization": f"Bearer {key}", "X-Request-Id": name}
            return server.send(path, headers, **body).getresponse()

        send("one", COMPLETE + "?q=SECRET", prompt="SECRET", max_tokens=3).read()
        assert (
            b"SECRET" in send("two", CHAT, messages=[{"role": "user", "content": "SECRET"}]).read()
        )
        send("three", "/SECRET", "WRONGSECRET").read()
        send("four", COMPLETE, prompt="SECRET", max_tokens=2000, stream=True).close()
        metadata = [("authorization", "Bearer KEYSECRET"), ("x-request-id", "five")]
        asked = pb.DecodeRequest(text_content={"text": "SECRET"}, max_tokens=1)
        list(call := server.stub.Decode(asked, metadata=metadata))
        assert ("x-request-id", "five") in call.trailing_metadata()
        server.fetch("/health")
        wait_until(lambda: "five" in server.log() and "abandoned" in server.log())
        log = server.log()
    assert "SECRET" not in log and "/health" not in log
    if form == "text":
        line = r"\[one\] POST /v1/completions 200 in \S+ s: 7 tokens in, 3 out, finished"
        assert re.search(line, log) and "[two] POST /v1/chat/completions 400" in log
    else:
        lines = [line for line in map(json.loads, log.splitlines()) if "request_id" in line]
        assert sorted((x["request_id"], x["status"], x.get("outcome")) for x in lines) == [
            ("five", "OK", "finished"),
            ("four", 200, "abandoned"),
            ("one", 200, "finished"),
            ("three", 401, None),
            ("two", 400, None),
        ]


def test_a_fault_of_ours_is_logged_without_its_message(start, monkeypatch, caplog):
    server = start()
    monkeypatch.setattr(server.service.tokenizer, "encode", lambda text, **_: int(text))
    status, reply = server.post(COMPLETE, prompt="SECRET")
    assert status == 500 and "ValueError" in reply["error"]["message"]
    with pytest.raises(grpc.RpcError, match="INTERNAL"):
        list(server.stub.Decode(pb.DecodeRequest(text_content={"text": "SECRET"})))
    assert caplog.text.count("ValueError at") == 2 and "SECRET" not in caplog.text


def test_no_socket_between_our_processes_has_an_address():
    with live.mock_server(2, 0, "--api-server-count", 2) as server:
        for process in live.children(server, ""):
            links = process.net_connections("unix")
            assert links and not any(link.laddr or link.raddr for link in links)
        assert not any(x.net_connections("inet") for x in live.children(server, "replica"))


def test_the_cache_of_compiled_code_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (root := Path(tmp_path, "slipstream")).mkdir()
    root.chmod(0o777)
    assert host.cache_folder("kernels").is_relative_to(root)
    assert root.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user"):
        host.cache_folder("kernels")

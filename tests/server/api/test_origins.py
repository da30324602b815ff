"""What a web page can do through its visitor's browser, and what a stranger can without the key."""

import base64
import hashlib
import http.client
import json
import re
import socket
from html.parser import HTMLParser

import click
import pytest
from click.testing import CliRunner

from slipstream_engine.errors import SetupError
from slipstream_server.api.ports import hold_ports, reserve_ports
from slipstream_server.config.flags import option_flags
from slipstream_server.config.options import ServerOptions
from tests.support import live

KEY = {"Authorization": "Bearer secret"}
EVIL = "evil.example"


def ask(server, method="POST", path="/v1/completions", **headers):
    """The status and the text. The body's type is one that a page can send with no preflight."""
    connection = http.client.HTTPConnection(server.address, timeout=30)
    body = '{"prompt": "a", "max_tokens": 1}' if method == "POST" else None
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, {"Content-Type": "text/plain"} | headers)
    response = connection.getresponse()
    reply = response.status, response.read().decode()
    connection.close()
    return reply


def test_another_sites_origin_or_host_is_refused_on_every_route(server):
    paths = [*json.loads(server.fetch("/openapi.json")[1])["paths"], "/docs", "/nowhere"]
    preflight = {"Access_Control_Request_Method": "POST"}
    for flag, headers in [
        ("--allowed-origins", {"Origin": f"https://{EVIL}"}),
        ("--allowed-hosts", {"Host": f"{EVIL}:8000"}),
        ("--allowed-hosts", {"Host": EVIL, "Origin": f"http://{EVIL}"}),
    ]:
        for path in (re.sub(r"[{}]", "", path) for path in paths):
            for method in ("GET", "POST", "OPTIONS", "DELETE"):
                status, text = ask(server, method, path, **headers, **preflight)
                assert status == 403 and flag in json.loads(text)["error"]["message"], path
    assert server.metric("steps_total") == 0


def test_near_misses_of_this_machine_are_other_sites(server):
    origins = ["null", "", "http://localhost:3000", "http://127.0.0.1:1", "http://[::1]:3000"]
    origins += [f"{server.url}.{EVIL}", f"file://{server.address}", "chrome-extension://a"]
    assert {ask(server, Origin=origin)[0] for origin in origins} == {403}
    hosts = [f"localhost.{EVIL}", f"127.0.0.1.{EVIL}:8000", f"localhost:1@{EVIL}", f"[{EVIL}]"]
    hosts += ["evil", "notlocalhost", "localhost:x", "[::1", "\xe9"]
    assert {ask(server, Host=host)[0] for host in hosts} == {403}


def test_our_own_page_works_through_any_tunnel(server):
    for host in ("localhost:1234", "LOCALHOST.", "127.0.0.1:1234", "[::1]:1234", "10.0.0.7:8000"):
        assert ask(server, Host=host)[0] == 200
        assert ask(server, Host=host, Origin=f"http://{host.lower()}")[0] == 200
    with server.connect() as probe:  # As HAProxy checks a server.
        probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert probe.recv(12) == b"HTTP/1.1 200"


def test_the_operator_can_allow_an_origin_or_a_name(start):
    server = start(allowed_origins=("http://app.example",), allowed_hosts=("llm.example",))
    assert ask(server, Host="llm.example:80", Origin="http://app.example")[0] == 200
    assert ask(server, Host="llm.example", Origin="https://llm.example")[0] == 200
    assert ask(server, Host="app.example")[0] == ask(server, Origin=f"http://{EVIL}")[0] == 403
    assert (
        ask(start(allowed_origins=("*",), allowed_hosts=("*",)), Host=EVIL, Origin="null")[0] == 200
    )


def test_wanting_no_key_lets_no_page_in(start):
    server = start(no_api_key=True)
    assert ask(server, Host=EVIL)[0] == ask(server, Origin=f"http://{EVIL}")[0] == 403


def test_a_server_with_a_key_answers_to_any_name_until_names_are_given(start):
    server, proxied = start(api_key="secret"), {"Host": "slipstream.default", "Origin": "https://a"}
    assert [ask(server, **proxied, **key)[0] for key in (KEY, {})] == [200, 401]
    assert ask(server, "GET", "/metrics", **proxied)[0] == 200
    server = start(api_key="secret", allowed_hosts=("slipstream.default",))
    hosts = ("slipstream.default", "10.0.0.7:8000", EVIL)
    assert [ask(server, "GET", "/metrics", Host=host)[0] for host in hosts] == [200, 200, 403]


@pytest.fixture
def names(monkeypatch):
    """Two made-up names, so that no real resolver is asked."""
    resolve, known = socket.getaddrinfo, {"near.example": "127.0.0.1", "far.example": "0.0.0.0"}
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: resolve(known.get(host, host), *a, **k)
    )


def test_the_name_in_host_stays_allowed_in_the_front_ends(start, names):
    options = ServerOptions(host="near.example", port=0, grpc_port=0)
    with hold_ports(reserve_ports(options), options, shared=False) as theirs:
        server = start(host=theirs.host, allowed_hosts=theirs.allowed_hosts)
    assert [ask(server, Host=host)[0] for host in ("near.example:1", EVIL)] == [200, 403]


@pytest.mark.parametrize(
    ("given", "said"),
    [("A.example., b", "('a.example', 'b')"), ("a:80", "no port"), ("http://a", "is neither")],
)
def test_the_spellings_of_allowed_hosts(given, said):
    command = click.command()(
        option_flags(ServerOptions)(lambda **flags: print(flags["allowed_hosts"]))
    )
    assert said in CliRunner().invoke(command, ["--allowed-hosts", given]).output


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "far.example"])
def test_listening_beyond_loopback_needs_a_key(host, names):
    with pytest.raises(SetupError, match=f"--host {host} .*SLIPSTREAM_API_KEY.*--no-api-key"):
        reserve_ports(ServerOptions(host=host, port=0, grpc_port=0))


@pytest.mark.parametrize("consent", [{"api_key": "k"}, {"no_api_key": True}])
def test_a_key_or_the_flag_lets_it(consent):
    ports = reserve_ports(ServerOptions(host="0.0.0.0", port=0, grpc_port=0, **consent))
    with ports.http, ports.grpc:  # They never listen.
        assert ports.http.getsockname()[0] == "0.0.0.0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "would let anyone"),
        ({"SLIPSTREAM_NO_API_KEY": "false"}, "would let anyone"),
        ({"SLIPSTREAM_NO_API_KEY": "1", "SLIPSTREAM_API_KEY": "k"}, "remove one"),
        ({"SLIPSTREAM_NO_API_KEY": "1"}, "no folder"),
    ],
)
def test_the_images_address_is_refused_before_the_model_is_looked_for(variables, cause):
    flags = ["--port", 0, "--grpc-port", 0]
    run = live.command("serve", "./nowhere", *flags, SLIPSTREAM_HOST="0.0.0.0", **variables)
    assert run.returncode == 1 and cause in run.stderr


def test_only_a_client_with_the_key_learns_why_a_replica_failed(start):
    server = start(api_key="secret")

    def fail(context):
        raise OSError("cannot read /home/someone/model")

    server.executor.next_token = fail
    ask(server, **KEY)
    live.wait_until(lambda: server.fetch("/health")[0] == 503)
    for path in ("/health", "/readyz"):
        for headers in ({}, {"Authorization": "Bearer guess"}):
            status, text = ask(server, "GET", path, **headers)
            assert status == 503 and "no replica is serving" in text and "someone" not in text
        assert "/home/someone/model" in ask(server, "GET", path, **KEY)[1]


def test_the_docs_page_runs_only_pinned_code(server):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda _, attributes: tags.append(dict(attributes))
    connection = http.client.HTTPConnection(server.address, timeout=30)
    connection.request("GET", "/docs")
    response = connection.getresponse()
    parser.feed(page := response.read().decode())
    fetched = {url: x for x in tags if "//" in (url := x.get("src") or x.get("href") or "")}
    assert len(fetched) == page.count("://") == 2
    for url, tag in fetched.items():
        assert re.match(r"https://.*@\d+\.\d+\.\d+/", url)
        assert re.fullmatch(r"sha384-\S{64}", tag["integrity"]) and "crossorigin" in tag
    parts = map(str.split, response.headers["Content-Security-Policy"].split(";"))
    policy = {name: sources for name, *sources in parts}
    inline = hashlib.sha256(re.search(r"<script>(.*?)</script>", page, re.S)[1].encode()).digest()
    scripts = [url for url in fetched if url.endswith(".js")]
    assert policy["script-src"] == [*scripts, f"'sha256-{base64.b64encode(inline).decode()}'"]
    assert (policy["default-src"], policy["connect-src"]) == (["'none'"], ["'self'"])

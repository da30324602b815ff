"""A stream that waits is not silent, and clients and proxies pass over what it sends."""

import contextlib
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvloop

from slipstream_bench.load.generator import Target, run_load
from slipstream_bench.load.workload import Workload
from slipstream_bench.targets.servers import free_port
from slipstream_server.api import streaming
from tests.support import live
from tests.support.live import wait_until

HI = [{"role": "user", "content": "hi"}]
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {url}; proxy_read_timeout 30s; }}
    }}
}}
"""


def completion(client):
    chunks = client.completions.create(model="org/tiny", prompt="a", max_tokens=3, stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


def chat(client):
    with client.chat.completions.stream(model="org/tiny", messages=HI, max_tokens=3) as stream:
        return "".join(event.delta for event in stream if event.type == "content.delta")


def response(client):
    events = client.responses.create(input="hi", max_output_tokens=3, stream=True)
    return "".join(x.delta for x in events if x.type == "response.output_text.delta")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 3}),
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 3}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 3}),
    ],
)
def test_a_stream_that_waits_gets_comments(server, monkeypatch, path, body):
    monkeypatch.setattr(streaming, "_KEEP_ALIVE_SECONDS", 0.02)
    server.executor.unblocked.clear()
    reply = server.send(path, stream=True, **body).getresponse()
    for _ in range(2):
        assert b": keep-alive\n" in iter(reply.readline, b"")
        assert reply.readline() == b"\n"
    server.executor.unblocked.set()
    assert reply.read().count(b'"x"') == 3


def test_so_does_one_whose_tokens_have_no_text(start, monkeypatch):
    monkeypatch.setattr(streaming, "_KEEP_ALIVE_SECONDS", 0.02)
    server = start(step_seconds=0.005)
    server.script(*[256] * 20)
    assert ": keep-alive" in server.fetch("/v1/completions", {"prompt": "a", "stream": True})[1]


@contextlib.contextmanager
def nginx(folder, url):
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX_CONFIG.format(port=port, url=url))

    def listens():
        assert process.poll() is None, process.log()
        with socket.socket() as link:
            return link.connect_ex(("127.0.0.1", port)) == 0

    with live.running([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        wait_until(listens)
        yield f"http://127.0.0.1:{port}"


@pytest.mark.slow
@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_streams_outlast_the_idle_limit_of_nginx(start, tmp_path):
    server = start(shape={"max_sequences": 8})

    def stall_after_the_trial(done, total):
        if not done:
            server.executor.unblocked.clear()

    with nginx(tmp_path, server.url) as url, ThreadPoolExecutor(5) as pool:
        work = Workload(num_prompts=1, input_len=8, output_len=3)
        load = pool.submit(uvloop.run, run_load(Target(url=url), work, stall_after_the_trial))
        try:
            wait_until(lambda: server.executor.blocked)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            streams = [pool.submit(read, client) for read in (completion, chat, response)]
            wait_until(lambda: server.service.pending._count == 4)
            with pytest.raises(openai.InternalServerError, match="504"):  # The limit does apply.
                client.completions.create(model="org/tiny", prompt="a")
            time.sleep(1)
        finally:
            server.executor.unblocked.set()
        assert [stream.result() for stream in streams] == ["xxx"] * 3
        (answer,) = load.result().answers
    assert answer.first_token > 30 and len(answer.gaps) == 2

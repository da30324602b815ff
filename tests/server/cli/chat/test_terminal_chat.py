"""`slipstream chat`, against real sockets."""

import builtins
import contextlib
import http.server
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner, _NamedTextIOWrapper

from slipstream_server.cli.chat.command import chat
from tests.support import live
from tests.support.tiny_model import BOS, EOS


def run(url, *arguments, stdin="", color=False, **env):
    env = {"SLIPSTREAM_API_KEY": None} | env
    return CliRunner().invoke(chat, ["--url", url, *arguments], stdin, env, color=color)


@pytest.fixture
def typing(monkeypatch):
    """Runs the command as if at a terminal, on these lines and then Ctrl-D."""

    def typing(url, *lines, flags=()):
        left = list(lines)

        def read(prompt):
            if not left:
                raise EOFError
            return left.pop(0)

        monkeypatch.setattr(builtins, "input", read)
        monkeypatch.setattr(_NamedTextIOWrapper, "isatty", lambda _: True, raising=False)
        return run(url, *flags)

    return typing


def event(finish=None, **delta):
    return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n"


@pytest.fixture
def canned():
    """A server that gives these replies in turn, and keeps what it was sent."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(server.listing)

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply(server.replies.pop(0))

        def reply(self, text):
            server.keys.append(self.headers["Authorization"])
            self.wfile.write(f"HTTP/1.0 {server.head}\r\n\r\n{text}".encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies = f"127.0.0.1:{server.server_port}", []
        server.head, server.keys = "200 OK", []
        server.listing = '{"data": [{"id": "m"}]}'
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_message_and_piped_input_get_one_answer(server):
    server.script(*"Ça va".encode(), EOS)
    result = run(f"{server.url}/v1/", "Read", "--system", "Be", stdin="this\n")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "Ça va\n", "")
    assert server.prompts == [[BOS, *b"[system]Be[user]Read\n\nthis[assistant]"]]


def test_an_answer_that_hit_its_limit_says_so(server):
    result = run(server.url, "--max-tokens", "3", stdin="Hi", http_proxy="http://127.0.0.1:1")
    assert result.stdout == "xxx\n" and "token limit" in result.stderr


def test_keep_alives_are_passed_over(canned):
    parts = ["", event(content="Y"), "", event("stop", content="es"), ""]
    canned.replies = [": keep-alive\n\n".join(parts)]
    result = run(canned.url, "Well?")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "Yes\n", "")


def test_thinking_is_dimmed_and_kept_out_of_the_answer(canned):
    canned.replies = [event(reasoning_content="Hm") + event("stop", content="Yes")]
    result = run(canned.url, "Well?", "--temperature", "0", color=True)
    assert result.stdout == "Yes\n" and result.stderr.startswith("\x1b[2mHm\x1b[0m")
    asked = [{"role": "user", "content": "Well?"}]
    assert canned.bodies == [{"model": "m", "messages": asked, "temperature": 0, "stream": True}]


@pytest.mark.parametrize(
    "ending", ["", 'data: {"choi', 'data: {"error": {"message": "the replica died"}}\n\n']
)
def test_history_outlives_a_broken_stream_and_ends_at_clear(canned, typing, ending):
    whole = event(reasoning_content="Hm") + event("stop", content="A")
    canned.replies = [whole, event(content="B") + ending, whole, whole]
    lines = "one", "two", "", "/claer", "three", "/clear", "four"
    result = typing(canned.url, *lines, flags=["--system", "S"])
    assert result.exit_code == 0
    assert "cut short" in result.stderr and "/claer is not a command" in result.stderr
    sent = [" ".join(each["content"] for each in body["messages"]) for body in canned.bodies]
    assert sent == ["S one", "S one A two", "S one A three", "S four"]


def test_a_full_context_says_how_to_go_on(server, typing):
    server.script(*b"ok", EOS)
    result = typing(server.url, "long " * 20, "short")
    assert "maximum context length" in result.stderr and "/clear it" in result.stderr
    assert server.prompts == [[BOS, *b"[user]short[assistant]"]]


def test_the_key_comes_from_a_flag_or_a_variable(start):
    url = start(api_key="secret").url
    assert "needs an API key; set --api-key" in run(url, "Hi").stderr
    assert "key is wrong" in run(url, "Hi", "--api-key", "guess").stderr
    assert "visible ASCII" in run(url, "Hi", "--api-key", "a\nb").stderr
    assert run(url, "Hi", SLIPSTREAM_API_KEY="secret\n").stdout.startswith("xxx")


def test_mistakes_are_named(canned):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run(f"127.0.0.1:{unused.getsockname()[1]}", "Hi")
    assert result.exit_code == 1 and "no server answers" in result.stderr
    for url in ("ftp://127.0.0.1", "127.0.0.1:port", "http://"):
        assert "is not an address" in run(url, "Hi").stderr
    assert "message is empty" in run(canned.url, stdin="\n").stderr
    canned.listing = "<html>"
    assert "does not speak OpenAI's protocol" in run(canned.url, "Hi").stderr


def test_ctrl_c_stops_the_answer_and_ctrl_d_the_program(start):
    server = start(shape={"max_model_len": 4096, "page_count": 1024}, step_seconds=0.01)
    keyboard, terminal = pty.openpty()
    words = [sys.executable, "-m", "slipstream_server", "chat", "--url", server.url]

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(keyboard, 1)

    with contextlib.ExitStack() as stack:
        process = subprocess.Popen(words, stdin=terminal, stdout=terminal, stderr=terminal)
        os.close(terminal)
        stack.callback(os.close, keyboard)
        stack.callback(process.kill)
        read_until(b"> ")
        os.write(keyboard, b"Hi\n")
        read_until(b"xx")
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        live.wait_until(lambda: server.metric("requests_total", finish_reason="abort") == 1)
        server.script(*b"ok", EOS)
        os.write(keyboard, b"Stop\n")
        read_until(b"> ")
        assert any(bytes(x[1:]).endswith(b"xx[user]Stop[assistant]") for x in server.prompts)
        os.write(keyboard, b"\x04")
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("Hi", "utf-16", "byte 0xff"),
        ("你好", "utf-16", "byte 0xff"),
        ("Hi", "utf-16-le", "byte 0x00"),
        ("привет", "utf-16-le", "byte 0x04"),
        ("Hi", "utf-32-be", "byte 0x00"),
        ("Hi\nÇa va", "latin-1", "line 2 has the byte 0xc7"),
    ],
)
def test_piped_input_that_is_not_utf_8_is_an_error(canned, text, encoding, cause):
    canned.replies = [event("stop", content="A")]
    result = run(canned.url, stdin=text.encode(encoding))
    assert result.exit_code == 1 and "not UTF-8" in result.stderr and cause in result.stderr
    assert canned.bodies == []


def test_utf_8_from_notepad_is_sent_as_written(canned):
    canned.replies = [event("stop", content="A")]
    assert run(canned.url, stdin="Ça\r\nva\r\n".encode("utf-8-sig")).exit_code == 0
    assert canned.bodies[0]["messages"][0]["content"] == "Ça\r\nva"


def test_an_argument_or_a_typed_line_that_is_not_utf_8_is_not_sent(canned, typing):
    canned.replies, latin = [event("stop", content="A")] * 3, os.fsdecode(b"\xc7a va")
    for arguments, name in [([latin], "MESSAGE"), (["Hi", "--system", latin], "--system")]:
        result = run(canned.url, *arguments)
        assert result.exit_code == 2 and f"{name} is not UTF-8" in result.stderr
    assert "It was not sent" in typing(canned.url, latin).stderr
    assert canned.bodies == []


def test_a_server_cannot_drive_the_terminal(canned, typing):
    hostile = "\x1b]52;c;eA==\x07\x1b[2J\x9b1m\x08"
    canned.listing = json.dumps({"data": [{"id": hostile}]})
    whole = (
        event(reasoning_content=hostile) + event(content="\x1b") + event("stop", content=hostile)
    )
    canned.replies = [whole, f"data: {json.dumps({'error': {'message': hostile}})}\n\n"]
    result = typing(canned.url, "one", "two")
    assert result.output.count(r"\x1b]52;c;eA==\x07\x1b[2J\x9b1m\x08") == 4
    assert not {*"\x1b\x07\x9b\x08"} & {*result.output}
    assert canned.bodies[1]["messages"][1]["content"] == f"\x1b{hostile}"


def test_a_carriage_return_reaches_a_file_and_no_terminal(canned, typing):
    canned.replies = [event("stop", content="a\r\n\tb")] * 2
    assert run(canned.url, "Hi").stdout_bytes == b"a\r\n\tb\n"
    assert typing(canned.url, "Hi").stdout_bytes == b"a\n\tb\n\n"


def test_the_key_goes_only_where_it_was_meant(canned):
    """The canned server plays the proxy, so the made-up name is never looked up."""
    far = "http://far.example"
    env = {"http_proxy": f"http://{canned.url}", "no_proxy": "", "SLIPSTREAM_API_KEY": "secret"}
    canned.replies = [event("stop", content="A")] * 3
    assert run(far, "Hi", **env).stdout == "A\n"
    for arguments, more in [(["--api-key", "secret"], {}), ([], {"SLIPSTREAM_URL": f"{far}/v1"})]:
        assert "could read the API key" in run(far, "Hi", *arguments, **env, **more).stderr
    assert canned.keys == [None, None]


def test_a_redirect_is_named_and_not_followed(canned):
    canned.head = "307 Temporary Redirect\r\nLocation: /elsewhere"
    assert "redirects to /elsewhere" in run(canned.url, "Hi", "--api-key", "secret").stderr
    assert len(canned.keys) == 1

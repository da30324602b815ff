"""The real processes, with a stderr that is stuck, broken, slow or a terminal."""

import contextlib
import os
import re
import subprocess
import sys
import time

import pytest

from tests.support import live
from tests.support.live import wait_until

COMPLETE = "/v1/completions"
slow = pytest.mark.slow


@contextlib.contextmanager
def serving(stderr, *flags):
    """A `stderr` of None is closed."""
    port = live.free_port_pair()
    words = ["-m", "slipstream_bench.targets.mock_executor", 1, 0, *flags]
    words = [sys.executable, *words, "--port", port, "--grpc-port", port + 1]
    closing = ["sh", "-c", 'exec "$@" 2>&-', "sh"] * (stderr is None)
    with subprocess.Popen([*closing, *map(str, words)], stderr=stderr) as process:
        server = live.Client(f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}")
        server.process = process

        def is_ready():
            assert process.poll() is None
            with contextlib.suppress(OSError):
                return server.fetch("/health")[0] == 200

        try:
            wait_until(is_ready, 120)
            yield server
        finally:
            process.kill()


def log_natively(process, lines):
    """As a library in that process would, past Python's logging."""
    descriptor = os.open(f"/proc/{process.pid}/fd/2", os.O_WRONLY | os.O_NONBLOCK)

    def write():
        with contextlib.suppress(BlockingIOError):
            return os.write(descriptor, b"x" * 999 + b"\n")

    for _ in range(lines):
        wait_until(write, 10)
    os.close(descriptor)


def test_a_pipe_that_nobody_reads_stops_neither_requests_nor_a_shutdown():
    with serving(subprocess.PIPE) as server:
        log_natively(*live.children(server, "replica"), 2000)
        wait_until(lambda: server.metric("log_lines_dropped_total") > 700)
        for _ in range(50):
            assert server.post(COMPLETE, prompt=[1], max_tokens=1)[0] == 200
        server.process.terminate()
        assert server.process.wait(30) == 0


@slow
def test_each_line_is_written_or_counted_and_the_log_says_so_once_it_is_read():
    with serving(subprocess.PIPE, "--api-server-count", 2) as server:
        # Start-up's last lines follow the first healthy reply, and would be among the dropped.
        assert any(b"Ready in" in line for line in server.process.stderr)
        log_natively(*live.children(server, "replica"), 2000)
        lines = []
        while not lines or b"Dropped" not in lines[-1]:
            lines.append(server.process.stderr.readline())
        dropped = int(re.search(rb"Dropped (\d+) log lines", lines[-1])[1])
        assert lines.count(b"x" * 999 + b"\n") + dropped == 2000
        wait_until(lambda: server.metric("log_lines_dropped_total") == dropped)


@slow
@pytest.mark.parametrize("kind", ["closed", "without a reader", "on a full disk"])
def test_a_stderr_that_takes_nothing(kind):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe, open("/dev/full", "w") as full:
        stderr = {"closed": None, "without a reader": pipe, "on a full disk": full}[kind]
        with serving(stderr) as server:
            for _ in range(20):
                assert server.post(COMPLETE, prompt=[1], max_tokens=1)[0] == 200
            wait_until(lambda: server.metric("log_lines_dropped_total") >= 20)
            server.process.terminate()
            assert server.process.wait(30) == 0


RELAYED = """
import ctypes, subprocess, sys
from slipstream_server.telemetry.stderr_relay import relay_stderr
relay_stderr()
for number in range(3000):
    print(f"line {number:94}", file=sys.stderr)
child = "import os, sys; print('terminal', os.isatty(2), file=sys.stderr); os.abort()"
subprocess.run([sys.executable, "-I", "-X", "faulthandler", "-c", child])
raise ValueError("the last words")
"""


@pytest.mark.parametrize("kind", ["pipe", "non-blocking pipe", "terminal"])
def test_a_slow_reader_gets_every_line_and_each_crash_report(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")  # From 3.13, Python colours a terminal's tracebacks.
    reader, writer = os.openpty() if kind == "terminal" else os.pipe()
    os.set_blocking(writer, kind != "non-blocking pipe")
    with subprocess.Popen([sys.executable, "-c", RELAYED], stderr=writer, cwd=tmp_path):
        os.close(writer)
        log = b""
        with contextlib.suppress(OSError):  # A terminal ends with an error.
            while chunk := os.read(reader, 4096):
                log += chunk
                time.sleep(0.002)
    os.close(reader)
    lines = log.decode().splitlines()
    assert lines[:3000] == [f"line {number:94}" for number in range(3000)]
    assert lines[3000:3002] == [f"terminal {kind == 'terminal'}", "Fatal Python error: Aborted"]
    assert lines[-1] == "ValueError: the last words"


@slow
def test_a_start_that_fails_ends_although_stderr_is_full():
    reader, writer = os.pipe()
    os.write(writer, bytes(2**16))
    words = [sys.executable, "-m", "slipstream_server", "serve", "./nowhere", "--port", "0"]
    with open(reader), open(writer) as full:
        assert subprocess.run([*words, "--grpc-port", "0"], stderr=full, timeout=30).returncode == 1

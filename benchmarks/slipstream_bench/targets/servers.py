"""Servers on loopback, for as long as a measurement needs them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from slipstream_bench.common.variables import MODEL_CREDENTIALS, inherited
from slipstream_bench.load.generator import Target
from slipstream_engine.errors import SetupError

_START_SECONDS = 3600  # A TPU compiles for minutes.
_STOP_SECONDS = 15
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Launch(NamedTuple):
    """How to start a server. It gets --port too."""

    words: Sequence[str]
    environment: Mapping[str, str] = {}
    facts: Mapping[str, Any] = {}
    credentials: Sequence[str] = ()  # The secret variables that it needs.
    chips: int | None = None  # For a server that does not report them.

    def with_grpc(self) -> tuple["Launch", str]:
        """For one of ours: the same with a known gRPC port, and that address."""
        port = free_port()
        return self._replace(words=[*self.words, f"--grpc-port={port}"]), f"127.0.0.1:{port}"


def slipstream(model: str, arguments: Sequence[str], environment: Mapping[str, str] = {}) -> Launch:
    serve = [sys.executable, "-P", "-m", "slipstream_server", "serve", model]
    words = [*serve, *arguments, "--grpc-port=0", "--shutdown-timeout=0"]
    return Launch(words, environment, credentials=MODEL_CREDENTIALS)


def waiting(replicas: int, step_ms: float, slots: int, *flags: str) -> Launch:
    module = [sys.executable, "-P", "-m", "slipstream_bench.targets.mock_executor"]
    words = [*module, str(replicas), str(step_ms / 1000), "--slots", str(slots), *flags]
    return Launch(words, credentials=MODEL_CREDENTIALS)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def started(
    launch: Launch,
    label: str,
    timeout: float = Target.timeout,
    log_file: Path | None = None,
    *,
    detached: bool = True,  # Or Ctrl-C would fail the requests that it interrupts.
) -> Iterator[Target]:
    port = free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    with (
        log_file.open("ab") if log_file else tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*launch.words, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=inherited(launch.credentials) | dict(launch.environment),
            start_new_session=detached,
        ) as process,
    ):
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SetupError(f"{label} did not start: {_last_lines(log.name)}")
                time.sleep(0.05)
            yield Target(
                url=url,
                label=label,
                timeout=timeout,
                pid=process.pid,
                chips=launch.chips,
                facts=dict(launch.facts),
            )
        except OSError as error:  # Such as a refused connection.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
                raise SetupError(f"{label} has ended: {_last_lines(log.name)}") from error
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
            with contextlib.suppress(ProcessLookupError):  # Only a detached one leads a group.
                os.killpg(process.pid, signal.SIGKILL)


def fetch(url: str, body: Mapping[str, Any] | None = None) -> bytes:
    """With a body, it is a POST of that as JSON."""
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(
        url, data, {"Content-Type": "application/json"} if body else {}
    )
    with _DIRECT.open(request, timeout=60) as reply:
        return bytes(reply.read())


def _last_lines(log: str) -> str:
    return " ".join(Path(log).read_text(errors="replace").splitlines()[-3:])


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError):
        fetch(f"{url}/health")
        return True
    return False

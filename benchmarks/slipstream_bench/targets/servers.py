"""Starts servers on loopback for a measurement, and stops them afterwards."""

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
    """How to start a server. `started` adds --port."""

    command: Sequence[str]
    environment: Mapping[str, str] = {}
    facts: Mapping[str, Any] = {}
    credentials: Sequence[str] = ()  # The secret variables that it needs.
    chips: int | None = None  # For a server that does not report them.
    adapters: tuple[str, ...] = ()  # As in `Target`.

    def with_grpc(self) -> tuple["Launch", str]:
        """Gives a Slipstream server a free gRPC port. Returns the new launch, and that address."""
        port = free_port()
        return self._replace(command=[*self.command, f"--grpc-port={port}"]), f"127.0.0.1:{port}"


def slipstream(model: str, arguments: Sequence[str], environment: Mapping[str, str] = {}) -> Launch:
    serve = [sys.executable, "-P", "-m", "slipstream_server", "serve", model]
    command = [*serve, *arguments, "--grpc-port=0", "--shutdown-timeout=0"]
    return Launch(command, environment, credentials=MODEL_CREDENTIALS)


def mock_executor(replicas: int, step_ms: float, slots: int, *flags: str) -> Launch:
    module = [sys.executable, "-P", "-m", "slipstream_bench.targets.mock_executor"]
    command = [*module, str(replicas), str(step_ms / 1000), "--slots", str(slots), *flags]
    return Launch(command, credentials=MODEL_CREDENTIALS)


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
    detached: bool = True,  # Otherwise Ctrl-C would reach the server, and fail its requests.
) -> Iterator[Target]:
    port = free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    with (
        log_file.open("ab") if log_file else tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*launch.command, "--port", str(port)],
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
                adapters=launch.adapters,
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
            with contextlib.suppress(ProcessLookupError):  # Only a detached server leads a group.
                os.killpg(process.pid, signal.SIGKILL)


def fetch(url: str, body: Mapping[str, Any] | None = None) -> bytes:
    """Sends a GET, or a POST of the body as JSON."""
    data = json.dumps(body).encode() if body else None
    headers = {"Content-Type": "application/json"} if body else {}
    with _DIRECT.open(urllib.request.Request(url, data, headers), timeout=60) as reply:
        return bytes(reply.read())


def fetch_facts(url: str) -> Any:
    """Returns the device and settings that a Slipstream server reports."""
    return json.loads(fetch(f"{url}/v1/models"))["data"][0]["slipstream"]


def _last_lines(log: str) -> str:
    return " ".join(Path(log).read_text(errors="replace").splitlines()[-3:])


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError):
        fetch(f"{url}/health")
        return True
    return False

"""A server of our own, for as long as a measurement needs it."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slipstream_engine.errors import SetupError


class Server(NamedTuple):
    url: str
    pid: int
    seconds_to_ready: float


@contextlib.contextmanager
def started(module: str, *arguments: str, timeout: float) -> Iterator[Server]:
    """Runs `python -m module`, until it has logged its address."""
    command, start = [sys.executable, "-m", module, *arguments], time.monotonic()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log) as process,
    ):
        try:
            while not (ready := re.search(r"HTTP on (\S+),", Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > start + timeout:
                    raise SetupError(f"the server did not start: {Path(log.name).read_text()}")
                time.sleep(0.05)
            yield Server(ready[1], process.pid, time.monotonic() - start)
        finally:
            process.terminate()

"""The processes of a server that a probe has started."""

import contextlib

import psutil

from slipstream_bench.load.generator import Target
from slipstream_bench.load.watch import family


def running(server: Target, module: str) -> list[psutil.Process]:
    """The oldest comes first."""
    found = []
    for process in family(server.pid):
        with contextlib.suppress(psutil.Error):
            found += [process] * (module in process.cmdline())
    return sorted(found, key=lambda process: (process.create_time(), process.pid))

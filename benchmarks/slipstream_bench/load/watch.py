"""Finds a local server's processes, and measures their memory and CPU time, and the generator's."""

import asyncio
import contextlib
import time
from urllib.parse import urlsplit

import numpy as np
import psutil

from slipstream_server.launch import front_ends

# `compare` also starts older commits, whose front ends ran under the second name.
_FRONT_END_MODULES = (front_ends.MODULE, "slipstream_server.front_ends.process")
_TICK_SECONDS = 0.02
_TICKS_PER_SAMPLE = 25


def local_server(url: str) -> int | None:
    """Returns the id of the process that listens at a loopback address, if it is visible."""
    with contextlib.suppress(ValueError, psutil.Error):
        address = urlsplit(url if "://" in url else f"//{url}")
        if address.hostname in ("localhost", "127.0.0.1", "::1"):
            for each in psutil.net_connections("tcp"):
                listens = each.status == psutil.CONN_LISTEN and each.laddr
                if listens and each.laddr and each.laddr.port == address.port and each.pid:
                    # The memory of a tunnel or a proxy would be mistaken for the server's.
                    listener = psutil.Process(each.pid)
                    if listener.name() in ("ssh", "kubectl", "docker-proxy", "nginx"):
                        return None
                    return listener.ppid() if _runs(listener, *_FRONT_END_MODULES) else each.pid
    return None


def _runs(process: psutil.Process, *modules: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(word in modules for word in process.cmdline())
    return False


def running(pid: int | None, *modules: str) -> list[psutil.Process]:
    """Returns the processes of a server that run one of the modules, oldest first."""
    found = (process for process in process_tree(pid) if _runs(process, *modules))
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def process_tree(pid: int | None) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if pid is not None:
            parent = psutil.Process(pid)
            return [parent, *parent.children(recursive=True)]
    return []


def cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


class ResourceMonitor:
    def __init__(self, server_pid: int | None) -> None:
        self.peak_memory_bytes: int | None = None
        self._processes = process_tree(server_pid)
        self._lags = [0.0]
        self._start, self._own_cpu = time.perf_counter(), time.thread_time()
        self._front_ends = running(server_pid, *_FRONT_END_MODULES) or self._processes[:1]
        self._server_cpu = cpu_seconds(self._front_ends)

    async def run(self) -> None:
        while True:
            self.sample_memory()
            for _ in range(_TICKS_PER_SAMPLE):
                due = time.perf_counter() + _TICK_SECONDS
                await asyncio.sleep(_TICK_SECONDS)
                self._lags.append(max(0, time.perf_counter() - due))

    def sample_memory(self) -> None:
        with contextlib.suppress(psutil.Error):
            if resident := sum(process.memory_info().rss for process in self._processes):
                self.peak_memory_bytes = max(self.peak_memory_bytes or 0, resident)

    @property
    def generator_cpu_share(self) -> float:
        return (time.thread_time() - self._own_cpu) / (time.perf_counter() - self._start)

    @property
    def generator_lag(self) -> float:
        """The mean delay of the generator's timers, which is also how late it notices a token."""
        return float(np.mean(self._lags))

    @property
    def front_end_cpu_seconds(self) -> float | None:
        return cpu_seconds(self._front_ends) - self._server_cpu if self._processes else None

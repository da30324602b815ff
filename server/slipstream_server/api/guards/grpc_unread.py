"""Bounds what grpcio keeps of calls that were ended because their clients did not read.

Such a call's last reply and its status wait inside grpcio, which has no way to cancel a call. Only
the end of the connection frees them. That ends its other calls too, so it is the last resort.
"""

import asyncio
import contextlib
import ipaddress
import socket
import urllib.parse
from collections import Counter
from collections.abc import Iterator

import psutil

_CALL_BYTES = 64 * 2**10  # A call costs about this much besides its reply.


class UnreadCalls:
    def __init__(self, port: int, max_bytes: int) -> None:
        self._port, self._max_bytes = port, max_bytes
        self._bytes = Counter[str]()  # By the connection's address.

    @contextlib.contextmanager
    def holding(self, peer: str, size: int) -> Iterator[None]:
        """Past the limit, this closes the connection that holds the most."""
        self._bytes[peer] += (size := 2 * size + _CALL_BYTES)  # Native code has a copy.
        if self._bytes.total() > self._max_bytes:
            self.disconnect(self._bytes.most_common(1)[0][0])
        try:
            yield
        finally:
            self._bytes[peer] -= size
            if self._bytes[peer] <= 0:
                del self._bytes[peer]

    def disconnect(self, peer: str) -> None:
        del self._bytes[peer]
        asyncio.get_running_loop().run_in_executor(None, _shut_down, self._port, peer)


def _shut_down(own_port: int, peer: str) -> None:
    """`peer` is as grpcio gives it, such as ipv6:%5B::1%5D:50000."""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    wanted = own_port, _plain(host.strip("[]")), int(port)
    for found in psutil.Process().net_connections("tcp"):
        if found.raddr and found.raddr.port == int(port):
            # The copy is checked, since grpcio may meanwhile have given the number to another.
            with (
                contextlib.suppress(OSError),
                socket.fromfd(found.fd, found.family, found.type) as link,
            ):
                far = link.getpeername()
                if (link.getsockname()[1], _plain(far[0]), far[1]) == wanted:
                    link.shutdown(socket.SHUT_RDWR)


def _plain(host: str) -> str:
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)

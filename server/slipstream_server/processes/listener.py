"""How a front end connects to a replica, whichever process that is by now.

A listener is a pair of sockets that the supervisor keeps open. A front end connects by sending one
end of a new connection through it, and that end waits there until a replica's process accepts it.
A listener has no name and no path, so only a process that inherited it can connect.
"""

import contextlib
import socket
from collections.abc import Iterator


class Listener:
    def __init__(self) -> None:
        self.client_end, self.server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def close(self) -> None:
        self.client_end.close()
        self.server_end.close()


def connect(client_end: socket.socket) -> socket.socket:
    near, far = socket.socketpair()
    with far:
        socket.send_fds(client_end, [b"."], [far.fileno()])
    return near


def accept(server_end: socket.socket) -> Iterator[socket.socket]:
    """Blocks for each connection, until the listener is closed."""
    with contextlib.suppress(OSError):
        while (received := socket.recv_fds(server_end, 1, 1))[0]:
            for descriptor in received[1]:
                connection = socket.socket(fileno=descriptor)
                connection.set_inheritable(False)
                yield connection

"""How a front end reaches a replica, whichever process that is by now.

A door is a pair of sockets that the supervisor keeps open. A front end knocks by sending one end
of a new connection through it, which waits there until a replica's process takes it. A door has no
name and no path, so only a process that inherited it can knock.
"""

import contextlib
import socket
from collections.abc import Iterator
from typing import NamedTuple


class Door(NamedTuple):
    outside: socket.socket
    inside: socket.socket


@contextlib.contextmanager
def new_door() -> Iterator[Door]:
    outside, inside = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with outside, inside:
        yield Door(outside, inside)


def knock(outside: socket.socket) -> socket.socket:
    near, far = socket.socketpair()
    with far:
        socket.send_fds(outside, [b"."], [far.fileno()])
    return near


def visitors(inside: socket.socket) -> Iterator[socket.socket]:
    """Blocks for each, until the door is closed."""
    with contextlib.suppress(OSError):
        while (knocked := socket.recv_fds(inside, 1, 1))[0]:
            for descriptor in knocked[1]:
                link = socket.socket(fileno=descriptor)
                link.set_inheritable(False)
                yield link

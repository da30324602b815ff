"""Reserves the HTTP and gRPC ports before the model loads."""

import contextlib
import dataclasses
import errno
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from slipstream_engine.errors import SetupError
from slipstream_server.api.auth import check_exposure
from slipstream_server.api.origins import allowed_names
from slipstream_server.config.options import ServerOptions


@dataclass(frozen=True)
class Ports:
    """Sockets that are bound but not listening. A busy port is found before the model loads,
    and a client is refused, not left hanging, until the server is ready."""

    http: socket.socket
    grpc: socket.socket
    shared: bool = False  # With the server's other front ends.


def reserve_ports(options: ServerOptions, *, shared: bool = False) -> Ports:
    if options.port == options.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {options.port}")
    return Ports(
        _bind(options, options.port, "--port", shared),
        _bind(options, options.grpc_port, "--grpc-port", shared),
        shared,
    )


@contextlib.contextmanager
def hold_ports(ports: Ports, options: ServerOptions, *, shared: bool) -> Iterator[ServerOptions]:
    """Within the block, front ends can reserve the ports with the options that this gives.

    Another server cannot join shared ports, since it first binds them without SO_REUSEPORT.
    """
    (host, http, *_), (_, grpc, *_) = ports.http.getsockname(), ports.grpc.getsockname()
    # The address takes the place of a name in --host, which clients may still use.
    names = allowed_names(options)
    options = dataclasses.replace(
        options, host=host, port=http, grpc_port=grpc, allowed_hosts=names
    )
    with contextlib.ExitStack() as stack:
        for bound, port, flag in ((ports.http, http, "--port"), (ports.grpc, grpc, "--grpc-port")):
            stack.enter_context(bound)
            if shared:
                with bound:
                    listen(bound, flag)  # Fails if another server has taken it meanwhile.
                claim = stack.enter_context(_bind(options, port, flag, shared=True))
                # This socket now keeps other servers out. It never listens, so it gets no clients.
                claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        yield options


def listen(bound: socket.socket, flag: str) -> None:
    try:
        bound.listen()
    except OSError as error:  # Another server started at the same time, and was quicker.
        raise SetupError(f"{address_of(bound)} is in use; choose another {flag}") from error


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind(options: ServerOptions, port: int, flag: str, shared: bool) -> socket.socket:
    host = options.host
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # For a name such as localhost, IPv4 is what most clients try.
        family, kind, protocol, _, address = min(candidates, key=lambda each: each[0])
        check_exposure(options, str(address[0]))
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use; choose another with {flag}") from error
        raise SetupError(f"cannot listen on --host {host} {flag} {port}: {error}") from error
    return bound

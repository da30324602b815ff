"""The secret that a slice's hosts share, and how two of them prove it without sending it.

Host 0 sends a challenge. The follower answers with a challenge of its own and its proof, and only
then does host 0 give a proof, so a stranger who connects gets nothing to test guesses against.
"""

import asyncio
import fcntl
import hmac
import os
import secrets
import socket

from slipstream_engine.errors import SetupError
from slipstream_engine.options import HostOptions
from slipstream_engine.platform import host

REMEDY = "give every host the same SLIPSTREAM_SLICE_SECRET"

_OPENING = b"slipstream slice 1\n"
_BYTES = 32  # Of a challenge, and of a proof.


class WrongSecret(Exception):
    """The other side speaks this protocol, and has not proved the same secret."""


def find_secret(given: str | None, hosts: HostOptions) -> bytes:
    """Without one, hosts on this machine share a file that only their user can read."""
    if given:
        return given.encode()
    if not hosts.is_on_one_machine:
        raise SetupError(
            f"anyone who can reach --master-addr {hosts.master_addr} could join the slice and "
            f"read its prompts: {REMEDY}, such as one from `openssl rand -hex 24`"
        )
    try:
        path = host.cache_folder("slices") / "secret"
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # The hosts may all start at once.
            if len(secret := file.read()) != 2 * _BYTES:  # It is new, or a full disk cut it short.
                file.truncate(file.seek(0))
                file.write(secret := secrets.token_hex(_BYTES).encode())
    except OSError as error:
        raise SetupError(f"cannot keep a secret for the slice ({error}); {REMEDY}") from error
    return secret


async def prove_as_leader(connection: socket.socket, secret: bytes) -> None:
    send = asyncio.get_running_loop().sock_sendall
    port, ours = connection.getsockname()[1], secrets.token_bytes(_BYTES)
    await send(connection, _OPENING + ours)
    await _expect_opening(connection)
    challenges = ours + await read_exactly(connection, _BYTES)
    proof = await read_exactly(connection, _BYTES)
    if not hmac.compare_digest(proof, _proof(secret, "follower", port, challenges)):
        await send(connection, bytes(_BYTES))  # A real host can then tell its user what is wrong.
        raise WrongSecret
    await send(connection, _proof(secret, "leader", port, challenges))


async def prove_as_follower(connection: socket.socket, secret: bytes) -> None:
    send = asyncio.get_running_loop().sock_sendall
    port, ours = connection.getpeername()[1], secrets.token_bytes(_BYTES)
    await _expect_opening(connection)
    challenges = await read_exactly(connection, _BYTES) + ours
    await send(connection, _OPENING + ours + _proof(secret, "follower", port, challenges))
    proof = await read_exactly(connection, _BYTES)
    if not hmac.compare_digest(proof, _proof(secret, "leader", port, challenges)):
        raise WrongSecret


async def read_exactly(connection: socket.socket, count: int) -> bytes:
    """A buffered stream would take what follows too, which the channel must read."""
    received = b""
    while len(received) < count:
        chunk = await asyncio.get_running_loop().sock_recv(connection, count - len(received))
        if not chunk:
            raise ConnectionError("it closed the connection")
        received += chunk
    return received


async def _expect_opening(connection: socket.socket) -> None:
    if await read_exactly(connection, len(_OPENING)) != _OPENING:
        raise ConnectionError("another program answers there")


def _proof(secret: bytes, role: str, port: int, challenges: bytes) -> bytes:
    """The role defeats a reflection, and the challenges a replay. The port keeps a stranger who
    listens on one slice's port from passing a proof on to another slice with the same secret."""
    return hmac.digest(secret, f"{role} {port} ".encode() + challenges, "sha256")

"""The hosts' meeting among strangers, over real sockets."""

import contextlib
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.options import HostOptions
from slipstream_server.multihost import admission, rendezvous, wire
from slipstream_server.multihost.member import Member
from slipstream_server.multihost.secret import find_secret
from slipstream_server.processes.channel import encode
from tests.support.live import free_port_pair, wait_until

SECRET, SETTINGS = b"the secret of this slice", {"--flag": "a private value"}
CHALLENGE, PROOF = 51, 32  # Bytes, of which the first message has 19 that never change.


def in_background(work, *arguments):
    """On a thread that cannot hold up the end of the tests."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(work(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def begin(port, rank, secret=SECRET, count=2, address="127.0.0.1"):
    """A host's part of the meeting."""
    hosts = HostOptions(nnodes=count, node_rank=rank, master_addr=address, master_port=port)
    member = Member(hosts=hosts, secret=secret, settings=SETTINGS, load=None)
    return in_background(rendezvous.join if rank else rendezvous.gather, member)


def connect(port):
    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port + 1), 30)

    return wait_until(attempt)


def read(connection, count=-1):
    """By default, until it is closed."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while len(received) != count and (byte := connection.recv(1)):
            received += byte
    return received


def assert_they_meet(first, follower):
    """Host 0's peer for rank 1 must lead to this follower, and to nobody else."""
    theirs, ours = follower.result(30), first.result(30)[0]
    theirs.watch(print, print)
    ours.send(wire.Stop())
    assert in_background(theirs.receive).result(30) == wire.Stop()


def overhear(port):
    """Lets two hosts prove the secret through a wire at the same port, and gives what each sent."""
    first = begin(port, 0, count=3)
    with connect(port) as to_first, socket.create_server(("127.0.0.2", port + 1)) as tap:
        joining = begin(port, 1, count=3, address="127.0.0.2")
        with tap.accept()[0] as to_follower:
            to_follower.sendall(challenge := read(to_first, CHALLENGE))
            to_first.sendall(answer := read(to_follower, CHALLENGE + PROOF))
            to_follower.sendall(proof := read(to_first, PROOF))
            assert joining.result(30)
    return first, challenge, answer, proof


def test_strangers_neither_end_host_0_nor_take_a_place(caplog):
    first, challenge, answer, proof = overhear(port := free_port_pair())
    assert SECRET not in challenge + answer + proof
    follower = begin(port, 1, count=3)
    follower.result(30)
    greetings = [encode(wire.Join(1, SETTINGS)), encode(wire.Join(2, {})), b"\xff" * 200]
    for make in [
        *(lambda _, greeting=greeting: greeting.ljust(200) for greeting in greetings),
        lambda _: answer + greetings[0],  # A replay.
        lambda fresh: fresh + proof + greetings[0],  # A reflection.
    ]:
        with connect(port) as stranger:
            stranger.sendall(make(read(stranger, CHALLENGE)))
            assert not any(read(stranger))
    with pytest.raises(SetupError, match=r"does not share this host's secret.*SLICE_SECRET"):
        begin(port, 1, b"another secret", count=3).result(30)
    assert not first.done() and caplog.text.count("Refused 127.0.0.1 for its secret") == 1
    begin(port, 2, count=3)
    assert_they_meet(first, follower)


def test_silent_strangers_hold_up_no_host(monkeypatch):
    monkeypatch.setattr(admission, "GREETING_SECONDS", 3600)
    first = begin(port := free_port_pair(), 0)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(port)) for _ in range(300)]
        assert len(read(silent[0])) == CHALLENGE  # It has been closed, to make room.
        assert_they_meet(first, begin(port, 1))


@pytest.mark.parametrize("trick", ["replay", "reflection", "relay"])
def test_a_stranger_cannot_pose_as_host_0(trick):
    first, challenge, _, proof = overhear(port := free_port_pair())
    own = port if trick != "relay" else free_port_pair()
    with connect(port) as real, socket.create_server(("127.0.0.2", own + 1)) as impostor:
        joining = begin(own, 1, count=3, address="127.0.0.2")
        with impostor.accept()[0] as victim:
            victim.sendall(read(real, CHALLENGE) if trick == "relay" else challenge)
            real.sendall(answer := read(victim, CHALLENGE + PROOF))
            tricks = {"replay": proof, "reflection": answer[-PROOF:], "relay": read(real, PROOF)}
            victim.sendall(tricks[trick] + encode(wire.Load()))
            with pytest.raises(SetupError, match="does not share this host's secret"):
                joining.result(30)
            assert read(victim) == b""
    follower = begin(port, 1, count=3)
    follower.result(30)
    begin(port, 2, count=3)
    assert_they_meet(first, follower)


def test_hosts_on_one_machine_share_a_secret_that_other_users_cannot_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "one"))
    places = [HostOptions(master_addr=name) for name in ("127.0.0.1", "localhost", "::1") * 3]
    with ThreadPoolExecutor(len(places)) as pool:
        (shared,) = set(pool.map(lambda hosts: find_secret(None, hosts), places))
    (file,) = tmp_path.rglob("secret")
    assert len(shared) >= 32 and file.stat().st_mode & 0o777 == 0o600
    file.write_bytes(shared[:1])  # As a full disk may leave it.
    assert len(find_secret(None, HostOptions())) == len(shared) == len(file.read_bytes())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert find_secret(None, HostOptions()) != shared


@pytest.mark.parametrize("address", ["10.0.0.7", "0.0.0.0", "leader.example"])
def test_beyond_loopback_a_secret_must_be_given(address):
    with pytest.raises(SetupError, match=f"--master-addr {address} .*SLIPSTREAM_SLICE_SECRET"):
        find_secret(None, HostOptions(master_addr=address))
    assert find_secret("given", HostOptions(master_addr=address)) == b"given"

"""The first host's name, as a cluster's DNS gives it just after that host was replaced."""

import errno
import socket

import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.options import HostOptions
from slipstream_server.multihost import rendezvous
from slipstream_server.multihost.member import Member
from tests.support import live

OLD, NEW = "127.0.0.9", "127.0.0.1"


@pytest.fixture
def listen(monkeypatch):
    def create_server(address, **options):
        if address[0] == OLD:
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        return real_create(address, **options)

    def listen(name, *answers):
        hosts = HostOptions(nnodes=2, master_addr=name, master_port=live.free_port_pair())
        left = iter(answers)
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda _, port, **more: real_find(next(left), port, **more)
        )
        with rendezvous._listener(Member(hosts=hosts, secret=b"", settings={}, load=None)) as found:
            return found.getsockname()[0]

    real_create, real_find = socket.create_server, socket.getaddrinfo
    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.setattr(rendezvous, "_TRY_SECONDS", 0)
    return listen


def test_a_name_that_still_has_its_old_address_is_looked_up_again(listen):
    assert listen("leader", OLD, OLD, NEW) == NEW


def test_a_wrong_address_is_an_error_at_once_and_a_wrong_name_in_the_end(listen, monkeypatch):
    with pytest.raises(SetupError, match="must be an address of the host with --node-rank 0"):
        listen(OLD, OLD, NEW)
    monkeypatch.setattr(rendezvous, "_STALE_NAME_SECONDS", -1)
    with pytest.raises(SetupError, match="cannot listen on --master-addr leader"):
        listen("leader", OLD, NEW)

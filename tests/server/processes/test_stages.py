"""Starts that hang, and starts that are only slow, in real processes."""

import contextlib
import dataclasses
import functools

import pytest

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.errors import SetupError
from slipstream_engine.options import HostOptions
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.follower import follow
from slipstream_server.launch.replicas import replica_roles
from slipstream_server.multihost import follower
from slipstream_server.multihost.member import Member
from slipstream_server.processes.supervisor import Role, Supervisor
from slipstream_server.replica.listener import new_door
from tests.support import live, starts
from tests.support.live import wait_until


@pytest.fixture
def supervised():
    with contextlib.ExitStack() as stack:

        def start(*openers):
            doors = [stack.enter_context(new_door()) for _ in openers]
            assignments = list(map(starts.assignment, openers))
            roles = replica_roles(assignments, doors, ServerOptions(), ModelIdentity(), {})
            return supervisor, list(map(supervisor.add, roles))

        supervisor = stack.enter_context(Supervisor(max_restarts=0, heartbeat_timeout=30))
        yield start


def members(*loads):
    port = live.free_port_pair()
    places = (HostOptions(nnodes=len(loads), node_rank=x, master_port=port) for x in range(9))
    return [
        Member(hosts=place, secret=b"secret", settings={}, load=load)
        for place, load in zip(places, loads, strict=False)
    ]


def add_follower(supervisor, member):
    start = follower.Start(member=member, patience=30, log_format="text")
    role = Role(
        name="the follower",
        module=follower.MODULE,
        start=lambda _: start,
        sockets=[],
        environment={"PYTHONPATH": live.ROOT},
    )
    return supervisor.add(role)


def outlive_the_hung(supervisor, hung, alive):
    """Importing can take any time, so the limits come once each is in the stage that it keeps."""
    stages = ("loading weights", "downloading", "waiting for another", "running each", "checking")
    children = [hung, *alive]
    wait_until(
        lambda: supervisor.poll() or all(x.stage.name.startswith(stages) for x in children), 120
    )
    for child in children:  # The hung one gets longer, so any other that is mistaken ends first.
        child.role = dataclasses.replace(child.role, start_timeout=2.5 if child is hung else 2)
        child.silent_seconds = 0
    wait_until(lambda: supervisor.poll() or supervisor.failure, 120)
    assert all(child.link for child in alive), supervisor.failure


HANG = functools.partial(starts.fail, starts.CHECKING, "hang")


def test_a_hang_ends_with_its_stage_and_slow_work_goes_on(supervised):
    slow = (starts.count_items, starts.download, starts.wait_for_another)
    supervisor, (hung, *alive) = supervised(HANG, *slow)
    outlive_the_hung(supervisor, hung, alive)
    assert supervisor.failure.startswith("while checking the kernels, replica 0 hung")
    assert "--start-timeout" in supervisor.failure


@pytest.mark.slow
def test_hosts_that_wait_in_a_collective_for_a_slow_one_have_not_hung(supervised):
    waits = starts.wait_in_a_collective
    first, *others = members(waits, starts.count_items, waits)
    supervisor, (hung, leader) = supervised(HANG, first)
    outlive_the_hung(supervisor, hung, [leader, *(add_follower(supervisor, x) for x in others)])


def test_a_follower_that_hangs_ends_with_its_stage(supervised, monkeypatch):
    monkeypatch.setattr(ServerOptions, "opening_timeout", 0.2)
    monkeypatch.setenv("PYTHONPATH", live.ROOT)
    hang = functools.partial(starts.fail, starts.OPENING, "hang")
    first, second = members(starts.wait_in_a_collective, hang)
    supervised(first)
    with pytest.raises(SetupError, match="while opening the TPU, the follower hung"):
        follow(second, ServerOptions())

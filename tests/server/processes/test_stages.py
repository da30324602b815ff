"""Starts that hang, and starts that are only slow, in real processes."""

import dataclasses
import functools

import pytest

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.errors import SetupError
from slipstream_engine.options import HostOptions
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.follower import follow, follower_spec
from slipstream_server.launch.replicas import replica_specs
from slipstream_server.multihost.member import Member
from slipstream_server.processes.supervisor import Supervisor
from tests.support import live, starts
from tests.support.live import wait_until


@pytest.fixture
def supervised():
    def start(*openers):
        assignments = list(map(starts.assignment, openers))
        specs = replica_specs(supervisor, assignments, ModelIdentity(), {})
        return supervisor, list(map(supervisor.add, specs))

    with Supervisor(ServerOptions(max_restarts=0)) as supervisor:
        yield start


def members(*loads):
    port = live.free_port_pair()
    places = (HostOptions(nnodes=len(loads), node_rank=x, master_port=port) for x in range(9))
    return [
        Member(hosts=place, secret=b"secret", settings={}, load=load)
        for place, load in zip(places, loads, strict=False)
    ]


def add_follower(supervisor, member):
    spec = follower_spec(member, ServerOptions(heartbeat_timeout=60))
    return supervisor.add(dataclasses.replace(spec, environment={"PYTHONPATH": live.ROOT}))


def outlive_the_hung(supervisor, hung, alive):
    """Importing can take any time, so the limits come once each is in the stage that it keeps."""
    stages = ("loading weights", "downloading", "waiting for another", "running each", "checking")
    children = [hung, *alive]
    wait_until(
        lambda: supervisor.poll() or all(x.stage.name.startswith(stages) for x in children), 120
    )
    for child in children:  # The hung one gets longer, so any other that is mistaken ends first.
        child.spec = dataclasses.replace(child.spec, start_timeout=2.5 if child is hung else 2)
        child.silent_seconds = 0
    wait_until(lambda: supervisor.poll() or supervisor.failure, 120)
    assert all(child.channel for child in alive), supervisor.failure


HANG = functools.partial(starts.fail, starts.CHECKING, "hang")


@pytest.mark.slow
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
